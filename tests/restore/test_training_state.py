"""Extras, hyperparameters, several optimizers and resizing, judged by the next training steps."""

import random
from collections import Counter, deque

import numpy as np
import pytest
from helpers import refused

import weightpack as wp

torch = pytest.importorskip("torch")
nn, schedulers = torch.nn, torch.optim.lr_scheduler

SCHEDULERS = {
    "milestones": lambda o: schedulers.MultiStepLR(o, [2, 5, 5]),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [0.1, 0.02], total_steps=9),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "sequence": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=2), schedulers.CosineAnnealingLR(o, 6)], [2]
    ),
}


class Loop:
    def __init__(self, seed, scheduler="milestones"):
        torch.manual_seed(seed), random.seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))
        first, _, last = self.model
        groups = [{"params": first.parameters()}, {"params": last.parameters(), "lr": 0.02}]
        self.optimizer = torch.optim.AdamW(groups, lr=0.1)
        self.extra = {
            "scheduler": SCHEDULERS[scheduler](self.optimizer),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=3),
            "torch": torch.default_generator,
            "numpy": np.random.default_rng(seed),
            "python": random,
            "progress": {"steps": 0, "seen": Counter()},
        }

    def train(self, steps):
        extra = self.extra
        for _ in range(steps):
            x = torch.from_numpy(extra["numpy"].normal(size=(6, 4)).astype("f")) * random.random()
            self.optimizer.zero_grad()
            extra["scaler"].scale(self.model(x).square().mean()).backward()
            extra["scaler"].step(self.optimizer)
            extra["scaler"].update()
            extra["scheduler"].step()
            extra["progress"]["steps"] += 1
            extra["progress"]["seen"][extra["progress"]["steps"] % 2] += 1
        return self

    def capture(self):
        return wp.torch.capture(self.model, self.optimizer, extra=self.extra)

    def restore(self, source, **options):
        options = {"extra": self.extra} | options
        return wp.torch.restore(source, self.model, self.optimizer, **options)


def bits(module):
    return {name: value.numpy().tobytes() for name, value in module.state_dict().items()}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_resumed_loop_ends_with_the_same_bits(scheduler, tmp_path):
    unbroken = Loop(0, scheduler).train(8)
    wp.save(tmp_path / "a.npz", Loop(0, scheduler).train(4).capture())
    resumed = Loop(1, scheduler)
    resumed.restore(tmp_path / "a.npz")
    resumed.train(4)
    assert bits(resumed.model) == bits(unbroken.model)
    assert resumed.extra["progress"] == {"steps": 8, "seen": Counter({0: 4, 1: 4})}
    assert resumed.extra["scaler"].state_dict() == unbroken.extra["scaler"].state_dict()


def test_what_a_resume_leaves_behind_is_named():
    saved = Loop(0).train(3).capture()
    with refused("also holds the state of 'scaler'"):
        Loop(1).restore(saved, extra=None)
    changed = Loop(1).restore(saved).changed
    assert changed["AdamW#1/learning_rate"] == pytest.approx((0.02, 0.002))


def test_a_refused_extra_changes_nothing():
    saved, loop = Loop(0).train(3).capture(), Loop(1, "lambda")
    before = wp.load(loop.capture())
    with refused("state of a MultiStepLR as extra 'scheduler', and this is a LambdaLR"):
        loop.restore(saved)
    with refused("no extra 'sampler', only 'scheduler'"):
        loop.restore(saved, extra={"sampler": torch.Generator()})
    assert wp.diff(before, wp.load(loop.capture())).equal


def test_an_extra_that_rejects_its_state_is_refused():
    model, average = nn.Linear(2, 2), nn.Linear(2, 3)
    saved, before = wp.torch.capture(model, extra={"average": nn.Linear(2, 2)}), bits(average)
    with refused("this Linear rejects"):
        wp.torch.restore(saved, model, extra={"average": average})
    assert bits(average) == before


def test_a_window_of_recent_losses_stays_bounded():
    model, progress = nn.Linear(1, 1), {}
    saved = wp.torch.capture(model, extra={"progress": {"recent": deque([1.0, 2.0], maxlen=2)}})
    wp.torch.restore(saved, model, extra={"progress": progress})
    progress["recent"].append(3.0)
    assert list(progress["recent"]) == [2.0, 3.0]


def test_a_number_is_no_extra():
    with refused(r"extra\['epoch'\] is a int.*in a dict"):
        wp.torch.capture(nn.Linear(1, 1), extra={"epoch": 3})


def step(model, *optimizers, x=None):
    model.zero_grad()
    model(torch.ones(3, 4) if x is None else x).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def test_rates_follow_their_weights_into_reordered_groups():
    old, new = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)) for _ in range(2))
    groups = [{"params": old[0].parameters(), "lr": 0.5}, {"params": old[1].parameters()}]
    step(old, adam := torch.optim.Adam(groups, lr=0.25))
    saved = wp.torch.capture(old, adam)
    turned = torch.optim.Adam([{"params": layer.parameters()} for layer in reversed(new)])
    wp.torch.restore(saved, new, turned, hyperparameters=True)
    assert [group["lr"] for group in turned.param_groups] == [0.25, 0.5]
    with refused("2 groups, which differ in 'learning_rate'"):
        wp.torch.restore(saved, new, torch.optim.Adam(new.parameters()))


@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip("gd", pair, strict=True))])
@pytest.mark.parametrize("is_shared", [False, True])
def test_several_optimizers(pack, is_shared, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        parts = [model, model] if is_shared else model
        return model, [torch.optim.Adam(p.parameters(), lr=0.1) for p in parts]

    (old, pair), (new, fresh) = build(), build()
    step(old, *pair), step(old, pair[0])
    wp.save(tmp_path / "a.npz", wp.torch.capture(old, pack(pair)))
    wp.torch.restore(tmp_path / "a.npz", new, pack(fresh))
    step(old, *pair), step(new, *fresh)
    assert bits(new) == bits(old)


@pytest.mark.parametrize("words", [7, 3])
@pytest.mark.parametrize("kind", ["Adam", "Adagrad"])
def test_a_resized_vocabulary_trains_on(words, kind):
    def build(size):
        model = nn.Sequential(nn.Embedding(size, 4), nn.Linear(4, 2))
        options = {"initial_accumulator_value": 0.5} if kind == "Adagrad" else {}
        return model, getattr(torch.optim, kind)(model.parameters(), 0.1, **options)

    (old, optimizer), (new, fresh), x = build(5), build(words), torch.tensor([0, 1, 2])
    step(old, optimizer, x=x)
    saved, rest = wp.torch.capture(old, optimizer), new[0].weight[5:].clone()
    with refused("0.weight"):
        wp.torch.restore(saved, new, fresh)
    assert "resized from (5, 4)" in str(wp.torch.restore(saved, new, fresh, resize="0.weight"))
    step(old, optimizer, x=x), step(new, fresh, x=x)
    assert torch.equal(new(x), old(x)) and torch.equal(new[0].weight[5:], rest)
    if kind == "Adagrad":
        assert (fresh.state[new[0].weight]["sum"][5:] == 0.5).all()


def test_a_tied_head_is_resized_with_its_embedding():
    def build(size):
        model = nn.Sequential(nn.Embedding(size, 4), nn.Linear(4, size))
        model[1].weight = model[0].weight
        return model

    old, new, x = build(5), build(8), torch.arange(5)
    wp.torch.restore(wp.torch.capture(old), new, resize="1")
    torch.testing.assert_close(new(x)[:, :5], old(x))


def test_what_resizing_refuses():
    saved = wp.torch.capture(nn.ModuleDict({"rnn": nn.LSTM(2, 3)}))
    with refused("side by side"):
        wp.torch.restore(saved, nn.ModuleDict({"rnn": nn.LSTM(2, 4)}), resize="*")
    with refused("resize='head' matches no weight"):
        wp.torch.restore(saved, nn.ModuleDict({"rnn": nn.LSTM(2, 3)}), resize="head")

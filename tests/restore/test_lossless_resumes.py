"""What a PyTorch or Flax training holds beside its weights and slots comes back, or is refused."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import refused

import weightpack as wp

torch = pytest.importorskip("torch")
nn, schedulers = torch.nn, torch.optim.lr_scheduler

SCHEDULERS = {
    "milestones": lambda o: schedulers.MultiStepLR(o, [2, 5, 5]),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=12),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=3),
    "sequence": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=2), schedulers.MultiStepLR(o, [3])], [2]
    ),
}


class Run:
    def __init__(self, scheduler="milestones"):
        self.model, self.temperature = nn.Linear(3, 2), torch.ones(())
        self.adam = torch.optim.Adam(self.model.parameters(), 0.1)
        self.scheduler = scheduler and SCHEDULERS[scheduler](self.adam)

    def train(self, steps):
        for _ in range(steps):
            self.adam.zero_grad()
            (self.model(torch.ones(3)) * self.temperature - 3).square().sum().backward()
            self.adam.step()
            if self.scheduler:
                self.scheduler.step(*[1.0] * hasattr(self.scheduler, "patience"))
        return self.model.weight.tolist()

    def save(self, path, **more):
        torch.save({"model": self.model.state_dict(), "adam": self.adam.state_dict(), **more}, path)
        return path

    def restore(self, source, **options):
        return wp.torch.restore(source, self.model, self.adam, **options)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("way", ["plain", "lightning", "converted", "capture"])
@pytest.mark.parametrize("is_passed", [False, True])
def test_a_scheduler_goes_on(scheduler, way, is_passed, tmp_path):
    old, new = Run(scheduler), Run(scheduler)
    old.train(3)
    state = old.scheduler.state_dict()
    more = {"lr_schedulers": [state]} if way == "lightning" else {"scheduler_state_dict": state}
    source = old.save(tmp_path / "a.pt", **more)
    if way == "converted":
        wp.convert(source, source := tmp_path / "a.npz")
    elif way == "capture":
        source = wp.torch.capture(old.model, old.adam)
    new.restore(source, extra={"scheduler": new.scheduler} if is_passed else None)
    assert new.train(6) == old.train(6)


def test_a_scheduler_that_cannot_go_on_is_refused(tmp_path):
    old, constant, other = Run(), Run(None), Run("lambda")
    old.train(3)
    path = old.save(tmp_path / "a.pt", sched=old.scheduler.state_dict())
    for run in (constant, other):
        with refused("without its scheduler.*'sched': None"):
            run.restore(path)
        assert not run.adam.state
    with refused("different class"):
        other.restore(path, extra={"sched": other.scheduler})
    constant.restore(path, extra={"sched": None})
    assert constant.train(1) == old.train(1)
    with refused("live scheduler would start again"):
        Run().restore(old.save(tmp_path / "b.pt"))


def test_a_scaler_and_generators_come_from_a_checkpoint(tmp_path):
    def objects(seed):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**seed)
        return scaler, torch.Generator().manual_seed(seed), np.random.RandomState(seed)

    old, new = objects(1), objects(2)
    generators = {"torch": old[1].get_state(), "numpy": old[2].get_state()}
    path = Run(None).save(tmp_path / "a.pt", amp=old[0].state_dict(), rng=generators)
    with refused("without its scaler and generator"):
        Run(None).restore(path)
    Run(None).restore(path, extra=dict(zip(["scaler", "rng/torch", "rng/numpy"], new, strict=True)))
    assert new[0].get_scale() == 2 and new[2].rand() == old[2].rand()
    assert torch.rand(1, generator=new[1]) == torch.rand(1, generator=old[1])


def test_a_parameter_outside_the_module_goes_on(tmp_path):
    old, new = Run(None), Run(None)
    for run in (old, new):
        run.adam.add_param_group({"params": [run.temperature.requires_grad_()]})
    old.train(3)
    with refused("parameters outside the module"):
        new.restore(old.save(tmp_path / "a.pt"))
    new.restore(tmp_path / "a.pt", reset_optimizer=True)
    new.restore(wp.torch.capture(old.model, old.adam))
    assert new.train(3) == old.train(3) and new.temperature == old.temperature != 1


def test_extra_state_that_is_an_object_is_refused(tmp_path):
    class Calibrated(nn.Linear):
        state = None

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    old = Calibrated(2, 2)
    old.state = SimpleNamespace(scale=3.0)
    with refused("would lose '_extra_state'"):
        wp.torch.capture(old)
    torch.save(old.state_dict(), tmp_path / "a.pt")
    with refused("_extra_state"):
        wp.torch.restore(tmp_path / "a.pt", Calibrated(2, 2))


def test_lightnings_best_scores_are_no_weights(tmp_path):
    for epoch in (1, 2):
        best = {"best_k_models": {f"/logs/epoch={epoch}.ckpt": torch.tensor(0.5)}}
        weights = {"fc.weight": torch.full((1, 1), float(epoch))}
        saved = {"state_dict": weights, "callbacks": {"ModelCheckpoint{'mode': 'min'}": best}}
        torch.save(saved, tmp_path / f"{epoch}.pt")
    wp.convert(tmp_path / "1.pt", tmp_path / "a.npz", no_optimizer=True)
    assert list(wp.load(tmp_path / "a.npz")) == ["state_dict/fc.weight"]
    assert wp.average([tmp_path / "1.pt", tmp_path / "2.pt"])["state_dict/fc.weight"] == 1.5


def test_a_train_states_optimizer_is_no_weight(tmp_path):
    optax, training = pytest.importorskip("optax"), pytest.importorskip("flax.training.train_state")
    params = {"w": np.ones(2, "f")}
    new = training.TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    old = new.apply_gradients(grads={"w": np.full(2, 5, "f")})
    saved = wp.jax.capture(old)
    resumed = wp.jax.restore(saved, new)[0].apply_gradients(grads=params)
    assert resumed.step == 2
    assert (resumed.params["w"] == old.apply_gradients(grads=params).params["w"]).all()
    weights = wp.edit(saved, no_optimizer=True)
    assert list(weights) == ["params/w"]
    with refused("reset_optimizer=True"):
        wp.jax.restore(weights, new)
    assert wp.jax.restore(weights, new, reset_optimizer=True)[0].step == 0
    mean = wp.average([saved, wp.jax.capture(resumed)])["params/w"]
    np.testing.assert_allclose(mean, (old.params["w"] + resumed.params["w"]) / 2)


def test_plain_sgd_with_one_bias_against_two():
    jax, linen = pytest.importorskip("jax"), pytest.importorskip("flax.linen")
    optax = pytest.importorskip("optax")
    state = np.zeros((1, 2), "f")
    params = {"cell": linen.LSTMCell(2).init(jax.random.key(0), (state, state), state)["params"]}
    module = nn.ModuleDict({"cell": nn.LSTMCell(2, 2)})
    sgd, opt_state = torch.optim.SGD(module.parameters(), 0.1), optax.sgd(0.1).init(params)
    with refused("trains two biases"):
        wp.jax.restore(wp.torch.capture(module, sgd), params, opt_state)
    with refused("requires_grad=False"):
        wp.torch.restore(wp.jax.capture(params, opt_state), module, sgd)

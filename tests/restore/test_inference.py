"""match="infer", judged by the outputs of the restored model."""

import ast
import json
import re
from collections import OrderedDict
from itertools import pairwise

import numpy as np
import pytest
from helpers import RUN, random, refused, warns
from hypothesis import given, settings
from hypothesis import strategies as st

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn

NORM = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean"}
NORM["running_var"] = "moving_variance"
VECTORS, IMAGES = torch.from_numpy(random(2, 4)), torch.from_numpy(random(2, 4, 5, 5))


class Chain(nn.Module):
    """Defines its layers in one order, and runs them in another."""

    def __init__(self, layers, order=None):
        super().__init__()
        self.order = order or list(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        for name in self.order:
            x = self.get_submodule(name)(x).tanh()
        return x


class Branches(Chain):
    def forward(self, x):
        return torch.stack([self.get_submodule(name)(x) for name in self.order])


def linears(names, order=None, kind=Chain):
    return kind({name: nn.Linear(4, 4) for name in names.split()}, order and order.split())


def filled(model):
    for tensor in model.state_dict().values():
        tensor.uniform_(0.1, 0.5) if tensor.is_floating_point() else None
    return model.eval()


def checkpoint(model, scopes, folder):
    """As TensorFlow would hold it. `scopes` gives each layer's name there."""
    tensors = {}
    for key, tensor in model.state_dict().items():
        path, _, word = key.rpartition(".")
        layer, array = model.get_submodule(path), tensor.numpy()
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            word = NORM.get(word)
        elif word == "weight":
            word, array = "kernel", array.T if array.ndim == 2 else array.transpose(2, 3, 1, 0)
        if word:
            tensors[f"{scopes(path) if callable(scopes) else scopes[path]}/{word}"] = array
    wp.save(folder / "model.ckpt", dict(sorted(tensors.items())))
    return folder / "model.ckpt"


def ported(build, scopes, folder, x=VECTORS, **options):
    """Restores by inference and again by its mapping, and compares the outputs."""
    old, new, again = filled(build()), build().eval(), build().eval()
    source = checkpoint(old, scopes, folder)
    report = wp.torch.restore(source, new, match="infer", **options)
    wp.torch.restore(source, again, rename=json.loads(json.dumps(report.mapping)))
    assert torch.equal(new(x), old(x)) and torch.equal(again(x), old(x))
    return report


def counted(names, word="dense"):
    return {name: f"{word}_{n}" if n else word for n, name in enumerate(names.split())}


def test_words_tell_layers_apart_in_any_order(tmp_path):
    scopes = {"q": "att/query", "v": "att/value", "out": "att/output/dense", "pool": "pooler/dense"}
    report = ported(lambda: linears("v pool out q"), scopes, tmp_path)
    assert report.mapping == {theirs: ours for ours, theirs in scopes.items()}


def test_repeated_blocks_are_folded(tmp_path):
    def build():
        blocks = [linears("up down", "up down") for _ in range(12)]
        return Chain({"layer": nn.Sequential(*blocks)})

    report = ported(build, lambda path: "net/" + re.sub(r"\.(\d+)\.", r"_\1/", path), tmp_path)
    assert re.search(r"net/layer_N/up -> layer\.N\.up +12 times", str(report))
    assert len(str(report).splitlines()) == 4


def test_counters_go_by_the_order_of_running_and_never_of_definition(tmp_path):
    def build():
        return linears("head body stem", "stem body head")

    ported(build, counted("stem body head"), tmp_path, example=VECTORS)
    with refused("nothing says which of .*example="):
        ported(build, counted("stem body head"), tmp_path)


def test_a_list_that_runs_backwards(tmp_path):
    def build():
        return Chain({"ups": nn.ModuleList(nn.Linear(4, 4) for _ in "ab")}, ["ups.1", "ups.0"])

    ported(build, counted("ups.1 ups.0"), tmp_path, example=VECTORS)
    with refused("nothing says"):
        ported(build, counted("ups.1 ups.0"), tmp_path)


def test_a_sequential_container_needs_no_example(tmp_path):
    def build():
        return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in "zam"))

    ported(build, counted("z a m"), tmp_path)


def test_names_that_count_from_another_start_do_not_shift_the_layers(tmp_path):
    scopes = {f"layer_{n + 1}": f"layer_{n}" for n in range(4)}
    ported(lambda: linears(" ".join(scopes)), scopes, tmp_path)
    scoped = {ours: f"net/{theirs}" for ours, theirs in scopes.items()}
    ported(lambda: linears(" ".join(scopes)), scoped, tmp_path, rename={"net": ""})


def test_numbers_count_wherever_they_stand_in_a_name(tmp_path):
    scopes = {"a2": "conv1_block2d", "a1": "conv1_block2c", "a3": "conv2_block1a"}
    ported(lambda: linears("a3 a1 a2", "a1 a2 a3"), scopes, tmp_path)


def test_each_answer_of_a_refusal_settles_it(tmp_path):
    def build():
        return Chain({"blocks": nn.Sequential(*(linears("a b", kind=Chain) for _ in range(3)))})

    def scope(path):
        return "block_{}/{}".format(path[7], {"a": "left", "b": "right"}[path[-1]])

    with refused("nothing says") as caught:
        ported(build, scope, tmp_path, example=VECTORS)
    right, wrong = map(ast.literal_eval, re.findall(r"rename=(\{.*?\})", str(caught.value)))
    assert right == {"block_0/left": "blocks.0.a"}
    ported(build, scope, tmp_path, rename=right)
    report = wp.torch.restore(tmp_path, build(), match="infer", rename=wrong)
    assert report.mapping["block_2/right"] == "blocks.2.a"


def test_a_lenient_restore_loads_no_guess(tmp_path):
    def build():
        return Chain({"trunk": nn.Linear(3, 4), "heads": linears("one two", kind=Branches)})

    scopes = {"trunk": "base", "heads.one": "mean", "heads.two": "spread"}
    source = checkpoint(filled(build()), scopes, tmp_path)
    with warns("nothing says which"):
        report = wp.torch.restore(source, build(), match="infer", strict=False)
    assert report.loaded == ["trunk.weight", "trunk.bias"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(4, 2, 1), nn.Conv2d(2, width, 1)
        self.skip = nn.Conv2d(4, width, 1)
        self.n, self.w, self.s = (nn.BatchNorm2d(size) for size in (2, width, width))

    def forward(self, x):
        return self.w(self.wide(self.n(self.narrow(x)))) + self.s(self.skip(x))


def test_norms_follow_their_layers_where_a_shortcut_runs_at_another_time(tmp_path):
    scopes = counted("skip narrow wide", "conv2d") | counted("s n w", "batch_normalization")
    ported(lambda: Block(6), scopes, tmp_path, IMAGES, example=IMAGES)
    scopes |= counted("skip narrow wide", "conv2d") | {"s": "bn_7", "n": "bn_8", "w": "bn_9"}
    with refused("nothing says which of 'bn_7', 'bn_9'"):
        ported(lambda: Block(6), scopes, tmp_path, IMAGES, example=IMAGES)


def test_layers_that_cross_a_known_pair_are_not_taken_in_order(tmp_path):
    class Residual(Chain):
        def forward(self, x):
            return self.last(self.first(x)) + self.skip(x)

    def build():
        return Residual(
            {"first": nn.Linear(4, 4), "last": nn.Linear(4, 6), "skip": nn.Linear(4, 6)}
        )

    with refused("nothing says"):
        ported(build, counted("skip first last"), tmp_path, example=VECTORS)


def test_a_matrix_is_turned_only_where_it_fits_no_other_way(tmp_path):
    head, square, bias = random(2, 4), random(4, 4), random(2)
    tensors = {"cls/output_weights": head, "cls/output_bias": bias, "mix": square}
    wp.save(tmp_path / "a.ckpt", tensors)

    def build():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2))

    report = wp.torch.restore(tmp_path, model := build(), match="infer")
    assert re.search(r"turned +1\.weight", str(report))
    wp.torch.restore(tmp_path, again := build(), rename=report.mapping)
    for each in (model, again):
        expected = VECTORS.numpy() @ square @ head.T + bias
        np.testing.assert_allclose(each(VECTORS).detach(), expected, atol=1e-5)


def test_slots_follow_and_an_ordinary_restore_points_here():
    def build(width=8):
        model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))
        return model, torch.optim.Adam(model.parameters())

    (inferred, adam), (named, other) = build(), build()
    with refused('match="infer"'):
        wp.torch.restore(RUN, inferred, adam)
    with refused("does not fit") as caught:
        wp.torch.restore(RUN, build(9)[0])
    assert "infer" not in str(caught.value)
    wp.torch.restore(RUN, inferred, adam, match="infer")
    wp.torch.restore(RUN, named, other, rename={"net/fc1": "0", "net/fc2": "2"})
    for model, optimizer in ((inferred, adam), (named, other)):
        model(VECTORS).sum().backward(), optimizer.step()
    assert torch.equal(inferred(VECTORS), named(VECTORS))


@pytest.mark.parametrize("file", ["capture.npz", "a.keras", "a.weights.h5", "a.h5"])
def test_from_keras_and_back(keras, file, tmp_path):
    def build_keras():
        layers = keras.layers
        dense = [layers.Dense(4, "tanh", name=name) for name in ("zeta", None, "alpha")]
        return keras.Sequential([keras.Input((3, 4)), layers.GRU(4), *dense])

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rest, self.rnn = (
                linears("fc3 fc1 fc2", "fc1 fc2 fc3"),
                nn.GRU(4, 4, batch_first=True),
            )

        def forward(self, x):
            return self.rest(self.rnn(x)[0][:, -1])

    old, x, path = build_keras(), random(2, 3, 4), str(tmp_path / file)
    savers = {"capture.npz": lambda _: wp.save(path, wp.tf.capture(old))}
    savers.get(file, old.save_weights if "weights" in file else old.save)(path)
    report = wp.torch.restore(path, model := Net(), match="infer", example=x)
    wp.torch.restore(path, again := Net(), rename=report.mapping)
    report = wp.tf.restore(wp.torch.capture(model), back := build_keras(), match="infer")
    for found in (
        model(torch.from_numpy(x)).detach(),
        again(torch.from_numpy(x)).detach(),
        back(x),
    ):
        np.testing.assert_allclose(found, old(x), atol=1e-5)


def test_transformer_blocks_into_keras_and_back(keras):
    layers, x = keras.layers, random(2, 5, 8)

    def build():
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in "ab")
        )

    y = inputs = keras.Input((5, 8))
    for _ in range(2):  # the second dense layer is made first, so its counter misleads
        y = layers.LayerNormalization(epsilon=1e-5)(y + layers.MultiHeadAttention(2, 4)(y, y))
        fed = layers.Dense(8)(layers.Dense(16, "relu")(y))
        y = layers.LayerNormalization(epsilon=1e-5)(y + fed)
    old, model, back = filled(build()), keras.Model(inputs, y), build().eval()
    wp.tf.restore(wp.torch.capture(old), model, match="infer", example=x)
    wp.torch.restore(wp.tf.capture(model), back, match="infer", example=x)
    for found in (model(x), back(torch.from_numpy(x)).detach()):
        np.testing.assert_allclose(found, old(torch.from_numpy(x)).detach(), atol=1e-4)


@pytest.mark.parametrize("order", ["w1 b1 w2 b2", "w1 w2 b1 b2"])
def test_variables_with_no_names(order, tmp_path):
    arrays = {
        name: random(*(4, 4)[name[0] == "b" :], seed=n) for n, name in enumerate(order.split())
    }
    wp.save(tmp_path / "a.ckpt", {counted(order, "Variable")[n]: a for n, a in arrays.items()})
    model, again = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "ab")
    wp.torch.restore(
        tmp_path, again, rename=wp.torch.restore(tmp_path, model, match="infer").mapping
    )
    expected = (VECTORS.numpy() @ arrays["w1"] + arrays["b1"]) @ arrays["w2"] + arrays["b2"]
    for each in (model, again):
        np.testing.assert_allclose(each(VECTORS).detach(), expected, atol=1e-4)


def test_norms_that_come_before_their_layers_are_not_shifted(tmp_path):
    names = ["n0", "f0", "n1", "f1", "n2"]
    scopes = counted("n0 n1 n2", "layer_norm") | counted("f0 f1")

    def build():
        return Chain({n: nn.LayerNorm(4) if n[0] == "n" else nn.Linear(4, 4) for n in names})

    ported(build, scopes, tmp_path, example=VECTORS)


def test_into_flax():
    linen, jax = pytest.importorskip("flax.linen"), pytest.importorskip("jax")
    old = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)))
    new = linen.Sequential([linen.Conv(4, (3, 3)) for _ in range(3)])
    x = IMAGES.numpy().transpose(0, 2, 3, 1)
    params, _, _ = wp.jax.restore(
        wp.torch.capture(old), new.init(jax.random.key(0), x), match="infer"
    )
    np.testing.assert_allclose(
        new.apply(params, x), old(IMAGES).detach().permute(0, 2, 3, 1), atol=1e-5
    )


WORDS = ["alder", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple"]


def test_a_renamed_and_reordered_model_is_mostly_loaded_and_never_wrongly():
    loaded = []

    @settings(max_examples=150, derandomize=True)
    @given(st.data())
    def attempt(data):
        loaded.append(is_loaded_after_renaming(data))

    attempt()
    assert np.mean(loaded) > 0.6  # about a third of these models are ambiguous


def is_loaded_after_renaming(data):
    """False if the restore was refused as ambiguous. A wrong model fails the test."""
    widths = [4, *data.draw(st.lists(st.sampled_from([4, 4, 6]), min_size=2, max_size=8))]
    is_norm = [a == b and data.draw(st.booleans()) for a, b in pairwise(widths)]

    def naming(vocabulary):
        """Each style is true to the order of running, or says nothing of it."""
        style = data.draw(st.sampled_from(["words", "numbers", "classes", "mixed"]))
        start, counts, names = data.draw(st.integers(0, 2)), {}, []
        for index, norm in enumerate(is_norm):
            own = data.draw(st.sampled_from(["words", "classes"])) if style == "mixed" else style
            stem = {"numbers": "stage", "classes": "layer_norm" if norm else "dense"}.get(own)
            counts[stem] = counts.get(stem, start - 1) + 1
            names.append(f"{stem}_{counts[stem]}" if stem else vocabulary[index])
        return names

    def build(names):
        layers = [
            nn.LayerNorm(b) if norm else nn.Linear(a, b)
            for a, b, norm in zip(widths, widths[1:], is_norm, strict=False)
        ]
        defined = data.draw(st.permutations(range(len(names))))
        return Chain({names[i]: layers[i] for i in defined}, names)

    words = data.draw(st.permutations(WORDS))
    others = [word if data.draw(st.booleans()) else word[::-1] for word in words]
    theirs, ours = naming(words), naming(others)
    old, new = filled(build(theirs)), build(ours)
    source = wp.edit(wp.torch.capture(old), rename=lambda name: f"net.{name}")
    try:
        example = data.draw(st.sampled_from([None, VECTORS]))
        wp.torch.restore(source, new, match="infer", example=example)
    except wp.RestoreError as error:
        assert "nothing says which" in str(error)
        return False
    assert torch.equal(new(VECTORS), old(VECTORS))
    return True

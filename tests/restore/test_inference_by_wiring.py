"""match="infer" on sources with a graph, judged by the outputs of the restored model."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import random

import weightpack as wp

torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")
nn, v1, X = torch.nn, tf.compat.v1, random(3, 4)


class Tf1:
    tanh, sigmoid = staticmethod(tf.tanh), staticmethod(tf.sigmoid)

    def __init__(self, names):
        self.names = names

    def join(self, *parts):
        return tf.concat(parts, -1)

    def dense(self, x, name, width=4):
        shapes = {"kernel": (x.shape[-1], width), "bias": (width,)}
        rng = np.random.default_rng(len(v1.global_variables()))
        scope = self.names(name)
        kernel, bias = (
            v1.Variable(rng.normal(size=shape).astype("f"), name=scope and f"{scope}/{part}")
            for part, shape in shapes.items()
        )
        return tf.matmul(x, kernel) + bias


class Keras:
    def __init__(self, names):
        self.names = names

    def tanh(self, x):
        return keras.layers.Activation("tanh")(x)

    def join(self, *parts):
        return keras.layers.Concatenate()(list(parts))

    def dense(self, x, name, width=4):
        return keras.layers.Dense(width, bias_initializer="normal", name=self.names(name))(x)


class Port(nn.Module):
    """Runs `net`, with layers whose names say nothing. `defined` is their order of definition."""

    tanh, sigmoid = staticmethod(torch.tanh), staticmethod(torch.sigmoid)

    def __init__(self, net, defined=sorted, **how):
        super().__init__()
        self.net, self.how, self.found = net, how, {}
        self(torch.from_numpy(X))
        for letter, name in zip("zyxwutsrqp", defined(self.found), strict=False):
            self.add_module(letter * 3, self.found[name])

    def join(self, *parts):
        return torch.cat(parts, -1)

    def dense(self, x, name, width=4):
        if name not in self.found:
            self.found[name] = nn.Linear(x.shape[-1], width)
        return self.found[name](x)

    def forward(self, x):
        return self.net(self, x, **self.how)


def both(first, second, swapped):
    return (second(), first())[::-1] if swapped else (first(), second())


def resnet(f, x, swapped=False):
    for n in "12":
        main, shortcut = both(
            lambda x=x, n=n: f.dense(f.tanh(f.dense(x, f"a{n}")), f"b{n}"),
            lambda x=x, n=n: f.dense(x, f"c{n}"),
            swapped,
        )
        x = f.tanh(main + shortcut)
    return [x]


def inception(f, x, swapped=False):
    def branch(name):
        return lambda: f.dense(f.tanh(f.dense(x, f"{name}1")), f"{name}2", 3)

    return [f.dense(f.join(*both(branch("a"), branch("b"), swapped)), "c", 2)]


def unet(f, x, swapped=False):
    skips = []
    for level in "123":
        skips.append(x := f.tanh(f.dense(x, f"down{level}")))
    for level in "321":
        x = f.tanh(f.dense(f.join(x, skips.pop()), f"up{level}"))
    return [x]


def gated(f, x, swapped=False):
    a, b = both(lambda: f.tanh(f.dense(x, "a")), lambda: f.sigmoid(f.dense(x, "b")), swapped)
    return [a * b]


def vae(f, x, swapped=False):
    x = f.tanh(f.dense(x, "a", 8))
    return list(both(lambda: f.dense(x, "b", 2), lambda: f.dense(x, "c", 2), swapped))


def saved(kind, net, folder):
    """The source's path, and its outputs."""
    if kind == "keras":
        model = keras.Model(x := keras.Input((4,)), net(Keras(lambda name: None), x))
        model.save(folder / "m.keras")
        return folder / "m.keras", keras.tree.flatten(model(X))
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", (None, 4))
        outputs = net(Tf1(lambda name: name if kind == "tf1" else None), x)
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(folder / "m")), session.run(outputs, {x: X})


def assert_same(outputs, wanted):
    for ours, theirs in zip(outputs, wanted, strict=True):
        ours = ours.detach() if torch.is_tensor(ours) else ours
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


KINDS = ["tf1", "unnamed", "keras"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("net", [resnet, inception, unet])
def test_a_port_that_defines_and_runs_its_branches_in_another_order(net, kind, tmp_path):
    path, wanted = saved(kind, net, tmp_path)
    port = Port(net, lambda names: sorted(names, reverse=True), swapped=True)
    wp.torch.restore(path, port, match="infer")
    assert_same(port(torch.from_numpy(X)), wanted)


@pytest.mark.parametrize("net", [resnet, inception, unet])
def test_a_functional_keras_model_needs_no_run(net, tmp_path):
    path, wanted = saved("unnamed", net, tmp_path)
    port = keras.Model(x := keras.Input((4,)), net(Keras(lambda name: None), x, swapped=True))
    wp.keras.restore(path, port, match="infer")
    assert_same(keras.tree.flatten(port(X)), wanted)


def test_activations_tell_a_gate_from_its_filter(tmp_path):
    path, wanted = saved("unnamed", gated, tmp_path)
    wp.torch.restore(path, port := Port(gated, list, swapped=True), match="infer")
    assert_same(port(torch.from_numpy(X)), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_two_heads_go_by_order_only_if_nothing_speaks_against_it(kind, tmp_path):
    path, wanted = saved(kind, vae, tmp_path)
    wp.torch.restore(path, port := Port(vae), match="infer")
    assert_same(port(torch.from_numpy(X)), wanted)
    for defined in (sorted, list):
        with pytest.raises(wp.RestoreError, match=r"(?s)nothing says which.*rename="):
            wp.torch.restore(path, Port(vae, defined, swapped=True), match="infer")


def test_a_port_that_cannot_run_is_not_paired_with_a_decoder_that_counts_down(tmp_path):
    def decoder(f, x):
        return [f.dense(f.dense(f.dense(x, "up3"), "up2"), "up1")]

    path, _ = saved("tf1", decoder, tmp_path)
    with pytest.raises(wp.RestoreError, match="nothing says which"):
        wp.torch.restore(path, nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), match="infer")


def test_a_layer_between_loaded_ones_is_a_hole_and_a_side_head_is_not(tmp_path):
    def net(f, x):
        x = f.dense(x, "first", 5)
        side = f.dense(x, "side", 5)
        return [f.dense(f.dense(x, "middle", 6), "last", 2), side]

    path, _ = saved("tf1", net, tmp_path)
    layers = {"first": nn.Linear(4, 5), "last": nn.Linear(6, 2)}
    with pytest.raises(wp.RestoreError, match=r"middle.*lie among"):
        wp.torch.restore(path, nn.ModuleDict(layers))
    report = wp.torch.restore(path, nn.ModuleDict(layers | {"middle": nn.Linear(5, 6)}))
    assert sorted(report.unused) == ["side/bias", "side/kernel"]


def test_convolutions_run_on_a_made_up_image_and_keep_their_statistics(tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.skip, self.late, self.early = (nn.Conv2d(3, 3, 1) for _ in range(3))
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.calls += 1
            out = self.skip(x)
            out += self.late(self.early(x).tanh())
            return out

    x, layers, images = keras.Input((None, None, 3)), keras.layers, random(2, 5, 5, 3)
    main = layers.Conv2D(3, 1)(layers.Conv2D(3, 1, activation="tanh")(x))
    model = keras.Model(x, main + layers.Conv2D(3, 1)(x))
    model.save(tmp_path / "m.keras")
    wp.torch.restore(tmp_path / "m.keras", port := Block(), match="infer")
    assert port.calls == 0 and port.training
    outputs = port(torch.from_numpy(images).movedim(-1, 1)).movedim(1, -1)
    assert_same([outputs], [model(images)])

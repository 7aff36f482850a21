"""Transforms by glob and of several tensors, and layers that need none."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn
IMAGES = np.random.default_rng(0).normal(size=(2, 6, 6, 3)).astype(np.float32)
CHANNELS_FIRST = torch.tensor(IMAGES).permute(0, 3, 1, 2)


def two_layers():
    return nn.ModuleDict({name: nn.Linear(3, 3) for name in "ab"})


def trained(module):
    adam = torch.optim.Adam(module.parameters())
    sum(layer(torch.rand(2, 3)).square().sum() for layer in module.values()).backward()
    adam.step()
    return adam


def test_an_exact_name_wins_over_a_glob():
    old, new = two_layers(), two_layers()
    transforms = {"*.weight": np.transpose, "b.weight": np.negative}
    wp.torch.restore(wp.torch.capture(old), new, transforms=transforms)
    assert torch.equal(new.a.weight, old.a.weight.T)
    assert torch.equal(new.b.weight, -old.b.weight)


@pytest.mark.parametrize(
    "transforms, message",
    [
        ({"*.weight": abs, "a.*": abs}, "both match 'a.weight'"),
        ({"c.*": abs}, "does not have"),
        ({"a.bias": 3}, "Expected names and functions"),
        ({"a.bias": lambda bias, source: source["b.bais"]}, "no 'b.bais', but has 'b.bias'"),
    ],
)
def test_a_transform_that_is_unclear_is_refused(transforms, message):
    with pytest.raises(wp.WeightpackError, match=message):
        wp.torch.restore(wp.torch.capture(two_layers()), two_layers(), transforms=transforms)


@pytest.mark.parametrize("file", ["capture.npz", "m.keras", "m.weights.h5", "m.h5"])
def test_one_glob_folds_each_bias_into_its_norm(tmp_path, file):
    layers, module, random = [], nn.Sequential(), np.random.default_rng(0)
    for n in "12":
        layers += [keras.layers.Conv2D(3, 2, name=f"conv{n}")]
        layers += [keras.layers.BatchNormalization(name=f"bn{n}")]
        module.add_module(f"conv{n}", nn.Conv2d(3, 3, 2, bias=False))
        module.add_module(f"bn{n}", nn.BatchNorm2d(3, eps=1e-3))
    model, path = keras.Sequential([keras.Input((6, 6, 3)), *layers]), str(tmp_path / file)
    model.set_weights([random.uniform(0.1, 1, w.shape) for w in model.weights])
    if file == "capture.npz":
        wp.save(path, wp.keras.capture(model))
    else:
        (model.save_weights if "weights" in file else model.save)(path)

    def fold(mean, source):
        return mean - source[source.layer.replace("bn", "conv") + "/bias"]

    with pytest.raises(wp.RestoreError, match="no place for"):
        wp.torch.restore(path, module)
    assert not wp.torch.restore(path, module, transforms={"*.running_mean": fold}).unused
    outputs = module.eval()(CHANNELS_FIRST).detach().permute(0, 2, 3, 1)
    assert_allclose(outputs, model(IMAGES), rtol=1e-4, atol=1e-4)


def test_slots_follow_a_transform_of_one_tensor_only():
    old, new = two_layers(), two_layers()
    adam, ours = trained(old), trained(new)
    saved = wp.torch.capture(old, adam)
    wp.torch.restore(saved, new, ours, transforms={"a.weight": lambda weight, source: weight.T})
    assert torch.equal(ours.state[new.a.weight]["exp_avg"], adam.state[old.a.weight]["exp_avg"].T)

    summed = {"a.bias": lambda bias, source: bias + source["b.bias"]}
    with pytest.raises(wp.RestoreError, match=r"(?s)several tensors.*reset_optimizer=True"):
        wp.torch.restore(saved, new, ours, transforms=summed)
    wp.torch.restore(saved, new, ours, transforms=summed, reset_optimizer=True)
    assert torch.equal(new.a.bias, old.a.bias + old.b.bias)


def test_damage_to_a_tensor_that_is_drawn_on_assigns_nothing(tmp_path):
    module, path = nn.Linear(1, 1, bias=False), tmp_path / "m.safetensors"
    before = module.weight.detach().clone()
    wp.save(path, {"weight": np.ones((1, 1), np.float32), "scale": np.ones(1, np.float32)})
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(wp.WeightpackError, match="checksum"):
        wp.torch.restore(path, module, transforms={"weight": lambda w, source: w * source["scale"]})
    assert_array_equal(module.weight.detach(), before)


@pytest.mark.parametrize("word", ["kernel", "weights"])
def test_a_graph_takes_the_kinds_of_pytorchs_layers(word):
    module = nn.Sequential()
    module.conv = nn.Conv2d(3, 3, 3, bias=False)
    module.each = nn.Conv2d(3, 6, 2, groups=3, bias=False)
    module.norm = nn.BatchNorm2d(6)
    module.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module.fc = nn.Linear(6, 6, bias=False)
    module(CHANNELS_FIRST)
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.nn.conv2d(IMAGES, tf.get_variable(f"conv/{word}", (3, 3, 3, 3)), padding="VALID")
        kernel = tf.get_variable(f"each/depthwise_{word}", (2, 2, 3, 2))
        x = tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "VALID")
        parts = ("moving_mean", "moving_variance", "beta", "gamma")
        x = tf.nn.batch_normalization(x, *(tf.get_variable(f"norm/{p}", 6) for p in parts), 1e-5)
        x = tf.reduce_mean(x, (1, 2)) @ tf.get_variable(f"fc/{word}", (6, 6))
        wp.tf.restore(wp.torch.capture(module), session)
        assert_allclose(session.run(x), module.eval()(CHANNELS_FIRST).detach(), atol=1e-5)


def test_a_square_matrix_under_another_word_needs_a_transform():
    saved = wp.torch.capture(nn.ModuleDict({"fc": nn.Linear(3, 3, bias=False)}))
    with tf.Graph().as_default(), tf.Session() as session:
        tf.get_variable("fc/w", (3, 3))
        with pytest.raises(wp.RestoreError, match="give a transform"):
            wp.tf.restore(saved, session)

"""A SavedModel without a default signature gives TensorFlow's outputs, or says what it has."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightpack as wp

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
SPEC = tf.TensorSpec((None, 4))


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.numpy().dtype)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


class Module(tf.Module):
    def __init__(self):
        self.parts = {"a/b.c": tf.Variable(1.5, name="same"), "z": tf.Variable(-4.0, name="same")}
        self.shift = tf.constant([1.0, 2.0, 3.0, 4.0])

    @tf.function
    def __call__(self, x, training=False, momentum=0.9, center=True):
        y = x * self.parts["z"] + self.parts["a/b.c"] - (0.0 if center is False else self.shift)
        return {"y": y * momentum if training else y, "b": [x + 1]}


def saved(folder, *traces):
    module = Module()
    for arguments in traces:
        module.__call__.get_concrete_function(**{"x": SPEC, "center": None} | arguments)
    tf.saved_model.save(module, folder, signatures={})
    return module


def test_the_call_for_inference_runs_before_and_after_a_conversion(tmp_path):
    traces = ({"training": on, "momentum": tf.TensorSpec(())} for on in (True, False))
    theirs = saved(tmp_path / "model", *traces)(X)
    wp.convert(tmp_path / "model", tmp_path / "model.npz")
    for source, inputs in (("model", X), ("model.npz", {"x": X})):
        ours = wp.run(tmp_path / source, inputs)
        assert_same(ours["y"], theirs["y"])
        assert_same(ours["b/0"], theirs["b"][0])


def test_nested_and_keyword_inputs_keep_their_places(tmp_path):
    module = tf.Module()
    module.__call__ = tf.function(lambda pair, *, z, c: (pair["b"] - 2 * pair["a"]) * z + c)
    theirs = module.__call__({"b": tf.constant(X), "a": tf.exp(X)}, z=tf.sin(X), c=tf.cos(X))
    tf.saved_model.save(module, tmp_path, signatures={})
    inputs = {"pair/b": X, "pair/a": np.exp(X), "z": np.sin(X), "c": np.cos(X)}
    assert_same(wp.run(tmp_path, inputs)["output_0"], theirs)


def test_a_keras_model_runs_and_shows_its_layers(tmp_path):
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Dense(3, input_shape=(4,)), layers.BatchNormalization(), layers.Dropout(0.5)]
    )
    model(X, training=True)
    tf.saved_model.save(model, tmp_path, signatures={})
    assert_same(wp.run(tmp_path, X)["output_0"], model(X))
    with wp.open(tmp_path) as archive:
        assert archive.layers


@pytest.mark.parametrize(
    ("traces", "message"),
    [
        ([], "no __call__.*no functions"),
        ([{"training": True}], "no __call__.*training=True"),
        ([{"center": True}, {"center": False}], "no __call__.*center=False"),
        ([{}, {"x": tf.TensorSpec((2, 1))}], r"more than one __call__.*x=float32\(2, 1\)"),
    ],
)
def test_a_module_without_one_call_for_inference_is_refused(traces, message, tmp_path):
    saved(tmp_path / "model", *traces)
    wp.convert(tmp_path / "model", tmp_path / "model.npz")
    for source, inputs in (("model", X), ("model.npz", {"x": X})):
        with pytest.raises(wp.UnsupportedError, match=f"(?s)without a signature.*{message}"):
            wp.run(tmp_path / source, inputs)
    with wp.open(tmp_path / "model") as archive:
        assert not archive.layers


def test_signatures_without_a_default_are_listed(tmp_path):
    module = tf.Module()
    module.up = tf.function(lambda x: {"y": x + 1}, input_signature=[SPEC])
    module.down = tf.function(lambda x: {"y": x - 1}, input_signature=[SPEC])
    tf.saved_model.save(module, tmp_path, {"up": module.up, "down": module.down})
    for inputs in (X, {"up:x": X}):
        with pytest.raises(wp.UsageError, match=r"(?s)several signatures.*'down:y'.*'up:y'"):
            wp.run(tmp_path, inputs)
    assert_same(wp.run(tmp_path, X, outputs="down:y")["down:y"], module.down(X)["y"])

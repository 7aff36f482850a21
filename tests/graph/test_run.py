"""`run` finds a graph's inputs and outputs, gives TensorFlow's values, and refuses clearly."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import ROOT, RUN, command, python, random, refused, session

import weightpack as wp

BARS = ROOT / "fixtures" / "bars"
IMAGES, PROBABILITIES = (np.load(BARS / f"{name}.npy") for name in ("images", "probabilities"))
X = random(5, 3)


def dense(x, name, units=3):
    return tf.matmul(x, tf1.get_variable(f"{name}/kernel", (x.shape[-1], units)), name=name)


def saved(folder, build, feeds=None):
    """The checkpoint's path, and TensorFlow's value of what `build` gives."""
    with session() as live:
        wanted = build(tf1.placeholder("float32", (None, 3), "x"))
        live.run(tf1.global_variables_initializer())
        path = tf1.train.Saver().save(live, f"{folder}/model")
        return path, wanted is not None and live.run(wanted, {"x:0": X} | (feeds or {}))


def train(logits):
    labels = tf1.placeholder("int32", (None,), "labels")
    loss = tf1.losses.sparse_softmax_cross_entropy(labels, logits)
    tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1, "int32"), labels), "float32"))
    tf1.train.AdamOptimizer().minimize(loss)


def assert_close(found, wanted):
    assert found.dtype == wanted.dtype
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("ending", ["", ".npz", ".h5", ".safetensors", ".ckpt"])
def test_a_conversion_runs_as_its_source(tmp_path, ending):
    wp.convert(BARS, tmp_path / f"a{ending}", no_optimizer=True, rename={"fc": "head"})
    assert_close(wp.run(tmp_path / f"a{ending}", IMAGES)["probabilities:0"], PROBABILITIES)


def test_a_half_precision_copy_computes_in_the_graphs_dtype(tmp_path):
    wp.convert(BARS, tmp_path / "a.npz", dtype="float16", no_optimizer=True)
    (found,) = wp.run(tmp_path / "a.npz", IMAGES).values()
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, PROBABILITIES, atol=5e-3)


def test_a_bare_checkpoint_takes_a_graph(tmp_path):
    wp.convert(BARS, tmp_path / "a.npz", no_graph=True)
    with refused("no graph of its model.*graph="):
        wp.run(tmp_path / "a.npz", IMAGES)
    found = wp.run(tmp_path / "a.npz", IMAGES, graph=BARS / "model.ckpt-60.meta")
    assert_close(found["probabilities:0"], PROBABILITIES)
    with refused("is not the graph of"):
        wp.run(RUN, IMAGES, graph=BARS)


def test_any_tensor_is_fed_or_asked_for_under_the_callers_name():
    inner = wp.run(BARS, {"images:0": IMAGES}, outputs=["Relu", "Conv2D:0", "conv1/bias"])
    assert list(inner) == ["Relu", "Conv2D:0", "conv1/bias"]
    assert_close(np.maximum(inner["Conv2D:0"] + inner["conv1/bias"], 0), inner["Relu"])
    found = wp.run(BARS, {"Relu": inner["Relu"].astype(float)}, outputs="probabilities")
    assert_close(found["probabilities"], PROBABILITIES)


def test_an_open_archive_runs_again_with_other_inputs_and_outputs():
    with wp.open(BARS) as model:
        wp.run(model, IMAGES, outputs=["logits", "fc/bias"])["fc/bias"][:] = 9
        for count in (1, 3):
            assert_close(wp.run(model, IMAGES[:count])["probabilities:0"], PROBABILITIES[:count])


def test_the_output_of_a_training_graph_is_its_logits_and_no_dead_end(tmp_path):
    def build(x):
        hidden = dense(x, "hidden")
        tf.sigmoid(hidden)
        train(logits := dense(tf.tanh(hidden), "logits"))
        return logits

    path, wanted = saved(tmp_path, build)
    assert_close(wp.run(path, X)["logits:0"], wanted)


def test_two_heads_in_training_are_listed_with_their_shapes(tmp_path):
    path, _ = saved(tmp_path, lambda x: (train(dense(x, "a", 2)), train(dense(x, "b", 4)))[0])
    with refused(r"'a:0', of shape \(None, 2\)\n  'b:0', of shape \(None, 4\)"):
        wp.run(path, X)


def test_a_graph_without_labels_gives_all_its_ends_and_takes_a_tuple(tmp_path):
    def build(x):
        return [dense(x, "a"), dense(tf1.placeholder("float32", (None, 3), "y"), "b")]

    path, wanted = saved(tmp_path, build, {"y:0": 2 * X})
    found = wp.run(path, (X, 2 * X))
    assert list(found) == ["a:0", "b:0"]
    assert_close(np.array(list(found.values())), np.array(wanted))
    with refused(r"takes 2 inputs, and got 1(.|\n)*'y:0', of shape \(None, 3\)"):
        wp.run(path, X)
    with refused(r"more inputs are needed for 'b'.*\n  'y:0', of shape \(None, 3\)"):
        wp.run(path, {"x": X}, outputs=["b"])


@pytest.mark.parametrize("how", ["placeholder", "default", "constant"])
def test_training_is_off_however_the_graph_says_so(tmp_path, how):
    def build(x):
        flag = {
            "placeholder": lambda: tf1.placeholder("bool", (), "is_training"),
            "default": lambda: tf1.placeholder_with_default(True, (), "is_training"),
            "constant": lambda: tf.constant(False, name="is_training"),
        }[how]()
        y = tf1.nn.dropout(dense(x, "fc"), keep_prob=tf1.placeholder("float32", name="keep_prob"))
        return tf.identity(tf1.cond(flag, lambda: y - tf.reduce_mean(y, 0), lambda: y - 1), "y")

    off = {"is_training:0": False, "keep_prob:0": 1.0}
    path, wanted = saved(tmp_path, build, off)
    for switches in ({}, off):
        assert_close(wp.run(path, {"x": X} | switches, outputs=["y"])["y"], wanted)
    for switch in ({"keep_prob": 0.5}, {"is_training": True}):
        with refused("asks for training"):
            wp.run(path, {"x": X} | switch, outputs=["y"])


def test_all_that_cannot_run_is_named_at_once_and_nothing_runs(tmp_path):
    def build(x):
        noisy = tf.add(x, tf.random.normal((3,)), "noisy")
        text = tf.strings.to_number(tf.io.read_file(str(tmp_path / "absent")))
        y = tf1.py_func(lambda y: y, [dense(noisy, "fc") + text], tf.float32)
        tf.identity(y, "y")

    path, _ = saved(tmp_path, build)
    with pytest.raises(wp.UnsupportedError) as caught:
        wp.run(path, X, outputs=["y"])
    causes = ("RandomStandardNormal (it is random)", "ReadFile (it touches", "PyFunc (it runs")
    assert [cause for cause in causes if cause not in str(caught.value)] == []
    found = wp.run(path, {"noisy": X}, outputs=["fc"])["fc"]
    assert_close(found, X @ wp.load(path)["fc/kernel"])


def test_an_attribute_that_no_row_handles_is_refused(tmp_path):
    path, _ = saved(tmp_path, lambda x: tf.abs(dense(x, "fc"), "y"))
    meta = tf1.MetaGraphDef.FromString((tmp_path / "model.meta").read_bytes())
    next(node for node in meta.graph_def.node if node.name == "y").attr["saturate"].b = True
    (tmp_path / "model.meta").write_bytes(meta.SerializeToString())
    with refused("Abs with the attribute 'saturate', at 'y'\n.*--output 'fc:0'"):
        wp.run(path, X)


@pytest.mark.parametrize(
    ("inputs", "outputs", "cause"),
    [
        (IMAGES[0], None, r"shape \(None, 12, 12, 1\), found \(12, 12, 1\). Add an axis"),
        (IMAGES.transpose(0, 3, 1, 2), None, "Put the channels last"),
        ("images.npy", None, "Expected numbers"),
        (IMAGES * 1j, None, "to be float32, found complex64"),
        (IMAGES, ["logit"], "no tensor 'logit'. Did you mean 'logits'"),
        (IMAGES, ["logits:3"], "'logits:3' is no output"),
        ({"images": IMAGES, "images:0": IMAGES}, None, "given twice"),
        ({"labels": [0.5]}, ["labels"], "to be int32, found float64"),
        ({"Relu": IMAGES}, ["logits"], r"Convolution '\w+' can't take .* takes 8 channels"),
    ],
)
def test_bad_arguments(inputs, outputs, cause):
    with refused(cause):
        wp.run(BARS, inputs, outputs=outputs)


def test_tensors_are_freed_after_their_last_use(tmp_path):
    def build(x):
        x = dense(x, "fc", 1000)
        for _ in range(50):
            x = tf.sin(x)

    path, _ = saved(tmp_path, build)
    tracemalloc.start()
    (found,) = wp.run(path, random(1000, 3)).values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * found.nbytes


def test_the_command(tmp_path):
    arguments = ("run", BARS, "--input", f"images={BARS / 'images.npy'}")
    assert "probabilities:0  float32 (4, 2)\n[[0.9" in command(*arguments).stdout
    command(*arguments, "--output", "probabilities", "--save", tmp_path / "out.npz")
    assert_close(np.load(tmp_path / "out.npz")["probabilities"], PROBABILITIES)
    assert "--force" in command(*arguments, "--save", tmp_path / "out.npz", status=2).stderr
    loss = "sparse_softmax_cross_entropy_loss/value"
    assert "\n  'labels:0', of shape" in command(*arguments, "--output", loss, status=2).stderr


def test_no_framework_is_loaded():
    script = f"""
import sys, numpy, weightpack
weightpack.run({str(BARS)!r}, numpy.ones((1, 12, 12, 1)))
print(sorted({{"tensorflow", "keras", "torch", "jax", "scipy"}} & set(sys.modules)))"""
    assert python("-c", script).stdout.strip() == "[]"

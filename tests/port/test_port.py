"""`port` writes code that reads well, checks it, and never costs a folder."""

import ast
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import ROOT, command, keras_of, python, random, refused, session, snapshot
from porting import ported

import weightpack as wp
from weightpack._port.rules import arithmetic

torch = pytest.importorskip("torch")

BARS = ROOT / "fixtures" / "bars"
IMAGES, PROBABILITIES = (np.load(BARS / f"{name}.npy") for name in ("images", "probabilities"))
EXPECTED = Path(__file__).parent / "expected"


def residual(keras):
    layers = keras.layers
    x = layers.Conv2D(4, 3, padding="same", name="stem")(images := keras.Input((8, 8, 3), name="x"))
    for name, width in (("block1", 4), ("block2", 8)):
        y = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"{name}_expand")(x)
        y = layers.ReLU(name=f"{name}_relu")(layers.BatchNormalization(name=f"{name}_norm")(y))
        x = layers.Add(name=f"{name}_add")([x, layers.Conv2D(4, 1, name=f"{name}_project")(y)])
    x = layers.Dropout(0.25, name="dropout")(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(5, name="head")(x)), random(3, 8, 8, 3)


def encoder(keras):
    layers = keras.layers
    x = layers.Embedding(20, 8, name="words")(
        ids := keras.Input((None,), dtype="int32", name="ids")
    )
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(16, "gelu")(x)))
    return keras.Model(ids, layers.Dense(3, name="tags")(x)), np.arange(14).reshape(2, 7)


def assert_gives(model, x, wanted):
    np.testing.assert_allclose(model(torch.tensor(x)).detach(), wanted, rtol=1e-4, atol=1e-5)


def assert_reads_as(folder, name):
    """After a change that is meant, run this with WEIGHTPACK_REWRITE=1, and review the files."""
    code = (folder / "model.py").read_text("utf-8")
    if os.environ.get("WEIGHTPACK_REWRITE"):
        (EXPECTED / f"{name}.py").write_text(code, "utf-8")
    assert code == (EXPECTED / f"{name}.py").read_text("utf-8")


def test_a_tf1_checkpoint(tmp_path):
    model = ported(BARS, tmp_path / "port")
    assert_gives(model, IMAGES, PROBABILITIES)
    assert not model.training
    assert sorted(os.listdir(tmp_path)) == ["port"]
    assert_reads_as(tmp_path / "port", "bars")


@pytest.mark.parametrize("build", [residual, encoder])
def test_a_keras_model(tmp_path, build):
    keras = keras_of(3)
    keras.backend.clear_session()
    original, x = build(keras)
    original.save(tmp_path / f"{build.__name__}.keras")
    assert_gives(ported(tmp_path / f"{build.__name__}.keras", tmp_path / "port"), x, original(x))
    assert_reads_as(tmp_path / "port", build.__name__)


def test_inputs_and_outputs_come_in_the_order_given(tmp_path):
    inner = wp.run(BARS, IMAGES, outputs=["Relu", "MaxPool", "logits"])
    example = {"Relu": inner["Relu"], "images": IMAGES}
    keywords = {"inputs": ["images", "Relu:0"], "outputs": ["logits", "Conv2D"]}
    model = ported(BARS, tmp_path / "port", example=example, **keywords)
    logits, first = model(torch.tensor(IMAGES), torch.tensor(inner["Relu"]))
    np.testing.assert_allclose(logits.softmax(-1).detach(), PROBABILITIES, atol=1e-6)
    assert first.shape == (4, 12, 12, 8)


def test_no_name_in_a_file_becomes_code(tmp_path):
    keras = keras_of(3)
    names = ['x = __import__("os")', '"""\nraise SystemExit', "forward", "class", "A b", "a_b", "9"]
    layers = [keras.layers.Dense(2, "tanh", name=name) for name in [*names, "ñ", "training"]]
    original = keras.Sequential([keras.Input((2,), name="torch"), *layers])
    original.save(path := tmp_path / '"""+exit()+""".keras')
    assert_gives(ported(path, tmp_path / "port"), random(3, 2), original(random(3, 2)))
    code = (tmp_path / "port" / "model.py").read_text("ascii")
    assert not {"__import__", "SystemExit", "exit"} & {
        node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)
    }


def test_all_that_cannot_be_written_is_named_with_the_cut(tmp_path):
    with session() as live:
        x = tf.math.real(
            tf.signal.rfft(tf1.placeholder("float32", (None, 4), "x")), name="spectrum"
        )
        y = tf.matmul(x, tf1.get_variable("fc/kernel", (3, 2)), name="y")
        tf.where(y > 0, name="found")
        live.run(tf1.global_variables_initializer())
        path = tf1.train.Saver().save(live, f"{tmp_path}/model")
    with refused(r"(?s)can't be ported:.*RFFT.*Real.*Where.*--input 'spectrum:0'.*--output '"):
        wp.port(path, tmp_path / "port")
    with refused("does not state the shape of 'spectrum'.*spectrum=FILE.npy"):
        wp.port(path, tmp_path / "port", inputs=["spectrum"], outputs=["y"])
    assert not (tmp_path / "port").exists()
    x = random(5, 3)
    model = ported(path, tmp_path / "port", example=x, inputs=["spectrum"], outputs=["y"])
    assert_gives(model, x, x @ wp.load(path)["fc/kernel"])


def test_a_model_that_differs_leaves_nothing_and_spares_the_old_port(tmp_path, monkeypatch):
    wp.port(BARS, tmp_path / "old")
    before = snapshot(tmp_path)
    monkeypatch.setitem(arithmetic.ACTIVATIONS, "relu", "F.elu($0)")
    for name in ("new", "old"):
        with refused("differs from the original's by .* Nothing was written"):
            wp.port(BARS, tmp_path / name, overwrite=True)
    assert snapshot(tmp_path) == before


def test_only_a_port_is_replaced_and_only_when_asked(tmp_path):
    assert wp.port(BARS, tmp_path) < 1e-5
    (tmp_path / "model.py").write_text("# edited")
    with refused("already exists"):
        wp.port(BARS, tmp_path)
    assert (tmp_path / "model.py").read_text() == "# edited"
    wp.port(BARS, tmp_path, overwrite=True)
    (tmp_path / "train.py").touch()
    with refused("holds 'train.py', so a port never replaces it"):
        wp.port(BARS, tmp_path, overwrite=True)


def test_the_command_prints_the_error(tmp_path):
    example = f"images={BARS / 'images.npy'}"
    done = command("port", BARS, tmp_path / "port", "--input", example, "--output", "logits")
    assert float(done.stdout.split("largest error is ")[1].rstrip(".\n")) < 1e-5


def test_without_pytorch_it_is_unchecked_and_says_how_to_check(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from weightpack._cli.main import main; main()"
    )
    done = python("-c", script, "port", BARS, tmp_path / "a b", "--output", "logits")
    assert "unchecked" in done.stdout
    assert f"weightpack port {BARS} '{tmp_path}/a b' --output=logits --force" in done.stdout
    assert sorted(os.listdir(tmp_path / "a b")) == ["model.py", "weights.safetensors"]


def test_a_recurrent_layer_drops_the_same_inputs_at_every_step(tmp_path):
    keras, x = keras_of(3), random(2, 5, 30)
    layer = keras.layers.GRU(3, dropout=0.5, recurrent_dropout=0.25, name="gru")
    noise = keras.layers.GaussianNoise(1.0, name="noise")
    keras.Sequential([keras.Input((5, 30)), noise, layer]).save(tmp_path / "a.keras")
    with pytest.warns(
        wp.WeightpackWarning, match="GaussianNoise 'noise', the recurrent_dropout of"
    ):
        model = ported(tmp_path / "a.keras", tmp_path / "port")
    assert_gives(model, x, layer(x))
    given = torch.tensor(x, requires_grad=True)
    model.train()(given).sum().backward()
    is_dropped = given.grad == 0
    assert is_dropped.any()
    assert (is_dropped == is_dropped[:, :1]).all()


def test_a_tf1_dropout_keeps_its_noise_shape(tmp_path):
    with session() as live:
        x = tf1.placeholder("float32", (None, 6, 40), "x") * tf1.get_variable("scale", (40,))
        tf.identity(tf.nn.dropout(x, 0.5, noise_shape=(tf.shape(x)[0], 1, 40)), "y")
        live.run(tf1.global_variables_initializer())
        path = tf1.train.Saver().save(live, f"{tmp_path}/model")
    is_dropped = ported(path, tmp_path / "port").train()(torch.ones(2, 6, 40)) == 0
    assert is_dropped.any()
    assert (is_dropped == is_dropped[:, :1]).all()


@pytest.mark.parametrize(("join", "axis"), [(tf.concat, 0), (tf.concat, 1), (tf.stack, 1)])
def test_the_outputs_of_an_unrolled_layer_stay_one_tensor(tmp_path, join, axis):
    cells, x = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells"), random(2, 9, 3)
    with session() as live:
        steps = tf.unstack(tf1.placeholder("float32", (None, 9, 3), "x"), axis=1)
        outputs, _ = tf1.nn.static_rnn(cells.BasicLSTMCell(4), steps, dtype="float32")
        keep = tf1.placeholder("float32", name="keep_prob")
        y = tf.identity(join([tf1.nn.dropout(each, keep) for each in outputs], axis), "y")
        live.run(tf1.global_variables_initializer())
        path = tf1.train.Saver().save(live, f"{tmp_path}/model")
        wanted = live.run(y, {"x:0": x, keep: 1})
    model = ported(path, tmp_path / "port", outputs=["y"])
    assert_gives(model, x, wanted)
    assert [type(each) for each in model.children()] == [torch.nn.LSTM, torch.nn.Dropout]

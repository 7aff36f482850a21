"""A ported model takes any checkpoint of its run, and trains on as the original does."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from porting import ported

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(16, 6, 6, 2)).astype("float32")
SEQUENCES = RANDOM.normal(size=(16, 5, 4)).astype("float32")
TARGETS = RANDOM.normal(size=(16, 3)).astype("float32")


def layers_v1():
    from tf_keras.src.legacy_tf_layers import convolutional, core, normalization

    return SimpleNamespace(
        conv=convolutional.conv2d,
        norm=normalization.batch_normalization,
        dense=core.dense,
        dropout=core.dropout,
    )


def losses_of(model, optimizer, x, steps=10):
    model.train()
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(torch.from_numpy(x)) - torch.from_numpy(TARGETS)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def outputs_of(model, x):
    return model.eval()(torch.from_numpy(x)).detach().numpy()


def each(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A TF1 run, with a port of its first checkpoint and what followed its second."""
    folder, layers = tmp_path_factory.mktemp("run"), layers_v1()
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.set_random_seed(0)
        x = tf1.placeholder("float32", (None, 6, 6, 2), "x")
        training = tf1.placeholder_with_default(False, (), "training")
        y = layers.conv(x, 4, 3, use_bias=False, name="conv")
        y = tf.nn.relu(layers.norm(y, momentum=0.8, training=training, name="norm"))
        y = layers.dense(tf.reshape(y, (-1, 64)), 8, tf.tanh, name="hidden")
        features = tf.multiply(y, np.arange(8, dtype="float32") / 8, name="features")
        y = tf.identity(layers.dense(features, 3, name="head"), "out")
        loss = tf.reduce_mean(tf.square(y - TARGETS))
        with tf.control_dependencies(tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)):
            step = tf1.train.AdamOptimizer(0.01).minimize(loss, tf1.train.create_global_step())
        saver = tf1.train.Saver()
        session.run(tf1.global_variables_initializer())

        def train(steps):
            return [session.run([loss, step], {x: IMAGES, training: True})[0] for _ in range(steps)]

        train(1)
        early = saver.save(session, str(folder / "early"))
        train(5)
        found = SimpleNamespace(early=early, later=saver.save(session, str(folder / "later")))
        found.bare = saver.save(session, str(folder / "bare"), write_meta_graph=False)
        found.outputs, found.features = session.run([y, features], {x: IMAGES})
        found.losses = train(10)
        found.statistics = session.run([v for v in tf1.global_variables() if "moving" in v.name])
    found.Model = type(ported(early, folder / "port", outputs="out"))
    return found


@pytest.mark.parametrize("form", ["with its graph", "without", "npz"])
def test_a_tf1_run_goes_on_in_pytorch(run, form, tmp_path):
    source = run.later if form == "with its graph" else run.bare
    if form == "npz":
        wp.convert(source, source := tmp_path / "later.npz")
    model = run.Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    wp.torch.restore(source, model, optimizer)
    np.testing.assert_allclose(outputs_of(model, IMAGES), run.outputs, atol=1e-5)
    np.testing.assert_allclose(losses_of(model, optimizer, IMAGES), run.losses, rtol=1e-3)
    (norm,) = each(model, nn.BatchNorm2d)
    np.testing.assert_allclose([norm.running_mean, norm.running_var], run.statistics, atol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda m: torch.compile(m, backend="eager"), lambda m: nn.Sequential(m)],
)
def test_a_wrapped_port_is_filled(run, wrap):
    model = run.Model()
    wp.torch.restore(run.bare, wrap(model))
    np.testing.assert_allclose(outputs_of(model, IMAGES), run.outputs, atol=1e-5)


def test_a_port_without_its_head_is_filled(run, tmp_path):
    model = type(ported(run.early, tmp_path / "port", outputs="features"))()
    report = wp.torch.restore(run.later, model, torch.optim.Adam(model.parameters()))
    assert "head/kernel" in report.unused
    np.testing.assert_allclose(outputs_of(model, IMAGES), run.features, atol=1e-5)


def test_a_capture_of_the_port_and_a_renamed_source_fill_it(run):
    first, second = run.Model(), run.Model()
    moved = wp.edit(run.bare, rename={"hidden": "other"})
    wp.torch.restore(moved, first, rename={"other": "hidden"}, example=IMAGES)
    wp.torch.restore(wp.torch.capture(first), second)
    np.testing.assert_allclose(outputs_of(second, IMAGES), run.outputs, atol=1e-5)


def test_another_models_checkpoint_is_refused(run):
    tensors = dict(wp.load(run.bare))
    with pytest.raises(wp.RestoreError, match=r"expected shape \(64, 8\).*found shape \(8, 64\)"):
        wp.torch.restore(tensors | {"hidden/kernel": tensors["hidden/kernel"].T}, run.Model())
    with pytest.raises(wp.RestoreError, match=r"head\.weight"):
        wp.torch.restore(wp.edit(run.bare, exclude="head/*"), run.Model())


@pytest.mark.parametrize("change", [{"order": [0, 7]}, {"view": "x"}, {"tensor": "nothing"}])
def test_a_bad_recipe_is_named(run, change, tmp_path):
    with wp.open(run.Model.weights_file) as written:
        metadata = json.loads(json.dumps(dict(written.metadata)))
    metadata["port_recipes"]["head.weight"] |= change
    file = tmp_path / "weights.safetensors"
    wp.save(file, dict(wp.load(run.Model.weights_file)), metadata=metadata)
    model = type("Model", (run.Model,), {"weights_file": file})()
    with pytest.raises(wp.DamagedError, match=r"recipe for 'head\.weight' is malformed"):
        wp.torch.restore(run.bare, model)


def test_a_port_that_has_lost_its_recipes_is_refused(run, tmp_path):
    model = type("Model", (run.Model,), {"weights_file": tmp_path / "weights.safetensors"})()
    with pytest.raises(wp.RestoreError, match="Put it back"):
        wp.torch.restore(run.bare, model)


def test_a_tf1_graphs_rates_are_kept(tmp_path):
    layers = layers_v1()
    with tf.Graph().as_default(), tf1.Session() as session:
        y = tf1.placeholder("float32", (None, 6, 6, 2), "x")
        flag = tf1.placeholder_with_default(False, (), "is_training")
        y = layers.norm(y, momentum=0.7, training=flag, fused=False)
        y = layers.norm(layers.conv(y, 2, 1), momentum=0.6, training=True)
        y = layers.dropout(y, 0.1, training=flag)
        rates = [
            tf.cond(flag, lambda: 0.2, lambda: 0.0),
            0.3 * tf.cast(flag, "float32"),
            1 - tf1.placeholder_with_default(0.6, (), "keep"),
            1 - tf1.placeholder_with_default(1.0, (), "fed"),
        ]
        for rate in rates:
            y = tf.nn.dropout(layers.conv(y, 2, 1), rate)
        tf.identity(y, "out")
        session.run(tf1.global_variables_initializer())
        saved = tf1.train.Saver().save(session, str(tmp_path / "model"))
    model = type(ported(saved, tmp_path / "port", outputs="out"))(dropout=0.5)
    assert [norm.momentum for norm in each(model, nn.BatchNorm2d)] == [0.3, 0.4]
    assert [dropout.p for dropout in each(model, nn.Dropout)] == [0.1, 0.2, 0.3, 0.4, 0.5]


def attending(keras):
    x = keras.Input((5, 4))
    # A beta before a batch norm would have no gradient, and Adam would move it by rounding errors.
    y = keras.layers.LayerNormalization(center=False)(
        x + keras.layers.MultiHeadAttention(2, 3)(x, x)
    )
    y = keras.layers.BatchNormalization(momentum=0.8)(y)
    return keras.Model(x, keras.layers.Dense(3)(keras.layers.Flatten()(y)))


def recurrent(keras):
    layers = keras.layers
    both_ways = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    return keras.Sequential([keras.Input((5, 4)), both_ways, layers.LSTM(6), layers.Dense(3)])


@pytest.mark.parametrize(("build", "suffix"), [(attending, ".h5"), (recurrent, ".keras")])
def test_a_keras_run_goes_on_in_pytorch(build, suffix, tmp_path):
    keras = pytest.importorskip("keras", minversion="3")
    keras.utils.set_random_seed(0)
    build(keras).save(tmp_path / f"early{suffix}")
    original = build(keras)  # whose layers have other counters
    original.compile(keras.optimizers.Adam(0.01, epsilon=1e-8), "mse", run_eagerly=True)
    for _ in range(3):
        original.train_on_batch(SEQUENCES, TARGETS)
    original.save_weights(tmp_path / "later.weights.h5")
    model = type(ported(tmp_path / f"early{suffix}", tmp_path / "port"))()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    wp.torch.restore(tmp_path / "later.weights.h5", model, optimizer)
    np.testing.assert_allclose(outputs_of(model, SEQUENCES), original(SEQUENCES), atol=1e-5)
    expected = []
    for _ in range(10):
        original.reset_metrics()
        expected.append(original.train_on_batch(SEQUENCES, TARGETS))
    np.testing.assert_allclose(losses_of(model, optimizer, SEQUENCES), expected, rtol=1e-3)
    for norm in each(model, nn.BatchNorm1d):
        np.testing.assert_allclose(norm.running_mean, original.layers[-3].moving_mean, atol=1e-3)


def regularized(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(3, 3),
            layers.BatchNormalization(momentum=0.7),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(3),
            layers.BatchNormalization(momentum=0.6),
        ]
    )


def test_a_saved_model_keeps_its_rates_and_takes_a_checkpoint(tmp_path):
    keras = pytest.importorskip("tf_keras")
    regularized(keras).save(tmp_path / "saved")
    model = ported(tmp_path / "saved", tmp_path / "port")
    assert [norm.momentum for norm in each(model, nn.BatchNorm2d | nn.BatchNorm1d)] == [0.3, 0.4]
    assert [dropout.p for dropout in each(model, nn.Dropout)] == [0.25]
    other = regularized(keras)
    wp.torch.restore(tf.train.Checkpoint(model=other).save(str(tmp_path / "later")), model)
    np.testing.assert_allclose(outputs_of(model, IMAGES), other(IMAGES), atol=1e-5)


def test_an_export_that_states_no_rates_is_warned_of(tmp_path):
    regularized(pytest.importorskip("keras", minversion="3")).export(tmp_path / "saved")
    with pytest.warns(wp.WeightpackWarning, match="how to train dropout and batch norm"):
        wp.port(tmp_path / "saved", tmp_path / "port")

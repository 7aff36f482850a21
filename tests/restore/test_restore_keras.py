"""Restoring into Keras models, modules and checkpoints, from each kind of file that they write."""

from functools import cache

import h5py
import models
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, damage, keras_of, random, refused, warns
from models import FILES, SEQUENCES, X, assert_close, mixed, mlp, save, subclassed, train, values

import weightpack as wp
import weightpack.tf


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A folder with each kind of file, the model's outputs then, and its weights 3 steps later."""

    @cache
    def run(keras):
        model, optimizer = mixed(keras), keras.optimizers.Adam(0.01, amsgrad=True)
        train(model, optimizer, 3, SEQUENCES)
        folder, outputs = tmp_path_factory.mktemp("run"), model(SEQUENCES)
        for name in FILES:
            save(folder, name, model, optimizer)
        train(model, optimizer, 3, SEQUENCES)
        return folder, outputs, values(model)

    return run


@pytest.mark.parametrize("into", [2, 3])
@pytest.mark.parametrize("name", FILES)
def test_every_file_continues_in_every_keras(tmp_path, saved_run, keras, name, into):
    other, (folder, outputs, later) = keras_of(into), saved_run(keras)
    wp.convert(folder / name, tmp_path / "out.npz")
    fresh, adam = mixed(other), other.optimizers.Adam(0.01, amsgrad=True)
    report = wp.tf.restore(tmp_path / "out.npz", fresh, adam)
    assert report.unused == []
    np.testing.assert_allclose(fresh(SEQUENCES), outputs, atol=1e-6)
    train(fresh, adam, 3, SEQUENCES)
    assert_close(values(fresh), later)


@pytest.mark.parametrize("name", FILES)
def test_roles_pair_each_slot_with_its_weight(tmp_path, keras, name):
    model, optimizer = mlp(keras, "abcd", (5, 5, 5, 3)), keras.optimizers.Adam()
    train(model, optimizer, 2)
    expected = {
        (np.array(weight).tobytes(), kind): np.array(slots[index]).tobytes()
        for kind, slots in (("m", optimizer._momentums), ("v", optimizer._velocities))
        for index, weight in enumerate(model.trainable_variables)
    }
    with wp.open(save(tmp_path, name, model, optimizer)) as archive:
        slots = {n: info for n, info in archive.info.items() if info.role == "slot"}
        found = {
            (archive[i.variable].tobytes(), i.slot): archive[n].tobytes() for n, i in slots.items()
        }
        stripped = wp.edit(archive, no_optimizer=True, clean_names=True)
        assert sorted(a.tobytes() for a in stripped.values()) == sorted(
            a.tobytes() for a in values(model).values()
        )
        if name != "model.weights.h5" or keras.__version__ >= "3":
            assert any(name.endswith("d/kernel") for name in stripped)
    assert found == expected


@pytest.mark.parametrize("into", [2, 3])
@pytest.mark.parametrize("name", ["capture.npz", "model.weights.h5"])
def test_a_subclassed_model(tmp_path, keras, name, into):
    model, optimizer = subclassed(keras), keras.optimizers.AdamW(0.01)
    train(model, optimizer, 2)
    fresh, adam = subclassed(keras_of(into)), keras_of(into).optimizers.AdamW(0.01)
    same = keras is keras_of(into) or name == "capture.npz"  # they order their weights differently
    wp.tf.restore(save(tmp_path, name, model, optimizer), fresh, adam if same else None)
    for pair in ((model, optimizer), (fresh, adam)):
        train(*pair, 2 * same)
    np.testing.assert_allclose(fresh(X), model(X), atol=1e-5)


@pytest.mark.parametrize("name", FILES)
def test_more_kinds_of_layer_from_keras_2(tmp_path, name):
    def build(keras):
        layers = keras.layers
        inputs = keras.Input((6,), dtype="int32")
        x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(
            layers.Embedding(9, 4)(inputs)
        )
        x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x))
        x = layers.Reshape((2, 3, 4))(
            layers.TimeDistributed(layers.Dense(4))(layers.Dropout(0.5)(x))
        )
        x = layers.SeparableConv2D(4, 1)(layers.DepthwiseConv2D(1)(x))
        return keras.Model(inputs, x)

    old, new = build(keras_of(2)), build(keras_of(3))
    old.set_weights([random(*w.shape, seed=n) for n, w in enumerate(old.weights)])
    wp.tf.restore(save(tmp_path, name, old, keras_of(2).optimizers.SGD()), new)
    tokens = np.arange(12).reshape(2, 6) % 9
    np.testing.assert_allclose(new(tokens), old(tokens), rtol=1e-4, atol=1e-4)


def test_keras_1_file(tmp_path, keras):
    """Keras 1 had two kernels and a bias for each gate, in the order i, c, f, o."""
    gates = {
        f"{kind}_{gate}": random(*shape, seed=ord(gate))
        for gate in "icfo"
        for kind, shape in (("W", (4, 2)), ("U", (2, 2)), ("b", (2,)))
    }
    layers = {"lstm_1": gates, "dropout_1": {}, "dense_1": {"W": random(2, 3), "b": random(3)}}
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names"] = np.array(list(layers), "S")
        for layer, weights in layers.items():
            group = file.create_group(layer)
            group.update({f"{layer}_{name}:0": value for name, value in weights.items()})
            group.attrs["weight_names"] = np.array([f"{layer}_{name}:0" for name in weights], "S")
    model = keras.Sequential([keras.Input((6, 4)), keras.layers.LSTM(2), keras.layers.Dense(3)])
    wp.tf.restore(tmp_path / "old.h5", model)
    fused = [np.concatenate([gates[f"{kind}_{gate}"] for gate in "ifco"], -1) for kind in "WUb"]
    assert_same(values(model), dict(zip("01234", [*fused, random(2, 3), random(3)], strict=True)))


def test_a_legacy_file_with_a_layer_cut_out(tmp_path, keras):
    mlp(keras).save(str(tmp_path / "model.h5"))
    with h5py.File(tmp_path / "model.h5", "a") as file:
        del file["model_weights/fc2"]
    with warns("lists 'fc2'"):
        assert len(wp.load(tmp_path / "model.h5")) == 2


def test_sharded_weights_and_an_unzipped_model(tmp_path):
    keras = keras_of(3)
    model = mlp(keras, "abc", (300, 300, 3))
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=0.00034)
    assert len(list(tmp_path.glob("*.h5"))) > 1
    model.save(tmp_path / "unzipped", zipped=False)
    for source in ("m.weights.json", "unzipped"):
        fresh = mlp(keras, "xyz", (300, 300, 3))
        wp.tf.restore(tmp_path / source, fresh)
        assert_same(values(fresh), values(model))
    config = wp.open(tmp_path / "unzipped").metadata["keras"]["model_config"]["config"]
    assert [layer["config"]["name"] for layer in config["layers"]][1:] == ["a", "b", "c"]


def test_a_large_keras_file_is_checked_at_the_first_read(tmp_path):
    model = mlp(keras_of(3), widths=(600_000, 3))
    model.save(tmp_path / "m.keras")
    assert wp.verify(tmp_path / "m.keras").ok
    damage(tmp_path / "m.keras", values(model)["2"])
    with wp.open(tmp_path / "m.keras") as archive, refused("checksum"):
        archive["layers/dense/vars/0"]


def test_a_saved_model(tmp_path, keras):
    model, fresh = mixed(keras), mixed(keras)
    (model.export if keras.__version__ >= "3" else model.save)(str(tmp_path))
    wp.tf.restore(tmp_path, fresh)
    assert_same(values(fresh), values(model))


@pytest.mark.parametrize("name", ["ckpt", "model.h5", "capture.npz"])
def test_optimizer_v2_both_ways(tmp_path, keras, name):
    old = keras_of(2)
    model, optimizer = mlp(old), old.optimizers.legacy.Adam(0.01)
    train(model, optimizer, 3)
    middle, adam = mlp(keras), keras.optimizers.Adam(0.01)
    wp.tf.restore(save(tmp_path, name, model, optimizer), middle, adam)
    train(middle, adam, 3)
    last, legacy = mlp(old), old.optimizers.legacy.Adam(0.01)
    wp.tf.restore(wp.tf.capture(middle, adam), last, legacy)
    train(last, legacy, 3), train(model, optimizer, 6)
    assert_close(values(last), values(model))


@pytest.mark.parametrize("name", ["capture.npz", "ckpt", "model.weights.h5"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adagrad", {}),
        ("Adadelta", {}),
        ("Adam", {"use_ema": True}),
    ],
)
def test_other_optimizers_round_trip(tmp_path, keras, name, kind, options):
    (model, optimizer), (fresh, other) = (
        (mlp(keras), getattr(keras.optimizers, kind)(0.01, **options)) for _ in range(2)
    )
    train(model, optimizer, 2)
    wp.convert(save(tmp_path, name, model, optimizer), tmp_path / "out.npz")
    wp.tf.restore(tmp_path / "out.npz", fresh, other)
    train(model, optimizer, 2), train(fresh, other, 2)
    assert_same(wp.tf.capture(fresh, other), wp.tf.capture(model, optimizer))


@pytest.mark.parametrize("kind", ["Nadam", "Adafactor", "Adamax", "Ftrl", "Lion"])
@pytest.mark.parametrize("steps", [0, 2])
def test_rarer_optimizers_round_trip_through_a_capture(keras, kind, steps):
    (model, optimizer), (fresh, other) = (
        (mlp(keras), getattr(keras.optimizers, kind)(0.01)) for _ in range(2)
    )
    train(model, optimizer, steps)
    wp.tf.restore(wp.tf.capture(model, optimizer), fresh, other)
    train(model, optimizer, 2), train(fresh, other, 2)
    assert_same(values(fresh), values(model))


@pytest.mark.parametrize("kind", ["Nadam", "Adagrad", "Adam"])
def test_a_reset_is_a_fresh_start(keras, kind):
    (model, optimizer), (fresh, other) = (
        (mlp(keras), getattr(keras.optimizers, kind)(0.01)) for _ in range(2)
    )
    start = wp.tf.capture(model)
    train(fresh, other, 2)
    with refused("reset_optimizer=True"):
        wp.tf.restore(start, fresh, other)
    wp.tf.restore(start, fresh, other, reset_optimizer=True)
    train(model, optimizer, 2), train(fresh, other, 2)
    assert_same(values(fresh), values(model))


def test_another_optimizers_slots_never_pass_for_adams(keras):
    model, optimizer = mlp(keras), keras.optimizers.RMSprop(momentum=0.9)
    train(model, optimizer, 1)
    with refused("missing"):
        wp.tf.restore(wp.tf.capture(model, optimizer), model, keras.optimizers.Adam())


def test_a_module_from_tensorflows_own_checkpoint(tmp_path, keras):
    module, optimizer = models.Module(), keras.optimizers.Adam()
    train(module, optimizer, 2)
    source = save(tmp_path, "ckpt", module, optimizer)
    for wrap in (lambda m: m, lambda m: tf.train.Checkpoint(m), lambda m: {"model": m}):
        fresh, adam = models.Module(9), keras.optimizers.Adam()
        wp.tf.restore(source, wrap(fresh), adam)
        assert_same(wp.tf.capture(fresh, adam), wp.tf.capture(module, optimizer))


def test_a_list_of_a_models_variables(keras):
    model, fresh = mlp(keras), mlp(keras)
    wp.tf.restore(wp.tf.capture(model), fresh.trainable_variables)
    assert_same(values(fresh), values(model))


@pytest.mark.parametrize("name", ["capture.npz", "ckpt"])
def test_mixed_precision(tmp_path, keras, name):
    def build():
        model = mlp(keras, dtype="mixed_float16")
        model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam(0.01)), "mse")
        return model

    model, fresh = build(), build()
    for _ in range(6):
        model.train_on_batch(X, models.Y)
    wp.tf.restore(save(tmp_path, name, model, model.optimizer), fresh, fresh.optimizer)
    model.train_on_batch(X, models.Y), fresh.train_on_batch(X, models.Y)
    assert_same(wp.tf.capture(fresh, fresh.optimizer), wp.tf.capture(model, model.optimizer))


def test_dropout_goes_on_with_the_same_random_numbers():
    keras = keras_of(3)
    model, fresh = (keras.Sequential([mlp(keras), keras.layers.Dropout(0.5)]) for _ in range(2))
    model(X, training=True), fresh(X)
    wp.tf.restore(wp.tf.capture(model), fresh)
    np.testing.assert_array_equal(fresh(X, training=True), model(X, training=True))

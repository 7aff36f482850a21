"""TensorFlow.js models, written here as its converter and its own `save` write them."""

import json
import pickle
import struct

import numpy as np
import pytest
from helpers import assert_same, keras_of, random, refused, roles, strings
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import tfjs_model

import weightpack as wp

TENSORS = {
    "a/w": random(3, 5),
    "flags": np.array([True, False, True]),
    "words": strings(b"", "é".encode(), b"x" * 5000, b"\0").reshape(2, 2),
    "n": np.array(-7, np.int32),
    "none": np.zeros((0, 2), np.float32),
    "z": (random(2) + 1j * random(2, seed=1)).astype(np.complex64),
}


def rewrite(file, change):
    model = json.loads(file.read_text())
    change(model["weightsManifest"][0])
    file.write_text(json.dumps(model))


def one_weight(folder, data, **fields):
    (folder / "shard").write_bytes(data)
    weight = {"name": "w", "shape": [3], "dtype": "float32"} | fields
    (folder / "m").write_text(json.dumps([{"weights": [weight], "paths": ["./shard"]}]))
    return folder / "m"


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.permutations(list(TENSORS)), st.integers(0, 6), st.integers(29, 6000))
def test_any_groups_and_shards(tmp_path_factory, order, cut, shard_bytes):
    folder = tmp_path_factory.mktemp("model")
    groups = [{name: TENSORS[name] for name in names} for names in (order[:cut], order[cut:])]
    file = tfjs_model(folder, *groups, shard_bytes=shard_bytes)
    assert_same(wp.load(file), TENSORS)
    wp.convert(file, folder / "out.npz")
    assert_same(wp.load(folder / "out.npz"), TENSORS)


def test_by_folder_under_any_name_and_in_a_worker(tmp_path):
    file = tfjs_model(tmp_path, TENSORS, shard_bytes=1000)
    (tmp_path / "net").write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    file.unlink()
    assert_same(wp.load(tmp_path, mmap=True), TENSORS)
    with wp.open(tmp_path / "net") as archive:
        assert archive.layout == "tf"
        assert_same(pickle.loads(pickle.dumps(archive)), TENSORS)


@pytest.mark.parametrize(
    ("dtype", "stored", "affine", "expected"),
    [
        ("float32", np.uint8([0, 1, 255]), {"scale": 0.5, "min": -1}, [-1, -0.5, 126.5]),
        ("float32", np.uint16([0, 1, 65535]), {"scale": 2, "min": 0.25}, [0.25, 2.25, 131070.25]),
        ("int32", np.uint8([0, 1, 4]), {"scale": 1, "min": -1.5}, [-1, 0, 3]),
        ("float32", np.float16([1.5, -np.inf, 2**-24]), {}, [1.5, -np.inf, 2**-24]),
    ],
)
def test_quantized_weights_get_their_declared_dtype(tmp_path, dtype, stored, affine, expected):
    quantization = {"dtype": stored.dtype.name} | affine
    file = one_weight(tmp_path, stored.tobytes(), dtype=dtype, quantization=quantization)
    assert_same(wp.load(file), {"w": np.array(expected, dtype)})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "float64"}, "'w' has the dtype 'float64'"),
        ({"quantization": {"dtype": "uint8"}}, "'w' is float32, quantized as"),
        ({"shape": [None]}, "'w' has an axis of length None"),
        ({"shape": [1] * 33}, "rank of 'w'"),
        ({"name": "n" * 5000}, "length of a name"),
        ({"dtype": "string", "shape": [1 << 40]}, "found 12"),
        ({"dtype": "string", "shape": [1]}, "expected 13 bytes"),
    ],
)
def test_a_bad_entry(tmp_path, fields, message):
    with refused(message):
        wp.open(one_weight(tmp_path, struct.pack("<3I", 9, 0, 0), **fields))


@pytest.mark.parametrize("number", [2, 10])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "{} is missing"),
        (bytes(3), r"expected 380 bytes .*\('(group1-shard10of10.bin: 20', ')?{}: 3'"),
        (bytes(41), r"expected 380 bytes .*{}: 41'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "{} is a Git LFS pointer"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, number, data, message):
    file = tfjs_model(tmp_path, {"w": random(95)}, shard_bytes=40)
    shard = tmp_path / f"group1-shard{number}of10.bin"
    shard.unlink() if data is None else shard.write_bytes(data)
    with refused(message.format(shard.name)):
        wp.open(file)


@pytest.mark.parametrize("path", ["../secret", "..\\secret", "{}/secret", "link"])
def test_a_shard_stays_in_its_folder(tmp_path, path):
    (tmp_path / "secret").write_bytes(bytes(8))
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "link").symlink_to(tmp_path / "secret")
    file = tfjs_model(tmp_path / "m", {"w": random(2)})
    rewrite(file, lambda group: group.update(paths=[path.format(tmp_path)]))
    with refused("outside|leads out"):
        wp.load(file)


def test_repeats_are_refused(tmp_path):
    with refused("both named 'w'"):
        wp.open(tfjs_model(tmp_path, {"w": random(2)}, {"w": random(2)}))
    file = tfjs_model(tmp_path, {"w": random(1 << 18)})
    rewrite(file, lambda group: group.update(paths=group["paths"] * 1000))
    with refused("claim to unpack"):
        wp.open(file)


def network(keras):
    layers = keras.layers
    norm = layers.BatchNormalization(epsilon=0.1)
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), norm, layers.Dense(4)])
    x = given = keras.Input((5, 3))
    for layer in (layers.Bidirectional(layers.LSTM(2)), layers.Dense(4), inner, layers.Dense(4)):
        x = layer(x)
    return keras.Model(given, x)


def converted(model, folder, **more):
    """The converter goes through HDF5, which gives the layers in the order of the alphabet."""
    model.set_weights([abs(random(*w.shape, seed=i)) for i, w in enumerate(model.get_weights())])
    weights = {
        weight.name.removesuffix(":0"): weight.numpy()
        for layer in sorted(model.layers, key=lambda layer: layer.name, reverse=True)
        for weight in layer.trainable_weights + layer.non_trainable_weights
    }
    topology = {"keras_version": "2.15.0", "model_config": json.loads(model.to_json())}
    return tfjs_model(folder, weights | more, shard_bytes=100, modelTopology=topology)


@pytest.mark.parametrize("generation", [2, 3])
def test_a_layers_model_restores_by_structure(tmp_path, generation):
    saved, fresh, x = network(keras_of(2)), network(keras_of(generation)), random(2, 5, 3)
    wp.convert(converted(saved, tmp_path), tmp_path / "a.npz")
    (wp.keras if generation == 3 else wp.tf).restore(tmp_path / "a.npz", fresh)
    np.testing.assert_allclose(fresh(x), saved(x), rtol=1e-5)


def test_a_weight_of_no_layer_leaves_only_names_to_go_by(tmp_path):
    file = converted(network(keras_of(2)), tmp_path, stray=random(2))
    with refused("Nothing in it matches"):
        wp.tf.restore(file, network(keras_of(2)))


def test_into_pytorch_with_the_settings_of_nested_layers(tmp_path):
    torch, keras, x = pytest.importorskip("torch"), keras_of(2), random(2, 4)
    norm = keras.layers.BatchNormalization(epsilon=0.1, name="norm")
    inner = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, name="fc"), norm])
    saved = keras.Sequential([keras.Input((4,)), inner])
    module = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 4), "norm": torch.nn.BatchNorm1d(4)})
    source = converted(saved, tmp_path)
    with pytest.raises(wp.RestoreError, match=r"eps=0\.1"):
        wp.torch.restore(source, module)
    module.eval().norm.eps = 0.1
    wp.torch.restore(source, module)
    found = module.norm(module.fc(torch.tensor(x))).detach()
    np.testing.assert_allclose(found, saved(x), rtol=1e-4, atol=1e-5)


def test_the_optimizer_gets_its_roles_and_resumes(tmp_path):
    weights = {"dense_Dense1/kernel": random(2, 2), "dense_Dense1/bias": random(2)}
    slots = {f"{n}/{s}": abs(w) + i for i, s in enumerate("mv") for n, w in weights.items()}
    layers = [{"class_name": "Dense", "config": {"name": "dense_Dense1"}}]
    file = tfjs_model(
        tmp_path,
        weights | {"iter": np.array(3, np.int32)} | slots,
        modelTopology={"class_name": "Sequential", "config": {"layers": layers}},
        trainingConfig={"optimizer_config": {"class_name": "Adam", "config": {"learningRate": 2}}},
    )
    rewrite(file, lambda group: [each.update(group="optimizer") for each in group["weights"][2:]])
    assert roles(file)["dense_Dense1/bias/v"] == ("slot", "dense_Dense1/bias", "v")
    assert roles(file)["iter"][0] == "state"
    keras = keras_of(3)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("adam", "mse")
    wp.keras.restore(file, model, model.optimizer, hyperparameters=True)
    step, rate, m, v = (each.numpy() for each in model.optimizer.variables[:4])
    assert (step, rate) == (3, 2)
    assert_same({"m": m, "v": v}, {s: slots[f"dense_Dense1/kernel/{s}"] for s in "mv"})


def test_one_that_was_converted_from_a_keras_3_file(tmp_path):
    keras, x = keras_of(3), random(2, 5, 3)
    saved, fresh = network(keras), network(keras)
    saved.save(tmp_path / "a.keras")
    topology = {"keras_version": keras.__version__, "model_config": json.loads(saved.to_json())}
    weights = {n: w for n, w in wp.load(tmp_path / "a.keras").items() if w.dtype == np.float32}
    wp.keras.restore(tfjs_model(tmp_path, weights, modelTopology=topology), fresh)
    np.testing.assert_allclose(fresh(x), saved(x), rtol=1e-5)

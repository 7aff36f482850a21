"""What the readers make of Keras's and TensorFlow's own files, against the live objects."""

import json
import zipfile

import h5py
import numpy as np
import pytest

import weightpack as wp
from weightpack._core import limits

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras", minversion="3")
tf_keras = pytest.importorskip("tf_keras")

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    with wp.open(path) as archive:
        contents = archive._contents
        return {name: contents.note(name) for name in archive}, dict(wp.load(path))


def metadata(path):
    with wp.open(path) as archive:
        return archive.metadata["keras"]


def trained(k, optimizer, model=None):
    model = model or k.Sequential([k.Input((4,)), k.layers.Dense(3), k.layers.Dense(2)])
    model.compile(optimizer, "mse")
    random = np.random.default_rng(0)
    for weight in model.trainable_variables:
        weight.assign(random.normal(size=weight.shape).astype("f4"))
    optimizer.apply_gradients([(tf.sin(v + 0), v) for v in model.trainable_variables])
    return model


def saved(model, path):
    if path == "ckpt":
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(path)
    (model.save_weights if path.endswith(".weights.h5") else model.save)(path)
    return path


def assert_in_order(path, optimizer, owner, kind, known):
    notes, values = read(path)
    own = {name: note for name, note in notes.items() if note.optimizer == owner}
    assert {note.kind for note in own.values()} == {kind}
    placed = {note.address: values[name] for name, note in own.items() if note.address}
    assert len(placed) == len(optimizer.variables) - known
    for position, variable in enumerate(optimizer.variables[known:]):
        np.testing.assert_array_equal(placed[f"position:{position}"], variable.numpy())
    assert [values[name] for name, note in own.items() if note.quantity == "step"] == [1]
    return own


def assert_moments_are_tied(path, model):
    notes, values = read(path)
    found = {
        values[n.variable].tobytes(): values[name] for name, n in notes.items() if n.slot == "m"
    }
    for weight, m in zip(model.trainable_variables, model.optimizer._momentums, strict=True):
        np.testing.assert_array_equal(found[weight.numpy().tobytes()], m.numpy())


@pytest.mark.parametrize("path", ["m.keras", "m.weights.h5", "ckpt"])
@pytest.mark.parametrize(
    "name", ["AdamW", "Nadam", "Lamb", "RMSprop", "Adafactor", "Muon", "ScheduleFreeAdamW"]
)
def test_each_variable_of_an_optimizer_has_its_position(name, path):
    if not hasattr(keras.optimizers, name):
        pytest.skip("this Keras is older")
    model = trained(keras, getattr(keras.optimizers, name)())
    own = assert_in_order(saved(model, path), model.optimizer, "optimizer", f"keras.{name}", 2)
    if name in ("AdamW", "Nadam", "Lamb"):
        assert_moments_are_tied(path, model)
    else:
        assert "m" not in {note.slot for note in own.values()}


@pytest.mark.parametrize("path", ["m.keras", "m.h5", "ckpt"])
def test_keras_2_names_its_optimizer(path):
    model = trained(tf_keras, tf_keras.optimizers.SGD(0.1, 0.9))
    assert_in_order(saved(model, path), model.optimizer, "optimizer", "keras.SGD", 1)


def test_a_schedule_leaves_no_rate():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model = trained(keras, keras.optimizers.SGD(schedule, momentum=0.5))
    assert_in_order(saved(model, "m.keras"), model.optimizer, "optimizer", "keras.SGD", 1)
    with wp.open("m.keras") as archive:
        assert archive._contents.hyperparameters["optimizer"]["momentum"] == 0.5


def test_only_a_configuration_names_an_unknown_class():
    class Mine(keras.optimizers.Adam):
        pass

    model = trained(keras, Mine())
    assert_in_order(saved(model, "m.keras"), model.optimizer, "optimizer", "keras.Mine", 2)
    assert_in_order(saved(model, "m.weights.h5"), model.optimizer, "optimizer", None, 2)


def test_slots_that_are_in_no_list_are_tied_by_label():
    model = trained(keras, keras.optimizers.Adam())
    moments = list(model.optimizer._momentums)
    model.optimizer._momentums = model.optimizer._velocities = None  # as Keras 3.3 to 3.9 show it
    assert_in_order(saved(model, "ckpt"), model.optimizer, "optimizer", "keras.Adam", 2)
    model.optimizer._momentums = moments
    assert_moments_are_tied("ckpt", model)


@pytest.mark.parametrize("name", ["Adam", "Momentum", "RMSProp"])
def test_a_tf1_optimizer_in_an_object_checkpoint(name):
    weight = tf.Variable([1.0, 2.0])
    optimizer = getattr(tf.compat.v1.train, f"{name}Optimizer")(0.1, 0.9)
    optimizer.apply_gradients([(weight + 0, weight)])
    notes, _ = read(tf.train.Checkpoint(w=weight, o=optimizer).write("ckpt"))
    assert {note.kind for note in notes.values() if note.optimizer} == {f"tf1.{name}"}


@pytest.mark.parametrize("path", ["m.keras", "m.weights.h5"])
def test_each_optimizer_inside_another_is_its_own(path):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("this Keras is older")
    adam, sgd = keras.optimizers.Adam(), keras.optimizers.SGD(momentum=0.9)
    outer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(adam, {".*bias": sgd}))
    saved(trained(keras, outer), path)
    assert_in_order(path, adam, "optimizer/optimizers/adam", "keras.Adam", 2)
    assert_in_order(path, sgd, "optimizer/optimizers/sgd", "keras.SGD", 2)
    notes = [note for name, note in read(path)[0].items() if name.startswith("optimizer/vars")]
    assert [note.quantity for note in notes if note.optimizer] == ["step", "learning_rate"]
    assert {note.role for note in notes} == {"state"}


def test_an_optimizer_inside_another_in_a_checkpoint():
    inner = trained(tf_keras, tf_keras.optimizers.Adam()).optimizer
    model = trained(tf_keras, tf_keras.optimizers.SGD())
    model.optimizer.parts = [inner]
    assert_in_order(saved(model, "ckpt"), inner, "optimizer/parts/0", "keras.Adam", 1)


@pytest.mark.parametrize("path", ["m.keras", "m.weights.h5", "m.h5", "ckpt"])
@both
def test_a_loss_scale_does_not_hide_the_optimizer(k, path):
    inner = k.optimizers.Adam()
    model = trained(k, inner)
    model.compile(k.mixed_precision.LossScaleOptimizer(inner), "mse")
    if k is keras:
        model.optimizer.build(model.trainable_variables)
    notes, values = read(saved(model, path))
    assert [values[name] for name, note in notes.items() if note.quantity == "step"] == [1]
    assert sum(note.slot == "v" and bool(note.variable) for note in notes.values()) == 4


@both
def test_an_optimizer_is_told_from_a_layer_whatever_they_are_called(k):
    class Queue(k.layers.Layer):
        def __init__(self):
            super().__init__()
            for shape, dtype in (((), "int64"), ((4, 2), "float32")):
                self.add_weight(shape=shape, dtype=dtype, initializer="zeros", trainable=False)

    class Trainer(k.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.bank = k.layers.Dense(2), Queue()
            self(np.ones((1, 4), "f4"))
            self.opt_g, self.other = k.optimizers.SGD(momentum=0.5), k.optimizers.Adam(name="x")
            for optimizer in (self.opt_g, self.other):
                optimizer.build(self.dense.trainable_weights)

        def call(self, x):
            return self.dense(x)

    notes, _ = read(saved(Trainer(), "m.weights.h5"))
    assert {note.optimizer for note in notes.values()} == {None, "opt_g", "other"}
    assert sum(note.role == "weight" for note in notes.values()) == 4


@both
def test_a_weight_called_step_is_a_weight(k):
    model = k.Sequential([k.Input((4,)), k.layers.Dense(2)])
    model.step = model.add_weight(name="global_step", shape=(), trainable=False)
    for path in (tf.train.Checkpoint(model).write("ckpt"), saved(model, "m.weights.h5")):
        assert sum(note.role == "weight" for note in read(path)[0].values()) == 3


@both
def test_moments_of_layers_whose_parts_look_alike(k):
    x = inputs = k.Input((3, 4))
    for _ in range(2):
        x = k.layers.MultiHeadAttention(2, 2)(x, x)
    x = k.layers.Dense(4)(k.layers.Bidirectional(k.layers.GRU(2))(x))
    model = trained(k, k.optimizers.Adam(), k.Model(inputs, x))
    assert_moments_are_tied(saved(model, "m.keras"), model)


@pytest.mark.parametrize("placeholder", [(), (1,)])
@pytest.mark.parametrize("frozen", ["", "a", "b"])
def test_the_numbered_slots_of_keras_2_3(frozen, placeholder):
    def fill(group, shapes):
        group.attrs["weight_names"] = list(shapes)
        for name, shape in shapes.items():
            group[name] = np.zeros(shape, "f4")

    thawed = [layer for layer in "ab" if layer != frozen]
    layers = [
        {"class_name": "Dense", "config": {"name": n, "trainable": n in thawed}} for n in "ab"
    ]
    with h5py.File("m.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"config": {"layers": layers}})
        model = file.create_group("model_weights")
        model.attrs.update(layer_names=["a", "b"], keras_version="2.3.1")
        for layer in "ab":
            fill(model.create_group(layer), {f"{layer}/kernel:0": (2, 2)})
        slots = {
            f"training/Adam/{word}_{number}:0": placeholder if word == "vhat" else (2, 2)
            for word in ("m", "v", "vhat")
            for number in range(len(thawed))
        }
        fill(file.create_group("optimizer_weights"), {"Adam/iterations:0": ()} | slots)
    notes, _ = read("m.h5")
    assert [(n.variable, n.slot, n.kind) for n in notes.values() if n.role == "slot"] == [
        (f"model_weights/{n}/{n}/kernel:0", word, "keras.Adam") for word in "mv" for n in thawed
    ]


def lookups(k):
    words = k.Input((1,), dtype="string")
    plain, weighted = k.layers.StringLookup(), k.layers.StringLookup(output_mode="tf_idf")
    plain.adapt(np.array([["fig"]]))
    weighted.adapt(np.array([["pêche"]]))
    return k.Model(words, [plain(words), weighted(words)])


@both
def test_assets_are_kept_with_their_layers(k):
    model = lookups(k)
    with zipfile.ZipFile(saved(model, "m.keras")) as file:
        file.extractall("folder")
    wp.convert("m.keras", "m.npz")
    for path in ("m.keras", "folder", "m.npz"):
        assets = metadata(path)["assets"]
        assert {address: text.split()[-1] for address, text in assets.items()} == {
            "store:layers/string_lookup/vocabulary.txt": "fig",
            "store:layers/string_lookup_1/vocabulary.txt": "pêche",
        }
        addresses = [note.address for note in read(path)[0].values()]
        assert addresses == ["store:layers/string_lookup_1/idf_weights"]
    (note,) = read(saved(model, "m.weights.h5"))[0].values()
    assert note.address == "store:layers/string_lookup/idf_weights"


def test_assets_that_are_too_large_or_outside_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(saved(lookups(keras), "m.keras")) as file:
        file.extractall("folder")
    assets = tmp_path / "folder" / "assets"
    (assets / "bytes").write_bytes(b"\xff")
    (assets / "large").write_bytes(bytes(100_000))
    (assets / "file").symlink_to(tmp_path / "m.keras")
    (assets / "up").symlink_to(tmp_path)
    (assets / "circle").symlink_to(assets)
    monkeypatch.setattr(limits, "HEADER_BYTES", 100_000)
    for cause, names in (("lead out", ["file", "up"]), ("too large", ["large"])):
        with pytest.raises(wp.WeightpackError, match=cause):
            metadata("folder")
        for name in names:
            (assets / name).unlink()
    found = metadata("folder")["assets"]
    assert len(found) == 3
    assert found["store:/bytes"] == "\udcff"


def test_labels_follow_nested_models():
    k = tf_keras
    inner = k.Sequential([k.Input((4,)), k.layers.Dense(2, name="head")], name="inner")
    notes, _ = read(saved(k.Sequential([k.Input((4,)), inner]), "m.keras"))
    assert [note.label for note in notes.values()] == ["inner/head/kernel", "inner/head/bias"]


def test_a_table_has_addresses():
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    notes, _ = read(tf.train.Checkpoint(table=table).write("ckpt"))
    assert {note.address for note in notes.values() if note.role == "weight"} == {
        "object:table/table-keys",
        "object:table/table-values",
    }


def test_a_table_does_not_make_a_layer_count():
    words, lookup = keras.Input((1,), dtype="string"), keras.layers.StringLookup()
    lookup.adapt(np.array(["fig"]))
    model = keras.Model(words, keras.layers.Embedding(3, 2)(lookup(words)))
    notes, _ = read(tf.train.Checkpoint(model=model).write("ckpt"))
    assert "object:model/#0/embeddings" in {note.address for note in notes.values()}

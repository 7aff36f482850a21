"""What "loaded" promises, judged by a model's outputs and by its next training steps."""

import warnings
from pathlib import Path

import models
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, keras_of, random, refused, warns
from models import X
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import weightpack as wp

ROUTES = ["capture.npz", "model.weights.h5", "model.keras"]


@pytest.fixture
def k3():
    return keras_of(3)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def chain(keras, *layers):
    return keras.Sequential([keras.Input((5,)), *layers])


def shake(model):
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign(random(*weight.shape, seed=seed) / 2)
    return model


def stored(folder, name, model):
    if name == "capture.npz":
        wp.save(folder / name, wp.tf.capture(model))
    else:
        (model.save_weights if "weights" in name else model.save)(str(folder / name))
    return folder / name


def assert_near(found, expected):
    found, expected = (v.detach() if hasattr(v, "detach") else v for v in (found, expected))
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-5)


def assert_resumed(new, old):
    for model, optimizer in (new, old):
        models.train(model, optimizer, 2)
    assert_near(new[0](X), old[0](X))


def objects(action):
    """Whether weightpack refuses or warns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", wp.WeightpackWarning)
        try:
            action()
        except wp.WeightpackError:
            return True
    return any(issubclass(each.category, wp.WeightpackWarning) for each in caught)


# The framework does its own part.


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantized_layers_load(tmp_path, k3, mode, route):
    layers = k3.layers
    old, new = (
        chain(k3, layers.Dense(4), layers.EinsumDense("ab,bc->ac", 4, "tanh", "c"))
        for _ in range(2)
    )
    shake(old).quantize(mode)
    new.quantize(mode)
    wp.tf.restore(stored(tmp_path, route, old), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("route", ROUTES)
def test_trained_adapters_give_way_to_the_source(tmp_path, k3, route):
    old, new = (chain(k3, k3.layers.Dense(3, lora_rank=2)) for _ in range(2))
    shake(old)
    models.train(new, k3.optimizers.SGD(0.5), 2)
    wp.tf.restore(stored(tmp_path, route, old), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("route", ROUTES)
def test_wrapped_layers_in_lists_of_lists_load(tmp_path, k3, route):
    class Grid(k3.layers.Layer):
        def build(self, shape):
            wrap, dense = k3.layers.SpectralNormalization, k3.layers.Dense
            self.rows = [[dense(5), wrap(dense(5))], [dense(5)]]

        def call(self, x):
            return self.rows[1][0](self.rows[0][1](self.rows[0][0](x)))

    old, new = chain(k3, Grid()), chain(k3, Grid())
    wp.tf.restore(stored(tmp_path, route, shake(old)), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("route", ROUTES)
def test_a_layer_stores_its_variables_in_its_own_way(tmp_path, k3, route):
    class Backwards(k3.layers.Dense):
        def save_own_variables(self, store):
            store["0"], store["1"] = self.bias.numpy(), self.kernel.numpy().T

        def load_own_variables(self, store):
            self.bias.assign(store["0"][...])
            self.kernel.assign(store["1"][...].T)

    old, new = chain(k3, Backwards(5)), chain(k3, Backwards(5))
    wp.tf.restore(stored(tmp_path, route, shake(old)), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("route", ["capture.npz", "model.keras"])
def test_the_assets_of_a_layer_come_along(tmp_path, k3, route):
    class Shifted(k3.layers.Dense):
        shift = 0.0

        def call(self, x):
            return super().call(x) + self.shift

        def save_assets(self, folder):
            Path(folder, "shift.txt").write_text(str(self.shift))

        def load_assets(self, folder):
            self.shift = float(Path(folder, "shift.txt").read_text())

    old, new = chain(k3, Shifted(3)), chain(k3, Shifted(3))
    old.layers[0].shift = 2.5
    wp.tf.restore(stored(tmp_path, route, old), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("route", ["capture", "checkpoint"])
def test_shards_and_hash_tables_are_restored(tmp_path, route):
    def build(rows, cuts):
        shards = ShardedVariable([tf.Variable(part) for part in np.split(rows, cuts)])
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        return tf.train.Checkpoint(rows=shards, ids=table)

    old, new = build(X, [3, 9]), build(X * 0, [8])
    old.ids.insert(["ash", "fir"], tf.constant([11, 4], tf.int64))
    new.ids.insert(["stale"], tf.constant([1], tf.int64))
    wp.tf.restore(wp.tf.capture(old) if route == "capture" else old.write(str(tmp_path / "c")), new)
    assert_near(tf.convert_to_tensor(new.rows), X)
    assert_near(new.ids.lookup(tf.constant(["fir", "ash", "stale"])), [4, 11, -1])


@pytest.mark.parametrize("route", ["capture", "state_dict"])
@pytest.mark.parametrize("form", ["tensor", "dict"])
def test_extra_state_and_load_hooks_are_honored(tmp_path, torch, route, form):
    class Tempered(torch.nn.Linear):
        heat = 1.0

        def get_extra_state(self):
            return {"heat": self.heat} if form == "dict" else torch.tensor(self.heat)

        def set_extra_state(self, state):
            self.heat = float(state["heat"] if form == "dict" else state)

    old, new = Tempered(5, 3), Tempered(5, 3)
    old.heat = 0.25
    new.register_load_state_dict_post_hook(lambda m, _: setattr(m, "cache", m.weight / m.heat))
    if route == "capture":
        wp.save(tmp_path / "a.npz", wp.torch.capture(old))
    wp.torch.restore(tmp_path / "a.npz" if route == "capture" else old.state_dict(), new)
    assert_near(new.cache, old.weight * 4)


@pytest.mark.parametrize("kind", ["Adam", "RMSprop", "SGD"])
def test_slots_listed_only_as_variables_resume(tmp_path, k3, kind):
    """Keras 3.3 to 3.9 wrote checkpoints that have no list for each kind of slot."""
    options = {} if kind == "Adam" else {"momentum": 0.8}
    old, new = ((models.mlp(k3), getattr(k3.optimizers, kind)(0.05, **options)) for _ in range(2))
    models.train(*old, 3)
    step, rate, *_ = variables = list(old[1].variables)
    listed = tf.train.Checkpoint(_iterations=step, _learning_rate=rate, _variables=variables)
    listed._trainable_variables = list(old[0].trainable_variables)
    path = tf.train.Checkpoint(model=old[0], optimizer=listed).write(str(tmp_path / "c"))
    wp.tf.restore(path, *new)
    assert_resumed(new, old)


@pytest.mark.parametrize(
    "kind, file",
    [(kind, "model.keras") for kind in ("Lamb", "Nadam", "Adafactor", "ScheduleFreeAdamW")]
    + [("Adafactor", "ckpt"), ("Muon", "ckpt")],
)
def test_less_common_optimizers_resume(tmp_path, k3, kind, file):
    if not hasattr(k3.optimizers, kind):
        pytest.skip(f"This Keras has no {kind}")
    old, new = ((models.mlp(k3), getattr(k3.optimizers, kind)(0.05)) for _ in range(2))
    models.train(*old, 3)
    wp.tf.restore(models.save(tmp_path, file, *old), *new)
    assert_resumed(new, old)


@pytest.mark.parametrize("file", ["capture.npz", "ckpt"])
def test_a_loss_scale_goes_from_keras_2_to_3(tmp_path, k3, file):
    k2 = keras_of(2)
    scaled = k2.mixed_precision.LossScaleOptimizer(k2.optimizers.Adam(), True, 8, 2)
    old, new = models.mlp(k2), k3.optimizers.LossScaleOptimizer(k3.optimizers.Adam(), 8, 2)
    models.train(old, scaled, 5)
    wp.tf.restore(models.save(tmp_path, file, old, scaled), models.mlp(k3), new)
    assert float(new.scale_loss(1.0)) == float(scaled.loss_scale) == 32


# A layer loads whole.


@pytest.mark.parametrize("part", ["bias", "adapter"])
def test_no_part_of_a_layer_is_dropped(k3, part):
    old = shake(chain(k3, k3.layers.Dense(3, name="fc", lora_rank=2 * (part == "adapter") or None)))
    source = {f"fc/{weight.name}": weight.numpy() for weight in old.weights}
    new = chain(k3, k3.layers.Dense(3, name="fc", use_bias=part != "bias"))
    with refused(part.replace("adapter", "lora")):
        wp.tf.restore(source, new)
    with warns(None):
        wp.tf.restore(source, new, strict=False)
    assert_near(new.weights[0].numpy(), source["fc/kernel"])


def test_a_chosen_list_of_variables_may_be_part_of_a_layer():
    kernel = tf.Variable(X * 0, name="fc/kernel")
    wp.tf.restore({"fc/kernel": X, "fc/bias": X[0]}, [kernel])
    assert_near(kernel, X)


def test_a_tied_parameter_takes_equal_tensors_only(torch):
    old, new = (torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(2))) for _ in range(2))
    new[1].weight = new[0].weight
    x = torch.tensor(X)
    before = new(x)
    with refused("weight"):
        wp.torch.restore(old.state_dict(), new)
    assert_near(new(x), before)
    old[1].weight.data.copy_(old[0].weight)
    wp.torch.restore(old.state_dict(), new)
    assert_near(new(x), old(x))


# A layout is never lost or assumed.


@pytest.mark.parametrize("file", ["a", "a.npz", "a.h5", "a.safetensors", "a.ckpt"])
def test_a_layout_survives_a_writer(tmp_path, torch, keras, file):
    old = shake(models.mlp(keras, ["fc"], [5]))
    new = torch.nn.ModuleDict({"fc": torch.nn.Linear(5, 5)})
    wp.save(tmp_path / file, wp.tf.capture(old))
    wp.torch.restore(tmp_path / file, new)
    assert_near(new.fc(torch.tensor(X)), old(X))


@pytest.mark.parametrize("width", [5, 3], ids=["square", "oblong"])
@pytest.mark.parametrize("how", ["capture", "state_dict"])
def test_reshape_does_not_stand_in_for_a_transpose(torch, keras, how, width):
    old, new = torch.nn.Linear(5, width), models.mlp(keras, ["fc"], [width])
    source = wp.torch.capture(old) if how == "capture" else old.state_dict()
    names = {"weight": "fc/kernel", "bias": "fc/bias"}
    wp.tf.restore(source, new, rename=names, reshape=True)
    assert_near(new(X), old(torch.tensor(X)))


@pytest.mark.parametrize("how", ["arrays", "rules"])
def test_a_source_transposed_by_hand_is_not_transposed_again(torch, keras, how):
    old, new = torch.nn.Linear(5, 5), models.mlp(keras, ["fc"], [5])
    source = {"fc/kernel": old.weight.detach().numpy().T, "fc/bias": old.bias.detach().numpy()}
    if how == "rules":
        kernel = {"match": "^weight$", "rename": "fc/kernel", "transpose": True}
        rules = [kernel, {"match": "^bias$", "rename": "fc/bias"}]
        source = wp.edit(wp.torch.capture(old), rules=rules)
    wp.tf.restore(source, new)
    assert_near(new(X), old(torch.tensor(X)))


# State goes only into its own family of optimizer.


def test_a_negative_second_moment_is_refused_where_no_optimizer_is_named(tmp_path, k3):
    old, momentum = models.mlp(k3), k3.optimizers.SGD(0.01, momentum=0.9)
    models.train(old, momentum, 2)
    path = models.save(tmp_path, "model.weights.h5", old, momentum)
    with refused("negative"):
        wp.tf.restore(path, models.mlp(k3), k3.optimizers.RMSprop(0.01))


def test_a_weight_named_like_optimizer_state_is_a_weight(tmp_path, torch):
    old, new = (torch.nn.ModuleDict({"Adam": torch.nn.Linear(5, 3)}) for _ in range(2))
    old.register_buffer("beta1_power", torch.tensor(0.5))
    new.register_buffer("beta1_power", torch.tensor(0.0))
    wp.save(tmp_path / "a.npz", wp.torch.capture(old))
    wp.torch.restore(wp.edit(tmp_path / "a.npz", no_optimizer=True), new)
    assert_same(new.state_dict(), old.state_dict())


# A name that a file made up is no evidence.


def test_class_counters_do_not_pair_layers(tmp_path, keras):
    old = shake(models.mlp(keras, ["first", "second"], [5, 5]))
    new = models.mlp(keras, ["dense_1", "dense"], [5, 5])
    wp.tf.restore(stored(tmp_path, "model.weights.h5", old), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("route", ["capture.npz", "model.keras", "model.h5"])
@pytest.mark.parametrize("generations", [(2, 3), (3, 2)], ids=str)
@pytest.mark.parametrize("kind", ["Discretization", "IntegerLookup"])
def test_a_layer_that_differs_by_generation_shifts_nothing(tmp_path, kind, generations, route):
    def build(keras):
        layers = keras.layers
        options = {"vocabulary": [1, 2]} if "Lookup" in kind else {"bin_boundaries": [0.5, 1.5]}
        first = [keras.Input((5,), dtype="int64"), getattr(layers, kind)(**options)]
        return keras.Sequential([*first, layers.Embedding(3, 3), layers.Dense(3), layers.Dense(3)])

    (old, new), ids = (build(keras_of(n)) for n in generations), np.int64([[0, 1, 2, 2, 1]])
    wp.tf.restore(stored(tmp_path, route, shake(old)), new)
    assert_near(new(ids), old(ids))


def test_a_model_saved_inside_a_wrapper_loads_bare(tmp_path, keras):
    old, new = (models.mlp(keras, widths=(5, 5)) for _ in range(2))
    wp.tf.restore(stored(tmp_path, "model.h5", chain(keras, shake(old))), new)
    assert_near(new(X), old(X))


@pytest.mark.parametrize("by", ["layer names", "keys"])
def test_a_function_renames_the_layers_of_a_keras_file(tmp_path, k3, by):
    old = shake(models.mlp(k3, ["up", "down"], [5, 5], "tanh"))
    new = models.mlp(k3, ["b", "a"], [5, 5], "tanh")

    def rename(name):
        if by == "layer names":
            return name.replace("up/", "a/").replace("down/", "b/")
        name = name.replace("layers/dense/", "a/").replace("layers/dense_1/", "b/")
        return name.replace("vars/0", "kernel").replace("vars/1", "bias")

    wp.tf.restore(stored(tmp_path, "model.keras", old), new, rename=rename)
    assert_near(new.get_layer("a").kernel, old.get_layer("up").kernel)
    assert_near(new.get_layer("b").kernel, old.get_layer("down").kernel)


# Advice is safe to follow.


def test_a_refusal_names_its_cause_and_changes_nothing(keras):
    old, adam = models.mlp(keras), keras.optimizers.Adam()
    models.train(old, adam, 1)
    new, fresh = models.mlp(keras, widths=(7, 2)), keras.optimizers.Adam()
    before, count = models.values(new), len(fresh.variables)
    with refused("fc2") as caught:
        wp.tf.restore(wp.tf.capture(old, adam), new, fresh)
    assert_same(models.values(new), before)
    assert len(fresh.variables) == count
    assert "more layers" not in str(caught.value)


def test_leniency_does_not_shift_layers_past_one_that_was_removed(tmp_path, keras):
    old = shake(models.mlp(keras, ["a", "b", "c"], [5, 5, 5]))
    new, path = models.mlp(keras, ["a", "c"], [5, 5]), stored(tmp_path, "model.keras", old)
    objects(lambda: wp.tf.restore(path, new, strict=False))
    assert_near(new.get_layer("c")(X), old.get_layer("c")(X))


def test_the_report_is_short_and_starts_with_what_needs_attention(keras):
    old, adam = models.mlp(keras, ["stem", "fc2"], last="tanh"), keras.optimizers.Adam()
    models.train(old, adam, 1)
    source, new = wp.tf.capture(old, adam), models.mlp(keras, ["fc1", "fc2", "top"], [7, 3, 2])
    report = str(wp.tf.restore(source, new, rename={"stem": "fc1"}, strict=False))
    assert report.index("top/kernel") < report.index("stem/kernel")
    assert len(report.splitlines()) < 1 + len(new.weights) + 4  # the eight slots take one line

"""Keras configurations as graphs. Keras itself says what the layers, shapes and tensors are."""

import copy
import json
import random

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import weightpack as wp
from weightpack._core.contents import Contents
from weightpack._graph.keras import lowered
from weightpack._graph.layers import Layers, forward_ops
from weightpack._graph.ops import in_order
from weightpack._graph.reading import refuse_other_model
from weightpack._graph.shapes import Shapes

pytestmark = pytest.mark.filterwarnings("ignore")


def is_keras3(keras):
    return hasattr(keras, "ops")


def images(keras):
    layers, x = keras.layers, keras.Input((12, 10, 3))
    y = layers.RandomFlip()(layers.Rescaling([0.5, 1.0, 2.0], 0.1)(x))
    y = layers.Normalization(mean=[1.0, 2.0, 3.0], variance=[1.0, 4.0, 9.0])(y)
    y = layers.ZeroPadding2D(((0, 1), (2, 0)))(y)
    y = layers.Conv2D(4, 3, strides=2, padding="same", activation="hard_sigmoid")(y)
    y = layers.ReLU(6.0)(layers.BatchNormalization(scale=False)(y))
    y = layers.DepthwiseConv2D(2, depth_multiplier=2, activation=layers.LeakyReLU(0.1))(y)
    y = layers.PReLU(shared_axes=[1, 2])(layers.SeparableConv2D(4, 2, use_bias=False)(y))
    y = layers.GroupNormalization(2)(layers.Conv2DTranspose(4, 3, strides=2)(y))
    y = layers.Cropping2D(((1, 0), (0, 2)))(layers.UpSampling2D(interpolation="bilinear")(y))
    y = layers.LayerNormalization(axis=[1, 3])(layers.AveragePooling2D(3, 2, "same")(y))
    y = layers.Multiply()([y, layers.GlobalAveragePooling2D()(y)])
    y = layers.CenterCrop(3, 4)(layers.Resizing(6, 7)(layers.SpatialDropout2D(0.1)(y)))
    y = layers.MultiHeadAttention(2, 3)(y, y)
    return keras.Model(x, layers.Dense(2)(layers.Flatten("channels_first")(y)))


def sequences(keras):
    layers, ids = keras.layers, keras.Input((6,), dtype="int32")
    x = layers.Embedding(5, 4, mask_zero=True)(ids)
    y, h, c = layers.LSTM(4, return_sequences=True, return_state=True)(x)
    y = layers.LSTM(4, return_sequences=True, go_backwards=True)(y, initial_state=[h, c])
    y = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.Add()([x, y]))
    y = layers.MultiHeadAttention(2, 3, 5)(y, x, use_causal_mask=True)
    y = layers.Attention(use_scale=True)([y, x])
    y = layers.AdditiveAttention()([y, x], use_causal_mask=True)
    y = layers.TimeDistributed(layers.Dense(4))(layers.Multiply()([x, y]))
    cells = [layers.SimpleRNNCell(3), layers.GRUCell(2, reset_after=False), layers.GRUCell(2)]
    ends = [
        layers.RNN(cells, go_backwards=True)(y),
        layers.GlobalAveragePooling1D()(layers.Concatenate(axis=1)([x, y])),
        layers.Bidirectional(layers.SimpleRNN(2), merge_mode="ave")(y),
    ]
    z = layers.UpSampling1D(3)(layers.Conv1D(4, 2, padding="causal", dilation_rate=2)(y))
    z = layers.EinsumDense("abc,cde->abde", (18, 2, 3), bias_axes="e")(z)
    ends.append(layers.Dot((2, 1), normalize=True)([y, h]))
    return keras.Model(ids, [layers.Concatenate()(ends), z])


def nested(keras):
    layers, a, b = keras.layers, keras.Input((3, 4)), keras.Input((4,))
    shared, frozen = layers.Dense(4), layers.Dense(4, trainable=False)
    chain = keras.Sequential([keras.Input((4,)), frozen, layers.BatchNormalization(), shared])
    p, q = keras.Input((4,)), keras.Input((4,))
    pair = keras.Model([p, q], [layers.Dense(4)(p), layers.Subtract()([p, layers.Dense(4)(q)])])
    first = pair([chain(chain(b)), shared(b)])
    second = pair(first[::-1])
    steps = keras.Sequential([keras.Input((4,)), layers.Dense(2), layers.Dense(2)])
    return keras.Model([a, b], [second[1], first[0], layers.TimeDistributed(steps)(a)])


def functions(keras):
    x = keras.Input((4, 6))
    y = keras.layers.Dense(6)(x)
    y = (1.0 - y * 2 + x / 3)[:, 1:, ::2]
    if is_keras3(keras):
        ops = keras.ops
        parts = ops.split(ops.pad(y, [[0, 0], [1, 0], [0, 1]]), [1], axis=1)
        y = ops.concatenate(parts[::-1], axis=1) - ops.mean(y, axis=(1, 2), keepdims=True)
        y = ops.reshape(ops.gelu(ops.transpose(y, (0, 2, 1))), (-1, 2, 8))
        y = ops.clip(ops.einsum("abc,adc->abd", y, y), -1, 2)
    else:
        import tensorflow as ops

        parts = ops.split(ops.pad(y, [[0, 0], [1, 0], [0, 1]]), [1, 3], axis=1)
        y = ops.concat(parts[::-1], axis=1) - ops.reduce_mean(y, axis=[1, 2], keepdims=True)
        y = ops.reshape(ops.nn.gelu(ops.transpose(y, (0, 2, 1))), [ops.shape(y)[0], 2, 8])
        y = ops.clip_by_value(ops.matmul(y, y, transpose_b=True), -1, 2)
    y = ops.where(y > 0.5, y, ops.cast(y < 0, "float32"))
    return keras.Model(x, keras.layers.Dense(2)(ops.expand_dims(y, 1)[:, 0]))


MODELS = [images, sequences, nested, functions]


def randomized(model):
    generator = np.random.default_rng(0)
    for weight in model.weights:
        least = 0.1 if "variance" in weight.name else -0.9
        weight.assign(generator.uniform(least, 0.9, weight.shape).astype("float32"))
    return model


def saved(model, folder, form):
    """The contents of a file of this form, and the model's configuration."""
    path = folder / f"model.{form}"
    if form == "npz":
        wp.save(path, wp.keras.capture(model))
    else:
        (model.save_weights if form == "weights.h5" else model.save)(str(path))
    contents = wp.open(path)._contents
    kept = contents.metadata.get("keras", {}).get("model_config")
    return contents, kept or json.loads(model.to_json())


def refusals(graph):
    return [op.attributes["what"] for op in graph.ops.values() if op.type == "Unsupported"]


def layers_within(model, prefix=""):
    for layer in model.layers:
        yield prefix + layer.name, layer
        if hasattr(layer, "layers"):
            yield from layers_within(layer, f"{prefix}{layer.name}/")


@pytest.mark.parametrize("build", MODELS)
def test_each_layer_has_its_own_tensors_and_the_outputs_have_their_shapes(keras, build, tmp_path):
    model = randomized(build(keras))
    for form in ("keras", "h5", "weights.h5", "npz") if build in (sequences, nested) else ["keras"]:
        contents, config = saved(model, tmp_path, form)
        graph = lowered(config, keras.__version__, contents)
        assert refusals(graph) == [], form
        shapes = Shapes(in_order(edge.op for edge in graph.outputs.values()))
        found = [shapes.of(edge) for edge in graph.outputs.values()]
        assert found == [tuple(output.shape) for output in model.outputs], form
        weights = [op for op in graph.ops.values() if op.type == "Weight"]
        values = {op: contents.tensors[op.attributes["tensor"]].read().tobytes() for op in weights}
        assert set(values.values()) == {each.numpy().tobytes() for each in model.weights}
        trainable = {values[op] for op in weights if op.attributes["trainable"]}
        assert trainable == {each.numpy().tobytes() for each in model.trainable_weights}
        for path, layer in layers_within(model):
            own = {values[op] for op in weights if op.name.startswith(f"{path}/")}
            assert own <= {each.numpy().tobytes() for each in layer.weights}, (form, path)


_PADDINGS = st.sampled_from(["valid", "same"])
_ACTIVATIONS = st.sampled_from(["linear", "relu", "tanh", "gelu"])
_WINDOWS = st.fixed_dictionaries({"padding": _PADDINGS, "activation": _ACTIVATIONS})
_STEPS = st.sampled_from([{}, {"strides": (2, 1)}, {"dilation_rate": (1, 2)}])
_EPSILONS = st.fixed_dictionaries({"epsilon": st.sampled_from([1e-3, 1e-5])})
_IMAGE_LAYERS = st.one_of(
    st.builds(
        lambda window, steps, groups: ("Conv2D", (4, 2), {**window, **steps, "groups": groups}),
        _WINDOWS,
        _STEPS,
        st.integers(1, 2),
    ),
    st.tuples(st.just("Conv2DTranspose"), st.just((4, 3, 2)), _WINDOWS),
    st.tuples(st.just("DepthwiseConv2D"), st.just((2,)), _WINDOWS),
    st.tuples(
        st.sampled_from(["BatchNormalization", "LayerNormalization"]), st.just(()), _EPSILONS
    ),
    st.tuples(st.sampled_from(["MaxPooling2D", "UpSampling2D"]), st.just(((2, 1),)), st.just({})),
)
_RECURRENT = st.tuples(
    st.sampled_from(["LSTM", "GRU", "SimpleRNN"]),
    st.tuples(st.integers(1, 3)),
    st.fixed_dictionaries(
        {
            "return_sequences": st.just(True),
            "go_backwards": st.booleans(),
            "activation": _ACTIVATIONS,
        }
    ),
)
_OUR_WORDS = {"dilation_rate": "dilation"}
_REPORTED = [
    "strides",
    "dilation_rate",
    "padding",
    "epsilon",
    "activation",
    "go_backwards",
    "reset_after",
]


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.lists(_IMAGE_LAYERS, min_size=1, max_size=3), _RECURRENT, st.sampled_from(["h5", "keras"])
)
def test_settings_and_shapes_are_those_that_keras_reports(keras, tmp_path, steps, last, form):
    x = y = keras.Input((17, 11, 4))
    made = {}
    for name, arguments, options in [*steps, ("Reshape", ((-1, 4),), {}), last]:
        layer = getattr(keras.layers, name)(*arguments, **options)
        y = layer(y)
        if layer.weights:
            made[layer.name] = layer.get_config(), tuple(y.shape)
    keras.Model(x, y).save(str(tmp_path / f"model.{form}"))
    with wp.open(tmp_path / f"model.{form}") as archive:
        found = {layer.name: layer for layer in archive.layers}
    assert list(found) == list(made)
    for name, (config, shape) in made.items():
        for key in config.keys() & {*_REPORTED, "groups"}:
            if key != "groups" or "depthwise" not in name:
                assert found[name].settings[_OUR_WORDS.get(key, key)] == config[key], (name, key)
        assert found[name].output_shape == shape, name


def test_a_recurrent_layer_that_gives_its_last_step_has_that_shape(keras, tmp_path):
    keras.Sequential([keras.Input((5, 2)), keras.layers.GRU(3)]).save(str(tmp_path / "model.h5"))
    with wp.open(tmp_path / "model.h5") as archive:
        assert [layer.output_shape for layer in archive.layers] == [(None, 3)]


def test_a_custom_layer_is_refused_and_its_neighbours_keep_their_tensors(keras, tmp_path):
    class Scale(keras.layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight(name="factor", shape=(2,))

        def call(self, x):
            return x * self.factor

    layers = keras.layers
    inner = [layers.Dense(2, name="a"), Scale(name="s"), layers.Lambda(lambda x: x, name="f")]
    model = keras.Sequential([keras.Input((2,)), *inner, layers.Dense(2, name="b")])
    contents, config = saved(model, tmp_path, "h5")
    graph = lowered(config, None, contents)
    assert refusals(graph) == ["the Scale layer 's'", "the Lambda layer 'f' (its code is not run)"]
    found = Layers(forward_ops(graph)).by_op.values()
    assert [(x.name, len(x.tensors)) for x in found] == [("a", 2), ("s", 1), ("b", 2)]


def chain(*layers):
    first = {"class_name": "InputLayer", "config": {"name": "x", "batch_input_shape": [None, 3, 2]}}
    listed = [{"class_name": name, "config": config} for name, config in layers]
    return {"class_name": "Sequential", "config": {"name": "chain", "layers": [first, *listed]}}


def test_an_unknown_setting_and_an_absent_tensor_are_named():
    config = chain(("ReLU", {"name": "r", "shift": 2}), ("Dense", {"name": "d", "units": 2}))
    graph = lowered(config, None, Contents({}))
    assert refusals(graph)[0] == "the ReLU layer 'r' with shift=2"
    assert graph.ops["d/kernel"].attributes["is_missing"]


def test_attention_that_lacks_a_kernel_is_described_with_what_it_has(keras, tmp_path):
    x = keras.Input((3, 4))
    model = keras.Model(x, keras.layers.MultiHeadAttention(2, 3)(x, x))
    contents, config = saved(model, tmp_path, "h5")
    del contents.tensors[next(name for name in contents.tensors if "query/kernel" in name)]
    found = Layers(forward_ops(lowered(config, None, contents))).by_op.values()
    assert sorted(len(layer.tensors) for layer in found) == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("version", "source"), [("3.15.1", "Any"), ("3.16.0", None), (None, "Unsupported")]
)
def test_the_mask_after_a_recurrent_layer_follows_the_version_that_saved_it(version, source):
    rnn = {"units": 2, "return_sequences": True}
    config = chain(
        ("Masking", {"name": "m", "dtype": {"module": "keras"}}),
        ("SimpleRNN", {"name": "a", **rnn}),
        ("SimpleRNN", {"name": "b", **rnn}),
    )
    mask = lowered(config, version, Contents({})).outputs["b"].op.named.get("mask")
    assert (mask and mask.op.type) == source


def test_a_subclassed_model_has_no_graph():
    assert lowered({"class_name": "Net", "config": {"name": "net"}}, "3.0", Contents({})) is None


def test_keras_1(tmp_path):
    h5py = pytest.importorskip("h5py")
    convolution = {"nb_filter": 2, "nb_row": 3, "nb_col": 1, "subsample": [2, 1], "init": "uniform"}
    convolution |= {
        "border_mode": "same",
        "dim_ordering": "tf",
        "batch_input_shape": [None, 8, 4, 1],
    }
    listed = [
        ("Convolution2D", {"name": "c", **convolution}),
        ("Reshape", {"name": "r", "target_shape": [4, 8]}),
        ("GRU", {"name": "g", "output_dim": 3, "inner_activation": "hard_sigmoid"}),
    ]
    gate = {"W": (8, 3), "U": (3, 3), "b": (3,)}
    shapes = {
        "c": {"c_W:0": (3, 1, 1, 2), "c_b:0": (2,)},
        "g": {f"g_{part}_{each}:0": shape for each in "zrh" for part, shape in gate.items()},
    }
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names"] = list(shapes)
        for layer, weights in shapes.items():
            file.create_group(layer).attrs["weight_names"] = list(weights)
            file[layer].update({name: np.ones(shape, "f4") for name, shape in weights.items()})
    config = [{"class_name": name, "config": each} for name, each in listed]
    contents = wp.open(tmp_path / "old.h5")._contents
    graph = lowered({"class_name": "Sequential", "config": config}, None, contents)
    first, second = Layers(forward_ops(graph)).by_op.values()
    assert (first.settings["strides"], first.output_shape) == ((2, 1), (None, 4, 4, 2))
    assert second.settings["recurrent_activation"] == "hard_sigmoid_keras2"
    assert second.tensors["U_r"] == "g/g_U_r:0"


@pytest.mark.parametrize(("depth", "cause"), [(30, "number of ops"), (101, "nesting")])
def test_models_that_call_each_other_twice_are_refused_at_once(depth, cause):
    model = {"class_name": "ReLU", "config": {"name": "inner"}}
    for _ in range(depth):
        nodes = [[["x", 0, 0, {}]], [["inner", 0, 0, {}]]]
        layers = [chain()["config"]["layers"][0], {**model, "inbound_nodes": nodes}]
        ends = {"input_layers": [["x", 0, 0]], "output_layers": [["inner", 1, 0]]}
        model = {"class_name": "Functional", "config": {"name": "inner", "layers": layers, **ends}}
    with pytest.raises(wp.UnsupportedError, match=cause):
        lowered(model, None, Contents({}))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        if "izer" not in str(key):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])


@pytest.mark.parametrize("build", MODELS)
def test_a_damaged_configuration_gives_only_our_errors(keras, build, tmp_path):
    contents, config = saved(build(keras), tmp_path, "keras")
    generator, outcomes, spots = random.Random(0), set(), list(places(config))
    junk = [
        None,
        True,
        -1,
        0,
        7,
        2**70,
        0.5,
        float("nan"),
        "",
        "x",
        [],
        [[]],
        [0, -9],
        {},
        {"a": 1},
    ]
    for _ in range(100):
        (holder, key), (other, its_key) = generator.choices(spots, k=2)
        before = holder[key]
        holder[key] = copy.deepcopy(generator.choice([*junk, *[other[its_key]] * 5]))
        try:
            if graph := lowered(config, None, contents):
                ops = forward_ops(graph)
                refuse_other_model(graph, contents, ops)
                Layers(ops)
                outcomes.add("lowered")
        except wp.WeightpackError:
            outcomes.add("refused")
        holder[key] = before
    assert outcomes >= {"lowered", "refused"}

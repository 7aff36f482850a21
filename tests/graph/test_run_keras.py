"""`run` on Keras files. Keras itself says what the outputs are."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from test_keras_lowering import MODELS, is_keras3, randomized

import weightpack as wp

pytestmark = pytest.mark.filterwarnings("ignore")

PADDED_IDS = np.array([[1, 2, 3, 4, 1, 2], [3, 1, 4, 0, 0, 0], [2, 0, 1, 3, 0, 0]], "int32")


def inputs_for(model):
    generator = np.random.default_rng(1)
    return [
        generator.normal(size=(3, *x.shape[1:])).astype("float32")
        if "float" in str(x.dtype)
        else PADDED_IDS
        for x in model.inputs
    ]


def assert_close(found, expected, tolerance=1e-4):
    expected = np.asarray(expected, "float64")
    assert found.shape == expected.shape
    assert abs(found.astype("float64") - expected).max() <= tolerance * abs(expected).max()


def assert_runs_alike(model, *paths, tolerance=1e-4, **options):
    arrays = inputs_for(randomized(model))
    expected = model(arrays if len(arrays) > 1 else arrays[0], training=False)
    expected = expected if isinstance(expected, list) else [expected]
    for path in paths:
        (model.save_weights if ".weights" in path.suffixes else model.save)(str(path))
        found = wp.run(path, tuple(arrays), **options)
        for ours, theirs in zip(found.values(), expected, strict=True):
            assert_close(ours, theirs, tolerance)


def norms(keras):
    layers, x = keras.layers, keras.Input((4, 5, 6))
    each = [
        layers.BatchNormalization(axis=1, epsilon=0.1),
        layers.BatchNormalization(center=False),
        layers.LayerNormalization(axis=[1, 2], scale=False),
        layers.GroupNormalization(3, epsilon=0.1),
        layers.GroupNormalization(-1),
        layers.GroupNormalization(2, axis=1),
        layers.UnitNormalization(axis=[1, 3]),
        layers.Normalization(axis=None, mean=2.0, variance=3.0),
    ]
    if hasattr(layers, "RMSNormalization"):
        each += [layers.RMSNormalization(), layers.LayerNormalization(rms_scaling=True)]
    return keras.Model(x, [layer(x) for layer in each])


def activations(keras):
    x = keras.Input((40,))
    names = "sigmoid swish relu6 gelu elu selu softplus softsign mish hard_sigmoid softmax"
    known = [name for name in names.split() if hasattr(keras.activations, name)]
    return keras.Model(x, [keras.layers.Activation(name)(x * 9) for name in known])


@pytest.mark.parametrize("build", [*MODELS, norms, activations])
def test_outputs_are_those_of_keras(keras, build, tmp_path):
    assert_runs_alike(build(keras), tmp_path / "model.keras", tmp_path / "model.h5")


def test_a_graph_from_another_file_keeps_the_version_that_its_masks_depend_on(keras, tmp_path):
    layers, path = keras.layers, tmp_path / "model.keras"
    ids, embedding = keras.Input((6,), dtype="int32"), layers.Embedding(5, 4, mask_zero=True)
    steps = layers.SimpleRNN(3, return_sequences=True)(embedding(ids))
    model = keras.Model(ids, layers.SimpleRNN(2)(steps))
    model.save(str(path))
    assert_runs_alike(model, tmp_path / "model.weights.h5", graph=path)


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))
    kinds = ["Conv{}D", "Conv{}DTranspose"] + ["SeparableConv{}D", "DepthwiseConv{}D"] * (rank < 3)
    kind, sizes = draw(st.sampled_from(kinds)), st.tuples(*[st.integers(1, 3)] * rank)
    options = {"kernel_size": draw(sizes), "use_bias": draw(st.booleans())}
    options["padding"] = draw(st.sampled_from(["valid", "same"]))
    if kind.startswith("Conv"):
        is_dilated = kind == "Conv{}D" and draw(st.booleans())
        options["dilation_rate" if is_dilated else "strides"] = draw(sizes)
    else:
        options[draw(st.sampled_from(["strides", "dilation_rate"]))] = draw(st.integers(1, 2))
        options["depth_multiplier"] = draw(st.integers(1, 2))
    if not kind.startswith("Depthwise"):
        options["filters"] = 4
    if kind == "Conv{}D":
        options["groups"] = draw(st.sampled_from([1, 2, 4]))
    return kind.format(rank), (*(7, 8, 9)[:rank], 4), options


@settings(max_examples=20, phases=[Phase.generate])
@given(convolutions())
def test_convolutions_in_either_layout(keras, tmp_path, convolution):
    """TensorFlow runs few of them with the channels first on a CPU, so a twin stands in."""
    kind, shape, options = convolution
    make = getattr(keras.layers, kind)
    last = keras.Sequential([keras.Input(shape), make(**options)])
    assert_runs_alike(last, tmp_path / "last.h5")
    turned = keras.Input((shape[-1], *shape[:-1]))
    first = keras.Sequential([turned, make(**options, data_format="channels_first")])
    first.set_weights(last.get_weights())
    first.save(str(tmp_path / "first.h5"))
    (x,) = inputs_for(last)
    (found,) = wp.run(tmp_path / "first.h5", np.moveaxis(x, -1, 1)).values()
    assert_close(np.moveaxis(found, 1, -1), last(x))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(keras, policy, tmp_path):
    layers = keras.layers
    inner = [layers.Dense(8, "relu", dtype=policy), layers.LayerNormalization(dtype=policy)]
    model = keras.Sequential([keras.Input((5,)), *inner, layers.Dense(3)])
    assert_runs_alike(model, tmp_path / "model.keras", tolerance=3e-2)  # Keras rounds each layer


def test_any_layer_is_fed_and_asked_for_by_its_name(keras, tmp_path):
    layers = [keras.layers.Dense(3, "tanh", name=name) for name in "abcd"]
    randomized(keras.Sequential([keras.Input((3,)), *layers])).save(str(tmp_path / "model.keras"))
    x = np.eye(3, dtype="float32")
    found = wp.run(tmp_path / "model.keras", {"a": x}, outputs=["c", "b"])
    assert list(found) == ["c", "b"]
    assert_close(found["b"], layers[1](x))
    assert_close(found["c"], layers[2](layers[1](x)))


def test_op_layers_as_tensorflow_2_3_saved_them(keras, tmp_path):
    if is_keras3(keras):
        pytest.skip("Keras 3 has no TensorFlowOpLayer")
    op_layer = keras.src.engine.base_layer.TensorFlowOpLayer
    node = {"name": "Mul", "op": "Mul", "input": ["x", "y"], "attr": {"T": {"type": "DT_FLOAT"}}}
    x = keras.Input((3,))
    y = op_layer(node, "Mul", constants={1: np.float32([1, 2, 3])})([keras.layers.Dense(3)(x)])
    assert_runs_alike(keras.Model(x, y), tmp_path / "model.h5")


def test_one_message_names_every_layer_that_is_python_code(keras, tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    inner = [keras.layers.Lambda(lambda x: x, name="f"), keras.layers.Dense(2), Twice(name="g")]
    keras.Sequential([keras.Input((2,)), *inner]).save(str(tmp_path / "model.h5"))
    with pytest.raises(wp.UnsupportedError, match=r"(?s)Lambda layer 'f'.*Twice layer 'g'"):
        wp.run(tmp_path / "model.h5", np.ones((1, 2)))

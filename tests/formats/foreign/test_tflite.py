"""TFLite, against TensorFlow's own converter, interpreter and schema."""

import struct
import zipfile

import flatbuffers
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, keras_of, random, refused, strings
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import tflite_bytes, tflite_tensor
from tensorflow.lite.python import schema_py_generated as schema

import weightpack as wp

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter")

SETS = tf.lite.OpsSet
MODES = {
    "float32": None,
    "float16": SETS.TFLITE_BUILTINS,
    "weights": SETS.TFLITE_BUILTINS,
    "int8": SETS.TFLITE_BUILTINS_INT8,
    "int16": SETS.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
}


def converter_of(function, shape, dtype=tf.float32):
    traced = tf.function(function, autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec(shape, dtype))
    return tf.lite.TFLiteConverter.from_concrete_functions([concrete], traced)


def loaded(folder, data):
    (folder / "model").write_bytes(data)
    return wp.load(folder / "model")


def interpreted(data, names):
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_REF
    interpreter = tf.lite.Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    found = {}
    for each in (each for each in interpreter.get_tensor_details() if each["name"] in names):
        array = interpreter.get_tensor(each["index"])
        scales, zeros, axis = list(each["quantization_parameters"].values())[:3]
        if len(scales):
            shape = [-1 if at == axis else 1 for at in range(array.ndim)]
            array = (array - zeros.reshape(shape).astype(float)) * scales.reshape(shape)
        found[each["name"]] = array.astype(np.float32) if len(scales) else array
    return found


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=3, derandomize=True, deadline=None)
@given(st.integers(11, 15), st.integers(12, 17), st.integers(0, 99))
def test_what_the_converter_makes(tmp_path_factory, mode, inputs, width, seed):
    shapes = [(3, 3, inputs, width), (3, 3, width, 1), (width,), (width, 90)]
    kernel, depthwise, bias, matrix = (random(*shape, seed=seed) for shape in shapes)

    def model(x):
        x = tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias)
        x = tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "VALID")
        return tf.reshape(x, (1, width)) @ matrix

    converter = converter_of(model, (1, 3, 3, inputs))
    if MODES[mode]:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_ops = [MODES[mode]]
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode.startswith("int"):
        converter.representative_dataset = lambda: [[random(1, 3, 3, inputs)]]
    data = converter.convert()
    tensors = loaded(tmp_path_factory.mktemp(mode), data)
    assert_same(tensors, interpreted(data, tensors))
    for weight in (kernel.transpose(3, 0, 1, 2), depthwise.transpose(3, 0, 1, 2), bias, matrix.T):
        alike = (found for found in tensors.values() if found.shape == weight.shape)
        (found,) = (found for found in alike if np.allclose(found, weight, atol=0.03))
        assert found.dtype == ("float16" if mode == "float16" else "float32")


@pytest.mark.parametrize("block", [1, 4])
def test_a_sparse_matrix(tmp_path, block):
    matrix = random(24, 32) * (random(24, 32 // block, seed=1) > 1.2).repeat(block, 1) + 0
    converter = converter_of(lambda x: x @ matrix.T, (1, 32))
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    data = converter.convert()
    assert any(t.sparsity for t in schema.ModelT.InitFromPackedBuf(data, 0).subgraphs[0].tensors)
    (found,) = loaded(tmp_path, data).values()
    np.testing.assert_array_equal(found, matrix)


def test_strings_and_an_appended_zip(tmp_path):
    words = strings(b"ab", b"", "é".encode())
    file = tmp_path / "a.tflite"
    file.write_bytes(converter_of(lambda i: tf.gather(words, i), (1,), tf.int32).convert())
    with zipfile.ZipFile(file, "a") as appended:
        appended.writestr("labels.txt", "cat")
    wp.convert(file, tmp_path / "a.npz")
    assert [each.tolist() for each in wp.load(tmp_path / "a.npz").values()] == [words.tolist()]


def test_names_are_kept_apart_across_subgraphs(tmp_path):
    names = ["w", "", "w", "n" * 5000]
    tensors = [tflite_tensor(name, np.float32([i])) for i, name in enumerate(names)]
    found = loaded(tmp_path, tflite_bytes(tensors[:2], tensors[2:]))
    assert list(found) == ["w", "#0.1", "w#1.0", "n" * 3996 + "#1.1"]
    assert [each[0] for each in found.values()] == [0, 1, 2, 3]


def test_a_buffer_after_the_flatbuffer(tmp_path):
    tensor, buffer = tflite_tensor("w", random(3))
    buffer.data, buffer.offset, buffer.size = None, 1000, 12
    data = tflite_bytes([(tensor, buffer)]).ljust(1000) + random(3).tobytes()
    assert_same(loaded(tmp_path, data), {"w": random(3)})
    with refused("expected at least 1,012 bytes"):
        loaded(tmp_path, data[:-1])


def test_packed_integers_zero_points_and_channels_across_chunks(tmp_path):
    wide = np.random.default_rng(0).integers(0, 256, (7, 3, 100_003), np.uint8)
    scales, zeros = np.float32([0.5, 2, 4]), np.array([1, 128, 255])
    tensors = [
        tflite_tensor("int4", np.uint8([0x8F, 0x07]), scale=[0.5], type=17, shape=[3]),
        tflite_tensor("wide", wide, scale=scales, zeros=zeros, axis=1),
        tflite_tensor("bias", np.int32([1, 2, -3]), scale=scales, axis=3),
        tflite_tensor("axes", np.int32([1, 2]), scale=[0]),
    ]
    expected = {
        "int4": np.float32([-0.5, -4, 3.5]),
        "wide": ((wide - zeros[:, None]) * scales[:, None]).astype(np.float32),
        "bias": np.float32([0.5, 4, -12]),
        "axes": np.int32([1, 2]),
    }
    assert_same(loaded(tmp_path, tflite_bytes(tensors)), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [2, 2]}, "'w': expected 4 bytes"),
        ({"shape": [-1, 3]}, "'w' has an axis of length -1"),
        ({"shape": [1] * 33}, "rank"),
        ({"type": 99}, "'w' has TFLite's type number 99"),
        ({"scale": [1, 2], "axis": 1}, "'w': it has 2 scales for axis 1"),
        ({"scale": [1, 2], "zeros": [0] * 3}, "'w': expected 2 zero points"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, fields, message):
    with refused(message):
        loaded(tmp_path, tflite_bytes([tflite_tensor("w", np.ones((2, 3), np.int8), **fields)]))


def test_another_kind_of_quantization_is_refused_and_can_be_left_out(tmp_path):
    tensor, buffer = tflite_tensor("w", np.ones(4, np.int8), scale=[1])
    tensor.quantization.detailsType = 1
    with refused("'w' is quantized by blocks.*--exclude"):
        loaded(tmp_path, tflite_bytes([(tensor, buffer), tflite_tensor("b", random(2))]))
    wp.convert(tmp_path / "model", tmp_path / "a.npz", exclude="w")
    assert_same(wp.load(tmp_path / "a.npz"), {"b": random(2)})


def test_a_small_file_cannot_ask_for_much(tmp_path):
    tensor, buffer = tflite_tensor("w", random(1 << 18))
    with refused("claim to unpack"):
        loaded(tmp_path, tflite_bytes([(tensor, buffer)] * 600))
    data = bytearray(tflite_bytes([tflite_tensor("w", random(1))] * 200, *[[]] * 200))
    model = schema.Model.GetRootAs(data)
    start, first = model._tab.Vector(model._tab.Offset(8)), model.Subgraphs(0)._tab.Pos
    for place in range(start, start + 4 * 201, 4):
        struct.pack_into("<I", data, place, first - place)
    with refused("over and over"):
        loaded(tmp_path, data)


@pytest.mark.parametrize("source", ["a.tflite", "a.npz"])
def test_a_square_matrix_is_restored_only_with_a_transform(tmp_path, source):
    keras, kernel = keras_of(3), random(4, 4)
    (tmp_path / "a.tflite").write_bytes(converter_of(lambda x: x @ kernel, (1, 4)).convert())
    wp.convert(tmp_path / "a.tflite", tmp_path / "a.npz")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False, name="fc")])
    rename = dict.fromkeys(wp.load(tmp_path / source), "fc/kernel")
    with refused("(?i)tflite.*give a transform"):
        wp.keras.restore(tmp_path / source, model, rename=rename)
    wp.keras.restore(tmp_path / source, model, rename=rename, transforms={"*": np.transpose})
    np.testing.assert_array_equal(model.get_weights()[0], kernel)


def test_nor_does_a_bare_variable_take_one(tmp_path):
    loaded(tmp_path, tflite_bytes([tflite_tensor("w", random(4, 4))]))
    module = tf.Module()
    module.w = tf.Variable(tf.zeros((4, 4)), name="w")
    with refused("TFLite's order of axes"):
        wp.tf.restore(tmp_path / "model", module)
    wp.tf.restore(tmp_path / "model", module, layout="given")
    np.testing.assert_array_equal(module.w, random(4, 4))


def test_signed_weights_under_the_type_uint8(tmp_path):
    weight = random(40, 32)
    converter = converter_of(lambda x: x @ weight.T, (1, 32))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    model = schema.ModelT.InitFromPackedBuf(converter.convert(), 0)
    (tensor,) = (t for t in model.subgraphs[0].tensors if t.type == schema.TensorType.INT8)
    tensor.type = schema.TensorType.UINT8
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (found,) = loaded(tmp_path, bytes(builder.Output())).values()
    np.testing.assert_allclose(found, weight, atol=0.03)


def test_an_offset_before_the_start_is_called_that(tmp_path):
    (tmp_path / "a.tflite").write_bytes(b"\x08\0\0\0TFL3\0\0\0\x01" + bytes(20))
    with pytest.raises(wp.DamagedError, match="before its own start"):
        wp.open(tmp_path / "a.tflite")

"""The layers of a TensorFlow graph have the settings that it was built with."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import RUN, keras_of, refused, session
from hypothesis import given, settings
from hypothesis import strategies as st

import weightpack as wp


def save(live, folder):
    live.run(tf1.global_variables_initializer())
    return tf1.train.Saver().save(live, f"{folder}/model")


def layers_of(folder, build):
    with session() as live:
        build()
        return wp.open(save(live, folder)).layers


def variables(*shapes):
    return [tf1.Variable(tf.ones(shape), use_resource=len(shape) % 2) for shape in shapes]


ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": tf.nn.relu,
    "relu6": lambda x: tf.minimum(tf.maximum(x, 0.0), 6.0),
    "silu": lambda x: x * tf.sigmoid(x),
    "gelu": tf.nn.gelu,
    "gelu_tanh": lambda x: tf.nn.gelu(x, approximate=True),
    "leaky_relu": lambda x: tf.maximum(0.1 * x, x),
    "hard_silu": lambda x: x * tf.nn.relu6(x + 3) / 6,
}


@settings(max_examples=25)
@given(
    rank=st.integers(1, 3),
    size=st.integers(1, 3),
    step=st.integers(1, 2),
    is_dilated=st.booleans(),
    padding=st.sampled_from(["same", "valid"]),
    activation=st.sampled_from(sorted(ACTIVATIONS)),
    epsilon=st.sampled_from([1e-3, 1e-5, 0.25]),
    trains=st.booleans(),
)
def test_a_generated_network(
    tmp_path_factory, rank, size, step, is_dilated, padding, activation, epsilon, trains
):
    strides, dilation = ((1,) * rank, (step,) * rank)[:: 1 if is_dilated else -1]
    shapes = []

    def build():
        x = tf1.placeholder("float32", (None, *(9,) * rank, 2))
        kernel, bias, *norm = variables((*(size,) * rank, 2, 4), *[(4,)] * 5)
        x = tf.nn.convolution(x, kernel, strides, padding.upper(), dilations=dilation) + bias
        image = ACTIVATIONS[activation](tf.nn.batch_normalization(x, *norm, epsilon))
        width = int(np.prod(image.shape[1:]))
        flat = tf.nn.dropout(tf.reshape(image, (-1, width)), tf1.placeholder("float32", ()))
        y = tf.matmul(flat, *variables((3, width)), transpose_b=True)
        shapes.extend(tuple(each.shape) for each in (x, image, y))
        if trains:
            tf1.train.AdamOptimizer().minimize(tf.reduce_sum(y) + tf.nn.l2_loss(kernel))

    convolution, norm, dense = found = layers_of(tmp_path_factory.mktemp("run"), build)
    assert [each.kind for each in found] == ["convolution", "norm", "dense"]
    assert [each.output_shape for each in found] == shapes
    assert [each.inputs for each in found] == [(), (convolution.name,), (norm.name,)]
    assert convolution.tensors == {"kernel": "Variable", "bias": "Variable_1"}
    assert (convolution.settings["strides"], convolution.settings["dilation"]) == (
        strides,
        dilation,
    )
    same = (((size - 1) * step // 2, ((size - 1) * step + 1) // 2),) * rank
    assert convolution.settings["padding"] in (padding, same if size > 1 else "valid")
    assert (norm.settings["epsilon"], norm.settings["activation"]) == (epsilon, activation)
    assert norm.tensors["moving_mean"] == "Variable_2" and norm.tensors["gamma"] == "Variable_5"
    assert dense.settings["transpose_b"] and dense.settings["flatten_shape"] == shapes[1][1:]


def test_norms_in_small_ops(tmp_path):
    def build():
        x = tf1.placeholder("float32", (None, 5, 6, 4))
        for axes in ([-1], [1, 2]):
            gamma, beta = variables((4,), (4,))
            mean, variance = tf.nn.moments(x, axes, keepdims=True)
            x = (x - mean) / tf.sqrt(variance + 1e-6) * gamma + beta
        x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-4) * variables((4,))[0]

    found = [each.settings for each in layers_of(tmp_path, build)]
    assert [(s["statistics"], s["rms"], s["epsilon"]) for s in found] == [
        ("layer", False, 1e-6),
        ("group", False, 1e-6),
        ("layer", True, 1e-4),
    ]


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_a_partitioned_embedding(tmp_path, strategy):
    def build():
        table = tf1.get_variable("table", (7, 2), partitioner=tf1.fixed_size_partitioner(3))
        tf1.nn.embedding_lookup(table, tf1.placeholder("int32", (None, 4)), strategy)

    [layer] = layers_of(tmp_path, build)
    assert (layer.name, layer.kind, layer.tensors) == (
        "table",
        "embedding",
        {"embeddings": "table"},
    )
    assert (layer.settings["partitions"], layer.settings["partition_strategy"]) == (3, strategy)


def test_a_generator_and_a_flatten_that_permutes(tmp_path):
    def build():
        first, up, last = variables((3, 32), (3, 3, 5, 2), (320, 1))
        x = tf.reshape(tf.nn.relu(tf1.placeholder("float32", (1, 3)) @ first), (-1, 4, 4, 2))
        x = tf.nn.conv2d_transpose(x, up, (1, 8, 8, 5), 2)
        tf.reshape(tf.transpose(x, (0, 3, 1, 2)), (-1, 320)) @ last

    first, up, last = (each.settings for each in layers_of(tmp_path, build))
    assert (first["unflatten"], first["unflatten_shape"]) == ("channels_last", (4, 4, 2))
    assert (up["strides"], up["output_size"]) == ((2, 2), (8, 8))
    assert (last["flatten"], last["flatten_shape"]) == ("channels_first", (5, 8, 8))


def test_a_saved_model_of_keras(tmp_path, keras):
    k = keras.layers
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            k.Embedding(9, 4),
            k.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="swish"),
            k.BatchNormalization(epsilon=0.01),
            k.Dropout(0.5),
            k.Dense(5, "gelu"),
            k.LayerNormalization(epsilon=0.002),
        ]
    )
    model.export(str(tmp_path)) if keras.__version__ >= "3" else model.save(str(tmp_path))
    with wp.open(tmp_path) as archive:
        found = archive.layers
        np.testing.assert_array_equal(archive[found[3].tensors["kernel"]], model.layers[4].kernel)
    assert [each.kind for each in found] == ["embedding", "convolution", "norm", "dense", "norm"]
    assert [found[1].settings[key] for key in ("padding", "dilation", "activation")] == [
        ((4, 0),),
        (2,),
        "silu",
    ]
    assert [found[n].settings["epsilon"] for n in (2, 4)] == [0.01, 0.002]
    assert (found[3].settings["activation"], found[4].output_shape) == ("gelu", (None, 6, 5))


def test_an_estimators_graph_in_text(tmp_path):
    with session() as live:
        with tf1.variable_scope("fc"):
            tf.tanh(tf1.placeholder("float32", (None, 2)) @ tf1.get_variable("kernel", (2, 3)))
        live.run(tf1.global_variables_initializer())
        tf1.train.Saver().save(live, f"{tmp_path}/model", write_meta_graph=False)
        tf.io.write_graph(live.graph, str(tmp_path), "graph.pbtxt")
    [layer] = wp.open(tmp_path).layers
    assert (layer.name, layer.settings["activation"]) == ("fc", "tanh")


def test_a_wrong_graph_is_an_error_only_when_it_is_needed(tmp_path):
    with session() as live:
        tf1.placeholder("float32", (None, 2)) @ variables((2, 3))[0]
        path = save(live, tmp_path)
    with refused("is not the graph of .*'Variable', for which there is no tensor"):
        assert wp.open(RUN, graph=f"{path}.meta").layers
    (tmp_path / "model.meta").write_bytes(b"\x12\x7fcut short")
    assert list(wp.load(path)) == ["Variable"]
    with refused("model.meta: expected a TensorFlow graph"):
        assert wp.open(path).layers


def test_a_source_with_no_graph_has_the_layers_of_its_names():
    keras = keras_of(2)
    layers = [keras.layers.Dense(3, name="fc"), keras.layers.BatchNormalization(name="bn")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    arrays = {weight.name: weight.numpy() for weight in model.weights}
    found = {each.name: list(each.tensors) for each in wp.open(arrays).layers}
    assert found == {
        "fc": ["kernel", "bias"],
        "bn": ["gamma", "beta", "moving_mean", "moving_variance"],
    }

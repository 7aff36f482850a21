"""Each op that we run gives what TensorFlow's gives: the values, the shape and the dtype."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from row_cases import CASES, Draw

import weightpack as wp
from weightpack._core.contents import Contents
from weightpack._core.graphs import CarriedGraph
from weightpack._graph import evaluating
from weightpack._running import Runner

v1 = tf.compat.v1
TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float64": 1e-6}
CHANNELS_FIRST = """Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv3DBackpropInputV2
MaxPool MaxPoolV2 AvgPool MaxPool3D AvgPool3D DepthToSpace SpaceToDepth"""


def graph_of(op_type, arguments):
    """A graph of that op alone, what to feed it, and the names of its outputs."""
    fed = {}

    def placed(value):
        if isinstance(value, tuple):
            return list(map(placed, value))
        if not isinstance(value, np.ndarray):
            return value
        fed[name := f"x{len(fed)}"] = value
        return v1.placeholder(value.dtype, value.shape, name)

    with tf.Graph().as_default() as graph:
        getattr(tf.raw_ops, op_type)(**{k: placed(v) for k, v in arguments.items()}, name="op")
    return graph.as_graph_def(), fed, [y.name for y in graph.get_operation_by_name("op").outputs]


def run(graph_def, fed, names=("op:0",)):
    contents = Contents({}, graph=CarriedGraph("graph_def", "test", graph_def.SerializeToString))
    program, arrays = Runner(contents).prepared(fed, names)
    return list(program(arrays).values())


def tensorflows(op_type, arguments):
    tensors = {
        key: tf.nest.map_structure(tf.constant, value)
        if isinstance(value, tuple | np.ndarray)
        else value
        for key, value in arguments.items()
    }
    outputs = [
        np.asarray(y.numpy()) for y in tf.nest.flatten(getattr(tf.raw_ops, op_type)(**tensors))
    ]
    return outputs[:1] if op_type.startswith("FusedBatchNorm") else outputs


def assert_same(found, expected, tolerance=None):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(found, expected)
    tolerance = TOLERANCES.get(expected.dtype.name, 2e-5) if tolerance is None else tolerance
    found, expected = (x if x.dtype.kind == "c" else x.astype(float) for x in (found, expected))
    scale = abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.testing.assert_allclose(found, expected, 0, tolerance * scale)


@pytest.mark.parametrize("op_type", CASES)
@settings(max_examples=15, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_a_row_gives_what_tensorflow_gives(op_type, seed):
    dtypes, draw = CASES[op_type]
    arguments = draw(Draw(seed, dtypes))
    expected = tensorflows(op_type, arguments)
    graph_def, fed, names = graph_of(op_type, arguments)
    for found, wanted in zip(run(graph_def, fed, names[: len(expected)]), expected, strict=True):
        assert_same(found, wanted, 0 if op_type == "Cast" else None)


@pytest.mark.parametrize("op_type", CHANNELS_FIRST.split())
@settings(max_examples=6, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_channels_first_gives_the_same_turned(op_type, seed):
    """TensorFlow runs that layout only on some processors."""
    arguments = CASES[op_type][1](Draw(seed, [np.float32]))
    (expected,) = tensorflows(op_type, arguments)
    for key, value in arguments.items():
        if isinstance(value, list):
            count = 2 if key == "explicit_paddings" else 1
            arguments[key] = value[:count] + value[-count:] + value[count:-count]
        elif isinstance(value, np.ndarray) and key != "filter":
            arguments[key] = np.moveaxis(value, -1, 1)
    layout = "NCHW" if expected.ndim == 4 else "NCDHW"
    (found,) = run(*graph_of(op_type, arguments | {"data_format": layout}))
    assert_same(np.moveaxis(found, 1, -1), expected)


def test_every_row_has_a_case():
    tables = (
        t
        for t in evaluating._TABLES
        if not t.__name__.endswith((".cell_ops", ".lists", ".recurrent"))
    )
    rows = {name for table in tables for name in table.ROWS if hasattr(tf.raw_ops, name)}
    # These are Gather and Shape for a variable.
    assert rows - CASES.keys() - {"ResourceGather", "VariableShape"} == set()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_first_batch_norm(is_scaled):
    """TensorFlow no longer makes that op, but has a function in its place."""
    d = Draw(0, [np.float32])
    fed = {"x": d.array([2, 3, 3, 4])} | {name: d.positive([4]) for name in "mvbg"}
    with tf.Graph().as_default() as graph:
        for name in fed:
            v1.placeholder("float32", name=name)
    graph_def = graph.as_graph_def()
    node = graph_def.node.add(name="op", op="BatchNormWithGlobalNormalization", input=fed)
    node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 0.1, is_scaled
    expected = tf.nn.batch_norm_with_global_normalization(*fed.values(), 0.1, is_scaled)
    assert_same(run(graph_def, fed)[0], expected.numpy())


@pytest.mark.parametrize("op_type", ["Conv2D", "MaxPool", "Relu", "FusedBatchNormV3", "Mean"])
def test_an_unknown_attribute_is_refused(op_type):
    graph_def, fed, _ = graph_of(op_type, CASES[op_type][1](Draw(0, [np.float32])))
    graph_def.node[-1].attr["novel"].b = True
    with pytest.raises(wp.UnsupportedError, match=f"{op_type} with the attribute .?novel"):
        run(graph_def, fed)


LONG = np.broadcast_to(np.float32(1), (1 << 15, 1))


@pytest.mark.parametrize(
    ("op_type", "arguments"),
    [
        ("Mul", {"x": LONG, "y": LONG.T}),
        ("Einsum", {"inputs": (LONG, LONG), "equation": "ab,cb->ac"}),
        ("ConcatV2", {"values": (np.broadcast_to(LONG, (1 << 15, 1 << 13)),) * 2, "axis": 0}),
        ("ResizeBilinear", {"images": LONG[None, None, :2], "size": [1 << 15, 1 << 15]}),
        ("MatrixDiag", {"diagonal": LONG.T}),
    ],
)
def test_a_huge_tensor_is_refused(op_type, arguments):
    with pytest.raises(wp.UnsupportedError, match="size of a tensor"):
        run(*graph_of(op_type, arguments))


def test_a_long_mean_does_not_drift():
    x = np.full((1 << 20, 2), 0.1, np.float32)
    assert_same(run(*graph_of("Mean", {"input": x, "axis": 0}))[0], x[0], 1e-7)

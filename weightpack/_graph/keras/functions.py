"""Rows for functions that were applied to a model's tensors outside any layer.

Keras 3 saves one as an operation of `keras.ops`, and Keras 2 as a TFOpLambda with the name of a
TensorFlow function. Both have their rows here, under the function's name.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from weightpack._core import limits
from weightpack._graph.keras import pointwise, spatial
from weightpack._graph.keras.calls import (
    DTYPES,
    Call,
    Flow,
    Unhandled,
    as_array,
    is_integer,
    listed,
)
from weightpack._graph.keras.dense import unit_length
from weightpack._graph.ops import Edge

UNARY = {
    "abs": "Abs", "absolute": "Abs", "ceil": "Ceil", "cos": "Cos", "erf": "Erf", "exp": "Exp",
    "floor": "Floor", "identity": "Identity", "log": "Log", "log1p": "Log1p",
    "logical_not": "LogicalNot", "negative": "Neg", "ones_like": "OnesLike",
    "reciprocal": "Reciprocal", "round": "Round", "rsqrt": "Rsqrt", "sign": "Sign", "sin": "Sin",
    "sqrt": "Sqrt", "square": "Square", "stop_gradient": "StopGradient", "zeros_like": "ZerosLike",
}  # fmt: skip
ARITHMETIC = {
    "add": "AddV2", "divide": "RealDiv", "divide_no_nan": "DivNoNan", "floor_div": "FloorDiv",
    "floor_divide": "FloorDiv", "floordiv": "FloorDiv", "floormod": "FloorMod",
    "maximum": "Maximum", "minimum": "Minimum", "mod": "FloorMod", "multiply": "Mul", "pow": "Pow",
    "power": "Pow", "squared_difference": "SquaredDifference", "subtract": "Sub",
    "true_divide": "RealDiv", "truediv": "RealDiv", "bias_add": "AddV2",
}  # fmt: skip
COMPARISONS = {
    "eq": "Equal", "equal": "Equal", "greater": "Greater", "greater_equal": "GreaterEqual",
    "less": "Less", "less_equal": "LessEqual", "logical_and": "LogicalAnd",
    "logical_or": "LogicalOr", "ne": "NotEqual", "not_equal": "NotEqual",
}  # fmt: skip
REDUCTIONS = {
    "all": "All", "amax": "Max", "amin": "Min", "any": "Any", "max": "Max", "mean": "Mean",
    "min": "Min", "prod": "Prod", "sum": "Sum",
}  # fmt: skip
_ACTIVATIONS = (
    "elu hard_sigmoid hard_silu hard_swish mish relu relu6 selu sigmoid silu softplus softsign "
    "swish tanh"
)
_EQUATION = re.compile(r"[a-zA-Z.]+(,[a-zA-Z.]+)?->([a-zA-Z.]*)")


def _flow(call: Call, value: Any, dtype: str | None = None) -> Flow:
    if isinstance(value, Flow):
        return replace(call.cast(value, dtype or value.dtype), mask=None)
    array = as_array(value, dtype)
    return Flow(call.constant(array, array.dtype.name), array.ndim, None, array.dtype.name)


def _first(call: Call, *others: str) -> Flow:
    call.bind("x", *others)
    return _flow(call, call.get("x"))


def _alike(call: Call, values: list[Any], as_floats: bool = False) -> list[Flow]:
    """The operands in one dtype: that of the tensors among them, and a float if any is."""
    dtypes = [each.dtype for each in values if isinstance(each, Flow)]
    floats = [dtype for dtype in dtypes if "float" in dtype]
    has_fraction = any(isinstance(each, float) and not each.is_integer() for each in values)
    fallback = "float32" if as_floats or has_fraction or not dtypes else dtypes[0]
    return [_flow(call, each, floats[0] if floats else fallback) for each in values]


def _broadcast_rank(flows: list[Flow]) -> int | None:
    ranks = [each.rank for each in flows if each.rank is not None]
    return max(ranks) if len(ranks) == len(flows) else None


def _integer(call: Call, value: Any) -> Edge | int:
    if isinstance(value, Flow) and not value.rank:
        return call.cast(value, "int32").edge
    if not is_integer(value):
        raise Unhandled(f"with {value!r:.40} as an index or a size")
    return int(value)


def _sizes(call: Call, keys: str) -> tuple[Edge, int | None]:
    """A list of integers, some of which may be tensors, and its length."""
    if isinstance(given := call.get(keys), Flow):
        return given.edge, None
    return call.vector([_integer(call, each) for each in listed(given)]), len(listed(given))


def _unary(type: str, call: Call) -> Flow:
    x = _first(call)
    if type in ("OnesLike", "ZerosLike") and call.get("dtype") in DTYPES:
        x = call.cast(x, call.get("dtype"))
    return x.then(call.op(type, x.edge))


def _binary(type: str, call: Call) -> Flow:
    call.bind("x", "y")
    values = [call.get("x x1"), call.get("y x2 other bias")]
    x, y = flows = _alike(call, values, as_floats=type == "RealDiv")
    dtype = "bool" if type in COMPARISONS.values() else x.dtype
    return Flow(call.op(type, x.edge, y.edge), _broadcast_rank(flows), None, dtype)


def _reduction(type: str, call: Call) -> Flow:
    x, keeps = _first(call), call.flag("keepdims keep_dims")
    axes = range(x.known_rank) if call.get("axis") is None else call.integers("axis")
    x = call.cast(x, "bool") if type in ("All", "Any") else x
    y = call.op(type, x.edge, call.vector(axes), keep_dims=keeps)
    return replace(x, edge=y, rank=x.grown(0 if keeps else -len(axes)))


def _argmax(call: Call) -> Flow:
    x, dtype = _first(call), "int32" if call.is_keras3 else "int64"
    dtype = call.choice("output_type", ("int32", "int64"), dtype)
    axis = call.axis(default=None if call.is_keras3 else 0)
    return Flow(call.op("ArgMax", x.edge, axis, output_type=dtype), x.grown(-1), None, dtype)


def _activation(name: str, call: Call) -> Flow:
    x, call.given["activation"] = _first(call), name
    call.checked("alpha", 1, lambda alpha: alpha == 1)
    return pointwise.activated(call, x)


def _gelu(call: Call) -> Flow:
    x, function = _first(call), "gelu_tanh" if call.flag("approximate", call.is_keras3) else "gelu"
    return x.then(pointwise.applied(call, function, x.edge))


def _leaky_relu(call: Call) -> Flow:
    x, slope = _first(call), call.number("negative_slope alpha", 0.2)
    return x.then(pointwise.applied(call, "leaky_relu", x.edge, slope))


def _softmax(type: str, call: Call) -> Flow:
    x = _first(call)
    return x.then(call.compound(type, {"x": x.edge}, axis=call.axis()))


def _l2_normalize(call: Call) -> Flow:
    x = _first(call)
    axes = tuple(range(x.known_rank)) if call.get("axis") is None else call.integers("axis")
    return x.then(unit_length(call, x.edge, axes, call.number("epsilon", 1e-12)))


def _clip(call: Call) -> Flow:
    x = _first(call)
    bounds = [call.get("x_min clip_value_min"), call.get("x_max clip_value_max")]
    x, low, high = _alike(call, [x, *bounds])
    return x.then(call.op("Minimum", call.op("Maximum", x.edge, low.edge), high.edge))


def _cast(call: Call) -> Flow:
    x = _first(call, "dtype")
    return call.cast(x, call.choice("dtype", DTYPES, x.dtype))


def _where(call: Call) -> Flow:
    call.bind("condition", "x", "y")
    condition = _flow(call, call.get("condition"), "bool")
    x, y = _alike(call, [call.get("x x1"), call.get("y x2")])
    chosen = call.op("SelectV2", condition.edge, x.edge, y.edge)
    return Flow(chosen, _broadcast_rank([condition, x, y]), None, x.dtype)


def _matmul(call: Call) -> Flow:
    call.bind("a", "b")
    a, b = flows = _alike(call, [call.get("a x1"), call.get("b x2")])
    if 1 in (a.rank, b.rank):
        raise Unhandled("on a vector")
    flags = {"adj_x": call.flag("transpose_a"), "adj_y": call.flag("transpose_b")}
    return Flow(call.op("BatchMatMulV2", a.edge, b.edge, **flags), _broadcast_rank(flows))


def _einsum(call: Call) -> Flow:
    equation = str(call.get("subscripts equation")).replace(" ", "")
    if not (match := _EQUATION.fullmatch(equation)) or len(call.args) != equation.count(",") + 1:
        raise Unhandled(f"with the equation {equation!r:.60}")
    edges, call.args = [each.edge for each in _alike(call, call.args)], []
    y = call.op("Einsum", *edges, equation=equation, N=len(edges))
    return Flow(y, None if "." in equation else len(match[2]))


def _joined(is_stack: bool, call: Call) -> Flow:
    call.bind("values")
    flows, axis = _alike(call, listed(call.get("values"))), call.axis(default=0)
    if not flows:
        raise Unhandled("without an input")
    edges = [each.edge for each in flows]
    y = call.op("Pack", *edges, axis=axis, N=len(edges)) if is_stack else call.concat(edges, axis)
    return replace(flows[0], edge=y, rank=flows[0].grown(is_stack))


def _split(call: Call) -> list[Flow]:
    x, axis = _first(call), call.axis(default=0)
    keys = "indices_or_sections num_or_size_splits"
    if isinstance(call.get(keys), list):
        sizes = list(call.integers(keys, least=-1))
        if call.is_keras3:  # it has the places of the cuts
            sizes = [b - a for a, b in zip([0, *sizes], sizes, strict=False)] + [-1]
            if min(sizes[:-1], default=0) < 0:
                raise call.unhandled("indices_or_sections")
        count = len(sizes)
        y = call.op("SplitV", x.edge, call.vector(sizes), axis, num_split=count)
    else:
        count = call.checked(keys, None, lambda count: is_integer(count, 1) and count <= 1024)
        y = call.op("Split", axis, x.edge, num_split=count)
    return [x.then(y.op[at]) for at in range(count)]


def _shaped(type: str, keys: str, call: Call) -> Flow:
    x, (sizes, rank) = _first(call, keys.split()[0]), _sizes(call, keys)
    if type == "Tile" and call.is_keras3 and rank != x.rank:
        raise call.unhandled("repeats")
    return replace(x, edge=call.op(type, x.edge, sizes), rank=rank)


def _shape(call: Call) -> Flow:
    x, dtype = _first(call), call.choice("out_type", ("int32", "int64"), "int32")
    return Flow(call.op("Shape", x.edge, out_type=dtype), 1, None, dtype)


def _transpose(call: Call) -> Flow:
    x = _first(call)
    order = call.integers("axes perm") if call.get("axes perm") else range(x.known_rank)[::-1]
    y = call.op("Transpose", x.edge, call.vector([axis % len(order) for axis in order]))
    return replace(x, edge=y, rank=len(order))


def _swapaxes(call: Call) -> Flow:
    x = _first(call)
    a, b = (call.axis(key, None) % max(x.known_rank, 1) for key in ("axis1", "axis2"))
    order = [{a: b, b: a}.get(axis, axis) for axis in range(x.known_rank)]
    return x.then(call.op("Transpose", x.edge, call.vector(order)))


def _expand_dims(call: Call) -> Flow:
    x = _first(call)
    return replace(x, edge=call.op("ExpandDims", x.edge, call.axis(default=None)), rank=x.grown(1))


def _squeeze(call: Call) -> Flow:
    x, axes = _first(call), call.integers("axis", [])
    y = call.op("Squeeze", x.edge, squeeze_dims=axes)
    return replace(x, edge=y, rank=x.grown(-len(axes)) if axes else None)


def _reverse(call: Call) -> Flow:
    x = _first(call)
    return x.then(call.op("ReverseV2", x.edge, call.vector(call.integers("axis"))))


def _repeat(call: Call) -> Flow:
    x = _first(call)
    return x.then(spatial.repeated(call, x.edge, call.size("repeats"), call.axis(default=None)))


def _pad(call: Call) -> Flow:
    x, mode = _first(call), str(call.get("mode", "constant")).upper()
    margins = as_array(call.get("pad_width paddings"), "int32")
    if margins.shape != (x.known_rank, 2) or mode not in ("CONSTANT", "REFLECT", "SYMMETRIC"):
        raise Unhandled(f"with the mode {mode:.20} and margins of the shape {margins.shape}")
    if mode != "CONSTANT":
        return x.then(call.op("MirrorPad", x.edge, margins, mode=mode))
    if filling := call.number("constant_values", 0):
        return x.then(call.op("PadV2", x.edge, margins, call.constant(filling, x.dtype)))
    return x.then(call.op("Pad", x.edge, margins))


def _resize(call: Call) -> Flow:
    x, (size, _) = _first(call), _sizes(call, "size")
    call.ignore("fill_mode fill_value")
    return Flow(spatial.resized(call, x.edge, size, spatial.resize_method(call, "bilinear")), 4)


def _blocks(type: str, call: Call) -> Flow:
    x, layout = _first(call), call.choice("data_format", ("NHWC", "NCHW"), "NHWC")
    return x.then(call.op(type, x.edge, block_size=call.size("block_size"), data_format=layout))


def _get_item(call: Call) -> Flow:
    x, index = _first(call, "key"), list[Any]()
    call.ignore("var")
    given = call.get("key slice_spec")
    # JSON has lost the difference between x[1, 2] and x[[1, 2]]. The first is the usual one.
    for item in listed(given):
        if isinstance(item, dict) and item.keys() <= {"start", "stop", "step"}:
            item = slice(*map(item.get, ("start", "stop", "step")))
        if isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            index.append(slice(*(None if n is None else _integer(call, n) for n in bounds)))
        else:
            index.append(item if item is None or item is ... else _integer(call, item))
    if not 0 < len(index) < limits.RANK:
        raise Unhandled(f"with {len(index)} indices")
    change = index.count(None) - sum(isinstance(item, int | Edge) for item in index)
    return replace(x, edge=call.sliced(x.edge, *index), rank=x.grown(change))


FUNCTIONS: dict[str, Callable[[Call], Flow | list[Flow]]] = {
    **{name: partial(_unary, type) for name, type in UNARY.items()},
    **{name: partial(_binary, type) for name, type in (ARITHMETIC | COMPARISONS).items()},
    **{name: partial(_reduction, type) for name, type in REDUCTIONS.items()},
    **{f"reduce_{name}": partial(_reduction, type) for name, type in REDUCTIONS.items()},
    **{name: partial(_activation, name) for name in _ACTIVATIONS.split()},
    "argmax": _argmax,
    "broadcast_to": partial(_shaped, "BroadcastTo", "shape"),
    "cast": _cast,
    "clip": _clip,
    "clip_by_value": _clip,
    "concat": partial(_joined, False),
    "concatenate": partial(_joined, False),
    "convert_to_tensor": _cast,
    "depth_to_space": partial(_blocks, "DepthToSpace"),
    "einsum": _einsum,
    "expand_dims": _expand_dims,
    "flip": _reverse,
    "gelu": _gelu,
    "get_item": _get_item,
    "getitem": _get_item,
    "l2_normalize": _l2_normalize,
    "leaky_relu": _leaky_relu,
    "log_softmax": partial(_softmax, "LogSoftmax"),
    "matmul": _matmul,
    "pad": _pad,
    "repeat": _repeat,
    "reshape": partial(_shaped, "Reshape", "newshape shape"),
    "resize": _resize,
    "reverse": _reverse,
    "shape": _shape,
    "softmax": partial(_softmax, "Softmax"),
    "space_to_depth": partial(_blocks, "SpaceToDepth"),
    "split": _split,
    "squeeze": _squeeze,
    "stack": partial(_joined, True),
    "swapaxes": _swapaxes,
    "tile": partial(_shaped, "Tile", "repeats multiples"),
    "transpose": _transpose,
    "where": _where,
}


def tf_function(call: Call) -> Flow | list[Flow]:
    path = str(call.get("function"))
    name = path.rpartition(".")[2]
    # These namespaces have functions of the same names that compute something else.
    is_other = re.match(r"(sparse|ragged|strings|sets|experimental|keras)\.", path)
    if name not in FUNCTIONS or is_other or path in ("compat.v1.where", "compat.v1.image.resize"):
        raise Unhandled(f"with the function tf.{path:.60}")
    return FUNCTIONS[name](call)

"""Arithmetic on shapes. What is fixed is folded, and what is free becomes Python numbers."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.evaluating import MISFITS, attempt, evaluate
from weightpack._graph.ops import Edge, Op
from weightpack._port.writer import Size, Writer, literal

_FORMULAS = {
    "Add": "$0 + $1", "AddV2": "$0 + $1", "Sub": "$0 - $1", "Mul": "$0 * $1", "RealDiv": "$0 / $1",
    "FloorDiv": "$0 // $1", "FloorMod": "$0 % $1", "Pow": "pow($0, $1)", "Neg": "-$0",
    "Maximum": "max($0, $1)", "Minimum": "min($0, $1)", "Sqrt": "pow($0, 0.5)",
    "Rsqrt": "pow($0, -0.5)", "Floor": "$0 // 1", "Ceil": "-(-$0 // 1)", "Round": "round($0)",
    "Equal": "$0 == $1", "NotEqual": "$0 != $1", "Less": "$0 < $1", "LessEqual": "$0 <= $1",
    "Greater": "$0 > $1", "GreaterEqual": "$0 >= $1", "Select": "$1 if $0 else $2",
    "SelectV2": "$1 if $0 else $2", "Abs": "abs($0)", "Square": "pow($0, 2)",
}  # fmt: skip
_NEUTRAL = {"Add": 0, "AddV2": 0, "Mul": 1}
_REDUCING = {"Prod": "Mul", "Sum": "Add", "Max": "Maximum", "Min": "Minimum"}
_MOVES = "Pack Unpack Concat ConcatV2 StridedSlice Slice Gather GatherV2 Reshape ExpandDims Squeeze"
_MOVING = frozenset((*_MOVES.split(), "Split", "SplitV", "ReverseV2", "Transpose"))


def folded(writer: Writer, op: Op) -> list[Array] | None:
    """The outputs of an op whose inputs are all constants or sizes, where those are too."""
    values: list[Any] = [writer.held.get(edge) for edge in op.inputs]
    if not values or not all(isinstance(value, np.ndarray) for value in values):
        return None
    if all(value.dtype != object for value in values):
        return attempt(op, values)
    try:
        made = _symbolic(writer, op, values)
    except MISFITS:
        return None
    pairs = enumerate(made or ())
    return [_settled(value, writer.trials.dtype(op[port])) for port, value in pairs] or None


def _symbolic(writer: Writer, op: Op, values: list[Array]) -> Sequence[Any] | None:
    if op.type in _MOVING:
        return evaluate(op, values)
    if op.type in _REDUCING and values[0].ndim == 1:
        each = functools.partial(formula, writer, _REDUCING[op.type])
        total = functools.reduce(each, values[0])
        return [[total] if op.attributes.get("keep_dims") else total]
    if op.type == "Cast":
        kinds = "".join(writer.trials.dtype(edge).kind for edge in (op.inputs[0], op[0]))
        cut = np.frompyfunc(functools.partial(_whole, writer), 1, 1)
        return [cut(values[0]) if kinds == "fi" else values[0]] if "b" not in kinds else None
    if op.type in _FORMULAS:
        each = functools.partial(formula, writer, op.type)
        return [np.frompyfunc(each, len(values), 1)(*values)]
    return None


def _whole(writer: Writer, number: Any) -> Any:
    if not isinstance(number, Size):
        return int(number)
    return Size(writer.emit("int($0)", number, hint="size"), number.anchor)


def formula(writer: Writer, op_type: str, *numbers: Any) -> Any:
    sizes = [each for each in numbers if isinstance(each, Size)]
    if not sizes:
        return literal(evaluate(Op(op_type, ""), list(map(np.asarray, numbers)))[0][()])
    if len(sizes) == 1 and op_type in _NEUTRAL and _NEUTRAL[op_type] in numbers:
        return sizes[0]
    var = writer.emit(_FORMULAS[op_type], *map(literal, numbers), hint="size")
    return Size(var, sizes[0].anchor)


def _settled(value: Any, dtype: np.dtype[Any]) -> Array:
    array = np.array(value, object)
    return array if any(isinstance(each, Size) for each in array.flat) else array.astype(dtype)


def measured(writer: Writer, edge: Edge) -> list[Any]:
    """Each size of a tensor."""
    shape = (None,) * writer.rank(edge) if edge.op in writer.doubted else writer.shape(edge)
    if None not in shape:
        return list(shape)
    var, order = writer.tensor(edge)

    def free(axis: int) -> Size:
        hint = "size" if axis else "batch"
        return Size(writer.emit(f"$0.size({order.index(axis)})", var, hint=hint), var)

    return [free(axis) if size is None else size for axis, size in enumerate(shape)]


def _shapes(writer: Writer, op: Op) -> list[Array]:
    return [_settled(measured(writer, edge), writer.trials.dtype(op[0])) for edge in op.inputs]


def _size(writer: Writer, op: Op) -> Array:
    times = functools.partial(formula, writer, "Mul")
    total = functools.reduce(times, measured(writer, op.inputs[0]), 1)
    return _settled(total, writer.trials.dtype(op[0]))


RULES = {
    **dict.fromkeys(("Shape", "ShapeN", "VariableShape"), _shapes),
    "Size": _size,
    "Rank": lambda writer, op: np.array(writer.rank(op.inputs[0]), np.int32),
}

"""What each op computes, in NumPy.

A row is a function. It takes the op's inputs in order, or by their roles, and its keyword-only
parameters are the attributes that it handles. An op with several outputs gives a list.
"""

import inspect
import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from weightpack._core import limits
from weightpack._core.errors import WeightpackError
from weightpack._graph.evaluating import (
    arithmetic,
    cell_ops,
    diagonals,
    lists,
    movement,
    norms,
    patches,
    products,
    recurrent,
    resizing,
    selecting,
    signals,
    windowed,
)
from weightpack._graph.ops import Op

_TABLES = (
    arithmetic, cell_ops, diagonals, lists, movement, norms, patches, products, recurrent, resizing,
    selecting, signals, windowed,
)  # fmt: skip
ROWS: dict[str, Callable[..., Any]] = {k: v for table in _TABLES for k, v in table.ROWS.items()}

MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What a row raises for inputs or attributes that don't fit it."""

_LARGEST_INPUT, _MOST_GROWTH = 4096, 1 << 16
# These say only of which types the inputs are and how many, or how a GPU is to go about it.
_WITHOUT_EFFECT = re.compile(
    r"[TUNM]|T[a-zI]\w*|Index|_output_shapes|(index|shape|element|axis)_d?type|dtype"
    r"|use_cudnn_on_gpu|grad_[abxy]"
)
_BROADCASTING = frozenset({*arithmetic.ELEMENTWISE, "PRelu"})
# NumPy is slow in 16-bit floats, rounds every partial sum, and often gives another dtype.
_IN_FLOAT32 = frozenset(
    {*arithmetic.ROWS, *norms.ROWS, *products.ROWS, *windowed.ROWS} - {"Cast", "Embedding"}
)


@cache
def attributes_of(op_type: str) -> frozenset[str]:
    parameters = inspect.signature(ROWS[op_type]).parameters.values()
    return frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


def unhandled(op: Op, also_known: Collection[str] = ()) -> list[str]:
    """The attributes that might change the op's result, and that its row would ignore."""
    handled = attributes_of(op.type) if op.type in ROWS else also_known
    return [key for key in op.attributes if key not in handled and _has_effect(key)]


@cache
def _has_effect(attribute: str) -> bool:
    return not _WITHOUT_EFFECT.fullmatch(attribute)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fV"  # "V" is bfloat16's


def evaluate(op: Op, inputs: Sequence[Any]) -> list[Any]:
    is_broadcast = len(inputs) > 1 and op.type in _BROADCASTING
    if is_broadcast and math.prod(map(np.size, inputs)) > limits.RUN_ELEMENTS:
        movement.bounded(np.broadcast_shapes(*map(np.shape, inputs)))
    first = next(filter(_is_float, inputs), None) if op.type in _IN_FLOAT32 else None
    if first is None or first.itemsize > 2:
        return _called(op, inputs)
    outputs = _called(op, [x.astype(np.float32) if _is_float(x) else x for x in inputs])
    return [y.astype(first.dtype) if _is_float(y) else y for y in outputs]


def _called(op: Op, inputs: Sequence[Any]) -> list[Any]:
    handled = attributes_of(op.type)
    keywords = {key: value for key, value in op.attributes.items() if key in handled}
    if op.roles:
        outputs = ROWS[op.type](**dict(zip(op.roles, inputs, strict=True)), **keywords)
    else:
        outputs = ROWS[op.type](*inputs, **keywords)
    outputs = outputs if type(outputs) is list else [outputs]
    return [np.asarray(each) if isinstance(each, np.generic | bytes) else each for each in outputs]


def attempt(op: Op, inputs: Sequence[Any]) -> list[Any] | None:
    """The op's outputs, or None if it has no row, would make much, or can't take these inputs."""
    try:
        if op.type in movement.GROWING:
            sizes = (each.ravel()[:64].tolist() for each in inputs if each.dtype.kind == "i")
            if math.prod(abs(size) or 1 for each in sizes for size in each) > _MOST_GROWTH:
                return None
        with np.errstate(all="ignore"):
            return evaluate(op, inputs) if op.type in ROWS and not unhandled(op) else None
    except (*MISFITS, WeightpackError):
        return None


def is_small(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= _LARGEST_INPUT

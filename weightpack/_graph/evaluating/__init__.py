"""What each op computes, in NumPy.

A row is a function. It takes the op's inputs in order, or by their roles, and its keyword-only
parameters are the attributes that it handles. An op with several outputs gives a list.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from weightpack._core.errors import WeightpackError
from weightpack._graph.evaluating import (
    arithmetic,
    cell_ops,
    lists,
    movement,
    norms,
    products,
    recurrent,
    windowed,
)
from weightpack._graph.ops import Op

_TABLES = (cell_ops, lists, arithmetic, movement, norms, products, recurrent, windowed)
ROWS: dict[str, Callable[..., Any]] = {k: v for table in _TABLES for k, v in table.ROWS.items()}

MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What a row raises for inputs or attributes that don't fit it."""

_LARGEST_INPUT, _MOST_GROWTH = 4096, 1 << 16


@cache
def attributes_of(op_type: str) -> frozenset[str]:
    parameters = inspect.signature(ROWS[op_type]).parameters.values()
    return frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


def evaluate(op: Op, inputs: Sequence[Any]) -> list[Any]:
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
            return evaluate(op, inputs) if op.type in ROWS else None
    except (*MISFITS, WeightpackError):
        return None


def is_small(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= _LARGEST_INPUT

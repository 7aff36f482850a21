"""Reads small ops as sums and products, so that a pattern need not care how they are bracketed."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._graph.evaluating import attempt
from weightpack._graph.ops import Edge, number_of, value_of

ADDS = ("Add", "AddV2")
DIVISIONS = ("RealDiv", "Div")
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
_DEEPEST = 4


class Product(NamedTuple):
    coefficient: float
    factors: list[Edge]
    divisors: list[Edge]


def scalar_of(edge: Edge) -> float | None:
    number = number_of(edge)
    return float(number) if isinstance(number, int | float) and value_of(edge).ndim <= 1 else None


def product(edge: Edge, depth: int = _DEEPEST) -> Product:
    if (number := scalar_of(edge)) is not None:
        return Product(number, [], [])
    if not depth or edge.op.type not in ("Mul", "Neg", *DIVISIONS):
        return Product(1.0, [edge], [])
    a, *rest = (product(each, depth - 1) for each in edge.op.inputs)
    b = rest[0] if rest else Product(-1.0, [], [])
    if edge.op.type in DIVISIONS:
        b = Product(1 / b.coefficient, b.divisors, b.factors)
    return Product(a.coefficient * b.coefficient, a.factors + b.factors, a.divisors + b.divisors)


def terms(edge: Edge, depth: int = 2) -> list[Product]:
    if not depth or edge.op.type not in (*ADDS, "Sub"):
        return [product(edge)]
    first, second = (terms(each, depth - 1) for each in edge.op.inputs)
    sign = -1 if edge.op.type == "Sub" else 1
    return first + [each._replace(coefficient=sign * each.coefficient) for each in second]


class Reshaped(NamedTuple):
    weight: Edge
    shape: Shape


def as_weight(edge: Edge) -> Reshaped | None:
    """The weight that the edge holds, perhaps with axes of length 1 added or removed."""
    op = edge.op
    if op.type == "Weight":
        return Reshaped(edge, op.attributes["shape"])
    if op.type not in _RESHAPES or op.inputs[0].op.type not in (*_RESHAPES, "Weight"):
        return None
    inner, others = as_weight(op.inputs[0]), list(map(value_of, op.inputs[1:]))
    if inner is None or any(each is None for each in others):
        return None
    made = attempt(op, [np.broadcast_to(False, inner.shape), *others])
    is_alike = made and [n for n in made[0].shape if n != 1] == [n for n in inner.shape if n != 1]
    return Reshaped(inner.weight, made[0].shape) if made and is_alike else None


def either_order(inputs: list[Edge]) -> list[tuple[Edge, Edge]]:
    a, b = inputs
    return [(a, b), (b, a)]


def values_at(
    edge: Edge, known: dict[Edge, Array | None], types: Container[str], depth: int = 12
) -> Array | None:
    """What the edge would be, if it follows from the `known` ones by ops of these types alone.

    A formula has many spellings, and its values at some points tell it in any of them.
    """
    if edge not in known:
        op, inputs, value = edge.op, [], value_of(edge)
        if value is not None:
            return value if value.size == 1 or value.dtype.kind == "i" else None
        for each in op.inputs if depth and op.type in types else ():
            if (value := values_at(each, known, types, depth - 1)) is None:
                break
            inputs.append(value)
        made = attempt(op, inputs) if inputs and len(inputs) == len(op.inputs) else None
        known[edge] = made[0] if made else None
    return known[edge]

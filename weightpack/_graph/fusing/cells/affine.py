"""Reads what goes into a cell's gate as a sum of terms, each with some columns of one weight.

So it does not matter whether a cell multiplies and then splits, or splits and then multiplies.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._graph.evaluating import MISFITS, attempt
from weightpack._graph.fusing.algebra import ADDS, either_order, scalar_of
from weightpack._graph.ops import Edge, Op, value_of

_CUTS = ("Split", "SplitV", "StridedSlice", "Slice", "Unpack", "Squeeze")
_MOST_TERMS, _MOST_CUTS, _MOST_PIECES = 6, 3, 4
_BATCH = 1 << 24  # of a stand-in that takes no memory, so that any cut of the batch shows


class Term(NamedTuple):
    """`factor * (source @ weight[:, start:])`, or with no source `factor * weight[row, start:]`."""

    weight: Edge
    start: int = 0
    source: Edge | None = None
    row: int | None = None
    factor: Edge | None = None

    @property
    def shape(self) -> Shape:
        return tuple(self.weight.op.attributes["shape"])


class Affine(NamedTuple):
    terms: tuple[Term, ...]
    width: int
    constant: float = 0.0
    function: str = "linear"
    """The activation that follows the sum."""

    def cut(self, start: int, width: int) -> "Affine":
        terms = tuple(term._replace(start=term.start + start) for term in self.terms)
        return self._replace(terms=terms, width=width)


def affine_edges(ops: Iterable[Op]) -> dict[Edge, Affine]:
    """Each tensor that is such a sum. Each of `ops` comes after its inputs."""
    found: dict[Edge, Affine] = {}
    for op in ops:
        with suppress(*MISFITS):
            for port, made in enumerate(_outputs(op, found)):
                if made and len(made.terms) <= _MOST_TERMS:
                    found[op[port]] = made
    return found


def _outputs(op: Op, found: dict[Edge, Affine]) -> list[Affine | None]:
    def linear(edge: Edge) -> Affine | None:
        known = found.get(edge) or _of_weight(edge, None)
        return known if known and known.function == "linear" else None

    flags = op.attributes
    if op.type in ("Dense", "MatMul") and not (
        flags.get("transpose_a") or flags.get("transpose_b")
    ):
        x, kernel, *bias = op.inputs if op.type == "MatMul" else _dense_inputs(op)
        product = _of_weight(kernel, x)
        return [_sum(product, linear(bias[0])) if bias else product]
    if op.type == "Activation" and "slope" not in flags and (inner := linear(op.inputs[0])):
        return [inner._replace(function=flags["function"])]
    if op.type in (*ADDS, "BiasAdd"):
        for a, b in either_order(op.inputs):
            if (number := scalar_of(b)) is not None and (inner := linear(a)):
                return [inner._replace(constant=inner.constant + number)]
        return [_sum(*map(linear, op.inputs))]
    if op.type == "Mul":
        for a, b in either_order(op.inputs):
            if (inner := linear(a)) and not inner.constant and not _has_factors(inner):
                return [inner._replace(terms=tuple(t._replace(factor=b) for t in inner.terms))]
    if op.type in _CUTS and (whole := found.get(_whole_of(op))) and not _has_factors(whole):
        pieces = _cut(op, np.broadcast_to(_places(whole.width), (_BATCH, whole.width)))
        return [
            whole.cut(int(each[0, 0]), each.shape[1])
            if each.shape[:-1] == (_BATCH,) and _is_run(each[0]) and _keeps_order(op)
            else None
            for each in pieces
        ]
    return []


def _dense_inputs(op: Op) -> list[Edge]:
    return [op.named[role] for role in ("x", "kernel", "bias") if role in op.roles]


def _has_factors(affine: Affine) -> bool:
    return any(term.factor for term in affine.terms)


def _sum(a: Affine | None, b: Affine | None) -> Affine | None:
    if not a or not b or a.width != b.width:
        return None
    return Affine(a.terms + b.terms, a.width, a.constant + b.constant)


def _of_weight(edge: Edge, source: Edge | None) -> Affine | None:
    """Columns of a kernel that `source` is multiplied by, or with no source, of a bias."""
    cuts: list[Edge] = []
    while edge.op.type in _CUTS and len(cuts) < _MOST_CUTS:
        cuts.append(edge)
        edge = _whole_of(edge.op)
    shape: Shape = edge.op.attributes["shape"] if edge.op.type == "Weight" else ()
    if len(shape) not in (1, 2):
        return None
    rows = np.broadcast_to(_places(shape[0])[:, None] if shape[1:] else np.uint32(0), shape)
    columns = np.broadcast_to(_places(shape[-1]), shape)
    for cut in reversed(cuts):
        rows, columns = (_cut(cut.op, each)[cut.port] for each in (rows, columns))
    if source is None and columns.ndim == 1 and _is_run(columns):
        row = int(rows[0]) if shape[1:] else None
        return Affine((Term(edge, int(columns[0]), row=row),), len(columns))
    if source and rows.shape[:-1] == shape[:1] and _is_run(rows[:, 0]) and _is_run(columns[0]):
        return Affine((Term(edge, int(columns[0, 0]), source),), columns.shape[1])
    return None


def _whole_of(cut: Op) -> Edge:
    return cut.inputs[cut.type == "Split"]


def _cut(op: Op, whole: Array) -> list[Array]:
    inputs = [whole if edge == _whole_of(op) else value_of(edge) for edge in op.inputs]
    count = op.attributes.get("num_split", len(whole) if op.type == "Unpack" else 1)
    is_known = count <= _MOST_PIECES and all(each is not None for each in inputs)
    return (is_known and attempt(op, inputs)) or []


def _keeps_order(op: Op) -> bool:
    return op.type != "StridedSlice" or bool((value_of(op.inputs[3]) == 1).all())


def _places(count: int) -> Array:
    return np.arange(count, dtype=np.uint32)


def _is_run(places: Array) -> bool:
    return places.size > 0 and bool((np.diff(places) == 1).all())

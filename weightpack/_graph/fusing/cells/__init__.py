"""Makes each recurrent layer one `Recurrent` op, from a graph that is simplified otherwise.

We find the steps of cells first, and then the loops and chains that take them over a sequence. A
step in anything else, such as a decoder, becomes a `Recurrent` op over a sequence of one.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from weightpack._graph.evaluating import MISFITS
from weightpack._graph.fusing.cells import blocks, chains, loops, sequences
from weightpack._graph.fusing.cells.steps import steps_in
from weightpack._graph.ops import Edge, Op, in_order, rewritten
from weightpack._graph.shapes import Shapes


def fused(outputs: Sequence[Edge]) -> Callable[[Edge], Edge | None]:
    """Gives the new edge for each old one that is still needed."""
    ops = in_order(edge.op for edge in outputs)
    shapes = cache(lambda: Shapes(ops))
    steps = steps_in(ops, shapes)
    if not steps and not any(op.type in blocks.TYPES for op in ops):
        return lambda edge: edge
    used = {*outputs, *(edge for op in ops for edge in op.inputs)}
    found = chains.fused(ops, steps, shapes) | loops.fused(ops, steps, used)
    found |= blocks.fused(ops, shapes)
    with_cells = rewritten(outputs, _cancelled, lambda edge: found.get(edge, edge))
    tidy = _without_needless_cuts(list(filter(None, map(with_cells, outputs))))
    return lambda edge: (made := with_cells(edge)) and tidy(made)


def _cancelled(op: Op) -> Edge | None:
    with suppress(*MISFITS):
        return sequences.cancelled(op)
    return None


def _without_needless_cuts(outputs: Sequence[Edge]) -> Callable[[Edge], Edge | None]:
    """A loop of n steps takes the first n of its sequence, which is most often all of it."""
    ops = in_order(edge.op for edge in outputs)
    cuts = {op: count for op in ops if (count := sequences.steps_kept(op))}
    if not cuts:
        return lambda edge: edge
    shapes = Shapes(ops)
    whole = {op[0] for op, n in cuts.items() if (shapes.of(op.inputs[0]) or ())[1:2] == (n,)}

    def source_of(edge: Edge) -> Edge:
        while edge in whole:
            edge = edge.op.inputs[0]
        return edge

    return rewritten(outputs, _cancelled, source_of)

"""A model's own inputs and outputs, in a graph that may also have labels and losses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_

from weightpack._core.errors import UsageError, in_lines
from weightpack._graph import forward
from weightpack._graph.evaluating.movement import MEASURES
from weightpack._graph.ops import Edge, Graph, Op, consumers_of, in_order
from weightpack._graph.running.naming import edge_called, listed, name_of
from weightpack._graph.simplifying import simplified

DATA_SOURCES = re.compile(r"Placeholder|IteratorGetNext.*|QueueDequeue.*")
_AFTER_THE_MODEL = ("ArgMax", "TopKV2", "Log", "Reshape", "Cast", "Minimum", "Maximum")
_MOST_BITS = 4096


def sources_in(ops: Iterable[Op], outputs: Iterable[Edge] = ()) -> list[Edge]:
    """The tensors by which data enters these ops."""
    edges = dict.fromkeys((*(edge for op in ops for edge in op.inputs), *outputs))
    return [edge for edge in edges if DATA_SOURCES.fullmatch(edge.op.type)]


def own_inputs(graph: Graph, outputs: Sequence[str] | None) -> list[str]:
    """The inputs that these outputs need, or else the model's own: labels are none of them."""
    asked = [edge_called(graph, name, graph.outputs) for name in outputs or ()]
    if not asked and graph.why_no_outputs:
        raise graph.why_no_outputs
    if not asked and graph.outputs and len(graph.inputs) == 1:
        return list(graph.inputs)
    ends = asked or forward.ends_of(graph)
    if len(only := sources_in(in_order(edge.op for edge in ends), ends)) == 1:
        return [name_of(graph, only[0])]
    new = simplified(ends)
    made = [new(edge) or edge for edge in ends]
    last = [edge.op for edge in made]
    if not asked and not graph.outputs:
        last = [op for op in in_order(last) if _has_weights(op)] or last
    ops = in_order(
        last, lambda op: () if DATA_SOURCES.fullmatch(op.type) else (e.op for e in op.inputs)
    )
    is_needed = set(ops).__contains__
    sources = sources_in(ops, (edge for edge in made if is_needed(edge.op)))
    rank = {name: index for index, name in enumerate((*graph.inputs, *graph.ops))}
    ranked = {
        name: (rank.get(name, rank.get(edge.op.name, 0)), edge.port)
        for edge in sources
        for name in [name_of(graph, edge)]
    }
    return sorted(ranked, key=ranked.__getitem__)


def _has_weights(op: Op) -> bool:
    return any(e.op.type == "Weight" or "is_missing" in e.op.attributes for e in op.inputs)


def own_outputs(graph: Graph, fed: Mapping[Edge, Edge]) -> dict[str, Edge]:
    """All ends of the graph, or if some need labels, the one that the most layers lead to."""
    ends = forward.ends_of(graph)
    if len(ends) == 1 and fed.keys() >= set(sources_in(in_order([ends[0].op]))):
        return {ends[0].name: ends[0]}
    new = simplified(ends, fed)
    made = {edge.name: new(edge) or edge for edge in ends}
    ops = in_order(edge.op for edge in made.values())
    weights, lacking, usable = _reach(ops, {edge.op for edge in fed.values()})
    found = {name: edge for name, edge in made.items() if edge.op in usable}
    if not usable:
        return {edge.name: edge for edge in ends}  # running them says what is missing
    if any(weights[edge.op] and edge.op in lacking for edge in made.values()):
        consumers = consumers_of(op for op in ops if op in usable)
        last = (_before_the_loss(op) for op in ops if op in usable and op not in consumers)
        inner = {op[0].name: op[0] for op in last if op.name in graph.ops}
        reached = {weights[edge.op] for edge in (found | inner).values()}
        whole = {own for own in reached if not any(own != it == own | it for it in reached)}
        found, inner = (
            {name: edge for name, edge in each.items() if weights[edge.op] in whole}
            for each in (found, inner)
        )
        taken = {weights[edge.op] for edge in found.values()}
        found |= {name: edge for name, edge in inner.items() if weights[edge.op] not in taken}
        if len(found) != 1:
            raise in_lines(
                UsageError,
                f"{graph.origin} does not say which tensors are the model's outputs. Choose with "
                "outputs= or --output among:",
                *listed(found or made, ops),
            )
    return {name: edge_called(graph, name, {}) for name in found}


def _reach(ops: list[Op], fed: set[Op]) -> tuple[dict[Op, int], set[Op], set[Op]]:
    """The weights behind each op, as bits; the ops that lack an input; the possible outputs."""
    weights, lacking, flowing, count = dict[Op, int](), set[Op](), set(fed), 0
    for op in ops:
        inputs = {edge.op for edge in op.inputs}
        if op not in fed and (DATA_SOURCES.fullmatch(op.type) or inputs & lacking):
            lacking.add(op)
        inputs = set() if op.type in MEASURES else inputs
        flowing |= {op} if inputs & flowing else set()
        weights[op] = reduce(or_, map(weights.__getitem__, inputs), 0)
        if op.type == "Weight":
            weights[op], count = 1 << count % _MOST_BITS, count + 1
    return weights, lacking, {op for op in flowing - lacking - fed if weights.get(op) or not count}


def _before_the_loss(op: Op) -> Op:
    while op.type in _AFTER_THE_MODEL:
        op = op.inputs[0].op
    return op

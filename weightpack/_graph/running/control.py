"""What a program works out about its branches and loops before it runs them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from weightpack._graph.fusing.algebra import ADDS, either_order
from weightpack._graph.ops import Edge, Op, number_of

Guard = tuple[Edge, bool]
"""A predicate, and the value at which an op is needed."""


def guards_of(
    ops: Sequence[Op], outputs: Iterable[Edge], loop_of: Mapping[Op, Op | None]
) -> dict[Op, list[Guard]]:
    """For each op that only one side of a `Cond` needs, the guards that are known by its turn."""
    needed = {edge.op: frozenset[Guard]() for edge in outputs}
    for op in reversed(ops):
        for port, edge in enumerate(op.inputs):
            own = needed.get(op, frozenset())
            if op.type == "Cond" and port:
                own |= {(op.inputs[0], port == 1)}
            needed[edge.op] = needed.get(edge.op, own) & own
    rank = {op: index for index, op in enumerate(ops)}
    return {
        op: [
            (predicate, side)
            for predicate, side in guards
            if rank[predicate.op] < rank[op] and loop_of[predicate.op] in (None, loop_of[op])
        ]
        for op, guards in needed.items()
        if guards
    }


def counters_of(loop: Op, loop_of: Mapping[Op, Op | None]) -> Iterator[tuple[Edge, Edge]]:
    """The first value and the fixed bound of each variable that counts up to the loop's end."""
    variables = [parameter[0] for parameter in loop.attributes["parameters"]]
    condition, *results = loop.inputs[len(variables) :]
    counters = {
        variable: first
        for variable, first, result in zip(variables, loop.inputs, results, strict=False)
        if result.op.type in ADDS
        and any(a == variable and number_of(b) == 1 for a, b in either_order(result.op.inputs))
    }
    tests, seen = [condition.op], set[Op]()
    while tests:
        seen.add(test := tests.pop())
        if test.type == "LogicalAnd":
            tests += {edge.op for edge in test.inputs} - seen
        elif test.type in ("Less", "LessEqual"):
            counter, bound = test.inputs
            if counter in counters and loop_of[bound.op] is not loop:
                yield counters[counter], bound

"""The rates that a TensorFlow graph trains with, which are gone once training is switched off.

A moving statistic's `Weight` gets its `momentum`, and uniform noise gets the `thresholds` that a
dropout may compare it with.
"""

from collections.abc import Collection, Iterator
from itertools import product
from operator import add, mul, sub

from weightpack._graph.control_flow import origin_of
from weightpack._graph.fusing.algebra import ADDS, either_order, scalar_of
from weightpack._graph.fusing.elementwise import COMPARISONS, uniform_behind
from weightpack._graph.ops import Edge, Op

_ARITHMETIC = {"Add": add, "AddV2": add, "Sub": sub, "Mul": mul}
_DEEPEST, _MOST_NUMBERS = 6, 4


def note(ops: Collection[Op]) -> None:
    for variable, momentum in momenta(ops).items():
        variable.attributes["momentum"] = momentum
    for op in (op for op in ops if op.type in COMPARISONS and len(op.inputs) == 2):
        for noise, threshold in either_order(op.inputs):
            if uniform := uniform_behind(noise):
                uniform.attributes["thresholds"] = _numbers(threshold)


def momenta(ops: Collection[Op]) -> dict[Op, float]:
    """For each variable that is a moving average, the share of it that an update keeps."""
    found: dict[Op, set[float]] = {}
    for op in ops:
        for variable, kept in _updates(op):
            if variable.type == "Weight" and 0 < kept < 1:
                found.setdefault(variable, set()).add(round(kept, 6))
    return {variable: each.pop() for variable, each in found.items() if len(each) == 1}


def _updates(op: Op) -> Iterator[tuple[Op, float]]:
    if op.type.startswith("FusedBatchNorm") and len(op.inputs) == 5:
        if op.attributes.get("is_training", True):
            yield origin_of(op.inputs[3]).op, 1 - op.attributes.get("exponential_avg_factor", 1)
    elif op.type.startswith("Assign") and len(op.inputs) == 2:
        variable, change = map(origin_of, op.inputs)
        if op.type.startswith("AssignSub"):  # variable -= (variable - value) * (1 - momentum)
            for scaled, factor in _scalings(change):
                if scaled.op.type == "Sub" and variable in map(origin_of, scaled.op.inputs[:1]):
                    yield variable.op, 1 - factor
        elif change.op.type in ADDS:  # variable = variable * momentum + value * (1 - momentum)
            for term in map(origin_of, change.op.inputs):
                yield from ((variable.op, f) for scaled, f in _scalings(term) if scaled == variable)


def _scalings(edge: Edge) -> Iterator[tuple[Edge, float]]:
    if edge.op.type == "Mul" and len(edge.op.inputs) == 2:
        for scaled, factor in either_order(edge.op.inputs):
            yield from ((origin_of(scaled), n) for n in _numbers(factor) if n is not None)


def _numbers(edge: Edge, depth: int = _DEEPEST) -> set[float | None]:
    """What a scalar may be, with any flag on or off. None stands for one that is fed or unknown."""
    op = (edge := origin_of(edge)).op
    if op.attributes.get("dtype") == "bool" and op.type != "Const":
        return {0.0, 1.0}
    found: set[float | None] = {scalar_of(edge)}
    if depth and op.type in ("Cast", "PlaceholderWithDefault", "Cond", "Select", "SelectV2"):
        found = {None} if op.type == "PlaceholderWithDefault" else set()
        found = found.union(*(_numbers(each, depth - 1) for each in op.inputs[-2:]))
    elif depth and op.type in _ARITHMETIC and len(op.inputs) == 2:
        pairs = product(*(_numbers(each, depth - 1) for each in op.inputs))
        found = {None if a is None or b is None else _ARITHMETIC[op.type](a, b) for a, b in pairs}
    return found if len(found) <= _MOST_NUMBERS else {None}

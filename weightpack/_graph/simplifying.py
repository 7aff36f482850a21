"""The part of a graph that some outputs need for inference, in as few ops as we can make it.

Identities go, constants are folded, training is switched off, and small ops are fused into ours.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from weightpack._graph import fusing
from weightpack._graph.control_flow import passed_on
from weightpack._graph.evaluating import MISFITS, attempt, is_small
from weightpack._graph.evaluating.movement import MEASURES
from weightpack._graph.fusing import cells
from weightpack._graph.ops import Edge, Op, Replacement, constant, number_of, rewritten, value_of

_ON_IN_TRAINING = re.compile(r"(?i)train|phase|dropout")
_OFF_IN_TRAINING = re.compile(r"(?i)test|infer|eval|valid|predict|not_?train|deterministic")
_NAMELESS = re.compile(r"(.*/)?Placeholder(_\d+)?")
# Folding these would hide how an embedding is partitioned, where its ids are constants.
_PARTITIONING = re.compile(
    r"embedding_lookup(_\d+)?/(mod|FloorMod|floordiv\w*|DynamicPartition\w*)$"
)
_MOST_FUSIONS = 8


def simplified(
    outputs: Sequence[Edge], fed: Mapping[Edge, Edge] = {}
) -> Callable[[Edge], Edge | None]:
    """Gives the new edge for each old one that is needed. `fed` has edges that stand for others."""
    sources: dict[Edge, Edge] = dict(fed)

    def source_of(edge: Edge) -> Edge:
        passed = []
        while edge not in sources and (earlier := passed_on(edge)) is not None:
            passed.append(edge)
            edge = earlier
        edge = sources.get(edge, edge)
        sources.update(dict.fromkeys(passed, edge))
        return edge

    kept = {edge.op for edge in fed.values()}
    simpler = rewritten(outputs, lambda op: None if op in kept else _simpler(op), source_of)
    with_cells = cells.fused(list(filter(None, map(simpler, outputs))))
    return lambda edge: (made := simpler(edge)) and with_cells(made)


def constant_value(edge: Edge) -> Any:
    """The tensor's value, if it depends on no input and no weight. Otherwise None."""
    return value_of(simplified([edge])(edge) or edge)


def _simpler(op: Op) -> Replacement:
    try:
        if found := _without_training(op) or _folded(op):
            return found
        for _ in range(_MOST_FUSIONS):
            if not isinstance(fused := fusing.fused(op), Op):
                return fused or op
            fused.layer = fused.layer or op.layer
            op = fused
    except MISFITS:  # it is malformed, which running it will report
        pass
    return op


def _without_training(op: Op) -> Replacement:
    if op.type in ("Placeholder", "PlaceholderWithDefault", "Weight"):
        is_flag = op.attributes.get("dtype") == "bool" and not op.attributes.get("shape")
        name = op.name.rpartition("/")[2]
        if is_flag and (_ON_IN_TRAINING.search(name) or _OFF_IN_TRAINING.search(name)):
            return constant(bool(_OFF_IN_TRAINING.search(name)), op.name)
        return op.inputs[0] if op.inputs else None
    if op.type not in ("Cond", "Select", "SelectV2"):
        return None
    predicate, if_true, if_false = op.inputs
    choice = number_of(predicate) if np.shape(value_of(predicate)) == () else None
    if op.type == "Cond" and choice is None and _is_nameless_flag(predicate):
        choice = if_false.op.type == "Dropout"
    if choice is None or (
        op.type == "SelectV2" and "Dropout" not in (e.op.type for e in op.inputs)
    ):
        return None
    chosen, other = (if_true, if_false) if choice else (if_false, if_true)
    # Dropout does nothing when we run it, and a port that is to train needs to know of it.
    return other if other.op.type == "Dropout" and other.op.inputs[0] == chosen else chosen


def _is_nameless_flag(predicate: Edge) -> bool:
    """A flag with no name can only be the one that turns training on."""
    while predicate.op.type in ("Cast", "Squeeze"):
        predicate = predicate.op.inputs[0]
    op = predicate.op
    return op.type == "Placeholder" and bool(_NAMELESS.fullmatch(op.name) or "phase" in op.name)


def _folded(op: Op) -> Replacement:
    values = list(map(value_of, op.inputs))
    if op.type in MEASURES and all(e.op.type in ("Weight", "Const") for e in op.inputs):
        shapes = (e.op.attributes.get("shape", np.shape(value_of(e))) for e in op.inputs)
        values = [np.broadcast_to(False, shape) for shape in shapes]
    elif not values or _PARTITIONING.search(op.name) or not all(map(is_small, values)):
        return None
    outputs = attempt(op, values)
    is_plain = outputs and all(isinstance(each, np.ndarray) for each in outputs)
    return [constant(each, op.name) for each in outputs] if outputs and is_plain else None

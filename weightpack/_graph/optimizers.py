"""The settings of a TF1 optimizer, which only its apply ops hold."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from weightpack._graph.ops import Edge, Graph, value_of

_APPLY = re.compile(r"(?:Resource)?(?P<sparse>Sparse)?Apply(?P<rule>\w+)")
# Each rule's inputs in order, with a dot for any that is no setting. A sparse op has the indices
# of the gradient right after it.
_INPUTS = {
    "Adam": ". . . . . learning_rate beta_1 beta_2 epsilon gradient",
    "GradientDescent": ". learning_rate gradient",
    "Momentum": ". . learning_rate gradient momentum",
    "RMSProp": ". . . learning_rate rho momentum epsilon gradient",
    "CenteredRMSProp": ". . . . learning_rate rho momentum epsilon gradient",
    "Adagrad": ". . learning_rate gradient",
    "Adadelta": ". . . learning_rate rho epsilon gradient",
    "Ftrl": ". . . gradient learning_rate l1_regularization_strength . learning_rate_power",
}
_IMPLIED = {
    "GradientDescent": {"momentum": 0.0},
    "RMSProp": {"centered": 0.0},
    "CenteredRMSProp": {"centered": 1.0},
}


class Update(NamedTuple):
    """How one weight is trained."""

    rule: str
    tensors: list[str]
    """The weight, and then its slots."""
    settings: dict[str, float]
    """One that is computed or fed is absent."""


def updates(graph: Graph) -> Iterator[Update]:
    for op in graph.ops.values():
        match = _APPLY.fullmatch(op.type)
        if not match or (rule := match["rule"]) not in _INPUTS:
            continue
        roles = _INPUTS[rule].replace("gradient", ". ." if match["sparse"] else ".").split()
        settings = dict(_IMPLIED.get(rule, {}))
        for role, edge in zip(roles, op.inputs, strict=False):
            value = value_of(_origin(edge))
            if role != "." and value is not None and not value.shape and value.dtype.kind in "fiu":
                settings[role] = float(str(value))  # 0.01 as it was typed, and not as a float32
        if rule == "Momentum" or op.attributes.get("use_nesterov"):
            settings["nesterov"] = float(bool(op.attributes.get("use_nesterov")))
        held = (_origin(edge).op for edge in op.inputs[: roles.index("learning_rate")])
        yield Update(rule, [w.attributes["tensor"] for w in held if w.type == "Weight"], settings)


def _origin(edge: Edge) -> Edge:
    while edge.op.type in ("Identity", "Cast") and edge.op.inputs:
        edge = edge.op.inputs[0]
    return edge

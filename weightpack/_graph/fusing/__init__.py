"""Recognises the layers that TensorFlow spells out in small ops, and gives one op of ours for each.

A rule looks back from the last op of its pattern, whose inputs have been fused already.
"""

from collections.abc import Callable

from weightpack._graph.fusing import clips, elementwise, linear, norms
from weightpack._graph.ops import Op, Replacement

_RULES: dict[str, list[Callable[[Op], Replacement]]] = {}
for _types, _rule in (*elementwise.RULES, *clips.RULES, *norms.RULES, *linear.RULES):
    for _type in _types.split():
        _RULES.setdefault(_type, []).append(_rule)


def fused(op: Op) -> Replacement:
    """What the first rule that fits makes of the op."""
    return next(filter(None, (rule(op) for rule in _RULES.get(op.type, ()))), None)

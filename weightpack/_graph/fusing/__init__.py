"""Recognises the layers that TensorFlow spells out in small ops, and gives one op of ours for each.

A rule looks back from the last op of its pattern, whose inputs have been fused already.
"""

from collections.abc import Callable

from weightpack._core.errors import some
from weightpack._graph.evaluating import arithmetic, movement, unhandled
from weightpack._graph.fusing import clips, elementwise, linear, norms
from weightpack._graph.ops import Op, Replacement

_RULES: dict[str, list[Callable[[Op], Replacement]]] = {}
for _types, _rule in (*elementwise.RULES, *clips.RULES, *norms.RULES, *linear.RULES):
    for _type in _types.split():
        _RULES.setdefault(_type, []).append(_rule)

# The ops that a rule may take into one of ours, after which their attributes are gone.
_FUSIBLE = frozenset({*_RULES, *arithmetic.ROWS, *movement.ROWS})
# What the rules read from those that have no row.
_READ = frozenset(
    [
        "strides",
        "dilations",
        "ksize",
        "padding",
        "explicit_paddings",
        "data_format",
        "alpha",
        "variance_epsilon",
        "scale_after_normalization",
    ]
)


def fused(op: Op) -> Replacement:
    """What the first rule that fits makes of the op."""
    if op.type in _FUSIBLE and not op.roles and (others := unhandled(op, _READ)):
        what = f"{op.type} with the attribute {some(others)}"
        return Op("Unsupported", op.name, op.inputs, {"what": what})
    return next(filter(None, (rule(op) for rule in _RULES.get(op.type, ()))), None)

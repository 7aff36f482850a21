"""Clips from zero, which TensorFlow spells as a minimum and then a maximum."""

import numpy as np

from weightpack._graph.fusing.algebra import scalar_of
from weightpack._graph.ops import Op, Replacement, constant, value_of


def _clip(op: Op) -> Replacement:
    """The maximum looks like a ReLU, which would hide a hard sigmoid that ends in it."""
    minimum = op.inputs[0].op
    if op.attributes["function"] != "relu" or minimum.type != "Minimum":
        return None
    x, high = minimum.inputs
    if (scalar_of(high) or 0) <= 0:
        return None
    return Op("ClipByValue", op.name, [x, constant(np.zeros_like(value_of(high))), high])


RULES = (("Activation", _clip),)

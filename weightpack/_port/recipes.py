"""How each tensor of a written model comes from the source's.

Recipes are JSON, and are kept with the written weights, so that a restore can take the same steps
on another checkpoint of the run. One for a single tensor has these keys, which apply in this order:

tensor       its name in the source
box          a [start, stop] for each axis, if the layer has only one partition of it
partitions   their number, if its rows were dealt out to them by remainder
view         a shape
order        of the axes
shape        a shape

One for a tensor of a recurrent layer has these instead:

parts        a recipe for each of the source layer's tensors, by its role in the `Recurrent` op
settings     the layer's cell, units and forget bias
part         which neutral part it is. It gets PyTorch's order of gates and axes
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from weightpack._core.dtypes import Shape
from weightpack._graph.evaluating.recurrent import neutral_parts
from weightpack._graph.fusing.algebra import Reshaped
from weightpack._graph.ops import Op
from weightpack._model.kinds.recurrent import GRU_IN_TORCH, TORCH_LSTM
from weightpack._model.values import Value
from weightpack._port.steps import Recipe

KEY = "port_recipes"
"""In the written weights' metadata."""


def of_weight(weight: Op, **moves: object) -> Recipe:
    found: Recipe = {"tensor": weight.attributes["tensor"]}
    if box := weight.attributes.get("box"):
        found["box"] = [[cut.start, cut.stop] for cut in box]
    return found | {key: move for key, move in moves.items() if move is not None}


def of_cell(parts: Mapping[str, Reshaped], attributes: Mapping[str, Any]) -> dict[str, Recipe]:
    """For each tensor of a `Recurrent` op, by what PyTorch's cells call it."""
    settings = {"cell": attributes["cell"], "units": int(attributes["units"])}
    settings["forget_bias"] = float(attributes.get("forget_bias", 1))
    given = {role: of_weight(each.weight.op, view=each.shape) for role, each in parts.items()}
    return {
        TORCH_LSTM.get(part, part): {"parts": given, "settings": settings, "part": part}
        for part in neutral_parts({role: each.shape for role, each in parts.items()}, settings)
    }


def _of_cell_part(recipe: Recipe, shape_of: Callable[[str], Shape]) -> Value:
    given = {role: value_of(each, shape_of) for role, each in recipe["parts"].items()}

    def from_given(value: Value) -> Value:
        if value.source is not None:
            return given[value.source]
        slots_from = value.slots_from and from_given(value.slots_from)
        return replace(value, inputs=tuple(map(from_given, value.inputs)), slots_from=slots_from)

    if unmade := [each for each in given.values() if each.problem]:
        return unmade[0]
    shapes = {role: each.shape for role, each in given.items()}
    value = from_given(neutral_parts(shapes, recipe["settings"])[recipe["part"]])
    value = value.reordered(GRU_IN_TORCH) if recipe["settings"]["cell"] == "gru" else value
    return value.moved(np.transpose)


def value_of(recipe: Recipe, shape_of: Callable[[str], Shape]) -> Value:
    if "parts" in recipe:
        return _of_cell_part(recipe, shape_of)
    value = Value(shape_of(recipe["tensor"]), recipe["tensor"])
    if "box" in recipe:
        value = value.moved(lambda array: array[tuple(slice(*cut) for cut in recipe["box"])])
    if "partitions" in recipe:
        rows = np.argsort(
            np.argsort(np.arange(value.shape[0]) % recipe["partitions"], kind="stable")
        )
        value = value.moved(lambda array: array[rows])
    if "view" in recipe:
        value = value.reshaped(tuple(recipe["view"]))
    if "order" in recipe:
        value = value.moved(lambda array: array.transpose(recipe["order"]))
    return value.reshaped(tuple(recipe["shape"])) if "shape" in recipe else value

"""How each tensor of a written model comes from the source's.

Recipes are JSON, and are kept with the written weights, so that a restore can take the same steps
on another checkpoint of the run. One for a single tensor has these keys, which apply in this order:

tensor       its name in the source
box          a [start, stop] for each axis, if the layer has only one partition of it
partitions   their number, if its rows were dealt out to them by remainder
view         a shape
order        of the axes
shape        a shape
"""

from collections.abc import Callable

import numpy as np

from weightpack._core.dtypes import Shape
from weightpack._graph.ops import Op
from weightpack._model.values import Value
from weightpack._port.steps import Recipe

KEY = "port_recipes"
"""In the written weights' metadata."""


def of_weight(weight: Op, **moves: object) -> Recipe:
    found: Recipe = {"tensor": weight.attributes["tensor"]}
    if box := weight.attributes.get("box"):
        found["box"] = [[cut.start, cut.stop] for cut in box]
    return found | {key: move for key, move in moves.items() if move is not None}


def value_of(recipe: Recipe, shape_of: Callable[[str], Shape]) -> Value:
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

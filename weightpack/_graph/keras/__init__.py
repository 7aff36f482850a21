"""Lowers the configuration of a Keras model, from Keras 1 to 3, to the one list of ops.

`configs` reads the JSON as a tree of layers, `variables` finds each layer's tensors, and `wiring`
makes the calls in order. `table` has a row for each class of layer, which turns a call into ops.
"""

from typing import Any

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.errors import damaged
from weightpack._graph.keras import configs, table, variables
from weightpack._graph.keras.wiring import Wiring
from weightpack._graph.ops import Graph


def lowered(model_config: Any, version: str | None, contents: Contents) -> Graph | None:
    """The model's graph for inference, over the tensors of `contents`.

    A subclassed model has its graph in Python code, and gives None.
    """
    origin = contents.graph.origin if contents.graph else contents.origin
    reader = configs.Reader(origin, *configs.version_of(model_config, version))
    try:
        model = reader.layer(model_config)
        if not model.is_model:
            return None
        limits.check(origin, "the number of ops in the model", model.size, limits.OPS)
        saved = variables.of_each_layer(model, contents, table.has_variables)
        return Wiring(reader, contents, saved).graph(model)
    except RecursionError:
        raise damaged(origin, "the model's configuration is nested too deeply") from None

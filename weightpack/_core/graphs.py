"""The graph that a file carries, as bytes that nothing reads until they are needed."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

GraphForm = Literal["meta_graph", "saved_model", "graph_def", "graph_text", "keras"]
"""A MetaGraphDef, a SavedModel, a GraphDef, a GraphDef as text, or a Keras model's JSON."""


class CarriedGraph(NamedTuple):
    form: GraphForm
    origin: str
    """Where it is, for messages."""
    read: Callable[[], bytes]
    renamed: Mapping[str, str] = {}
    """From a tensor's name in the graph to its name now, where an edit has changed that."""

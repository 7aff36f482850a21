"""What a variable inside a model is called, by us and perhaps by a source."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weightpack._dialects.keras import counters
from weightpack._dialects.objects import Graph, Node
from weightpack._dialects.paths import UNNAMED, endings_of, names_a_layer
from weightpack._tracked.walk import is_layer


class Called(NamedTuple):
    name: str
    others: list[str]
    by_hand: bool
    """Whether the user named its layer."""


def meaningful(own_name: str) -> str | None:
    return None if UNNAMED.search(own_name) else own_name


def along_path(graph: Graph, objects: Mapping[Node, Any], node: Node, own_name: str) -> Called:
    """Names a variable from its path of attributes and the layers on that path."""
    *edges, attribute = graph.paths[node]
    scope, layers = _scope(graph, objects, edges)
    others = [own_name] if meaningful(own_name) else []
    if not layers:
        return Called("/".join([*scope, attribute]), others, by_hand=False)
    leaf = (meaningful(own_name) or attribute).rpartition("/")[2]
    cells = {layer.name for layer in layers[1:] if hasattr(layer, "state_size")}
    for parts in (scope, [part for part in scope if part not in cells]):
        for full in ("/".join([*parts, ending]) for ending in (leaf, attribute)):
            others += [full, *filter(names_a_layer, endings_of(full))]
    owner = layers[-2] if layers[-1].name in cells else layers[-1]
    by_hand = counters.stem(owner.name) != counters.snake_case(type(owner).__name__)
    return Called("/".join([*(scope or [owner.name]), leaf]), list(dict.fromkeys(others)), by_hand)


def _scope(
    graph: Graph, objects: Mapping[Node, Any], edges: list[str]
) -> tuple[list[str], list[Any]]:
    """The components of a variable's scope, and the Keras layers on the way to it.

    The components are attributes' names down to the first layer, and layers' names after it.
    """
    place, scope = graph.root, []
    layers = [objects[place]] if is_layer(objects[place]) else []
    for edge in edges:
        place = graph.edges(place)[edge]
        if is_layer(held := objects[place]):
            scope.append(held.name if layers else edge)
            layers.append(held)
        elif not layers or not isinstance(held, list | tuple | Mapping):
            scope.append(edge)
    return scope, layers

"""What a caller calls a graph's tensors, and how a message lists them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice

from weightpack._core.errors import UsageError, some
from weightpack._graph.control_flow import origin_of
from weightpack._graph.ops import Edge, Graph, Op
from weightpack._graph.shapes import FreeShape, Shapes

_MOST_LISTED = 12


def edge_called(graph: Graph, name: object, first: Mapping[str, Edge]) -> Edge:
    """A name in `first` wins, since a signature may use one for an input and for an output."""
    if not isinstance(name, str):
        raise UsageError(f"Expected the name of a tensor, found {name!r:.60}.")
    stem, _, port = name.rpartition(":") if re.search(r":\d{1,6}$", name) else (name, "", "0")
    for known in (first, graph.aliases, graph.inputs, graph.outputs):
        if found := known.get(name) or (known.get(stem) if int(port) == 0 else None):
            return found
    if stem in graph.ops:
        return graph.ops[stem][int(port)]
    import difflib

    names = [*graph.inputs, *graph.outputs, *graph.aliases, *graph.ops]
    ending = [each for each in names if each.lower().rpartition("/")[2] == stem.lower()]
    near = ending or difflib.get_close_matches(stem[:100], names[:5000], 3)
    raise UsageError(
        f"{graph.origin} has no tensor {name!r}. "
        + (f"Did you mean {some(dict.fromkeys(near))}?" if near else "See weightpack ls --layers.")
    )


def name_of(graph: Graph, edge: Edge) -> str:
    """What a caller would call an input."""
    named = (n for n, own in graph.inputs.items() if origin_of(own).name == edge.name)
    return next(named, edge.name)


def listed(edges: Mapping[str, Edge], ops: Sequence[Op]) -> list[str]:
    """A line for each tensor, with its shape."""
    shapes, more = Shapes(ops), len(edges) - _MOST_LISTED
    shown = islice(edges.items(), _MOST_LISTED)
    lines = [f"  {name!r}, {_shape_text(shapes.of(edge))}" for name, edge in shown]
    return lines + [f"  and {more:,} more"] * (more > 0)


def _shape_text(shape: FreeShape | None) -> str:
    return "of any shape" if shape is None else f"of shape {shape}"

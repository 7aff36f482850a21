"""From a source's contents to its graph."""

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError
from weightpack._graph.ops import Graph, Op

_WAY_OUT = "Name the right one with graph=, or leave it out with weightpack.edit(no_graph=True)."


def read(contents: Contents) -> Graph | None:
    """None if the source carries no graph."""
    if contents.graph is None:
        return None
    from weightpack._graph import graph_def

    return graph_def.read(contents.graph, contents)


def refuse_other_model(graph: Graph, contents: Contents, needed: list[Op]) -> None:
    """Raises if the source lacks a tensor that these ops need."""
    if missing := [op.attributes["what"] for op in needed if op.attributes.get("is_missing")]:
        more = f", and {len(missing) - 3:,} more" * (len(missing) > 3)
        raise UsageError(
            f"{graph.origin} is not the graph of {contents.origin}: it has "
            f"{'; '.join(missing[:3])}{more}. {_WAY_OUT}"
        )

"""From a source's contents to its graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from weightpack._core import plain_json
from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, WeightpackError, damaged
from weightpack._dialects.keras import config
from weightpack._graph.ops import Graph, Op

_WAY_OUT = "Name the right one with graph=, or leave it out with weightpack.edit(no_graph=True)."


def read(contents: Contents) -> Graph | None:
    """None if the source carries no graph. A subclassed Keras model's configuration is none."""
    carried = contents.graph
    if carried is not None and carried.form != "keras":
        from weightpack._graph import graph_def

        return graph_def.read(carried, contents)
    model, version = keras_config(contents)
    if not model:
        return None
    from weightpack._graph import keras

    return keras.lowered(model, version, contents)


def keras_config(contents: Contents) -> tuple[Any, Any]:
    """The configuration that is the source's graph, if one is, and the version of its Keras."""
    carried, about = contents.graph, contents.metadata.get("keras")
    if carried is None:
        return config.dig(about, "model_config"), config.dig(about, "version")
    is_keras = carried.form == "keras"
    return plain_json.parse_object(carried.read(), carried.origin) if is_keras else None, None


@contextmanager
def checking(contents: Contents) -> Iterator[None]:
    """An op may parse, and still lack an input or an attribute. That shows only as it is used."""
    try:
        yield
    except WeightpackError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        where = contents.graph.origin if contents.graph else contents.origin
        raise damaged(where, f"an op of its graph is malformed ({error!r:.200})") from error


def refuse_other_model(graph: Graph, contents: Contents, needed: list[Op]) -> None:
    """Raises if the source lacks a tensor that these ops need."""
    if missing := [op.attributes["what"] for op in needed if op.attributes.get("is_missing")]:
        more = f", and {len(missing) - 3:,} more" * (len(missing) > 3)
        raise UsageError(
            f"{graph.origin} is not the graph of {contents.origin}: it has "
            f"{'; '.join(missing[:3])}{more}. {_WAY_OUT}"
        )

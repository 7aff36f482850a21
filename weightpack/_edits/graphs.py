"""Keeps a source's graph, and a Keras model's configuration, true through edits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents
from weightpack._core.errors import some, warn
from weightpack._dialects.keras import config
from weightpack._dialects.keras.layers import with_own_states
from weightpack._edits.shaping import Origins
from weightpack.names import strip_suffix


def followed(before: Contents, after: Contents, origins: Origins, is_reshaped: bool) -> Contents:
    """`after`, with a graph that fits it or with none. `origins` has its tensors' old names."""
    graph, model = after.graph, _keras_model(after)
    if graph is None and not model:
        return after
    if is_reshaped:
        return _dropped(after, "these rules change the shapes or the layout of its tensors")
    now = {_place_of(origins.get(n, (n,))[0], n, before, after): n for n in after.tensors}
    if lost := [name for name in before.named("weight") if name not in now]:
        return _dropped(after, f"these edits leave out {some(lost)}")
    moves = {old: new for old, new in now.items() if old != new}
    if graph is None or graph.form == "keras":
        is_nested = sum("layers" in each["config"] for each in config.objects(model)) != 1
        moved = (name for name in before.named("weight") if name in moves)
        if lost := [n for n in moved if not _is_still_found(before, n, after, moves[n], is_nested)]:
            return _dropped(after, f"it can't follow the new names of {some(lost)}")
        return after
    earlier = {old: moves.get(name, name) for old, name in graph.renamed.items()}
    taken = set(graph.renamed.values())
    renamed = {old: new for old, new in moves.items() if old not in taken} | earlier
    return replace(
        after, graph=graph._replace(renamed={o: n for o, n in renamed.items() if o != n})
    )


def left_out(contents: Contents) -> Contents:
    """The contents with no graph, and no configuration of a Keras model."""
    if any(config.adapted_attributes(_keras_model(contents))):  # learned, so as good as weights
        contents = with_own_states(contents)
    return _without(contents, config.MODEL, config.FORMER_MODEL)


def _place_of(old: str, new: str, before: Contents, after: Contents) -> str:
    """The tensor of `before` that `new` stands for. A moving average may now be its weight."""
    weight = before.note(old).variable
    is_promoted = before.note(old).role == "average" and after.note(new).role == "weight"
    return weight if is_promoted and weight is not None and weight in before.tensors else old


def _is_still_found(before: Contents, old: str, after: Contents, new: str, is_nested: bool) -> bool:
    """Whether a Keras configuration still leads to a renamed weight.

    Its address gives its layer, and the end of its name gives its part. In a model that holds
    other models, the rest of its name is needed too.
    """
    was, now = before.note(old), after.note(new)
    if was.address != now.address:
        return False
    first, second = was.label or strip_suffix(old), now.label or strip_suffix(new)
    if first == second or address_of(was).scheme == "store":
        return True
    return bool(was.address) and not is_nested and first.split("/")[-1] == second.split("/")[-1]


def _dropped(contents: Contents, reason: str) -> Contents:
    warn(
        f"{contents.origin}: left out its graph, since {reason}. A restore can no longer check "
        "how the layers are connected. To leave it out with no warning, use --no-graph."
    )
    # The configuration no longer describes a whole model, but still tells each layer's class.
    model = _keras_model(contents)
    return _without(contents, config.MODEL, added={config.FORMER_MODEL: model} if model else {})


def _without(contents: Contents, *keys: str, added: Mapping[str, Any] = {}) -> Contents:
    metadata = dict(contents.metadata)
    if isinstance(about := metadata.get("keras"), dict):
        metadata["keras"] = {k: v for k, v in about.items() if k not in keys} | dict(added)
    return replace(contents, graph=None, metadata=metadata)


def _keras_model(contents: Contents) -> Any:
    return config.dig(contents.metadata, "keras", config.MODEL)

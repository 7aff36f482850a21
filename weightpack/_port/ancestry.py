"""What a port remembers of its source, so that it finds the same tensors in another checkpoint.

The record is JSON, beside the recipes in the written weights' metadata:

shapes   of each of the source's weights, also those that the port left out
labels   the names that the model gave them, where the file called them otherwise
keras    a Keras model's `config` and `version`, and the tensor that each weight op had
trained  that model's trainable weights, in the order in which its optimizer lists their slots
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from weightpack._core.contents import Contents
from weightpack._core.errors import WeightpackError
from weightpack._dialects.keras.config import dig
from weightpack._dialects.keras.slots import unique
from weightpack._graph import reading
from weightpack._graph.ops import Graph, Op
from weightpack.names import strip_suffix

KEY = "port_source"


def record_of(contents: Contents, graph: Graph, used: set[str]) -> dict[str, Any]:
    names = [n for n in contents.tensors if n in used or contents.note(n).role == "weight"]
    record: dict[str, Any] = {
        "shapes": {name: list(contents.tensors[name].shape) for name in names},
        "labels": {name: label for name in names if (label := contents.note(name).label)},
    }
    config, version = reading.keras_config(contents)
    if config:
        record["keras"] = {"config": config, "version": version, "tensors": _tensors(graph)}
        trained = (op for op in graph.ops.values() if op.attributes.get("trainable"))
        in_order = sorted(trained, key=lambda op: (_place(config, op), op.attributes["serial"]))
        record["trained"] = list(dict.fromkeys(op.attributes["tensor"] for op in in_order))
    return record


def counterparts(record: Mapping[str, Any], contents: Contents) -> dict[str, str]:
    """For each recorded tensor that the contents have too, its name there."""
    best: dict[str, str] = {}
    for found in _pairings(record, contents):
        best = max(best, found, key=len)
        if len(best) == len(record["shapes"]):
            break
    return best


def _pairings(record: Mapping[str, Any], contents: Contents) -> Iterator[dict[str, str]]:
    """The most trusted first. Keras goes by position, since a rebuilt model has other names."""
    if about := record.get("keras"):
        from weightpack._graph import keras

        with suppress(WeightpackError):
            now = _tensors(keras.lowered(about["config"], about["version"], contents))
            yield {old: now[op] for op, old in about["tensors"].items() if op in now}
    olds, labels = record["shapes"], record["labels"]
    yield {old: old for old in olds if old in contents.tensors}
    weights = contents.named("weight")
    # `Checkpoint(model=model)` puts its keyword before each name of a SavedModel's.
    below: dict[str, dict[str, str]] = {}
    for name in weights:
        root, _, old = name.partition("/")
        if old in olds and contents.note(name).address:
            below.setdefault(root, {})[old] = name
    if len(below) == 1:
        yield from below.values()
    ours = unique((strip_suffix(labels.get(old, old)), old) for old in olds)
    theirs = unique((strip_suffix(contents.note(name).label or name), name) for name in weights)
    if ours.keys() <= theirs.keys():  # if only some agree, a counter may have shifted them
        yield {old: theirs[label] for label, old in ours.items()}


def _place(model: Any, weight: Op) -> list[int]:
    """The positions of its layer, and of the models around that, among their model's layers."""
    place = []
    for step in weight.layer.split("/"):
        layers = dig(model, "config", "layers") or []
        names = [dig(layer, "config", "name") for layer in layers]
        if step in names:
            place.append(names.index(step))
            model = layers[place[-1]]
    return place


def _tensors(graph: Graph | None) -> dict[str, str]:
    ops = graph.ops if graph else {}
    return {name: op.attributes["tensor"] for name, op in ops.items() if op.type == "Weight"}

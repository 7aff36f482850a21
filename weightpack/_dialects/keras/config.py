"""What Keras stores as JSON beside the weights."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from weightpack._core import plain_json
from weightpack._core.errors import WeightpackError, warn
from weightpack._dialects.keras import counters

MODEL, FORMER_MODEL = "model_config", "former_model_config"
"""Keys of `metadata["keras"]`. The second is of a model that has since lost or changed layers."""

_WRAPPERS = ("Bidirectional", "TimeDistributed", "RNN")


def parse(text: str | bytes, where: object, stored: int | None = None) -> Any:
    """Parses a configuration. An unreadable one gives a warning and None, so weights still load."""
    try:
        plain_json.check_size(text, "it", stored)
        value = json.loads(text)
        plain_json.pack(value)
    except (ValueError, RecursionError, WeightpackError) as error:
        warn(f"{where}: left out a Keras configuration that can't be read ({error!s:.100}).")
        return None
    return value


def objects(value: Any) -> Iterator[dict[str, Any]]:
    """Each serialized object, at any depth."""
    if isinstance(value, dict):
        if "class_name" in value and isinstance(value.get("config"), dict):
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from objects(item)


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def of_layers(about: Any) -> Any:
    """The configuration that describes the layers, even if it is no longer true of the whole."""
    return dig(about, MODEL) or dig(about, FORMER_MODEL)


def layers_by_name(model: Any) -> dict[str, Any]:
    # An early Sequential's configuration is the list itself.
    layers = dig(model, "config", "layers") or dig(model, "config")
    listed = layers if isinstance(layers, list) else ()
    return {str(dig(layer, "config", "name")): layer for layer in listed}


def described(layer: Any, path: str, version: Any) -> tuple[str | None, dict[str, float]]:
    """The kind and the settings of a layer, or of the one in it that has the weight at `path`."""
    is_backward = any(each.startswith("backward") for each in path.split("/"))
    while dig(layer, "class_name") in _WRAPPERS:
        keys = ["backward_layer"] * is_backward + ["layer", "cell"]
        layer = next(filter(None, (dig(layer, "config", key) for key in keys)), None)
    # These are slow to import, and `ls` has no use for them.
    from weightpack._dialects.classes import described_in_keras
    from weightpack._model.kinds.settings import as_numbers

    kind, settings = described_in_keras(
        [str(dig(layer, "class_name"))],
        lambda key: dig(layer, "config", key),
        is_keras3=str(version).startswith("3"),
    )
    return kind, as_numbers(settings)


def adapted_attributes(
    model: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """What layers learned in `adapt` and keep only in the configuration, by their groups' paths."""
    layers, counts = dig(model, "config", "layers"), Counter[str]()
    for layer in layers if isinstance(layers, list) else ():
        kind = counters.snake_case(str(dig(layer, "class_name")))
        group = (*path, "layers", counters.numbered(kind, counts[kind]))
        boundaries = dig(layer, "config", "num_bins") and dig(layer, "config", "bin_boundaries")
        counts[kind] += bool(boundaries) or kind != "discretization"
        if boundaries:
            yield group, {"bin_boundaries": boundaries}
        yield from adapted_attributes(layer, group)

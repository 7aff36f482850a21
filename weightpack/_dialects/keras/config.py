"""What Keras stores as JSON beside the weights."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightpack._core import plain_json
from weightpack._core.errors import WeightpackError, warn
from weightpack._dialects import optimizer_names
from weightpack._dialects.keras import counters
from weightpack._model.optimizers import families
from weightpack._model.optimizers.state import ACCUMULATION

_HYPERPARAMETERS = (
    *("learning_rate", "beta_1", "beta_2", "epsilon", "weight_decay", "amsgrad"),
    *("momentum", "nesterov", "rho", "centered", "decay"),
)
_WRAPPERS = ("Bidirectional", "TimeDistributed", "RNN")


class OptimizerConfig(NamedTuple):
    kind: str | None = None
    """Such as "keras.Adam". None if the file does not say."""
    name: str | None = None
    has_rate: bool | None = None
    """Whether the learning rate is among its variables: in Keras 3, unless it is a schedule."""
    keeps_averages: bool = False
    hyperparameters: dict[str, float] = {}  # noqa: RUF012


def parse(text: str | bytes, where: object) -> Any:
    """Parses a configuration. An unreadable one gives a warning and None, so weights still load."""
    try:
        value = json.loads(text)
        plain_json.pack(value)
    except (ValueError, RecursionError, WeightpackError) as error:
        warn(f"{where}: left out a Keras configuration that can't be read ({error!s:.100}).")
        return None
    return value


def optimizer(serialized: Any) -> OptimizerConfig:
    match serialized:
        case {"config": {"inner_optimizer": inner}}:
            return optimizer(inner)
        case {"class_name": str(kind), "config": dict(config)}:
            config = {"learning_rate": config.get("lr"), **config}
            numbers = {k: config.get(k) for k in _HYPERPARAMETERS}
            if "weight_decay" in config:
                numbers["weight_decay"] = config["weight_decay"] or 0.0
            if isinstance(batches := config.get(ACCUMULATION), int) and 1 < batches < 1 << 30:
                numbers[ACCUMULATION] = float(batches)
            name = config.get("name")
            lacks_rate = "jit_compile" in config or isinstance(config["learning_rate"], dict)
            return OptimizerConfig(
                families.kind("keras", [kind.rpartition(">")[2]]),
                name if isinstance(name, str) else None,
                False if lacks_rate else "loss_scale_factor" in config or None,
                config.get("use_ema") is True,
                {k: float(v) for k, v in numbers.items() if isinstance(v, float | bool)},
            )
        case str():  # as in compile("adam")
            return OptimizerConfig(optimizer_names.from_name(serialized))
    return OptimizerConfig()


def optimizers_within(serialized: Any) -> Iterator[OptimizerConfig]:
    """This optimizer, and any that it holds."""
    for value in objects(serialized):
        if "learning_rate" in value["config"]:
            yield optimizer(value)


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
    from weightpack._dialects.keras import (
        classes as keras_classes,  # slow to import, and `ls` has no use for it
    )

    return keras_classes.described(
        [str(dig(layer, "class_name"))],
        lambda key: dig(layer, "config", key),
        str(version).startswith("3"),
    )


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

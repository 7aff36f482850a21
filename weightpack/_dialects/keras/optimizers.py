"""What a Keras optimizer's configuration says."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightpack._dialects import optimizer_names
from weightpack._dialects.keras.config import objects
from weightpack._model.optimizers import families
from weightpack._model.optimizers.settings import (
    ACCUMULATION,
    CLIPS,
    RATE,
    SCHEDULE,
    UNSCALED,
    Settings,
)

_HOW_IT_RUNS = ("jit_compile", "is_legacy_optimizer", "loss_scale_factor", "lr")
OFF_IF_NONE = (*CLIPS, "weight_decay", "ema_overwrite_frequency", ACCUMULATION)


class OptimizerConfig(NamedTuple):
    kind: str | None = None
    """Such as "keras.Adam". None if the file does not say."""
    name: str | None = None
    has_rate: bool | None = None
    """Whether the learning rate is among its variables: in Keras 3, unless it is a schedule."""
    hyperparameters: dict[str, float] = {}  # noqa: RUF012


def optimizer(serialized: Any) -> OptimizerConfig:
    match serialized:
        case {"config": {"inner_optimizer": inner}}:
            return optimizer(inner)
        case {"class_name": str(kind), "config": dict(config)}:
            if "lr" in config:  # up to Keras 2.2, whose clipnorm is over all the gradients
                config = config | {RATE: config["lr"]}
                config["global_clipnorm"] = config.pop("clipnorm", None)
            name = config.get("name")
            lacks_rate = "jit_compile" in config or isinstance(config.get(RATE), dict)
            return OptimizerConfig(
                families.kind("keras", [kind.rpartition(">")[2]]),
                name if isinstance(name, str) else None,
                False if lacks_rate else "loss_scale_factor" in config or None,
                settings_of(config),
            )
        case str():  # as in compile("adam")
            return OptimizerConfig(optimizer_names.from_name(serialized))
    return OptimizerConfig()


def settings_of(config: Mapping[str, Any]) -> Settings:
    """The settings in an optimizer's configuration, saved or live."""
    given = {key: value for key, value in config.items() if key not in _HOW_IT_RUNS}
    given |= {key: 0 for key in OFF_IF_NONE if given.get(key, 0) is None}
    if "decay" in given:  # up to Keras 2.10, only classes from elsewhere have a weight decay
        given[UNSCALED] = bool(given.get("weight_decay"))
        given.setdefault("weight_decay", given.pop("weight_decay_rate", 0))
        given = dict.fromkeys(CLIPS, 0) | given
    found = {key: float(value) for key, value in given.items() if _is_number(value)}
    if isinstance(rate := given.get(RATE), dict):
        called = str(rate.get("class_name")).rpartition(">")[2]
        found |= {SCHEDULE: 1.0, f"{SCHEDULE}={called}": 1.0}
        found |= _numbers(SCHEDULE, rate.get("config"))
    return found


def _numbers(path: str, value: Any) -> Iterator[tuple[str, float]]:
    """Each number in a configuration, by its path. A list's own path has its length."""
    if _is_number(value):
        yield path, float(value)
    elif isinstance(value, list | tuple):
        yield path, float(len(value))
        yield from _numbers(path, dict(enumerate(value)))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(f"{path}.{key}", item)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def optimizers_within(serialized: Any) -> Iterator[OptimizerConfig]:
    """This optimizer, and any that it holds."""
    for value in objects(serialized):
        if "learning_rate" in value["config"]:
            yield optimizer(value)

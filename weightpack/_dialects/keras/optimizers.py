"""What a Keras optimizer's configuration says."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from weightpack._dialects import optimizer_names
from weightpack._dialects.keras.config import objects
from weightpack._model.optimizers import families
from weightpack._model.optimizers.state import ACCUMULATION

_HYPERPARAMETERS = (
    *("learning_rate", "beta_1", "beta_2", "epsilon", "weight_decay", "amsgrad"),
    *("momentum", "nesterov", "rho", "centered", "decay"),
)


class OptimizerConfig(NamedTuple):
    kind: str | None = None
    """Such as "keras.Adam". None if the file does not say."""
    name: str | None = None
    has_rate: bool | None = None
    """Whether the learning rate is among its variables: in Keras 3, unless it is a schedule."""
    keeps_averages: bool = False
    hyperparameters: dict[str, float] = {}  # noqa: RUF012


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

"""The four generations of optimizer, seen through one set of functions."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from weightpack._core.errors import UsageError
from weightpack._dialects.keras.optimizers import OFF_IF_NONE, settings_of
from weightpack._model.optimizers import families
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import CLIPS, RATE, SCHEDULE, SCHEDULED_RATE, Settings
from weightpack._tracked.variables import inherits, is_eager, is_variable, unwrapped

_ATTRIBUTES = {
    "learning_rate": ("_learning_rate", "_lr", "learning_rate"),
    "beta_1": ("beta_1", "_beta1"),
    "beta_2": ("beta_2", "_beta2"),
    "epsilon": ("epsilon", "_epsilon"),
    "momentum": ("momentum", "_momentum"),
    "nesterov": ("nesterov", "_use_nesterov"),
    "centered": ("centered", "_centered"),
    "rho": ("rho", "_rho", "_decay"),
}
_LEGACY_COPIES = {"decay": "_initial_decay", "momentum": "_momentum"}
"""Where an optimizer from before Keras 2.11 notes a setting a second time."""
_OF_EVERY_CLASS = (*OFF_IF_NONE, "use_ema", "ema_momentum")


def is_optimizer(value: Any) -> bool:
    keras_bases = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "BaseLossScaleOptimizer")
    return _is_tf1(value) or inherits(value, *keras_bases)


def described(name: str, optimizer: Any) -> Optimizer:
    inner = _inner(optimizer)
    classes = [base.__name__ for base in type(inner).__mro__]
    is_adjustable = not _is_tf1(inner) and is_eager(_steps(inner))  # a graph has them built in
    attributes = _attributes(inner)
    rate = getattr(inner, attributes.get(RATE, ""), None)
    arguments = [
        f"{SCHEDULE}.{key}"
        for key, value in (getattr(rate, "__dict__", {}) if callable(rate) else {}).items()
        if isinstance(value, int | float)
    ]
    return Optimizer(
        name=name,
        kind=families.kind("tf1" if _is_tf1(inner) else "keras", classes),
        is_live=True,
        bases=classes,
        adjustable=[*attributes, *arguments] if is_adjustable else (),
        shows_all=is_adjustable,
        schedule=_schedule(inner),
    )


def _steps(inner: Any) -> Any:
    """The optimizer's step counter, or 0 if it has none yet.

    A legacy optimizer makes its counter when first asked, and describing must change nothing.
    """
    return 0 if getattr(inner, "_iterations", 0) is None else inner.iterations


def _schedule(inner: Any) -> Callable[[int], float] | None:
    rate: Any = getattr(inner, _attributes(inner).get("learning_rate", ""), None)
    if not inherits(rate, "LearningRateSchedule") or _is_tf1(inner):
        return None
    if not is_eager(_steps(inner)):
        return None
    return lambda steps: float(rate(_steps(inner) * 0 + steps))  # it may expect a tensor


def _is_tf1(optimizer: Any) -> bool:
    return inherits(optimizer, "Optimizer", package="tensorflow.python.training")


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_built(optimizer: Any, weights: list[Any]) -> bool:
    """Whether the optimizer has made its state. Before Keras 2.11, only its slots tell."""
    says_so = any(getattr(_inner(optimizer), flag, False) for flag in ("built", "_built"))
    return says_so or any(slots(optimizer, weights))


def build(optimizer: Any, weights: list[Any]) -> None:
    inner = _inner(optimizer)
    with _scope_of(weights[0]):
        if _is_tf1(inner):
            inner._create_slots(weights)
        elif inherits(inner, "OptimizerV2"):
            inner._create_all_weights(weights)
        else:
            (optimizer if inherits(optimizer, "BaseOptimizer") else inner).build(weights)


def has_twin(optimizer: Any) -> bool:
    return _from_config(optimizer) is not None


def twin(optimizer: Any, weights: list[Any]) -> Any:
    """A new optimizer like this one, built. None if it can't be made from its configuration."""
    with _scope_of(weights[0]):
        made = _from_config(optimizer)
    if made is not None:
        build(made, weights)
    return made


def stand_in(optimizer: Any, weights: list[Any], settings: Settings) -> Any:
    """A copy of an optimizer that is not built yet, with these settings, and built."""
    with _scope_of(weights[0]):
        made = _from_config(optimizer) or _copied(optimizer)
    adjust(made, settings)
    build(made, weights)
    return made


def _from_config(optimizer: Any) -> Any:
    if _is_tf1(optimizer):
        made = copy.copy(optimizer)
        made._slots, made._non_slot_dict = {}, {}
        return made
    with suppress(TypeError, ValueError, KeyError, NotImplementedError):
        config = optimizer.get_config()
        # A schedule of the user's own can't be rebuilt from its configuration.
        if isinstance(config.get(RATE), dict):
            config[RATE] = getattr(optimizer, "_learning_rate", None) or optimizer.learning_rate
        return type(optimizer).from_config(config)
    return None


def _copied(optimizer: Any) -> Any:
    """A copy made attribute by attribute, since Keras's own copying needs the configuration."""
    made = object.__new__(type(optimizer))
    shared = [
        getattr(each, "_distribution_strategy", None) for each in (optimizer, _inner(optimizer))
    ]
    shared += filter(callable, vars(optimizer).values())  # such as a schedule
    memo = {id(each): each for each in shared} | {id(optimizer): made}
    if _inner(optimizer) is not optimizer:
        memo[id(_inner(optimizer))] = _copied(_inner(optimizer))
    try:
        vars(made).update(copy.deepcopy(dict(vars(optimizer)), memo))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(
            f"This {type(optimizer).__name__} can't be copied ({error!s:.100}). "
            "Build it first: optimizer.build(model.trainable_variables)."
        ) from None
    return made


def _scope_of(weight: Any) -> Any:
    strategy = getattr(unwrapped(weight), "distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()


def resync(optimizer: Any) -> None:
    """Updates the second step counter that Keras 2's Nadam keeps in Python."""
    if hasattr(inner := _inner(optimizer), "_u_product_counter") and is_eager(inner.iterations):
        inner._u_product_counter = int(inner.iterations.numpy()) + 1


def slots(optimizer: Any, weights: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each weight, kind and slot of an optimizer from before Keras 2.11."""
    inner = _inner(optimizer)
    for kind in inner.get_slot_names() if hasattr(inner, "get_slot_names") else ():
        for weight in weights:
            try:
                slot = inner.get_slot(weight, kind)
            except KeyError:
                continue
            if slot is not None:
                yield weight, kind, slot


def trained(optimizer: Any, weights: list[Any]) -> dict[str, Any] | None:
    """The weights that a Keras 2.11 to 2.15 optimizer trains, by their place in its lists.

    None for any other optimizer.
    """
    inner = _inner(optimizer)
    if not hasattr(inner, "_index_dict"):
        return None
    places = ((inner._index_dict.get(inner._var_key(weight)), weight) for weight in weights)
    return {str(place): weight for place, weight in places if place is not None}


def powers(optimizer: Any) -> dict[str, Any]:
    """A TF1 optimizer's beta powers in any graph. TensorFlow tracks only the default graph's."""
    return {name: v for (name, _), v in getattr(optimizer, "_non_slot_dict", {}).items()}


def hyperparameters(optimizer: Any) -> Settings:
    inner = _inner(optimizer)
    config = {key: _plain(getattr(inner, name)) for key, name in _attributes(inner).items()}
    found = settings_of(config)
    schedule = _schedule(inner)
    if schedule and math.isfinite(rate := schedule(int(_steps(inner) * 1))):
        found[SCHEDULED_RATE] = rate
    return found


def _plain(value: Any) -> Any:
    """An attribute's value, as a configuration has it."""
    if is_variable(value):
        return float(value.numpy()) if is_eager(value) and not tuple(value.shape) else "unknown"
    if not callable(value):
        return value.item() if isinstance(value, np.generic) else value
    with suppress(AttributeError, NotImplementedError):
        return {"class_name": type(value).__name__, "config": value.get_config()}
    return {"class_name": type(value).__name__}


def adjust(optimizer: Any, settings: Mapping[str, float]) -> bool:
    """Assign hyperparameters. Says whether any of them was a plain number, and no variable."""
    inner, has_plain = _inner(optimizer), False
    # Zeros go first, since Keras lets only one kind of clipping be on.
    for key, value in sorted(settings.items(), key=lambda item: bool(item[1])):
        attributes, (outer, _, argument) = _attributes(inner), key.partition(".")
        owner = getattr(inner, attributes[RATE]) if outer == SCHEDULE else inner
        attribute = argument or attributes[key]
        if is_variable(present := getattr(owner, attribute)):
            present.assign(value)
        else:
            setattr(owner, attribute, _like(present, key, value))
            has_plain = True
        if key in _LEGACY_COPIES and hasattr(inner, "_hyper"):
            setattr(inner, _LEGACY_COPIES[key], value if key == "decay" else bool(value))
            has_plain = True
    return has_plain


def _like(present: Any, key: str, value: float) -> Any:
    if key in OFF_IF_NONE and key != "weight_decay":
        return (value if key in CLIPS else round(value)) or None
    return type(present)(value) if isinstance(present, int) and value.is_integer() else value


def _attributes(inner: Any) -> dict[str, str]:
    """The attribute in which the optimizer keeps each hyperparameter."""
    declared = getattr(inner, "_hyper", ())  # up to Keras 2.10
    own = () if _is_tf1(inner) else (*declared, *inspect.signature(type(inner)).parameters)
    return {
        key: attribute
        for key, names in ({key: (key,) for key in (*own, *_OF_EVERY_CLASS)} | _ATTRIBUTES).items()
        if (attribute := next((name for name in names if hasattr(inner, name)), None))
    }

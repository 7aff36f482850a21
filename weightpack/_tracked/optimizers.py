"""The four generations of optimizer, seen through one set of functions."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from weightpack._model.optimizers.state import ACCUMULATION, SCHEDULED_RATE
from weightpack._restore.target import Optimizer
from weightpack._tracked.variables import inherits, is_eager, is_variable, unwrapped

_ATTRIBUTES = {
    "learning_rate": ("_learning_rate", "_lr", "learning_rate"),
    "beta_1": ("beta_1", "_beta1"),
    "beta_2": ("beta_2", "_beta2"),
    "epsilon": ("epsilon", "_epsilon"),
    "weight_decay": ("weight_decay",),
    "amsgrad": ("amsgrad",),
    "momentum": ("momentum", "_momentum"),
    "nesterov": ("nesterov", "_use_nesterov"),
    "centered": ("centered", "_centered"),
    "rho": ("rho", "_rho", "_decay"),
}


def is_optimizer(value: Any) -> bool:
    keras_bases = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "BaseLossScaleOptimizer")
    return _is_tf1(value) or inherits(value, *keras_bases)


def described(optimizer: Any) -> Optimizer:
    inner = _inner(optimizer)
    classes = [base.__name__ for base in type(inner).__mro__]
    is_adjustable = not _is_tf1(inner) and is_eager(_steps(inner))
    return Optimizer("tf1" if _is_tf1(inner) else "keras", classes, is_adjustable, _schedule(inner))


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


def twin(optimizer: Any, weights: list[Any]) -> Any:
    """A new optimizer like this one, built. None if it can't be made from its configuration."""
    with _scope_of(weights[0]):
        if _is_tf1(optimizer):
            made = copy.copy(optimizer)
            made._slots, made._non_slot_dict = {}, {}
        else:
            try:
                config = optimizer.get_config()
                # A schedule of the user's own can't be rebuilt from its configuration.
                if isinstance(config.get("learning_rate"), dict):
                    config["learning_rate"] = (
                        getattr(optimizer, "_learning_rate", None) or optimizer.learning_rate
                    )
                made = type(optimizer).from_config(config)
            except (TypeError, ValueError, KeyError, NotImplementedError):
                return None
    build(made, weights)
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


def hyperparameters(optimizer: Any) -> dict[str, float]:
    inner, found = _inner(optimizer), {}
    for key, attribute in _attributes(inner).items():
        value = getattr(inner, attribute)
        if is_variable(value) and is_eager(value):
            value = float(value.numpy())
        if isinstance(value, int | float) or (key == "weight_decay" and value is None):
            found[key] = float(value or 0)
    # A momentum has the learning rate in it, and can't be converted without.
    schedule = _schedule(inner) if found.get("momentum") else None
    if schedule and math.isfinite(rate := schedule(int(_steps(inner) * 1))):
        found[SCHEDULED_RATE] = rate
    if hasattr(inner, ACCUMULATION):
        found[ACCUMULATION] = float(getattr(inner, ACCUMULATION) or 1)
    return found


def adjust(optimizer: Any, settings: Mapping[str, float]) -> bool:
    """Assign hyperparameters. Says whether any of them was a plain number, and no variable."""
    inner, has_plain = _inner(optimizer), False
    for key, value in settings.items():
        attribute = _attributes(inner)[key]
        if is_variable(present := getattr(inner, attribute)):
            present.assign(value)
        else:
            setattr(inner, attribute, bool(value) if isinstance(present, bool) else value)
            has_plain = True
    return has_plain


def _attributes(inner: Any) -> dict[str, str]:
    """The attribute in which the optimizer keeps each hyperparameter."""
    declared = {key: (key,) for key in getattr(inner, "_hyper", ())}  # up to Keras 2.10
    return {
        key: attribute
        for key, names in (declared | _ATTRIBUTES).items()
        if (attribute := next((name for name in names if hasattr(inner, name)), None))
    }

"""The rest of a training's state: schedulers, random generators, scalers and callbacks.

Each object's state is one tensor of packed values, called `extra/<name>`.
"""

import inspect
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from weightpack._core import trees
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UnsupportedError, UsageError, some, warn
from weightpack._restore.options import Extra
from weightpack._restore.plan import Plan

_PREFIX, _QUANTITY = "extra/", "object"
_WAY_OUT = "Leave it out of extra=."
_GIVEN_BY_FIT = ("model", "_model", "params", "validation_data")


class _Access(NamedTuple):
    """One way in which objects give up their state, and take it back."""

    marks: str
    """The attributes that such an object has."""
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    kind: str | None = None
    """For objects whose state is the same whatever their class."""


def _methods(getter: str, setter: str, kind: str | None = None) -> _Access:
    return _Access(
        f"{getter} {setter}",
        lambda item: getattr(item, getter)(),
        lambda item, state: getattr(item, setter)(state),
        kind,
    )


def _callback_state(callback: Any) -> dict[str, Any]:
    return {k: state_of(v) if _is_live(v) else v for k, v in _progress(callback).items()}


def _set_callback_state(callback: Any, state: dict[str, Any]) -> None:
    present = _progress(callback)
    fixed = vars(callback).keys() - present.keys()
    for key, value in state.items():
        if _is_live(present.get(key)):
            set_state(present[key], value)
        elif key not in fixed and not isinstance(value, str):
            vars(callback)[key] = value


def _progress(callback: Any) -> dict[str, Any]:
    """The attributes that change as it runs. Text may be a path, which no file gets to set."""
    stock = (base for base in type(callback).__mro__ if "keras" in base.__module__.split(".")[0])
    settings = {name for base in stock for name in inspect.signature(base).parameters}
    return {
        key: value
        for key, value in vars(callback).items()
        if key not in settings and key not in _GIVEN_BY_FIT and not isinstance(value, str)
        if _can_be_packed(state_of(value) if _is_live(value) else value)
    }


def _can_be_packed(value: Any) -> bool:
    try:
        trees.pack(value, "a callback")
    except UnsupportedError:  # such as an open file or a function
        return False
    return True


def _is_live(value: Any) -> bool:
    """Whether it has a state of its own, and so is to be filled and not replaced."""
    return any(_has(value, each) for each in _STATEFUL)


def _refill(container: Any, state: Any) -> None:
    container.clear()
    (container.update if isinstance(container, MutableMapping) else container.extend)(state)


_STATEFUL = (
    _methods("state_dict", "load_state_dict"),
    _methods("get_rng_state_all", "set_rng_state_all", "torch.cuda"),
    _methods("get_rng_state", "set_rng_state", "Generator"),
    _methods("get_state", "set_state", "Generator"),
    _methods("getstate", "setstate", "Random"),
    _Access(
        "bit_generator",
        lambda item: item.bit_generator.state,
        lambda item, state: setattr(item.bit_generator, "state", state),
    ),
    _Access(
        "assign numpy",
        lambda variable: np.array(as_tensor(variable.numpy(), "a variable").array),
        lambda variable, state: variable.assign(state),
        "Variable",
    ),
    _Access(  # the generators of TensorFlow and Keras
        "state.assign",
        lambda item: np.array(item.state.numpy()),
        lambda item, state: item.state.assign(state),
    ),
)
_ACCESSES = (
    *_STATEFUL,
    _Access("on_epoch_end set_model", _callback_state, _set_callback_state),
    _Access("clear update keys", dict, _refill, "dict"),
    _Access("clear extend", list, _refill, "list"),
)


def _has(item: Any, access: _Access) -> bool:
    def attribute(owner: Any, name: str) -> Any:
        return getattr(owner, name, None)

    marks = (mark.split(".") for mark in access.marks.split())
    return all(reduce(attribute, path, item) is not None for path in marks)


def _access(item: Any, name: str = "") -> _Access:
    if found := next((each for each in _ACCESSES if _has(item, each)), None):
        return found
    raise UsageError(
        f"extra[{name!r}] is a {type(item).__name__}, which a restore could not fill in. Expected "
        "a random generator, a variable, a Keras callback, or an object with state_dict. Put plain "
        'values in a dict, as in extra={"progress": {"epoch": 3}}.'
    )


def state_of(item: Any) -> Any:
    return _access(item).get(item)


def set_state(item: Any, state: Any) -> None:
    _access(item).set(item, state)


def checked(extra: Extra | None) -> Extra:
    if not (extra is None or hasattr(extra, "items")) or not all(
        isinstance(name, str) for name in extra or ()
    ):
        raise UsageError(f"Expected a dict of objects by name as `extra`, found {extra!r:.60}.")
    for name, item in (extra or {}).items():
        _access(item, name)
    return extra or {}


def _kind(item: Any) -> str:
    return _access(item).kind or type(item).__name__


def captured(snapshot: Contents, extra: Extra | None) -> Contents:
    tensors, notes = dict(snapshot.tensors), dict(snapshot.notes)
    for name, item in checked(extra).items():
        if _PREFIX + name in tensors:
            raise UsageError(f"The model has a tensor {_PREFIX + name!r}. Rename extra[{name!r}].")
        tensors[_PREFIX + name] = trees.pack(state_of(item), f"extra[{name!r}]")
        notes[_PREFIX + name] = Note("state", quantity=_QUANTITY, kind=_kind(item))
    return replace(snapshot, tensors=tensors, notes=notes)


def plan_extras(plan: Plan) -> dict[str, Any]:
    """The saved state for each of the caller's objects that has one."""
    source, extra = plan.source.stored, checked(plan.options.extra)
    saved = [n.removeprefix(_PREFIX) for n, note in source.notes.items() if _is_extra(n, note)]
    states = {}
    for name, item in extra.items():
        kind, tensor = _kind(item), _PREFIX + name
        if name not in saved:
            problem = f"has no extra {name!r}" + (f", only {some(saved)}" if saved else "")
        elif (found := source.note(tensor).kind or kind) != kind:
            problem = f"has the state of a {found} as extra {name!r}, and this is a {kind}"
        else:
            states[name] = trees.unpack(source.tensors[tensor].read(), source.origin)
            plan.record("loaded", tensor, kind)
            continue
        plan.record("mismatched" if name in saved else "missing", tensor, kind)
        plan.object(f"{source.origin} {problem}", _WAY_OUT, "It stays as it is.")
    is_resume = bool(plan.target.optimizers) and not plan.options.reset_optimizer
    if is_resume and (unasked := [name for name in saved if name not in extra]):
        plan.warnings.append(
            f"{source.origin} also holds the state of {some(unasked)}. "
            "Pass those objects in extra= to go on exactly as before."
        )
    return states


def assign(plan: Plan, states: dict[str, Any]) -> None:
    """Gives each object its state, once all else is known to fit.

    Only an object knows whether a state fits it. If one rejects its own, a strict restore gives
    them all back what they had.
    """
    with ExitStack() as undo_all:
        for name, state in states.items():
            item, undo = checked(plan.options.extra)[name], ExitStack()
            undo.callback(
                _put_back,
                item,
                trees.unpack(trees.pack(state_of(item), name).read(), name),
                set(getattr(item, "__dict__", ())),
            )
            try:
                set_state(item, state)
            except Exception as error:
                undo.close()
                _reject(plan, name, error)
            undo_all.push(undo)
        undo_all.pop_all()


def _put_back(item: Any, state: Any, attributes: set[str]) -> None:
    set_state(item, state)
    for added in set(getattr(item, "__dict__", ())) - attributes:
        del vars(item)[added]


def _reject(plan: Plan, name: str, error: Exception) -> None:
    kind = _kind(checked(plan.options.extra)[name])
    plan.report.loaded.remove(_PREFIX + name)
    plan.record("mismatched", _PREFIX + name, kind)
    cause = f"{plan.source.origin} has a state as extra {name!r} that this {kind} rejects"
    if plan.strict:
        raise plan.refusal(f"{cause} ({error!s:.200}). {_WAY_OUT}") from error
    warn(f"{cause} ({error!s:.200}). It stays as it is.")


def _is_extra(name: str, note: Note) -> bool:
    return name.startswith(_PREFIX) and note.quantity == _QUANTITY

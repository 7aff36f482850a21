"""The rest of a training's state: schedulers, random generators, scalers and callbacks.

Each object's state is one tensor of packed values, called `extra/<name>`.
"""

import inspect
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from weightpack._core import trees
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UnsupportedError, UsageError, warn
from weightpack._restore.options import Extra
from weightpack._restore.plan import Plan

PREFIX, _QUANTITY = "extra/", "object"
WAY_OUT = "Leave it out of extra=, or pass None in its place."
_GIVEN_BY_FIT = ("model", "_model", "params", "validation_data")


class Filling(NamedTuple):
    """A live object, and the state that it is to get."""

    name: str
    item: Any
    state: Any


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
        if item is not None:  # which stands for a saved state that the caller does without
            _access(item, name)
    return extra or {}


def kind_of(item: Any) -> str:
    return _access(item).kind or type(item).__name__


def captured(snapshot: Contents, extra: Extra | None) -> Contents:
    tensors, notes = dict(snapshot.tensors), dict(snapshot.notes)
    for name, item in checked(extra).items():
        if item is None:
            continue
        if PREFIX + name in tensors:
            raise UsageError(f"The model has a tensor {PREFIX + name!r}. Rename extra[{name!r}].")
        tensors[PREFIX + name] = trees.pack(state_of(item), f"extra[{name!r}]")
        notes[PREFIX + name] = Note("state", quantity=_QUANTITY, kind=kind_of(item))
    return replace(snapshot, tensors=tensors, notes=notes)


def of_process(name: str, rank: int) -> str:
    """The name of one process's state, where the processes' states differ."""
    return f"{name}/process_{rank}" if rank else name


def with_all_processes(capture: Contents, from_all: Callable[[Any], list[Any]]) -> Contents:
    """Adds the other processes' states of each object, such as a generator, that differs."""
    tensors, notes = dict(capture.tensors), dict(capture.notes)
    names = [PREFIX + name for name in kinds_in(capture)]
    everyones = from_all({name: tensors[name].read() for name in names})
    for name in names:
        states = [each.get(name, tensors[name].read()) for each in everyones]
        if not all(np.array_equal(state, states[0]) for state in states):
            for rank, state in enumerate(states):
                tensors[of_process(name, rank)] = as_tensor(state, name)
                notes[of_process(name, rank)] = notes[name]
    return replace(capture, tensors=tensors, notes=notes)


def kinds_in(source: Contents) -> dict[str, str | None]:
    """The kind of each object whose state a capture holds, by its name."""
    return {
        name.removeprefix(PREFIX): note.kind
        for name, note in source.notes.items()
        if name.startswith(PREFIX) and note.quantity == _QUANTITY
    }


def unlisted(schedulers: Iterable[Any], extra: Extra | None) -> list[Any]:
    listed = set(map(id, checked(extra).values()))
    return [each for each in schedulers if id(each) not in listed]


def with_schedulers(extra: Extra | None, schedulers: Iterable[Any]) -> Extra:
    """The caller's objects, and the schedulers that are not among them."""
    found = dict(checked(extra))
    if found.get("scheduler", True) is not None:
        for scheduler in unlisted(schedulers, extra):
            if not _can_be_packed(state_of(scheduler)):
                raise UnsupportedError(
                    f"The optimizer's {kind_of(scheduler)} has a state that only a pickle could "
                    'store. Save that yourself, and pass extra={"scheduler": None}.'
                )
            names = (f"scheduler_{number}" if number else "scheduler" for number in count())
            found[next(name for name in names if name not in found)] = scheduler
    return found


def assign(plan: Plan, fillings: Iterable[Filling], undo_all: ExitStack) -> None:
    """Gives each object its state, once all else is known to fit.

    Only an object knows whether a state fits it. So `undo_all` can give each back what it had.
    """
    for name, item, state in fillings:
        undo = undo_all.enter_context(ExitStack())
        undo.callback(_put_back, item, _copy_of_state(item), set(getattr(item, "__dict__", ())))
        try:
            set_state(item, state)
        except Exception as error:
            undo.close()
            _reject(plan, name, kind_of(item), error)


def _copy_of_state(item: Any) -> Any:
    return trees.unpack(trees.pack(state_of(item), kind_of(item)).read(), kind_of(item))


def _put_back(item: Any, state: Any, attributes: set[str]) -> None:
    set_state(item, state)
    for added in set(getattr(item, "__dict__", ())) - attributes:
        del vars(item)[added]


def _reject(plan: Plan, name: str, kind: str, error: Exception) -> None:
    plan.report.loaded.remove(PREFIX + name)
    plan.record("mismatched", PREFIX + name, kind)
    cause = f"{plan.source.origin} has a state as extra {name!r} that this {kind} rejects"
    if plan.strict:
        raise plan.refusal(f"{cause} ({error!s:.200}). {WAY_OUT}") from error
    warn(f"{cause} ({error!s:.200}). It stays as it is.")

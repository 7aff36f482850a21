"""Recognises what a PyTorch module's `state_dict()` returns, and a Flax TrainState, by sight."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from weightpack._core import trees
from weightpack._core.contents import Layout


def is_state_dict(value: Any) -> bool:
    """Whether it came from `state_dict()`, and so has `_metadata`. A plain copy does not."""
    return isinstance(value, dict) and isinstance(getattr(value, "_metadata", None), Mapping)


def training_state(names: Collection[str]) -> set[str]:
    """The names under an `opt_state`, as in Flax's TrainState, and the `step` beside it."""
    places = {name: f"/{name}".partition("/opt_state/") for name in names}
    steps = {f"{before}/step"[1:] for before, found, _ in places.values() if found}
    return {name for name, (_, found, _) in places.items() if found or name in steps}


def with_packed_extras(state: Any) -> Any:
    """The state_dict with each `_extra_state` packed in a tensor, so it comes back as it was."""
    keys = (
        [key for key in state if str(key).endswith("_extra_state")] if is_state_dict(state) else []
    )
    packed = copy.copy(state) if keys else state
    for key in keys:
        if not hasattr(state[key], "shape"):
            packed[key] = trees.pack(state[key], repr(key)).array
    return packed


def layout_of(state: Any) -> Layout:
    """A state_dict's layout: PyTorch's, unless a program has begun to convert it in place."""
    for key, value in state.items():
        module, _, attribute = str(key).rpartition(".")
        if module not in state._metadata or "/" in attribute or _is_transposed(value):
            return "given"
    return "torch"


def _is_transposed(value: Any) -> bool:
    shape = getattr(value, "shape", ())
    strides = value.stride() if hasattr(value, "stride") else getattr(value, "strides", ())
    if len(shape) < 2 or len(strides) != len(shape):
        return False

    def is_stored_as(*axes: int) -> bool:
        steps = [abs(strides[axis]) for axis in axes if shape[axis] > 1 and strides[axis]]
        return steps == sorted(steps, reverse=True)

    spatial = range(2, len(shape))
    # Channels last is an order in memory that modules use by themselves.
    return not is_stored_as(0, 1, *spatial) and not is_stored_as(0, *spatial, 1)

"""What a TensorFlow object saves in a way of its own, such as a table's keys and values."""

from collections.abc import Mapping
from typing import Any

from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import Array
from weightpack._core.errors import warn
from weightpack._core.tensor import InMemory, Tensor
from weightpack._tracked.variables import tensorflow


class Saved(InMemory):
    """State that is no variable. Only its owner can take it back."""

    __slots__ = ("name", "owner")

    def __init__(self, name: str, value: InMemory, owner: Any) -> None:
        super().__init__(value.dtype, value.array)
        self.name, self.owner = name, owner


def saved_by(trackable: Any) -> dict[str, Saved]:
    """The object's state that is no variable, under the names that a checkpoint gives it."""
    tf, found = tensorflow(), {}
    factories = tf.__internal__.tracking.saveable_objects_from_trackable(trackable)
    for attribute, factory in factories.items():
        if attribute == "OBJECT_CONFIG_JSON":
            continue
        saveable = factory if tf.executing_eagerly() else None
        if callable(saveable):
            saveable = saveable(name=attribute.removeprefix(".TENSORS"))
        specs = getattr(saveable, "specs", [])
        if not specs or any(s.slice_spec or s.dtype in (tf.variant, tf.resource) for s in specs):
            kind = type(trackable).__name__
            warn(f"The target holds state that is no variable, which is left out: {kind!r}.")
            continue
        for spec in specs:
            name = getattr(saveable, "_prefix", "") + spec.name
            found[name] = Saved(name, as_tensor(spec.tensor, repr(name)), saveable)
    return found


def restore(saved: Mapping[str, Saved], values: Mapping[str, Tensor]) -> None:
    by_owner: dict[int, dict[str, Saved]] = {}
    for name, each in saved.items():
        by_owner.setdefault(id(each.owner), {})[name] = each
    for group in by_owner.values():
        if values.keys() >= group.keys():
            saveable = next(iter(group.values())).owner
            by_name: dict[str, Array] = {each.name: values[n].read() for n, each in group.items()}
            prefix = getattr(saveable, "_prefix", "")
            tensors = [
                tensorflow().constant(by_name[prefix + s.name], s.dtype) for s in saveable.specs
            ]
            saveable.restore(tensors, None)

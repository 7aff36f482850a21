"""Arrays that are not made yet. Their shapes are known, and so is what they come from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightpack._core.dtypes import Array, Shape

Make = Callable[..., Array]

_NO_BYTES = np.dtype([])


@dataclass(frozen=True, eq=False)
class Value:
    """A stored tensor, or a function of other values.

    A step that can't be taken does not raise. It gives a value with a `problem`, as does every
    step after it, so that one report can list them all.
    """

    shape: Shape = ()
    source: str | None = None
    make: Make | None = None
    inputs: tuple[Value, ...] = ()
    slots_from: Value | None = None
    """Where its optimizer's slots come from, if not by the same steps."""
    problem: str | None = None
    is_absent: bool = False
    """Whether a tensor that it needs is missing from the source."""

    def __bool__(self) -> bool:
        return not self.is_absent

    @property
    def sources(self) -> tuple[str, ...]:
        if self.source is not None:
            return (self.source,)
        return tuple(dict.fromkeys(name for value in self.inputs for name in value.sources))

    @property
    def is_second_bias(self) -> bool:
        return self.make is np.zeros_like

    def compute(self, read: Callable[[str], Array]) -> Array:
        if self.make is None:
            return read(self.source or "")
        return np.asarray(self.make(*(value.compute(read) for value in self.inputs)))

    def for_slots(self, slot_of: Callable[[str], Value]) -> Value:
        """The value for this weight's slot: the same steps, applied to each source's slot."""
        if self.slots_from is not None:
            return self.slots_from.for_slots(slot_of)
        if self.make is None:
            found = slot_of(self.source or "")
            return found.expecting(found.shape == self.shape, f"a slot of shape {self.shape}")
        return derived(self.make, [value.for_slots(slot_of) for value in self.inputs], self.shape)

    def moved(self, move: Make) -> Value:
        """The result of `move`, which must only rearrange elements and do no arithmetic."""
        return rearranged(move, [self])

    def expecting(self, condition: bool, what: str) -> Value:
        if condition or self.problem or self.is_absent:
            return self
        return replace(self, problem=f"expected {what}, found shape {self.shape}")

    def refused(self, why: str) -> Value:
        return replace(self, problem=self.problem or why)

    def with_rank(self, rank: int) -> Value:
        """The value with leading axes of length 1 added or removed, to have this rank."""
        extra = len(self.shape) - rank
        fitting = self.expecting(
            all(size == 1 for size in self.shape[: max(extra, 0)]), f"{rank} axes"
        )
        return fitting.reshaped((1,) * -extra + self.shape[max(extra, 0) :]) if extra else self

    def reshaped(self, shape: Shape) -> Value:
        return self.moved(lambda array: array.reshape(shape))

    def transposed(self) -> Value:
        return self.with_rank(2).moved(np.transpose)

    def split(self, count: int, axis: int = -1) -> list[Value]:
        whole = self.expecting(bool(self.shape) and not self.shape[axis] % count, f"{count} parts")

        def piece(index: int) -> Value:
            return whole.moved(lambda array: np.split(array, count, axis)[index])

        return [piece(index) for index in range(count)]

    def reordered(self, order: Sequence[int]) -> Value:
        """The value with the equal parts of its last axis in another order."""
        parts = self.split(len(order))
        return joined([parts[index] for index in order])

    def plus(self, other: Value) -> Value:
        """The sum of two biases. It takes the first one's slots, since both have one gradient."""
        if not other:
            return self
        same = self.expecting(self.shape == other.shape, f"shape {other.shape}")
        return replace(derived(np.add, [same, other], self.shape), slots_from=self)

    def shifted(self, offsets: Array) -> Value:
        same = self.expecting(self.shape == offsets.shape, f"shape {offsets.shape}")
        value = derived(lambda array: array + offsets.astype(array.dtype), [same], self.shape)
        return replace(value, slots_from=self)

    def scaled(self, factor: float) -> Value:
        return derived(lambda array: (array * factor).astype(array.dtype), [self], self.shape)

    def second_bias(self) -> Value:
        """Zeros, for a layer that adds two biases where the source has this one."""
        return replace(derived(np.zeros_like, [self], self.shape), slots_from=self)


ABSENT = Value(is_absent=True)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def derived(make: Make, inputs: Sequence[Value], shape: Shape) -> Value:
    if not all(inputs):
        return ABSENT
    problem = next((value.problem for value in inputs if value.problem), None)
    return Value(shape, None, make, tuple(inputs), problem=problem)


def rearranged(move: Make, inputs: Sequence[Value]) -> Value:
    value = derived(move, inputs, ())
    if not value or value.problem:
        return value
    try:  # a trial on elements of no size gives the shape, and takes no memory
        return replace(value, shape=move(*(np.empty(v.shape, _NO_BYTES) for v in inputs)).shape)
    except (ValueError, IndexError):
        shapes = " and ".join(str(each.shape) for each in inputs)
        return value.refused(f"found shape {shapes}, which is not this layer's in its framework")


def joined(values: Sequence[Value], axis: int = -1) -> Value:
    return rearranged(lambda *arrays: np.concatenate(arrays, axis), values)

"""The sizes and the padding of convolutions and pooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

Size = TypeVar("Size")
Padding = tuple[tuple[int, int], ...]


def space_of(shape: Sequence[Size], channels_first: bool) -> tuple[Size, ...]:
    return tuple(shape[2:] if channels_first else shape[1:-1])


class Window(NamedTuple):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | Padding

    @classmethod
    def of(cls, attributes: Mapping[str, Any], size: Sequence[int]) -> Window:
        dilation = attributes.get("dilation") or (1,) * len(size)
        return cls(tuple(size), attributes["strides"], dilation, attributes["padding"])

    @property
    def spans(self) -> tuple[int, ...]:
        """How far it reaches along each axis, with its dilation."""
        return tuple((n - 1) * rate + 1 for n, rate in zip(self.size, self.dilation, strict=True))

    def padding_for(self, space: Sequence[int]) -> Padding:
        """For an input of this size. If "same" is odd, more goes at the end."""
        if not isinstance(self.padding, str):
            return tuple(self.padding)
        if self.padding == "valid":
            return ((0, 0),) * len(space)
        axes = zip(space, self.spans, self.strides, strict=True)
        totals = (max(span - (size % stride or stride), 0) for size, span, stride in axes)
        return tuple((total // 2, total - total // 2) for total in totals)

    def sizes(self, space: Sequence[int]) -> tuple[int, ...]:
        axes = zip(space, self.padding_for(space), self.spans, self.strides, strict=True)
        return tuple((size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes)

    def transposed_sizes(
        self, space: Sequence[int], output_padding: Sequence[int] | None
    ) -> tuple[int, ...]:
        """The output of a transposed convolution that states none, as Keras works it out."""
        made = []
        for axis, (size, span, stride) in enumerate(
            zip(space, self.spans, self.strides, strict=True)
        ):
            if not isinstance(self.padding, str):
                cut = sum(self.padding[axis])
            elif output_padding is not None:
                cut = span // 2 * 2 if self.padding == "same" else 0
            else:
                cut = span - stride if self.padding == "same" else min(span - stride, 0)
            extra = output_padding[axis] if output_padding else 0
            made.append((size - 1) * stride + span - cut + extra)
        return tuple(made)

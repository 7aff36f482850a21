"""The sizes and the padding of convolutions and pooling."""

from collections.abc import Sequence
from typing import TypeVar

from weightpack._graph.ops import Op

Size = TypeVar("Size")
Padding = tuple[tuple[int, int], ...]


def space_of(shape: Sequence[Size], channels_first: bool) -> tuple[Size, ...]:
    return tuple(shape[2:] if channels_first else shape[1:-1])


def spans(op: Op, window: Sequence[int]) -> list[int]:
    """How far the window reaches along each axis, with its dilation."""
    dilation = op.attributes.get("dilation") or (1,) * len(window)
    return [(size - 1) * rate + 1 for size, rate in zip(window, dilation, strict=True)]


def padding(op: Op, space: Sequence[int], window: Sequence[int]) -> Padding:
    """The padding for an input of this size. If "same" is odd, more goes at the end."""
    stated = op.attributes["padding"]
    if stated != "same":
        return ((0, 0),) * len(space) if stated == "valid" else tuple(stated)
    axes = zip(space, spans(op, window), op.attributes["strides"], strict=True)
    totals = (max(span - (size % stride or stride), 0) for size, span, stride in axes)
    return tuple((total // 2, total - total // 2) for total in totals)


def sizes(op: Op, space: Sequence[int], window: Sequence[int]) -> tuple[int, ...]:
    axes = zip(
        space, padding(op, space, window), spans(op, window), op.attributes["strides"], strict=True
    )
    return tuple((size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes)


def transposed_sizes(op: Op, space: Sequence[int], window: Sequence[int]) -> tuple[int, ...]:
    """The output of a transposed convolution that states none, as Keras works it out."""
    stated, extras = op.attributes["padding"], op.attributes.get("output_padding")
    made = []
    for axis, (size, span) in enumerate(zip(space, spans(op, window), strict=True)):
        stride = op.attributes["strides"][axis]
        if extras is None and isinstance(stated, str):
            made.append(size * stride + (max(span - stride, 0) if stated == "valid" else 0))
        else:
            cut = (
                {"valid": 0, "same": span // 2 * 2}[stated]
                if isinstance(stated, str)
                else sum(stated[axis])
            )
            made.append((size - 1) * stride + span - cut + (extras[axis] if extras else 0))
    return tuple(made)

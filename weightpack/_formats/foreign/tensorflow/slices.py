"""Variables that were saved in pieces: the keys of the pieces, and putting them together."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from weightpack._core import limits
from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import Bytes, Computed, Tensor, allocate, read_bits

_WHOLE_AXIS = -1
_MOST_PIECES = 20_000


class Box(NamedTuple):
    key: bytes
    start: Shape
    shape: Shape


def box(name: bytes, full_shape: Shape, piece: Any, where: object) -> Box:
    """Where the TensorSliceProto `piece` lies, and the table key that it is stored under."""
    extents = [(e.start, e.length if e.HasField("length") else _WHOLE_AXIS) for e in piece.extent]
    if len(extents) != len(full_shape):
        raise damaged(where, f"a slice has {len(extents)} axes, and the tensor {len(full_shape)}")
    start = tuple(start for start, _ in extents)
    shape = tuple(
        full if length == _WHOLE_AXIS else length
        for (_, length), full in zip(extents, full_shape, strict=True)
    )
    if not all(
        0 <= s <= s + n <= full for s, n, full in zip(start, shape, full_shape, strict=True)
    ):
        raise damaged(where, f"a slice of shape {shape} at {start} is outside {full_shape}")
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return Box(b"\0" + escaped + b"\0\1" + rank + numbers, start, shape)


def _ordered(number: int) -> bytes:
    """A signed number, in bytes that sort as the numbers do."""
    if number < 0:
        return bytes(byte ^ 0xFF for byte in _ordered(-number - 1))
    size = number.bit_length() // 7 + 1
    return (number + (((1 << size) - 1) << 7 * size)).to_bytes(size, "big")


def join(dtype: DType, shape: Shape, pieces: list[tuple[Box, Tensor]], where: object) -> Tensor:
    limits.check(where, "the number of slices", len(pieces), _MOST_PIECES)
    covered = sum(math.prod(box.shape) for box, _ in pieces)
    if covered != math.prod(shape):
        raise damaged(where, f"expected {math.prod(shape):,} values, found slices of {covered:,}")
    if len(pieces) == 1 and pieces[0][0].shape == shape:
        return pieces[0][1]
    starts = np.array([box.start for box, _ in pieces])
    ends = starts + np.array([box.shape for box, _ in pieces])
    for i in range(1, len(pieces)):
        if (np.maximum(starts[:i], starts[i]) < np.minimum(ends[:i], ends[i])).all(axis=1).any():
            raise damaged(where, "its slices overlap")
    return _Joined(dtype, shape, sorted(pieces, key=lambda piece: piece[0].start))


class _Joined(Computed):
    __slots__ = ("pieces",)

    def __init__(self, dtype: DType, shape: Shape, pieces: list[tuple[Box, Tensor]]) -> None:
        super().__init__(dtype, shape, sum(tensor.nbytes for _, tensor in pieces))
        self.pieces = pieces

    def announce(self) -> None:
        for _, tensor in self.pieces:
            tensor.announce()

    def chunks(self) -> Iterator[Bytes]:
        if self.dtype is STRING or any(box.shape[1:] != self.shape[1:] for box, _ in self.pieces):
            yield from super().chunks()
            return
        for _, tensor in self.pieces:  # cut along the first axis only, so they follow each other
            yield from tensor.chunks()

    def compute(self) -> Array:
        whole = allocate(self, None if self.dtype is STRING else self.dtype.code)
        for box, tensor in self.pieces:
            index = tuple(slice(s, s + n) for s, n in zip(box.start, box.shape, strict=True))
            whole[index] = read_bits(tensor)
        return whole

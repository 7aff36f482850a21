"""FlatBuffers tables, read from a file a page at a time.

The `flatbuffers` package wants the whole file in memory and trusts its offsets. A model is
nearly all weights, which we don't want to read yet, and any of its offsets may be wrong.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from weightpack._core import dtypes, limits
from weightpack._core.errors import damaged
from weightpack._formats.payloads import Stored
from weightpack._storage import File

_PAGE_BYTES = 4096
_MOST_PASSES = 16


class _Structure:
    """Reads a file's tables, within a budget, since shared offsets could make that endless."""

    def __init__(self, file: File) -> None:
        self.file, self._spent = file, 0
        self._page = lru_cache(64)(lambda number: file.peek(number * _PAGE_BYTES, _PAGE_BYTES))

    def read(self, offset: int, size: int) -> bytes:
        self.file.require(offset, size)
        self._spent += size
        limits.check(self.file, "the size of its tables", self._spent, limits.HEADER_BYTES)
        if self._spent > _MOST_PASSES * self.file.size:
            raise damaged(self.file, "its tables lead to the same bytes over and over")
        page, start = divmod(offset, _PAGE_BYTES)
        if start + size > _PAGE_BYTES:
            return self.file.peek(offset, size)
        return self._page(page)[start : start + size]

    def integer(self, offset: int, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.read(offset, struct.calcsize(code)))[0])

    def follow(self, offset: int) -> int:
        return offset + self.integer(offset, "I")


class Vector(NamedTuple):
    start: int
    length: int


class Table:
    """A field goes by its number in the schema. An absent one is zero, empty or None."""

    def __init__(self, structure: _Structure, offset: int) -> None:
        self.file, self._structure, self._offset = structure.file, structure, offset
        self._index = offset - structure.integer(offset, "i")
        self._fields = structure.integer(self._index, "H") // 2 - 2

    @classmethod
    def root(cls, file: File) -> Table:
        structure = _Structure(file)
        return cls(structure, structure.follow(0))

    def integer(self, field: int, code: str) -> int:
        """`code` is that of the `struct` module."""
        place = self._place(field)
        return self._structure.integer(place, code) if place else 0

    def table(self, field: int) -> Table | None:
        place = self._place(field)
        return Table(self._structure, self._structure.follow(place)) if place else None

    def vector(self, field: int, itemsize: int) -> Vector:
        if not (place := self._place(field)):
            return Vector(0, 0)
        start = self._structure.follow(place)
        length = self._structure.integer(start, "I")
        self.file.require(start + 4, length * itemsize)
        return Vector(start + 4, length)

    def string(self, field: int) -> str:
        return self._structure.read(*self.vector(field, 1)).decode(errors="backslashreplace")

    def axes(self, field: int) -> tuple[int, ...]:
        """A vector with an int32 for each axis of some tensor."""
        start, length = self.vector(field, 4)
        limits.check(self.file, "the rank of a tensor", length, limits.RANK)
        return struct.unpack(f"<{length}i", self._structure.read(start, 4 * length))

    def array(self, field: int, dtype: str, name: str) -> Stored:
        """A vector of numbers, not yet read. `name` is that of the tensor that it serves."""
        kind = dtypes.BY_NAME[dtype]
        start, length = self.vector(field, kind.itemsize)
        return Stored(self.file, start, name, kind, (length,))

    def item(self, vector: Vector, index: int) -> Table:
        if index >= vector.length:
            raise damaged(self.file, f"it refers to item {index:,} of {vector.length:,}")
        return Table(self._structure, self._structure.follow(vector.start + 4 * index))

    def tables(self, field: int) -> Iterator[Table]:
        vector = self.vector(field, 4)
        limits.check(self.file, "the length of a list", vector.length, limits.TENSORS)
        return (self.item(vector, index) for index in range(vector.length))

    def _place(self, field: int) -> int:
        if field >= self._fields:
            return 0
        distance = self._structure.integer(self._index + 4 + 2 * field, "H")
        return distance and self._offset + distance

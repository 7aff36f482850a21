"""Protobuf's wire format, for the messages that carry tensor data.

The protobuf library would copy that data several times over. Walking the fields by hand gives
views of it instead.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import damaged
from weightpack._core.tensor import Bytes

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def varint(data: Bytes, position: int, where: object) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for index, byte in enumerate(data[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise damaged(where, "a number is cut short")


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def varints(data: Bytes, where: object, count: int | None = None) -> tuple[Array, int]:
    """The first `count` numbers, or all of them, as uint64; and how many bytes they take."""
    raw = np.frombuffer(data, np.uint8)[: None if count is None else count * _LONGEST_VARINT]
    ends = np.flatnonzero(raw < 0x80)[:count] + 1
    size = int(ends[-1]) if len(ends) else 0
    lengths = np.diff(ends, prepend=0)
    longest = int(lengths.max(initial=0))
    if longest > _LONGEST_VARINT or (size != len(raw) if count is None else len(ends) != count):
        raise damaged(where, "a list of numbers is cut short")
    values = np.zeros(len(ends), np.uint64)
    for index in range(longest):
        going = lengths > index
        digits = raw[ends[going] - lengths[going] + index] & 0x7F
        values[going] |= digits.astype(np.uint64) << np.uint64(7 * index)
    return values, size


def fields(message: memoryview, where: object) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. Those of a repeated number join up to its packed form."""
    return (field[:2] for field in whole_fields(message, where))


def whole_fields(
    message: memoryview, where: object
) -> Iterator[tuple[int, memoryview, memoryview]]:
    """As `fields`, and then each field with its tag and length, to copy into another message."""
    position = 0
    while position < len(message):
        start = position
        tag, position = varint(message, position, where)
        kind = tag & 7
        if kind == _VARINT:
            end = varint(message, position, where)[1]
        elif kind == _SIZED:
            size, position = varint(message, position, where)
            end = position + size
        elif kind in _FIXED_SIZES:
            end = position + _FIXED_SIZES[kind]
        else:
            raise damaged(where, "expected a protobuf message, found other bytes")
        if end > len(message):
            raise damaged(where, f"truncated: a field lacks {end - len(message):,} bytes")
        yield tag >> 3, message[position:end], message[start:end]
        position = end


def every(message: memoryview, number: int, where: object) -> list[memoryview]:
    return [value for found, value, _ in whole_fields(message, where) if found == number]


def each_last(message: memoryview, where: object) -> dict[int, memoryview]:
    """`one` for every field, in one pass."""
    found = {number: value for number, value, _ in whole_fields(message, where)}
    return defaultdict(lambda: memoryview(b""), found)


def one(message: memoryview, number: int, where: object) -> memoryview:
    """The last value of a field. An absent field reads as an empty one."""
    return (every(message, number, where) or [memoryview(b"")])[-1]

"""TensorProto, which holds the values in V1 checkpoints and in graphs."""

import math
from collections.abc import Iterator

import numpy as np

from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import (
    CHUNK_BYTES,
    Bytes,
    bytes_of,
    pack_strings,
    split_strings,
)
from weightpack._formats.foreign.tensorflow import wire

DTYPE, SHAPE = 1, 2
_CONTENT, _INT, _STRINGS, _FLOAT8 = 4, 7, 8, 18
_RAW = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINTS = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}


def chunks(
    proto: memoryview, dtype: DType, shape: Shape, where: object, *, repeat_last: bool
) -> Iterator[Bytes]:
    """The payload. In a graph, the last value stands for all that follow it."""
    count = math.prod(shape)
    content = wire.one(proto, _CONTENT, where)
    if dtype is STRING:
        yield pack_strings(_strings(proto, content, count, where, repeat_last))
        return
    values = content or _values(proto, dtype, where)
    found, remainder = divmod(len(values), dtype.itemsize)
    if remainder or found > count or (found < count and (content or not repeat_last)):
        raise damaged(where, f"expected {count:,} values for shape {shape}, found {found:,}")
    for start in range(0, len(values), CHUNK_BYTES):
        yield values[start : start + CHUNK_BYTES]
    last = bytes(values[-dtype.itemsize :]) or bytes(dtype.itemsize)
    per_chunk = CHUNK_BYTES // dtype.itemsize
    for start in range(found, count, per_chunk):
        yield last * min(per_chunk, count - start)


def strings_size(proto: memoryview, shape: Shape, where: object) -> int:
    """About the size of a string tensor's payload, found without making it."""
    count, given = math.prod(shape), wire.every(proto, _STRINGS, where)
    return 8 * count + len(proto) + (len(given[-1]) * max(0, count - len(given)) if given else 0)


def _values(proto: memoryview, dtype: DType, where: object) -> Bytes:
    raw_field = _FLOAT8 if dtype.name.startswith("float8") else _RAW.get(dtype.name)
    parts = wire.every(proto, raw_field or _VARINTS.get(dtype.name, _INT), where)
    packed = parts[0] if len(parts) == 1 else b"".join(parts)
    if raw_field:
        return packed
    numbers: Array = wire.varints(packed, where)[0]
    if dtype.name == "bool":
        return bytes_of(numbers != 0)
    if dtype.name in ("int4", "int2"):  # stored with their sign extended, and held without
        numbers &= np.uint64((1 << int(dtype.name[-1])) - 1)
    return bytes_of(numbers.astype(f"<u{dtype.itemsize}"))


def _strings(
    proto: memoryview, content: memoryview, count: int, where: object, repeat_last: bool
) -> list[bytes]:
    if content:
        lengths, size = wire.varints(content, where, count)
        return list(split_strings(bytes(content[size:]), lengths, (count,), where))
    strings = list(map(bytes, wire.every(proto, _STRINGS, where)))
    if len(strings) > count or (len(strings) < count and not repeat_last):
        raise damaged(where, f"expected {count:,} strings, found {len(strings):,}")
    return strings + (strings[-1:] or [b""]) * (count - len(strings))

"""NumPy's `.npy`: a magic string, a version, a length, a Python dict, then the elements."""

import io
import math
import struct
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, DType, Shape
from weightpack._core.errors import UnsupportedError, damaged
from weightpack._core.tensor import Tensor, Transposed
from weightpack._formats.foreign import pickles
from weightpack._formats.foreign.pickle_budget import Budget
from weightpack._formats.payloads import BigEndian, Stored
from weightpack._storage import File

MAGIC = b"\x93NUMPY"
ALIGNMENT = 64
LONGEST_PREAMBLE = 4096

Payload = Callable[[DType, Shape, int], Tensor]
"""Makes a tensor of this dtype, shape and size from the bytes that follow the preamble."""

_BYTES = dtypes.BY_NAME["uint8"]


class Preamble(NamedTuple):
    size: int
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]


def read(file: File) -> Contents:
    name = file.location.name
    stem = name[:-4] if name.lower().endswith(".npy") else name
    return Contents(read_file(file, stem, lone=True), format="npy")


def read_file(file: File, name: str, lone: bool = False) -> dict[str, Tensor]:
    preamble = parse_preamble(file.peek(0, LONGEST_PREAMBLE), file, name)

    def payload(dtype: DType, shape: Shape, size: int) -> Tensor:
        return Stored(file, preamble.size, name, dtype, shape, size)

    budget = Budget(file, min(file.size, file.stored_size), file.stored_size)
    return tensors(name, preamble, file.size - preamble.size, payload, file, budget, lone)


def tensors(
    name: str,
    preamble: Preamble,
    size: int,
    payload: Payload,
    where: object,
    budget: Budget,
    lone: bool = False,
) -> dict[str, Tensor]:
    """The one tensor in `size` bytes of a foreign `.npy`, or the many in a pickled one."""
    stored, shape = preamble.dtype, preamble.shape

    def raw() -> bytes:
        return payload(_BYTES, (size,), size).payload()

    if stored.hasobject:
        return pickles.read(raw(), name, f"{where}: {name!r}", keep_prefix=not lone, budget=budget)
    if (expected := math.prod(shape) * stored.itemsize) != size:
        raise damaged(where, f"expected {expected:,} bytes for {name!r}, found {size:,}")
    if stored.names == ("lengths", "contents") and not shape:
        return {name: payload(STRING, stored["lengths"].shape, size)}
    dtype = dtypes.from_numpy(stored)
    if dtype is None or not stored.itemsize:
        raise UnsupportedError(
            f"{where}: tensor {name!r} has dtype {stored}, and we read numbers, booleans and "
            "strings. If it is bfloat16 or float8, np.save lost its type: store it with "
            "weightpack.save. Otherwise cast it, or store its fields as arrays of their own."
        )
    if dtype is STRING:
        array = pickles.from_buffer(raw(), stored, shape, preamble.fortran_order, where)
        return {name: as_tensor(array, f"{where}: tensor {name!r}")}
    transposed = preamble.fortran_order and len(shape) > 1
    tensor = payload(dtype, shape[::-1] if transposed else shape, size)
    if stored.byteorder == ">":
        tensor = BigEndian(tensor)
    return {name: Transposed(tensor, range(len(shape))[::-1]) if transposed else tensor}


def parse_preamble(head: bytes, where: object, name: str) -> Preamble:
    if not head.startswith(MAGIC):
        raise damaged(where, f"expected a .npy array for {name!r}, found {head[:8]!r}")
    start = 10 if head[6:7] == b"\x01" else 12
    size = start + int.from_bytes(head[8:start], "little")
    try:
        shape, fortran_order, dtype = _parse(head[:size])
    except Exception as error:  # NumPy lets errors of Python's own parser through
        raise damaged(where, f"the .npy header of {name!r} is invalid ({error!s:.100})") from None
    return Preamble(size, limits.checked_shape(where, name, shape), fortran_order, dtype)


@lru_cache(maxsize=1024)
def _parse(preamble: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    stream = io.BytesIO(preamble)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about files from Python 2
        if np.lib.format.read_magic(stream) == (1, 0):
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)


@lru_cache(maxsize=1024)
def make_preamble(dtype: DType, shape: Shape, size: int) -> bytes:
    descr: object = dtype.on_disk.descr if dtype.from_ml_dtypes else dtype.code
    if dtype is STRING:
        descr = [("lengths", "<u8", shape), ("contents", "|u1", (size - 8 * math.prod(shape),))]
        shape = ()
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    text += " " * (-(len(text) + 11) % ALIGNMENT) + "\n"
    return MAGIC + struct.pack("<BBH", 1, 0, len(text)) + text.encode()

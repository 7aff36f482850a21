"""A tensor whose data is not read until it is needed.

Data moves as a *payload*: the elements in C order, little-endian. The payload of a string
tensor is the length of each element as a uint64, then the contents of each.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from fastcrc import crc32

from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import UnsupportedError, damaged

Bytes = bytes | bytearray | memoryview

CHUNK_BYTES = 1 << 20  # small enough to stay in cache from the read to the write

crc32c = crc32.iscsi
zip_crc32 = crc32.iso_hdlc


class Tensor(ABC):
    """Subclasses hold no open resource of their own, so they can be pickled to a worker."""

    __slots__ = ("checksum", "dtype", "nbytes", "shape")

    def __init__(
        self, dtype: DType, shape: Shape, nbytes: int | None = None, checksum: int | None = None
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize if nbytes is None else nbytes
        """The size of the payload. For strings it may be an estimate: see `payload_size`."""
        self.checksum = checksum
        """The payload's CRC32C, if the source has one. Reading then checks it."""

    @abstractmethod
    def chunks(self) -> Iterator[Bytes]:
        """Yield the payload in pieces of whole elements, each valid until the next is asked for.

        Damage may come to light only at the end, so trust nothing until the iterator is spent.
        """

    def announce(self) -> None:  # noqa: B027
        """Say that this tensor will be read next, so that slow storage can fetch ahead."""

    def payload_size(self) -> int:
        return self.nbytes

    def payload(self) -> bytes:
        return b"".join(map(bytes, self.chunks()))

    def read(self) -> Array:
        """The whole tensor, as a new array."""
        if self.dtype is STRING:
            return unpack_strings(self.payload(), self.shape, self)
        self.read_into(bytes_of(array := self.blank()))
        return array

    def blank(self) -> Array:
        """A new array for `read_into` to fill. Not for strings."""
        return allocate(self)

    def read_into(self, target: memoryview) -> None:
        """Put the payload in memory that the caller has already."""
        position = 0
        for chunk in self.chunks():
            target[position : position + len(chunk)] = chunk
            position += len(chunk)

    def reread_into(self, target: memoryview) -> None:
        """`read_into`, just after `check` has passed. It may leave out a second checksum."""
        self.read_into(target)

    def map(self) -> Array:
        """A read-only, unchecked view of the file where that is possible, or else `read()`."""
        return self.read()

    def check(self) -> None:
        """Read through the data, and raise if it is damaged."""
        for _ in self.chunks():
            pass

    def values(self) -> Iterator[Array]:
        """`chunks`, as flat arrays. Not for strings."""
        for chunk in self.chunks():
            yield np.frombuffer(chunk, self.dtype.numpy)

    def describe(self) -> str:
        return f"{self.dtype.name} {self.shape}"


class Derived(Tensor):
    """A tensor that is made from another as it is read. By default it has its dtype and shape."""

    __slots__ = ("source",)

    def __init__(
        self,
        source: Tensor,
        dtype: DType | None = None,
        shape: Shape | None = None,
        nbytes: int | None = None,
    ) -> None:
        super().__init__(dtype or source.dtype, source.shape if shape is None else shape, nbytes)
        self.source = source

    def announce(self) -> None:
        self.source.announce()


class Reshaped(Derived):
    """The payload of another tensor, byte for byte."""

    __slots__ = ()

    def __init__(self, source: Tensor, shape: Shape) -> None:
        super().__init__(source, shape=shape, nbytes=source.nbytes)
        self.checksum = source.checksum

    def chunks(self) -> Iterator[Bytes]:
        return self.source.chunks()

    def payload_size(self) -> int:
        return self.source.payload_size()


class Computed(Tensor):
    """A tensor that has to be made whole before any of it can be handed over."""

    __slots__ = ()

    @abstractmethod
    def compute(self) -> Array:
        """The values, in any byte or memory order. They may be shared, so are never changed."""

    def chunks(self) -> Iterator[Bytes]:
        array = self.compute()
        if self.dtype is STRING:
            yield pack_strings(array.ravel().tolist())
            return
        for index in slabs(array.shape, CHUNK_BYTES // array.itemsize):
            slab = array[index] if index else array
            if slab.dtype.byteorder == ">":
                slab = slab.astype(slab.dtype.newbyteorder("<"))
            yield bytes_of(np.ascontiguousarray(slab))

    def payload_size(self) -> int:
        return sum(map(len, self.chunks())) if self.dtype is STRING else self.nbytes


class InMemory(Computed):
    __slots__ = ("array",)

    def __init__(self, dtype: DType, array: Array) -> None:
        nbytes = 8 * array.size + sum(map(len, array.flat)) if dtype is STRING else None
        super().__init__(dtype, array.shape, nbytes)
        self.array = array

    def compute(self) -> Array:
        return self.array


class Transposed(Derived, Computed):
    __slots__ = ("axes",)

    def __init__(self, source: Tensor, axes: Sequence[int]) -> None:
        shape = tuple(source.shape[axis] for axis in axes)
        super().__init__(source, shape=shape, nbytes=source.nbytes)
        self.axes = axes

    def compute(self) -> Array:
        return read_bits(self.source).transpose(self.axes)


class Cursor:
    """Hands out a tensor's payload in pieces of the caller's choosing."""

    def __init__(self, tensor: Tensor) -> None:
        self._chunks = tensor.chunks()
        self._pending = bytearray()

    def take(self, size: int) -> bytearray:
        while len(self._pending) < size:
            self._pending += next(self._chunks)
        piece = self._pending[:size]
        del self._pending[:size]
        return piece

    def finish(self) -> None:
        """Let the source reach its checksum."""
        for _ in self._chunks:
            pass


def allocate(tensor: Tensor, dtype: str | None = None) -> Array:
    try:
        return np.empty(tensor.shape, dtype or tensor.dtype.numpy)
    except MemoryError:
        raise UnsupportedError(
            f"A {tensor.describe()} tensor needs {tensor.nbytes:,} bytes, and there is not that "
            "much memory. Convert the source to an uncompressed .npz and load it with mmap=True."
        ) from None


def read_bits(tensor: Tensor) -> Array:
    """`read`, for work that only moves elements about and so has no need of ml_dtypes."""
    if not tensor.dtype.from_ml_dtypes:
        return tensor.read()
    return np.frombuffer(tensor.payload(), tensor.dtype.code).reshape(tensor.shape)


def bytes_of(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data


def slabs(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into boxes of at most `most` elements that follow each other in C order."""
    if math.prod(shape) <= most:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    rows = most // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], rows):
            yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + rows, shape[axis])))


def pack_strings(strings: Sequence[bytes]) -> bytes:
    return np.fromiter(map(len, strings), "<u8", len(strings)).tobytes() + b"".join(strings)


def unpack_strings(payload: bytes, shape: Shape, where: object) -> Array:
    count = math.prod(shape)
    if 8 * count > len(payload):
        raise damaged(where, f"{len(payload):,} bytes are too few for {count:,} strings")
    return split_strings(payload[8 * count :], np.frombuffer(payload, "<u8", count), shape, where)


def split_strings(contents: bytes, lengths: Array, shape: Shape, where: object) -> Array:
    bounds = list(itertools.accumulate(lengths.tolist(), initial=0))
    if bounds[-1] != len(contents):
        raise damaged(where, f"expected {bounds[-1]:,} bytes of strings, found {len(contents):,}")
    return string_array([contents[start:end] for start, end in itertools.pairwise(bounds)], shape)


def string_array(strings: Sequence[bytes], shape: Shape) -> Array:
    array = np.empty(len(strings), object)
    array[:] = strings
    return array.reshape(shape)

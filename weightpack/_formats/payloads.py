"""Tensors that lie in a file as they are, and the helpers that writers share."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from weightpack._core import deflate, limits
from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import UnsupportedError, damaged, some
from weightpack._core.tensor import (
    CHUNK_BYTES,
    Bytes,
    Derived,
    Tensor,
    bytes_of,
    crc32c,
    unpack_strings,
    zip_crc32,
)
from weightpack._storage import File, Sink

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MOST_DEFLATE_RATIO = 1040


class WriteOptions(NamedTuple):
    overwrite: bool = False
    compress: bool = False
    executor: "Executor | None" = None


class Stored(Tensor):
    """A payload at some offset in a file."""

    __slots__ = ("file", "name", "offset")

    def __init__(
        self,
        file: File,
        offset: int,
        name: str,
        dtype: DType,
        shape: Shape,
        nbytes: int | None = None,
        checksum: int | None = None,
    ) -> None:
        Tensor.__init__(self, dtype, shape, nbytes, checksum)
        self.file = file
        self.offset = offset
        self.name = name

    def __str__(self) -> str:
        return f"{self.file}: tensor {self.name!r}"

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def announce(self) -> None:
        self.file.announce(self.offset, self.nbytes)

    def chunks(self) -> Iterator[Bytes]:
        self._require()
        buffer = np.empty(min(self.nbytes, CHUNK_BYTES), np.uint8).data
        read_into, crc = self._reader(), 0
        for start in range(0, self.nbytes, CHUNK_BYTES):
            chunk = buffer[: self.nbytes - start]
            read_into(self.offset + start, chunk)
            crc = crc32c(chunk, crc)
            yield chunk
        check_crc(self, self.checksum, crc)

    def payload(self) -> bytes:
        self._require()
        self._reader()(self.offset, memoryview(data := bytearray(self.nbytes)))
        check_crc(self, self.checksum, crc32c(data))
        return bytes(data)

    def blank(self) -> Array:
        self._require()  # first, so that a false size is damage and not a lack of memory
        return super().blank()

    def read_into(self, target: memoryview) -> None:
        read_into, crc = self._reader(), 0
        for start in range(0, self.nbytes, CHUNK_BYTES):
            chunk = target[start : start + CHUNK_BYTES]
            read_into(self.offset + start, chunk)
            crc = crc32c(chunk, crc)
        check_crc(self, self.checksum, crc)

    def check(self) -> None:
        self.file.settle()  # so that `reread_into` notices any rewrite from now on
        super().check()

    def reread_into(self, target: memoryview) -> None:
        if self.file.location.is_local:
            self.file.read_into(self.offset, target)
        else:
            self.read_into(target)

    def map(self) -> Array:
        self._require()
        whole = self.file.map() if self.nbytes else None
        if whole is None:
            return self.read()
        payload = whole[self.offset : self.end]
        if self.dtype is STRING:
            return unpack_strings(payload.tobytes(), self.shape, self)
        return payload.view(self.dtype.numpy).reshape(self.shape)

    def _reader(self) -> Callable[[int, memoryview], None]:
        if self.checksum is not None:
            return self.file.read_checksummed_into
        self.file.settle()
        return self.file.read_into

    def _require(self) -> None:
        if self.end > self.file.size:
            raise damaged(self, f"expected {self.end:,} bytes in all, found {self.file.size:,}")


class ZipMember(NamedTuple):
    """Where a member's bytes are in a ZIP file, and how to check them."""

    file: File
    offset: int
    stored_size: int
    size: int
    deflated: bool
    crc32: int | None

    def chunks(self, where: object, skip: int = 0) -> Iterator[Bytes]:
        """The member after its first `skip` bytes, in full chunks."""
        pending, crc, size = bytearray(), 0, 0
        for piece in self._inflated(where) if self.deflated else self._pieces():
            crc, size = zip_crc32(piece, crc), size + len(piece)
            if size > self.size:
                break
            pending += piece[skip:]
            skip = max(0, skip - len(piece))
            if len(pending) >= CHUNK_BYTES:
                yield pending[:CHUNK_BYTES]
                del pending[:CHUNK_BYTES]
        if size != self.size:
            raise damaged(where, f"expected to unpack {self.size:,} bytes, found {size:,}")
        check_crc(where, self.crc32, crc)
        yield pending

    def read_whole(self, name: str) -> bytes:
        return b"".join(self.chunks(f"{self.file}: member {name!r}"))

    def head(self, size: int, where: object) -> bytes:
        """Up to `size` bytes from the start, unchecked."""
        data = self.file.peek(self.offset, min(size + 1024, self.stored_size))
        return (
            deflate.inflate(deflate.inflater(), data, size, where) if self.deflated else data[:size]
        )

    def check_size(self, where: object) -> None:
        self.file.require(self.offset, self.stored_size)
        if self.size > self.stored_size * (_MOST_DEFLATE_RATIO if self.deflated else 1):
            raise damaged(where, f"{self.stored_size:,} bytes can't unpack to {self.size:,}")

    def _pieces(self) -> Iterator[Bytes]:
        for start in range(0, self.stored_size, CHUNK_BYTES):
            yield self.file.read(self.offset + start, min(CHUNK_BYTES, self.stored_size - start))

    def _inflated(self, where: object) -> Iterator[Bytes]:
        inflater = deflate.inflater()
        for piece in self._pieces():
            while data := deflate.inflate(inflater, piece, CHUNK_BYTES, where):
                yield data
                piece = inflater.unconsumed_tail
            if inflater.eof:
                return


class Zipped(Tensor):
    """A payload that is the end of a ZIP member."""

    __slots__ = ("member", "name")

    def __init__(
        self,
        member: ZipMember,
        name: str,
        dtype: DType,
        shape: Shape,
        nbytes: int | None = None,
        checksum: int | None = None,
    ) -> None:
        super().__init__(dtype, shape, nbytes, checksum)
        self.member = member
        self.name = name
        member.check_size(self)

    def __str__(self) -> str:
        return f"{self.member.file}: tensor {self.name!r}"

    def announce(self) -> None:
        self.member.file.announce(self.member.offset, self.member.stored_size)

    def chunks(self) -> Iterator[Bytes]:
        chunks = self.member.chunks(self, skip=self.member.size - self.nbytes)
        return chunks if self.checksum is None else checked(chunks, self.checksum, self)

    def map(self) -> Array:
        return stored.map() if (stored := self.in_file()) else self.read()

    def in_file(self) -> Stored | None:
        """The payload as a range of the file, unchecked. None if it is compressed."""
        member = self.member
        offset = member.offset + member.size - self.nbytes
        stored = Stored(member.file, offset, self.name, self.dtype, self.shape, self.nbytes)
        return None if member.deflated else stored


class Refused(Tensor):
    """A tensor that we can't read. It can be listed or left out, so the rest is still of use."""

    __slots__ = ("message",)

    def __init__(self, dtype: DType, shape: Shape, message: str) -> None:
        super().__init__(dtype, shape)
        self.message = message

    def chunks(self) -> Iterator[Bytes]:
        raise UnsupportedError(self.message)


class BigEndian(Derived):
    __slots__ = ()

    def chunks(self) -> Iterator[Bytes]:
        for chunk in self.source.chunks():
            yield bytes_of(np.frombuffer(chunk, self.dtype.code).byteswap())


def checked(chunks: Iterator[Bytes], expected: int | None, where: object) -> Iterator[Bytes]:
    crc = 0
    for chunk in chunks:
        crc = crc32c(chunk, crc)
        yield chunk
    check_crc(where, expected, crc)


def check_crc(where: object, expected: int | None, found: int) -> None:
    if expected is not None and expected != found:
        raise damaged(where, f"expected checksum {expected:08x}, found {found:08x}")


def check_within_files(tensors: Mapping[str, Stored]) -> None:
    """Tell of a file that was cut short when it is opened, and not half way through the work."""
    lost = [name for name, tensor in tensors.items() if tensor.end > tensor.file.size]
    if lost:
        file = tensors[lost[0]].file
        expected = max(tensors[name].end for name in lost if tensors[name].file is file)
        error = damaged(
            file,
            f"truncated: expected {expected:,} bytes, found {file.size:,}, "
            f"which cuts off {some(lost)}",
        )
        error.tensors = lost
        raise error


def payload_size(name: str, tensor: Tensor) -> int:
    """The exact size that a writer has to make room for."""
    if tensor.dtype is not STRING:
        return tensor.nbytes
    size = tensor.payload_size()
    limits.check(f"Tensor {name!r}", "the size of its strings", size, limits.STRING_TENSOR_BYTES)
    return size


def pour(tensor: Tensor, sink: Sink) -> int:
    """Write the payload, and return its CRC32C."""
    known, crc = tensor.checksum, 0
    for chunk in tensor.chunks():
        if known is None:
            crc = crc32c(chunk, crc)
        sink.write(chunk)
    return crc if known is None else known

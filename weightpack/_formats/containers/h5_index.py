"""An index after the end of our HDF5 files, so that we can open them without the HDF5 library.

    HDF5 file  attachments  a row for each piece of data  footer

The library ignores it. The footer's checksum covers the file's whole structure, so if another tool
has changed anything, the index is passed over and the library reads the file.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from weightpack._core import deflate, limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import DType, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Tensor, bytes_of, crc32c
from weightpack._formats import header
from weightpack._formats.payloads import Stored, checked
from weightpack._storage import File

_MAGIC = b"weightpack index"
_ROW = struct.Struct("<3Q")
_FOOTER = struct.Struct("<QI16s")


class Piece(NamedTuple):
    """A contiguous dataset, or one chunk of a compressed one."""

    offset: int
    size: int
    """How many of the payload's bytes it holds."""
    deflated: int = 0
    """Its size in the file if it is shuffled and deflated, and otherwise 0."""


def encode(pieces: Sequence[Piece], read: Callable[[int, int], Bytes], end: int) -> bytes:
    """The index's bytes. `pieces` has the header's first, the tensors', then any block's."""
    rows = b"".join(_ROW.pack(*piece) for piece in pieces)
    crc = crc32c(rows)
    for gap in _structure(pieces, end):
        crc = crc32c(read(*gap), crc)
    return rows + _FOOTER.pack(len(pieces), crc, _MAGIC)


def read(file: File) -> Contents | None:
    """The contents, by way of the index. None if the file has none, or it is out of date."""
    pieces = _pieces(file)
    if not pieces:
        return None
    following = iter(pieces[1:])

    def open_tensor(entry: header.Entry, dtype: DType, shape: Shape, size: int, crc: int) -> Tensor:
        own, found = [], 0
        while found < size and (piece := next(following, None)):
            own.append(piece)
            found += piece.size
        if found != size or (len(own) > 1 and not all(piece.deflated for piece in own)):
            raise damaged(file, f"its index does not fit the tensor {entry['name']!r}")
        if own and own[0].deflated:
            return _Chunked(file, own, entry["name"], dtype, shape, size, crc)
        return Stored(file, own[0].offset if own else 0, entry["name"], dtype, shape, size, crc)

    limits.check(file, "the size of the header", pieces[0].size, limits.HEADER_BYTES)
    text = bytes(file.read(*pieces[0][:2]))
    contents = header.decode(text, file, "h5", open_tensor, partial(find_block, file))
    limits.check(file, "the size of its tensors", contents.nbytes, 2000 * file.size)
    return contents


def find_block(file: File) -> tuple[File, int]:
    """The attachments end where the index starts, even if the index is out of date."""
    footer = file.peek(max(0, file.size - _FOOTER.size), _FOOTER.size)
    if len(footer) < _FOOTER.size or not footer.endswith(_MAGIC):
        raise damaged(file, "its graph or other attachments are cut off, perhaps by another tool")
    return file, file.size - _FOOTER.size - _FOOTER.unpack(footer)[0] * _ROW.size


def _pieces(file: File) -> list[Piece]:
    footer = file.peek(max(0, file.size - _FOOTER.size), _FOOTER.size)
    if len(footer) < _FOOTER.size or not footer.endswith(_MAGIC):
        return []
    count, expected, _ = _FOOTER.unpack(footer)
    end = file.size - _FOOTER.size - count * _ROW.size
    if end < 0 or count * _ROW.size > limits.HEADER_BYTES:
        return []
    rows = file.read(end, count * _ROW.size)
    pieces = list(map(Piece._make, _ROW.iter_unpack(rows)))
    if any(piece.offset + (piece.deflated or piece.size) > end for piece in pieces):
        return []
    crc = crc32c(rows)
    for gap in _structure(pieces, end):
        crc = crc32c(file.peek(*gap), crc)
    return pieces if crc == expected else []


def _structure(pieces: Sequence[Piece], end: int) -> Iterator[tuple[int, int]]:
    """The offset and size of all that lies between the pieces."""
    position = 0
    for offset, size, deflated in (*sorted(pieces), Piece(end, 0)):
        for start in range(position, offset, CHUNK_BYTES):
            yield start, min(CHUNK_BYTES, offset - start)
        position = max(position, offset + (deflated or size))


def shuffled(data: Bytes, itemsize: int) -> memoryview:
    """HDF5's shuffle filter: the first byte of every element, then the second, and so on."""
    return bytes_of(np.ascontiguousarray(np.frombuffer(data, "u1").reshape(-1, itemsize).T))


def _unshuffled(data: Bytes, itemsize: int) -> memoryview:
    planes = np.frombuffer(data, "u1").reshape(itemsize, -1)
    return bytes_of(np.stack(tuple(planes), axis=1) if len(data) > 4096 else planes.T.copy())


class _Chunked(Tensor):
    __slots__ = ("file", "name", "pieces")

    def __init__(
        self,
        file: File,
        pieces: list[Piece],
        name: str,
        dtype: DType,
        shape: Shape,
        nbytes: int,
        checksum: int,
    ) -> None:
        super().__init__(dtype, shape, nbytes, checksum)
        self.file, self.pieces, self.name = file, pieces, name

    def __str__(self) -> str:
        return f"{self.file}: tensor {self.name!r}"

    def announce(self) -> None:
        for piece in self.pieces:
            self.file.announce(piece.offset, piece.deflated)

    def chunks(self) -> Iterator[Bytes]:
        return checked(map(self._unpacked, self.pieces), self.checksum, self)

    def _unpacked(self, piece: Piece) -> Bytes:
        """One chunk's values, without the padding that a chunk at a dataset's edge has."""
        packed, itemsize = self.file.read(piece.offset, piece.deflated), self.dtype.on_disk.itemsize
        data = deflate.inflate(deflate.inflater(framed=True), packed, CHUNK_BYTES, self)
        if len(data) < piece.size or len(data) % itemsize or piece.size % itemsize:
            raise damaged(self, f"expected a chunk of {piece.size:,} bytes, found {len(data):,}")
        return _unshuffled(data, itemsize)[: piece.size]

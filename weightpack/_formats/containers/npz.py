"""Our `.npz` container: a ZIP file that `np.load` opens, with our header where ZIP does not look.

    member...  header  pointer  central directory  end record  pointer

A member is a local header, padded so that the data is aligned, then a `.npy` file. The second
pointer is the ZIP comment. Either copy will do, so one damaged byte can't pass the archive off as
a plain one. The pointer holds the size of the file, which shows when another tool has changed it.
"""

import re
import struct
from functools import partial
from typing import NamedTuple

from weightpack import names
from weightpack._core import deflate, limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import DType, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Tensor, crc32c, zip_crc32
from weightpack._formats import header
from weightpack._formats.foreign import npy
from weightpack._formats.payloads import (
    Stored,
    WriteOptions,
    ZipMember,
    Zipped,
    check_crc,
    payload_size,
)
from weightpack._storage import File, Location, Sink

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_END64_LOCATOR = struct.Struct("<4sIQI")
_MAX32, _MAX16 = 0xFFFFFFFF, 0xFFFF
_UTF8_NAMES, _DEFLATED = 0x800, 8
_TIME_AND_DATE = (0, 0x21)  # the start of 1980, so that no clock gets into the file
_MADE_BY_UNIX, _READABLE_FILE = 0x032D, 0o100644 << 16
_ALIGNMENT_FIELD = 0xD935


class Pointer(NamedTuple):
    header_offset: int
    header_size: int
    file_size: int
    frame_crc: int
    """The checksum of the frame: all that ZIP and NumPy put around the payloads."""

    def encode(self) -> bytes:
        return b"weightpack %020d %020d %020d %010d" % self

    @classmethod
    def before(cls, file: File, end: int) -> "Pointer | None":
        text = file.peek(max(0, end - _POINTER_SIZE), _POINTER_SIZE)
        match = re.fullmatch(rb"weightpack (\d{20}) (\d{20}) (\d{20}) (\d{10})", text)
        return cls(*map(int, match.groups())) if match else None


_POINTER_SIZE = len(Pointer(0, 0, 0, 0).encode())


def read(file: File, pointer: Pointer) -> Contents:
    limits.check(file, "the size of the header", pointer.header_size, limits.HEADER_BYTES)
    payloads: list[tuple[int, int]] = []

    def open_tensor(entry: header.Entry, dtype: DType, shape: Shape, size: int, crc: int) -> Tensor:
        name, offset, deflated = entry["name"], entry["offset"], entry.get("deflated")
        if deflated is None:
            payloads.append((offset, size))
            return Stored(file, offset, name, dtype, shape, size, crc)
        if type(deflated) is not int:
            raise damaged(file, f"expected a number as the deflated size of {name!r}")
        payloads.append((offset, deflated))
        inflated = len(npy.make_preamble(dtype, shape, size)) + size
        member = ZipMember(file, offset, deflated, inflated, deflated=True, crc32=None)
        return Zipped(member, name, dtype, shape, size, crc)

    data = bytes(file.read(pointer.header_offset, pointer.header_size))
    contents = header.decode(data, file, "npz", open_tensor)
    if (claimed := sum(size for _, size in payloads)) > file.size:
        raise damaged(file, f"its tensors claim {claimed:,} bytes, and it has {file.size:,}")
    contents.audits.append(partial(_check_frame, file, pointer, payloads))
    return contents


def _check_frame(file: File, pointer: Pointer, payloads: list[tuple[int, int]]) -> None:
    """Checks the ZIP and NumPy structure, which we skip but `np.load` depends on."""
    crc = position = 0
    for offset, size in (
        *payloads,
        (pointer.header_offset, pointer.header_size + _POINTER_SIZE),
        (file.size - _POINTER_SIZE, _POINTER_SIZE),
    ):
        for start in range(position, offset, CHUNK_BYTES):
            crc = crc32c(file.peek(start, min(CHUNK_BYTES, offset - start)), crc)
        position = offset + size
    check_crc(f"{file}: its ZIP structure", pointer.frame_crc, crc)


def write(contents: Contents, destination: Location, options: WriteOptions) -> None:
    keys = names.npz_keys(contents.tensors)
    contents.announce()
    with destination.commit_file(replace=options.overwrite, size=contents.nbytes) as sink:
        writer = _Writer(sink, options.compress)
        entries = []
        for name, tensor in contents.tensors.items():
            place, size = f"{keys[name]}.npy", payload_size(name, tensor)
            crc, offset = writer.add(place.encode(), tensor, size)
            entries.append(header.entry(contents, name, size, crc, place, offset))
            if options.compress:
                entries[-1]["deflated"] = sink.position - offset
        writer.finish(header.encode(contents, entries))


class _Writer:
    def __init__(self, sink: Sink, compress: bool) -> None:
        self._sink = sink
        self._method = _DEFLATED if compress else 0
        self._central = bytearray()
        self._count = 0
        self._frame_crc = 0

    def add(self, name: bytes, tensor: Tensor, size: int) -> tuple[int, int]:
        """Write a member. Returns the CRC32C of its payload, and the offset for our header."""
        sink, start = self._sink, self._sink.position
        preamble = npy.make_preamble(tensor.dtype, tensor.shape, size)
        size += len(preamble)
        large = size + (size >> 8 if self._method else 0) >= _MAX32
        if size <= CHUNK_BYTES and not self._method:  # no need to come back to the local header
            payload = tensor.payload()
            crc = crc32c(payload) if tensor.checksum is None else tensor.checksum
            zip_crc, stored = zip_crc32(payload, zip_crc32(preamble)), size
            local = self._local_header(name, start, zip_crc, stored, size, large)
            sink.write(local + preamble + payload)
        else:
            sink.reserve(room := len(self._local_header(name, start, 0, 0, size, large)))
            crc, zip_crc = self._stream(preamble, tensor)
            stored = sink.position - start - room
            local = self._local_header(name, start, zip_crc, stored, size, large)
            sink.fill(local)
        frame = local if self._method else local + preamble
        self._frame_crc = crc32c(frame, self._frame_crc)
        self._list(name, start, zip_crc, stored, size)
        return crc, start + len(frame)

    def finish(self, header_text: bytes) -> None:
        if not self._count:  # `np.load` goes by the first bytes, which have to look like ZIP
            self._sink.write(start_of_file := _END.pack(b"PK\5\6", *[0] * 7))
            self._frame_crc = crc32c(start_of_file)
        offset, count, size = self._sink.position, self._count, len(self._central)
        start = offset + len(header_text) + _POINTER_SIZE
        tail = self._central
        if count >= _MAX16 or start + size >= _MAX32:
            tail += _END64.pack(b"PK\6\6", 44, _MADE_BY_UNIX, 45, 0, 0, count, count, size, start)
            tail += _END64_LOCATOR.pack(b"PK\6\7", 0, start + size, 1)
        count, size = min(count, _MAX16), min(size, _MAX32)
        tail += _END.pack(b"PK\5\6", 0, 0, count, count, size, min(start, _MAX32), _POINTER_SIZE)
        file_size = start + len(tail) + _POINTER_SIZE
        pointer = Pointer(offset, len(header_text), file_size, crc32c(tail, self._frame_crc))
        for part in (header_text, pointer.encode(), tail, pointer.encode()):
            self._sink.write(part)

    def _stream(self, preamble: bytes, tensor: Tensor) -> tuple[int, int]:
        deflater = deflate.deflater() if self._method else None

        def emit(data: Bytes) -> None:
            self._sink.write(deflater.compress(data) if deflater else data)

        emit(preamble)
        crc, zip_crc = 0, zip_crc32(preamble)
        for chunk in tensor.chunks():
            zip_crc = zip_crc32(chunk, zip_crc)
            if tensor.checksum is None:
                crc = crc32c(chunk, crc)
            emit(chunk)
        if deflater:
            self._sink.write(deflater.flush())
        return crc if tensor.checksum is None else tensor.checksum, zip_crc

    def _local_header(
        self, name: bytes, start: int, crc: int, stored: int, size: int, large: bool
    ) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, size, stored) if large else b""
        if not self._method:
            padding = -(start + _LOCAL.size + len(name) + len(extra) + 6) % npy.ALIGNMENT
            extra += struct.pack("<3H", _ALIGNMENT_FIELD, 2 + padding, npy.ALIGNMENT)
            extra += bytes(padding)
        sizes = (_MAX32, _MAX32) if large else (stored, size)
        kind = (45 if large else 20, _UTF8_NAMES, self._method, *_TIME_AND_DATE)
        return _LOCAL.pack(b"PK\3\4", *kind, crc, *sizes, len(name), len(extra)) + name + extra

    def _list(self, name: bytes, start: int, crc: int, stored: int, size: int) -> None:
        extra = b""
        if max(start, stored, size) >= _MAX32:
            extra = struct.pack("<2H3Q", 1, 24, size, stored, start)
            start = stored = size = _MAX32
        kind = (_MADE_BY_UNIX, 45 if extra else 20, _UTF8_NAMES, self._method, *_TIME_AND_DATE)
        rest = (len(name), len(extra), 0, 0, 0, _READABLE_FILE, start)
        self._central += _CENTRAL.pack(b"PK\1\2", *kind, crc, stored, size, *rest) + name + extra
        self._count += 1

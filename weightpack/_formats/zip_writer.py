"""Streams tensors into the members of a ZIP file, each aligned so that it can be mapped."""

import struct

from weightpack._core import deflate
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Tensor, crc32c, zip_crc32
from weightpack._storage import Sink

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_END64_LOCATOR = struct.Struct("<4sIQI")
_MAX32, _MAX16 = 0xFFFFFFFF, 0xFFFF
_UTF8_NAMES, _DEFLATED = 0x800, 8
_TIME_AND_DATE = (0, 0x21)  # the start of 1980, so that no clock gets into the file
_MADE_BY_UNIX, _READABLE_FILE = 0x032D, 0o100644 << 16
_ALIGNMENT_FIELD, _ALIGNMENT = 0xD935, 64
EMPTY = _END.pack(b"PK\5\6", *[0] * 7)


class ZipWriter:
    def __init__(self, sink: Sink, compress: bool) -> None:
        self._sink = sink
        self._method = _DEFLATED if compress else 0
        self._central = bytearray()
        self._count = 0
        self.frame_crc = 0
        """The checksum of all that has been written around the payloads."""

    def add(self, name: bytes, preamble: bytes, tensor: Tensor, size: int) -> tuple[int, int]:
        """Write a member. Returns the CRC32C of its payload, and the offset for our header."""
        sink, start = self._sink, self._sink.position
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
        self.frame_crc = crc32c(frame, self.frame_crc)
        self._list(name, start, zip_crc, stored, size)
        return crc, start + len(frame)

    def directory(self, start: int, comment_size: int) -> bytearray:
        """The central directory and the end record, to be written at `start`."""
        count, size, tail = self._count, len(self._central), self._central
        if count >= _MAX16 or start + size >= _MAX32:
            tail += _END64.pack(b"PK\6\6", 44, _MADE_BY_UNIX, 45, 0, 0, count, count, size, start)
            tail += _END64_LOCATOR.pack(b"PK\6\7", 0, start + size, 1)
        count, size = min(count, _MAX16), min(size, _MAX32)
        tail += _END.pack(b"PK\5\6", 0, 0, count, count, size, min(start, _MAX32), comment_size)
        return tail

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
            padding = -(start + _LOCAL.size + len(name) + len(extra) + 6) % _ALIGNMENT
            extra += struct.pack("<3H", _ALIGNMENT_FIELD, 2 + padding, _ALIGNMENT)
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

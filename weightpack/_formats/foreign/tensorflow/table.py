"""The sorted table that is a V2 `.index` file, or a whole V1 checkpoint.

    data block...  metaindex block  index block  footer

A block is entries that share key prefixes, then restart points; after it come a compression byte
and a masked CRC32C. The index block points to each data block, and the footer to the index block.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

from weightpack._core import limits
from weightpack._core.errors import damaged
from weightpack._core.tensor import Bytes, crc32c
from weightpack._formats.foreign.tensorflow.wire import encode_varint, varint
from weightpack._formats.payloads import check_crc
from weightpack._storage import File

MAGIC = bytes.fromhex("57fb808b247547db")

_FOOTER_SIZE, _TRAILER_SIZE = 48, 5
_PLAIN, _SNAPPY = 0, 1
_MOST_SNAPPY_RATIO = 32
_BLOCK_BYTES = 256 << 10
_MASK = 0xA282EAD8


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + _MASK) & 0xFFFFFFFF


def unmask(masked: int) -> int:
    rotated = (masked - _MASK) & 0xFFFFFFFF
    return ((rotated >> 17) | (rotated << 15)) & 0xFFFFFFFF


def matches(file: File) -> bool:
    return file.size >= _FOOTER_SIZE and file.peek(file.size - len(MAGIC), len(MAGIC)) == MAGIC


class Table:
    def __init__(self, file: File) -> None:
        if not matches(file):
            raise damaged(file, "truncated: it does not end as a TensorFlow checkpoint does")
        self.file = file
        footer = file.peek(file.size - _FOOTER_SIZE, _FOOTER_SIZE)
        _, position = self._handle(footer, 0)
        index = list(self._entries(self._handle(footer, position)[0], file))
        self._last_keys = [key for key, _ in index]
        self._handles = [self._handle(value, 0)[0] for _, value in index]
        if sum(size for _, size in self._handles) > file.size:
            raise damaged(file, "its blocks overlap")
        self._recent: tuple[int, dict[bytes, memoryview]] = (-1, {})
        self._announced = -1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recent": (-1, {}), "_announced": -1}

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        """Everything in an index file, in order."""
        for offset, size in self._handles:
            self.file.announce(offset, size + _TRAILER_SIZE)
        previous, total = None, 0
        for handle in self._handles:
            for key, value in self._entries(handle, self.file):
                if previous is not None and key <= previous:
                    raise damaged(self.file, f"its keys are out of order at {key!r:.100}")
                previous, total = key, total + len(key) + len(value)
                yield key, value
            limits.check(self.file, "the size of the index", total, limits.HEADER_BYTES)

    def announce(self, key: bytes) -> None:
        number = bisect_left(self._last_keys, key)
        if number < len(self._handles) and number not in (self._announced, self._recent[0]):
            self._announced = number
            offset, size = self._handles[number]
            self.file.announce(offset, size + _TRAILER_SIZE)

    def get(self, key: bytes, where: object) -> memoryview:
        number = bisect_left(self._last_keys, key)
        recent_number, entries = self._recent
        if number != recent_number and number < len(self._handles):
            self._recent, entries = (-1, {}), {}  # let go of one large block before the next
            entries = dict(self._entries(self._handles[number], where))
            self._recent = (number, entries)
        if key not in entries:
            raise damaged(where, "the file lists it, but has no data for it")
        return entries[key]

    def _handle(self, data: Bytes, position: int) -> tuple[tuple[int, int], int]:
        offset, position = varint(data, position, self.file)
        size, position = varint(data, position, self.file)
        return (offset, size), position

    def _block(self, offset: int, size: int, where: object) -> memoryview:
        limits.check(where, "the size of a block", size, limits.MESSAGE_BYTES)
        stored = memoryview(self.file.read(offset, size + _TRAILER_SIZE))
        kind, masked = struct.unpack_from("<BI", stored, size)
        check_crc(where, unmask(masked), crc32c(stored[: size + 1]))
        if kind == _PLAIN:
            return stored[:size]
        if kind != _SNAPPY or varint(stored, 0, where)[0] > _MOST_SNAPPY_RATIO * size:
            raise damaged(where, "a block's compression is invalid")
        import cramjam

        try:
            return memoryview(cramjam.snappy.decompress_raw(bytes(stored[:size]))).cast("B")
        except cramjam.DecompressionError as error:
            raise damaged(where, f"a block's compression is invalid ({error})") from None

    def _entries(
        self, handle: tuple[int, int], where: object
    ) -> Iterator[tuple[bytes, memoryview]]:
        block = self._block(*handle, where)
        end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
        if end < 0:
            raise damaged(where, "a block is cut short")
        key, position, key_bytes = b"", 0, 0
        while position < end:
            shared, unshared, size = block[position : position + 3]
            if (shared | unshared | size) < 0x80:
                position += 3
            else:
                shared, position = varint(block, position, where)
                unshared, position = varint(block, position, where)
                size, position = varint(block, position, where)
            start = position + unshared
            key_bytes += shared + unshared
            if shared > len(key) or start + size > end or key_bytes > limits.HEADER_BYTES:
                raise damaged(where, "an entry does not fit in its block")
            key = key[:shared] + block[position:start]
            position = start + size
            yield key, block[start:position]


def encode(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
    """A table with no compression and no shared prefixes, which every TensorFlow reads."""
    table = bytearray()

    def add_block(items: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts = bytearray(), []
        for key, value in items:
            restarts.append(len(block))
            block += b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), _PLAIN)
        handle = encode_varint(len(table)) + encode_varint(len(block) - 1)
        table.extend(block + struct.pack("<I", mask(crc32c(block))))
        return handle

    index: list[tuple[bytes, bytes]] = []
    pending: list[tuple[bytes, bytes]] = []
    size = 0
    for key, value in sorted(entries):
        pending.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES:
            index.append((key, add_block(pending)))
            pending, size = [], 0
    if pending:
        index.append((pending[-1][0], add_block(pending)))
    handles = add_block([]) + add_block(index)
    return bytes(table) + handles.ljust(_FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC

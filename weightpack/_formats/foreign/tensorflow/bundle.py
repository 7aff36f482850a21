"""V2 checkpoints: a table `PREFIX.index` of entries that point into `PREFIX.data-N-of-M`.

Numbers are stored raw. Strings are a varint length for each, a checksum of those, then the
contents. Variants are a length, a message and a checksum for each, and we hold those messages
as strings. The entry of a sliced variable lists its pieces, which have entries of their own.
"""

import math
import re
import struct
from functools import partial
from typing import Any

import numpy as np

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import (
    NewerFormatError,
    NotFoundError,
    UnsupportedError,
    WeightpackError,
    damaged,
)
from weightpack._core.tensor import Computed, Derived, Tensor, crc32c, split_strings
from weightpack._dialects.objects import VARIANT
from weightpack._formats import diagnosis
from weightpack._formats.foreign.tensorflow import (
    graph_files,
    messages,
    object_graph,
    record,
    slices,
    wire,
)
from weightpack._formats.foreign.tensorflow.table import Table, mask, unmask
from weightpack._formats.payloads import BigEndian, Stored, check_crc, check_within_files
from weightpack._storage import File, Location

DATA_FILE = re.compile(r"(?P<prefix>.+)\.data-\d{5}-of-\d{5}")
VERSION = 1

_MOST_HELD_SHARDS = 128
_MOST_TRIES = 10


def data_file(prefix: Location, shard: int, shards: int) -> Location:
    return prefix.plus(f".data-{shard:05}-of-{shards:05}")


def data_files(prefix: Location) -> list[Location]:
    return [prefix.sibling(match[0]) for match in prefix.parts(DATA_FILE)]


def read(prefix: Location) -> Contents:
    """Reads a checkpoint, and tries again if its index was replaced while the data was opened."""
    for _ in range(_MOST_TRIES):
        index = prefix.plus(".index").open()
        try:
            contents = _read(prefix, index)
        except WeightpackError:
            if index.is_current():
                raise
        else:
            if index.is_current():
                return contents
    raise index.changed()


def _read(prefix: Location, index: File) -> Contents:
    diagnosis.refuse_placeholder(index)
    entries = dict(Table(index).items())
    limits.check(index, "the number of tensors", len(entries) - 1, limits.TENSORS)
    if b"" not in entries:
        raise damaged(index, "it has no header")
    bundle = _Bundle(prefix, index, entries)
    tensors = {
        messages.text(key): bundle.tensor(key)
        for key in entries
        if key[:1] not in (b"", b"\0")  # the header, and pieces of sliced variables
    }
    check_within_files(bundle.stored)
    contents = Contents(
        tensors,
        {name: VARIANT for name, tensor in tensors.items() if isinstance(tensor, _Variants)},
        format="TensorFlow checkpoint",
        layout="tf",
        has_checksums=True,
        is_tf_checkpoint=True,
    )
    if bundle.header.weightpack:
        record.apply(bundle.header.weightpack, contents, index)
    may_share = not contents.has_record and object_graph.KEY not in tensors
    contents.graph = partial(graph_files.of_checkpoint, prefix, may_share)
    return contents


class _Bundle:
    def __init__(self, prefix: Location, index: File, entries: dict[bytes, memoryview]) -> None:
        self._prefix, self._index, self._entries = prefix, index, entries
        self.header = messages.parse("BundleHeader", entries[b""], index)
        self._big_endian = self.header.endianness == 1
        self._shards: dict[int, File] = {}
        self.stored: dict[str, Stored] = {}
        if self.header.version.min_consumer > VERSION:
            raise NewerFormatError(
                f"{index} needs a reader of version {self.header.version.min_consumer}, "
                f"and ours is of version {VERSION}. Upgrade weightpack."
            )

    def tensor(self, key: bytes) -> Tensor:
        name = messages.text(key)
        entry = messages.parse("BundleEntry", self._entries[key], self._index)
        dtype = messages.dtype_of(entry.dtype, self._index, name)
        shape = messages.shape_of(entry.shape, self._index, name)
        if entry.dtype == messages.VARIANT and not entry.slices:
            return self._whole(name, entry, STRING, shape)
        if dtype is None:
            raise UnsupportedError(
                f"{self._index}: expected values in tensor {name!r}, found handles, which only "
                "TensorFlow can read. Save the checkpoint without it."
            )
        if not entry.slices:
            return self._whole(name, entry, dtype, shape)
        where = f"{self._index}: tensor {name!r}"
        pieces = []
        for box in (slices.box(key, shape, piece, where) for piece in entry.slices):
            if box.key not in self._entries:
                raise damaged(where, f"its slice at {box.start} is missing")
            piece = messages.parse("BundleEntry", self._entries[box.key], where)
            pieces.append((box, self._whole(name, piece, dtype, box.shape)))
        return slices.join(dtype, shape, pieces, where)

    def _whole(self, name: str, entry: Any, dtype: DType, shape: Shape) -> Tensor:
        file, offset, size = self._shard(entry.shard_id), entry.offset, entry.size
        crc = unmask(entry.crc32c)
        stored = Stored(file, offset, name, dtype, shape, size, None if dtype is STRING else crc)
        least = math.prod(shape) * dtype.itemsize
        is_variant = entry.dtype == messages.VARIANT
        if offset < 0 or (
            size < least + 4 * (not is_variant) if dtype is STRING else size != least
        ):
            raise damaged(stored, f"expected {least:,} bytes for shape {shape}, found {size:,}")
        if name not in self.stored or stored.end > file.size:
            self.stored[name] = stored
        if is_variant:
            return _Variants(stored, crc)
        if dtype is STRING:
            return _Strings(stored, crc, ">" if self._big_endian else "<")
        return BigEndian(stored) if self._big_endian else stored

    def _shard(self, number: int) -> File:
        if number not in self._shards:
            count = self.header.num_shards
            location = data_file(self._prefix, number, count)
            try:
                file = location.open(hold=count <= _MOST_HELD_SHARDS)
            except NotFoundError:
                raise NotFoundError(
                    f"{location} is missing. A checkpoint is its .index file and every one of its "
                    ".data files: copy or download them all into one folder."
                ) from None
            diagnosis.refuse_lfs_pointer(file)
            self._shards[number] = file
        return self._shards[number]


class _Strings(Derived, Computed):
    __slots__ = ("byte_order", "crc")

    def __init__(self, stored: Stored, crc: int, byte_order: str) -> None:
        super().__init__(stored, nbytes=stored.nbytes - 4 + 7 * math.prod(stored.shape))
        self.crc, self.byte_order = crc, byte_order

    def compute(self) -> Array:
        stored, data = self.source, self.source.payload()
        lengths, size = wire.varints(data, stored, math.prod(self.shape))
        lengths_crc = crc32c(lengths.astype(f"{self.byte_order}u4").tobytes())
        check_crc(stored, self.crc, crc32c(memoryview(data)[size:], lengths_crc))
        return split_strings(data[size + 4 :], lengths, self.shape, stored)


class _Variants(Derived, Computed):
    __slots__ = ("crc",)

    def __init__(self, stored: Stored, crc: int) -> None:
        super().__init__(stored, nbytes=stored.nbytes + 3 * math.prod(stored.shape))
        self.crc = crc

    def compute(self) -> Array:
        stored, data = self.source, self.source.payload()
        items, position = [], 0
        for _ in range(math.prod(self.shape)):
            size, start = wire.varint(data, position, stored)
            items.append(bytes(data[start : start + size]))
            position = start + size + 4
        encoded, crc = encode_variants(items)
        check_crc(stored, self.crc, crc)
        if encoded != data:
            raise damaged(stored, "the checksum of one of its items is wrong")
        return np.array(items, object).reshape(self.shape)


def encode_variants(items: list[bytes]) -> tuple[bytes, int]:
    """The stored form of a variant tensor, and its checksum."""
    parts, crc = [], 0
    for item in items:
        crc = crc32c(item, crc32c(struct.pack("<Q", len(item)), crc))
        parts += [wire.encode_varint(len(item)), item, struct.pack("<I", mask(crc))]
        crc = crc32c(parts[-1], crc)
    return b"".join(parts), crc


def encode_strings(strings: list[bytes]) -> tuple[bytes, int]:
    """The stored form of a string tensor, and its checksum."""
    lengths = list(map(len, strings))
    lengths_crc = crc32c(np.array(lengths, "<u4").tobytes())
    rest = struct.pack("<I", mask(lengths_crc)) + b"".join(strings)
    return b"".join(map(wire.encode_varint, lengths)) + rest, crc32c(rest, lengths_crc)

"""Our HDF5 container: a dataset for each tensor, and one more that holds the header.

The root's attribute `weightpack` names the header's dataset. To write, we let the HDF5 library
lay out an empty file in memory, then stream that structure out with the payloads in its holes.
That is as fast as a copy, needs no seeking, and leaves no disk error for the library to meet.
"""

import io
import math
import threading
from collections.abc import Iterator
from functools import cache, partial
from typing import IO, Any

import numpy as np

from weightpack import names
from weightpack._core import deflate, forks, limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import warn
from weightpack._core.tensor import CHUNK_BYTES, Cursor, Tensor, crc32c, slabs
from weightpack._formats import header
from weightpack._formats.attachments import Block
from weightpack._formats.containers import h5_index
from weightpack._formats.containers.h5_index import Piece
from weightpack._formats.containers.h5_streams import GuardedFile, SparseFile
from weightpack._formats.foreign import plain_hdf5
from weightpack._formats.foreign.tensorflow import graph_packing
from weightpack._formats.payloads import Stored, WriteOptions, payload_size, pour
from weightpack._storage import File, Location, Sink

ATTRIBUTE = "weightpack"

_STRUCTURE_BYTES = 384  # about what HDF5 spends on a dataset


def read(root: Any, file: File, datasets: dict[str, Tensor]) -> Contents:
    holder = datasets.pop(plain_hdf5.text(root.attrs[ATTRIBUTE]), None)
    declared = sum(tensor.nbytes for tensor in datasets.values())
    limits.check(file, "the size of its tensors", declared, 2000 * file.size)
    unclaimed, changed = set(datasets), holder is None

    def open_tensor(entry: header.Entry, dtype: DType, shape: Shape, size: int, crc: int) -> Tensor:
        nonlocal changed
        found = datasets.get(entry["place"])
        unclaimed.discard(entry["place"])
        fits = found and (found.shape, found.nbytes) == (_stored_shape(dtype, shape, size), size)
        changed = changed or not fits
        if isinstance(found, Stored):
            return Stored(file, found.offset, entry["name"], dtype, shape, size, crc)
        return plain_hdf5.Dataset(file, entry["place"], dtype, shape, size, crc)

    if holder is not None:
        limits.check(file, "the size of the header", holder.nbytes, limits.HEADER_BYTES)
        find_block = partial(h5_index.find_block, file)
        contents = header.decode(holder.payload(), file, "h5", open_tensor, find_block)
        if not changed and not unclaimed:
            return contents
    warn(f"{file} was changed by another tool, so it opens as a plain HDF5 file.")
    return Contents(datasets, format="plain h5")


def write(contents: Contents, destination: Location, options: WriteOptions) -> None:
    plan = _Plan(*graph_packing.set_aside(contents))
    with destination.commit_file(replace=options.overwrite, size=contents.nbytes) as sink:
        (_write_compressed if options.compress else _write_contiguous)(plan, sink)


class _Plan:
    def __init__(self, contents: Contents, block: Block) -> None:
        self.contents, self.block = contents, block
        self.paths = names.hdf5_paths(contents.tensors)
        self.sizes = {name: payload_size(name, tensor) for name, tensor in contents.tensors.items()}
        self.offsets = dict.fromkeys(contents.tensors, 0)
        self.checksums = dict.fromkeys(contents.tensors, 0)
        at_root = {path.partition("/")[0] for path in self.paths.values()}
        self.header_path = ".weightpack"
        while self.header_path in at_root:
            self.header_path += "_"

    def datasets(self) -> Iterator[tuple[str, Tensor, Shape]]:
        for name, tensor in self.contents.tensors.items():
            yield name, tensor, _stored_shape(tensor.dtype, tensor.shape, self.sizes[name])

    def header(self) -> bytes:
        entries = [
            header.entry(self.contents, name, size, self.checksums[name], self.paths[name], offset)
            for (name, size), offset in zip(self.sizes.items(), self.offsets.values(), strict=True)
        ]
        return header.encode(self.contents, entries, self.block.entries)


class _Builder:
    """Makes datasets through h5py's low level, which is several times as fast as its high one."""

    def __init__(self, stream: io.RawIOBase, plan: _Plan) -> None:
        import h5py

        self._h5py = h5py
        # With the structure all in one place, a remote file is listed in a few requests.
        room = 2048 + sum(_STRUCTURE_BYTES + len(path) for path in plan.paths.values())
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stream)
        access.set_meta_block_size(room)
        # The first file version with checksums on all of its structure.
        access.set_libver_bounds(h5py.h5f.LIBVER_V110, h5py.h5f.LIBVER_V110)
        creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
        creation.set_obj_track_times(False)
        name = repr(stream).encode()  # only to tell open files apart
        self.root = h5py.File(h5py.h5f.create(name, fcpl=creation, fapl=access))
        self.root.attrs[ATTRIBUTE] = np.bytes_(plan.header_path)
        self._groups = {""}
        self._types: dict[np.dtype[Any], Any] = {}
        self._utf8 = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        self._utf8.set_char_encoding(h5py.h5t.CSET_UTF8)
        self._timeless = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
        self._timeless.set_obj_track_times(False)
        self._hollow = self._creation()
        self._hollow.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._hollow.set_fill_time(h5py.h5d.FILL_TIME_NEVER)

    def allocate(self, path: str, dtype: np.dtype[Any], shape: Shape) -> int:
        """Make room for a dataset, and return its offset."""
        return self._create(path, dtype, shape, self._hollow).get_offset() or 0

    def chunked(self, path: str, dtype: np.dtype[Any], shape: Shape, chunk: Shape) -> Any:
        creation = self._creation()
        creation.set_chunk(chunk)
        creation.set_shuffle()
        creation.set_deflate(deflate.LEVEL)
        return self._create(path, dtype, shape, creation)

    def contiguous(self, path: str, array: Array) -> list[Piece]:
        dataset = self._create(path, array.dtype, array.shape, self._creation())
        if not array.size:
            return []
        self._h5py.Dataset(dataset)[...] = array
        return [Piece(dataset.get_offset(), array.nbytes)]

    def _creation(self) -> Any:
        creation = self._h5py.h5p.create(self._h5py.h5p.DATASET_CREATE)
        creation.set_obj_track_times(False)
        return creation

    def _create(self, path: str, dtype: np.dtype[Any], shape: Shape, creation: Any) -> Any:
        h5py = self._h5py
        if dtype not in self._types:
            self._types[dtype] = h5py.h5t.py_create(dtype, logical=True)
        self._make_group(path.rpartition("/")[0])
        space = h5py.h5s.create_simple(shape)
        kind = self._types[dtype]
        return h5py.h5d.create(self.root.id, path.encode(), kind, space, creation, self._utf8)

    def _make_group(self, path: str) -> None:
        if path not in self._groups:
            self._make_group(path.rpartition("/")[0])
            self._h5py.h5g.create(self.root.id, path.encode(), self._utf8, self._timeless)
            self._groups.add(path)


@cache
def fork_guard() -> "threading.RLock":
    """A lock that `fork` waits for. A child that inherits an open HDF5 file crashes as it exits."""
    import h5py  # noqa: F401 (first, so that a fork takes this lock before h5py's own)

    return forks.delaying_lock()


def _write_contiguous(plan: _Plan, sink: Sink) -> None:
    frame = SparseFile()
    with fork_guard(), (builder := _Builder(frame, plan)).root:
        for name, tensor, shape in plan.datasets():
            plan.offsets[name] = builder.allocate(plan.paths[name], tensor.dtype.on_disk, shape)
        header_size = len(plan.header())
        header_offset = builder.allocate(plan.header_path, np.dtype("u1"), (header_size,))
    # No tensor has an empty name, so that can stand for the header.
    holes = sorted([*plan.offsets.items(), ("", header_offset)], key=lambda hole: hole[1])
    for name in filter(None, dict(holes)):
        plan.contents.tensors[name].announce()
    for name, offset in holes:
        frame.copy_to(sink, offset)
        if name:
            plan.checksums[name] = pour(plan.contents.tensors[name], sink)
        else:
            sink.reserve(header_size)
    sink.fill(plan.header())
    frame.copy_to(sink, frame.size)
    pieces = [Piece(plan.offsets[name], size) for name, size in plan.sizes.items() if size]
    _finish(plan, sink, [Piece(header_offset, header_size), *pieces], frame)


def _finish(plan: _Plan, sink: Sink, pieces: list[Piece], stream: IO[bytes] | io.RawIOBase) -> None:
    """Writes what follows the HDF5 data, where the library does not look."""

    def read_at(offset: int, size: int) -> bytes:
        stream.seek(offset)
        return stream.read(size) or b""

    if plan.block.data:
        pieces = [*pieces, Piece(sink.position, len(plan.block.data))]
        sink.write(plan.block.data)
    sink.write(h5_index.encode(pieces, read_at, sink.position))


def _write_compressed(plan: _Plan, sink: Sink) -> None:
    plan.contents.announce()
    with sink.scratch() as scratch:
        guarded, pieces = GuardedFile(scratch), []
        builder = _Builder(guarded, plan)
        with builder.root:
            for name, tensor, shape in plan.datasets():
                found, crc = _compress(builder, plan.paths[name], tensor, shape, guarded)
                plan.checksums[name] = crc
                pieces += found
            pieces[:0] = builder.contiguous(plan.header_path, np.frombuffer(plan.header(), "u1"))
        guarded.raise_failure()
        scratch.seek(0)
        while data := scratch.read(CHUNK_BYTES):
            sink.write(data)
        _finish(plan, sink, pieces, scratch)


def _compress(
    builder: _Builder, path: str, tensor: Tensor, shape: Shape, out: GuardedFile
) -> tuple[list[Piece], int]:
    """Writes one compressed dataset, and gives its pieces and its checksum.

    We run HDF5's filters ourselves, which is faster.
    """
    dtype = tensor.dtype.on_disk
    if math.prod(shape) <= 1:
        payload = tensor.payload()
        array = np.frombuffer(payload, dtype).reshape(shape)
        return builder.contiguous(path, array), crc32c(payload)
    whole, cursor, crc = np.broadcast_to(0, shape), Cursor(tensor), 0
    indexes = list(slabs(shape, CHUNK_BYTES // dtype.itemsize))
    chunk = whole[indexes[0]]
    dataset, pieces = builder.chunked(path, dtype, shape, chunk.shape), []
    for index in indexes:
        data = cursor.take(whole[index].size * dtype.itemsize)
        crc, deflater = crc32c(data, crc), deflate.deflater(framed=True)
        padded = data.ljust(chunk.size * dtype.itemsize, b"\0")
        packed = deflater.compress(h5_index.shuffled(padded, dtype.itemsize)) + deflater.flush()
        corner = (*(part.start for part in index), *[0] * (len(shape) - len(index)))
        dataset.write_direct_chunk(corner, packed)
        out.raise_failure()
        offset = dataset.get_chunk_info_by_coord(corner).byte_offset
        pieces.append(Piece(offset, len(data), len(packed)))
    cursor.finish()
    return pieces, crc


def _stored_shape(dtype: DType, shape: Shape, size: int) -> Shape:
    return (size,) if dtype is STRING else shape

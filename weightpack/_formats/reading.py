"""Tells a file's format by its content, and reads it."""

from collections.abc import Callable
from typing import NamedTuple

from weightpack._core.contents import Contents
from weightpack._core.errors import warn
from weightpack._formats import diagnosis, h5, hdf5, npy, npz, safetensors, shards, zips
from weightpack._formats.keras import legacy, package, store
from weightpack._formats.tensorflow import graph, object_graph, table, v1
from weightpack._roles import naming
from weightpack._storage import File

HEAD_BYTES = 4096


class Reader(NamedTuple):
    matches: Callable[[File, bytes], bool]
    """Given the file and its first bytes."""
    read: Callable[[File], Contents]


def _read_zip(file: File) -> Contents:
    pointer = npz.Pointer.before(file, file.size)
    if pointer and pointer.file_size == file.size:
        return npz.read(file, pointer)
    members, directory_offset = zips.listing(file)
    spare = npz.Pointer.before(file, directory_offset)
    if spare and spare.file_size == file.size:
        return npz.read(file, spare)
    if package.WEIGHTS in members:
        return package.read_zip(file, members)
    if members and not any(m.head(6, file) == npy.MAGIC for m in members.values()):
        raise diagnosis.unknown_zip(file, list(members))
    if pointer or spare:
        warn(f"{file} was changed by another tool, so it opens as a plain npz.")
    return zips.read_npz(file, members)


def _read_hdf5(file: File) -> Contents:
    region = hdf5.Region(file, 0, file.size)
    with region.opened() as root:
        tensors = hdf5.scan(root, region)
        if h5.ATTRIBUTE in root.attrs:
            return h5.read(root, region, tensors)
        if legacy.matches(root):
            return legacy.read(root, tensors, file)
        if store.matches(root, tensors):
            return store.describe(tensors, store.layer_names(root, tensors))
    return Contents(tensors, format="plain h5")


READERS = (
    Reader(lambda file, head: head.startswith(zips.MAGICS), _read_zip),
    Reader(lambda file, head: head.startswith(npy.MAGIC), npy.read),
    Reader(lambda file, head: safetensors.matches(head), safetensors.read),
    Reader(lambda file, head: head.startswith(hdf5.MAGIC), _read_hdf5),
    Reader(lambda file, head: table.matches(file), v1.read),
    Reader(lambda file, head: graph.matches(head), graph.read),
    Reader(lambda file, head: shards.matches(head), shards.read),
    Reader(lambda file, head: hdf5.follows_user_block(head), _read_hdf5),
)


def reader_for(file: File) -> Reader | None:
    head = file.peek(0, HEAD_BYTES)
    return next((reader for reader in READERS if head and reader.matches(file, head)), None)


def read_file(file: File) -> Contents:
    diagnosis.refuse_placeholder(file)
    reader = reader_for(file)
    if reader is None:
        raise diagnosis.unknown(file, file.peek(0, HEAD_BYTES))
    return reader.read(file)


def add_roles(contents: Contents) -> None:
    """For tensors that no header or Keras file has described."""
    if object_graph.KEY not in contents.notes:
        object_graph.annotate(contents)
    naming.infer(contents)

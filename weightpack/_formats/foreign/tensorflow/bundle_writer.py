"""Writes V2 checkpoints, in one shard and with no slices."""

from typing import Any

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING
from weightpack._core.errors import UnsupportedError, UsageError, some
from weightpack._dialects.objects import VARIANT
from weightpack._formats.foreign.tensorflow import (
    bundle,
    graph_files,
    graph_repair,
    messages,
    meta_writer,
    record,
    state_file,
    table,
    v1,
)
from weightpack._formats.payloads import WriteOptions, payload_size, pour
from weightpack._storage import Location, Sink

_Entries = list[tuple[bytes, bytes]]


def write(contents: Contents, prefix: Location, options: WriteOptions) -> None:
    """Writes the checkpoint and updates the state file. The caller must hold `prefix`'s lock."""
    _check_storable(contents, prefix)
    index, data = prefix.plus(".index"), bundle.data_file(prefix, 0, 1)
    # A reader takes a file at the prefix itself, such as a V1 checkpoint, before an index.
    rivals = [prefix] if prefix.is_file() else []
    rivals += [prefix.sibling(match[0]) for match in prefix.parts(v1.SHARD)]
    meta = prefix.plus(graph_files.META)
    taken = [index] if index.is_file() else rivals or [meta] * meta.is_file()
    if taken and not options.overwrite:
        raise taken[0].already_exists()
    state = state_file.StateFile.in_folder(prefix.parent)
    contents = graph_repair.with_true_graph(contents, prefix)
    graph = meta_writer.encode(contents)
    # A checkpoint with a record is never taken to share the graph of others in its folder.
    would_share = graph is None and graph_files.shared_by_run(prefix) is not None
    facts = record.encode(contents, prefix.name, is_needed=would_share)
    earlier = rivals + bundle.data_files(prefix)
    if index.is_file() and data.is_file():
        _replace(contents, facts, prefix, earlier)
    else:
        _commit(contents, facts, prefix, earlier, 1, options.overwrite)
    if meta.is_file():  # first, so that a failure can't leave the graph of other tensors
        meta.remove()
    if graph is not None:
        with meta.replacing([index]).commit_file(replace=True) as sink:
            for piece in graph:
                sink.write(piece)
    for file in earlier:
        if file.name != data.name:
            file.remove()
    if state.is_continued_by(prefix.name, may_go_back=contents.format == "memory"):
        state.add(prefix.name)


def _commit(
    contents: Contents,
    facts: bytes | None,
    prefix: Location,
    earlier: list[Location],
    shards: int,
    replace: bool,
) -> _Entries:
    """Write the data as the first of `shards`, then the index, which is the commit point."""
    data = bundle.data_file(prefix, 0, shards).replacing(earlier)
    index = prefix.plus(".index").replacing(earlier)
    contents.announce()
    entries: _Entries = []
    text = None
    try:
        with data.commit_file(replace=replace, size=contents.nbytes) as sink:
            entries = [_write_tensor(name, contents, sink) for name in contents.tensors]
            text = _index(entries, facts, shards)
            limits.check(index, "the size of the index", len(text), limits.HEADER_BYTES)
        with index.commit_file(replace=replace) as sink:
            sink.write(text)
    except FileExistsError:
        raise
    except BaseException:
        if text is not None and not (index.is_file() and index.read_whole() == text):
            data.remove()
        raise
    return entries


def _replace(
    contents: Contents, facts: bytes | None, prefix: Location, earlier: list[Location]
) -> None:
    """Replaces a checkpoint by way of an interim data file, since two renames are not atomic.

    An index may claim more shards than its entries use, and the count is part of the data file's
    name. After each step here the index and the file that it names are one whole checkpoint.
    """
    shards = 2
    while bundle.data_file(prefix, 0, shards).is_file():
        shards += 1
    entries = _commit(contents, facts, prefix, earlier, shards, replace=True)
    interim = bundle.data_file(prefix, 0, shards)
    interim.duplicate(bundle.data_file(prefix, 0, 1))
    with prefix.plus(".index").commit_file(replace=True) as sink:
        sink.write(_index(entries, facts, 1))
    interim.remove()


def _write_tensor(name: str, contents: Contents, sink: Sink) -> tuple[bytes, bytes]:
    tensor, offset = contents.tensors[name], sink.position
    is_variant = tensor.dtype is STRING and contents.note(name).kind == VARIANT.kind
    if tensor.dtype is STRING:
        payload_size(name, tensor)
        encode = bundle.encode_variants if is_variant else bundle.encode_strings
        data, crc = encode(tensor.read().ravel().tolist())
        sink.write(data)
    else:
        crc = pour(tensor, sink)
    entry: Any = messages.new(
        "BundleEntry",
        dtype=messages.VARIANT if is_variant else messages.DTYPE_NUMBERS[tensor.dtype],
        shape={"dim": [{"size": size} for size in tensor.shape]},
        offset=offset,
        size=sink.position - offset,
        crc32c=table.mask(crc),
    )
    return name.encode(errors="surrogateescape"), entry.SerializeToString()


def _index(entries: _Entries, facts: bytes | None, shards: int) -> bytes:
    header = messages.new(
        "BundleHeader", num_shards=shards, version={"producer": bundle.VERSION}, weightpack=facts
    )
    return table.encode([(b"", header.SerializeToString()), *entries])


def _check_storable(contents: Contents, prefix: Location) -> None:
    if prefix.name == state_file.NAME:
        raise UsageError(f"{prefix} is the name of TensorFlow's state file. Choose another.")
    unfit = [
        name
        for name, tensor in contents.tensors.items()
        if not _is_key(name) or tensor.dtype not in messages.DTYPE_NUMBERS
    ]
    if unfit:
        raise UnsupportedError(
            f"{prefix}: a TensorFlow checkpoint can't hold the dtype or the name of {some(unfit)}. "
            "Cast or rename them, or use --exclude."
        )


def _is_key(name: str) -> bool:
    """Whether the name can be stored as a key and read back the same."""
    try:
        return name[0] != "\0" and messages.text(name.encode(errors="surrogateescape")) == name
    except UnicodeError:
        return False

"""V1 checkpoints: one table, or one for each shard, whose values are protobuf messages.

The entry under the empty key lists the tensors and their slices. Each slice, even of a tensor that
is all in one piece, is an entry that holds a TensorProto.
"""

import re
from collections.abc import Iterator
from functools import partial

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, DType, Shape
from weightpack._core.errors import NotFoundError, UnsupportedError, damaged
from weightpack._core.tensor import Bytes, Tensor
from weightpack._formats import diagnosis
from weightpack._formats.foreign.tensorflow import graph_files, messages, slices, tensor_proto, wire
from weightpack._formats.foreign.tensorflow.table import Table
from weightpack._storage import File, Location

SHARD = re.compile(r"(?P<prefix>.+)(?<!\.data)-(\d{5}|\?{5})-of-(?P<count>\d{5})")

_SAVED_SLICE, _TENSOR_PROTO = 2, 3
_MOST_VALUES_PER_BYTE = 32  # what Snappy can do


class _Slice(Tensor):
    __slots__ = ("key", "name", "table")

    def __init__(self, table: Table, key: bytes, name: str, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self.table, self.key, self.name = table, key, name

    def __str__(self) -> str:
        return f"{self.table.file}: tensor {self.name!r}"

    def announce(self) -> None:
        self.table.announce(self.key)

    def chunks(self) -> Iterator[Bytes]:
        saved = wire.one(self.table.get(self.key, self), _SAVED_SLICE, self)
        proto = wire.one(saved, _TENSOR_PROTO, self)
        return tensor_proto.chunks(proto, self.dtype, self.shape, self, repeat_last=False)

    def payload_size(self) -> int:
        return sum(map(len, self.chunks())) if self.dtype is STRING else self.nbytes


def read(file: File) -> Contents:
    return _read_tables([file], file.location)


def read_shards(prefix: Location, count: int) -> Contents:
    files = []
    for number in range(count):
        location = prefix.plus(f"-{number:05}-of-{count:05}")
        if not location.is_file():
            raise NotFoundError(
                f"{location} is missing. This checkpoint has {count} shards: "
                "copy or download them all into one folder."
            )
        files.append(location.open())
        diagnosis.refuse_placeholder(files[-1])
    return _read_tables(files, prefix)


def _read_tables(files: list[File], origin: Location) -> Contents:
    kinds: dict[str, tuple[DType, Shape]] = {}
    pieces: dict[str, list[tuple[slices.Box, Tensor]]] = {}
    for file in files:
        table = Table(file)
        saved = messages.parse("SavedSlices", table.get(b"", file), file)
        if not saved.HasField("meta"):
            raise UnsupportedError(
                f"{file} seems to be the index of a TensorFlow checkpoint, under another name. "
                "Name it PREFIX.index, put it beside PREFIX.data-00000-of-00001, and give its path."
            )
        for meta in saved.meta.tensor:
            name = messages.text(meta.name)
            dtype = messages.dtype_of(meta.type, file, name)
            shape = messages.shape_of(meta.shape, file, name)
            if dtype is None or kinds.setdefault(name, (dtype, shape)) != (dtype, shape):
                raise damaged(file, f"tensor {name!r} has no single dtype and shape")
            boxes = [
                slices.box(meta.name, shape, s, f"{file}: tensor {name!r}") for s in meta.slice
            ]
            pieces.setdefault(name, []).extend(
                (box, _Slice(table, box.key, name, dtype, box.shape)) for box in boxes
            )
    tensors = {
        name: slices.join(*kinds[name], pieces[name], f"{origin}: tensor {name!r}")
        for name in sorted(kinds)
    }
    count = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in tensors.values())
    most = _MOST_VALUES_PER_BYTE * sum(file.size for file in files)
    limits.check(origin, "the number of values that it claims to hold", count, most)
    return Contents(
        tensors,
        format="TensorFlow V1 checkpoint",
        layout="tf",
        graph=partial(graph_files.of_checkpoint, origin),
        has_checksums=True,
        is_tf_checkpoint=True,
    )

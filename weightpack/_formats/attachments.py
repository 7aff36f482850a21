"""What an archive holds beside its tensors: the graph, and variant tensors.

They lie one after another in a block that only our header points to. Each container says where
that block ends.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, get_args

from weightpack._core import deflate, limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Shape
from weightpack._core.errors import DamagedError, damaged
from weightpack._core.graphs import CarriedGraph, GraphForm
from weightpack._core.tensor import Bytes, Tensor, crc32c
from weightpack._formats.payloads import check_crc
from weightpack._storage import File

Entry = dict[str, Any]
FindBlock = Callable[[], tuple[File, int]]
"""Gives the file that has the block, and where the block ends in it."""


class Block(NamedTuple):
    entries: tuple[Entry, ...] = ()
    data: Bytes = b""


def ending_at(file: File, end: int) -> FindBlock:
    return partial(_given, file, end)


def _given(file: File, end: int) -> tuple[File, int]:
    return file, end


def measures(data: Bytes) -> Entry:
    return {"nbytes": len(data), "crc32c": f"{crc32c(data):08x}"}


class _Part(NamedTuple):
    find_block: FindBlock
    from_end: int
    size: int
    crc: int
    where: str

    def read(self) -> bytes:
        file, end = self.find_block()
        if not self.from_end <= end <= file.size:
            raise damaged(self.where, f"expected {self.from_end:,} bytes, found {end:,}")
        data = bytes(file.read(end - self.from_end, self.size))
        check_crc(self.where, self.crc, crc32c(data))
        return data

    def inflated(self, size: int) -> bytes:
        limits.check(self.where, "its size", size, limits.MESSAGE_BYTES)
        limits.check_expansion(self.where, size, self.size)
        data = deflate.inflate(deflate.inflater(), self.read(), size + 1, self.where)
        if len(data) != size:
            raise damaged(self.where, f"expected to unpack {size:,} bytes, found {len(data):,}")
        return data


class _Variant(Tensor):
    __slots__ = ("part",)

    def __init__(self, part: _Part, shape: Shape) -> None:
        super().__init__(STRING, shape, part.size, part.crc)
        self.part = part

    def __str__(self) -> str:
        return self.part.where

    def chunks(self) -> Iterator[Bytes]:
        yield self.part.read()


def attach(contents: Contents, entries: Any, find_block: FindBlock) -> dict[str, Entry]:
    """Adds what the entries describe, without reading it. Gives those of the variant tensors."""
    where, from_end, variants = contents.origin, 0, {}
    for entry in reversed(entries) if isinstance(entries, list) else [entries]:
        match entry:
            case {"nbytes": int(size), "crc32c": str(crc)} if size >= 0 and _is_hex(crc):
                from_end += size
                part = partial(_Part, find_block, from_end, size, int(crc, 16))
            case _:
                raise damaged(where, f"expected an attachment, found {json.dumps(entry):.60}")
        match entry:  # a later version may attach other things
            case {"holds": "graph", "form": form, "inflated": int(size)} if _is_graph(entry):
                origin = f"{where} (its graph)"
                read = partial(part(origin).inflated, size)
                contents.graph = CarriedGraph(form, origin, read, entry.get("renamed", {}))
            case {"holds": "variant", "name": str(name), "shape": list(sizes)}:
                shape = limits.checked_shape(where, name, sizes)
                tensor = _Variant(part(f"{where}: tensor {name!r}"), shape)
                if contents.tensors.setdefault(name, tensor) is tensor:
                    variants[name] = entry
    return variants


def _is_hex(text: str) -> bool:
    return len(text) == 8 and not text.strip("0123456789abcdef")


def _is_graph(entry: Entry) -> bool:
    renamed = entry.get("renamed", {})
    are_names = isinstance(renamed, dict) and all(isinstance(n, str) for n in renamed.values())
    return are_names and entry["form"] in get_args(GraphForm) and entry["inflated"] >= 0


def unreadable(where: object, error: DamagedError) -> CarriedGraph:
    """Stands for attachments whose entries are damaged, so that the tensors can still be read."""
    return CarriedGraph("meta_graph", str(where), partial(_refuse, str(error)))


def _refuse(message: str) -> bytes:
    raise DamagedError(message)

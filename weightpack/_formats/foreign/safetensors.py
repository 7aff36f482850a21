"""safetensors: a uint64 length, that much JSON, then the payloads with no gaps.

The JSON maps each name to its dtype, shape and range. Its `__metadata__` holds strings, and ours
keeps the weightpack header there, so that roles and checksums survive. Bookkeeping that
safetensors has no dtype for, such as TensorFlow's object graph, is there too, in base64.
"""

import base64
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from weightpack._core import dtypes, limits, plain_json
from weightpack._core.contents import Contents, Layout
from weightpack._core.dtypes import DType, Shape
from weightpack._core.errors import UnsupportedError, damaged, some, warn
from weightpack._core.tensor import Bytes, Tensor, crc32c
from weightpack._formats import attachments, header
from weightpack._formats.attachments import Block
from weightpack._formats.foreign.packed_bits import Unpacked
from weightpack._formats.foreign.tensorflow import graph_packing
from weightpack._formats.payloads import Stored, WriteOptions, check_within_files, checked, pour
from weightpack._storage import File, Location, MemoryFile

_METADATA = "__metadata__"
_BOOKKEEPING = "weightpack_bookkeeping"
_OUR_HEADER = '{"format": "weightpack"'
_LARGEST_INDEX = 100_000_000  # what the safetensors package accepts
_LARGEST_GRAPH = 2 << 20  # deflated. It lies in the index, which every reader has to parse
_CODES = {
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "float16": "F16", "float32": "F32", "float64": "F64", "bfloat16": "BF16", "bool": "BOOL",
    "float8_e5m2": "F8_E5M2", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e4m3fnuz": "F8_E4M3FNUZ", "complex64": "C64",
}  # fmt: skip
_DTYPES = {code: dtypes.BY_NAME[name] for name, code in _CODES.items()}
_FOUR_BITS = "F4"
_LAYOUTS: dict[str, Layout] = {"pt": "torch", "tf": "tf", "flax": "flax"}
_FORMATS = {layout: word for word, layout in _LAYOUTS.items()}


class _Inline(Tensor):
    """A payload that came with the index."""

    __slots__ = ("data", "where")

    def __init__(self, data: bytes, where: str, dtype: DType, shape: Shape, crc: int) -> None:
        super().__init__(dtype, shape, len(data), crc)
        self.data, self.where = data, where

    def chunks(self) -> Iterator[Bytes]:
        return checked(iter([self.data]), self.checksum, self.where)


def matches(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def read(file: File) -> Contents:
    size = int.from_bytes(file.read(0, 8), "little")
    limits.check(file, "the size of the header", size, _LARGEST_INDEX)
    index = plain_json.parse_object(bytes(file.read(8, size)), file, file.stored_size)
    metadata = index.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise damaged(file, f"expected strings in {_METADATA}")
    tensors = {name: _tensor(file, 8 + size, name, fields) for name, fields in index.items()}
    position = 8 + size
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.end)):
        if tensor.offset != position:
            raise damaged(tensor, f"expected it at byte {position:,}, found {tensor.offset:,}")
        position = tensor.end
    check_within_files(tensors)
    ours = metadata.pop("weightpack", None)
    if ours is None and any(text.startswith(_OUR_HEADER) for text in metadata.values()):
        raise damaged(file, f"expected our header under the key 'weightpack' in {_METADATA}")
    layout = _LAYOUTS.get(metadata.get("format", ""))
    plain = Contents(dict(tensors), format="plain safetensors", metadata=metadata, layout=layout)
    for name in (name for name, fields in index.items() if fields["dtype"] == _FOUR_BITS):
        dtype, shape = dtypes.BY_NAME["float4_e2m1fn"], tuple(index[name]["shape"])
        plain.tensors[name] = Unpacked(tensors[name], 4, dtype, shape)
    return plain if ours is None else _with_header(plain, ours, file, tensors)


def _with_header(plain: Contents, text: str, file: File, stored: dict[str, Stored]) -> Contents:
    frame, inline = [], set()
    try:
        bookkeeping = base64.b64decode(plain.metadata.pop(_BOOKKEEPING, ""))
    except ValueError:
        raise damaged(file, f"expected base64 as its {_BOOKKEEPING}") from None

    def open_tensor(entry: header.Entry, dtype: DType, shape: Shape, size: int, crc: int) -> Tensor:
        if entry["place"] == _METADATA:
            inline.add(name := entry["name"])
            if len(data := bookkeeping[entry["offset"] :][:size]) != size:
                raise damaged(file, f"its {_BOOKKEEPING} lacks {name!r}")
            return _Inline(data, f"{file}: tensor {name!r}", dtype, shape, crc)
        frame.append((entry["offset"], size, len(entry["name"])))
        offset = stored[entry["name"]].offset if entry["name"] in stored else 0
        return Stored(file, offset, entry["name"], dtype, shape, size, crc)

    find_block = attachments.ending_at(MemoryFile(file.location, bookkeeping), len(bookkeeping))
    data = text.encode(errors="replace")
    ours = header.decode(data, file, "safetensors", open_tensor, find_block)
    inline.update(ours.variants())
    described = [
        {n: t.describe() for n, t in c.tensors.items() if n not in inline} for c in (ours, plain)
    ]
    if described[0] == described[1]:
        ours.metadata |= {key: value for key, value in plain.metadata.items() if key != "format"}
        return ours
    # A tool that writes the file anew moves something, and leaves no bytes unclaimed.
    start = min((tensor.offset for tensor in stored.values()), default=file.size)
    found = [(tensor.offset - start, tensor.nbytes, len(name)) for name, tensor in stored.items()]
    if sorted(found) == sorted(frame) or start + sum(size for _, size, _ in found) != file.size:
        names = sorted({name for name, _ in described[0].items() ^ described[1].items()})
        raise damaged(file, f"its index and its checksummed header disagree about {some(names)}")
    warn(f"{file} was changed by another tool, so it opens without its roles and checksums.")
    return plain


def _tensor(file: File, start: int, name: str, fields: Any) -> Stored:
    match fields:
        case {"dtype": str(code), "shape": list(sizes), "data_offsets": [int(begin), int(end)]}:
            pass
        case _:
            raise damaged(file, f"expected a dtype, a shape and a range for tensor {name!r}")
    if code == _FOUR_BITS and not (count := math.prod(limits.checked_shape(file, name, sizes))) % 2:
        code, sizes = "U8", [count // 2]
    if code not in _DTYPES:
        raise UnsupportedError(
            f"{file}: tensor {name!r} has the dtype {code!r:.20}. We read {', '.join(_DTYPES)}."
        )
    tensor = Stored(
        file, start + begin, name, _DTYPES[code], limits.checked_shape(file, name, sizes)
    )
    if end - begin != tensor.nbytes:
        raise damaged(tensor, f"expected {tensor.nbytes:,} bytes, found {end - begin:,}")
    return tensor


def write(contents: Contents, destination: Location, options: WriteOptions) -> None:
    shown, block = graph_packing.set_aside(contents)
    if any(e["holds"] == "graph" and e["nbytes"] > _LARGEST_GRAPH for e in block.entries):
        warn(f"{destination}: left out the graph, which is too large for it. An .npz keeps it.")
        shown, block = graph_packing.set_aside(replace(contents, graph=None))
    contents = shown
    inline = {name: contents.tensors[name].payload() for name in _unfit(contents, destination)}
    # Widest elements first keeps every payload aligned, with no gaps.
    order = sorted(
        (n for n in contents.tensors if n not in inline),
        key=lambda name: -contents.tensors[name].dtype.itemsize,
    )
    checksums = {name: contents.tensors[name].checksum or 0 for name in order}
    index = _index(contents, order, checksums, inline, block)
    limits.check(destination, "the size of the header", len(index), _LARGEST_INDEX)
    known = all(tensor.checksum is not None for tensor in contents.tensors.values())
    for name in order:
        contents.tensors[name].announce()
    with destination.commit_file(replace=options.overwrite, size=contents.nbytes) as sink:
        if known:
            sink.write(index)
        else:
            sink.reserve(len(index))
        checksums = {name: pour(contents.tensors[name], sink) for name in order}
        if not known:
            sink.fill(_index(contents, order, checksums, inline, block))


def _unfit(contents: Contents, destination: Location) -> list[str]:
    """The bookkeeping that can't be a tensor here. Any other such tensor is an error."""
    unfit = [
        name
        for name, tensor in contents.tensors.items()
        if tensor.dtype.name not in _CODES or name == _METADATA or not _is_text(name)
    ]
    if needed := [name for name in unfit if contents.note(name).role != "state"]:
        raise UnsupportedError(
            f"{destination}: safetensors can't hold the dtype or the name of {some(needed)} (the "
            f"first is {contents.tensors[needed[0]].dtype.name}). Write an .npz, or use --exclude."
        )
    return unfit


def _is_text(*values: object) -> bool:
    return all(isinstance(v, str) and v.encode(errors="replace").decode() == v for v in values)


def _index(
    contents: Contents,
    order: list[str],
    checksums: dict[str, int],
    inline: dict[str, bytes],
    block: Block,
) -> bytes:
    index: dict[str, Any] = {}
    position = 0
    for name in order:
        tensor = contents.tensors[name]
        span = [position, position := position + tensor.nbytes]
        index[name] = {
            "dtype": _CODES[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    entries, bookkeeping = [], bytearray()
    for name in contents.tensors:
        if (data := inline.get(name)) is None:
            fields = (0, checksums[name], name, index[name]["data_offsets"][0])
        else:
            fields = (len(data), crc32c(data), _METADATA, len(bookkeeping))
            bookkeeping += data
        entries.append(header.entry(contents, name, *fields))
    # Other readers see only strings, and go by `format` for the layout.
    metadata = {key: value for key, value in contents.metadata.items() if _is_text(key, value)}
    metadata["weightpack"] = header.encode(contents, entries, block.entries).decode()
    if bookkeeping := bookkeeping + block.data:
        metadata[_BOOKKEEPING] = base64.b64encode(bookkeeping).decode()
    if metadata.get("format") in _LAYOUTS:
        del metadata["format"]
    if contents.layout in _FORMATS:
        metadata["format"] = _FORMATS[contents.layout]
    text = json.dumps({_METADATA: metadata, **index}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text

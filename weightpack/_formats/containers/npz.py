"""Our `.npz` container: a ZIP file that `np.load` opens, with our header where ZIP does not look.

    member...  attachments  header  pointer  central directory  end record  pointer

A member is a local header, padded so that the data is aligned, then a `.npy` file. The second
pointer is the ZIP comment. Either copy will do, so one damaged byte can't pass the archive off as
a plain one. The pointer holds the size of the file, which shows when another tool has changed it.
"""

import re
from functools import cache, partial
from typing import NamedTuple

from weightpack import names
from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import DType, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Tensor, crc32c
from weightpack._formats import attachments, header
from weightpack._formats.foreign import npy
from weightpack._formats.foreign.tensorflow import graph_packing
from weightpack._formats.payloads import (
    Stored,
    WriteOptions,
    ZipMember,
    Zipped,
    check_crc,
    payload_size,
)
from weightpack._formats.zip_writer import EMPTY, ZipWriter
from weightpack._storage import File, Location, Sink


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
    find_block = attachments.ending_at(file, pointer.header_offset)
    contents = header.decode(data, file, "npz", open_tensor, find_block)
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
    contents, block = graph_packing.set_aside(contents)
    keys = names.npz_keys(contents.tensors)
    contents.announce()
    with destination.commit_file(replace=options.overwrite, size=contents.nbytes) as sink:
        writer = ZipWriter(sink, options.compress)
        entries, make_preamble = [], cache(npy.make_preamble)  # most shapes come many times
        for name, tensor in contents.tensors.items():
            place, size = f"{keys[name]}.npy", payload_size(name, tensor)
            preamble = make_preamble(tensor.dtype, tensor.shape, size)
            crc, offset = writer.add(place.encode(), preamble, tensor, size)
            entries.append(header.entry(contents, name, size, crc, place, offset))
            if options.compress:
                entries[-1]["deflated"] = sink.position - offset
        _finish(writer, sink, block.data, header.encode(contents, entries, block.entries))


def _finish(writer: ZipWriter, sink: Sink, attached: Bytes, header_text: bytes) -> None:
    frame_crc = writer.frame_crc
    if not sink.position:  # `np.load` goes by the first bytes, which have to look like ZIP
        sink.write(EMPTY)
        frame_crc = crc32c(EMPTY)
    sink.write(attached)
    frame_crc = crc32c(attached, frame_crc)  # readers of version 1.1 take it for ZIP's structure
    start = sink.position + len(header_text) + _POINTER_SIZE
    tail = writer.directory(start, comment_size=_POINTER_SIZE)
    file_size = start + len(tail) + _POINTER_SIZE
    pointer = Pointer(sink.position, len(header_text), file_size, crc32c(tail, frame_crc))
    for part in (header_text, pointer.encode(), tail, pointer.encode()):
        sink.write(part)

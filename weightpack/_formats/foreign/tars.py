"""tar files, plain or compressed, and single files that are compressed in the same ways.

A compressed one can only be read from its start. So it is unpacked once into a scratch file,
which verifies its checksum, and then its tensors can be read in any order.
"""

import importlib
import io
import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from weightpack._core import limits
from weightpack._core.errors import UnsupportedError, WeightpackError, damaged
from weightpack._core.tensor import CHUNK_BYTES
from weightpack._storage import File, Location, Part, Scratch, Stream, Tree

if TYPE_CHECKING:
    from tarfile import TarInfo

_BLOCK = 512
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "lzma": rb"\xfd7zXZ\x00",
}
"""The module that reads each signature."""
_LARGEST_HEADER = 1 << 20
_MOST_GLOBAL_FIELDS = 100


def matches(head: bytes) -> bool:
    return bool(_compression(head)) or _is_tar(head)


def unpack(file: File) -> Location:
    module = _compression(file.peek(0, _BLOCK))
    tree = Tree(file, has_checksums=bool(module))
    plain = file
    if module:
        plain = Scratch(file.location)
        plain.fill(0, _decompressed(file, module))
        if not _is_tar(plain.peek(0, _BLOCK)):
            name = posixpath.splitext(file.location.name)[0].lstrip("._") or "content"
            tree.add(name, partial(Part, plain, 0, plain.size))
            return tree.finish()
    for info in _headers(plain):
        tree.count(info.name + info.linkname)
        if info.issparse():
            raise UnsupportedError(
                f"{file}: member {info.name!r} is stored as a sparse file, which we don't read. "
                "Unpack the archive (tar xf), and open what comes out."
            )
        if info.isreg():
            plain.require(info.offset_data, info.size)
            tree.add(info.name, partial(Part, plain, info.offset_data, info.size))
        elif info.issym() or info.islnk():
            folder = posixpath.dirname(info.name.lstrip("/")) if info.issym() else ""
            target = info.linkname if info.issym() else info.linkname.lstrip("/")
            tree.link(info.name, posixpath.normpath(posixpath.join(folder, target)))
    return tree.finish()


def _compression(head: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


def _is_tar(head: bytes) -> bool:
    """Whether this is a tar header. The oldest form has no magic number, only a checksum."""
    stated = re.fullmatch(rb" *([0-7]+)[ \0]*", head[148:156])
    total = sum(head[:148]) + sum(b" " * 8) + sum(head[156:_BLOCK])
    return head[257:262] == b"ustar" or bool(stated and int(stated[1], 8) == total)


def _decompressed(file: File, module: str) -> Iterator[bytes]:
    try:
        codec = importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(
            f"{file} needs the module {module}, which this Python was built without. "
            "Unpack it (tar xf), and open what comes out."
        ) from None
    file.settle()
    file.announce(0, file.size)
    size = 0
    try:
        with codec.open(io.BufferedReader(_Forward(file), CHUNK_BYTES)) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                size += len(chunk)
                limits.check_expansion(file, size, file.stored_size)
                yield chunk
    except WeightpackError:
        raise
    except EOFError:
        raise damaged(file, "truncated: its compressed data stops short") from None
    except Exception as error:  # each codec has errors of its own
        raise damaged(file, f"its compressed data is invalid ({error})") from None


def _headers(file: File) -> Iterator["TarInfo"]:
    import tarfile

    file.settle()
    try:
        source: Any = _Headers(file)
        archive: Any = tarfile.TarFile(fileobj=source, encoding="utf-8")
        while info := archive.next():
            if info.size < 0 or archive.offset <= info.offset:
                raise damaged(file, f"member {info.name!r} has a negative size")
            fields = len(archive.pax_headers)
            limits.check(file, "the number of global fields", fields, _MOST_GLOBAL_FIELDS)
            archive.members.clear()
            yield info
    except WeightpackError:
        raise
    except Exception as error:  # tarfile lets several builtins through
        raise damaged(file, f"it is truncated, or not a valid tar file ({error!s:.200})") from None
    # tarfile takes a damaged or missing header for the end, which would hide the later members.
    if file.peek(archive.offset, _BLOCK) != bytes(_BLOCK):
        raise damaged(file, f"truncated, or its header at byte {archive.offset:,} is invalid")


class _Forward(Stream):
    """Reads a file once through, past the cache that remote storage keeps for structure."""

    def readinto(self, target: Any) -> int:
        view = memoryview(target)[: self.file.size - self.tell()]
        self.file.read_into(self.tell(), view)
        self.seek(len(view), io.SEEK_CUR)
        return len(view)


class _Headers(Stream):
    """The file for tarfile to read, with a limit on the size of extended headers."""

    def read(self, size: int | None = -1) -> bytes:
        size = max(size or 0, 0)
        limits.check(self.file, "the size of a member's header", size, _LARGEST_HEADER)
        return super().read(size)

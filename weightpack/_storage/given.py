"""A caller's binary file object, as the location of one file. We never close it."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from typing import Any, Protocol

from weightpack._core.errors import StorageError, UsageError, printable
from weightpack._core.readers import EVERYONE, Readers
from weightpack._core.tensor import CHUNK_BYTES
from weightpack._storage.base import Closable, File, Location, MemoryFile
from weightpack._storage.packed import Part, ReadOnlyLocation
from weightpack._storage.permissions import readers_of
from weightpack._storage.scratch import DescriptorFile, Scratch


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class GivenLocation(ReadOnlyLocation):
    """The bytes from the object's position on; all of them if it was just written to its end."""

    name = ""

    def __init__(self, stream: Readable) -> None:
        name = getattr(stream, "name", None)
        is_path = name and isinstance(name, str) and "://" not in name  # a URL may hold secrets
        self._shown = printable(str(name)) if is_path else "<file object>"
        self._identity = f"<file object {id(stream)}>"
        self._kept: list[Closable] = []
        try:
            self._file = self._take(stream)
            self._readers = _readers_of(stream)
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return self._shown

    @property
    def parent(self) -> Location:
        raise UsageError(
            f"{self} needs the files beside it, and a file object is only one file. "
            "Pass its path, or a tar or ZIP file of its folder."
        )

    @property
    def identity(self) -> str:
        return self._identity

    def __truediv__(self, name: str) -> Location:
        return self.parent

    def is_file(self) -> bool:
        return True

    def names(self) -> None:
        return None

    def open(self, *, hold: bool = True) -> File:
        return self._file

    def readers(self) -> Readers:
        return self._readers

    def keep(self, resource: Closable) -> None:
        self._kept.append(resource)

    def close(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def _take(self, stream: Any) -> File:
        self._check(stream)
        whole: File
        if isinstance(stream, io.BytesIO):
            whole = MemoryFile(self, stream.getvalue())
        elif _is_on_disk(stream):
            stream.flush()
            whole = _CallersFile(self, stream.fileno())
        else:  # even if it can seek, that may mean unpacking it from the start each time
            whole = Scratch(self)
            whole.fill(0, self._chunks(stream))
            return whole
        start = stream.tell() if stream.tell() < whole.size else 0
        return Part(whole, start, whole.size - start, self)

    def _check(self, stream: Any) -> None:
        try:
            is_text = isinstance(stream, io.TextIOBase) or isinstance(stream.read(0), str)
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"Can't read {self} ({error}). Pass a file that is open, in the mode 'rb'."
            ) from None
        if is_text:
            raise UsageError(f"{self} is open in text mode. Open it in binary mode, with 'rb'.")

    def _chunks(self, stream: Any) -> Iterator[bytes]:
        try:
            start = stream.tell() if hasattr(stream, "seekable") and stream.seekable() else None
            if start is not None:
                stream.seek(start if stream.read(1) else 0)
            while (chunk := stream.read(CHUNK_BYTES)) != b"":
                if chunk is None:
                    raise BlockingIOError("it does not wait for its data")
                yield chunk
            if start is not None:
                stream.seek(start)
        except Exception as error:  # each kind of stream has errors of its own
            raise StorageError(f"Can't read {self}: {error}. Check where it comes from.") from error


class _CallersFile(DescriptorFile):
    def __init__(self, location: Location, descriptor: int) -> None:
        super().__init__(location, descriptor)
        self.version = self._version()

    def read_into(self, offset: int, target: memoryview) -> None:
        super().read_into(offset, target)
        if self._version() != self.version:
            raise self.changed()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._open_descriptor())
        return status.st_size, status.st_mtime_ns


def _readers_of(stream: Any) -> Readers:
    return readers_of(stream.fileno()) if _is_on_disk(stream) else EVERYONE


def _is_on_disk(stream: Any) -> bool:
    """Whether we can read the stream's file directly, without moving its position.

    That is never so on Windows.
    """
    raw = getattr(stream, "raw", stream)
    is_plain = isinstance(raw, io.FileIO) and hasattr(os, "preadv")
    return is_plain and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)

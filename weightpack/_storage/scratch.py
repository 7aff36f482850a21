"""Local files that we know by a descriptor and not by a path."""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import NoReturn

from weightpack._core.errors import StorageError, UsageError
from weightpack._core.tensor import Bytes
from weightpack._storage.base import File, Location
from weightpack._storage.durable import explained
from weightpack._storage.local_file import read_at, write_at


class DescriptorFile(File):
    """It has its own copy of the descriptor, which is closed with its location."""

    def __init__(self, location: Location, descriptor: int) -> None:
        self.location, self._descriptor = location, os.dup(descriptor)
        self._release = weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(descriptor).st_size
        location.keep(self)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"{self} is read through a file that has no path, so another process can't open it. "
            "Use threads, or convert it to a file first."
        )

    def close(self) -> None:
        self._release()

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        with explained(self, "read"):
            while target:
                if not (count := read_at(self._open_descriptor(), target, offset)):
                    raise self.changed()
                offset, target = offset + count, target[count:]

    def _open_descriptor(self) -> int:
        if not self._release.alive:
            raise UsageError(f"{self} is closed. Read its tensors inside the `with` block.")
        return self._descriptor


class Scratch(DescriptorFile):
    """A temporary file with no name, so that not even a kill leaves it behind."""

    def __init__(self, location: Location) -> None:
        import tempfile

        with explained(location, "make a temporary file for"), tempfile.TemporaryFile() as file:
            super().__init__(location, file.fileno())

    def fill(self, offset: int, chunks: Iterable[Bytes]) -> None:
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                count = self._write(rest, offset)
                offset, rest = offset + count, rest[count:]
        self.size = max(self.size, offset)

    def window(self) -> mmap.mmap:
        """A read-only map of its present size, in which later fills show."""
        with explained(self, "map a temporary copy of"):
            return mmap.mmap(self._open_descriptor(), self.size, access=mmap.ACCESS_READ)

    def _write(self, data: memoryview, offset: int) -> int:
        try:
            return write_at(self._open_descriptor(), data, offset)
        except OSError as error:
            raise StorageError(
                f"Can't unpack {self} into a temporary file: {error.strerror or error}. "
                "Free some space, or set TMPDIR to a folder on a larger disk."
            ) from None

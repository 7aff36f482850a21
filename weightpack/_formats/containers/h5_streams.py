"""File objects for the HDF5 library to write to."""

import io
from collections.abc import Iterator
from typing import IO, Any

from weightpack._storage import Sink

_PAGE = 4096


class SparseFile(io.RawIOBase):
    """A file in memory that keeps only the pages that were written."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._position = self.size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        for page, start, part in self._parts(memoryview(data)):
            self._pages.setdefault(page, bytearray(_PAGE))[start : start + len(part)] = part
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, target: Any) -> int:
        for page, start, part in self._parts(memoryview(target)):
            part[:] = (self._pages.get(page) or bytes(_PAGE))[start : start + len(part)]
        return len(target)

    def copy_to(self, sink: Sink, end: int) -> None:
        if end > sink.position:
            self.seek(sink.position)
            sink.write(self.read(end - sink.position) or b"")

    def _parts(self, view: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        view = view.cast("B")
        while view:
            page, start = divmod(self._position, _PAGE)
            part, view = view[: _PAGE - start], view[_PAGE - start :]
            self._position += len(part)
            yield page, start, part


class GuardedFile(io.RawIOBase):
    """Hides write errors from the HDF5 library, which can crash on them, to raise them later."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._failure: OSError | None = None

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _try(self, method: str, *arguments: Any) -> Any:
        try:
            return None if self._failure else getattr(self._stream, method)(*arguments)
        except OSError as error:
            self._failure = error

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._try("seek", offset, whence) or 0

    def truncate(self, size: int | None = None) -> int:
        return self._try("truncate", size) or 0

    def write(self, data: Any) -> int:
        return self._try("write", data) or len(data)

    def readinto(self, target: Any) -> int:
        return self._try("readinto", target) or 0

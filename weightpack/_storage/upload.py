"""Writes an object that appears only when it is whole."""

import posixpath
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any

from weightpack._core import limits
from weightpack._core.tensor import CHUNK_BYTES, Bytes
from weightpack._storage.backends import Store
from weightpack._storage.base import Location, Sink
from weightpack._storage.failures import status_of

# S3 allows 10,000 parts of 5 MiB to 5 GiB, and objects of 5 TiB.
_LEAST_PART = 16 << 20
_MOST_PARTS = 9_000  # leaves room for headers, which the size does not count
_LARGEST_OBJECT = 5 << 40


@contextmanager
def upload(
    store: Store,
    path: str,
    where: Location,
    size: int,
    replace: bool,
    last_check: Callable[[], None] = lambda: None,
    etag: str | None = None,
) -> Iterator[Sink]:
    """With an `etag`, it replaces only the object that has it."""
    limits.check(where, "the size of one object", size, _LARGEST_OBJECT)
    part_size = max(_LEAST_PART, (size // _MOST_PARTS // CHUNK_BYTES + 1) * CHUNK_BYTES)
    sink = _Upload(store, path, where, part_size, replace)
    with store.explained(where, "write"):
        try:
            yield sink
            last_check()
            sink.commit(etag)
        except BaseException:
            with suppress(Exception):
                sink.discard()
            raise


class _Upload(Sink):
    def __init__(
        self, store: Store, path: str, where: Location, part_size: int, replace: bool
    ) -> None:
        self._store, self._path, self._where = store, path, where
        self._part_size, self._replace = part_size, replace
        self._way = store.traits.commit
        self._aside = f"{posixpath.dirname(path)}/.weightpack-{secrets.token_hex(8)}.upload"
        self._part = bytearray()
        self._file: Any = None
        self._after_gap: IO[bytes] | None = None

    def write(self, data: Bytes) -> None:
        self.position += len(data)
        (self._after_gap.write if self._after_gap else self._send)(data)

    def reserve(self, size: int) -> None:
        """Holds back what follows the gap until that is filled, since an upload can't seek."""
        self._after_gap = tempfile.SpooledTemporaryFile(2 * _LEAST_PART)  # noqa: SIM115
        self.position += size

    def fill(self, data: Bytes) -> None:
        assert self._after_gap is not None
        with self._after_gap as waiting:
            self._after_gap = None
            self._send(data)
            waiting.seek(0)
            while chunk := waiting.read(CHUNK_BYTES):
                self._send(chunk)

    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        return tempfile.TemporaryFile()

    def commit(self, etag: str | None) -> None:
        with self._store.client() as fs:
            if self._file is not None or not (fs.async_impl or self._way == "whole"):
                self._send_part()
                self._file.close()
            is_conditional = bool(etag) and self._way == "parts" and self._file is None
            if is_conditional or (not self._replace and self._store.traits.is_atomic):
                try:  # the store settles a race between two writers
                    if is_conditional:
                        fs.pipe_file(self._path, bytes(self._part), IfMatch=etag)
                        return None
                    return self._publish(fs, exclusive=True)
                except Exception as error:
                    if status_of(error) in (409, 412):
                        raise FileExistsError from None
                    if status_of(error) not in (400, 501):  # from a server with no conditional PUT
                        raise
            if not self._replace and not self._store.is_surely_absent(self._path, self._where):
                raise FileExistsError
            self._publish(fs, exclusive=False)

    def _publish(self, fs: Any, exclusive: bool) -> None:
        if self._file is None:
            fs.pipe_file(self._path, bytes(self._part), **({"mode": "create"} if exclusive else {}))
        elif self._way == "rename":
            fs.mv(self._aside, self._path)
        else:
            if self._way == "parts" and not exclusive:
                self._file.mode = "wb"  # s3fs looks at it only now
            self._file.commit()

    def discard(self) -> None:
        if self._after_gap is not None:
            self._after_gap.close()
        if self._file is None:
            return
        with self._store.client() as fs:
            if self._way == "rename":
                with suppress(Exception):
                    self._file.close()
                fs.rm_file(self._aside)
            else:
                try:
                    self._file.discard()
                finally:
                    self._file.closed = True  # or it would try to finish when it is collected

    def _send(self, data: Bytes) -> None:
        self._part += data
        if len(self._part) >= self._part_size and self._way != "whole":
            self._send_part()

    def _send_part(self) -> None:
        with self._store.client() as fs:
            if self._file is None:
                self._file = self._open(fs)
            part, self._part = self._part, bytearray()
            self._file.write(bytes(part) if self._way == "rename" else part)

    def _open(self, fs: Any) -> Any:
        if self._way == "rename":
            if folder := posixpath.dirname(self._path).rstrip("/"):
                fs.makedirs(folder, exist_ok=True)
            return fs.open(self._aside, "wb")
        mode = "xb" if self._way == "parts" and not self._replace else "wb"
        return fs.open(self._path, mode, block_size=self._part_size, autocommit=False)

"""URLs: object stores, web servers, and whatever else fsspec reaches."""

from __future__ import annotations

import posixpath
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import quote, unquote

from weightpack._core.errors import (
    ExistsError,
    NotFoundError,
    StorageError,
    UsageError,
    WeightpackError,
    printable,
)
from weightpack._storage import leases
from weightpack._storage.backends import Status, Store
from weightpack._storage.base import UNFINISHED, Closable, File, Location, Sink
from weightpack._storage.failures import RefusedError, redacted
from weightpack._storage.read_ahead import PageCache
from weightpack._storage.upload import upload
from weightpack._storage.web import WebStore


class RemoteLocation(Location):
    is_local = False

    def __init__(self, store: Store, url: str, path: str, query: str) -> None:
        self._store, self._url, self._path, self._query = store, url, path, query
        self._is_web = isinstance(store, WebStore)
        self._claim: _Claim | None = None

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> RemoteLocation:
        if text.lower().startswith(("http://", "https://")):
            # A token in the query is passed on to siblings.
            url, mark, query = text.partition("#")[0].partition("?")
            return cls(WebStore(text, options), url.rstrip("/"), url.rstrip("/"), mark + query)
        store = Store(text, options)
        return cls(store, text.rstrip("/"), store.root.rstrip("/"), "")

    def __str__(self) -> str:
        return printable(redacted(self._url))

    @property
    def name(self) -> str:
        name = posixpath.basename(self._path)
        return unquote(name) if self._is_web else name

    @property
    def parent(self) -> RemoteLocation:
        if "/" not in self._url.partition("://")[2]:  # the host or the bucket
            return self
        url, path = self._url.rpartition("/")[0], self._path.rpartition("/")[0]
        return RemoteLocation(self._store, url, path, self._query)

    @property
    def address(self) -> str:
        return self._url + self._query

    @property
    def identity(self) -> str:
        return self.address if self._is_web else self._url

    def is_within(self, folder: Location) -> bool:
        is_below = isinstance(folder, RemoteLocation) and self._url.startswith(f"{folder._url}/")
        return is_below and bool(self.name)

    def __truediv__(self, name: str) -> RemoteLocation:
        part = quote(name, errors="surrogateescape") if self._is_web else name
        inner = RemoteLocation(
            self._store, f"{self._url}/{part}", f"{self._path}/{part}", self._query
        )
        inner._claim = self._claim
        return inner

    def is_file(self) -> bool:
        return self._store.status(self._path + self._query, self) is not None

    def names(self) -> list[str] | None:
        return self._store.names(self._path, self)

    def raise_if_refused(self) -> None:
        if self._store.was_refused:
            raise StorageError(
                f"Can't read {self}: access was refused. Check the URL and the credentials."
            )

    def open(self, *, hold: bool = True) -> File:
        status = self._store.status(self._path + self._query, self)
        if status is None:
            self.raise_if_refused()
            raise NotFoundError(f"Can't read {self}: it does not exist. Check the URL.")
        return RemoteFile(self, self._store, self._path + self._query, status)

    def open_sized(self, size: int) -> File:
        return RemoteFile(self, self._store, self._path + self._query, Status(size, None))

    def keep(self, resource: Closable) -> None:
        self._store.kept.append(resource)

    def close(self) -> None:
        self._store.close()

    def commit_file(self, *, replace: bool, size: int = 0) -> AbstractContextManager[Sink]:
        self._check_writable()
        found = self._store.status(self._path, self)
        if found and not (replace and self._store.traits.is_atomic):
            raise self.already_exists() if not replace else self._irreplaceable()
        if found is None:
            return upload(self._store, self._path, self, size, replace and self._is_hidden())

        def check_unchanged() -> None:
            if self._store.status(self._path, self) != found:
                raise FileExistsError

        return upload(self._store, self._path, self, size, True, check_unchanged, found.etag)

    def _is_hidden(self) -> bool:
        """Whether a file may be here unseen, as for credentials that can only write."""
        try:
            return self._store.was_refused and not self._store.is_surely_absent(self._path, self)
        except RefusedError:
            return True

    def exclusive(self) -> AbstractContextManager[None]:
        # Other stores never replace a file, so there the first writer of each one wins.
        return leases.held(self) if self._store.traits.is_atomic else nullcontext()

    @contextmanager
    def commit_folder(self, *, replace: bool, last: str = "") -> Iterator[Location]:
        """Writes the files in place, since there is no rename. The file `last` commits."""
        self._check_writable()
        claim = _Claim(self)
        was_unfinished = claim.marker.is_file()
        # A killed upload can't be told from one that is going on, so the later writer takes over.
        with upload(self._store, claim.marker._path, self, 0, was_unfinished) as sink:
            sink.write(claim.text)
        if was_unfinished and not (last and (self / last).is_file()):
            self._remove(sparing=UNFINISHED)
        elif any(not name.startswith(".") for name in self.names() or ()):
            claim.marker.remove()  # another writer has finished since the caller looked
            raise self.already_exists()
        folder = RemoteLocation(self._store, self._url, self._path, self._query)
        folder._claim = claim
        try:
            yield folder
        except BaseException:
            with suppress(WeightpackError):
                claim.check()
                self.remove()
            raise
        claim.check()
        claim.marker.remove()

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        check = self._claim.check if self._claim else lambda: None
        # A worker may write a file twice. A new one is never put over a rival's, even if the claim
        # is lost while it is on its way.
        replace = self.is_file() or self._is_hidden()
        return upload(self._store, self._path, self, size, replace, check)

    def duplicate(self, target: Location) -> None:
        assert isinstance(target, RemoteLocation)
        with self._store.explained(target, "write"), self._store.client() as fs:
            if self._store.traits.commit == "rename":
                fs.makedirs(target.parent._path, exist_ok=True)
            fs.cp_file(self._path, target._path)

    def move(self, target: Location) -> None:
        for name in self.names() or ():
            (self / name).move(target / name)
        if self.is_file():
            self.duplicate(target)
            self.remove()

    def remove(self) -> None:
        self._remove()

    def _remove(self, sparing: str | None = None) -> None:
        self._check_writable()
        # By name and one by one: a client's `rm` takes a name for a pattern, and on an object
        # store a file may have the name of a folder, whose contents are no part of it.
        if self.is_file():
            with (
                suppress(NotFoundError),
                self._store.explained(self, "delete"),
                self._store.client() as fs,
            ):
                fs.rm_file(self._path)
            return
        with suppress(NotFoundError), self._store.explained(self, "delete"):
            with self._store.client() as fs:
                fs.invalidate_cache()
                paths = fs.find(self._path)
            for path in sorted(paths, key=lambda path: path.endswith(UNFINISHED)):  # marker last
                if posixpath.basename(path) != sparing:
                    with suppress(FileNotFoundError), self._store.client() as fs:
                        fs.rm_file(path)
            if self._store.traits.commit == "rename" and not sparing:  # these have real folders
                with self._store.client() as fs:
                    for folder, _, _ in list(fs.walk(self._path, topdown=False)):
                        fs.rmdir(folder)

    def _check_writable(self) -> None:
        if self._is_web:
            raise UsageError(f"{self} is on a web server, which we only read. Write elsewhere.")

    def _irreplaceable(self) -> ExistsError:
        return ExistsError(
            f"{self} is never replaced, since on this storage a failed upload might destroy it. "
            "Write to a new name."
        )


class _Claim:
    """One writer's mark on a folder. Whoever finds another's there stops, and deletes nothing."""

    def __init__(self, folder: RemoteLocation) -> None:
        self._folder, self.marker = folder, folder / UNFINISHED
        self.text = f"Upload {secrets.token_hex(16)} to this folder has not finished.\n".encode()

    def check(self) -> None:
        with suppress(NotFoundError):
            if self.marker.open_sized(len(self.text)).peek(0, len(self.text)) == self.text:
                return
        raise ExistsError(
            f"{self._folder} was taken over by another writer meanwhile. Write to a new name."
        )


class RemoteFile(File):
    def __init__(self, location: Location, store: Store, path: str, status: Status) -> None:
        self.location, self.size, self.version = location, status.size, status
        self._store = store
        self._fetch = _Fetch(store, path, status, str(location))
        self._structure = PageCache(self._fetch, self.size)

    def announce(self, offset: int, size: int) -> None:
        if offset + size <= self.size:
            self._store.read_ahead.announce(self._fetch, offset, size)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        while target:
            data = self._store.read_ahead.read(self._fetch, offset, len(target))
            target[: len(data)] = data
            offset, target = offset + len(data), target[len(data) :]

    def peek(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self.size)
        return self._structure.read(offset, end) if offset < end else b""


class _Fetch:
    def __init__(self, store: Store, path: str, status: Status, where: str) -> None:
        self._store, self._path, self._status, self._where = store, path, status, where

    def __call__(self, start: int, end: int) -> bytes:
        data = self._store.fetch(self._path, start, end, self._status, self._where)
        if len(data) != end - start:
            raise StorageError(
                f"{self._where}: asked for {end - start:,} bytes, and got {len(data):,}. "
                "It is truncated, or has changed. Open it again."
            )
        return data

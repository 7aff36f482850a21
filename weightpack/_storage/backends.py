"""The requests that we make of a remote store, and what we rely on in each fsspec client."""

import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal, NamedTuple, TypeVar

from weightpack._core.errors import (
    MissingExtraError,
    NotFoundError,
    UsageError,
    WeightpackError,
    import_extra,
)
from weightpack._core.forks import PerProcess
from weightpack._storage.base import Closable, changed
from weightpack._storage.event_loop import event_loop
from weightpack._storage.failures import (
    RefusedError,
    explain,
    redacted,
    retried,
    scrubbed,
)
from weightpack._storage.read_ahead import ReadAhead

T = TypeVar("T")


class Traits(NamedTuple):
    commit: Literal["parts", "whole", "rename", "deferred"] = "deferred"
    """How a file comes to appear: as an object's last part, in one piece from memory, by a rename
    beside it, or by whatever the client does for `autocommit=False`."""
    package: str = ""

    @property
    def is_atomic(self) -> bool:
        """An upload replaces in one step, and can be told not to."""
        return self.commit in ("parts", "whole")


_TRAITS = {
    **dict.fromkeys(("s3", "s3a"), Traits("parts", "s3fs")),
    **dict.fromkeys(("gs", "gcs"), Traits("parts", "gcsfs")),
    # Left to themselves, these two would write in the server's /tmp.
    **dict.fromkeys(("sftp", "ssh"), Traits("rename", "paramiko")),
    "ftp": Traits("rename"),
    "memory": Traits("whole"),  # a file shows as soon as it is opened
}
_VERSION_FIELDS = (  # the first group that a store has
    ("ETag", "etag", "generation"),
    ("mtime", "modify", "unique", "LastModified", "last_modified", "created"),
)


class Status(NamedTuple):
    size: int
    version: object
    etag: str | None = None
    """S3's, on which an upload can be made conditional."""


class _Client(NamedTuple):
    fs: Any
    root: str
    turn: AbstractContextManager[Any]


_shared: PerProcess[dict[int, _Client]] = PerProcess(dict)
"""The clients that fsspec hands to several stores, which must then take turns together."""


class Store:
    """One fsspec file system. It connects when first used in each process."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url, self.options = url, options
        self.protocol = url.partition(":")[0].lower()
        self.traits = _TRAITS.get(self.protocol, Traits())
        self.was_refused = False
        self.kept: list[Closable] = []
        self._read_ahead = PerProcess(ReadAhead)
        self._client = PerProcess(self._connect)
        self._file_seen_in: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.options)

    @property
    def read_ahead(self) -> ReadAhead:
        return self._read_ahead.get()

    def close(self) -> None:
        self.read_ahead.close()
        while self.kept:
            self.kept.pop().close()

    def own_options(self) -> dict[str, Any]:
        protocols = set(import_extra("fsspec", "remote").available_protocols())
        if self.options and self.options.keys() <= protocols and "::" not in self.url:
            return dict(self.options.get(self.protocol, {}))
        return self.options

    def _connect(self) -> _Client:
        fsspec, options = import_extra("fsspec", "remote"), self.own_options()
        if self.traits.commit == "parts":
            options = {"use_listings_cache": False, "loop": event_loop.get()} | options
        try:
            fs, root = fsspec.url_to_fs(self.url, **options)
        except ImportError as error:
            raise MissingExtraError(
                f"{redacted(self.url)} needs a client that is not installed ({error}). "
                f"Install it with: pip install 'weightpack[remote]' {self.traits.package}"
            ) from None
        except Exception as error:
            cause = scrubbed(error, self.url, self.options)
            raise UsageError(f"Can't use {redacted(self.url)}: {cause}") from None
        # A client that is not asynchronous may have one connection, as FTP's has.
        client = _Client(fs, root, nullcontext() if fs.async_impl else threading.RLock())
        if fs.cachable and not options.get("skip_instance_cache"):
            return _shared.get().setdefault(id(fs), client)._replace(root=root)
        return client

    @property
    def root(self) -> str:
        """The file system's own path for the URL."""
        return self._client.get().root

    @contextmanager
    def client(self) -> Iterator[Any]:
        fs, _, turn = self._client.get()
        with turn:
            yield fs

    @contextmanager
    def explained(self, where: object, verb: str) -> Iterator[None]:
        try:
            yield
        except WeightpackError:
            raise
        except Exception as error:  # each client has errors of its own
            failure = explain(error, f"{verb} {where}", scrubbed(error, self.url, self.options))
            self.was_refused |= isinstance(failure, RefusedError)
            raise failure from None

    def _ask(self, request: Callable[[Any], T], where: object, verb: str) -> T:
        """Makes a request, reconnecting for FTP and SFTP. Other clients retry by themselves."""

        def attempt() -> T:
            with self.client() as fs:
                try:
                    return request(fs)
                except Exception as error:
                    if _is_disconnection(error):
                        type(fs).clear_instance_cache()
                        self._client.forget()
                    raise

        with self.explained(where, verb):
            return retried(attempt, _is_disconnection) if self._is_session else attempt()

    @property
    def _is_session(self) -> bool:
        return self.traits.commit == "rename"

    def _info(self, path: str, where: object) -> dict[str, Any]:
        with suppress(NotFoundError):
            return self._ask(lambda fs: dict(_afresh(fs).info(path)), where, "read")
        return {"type": None}

    def _entries(self, path: str, where: object) -> dict[str, str]:
        """The type of each thing in a folder."""
        if self._is_session and self._info(path, where)["type"] != "directory":
            return {}  # these list a file as if it held itself, or fail
        with suppress(NotFoundError):
            listed = self._ask(lambda fs: _afresh(fs).ls(path, detail=True), where, "list")
            types = {entry["name"].strip("/"): entry["type"] for entry in listed}
            types.pop(path.strip("/"), None)
            return {posixpath.basename(name): kind for name, kind in types.items()}
        return {}

    def status(self, path: str, where: object) -> Status | None:
        """The size and version of a file. None if it is absent, a folder, or hidden from us."""
        folder, name = posixpath.split(path)
        try:
            info = self._info(path, where)
        except RefusedError:
            if self.traits.commit != "parts":
                raise
            listed = {}  # S3 says 403 for an absent key to whoever may not list the whole bucket
            with suppress(RefusedError):
                listed = self._entries(folder, where) if folder else {}
            if listed.get(name) == "file":
                raise
            return None
        if info["type"] != "file":
            return None
        self._file_seen_in[folder] = path
        groups = ([str(info[key]) for key in keys if info.get(key)] for keys in _VERSION_FIELDS)
        version = next((" ".join(group) for group in groups if group), None)
        return Status(info["size"], version, info.get("ETag"))

    def is_surely_absent(self, path: str, where: object) -> bool:
        return self._info(path, where)["type"] is None

    def names(self, path: str, where: object) -> list[str] | None:
        try:
            return sorted(self._entries(path, where)) or None
        except RefusedError:
            # A folder may allow reading and not listing. But if reading fails too, the credentials
            # are wrong or have expired, and a run must not look empty.
            if path in self._file_seen_in and self.status(self._file_seen_in[path], where):
                return None
            raise

    def fetch(self, path: str, start: int, end: int, expected: Status, where: object) -> bytes:
        """The bytes, if the file is still the one that was opened."""
        try:
            data: bytes = self._ask(
                lambda fs: fs.cat_file(path, start=start, end=end), where, "read"
            )
        except RefusedError:
            raise
        except WeightpackError:  # such as a range past the end of a shorter file
            self._check_unchanged(path, expected, where)
            raise
        self._check_unchanged(path, expected, where)
        return data

    def _check_unchanged(self, path: str, expected: Status, where: object) -> None:
        if expected.version is not None and self.status(path, where) != expected:
            raise changed(where)


def _afresh(fs: Any) -> Any:
    """The client with its cached listings dropped, since they would hide others' writes."""
    fs.invalidate_cache()
    return fs


def _is_disconnection(error: Exception) -> bool:
    said = str(error)  # paramiko has no class for this, and ftplib gives the server's code
    return isinstance(error, EOFError | ConnectionError | TimeoutError) or said.startswith(
        ("Socket is closed", "Server connection dropped", "421 ")
    )

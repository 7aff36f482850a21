"""Local writes that survive an error, a kill or a power cut: write aside, sync, then rename."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import IO, Any, Protocol
from weakref import WeakSet

from weightpack._core.errors import NotFoundError, StorageError, WeightpackError
from weightpack._core.readers import EVERYONE, Readers
from weightpack._core.tensor import Bytes
from weightpack._storage import asides, locks
from weightpack._storage.base import Location, Sink
from weightpack._storage.permissions import Permissions, mask_in

BINARY = getattr(os, "O_BINARY", 0)
OPEN_FILES_ARE_PINNED = sys.platform == "win32"
"""Whether a file that is open can be neither replaced nor deleted."""

_CAN_PREALLOCATE = sys.platform == "linux" and sys.maxsize > 2**32  # its offsets have 64 bits
_BATCH_BYTES = 256 << 10
_WRITEBACK_BYTES = 8 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOTTY, errno.EPERM)
_WAYS_OUT = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some space, or write to another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


class Holder(Protocol):
    def let_go_of(self, path: str) -> None: ...


holders: WeakSet[Holder] = WeakSet()
"""Our own open files, which Windows needs closed before their paths are replaced or deleted."""


def failure(where: object, verb: str, error: OSError) -> WeightpackError:
    if isinstance(error, WeightpackError):
        return error
    way_out = _WAYS_OUT.get(error.errno or 0, "Check the path, its permissions and the disk.")
    kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
    explained = kind(f"Can't {verb} {where}: {error.strerror or error}. {way_out}")
    explained.errno = error.errno
    return explained


@contextmanager
def explained(where: object, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(where, verb, error) from None


class LocalSink(Sink):
    def __init__(self, descriptor: int, folder: str) -> None:
        self._descriptor = descriptor
        self._folder = folder
        self._batch = bytearray()
        self._gap = 0
        self._written_back = 0

    def write(self, data: Bytes) -> None:
        if len(data) < _BATCH_BYTES:
            self._batch += data
            self.position += len(data)
            if len(self._batch) >= _BATCH_BYTES:
                self.flush()
                self._keep_disk_busy()
            return
        self.flush()
        self._write(data)
        self.position += len(data)
        self._keep_disk_busy()

    def reserve(self, size: int) -> None:
        self._gap = self.position
        self.write(bytes(size))

    def fill(self, data: Bytes) -> None:
        self.flush()
        os.lseek(self._descriptor, self._gap, os.SEEK_SET)
        self._write(data)
        os.lseek(self._descriptor, self.position, os.SEEK_SET)

    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        import tempfile

        return tempfile.TemporaryFile(dir=self._folder)

    def flush(self) -> None:
        batch, self._batch = self._batch, bytearray()
        self._write(batch)

    @contextmanager
    def preallocated(self, size: int) -> Iterator[None]:
        """Claim about `size` bytes of the disk at once, which takes a third off each write's work.

        If the file system can't, or is nearly full, the writes find their room as usual.
        """
        is_worth_it = _CAN_PREALLOCATE and size >= _WRITEBACK_BYTES
        if is_worth_it and 2 * size < shutil.disk_usage(self._folder).free:
            _linux_calls().fallocate(self._descriptor, _KEEP_SIZE, 0, size)
        yield
        if is_worth_it and self.position < size:
            self.flush()
            os.ftruncate(self._descriptor, self.position)  # gives back the rest

    def _keep_disk_busy(self) -> None:
        if self.position - self._written_back >= _WRITEBACK_BYTES:
            self.start_writeback()

    def start_writeback(self) -> None:
        """Have the disk work while we do, so that the final sync finds little left."""
        if sys.platform == "linux":
            size = self.position - self._written_back
            _linux_calls().sync_file_range(
                self._descriptor, self._written_back, size, _START_WRITING
            )
        self._written_back = self.position

    def _write(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest[: 1 << 30]) :]


@cache
def _linux_calls() -> Any:
    """The C library, for two calls that do better than their POSIX kin in `os`.

    Unlike `posix_fadvise`, `sync_file_range` leaves the data in the page cache for the next reader.
    Unlike `posix_fallocate`, `fallocate` never falls back on writing zeros.
    """
    from ctypes import CDLL, c_int, c_int64, c_uint

    library = CDLL(None)
    library.sync_file_range.argtypes = c_int, c_int64, c_int64, c_uint
    library.fallocate.argtypes = c_int, c_int, c_int64, c_int64
    return library


@contextmanager
def create(
    path: str, where: Location, *, sync: bool = False, mode: int = 0o666, size: int = 0
) -> Iterator[Sink]:
    with explained(where, "write"):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | BINARY, mode)
        try:
            sink = LocalSink(descriptor, os.path.dirname(path))
            with sink.preallocated(size):
                yield sink
            sink.flush()
            if sync:
                _sync(descriptor)
            else:
                sink.start_writeback()
        finally:
            os.close(descriptor)


@contextmanager
def exclusive(path: str, where: Location) -> Iterator[None]:
    folder, name = os.path.split(os.path.realpath(path))
    with explained(where, "write"):
        made = make_folders(folder)
        try:
            with locks.file(os.path.join(folder, f".{name[:56]}.lock.partial"), where):
                yield
        finally:
            _remove_if_empty(made)


@contextmanager
def commit_file(
    path: str,
    where: Location,
    replace: bool,
    earlier: Iterable[str] = (),
    readers: Readers = EVERYONE,
    size: int = 0,
) -> Iterator[Sink]:
    with _beside(path, where) as (aside, path):
        permissions = Permissions.narrowest([path, *earlier])
        mode = 0o600 if permissions else 0o666 & mask_in(os.path.dirname(path), readers)
        with create(aside, where, sync=True, mode=mode, size=size) as sink:
            if permissions:
                permissions.limited_to(readers).give_to(aside)
            yield sink
        if replace:
            _unpin(path)
            os.replace(aside, path)
        else:
            _rename_unless_taken(aside, path, where)


@contextmanager
def commit_folder(
    path: str, where: Location, replace: bool, readers: Readers = EVERYONE
) -> Iterator[str]:
    with _beside(path, where) as (aside, path):
        os.mkdir(aside, 0o777 & mask_in(os.path.dirname(path), readers))
        with _with_permissions_of(path, aside, readers):
            yield aside
        if not readers.everyone:  # a file stays private when it is moved out of the folder
            for file in _files_in(aside):
                if permissions := Permissions.narrowest([file]):
                    permissions.limited_to(readers).give_to(file)
        _sync_folder(aside)
        if not (os.path.isdir(path) and os.listdir(path)):
            with suppress(FileNotFoundError):
                os.rmdir(path)
            os.rename(aside, path)  # fails if another writer got there first
        elif not replace:
            raise where.already_exists()
        elif not _exchange(aside, path):
            _exchange_in_steps(aside, path)


def duplicate(path: str, target: str) -> None:
    target = os.path.realpath(target)
    with asides.owned(target) as aside:
        try:
            os.link(path, aside)
        except OSError:  # a file system without hard links
            os.close(os.open(aside, os.O_WRONLY | os.O_CREAT, 0o600))
            shutil.copyfile(path, aside)
            sync_files([aside])
            if permissions := Permissions.narrowest([path]):
                permissions.give_to(aside)
        _unpin(target)
        os.replace(aside, target)
        _sync_folder(os.path.dirname(target))


def remove(path: str) -> None:
    _unpin(path)
    with suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            aside = path if asides.ASIDE.fullmatch(os.path.basename(path)) else asides.unowned(path)
            os.rename(path, aside)  # so that nobody sees half of it
            shutil.rmtree(aside)
        else:
            os.unlink(path)


def sync_files(paths: list[str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDWR | BINARY)
        try:
            # Only the last needs the full sync, which empties the drive's cache for them all.
            (_sync if path == paths[-1] else os.fsync)(descriptor)
        finally:
            os.close(descriptor)


def make_folders(path: str) -> list[str]:
    """Make `path` and its parents, durably. Returns those that are new, deepest first."""
    if os.path.isdir(path):
        return []
    if os.path.dirname(path) == path:
        raise FileNotFoundError(errno.ENOENT, f"there is no drive or share {path}")
    made = make_folders(os.path.dirname(path))
    os.makedirs(path, exist_ok=True)
    try:
        _sync_folder(os.path.dirname(path))
    except BaseException:
        _remove_if_empty([path, *made])
        raise
    return [path, *made]


@contextmanager
def _beside(path: str, where: Location) -> Iterator[tuple[str, str]]:
    """Give a free name beside `path`. At the end, whatever has that name is deleted."""
    path = os.path.realpath(path)  # a link to the destination stays a link
    folder = os.path.dirname(path)
    with explained(where, "write"):
        made = make_folders(folder)
        try:
            with asides.owned(path) as aside:
                yield aside, path
                _sync_folder(folder)
        finally:
            _remove_if_empty(made)


def _remove_if_empty(folders: list[str]) -> None:
    with suppress(OSError):
        for folder in folders:
            os.rmdir(folder)


@contextmanager
def _with_permissions_of(path: str, aside: str, readers: Readers) -> Iterator[None]:
    """Give the folder `aside`, and the files put in it, the permissions of the folder `path`."""
    if not os.path.isdir(path) or not (of_folder := Permissions.narrowest([path])):
        yield
        return
    of_folder = of_folder.limited_to(readers)
    of_files = Permissions.narrowest(_files_in(path))
    is_private = of_files is not None and not of_files.mode & stat.S_IROTH
    (of_folder._replace(mode=of_folder.mode & ~0o77) if is_private else of_folder).give_to(aside)
    yield
    if of_files:
        for file in _files_in(aside):
            of_files.give_to(file)
    of_folder.give_to(aside)


def _files_in(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in os.listdir(folder)]


def _unpin(path: str) -> None:
    for holder in list(holders):
        holder.let_go_of(path)


def _sync(descriptor: int) -> None:
    """Sync to the disk, with macOS's full sync, since its `fsync` stops at the drive's cache."""
    if sys.platform != "win32":
        import fcntl

        if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
            try:
                fcntl.fcntl(descriptor, full_sync)
                return
            except OSError as error:
                if error.errno not in _NOT_OFFERED:
                    raise
    os.fsync(descriptor)


def _sync_folder(path: str) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
    finally:
        os.close(descriptor)


def _rename_unless_taken(aside: str, path: str, where: Location) -> None:
    try:
        os.link(aside, path)  # unlike a rename, fails if another writer got there first
        os.unlink(aside)
    except OSError as error:
        if os.path.lexists(path):
            raise where.already_exists() from None
        if error.errno not in _NOT_OFFERED:
            raise
        os.rename(aside, path)


def _exchange(one: str, other: str) -> bool:
    """Swap two paths in one step. False if the system or the file system can't."""
    if sys.platform == "win32":
        return False
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    at_cwd, swap = -100, 2
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(at_cwd, os.fsencode(one), at_cwd, os.fsencode(other), swap)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(os.fsencode(one), os.fsencode(other), swap)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _NOT_OFFERED:
        raise OSError(code, os.strerror(code))
    return not failed


def _exchange_in_steps(aside: str, path: str) -> None:
    """Swap two folders by renames, where `_exchange` can't.

    If the process dies half way, the old folder is whole under a name that nothing deletes.
    """
    previous = f"{path}.previous-{os.urandom(4).hex()}"
    try:
        os.rename(path, previous)
        os.rename(aside, path)
    finally:
        if os.path.isdir(previous):
            os.rename(previous, aside if os.path.isdir(path) else path)

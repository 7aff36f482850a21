"""Whatever goes wrong in a write, the destination is the old archive or the new one, whole."""

import errno
import itertools
import os
import shutil
import stat
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import CONTAINERS, command, fingerprint, random, snapshot

import weightpack as wp
from weightpack._core import errors
from weightpack._storage import durable

OLD, NEW = {"w": random(5), "old": random(2)}, {"w": random(300_000), "new": random(3)}
WRITERS = [*CONTAINERS, "z.npz", "z.h5", "a.safetensors", "a.ckpt"]
CALLS = [(os, name) for name in ("write", "fsync", "replace", "rename", "link", "mkdir")]
CALLS += [(durable, "_exchange")]


def save(destination, tensors):
    wp.save(destination, tensors, compress=destination.name.startswith("z"))


def state(destination):
    if not any(
        not p.name.startswith(".") and ".data-" not in p.name for p in destination.parent.iterdir()
    ):
        return "absent"
    found = fingerprint(wp.load(destination))
    return next(name for name, t in (("old", OLD), ("new", NEW)) if fingerprint(t) == found)


def intercept(patch, hook):
    """Call `hook` in place of each write, sync and rename."""
    for module, name in CALLS:
        patch.setattr(module, name, partial(hook, getattr(module, name)))


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=type
)
@pytest.mark.parametrize("before", ["old", "absent"])
@pytest.mark.parametrize("name", [*WRITERS, "no-exchange"])
def test_a_failure_at_each_call(tmp_path, monkeypatch, name, before, error):
    if name == "no-exchange":
        monkeypatch.setattr(durable, "_exchange", lambda one, other: False)
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        folder.mkdir()
        if before == "old":
            save(folder / name, OLD)
        earlier = snapshot(folder)

        def hook(real, *arguments, failing=failing, calls=calls, **options):
            if next(calls) == failing:
                raise error
            return real(*arguments, **options)

        with monkeypatch.context() as patch:
            intercept(patch, hook)
            try:
                save(folder / name, NEW)
            except (wp.WeightpackError, KeyboardInterrupt):
                assert state(folder / name) == "new" or snapshot(folder) == earlier
                assert not list(folder.glob(".*"))
                continue
        assert state(folder / name) == "new"
        if next(calls) <= failing:
            break
    assert failing >= 4


class Disk:
    """Knows what has been synced: each file's bytes and each folder's entries, by inode."""

    def __init__(self, root):
        self.root, self.synced, self.held = root, {}, {}
        for path in (root, *root.rglob("*")):
            self.record(path)

    def inode(self, path):
        number = os.stat(path).st_ino
        if number not in self.held:
            self.held[number] = os.open(path, os.O_RDONLY)  # so that it is not used again
        return number

    def entries(self, folder):
        return {path.name: self.inode(path) for path in Path(folder).iterdir()}

    def record(self, path):
        self.synced[self.inode(path)] = self.entries(path) if path.is_dir() else path.read_bytes()

    def after_power_loss(self, target, entries):
        target.mkdir()
        for name, number in entries.items():
            if stat.S_ISDIR(os.fstat(self.held[number]).st_mode):
                self.after_power_loss(target / name, self.synced.get(number, {}))
            else:
                (target / name).write_bytes(self.synced.get(number, b""))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
@pytest.mark.parametrize("before", ["old", "absent"])
@pytest.mark.parametrize("name", WRITERS)
def test_power_loss_after_each_call(tmp_path, monkeypatch, name, before):
    root, image, seen, busy = tmp_path / "disk", tmp_path / "image", [], []
    root.mkdir()
    if before == "old":
        save(root / name, OLD)
    disk, fsync = Disk(root), os.fsync

    def survivors():
        # A rename may reach the disk before it is synced, or not.
        for entries in (disk.entries(root), disk.synced[disk.inode(root)]):
            disk.after_power_loss(image, entries)
            yield state(image / name)
            shutil.rmtree(image)

    def hook(real, *arguments, **options):
        result = real(*arguments, **options)
        if not busy:
            busy.append(True)
            if real is fsync:
                disk.record(Path(os.readlink(f"/proc/self/fd/{arguments[0]}")))
            seen.extend(survivors())
            busy.clear()
        return result

    with monkeypatch.context() as patch:
        intercept(patch, hook)
        save(root / name, NEW)
    assert set(seen) == {before, "new"}
    assert list(survivors()) == ["new", "new"]
    for descriptor in disk.held.values():
        os.close(descriptor)


@pytest.mark.parametrize("name", WRITERS)
def test_a_disk_that_really_fills_up(tmp_path, name):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    save(tmp_path / "source.npz", NEW), save(tmp_path / "out" / name, OLD)
    before, flags = snapshot(tmp_path), ["--force", *["--compress"] * name.startswith("z")]
    done = command(
        "convert",
        tmp_path / "source.npz",
        tmp_path / "out" / name,
        *flags,
        status=2,
        preexec_fn=limit,
        env={"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would leave a broken .pyc for good
    )
    assert "Can't write" in done.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", WRITERS)
def test_replacing_keeps_permissions_narrow(tmp_path, name):
    def files():
        return [p for p in tmp_path.rglob("*") if p.is_file() and p.name != "checkpoint"]

    save(tmp_path / name, OLD)
    group = 1234 if os.geteuid() == 0 else os.getgroups()[-1] if os.getgroups() else os.getegid()
    for file in files():
        os.chown(file, -1, group)
        file.chmod(0o640)
    save(tmp_path / name, NEW)
    assert {(p.stat().st_mode & 0o777, p.stat().st_gid) for p in files()} == {(0o640, group)}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("key", ["\ud800", "\udc80", "\udcc3\udca9", "\ud83d" + "\ude00", "a\0b"])
@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
def test_a_name_that_is_saved_is_loaded(tmp_path, name, key):
    try:
        save(tmp_path / "new" / name, {key: random(2)})
    except errors.UnsupportedError:
        assert not os.listdir(tmp_path)
    else:
        assert list(wp.load(tmp_path / "new" / name)) == [key]


@pytest.mark.skipif(np.__version__.startswith("1."), reason="needs more than 32 axes")
@pytest.mark.parametrize("name", WRITERS)
def test_a_rank_that_would_not_load_is_not_saved(tmp_path, name):
    with pytest.raises(errors.UnsupportedError, match="rank"):
        save(tmp_path / name, {"w": np.ones((1,) * 33)})
    assert not os.listdir(tmp_path)


def test_destinations_that_would_not_be_read_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wp.save("model", OLD, format="ckpt")
    Path("mine").mkdir(), Path("mine/notes").touch(), Path("mine/.weightpack-unfinished").touch()
    before = snapshot(tmp_path)
    refused = {"-": None, "mine": None, "model": "dir", "model.index": "npz", "checkpoint": "ckpt"}
    for destination, format in refused.items():
        with pytest.raises((errors.UsageError, errors.ExistsError)):
            wp.save(destination, NEW, format=format)
    assert snapshot(tmp_path) == before


def test_two_dots_after_a_link(tmp_path):
    (tmp_path / "far" / "below").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/below")
    wp.save(tmp_path / "link/../a.npz", OLD)
    assert sorted(os.listdir(tmp_path)) == ["far", "link"]
    assert state(tmp_path / "far/a.npz") == state(tmp_path / "link/../a.npz") == "old"
    with pytest.raises(errors.NotFoundError):
        wp.load(tmp_path / "far/absent/../a.npz")


@pytest.mark.parametrize("backdated", [False, True])
@pytest.mark.parametrize("kind", ["npy", "contiguous", "chunked"])
def test_a_file_that_is_rewritten_in_place(tmp_path, kind, backdated):
    path = tmp_path / ("w.npy" if kind == "npy" else "w.h5")

    def write(value):
        if kind == "npy":
            np.save(path, np.full(9, value))
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("w", data=np.full(9, value), chunks=kind == "chunked" or None)
        if backdated:
            os.utime(path, (1, 1))

    write(1)
    with wp.open(path) as archive:
        assert archive["w"][0] == 1
        write(2)
        with pytest.raises(errors.StorageError, match="changed while"):
            archive["w"]


def test_a_file_that_is_only_moved_reads_on(tmp_path):
    np.save(path := tmp_path / "w.npy", np.ones(2))
    with wp.open(path) as archive:
        for change in (partial(path.chmod, 0o400), partial(path.rename, tmp_path / "other")):
            change()
            assert archive["w"][0] == 1


def test_the_drive_is_flushed_where_fsync_does_not(tmp_path, monkeypatch):
    import fcntl

    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda fd, call: flushed.append((os.fstat(fd).st_ino, call))
    )
    save(tmp_path / "a.npz", OLD)
    assert flushed == [(path.stat().st_ino, 51) for path in (tmp_path / "a.npz", tmp_path)]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
@pytest.mark.parametrize("name", WRITERS)
def test_converting_in_place_where_open_files_are_pinned(tmp_path, monkeypatch, name):
    def replace(source, target, real=os.replace):
        if target in (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()):
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    save(tmp_path / name, OLD)
    monkeypatch.setattr(durable, "OPEN_FILES_ARE_PINNED", True)
    monkeypatch.setattr(os, "replace", replace)
    wp.convert(tmp_path / name, tmp_path / name, overwrite=True, include="w")
    assert list(wp.load(tmp_path / name)) == ["w"]


def test_a_missing_drive(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(errors.NotFoundError, match="no drive"):
        patch.setattr(os.path, "isdir", lambda path: False)
        save(tmp_path / "a.npz", OLD)

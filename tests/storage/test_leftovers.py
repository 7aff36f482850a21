"""What a killed write left goes with the next write that succeeds, and nothing else does."""

import errno
import os

import pytest
from helpers import python, random, refused

import weightpack as wp
from weightpack._storage import locate

fcntl = pytest.importorskip("fcntl")

KILLED = """import os, sys, numpy, weightpack
os.fsync = lambda descriptor: os._exit(9)
weightpack.save(sys.argv[1], {"w": numpy.ones(3)})"""


def hidden(folder):
    return {path.name for path in folder.glob(".*")}


def left_by_a_kill(destination):
    assert python("-c", KILLED, destination, check=False).returncode == 9
    assert hidden(destination.parent)
    return hidden(destination.parent)


@pytest.mark.parametrize("name", ["a.npz", "a", "a.ckpt"])
def test_the_next_write_clears_up(tmp_path, name):
    left_by_a_kill(tmp_path / name)
    (stranger := tmp_path / f".{name}.0123456789ab.partial").write_text("mine")
    wp.save(tmp_path / name, {"w": random(2)})
    assert hidden(tmp_path) == {stranger.name}


def test_a_live_writer_is_spared_and_no_folder_is_listed(tmp_path, monkeypatch):
    place = locate(tmp_path / "a")
    with monkeypatch.context() as patch, place.commit_file(replace=True) as slow:
        patch.delattr(os, "listdir"), patch.delattr(os, "scandir")
        slow.write(b"slow")
        with place.commit_file(replace=True) as quick:
            quick.write(b"quick")
    assert (tmp_path / "a").read_bytes() == b"slow" and not hidden(tmp_path)


def test_it_stays_after_a_failed_write_and_where_there_are_no_locks(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOLCK, "Not here")

    left = left_by_a_kill(tmp_path / "a.npz")
    with monkeypatch.context() as patch, refused("Not here"):
        patch.setattr(os, "fsync", fail)
        wp.save(tmp_path / "a.npz", {"w": random(2)})
    monkeypatch.setattr(fcntl, "flock", fail)
    wp.save(tmp_path / "a.npz", {"w": random(2)})
    assert hidden(tmp_path) == left

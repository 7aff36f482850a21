"""A copy is no more readable than its source."""

import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

import weightpack as wp

NAMES = ["a", "a.npz", "a.h5", "a.safetensors", "a.ckpt"]
TENSORS = {"w": np.ones(3, "f4")}


@pytest.fixture(autouse=True)
def usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def source(name, mode):
    wp.save(f"in/{name}", TENSORS)
    for file in Path("in").rglob("*"):
        if file.is_file():
            file.chmod(mode)
    return f"in/{name}"


def granted():
    """What the group and the others may do with each file of the copy."""
    files = (file for file in Path("out").rglob("*") if file.is_file())
    return {file.stat().st_mode & 0o77 for file in files if file.name != "checkpoint"}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
@pytest.mark.parametrize("name", NAMES)
def test_each_format_from_and_to(name, mode):
    path = source(name, mode)
    for _ in ("new", "replaced"):
        wp.convert(path, f"out/{name}", overwrite=True, dtype="float16")
        assert granted() == {mode & 0o77}
        for file in Path("out").rglob("*"):
            file.chmod(0o755 if file.is_dir() else 0o644)


@pytest.mark.parametrize(
    "derive",
    [
        wp.load,
        lambda path: wp.edit(path, rename={"w": "v"}, no_optimizer=True),
        lambda path: wp.average([path, TENSORS]),
        lambda path: wp.open([{"b": np.ones(1)}, path]),
        lambda path: {"nested": wp.open(path)},
    ],
)
def test_whatever_is_made_of_a_private_file(derive):
    wp.save("out/b.npz", derive(source("a.npz", 0o600)))
    assert granted() == {0}


def test_a_private_tar_file_and_a_file_object():
    with tarfile.open("a.tar", "w") as tar:
        tar.add(source("a.npz", 0o644), "a.npz")
    os.chmod("a.tar", 0o600)
    with open("a.tar", "rb") as stream:
        for number, given in enumerate(["a.tar", "a.tar/a.npz", stream]):
            wp.convert(given, f"out/{number}.npz")
    assert granted() == {0}

"""Format version 1 is frozen: its golden files open, and the specification is enough."""

import json
import math
import runpy
import struct

import h5py
import numpy as np
import pytest
from fastcrc import crc32
from helpers import ROOT, assert_same, roles

import weightpack as wp

MADE = runpy.run_path(str(ROOT / "fixtures" / "make.py"))
GOLDEN = ROOT / "fixtures" / "v1"


@pytest.mark.parametrize("name", MADE["GOLDEN_FILES"])
def test_golden_files_open_whole(name):
    with wp.open(GOLDEN / name) as archive:
        assert_same(archive, MADE["golden_tensors"]())
        assert (archive.step, archive.metadata) == (7, MADE["GOLDEN_METADATA"])
    assert roles(GOLDEN / name)["net/w/Adam_1"] == ("slot", "net/w", "v")
    assert wp.verify(GOLDEN / name).ok


def read_by_the_specification(path):
    """Written from docs/reference/archive-specification.md. It gives each tensor's payload."""
    if path.is_dir():
        text = (path / "weightpack.json").read_bytes()
    elif path.suffix == ".npz":
        _, start, size, _, _ = path.read_bytes()[-84:].split()
        text = path.read_bytes()[int(start) :][: int(size)]
    else:
        with h5py.File(path) as file:
            text = file[file.attrs["weightpack"]][()].tobytes()
    header = json.loads(text)
    top = [header.get(key) for key in ("step", "layout", "metadata", "hyperparameters")]
    keys = "name dtype shape crc32c place offset nbytes deflated"
    keys += " role variable slot optimizer quantity label address"
    rows = [[entry.get(key) for key in keys.split()] for entry in header["tensors"]]
    covered = json.dumps([top, rows], separators=(",", ":"), sort_keys=True)
    assert crc32.iscsi(covered.encode()) == int(header["checksum"], 16)
    for entry in header["tensors"]:
        size = entry.get("nbytes") or math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
        file = path / entry["place"] if path.is_dir() else path
        payload = file.read_bytes()[entry["offset"] :][:size]
        assert crc32.iscsi(payload) == int(entry["crc32c"], 16)
        yield entry["name"], payload


@pytest.mark.parametrize("name", ["golden", "golden.npz", "golden.h5"])
def test_a_reader_written_from_the_specification(tmp_path, name):
    tensors = MADE["golden_tensors"]()
    expected = {name: array.tobytes() for name, array in tensors.items()}
    expected["words"] = struct.pack("<3Q", 0, 2, 2) + b"a\0\xff\xfe"
    wp.save(tmp_path / name, tensors)
    for path in (GOLDEN / name, tmp_path / name):
        assert dict(read_by_the_specification(path)) == expected

"""One conformance suite for the three containers."""

import json
import os
import shutil
import subprocess
import time
import zipfile

import h5py
import jsonschema
import ml_dtypes
import numpy as np
import pytest
from helpers import (
    ML_DTYPES,
    NUMPY_DTYPES,
    ROOT,
    RUN,
    arrays,
    assert_same,
    python,
    random,
    refused,
    snapshot,
    strings,
    warns,
)
from hypothesis import given
from hypothesis import strategies as st

import weightpack as wp

AWKWARD = [
    *("file", "allow_pickle", "w", "w.npy", "w/Adam", "a//b", "a/b", "a__b", "W", "../x", "/abs"),
    *("CON", "x" * 300, "x" * 301, "a\\b", "nul\0", ".", "w:0", "dir/", "é/重み", ".weightpack"),
]


def test_every_dtype_survives(path):
    tensors = {d.name: np.arange(6).reshape(2, 3).astype(d) for d in NUMPY_DTYPES + ML_DTYPES}
    tensors |= {"scalar": np.float32(2), "empty": np.zeros((0, 3)), "s": strings(b"a\0", b"\xff")}
    wp.save(path, tensors)
    assert_same(wp.load(path), tensors)
    assert_same(wp.load(path, mmap=True), tensors)
    assert wp.verify(path).ok


@given(
    st.dictionaries(st.text(min_size=1, max_size=12), arrays(NUMPY_DTYPES + ML_DTYPES), max_size=5)
)
def test_any_tensors_under_any_names_go_round_all_containers(tmp_path_factory, tensors):
    folder = tmp_path_factory.mktemp("round")
    wp.save(folder / "0.npz", tensors, step=3, metadata={"a": [1.5, None]})
    chain = ["0.npz", "1.h5", "2", "3.h5", "4.npz", "5.npz"]
    for number, name in enumerate(chain[1:]):
        wp.convert(folder / chain[number], folder / name, compress=name[0] in "34")
        assert_same(wp.load(folder / name), tensors)
    assert (folder / "5.npz").read_bytes() == (folder / "0.npz").read_bytes()


def test_awkward_names_stay_apart_and_inside(path):
    tensors = {name: np.full(2, number) for number, name in enumerate(AWKWARD)}
    wp.save(path, tensors)
    assert list(wp.load(path)) == AWKWARD
    assert_same(wp.load(path), tensors)
    assert os.listdir(path.parent) == [path.name]


def test_views_and_byte_orders_keep_their_values(path):
    base = random(700, 500)
    tensors = {
        "t": base.T,
        "f": np.asfortranarray(base),
        "big": base.astype(">f4"),
        "s": base[::2, ::-3],
    }
    wp.save(path, tensors)
    for name, array in wp.load(path).items():
        assert array.dtype == np.float32
        np.testing.assert_array_equal(array, tensors[name])


def test_save_takes_nested_array_likes(path):
    wp.save(path, {"a": {"b": [1, 2], "c": 0.5}, "layers": [random(2), random(3)], "text": "é"})
    expected = {"a/b": np.array([1, 2]), "a/c": np.array(0.5), "text": "é".encode()}
    assert_same(wp.load(path), expected | {"layers/0": random(2), "layers/1": random(3)})


def test_step_and_metadata(path):
    metadata = {"long": "x" * 100_000, "nested": {"lr": np.float32(0.5), "top": float("inf")}}
    wp.save(path, {"w": random(2, 3)}, step=np.int64(9), metadata=metadata)
    with wp.open(path) as archive:
        assert (archive.step, archive.metadata) == (9, metadata)
        assert (archive.info["w"].dtype, archive.info["w"].shape) == (np.float32, (2, 3))
        with pytest.raises(KeyError, match="Did you mean 'w'"):
            archive["ww"]


def test_same_tensors_give_the_same_bytes(path, tmp_path):
    for folder in ("one", "two"):
        wp.convert(RUN, tmp_path / folder / path.name)
        time.sleep(1.1 if folder == "one" else 0)  # so that a clock would show
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "two")


def test_one_long_string_does_not_pad_the_others(path):
    wp.save(path, {"s": strings(b"x" * 100_000, *[b"a"] * 1000)})
    assert sum(len(data or b"") for data in snapshot(path.parent).values()) < 130_000


def test_converting_onto_itself_and_overwriting_a_map(path):
    old = {"w": random(100, 100)}
    wp.save(path, old)
    mapped = wp.load(path, mmap=True)
    assert not mapped["w"].flags.writeable
    wp.convert(path, path, overwrite=True)
    assert_same(wp.load(path), old)
    wp.save(path, {"v": random(2)})
    assert_same(mapped, old)
    assert list(wp.load(path)) == ["v"]


def test_nothing_is_replaced_unasked(path):
    wp.save(path, {"w": random(2)})
    before = snapshot(path.parent)
    with refused("--force"):
        wp.convert(RUN, path)
    with refused("never pickled"):
        wp.save(path, {"w": object()})
    assert snapshot(path.parent) == before


def test_a_directory_that_is_no_archive_is_never_replaced(path):
    path.mkdir()
    (path / "thesis.tex").write_text("years")
    with refused("directory"):
        wp.convert(RUN, path, overwrite=True)
    assert os.listdir(path) == ["thesis.tex"]


def test_a_strangers_file_in_an_archive_is_never_deleted(tmp_path):
    wp.convert(RUN, tmp_path / "a")
    (tmp_path / "a" / "notes.txt").write_text("years")
    before = snapshot(tmp_path)
    with refused("notes.txt"):
        wp.convert(RUN, tmp_path / "a", overwrite=True)
    assert (tmp_path / "a" / "notes.txt").read_text() == "years"
    assert snapshot(tmp_path) == before


def test_unknown_ending_lists_the_known(tmp_path):
    with refused(r"\.npz, \.h5"):
        wp.convert(RUN, tmp_path / "model.zip")
    wp.convert(RUN, tmp_path / "model.zip", format="npz")
    assert wp.diff(RUN, tmp_path / "model.zip").equal


@pytest.mark.parametrize("compress", [False, True])
def test_numpy_opens_an_npz(tmp_path, compress):
    tensors = {"file": random(3), "a/b:0": random(600, 600), "é": np.zeros(1 << 20)}
    wp.save(tmp_path / "a.npz", tensors | {"h": np.ones(2, ml_dtypes.bfloat16)}, compress=compress)
    with np.load(tmp_path / "a.npz") as plain:
        assert plain.files == [*tensors, "h"]
        assert plain["h"].dtype == np.dtype([("bfloat16", "<u2")])
        assert_same({name: plain[name] for name in tensors}, tensors)
    assert zipfile.ZipFile(tmp_path / "a.npz").testzip() is None
    assert ((tmp_path / "a.npz").stat().st_size < 2e6) == compress
    if shutil.which("unzip"):
        subprocess.run(["unzip", "-tq", tmp_path / "a.npz"], check=True)


def test_npz_data_is_aligned(tmp_path):
    wp.save(tmp_path / "a.npz", {"x" * n: np.ones(n, np.int8) for n in range(1, 70)})
    assert {a.ctypes.data % 64 for a in wp.load(tmp_path / "a.npz", mmap=True).values()} == {0}


def test_npz_of_more_members_than_plain_zip_holds(tmp_path):
    wp.save(tmp_path / "a.npz", {str(n): np.int32(n) for n in range(66_000)})
    with np.load(tmp_path / "a.npz") as plain:
        assert (len(plain.files), plain["65999"]) == (66_000, 65_999)


def test_an_npz_that_another_tool_changed_opens_as_plain(tmp_path):
    wp.save(tmp_path / "a.npz", {"w": random(2)}, step=1)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive, archive.open("v.npy", "w") as member:
        np.save(member, random(3))
    with warns("another tool"):
        assert_same(wp.load(tmp_path / "a.npz"), {"w": random(2), "v": random(3)})


@pytest.mark.parametrize("compress", [False, True])
def test_h5py_opens_an_h5(tmp_path, compress):
    tensors = {"w": random(700, 600), "a/b:0": np.array(True), "c": random(2) * 1j}
    wp.save(tmp_path / "a.h5", tensors | {"w/Adam": random(2)}, compress=compress)
    with h5py.File(tmp_path / "a.h5") as file:
        assert_same({name: file[name][()] for name in tensors}, tensors)
        assert file["w"].compression == ("gzip" if compress else None)


def test_an_h5_that_another_tool_changed_opens_as_plain(tmp_path):
    wp.save(tmp_path / "a.h5", {"w": random(2)})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["v"] = random(3)
    with warns("another tool"):
        assert_same(wp.load(tmp_path / "a.h5"), {"w": random(2), "v": random(3)})


def test_directory_has_readable_files_and_a_valid_header(tmp_path):
    wp.save(tmp_path / "a", {"conv/kernel:0": random(2)})
    np.testing.assert_array_equal(np.load(tmp_path / "a" / "conv__kernel.npy"), random(2))
    schema = json.loads((ROOT / "schemas" / "header.schema.json").read_text())
    jsonschema.validate(json.loads((tmp_path / "a" / "weightpack.json").read_text()), schema)


def test_header_versions_unknown_fields_and_line_ends(tmp_path):
    wp.save(tmp_path / "a", {"w": random(2)})
    file = tmp_path / "a" / "weightpack.json"
    header = json.loads(file.read_text()) | {"version": "1.7", "new": 1}
    header["tensors"][0]["newer"] = 2
    file.write_text(json.dumps(header, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same(wp.load(tmp_path / "a"), {"w": random(2)})
    file.write_text(json.dumps(header | {"version": "2.0"}))
    with refused(r"version '2\.0'"):
        wp.open(tmp_path / "a")


@pytest.mark.parametrize("compress", [False, True])
def test_an_h5_opens_without_the_library_until_another_tool_changes_it(tmp_path, compress):
    path, tensors = tmp_path / "a.h5", {"big": random(700, 3, 500), "one": np.float32(1)}
    wp.save(path, tensors | {"none": np.zeros((0, 2)), "x": random(4)}, compress=compress)
    script = "import sys, weightpack; weightpack.load(sys.argv[1]); print('h5py' in sys.modules)"
    assert python("-c", script, path).stdout.strip() == "False"
    index = path.read_bytes()[-4096:]
    with h5py.File(path, "r+") as file:
        assert_same({name: file[name][()] for name in tensors}, tensors)
        file.move("x", "y")
    path.write_bytes(path.read_bytes() + index)
    with warns("changed by another tool"):
        assert "y" in wp.load(path)

"""Files from NumPy, h5py and safetensors."""

import json
import os
import pickle
from collections import OrderedDict

import h5py
import numpy as np
import pytest
import safetensors.numpy
from helpers import NUMPY_DTYPES, RUN, assert_same, command, random, refused, roles, strings

import weightpack as wp

PLAIN = {"a/w": random(3, 4), "f": np.asfortranarray(random(2, 5)), "n": np.int64(3)}


def save_pickle(path, data):
    with open(path, "wb") as file:
        header = {"descr": "|O", "fortran_order": False, "shape": ()}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(data)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_plain_npz(tmp_path, save):
    with open(tmp_path / "parameters", "wb") as file:
        save(file, **PLAIN, big=random(4).astype(">f4"), text=np.array(["é", "bc"]))
    expected = PLAIN | {"big": random(4), "text": strings("é".encode(), b"bc")}
    assert_same(wp.load(tmp_path / "parameters"), expected)


def test_a_lone_npy_takes_its_files_stem(tmp_path):
    np.save(tmp_path / "table.npy", random(3, 2))
    assert_same(wp.load(tmp_path / "table.npy"), {"table": random(3, 2)})


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_dicts_and_lists(tmp_path, protocol):
    tree = OrderedDict(conv1=[random(2, 3), random(3)], fc={"w": np.asfortranarray(random(3, 4))})
    save_pickle(tmp_path / "net.npy", pickle.dumps(np.array(tree, object), protocol))
    expected = {"conv1/0": random(2, 3), "conv1/1": random(3), "fc/w": random(3, 4)}
    assert_same(wp.load(tmp_path / "net.npy"), expected)


def test_a_python_2_pickle(tmp_path):
    """Python 2 wrote names and raw data alike as `str`, which is the opcode U."""
    data = np.float32([-1.5, 2.5]).tobytes()
    dtype = b"cnumpy\ndtype\nU\x02f4K\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
    array += b"(K\1K\2\x85" + dtype + b"\x89U\x08" + data + b"tb"
    stream = b"\x80\2}U\5conv1](" + array + b"es."
    save_pickle(tmp_path / "vgg.npy", stream)
    expected = pickle.loads(stream, encoding="latin1")["conv1"][0]
    assert_same(wp.load(tmp_path / "vgg.npy"), {"conv1/0": expected})


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "a.npz", params=np.array([Trap()]))
    with refused("mkdir"):
        wp.load(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_numbered_folders_with_info_json(tmp_path):
    for step in (9, 10):
        (tmp_path / str(step)).mkdir()
        np.save(tmp_path / str(step) / "w", random(2, seed=step))
        (tmp_path / str(step) / "info.json").write_text('{"net/w:0": "w.npy"}', "utf-8-sig")
    assert_same(wp.load(tmp_path), {"net/w:0": random(2, seed=10)})
    assert wp.open(tmp_path).step == 10


def test_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "a", "w", userblock_size=512) as file:
        file.update(PLAIN | {"big": random(4).astype(">f4"), "text": "é"})
        file.create_dataset("z", data=random(600, 600), compression="gzip")
    expected = PLAIN | {"big": random(4), "text": "é".encode(), "z": random(600, 600)}
    assert_same(wp.load(tmp_path / "a"), expected)


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_hdf5_never_leads_out_of_the_file(tmp_path, kind):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["w"] = random(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["w"] = h5py.ExternalLink(tmp_path / "other.h5", "w")
        elif kind == "storage":
            file.create_dataset("w", (4,), "u1", external=[(tmp_path / "other.h5", 0, 4)])
        else:
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource(str(tmp_path / "other.h5"), "w", (4,))
            file.create_virtual_dataset("w", layout)
    with refused("never followed"):
        wp.load(tmp_path / "a.h5")


def test_safetensors_both_ways(tmp_path):
    tensors = {d.name: np.arange(3).astype(d) for d in NUMPY_DTYPES if d.kind != "c"}
    safetensors.numpy.save_file(tensors, tmp_path / "theirs", {"by": "them"})
    wp.convert(tmp_path / "theirs", tmp_path / "ours.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "ours.safetensors"), tensors)
    assert wp.open(tmp_path / "ours.safetensors").metadata == {"by": "them"}
    wp.convert(RUN, tmp_path / "run.safetensors")
    assert roles(tmp_path / "run.safetensors") == roles(RUN)


def test_sharded_safetensors(tmp_path):
    for name in "ab":
        safetensors.numpy.save_file({name: random(2)}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(wp.load(tmp_path), {"a": random(2), "b": random(2)})


def test_what_safetensors_cannot_hold_is_named(tmp_path):
    with refused("'words'"):
        wp.save(tmp_path / "a.safetensors", {"words": strings(b"a")})
    wp.save(tmp_path / "a.safetensors", {"w": random(2), "_CHECKPOINTABLE_OBJECT_GRAPH": b""})
    assert list(wp.load(tmp_path / "a.safetensors")) == ["w", "_CHECKPOINTABLE_OBJECT_GRAPH"]


def test_merging(tmp_path):
    np.savez(tmp_path / "net.npz", w=random(2), same=random(3))
    np.savez(
        tmp_path / "adam.npz", m_w=random(2), v_w=random(2), b1p=0.9, b2p=0.999, same=random(3)
    )
    command("convert", tmp_path / "net.npz", tmp_path / "adam.npz", tmp_path / "all.npz")
    assert roles(tmp_path / "all.npz")["v_w"] == ("slot", "w", "v")
    with refused("different tensors named 'w'"):
        wp.open([tmp_path / "net.npz", {"w": random(2, seed=1)}])

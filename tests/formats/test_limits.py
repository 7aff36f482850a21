"""Files that claim too much, or point outside themselves."""

import json
import pickle
import resource
import struct
import zipfile

import h5py
import numpy as np
import pytest
from helpers import command, masked, random, refused

import weightpack as wp


def npy_start(descr, shape):
    text = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text


def zip_bomb(file):
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as member,
    ):
        member.write(npy_start("|u1", (600 << 20,)))
        for _ in range(600):
            member.write(bytes(1 << 20))


def repeated_constant(file):
    from tensorflow.core.framework.attr_value_pb2 import AttrValue
    from tensorflow.core.framework.graph_pb2 import GraphDef

    value = {"tensor": {"dtype": 1, "tensor_shape": {"dim": [{"size": 1 << 40}]}, "float_val": [1]}}
    node = {"name": "c", "op": "Const", "attr": {"value": AttrValue(**value)}}
    file.write_bytes(GraphDef(node=[node]).SerializeToString())


def snappy_length(file):
    block = b"\xff\xff\xff\xff\x0f\1"
    footer = bytes([0, 5, 0, 5]).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")
    file.write_bytes(block + struct.pack("<I", masked(block)) + footer)


def hollow_hdf5(file):
    with h5py.File(file, "w") as root:
        root.create_dataset("w", (1 << 40,), "f4", chunks=(1024,))


def shared_pickle(file):
    tree = [np.zeros(1)]
    for _ in range(60):
        tree = [tree, tree]
    file.write_bytes(npy_start("|O", ()) + pickle.dumps(tree))


def huge_header(file):
    file.mkdir()
    with open(file / "weightpack.json", "wb") as header:
        header.truncate(2 << 30)


def deep_header(file):
    file.mkdir()
    (file / "weightpack.json").write_text("[" * 1_000_000)


CLAIMS = {
    zip_bomb: "above the limit",
    repeated_constant: "above the limit",
    snappy_length: "compression is invalid",
    hollow_hdf5: "above the limit",
    shared_pickle: "above the limit",
    huge_header: "above the limit",
    deep_header: "expected JSON",
    lambda file: file.write_bytes(npy_start("<f4", (1 << 40,))): "expected 4,398,046,511,104 bytes",
    lambda file: file.write_bytes(npy_start("<f4", (1,) * 40) + bytes(4)): "rank",
    lambda file: file.write_bytes(b"\xff\xff\xff\xff\0\0\0\0{"): "above the limit",
}


@pytest.mark.parametrize(("make", "problem"), CLAIMS.items())
def test_refusal_under_a_memory_cap(tmp_path, make, problem):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    make(tmp_path / "source")
    limited = {"preexec_fn": cap, "env": {"OPENBLAS_NUM_THREADS": "1"}}
    assert (
        problem
        in command("convert", tmp_path / "source", tmp_path / "a.npz", status=2, **limited).stderr
    )


def test_what_could_not_be_read_back_is_not_written(path):
    nested = {}
    for _ in range(200):
        nested = {"a": nested}
    for tensors, metadata in ((nested, None), ({"w": 1}, nested), ({"x" * 5000: 1}, None)):
        with refused("above the limit"):
            wp.save(path, tensors, metadata=metadata)


@pytest.mark.parametrize(
    "place", ["../secret.npy", "..\\secret.npy", "{}/secret.npy", "link.npy", "up/secret.npy"]
)
@pytest.mark.parametrize("index", ["info.json", "weightpack.json"])
def test_nothing_reaches_outside_its_folder(tmp_path, index, place):
    folder, place = tmp_path / "a", place.format(tmp_path)
    wp.save(folder, {"w": random(2)})
    np.save(tmp_path / "secret.npy", random(2))
    (folder / "link.npy").symlink_to(tmp_path / "secret.npy")
    (folder / "up").symlink_to(tmp_path)
    header = json.loads((folder / "weightpack.json").read_text()) | {"checksum": None}
    header["tensors"][0]["place"] = place
    (folder / "weightpack.json").unlink()
    (folder / index).write_text(json.dumps({"w": place} if index == "info.json" else header))
    with refused("outside"):
        wp.load(folder)

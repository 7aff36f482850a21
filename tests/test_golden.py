"""Format version 1 is frozen: its golden files open, and the specification is enough."""

import json
import math
import runpy
import struct
import zlib

import h5py
import numpy as np
import pytest
from fastcrc import crc32
from helpers import ROOT, assert_same, keras_of, roles

import weightpack as wp
from weightpack._core import trees
from weightpack._opening import opened

MADE = runpy.run_path(str(ROOT / "fixtures" / "make.py"))
GOLDEN = ROOT / "fixtures" / "v1"
ADDED = runpy.run_path(str(ROOT / "fixtures" / "make_additions.py"))
LATER, KERNEL = ADDED["FOLDER"], ADDED["KERNEL"]


@pytest.mark.parametrize("name", MADE["GOLDEN_FILES"])
def test_golden_files_open_whole(name):
    with wp.open(GOLDEN / name) as archive:
        assert_same(archive, MADE["golden_tensors"]())
        assert (archive.step, archive.metadata) == (7, MADE["GOLDEN_METADATA"])
    assert roles(GOLDEN / name)["net/w/Adam_1"] == ("slot", "net/w", "v")
    assert wp.verify(GOLDEN / name).ok


def checked_header(text):
    header = json.loads(text)
    top = [header.get(key) for key in ("step", "layout", "metadata", "hyperparameters")]
    keys = "name dtype shape crc32c place offset nbytes deflated"
    keys += " role variable slot optimizer quantity label address"
    assert digest([top, rows_of(header, keys)]) == header["checksum"]
    if header["version"] == "1.1":
        assert digest(rows_of(header, "kind layout settings")) == header["details_checksum"]
    return header


def rows_of(header, keys):
    return [[entry.get(key) for key in keys.split()] for entry in header["tensors"]]


def digest(covered):
    text = json.dumps(covered, separators=(",", ":"), sort_keys=True)
    return f"{crc32.iscsi(text.encode()):08x}"


def payloads(path):
    return {name: array.tobytes() for name, array in wp.load(path).items()}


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
    for entry in checked_header(text)["tensors"]:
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


# What version 1.1 added, and the other additions since the first release.


@pytest.mark.parametrize("name", ADDED["MAKERS"])
def test_later_golden_files_verify(name):
    found = wp.verify(LATER / name)
    assert found.ok and found.has_checksums and found.checked


@pytest.mark.parametrize("name", ADDED["TRAINING_FILES"])
def test_kinds_settings_groups_and_extras_are_in_every_format(name):
    with opened(LATER / name, None) as contents:
        assert contents.layout == "torch"
        np.testing.assert_array_equal(contents.tensors["0.weight"].read(), KERNEL.T)
        norm, slot = contents.note("1.bias"), contents.note("optimizer/m/1.bias")
        assert (norm.role, norm.kind, norm.settings["epsilon"]) == ("weight", "norm", 0.125)
        assert (slot.variable, slot.kind, slot.settings) == ("1.bias", "torch.Adam", {"group": 1})
        rates = {key: each["learning_rate"] for key, each in contents.hyperparameters.items()}
        assert rates == {"Adam": 0.25, "Adam#1": 0.5}
        extra = contents.note("extra/progress")
        assert (extra.role, extra.quantity, extra.kind) == ("state", "object", "dict")
        assert trees.unpack(contents.tensors["extra/progress"].read(), name) == ADDED["PROGRESS"]
    assert wp.diff(LATER / name, LATER / "training.npz").equal


@pytest.mark.parametrize("name", ADDED["TRAINING_FILES"])
def test_a_golden_training_resumes(name):
    torch = pytest.importorskip("torch")
    module, adam, extra = ADDED["new_training"]()
    adam.param_groups[1]["lr"] = 9.0
    wp.torch.restore(LATER / name, module, adam, extra=extra, hyperparameters=True)
    expected_module, expected_adam, _ = ADDED["trained"]()
    for each, optimizer in ((module, adam), (expected_module, expected_adam)):
        optimizer.zero_grad()
        each(torch.tensor(ADDED["EXAMPLE"])).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), expected_module.state_dict())
    assert (extra["scheduler"].last_epoch, extra["progress"]) == (1, ADDED["PROGRESS"])


@pytest.mark.parametrize("name", ADDED["KERAS_FILES"])
def test_a_golden_keras_training_resumes(name):
    keras_of(3)
    found, expected = ADDED["new_keras"](), ADDED["trained_keras"]()
    found[1].learning_rate = 9.0
    wp.keras.restore(LATER / name, *found, hyperparameters=True)
    for training in (found, expected):
        ADDED["keras_step"](*training)
    outputs = [model(ADDED["SEQUENCES"]) for model, _ in (found, expected)]
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize("name", ADDED["KERAS_FILES"])
def test_a_golden_keras_capture_says_what_its_layers_are(name):
    with opened(LATER / name, None) as contents:
        assert contents.layout == "tf"
        notes = [contents.note(weight) for weight in contents.named("weight")]
        assert {note.kind for note in notes} == {"convolution", "norm", "dense"}
        assert {note.settings["epsilon"] for note in notes if note.kind == "norm"} == {0.125}


def test_a_golden_optax_training_resumes():
    pytest.importorskip("optax")
    step = ADDED["optax_step"]
    other = step({"params": {"dense": {"kernel": -KERNEL}}})
    *found, _ = wp.jax.restore(LATER / "optax.npz", *other)
    expected = step({"params": {"dense": {"kernel": KERNEL}}})
    kernels = [step(*each)[0]["params"]["dense"]["kernel"] for each in (found, expected)]
    np.testing.assert_allclose(*kernels, atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "kernel"), [("flax", KERNEL), ("given", KERNEL.T), ("tflite", KERNEL.T)]
)
def test_later_layouts(layout, kernel):
    with opened(LATER / f"{layout}.npz", None) as contents:
        assert contents.layout == layout
        (tensor,) = contents.tensors.values()
        np.testing.assert_array_equal(tensor.read(), kernel)


def test_a_layout_for_each_tensor():
    with opened(LATER / "mixed.npz", None) as contents:
        assert contents.layout is None
        layouts = {name: contents.layout_of(name) for name in contents.tensors}
    assert layouts == {"params/dense/kernel": "flax", "turned": "given"}


def test_a_golden_trace():
    result = wp.diff_traces(LATER / "trace.npz", LATER / "trace.npz")
    assert result.equal and len(result.layers) == 2
    tensors = wp.load(LATER / "trace.npz")
    np.testing.assert_allclose(tensors["step_0000/output_0"], ADDED["EXAMPLE"] @ KERNEL)
    tensors["step_0001/output_0"] += 1
    assert wp.diff_traces(LATER / "trace.npz", tensors).first == "1"


def test_numpy_and_h5py_read_what_we_compressed():
    with (
        np.load(LATER / "long-compressed.npz") as npz,
        h5py.File(LATER / "long-compressed.h5") as h5,
    ):
        for found in (npz["long"], h5["long"][()]):
            np.testing.assert_array_equal(found, ADDED["LONG"])
    for name in ("long-compressed.npz", "long-compressed.h5"):
        np.testing.assert_array_equal(wp.load(LATER / name)["long"], ADDED["LONG"])


@pytest.mark.parametrize("name", ["training", "training.npz", "training.h5", "mixed.npz"])
def test_the_specification_covers_version_1_1(name):
    assert dict(read_by_the_specification(LATER / name)) == payloads(LATER / name)


def test_the_specification_covers_safetensors():
    data = (LATER / "training.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(data[8:start])
    assert index["__metadata__"]["format"] == "pt"
    expected = payloads(LATER / "training.npz")
    entries = checked_header(index["__metadata__"]["weightpack"])["tensors"]
    assert [entry["name"] for entry in entries] == list(expected)
    for entry in entries:
        begin, end = index[entry["place"]]["data_offsets"]
        assert entry["offset"] == begin
        assert data[start + begin : start + end] == expected[entry["name"]]


@pytest.mark.parametrize("name", ["training.h5", "training-compressed.h5", "long-compressed.h5"])
def test_the_specification_covers_the_h5_index(name, monkeypatch):
    data = (LATER / name).read_bytes()
    count, checksum, magic = struct.unpack("<QI16s", data[-28:])
    end = len(data) - 28 - 24 * count
    pieces = list(struct.iter_unpack("<3Q", data[end:-28]))
    structure = np.ones(end, bool)
    for offset, size, deflated in pieces:
        structure[offset : offset + (deflated or size)] = False
    covered = data[end:-28] + np.frombuffer(data[:end], np.uint8)[structure].tobytes()
    assert (magic, checksum) == (b"weightpack index", crc32.iscsi(covered))

    (offset, size, _), *rest = pieces
    following, found = iter(rest), {}
    for entry in checked_header(data[offset : offset + size])["tensors"]:
        width, payload = np.dtype(entry["dtype"]).itemsize, b""
        while len(payload) < math.prod(entry["shape"]) * width:
            offset, size, deflated = next(following)
            piece = data[offset : offset + (deflated or size)]
            if deflated:
                planes = np.frombuffer(zlib.decompress(piece), np.uint8).reshape(width, -1)
                piece = planes.T.tobytes()[:size]
            payload += piece
        found[entry["name"]] = payload
    monkeypatch.delattr(h5py, "File")  # our own reader has to go by the index too
    assert found == payloads(LATER / name)

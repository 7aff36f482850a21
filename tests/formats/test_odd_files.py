"""Files and surroundings as other tools and shells leave them."""

import json
import os
import signal
import subprocess
import sys

import h5py
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, command, random, refused
from safetensors import safe_open
from safetensors.numpy import save_file

import weightpack as wp

STUCK_IN_C = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job would ignore it
from weightpack._cli import main
@main.weightpack.command()
def stuck():
    import ctypes
    print(flush=True)
    while True:
        lock = (ctypes.c_char * 64)()
        for _ in range(2):  # the second never returns, and PyDLL keeps the interpreter's lock
            ctypes.PyDLL(None).pthread_mutex_lock(lock)
sys.argv[1:] = ["stuck"]
main.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_one_signal_ends_a_command_that_is_stuck_in_a_library(number):
    with subprocess.Popen([sys.executable, "-c", STUCK_IN_C], stdout=subprocess.PIPE) as stuck:
        stuck.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            stuck.wait(0.3)
        stuck.send_signal(number)
        try:
            assert stuck.wait(60) != 0
        finally:
            stuck.kill()


def test_closed_streams_leave_the_exit_status_true(tmp_path):
    wp.save(tmp_path / "a.npz", {"w": random(2)})
    wp.save(tmp_path / "b.npz", {"w": random(2, seed=1)})
    reader, writer = os.pipe()
    os.close(reader)
    for other, status in (("a.npz", 0), ("b.npz", 1)):
        diff = [sys.executable, "-m", "weightpack", "diff", "a.npz", other]
        assert subprocess.run(diff, stdout=writer, stderr=writer, cwd=tmp_path).returncode == status
    os.close(writer)
    convert = f"'{sys.executable}' -m weightpack convert a.npz c.npz <&- >&- 2>&-"
    subprocess.run(convert, shell=True, cwd=tmp_path, check=True)
    assert_same(np.load(tmp_path / "c.npz"), {"w": random(2)})


def test_get_gives_the_default_for_an_absent_name():
    archive = wp.open({"w": random(2)})
    assert (archive.get("v", 7), archive.info.get("v")) == (7, None)
    np.testing.assert_array_equal(archive.get("w"), random(2))


def test_shards_behind_links_open_if_they_are_the_shards(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    tensors = {"a": random(2), "b": random(3)}
    for name in tensors:
        save_file({name: tensors[name]}, blobs / name)
    (blobs / "index").write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ab"}}))
    for blob, link in (
        ("a", "a.safetensors"),
        ("b", "b.safetensors"),
        ("index", "m.safetensors.index.json"),
    ):
        (snapshot / link).symlink_to(f"../../blobs/{blob}")
    assert_same(wp.load(snapshot), tensors)
    save_file({"b": random(3), "secret": random(1)}, blobs / "b")
    with refused("b.safetensors") as caught:
        wp.load(snapshot)
    assert "secret" not in str(caught.value)


def test_narrow_floats_in_safetensors(tmp_path):
    torch, writer = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    values = torch.tensor([0.5, -2.0])
    saved = {
        name: values.to(getattr(torch, name)) for name in ("float8_e4m3fnuz", "float8_e5m2fnuz")
    }
    packed = torch.tensor([[0xC1]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    writer.save_file(saved | {"float4_e2m1fn": packed}, tmp_path / "a.safetensors")
    for name, array in wp.load(tmp_path / "a.safetensors").items():
        assert array.dtype == getattr(ml_dtypes, name)
        assert array.astype(np.float32).ravel().tolist() == [0.5, -2.0]


@pytest.mark.parametrize("kind", ["flax", "mlx"])
def test_other_readers_still_see_safetensors_metadata(tmp_path, kind):
    metadata = {"format": kind, "licence": "MIT"}
    save_file({"w": random(2)}, tmp_path / "a.safetensors", metadata)
    wp.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    with safe_open(tmp_path / "b.safetensors", "np") as file:
        assert file.metadata().items() >= metadata.items()


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("element", ["<f8", ">i2"])
def test_hdf5_elements_that_are_arrays(tmp_path, element, options):
    values = np.arange(24).reshape(4, 2, 3).astype(element)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", (4,), np.dtype((element, (2, 3))), **options)[...] = values
    np.testing.assert_array_equal(wp.load(tmp_path / "a.h5")["w"], values)


def test_another_protobuf_is_not_called_a_graph(tmp_path):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    model = field(1, b"net") + field(2, field(1, b"/models/net")) + field(4, b"tensorflow")
    for data in (field(1, model), field(1, field(1, model))):
        (tmp_path / "config.pb").write_bytes(data)
        assert "no format that we know" in command("ls", tmp_path / "config.pb", status=2).stderr


def test_large_constants_in_a_saved_model_are_kept(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.gain = tf.Variable(2.0)
    module.call = tf.function(lambda x: x @ random(64, 64) * module.gain, [tf.TensorSpec((1, 64))])
    tf.saved_model.save(module, str(tmp_path))
    found = wp.load(tmp_path)
    assert found["gain/.ATTRIBUTES/VARIABLE_VALUE"] == 2
    assert any(array.tobytes() == random(64, 64).tobytes() for array in found.values())
    module.gain.assign(0.0)
    wp.tf.restore(tmp_path, module)
    assert module.gain == 2


def test_records_in_an_hdf5_file_stop_a_conversion(tmp_path):
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        file.update({"w": np.ones(2), "table": np.zeros(2, "i4,f4")})
    with pytest.raises(wp.UnsupportedError, match="'table' holds"):
        wp.convert(source, tmp_path / "a.npz")
    wp.convert(source, tmp_path / "a.npz", exclude="table")
    assert list(wp.load(tmp_path / "a.npz")) == ["w"]

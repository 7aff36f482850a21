"""Models inside tar and ZIP files, and file objects as sources."""

import gzip
import io
import os
import pickle
import re
import shutil
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from helpers import RUN, fingerprint, random

import weightpack as wp
from weightpack._core import limits

A, B = {"w": random(2, 3), "n": np.arange(3)}, {"w": random(4, seed=1)}
KINDS = ["tar", "tar:gz", "tar:bz2", "tar:xz", "zip", "zip:stored"]
both = pytest.mark.parametrize("kind", ["tar:gz", "zip"])


def pack(path, kind, members):
    members = members.items() if isinstance(members, dict) else members
    container, _, method = kind.partition(":")
    if container == "zip":
        with zipfile.ZipFile(path, "w", 0 if method else zipfile.ZIP_DEFLATED) as archive:
            for name, data in members:
                archive.writestr(name, data)
        return path
    with tarfile.open(path, f"w:{method}") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def files(folder, prefix=""):
    paths = filter(Path.is_file, sorted(folder.rglob("*")))
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def npz(tensors):
    np.savez(buffer := io.BytesIO(), **tensors)
    return buffer.getvalue()


def holds(source, tensors):
    return fingerprint(dict(sorted(wp.load(source).items()))) == fingerprint(
        dict(sorted(tensors.items()))
    )


def refused(pattern):
    return pytest.raises(wp.WeightpackError, match=pattern)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_at_any_depth_past_what_macos_adds(tmp_path, kind):
    members = files(RUN, "./a/b/") | {"README": b"hi", "info.json": b"{}", "code/x.py": b""}
    members |= {"./a/b/._model.ckpt-99.index": b"\0\5", "__MACOSX/a/m.npz": b"\0\5"}
    source = pack(tmp_path / "download", kind, members)
    assert holds(source, wp.load(RUN))
    assert wp.open(source).step == wp.open(RUN).step
    assert holds(source / "a/b/model.ckpt-20.index", wp.load(RUN / "model.ckpt-20"))


@both
@pytest.mark.parametrize("name", ["m", "m.npz", "m.h5", "m.safetensors", "m.ckpt"])
def test_each_format_that_we_write(tmp_path, kind, name):
    wp.save(tmp_path / "in" / name, A | {"a/b": B["w"]})
    source = pack(tmp_path / "p", kind, files(tmp_path / "in"))
    assert holds(source, A | {"a/b": B["w"]})
    assert wp.verify(source).ok
    assert wp.diff(source, wp.load(source, mmap=True))


@both
def test_a_saved_model_beside_an_array_is_no_npz(tmp_path, kind):
    wp.save(tmp_path / "in/x/1/variables/variables.ckpt", A)
    members = {name.replace(".ckpt", ""): data for name, data in files(tmp_path / "in").items()}
    np.save(array := io.BytesIO(), np.ones(2))
    source = pack(tmp_path / "p", kind, members | {"mean.npy": array.getvalue()})
    with refused("2 models"):
        wp.open(source)
    assert holds(source / "x", A)


@both
def test_a_state_file_with_the_paths_of_another_machine(tmp_path, kind):
    wp.save(tmp_path / "in/m.ckpt-1", A), wp.save(tmp_path / "in/m.ckpt-2", B)
    wp.save(tmp_path / "m.ckpt-1", B)
    state = {"checkpoint": f'model_checkpoint_path: "{tmp_path}/m.ckpt-1"\n'.encode()}
    assert holds(pack(tmp_path / "p", kind, files(tmp_path / "in") | state), A)


@both
def test_several_models_are_listed_with_paths_that_open(tmp_path, kind):
    members = {"a.npz": npz(A), "b.npz": npz(B)} | files(RUN, "x/y/")
    source = pack(tmp_path / "p", kind, members)
    with refused("holds 3 models") as error:
        wp.open(source)
    paths = re.findall("'(.*?)'", str(error.value))
    assert all(map(holds, paths, [A, B, wp.load(RUN)])) and len(paths) == 3
    with refused("c.npz does not exist.*a.npz"):
        wp.open(source / "c.npz")


@both
def test_no_model(tmp_path, kind):
    with refused("no checkpoint: only 'a/notes.txt'. We read"):
        wp.open(pack(tmp_path / "p", kind, {"a/notes.txt": b"hi"}))


def test_archives_in_archives(tmp_path):
    data = npz(A)
    for depth in range(limits.NESTED_ARCHIVES):
        data = pack(tmp_path / "p", KINDS[depth + 1], {"inner": data}).read_bytes()
        assert holds(tmp_path / "p", A)
    with refused("nesting of archives"):
        wp.open(pack(tmp_path / "p", "tar", {"inner": data}))


def test_one_compressed_file(tmp_path):
    (tmp_path / "m.gz").write_bytes(gzip.compress(safetensors.numpy.save(A)))
    assert holds(tmp_path / "m.gz", A)


def test_links_lead_only_to_members(tmp_path):
    wp.save(tmp_path / "outside.npz", B)
    members = {
        "d/soft": (tarfile.SYMTYPE, "../m.npz"),
        "m.npz": npz(A),
        "d/hard": (tarfile.LNKTYPE, "./m.npz"),
        "up": (tarfile.SYMTYPE, "../outside.npz"),
        "absolute": (tarfile.SYMTYPE, str(tmp_path / "outside.npz")),
        "loop": (tarfile.SYMTYPE, "loop"),
        "../written.npz": npz(B),
    }
    source = pack(tmp_path / "p", "tar", members)
    with pytest.warns(wp.WeightpackWarning, match="left out '../written.npz', 'up', 'absolute'"):
        assert holds(source / "d/soft", A) and holds(source / "d/hard", A)
        for name in ("up", "absolute", "loop"):
            with refused("does not exist"):
                wp.open(source / name)
    assert sorted(os.listdir(tmp_path)) == ["outside.npz", "p"]


def test_the_last_of_two_members_with_one_name_wins_as_in_tar(tmp_path):
    source = pack(tmp_path / "p", "tar", [("m.npz", npz(A)), ("./m.npz", npz(B))])
    with pytest.warns(wp.WeightpackWarning, match="more than once"):
        assert holds(source, B)


def test_a_tar_file_cut_between_members(tmp_path):
    source = pack(tmp_path / "p", "tar", {"step-1.npz": npz(A), "step-2.npz": npz(B)})
    with tarfile.open(source) as archive:
        os.truncate(source, archive.getmembers()[1].offset)
    with refused("truncated"):
        wp.open(source)


@pytest.mark.parametrize("kind", ["tar:gz", "tar:bz2", "tar:xz"])
def test_damage_anywhere_in_compressed_data(tmp_path, kind):
    source = pack(tmp_path / "p", kind, {"m": safetensors.numpy.save(A)})
    whole = source.read_bytes()
    for at in range(len(whole) - 6, 30, -17):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            source.write_bytes(data)
            with refused("damaged or incomplete"):
                wp.open(source)


def test_a_restore_from_a_file_object(tmp_path):
    torch = pytest.importorskip("torch")
    import weightpack.torch

    saved, model = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    wp.save(tmp_path / "in/m.npz", weightpack.torch.capture(saved))
    weightpack.torch.restore(Trickle(pack(tmp_path / "p", "zip", files(tmp_path / "in"))), model)
    assert torch.equal(model(torch.ones(2)), saved(torch.ones(2)))


def test_the_checksum_of_a_zip_guards_a_format_that_has_none(tmp_path):
    source = pack(tmp_path / "p", "zip:stored", {"m": safetensors.numpy.save(B)})
    assert wp.verify(source).has_checksums
    source.write_bytes(source.read_bytes().replace(B["w"].tobytes(), bytes(16)))
    with refused("expected checksum"):
        wp.load(source)


@both
def test_limits(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MEMBERS", 3)
    for members, message in [
        ({"m.npz": bytes(2 << 20)}, "unpack to"),
        (dict.fromkeys("abcd", b""), "number of members"),
        ({"a/" * 101 + "m": b""}, "nesting of folders"),
        ({"a" * 5000: b""}, "length of a name"),
    ]:
        with refused(message):
            wp.open(pack(tmp_path / "p", kind, members))


@both
def test_little_memory_and_no_scratch_left(tmp_path, kind, monkeypatch):
    large = safetensors.numpy.save({name: np.ones(4 << 20, "f4") for name in "abcd"})
    source = pack(tmp_path / "p", kind, {"m": large})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    tracemalloc.start()
    with wp.open(source) as archive:
        wp.convert(archive, tmp_path / "m.npz")
        assert not os.listdir(scratch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    with refused("is closed"):
        archive["a"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_remote_archive(tmp_path, kind):
    source = pack(tmp_path / "p", kind, {"d/m.npz": npz(A)})
    url = f"memory://{tmp_path.name}/p.bin"
    fsspec.filesystem("memory").pipe(url, source.read_bytes())
    assert holds(url, A) and holds(f"{url}/d/m.npz", A)


def test_another_process_gets_a_plain_tar_and_is_told_about_the_rest(tmp_path):
    archive = wp.open(pack(tmp_path / "p", "tar", {"m.npz": npz(A)}))
    assert holds(pickle.loads(pickle.dumps(archive)), A)
    with refused("another process"):
        pickle.dumps(wp.open(pack(tmp_path / "q", "zip", {"m.npz": npz(A)})))


class Trickle:
    """It can't seek, and gives less than it is asked for."""

    def __init__(self, path):
        self._data = io.BytesIO(path.read_bytes())
        self.closed = False

    def read(self, size):
        return self._data.read(min(size, 100))

    def close(self):
        self.closed = True


STREAMS = [
    lambda path: path.open("rb"),
    lambda path: io.BytesIO(path.read_bytes()),
    lambda path: gzip.open(io.BytesIO(gzip.compress(path.read_bytes()))),  # noqa: SIM115
    Trickle,
]


@pytest.mark.parametrize("make", STREAMS)
@pytest.mark.parametrize("name", ["m.npz", "m.h5", "m.safetensors", "gztar", "zip"])
def test_a_file_object(tmp_path, make, name):
    wp.save(path := tmp_path / "in" / (name if "." in name else "m.ckpt"), A)
    if "." not in name:
        path = Path(shutil.make_archive(tmp_path / "p", name, tmp_path / "in"))
    stream = make(path)
    assert holds(stream, A)
    assert not stream.closed
    stream.close()


def test_each_verb_takes_a_file_object(tmp_path):
    a, twice = io.BytesIO(npz(B)), io.BytesIO(npz({"w": 3 * B["w"]}))
    wp.convert(a, tmp_path / "m.h5")
    assert wp.diff(a, tmp_path / "m.h5") and wp.verify(a).ok
    assert list(wp.edit(a, rename={"w": "v"})) == ["v"]
    np.testing.assert_allclose(wp.average([a, twice])["w"], 2 * B["w"], rtol=1e-6)


def test_a_file_object_is_read_from_its_position_which_stays(tmp_path):
    (tmp_path / "m").write_bytes(b"abc" + npz(A))
    with (tmp_path / "m").open("rb") as stream:
        stream.read(3)
        archive = wp.open(stream)
        assert stream.tell() == 3
    assert holds(archive, A)
    with tempfile.TemporaryFile() as written:
        written.write(npz(B))
        assert holds(written, B)


def test_file_objects_that_we_cannot_read(tmp_path):
    wp.save(tmp_path / "m.ckpt", A)
    with (tmp_path / "m.ckpt.index").open() as text, refused("text mode.*'rb'"):
        wp.open(text)
    with (tmp_path / "m.ckpt.index").open("rb") as index, refused("give its path"):
        wp.open(index)
    with refused("that is open"):
        wp.open(index)
    with (tmp_path / "new").open("wb") as written, refused("'rb'"):
        wp.open(written)

"""What views, pickles and JSON may cost."""

import gzip
import pickle
import zipfile

import numpy as np
import pytest
from helpers import refused

import weightpack as wp
from weightpack._core import limits
from weightpack._formats.payloads import Stored, ZipMember


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def deflate(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def pt_of(folder, pickled):
    return deflate(folder / "a.pt", {"a/data.pkl": pickled, "a/version": b"3"})


@pytest.mark.parametrize("form", ["zip", "deflated", "legacy"])
def test_views_read_their_storage_once(torch, tmp_path, monkeypatch, form):
    first, second, path = torch.rand(8, 50), torch.rand(50, 7).double(), tmp_path / "a.pt"
    views = [view for pair in zip(first.unbind(1), second.unbind(0), strict=True) for view in pair]
    torch.save(views, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "deflated":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        deflate(path, members)
    sizes = []

    def count(kind, method, size):
        real = getattr(kind, method)

        def counted(self, *args, **options):
            sizes.append(getattr(self, size))
            return real(self, *args, **options)

        monkeypatch.setattr(kind, method, counted)

    with wp.open(path) as archive:
        count(ZipMember, "chunks", "size")
        count(Stored, "chunks", "nbytes")
        for index, view in enumerate(views):
            np.testing.assert_array_equal(archive[str(index)], view.numpy())
        assert 0 < sum(sizes) <= 2 * (first.nbytes + second.nbytes)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(archive))["2"], views[2].numpy())


def test_a_tensor_may_have_many_names(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    tied, path = torch.rand(1 << 18), tmp_path / "a.pt"
    torch.save({f"w{index}": tied.detach() for index in range(110)}, path)
    with wp.open(path) as archive:
        np.testing.assert_array_equal(archive["w109"], tied.numpy())
    torch.save([tied] * 2000, path)
    with refused("once for each name.*fewer names"):
        wp.open(path)


def test_budgets_follow_the_size_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_VALUES", 1000)
    with refused("instructions in its pickle is above the limit"):
        wp.open(pt_of(tmp_path, b"\x80\2](" + b"]" * 100_000 + b"e."))
    np.savez_compressed(tmp_path / "a.npz", a=np.array({"a": [0] * 100_000}))
    with refused("instructions in its pickle is above the limit"):
        wp.open(tmp_path / "a.npz")
    text = b'{"weightsManifest": [' + b"{}," * 100_000 + b"{}]}"
    (tmp_path / "model.json.gz").write_bytes(gzip.compress(text))
    with refused("values in its JSON is above the limit"):
        wp.open(tmp_path / "model.json.gz")


def test_refusals_of_pickles_name_the_cause(tmp_path):
    loop = {}
    loop["again"] = loop
    for pickled, cause in [
        (pickle.dumps(loop), "'again' contains itself.*Remove that reference"),
        (pickle.dumps(["a" * (1 << 20)] * 90), "size of its text is above the limit"),
        (b"\x80\2h\x86.", "refers back to value 134"),
    ]:
        with refused(cause):
            wp.open(pt_of(tmp_path, pickled))

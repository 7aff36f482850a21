"""The PyTorch files that we write, against PyTorch's own loader."""

import argparse
import collections
import fractions

import numpy as np
import pytest
from helpers import RUN, refused, roles, warns

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_alike(found, expected):
    if torch.is_tensor(expected):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_alike(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert (type(found), found) == (type(expected), expected)


def training():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    adam = torch.optim.Adam(module.parameters(), 0.1)
    return module, adam, torch.optim.lr_scheduler.MultiStepLR(adam, [3])


def train(module, adam, scheduler):
    for _ in range(2):
        adam.zero_grad()
        module(torch.arange(12.0).view(4, 3).sin()).exp().mean().backward()
        adam.step(), scheduler.step()


@pytest.mark.parametrize("way", [["y.ckpt"], ["m.npz", "y.ckpt"], ["m.safetensors", "Y.PTH"]])
def test_a_checkpoint_comes_back_and_resumes(way):
    train(*(old := training()))
    saved = {
        "parts": [part.state_dict() for part in old],
        "pytorch-lightning_version": "2.1",
        "callbacks": {"best": {"/runs/a.ckpt": torch.ones(())}},
        "plain": [None, b"\xff", {1, 2}, (), {}, -(2**70), torch.float16, {"7": 1, 8: 2.5}],
    }
    torch.save(saved, "x.ckpt")
    for source, destination in zip(["x.ckpt", *way], way, strict=False):
        wp.convert(source, destination)
    assert_alike(found := torch.load(way[-1], weights_only=True), saved)
    assert isinstance(found["parts"][2]["milestones"], collections.Counter)
    for part, state in zip(new := training(), found["parts"], strict=True):
        part.load_state_dict(state)
    train(*old), train(*new)
    assert_alike(new[0].state_dict(), old[0].state_dict())


def test_dtypes_and_shapes_in_a_bare_state_dict():
    names = ["bool", "uint8", "int64", "bfloat16", "complex64", "uint16", "float8_e4m3fn"]
    saved = {name: torch.ones(2, 3).to(getattr(torch, name)) for name in names}
    saved |= {"empty": torch.ones(0, 2), "one": torch.ones(()), "large": torch.arange(3e5)}
    torch.save(saved, "a.pt")
    wp.convert("a.pt", "b.bin", metadata={"licence": "MIT"})
    assert_alike(torch.load("b.bin", weights_only=True, mmap=True), saved)


def test_another_framework_keeps_its_layout_and_roles():
    wp.convert(RUN, "a.pt")
    assert_alike(torch.load("a.pt"), {n: torch.tensor(a) for n, a in wp.load(RUN).items()})
    with wp.open("a.pt") as archive:
        assert (archive.layout, roles("a.pt")) == ("tf", roles(RUN))


@pytest.mark.parametrize("name", ["a.weights.H5", "a.keras", "a.msgpack", "a.ONNX", "a.pt"])
def test_no_file_is_named_for_what_it_is_not(name, tmp_path):
    with refused("is named as"):
        wp.convert(RUN, name, format="h5")
    assert not list(tmp_path.iterdir())


def test_an_object_is_not_replaced_by_its_name():
    torch.save({"model": {"w": torch.ones(1)}, "share": fractions.Fraction(1, 3)}, "a.pt")
    with refused("--exclude 'share'"):
        wp.convert("a.pt", "b.pt")
    wp.convert("a.pt", "b.pt", exclude="share")
    assert list(torch.load("b.pt")) == ["model"]


@pytest.mark.parametrize(
    "edit", [{"include": "model/*"}, {"no_optimizer": True}, {"exclude": "args"}]
)
def test_a_selection_leaves_the_arguments_behind(edit, tmp_path):
    args = argparse.Namespace(data="/home/private")
    torch.save({"model": nn.Linear(1, 1).state_dict(), "args": args}, "a.pt")
    wp.convert("a.pt", "a.safetensors", **edit)
    assert b"private" not in (tmp_path / "a.safetensors").read_bytes()


def test_credentials_are_never_copied():
    args = {"hub_token": "private", "data": "s3://me:private@host/a", "pad_token": "<pad>"}
    torch.save({"model": nn.Linear(1, 1).state_dict(), "args": args}, "a.pt")
    with warns("args/hub_token"):
        wp.convert("a.pt", "b.pt")
    assert torch.load("b.pt")["args"] == {"hub_token": None, "data": None, "pad_token": "<pad>"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_tensors_and_odd_values_are_kept():
    dense = torch.tensor([[0, 1, 2.0], [3, 0, 0]])
    saved = {
        "coo": dense.to_sparse(),
        "rows": dense.bfloat16().to_sparse(1),
        "csr": torch.stack([dense, dense.flip(0)]).to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "twice": torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
        "none": torch.zeros(2, 2).to_sparse(),
    }
    turned = np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0)
    torch.save(saved | {"turned": turned, "text": np.str_("")}, "a.pt", pickle_protocol=5)
    found = wp.load("a.pt")
    assert found["turned"].tolist() == turned.tolist()
    for name, tensor in saved.items():
        assert found[name].tolist() == tensor.to_dense().tolist()


@pytest.mark.filterwarnings("ignore")
def test_formats_that_we_do_not_read_are_named(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save(nn.Linear(1, 1).state_dict(), checkpoint_id="parts")
    torch.export.save(torch.export.export(nn.Linear(1, 1), (torch.ones(1),)), "a.pt2")
    (tmp_path / "shard").write_bytes((tmp_path / "parts/__0_0.distcp").read_bytes())
    (tmp_path / "flax").write_bytes(b"\x81\xa6params\x80")
    (tmp_path / "graph").write_bytes(b"\x08\x08\x12\x07pytorch")
    (tmp_path / "tree").mkdir(), (tmp_path / "tree/_METADATA").write_text("{}")
    ways = dict.fromkeys(
        ["parts", "parts/__0_0.distcp", "parts/.metadata", "shard"], "dcp_to_torch"
    )
    ways |= {"a.pt2": "export.load", "flax": "msgpack_restore", "graph": "ONNX", "tree": "Orbax"}
    for path, way in ways.items():
        with refused(way):
            wp.open(path)

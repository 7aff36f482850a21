"""The files of `torch.save`, against PyTorch's own loader."""

import argparse
import collections
import copy
import json
import os
import zipfile

import numpy as np
import pytest
from helpers import RUN, python, refused
from hypothesis import given, settings
from hypothesis import strategies as st

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
NEWER_DTYPES = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2"


@pytest.fixture(params=[True, False], ids=["zip", "legacy"], scope="module")
def save(request, tmp_path_factory):
    def write(value, path=None, **options):
        path = path or tmp_path_factory.mktemp("torch") / "saved"
        torch.save(value, path, _use_new_zipfile_serialization=request.param, **options)
        return path

    return write


@st.composite
def views(draw):
    """Several tensors in one storage."""
    dtype = getattr(torch, draw(st.sampled_from(f"{DTYPES} {NEWER_DTYPES}".split())))
    base = torch.arange(200) % (2 if dtype == torch.bool else 100)
    base = (base * (1 + 2j) if dtype.is_complex else base.float()).to(dtype)
    found = [base]
    for axes in draw(st.lists(st.lists(st.tuples(*[st.integers(0, 5)] * 2), max_size=3))):
        view = base.as_strided([a for a, _ in axes], [s for _, s in axes], draw(st.integers(0, 9)))
        if dtype.is_complex:
            view = draw(st.sampled_from([view, view.conj(), torch._neg_view(view)]))
        is_parameter = dtype == torch.float32 and draw(st.booleans())
        found.append(nn.Parameter(view) if is_parameter else view)
    return found


def nests(inner):
    keys = st.integers(0, 9) | st.text("abé.", min_size=1, max_size=3)
    dicts = st.dictionaries(keys, inner, min_size=1, max_size=3)
    return dicts | dicts.map(collections.OrderedDict) | st.tuples(inner, st.none() | inner)


def flattened(value, prefix=""):
    if torch.is_tensor(value):
        return {prefix[:-1]: value.detach().resolve_conj().resolve_neg()}
    items = value.items() if isinstance(value, dict) else enumerate(value or ())
    return {n: t for key, child in items for n, t in flattened(child, f"{prefix}{key}/").items()}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.recursive(views(), nests, max_leaves=4), st.integers(2, 5))
def test_any_nest_of_views(save, tree, protocol):
    path, expected = save(tree, pickle_protocol=protocol), flattened(tree)
    for found in (wp.load(path), wp.load(path, mmap=True)):
        assert list(found) == list(expected)
        for name, tensor in expected.items():
            assert f"torch.{found[name].dtype}" == str(tensor.dtype)
            assert found[name].shape == tensor.shape
            assert found[name].tolist() == tensor.tolist()


def test_large_views_and_a_zip_that_was_packed_again(tmp_path):
    base = torch.arange(900_000.0)
    tree = {"middle": base[300_001:800_000], "all": base, "turned": base.view(900, -1).T}
    torch.save(tree, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            data = np.frombuffer(data, "f4").byteswap().tobytes() if "data/0" in name else data
            new.writestr(name, b"big" if "byteorder" in name else data, zipfile.ZIP_DEFLATED, 1)
    for path in ("a.pt", "b.pt"):
        for name, array in wp.load(tmp_path / path).items():
            np.testing.assert_array_equal(array, tree[name])


def test_damage_shows_in_a_view_and_only_when_it_is_read(tmp_path):
    torch.save({"part": torch.full((99,), 7, dtype=torch.uint8)[50:]}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 99, b"\7" * 98 + b"\6"))
    with wp.open(path) as archive, refused("checksum"):
        archive["part"]


class Trap:
    def __init__(self, path=None):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_plain_values_and_objects(save, tmp_path):
    loop = argparse.ArgumentError(None, "")
    loop.parent = loop
    plain = {"epoch": 2, "global_step": 70, "config": {"sizes": [1, 2], "name": None}}
    objects = {
        "args": argparse.Namespace(rate=0.5),
        "trap": Trap(tmp_path / "ran"),
        "callbacks": {Trap: {"best": torch.tensor(1.0)}, (1, 2): loop},
        "loss": nn.MSELoss(),
    }
    arrays = {"mean": np.arange(3, dtype=">i2"), "best": np.float64(0.25), "w": torch.ones(2)}
    with wp.open(save(plain | objects | arrays)) as archive:
        assert (archive.step, archive.layout) == (70, "torch")
        assert plain.items() <= archive.metadata.items()
        assert (archive.metadata["args"], archive.metadata["best"]) == ({"rate": 0.5}, 0.25)
        assert all(archive[name].tolist() == array.tolist() for name, array in arrays.items())
        wp.save(tmp_path / "out.npz", archive)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_we_cannot_read_has_to_be_left_out(save):
    holder = collections.UserList([torch.ones(1)])
    for reason, odd in {
        "sparse": torch.eye(2).to_sparse_bsr(1),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "on the meta": torch.ones(2, device="meta"),
        "inside a pickled UserList": holder,
    }.items():
        path = save({"odd": odd, "w": torch.ones(1)})
        with refused(f"'odd', which is {reason}"):
            wp.convert(path, path.with_suffix(".npz"))
        assert list(wp.load(wp.edit(path, exclude="odd"))) == ["w"]
        with refused(reason):
            wp.load(save({"odd": odd}))


@pytest.mark.filterwarnings("ignore")
def test_modules_and_programs_get_a_way_out(save, tmp_path):
    with refused("whole pickled module.*state_dict"):
        wp.open(save(nn.Linear(1, 1)))
    with refused(r"\['model'\].state_dict"):
        wp.open(save({"model": nn.Linear(1, 1), "loss": torch.ones(())}))
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "a.pt")
    with refused("TorchScript.*state_dict"):
        wp.open(tmp_path / "a.pt")


def test_files_that_blow_up(save):
    shared, loop = [torch.ones(1)], []
    loop.append(loop)
    for _ in range(60):
        shared = [shared, shared]
    for value in (shared, loop, torch.ones(1).expand(1 << 40), ["a" * 100_000] * 5000):
        with refused("above the limit"):
            wp.open(save(value))
    with refused("both named"):
        wp.open(save({"a": {"b": torch.ones(1)}, "a/b": torch.ones(1)}))


def test_shards(save, tmp_path):
    state = net().state_dict()
    places = {name: f"pytorch_model-0000{name[0]}-of-00004.bin" for name in state}
    for file in set(places.values()):
        save({name: state[name] for name in state if places[name] == file}, tmp_path / file)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    for source in (index, tmp_path):
        wp.torch.restore(source, other := net())
        torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)


def test_no_torch_is_needed():
    program = "import sys, weightpack as wp; wp.load(sys.argv[1]); print('torch' in sys.modules)"
    assert python("-c", program, RUN.parent / "torch/zip.pt").stdout.strip() == "False"


def net():
    """With buffers, a frozen weight, a tied one, and layers that have the same shapes."""
    module = nn.Sequential(*(nn.BatchNorm1d(3) if i == 1 else nn.Linear(3, 3) for i in range(5)))
    module[0].bias.requires_grad_(False)
    module[4].weight = module[3].weight
    return module


def train(module, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        module(torch.arange(12.0).view(4, 3).sin()).square().mean().backward()
        optimizer.step()


GROUPINGS = {
    "all": lambda m: m.parameters(),
    "named": lambda m: list(m.named_parameters())[::-1],
    "unfrozen": lambda m: [p for p in m.parameters() if p.requires_grad],
    "reversed": lambda m: list(m.parameters())[::-1],
    "swapped": lambda m: [{"params": m[i].parameters(), "lr": 0.01 * (i + 1)} for i in (3, 0, 2)],
    "decay": lambda m: [{"params": [p for p in m.parameters() if p.ndim == n]} for n in (1, 2)],
}
OPTIMIZERS = [
    *((name, {}) for name in "Adam AdamW NAdam RAdam Adamax Adagrad Adadelta ASGD Rprop".split()),  # noqa: SIM905
    *[("Adafactor", {}), ("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adam", {"amsgrad": True})],
    ("RMSprop", {"momentum": 0.5, "centered": True}),
]


def assert_resumes(path, module, optimizer, build):
    other = net()
    twin = build(other)
    wp.torch.restore(path, other, twin, hyperparameters=True)
    train(module, optimizer), train(other, twin)
    torch.testing.assert_close(other.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_a_resume_takes_the_same_steps(tmp_path, name, options, grouping):
    def build(module, rate=0.5):
        return getattr(torch.optim, name)(GROUPINGS[grouping](module), lr=rate, **options)

    optimizer = build(module := net(), 0.01)
    train(module, optimizer)
    checkpoint = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}
    torch.save(checkpoint, path := tmp_path / "a.pt")
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    with wp.open(path) as archive:
        for slot, info in archive.info.items():
            if info.variable:
                weight = module.get_parameter(info.variable.removeprefix("model/"))
                assert weight is parameters[int(slot.split("/")[2])]
            elif grouping in ("all", "named", "decay"):
                assert info.role == "weight"
    assert list(wp.edit(path, no_optimizer=True)) == [f"model/{key}" for key in module.state_dict()]
    assert_resumes(path, module, optimizer, build)


@pytest.mark.parametrize("steps", [0, 2])
def test_an_old_lightning_checkpoint_and_its_conversion(save, tmp_path, steps):
    def build(module, decay=0.0):
        return torch.optim.AdamW(GROUPINGS["swapped"](module), weight_decay=decay)

    optimizer = build(module := net(), 0.3)
    train(module, optimizer, steps)
    state = copy.deepcopy(optimizer.state_dict())
    for each in state["state"].values():
        each["step"] = int(each["step"])
    for group in state["param_groups"] if steps else ():
        del group["decoupled_weight_decay"]
    wrapped = {f"module.{key}": value for key, value in module.state_dict().items()}
    wp.convert(save({"state_dict": wrapped, "optimizer_states": [state]}), tmp_path / "a.npz")
    assert_resumes(tmp_path / "a.npz", module, optimizer, build)


@pytest.mark.parametrize("rename", [None, {"model": ""}])
def test_the_live_order_decides_between_layers_that_look_alike(tmp_path, rename):
    def build():
        module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        return module, torch.optim.Adam([*module[1].parameters(), *module[0].parameters()])

    (module, optimizer), (other, twin) = build(), build()
    train(module, optimizer)
    checkpoint = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(checkpoint, tmp_path / "a.pt")
    wp.torch.restore(tmp_path / "a.pt", other, twin, rename=rename)
    torch.testing.assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_history_that_we_cannot_place_is_refused(save):
    module = nn.Linear(3, 1)
    optimizer = torch.optim.LBFGS(module.parameters(), max_iter=3)
    optimizer.step(lambda: (loss := module(torch.ones(3)).exp().sum()).backward() or loss)
    path = save({"model": module.state_dict(), "optimizer": optimizer.state_dict()})
    with refused("reset_optimizer"):
        wp.torch.restore(path, module, torch.optim.LBFGS(module.parameters(), max_iter=3))


def test_doubt_is_refused(save):
    optimizer = torch.optim.Adam(GROUPINGS["swapped"](module := net()))
    train(module, optimizer)
    other, ema = net(), net()
    states = {"model": module, "ema": ema, "optimizer": optimizer}
    path = save({key: value.state_dict() for key, value in states.items()})
    with refused("several state_dicts"):
        wp.torch.restore(path, other)
    wp.torch.restore(path, other, rename={"ema": ""})
    torch.testing.assert_close(other.state_dict(), ema.state_dict())
    with refused("does not say which weights"):
        wp.torch.restore(path, other, torch.optim.Adam(other.parameters()), rename={"model": ""})


@pytest.mark.parametrize(
    "options",
    [
        {"match": "infer"},
        {"rename": {"0": "a", "2": "b"}},
        {"rename": {"model/0": "a", "model/2": "b"}},
    ],
)
def test_into_keras(tmp_path, options):
    import keras

    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    optimizer = torch.optim.Adam(module.parameters(), 0.01, eps=1e-12)
    train(module, optimizer)
    checkpoint = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(checkpoint | {"loss": torch.ones(())}, tmp_path / "a.pt")
    layers = [keras.layers.Dense(3, "tanh", name="a"), keras.layers.Dense(3, name="b")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-12), "mse", run_eagerly=True)
    wp.tf.restore(tmp_path / "a.pt", model, model.optimizer, **options)
    x = torch.arange(12.0).view(4, 3).sin()
    model.train_on_batch(x.numpy(), np.zeros((4, 3), "f4")), train(module, optimizer, 1)
    np.testing.assert_allclose(model(x.numpy()), module(x).detach(), atol=1e-5)

"""A layout, and what else is known about a tensor, survives each writer, merge and edit."""

import json
import math

import numpy as np
import pytest

import weightpack as wp
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import DamagedError, UsageError

ENDINGS = ["", ".npz", ".h5", ".safetensors", ".ckpt"]
MATRIX = np.arange(6, dtype="float32").reshape(2, 3)
DETAILED = {
    "w": Note(kind="dense", layout="flax", settings={"epsilon": 1e-3, "limit": math.inf}),
    "m": Note("slot", "w", "m", "optimizer", kind="keras.Adam"),
}


def archive(names, layout=None, notes=None, **facts):
    tensors = {name: as_tensor(MATRIX, name) for name in names}
    return wp.Archive(Contents(tensors, dict(notes or {}), layout=layout, **facts))


def facts(source):
    with wp.open(source) as opened:
        contents = opened._contents
        return {name: (contents.note(name), contents.layout_of(name)) for name in opened}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("layout", ["tf", "torch", "flax", "given"])
def test_each_writer_keeps_layouts_and_details(tmp_path, ending, layout):
    source, path = archive(["w", "m", "plain"], layout, DETAILED), tmp_path / f"a{ending}"
    wp.save(path, source)
    assert facts(path) == facts(source)
    assert wp.verify(path).ok


def test_only_new_facts_raise_the_version(tmp_path):
    for notes, version in [({}, "1.0"), (DETAILED, "1.1")]:
        wp.save(tmp_path / "a", archive("wm", "torch", notes))
        header = json.loads((tmp_path / "a/weightpack.json").read_text())
        assert header["version"] == version
        assert ("details_checksum" in header) == bool(notes)


@pytest.mark.parametrize(
    ("old", "new"), [("dense", "dunce"), ('"kind"', '"kine"'), ("details_", "retails_")]
)
def test_damage_to_details_is_found(tmp_path, old, new):
    wp.save(tmp_path / "a", archive("wm", None, DETAILED))
    path = tmp_path / "a/weightpack.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DamagedError, match="details_checksum"):
        wp.open(tmp_path / "a")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"checksum": None}))
    assert wp.verify(tmp_path / "a").ok
    path.write_text(path.read_text().replace("0.001", '"small"'))
    with pytest.raises(DamagedError, match=r"numbers.*'settings' of 'w'"):
        wp.open(tmp_path / "a")


def layouts(source):
    return {name: layout for name, (_, layout) in facts(source).items()}


def test_tensorflow_ignores_the_record(tmp_path):
    tf = pytest.importorskip("tensorflow")
    path = tmp_path / "a.ckpt"
    source = archive("wm", "torch", DETAILED, hyperparameters={"optimizer": {"beta_1": 0.5}})
    for _ in range(2):  # replacing a checkpoint takes another route
        wp.save(path, source)
        with wp.open(path) as opened:
            assert opened._contents.hyperparameters == {"optimizer": {"beta_1": 0.5}}
    reader = tf.train.load_checkpoint(str(path))
    assert sorted(reader.get_variable_to_shape_map()) == ["m", "w"]
    np.testing.assert_array_equal(reader.get_tensor("w"), MATRIX)
    (restored,) = tf.raw_ops.RestoreV2(
        prefix=str(path), tensor_names=["w"], shape_and_slices=[""], dtypes=[tf.float32]
    )
    np.testing.assert_array_equal(restored, MATRIX)


def test_a_plain_checkpoint_has_no_record(tmp_path):
    tf = pytest.importorskip("tensorflow")
    own = tf.train.Checkpoint(w=tf.Variable(MATRIX)).write(str(tmp_path / "own"))
    wp.convert(own, tmp_path / "a.ckpt")
    tensors = {"w": MATRIX, "w/Adam": MATRIX, "global_step": 3}
    wp.convert(tensors, tmp_path / "b.ckpt", rules={"rules": [], "layout": "tf"})
    for name in ("a.ckpt", "b.ckpt"):
        assert b"layout" not in (tmp_path / f"{name}.index").read_bytes()
        assert set(layouts(tmp_path / name).values()) == {"tf"}


def test_a_capture_is_the_same_in_a_checkpoint_as_in_an_npz(tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(3, 3)
    adam = torch.optim.Adam(module.parameters())
    module(torch.ones(3)).sum().backward()
    adam.step()
    for name in ("a.ckpt", "a.npz"):
        wp.save(tmp_path / name, wp.torch.capture(module, adam))
    assert facts(tmp_path / "a.ckpt") == facts(tmp_path / "a.npz")


@pytest.mark.parametrize(("word", "layout"), [("flax", "flax"), ("pt", "torch"), ("np", None)])
def test_the_format_of_plain_safetensors(tmp_path, word, layout):
    library = pytest.importorskip("safetensors.numpy")
    library.save_file({"w": MATRIX}, tmp_path / "a.safetensors", {"format": word})
    assert layouts(tmp_path / "a.safetensors") == {"w": layout}


def test_each_shard_keeps_its_layout_and_notes(tmp_path):
    parts = {"a.safetensors": archive("wm", "tf", DETAILED), "b.safetensors": archive("x", "given")}
    for name, part in parts.items():
        wp.save(tmp_path / name, part)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {n: f for f in parts for n in parts[f]}}))
    assert layouts(index) == {"w": "flax", "m": "tf", "x": "given"}
    assert facts(index)["m"][0].variable == "w"


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_merge_keeps_each_layout_and_still_ties_slots(tmp_path, ending):
    parts = [archive("w", "tf"), archive(["w/Adam"], "tf"), archive("p", "torch"), {"x": MATRIX}]
    path = tmp_path / f"a{ending}"
    wp.convert(parts, path)
    assert layouts(path) == {"w": "tf", "w/Adam": "tf", "p": "torch", "x": None}
    with wp.open(path) as merged:
        assert (merged.layout, merged.info["w/Adam"].variable) == (None, "w")
    assert wp.open(parts[:2]).layout == "tf"


def test_a_rename_in_a_merge_splits_pytorch_names_at_dots():
    merged = [archive(["fc.weight"], "torch"), archive(["fc.x/kernel"], "tf")]
    assert list(wp.edit(merged, rename={"fc": "head"})) == ["head.weight", "fc.x/kernel"]


def test_an_average_needs_one_layout():
    assert wp.average([archive("w", "torch"), archive("w")]).layout == "torch"
    with pytest.raises(UsageError, match=r"'w' has the layout 'torch'.*'tf'"):
        wp.average([archive("w", "tf"), archive("w", "torch"), archive("w")])


def test_a_transpose_makes_the_layout_the_users_and_leaves_scalars():
    source = archive("wm", "torch", DETAILED | {"t": Note("state", "w", quantity="step")})
    source._contents.tensors["t"] = as_tensor(3, "t")
    edited = wp.edit(source, rules=[{"match": "^w$", "transpose": [1, 0]}])
    assert [edited[name].shape for name in "wmt"] == [(3, 2), (3, 2), ()]
    assert edited.layout is None
    assert facts(edited)["w"] == (Note(), "given")
    assert facts(edited)["m"] == (DETAILED["m"], "given")


@pytest.fixture
def state():
    torch = pytest.importorskip("torch")
    module = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 3), "conv": torch.nn.Conv2d(2, 3, 2)})
    module.register_buffer("global_step", torch.tensor(3))
    return module.to(memory_format=torch.channels_last).state_dict()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_state_dict_is_pytorchs_and_all_weights(tmp_path, state, ending):
    path = tmp_path / f"a{ending}"
    for source in (state, {"model": state, "epoch": 3}):
        wp.save(path, source)
        assert set(facts(path).values()) == {(Note(), "torch")}
        assert {note.role for note, _ in facts([path, {"x": MATRIX}]).values()} == {"weight"}


def test_only_the_state_dict_of_a_nested_source_is_pytorchs(state):
    found = layouts({"models": [state], "other": MATRIX, "kept": archive("w", "tf")})
    assert [found[n] for n in ("models/0/fc.weight", "other", "kept/w")] == ["torch", None, "tf"]
    assert set(layouts(dict(state)).values()) == {None}


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("fc.weight", "fc.weight", lambda weight: weight.T),
        ("fc.weight", "fc.weight", lambda weight: weight.numpy().T),
        ("conv.weight", "conv.weight", lambda weight: weight.permute(2, 3, 1, 0)),
        ("fc.weight", "fc/kernel", lambda weight: weight.T.contiguous()),
        ("fc.weight", "head.weight", lambda weight: weight),
    ],
)
def test_a_state_dict_that_was_converted_in_place_is_as_given(state, old, new, change):
    state[new] = change(state.pop(old))
    assert set(layouts(state).values()) == {"given"}


def test_an_optax_state_has_the_names_of_its_fields(tmp_path):
    optax = pytest.importorskip("optax")
    optimizer = optax.adam(optax.linear_schedule(1.0, 0.0, 5))
    states = {
        "adam": optimizer.init({"w": MATRIX}),
        "sgd": optax.sgd(optax.linear_schedule(1.0, 0.0, 5)).init({"w": MATRIX}),
    }
    wp.save(tmp_path / "a.npz", states)
    expected = ["adam/0/count", "adam/0/mu/w", "adam/0/nu/w", "adam/1/count", "sgd/1/count"]
    assert list(wp.load(tmp_path / "a.npz")) == expected

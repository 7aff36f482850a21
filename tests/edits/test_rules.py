"""Rules that change shapes, against NumPy, PyTorch's optimizer and transformers."""

import json
import re

import numpy as np
import pytest
from helpers import ROOT, RUN, python
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import weightpack as wp
from weightpack._edits import pieces

KERNEL = "net/fc1/kernel"
HALVES = {"match": "fc1", "split": ["left", "right"], "axis": -1}
JOIN = {"match": "left", "concat": ["left", "right"], "axis": -1, "rename": "fc1"}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data(), st.lists(st.integers(0, 4), max_size=3), st.sampled_from(["u1", "f2", "c8"]))
def test_split_and_concat_agree_with_numpy(data, others, dtype):
    sizes = data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=4))
    axis = data.draw(st.integers(0, len(others)))
    shape = (*others[:axis], sum(sizes), *others[axis:])
    whole = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    names = [f"p{n}" for n in range(len(sizes))]
    split = {"match": "w", "split": names, "axis": axis, "sizes": sizes}
    join = {"match": "p.", "concat": names[::-1], "axis": axis - len(shape), "rename": "w"}
    expected = np.split(whole, np.cumsum(sizes)[:-1], axis)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "CHUNK_BYTES", data.draw(st.sampled_from([8, 64, 1024])))
        apart, joined = (wp.edit({"w": whole}, rules=rules) for rules in ([split], [split, join]))
        for name, piece in zip(names, expected, strict=True):
            assert_array_equal(apart[name], piece, strict=True)
        assert_array_equal(joined["w"], np.concatenate(expected[::-1], axis), strict=True)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".h5", ".ckpt"])
def test_slots_follow_and_the_layout_stays(tmp_path, suffix):
    before, path = wp.load(RUN), tmp_path / f"out{suffix}"
    wp.convert(RUN, path, rules=[HALVES, {"match": "fc2/kernel", "reshape": [-1, 2, 2]}])
    with wp.open(path) as after:
        assert after.layout == "tf"
        assert after.info["net/right/kernel/Adam_1"].variable == "net/right/kernel"
        assert_array_equal(after["net/right/kernel/Adam_1"], before[f"{KERNEL}/Adam_1"][:, 4:])
        slot = "net/fc2/kernel/Adam"
        assert_array_equal(after[slot], before[slot].reshape(4, 2, 2))
    back = wp.edit(path, rules=[JOIN, {"match": "fc2/kernel$", "reshape": [8, 2]}])
    assert wp.diff(RUN, back).equal
    assert back.info[f"{KERNEL}/Adam"].variable == KERNEL


def test_averages_follow():
    shadow = "w/ExponentialMovingAverage"
    rule = {"match": "^w$", "split": ["a", "b"], "axis": 0}
    apart = wp.edit({"w": np.zeros(2), shadow: np.arange(2.0)}, rules=[rule])
    assert wp.edit(apart, use_ema=True)["b"] == [1]


@pytest.mark.parametrize(
    "rules, message",
    [
        ([{"match": "fc1/kernel", "reshape": [5, -1]}], r"\[5, -1\] does not fit.*\(4, 8\)"),
        ([{"match": "fc1/kernel", "reshape": [-1, -1, 32]}], "does not fit"),
        ([{"match": "fc1/kernel", "reshape": [0, -1]}], "does not fit"),
        ([{"match": "kernel", "reshape": [-1], "transpose": True}], "A rule has"),
        ([{"match": "fc1", "split": ["a", "b"]}], "axis"),
        ([HALVES | {"split": ["a", "b", "c"]}], "3 equal pieces don't make up axis"),
        ([HALVES | {"sizes": [1, 2]}], r"pieces of \[1, 2\] don't"),
        ([HALVES | {"sizes": [8]}], "2 names and 1 sizes"),
        ([HALVES | {"axis": 1}], "no axis 1 in tensor 'net/fc1/bias'"),
        ([HALVES | {"split": ["a", "fc2"]}], "would both be named 'net/fc2/bias'"),
        ([HALVES | {"match": "Adam$"}], "belongs to"),
        ([HALVES, JOIN | {"concat": ["left", "middle"]}], "there is no 'net/middle/bias'"),
        ([HALVES, JOIN | {"match": "left|fc2"}], "one piece of one new tensor"),
        ([HALVES, JOIN | {"concat": ["left", "fc2"]}], r"differ only in axis 1.*\(8, 2\)"),
        ([HALVES, {"match": "right/bias/Adam$", "drop": True}, JOIN], "the same slots"),
        ([{"match": "kernel/Adam$", "reshape": [-1]}, HALVES], "can't follow"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(rules, message):
    with pytest.raises(wp.WeightpackError, match=message):
        wp.edit(RUN, rules=rules)


def test_damage_outside_a_piece_is_found(tmp_path):
    path, values = tmp_path / "m.safetensors", np.arange(1 << 19, dtype=np.float32)
    wp.save(path, {"w": values})
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(wp.WeightpackError, match="checksum"):
        wp.edit(path, rules=[{"match": "w", "split": ["a", "b"], "axis": 0}])["a"]


def test_pytorch_trains_on_with_joined_layers():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x = torch.rand(5, 3)
    old = torch.nn.ModuleDict({name: torch.nn.Linear(3, 2) for name in ("left", "right")})
    new = torch.nn.ModuleDict({"fc1": torch.nn.Linear(3, 4)})
    adams = {module: torch.optim.Adam(module.parameters(), lr=0.1) for module in (old, new)}

    def step(module):
        adams[module].zero_grad()
        outputs = torch.cat([layer(x) for layer in module.values()], dim=1)
        outputs.square().sum().backward()
        adams[module].step()
        return outputs.detach()

    step(old)
    rules = [JOIN | {"axis": 0}]
    wp.torch.restore(wp.edit(wp.torch.capture(old, adams[old]), rules=rules), new, adams[new])
    for _ in range(3):
        torch.testing.assert_close(step(new), step(old))

    adams[old].state[old["left"].bias]["step"] += 1
    with pytest.raises(wp.WeightpackError, match="can't become one"):
        dict(wp.edit(wp.torch.capture(old, adams[old]), rules=rules))


def test_the_manuals_rules_make_gpt2_for_transformers(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model, stored = transformers.GPT2LMHeadModel(config).eval(), {}
    for key, parameter in model.transformer.named_parameters():
        array = torch.nn.init.normal_(parameter).detach().numpy()
        *path, word = key.replace("h.", "h").split(".")
        if path[0] not in ("wte", "wpe"):
            path.append("b" if word == "bias" else "g" if array.ndim == 1 else "w")
        stored["/".join(["model", *path])] = array[None] if path[-1] == "w" else array
    wp.save(tmp_path / "model.ckpt", stored)
    manual = (ROOT / "docs" / "guides" / "converting.md").read_text("utf-8")
    (tmp_path / "r.json").write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    config.save_pretrained(tmp_path / "out")

    result = tmp_path / "out" / "model.safetensors"
    command = ["convert", tmp_path / "model.ckpt", result, "--rules", tmp_path / "r.json"]
    imports = python("-X", "importtime", "-m", "weightpack", *command).stderr

    assert not re.search(r"\| +(torch|tensorflow)$", imports, re.MULTILINE)
    index, _ = json.JSONDecoder().raw_decode(result.read_bytes()[8:].decode("latin-1"))
    assert index["__metadata__"]["format"] == "pt"
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    ids = torch.arange(6)[None]
    assert torch.equal(loaded(ids).logits, model(ids).logits)

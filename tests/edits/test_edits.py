import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from helpers import RUN, assert_same, command, random, refused, roles, snapshot, warns

import weightpack as wp

EMA = "old/w/ExponentialMovingAverage"
NAMES = ["old/w", "old/w/Adam", "old/w/Adam_1", EMA, "older/w", "bn/moving_mean"]
MODEL = {name: random(2, 3, seed=seed) for seed, name in enumerate(NAMES)}
MODEL |= {"global_step": np.int64(4), "beta1_power": np.float32(0.5)}


def test_include_and_exclude_take_slots_along():
    assert list(wp.edit(MODEL, include="old/w")) == NAMES[:4]
    assert list(wp.edit(MODEL, include=["old*"], exclude="old/w")) == ["older/w"]
    with refused("'old' matches no tensor"):
        wp.edit(MODEL, exclude="old")


def test_no_optimizer_goes_by_role():
    assert list(wp.edit(MODEL, no_optimizer=True)) == ["old/w", *NAMES[3:]]
    bert = dict.fromkeys(["w", "w/adam_m", "w/adam_v", "adam_m"], random(2))
    assert list(wp.edit(bert, no_optimizer=True)) == ["w", "adam_m"]


def test_use_ema():
    expected = {"old/w": MODEL[EMA]} | {name: MODEL[name] for name in NAMES[4:]}
    assert_same(wp.edit(MODEL, use_ema=True, no_optimizer=True), expected)
    with refused("no moving averages"):
        wp.edit(RUN, use_ema=True)


def test_rename_moves_whole_components_and_slots_follow(path):
    wp.convert(MODEL | {"train/old/w/Momentum": random(2, 3)}, path, rename={"old": "new"})
    found = roles(path)
    assert found["new/w/Adam_1"] == ("slot", "new/w", "v")
    assert found["train/new/w/Momentum"][1] == "new/w"
    assert "older/w" in found
    swapped = wp.edit(MODEL, rename={"old": "older", "older": "old"})
    np.testing.assert_array_equal(swapped["older/w"], MODEL["old/w"])


@pytest.mark.parametrize(
    ("edits", "problem"),
    [
        ({"rename": {"old": "older"}}, "both be named 'older/w'"),
        ({"rename": {"ol": "x"}}, "nothing to rename from 'ol'"),
        ({"rules": [{"match": "zzz", "drop": True}]}, "rule 1.*matches no tensor"),
        ({"rules": [{"match": "(", "drop": True}]}, "not a valid regular expression"),
        ({"rules": [{"match": "w", "rename": r"\2"}]}, "not a valid regular expression"),
        ({"rules": [{"match": "w", "renam": "x"}]}, "A rule has"),
        ({"rules": [{"match": "w$", "transpose": [0]}]}, "don't fit"),
        ({"exclude": "*"}, "no tensor at all"),
        ({"dtype": "int8"}, "float16, bfloat16, float32"),
    ],
)
def test_a_bad_edit_writes_nothing(tmp_path, edits, problem):
    with refused(problem):
        wp.convert(MODEL, tmp_path / "out" / "a.npz", **edits)
    assert snapshot(tmp_path) == {}


def test_rules_apply_in_order(tmp_path):
    rules = [
        {"match": "^old/w$", "transpose": True, "rename": "fc.weight"},
        {"match": "^(older|bn)/", "drop": True},
    ]
    (tmp_path / "r.json").write_text(json.dumps({"rules": rules}), "utf-8-sig")
    edited = wp.edit(MODEL, rules=tmp_path / "r.json", exclude=["global_step", "beta*"])
    assert_same(edited, {name.replace("old/w", "fc.weight"): MODEL[name].T for name in NAMES[:4]})


def test_clean_names_are_unique():
    tensors = {"w:0": random(1), "w": random(2), "a..b/_k/.ATTRIBUTES/VARIABLE_VALUE": random(3)}
    expected = {"w_1": random(1), "w": random(2), "a.b/k": random(3)}
    assert_same(wp.edit(tensors, clean_names=True), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_dtype_casts_only_floating_point_weights(dtype):
    tensors = MODEL | {"ids": np.arange(3), "odd": np.float32([np.inf, np.nan])}
    cast = {name: tensors[name].astype(dtype) for name in ("old/w", *NAMES[4:], "odd")}
    assert_same(wp.edit(tensors, dtype=np.dtype(dtype).name), tensors | cast)


def test_overflow_is_an_error(path):
    with refused("'big' holds 70000.*float16"):
        wp.convert({"fine": random(2), "big": np.float32([1, 70_000])}, path, dtype="float16")
    assert snapshot(path.parent) == {}


def test_average(tmp_path):
    for step in (30, 10, 20):
        tensors = {"w": random(4, seed=step) + 1e4, "global_step": step, "ids": np.full(2, step)}
        wp.save(tmp_path / f"{step}.npz", tensors, step=step)
    command(
        "average", *(tmp_path / f"{step}.npz" for step in (10, 30, 20)), "-o", tmp_path / "m.h5"
    )
    mean = np.mean([random(4, seed=step) + 1e4 for step in (10, 20, 30)], 0, np.float64)
    expected = {"w": mean.astype(np.float32), "global_step": 30, "ids": np.full(2, 30)}
    assert_same(wp.load(tmp_path / "m.h5"), expected)
    with refused(r"float32 \(2,\).*float32 \(3,\)"):
        wp.average([{"w": random(2)}, {"w": random(3)}])
    with warns("only source"):
        wp.average([RUN])


def test_memory_grows_neither_with_the_tensor_nor_with_the_sources(tmp_path):
    def peak(source, **edits):
        tracemalloc.start()
        wp.convert(source, tmp_path / "out.npz", overwrite=True, **edits)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    wp.save(tmp_path / "big.npz", {"w": np.ones(10_000_000, np.float32)})
    assert peak(tmp_path / "big.npz", dtype="float16") < 8e6
    files = [tmp_path / f"{n}.npz" for n in range(12)]
    for file in files:
        wp.save(file, {"w": random(500_000)})
    assert peak(wp.average(files)) < 1.2 * peak(wp.average(files[:2]))

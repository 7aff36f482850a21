import json

import numpy as np
import pytest
from helpers import command, damage, random, refused

import weightpack as wp


def test_diff_sorts_out_each_kind_of_change():
    a = {"same": [np.nan, 1], "gone": 1, "shape": random(2, 3), "dtype": random(2), "w": [2.0, 4.0]}
    b = a | {"new": 1, "shape": random(3, 2), "dtype": random(2).astype(float), "w": [3.0, 2.5]}
    del b["gone"]
    diff = wp.diff(a, b)
    assert (diff.added, diff.removed, list(diff.changed)) == (
        ["new"],
        ["gone"],
        ["shape", "dtype", "w"],
    )
    assert diff.changed["w"] == wp.Change(("float64",) * 2, ((2,),) * 2, 2, 1.5, 0.5)
    assert not diff.equal


@pytest.mark.parametrize(
    ("a", "b", "tolerances", "equal"),
    [
        (1.0, 1.05, {"rtol": 0.1}, True),
        (1.0, 1.05, {"atol": 0.01}, False),
        (1.0, np.nan, {"atol": np.inf}, False),
        (np.inf, np.inf, {}, True),
        (np.inf, -np.inf, {"rtol": 1}, False),
        (2**62, 2**62 + 1, {}, False),
        (np.int8(-128), np.int8(127), {"atol": 254}, False),
        (b"a", b"a\0", {}, False),
        (True, False, {}, False),
    ],
)
def test_tolerances_and_awkward_values(a, b, tolerances, equal):
    assert wp.diff({"x": a}, {"x": b}, **tolerances).equal == equal


def test_verify_names_every_damaged_tensor(path):
    wp.save(path, {name: random(size) for name, size in zip("abc", (5, 6, 7), strict=True)})
    damage(path, random(5)), damage(path, random(7))
    assert wp.verify(path).damaged == ["a", "c"]
    assert command("verify", path, status=1).stdout.endswith("damaged: a\ndamaged: c\n")
    with refused("'a'.*checksum"):
        wp.load(path)
    np.testing.assert_array_equal(wp.open(path)["b"], random(6))


def test_statistics_agree_with_numpy(tmp_path):
    values = random(900_000) + 1000
    wp.save(tmp_path / "a.npz", {"w": np.append(values, np.float32([np.nan, np.inf, -np.inf]))})
    (found,) = json.loads(command("ls", tmp_path / "a.npz", "--stats", "--json").stdout)["tensors"]
    for key in ("min", "max", "mean", "std"):
        assert found[key] == pytest.approx(getattr(np, key)(values.astype(float)), rel=1e-9)
    assert (found["nan"], found["inf"]) == (1, 2)

"""Tensors that are large enough to be read by several threads at once."""

import threading
import time

import numpy as np
import pytest
from helpers import assert_same, damage, keras_of, random, refused, strings
from models import mlp, values

import weightpack as wp
from weightpack._core import threads
from weightpack._core.arrays import as_tensor

LARGE = {f"w{n}": random(70_000 + 50_000 * (n % 5), seed=n) for n in range(20)}
MIXED = {"first": random(3), **LARGE, "text": strings(b"x" * 300_000, b""), "last": random(2)}
WIDE = {"names": "abc", "widths": (300, 300, 300)}


@pytest.mark.parametrize("name", ["a", "a.npz", "a.h5", "z.npz", "z.h5"])
def test_they_come_in_order_and_own_their_memory(tmp_path, name):
    wp.save(tmp_path / name, MIXED, compress=name.startswith("z"))
    found = wp.load(tmp_path / name)
    assert list(found) == list(MIXED)
    assert_same(found, MIXED)
    assert all(found[name].flags.owndata and found[name].flags.writeable for name in LARGE)


def test_damage_that_a_thread_finds_is_raised(path):
    wp.save(path, MIXED)
    damage(path, LARGE["w7"])
    with refused("'w7'.*checksum"):
        wp.load(path)


def test_a_model_is_restored_whole_or_not_at_all(path):
    model, fresh = mlp(keras_of(3), **WIDE), mlp(keras_of(3), **WIDE)
    wp.save(path, wp.keras.capture(model))
    wp.keras.restore(path, fresh)
    np.testing.assert_array_equal(fresh(random(2, 5)), model(random(2, 5)))

    before = values(fresh := mlp(keras_of(3), **WIDE))
    damage(path, values(model)["4"])
    with refused("checksum"):
        wp.keras.restore(path, fresh)
    assert_same(values(fresh), before)


@pytest.mark.parametrize("failing", ["first", "w4"])  # on the caller's thread, and on another
def test_after_an_error_the_threads_take_no_more_and_are_gone(failing):
    tensors = {"first": as_tensor(random(3), "first")}
    tensors |= {f"w{n}": as_tensor(LARGE["w0"], "w0") for n in range(1000)}
    started, before = [], threading.active_count()

    def work(name, _):
        started.append(name)
        if name == failing:
            raise OSError(name)
        time.sleep(0.01)

    with pytest.raises(OSError, match=failing):
        threads.each(work, tensors, is_local=True)
    assert len(started) < len(tensors)
    assert threading.active_count() <= before

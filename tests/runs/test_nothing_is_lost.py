"""Under its defaults, a run keeps what its owner would keep."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import damage, random, refused, snapshot

import weightpack as wp


def at(step):
    return {"w": random(50, seed=step)}


@pytest.mark.parametrize(
    ("metric", "best"),
    [("val_accuracy", 1), ("eval/F1", 1), ("acc1", 1), ("val_loss", 0), ("wer", 0)],
)
def test_the_mode_follows_from_the_name(tmp_path, metric, best):
    run = wp.CheckpointManager(tmp_path, keep_best=1, metric=metric)
    for step, value in enumerate([0.1, 0.9, 0.8]):
        run.save(step, at(step), metrics={metric: value})
    assert (run.steps(), run.best().step) == ([best, 2], best)


@pytest.mark.parametrize("metric", ["score", "neg_loss", "iou_loss"])
def test_an_unclear_name_needs_a_mode(tmp_path, metric):
    with refused("mode="):
        wp.CheckpointManager(tmp_path, keep_best=1, metric=metric)
    wp.CheckpointManager(tmp_path, keep_last=1, metric=metric).save(1, at(1))


@pytest.mark.parametrize("format", ["npz", "directory"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_rollback_loses_neither_branch(tmp_path, format, is_remote):
    folder = f"memory://{tmp_path}" if is_remote else tmp_path
    run = wp.CheckpointManager(folder, keep_last=3, format=format)
    for step in (10, 20, 30):
        run.save(step, at(step))
    before = snapshot(tmp_path)
    with refused("later step 30.*roll_back"):
        run.save(11, at(11))
    assert snapshot(tmp_path) == before
    assert run.roll_back(10) == [20, 30]
    for step in (11, 12, 13):
        run.save(step, at(step))
    assert run.steps() == [11, 12, 13]
    np.testing.assert_equal(wp.load(folder), at(13))
    np.testing.assert_equal(wp.load(f"{folder}/abandoned-1"), at(30))


@pytest.mark.parametrize("ending", ["", ".npz", ".h5", ".safetensors", ".ckpt", ".ckpt-9"])
@pytest.mark.parametrize("has_metadata", [True, False])
def test_an_export_with_a_higher_number_is_no_step(tmp_path, ending, has_metadata):
    run = wp.CheckpointManager(tmp_path, keep_last=1)
    run.save(1, at(1))
    export = tmp_path / f"step-9{ending}"
    wp.convert(run[1].path if has_metadata else at(1), export)
    run.save(2, at(2))
    run.prune(foreign=True)
    assert run.steps() == [2]
    np.testing.assert_equal(wp.load(tmp_path), at(2))
    np.testing.assert_equal(wp.load(export), at(1))


FAILING = """
import multiprocessing, sys, weightpack as wp
def train():
    wp.CheckpointManager("file/run").save(1, {"w": 1}, background=True)
log = open("log", "w")
if sys.argv[1] == "worker":
    worker = multiprocessing.get_context("fork").Process(target=train)
    worker.start(), worker.join()
log.write("kept")
sys.exit(worker.exitcode if sys.argv[1] == "worker" else train())
"""


@pytest.mark.parametrize("where", ["main", "worker"])
def test_a_failed_background_save_fails_the_process(tmp_path, where):
    (tmp_path / "file").touch()
    line = [sys.executable, "-c", FAILING, where]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Can't write" in done.stderr
    assert (tmp_path / "log").read_text() == "kept"


def test_a_mapped_load_shows_damage(tmp_path):
    wp.save(tmp_path / "a.npz", at(1))
    damage(tmp_path / "a.npz", at(1)["w"])
    with refused("checksum"):
        wp.load(tmp_path / "a.npz", mmap=True)

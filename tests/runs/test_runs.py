import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    RUN,
    assert_same,
    command,
    damage,
    python,
    random,
    refused,
    snapshot,
    tf_write,
    warns,
)

import weightpack as wp
from weightpack import CheckpointManager

KILLS = int(os.environ.get("WEIGHTPACK_KILLS", "4"))

SAVING_LOOP = """
import sys, numpy as np, weightpack as wp
run = wp.CheckpointManager(sys.argv[1], keep_last=1, format=sys.argv[2])
first = max(run.steps(), default=0) + 1 if len(sys.argv) == 3 else int(sys.argv[3])
highest = 0
for step in range(first, 10**9, 2):
    if step < highest:
        continue
    try:
        run.save(step, {name: np.full(100_000, step) for name in "abc"})
    except wp.WeightpackError as error:
        assert "has the later step" in str(error)  # the other writer is ahead
        highest = max(run.steps()) + 20
        continue
    print(step, flush=True)
"""


@pytest.fixture(params=["npz", "h5", "directory"])
def format(request):
    return request.param


def at(step):
    return {"w": random(50, seed=step)}


def saving_loop(*arguments):
    return subprocess.Popen(
        [sys.executable, "-c", SAVING_LOOP, *map(str, arguments)], stdout=subprocess.PIPE
    )


def test_resume_or_start(tmp_path, format, caplog):
    caplog.set_level(logging.INFO, "weightpack")
    run = CheckpointManager(tmp_path / "run", format=format)
    assert (run.latest(), run.best(), run.steps()) == (None, None, [])
    for step in (9, 10, 100):
        run.save(step, at(step), metrics={"loss": np.float32(step)}, config={"model": {"units": 3}})
    run = CheckpointManager(tmp_path / "run")
    latest = run.latest()
    assert (run.steps(), run.best().step, run[10].metrics) == ([9, 10, 100], 9, {"loss": 10})
    assert (latest.step, latest.config) == (100, {"model": {"units": 3}})
    assert_same(wp.load(latest.path), at(100))
    assert_same(wp.load(tmp_path / "run"), at(100))
    assert "3 steps: 9, 10, 100" in command("ls", tmp_path / "run").stdout
    assert "Saved step 9" in caplog.text
    with refused("no step 11"):
        run[11]


def test_saving_a_step_twice_needs_an_overwrite(tmp_path, format):
    CheckpointManager(tmp_path).save(1, at(1))
    run = CheckpointManager(tmp_path, format=format)
    for background in (False, True):
        with refused("overwrite=True"):
            run.save(1, at(2), background=background)
    run.save(1, at(3), overwrite=True)
    assert_same(wp.load(run.latest().path), at(3))
    assert len(os.listdir(tmp_path)) == 1


def test_retention_is_rebuilt_from_disk_and_spares_strangers(tmp_path, format):
    folder = tmp_path / "s[1]"
    CheckpointManager(tmp_path / "s1", format=format).save(10, at(0))
    wp.save(folder / "step-3.npz", at(3), step=3)
    for name in ("notes.txt", "step-1.txt", "step-2.npz"):
        (folder / name).write_text("mine")
    strangers, neighbour = snapshot(folder), snapshot(tmp_path / "s1")
    for step, loss in ((9, 0.1), (10, float("nan")), (11, 0.5), (12, 0.7)):
        run = CheckpointManager(folder, keep_last=2, keep_best=1, format=format)
        run.save(step, at(step), metrics={"loss": loss})
    assert (run.steps(), run.best().step) == ([3, 9, 11, 12], 9)
    assert run.clear() == [9, 11, 12]
    assert (snapshot(folder), snapshot(tmp_path / "s1")) == (strangers, neighbour)


def test_keep_every_and_the_newest(tmp_path):
    run = CheckpointManager(tmp_path, keep_every=10, keep_best=1, metric="accuracy", mode="max")
    for step in (5, 10, 15, 20, 25, 26):
        run.save(step, at(step), metrics={"accuracy": -abs(step - 15)})
    assert run.steps() == [10, 15, 20, 26]


def test_a_misspelt_metric_deletes_nothing(tmp_path):
    run = CheckpointManager(tmp_path, keep_last=1, keep_best=1)
    for step in (1, 2):
        with warns("metric 'loss'.*'val_loss'"):
            run.save(step, at(step), metrics={"val_loss": step})
    assert run.steps() == [1, 2]


@pytest.mark.parametrize("how", ["cut", "flip"])
def test_a_damaged_newest_falls_back_and_can_be_saved_again(tmp_path, format, how):
    run = CheckpointManager(tmp_path, format=format)
    run.save(1, at(1)), run.save(2, at(2))
    path = run.latest().path
    if how == "cut":
        os.truncate(path / "w.npy" if path.is_dir() else path, 200)
    else:
        damage(path, at(2)["w"])
    with warns("Passed over step 2 for step 1"):
        assert run.latest().step == 1
    run.save(2, at(2))
    assert run.latest().step == 2
    assert len(list(tmp_path.glob("*.damaged-*"))) == 1


def test_a_run_with_nothing_whole_is_not_a_new_run(tmp_path):
    (tmp_path / "step-5.npz").write_bytes(b"PK\3\4")
    with refused("no whole checkpoint"):
        CheckpointManager(tmp_path).latest()


def test_a_background_save_has_its_own_copy(tmp_path, format):
    weights, config = {"w": np.zeros(2_000_000)}, {"epoch": 1}
    with CheckpointManager(tmp_path, format=format) as run:
        run.save(1, weights, config=config, background=True)
        weights["w"] += 1
        config["epoch"] = 2
    assert not wp.load(tmp_path)["w"].any()
    assert run.latest().config == {"epoch": 1}


def test_a_background_failure_surfaces(tmp_path):
    (tmp_path / "file").touch()
    run = CheckpointManager(tmp_path / "file" / "run")
    for next_call in (run.wait, lambda: run.save(2, at(2), background=True)):
        run.save(1, at(1), background=True)
        with refused("Can't write"):
            next_call()
    script = "import sys, weightpack as wp; run = wp.CheckpointManager(sys.argv[1])\n"
    script += "run.save(1, {'w': 1}, background=True)"
    assert "Can't write" in python("-c", script, tmp_path / "file" / "run", check=False).stderr
    python("-c", script, tmp_path / "fine")
    assert CheckpointManager(tmp_path / "fine").steps() == [1]


@pytest.mark.parametrize("name", ["model.ckpt-{}", "step-{}"])
def test_resuming_from_an_older_script(tmp_path, name):
    for step in (9, 20, 100):
        tf_write(tmp_path / name.format(step), at(step))
    (tmp_path / "model_opt.yaml").write_text("size: !!python/tuple [3, 4]\r\n", "utf-8-sig")
    (tmp_path / "dataset_opt.yaml").write_text("name: !!python/unicode 'é'", "utf-8")
    run = CheckpointManager(tmp_path, keep_last=1)
    assert_same(wp.load(run.latest().path), at(100))
    assert run.latest().config == {"model_opt": {"size": (3, 4)}, "dataset_opt": {"name": "é"}}
    run.save(101, at(101)), run.save(102, at(102))
    assert run.steps() == [9, 20, 100, 102]
    assert wp.open(tmp_path).step == 102


def test_resuming_by_a_pattern_and_from_numbered_folders(tmp_path):
    for step in (9, 10):
        for part in ("model", "state"):
            np.savez(tmp_path / f"iter_{step}.{part}.npz", **at(step))
        (tmp_path / "old" / str(step)).mkdir(parents=True)
        np.save(tmp_path / "old" / str(step) / "w.npy", at(step)["w"])
        (tmp_path / "old" / str(step) / "info.json").write_text('{"w": "w.npy"}')
    by_pattern = CheckpointManager(tmp_path, pattern="iter_{step}.model.npz")
    assert by_pattern.latest().path == tmp_path / "iter_10.model.npz"
    assert_same(wp.load(CheckpointManager(tmp_path / "old").latest().path), at(10))


def test_an_option_file_runs_no_code(tmp_path):
    shutil.copytree(RUN, tmp_path / "run")
    trap = f"!!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    (tmp_path / "run" / "model_opt.yaml").write_text(trap)
    with refused("model_opt.yaml is not YAML of plain data"):
        _ = CheckpointManager(tmp_path / "run").latest().config
    assert not (tmp_path / "ran").exists()


def test_prune_touches_another_tools_checkpoints_only_when_told(tmp_path):
    import tensorflow as tf

    state = tf.train.Checkpoint(w=tf.Variable(1.0))
    manager = tf.train.CheckpointManager(state, tmp_path, max_to_keep=None)
    for step in (1, 10, 11, 100):
        manager.save(step)
    before, keep = snapshot(tmp_path), ("--keep-last", 1, "--keep-every", 10)
    assert "--foreign" in command("prune", tmp_path, *keep).stderr
    assert "would delete  step 11" in command("prune", tmp_path, *keep, "--foreign", "-n").stdout
    assert snapshot(tmp_path) == before
    command("prune", tmp_path, *keep, "--foreign")
    kept = tf.train.CheckpointManager(state, tmp_path, max_to_keep=None).checkpoints
    assert kept == [f"{tmp_path}/ckpt-{step}" for step in (10, 100)]
    assert len(os.listdir(tmp_path)) == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_is_a_flag_and_the_second_interrupts(number):
    before = signal.getsignal(number)
    with wp.deferred_interrupt() as stop:
        assert not stop.is_set()
        signal.raise_signal(number)
        assert stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
    assert signal.getsignal(number) == before


def test_a_killed_loop_never_loses_its_last_finished_step(tmp_path, format):
    run = CheckpointManager(tmp_path, keep_last=1, format=format)
    for delay in np.random.default_rng(0).uniform(0, 0.05, KILLS):
        with saving_loop(tmp_path, format) as loop:
            output = loop.stdout.readline()
            time.sleep(delay)
            loop.kill()
            finished = int((output + loop.stdout.read()).split()[-1])
        latest = run.latest()
        assert latest.step in (finished, finished + 2)
        assert_same(wp.load(latest.path), {name: np.full(100_000, latest.step) for name in "abc"})
    run.save(10**9, at(0))
    assert len(os.listdir(tmp_path)) == 1


def test_two_writers_and_a_reader(tmp_path, format):
    run, seen = CheckpointManager(tmp_path), []
    with saving_loop(tmp_path, format, 0) as even, saving_loop(tmp_path, format, 1) as odd:
        try:
            even.stdout.readline(), odd.stdout.readline()
            seen = [run.latest().step for _ in range(60)]
            assert (even.poll(), odd.poll()) == (None, None)
        finally:
            even.kill(), odd.kill()
    assert seen == sorted(seen)
    assert all(wp.verify(run[step].path).ok for step in run.steps())


def test_a_damaged_best_does_not_cost_the_next_best_nor_an_export_its_file(tmp_path):
    for step in (1, 2, 3, 4):
        CheckpointManager(tmp_path).save(step, at(step), metrics={"loss": np.float32([step])})
    wp.convert(tmp_path / "step-3.npz", tmp_path / "step-3.h5", dtype="float16")
    damage(tmp_path / "step-1.npz", at(1)["w"])
    assert CheckpointManager(tmp_path, keep_best=1).prune() == [3]
    assert sorted(os.listdir(tmp_path)) == ["step-1.npz", "step-2.npz", "step-3.h5", "step-4.npz"]


def test_the_state_file_says_which_is_newest_and_that_one_stays(tmp_path):
    for step in (900, 1000, 100, 200):
        wp.save(tmp_path / f"model.ckpt-{step}", at(step))
    run = CheckpointManager(tmp_path, keep_last=2)
    assert run.latest().step == wp.open(tmp_path).step == 200
    assert run.prune(foreign=True) == [900]
    (tmp_path / "model.ckpt-200.index").write_bytes(bytes(100))
    with warns("model.ckpt-200"):
        assert run.latest().step == wp.open(tmp_path).step == 100


def test_a_state_file_whose_checkpoints_are_gone_is_not_a_new_run(tmp_path):
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-5"')
    with refused("no whole checkpoint.*model.ckpt-5"):
        CheckpointManager(tmp_path).latest()


@pytest.mark.parametrize("pattern", [None, "epoch-{step}.safetensors"])
def test_a_series_in_another_format(tmp_path, pattern):
    for step in (1, 2, 3):
        wp.save(tmp_path / f"epoch-{step}.safetensors", at(step))
    (tmp_path / "epoch-1.safetensors.meta").write_text("mine")
    (tmp_path / "epoch-3.safetensors").write_bytes(bytes(300))
    run = CheckpointManager(tmp_path, keep_last=1, pattern=pattern)
    with warns("epoch-3"):
        assert run.latest().step == 2
        assert_same(wp.load(tmp_path), at(2))
        assert run.prune(foreign=True) == [1]
    assert (tmp_path / "epoch-1.safetensors.meta").exists()


def test_an_export_is_not_pruned_with_its_tensorflow_step(tmp_path):
    for step in (1, 2):
        wp.save(tmp_path / f"model.ckpt-{step}", at(step))
        wp.convert(tmp_path, tmp_path / f"model.ckpt-{step}.npz", dtype="float16")
    run = CheckpointManager(tmp_path, keep_last=1)
    assert (run.prune(foreign=True), run.prune(foreign=True)) == ([1], [])
    assert [path.name for path in tmp_path.glob("model.ckpt-1*")] == ["model.ckpt-1.npz"]
    assert_same(wp.load(tmp_path), at(2))


def test_a_numbered_folder_with_a_strangers_file_stays(tmp_path):
    for step in "123":
        (tmp_path / step).mkdir()
        np.save(tmp_path / step / "w.npy", np.ones(1))
        (tmp_path / step / "info.json").write_text('{"w": "w"}')
    (tmp_path / "1" / "notes.txt").write_text("mine")
    assert CheckpointManager(tmp_path, keep_last=1).prune(foreign=True) == [2]
    assert sorted(os.listdir(tmp_path / "1")) == ["info.json", "notes.txt", "w.npy"]


def test_a_newer_format_is_not_damage(tmp_path):
    run = CheckpointManager(tmp_path, keep_last=2, format="directory")
    run.save(1, at(1)), run.save(2, at(2))
    header = tmp_path / "step-2" / "weightpack.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": "2.0"}))
    before = snapshot(tmp_path)
    for call in (run.latest, run.prune, lambda: wp.open(tmp_path), lambda: run.save(2, at(2))):
        with refused("upgrade"):
            call()
    assert snapshot(tmp_path) == before


def test_a_failed_deletion_stops_neither_saves_nor_other_deletions(tmp_path, monkeypatch, caplog):
    def unlink(path, real=os.unlink, **options):
        if str(path).endswith("step-1.npz"):
            raise PermissionError(13, "Permission denied")
        real(path, **options)

    monkeypatch.setattr(os, "unlink", unlink)
    run = CheckpointManager(tmp_path, keep_last=1)
    for step in (1, 2, 3, 4):
        run.save(step, at(step))
    assert run.steps() == [1, 4]
    assert "could not prune" in caplog.text
    with refused("Can't delete.*step-1.npz"):
        run.prune()


@pytest.mark.parametrize("name", ["step-{}.npz", "model.ckpt-{}"])
def test_pruning_lists_the_folder_no_more_often_for_more_steps(tmp_path, monkeypatch, name):
    def listings(count):
        for step in range(count):
            wp.save(tmp_path / str(count) / name.format(step), at(step))
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", spy := Mock(wraps=os.listdir))
            run = CheckpointManager(tmp_path / str(count), keep_last=1)
            assert len(run.prune(foreign=True)) == count - 1
        return spy.call_count

    assert listings(3) == listings(12)

"""A run beside other processes. WEIGHTPACK_RACE_SECONDS is the length of each race."""

import os
import subprocess
import sys
import time

import pytest
from helpers import python

import weightpack as wp

SECONDS = float(os.environ.get("WEIGHTPACK_RACE_SECONDS", "1"))

TRAINER = """
import itertools, sys, numpy as np, weightpack as wp
folder, format = sys.argv[1:]
run = wp.CheckpointManager(folder, keep_last=1, format=format.replace("ckpt", "npz"))
for step in itertools.count():
    tensors = {name: np.full(1000, step) for name in "abc"}
    if format == "ckpt":
        wp.save(f"{folder}/model.ckpt-{step}", tensors)
        run.prune(foreign=True)
    else:
        run.save(step, tensors, metrics={"loss": -step})
    if not step:
        print(flush=True)
"""

FORKING = """
import os, signal, sys, time, numpy as np, weightpack as wp
run = wp.CheckpointManager(sys.argv[1], format=sys.argv[2])
wp.CheckpointManager(sys.argv[1]).save(0, {"w": np.ones(1)})
for step in range(1, 12, 2):
    run.save(step, {str(n): np.ones(10_000) for n in range(100)}, background=True)
    time.sleep(0.002 * (step - 1))  # to fork at different points of the save
    if not (child := os.fork()):
        signal.alarm(30)
        assert run.latest().step >= step - 1
        run.save(step + 1, {"w": np.ones(1)}, background=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
print(run.steps())
"""


@pytest.mark.parametrize("format", ["npz", "h5", "directory", "ckpt"])
def test_a_reader_beside_a_pruning_trainer_always_finds_a_step(tmp_path, format):
    def loaded():
        values = {int(value) for array in wp.load(tmp_path).values() for value in array[[0, -1]]}
        assert len(values) == 1
        return values.pop()

    run = wp.CheckpointManager(tmp_path)
    readers = [loaded, lambda: run.latest().step, lambda: run.steps()[-1]]
    readers += [] if format == "ckpt" else [lambda: run.best().step]
    arguments = [sys.executable, "-c", TRAINER, tmp_path, format]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            end, seen = time.monotonic() + SECONDS, 0
            while time.monotonic() < end or seen < 10:
                for read in readers:
                    step = read()
                    # A .ckpt is listed a moment before the state file names it.
                    assert step >= seen - (format == "ckpt")
                    seen = max(seen, step)
                assert trainer.poll() is None
        finally:
            trainer.kill()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("format", ["npz", "h5", "directory"])
def test_a_child_forked_during_a_background_save_reads_saves_and_exits(tmp_path, format):
    done = python("-c", FORKING, tmp_path, format, timeout=120)
    assert done.stdout.strip() == str(list(range(13)))

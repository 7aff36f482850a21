"""Real processes that write at once. WEIGHTPACK_RACES sets the number of races in each format."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightpack as wp
from weightpack._storage import locate

RACES = int(os.environ.get("WEIGHTPACK_RACES", 12))
NAMES = ["a", "a.npz", "a.h5", "a.safetensors", "a.ckpt"]
PATIENCE = 60


def tensors(value):
    """Each value has its own names and sizes too, so that any mix shows."""
    return {"w": np.full(2000 + value % 7, value), f"only{value % 3}": np.full(3, value)}


def value_in(path, **options):
    found = wp.load(path, **options)
    value = int(found["w"][0])
    np.testing.assert_equal(found, tensors(value))
    return value


def serve(pipe, gate):
    for path, value, overwrite in iter(pipe.recv, None):
        gate.wait(PATIENCE)
        try:
            wp.save(path, tensors(value), overwrite=overwrite)
            pipe.send("saved")
        except Exception as error:
            pipe.send(type(error).__name__)


class Writers:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.gate = context.Barrier(2)
        self.pipes, ends = zip(context.Pipe(), context.Pipe(), strict=True)
        self.processes = [context.Process(target=serve, args=(end, self.gate)) for end in ends]
        for process in self.processes:
            process.start()

    def start(self, paths, values, overwrite=True):
        for pipe, path, value in zip(self.pipes, paths, values, strict=True):
            pipe.send((path, value, overwrite))

    def are_busy(self):
        return not all(pipe.poll() for pipe in self.pipes)

    def answers(self):
        assert all(pipe.poll(PATIENCE) for pipe in self.pipes)
        return [pipe.recv() for pipe in self.pipes]


@pytest.fixture(scope="module")
def writers():
    writers = Writers()
    yield writers
    for process in writers.processes:
        process.kill()
        process.join()


@pytest.mark.parametrize("name", NAMES)
def test_two_writers_leave_one_of_their_saves(tmp_path, writers, name):
    for race in range(RACES):
        path, values = tmp_path / str(race // 4) / name, [2 * race, 2 * race + 1]
        writers.start([path, path], values)
        assert writers.answers() == ["saved", "saved"]
        assert value_in(path) in values
        assert len(os.listdir(path.parent)) == (3 if name == "a.ckpt" else 1)


@pytest.mark.parametrize("name", NAMES)
def test_without_overwrite_one_writer_wins(tmp_path, writers, name):
    for race in range(max(4, RACES // 10)):
        path = tmp_path / str(race) / name
        writers.start([path, path], [0, 1], overwrite=False)
        answers = writers.answers()
        assert sorted(answers) == ["ExistsError", "saved"]
        assert value_in(path) == answers.index("saved")


@pytest.mark.parametrize("name", NAMES)
def test_a_reader_beside_them_gets_one_save(tmp_path, writers, name):
    path = tmp_path / name
    wp.save(path, tensors(0))
    for race in range(1, max(4, RACES // 10)):
        writers.start([path, path], [2 * race, 2 * race + 1])
        while writers.are_busy():
            try:
                assert value_in(path, mmap=race % 2 == 1) >= 2 * race - 2 or race == 1
            except wp.WeightpackError:
                assert name == "a"  # whose files are opened one by one
        assert writers.answers() == ["saved", "saved"]


def test_the_state_file_loses_no_entry(tmp_path, writers):
    for race in range(max(8, RACES // 10)):
        steps = [2 * race, 2 * race + 1]
        writers.start([tmp_path / f"a.ckpt-{step}" for step in steps], steps)
        assert writers.answers() == ["saved", "saved"]
    text = (tmp_path / "checkpoint").read_text()
    assert all(f'paths: "a.ckpt-{step}"' in text for step in range(steps[1] + 1))


def test_the_holder_of_a_folder_can_write_a_checkpoint_into_it(tmp_path):
    with locate(tmp_path).lock(), locate(tmp_path).lock():
        wp.save(tmp_path / "a.ckpt", tensors(1))
        thread = threading.Thread(
            target=wp.save, args=(tmp_path / "b.ckpt", tensors(2)), daemon=True
        )
        thread.start()
        thread.join(PATIENCE)
        assert value_in(tmp_path / "b.ckpt") == 2


def test_a_wait_for_a_lock_says_so(tmp_path, caplog):
    with ThreadPoolExecutor(1) as pool:
        with locate(tmp_path / "a.ckpt").exclusive():
            saving = pool.submit(wp.save, tmp_path / "a.ckpt", tensors(1))
            while not caplog.text and not saving.done():
                time.sleep(0.01)
            assert f"Waiting for the lock on {tmp_path / 'a.ckpt'}" in caplog.text
            assert not (tmp_path / "a.ckpt.index").exists()
        saving.result()
    assert value_in(tmp_path) == 1


KILLED_WITH_A_CHILD = """
import os, sys
from weightpack._storage import locate
with locate(".").lock(), locate("a.ckpt").exclusive():
    if os.fork():
        os.kill(os.getpid(), 9)
    print("forked", flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_block_a_restarted_trainer(tmp_path):
    def restart():
        wp.save(tmp_path / "a.ckpt", tensors(1))
        wp.CheckpointManager(tmp_path).save(1, tensors(2))

    program, pipe = [sys.executable, "-c", KILLED_WITH_A_CHILD], subprocess.PIPE
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(program, cwd=tmp_path, stdin=pipe, stdout=pipe) as trainer,
    ):
        assert trainer.stdout.readline() == b"forked\n"
        assert trainer.wait() == -signal.SIGKILL
        pool.submit(restart).result(PATIENCE)
    assert not list(tmp_path.glob(".*"))

"""Conversion by the workers of an executor."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client
from helpers import CONTAINERS, RUN, assert_same, random, refused, snapshot, strings

import weightpack as wp

EDITS = {"dtype": "float16", "rules": [{"match": "^7$", "transpose": True, "rename": "seven"}]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    file = tmp_path_factory.mktemp("source") / "a.ckpt"
    wp.save(file, {str(n): random(64, 32, seed=n) for n in range(3000)} | {"s": strings(b"a")})
    wp.convert(file, file.parent / "local", **EDITS)
    return file


def test_a_dask_conversion_survives_a_killed_worker(tmp_path, source):
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        victim, killed = next(iter(client.run(os.getpid).values())), threading.Event()

        def kill_once_it_is_under_way():
            while len(list(tmp_path.glob(".*/*.npy"))) < 100 and not (tmp_path / "out").exists():
                time.sleep(0.002)
            if not (tmp_path / "out").exists():
                os.kill(victim, signal.SIGKILL)
                killed.set()

        threading.Thread(target=kill_once_it_is_under_way, daemon=True).start()
        wp.convert(source, tmp_path / "out", executor=client.get_executor(), **EDITS)
    assert killed.is_set()
    assert snapshot(tmp_path / "out") == snapshot(source.parent / "local")
    assert os.listdir(tmp_path) == ["out"]


class Pickling(ThreadPoolExecutor):
    """Sends each job as another process would get it, and counts the bytes."""

    sent = 0

    def submit(self, job):
        data = pickle.dumps(job)
        self.sent += len(data)
        return super().submit(pickle.loads(data))


@pytest.mark.parametrize("name", [*CONTAINERS, "a.ckpt", "a.safetensors", "z.h5", "z.npz"])
def test_no_tensor_data_passes_through_the_caller(tmp_path, name):
    tensors = {"a": random(500, 500), "b": np.arange(100_000)}
    wp.save(tmp_path / name, tensors, compress=name[0] == "z")
    with Pickling() as executor:
        wp.convert(tmp_path / name, tmp_path / "out", executor=executor)
    assert executor.sent < 10_000
    assert_same(wp.load(tmp_path / "out"), tensors)


def test_a_workers_error_is_the_callers(tmp_path):
    with ThreadPoolExecutor() as executor:
        with refused("overflow"):
            wp.convert({"w": np.float32(1e9)}, tmp_path / "a", dtype="float16", executor=executor)
        with refused("Write a directory"):
            wp.convert(RUN, tmp_path / "a.npz", executor=executor)
    assert snapshot(tmp_path) == {}

"""DDP, ZeRO, FSDP and FSDP2 in two real processes, judged by the next steps of a lone one."""

import json
import os
import subprocess
import sys

import pytest
from helpers import refused

import weightpack as wp

torch = pytest.importorskip("torch")

import two_processes  # noqa: E402
from two_processes import WAYS, build, train  # noqa: E402


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, alone = tmp_path_factory.mktemp("processes"), build(0)
    train(*alone)
    wp.save(folder / "one.npz", wp.torch.capture(*alone[:2]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = ([sys.executable, two_processes.__file__, rank, folder] for rank in "01")
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_a_run_goes_on_in_any_number_of_processes(folder, way):
    expected = pytest.approx(train(*build(0), steps=6)[3:], rel=1e-4)
    cases = ("unbroken", "same", "from_one", "after_refusal", "rolled_back")
    for rank in "01":
        found = json.loads((folder / f"{rank}.json").read_text())[way]
        assert isinstance(found, dict), found
        assert found == dict.fromkeys(cases, expected)
    alone = build(1)
    wp.torch.restore(folder / f"{way}.npz", *alone[:2])
    assert train(*alone) == expected


def test_the_generators_of_two_processes_do_not_go_into_one(folder):
    with refused("each of 2 processes"):
        wp.torch.restore(folder / "noise.npz", *build(1)[:2], extra={"noise": torch.Generator()})

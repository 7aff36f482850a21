import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from helpers import RUN, command, damage, python, random, snapshot

import weightpack as wp

COMMANDS = ["convert", "ls", "show", "verify", "diff", "average", "prune", "projector", "summaries"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert f"  weightpack {name} " in command(name, "--help").stdout


def test_version():
    assert command("--version").stdout == f"weightpack {wp.__version__}\n"


def test_ls():
    lines = [" ".join(line.split()) for line in command("ls", RUN).stdout.splitlines()]
    assert "net/fc1/kernel/Adam_1 float32 (4, 8) 32 128 B slot v of net/fc1/kernel" in lines
    assert "weight 4 tensors 58 parameters 232 B" in lines
    listing = json.loads(command("ls", RUN, "--json").stdout)
    assert (listing["step"], listing["metadata"], len(listing["tensors"])) == (20, {}, 15)
    assert {"name": "net/fc1/bias", "shape": [8], "role": "weight"}.items() <= listing["tensors"][
        3
    ].items()


def test_ls_reads_no_data_and_points_out_averages(path):
    wp.save(path, {"w": random(9), "w/ExponentialMovingAverage": random(9)})
    damage(path, random(9))
    assert "--use-ema" in command("ls", path).stdout


def test_names_print_whole_and_as_text(tmp_path):
    names = ["x" * 900, "\x1b[2J[bold]{0}\n", "重み"]
    wp.save(tmp_path / "a.npz", dict.fromkeys(names, 1))
    shown = command("ls", tmp_path / "a.npz", env={"PYTHONIOENCODING": "latin1"}).stdout
    assert [line.split()[0] for line in shown.splitlines()[1:4]] == [
        names[0],
        r"\x1b[2J[bold]{0}\n",
        r"\u91cd\u307f",
    ]


def test_convert_verify_and_diff(tmp_path):
    out = tmp_path / "a.npz"
    assert command("convert", RUN, out).stdout == ""
    assert command("verify", out).stdout.startswith("ok: 15 tensors")
    assert command("diff", RUN, out).stdout == "equal\n"
    assert "--force" in command("convert", RUN, out, status=2).stderr
    command("convert", RUN, out, "--force", "--dtype", "float16", "--exclude", "beta*")
    assert "dtype float32 -> float16" in command("diff", RUN, out, status=1).stdout
    found = json.loads(command("diff", RUN, out, "--json", status=1).stdout)
    assert found["removed"] == ["beta1_power", "beta2_power"]
    assert 0 < found["changed"]["net/fc1/bias"]["max_rel"] < 1e-3


def test_dry_run(tmp_path):
    flags = ["--dry-run", "--no-optimizer", "--rename", "net/fc1=first"]
    shown = " ".join(command("convert", RUN, tmp_path / "a.npz", *flags).stdout.split())
    assert "rename net/fc1/bias float32 (8,) -> first/bias" in shown
    assert "drop beta1_power" in shown
    assert "keep net/fc2/bias" in shown
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize(
    "arguments",
    [
        ["ls", "nowhere"],
        ["convert", RUN],
        ["convert", RUN, "a.npz", "--rename", "x"],
        ["prune", RUN],
        ["ls", "zz://a"],
    ],
)
def test_an_error_is_one_message_and_status_2(tmp_path, arguments):
    done = command(*arguments, status=2, cwd=tmp_path)
    assert (done.stdout, done.stderr.lower().count("error: ") >= 1) == ("", True)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    wp.save(tmp_path / "a.npz", {"w": np.zeros(10_000_000)})
    ours, theirs = pty.openpty()
    arguments = [
        sys.executable,
        "-m",
        "weightpack",
        "convert",
        tmp_path / "a.npz",
        tmp_path / "b.h5",
    ]
    subprocess.run(arguments, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Converting" in os.read(ours, 1 << 16)
    assert wp.diff(tmp_path / "a.npz", tmp_path / "b.h5").equal


def test_converting_loads_no_framework_and_nothing_slow(tmp_path):
    script = "import sys, weightpack as wp; wp.convert(*sys.argv[1:]); print(*sys.modules)"
    loaded = set(python("-c", script, RUN, tmp_path / "a.npz").stdout.split())
    assert not loaded & {
        "tensorflow",
        "keras",
        "torch",
        "h5py",
        "ml_dtypes",
        "jsonschema",
        "rich",
        "fsspec",
        "yaml",
    }


@pytest.mark.parametrize(
    ("module", "extra"), [("tensorflow", "tf"), ("torch", "torch"), ("tensorboard", "tensorboard")]
)
def test_a_missing_extra_gives_the_install_command(module, extra):
    script = f"import sys; sys.modules['{module}'] = None; import weightpack.{extra}"
    assert f"pip install 'weightpack[{extra}]'" in python("-c", script, check=False).stderr

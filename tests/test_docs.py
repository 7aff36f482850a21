"""The examples in the manual run, and its reference is complete."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, RUN, python
from servers import s3_server

import weightpack as wp
from weightpack._cli.main import weightpack as group

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(text_of(p))], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch):
    for optional in re.findall(r"^import (jax|optax|torch|tf_keras)$", text_of(page), re.MULTILINE):
        pytest.importorskip(optional)
    shutil.copytree(RUN, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with ExitStack() as stack:
        if "s3://" in text_of(page):
            options = stack.enter_context(s3_server(tmp_path))
            names = {
                "ACCESS_KEY_ID": "key",
                "SECRET_ACCESS_KEY": "secret",
                "ENDPOINT_URL": "endpoint_url",
            }
            for variable, option in names.items():
                monkeypatch.setenv(f"AWS_{variable}", options[option])
        namespace = {}
        for language, code in EXAMPLE.findall(text_of(page)):
            if language == "sh":
                subprocess.run(["sh", "-ec", code], check=True)
            else:
                exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", text_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    api, rows = (
        text_of(ROOT / "docs" / "api.md"),
        text_of(ROOT / "docs" / "command.md").splitlines(),
    )
    assert [name for name in wp.__all__ if f"`wp.{name}" not in api] == []
    for name, subcommand in group.commands.items():
        row = next(row for row in rows if row.startswith(f"| `{name} "))
        flags = {flag for option in subcommand.params for flag in option.opts if flag[:2] == "--"}
        assert flags - {"--storage-option"} == set(re.findall(r"--[\w-]+", row))


def test_ci_runs_the_readmes_test_command():
    line = next(line for line in text_of(PAGES[0]).splitlines() if line.endswith("/pytest"))
    assert line in text_of(ROOT / ".ci" / "run").splitlines()


def test_the_example_is_interrupted_resumes_and_exports(tmp_path):
    example = [ROOT / "examples" / "train.py", tmp_path]
    with subprocess.Popen(
        [sys.executable, *example, "--steps", "1000000"], stderr=subprocess.PIPE, text=True
    ) as training:
        next(line for line in training.stderr if "Saved step 100" in line)
        training.send_signal(signal.SIGINT)
        training.communicate()
    assert training.returncode == 0
    stopped = wp.CheckpointManager(tmp_path).latest().step
    assert f"Restoring step {stopped}" in python(*example, "--steps", stopped + 5).stderr
    assert wp.load(tmp_path)["optimizer/step"] == stopped + 5
    assert np.load(tmp_path / "export.npz")["out/kernel"].dtype == np.float16

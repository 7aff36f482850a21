"""The examples in the manual run, and its reference is complete."""

import re
import runpy
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, RUN, python
from manual import EXAMPLE, run_examples, text_of

import weightpack as wp
from weightpack._cli.main import weightpack as group
from weightpack._core.contents import LAYOUTS
from weightpack._dialects import tf1
from weightpack._model.optimizers.state import LOSS_SCALE, POWERS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "docs" / "reference"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(text_of(p))], ids=lambda p: p.name
)
def test_examples_work_in_a_fresh_clone(page, tmp_path, monkeypatch):
    shutil.copytree(RUN.parent, tmp_path / "fixtures")
    run_examples(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", text_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    api = text_of(REFERENCE / "commands-and-api.md")
    rows = api.splitlines()
    assert [name for name in wp.__all__ if f"`wp.{name}" not in api] == []
    for name, subcommand in group.commands.items():
        row = next(row for row in rows if row.startswith(f"| `{name} "))
        flags = {flag for option in subcommand.params for flag in option.opts if flag[:2] == "--"}
        assert flags - {"--storage-option"} == set(re.findall(r"--[\w-]+", row))


def test_the_specification_names_each_layout_and_known_quantity():
    text = text_of(REFERENCE / "archive-specification.md")
    quantities = {*tf1.QUANTITIES.values(), *LOSS_SCALE, *tf1._COUNTERS, *POWERS}
    assert [word for word in quantities if f"`{word}`" not in text] == []
    assert [word for word in LAYOUTS if f'`"{word}"`' not in text] == []


def test_the_page_of_supported_ops_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "make_supported_ops.py"))
    assert text_of(script["PAGE"]) == script["text"](), "Run python docs/make_supported_ops.py"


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

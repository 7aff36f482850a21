"""Programs that were written for the first release keep working."""

import importlib
import json
import runpy
import shutil
from itertools import takewhile

import numpy as np
import pytest
from helpers import ROOT, RUN
from manual import EXAMPLE, run_examples, text_of

import weightpack as wp

FIRST = ROOT / "fixtures" / "v1"
REMOTE_PAGE = FIRST / "examples" / "remote.md"
LOCAL_PAGES = sorted(set(FIRST.glob("examples/*.md")) - {REMOTE_PAGE})
PROMISED = json.loads((FIRST / "interface.json").read_text())
RECORDER = runpy.run_path(str(ROOT / "fixtures" / "make_promises.py"))


@pytest.mark.parametrize("page", LOCAL_PAGES, ids=lambda page: page.name)
def test_its_examples_pass_unchanged(page, tmp_path, monkeypatch):
    shutil.copytree(RUN, tmp_path / "run")
    run_examples(page, tmp_path, monkeypatch)


def test_its_remote_examples_are_still_in_the_manual():
    """They are slow, so they run only once, as a part of that page."""
    today = EXAMPLE.findall(text_of(ROOT / "docs" / "guides" / "remote-storage.md"))
    assert set(EXAMPLE.findall(text_of(REMOTE_PAGE))) <= set(today)


@pytest.mark.parametrize("module", PROMISED["modules"])
def test_its_names_and_signatures_hold(module):
    if module == "weightpack.torch":
        pytest.importorskip("torch")
    promised = PROMISED["modules"][module]
    today = RECORDER["interface"](importlib.import_module(module))
    assert promised.keys() - today.keys() == set()
    for name, before in promised.items():
        if before is not None:
            positional = list(takewhile("*".__ne__, before))
            assert today[name][: len(positional)] == positional, name
            assert set(before) - {"*"} <= set(today[name]), name
            assert all("=" in added for added in set(today[name]) - {"*", *before}), name


def test_its_edits_are_still_keywords(tmp_path):
    tensors = {"a/w:0": np.zeros(2), "a/w/ExponentialMovingAverage:0": np.ones(2), "b": np.ones(1)}
    edits = {
        "use_ema": True,
        "include": "*",
        "exclude": "b",
        "no_optimizer": True,
        "clean_names": True,
        "rename": {"a": "c"},
        "rules": [{"match": "w$", "rename": "kernel"}],
        "dtype": "float16",
    }
    wp.convert(tensors, tmp_path / "edited.npz", **edits)
    for result in (wp.edit(tensors, **edits), wp.load(tmp_path / "edited.npz")):
        assert (result["c/kernel"].dtype, result["c/kernel"].tolist()) == (np.float16, [1, 1])
        assert "b" not in result


def test_its_commands_keep_their_options():
    today = RECORDER["options"]()
    for command, flags in PROMISED["commands"].items():
        assert set(flags) <= set(today[command]), command

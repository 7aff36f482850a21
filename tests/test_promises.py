"""Programs that were written for an earlier release keep working."""

import importlib
import json
import runpy
import shutil
from itertools import takewhile
from operator import attrgetter

import numpy as np
import pytest
from helpers import ROOT, RUN
from manual import EXAMPLE, run_examples, text_of

import weightpack as wp

FIRST = ROOT / "fixtures" / "v1"
REMOTE_PAGE = FIRST / "examples" / "remote.md"
LOCAL_PAGES = sorted(set(FIRST.glob("examples/*.md")) - {REMOTE_PAGE})
SECOND_PAGES = sorted(ROOT.glob("fixtures/v1.1/examples/*.md"))
PROMISED = {
    file.parent.name: json.loads(file.read_text())
    for file in sorted(ROOT.glob("fixtures/v*/interface.json"))
}
MODULES = [(release, module) for release in PROMISED for module in PROMISED[release]["modules"]]
NEEDS = {"weightpack.torch": "torch", "weightpack.jax": "jax", "weightpack.keras": "keras"}
CHANGED_DEFAULTS = {("restore", "hyperparameters"), ("CheckpointManager", "mode")}
"""Changed on purpose, each with an upgrade step in the changelog."""
RECORDER = runpy.run_path(str(ROOT / "fixtures" / "make_promises.py"))


@pytest.mark.parametrize("page", LOCAL_PAGES, ids=lambda page: page.name)
def test_its_examples_pass_unchanged(page, tmp_path, monkeypatch):
    shutil.copytree(RUN, tmp_path / "run")
    run_examples(page, tmp_path, monkeypatch)


def test_its_remote_examples_are_still_in_the_manual():
    """They are slow, so they run only once, as a part of that page."""
    today = EXAMPLE.findall(text_of(ROOT / "docs" / "guides" / "remote-storage.md"))
    assert set(EXAMPLE.findall(text_of(REMOTE_PAGE))) <= set(today)


def is_still_in_the_manual(page):
    """Then its examples run as a part of today's page."""
    today = [*ROOT.glob(page.name), *ROOT.glob(f"docs/**/{page.name}")]
    examples = set(EXAMPLE.findall(text_of(page)))
    return any(examples <= set(EXAMPLE.findall(text_of(each))) for each in today)


@pytest.mark.parametrize(
    "page", [p for p in SECOND_PAGES if not is_still_in_the_manual(p)], ids=lambda p: p.name
)
def test_the_second_releases_examples_pass_unchanged(page, tmp_path, monkeypatch):
    shutil.copytree(RUN, tmp_path / "fixtures" / "run")
    run_examples(page, tmp_path, monkeypatch)


def without_changed_defaults(name, parameters):
    keywords = (parameter.partition("=")[0] for parameter in parameters)
    return [
        f"{keyword}=" if (name, keyword) in CHANGED_DEFAULTS and "=" in parameter else parameter
        for keyword, parameter in zip(keywords, parameters, strict=True)
    ]


@pytest.mark.parametrize("release, module", MODULES)
def test_its_names_and_signatures_hold(release, module):
    if module in NEEDS:
        pytest.importorskip(NEEDS[module], minversion="3" if module.endswith("keras") else None)
    promised = PROMISED[release]["modules"][module]
    today = RECORDER["interface"](importlib.import_module(module))
    for name in promised.keys() - today.keys():  # a method may now be inherited from Keras
        assert "." in name and callable(attrgetter(name)(importlib.import_module(module)))
    for name in promised.keys() & today.keys():
        if promised[name] is not None:
            before, now = (without_changed_defaults(name, each[name]) for each in (promised, today))
            positional = list(takewhile("*".__ne__, before))
            assert now[: len(positional)] == positional, name
            assert set(before) - {"*"} <= set(now), name
            assert all("=" in added for added in set(now) - {"*", *before}), name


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


@pytest.mark.parametrize("release", PROMISED)
def test_its_commands_keep_their_options(release):
    today = RECORDER["options"]()
    for command, flags in PROMISED[release]["commands"].items():
        assert set(flags) <= set(today[command]), command

"""The drivers, and the rule by which each restore is judged."""

import os
import warnings
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
import pytest
from conformance_driver import INCIDENTAL, UnwritableError
from conformance_flax import Flax
from conformance_keras import Keras2, Keras3
from conformance_torch import Torch

import weightpack as wp

DRIVERS = [Keras3(), Keras2(), Torch(), Flax()]
CAPTURE = "capture"
ALL_ROWS = bool(os.environ.get("WEIGHTPACK_ALL_ROWS"))


def class_of(row):
    return row.partition("-")[0]


def cases(rows_of, routes_of=lambda driver, row: (CAPTURE, *driver.files)):
    return [
        pytest.param(driver, row, route, id=f"{driver.name}-{row}-{route}")
        for driver in DRIVERS
        for row in rows_of(driver)
        for route in routes_of(driver, row)
    ]


def uncovered(builtin, covered, exempt):
    patterns = " ".join(exempt.values()).split()
    return sorted(
        name for name in builtin - covered if not any(fnmatchcase(name, p) for p in patterns)
    )


def differing(found, expected):
    return {
        name
        for name, value in expected.items()
        if np.shape(found.get(name)) != value.shape
        or not np.allclose(found[name], value, rtol=1e-5, atol=1e-6)
    }


def attempt(action):
    """Call `action`. Returns weightpack's refusal, if any, and its warnings."""
    refusal = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", wp.WeightpackWarning)
        try:
            action()
        except wp.WeightpackError as error:
            refusal = error
    return refusal, [str(w.message) for w in caught if issubclass(w.category, wp.WeightpackWarning)]


@dataclass
class Saved:
    """One model, saved by every route, and the results that it went on to give."""

    sources: dict = field(default_factory=dict)
    unwritable: dict = field(default_factory=dict)
    capture_refusal: Exception | None = None
    capture_warnings: list = field(default_factory=list)
    expected: dict = field(default_factory=dict)

    @classmethod
    def of(cls, driver, folder, model, optimizer=None):
        saved = cls({CAPTURE: folder / "capture.npz"})
        saved.capture_refusal, saved.capture_warnings = attempt(
            lambda: wp.save(saved.sources[CAPTURE], driver.capture(model, optimizer))
        )
        for kind in driver.files:
            try:
                saved.sources[kind] = driver.write(kind, folder, model, optimizer)
            except UnwritableError as error:
                saved.unwritable[kind] = error
        return saved

    def source(self, route):
        if route in self.unwritable:
            pytest.skip(f"The framework can't write this: {self.unwritable[route]}")
        if route == CAPTURE and self.capture_refusal:
            pytest.fail(f"The capture was refused: {self.capture_refusal}")
        return self.sources[route]


def lost_by_the_framework(driver, saved, route, fresh, results):
    """The results that its own loader gets wrong. For a capture, those that no file brings back."""
    lost = set(saved.expected)
    for kind in saved.sources.keys() - {CAPTURE} if route == CAPTURE else [route]:
        found = results(*driver.load(kind, saved.sources[kind], *fresh()))
        lost &= differing(found, saved.expected)
    return lost


def check(driver, row, route, saved, fresh, results, *, all_is_kept=False):
    """Be right wherever the framework is. Elsewhere be right, refuse or warn.

    fresh: makes a model and its optimizer, or None for that.
    results: from those two, what is compared with `saved.expected`.
    all_is_kept: hold the restore to every result, without asking the framework.
    """
    refusal = saved.capture_refusal if route == CAPTURE else None
    said = saved.capture_warnings if route == CAPTURE else []
    if refusal is None:
        source, target = saved.source(route), fresh()
        before = driver.state(*target)
        refusal, more = attempt(lambda: driver.restore(source, *target))
        said = said + more
        assert not refusal or driver.state(*target) == before, f"Changed, yet refused: {refusal}"
    wrong = set(saved.expected) if refusal else differing(results(*target), saved.expected)
    if not wrong:
        return
    story = f"Refused: {refusal}" if refusal else f"Wrong: {sorted(wrong)}. Warnings: {said}"
    if (row, route) not in driver.exceptions:
        lost = set() if all_is_kept else lost_by_the_framework(driver, saved, route, fresh, results)
        # A refusal gives up every result, so it is in order if the framework loses any that counts.
        is_excused = _essential(lost) if refusal else wrong <= lost
        assert is_excused, f"The framework gets this right. {story}"
    assert refusal or said or not _essential(wrong), f"Silently wrong. {story}"


def _essential(names):
    return {name for name in names if not name.startswith(INCIDENTAL)}

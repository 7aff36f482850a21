"""The drivers, and the rule by which each restore is judged."""

import os
import warnings
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
import pytest
from conformance_driver import UnwritableError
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

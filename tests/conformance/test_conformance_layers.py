"""Every built-in layer that has state comes back, by every route.

A restore must be right and silent, unless `SHORTFALLS` says what happens in its place.
"""

from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import pytest
from conformance_driver import INCIDENTAL
from conformance_suite import CAPTURE, DRIVERS, Saved, attempt, cases, differing, uncovered


class Shortfall(NamedTuple):
    """What a restore does where the framework's own loader loses state too.

    With no refusal and no warning, only random draws may differ.
    """

    cases: str
    """Patterns of "driver-row-route"."""
    refusal: str | None = None
    warning: str | None = None
    loader_error: str | None = None
    """The framework's own loader leaves a model that raises this."""


SHORTFALLS = [
    # The checkpoint lacks these layers' weights.
    Shortfall("keras3-StackedRNNCells-checkpoint keras3-Pipeline-checkpoint", refusal="missing"),
    Shortfall("keras2-Discretization-model.keras keras2-Discretization-*.weights.h5", "summary"),
    Shortfall(
        """keras3-Discretization-*.h5 keras3-Discretization-checkpoint
        keras?-*Lookup-*.h5 keras?-*Lookup-checkpoint
        keras?-TextVectorization-*.h5 keras?-TextVectorization-*checkpoint""",
        refusal="such as a vocabulary",
    ),
    Shortfall("keras2-seeds-* keras3-seeds-model.* keras3-seeds-checkpoint"),
    Shortfall("torch-LazyInstanceNorm?d-*", refusal="no storage yet", loader_error="num_features"),
]


def shortfall_of(driver, row, route):
    case = f"{driver.name}-{row}-{route}"
    matching = (s for s in SHORTFALLS if any(fnmatchcase(case, p) for p in s.cases.split()))
    return next(matching, None)


@pytest.fixture(scope="module")
def saved_layer(tmp_path_factory):
    @cache
    def save(driver, row):
        model = driver.model(row)
        driver.unsettle(row, model)
        saved = Saved.of(driver, tmp_path_factory.mktemp("layer"), model)
        saved.expected = driver.outputs(row, model)
        assert saved.expected, "The row gives nothing."
        assert saved.capture_warnings == []
        assert not differing(saved.expected, saved.expected), "The row gives NaN."
        return saved

    return save


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_every_builtin_layer_has_a_row_or_a_reason(driver):
    assert uncovered(driver.builtin_layers(), driver.covered_layers(), driver.exempt_layers) == []


@pytest.mark.parametrize("driver, row, route", cases(lambda driver: driver.layers))
def test_a_layer_gives_the_same_outputs(saved_layer, driver, row, route):
    saved, model = saved_layer(driver, row), driver.model(row)
    source, before = saved.source(route), driver.state(model, None)
    refusal, warnings = attempt(lambda: driver.restore(source, model))
    shortfall = shortfall_of(driver, row, route)
    if shortfall and shortfall.refusal:
        assert shortfall.refusal in str(refusal)
        assert driver.state(model, None) == before
    else:
        assert refusal is None, refusal
        wrong = differing(driver.outputs(row, model), saved.expected)
        if shortfall and shortfall.warning:
            assert any(shortfall.warning in warning for warning in warnings), warnings
        else:
            assert warnings == []
            assert {name for name in wrong if not (shortfall and INCIDENTAL in name)} == set()
    if shortfall:
        for kind in saved.sources.keys() - {CAPTURE} if route == CAPTURE else [route]:
            assert_the_framework_loses_it_too(driver, row, kind, saved, shortfall)


def assert_the_framework_loses_it_too(driver, row, kind, saved, shortfall):
    model, _ = driver.load(kind, saved.sources[kind], driver.model(row))
    if shortfall.loader_error:
        with pytest.raises(ValueError, match=shortfall.loader_error):
            driver.outputs(row, model)
    else:
        assert differing(driver.outputs(row, model), saved.expected)

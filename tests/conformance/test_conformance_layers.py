"""Every built-in layer that has state comes back, by every route."""

from functools import cache

import pytest
from conformance_suite import DRIVERS, Saved, cases, check, differing, uncovered


@pytest.fixture(scope="module")
def saved_layer(tmp_path_factory):
    @cache
    def save(driver, row):
        model = driver.model(row)
        driver.unsettle(row, model)
        saved = Saved.of(driver, tmp_path_factory.mktemp("layer"), model)
        saved.expected = driver.outputs(row, model)
        assert not differing(saved.expected, saved.expected), "The row gives NaN."
        return saved

    return save


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_every_builtin_layer_has_a_row_or_a_reason(driver):
    assert uncovered(driver.builtin_layers(), driver.covered_layers(), driver.exempt_layers) == []


@pytest.mark.parametrize("driver, row, route", cases(lambda driver: driver.layers))
def test_a_layer_gives_the_same_outputs(saved_layer, driver, row, route):
    check(
        driver,
        row,
        route,
        saved_layer(driver, row),
        fresh=lambda: (driver.model(row), None),
        results=lambda model, _: driver.outputs(row, model),
    )

"""Every built-in optimizer resumes, resets, and takes no state from another family.

WEIGHTPACK_ALL_ROWS=1 offers each state to every other family, and not only to a sample.
"""

from fnmatch import fnmatchcase
from functools import cache, partial

import pytest
from conformance_driver import INCIDENTAL
from conformance_suite import (
    ALL_ROWS,
    CAPTURE,
    DRIVERS,
    Saved,
    attempt,
    cases,
    class_of,
    differing,
    uncovered,
)

STEPS = 3  # odd, so that whatever happens every second step is caught halfway
WRAPPERS = {"LossScaleOptimizer", "MultiOptimizer"}
STRIDE = 1 if ALL_ROWS else 5
# Each "driver-row-route" resumes exactly and in silence, but for these.
WARNINGS = {
    # These files have no optimizer, and plain SGD has no slots to lose.
    """keras2-legacy.SGD-stateless-model.keras keras2-legacy.SGD-stateless-model.weights.h5
    flax-noisy_sgd-alike-state_dict""": "starts afresh",
}
REFUSALS = {
    # These files lack the state, or a part of it.
    """keras2-*legacy*-model.keras keras2-*legacy*-model.weights.h5 flax-*-state_dict
    torch-*-state_dict keras3-MultiOptimizer-checkpoint""": "has no state of",
    "keras2-Nadam-model.*": "u_product",
    # This one has it, and does not say whose each part is.
    "keras3-MultiOptimizer-model.h5": "nothing says which",
}
NEED_NO_STATE = "*-stateless-state_dict"
LOSE_THE_LOSS_SCALE = "keras2-LossScaleOptimizer*-model.*"


def matches(case, patterns):
    return any(fnmatchcase(case, pattern) for pattern in patterns.split())


def expected_of(case, outcomes):
    return [text for patterns, text in outcomes.items() if matches(case, patterns)]


def family(row):
    name = class_of(row).removeprefix("legacy.")
    return "Adam" if name in ("AdamW", "SparseAdam") else name


def plain_rows(driver):
    return [row for row in driver.optimizers if row == class_of(row) and row not in WRAPPERS]


def ages(route):
    return {"new": 0, "used": 1} if route == CAPTURE else {"new": 0}


def strangers(driver, row, route):
    """The optimizers of other families, each with an age, that are offered this row's state.

    The sample takes diagonals of the table of all pairs, so that it meets each row and each column.
    """
    rows = plain_rows(driver)
    builtin = [other for other in rows if other in driver.builtin_optimizers()]
    columns = [(other, age) for other in builtin for age in ages(route)]
    sample = columns[rows.index(row) % STRIDE :: STRIDE]
    return [(other, age) for other, age in sample if family(other) != family(row)]


def routes_that_name(driver, row):
    return (CAPTURE, *driver.files_that_name(row))


def trainee(driver, row, steps=0):
    model = driver.trainee()
    optimizer = driver.optimizer(row, model)
    driver.train(model, optimizer, steps)
    return model, optimizer


@pytest.fixture(scope="module")
def saved_training(tmp_path_factory):
    @cache
    def save(driver, row):
        model, optimizer = trainee(driver, row, STEPS)
        saved = Saved.of(driver, tmp_path_factory.mktemp("optimizer"), model, optimizer)
        saved.expected = driver.train(model, optimizer, STEPS)
        assert not differing(saved.expected, saved.expected), "The row gives NaN."
        return saved

    return save


@pytest.fixture(scope="module")
def untouched():
    """Targets that every restore so far has left as they were, and that so can serve again."""
    return {}


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_every_builtin_optimizer_has_a_row_or_a_reason(driver):
    covered = set(map(class_of, driver.optimizers))
    assert uncovered(driver.builtin_optimizers(), covered, driver.exempt_optimizers) == []


@pytest.mark.parametrize("driver, row, route", cases(lambda driver: driver.optimizers))
def test_an_optimizer_takes_the_same_next_steps(saved_training, driver, row, route):
    saved, target = saved_training(driver, row), trainee(driver, row)
    source, before, case = (
        saved.source(route),
        driver.state(*target),
        f"{driver.name}-{row}-{route}",
    )
    refusal, warnings = attempt(partial(driver.restore, source, *target))
    texts, causes = expected_of(case, WARNINGS), expected_of(case, REFUSALS)
    if causes and not texts and not matches(case, NEED_NO_STATE):
        assert causes[0] in str(refusal)
        assert driver.state(*target) == before
        return
    assert refusal is None, refusal
    assert len(warnings) == len(texts) and all(map(str.__contains__, warnings, texts)), warnings
    if texts and row != "legacy.SGD-stateless":
        return  # its noise starts again
    wrong = differing(driver.train(*target, STEPS), saved.expected)
    may_differ = (INCIDENTAL,) if matches(case, LOSE_THE_LOSS_SCALE) else ()
    assert {name for name in wrong if not name.startswith(may_differ)} == set()


@pytest.mark.parametrize(
    "driver, row, route", cases(lambda driver: driver.optimizers, lambda *_: [CAPTURE])
)
def test_a_used_optimizer_that_is_reset_trains_as_a_new_one(saved_training, driver, row, route):
    source = saved_training(driver, row).source(route)
    model = driver.trainee()
    driver.restore(source, model)
    expected = driver.train(model, driver.optimizer(row, model), STEPS)
    used = trainee(driver, row, STEPS)
    driver.restore(source, *used, reset_optimizer=True)
    assert differing(driver.train(*used, STEPS), expected) == set()


@pytest.mark.parametrize("driver, row, route", cases(plain_rows, routes_that_name))
def test_every_other_family_refuses_the_state(saved_training, untouched, driver, row, route):
    source, faults = saved_training(driver, row).source(route), []
    others = strangers(driver, row, route)
    for other, age in others:
        steps = ages(route)[age]
        target = untouched.pop((driver, other, age), None) or trainee(driver, other, steps)
        before = driver.state(*target)
        refusal, _ = attempt(partial(driver.restore, source, *target))
        if refusal is None:
            faults.append(f"a {age} {other} took it")
        elif "has no state of" not in str(refusal):
            faults.append(f"a {age} {other} refused for another cause: {refusal}")
        elif driver.state(*target) != before:
            faults.append(f"a {age} {other} refused, but was changed")
        else:
            untouched[driver, other, age] = target
    assert others
    assert not faults, "; ".join(faults)


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_the_sample_offers_some_state_to_every_optimizer(driver):
    rows = plain_rows(driver)
    offered = {pair for row in rows for pair in strangers(driver, row, CAPTURE)}
    builtin = driver.builtin_optimizers() & set(rows)
    assert offered == {(row, age) for row in builtin for age in ages(CAPTURE)}

"""SGD, RMSprop and Adagrad go on from any framework in any other, or say why they differ."""

import warnings
from functools import cache

import numpy as np
import pytest
from helpers import keras_of, refused, warns
from optimizing import RATE, SHAPES, Graph, Keras2, Keras3, Legacy, Optax, Torch

import weightpack as wp

FRAMEWORKS = [Graph, Legacy, Keras2, Keras3, Torch, Optax]
ROWS = {
    "SGD-plain": {},
    "SGD-momentum": {"momentum": 0.9},
    "SGD-nesterov": {"momentum": 0.9, "nesterov": True},
    "RMSprop-plain": {},
    "RMSprop-centered": {"centered": True},
    "RMSprop-momentum": {"momentum": 0.9},
    "RMSprop-both": {"momentum": 0.9, "centered": True},
    "Adagrad": {},
}
# These have a momentum slot even without momentum, and their files don't say whether it counts.
IN_DOUBT = {
    ("SGD-plain", Keras2, "checkpoint"),
    ("RMSprop-plain", Graph, "saver"),
    ("RMSprop-centered", Graph, "saver"),
}


def trainee(framework, row, **options):
    return framework(row.partition("-")[0], **ROWS[row] | options)


def trained(framework, row, **options):
    source = trainee(framework, row, **options)
    source.train()
    return source


def assert_goes_on_alike(source, target):
    np.testing.assert_allclose(target.train(), source.train(), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(framework, row):
        source, folder = trained(framework, row), tmp_path_factory.mktemp("optimizer")
        wp.save(folder / "capture.npz", source.capture())
        for name in source.files:
            source.write(folder / name)
        return [folder / name for name in ("capture.npz", *source.files)], source.train()

    return save


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("row", ROWS)
def test_it_goes_on_from_every_framework(saved, row, framework):
    target, faults = trainee(framework, row, seed=1), {}
    for origin in FRAMEWORKS:
        paths, expected = saved(origin, row)
        for path in paths:
            options = {}
            if (row, origin, path.name) in IN_DOUBT and framework is not origin:
                with refused("only the saved one keeps a momentum slot"):
                    target.restore(path)
                options = {"hyperparameters": False}
            try:
                with warnings.catch_warnings():
                    if row == "SGD-plain":  # which may have no state at all
                        warnings.filterwarnings("ignore", ".*starts afresh")
                    target.restore(path, **options)
                np.testing.assert_allclose(target.train(), expected, rtol=0, atol=1e-5)
            except (wp.WeightpackError, wp.WeightpackWarning, AssertionError) as fault:
                faults[f"{origin.__name__} {path.name}"] = str(fault)
    assert not faults, "\n".join(f"{source}: {fault}" for source, fault in faults.items())


@pytest.mark.parametrize(
    "origin, row, framework, slot",
    [
        (Optax, "RMSprop-centered", Keras3, "mean"),
        (Keras3, "RMSprop-momentum", Optax, "momentum"),
        (Optax, "SGD-momentum", Torch, "momentum"),
    ],
)
def test_a_slot_that_has_no_place_is_refused(origin, row, framework, slot):
    with refused(f"only the saved one keeps a {slot} slot"):
        framework(row.partition("-")[0]).restore(trained(origin, row).capture())


@pytest.mark.parametrize("framework", [Graph, Keras3, Torch, Optax])
def test_a_slot_that_the_source_lacks_is_refused(framework):
    with refused("momentum|RMSProp_1|trace"):
        source = trained(Keras3, "RMSprop-plain").capture()
        trainee(framework, "RMSprop-momentum").restore(source, hyperparameters=False)


def test_each_group_has_its_own_rate_inside_the_momentum():
    source, target = trained(Keras3, "SGD-momentum"), trainee(Torch, "SGD-momentum")
    groups = [{"params": target.model[n].parameters(), "lr": r} for n, r in (("a", 1), ("b", 2))]
    target.optimizer = target.torch.optim.SGD(groups, momentum=0.9)
    target.restore(source.capture(), hyperparameters=False)
    for group in target.optimizer.param_groups:
        group["lr"] = RATE
    assert_goes_on_alike(source, target)


def halved_after_one_step(generation):
    schedules = keras_of(generation).optimizers.schedules
    return schedules.PiecewiseConstantDecay([1], [2 * RATE, RATE])


@pytest.mark.parametrize("framework", [Legacy, Keras2, Keras3])
def test_a_schedule_gives_the_rate_of_the_restored_step(framework, tmp_path):
    options = {"learning_rate": halved_after_one_step(framework.generation)}
    source, target = trained(framework, "SGD-momentum", **options), trainee(Optax, "SGD-momentum")
    target.restore(source.capture(), hyperparameters=False)
    assert_goes_on_alike(source, target)
    wp.save(path := tmp_path / "a.npz", target.capture(), step=6)
    back = trainee(framework, "SGD-momentum", **options)
    back.restore(path)
    assert_goes_on_alike(source, back)


def test_a_rate_that_a_file_does_not_state_is_warned_of_or_refused(tmp_path):
    source = trained(Keras3, "SGD-momentum", learning_rate=halved_after_one_step(3))
    source.write(path := tmp_path / "model.keras")
    with refused("neither side states"):
        trainee(Optax, "SGD-momentum").restore(path)
    target = trainee(Torch, "SGD-momentum")
    with warns("taken to be the live one, 0.02"):
        target.restore(path, hyperparameters=False)
    assert_goes_on_alike(source, target)


def test_slots_of_an_unnamed_optimizer_go_by_order_with_a_warning(tmp_path):
    source, target = trained(Keras2, "RMSprop-centered"), trainee(Torch, "RMSprop-centered")
    source.write(path := tmp_path / "model.weights.h5")
    stored = (f"layers/{layer}/vars/{index}" for layer in ("dense", "dense_1") for index in (0, 1))
    with warns("does not name its optimizer"):
        target.restore(path, rename=dict(zip(stored, SHAPES, strict=True)))
    assert_goes_on_alike(source, target)

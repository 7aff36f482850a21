"""The callback, and the rest of a Keras training's state."""

import os

import numpy as np
import pytest
import tensorflow as tf
from helpers import SUPPORT, keras_of, python, random
from models import X, assert_close, mlp, train, values

import weightpack as wp


@pytest.fixture
def fitting():
    keras_of(3)
    import fitting

    return fitting


def die_in(last):
    def on_batch(epoch):
        if epoch == last:
            raise KeyboardInterrupt

    return on_batch


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_killed_fit_ends_with_the_same_bits(backend, fitting, tmp_path):
    pytest.importorskip(backend)
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    env = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": str(tmp_path)}
    assert python(SUPPORT / "fitting.py", tmp_path, "4", env=env, check=False).returncode == 9
    assert wp.CheckpointManager(tmp_path / "killed").steps() == [3, 4]
    assert python(SUPPORT / "fitting.py", tmp_path, env=env).stdout.strip() == "False"
    killed, unbroken = (wp.CheckpointManager(tmp_path / n).latest() for n in ("killed", "unbroken"))
    assert killed.step == 7 and killed.metrics == unbroken.metrics
    assert killed.metrics["learning_rate"] < 0.05
    ours, theirs = wp.load(killed.path), wp.load(unbroken.path)
    for a, b in zip(ours.values(), theirs.values(), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("is_first", [True, False])
def test_an_interrupted_fit_goes_on_wherever_the_callback_stands(is_first, fitting, tmp_path):
    unbroken, _ = fitting.fit(tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(tmp_path / "run", die_in(3), is_first=is_first)
    resumed, epochs = fitting.fit(tmp_path / "run", is_first=is_first)
    assert epochs == [3, 4, 5, 6]
    assert_close(values(resumed), values(unbroken), 0)
    again, epochs = fitting.fit(tmp_path / "run")
    assert epochs == []
    assert_close(values(again), values(unbroken), 0)


def test_a_run_that_stopped_early_stays_stopped(fitting, tmp_path):
    def fit():
        stop = keras_of(3).callbacks.EarlyStopping("loss", 9, 2, restore_best_weights=True)
        return fitting.fit(tmp_path, stop=stop)

    (first, epochs), (second, more) = fit(), fit()
    assert (epochs, more) == ([0, 1, 2], [])
    assert_close(values(second), values(first), 0)


def test_a_second_stage_keeps_its_own_optimizer(fitting, tmp_path):
    keras = keras_of(3)
    for _ in range(2):
        model = fitting.build()
        options = {"callbacks": [wp.keras.Callback(tmp_path)], "verbose": 0}
        model.fit(fitting.X, fitting.Y, epochs=1, **options)
        model.compile(keras.optimizers.SGD(0.25, momentum=0.5), "mse")
        model.fit(fitting.X, fitting.Y, epochs=3, **options)
        assert (model.optimizer.iterations.numpy(), model.optimizer.learning_rate) == (2, 0.25)


def test_hyperparameters_reach_a_step_that_is_compiled_already(keras):
    old, new, y = mlp(keras), mlp(keras), random(len(X), 3)
    old.compile(keras.optimizers.Adam(0.03, beta_1=0.5), "mse")
    new.compile(keras.optimizers.Adam(), "mse")
    old.train_on_batch(X, y), new.train_on_batch(X, y)
    wp.tf.restore(wp.tf.capture(old, old.optimizer), new, new.optimizer)
    old.train_on_batch(X, y), new.train_on_batch(X, y)
    assert_close(values(new), values(old), 0)


def test_two_models_with_an_optimizer_each(keras):
    def build():
        models = {"g": mlp(keras), "d": mlp(keras, names=("fc3", "fc4"))}
        return models, {name: keras.optimizers.Adam(0.1) for name in models}

    (old, optimizers), (new, fresh) = build(), build()
    train(old["g"], optimizers["g"], 1), train(old["d"], optimizers["d"], 2)
    wp.tf.restore(wp.tf.capture(old, optimizers), new, fresh)
    for name in old:
        train(old[name], optimizers[name], 1), train(new[name], fresh[name], 1)
        assert_close(values(new[name]), values(old[name]), 0)


def test_a_grown_head_keeps_its_slots(keras, tmp_path):
    old, new = mlp(keras), mlp(keras, widths=(7, 5))
    train(old, adam := keras.optimizers.Adam(), 2)
    rest, fresh = new.layers[-1].kernel.numpy()[:, 3:], keras.optimizers.Adam()
    wp.tf.restore(wp.tf.capture(old, adam), new, fresh, resize="fc2")
    np.testing.assert_allclose(new(X)[:, :3], old(X), atol=1e-6)
    np.testing.assert_array_equal(new.layers[-1].kernel.numpy()[:, 3:], rest)
    saved, now = wp.tf.capture(old, adam), wp.tf.capture(new, fresh)
    slot = "optimizer/m/fc2/kernel"
    np.testing.assert_array_equal(now[slot], np.pad(saved[slot], [(0, 0), (0, 2)]))


def test_tensorflows_generator_and_variable_as_extras(keras):
    model = mlp(keras)
    old, new = (
        {"noise": tf.random.Generator.from_seed(n), "epoch": tf.Variable(n)} for n in (1, 2)
    )
    wp.tf.restore(wp.tf.capture(model, extra=old), model, extra=new)
    assert new["epoch"] == 1 and new["noise"].normal(()) == old["noise"].normal(())

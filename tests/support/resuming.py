"""Run as `resuming.py first FOLDER`, and in a new process as `resuming.py second FOLDER`."""

import sys
from pathlib import Path

import models
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import CONTAINERS, keras_of, session

import weightpack as wp


def resume_or_save(is_first, folder, state, train, values):
    """The first process saves half way, and the second goes on from each container."""
    if is_first:
        train()
        for name in CONTAINERS:
            wp.save(folder / name, wp.tf.capture(*state))
    for name in ["unbroken"] if is_first else CONTAINERS:
        if not is_first:
            wp.tf.restore(folder / name, *state)
        train()
        np.savez(folder / f"end-{name}.npz", **values())


def eager(is_first, folder, model, optimizer, x):
    resume_or_save(
        is_first,
        folder,
        (model, optimizer),
        lambda: models.train(model, optimizer, 3, x),
        lambda: models.values(model),
    )


def mirrored(is_first, folder, keras):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model, optimizer = models.mlp(keras), keras.optimizers.Adam(0.01)
        model.compile(optimizer, "mse")
    resume_or_save(
        is_first,
        folder,
        (model, optimizer),
        lambda: model.fit(models.X, models.Y, batch_size=8, shuffle=False, verbose=0),
        lambda: models.values(model),
    )


def main(is_first, folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.experimental.enable_op_determinism()
    tf.random.set_seed(is_first)
    for generation in (2, 3):
        try:
            keras = keras_of(generation)
        except pytest.skip.Exception:
            continue
        keras.utils.set_random_seed(int(is_first))
        adam = keras.optimizers.Adam
        eager(
            is_first, folder / f"keras{generation}", models.mixed(keras), adam(), models.SEQUENCES
        )
        eager(is_first, folder / f"module{generation}", models.Module(is_first), adam(), models.X)
        mirrored(is_first, folder / f"mirrored{generation}", keras)
    with session() as live:
        tf1.set_random_seed(is_first)
        op, weights = models.graph()
        if is_first:
            live.run(tf1.global_variables_initializer())
        train = lambda: models.run(live, op, 3)  # noqa: E731
        resume_or_save(is_first, folder / "graph", (live,), train, lambda: live.run(weights))


if __name__ == "__main__":
    main(int(sys.argv[1] == "first"), Path(sys.argv[2]))

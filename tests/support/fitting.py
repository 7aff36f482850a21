"""A training script, for any Keras backend: fitting.py FOLDER [EPOCH_TO_DIE_IN]."""

import os
import sys

import keras
import numpy as np

import weightpack as wp

X, Y = np.random.default_rng(0).normal(size=(2, 24, 4)).astype("f")


def build():
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([*layers, keras.layers.Dense(4)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


def fit(folder, on_batch=lambda epoch: None, epochs=7, is_first=True, **peers):
    keras.utils.set_random_seed(0)
    model, at = build(), []
    peers["plateau"] = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=0.3)
    saver = wp.keras.Callback(wp.CheckpointManager(folder, keep_last=2), extra=peers)
    watcher = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: at.append(epoch),
        on_train_batch_begin=lambda batch, logs: on_batch(at[-1]),
    )
    callbacks = [saver, *peers.values()][:: 1 if is_first else -1]
    model.fit(X, Y, batch_size=8, epochs=epochs, callbacks=[*callbacks, watcher], verbose=0)
    return model, at


if __name__ == "__main__":
    fit(f"{sys.argv[1]}/killed", lambda epoch: str(epoch) in sys.argv[2:] and os._exit(9))
    fit(f"{sys.argv[1]}/unbroken")
    print("tensorflow" in sys.modules)

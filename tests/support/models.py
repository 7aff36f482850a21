"""Small models, the same in each generation of Keras."""

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import random

import weightpack as wp

X, Y = random(16, 5), random(16, 3)
SEQUENCES = random(16, 6, 4)


def mlp(keras, names=("fc1", "fc2"), widths=(7, 3), last=None, **options):
    layers = [
        keras.layers.Dense(width, "tanh" if index < len(widths) - 1 else last, name=name, **options)
        for index, (name, width) in enumerate(zip(names, widths, strict=True))
    ]
    return keras.Sequential([keras.Input((5,)), *layers])


def mixed(keras):
    """Convolution, batch norm, an LSTM, a frozen layer and a nested model, with shapes alike."""
    layers = keras.layers
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, trainable=False), layers.Dense(4)])
    inputs = keras.Input((6, 4))
    x = layers.BatchNormalization()(layers.Conv1D(4, 3, activation="relu")(inputs))
    x = layers.LSTM(4)(layers.Activation("tanh")(x))
    return keras.Model(inputs, layers.Dense(3)(layers.Dense(4)(inner(x))))


def subclassed(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.stem = keras.layers.Dense(5)
            self.blocks = [keras.layers.Dense(5), keras.layers.Dense(5)]
            self.head = keras.layers.Dense(3)
            self.gain = self.add_weight(name="scale", shape=(), initializer="ones")

        def call(self, x):
            return self.head(self.blocks[1](self.blocks[0](self.stem(x)))) * self.gain

    model = Net()
    model(X)
    return model


class Module(tf.Module):
    def __init__(self, seed=0):
        shapes = [(5, 5), (5, 5), (5, 3)]
        self.kernels = [
            tf.Variable(random(*shape, seed=seed + n)) for n, shape in enumerate(shapes)
        ]

    def __call__(self, x, training=False):
        return tf.tanh(tf.tanh(x @ self.kernels[0]) @ self.kernels[1]) @ self.kernels[2]


def train(model, optimizer, steps, x=X):
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - Y) ** 2)
        weights = list(model.trainable_variables)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def values(model):
    weights = model.weights if hasattr(model, "weights") else model.variables
    return {str(index): np.array(weight) for index, weight in enumerate(weights)}


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(
            found[name], expected[name], rtol=0, atol=tolerance, err_msg=name
        )


def graph(scope="net", classes=3, optimizer=None, partitions=None, step=True):
    """`mlp` in the default graph. Returns its training op and its weights."""
    hidden, weights = tf.constant(X), []
    split = partitions and tf1.fixed_size_partitioner(partitions)
    for name, shape in (("fc1", (5, 7)), ("fc2", (7, classes))):
        with tf1.variable_scope(f"{scope}/{name}" if name == "fc1" else f"net/{name}"):
            kernel = tf1.get_variable("kernel", shape, partitioner=split)
            bias = tf1.get_variable("bias", shape[1:])
        weights += [tf.convert_to_tensor(kernel), tf.convert_to_tensor(bias)]
        hidden = tf.matmul(hidden if name == "fc1" else tf.tanh(hidden), weights[-2]) + bias
    loss = tf.reduce_mean((hidden - random(16, classes)) ** 2)
    optimizer = optimizer or tf1.train.AdamOptimizer(0.01, epsilon=1e-7)
    counter = tf1.train.get_or_create_global_step() if step else None
    return optimizer.minimize(loss, counter), dict(zip("0123", weights, strict=True))


def run(session, op, steps):
    for _ in range(steps):
        session.run(op)


FILES = ["capture.npz", "ckpt", "model.h5", "model.weights.h5", "model.keras"]


def save(folder, name, model, optimizer):
    if name == "capture.npz":
        wp.save(folder / name, wp.tf.capture(model, optimizer))
    elif name == "ckpt":
        tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(folder / name))
    else:
        model.compile(optimizer, "mse")
        (model.save_weights if "weights" in name else model.save)(str(folder / name))
    return folder / name

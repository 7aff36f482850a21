"""One small model in each framework, trained on gradients that depend only on its weights."""

import numpy as np
import pytest
from helpers import keras_of, random

import weightpack as wp

SHAPES = {"a/kernel": (3, 4), "a/bias": (4,), "b/kernel": (4, 2), "b/bias": (2,)}
RATE = 0.02
EPSILON = 1e-12  # so small that it does not matter on which side of the root it stands
DEFAULTS = {"RMSprop": {"rho": 0.8, "epsilon": EPSILON}, "SGD": {}} | {
    family: {"epsilon": EPSILON} for family in ("Adagrad", "Adam", "AdamW", "amsgrad")
}


def gradient(weight):
    return np.sin(3 * weight) / 2 + weight / 4 + 2


def spelled(options, **names):
    return {names.get(key, key): value for key, value in options.items()}


class Trainee:
    """Options go by Keras's names. Weights are given in Keras's layout."""

    files = ()

    def __init__(self, family, learning_rate=RATE, seed=0, **options):
        weights = [random(*shape, seed=seed) for shape in SHAPES.values()]
        self.build(weights, family, learning_rate, DEFAULTS[family] | options)

    def train(self, steps=3):
        for _ in range(steps):
            self.step([gradient(weight) for weight in self.weights()])
        return np.concatenate([weight.ravel() for weight in self.weights()])

    def capture(self):
        return self.adapter.capture(self.model, self.optimizer)

    def restore(self, source, **options):
        return self.adapter.restore(source, self.model, self.optimizer, **options)


class Graph(Trainee):
    files = ("saver",)

    def build(self, weights, family, rate, options):
        import tensorflow.compat.v1 as tf1

        options = spelled(options, nesterov="use_nesterov", rho="decay")
        if family == "Adagrad":
            del options["epsilon"]
        with_momentum = "Momentum" if "momentum" in options else "GradientDescent"
        name = {"SGD": with_momentum, "RMSprop": "RMSProp"}.get(family, family)
        with tf1.Graph().as_default():
            self.optimizer = getattr(tf1.train, f"{name}Optimizer")(rate, **options)
            self.model = [tf1.Variable(w, name=n) for n, w in zip(SHAPES, weights, strict=True)]
            self.fed = [tf1.placeholder("float32", weight.shape) for weight in weights]
            self.op = self.optimizer.apply_gradients(zip(self.fed, self.model, strict=True))
            self.session = tf1.Session()
            self.session.run(tf1.global_variables_initializer())

    def weights(self):
        return self.session.run(self.model)

    def step(self, gradients):
        self.session.run(self.op, dict(zip(self.fed, gradients, strict=True)))

    def capture(self):
        return wp.tf.capture(self.session, self.optimizer)

    def restore(self, source, **options):
        wp.tf.restore(source, self.session, self.optimizer, **options)

    def write(self, path):
        import tensorflow.compat.v1 as tf1

        with self.session.graph.as_default():
            tf1.train.Saver().save(self.session, str(path), write_meta_graph=False)


class Keras3(Trainee):
    generation, files = 3, ("checkpoint", "model.keras", "model.weights.h5")

    @property
    def adapter(self):
        return wp.tf

    def make(self, optimizers, family):
        return getattr(optimizers, family)

    def build(self, weights, family, rate, options):
        keras = keras_of(self.generation)
        layers = [keras.layers.Dense(4, name="a"), keras.layers.Dense(2, name="b")]
        self.model = keras.Sequential([keras.Input((3,)), *layers])
        self.model.set_weights(weights)
        self.optimizer = self.make(keras.optimizers, family)(rate, **options)

    def weights(self):
        return self.model.get_weights()

    def step(self, gradients):
        import tensorflow as tf

        pairs = zip(map(tf.constant, gradients), self.model.weights, strict=True)
        self.optimizer.apply_gradients(list(pairs))

    def write(self, path):
        import tensorflow as tf

        if path.name == "checkpoint":
            tf.train.Checkpoint(model=self.model, optimizer=self.optimizer).write(str(path))
        else:
            self.model.compile(self.optimizer, "mse")
            (self.model.save_weights if "weights" in path.name else self.model.save)(str(path))


class Keras2(Keras3):
    generation, files = 2, ("checkpoint", "model.keras", "model.h5")


class Legacy(Keras2):
    files = ("checkpoint", "model.h5")

    def make(self, optimizers, family):
        return getattr(optimizers.legacy, family)


class Torch(Trainee):
    @property
    def adapter(self):
        return wp.torch

    def build(self, weights, family, rate, options):
        self.torch = torch = pytest.importorskip("torch")
        self.model = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 4), "b": torch.nn.Linear(4, 2)})
        for parameter, weight in zip(self.model.parameters(), weights, strict=True):
            parameter.data = torch.tensor(weight.T.copy())
        options = spelled(options, rho="alpha", epsilon="eps")
        if "beta_1" in options:
            options["betas"] = (options.pop("beta_1"), 0.999)
        self.optimizer = getattr(torch.optim, family)(self.model.parameters(), rate, **options)

    def weights(self):
        return [parameter.detach().numpy().T.copy() for parameter in self.model.parameters()]

    def step(self, gradients):
        for parameter, each in zip(self.model.parameters(), gradients, strict=True):
            parameter.grad = self.torch.tensor(each.T.copy())
        self.optimizer.step()


class Optax(Trainee):
    @property
    def adapter(self):
        return wp.jax

    def build(self, weights, family, rate, options):
        self.optax = pytest.importorskip("optax")
        make = getattr(self.optax, family.lower())
        self.rule = make(rate, **spelled(options, rho="decay", epsilon="eps"))
        self.model = self.tree(weights)
        self.optimizer = self.rule.init(self.model)

    def tree(self, arrays):
        return wp.names.unflatten(dict(zip(SHAPES, arrays, strict=True)))

    def weights(self):
        return [np.array(self.model[name[0]][name[2:]]) for name in SHAPES]

    def step(self, gradients):
        updates, self.optimizer = self.rule.update(self.tree(gradients), self.optimizer, self.model)
        self.model = self.optax.apply_updates(self.model, updates)

    def restore(self, source, **options):
        self.model, self.optimizer, _ = wp.jax.restore(
            source, self.model, self.optimizer, **options
        )

"""The rows and the driver for Flax linen and optax."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from conformance_driver import Driver
from helpers import random

import weightpack as wp

FLAT, STEPS = random(2, 3), random(2, 3, 4)


def row(name, *arguments, on=FLAT, **options):
    return lambda nn: getattr(nn, name)(*arguments, **options), on


LAYERS = {
    "Dense": row("Dense", 3),
    "DenseGeneral": row("DenseGeneral", (2, 2)),
    "Einsum": row("Einsum", (3, 2, 2), "ab,bcd->acd"),
    "Embed": row("Embed", 3, 3, on=np.array([[0, 2]])),
    "PReLU": row("PReLU"),
    "BatchNorm": row("BatchNorm", use_running_average=True),
    "GroupNorm": row("GroupNorm", 1),
    "Sequential": (lambda nn: nn.Sequential([nn.Dense(3), nn.Dense(3)]), FLAT),
    "WeightNorm": (lambda nn: nn.WeightNorm(nn.Dense(3)), FLAT),
    "Bidirectional": (lambda nn: nn.Bidirectional(*(nn.RNN(nn.GRUCell(2)) for _ in "fb")), STEPS),
    "MultiHeadDotProductAttention": row("MultiHeadDotProductAttention", 2, on=STEPS),
}
for name in ("LayerNorm", "RMSNorm", "InstanceNorm"):
    LAYERS[name] = row(name, on=STEPS)
for name in ("Conv", "ConvLocal", "ConvTranspose"):
    LAYERS[name] = row(name, 4, (2,), on=STEPS)
for name in ("SimpleCell", "LSTMCell", "OptimizedLSTMCell", "GRUCell", "MGUCell"):
    LAYERS[name] = (lambda nn, name=name: nn.RNN(getattr(nn, name)(4)), STEPS)

EXEMPT_LAYERS = {
    "a base class": "Module RNNCellBase",
    "an operation inside a layer, for FP8 hardware": "*Fp8*",
    "no state of its own": "Dropout RNN BatchApply",
    "another name for a layer that has a row": "MultiHeadAttention SelfAttention",
    "only layers that have rows, and plain arrays": "ConvLSTMCell SpectralNorm",
}

# A row with `-alike` has the state of another optimizer, from which nothing can tell it.
_PLAIN = "adam adabelief adadelta adafactor adagrad adan lion novograd rmsprop rprop sm3"
_ALIKE = "adamw adamax amsgrad lamb nadam radam yogi"
OPTIMIZERS = {name: {} for name in (*_PLAIN.split(), *(f"{n}-alike" for n in _ALIKE.split()))} | {
    "sgd": {"momentum": 0.9},
    "sgd-stateless": {},
    "lars-alike": {},
    "noisy_sgd-alike": {"key": 0},
    "adafactor-factored": {"min_dim_size_to_factor": 2},
    "rmsprop-momentum": {"momentum": 0.9},
    "rmsprop-centered": {"centered": True, "bias_correction": True},
}
EXEMPT_OPTIMIZERS = {
    "the state of one that has a row": "adamaxw nadamw optimistic_adam*",
    "no state, or only the last gradient": "fromage sign_sgd signum optimistic_gradient_descent",
    "needs the loss": "lbfgs polyak_sgd",
}
# No state tells what these start from, so a reset takes a new one.
RESET_BY_INIT = ("adagrad", "rprop", "sm3", "noisy_sgd-alike", "yogi-alike")


@dataclass
class Held:
    """The suite's models and optimizers change in place, and JAX's trees don't."""

    maker: Any
    tree: Any
    row: str = ""


class Flax(Driver):
    name = "flax"
    files = ("state_dict",)
    layers, exempt_layers = LAYERS, EXEMPT_LAYERS
    optimizers, exempt_optimizers = OPTIMIZERS, EXEMPT_OPTIMIZERS
    jax = property(lambda _: pytest.importorskip("jax"))
    flax = property(lambda _: pytest.importorskip("flax"))
    optax = property(lambda _: pytest.importorskip("optax"))
    _seed = 0

    @property
    def adapter(self):
        return wp.jax

    def capture(self, model, optimizer=None):
        return self.adapter.capture(model.tree, optimizer and optimizer.tree)

    def restore(self, source, model, optimizer=None, **options):
        state = optimizer and optimizer.tree
        if options.get("reset_optimizer") and optimizer.row in RESET_BY_INIT:
            state = optimizer.maker.init(model.tree)
        model.tree, state, report = self.adapter.restore(source, model.tree, state, **options)
        if optimizer:
            optimizer.tree = state
        return report

    def builtin_layers(self):
        nn = self.flax.linen
        return {n for n, c in vars(nn).items() if isinstance(c, type) and issubclass(c, nn.Module)}

    def builtin_optimizers(self):
        functions = inspect.getmembers(self.optax, inspect.isfunction)
        return {name for name, function in functions if function.__module__.endswith(".alias")}

    def _unusual(self, tree):
        def values(leaf):
            self._seed += 1
            return self.jax.numpy.asarray(abs(random(*leaf.shape, seed=self._seed)) / 2 + 0.1)

        return self.jax.tree.map(values, tree)

    def model(self, row):
        make, x = LAYERS[row]
        module = make(self.flax.linen)
        shapes = self.jax.eval_shape(module.init, self.jax.random.key(0), x)
        return Held(module, self._unusual(shapes))

    def unsettle(self, row, model):
        model.tree = self._unusual(model.tree)

    def outputs(self, row, model):
        return {"output": np.asarray(model.maker.apply(model.tree, LAYERS[row][1]))}

    def trainee(self):
        return Held(None, self._unusual({"fc": {"kernel": random(3, 3), "bias": random(3)}}))

    def optimizer(self, row, model):
        tx = getattr(self.optax, row.partition("-")[0])(0.1, **OPTIMIZERS[row])
        return Held(tx, tx.init(model.tree), row)

    def train(self, model, optimizer, steps):
        for _ in range(steps):
            gradients = self.jax.tree.map(lambda p: self.jax.numpy.sin(3 * p) + p, model.tree)
            updates, optimizer.tree = optimizer.maker.update(gradients, optimizer.tree, model.tree)
            model.tree = self.optax.apply_updates(model.tree, updates)
        return {name: np.asarray(value) for name, value in wp.names.flatten(model.tree).items()}

    def state(self, model, optimizer):
        return list(map(repr, self.jax.tree.leaves([model.tree, optimizer and optimizer.tree])))

    def write(self, kind, folder, model, optimizer=None):
        return self.flax.serialization.to_state_dict(model.tree)

    def load(self, kind, source, model, optimizer=None):
        model.tree = self.flax.serialization.from_state_dict(model.tree, source)
        return model, optimizer

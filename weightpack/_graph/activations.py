"""The activations that have a name, in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from weightpack._core.dtypes import Array

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ERF_KNOTS, _ERF_END = 4096, 6.0


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):  # an infinite power gives 0, as it should
        return np.asarray(1 / (1 + np.exp(-x)))


def softplus(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def erf(x: Array) -> Array:
    """NumPy has none, so this is a Taylor step from the nearest of many known values."""
    step = _ERF_END / _ERF_KNOTS
    size = np.minimum(np.abs(x), _ERF_END, dtype=np.result_type(x.dtype, np.float32))
    knots = np.rint(np.nan_to_num(size) / step)
    near, offset = knots * step, size - knots * step
    slope = 2 / math.sqrt(math.pi) * np.exp(-near * near)
    rise = offset * (1 - offset * (near - offset * (2 * near * near - 1) / 3))
    return np.asarray(np.copysign(_ERF_VALUES[knots.astype(np.intp)] + slope * rise, x), x.dtype)


_ERF_VALUES = np.array([math.erf(n * _ERF_END / _ERF_KNOTS) for n in range(_ERF_KNOTS + 1)])

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "elu": elu,
    "selu": lambda x: _SELU_SCALE * elu(x, _SELU_ALPHA),
    "softplus": softplus,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_sigmoid_keras2": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "hard_silu": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "exponential": np.exp,
}


def activate(x: Array, *, function: str, slope: float = 0.2) -> Array:
    return np.where(x < 0, x * slope, x) if function == "leaky_relu" else ACTIVATIONS[function](x)

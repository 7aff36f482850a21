"""Ops that work element by element, and those that reduce or accumulate along axes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array
from weightpack._graph import activations


def _divide(a: Array, b: Array) -> Any:
    """Integers are divided as in C, toward zero."""
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _cast(x: Array, *, DstT: str, SrcT: str = "", Truncate: bool = False) -> Array:
    return x.astype(dtypes.BY_NAME[DstT].numpy)


def _select(condition: Array, a: Array, b: Array) -> Array:
    """The first version takes a vector of conditions as one for each row."""
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _unary(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    return lambda x: function(x)


def _binary(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda a, b: function(a, b)


_UNARY = {
    "Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Square": np.square, "Sqrt": np.sqrt,
    "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p, "Sin": np.sin,
    "Cos": np.cos, "Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh, "Asin": np.arcsin,
    "Acos": np.arccos, "Atan": np.arctan, "Asinh": np.arcsinh, "Acosh": np.arccosh,
    "Atanh": np.arctanh, "Floor": np.floor, "Ceil": np.ceil, "Round": np.round, "Rint": np.rint,
    "Reciprocal": np.reciprocal, "Inv": np.reciprocal, "IsNan": np.isnan, "IsInf": np.isinf,
    "IsFinite": np.isfinite, "LogicalNot": np.logical_not, "ZerosLike": np.zeros_like,
    "OnesLike": np.ones_like, "Erf": activations.erf,
}  # fmt: skip
_BINARY = {
    "Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "Pow": np.power,
    "RealDiv": np.divide, "FloorDiv": np.floor_divide, "FloorMod": np.mod, "Mod": np.fmod,
    "TruncateMod": np.fmod, "Maximum": np.maximum, "Minimum": np.minimum, "Atan2": np.arctan2,
    "Less": np.less, "LessEqual": np.less_equal, "Greater": np.greater,
    "GreaterEqual": np.greater_equal, "LogicalAnd": np.logical_and, "LogicalOr": np.logical_or,
}  # fmt: skip

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},  # type: ignore[arg-type]
    **{name: _binary(function) for name, function in _BINARY.items()},
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Erfc": lambda x: 1 - activations.erf(x),
    "Div": _divide,
    "DivNoNan": lambda a, b: np.where(b == 0, b, a / np.where(b == 0, np.ones_like(b), b)),
    "MulNoNan": lambda a, b: np.where(b == 0, b, a * b),
    "SquaredDifference": lambda a, b: np.square(a - b),
    "Equal": lambda a, b, *, incompatible_shape_error=True: np.equal(a, b),
    "NotEqual": lambda a, b, *, incompatible_shape_error=True: np.not_equal(a, b),
    "ClipByValue": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "SelectV2": lambda condition, a, b: np.where(condition, a, b),
    "Cast": _cast,
    "Activation": activations.activate,
    "Dropout": lambda x, *, rate=None, noise_shape=None: x,
}
"""The shape of each one's output is that of its inputs, broadcast."""


def _reduction(function: Callable[..., Any], **options: Any) -> Callable[..., Array]:
    def reduce(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
        unique = tuple({int(axis) % max(x.ndim, 1) for axis in axes.flat}) if x.ndim else ()
        return np.asarray(function(x, axis=unique, keepdims=keep_dims, **options)).astype(x.dtype)

    return reduce


def _position(function: Callable[..., Any]) -> Callable[..., Array]:
    def find(x: Array, axis: Array, *, output_type: str = "int64") -> Array:
        return np.asarray(function(x, axis=axis.item()), output_type)

    return find


def _running(function: Callable[..., Array], start: int) -> Callable[..., Array]:
    def run(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
        x = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
        if exclusive:
            x = np.concatenate([np.full_like(x[:1], start), x[:-1]])
        return np.moveaxis(function(x, 0, dtype=x.dtype)[:: -1 if reverse else 1], 0, axis.item())

    return run


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": _reduction(np.sum),
    "Mean": _reduction(np.mean),
    "Prod": _reduction(np.prod),
    "Max": _reduction(np.max),
    "Min": _reduction(np.min),
    "All": _reduction(np.all),
    "Any": _reduction(np.any),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Cumsum": _running(np.cumsum, 0),
    "Cumprod": _running(np.cumprod, 1),
}
ROWS = {**ELEMENTWISE, **REDUCTIONS, "Select": _select}

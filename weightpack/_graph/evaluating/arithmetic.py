"""Ops that work element by element, and those that reduce or accumulate along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array
from weightpack._graph import activations

_LONGEST_NARROW_SUM = 1024
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def _divide(a: Array, b: Array) -> Any:
    """Integers are divided as in C, toward zero."""
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _cast(x: Array, *, DstT: str, SrcT: str = "", Truncate: bool = False) -> Array:
    """With `Truncate`, a float loses its last bits, and is not rounded."""
    lost = _MANTISSA_BITS.get(x.dtype.name, 0) - _MANTISSA_BITS.get(DstT, 64) if Truncate else 0
    if lost > 0:
        x = np.where(np.isnan(x), x, (x.view(f"i{x.itemsize}") >> lost << lost).view(x.dtype))
    return x.astype(dtypes.BY_NAME[DstT].numpy)


def _comparison(function: np.ufunc, if_incompatible: bool) -> Callable[..., Any]:
    def compare(a: Array, b: Array, *, incompatible_shape_error: bool = True) -> Any:
        sizes = zip(a.shape[::-1], b.shape[::-1], strict=False)
        if incompatible_shape_error or all(m == n or 1 in (m, n) for m, n in sizes):
            return function(a, b)
        return np.array(if_incompatible)

    return compare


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
    "OnesLike": np.ones_like, "Erf": activations.erf, "ComplexAbs": np.abs, "Angle": np.angle,
    "Conj": np.conj,
}  # fmt: skip
_BINARY = {
    "Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "Pow": np.power,
    "RealDiv": np.divide, "FloorDiv": np.floor_divide, "FloorMod": np.mod, "Mod": np.fmod,
    "TruncateMod": np.fmod, "Maximum": np.maximum, "Minimum": np.minimum, "Atan2": np.arctan2,
    "Less": np.less, "LessEqual": np.less_equal, "Greater": np.greater,
    "GreaterEqual": np.greater_equal, "LogicalAnd": np.logical_and, "LogicalOr": np.logical_or,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
}  # fmt: skip

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},  # type: ignore[arg-type]
    **{name: _binary(function) for name, function in _BINARY.items()},
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "Erfc": lambda x: np.subtract(1, activations.erf(x), dtype=x.dtype),
    "Div": _divide,
    "DivNoNan": lambda a, b: np.where(b == 0, b, a / np.where(b == 0, np.ones_like(b), b)),
    "MulNoNan": lambda a, b: np.where(b == 0, b, a * b),
    "Xdivy": lambda a, b: np.where(a == 0, a, a / b),
    "Xlogy": lambda a, b: np.where(a == 0, a, a * np.log(b)),
    "Xlog1py": lambda a, b: np.where(a == 0, a, a * np.log1p(b)),
    "Complex": lambda a, b, *, Tout="complex64": np.asarray(a + 1j * b, Tout),
    "SquaredDifference": lambda a, b: np.square(a - b),
    "Equal": _comparison(np.equal, False),
    "NotEqual": _comparison(np.not_equal, True),
    "ClipByValue": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "SelectV2": lambda condition, a, b: np.where(condition, a, b),
    "Cast": _cast,
    "Activation": activations.activate,
    "Dropout": lambda x, *, rate=None, noise_shape=None: x,
}
"""The shape of each one's output is that of its inputs, broadcast."""


def _accumulator(x: Array, axes: tuple[int, ...]) -> Any:
    """Along any axis but the last, NumPy adds one by one, and a long sum drifts in float32."""
    is_long = math.prod(x.shape[axis] for axis in axes) > _LONGEST_NARROW_SUM
    return np.float64 if is_long and x.dtype == np.float32 else None


def total(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    return np.asarray(x.sum(axes, _accumulator(x, axes), keepdims=keepdims), x.dtype)


def mean(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    return np.asarray(x.mean(axes, _accumulator(x, axes), keepdims=keepdims), x.dtype)


def _extreme(function: Callable[..., Any], is_largest: bool) -> Callable[..., Any]:
    """Of no elements, it is the other end of the dtype's range."""

    def find(x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
        low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)
        if x.dtype.kind in "iu":
            low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        return function(x, axes, keepdims=keepdims, initial=low if is_largest else high)

    return find


def _reduction(function: Callable[..., Any]) -> Callable[..., Array]:
    def reduce(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
        unique = tuple({range(x.ndim)[axis] for axis in axes.flat}) if x.ndim else ()
        return np.asarray(function(x, unique, keepdims=keep_dims)).astype(x.dtype, copy=False)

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
    "Sum": _reduction(total),
    "Mean": _reduction(mean),
    "Prod": _reduction(np.prod),
    "Max": _reduction(_extreme(np.max, is_largest=True)),
    "Min": _reduction(_extreme(np.min, is_largest=False)),
    "All": _reduction(np.all),
    "Any": _reduction(np.any),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Cumsum": _running(np.cumsum, 0),
    "Cumprod": _running(np.cumprod, 1),
}
ROWS = {
    **ELEMENTWISE,
    **REDUCTIONS,
    "Select": _select,
    "L2Loss": lambda x: total(np.square(x).ravel(), (0,)) / x.dtype.type(2),
}

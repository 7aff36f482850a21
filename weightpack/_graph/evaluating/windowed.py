"""Convolutions and pooling, in any number of dimensions. They work with the channels last."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph import windows
from weightpack._graph.evaluating.movement import bounded
from weightpack._graph.windows import Padding, Window

_PATCH_ELEMENTS = 1 << 24  # copied at a time


def _in_layout(channels_first: bool, x: Array, function: Callable[[Array], Array]) -> Array:
    return np.moveaxis(function(np.moveaxis(x, 1, -1)), -1, 1) if channels_first else function(x)


def _patches(x: Array, window: Window, fill: Any = 0) -> Array:
    """A view with the axes (batch, *positions, *offsets in the window, channels)."""
    if x.ndim != len(window.size) + 2:
        raise ValueError(f"it takes {len(window.size) + 2} axes")
    pairs = window.padding_for(x.shape[1:-1])
    if any(map(any, pairs)):
        sizes = (size + sum(pair) for size, pair in zip(x.shape[1:-1], pairs, strict=True))
        padded = np.full(bounded([len(x), *sizes, x.shape[-1]]), fill, x.dtype)
        inner = (slice(b, b + n) for (b, _), n in zip(pairs, x.shape[1:], strict=False))
        padded[(slice(None), *inner)] = x
        x = padded
    axes = tuple(range(1, x.ndim - 1))
    view = np.lib.stride_tricks.sliding_window_view(x, window.spans, axes)
    steps = (slice(None, None, step) for step in (1, *window.strides, *window.dilation))
    return np.moveaxis(view, x.ndim - 1, -1)[tuple(steps)]


def _offsets(patches: Array, size: Sequence[int]) -> Iterator[Array]:
    return (patches[(..., *offset, slice(None))] for offset in np.ndindex(*size))


def _product(patches: Array, kernel: Array) -> Array:
    """Each patch times the kernel, as one matrix product for as many examples as fit."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    shape = bounded([*patches.shape[: kernel.ndim - 1], kernel.shape[-1]])
    result = np.empty(shape, np.result_type(patches, kernel))
    if patches[:1].size > _PATCH_ELEMENTS and shape[1] > 1:
        for example, row in np.ndindex(shape[:2]):
            rows = patches[example, row].reshape(-1, len(matrix))
            result[example, row] = (rows @ matrix).reshape(shape[2:])
        return result
    count = max(1, _PATCH_ELEMENTS // max(1, patches[:1].size))
    for start in range(0, len(patches), count):
        rows = patches[start : start + count].reshape(-1, len(matrix))
        np.matmul(rows, matrix, out=result[start : start + count].reshape(-1, shape[-1]))
    return result


def _depthwise(patches: Array, kernel: Array, window: Window) -> Array:
    offsets = "ijk"[: len(window.size)]
    *rows, width = patches.shape[: kernel.ndim]
    channels = kernel.shape[-1]
    if window.strides[-1] == 1 and math.prod(rows) > math.prod(window.size):
        # A row lies in one piece, and NumPy is quicker over that than over a few channels.
        patches = np.moveaxis(patches, len(rows), -2).reshape(*rows, *window.size, width * channels)
        kernel = np.tile(kernel, width)
    y = np.einsum(f"...{offsets}c,{offsets}c->...c", patches, kernel)
    return np.asarray(y).reshape(*rows, width, channels)


def _convolved(x: Array, kernel: Array, window: Window, depthwise: bool) -> Array:
    *size, inputs, outputs = kernel.shape
    groups, rest = divmod(x.shape[-1], inputs)
    if rest or not groups or (groups > 1 and (depthwise or outputs % groups)):
        raise ValueError(f"its kernel takes {inputs} channels")
    if depthwise or (inputs == 1 and groups > 1):
        multiplier = outputs if depthwise else outputs // groups
        x = np.repeat(x, multiplier, -1) if multiplier > 1 else np.ascontiguousarray(x)
        return _depthwise(_patches(x, window), kernel.reshape(*size, -1), window)
    patches = _patches(x, window)
    if groups == 1:
        return _product(patches, kernel)
    each = zip(np.split(patches, groups, -1), np.split(kernel, groups, -1), strict=True)
    return np.concatenate([_product(*group) for group in each], -1)


def _convolution(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: tuple[int, ...],
    dilation: tuple[int, ...],
    padding: str | Padding,
    channels_first: bool,
    depthwise: bool,
) -> Array:
    def convolve(x: Array) -> Array:
        y = _convolved(x, kernel, Window(kernel.shape[:-2], strides, dilation, padding), depthwise)
        return y if bias is None else np.add(y, bias, out=y)

    return _in_layout(channels_first, x, convolve)


def _transposed_convolution(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    output_shape: Array | None = None,
    *,
    strides: tuple[int, ...],
    dilation: tuple[int, ...],
    padding: str | Padding,
    channels_first: bool,
    output_padding: tuple[int, ...] | None = None,
) -> Array:
    """Each position adds its kernel to the output, of which the padding is then cut off."""
    window = Window(kernel.shape[:-2], strides, dilation, padding)
    given = windows.space_of(x.shape, channels_first)
    space = window.transposed_sizes(given, output_padding)
    if output_shape is not None:
        space = windows.space_of(output_shape.tolist(), channels_first)
        if window.sizes(space) != given or output_shape[0] != len(x):
            raise ValueError(f"it makes the shape {tuple(output_shape.tolist())}")

    def spread(x: Array) -> Array:
        pairs = window.padding_for(space)
        padded = [size + sum(pair) for size, pair in zip(space, pairs, strict=True)]
        y = np.zeros(bounded([len(x), *padded, kernel.shape[-2]]), np.result_type(x, kernel))
        rows = x.reshape(-1, kernel.shape[-1])
        for offset in np.ndindex(*window.size):
            axes = zip(offset, dilation, strides, given, strict=True)
            at = (slice(o * d, o * d + (n - 1) * s + 1, s) for o, d, s, n in axes)
            y[(slice(None), *at)] += (rows @ kernel[offset].T).reshape(*x.shape[:-1], -1)
        kept = (slice(before, before + n) for (before, _), n in zip(pairs, space, strict=True))
        y = y[(slice(None), *kept)]
        return y if bias is None else np.asarray(y + bias)

    return _in_layout(channels_first, x, spread)


def _pool(
    x: Array,
    *,
    reduction: str,
    size: tuple[int, ...],
    strides: tuple[int, ...],
    padding: str | Padding,
    channels_first: bool,
) -> Array:
    """The padding counts neither in a maximum nor in an average."""
    window = Window(size, strides, (1,) * len(size), padding)

    def reduced(x: Array, function: np.ufunc, fill: Any) -> Array:
        patches = _patches(x, window, fill)
        if math.prod(size) > math.prod(patches.shape[: -len(size) - 1]):
            return np.asarray(function.reduce(patches, tuple(range(-len(size) - 1, -1))))
        return functools.reduce(function, _offsets(patches, size))

    def pool(x: Array) -> Array:
        if reduction == "max":
            return reduced(
                x, np.maximum, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
            )
        return reduced(x, np.add, 0) / reduced(np.ones_like(x[:1, ..., :1]), np.add, 0)

    return _in_layout(channels_first, x, pool)


ROWS: dict[str, Callable[..., Any]] = {
    "Convolution": _convolution,
    "TransposedConvolution": _transposed_convolution,
    "Pool": _pool,
}

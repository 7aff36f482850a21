"""Ops that give the contents of each window of an image, or a place in it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.evaluating.movement import bounded
from weightpack._graph.windows import Window


def _window(padding: str, *settings: Sequence[int]) -> Window:
    if any(len(each) != 4 or (each[0], each[3]) != (1, 1) for each in settings):
        raise ValueError("its window applies to the batch or the channels")
    size, strides, dilation = (tuple(each[1:3]) for each in settings)
    return Window(size, strides, dilation, padding.lower())


def _patches(x: Array, window: Window, fill: Any) -> Array:
    """With the axes (batch, rows, columns, place in the window, channels)."""
    pairs, counts = window.padding_for(x.shape[1:3]), window.sizes(x.shape[1:3])
    shape = bounded([len(x), *counts, window.size[0] * window.size[1], x.shape[3]])
    rows, columns = (
        np.arange(count)[:, None] * stride + np.arange(size) * rate - before
        for count, size, stride, rate, (before, _) in zip(counts, *window[:3], pairs, strict=True)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    is_inside = (rows >= 0) & (rows < x.shape[1]) & (columns >= 0) & (columns < x.shape[2])
    taken = x[:, rows * is_inside, columns * is_inside]
    return np.where(is_inside[..., None], taken, np.array(fill, x.dtype)).reshape(shape)


def _image_patches(
    x: Array, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Array:
    patches = _patches(x, _window(padding, ksizes, strides, rates), 0)
    return patches.reshape(*patches.shape[:3], -1)


def _max_pool_with_argmax(
    x: Array,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    include_batch_in_index: bool = False,
) -> list[Array]:
    window = _window(padding, ksize, strides, (1, 1, 1, 1))
    patches = _patches(x, window, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf)
    numbered = x if include_batch_in_index else x[:1]
    places = _patches(np.arange(numbered.size, dtype=np.int64).reshape(numbered.shape), window, -1)
    largest = patches.max(3, keepdims=True)
    first = ((patches == largest) & (places >= 0)).argmax(3, keepdims=True)
    return [largest[:, :, :, 0], np.take_along_axis(places, first, 3)[:, :, :, 0]]


ROWS: dict[str, Callable[..., Any]] = {
    "ExtractImagePatches": _image_patches,
    "MaxPoolWithArgmax": _max_pool_with_argmax,
}

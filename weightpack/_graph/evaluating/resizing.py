"""Resizing images, with TensorFlow's choice of pixels. It places them in float32, so we do too."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.evaluating.movement import bounded, gather

Taps = tuple[Any, Any]
"""For each new pixel along an axis, a row of old pixels and a row of their weights."""

_CUBIC_STEPS = 1024  # TensorFlow looks the weights up in a table


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    return np.float32((old - 1) / (new - 1) if align_corners and min(old, new) > 1 else old / new)


def _places(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Any:
    """Where each new pixel is among the old ones, as a column."""
    half, pixels = 0.5 * half_pixel_centers, np.arange(new, dtype=np.float32)[:, None]
    return (pixels + half) * _scale(old, new, align_corners) - half


def _cubic(distance: Any, a: float = -0.5) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


def _normalized(pixels: Any, weights: Any, old: int) -> Taps:
    """What lies outside the image gives its weight to the rest."""
    weights = weights * ((pixels >= 0) & (pixels < old))
    total = weights.sum(1, keepdims=True)
    return pixels, weights / np.where(total == 0, 1, total)


def _bilinear_taps(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    places = _places(old, new, align_corners, half_pixel_centers)
    pixels = np.floor(places) + np.arange(2)
    return pixels, 1 - abs(pixels - places)


def _bicubic_taps(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    places = _places(old, new, align_corners, half_pixel_centers)
    pixels = np.floor(places) + np.arange(-1, 3)
    distance = abs(pixels - np.rint(places * _CUBIC_STEPS) / _CUBIC_STEPS)
    if half_pixel_centers:
        return _normalized(pixels, _cubic(distance), old)
    return pixels, _cubic(distance, -0.75)


def _area_taps(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    edges = np.arange(new + 1, dtype=np.float32)[:, None]
    scale = _scale(old, new, align_corners)
    starts, ends = edges[:-1] * scale, edges[1:] * scale
    pixels = np.floor(starts) + np.arange(math.ceil(scale) + 1)
    return pixels, np.maximum(np.minimum(pixels + 1, ends) - np.maximum(pixels, starts), 0) / scale


def _new_size(x: Array, size: Array) -> tuple[int, ...]:
    if x.ndim != 4 or size.shape != (2,) or min(*size, *x.shape[1:3]) < 1:
        raise ValueError(f"it makes a batch of images of the size {size.tolist()}")
    bounded([len(x), size[0], x.shape[2], x.shape[3]])
    return bounded([len(x), *size, x.shape[3]])[1:3]


def _resampled(x: Array, taps: list[Taps]) -> Array:
    x = x.astype(np.float32, copy=False)
    for axis, (pixels, weights) in enumerate(taps, 1):
        pixels = pixels.clip(0, x.shape[axis] - 1).astype(np.intp)
        y = np.zeros((*x.shape[:axis], len(pixels), *x.shape[axis + 1 :]), np.float32)
        for column, weight in zip(pixels.T, weights.T.astype(np.float32), strict=True):
            term = x.take(column, axis)
            y += np.multiply(term, weight.reshape(-1, *(1,) * (3 - axis)), out=term)
        x = y
    return x


def _resize(
    taps: Callable[[int, int, bool, bool], Taps],
    x: Array,
    size: Array,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Array:
    axes = zip(x.shape[1:3], _new_size(x, size), strict=True)
    return _resampled(x, [taps(old, new, align_corners, half_pixel_centers) for old, new in axes])


def _nearest(
    x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    for axis, new in enumerate(_new_size(x, size), 1):
        centers = np.arange(new, dtype=np.float32) + 0.5 * half_pixel_centers
        places = centers * _scale(x.shape[axis], new, align_corners)
        pixels = (places.astype(np.float64) + 0.5 * align_corners).astype(np.intp)
        x = x.take(pixels, axis, mode="clip")
    return x


def _mitchell(distance: Any) -> Any:
    near = (7 / 6 * distance - 2) * distance**2 + 8 / 9
    return np.where(distance < 1, near, np.polyval([-7 / 18, 2, -10 / 3, 16 / 9], distance))


_KERNELS: dict[str, tuple[float, Callable[[Any], Any]]] = {  # the radius, and the weight within it
    "lanczos1": (1, lambda d: np.sinc(d) ** 2),
    "lanczos3": (3, lambda d: np.sinc(d) * np.sinc(d / 3)),
    "lanczos5": (5, lambda d: np.sinc(d) * np.sinc(d / 5)),
    "gaussian": (1.5, lambda d: np.exp(-2 * d**2) * (d < 1.5)),
    "box": (1, lambda d: (np.sign(0.5 - d) + 1) / 2),
    "triangle": (1, lambda d: 1 - d),
    "keyscubic": (2, _cubic),
    "mitchellcubic": (2, _mitchell),
}


def _scale_and_translate(
    x: Array,
    size: Array,
    scale: Array,
    translation: Array,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Array:
    radius, kernel = _KERNELS[kernel_type.lower()]

    def taps(old: int, new: int, step: Any, shift: Any) -> Taps:
        places = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step - step * shift
        width = np.float32(max(step, 1) if antialias else 1)
        _, count = bounded([new, min(old, 2 * math.ceil(radius * width) + 1)])
        first = np.ceil(places - radius * width - 0.5).clip(0)
        pixels = first + np.arange(count, dtype=np.float32)
        distance = abs((pixels + 0.5 - places) * (np.float32(1) / width))
        is_seen = (distance <= radius) & (places >= 0) & (places <= old)
        return _normalized(pixels, kernel(distance) * is_seen, old)

    axes = zip(x.shape[1:3], _new_size(x, size), 1 / scale, translation, strict=True)
    return _resampled(x, [taps(*axis) for axis in axes])


def _crop_and_resize(
    x: Array,
    boxes: Array,
    images: Array,
    size: Array,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0,
) -> Array:
    def places(old: int, new: int, start: Any, end: Any) -> Any:
        last = np.float32(old - 1)
        if new == 1:
            return np.full(1, (start + end) * last / 2)
        step = (end - start) * last / np.float32(new - 1)
        return start * last + np.arange(new, dtype=np.float32) * step

    def taps(places: Any) -> Taps:
        pixels = np.floor(places) + np.arange(2)
        nearest = np.floor(places + 0.5), np.ones_like(places)
        return {"bilinear": (pixels, 1 - abs(pixels - places)), "nearest": nearest}[method]

    crops = np.empty(bounded([len(boxes), *_new_size(x, size), x.shape[3]]), np.float32)
    for crop, box, image in zip(crops, boxes, gather(np.arange(len(x)), images), strict=True):
        rows, columns = map(places, x.shape[1:3], size, box[:2], box[2:])
        crop[:] = _resampled(x[image][None], [taps(rows[:, None]), taps(columns[:, None])])[0]
        crop[(rows < 0) | (rows > x.shape[1] - 1)] = extrapolation_value
        crop[:, (columns < 0) | (columns > x.shape[2] - 1)] = extrapolation_value
    return crops


ROWS: dict[str, Callable[..., Any]] = {
    "ResizeNearestNeighbor": _nearest,
    "ResizeBilinear": partial(_resize, _bilinear_taps),
    "ResizeBicubic": partial(_resize, _bicubic_taps),
    "ResizeArea": partial(_resize, _area_taps),
    "ScaleAndTranslate": _scale_and_translate,
    "CropAndResize": _crop_and_resize,
}

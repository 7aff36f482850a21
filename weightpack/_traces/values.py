"""How far apart two values are, whichever order of axes each framework keeps."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import permutations

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.tensor import Tensor

_SAMPLE = 256
_MOST_AXES = 5


class Recorded:
    """An input or an output of a layer, read when it is first needed."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.shape, self.size = tensor.shape, math.prod(tensor.shape)
        self.is_float = tensor.dtype.is_float

    @cached_property
    def array(self) -> Array:
        return self._tensor.read()

    @cached_property
    def scale(self) -> float:
        """The root mean square of what is finite."""
        return _rms(self.array[np.isfinite(self.array)])

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.array).any())


class Ruler:
    """An error is the root mean square of the difference, as a share of that of the values.

    It is infinite where there is a NaN, or where the sizes differ.
    """

    def __init__(self, atol: float) -> None:
        self._atol = atol

    def may_agree(self, x: Recorded, y: Recorded, limit: float) -> bool:
        """A quick test by scale alone. If it is False, the error is above the limit."""
        room = self._atol + limit * max(x.scale, y.scale) if x.size == y.size else -1
        return room >= 0 and abs(x.scale - y.scale) <= room + 1e-12 * x.scale

    def error(self, x: Recorded, y: Recorded) -> float:
        return self._in_best_layout(x.array, y.array)

    def unpadded_error(self, x: Recorded, y: Recorded) -> float:
        """The error without any zero padding, which one model may add before a layer."""
        return self.error(x, y) if x.size == y.size else self.error_within_borders(x, y)

    def error_within_borders(self, x: Recorded, y: Recorded) -> float:
        return self._in_best_layout(_unpadded(x.array), _unpadded(y.array))

    def sorted_error(self, x: Recorded, y: Recorded) -> float:
        if x.size != y.size:
            return math.inf
        return self._error(np.sort(x.array, axis=None), np.sort(y.array, axis=None))

    def flattening(self, x: Recorded, y: Recorded, limit: float) -> tuple[int, int] | None:
        """(p, q), if the last axis of `x` is a flattened (p, q), and that of `y` its transpose."""
        width = x.shape[-1] if x.shape and x.shape == y.shape and x.size else 0
        for p in (p for p in range(2, width) if width % p == 0):
            turned = x.array.reshape(-1, p, width // p).transpose(0, 2, 1)
            if self._error(turned, y.array) <= limit:
                return p, width // p
        return None

    def _in_best_layout(self, x: Array, y: Array) -> float:
        if x.size != y.size:
            return math.inf
        x, y = x.squeeze(), y.squeeze()
        views = list(_layouts(x, y))
        if len(views) > 1:
            # Rank the layouts on a sample. It includes the maximum, since the rest may be zeros.
            spread = np.random.default_rng(0).integers(x.size or 1, size=min(_SAMPLE, x.size))
            peaks = {id(z): np.append(spread, z.argmax()) if z.size else spread for z in (x, y)}
            misfits = [
                self._error(fixed.flat[peaks[id(fixed)]], turned.flat[peaks[id(fixed)]])
                for fixed, turned in views
            ]
            views = [v for v, e in zip(views, misfits, strict=True) if e <= 2 * min(misfits)][:6]
        return min((self._error(*view) for view in views), default=math.inf)

    def _error(self, x: Array, y: Array) -> float:
        wide = np.result_type(x, y, float)
        x, y = x.astype(wide).ravel(), y.astype(wide).ravel()
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            kept = ~(np.isinf(x) & (x == y))  # as in a mask
            x, y = x[kept], y[kept]
        with np.errstate(all="ignore"):
            gap = _rms(x - y) - self._atol
        if not math.isfinite(gap):
            return math.inf
        return gap / max(_rms(x), _rms(y)) if gap > 0 else 0.0


def _layouts(x: Array, y: Array) -> Iterator[tuple[Array, Array]]:
    """Each order of axes in which one array could match the other, as a pair to compare."""
    x, y = sorted((x, y), key=np.ndim)
    orders = permutations(range(y.ndim)) if y.ndim <= _MOST_AXES else [tuple(range(y.ndim))]
    for turned in map(y.transpose, orders):
        if x.ndim < y.ndim or turned.shape == x.shape:
            yield x, turned


def _unpadded(array: Array) -> Array:
    filled = np.nonzero(np.atleast_1d(array))
    if not filled[0].size or not array.ndim:
        return array
    return array[tuple(slice(places.min(), places.max() + 1) for places in filled)]


def _rms(array: Array) -> float:
    wide = array.astype(np.result_type(array, float), copy=False)
    return float(np.linalg.norm(wide)) / math.sqrt(wide.size or 1)

"""Complex numbers, spectra and simulated quantization."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.evaluating.movement import bounded


def _real_fft(x: Array, lengths: Array, *, Tcomplex: str = "complex64") -> Array:
    bounded([*x.shape[: -lengths.size], *lengths])
    return np.fft.rfftn(x, lengths.tolist(), range(-lengths.size, 0)).astype(Tcomplex)


def _inverse_real_fft(x: Array, lengths: Array, *, Treal: str = "float32") -> Array:
    bounded([*x.shape[: -lengths.size], *lengths])
    return np.fft.irfftn(x, lengths.tolist(), range(-lengths.size, 0)).astype(Treal)


def _fake_quantized(
    x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    """The range is shifted so that zero is one of its levels."""
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = np.floor(np.clip(first - low / step, first, last) + np.float32(0.5))
    start, end = (first - zero) * step, (last - zero) * step
    levels = np.floor((np.clip(x, start, end) - start) * per_unit + np.float32(0.5))
    return np.where((low == 0) & (high == 0), np.float32(0), levels * step + start)


def _fake_quantized_within(
    x: Array, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    low, high = np.array([min, max], np.float32)
    return _fake_quantized(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


ROWS: dict[str, Callable[..., Any]] = {
    "Real": lambda x: x.real,
    "Imag": lambda x: x.imag,
    "FFT": lambda x: np.fft.fft(x).astype(x.dtype),
    "IFFT": lambda x: np.fft.ifft(x).astype(x.dtype),
    **dict.fromkeys(("RFFT", "RFFT2D"), _real_fft),
    **dict.fromkeys(("IRFFT", "IRFFT2D"), _inverse_real_fft),
    "FakeQuantWithMinMaxArgs": _fake_quantized_within,
    "FakeQuantWithMinMaxVars": _fake_quantized,
    "FakeQuantWithMinMaxVarsPerChannel": _fake_quantized,
}

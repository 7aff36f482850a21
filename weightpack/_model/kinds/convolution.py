"""Convolutions. A neutral kernel is (*space, in / groups, out), or transposed (*space, out, in)."""

import numpy as np

from weightpack._model.kinds.conversion import BIAS, KERNEL, Conversion, Parts
from weightpack._model.layers import Settings
from weightpack._model.values import Value

_HALVES = "depthwise_kernel depthwise_weights pointwise_kernel pointwise_weights"
_WORDS = {"kernel": f"{KERNEL} {_HALVES}", "bias": BIAS}
_MAY_BE_MIRRORED = (
    "it has Theano's order of axes, and nothing says whether Theano trained it, which mirrors "
    "its kernels: give a transform"
)


def _kernel(parts: Parts, settings: Settings) -> Value:
    kernel, rank = parts["kernel"], int(settings["rank"]) + 2
    if settings.get("unknown_order"):
        return kernel.refused(_MAY_BE_MIRRORED)
    if rank == 3 and len(kernel.shape) == 4 and kernel.shape[1] == 1:  # an image one pixel wide
        return kernel.moved(lambda array: array[:, 0])
    return kernel.with_rank(rank)


def _from_tf_transposed(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel = _kernel(parts, settings)
    is_swapped = settings.get("inputs_first")
    return {"kernel": kernel.moved(lambda a: a.swapaxes(-1, -2)) if is_swapped else kernel}


def _from_tf(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel = _kernel(parts, settings)
    if kernel and 1 < settings["groups"] == settings["inputs"] and not kernel.problem:
        channels = int(settings["inputs"])  # depthwise has (in, multiplier), and grouped (1, out)
        kernel = kernel.expecting(kernel.shape[-2] in (1, channels), f"{channels} input channels")
        kernel = kernel.reshaped((*kernel.shape[:-2], 1, -1))
    return {"kernel": kernel}


def _to_tf(parts: Parts, settings: Settings) -> dict[str, Value]:
    if not settings.get("depthwise"):
        return {}
    kernel = parts["kernel"]
    kernel = kernel.expecting(kernel.shape[-2:-1] == (1,), "one input channel in each group")
    return {"kernel": kernel.reshaped((*kernel.shape[:-2], int(settings["inputs"]), -1))}


def _from_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel, rank = parts["kernel"], int(settings["rank"]) + 2
    if len(kernel.shape) == 2:  # a dense layer's, as a kernel of size 1
        return {"kernel": kernel.transposed().with_rank(rank)}
    kernel = kernel.expecting(len(kernel.shape) == rank, f"{rank} axes")
    return {"kernel": kernel.moved(lambda array: np.moveaxis(array, (0, 1), (-1, -2)))}


def _to_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {"kernel": parts["kernel"].moved(lambda array: np.moveaxis(array, (-1, -2), (0, 1)))}


CONVERSIONS = (
    Conversion("convolution", ("tf", "flax"), _WORDS, _from_tf, _to_tf),
    Conversion("convolution", ("torch",), _WORDS, _from_torch, _to_torch),
    Conversion("transposed_convolution", ("tf",), _WORDS, _from_tf_transposed),
    Conversion("transposed_convolution", ("torch",), _WORDS, _from_torch, _to_torch),
)

"""Makes up inputs that a port of the source may take, from the source's first layers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._model.kinds.padding import sizes_in
from weightpack._model.layers import RECURRENT, Layer

_BATCH, _FREE_SIZE, _STEPS, _MOST_INPUTS = 2, 64, 4, 4
_MOST_ELEMENTS = 1 << 24  # a graph can state any size


def made_up(layers: Iterable[Layer]) -> Iterator[Any]:
    """The likeliest first. There are none unless the layers state their kinds."""
    in_order = sorted(layers, key=lambda layer: (layer.rank is None, layer.rank))
    firsts = [layer for layer in in_order if layer.rank is not None and not layer.fed_by]
    inputs = [found for layer in firsts[:_MOST_INPUTS] if (found := _inputs_of(layer))]
    # A norm at the start says nothing of the input's shape.
    yield from next(filter(None, map(_inputs_of, in_order)), ())
    if len(inputs) > 1:
        yield tuple(each[0] for each in inputs)


def _inputs_of(layer: Layer) -> list[Array]:
    settings, kernel = layer.settings, layer.shapes.get("kernel", layer.shapes[layer.main])
    if layer.layout == "torch":
        kernel = kernel[::-1]
    if layer.kind == "embedding":
        return [np.zeros(shape, np.int64) for shape in ((_BATCH, _STEPS), (_BATCH,))]
    if layer.kind == "dense" and len(kernel) == 2:
        width = kernel[bool(settings.get("outputs_first"))]
        return _random(width) + _random(_STEPS, width)
    if layer.kind in RECURRENT:  # a TF1 cell's kernel also has rows for the state
        widths = dict.fromkeys((kernel[0], kernel[0] - int(settings.get("units", 0))))
        return [each for width in widths for each in _random(_STEPS, width)]
    if layer.kind in ("convolution", "transposed_convolution") and len(kernel) > 2:
        rank = len(kernel) - 2
        sizes = sizes_in(settings, "input_size", rank) or (_FREE_SIZE,) * rank
        groups = 1 if settings.get("depthwise") else int(settings.get("groups", 1))
        channels = kernel[-2] * groups if layer.kind == "convolution" else kernel[-1]
        images = _random(*sizes, channels)
        return [e for x in images for e in (np.moveaxis(x, -1, 1), x, x.reshape(_BATCH, -1))]
    return []


def _random(*shape: int) -> list[Array]:
    if not 0 < np.prod(shape, dtype=float) <= _MOST_ELEMENTS or min(shape) < 1:
        return []
    return [np.random.default_rng(0).random((_BATCH, *shape), np.float32)]

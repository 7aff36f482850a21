"""Fills in what one layer of a pair doesn't say about itself from what the other does."""

import math
import re
from dataclasses import replace

from weightpack._core.dtypes import Shape
from weightpack._model.layers import PROJECTIONS, STOCK, Layer, Settings

AXIS_ORDERS = ("inputs_first", "outputs_first")
"""Settings that say how a kernel lies, where that is not as usual in its layout."""

_TRANSPOSED = "transposed_convolution"
_NAMED_AS = {
    _TRANSPOSED: r"transpose|deconv|up_?conv|conv_?up|conv_?t(?![a-z])",
    "convolution": "conv",
}
# A scope with just these words is taken to be a stock layer of that kind.
_STOCK_WORDS = {
    "dense": "kernel weights bias biases",
    "convolution": "kernel weights depthwise_kernel depthwise_weights bias biases",
    _TRANSPOSED: "kernel weights bias biases",
    "norm": "gamma beta moving_mean moving_variance",
}


class UnresolvedError(Exception):
    """The target's layer could be of two kinds, which need different weights."""


def resolved(theirs: Layer, ours: Layer) -> tuple[Layer, Layer]:
    if theirs.layout not in ("tf", "torch", "flax"):
        theirs = replace(theirs, layout=ours.layout)
    if ours.layout == "flax" != theirs.layout and len(theirs.shapes[theirs.main]) > 1:
        ours = _of_a_tree(theirs, ours)
    if ours.kind == "dense" and theirs.kind in (None, STOCK, "dense"):
        theirs, ours = (_with_heads(layer, ours.path) for layer in (theirs, ours))
    if ours.kind is None and (theirs.layout, ours.layout) == ("torch", "tf"):
        ours = _of_a_scope(theirs, ours)
    orders = {key: ours.settings[key] for key in AXIS_ORDERS if key in ours.settings}
    if orders and theirs.kind != "dense" and theirs.layout == ours.layout:
        theirs = replace(theirs, settings={**theirs.settings, **orders})  # a layer like ours
    return theirs, ours


def head_settings(path: str, kernel: Shape) -> Settings:
    """What a projection's name says of a kernel that has an axis for the heads."""
    projection = path.rpartition("/")[2]
    if len(kernel) != 3:
        return {}
    if projection in PROJECTIONS:
        return {"input_axes": 1, "heads": kernel[1]}
    return {"input_axes": 2, "heads": kernel[0]} if projection == "output" else {}


def convolution_sizes(kernel: Shape, groups: int = 1) -> Settings:
    """From a kernel of (*space, in / groups, out)."""
    return {"rank": len(kernel) - 2, "groups": groups, "inputs": groups * kernel[-2]}


def _with_heads(layer: Layer, path: str) -> Layer:
    kernel = layer.shapes[layer.main]
    told = head_settings(path, kernel)
    could_be_any_dense = kernel[:1] == (1,) and told.get("input_axes") == 1
    if not told or could_be_any_dense:
        return layer
    agrees = layer.settings.get("input_axes") in (None, told["input_axes"])
    return replace(layer, settings={**layer.settings, **told}) if agrees else layer


def _of_a_scope(theirs: Layer, ours: Layer) -> Layer:
    """A scope of variables has no kind. It takes the saved layer's, if it has the usual words."""
    is_same_rank = len(ours.shapes[ours.main]) == len(theirs.shapes[theirs.main])
    if not is_same_rank or ours.parts.keys() - _STOCK_WORDS.get(theirs.kind or "", "").split():
        return ours
    settings = {key: value for key, value in theirs.settings.items() if key not in AXIS_ORDERS}
    settings["depthwise"] = any(word.startswith("depthwise") for word in ours.parts)
    return replace(ours, kind=theirs.kind, settings=settings)


def _of_a_tree(theirs: Layer, ours: Layer) -> Layer:
    """In a tree, any convolution and a general dense layer all have just a kernel and a bias."""
    shape, stored = ours.shapes.get("kernel", ()), theirs.value(theirs.main).shape
    if len(shape) <= 2:
        # A module's own parameter, unlike a dense layer's, may have its axes either way.
        is_own = theirs.layout == "torch" and not theirs.saved_word(theirs.main).endswith("weight")
        return replace(ours, kind=None) if ours.kind == "dense" and is_own else ours
    neutral = (*stored[2:], stored[1], stored[0]) if theirs.layout == "torch" else stored
    is_swapped = neutral == (*shape[:-2], shape[-1], shape[-2])
    kind = ours.kind or _kind_of_kernel(theirs, ours, neutral, is_swapped)
    if kind == "dense":
        inputs = math.prod(neutral[: int(theirs.settings.get("input_axes", 1))])
        axes = next((n for n in range(1, len(shape)) if math.prod(shape[:n]) == inputs), 1)
        return replace(ours, kind=kind, settings={"input_axes": axes, **ours.settings})
    settings = {**convolution_sizes(shape), **ours.settings}
    if kind == _TRANSPOSED and shape[-1] != shape[-2]:
        settings.setdefault("transpose_kernel", not is_swapped)
    elif kind != _TRANSPOSED and shape[-2:] == (1, math.prod(neutral[-2:])):  # depthwise
        settings["groups"] = settings["inputs"] = max(neutral[-2], int(settings["groups"]))
    return replace(ours, kind=kind, settings=settings)


def _kind_of_kernel(theirs: Layer, ours: Layer, neutral: Shape, is_swapped: bool) -> str:
    if theirs.kind and theirs.kind in (*_NAMED_AS, "dense"):
        return theirs.kind
    if len(neutral) == 2:
        return "dense"
    if not is_swapped or neutral[-1] != neutral[-2]:
        return _TRANSPOSED if is_swapped else "convolution"
    names = f"{ours.path} {theirs.path} {theirs.title}".lower()
    if kind := next((k for k, pattern in _NAMED_AS.items() if re.search(pattern, names)), None):
        return kind
    raise UnresolvedError(
        "nothing says whether it is of a Conv or of a ConvTranspose, and its shape fits either "
        "way: restore from a capture of the model, put `conv` or `transpose` in the layer's name, "
        "or give a transform"
    )

"""Settles, from the source, what a tree does not say about its layers.

A `Conv`, a `ConvTranspose` and a `DenseGeneral` all have just a `kernel` and a `bias`.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from weightpack._core.contents import Contents
from weightpack._core.dtypes import Shape
from weightpack._core.errors import UsageError
from weightpack._model.layers import Layer, split_path
from weightpack._restore.source import Source

_TRANSPOSED = "transposed_convolution"
_NAMES = {
    _TRANSPOSED: r"transpose|deconv|up_?conv|conv_?up|conv_?t(?![a-z])",
    "convolution": "conv",
}


def settle(
    source: Source,
    live: Contents,
    layer: Layer,
    tensors: Mapping[str, str],
    transformed: Collection[str],
) -> list[str]:
    """Sets the layer's kind and settings from the source's tensors, and gives any warnings."""
    stored = source.contents
    theirs = max(tensors.values(), key=lambda name: len(stored.tensors[name].shape))
    if stored.layout_of(theirs) not in ("tf", "torch") or len(stored.tensors[theirs].shape) < 2:
        return []
    kernel = layer.parts.get("kernel")
    if kernel and len(shape := live.tensors[kernel].shape) > 2:
        return _Kernels(source, theirs, layer, shape, kernel in transformed).settle()
    if layer.kind == "dense" and stored.layout_of(theirs) == "torch":
        # A module's own parameter, unlike a Linear's, may have its axes either way.
        is_own = not split_path(source.stored_name(theirs))[1].endswith("weight")
        layer.kind = None if is_own else layer.kind
    return []


class _Kernels:
    """A kernel of more than two axes, beside the source's."""

    def __init__(
        self, source: Source, theirs: str, layer: Layer, shape: Shape, is_transformed: bool
    ) -> None:
        self._source, self._theirs, self._layer, self._shape = source, theirs, layer, shape
        self._is_transformed = is_transformed
        self._stated_kind, self._stated_settings = source.described(theirs)
        stored = source.value(theirs).shape
        is_torch = source.contents.layout_of(theirs) == "torch"
        self._neutral = (*stored[2:], stored[1], stored[0]) if is_torch else stored
        self._is_swapped = self._neutral == (*shape[:-2], shape[-1], shape[-2])
        self._is_square = self._is_swapped and shape[-1] == shape[-2]

    def settle(self) -> list[str]:
        warnings = []
        layer, shape, neutral = self._layer, self._shape, self._neutral
        layer.kind = layer.kind or self._kind()
        if layer.kind == "dense":
            layer.settings = {"input_axes": self._input_axes(), **layer.settings}
            return []
        settings = {**convolution_settings(shape), **layer.settings}
        if layer.kind == _TRANSPOSED and "transpose_kernel" not in settings:
            settings["transpose_kernel"] = not self._is_swapped
            if self._is_square and not self._is_transformed:
                warnings.append(
                    f"Nothing says whether {layer.path!r} has transpose_kernel=True. It is taken "
                    "as False, the default. If not, give a transform."
                )
        elif shape[-2] == 1 and shape[-1] == math.prod(neutral[-2:]):  # depthwise
            settings["groups"] = settings["inputs"] = max(neutral[-2], int(settings["groups"]))
        layer.settings = settings
        return warnings

    def _kind(self) -> str:
        if self._stated_kind in (*_NAMES, "dense"):
            return self._stated_kind
        if len(self._neutral) == 2:
            return "dense"
        if self._is_transformed or not self._is_square:
            # Every other class with the source's shape takes the source's kernel as it is.
            return _TRANSPOSED if self._is_swapped else "convolution"
        note = self._source.contents.note(self._theirs)
        paths = (self._source.stored_name(self._theirs), note.label, note.address)
        names = f"{self._layer.path} {' '.join(filter(None, paths))}".lower()
        if kind := next((k for k, pattern in _NAMES.items() if re.search(pattern, names)), None):
            return kind
        raise UsageError(
            f"{self._source.origin}: nothing says whether {self._source.called(self._theirs)} is "
            f"of a Conv or of a ConvTranspose, and its shape fits {self._layer.path!r} either way. "
            "Restore from a capture of the model, put `conv` or `transpose` in the layer's name, "
            f"or give a transform for {self._layer.parts['kernel']!r}."
        )

    def _input_axes(self) -> int:
        stated = int(self._stated_settings.get("input_axes", 1))
        inputs, axes = math.prod(self._neutral[:stated]), range(1, len(self._shape))
        return next((count for count in axes if math.prod(self._shape[:count]) == inputs), 1)


def convolution_settings(kernel: Shape, module: Any = None) -> dict[str, float]:
    groups = getattr(module, "feature_group_count", 1)
    settings = {"rank": len(kernel) - 2, "groups": groups, "inputs": groups * kernel[-2]}
    if hasattr(module, "transpose_kernel"):
        settings["transpose_kernel"] = int(module.transpose_kernel)
    return settings

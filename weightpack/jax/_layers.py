"""Which layers a tree of parameters holds, as far as its names and shapes tell."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from weightpack._core.dtypes import Shape
from weightpack._core.tensor import Tensor
from weightpack._model.kinds import attention
from weightpack._model.layers import Layer, group
from weightpack._restore.open_kinds import convolution_settings

_GATE = re.compile(r"(?P<cell>.*/|)(?P<gate>[ih][ifgorzn]?|dense_[ih])_?/(?P<word>kernel|bias)")
_CELLS = ("ii hi ig hg", "ir hr in hn", "dense_i dense_h", "i h")
_BY_GATE_COUNT = {4: "lstm", 3: "gru", 1: "rnn"}
_PROJECTIONS = (*attention.PROJECTIONS, attention.OUTPUT)
_NORMS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm")
_MATRICES = ("kernel", "w", "W", "weights")

# Flax's classes whose kernels look alike.
_CLASSES = {
    "Conv": "convolution",
    "ConvTranspose": "transposed_convolution",
    "DenseGeneral": "dense",
    "LinearGeneral": "dense",
}


def respelled(path: str, paths: Collection[str]) -> str:
    """The path as other frameworks have it: a cell is one layer, and `out` is `output`."""
    if gate := _GATE.fullmatch(path):
        cell = gate["cell"]
        if any(all(f"{cell}{g}/kernel" in paths for g in gates.split()) for gates in _CELLS):
            return f"{cell}{gate['gate']}_{gate['word']}"
    found = re.fullmatch(r"(.*/|)out/(kernel|bias)", path)
    return f"{found[1]}output/{found[2]}" if found and f"{found[1]}query/kernel" in paths else path


def layers_of(
    paths: Mapping[str, str], tensors: Mapping[str, Tensor], modules: Mapping[str, Any]
) -> list[Layer]:
    """Groups the weights into layers, and finds each layer's kind.

    `paths` has each weight's respelled path, and `modules` its nnx module, if it has one.
    """
    layers = group(paths.items())
    for layer in layers.values():
        shapes = {word: tensors[name].shape for word, name in layer.parts.items()}
        _describe(layer, shapes, modules.get(next(iter(layer.parts.values()))))
    for path, query in layers.items():
        if path.rpartition("/")[2] == "query" and query.kind in (None, "dense"):
            scope = path.removesuffix("query")
            _describe_attention([layers.get(scope + each) for each in _PROJECTIONS], tensors)
    return list(layers.values())


def _describe_attention(layers: list[Layer | None], tensors: Mapping[str, Tensor]) -> None:
    found = [layer for layer in layers if layer and "kernel" in layer.parts]
    if [len(tensors[layer.parts["kernel"]].shape) for layer in found] == [3] * len(_PROJECTIONS):
        for layer in found:
            kernel = tensors[layer.parts["kernel"]].shape
            layer.kind, layer.settings = "dense", attention.settings_of(layer.path, kernel)


def _describe(layer: Layer, shapes: Mapping[str, Shape], module: Any) -> None:
    if len(shapes.get("kernel", ())) > 2:
        layer.kind, layer.settings = _with_many_axes(layer, shapes, module)
    elif any(len(shapes.get(word, ())) == 2 for word in _MATRICES):
        layer.kind = "dense"
    elif "embedding" in shapes:
        layer.kind = "embedding"
    elif "negative_slope" in shapes:
        layer.kind = "prelu"
    elif "scale" in shapes or {"mean", "var"} <= shapes.keys():
        layer.kind = "norm"
        layer.settings = _norm_settings(layer, module)
    elif state := next(filter(None, (shapes.get(f"{g}_kernel") for g in ("hi", "hr"))), None):
        layer.kind = "lstm" if "hi_kernel" in shapes else "gru"
        layer.settings = {"units": state[0]}
    elif state := shapes.get("dense_h_kernel") or shapes.get("h_kernel"):
        layer.kind = _BY_GATE_COUNT.get(state[-1] // max(state[0], 1))
        layer.settings = {"units": state[0]}


def _norm_settings(layer: Layer, module: Any) -> dict[str, float]:
    attributes = {"epsilon": "epsilon", "norm_groups": "num_groups"}
    settings = {
        key: found for key, name in attributes.items() if (found := getattr(module, name, 0))
    }
    stock = [name for name in _classes(layer, module) if name in _NORMS]
    return settings | ({"rms": int("RMSNorm" in stock)} if stock else {})


def _classes(layer: Layer, module: Any) -> list[str]:
    """The layer's class names: from its nnx module, or from a linen name such as `Conv_0`."""
    if module is not None:
        return [base.__name__ for base in type(module).__mro__]
    return re.findall(r"(?:^|/)(\w+)_\d+$", layer.path)


def _with_many_axes(
    layer: Layer, shapes: Mapping[str, Shape], module: Any
) -> tuple[str | None, dict[str, float]]:
    """The kind and settings of a layer whose kernel has over two axes, if its class is known."""
    kernel, bias = shapes["kernel"], shapes.get("bias")
    kind = next((_CLASSES[name] for name in _classes(layer, module) if name in _CLASSES), None)
    if kind == "dense" and hasattr(module, "in_features"):
        return kind, {"input_axes": len(module.in_features)}
    if kind == "dense":
        return (kind, {"input_axes": len(kernel) - len(bias)}) if bias else (None, {})
    return (kind, convolution_settings(kernel, module)) if kind else (None, {})

"""Which layers a tree of parameters holds, as far as its names and shapes tell."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from weightpack._core.tensor import Tensor
from weightpack._dialects import classes
from weightpack._dialects.paths import group, last
from weightpack._model.kinds.padding import UNSEEN
from weightpack._model.kinds.resolving import convolution_sizes, head_settings
from weightpack._model.layers import PROJECTIONS, Layer, Settings

_GATE_WORD = re.compile(r"([ih][ifgorzn]?|dense_[ih])_(kernel|bias)")
_GATE = re.compile(r"(?P<cell>.*/|)(?P<gate>[ih][ifgorzn]?|dense_[ih])_?/(?P<word>kernel|bias)")
_CELLS = ("ii hi ig hg", "ir hr in hn", "dense_i dense_h", "i h")
_BY_GATE_COUNT = {4: "lstm", 3: "gru", 1: "rnn"}
_MATRICES = ("kernel", "w", "W", "weights")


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
    cells = {name for name, path in paths.items() if _GATE_WORD.fullmatch(last(path))}
    layers = group(paths.items(), tensors, cells.__contains__, "flax")
    described = {path: _described(each, modules.get(each.first)) for path, each in layers.items()}
    for scope in (path.removesuffix("query") for path in layers if last(path) == "query"):
        pieces = [layers.get(scope + each) for each in (*PROJECTIONS, "output")]
        kernels = {each.path: each.shapes.get("kernel", ()) for each in pieces if each}
        is_attention = [len(kernel) for kernel in kernels.values()] == [3] * len(pieces)
        if is_attention and described[f"{scope}query"][0] in (None, "dense"):
            described |= {path: ("dense", head_settings(path, k)) for path, k in kernels.items()}
    return [replace(layers[p], kind=kind, settings=own) for p, (kind, own) in described.items()]


def _described(layer: Layer, module: Any) -> tuple[str | None, Settings]:
    """By the layer's words and shapes, and by its class where those leave it open."""
    shapes = layer.shapes
    kind, settings = classes.described(_classes(layer, module), lambda k: getattr(module, k, None))
    if len(kernel := shapes.get("kernel", ())) > 2:
        if kind in ("convolution", "transposed_convolution"):
            return kind, {
                **settings,
                **_window(module, len(kernel) - 2, kind),
                **convolution_sizes(kernel, getattr(module, "feature_group_count", 1)),
            }
        if kind == "dense" and hasattr(module, "in_features"):
            return kind, {"input_axes": len(module.in_features)}
        if kind == "dense" and shapes.get("bias"):
            return kind, {"input_axes": len(kernel) - len(shapes["bias"])}
    elif any(len(shapes.get(word, ())) == 2 for word in _MATRICES):
        return "dense", {}
    elif "embedding" in shapes or "negative_slope" in shapes:
        return "embedding" if "embedding" in shapes else "prelu", {}
    elif "scale" in shapes or {"mean", "var"} <= shapes.keys():
        return "norm", settings if kind == "norm" else {}
    elif state := shapes.get("hi_kernel") or shapes.get("hr_kernel"):
        return "lstm" if "hi_kernel" in shapes else "gru", {"units": state[0]}
    elif state := shapes.get("dense_h_kernel") or shapes.get("h_kernel"):
        return _BY_GATE_COUNT.get(state[-1] // max(state[0], 1)), {"units": state[0]}
    return None, {}


def _window(module: Any, rank: int, kind: str) -> Settings:
    """How an nnx convolution moves over its input."""
    if module is None:
        return {}

    def per_axis(value: Any) -> tuple[Any, ...]:
        return (value or 1,) * rank if isinstance(value, int | None) else tuple(value)

    found = {"strides": per_axis(module.strides), "dilation": per_axis(module.kernel_dilation)}
    if module.padding in ("SAME", "VALID"):
        return {**found, "padding": module.padding.lower(), UNSEEN: 1}
    if isinstance(module.padding, str) or kind != "convolution":
        return found
    sides = (module.padding,) * rank if isinstance(module.padding, int) else module.padding
    padding = tuple((each, each) if isinstance(each, int) else tuple(each) for each in sides)
    return {**found, "padding": padding, UNSEEN: 1}


def _classes(layer: Layer, module: Any) -> list[str]:
    """The layer's class names: from its nnx module, or from a linen name such as `Conv_0`."""
    if module is not None:
        return [base.__name__ for base in type(module).__mro__ if "flax" in base.__module__]
    return re.findall(r"(?:^|/)([A-Z]\w+)_\d+$", layer.path)

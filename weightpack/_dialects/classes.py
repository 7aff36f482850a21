"""The kind and the settings of each class of layer in any framework, live or in a configuration."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from weightpack._model.layers import RECURRENT, Settings

Lookup = Callable[[str], Any]
"""Gives a layer's attribute, or an entry of its configuration. None if it has no such thing."""


class LayerClass(NamedTuple):
    kind: str
    names: str
    """A pattern for the names of the classes. Letter case and underscores are ignored."""
    attributes: Mapping[str, str] = {}
    """For each setting, the attributes in which one framework or another keeps it."""
    fixed: Mapping[str, Any] = {}
    """The settings that the class itself implies."""


_EPSILON = {"epsilon": "epsilon eps"}
_CELL = {
    "units": "units _num_units hidden_size",
    "activation": "activation nonlinearity",
    "recurrent_activation": "recurrent_activation inner_activation",
}

# The first row that fits wins, since Keras 2 derives other convolutions from the plain ones.
CLASSES = (
    LayerClass("dense", r"(Einsum)?Dense(General)?|Linear(General)?"),
    LayerClass(
        "dense", r"MultiheadAttention", {"heads": "num_heads", "add_zero_attn": "add_zero_attn"}
    ),
    LayerClass("embedding", r"Embedding(Bag)?"),
    LayerClass(
        "transposed_convolution",
        r"Conv(olution)?(\dD)?Transpose(Nd)?|Deconvolution2D",
        {"transpose_kernel": "transpose_kernel"},
    ),
    LayerClass("convolution", r"(Base|Atrous)?(Separable|Depthwise)?Conv(olution)?(\dD|Nd)?"),
    LayerClass(
        "norm", r"BatchNorm(alization)?(Base)?", _EPSILON, {"rms": False, "statistics": "batch"}
    ),
    LayerClass(
        "norm",
        r"LayerNorm(alization)?",
        {**_EPSILON, "rms_scaling": "rms_scaling"},
        {"rms": False, "statistics": "layer"},
    ),
    LayerClass(
        "norm",
        r"(Group|Instance)Norm(alization)?",
        {**_EPSILON, "norm_groups": "groups num_groups num_features"},
        {"rms": False, "statistics": "group"},
    ),
    LayerClass("norm", r"RMSNorm(alization)?", _EPSILON, {"rms": True, "statistics": "layer"}),
    LayerClass("prelu", r"PReLU"),
    LayerClass(
        "lstm",
        r"(CuDNN|Basic)?LSTM(Cell)?",
        {**_CELL, "forget_bias": "_forget_bias", "projects": "_num_proj proj_size"},
    ),
    LayerClass("gru", r"(CuDNN)?GRU(Cell)?", {**_CELL, "reset_after": "reset_after"}),
    LayerClass("rnn", r"(Simple|Basic)?RNN(Cell)?", _CELL),
)

_EQUATION = re.compile(r"([.\w]+),(\w+)->([.\w]+)")


def described(classes: Sequence[str], get: Lookup) -> tuple[str | None, dict[str, Any]]:
    """The kind and the settings of a layer, from the names of its classes and its attributes."""
    if (row := _row_for(tuple(classes))) is None:
        return None, {}
    settings = dict(row.fixed)
    for key, attributes in row.attributes.items():
        for value in map(get, attributes.split()):
            if isinstance(value, int | float) and 0 <= value < 1 << 53:
                settings.setdefault(key, float(value))
            elif key.endswith("activation") and isinstance(getattr(value, "__name__", value), str):
                settings.setdefault(key, getattr(value, "__name__", value))
    if "EinsumDense" in classes:
        settings |= einsum_settings(str(get("equation")), str(get("bias_axes") or ""))
    return row.kind, settings


def described_in_keras(
    classes: Sequence[str], get: Lookup, is_keras3: bool
) -> tuple[str | None, dict[str, Any]]:
    kind, settings = described(classes, get)
    if kind in RECURRENT and not is_keras3:  # Keras 3 changed the slope of its hard sigmoid
        older = (key for key, value in settings.items() if value == "hard_sigmoid")
        settings |= dict.fromkeys(older, "hard_sigmoid_keras2")
    return kind, settings


@lru_cache(maxsize=1024)
def _row_for(classes: tuple[str, ...]) -> LayerClass | None:
    names = [name.replace("_", "") for name in classes]
    fitting = (r for r in CLASSES if any(re.fullmatch(r.names, name, re.I) for name in names))
    return next(fitting, None)


def einsum_settings(equation: str, bias_axes: str) -> Settings:
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    given, kernel, result = match.groups() if match else ("", "", "")
    inputs = "".join(axis for axis in given if axis in kernel and axis not in result)
    outputs = "".join(axis for axis in result if axis in kernel and axis not in given)
    if not (inputs and outputs) or (bias_axes and set(bias_axes) != set(outputs)):
        return {"input_axes": 0}
    if kernel == outputs + inputs:
        return {"input_axes": len(inputs), "outputs_first": 1}
    return {"input_axes": len(inputs) if kernel == inputs + outputs else 0}

"""The kind and the settings of each class of Keras layer, whether live or in a configuration."""

import re
from collections.abc import Callable
from typing import Any

Lookup = Callable[[str], Any]
"""Gives a layer's attribute, or an entry of its configuration. None if it has no such thing."""

# The first row that fits wins, since Keras 2 derives other convolutions from the plain ones.
_KINDS = {
    r"(Einsum)?Dense": "dense",
    r"Embedding": "embedding",
    r"Conv(olution)?\dDTranspose|Deconvolution2D": "transposed_convolution",
    r"(Base)?(Separable|Depthwise)?Conv(olution)?(\dD)?": "convolution",
    r"(Batch|Layer|Group|RMS)Normalization(Base)?": "norm",
    r"PReLU": "prelu",
    r"(CuDNN|Basic)?LSTM(Cell)?": "lstm",
    r"(CuDNN)?GRU(Cell)?": "gru",
    r"SimpleRNN(Cell)?|BasicRNNCell": "rnn",
}
# For each setting, where Keras 3, Keras 1 or a TF1 cell keeps it.
_NUMBERS = {
    "norm": {"epsilon": "epsilon", "norm_groups": "groups"},
    "lstm": {"units": "units _num_units", "forget_bias": "_forget_bias", "projects": "_num_proj"},
    "gru": {"units": "units _num_units", "reset_after": "reset_after"},
    "rnn": {"units": "units _num_units"},
}
_FUNCTIONS = {
    "activation": "activation",
    "recurrent_activation": "recurrent_activation inner_activation",
}
_EQUATION = re.compile(r"([.\w]+),(\w+)->([.\w]+)")


def described(
    classes: list[str], get: Lookup, is_keras3: bool
) -> tuple[str | None, dict[str, float]]:
    """The kind and the settings of a layer, from the names of its classes and its attributes."""
    fitting = (kind for names, kind in _KINDS.items() for c in classes if re.fullmatch(names, c))
    kind = next(fitting, None)
    settings = {
        key: float(value)
        for key, places in _NUMBERS.get(kind or "", {}).items()
        for value in map(get, places.split())
        if isinstance(value, int | float) and 0 <= value < 1 << 53
    }
    if kind == "norm" and not get("rms_scaling"):
        settings["rms"] = float("RMSNormalization" in classes)
    if kind in ("lstm", "gru", "rnn"):
        settings |= _activations(get, is_keras3)
    if "EinsumDense" in classes:
        settings |= _einsum(str(get("equation")), str(get("bias_axes") or ""))
    return kind, settings


def _activations(get: Lookup, is_keras3: bool) -> dict[str, float]:
    found = {}
    for key, places in _FUNCTIONS.items():
        for function in map(get, places.split()):
            name = getattr(function, "__name__", function)
            if name == "hard_sigmoid" and not is_keras3:  # Keras 3 changed its slope
                name = "the hard_sigmoid of Keras 2"
            if isinstance(name, str):
                found[f"{key}={name}"] = 1.0
    return found


def _einsum(equation: str, bias_axes: str) -> dict[str, float]:
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    given, kernel, result = match.groups() if match else ("", "", "")
    inputs = "".join(axis for axis in given if axis in kernel and axis not in result)
    outputs = "".join(axis for axis in result if axis in kernel and axis not in given)
    if not (inputs and outputs) or (bias_axes and set(bias_axes) != set(outputs)):
        return {"input_axes": 0}
    if kernel == outputs + inputs:
        return {"input_axes": len(inputs), "outputs_first": 1}
    return {"input_axes": len(inputs) if kernel == inputs + outputs else 0}

"""Recurrent layers.

The neutral parts are `kernel`, `recurrent_kernel`, `bias` and perhaps `recurrent_bias`. Gates lie
side by side: an LSTM's as input, forget, cell, output, and a GRU's as update, reset, new. A GRU
has a recurrent bias if it applies the reset gate after the recurrent kernel.
"""

from functools import partial

import numpy as np

from weightpack._layouts.conversion import BIAS, Conversion, Parts, Settings
from weightpack._layouts.values import ABSENT, Value, joined, rearranged

_KERAS = {"kernel": "kernel W", "recurrent_kernel": "recurrent_kernel U", "bias": BIAS}
_TF1 = {"kernel": "kernel weights", "bias": BIAS}
_TORCH = {
    "kernel": "weight_ih",
    "recurrent_kernel": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
}
_KERAS1 = {"kernel": "W", "recurrent_kernel": "U", "bias": "b"}
_GRU_IN_TORCH = (1, 0, 2)
_LSTM_IN_TF1 = (0, 2, 1, 3)


def _one_bias(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {"bias": parts["bias"].plus(parts["recurrent_bias"])}


def _transposed(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {part: parts[part].transposed() for part in ("kernel", "recurrent_kernel")}


def _to_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    second = parts["recurrent_bias"] or parts["bias"].second_bias()
    return {**_transposed(parts, settings), "recurrent_bias": second}


def _gru_from_keras(parts: Parts, settings: Settings) -> dict[str, Value]:
    if len(parts["bias"].shape) != 2:
        return {}
    first, second = (half.reshaped((-1,)) for half in parts["bias"].split(2, axis=0))
    return {"bias": first, "recurrent_bias": second}


def _with_same_reset(parts: Parts, settings: Settings) -> Parts:
    saved = parts["recurrent_bias"].is_absent is False
    if not parts["bias"] or saved == bool(settings.get("reset_after", True)):
        return parts
    why = (
        f"the source's GRU has reset_after={saved} and this one reset_after={not saved}: it "
        "applies the reset gate at another point, so no weights give the same outputs"
    )
    return Parts({part: parts[part if parts[part] else "bias"].refused(why) for part in _TORCH})


def _gru_to_keras(parts: Parts, settings: Settings) -> dict[str, Value]:
    parts = _with_same_reset(parts, settings)
    if not parts["recurrent_bias"]:
        return parts
    both = rearranged(lambda *biases: np.stack(biases), [parts["bias"], parts["recurrent_bias"]])
    return {**parts, "bias": both}


def _gru_from_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    turned = Parts({**parts, **_transposed(parts, settings)})
    return {part: turned[part].reordered(_GRU_IN_TORCH) for part in _TORCH}


def _gru_to_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    parts = _with_same_reset(parts, settings)
    ordered = Parts({part: parts[part].reordered(_GRU_IN_TORCH) for part in _TORCH})
    return {**ordered, **_transposed(ordered, settings)}


def _unstacked(kernel: Value, settings: Settings) -> dict[str, Value]:
    """TF1's cells have one kernel, for the input and the state together."""
    units = int(settings["units"])
    return {
        "kernel": kernel.moved(lambda array: array[:-units]),
        "recurrent_kernel": kernel.moved(lambda array: array[-units:]),
    }


def _lstm_from_tf1(parts: Parts, settings: Settings) -> dict[str, Value]:
    """The cell adds a constant to its forget gate, and does not store it."""
    forget = np.repeat([0, settings.get("forget_bias", 1), 0, 0], int(settings["units"]))
    kernels = _unstacked(parts["kernel"].with_rank(2).reordered(_LSTM_IN_TF1), settings)
    return {**kernels, "bias": parts["bias"].reordered(_LSTM_IN_TF1).shifted(forget)}


def _keras1(kind: str, gates: str) -> Conversion:
    """Keras 1 kept each gate's tensors apart."""

    def fused(parts: Parts, settings: Settings) -> dict[str, Value]:
        return {
            part: joined([parts[f"{letter}_{gate}"] for gate in gates])
            for part, letter in _KERAS1.items()
        }

    words = [f"{letter}_{gate}" for letter in _KERAS1.values() for gate in gates]
    return Conversion(kind, ("tf",), {word: word for word in words}, fused)


def _has(part: str, parts: Parts) -> bool:
    return parts[part] is not ABSENT


_has_two_kernels = partial(_has, "recurrent_kernel")

CONVERSIONS = (
    Conversion("lstm", ("tf",), _KERAS, from_neutral=_one_bias, fits=_has_two_kernels),
    Conversion("lstm", ("tf",), _TF1, _lstm_from_tf1),
    _keras1("lstm", "ifco"),
    Conversion("lstm", ("torch",), _TORCH, _transposed, _to_torch),
    Conversion("gru", ("tf",), _KERAS, _gru_from_keras, _gru_to_keras, _has_two_kernels),
    _keras1("gru", "zrh"),
    Conversion("gru", ("torch",), _TORCH, _gru_from_torch, _gru_to_torch),
    Conversion("rnn", ("tf",), _KERAS, from_neutral=_one_bias, fits=_has_two_kernels),
    Conversion("rnn", ("torch",), _TORCH, _transposed, _to_torch),
)

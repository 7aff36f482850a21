"""Recurrent layers.

The neutral parts are `kernel`, `recurrent_kernel`, `bias` and perhaps `recurrent_bias`. Gates lie
side by side: an LSTM's as input, forget, cell, output, and a GRU's as update, reset, new. A GRU
has a recurrent bias if it applies the reset gate after the recurrent kernel. An LSTM may have a
`projection` of its output.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._model.kinds.conversion import BIAS, Conversion, Parts, Step
from weightpack._model.kinds.settings import why_unlike
from weightpack._model.layers import Settings
from weightpack._model.values import ABSENT, Value, joined, rearranged

_KERAS = {"kernel": "kernel W", "recurrent_kernel": "recurrent_kernel U", "bias": BIAS}
_TF1 = {"kernel": "kernel weights", "bias": BIAS}
_TF1_LSTM = {
    **_TF1,
    "projection": "projection_kernel projection_weights",
    "peepholes": "w_f_diag",
}
_TF1_GRU = {
    f"{scope}_{part}": " ".join(f"{scope}_{word}" for word in words.split())
    for scope in ("gates", "candidate", "candidateinput", "candidatehidden")
    for part, words in _TF1.items()
}
_KERAS_LSTM = {**_KERAS, "peepholes": "forget_gate_peephole_weights"}
_TORCH = {
    "kernel": "weight_ih",
    "recurrent_kernel": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
}
TORCH_LSTM = {**_TORCH, "projection": "weight_hr"}
_KERAS1 = {"kernel": "W", "recurrent_kernel": "U", "bias": "b"}
GRU_IN_TORCH = (1, 0, 2)
_LSTM_IN_TF1 = (0, 2, 1, 3)


def one_bias(parts: Parts, settings: Settings) -> dict[str, Value]:
    """Adds the two biases, for a layer that has only one."""
    return {"bias": parts["bias"].plus(parts["recurrent_bias"])}


def _transposed(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {part: parts[part].transposed() for part in ("kernel", "recurrent_kernel", "projection")}


def _to_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    second = parts["recurrent_bias"] or parts["bias"].second_bias()
    return {**_transposed(parts, settings), "recurrent_bias": second}


def _refused(parts: Parts, why: str) -> Parts:
    """Refuses every part, even those the source lacks, so the report gives each its cause."""
    some = next(filter(None, parts.values()), ABSENT)
    return Parts({part: (parts[part] or some).refused(why) for part in TORCH_LSTM})


def _of_plain_lstm(step: Step, parts: Parts, settings: Settings) -> Mapping[str, Value]:
    """Applies `step`, or refuses if the LSTMs differ in peepholes or in a projection."""
    if parts["peepholes"]:
        why = "the source's LSTM has peepholes, through which its gates see the cell's state"
    elif bool(parts["projection"]) != bool(settings.get("projects")):
        why = "only one of the two LSTMs has a projection of its output"
    else:
        return step(parts, settings)
    return _refused(parts, f"{why}, so no weights give the same outputs")


def _from_cudnn(parts: Parts, settings: Settings) -> dict[str, Value]:
    """Converts the parts of a CuDNNLSTM or CuDNNGRU, and leaves any others alone.

    Those have two biases end to end, and each gate's matrix by columns.
    """
    recurrent = parts["recurrent_kernel"].shape
    if len(recurrent) != 2 or not 0 < recurrent[0] <= recurrent[1]:
        return {}
    if parts["bias"].shape != (2 * recurrent[1],):
        return {}
    gates, (first, second) = min(recurrent[1] // recurrent[0], 4), parts["bias"].split(2)
    kernels = {
        part: joined([g.reshaped(g.shape[::-1]).transposed() for g in parts[part].split(gates)])
        for part in ("kernel", "recurrent_kernel")
    }
    return {**kernels, "bias": first, "recurrent_bias": second}


def _gru_from_keras(parts: Parts, settings: Settings) -> dict[str, Value]:
    if len(parts["bias"].shape) != 2:
        return _from_cudnn(parts, settings)
    first, second = (half.reshaped((-1,)) for half in parts["bias"].split(2, axis=0))
    return {"bias": first, "recurrent_bias": second}


def _with_same_reset(parts: Parts, settings: Settings) -> Parts:
    saved = parts["recurrent_bias"].is_absent is False
    if not parts["bias"] or saved == bool(settings.get("reset_after", True)):
        return parts
    return _refused(parts, why_unlike("reset_after", saved, not saved))


def _gru_to_keras(parts: Parts, settings: Settings) -> dict[str, Value]:
    parts = _with_same_reset(parts, settings)
    if not parts["recurrent_bias"]:
        return parts
    both = rearranged(lambda *biases: np.stack(biases), [parts["bias"], parts["recurrent_bias"]])
    return {**parts, "bias": both}


def _gru_from_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    turned = Parts({**parts, **_transposed(parts, settings)})
    return {part: turned[part].reordered(GRU_IN_TORCH) for part in _TORCH}


def _gru_to_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    parts = _with_same_reset(parts, settings)
    ordered = Parts({part: parts[part].reordered(GRU_IN_TORCH) for part in _TORCH})
    return {**ordered, **_transposed(ordered, settings)}


def _unstacked(kernel: Value, state: float) -> dict[str, Value]:
    """Splits the single kernel of a TF1 cell into the input's and the state's."""
    return {
        "kernel": kernel.moved(lambda array: array[: -int(state)]),
        "recurrent_kernel": kernel.moved(lambda array: array[-int(state) :]),
    }


def _rnn_from_tf1(parts: Parts, settings: Settings) -> dict[str, Value]:
    return _unstacked(parts["kernel"], settings["units"])


def _rnn_to_tf1(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel = joined([parts["kernel"], parts["recurrent_kernel"]], axis=0)
    return {"kernel": kernel, **one_bias(parts, settings)}


def _forget_bias(bias: Value, settings: Settings) -> Array:
    """The constant that a TF1 cell adds to its forget gate without storing it, as a bias."""
    return np.repeat([0, settings.get("forget_bias", 1), 0, 0], math.prod(bias.shape) // 4)


def _lstm_from_tf1(parts: Parts, settings: Settings) -> dict[str, Value]:
    if settings.get("normalizes_gates"):
        return _refused(parts, "the source's LSTM normalizes its gates, and this one does not")
    state = (parts["projection"].shape or (settings["units"],))[-1]
    kernels = _unstacked(parts["kernel"].with_rank(2).reordered(_LSTM_IN_TF1), state)
    bias = parts["bias"].reordered(_LSTM_IN_TF1)
    return {**kernels, "bias": bias.shifted(_forget_bias(bias, settings))}


def _lstm_to_tf1(parts: Parts, settings: Settings) -> dict[str, Value]:
    made = _rnn_to_tf1(parts, settings)
    made["bias"] = made["bias"].shifted(-_forget_bias(made["bias"], settings))
    return {part: value.reordered(_LSTM_IN_TF1) for part, value in made.items()}


def _gru_from_tf1(parts: Parts, settings: Settings) -> dict[str, Value]:
    """Converts a TF1 GRU, whose gates are in the order reset, update.

    The cuDNN-compatible cell has the candidate in two halves.
    """
    kernel, bias = (parts[f"gates_{part}"].reordered((1, 0)) for part in _TF1)
    halves = [parts["candidateinput_kernel"], parts["candidatehidden_kernel"]]
    candidate = parts["candidate_kernel"] or joined(halves, axis=0)
    return {
        **_unstacked(joined([kernel, candidate]), settings["units"]),
        "bias": joined([bias, parts["candidate_bias"] or parts["candidateinput_bias"]]),
        "recurrent_bias": joined([bias.second_bias(), parts["candidatehidden_bias"]]),
    }


def _keras1(kind: str, gates: str) -> Conversion:
    """The conversion from Keras 1, which kept each gate's tensors apart."""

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
    Conversion(
        "lstm",
        ("tf",),
        _KERAS_LSTM,
        _from_cudnn,
        partial(_of_plain_lstm, one_bias),
        _has_two_kernels,
    ),
    Conversion("lstm", ("tf",), _TF1_LSTM, _lstm_from_tf1, partial(_of_plain_lstm, _lstm_to_tf1)),
    _keras1("lstm", "ifco"),
    Conversion("lstm", ("torch",), TORCH_LSTM, _transposed, partial(_of_plain_lstm, _to_torch)),
    Conversion("gru", ("tf",), _KERAS, _gru_from_keras, _gru_to_keras, _has_two_kernels),
    Conversion("gru", ("tf",), _TF1_GRU, _gru_from_tf1),
    _keras1("gru", "zrh"),
    Conversion("gru", ("torch",), _TORCH, _gru_from_torch, _gru_to_torch),
    Conversion("rnn", ("tf",), _KERAS, from_neutral=one_bias, fits=_has_two_kernels),
    Conversion("rnn", ("tf",), _TF1, _rnn_from_tf1, _rnn_to_tf1),
    Conversion("rnn", ("torch",), _TORCH, _transposed, _to_torch),
)

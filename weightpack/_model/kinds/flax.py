"""What Flax holds in a way of its own. Its other layers are as in TensorFlow.

A recurrent cell is made of dense layers, whose parts go by words such as `ii_kernel`.
"""

from dataclasses import replace

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError, warn
from weightpack._model.kinds.conversion import BIAS, KERNEL, Conversion, Parts
from weightpack._model.kinds.recurrent import one_bias
from weightpack._model.layers import Settings
from weightpack._model.values import Value, derived, joined

_GRU_IN_NNX = (1, 0, 2)
_RESET_BEFORE = (
    "the source's GRU has reset_after=False, and Flax applies the reset gate after the recurrent "
    "kernel, so no weights give the same outputs"
)


def _turned(kernel: Value) -> Value:
    """Mirrors a transposed convolution's kernel and swaps its channels.

    By default, Flax neither mirrors a transposed convolution's kernel nor swaps its channels.
    """
    return kernel.moved(lambda a: np.flip(a, tuple(range(a.ndim - 2))).swapaxes(-1, -2))


def _from_transposed(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel, bias = parts["kernel"], parts["bias"]
    if "transpose_kernel" in settings or len(kernel.shape) < 3:
        return _to_transposed(parts, settings) if len(kernel.shape) > 2 else {}
    # With no bias to tell, a wrong choice shows as a shape that does not fit.
    is_neutral = kernel.shape[-2] != kernel.shape[-1] and kernel.shape[-2:-1] == bias.shape
    return {} if is_neutral else _to_transposed(parts, settings)


def _to_transposed(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel = parts["kernel"]
    if "transpose_kernel" not in settings and len(set(kernel.shape[-2:])) == 1:
        warn(
            f"Nothing says whether the Flax ConvTranspose for {kernel.sources[0]!r} has "
            "transpose_kernel=True. It is taken as False, the default. If not, give a transform."
        )
    return {} if settings.get("transpose_kernel") else {"kernel": _turned(kernel)}


def _gates(parts: Parts, pattern: str, gates: str) -> Value:
    return joined([parts[pattern.format(gate)] for gate in gates])


def _apart(value: Value, pattern: str, gates: str) -> dict[str, Value]:
    return dict(zip(map(pattern.format, gates), value.split(len(gates)), strict=True))


def _kernels(parts: Parts, gates: str) -> dict[str, Value]:
    return {
        "kernel": _gates(parts, "i{}_kernel", gates),
        "recurrent_kernel": _gates(parts, "h{}_kernel", gates),
    }


def _kernels_apart(parts: Parts, gates: str) -> dict[str, Value]:
    recurrent = _apart(parts["recurrent_kernel"], "h{}_kernel", gates)
    return _apart(parts["kernel"], "i{}_kernel", gates) | recurrent


def _from_lstm(parts: Parts, settings: Settings) -> dict[str, Value]:
    return _kernels(parts, "ifgo") | {"bias": _gates(parts, "h{}_bias", "ifgo")}


def _to_lstm(parts: Parts, settings: Settings) -> dict[str, Value]:
    bias = one_bias(parts, settings)["bias"]
    return _kernels_apart(parts, "ifgo") | _apart(bias, "h{}_bias", "ifgo")


def _from_gru(parts: Parts, settings: Settings) -> dict[str, Value]:
    second = [parts["iz_bias"].second_bias(), parts["ir_bias"].second_bias(), parts["hn_bias"]]
    biases = {"bias": _gates(parts, "i{}_bias", "zrn"), "recurrent_bias": joined(second)}
    return _kernels(parts, "zrn") | biases


def _gru_biases(parts: Parts) -> tuple[list[Value], Value]:
    """The three gates' biases, and the new gate's recurrent bias, which must stay apart."""
    if parts["bias"] and not parts["recurrent_bias"]:
        return [parts["bias"].refused(_RESET_BEFORE)] * 3, parts["bias"].refused(_RESET_BEFORE)
    first, second = parts["bias"].split(3), parts["recurrent_bias"].split(3)
    return [first[0].plus(second[0]), first[1].plus(second[1]), first[2]], second[2]


def _to_gru(parts: Parts, settings: Settings) -> dict[str, Value]:
    (update, reset, new), inner = _gru_biases(parts)
    biases = {"iz_bias": update, "ir_bias": reset, "in_bias": new, "hn_bias": inner}
    return _kernels_apart(parts, "zrn") | biases


def _from_fused_gru(parts: Parts, settings: Settings) -> dict[str, Value]:
    ordered = {part: parts[part].reordered(_GRU_IN_NNX) for part in _FUSED}
    return ordered | {"recurrent_bias": ordered["bias"].second_bias()}


def _to_fused_gru(parts: Parts, settings: Settings) -> dict[str, Value]:
    (update, reset, new), inner = _gru_biases(parts)

    def alone(bias: Array, second: Array) -> Array:
        if second.any():
            raise UnsupportedError(
                f"{inner.sources[0]!r} has a recurrent bias for the new gate, and nnx.GRUCell has "
                "none, so no weights give the same outputs. Use linen's GRUCell."
            )
        return bias

    checked = replace(derived(alone, [new, inner], new.shape), slots_from=new)
    kernels = {part: parts[part].reordered(_GRU_IN_NNX) for part in ("kernel", "recurrent_kernel")}
    return kernels | {"bias": joined([reset, update, checked])}


def _by_gate(gates: str) -> dict[str, str]:
    words = (
        f"{side}{gate}_{part}" for side in "ih" for gate in gates for part in ("kernel", "bias")
    )
    return {word: word for word in words}


_FUSED = {
    "kernel": "dense_i_kernel i_kernel",
    "recurrent_kernel": "dense_h_kernel h_kernel",
    "bias": "dense_i_bias dense_h_bias i_bias",
}
_CONVOLUTION = {"kernel": KERNEL, "bias": BIAS}

CONVERSIONS = (
    Conversion("transposed_convolution", ("flax",), _CONVOLUTION, _from_transposed, _to_transposed),
    Conversion("lstm", ("flax",), _by_gate("ifgo"), _from_lstm, _to_lstm),
    Conversion("lstm", ("flax",), _FUSED, from_neutral=one_bias),
    Conversion("gru", ("flax",), _by_gate("zrn"), _from_gru, _to_gru),
    Conversion("gru", ("flax",), _FUSED, _from_fused_gru, _to_fused_gru),
    Conversion("rnn", ("flax",), _FUSED, from_neutral=one_bias),
)

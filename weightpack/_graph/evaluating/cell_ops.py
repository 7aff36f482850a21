"""TensorFlow's own ops for LSTMs and GRUs, which give each of their gates as an output."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.activations import ACTIVATIONS
from weightpack._graph.evaluating.movement import bounded

_sigmoid = ACTIVATIONS["sigmoid"]


def _lstm_step(
    x: Array,
    c: Array,
    h: Array,
    kernel: Array,
    input_peephole: Array,
    forget_peephole: Array,
    output_peephole: Array,
    bias: Array,
    order: str = "icfo",
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Array]:
    gates = dict(zip(order, np.split(np.hstack([x, h]) @ kernel + bias, 4, 1), strict=True))

    def gate(name: str, peephole: Array, c: Array, shift: float = 0.0) -> Any:
        return _sigmoid(gates[name] + shift + (peephole * c if use_peephole else 0))

    i, f = gate("i", input_peephole, c), gate("f", forget_peephole, c, forget_bias)
    candidate = np.tanh(gates["c"])
    c = candidate * i + c * f
    if cell_clip > 0:
        c = np.clip(c, -cell_clip, cell_clip)
    o, squashed = gate("o", output_peephole, c), np.tanh(c)
    return [i, c, f, o, candidate, squashed, squashed * o]


def _block_lstm(order: str, usual_forget_bias: float, usual_clip: float) -> Callable[..., Any]:
    def row(
        count: Array,
        x: Array,
        c: Array,
        h: Array,
        *weights: Any,
        forget_bias: float = usual_forget_bias,
        cell_clip: float = usual_clip,
        use_peephole: bool = False,
    ) -> list[Array]:
        """Steps after the first `count` give zeros."""
        settings = {"forget_bias": forget_bias, "cell_clip": cell_clip}
        step: Callable[..., list[Array]] = _lstm_step
        outputs = np.zeros((7, *bounded([len(x), *h.shape])), x.dtype)
        for time in range(count.item()):
            made = step(x[time], c, h, *weights, order, use_peephole=use_peephole, **settings)
            outputs[:, time], c, h = made, made[1], made[6]
        return list(outputs)

    return row


def _gru_step(
    x: Array, h: Array, gate_kernel: Array, kernel: Array, gate_bias: Array, bias: Array
) -> list[Array]:
    reset, update = np.split(_sigmoid(np.hstack([x, h]) @ gate_kernel + gate_bias), 2, 1)
    candidate = np.tanh(np.hstack([x, h * reset]) @ kernel + bias)
    return [reset, update, candidate, update * h + (1 - update) * candidate]


ROWS: dict[str, Callable[..., Any]] = {
    "LSTMBlockCell": _lstm_step,
    "BlockLSTM": _block_lstm("icfo", 1.0, 3.0),
    "BlockLSTMV2": _block_lstm("ifco", 0.0, 0.0),
    "GRUBlockCell": _gru_step,
}

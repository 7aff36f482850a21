"""LSTMs, GRUs and plain recurrent layers, from the parts of any of TensorFlow's and Keras's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._graph.activations import ACTIVATIONS
from weightpack._model.kinds import conversion_of
from weightpack._model.values import Value

PEEPHOLES = {
    "input_peephole": ("w_i_diag", "input_gate_peephole_weights"),
    "forget_peephole": ("w_f_diag", "forget_gate_peephole_weights"),
    "output_peephole": ("w_o_diag", "output_gate_peephole_weights"),
}
"""What TF1 and Keras call each."""

_Function = Callable[[Array], Array]


def neutral_parts(shapes: Mapping[str, Shape], settings: Mapping[str, Any]) -> dict[str, Value]:
    """The parts of a `Recurrent` op with these attributes, in the neutral layout.

    `shapes` has the op's own parts by role, and those roles are the values' sources. The forget
    bias is in the neutral bias, and peepholes go by the keys of `PEEPHOLES`.
    """
    given = {role: Value(shape, role) for role, shape in shapes.items()}
    conversion = conversion_of(settings["cell"], "tf", given)
    if conversion is None:
        raise ValueError(f"no {settings['cell']} has the parts {sorted(shapes)}")
    parts = conversion.parts(given)
    made = {**parts, **conversion.to_neutral(parts, settings)}
    known = ("kernel", "recurrent_kernel", "bias", "recurrent_bias", "projection")
    neutral = {part: made[part] for part in known if made.get(part)}
    neutral |= {part: given[w] for part, words in PEEPHOLES.items() for w in words if w in given}
    if problem := next((value.problem for value in neutral.values() if value.problem), None):
        raise ValueError(problem)
    if unused := set(shapes).difference(*(value.sources for value in neutral.values())):
        raise ValueError(f"its parts {sorted(unused)} don't go with the others")
    return neutral


class _Cell:
    """Each step takes the input's share of the gates and the state, and gives the next state."""

    def __init__(
        self,
        parts: Mapping[str, Array],
        activation: _Function,
        gate: _Function,
        reset_after: bool,
        cell_clip: float | None,
    ) -> None:
        self._parts, self._activation, self._gate = parts, activation, gate
        self._reset_after, self._cell_clip = reset_after or "recurrent_bias" in parts, cell_clip

    def _from_state(self, h: Array) -> Array:
        return np.asarray(
            h @ self._parts["recurrent_kernel"] + self._parts.get("recurrent_bias", 0)
        )

    def _peeping(self, gate: Array, peephole: str, c: Array) -> Array:
        return self._gate(gate + self._parts[peephole] * c if peephole in self._parts else gate)

    def rnn(self, from_input: Array, h: Array, c: Array) -> tuple[Array, Array]:
        return self._activation(from_input + self._from_state(h)), c

    def lstm(self, from_input: Array, h: Array, c: Array) -> tuple[Array, Array]:
        i, f, g, o = np.split(from_input + self._from_state(h), 4, -1)
        i, f = self._peeping(i, "input_peephole", c), self._peeping(f, "forget_peephole", c)
        c = f * c + i * self._activation(g)
        if self._cell_clip:
            c = np.clip(c, -self._cell_clip, self._cell_clip)
        h = self._peeping(o, "output_peephole", c) * self._activation(c)
        return h @ self._parts["projection"] if "projection" in self._parts else h, c

    def gru(self, from_input: Array, h: Array, c: Array) -> tuple[Array, Array]:
        kernel, new = self._parts["recurrent_kernel"], 2 * h.shape[-1]
        from_state = self._from_state(h) if self._reset_after else h @ kernel[:, :new]
        update, reset = np.split(self._gate(from_input[:, :new] + from_state[:, :new]), 2, -1)
        past = reset * from_state[:, new:] if self._reset_after else (reset * h) @ kernel[:, new:]
        return update * h + (1 - update) * self._activation(from_input[:, new:] + past), c


def _recurrent(
    x: Array,
    mask: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    *,
    cell: str,
    units: int,
    activation: str = "tanh",
    recurrent_activation: str = "sigmoid",
    forget_bias: float = 1.0,
    reset_after: bool = False,
    cell_clip: float | None = None,
    go_backwards: bool = False,
    zero_output_for_mask: bool = False,
    dropout: float = 0,
    recurrent_dropout: float = 0,
    **given: Array,
) -> list[Array]:
    """A step that is masked, or past its length, keeps the state.

    Its output is zero past a length or with `zero_output_for_mask`, and else the one before it.
    """
    settings = {"cell": cell, "units": units, "forget_bias": forget_bias}
    values = neutral_parts({role: part.shape for role, part in given.items()}, settings)
    parts = {part: value.compute(given.__getitem__) for part, value in values.items()}
    functions = ACTIVATIONS[activation], ACTIVATIONS[recurrent_activation or "sigmoid"]
    step = getattr(_Cell(parts, *functions, reset_after, cell_clip), cell)

    batch, steps, inputs = x.shape
    from_inputs = x.reshape(-1, inputs) @ parts["kernel"] + parts.get("bias", 0)
    from_inputs = from_inputs.reshape(batch, steps, from_inputs.shape[-1])
    if mask is not None:
        mask = mask.astype(bool).reshape(batch, steps)
    if lengths is not None:
        mask = (np.arange(steps) < lengths.reshape(batch, 1)) & (True if mask is None else mask)
    output = np.zeros((batch, len(parts["recurrent_kernel"])), from_inputs.dtype)
    outputs = np.empty((batch, steps, output.shape[1]), output.dtype)
    h = output if initial_h is None else initial_h
    c = np.zeros((batch, units), output.dtype) if initial_c is None else initial_c
    for done, time in enumerate(range(steps)[:: -1 if go_backwards else 1]):
        new_h, new_c = step(from_inputs[:, time], h, c)
        if mask is None:
            output, h, c = new_h, new_h, new_c
        else:
            counts = mask[:, time, None]
            output = np.where(
                counts, new_h, 0 if zero_output_for_mask or lengths is not None else output
            )
            h, c = np.where(counts, new_h, h), np.where(counts, new_c, c)
        outputs[:, done] = output
    return [outputs, h, c]


ROWS: dict[str, Callable[..., Any]] = {"Recurrent": _recurrent}

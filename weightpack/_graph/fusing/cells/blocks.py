"""BlockLSTM, TensorFlow's own op for an LSTM over a sequence that has time first."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from weightpack._graph.evaluating import MISFITS
from weightpack._graph.fusing.cells import sequences
from weightpack._graph.fusing.cells.sequences import apply, swapped
from weightpack._graph.fusing.cells.steps import Step, block_lstm
from weightpack._graph.ops import Edge, Op, number_of
from weightpack._graph.shapes import Shapes

TYPES = ("BlockLSTM", "BlockLSTMV2")
_EACH_C, _EACH_H = 1, 6


def fused(ops: Sequence[Op], shapes: Callable[[], Shapes]) -> dict[Edge, Edge]:
    """What stands for each one's outputs and last state. Other uses of c keep the op itself."""
    found: dict[Edge, Edge] = {}
    last: dict[Edge, Edge] = {}
    for op in ops:
        with suppress(*MISFITS):
            if op.type in TYPES:
                layer = _layer(op, shapes())
                found[op[_EACH_H]] = swapped(layer[0])
                if "lengths" not in layer.roles:
                    last |= {op[_EACH_H]: layer[1], op[_EACH_C]: layer[2]}
            elif (row := sequences.picked(op[0])) and row[0] in last and row[1] == -1:
                found[op[0]] = last[row[0]]
    return found


def _layer(op: Op, shapes: Shapes) -> Op:
    count, x, c, h, *weights = op.inputs
    settings, parts = block_lstm(op, weights)
    if op.type == "BlockLSTMV2":  # it has TF1's one kernel, with the gates in Keras's order
        kernel, cut = parts["kernel"], [-settings["units"]]
        parts["kernel"] = apply("StridedSlice", kernel, [0], cut, [1])
        parts["recurrent_kernel"] = apply("StridedSlice", kernel, cut, [0], [1], end_mask=1)
    count = count.op.inputs[0] if count.op.type == "Cast" else count
    steps, masks = (shapes.of(x) or (None,))[0], {}
    if sequences.measured(count) != x and (steps is None or number_of(count) != steps):
        batch = apply("Slice", apply("Shape", x), [1], [1])
        masks["lengths"] = apply("Fill", batch, op.inputs[0])
    step = Step(settings, parts, x, (h, c), (op[_EACH_H], op[_EACH_C]))
    return sequences.run(step, swapped(x), step.state, masks, go_backwards=False)

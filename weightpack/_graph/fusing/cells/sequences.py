"""Small ops that arrange sequences around a `Recurrent` op, and the pairs of them that cancel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from weightpack._graph.fusing.cells.steps import Step
from weightpack._graph.ops import Edge, Op, compound, constant, number_of, value_of

_SWAP = [1, 0, 2]
_REVERSALS = ("ReverseV2", "ReverseSequence")


def apply(type: str, x: Edge, *others: Any, **attributes: Any) -> Edge:
    """An op of TensorFlow's. Inputs that are not edges are integer constants."""
    edges = [e if isinstance(e, Edge) else constant(np.array(e, np.int32)) for e in others]
    return Op(type, f"{x.op.name}/{type}", [x, *edges], attributes)[0]


def swapped(sequence: Edge) -> Edge:
    """Time first for batch first, and the other way round."""
    return apply("Transpose", sequence, _SWAP)


def flipped(sequence: Edge, lengths: Edge | None = None) -> Edge:
    if lengths:
        return apply("ReverseSequence", sequence, lengths, seq_dim=1, batch_dim=0)
    return apply("ReverseV2", sequence, [1])


def first_steps(sequence: Edge, count: int) -> Edge:
    return apply("StridedSlice", sequence, [0, 0], [0, count], [1, 1], begin_mask=3, end_mask=1)


def steps_kept(op: Op) -> int | None:
    """The count, if the op is what `first_steps` makes."""
    if op.type != "StridedSlice" or op.attributes != {"begin_mask": 3, "end_mask": 1}:
        return None
    end, strides = map(listed, op.inputs[2:])
    return end[1] if end and strides == [1, 1] else None


def listed(edge: Edge) -> Any:
    return None if (value := value_of(edge)) is None or value.size > 4 else value.tolist()


def is_zeros(edge: Edge) -> bool:
    value = value_of(edge.op.inputs[1] if edge.op.type == "Fill" else edge)
    return edge.op.type == "ZerosLike" or (value is not None and not value.any())


def run(step: Step, x: Edge, initial: Sequence[Edge], masks: dict[str, Edge], **more: bool) -> Op:
    """The step's cell over all of x."""
    state = zip(("initial_h", "initial_c"), initial, strict=False)
    inputs = {"x": x, **step.parts, **masks, **{r: e for r, e in state if not is_zeros(e)}}
    return compound("Recurrent", step.new_state[0].op.name, inputs, **step.settings, **more)


def picked(edge: Edge) -> tuple[Edge, int] | None:
    """The tensor and the index, if the edge is `tensor[index]`."""
    op = edge.op
    if op.type != "StridedSlice" or op.attributes.get("shrink_axis_mask") != 1:
        return None
    index = number_of(op.inputs[1])
    others = (value for key, value in op.attributes.items() if key.endswith("_mask"))
    return (op.inputs[0], index) if index is not None and sum(others) == 1 else None


def measured(edge: Edge) -> Edge | None:
    """The tensor whose first size this is."""
    shape, index = picked(edge) or (edge, None)
    return shape.op.inputs[0] if index == 0 and shape.op.type == "Shape" else None


def unreversed(sequence: Edge) -> Edge:
    return sequence.op.inputs[0] if sequence.op.type in _REVERSALS else sequence


def is_swap(op: Op) -> bool:
    return op.type == "Transpose" and listed(op.inputs[1]) == _SWAP


def is_every_index(indices: Edge, array: Edge, value: Edge | None = None) -> bool:
    """Whether they count through all of a TensorArray, or of the value that is put in it."""
    size = array.op.inputs[0]
    if (known := value_of(indices)) is not None:
        return known.shape == (number_of(size),) and bool((known == np.arange(known.size)).all())
    if indices.op.type != "Range" or [*map(number_of, indices.op.inputs[::2])] != [0, 1]:
        return False
    end = indices.op.inputs[1]
    is_size = end.op.type.startswith("TensorArraySize") and end.op.inputs[0] == array
    return end == size or is_size or (value is not None and measured(end) == value)


def listed_tensor(items: Edge) -> Edge | None:
    """The tensor whose rows a TensorList holds, or a TensorArray with this flow."""
    if items.op.type == "TensorListFromTensor":
        return items.op.inputs[0]
    if not items.op.type.startswith("TensorArrayScatter"):
        return None
    array, indices, value, _ = items.op.inputs
    return value if is_every_index(indices, array, value) else None


def cancelled(op: Op) -> Edge | None:
    """What the op comes to, if it undoes the one before it."""
    if op.type == "TensorListStack":
        return listed_tensor(op.inputs[0])
    if op.type.startswith("TensorArrayGather"):
        array, indices, flow = op.inputs
        return listed_tensor(flow) if is_every_index(indices, array) else None
    before = op.inputs[0].op
    if is_swap(op) and is_swap(before):
        return before.inputs[0]
    if is_swap(op) and (axes := _reversed_axes(before)) and max(axes) < 2:
        inner = swapped(before.inputs[0])
        made = flipped(cancelled(inner.op) or inner, before.inputs[1] if axes[1:] else None)
        return (cancelled(made.op) or made) if axes[0] == 0 else None
    if (
        op.type == before.type
        and _reversed_axes(op)
        and _reversed_axes(op) == _reversed_axes(before)
    ):
        is_same = op.type == "ReverseV2" or op.inputs[1] == before.inputs[1]
        return before.inputs[0] if is_same else None
    if before.type == "ExpandDims":
        axis = number_of(before.inputs[1])
        is_squeezed = op.type == "Squeeze" and list(op.attributes["squeeze_dims"]) == [axis]
        is_picked = axis == 0 and (picked(op[0]) or (op[0], None))[1] in (0, -1)
        return before.inputs[0] if is_squeezed or is_picked else None
    return None


def _reversed_axes(op: Op) -> tuple[int, ...]:
    """The axis that an op reverses, and if it does so up to lengths, the batch's."""
    if op.type == "ReverseSequence":
        axes = op.attributes["seq_dim"], op.attributes.get("batch_dim", 0)
        return axes if sorted(axes) == [0, 1] else ()
    axis = number_of(op.inputs[1]) if op.type == "ReverseV2" else None
    return (axis,) if axis in (0, 1) else ()


def is_reversed(time_first: Edge, lengths: Edge | None) -> bool:
    """Whether a layer reverses its input, as Keras's and the backward half of TF1's pair do."""
    is_swapped = is_swap(time_first.op)
    op = time_first.op.inputs[0].op if is_swapped else time_first.op
    if _reversed_axes(op)[:1] != (int(is_swapped),) or (is_swapped and "bw/" not in op.name):
        return False
    return (op.type == "ReverseSequence") == (lengths is not None)

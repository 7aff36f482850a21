"""Ops that give the same elements another shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from weightpack._core.dtypes import Shape
from weightpack._graph.ops import Edge, Op
from weightpack._port.rules import sizes
from weightpack._port.steps import Setting, placeholders
from weightpack._port.writer import (
    Inexpressible,
    Tensor,
    Writer,
    axes_text,
    channels_first,
    in_place,
    without,
)

_RESHAPES = ("Reshape", "ReshapeEach", "ExpandDims", "Squeeze")

_Axis = tuple[int, ...]
"""The size of an axis in each trial."""


def _axes_of(shapes: Sequence[Shape]) -> list[_Axis]:
    return list(zip(*shapes, strict=True))


def _merged(axes: Sequence[_Axis]) -> _Axis:
    return tuple(map(math.prod, zip(*axes, strict=True)))


def _is_told_by_data(writer: Writer, op: Op) -> bool:
    return any(isinstance(writer.held.get(edge), Tensor) for edge in op.inputs[1:])


def _reshape(writer: Writer, op: Op) -> Tensor:
    if _is_told_by_data(writer, op):
        raise Inexpressible("to a shape that depends on the data")
    source = op.inputs[0]
    while source.op.type in _RESHAPES and writer.uses[source] == 1:
        if _is_told_by_data(writer, source.op):
            break
        source = source.op.inputs[0]
    old, new = (_axes_of(writer.trials.sizes(edge)) for edge in (source, op[0]))
    if [axis for axis in old if set(axis) != {1}] == [axis for axis in new if set(axis) != {1}]:
        return _with_other_unit_axes(writer, writer.tensor(source), old, new)
    var, order = writer.turned(source, in_place(len(old))), in_place(len(new))
    fewer, more = sorted((old, new), key=len)
    span = len(more) - len(fewer) + 1
    for start in reversed(range(len(fewer) * (span > 1))):
        if [*more[:start], _merged(more[start : start + span]), *more[start + span :]] != fewer:
            continue
        parts = tuple(-1 if size is None else size for size in writer.shape(op[0])[start:][:span])
        if more is old:
            ends = f"{start}" if start + span == len(old) else f"{start}, {start + span - 1}"
            if start or old[0] != (1,) * len(old[0]) or len(old) == 2:
                return Tensor(writer.emit(f"$0.flatten({ends})", var), order)
        elif parts.count(-1) < 2 and start:
            at = -1 if start == len(old) - 1 else start
            return Tensor(
                writer.emit(f"$0.unflatten({at}, $1)", var, Setting("shape", parts)), order
            )
    shape = _shape(writer, op, keeps_batch=old[:1] == new[:1])
    places = placeholders(len(shape), 1)
    return Tensor(writer.emit(f"$0.reshape({places or '()'})", var, *shape), order)


def _shape(writer: Writer, op: Op, keeps_batch: bool) -> list[Any]:
    shape: list[Any] = list(writer.shape(op[0]))
    if shape.count(None) > 1:
        if op.type == "Reshape":
            stated = writer.numbers(op.inputs[1])
        elif op.type == "ReshapeEach":
            stated = [sizes.measured(writer, op.inputs[0])[0], *op.attributes["shape"]]
        else:
            free = (s for s in sizes.measured(writer, op.inputs[0]) if not isinstance(s, int))
            stated = [size or next(free) for size in shape]
        shape = [told if size is None else size for size, told in zip(shape, stated, strict=True)]
    elif keeps_batch and None not in shape:
        shape[0] = None
    return [
        -1 if size is None else Setting("size", size) if type(size) is int and size > 0 else size
        for size in shape
    ]


def _with_other_unit_axes(writer: Writer, x: Tensor, old: list[_Axis], new: list[_Axis]) -> Tensor:
    """Axes of length 1 come and go, and the others stay in the order that they have."""
    kept: dict[int, int] = {}
    position = 0
    for axis, size in enumerate(old):
        while set(size) != {1} and new[position] != size:
            position += 1
        if new[position : position + 1] == [size]:
            kept[axis], position = position, position + 1
    var, gone = x.var, [at for at, axis in enumerate(x.order) if axis not in kept]
    if gone:
        var = writer.emit(f"$0.squeeze({axes_text(gone)})", var)
    order = [kept[axis] for axis in x.order if axis in kept]
    is_image = len(new) > 3 or order != sorted(order)
    for choice in ([channels_first(len(new))] if is_image else []) + [in_place(len(new))]:
        if [axis for axis in choice if axis in order] == order:
            break
    else:
        choice = (*order, *(axis for axis in range(len(new)) if axis not in order))
    added = [at for at, axis in enumerate(choice) if axis not in order]
    if len(added) > 1:
        index = ", ".join("None" if at in added else ":" for at in range(added[-1] + 1))
        var = writer.emit(f"$0[{index}]", var)
    elif added:
        var = writer.emit(f"$0.unsqueeze({added[0]})", var)
    return Tensor(var, choice)


def _transpose(writer: Writer, op: Op) -> Tensor:
    (var, order), axes = writer.tensor(op.inputs[0]), writer.constant(op.inputs[1])
    return Tensor(var, tuple([axis % len(axes) for axis in axes].index(each) for each in order))


def _unpack(writer: Writer, op: Op) -> list[Tensor]:
    x: Edge = op.inputs[0]
    (var, order), axis = writer.tensor(x), op.attributes.get("axis", 0) % writer.rank(x)
    count = writer.trials.sizes(x)[0][axis]
    at = order.index(axis)
    if 2 * sum(bool(writer.uses[op[port]]) for port in range(count)) < count:
        made = [writer.emit(f"$0[{':, ' * at}{port}]", var) for port in range(count)]
    else:
        made = writer.step(f"$0.{'unbind' if count > 1 else 'squeeze'}({at})", var, count=count)
    return [Tensor(each, without(order, [axis])) for each in made]


def _blocks(writer: Writer, op: Op) -> Tensor:
    """PyTorch has a block's pixels innermost among the channels, and TensorFlow outermost."""
    is_last, is_up = op.attributes.get("data_format", "NHWC") == "NHWC", op.type == "DepthToSpace"
    order = channels_first(4) if is_last else in_place(4)
    names = (
        ("F.pixel_shuffle", "depth_to_space") if is_up else ("F.pixel_unshuffle", "space_to_depth")
    )
    function = names[writer.shape(op[0] if is_up else op.inputs[0])[order[1]] != 1]
    block = Setting("block", op.attributes["block_size"])
    return Tensor(
        writer.emit(f"{function}($0, $1)", writer.turned(op.inputs[0], order), block), order
    )


def _batches(writer: Writer, op: Op) -> Tensor:
    """What is left of a dilated convolution whose padding is computed from a free size."""
    rank, blocks = writer.rank(op[0]), tuple(writer.constant(op.inputs[1]))
    order, amounts = channels_first(rank), writer.numbers(op.inputs[2])
    if len(blocks) != rank - 2:
        raise Inexpressible("of only some axes")
    function = "space_to_batch" if op.type == "SpaceToBatchND" else "batch_to_space"
    places = placeholders(len(amounts), 2)
    given = writer.turned(op.inputs[0], order), Setting("dilation", blocks), *amounts
    return Tensor(writer.emit(f"{function}($0, $1, ({places}))", *given), order)


def _patches(writer: Writer, op: Op) -> Tensor:
    """Each patch becomes a pixel, with its rows outermost and its channels innermost."""
    size, strides, rates = (tuple(op.attributes[n][1:3]) for n in ("ksizes", "strides", "rates"))
    if rates != (1, 1):
        raise Inexpressible("with gaps")
    var = writer.turned(op.inputs[0], channels_first(4))
    window = Setting("patch", size), Setting("strides", strides)
    if op.attributes["padding"] == "SAME":
        var = writer.emit("pad_same($0, $1, $2)", var, *window)
    return Tensor(writer.emit("patches_of($0, $1, $2)", var, *window), in_place(4))


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    "Transpose": _transpose,
    "ExtractImagePatches": _patches,
    "SpaceToBatchND": _batches,
    "BatchToSpaceND": _batches,
    "Unpack": _unpack,
    "DepthToSpace": _blocks,
    "SpaceToDepth": _blocks,
}

"""Finds the layers next to a flatten, whose rows depend on where the channels were."""

import math
from collections.abc import Sequence
from typing import Any

from weightpack._graph.evaluating.arithmetic import ELEMENTWISE
from weightpack._graph.ops import Edge, Op, value_of
from weightpack._graph.shapes import Shapes

_RESHAPES = ("Reshape", "ReshapeEach")
_PER_FEATURE = ("BatchNorm", "LayerNorm", "PRelu")
_KEEPING_AXES = frozenset(
    (*ELEMENTWISE, *_PER_FEATURE, "GroupNorm", "Pool", "BiasAdd", "LRN", "ConcatV2", "Pad", "Slice")
) | {"StridedSlice", "ResizeBilinear", "ResizeNearestNeighbor", "DepthToSpace", "SpaceToDepth"}


def settings(ops: Sequence[Op], shapes: Shapes) -> dict[Op, dict[str, Any]]:
    return _behind_flattens(ops, shapes) | _before_images(ops, shapes)


def _order(channel_axis: int, shape: Sequence[int | None] | None, key: str) -> dict[str, Any]:
    """The settings for an image of this shape. None are needed if every order is the same."""
    order = {1: "channels_first", -1: "channels_last"}.get(channel_axis, "other")
    if shape is None:
        return {key: order}
    space = [
        size or 2 for axis, size in enumerate(shape) if axis not in (0, channel_axis % len(shape))
    ]
    is_moot = shape[channel_axis] == 1 or math.prod(space) == 1
    return {} if is_moot else {key: order, f"{key}_shape": tuple(shape[1:])}


def _behind_flattens(ops: Sequence[Op], shapes: Shapes) -> dict[Op, dict[str, Any]]:
    channels: dict[Op, int] = {}  # for an image, the axis that has them. 0 if we lost track.
    flat: dict[Op, dict[str, Any]] = {}
    found = {}
    for op in ops:
        image = next((edge for edge in op.inputs if edge.op in channels), None)
        rows = next((flat[edge.op] for edge in op.inputs if edge.op in flat), None)
        if op.type in ("Convolution", "TransposedConvolution"):
            channels[op] = 1 if op.attributes["channels_first"] else -1
        elif image and op.type in _KEEPING_AXES:
            channels[op] = channels[image.op]
        elif image and op.type == "Transpose" and (order := value_of(op.inputs[1])) is not None:
            channels[op] = _moved(channels[image.op], order.tolist())
        elif image and op.type in _RESHAPES and image == op.inputs[0] and _rank(op, shapes) == 2:
            before, after = shapes.of(image), shapes.of(op[0])
            is_by_channel = (
                before and after and after[-1] == before[-1] and channels[image.op] == -1
            )
            if not is_by_channel and (own := _order(channels[image.op], before, "flatten")):
                flat[op] = own
        elif rows and op.type in ("Dense", *_PER_FEATURE, *ELEMENTWISE):
            found[op] = rows
            flat |= {} if op.type == "Dense" else {op: rows}
        elif rows and op.type == "ConcatV2":
            flat[op] = {"flatten": "other"}
    return found


def _moved(axis: int, order: list[int]) -> int:
    """Where a transpose puts the channels, if it keeps the order of the other axes."""
    old = axis % len(order)
    others = [each for each in order if each != old]
    new = order.index(old)
    return {1: 1, len(order) - 1: -1}.get(new, 0) if axis and others == sorted(others) else 0


def _rank(reshape: Op, shapes: Shapes) -> int | None:
    if reshape.type == "ReshapeEach":
        return len(reshape.attributes["shape"]) + 1
    sizes = shapes.of(reshape.inputs[1])
    return sizes[0] if sizes else None


def _before_images(ops: Sequence[Op], shapes: Shapes) -> dict[Op, dict[str, Any]]:
    found: dict[Op, dict[str, Any]] = {}
    for op in (op for op in ops if op.type in ("Convolution", "TransposedConvolution")):
        edge, axis = (
            _past(op.inputs[0], _KEEPING_AXES)[-1],
            1 if op.attributes["channels_first"] else -1,
        )
        if edge.op.type == "Transpose" and (order := value_of(edge.op.inputs[1])) is not None:
            undone = sorted(range(order.size), key=order.tolist().__getitem__)
            edge, axis = _past(edge.op.inputs[0], _KEEPING_AXES)[-1], _moved(axis, undone)
        if edge.op.type in _RESHAPES:
            *between, dense = _past(edge.op.inputs[0], {*ELEMENTWISE, *_PER_FEATURE})
            own = _order(axis, shapes.of(edge), "unflatten")
            if dense.op.type == "Dense" and own and len(shapes.of(dense) or (0, 0)) == 2:
                found |= {each.op: own for each in (*between, dense)}
    return found


def _past(edge: Edge, types: set[str] | frozenset[str], most: int = 16) -> list[Edge]:
    """The way back through ops of these types, up to the first of another."""
    way = [edge]
    while way[-1].op.type in types and way[-1].op.inputs and len(way) < most:
        way.append(way[-1].op.inputs[0])
    return way

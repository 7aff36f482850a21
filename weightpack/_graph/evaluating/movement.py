"""Ops that make, move or select elements, and do no arithmetic on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.dtypes import Array


def _sizes(sizes: Array | Sequence[int]) -> tuple[int, ...]:
    return tuple(int(size) for size in np.ravel(sizes))


def bounded(shape: Array | Sequence[int]) -> tuple[int, ...]:
    """The shape of an array that an op is about to make, if that is within the limit."""
    sizes = _sizes(shape)
    limits.check("The graph", "the size of a tensor in it", math.prod(sizes), limits.RUN_ELEMENTS)
    return sizes


def _strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return x[slices(begin, end, strides, *masks)]


def slices(begin: Array, end: Array, strides: Array, *masks: int) -> tuple[Any, ...]:
    """The index that a StridedSlice stands for. The masks are in the order of its attributes."""
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(
        zip(*map(_sizes, (begin, end, strides)), strict=True)
    ):
        from_start, to_end, is_ellipsis, is_new, is_single = (mask >> axis & 1 for mask in masks)
        cut = slice(None if from_start else start, None if to_end else stop, step)
        index.append(... if is_ellipsis else None if is_new else start if is_single else cut)
    return tuple(index)


def _slice(x: Array, begin: Array, size: Array) -> Array:
    spans = zip(_sizes(begin), _sizes(size), x.shape, strict=True)
    cuts = [slice(start, whole if count == -1 else start + count) for start, count, whole in spans]
    if any(
        not 0 <= cut.start <= cut.stop <= whole for cut, whole in zip(cuts, x.shape, strict=True)
    ):
        raise ValueError(f"the slice from {_sizes(begin)} of {_sizes(size)} is outside {x.shape}")
    return x[tuple(cuts)]


def _split_by_sizes(x: Array, sizes: Array, axis: Array, *, num_split: int = 0) -> list[Array]:
    rest = x.shape[axis.item()] - int(sizes[sizes >= 0].sum())
    if rest < 0 or (sizes < 0).sum() > 1 or (rest and sizes.min() >= 0):
        raise ValueError(f"it splits an axis into the sizes {_sizes(sizes)}")
    return np.split(x, np.cumsum(np.where(sizes < 0, rest, sizes))[:-1], axis.item())


def _pad(x: Array, paddings: Array, value: Any = 0, *, mode: str = "CONSTANT") -> Array:
    bounded(np.add(x.shape, paddings.sum(-1)))
    if mode != "CONSTANT":
        return np.pad(x, paddings, "reflect" if mode == "REFLECT" else "symmetric")
    return np.pad(x, paddings, constant_values=value) if x.ndim else x


def _tile(x: Array, multiples: Array) -> Array:
    bounded([size * count for size, count in zip(x.shape, _sizes(multiples), strict=True)])
    return np.tile(x, _sizes(multiples))


def _range(start: Array, limit: Array, delta: Array) -> Array:
    (count,) = bounded([max(0, math.ceil((limit.item() - start.item()) / delta.item()))])
    return np.asarray(start + np.arange(count, dtype=start.dtype) * delta)


def check_indices(indices: Array, count: int) -> None:
    """NumPy would count a negative one from the end."""
    if indices.size and (indices.min() < 0 or indices.max() >= count):
        found = indices.min() if indices.min() < 0 else indices.max()
        raise IndexError(f"the index {found} is not among the {count} that it has")


def gather(
    x: Array,
    indices: Array,
    axis: Any = None,
    *,
    batch_dims: int = 0,
    validate_indices: bool = True,
) -> Array:
    batch = batch_dims + indices.ndim * (batch_dims < 0)
    axis = batch if axis is None else axis.item() % x.ndim
    bounded([*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :]])
    check_indices(indices, x.shape[axis])
    if not batch:
        return np.asarray(np.take(x, indices, axis))
    rows = [np.take(x[at], indices[at], axis - batch) for at in np.ndindex(x.shape[:batch])]
    return np.stack(rows).reshape(x.shape[:batch] + rows[0].shape)


def valid_among(indices: Array, shape: Sequence[int], policy: str) -> Any:
    """Which rows of indices are inside the shape. Any other is an error, unless ignored."""
    if policy != "IGNORE":
        for axis in range(indices.shape[-1]):
            check_indices(indices[..., axis], shape[axis])
    return ((indices >= 0) & (indices < shape[: indices.shape[-1]])).all(-1)


def _gather_nd(x: Array, indices: Array, *, bad_indices_policy: str = "") -> Array:
    y = np.zeros(bounded([*indices.shape[:-1], *x.shape[indices.shape[-1] :]]), x.dtype)
    is_valid = valid_among(indices, x.shape, bad_indices_policy)
    y[is_valid] = x[tuple(indices[is_valid].T)]
    return y


def _joined(join: Callable[..., Array], items: Sequence[Array], axis: int) -> Array:
    bounded([sum(map(np.size, items))])
    return join(items, axis)


def _bitcast(x: Array, *, type: str) -> Array:
    """A wider type takes up the last axis, and a narrower one adds an axis."""
    dtype = dtypes.BY_NAME[type].numpy
    if dtype.itemsize > x.itemsize:
        return np.ascontiguousarray(x).view(dtype).squeeze(-1)
    return (x if dtype.itemsize == x.itemsize else x[..., None]).view(dtype)


def _one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int = -1) -> Array:
    bounded([*indices.shape, depth.item()])
    return np.moveaxis(np.where(indices[..., None] == np.arange(depth.item()), on, off), -1, axis)


def _reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    steps, ends = np.arange(x.shape[seq_dim]), lengths[:, None]
    order = np.where(steps < ends, ends - 1 - steps, steps)
    rows = np.moveaxis(x, (batch_dim, seq_dim), (0, 1))[np.arange(len(ends))[:, None], order]
    return np.moveaxis(rows, (0, 1), (batch_dim, seq_dim))


def _depth_to_space(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    if data_format != "NHWC":
        return np.moveaxis(_depth_to_space(np.moveaxis(x, 1, 3), block_size=block_size), 3, 1)
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height, width, block_size, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height * block_size, width * block_size, -1)


def _space_to_depth(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    if data_format != "NHWC":
        return np.moveaxis(_space_to_depth(np.moveaxis(x, 1, 3), block_size=block_size), 3, 1)
    batch, height, width = x.shape[0], x.shape[1] // block_size, x.shape[2] // block_size
    blocks = x.reshape(batch, height, block_size, width, block_size, x.shape[3]).swapaxes(2, 3)
    return blocks.reshape(batch, height, width, -1)


def _space_to_batch(x: Array, block: Array, paddings: Array) -> Array:
    sizes, rank = _sizes(block), block.size
    x = _pad(x, np.pad(paddings, ((1, x.ndim - rank - 1), (0, 0))))
    outer, rest = (
        [size // each for size, each in zip(x.shape[1:], sizes, strict=False)],
        x.shape[rank + 1 :],
    )
    x = x.reshape(
        len(x), *(size for pair in zip(outer, sizes, strict=True) for size in pair), *rest
    )
    return np.moveaxis(x, range(2, 2 * rank + 1, 2), range(rank)).reshape(-1, *outer, *rest)


def _batch_to_space(x: Array, block: Array, crops: Array) -> Array:
    sizes, rank = _sizes(block), block.size
    whole, rest = np.multiply(x.shape[1 : rank + 1], sizes), x.shape[rank + 1 :]
    x = np.moveaxis(x.reshape(*sizes, -1, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    kept = (slice(before, size - after) for size, (before, after) in zip(whole, crops, strict=True))
    return x.reshape(len(x), *whole, *rest)[(slice(None), *kept)]


def _band(x: Array, lower: Array, upper: Array) -> Array:
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    is_inside = ((lower < 0) | (-offsets <= lower)) & ((upper < 0) | (offsets <= upper))
    return np.where(is_inside, x, np.zeros((), x.dtype))


MEASURES: dict[str, Callable[..., Any]] = {
    "Shape": lambda x, *, out_type="int32": np.array(x.shape, out_type),
    "VariableShape": lambda x, *, out_type="int32": np.array(x.shape, out_type),
    "ShapeN": lambda *xs, out_type="int32": [np.array(x.shape, out_type) for x in xs],
    "Size": lambda x, *, out_type="int32": np.array(x.size, out_type),
    "Rank": lambda x: np.array(x.ndim, np.int32),
}
"""These look only at their input's shape."""

_GROWING = """Fill Tile Range Pad PadV2 MirrorPad BroadcastTo OneHot SpaceToBatchND LinSpace Split
SpaceToBatch MatrixDiagV2 MatrixDiagV3 RFFT IRFFT ScatterNd SparseToDense
UnsortedSegmentSum ScaleAndTranslate CropAndResize ResizeNearestNeighbor
ResizeBilinear ResizeBicubic ResizeArea"""
GROWING = frozenset(_GROWING.split())
"""The numbers that these take say how large their output is."""

ROWS: dict[str, Callable[..., Any]] = {
    **MEASURES,
    "Reshape": lambda x, shape: x.reshape(_sizes(shape)),
    "ReshapeEach": lambda x, *, shape: x.reshape(len(x), *shape),
    "Transpose": lambda x, order: x.transpose(_sizes(order)),
    "ExpandDims": lambda x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda x, *, squeeze_dims=(): x.squeeze(tuple(squeeze_dims or ()) or None),
    "Pack": lambda *items, axis=0: _joined(np.stack, items, axis),
    "Unpack": lambda x, *, num=0, axis=0: list(np.moveaxis(x, axis, 0)),
    "Concat": lambda axis, *items: _joined(np.concatenate, items, axis.item()),
    "ConcatV2": lambda *items: _joined(np.concatenate, items[:-1], items[-1].item()),
    "Split": lambda axis, x, *, num_split: np.split(x, bounded([num_split])[0], axis.item()),
    "SplitV": _split_by_sizes,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Pad": _pad,
    "PadV2": _pad,
    "MirrorPad": _pad,
    "Tile": _tile,
    "Fill": lambda shape, value: np.broadcast_to(value, bounded(shape)),
    "BroadcastTo": lambda x, shape: np.broadcast_to(x, bounded(shape)),
    "BroadcastArgs": lambda a, b: np.array(np.broadcast_shapes(_sizes(a), _sizes(b)), a.dtype),
    "Range": _range,
    "LinSpace": lambda a, b, count: np.linspace(a, b, bounded(count)[0], dtype=a.dtype),
    "Gather": gather,
    "GatherV2": gather,
    "ResourceGather": gather,
    "GatherNd": _gather_nd,
    "OneHot": _one_hot,
    "ReverseV2": lambda x, axes: np.flip(x, _sizes(axes)),
    "ReverseSequence": _reverse_sequence,
    "Roll": lambda x, shifts, axes: np.roll(x, _sizes(shifts), _sizes(axes)),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "SpaceToBatchND": _space_to_batch,
    "BatchToSpaceND": _batch_to_space,
    "SpaceToBatch": lambda x, pads, *, block_size: _space_to_batch(x, np.full(2, block_size), pads),
    "BatchToSpace": lambda x, cuts, *, block_size: _batch_to_space(x, np.full(2, block_size), cuts),
    "Bitcast": _bitcast,
    "MatrixBandPart": _band,
    "InvertPermutation": lambda x: np.argsort(x).astype(x.dtype),
}

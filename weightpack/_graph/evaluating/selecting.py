"""Ops that rank, search, scatter or group elements by their values or by indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.evaluating.movement import bounded, check_indices, gather, valid_among


def _top_k(
    x: Array, count: Array, *, sorted: bool = True, index_type: str = "int32"
) -> list[Array]:
    """Of equal elements, the earlier comes first. Where any order will do, it is sorted too."""
    k = count.item()
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"it takes the {k} largest of {x.shape[-1]}")
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return [np.take_along_axis(x, order, -1), order.astype(index_type)]


def _in_top_k(x: Array, targets: Array, count: Any = None, *, k: int = 0) -> Any:
    own = np.take_along_axis(x, targets.clip(0, x.shape[1] - 1)[:, None], 1)
    is_valid = (targets >= 0) & (targets < x.shape[1]) & np.isfinite(x).all(1)
    return is_valid & ((x > own).sum(1) < (k if count is None else count))


def _where(x: Array) -> Array:
    bounded([int(np.count_nonzero(x)), x.ndim])
    return np.argwhere(x).astype(np.int64)


def _unique(x: Array, *, out_idx: str = "int32") -> list[Array]:
    """In the order in which they first appear."""
    seen: dict[Any, int] = {}
    places = [seen.setdefault(each, len(seen)) for each in x.tolist()]
    return [np.array(list(seen), x.dtype), np.array(places, out_idx)]


def _difference(x: Array, others: Array, *, out_idx: str = "int32") -> list[Array]:
    kept = np.flatnonzero(~np.isin(x, others))
    return [x[kept], kept.astype(out_idx)]


def _partition(x: Array, owners: Array, *, num_partitions: int) -> list[Array]:
    bounded([num_partitions, max(owners.size, 1)])
    check_indices(owners, num_partitions)
    return [x[owners == each] for each in range(num_partitions)]


def _stitch(*inputs: Array) -> Array:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    count = max(int(each.max(initial=-1)) for each in indices) + 1
    y = np.zeros(bounded([count, *parts[0].shape[indices[0].ndim :]]), parts[0].dtype)
    for at, part in zip(indices, parts, strict=True):
        check_indices(at, count)
        y[at] = part
    return y


def _scatter(combine: Callable[..., None]) -> Callable[..., Array]:
    def scatter(x: Array, indices: Array, updates: Array, *, bad_indices_policy: str = "") -> Array:
        indices = indices[:, None] if indices.ndim == 1 else indices
        y, is_valid = x.copy(), valid_among(indices, x.shape, bad_indices_policy)
        combine(y, tuple(indices[is_valid].T), updates[is_valid] if updates.ndim else updates)
        return y

    return scatter


def _scatter_into_zeros(
    indices: Array, updates: Array, shape: Array, *, bad_indices_policy: str = ""
) -> Array:
    zeros = np.zeros(bounded(shape), updates.dtype)
    return _scatter(np.add.at)(zeros, indices, updates, bad_indices_policy=bad_indices_policy)


def _sparse_to_dense(
    indices: Array, shape: Array, values: Array, default: Array, *, validate_indices: bool = True
) -> Array:
    x = np.broadcast_to(default, bounded(shape))
    return _scatter(np.ndarray.__setitem__)(x, indices.reshape(-1, x.ndim), values)


def _segment_sum(x: Array, segments: Array, count: Any = None) -> Array:
    """Rows with a negative segment are left out."""
    count = int(segments.max(initial=-1)) + 1 if count is None else count.item()
    wide = x.dtype if x.dtype.kind in "iuc" else np.float64
    y = np.zeros(bounded([count, *x.shape[segments.ndim :]]), wide)
    np.add.at(y, segments[segments >= 0], x[segments >= 0].astype(wide))
    return y.astype(x.dtype)


def _segment_mean(x: Array, segments: Array, power: float = 1) -> Array:
    counts = _segment_sum(np.ones(len(x)), segments).clip(1).reshape(-1, *(1,) * (x.ndim - 1))
    return np.asarray(_segment_sum(x, segments) / counts**power).astype(x.dtype)


def _of_rows(reduce: Callable[..., Array], **options: Any) -> Callable[..., Array]:
    def row(x: Array, rows: Array, segments: Array, *, sparse_gradient: bool = False) -> Array:
        return reduce(gather(x, rows), segments, **options)

    return row


SIZED_BY_VALUES = frozenset(
    ("Where", "Unique", "ListDiff", "DynamicStitch", "ParallelDynamicStitch")
)
"""The shape of their first input does not tell that of their output."""

ROWS: dict[str, Callable[..., Any]] = {
    "TopKV2": _top_k,
    **dict.fromkeys(("InTopK", "InTopKV2"), _in_top_k),
    **dict.fromkeys(("DynamicStitch", "ParallelDynamicStitch"), _stitch),
    **dict.fromkeys(("SegmentSum", "UnsortedSegmentSum"), _segment_sum),
    "Where": _where,
    "Unique": _unique,
    "ListDiff": _difference,
    "DynamicPartition": _partition,
    "ScatterNd": _scatter_into_zeros,
    "SparseToDense": _sparse_to_dense,
    "TensorScatterUpdate": _scatter(np.ndarray.__setitem__),
    "TensorScatterAdd": _scatter(np.add.at),
    "TensorScatterSub": _scatter(np.subtract.at),
    "TensorScatterMax": _scatter(np.maximum.at),
    "TensorScatterMin": _scatter(np.minimum.at),
    "SegmentMean": _segment_mean,
    "SparseSegmentSum": _of_rows(_segment_sum),
    "SparseSegmentMean": _of_rows(_segment_mean),
    "SparseSegmentSqrtN": _of_rows(_segment_mean, power=0.5),
}

"""Matrix products, and the layers that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array, Shape
from weightpack._graph.evaluating.movement import bounded, gather
from weightpack._graph.evaluating.norms import softmax

_MASKED_LOGIT = -1e9  # Keras's. A query with no key then attends to all alike.


def _matmul(
    a: Array,
    b: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adj_x: bool = False,
    adj_y: bool = False,
    Tout: str = "",
) -> Array:
    if Tout and a.dtype.kind in "iu":  # narrow integers are summed in wider ones
        a, b = (each.astype(dtypes.BY_NAME[Tout].numpy) for each in (a, b))
    a = a.swapaxes(-1, -2) if transpose_a or adj_x else a
    b = b.swapaxes(-1, -2) if transpose_b or adj_y else b
    bounded([*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])
    return np.asarray((a.conj() if adj_x else a) @ (b.conj() if adj_y else b))


def _dense(x: Array, kernel: Array, bias: Array | None = None, *, transpose_b: bool) -> Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _matmul(rows, kernel, transpose_b=transpose_b)
    y = y.reshape(*x.shape[:-1], y.shape[-1])
    return y if bias is None else np.add(y, bias, out=y)


def einsum_shape(equation: str, shapes: Sequence[Shape]) -> Shape:
    given, _, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, Shape] = {}
    for letters, shape in zip(given.replace("...", ".").split(","), shapes, strict=False):
        rest = list(shape)
        for at, letter in enumerate(letters):
            count = len(rest) - (len(letters) - at - 1) if letter == "." else 1
            own, rest = tuple(rest[:count]), rest[count:]
            sizes[letter] = np.broadcast_shapes(sizes.get(letter, ()), own)
    return sum((sizes.get(letter, ()) for letter in result.replace("...", ".")), ())


def _einsum(*operands: Array, equation: str) -> Array:
    bounded(einsum_shape(equation, [each.shape for each in operands]))
    return np.asarray(np.einsum(equation, *operands, optimize=True))


def _einsum_dense(x: Array, kernel: Array, bias: Array | None = None, *, equation: str) -> Array:
    y = _einsum(x, kernel, equation=equation)
    return y if bias is None else np.asarray(y + bias)


def _embedding(
    ids: Array,
    embeddings: Array,
    *,
    partitions: int = 1,
    partition_strategy: str = "div",
    mask_zero: bool = False,
) -> Array:
    if partition_strategy == "mod" and ids.size and 0 <= ids.min() <= ids.max() < len(embeddings):
        # The partitions lie one after another, and the first few have a row more.
        owners, (fewest, larger) = ids % partitions, divmod(len(embeddings), partitions)
        ids = owners * fewest + np.minimum(owners, larger) + ids // partitions
    return gather(embeddings, ids)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    scale: float,
    is_causal: bool = False,
    dropout: float = 0,
) -> list[Array]:
    logits = _matmul(query.swapaxes(1, 2) * scale, key.swapaxes(1, 2), transpose_b=True)
    mask = None if mask is None else mask.astype(bool)[:, None]
    if is_causal:
        earlier = np.tri(*logits.shape[-2:], dtype=np.bool_)
        mask = earlier if mask is None else mask & earlier
    if mask is not None:
        logits = np.where(mask, logits, logits.dtype.type(_MASKED_LOGIT))
    scores = softmax(logits)
    return [(scores @ value.swapaxes(1, 2)).swapaxes(1, 2), scores]


def _bias_add(x: Array, bias: Array, *, data_format: str = "NHWC") -> Array:
    trailing = x.ndim - 2 if data_format.startswith("NC") else 0
    return np.asarray(x + bias.reshape(-1, *(1,) * trailing))


ROWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": _einsum,
    "BiasAdd": _bias_add,
    "Dense": _dense,
    "EinsumDense": _einsum_dense,
    "Embedding": _embedding,
    "Attention": _attention,
}

"""Ops that make, read or replace a diagonal of each matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.evaluating.movement import bounded


def _offset(k: Any) -> int:
    """`align` says how a band of several is packed, so it has no bearing on one."""
    if np.min(k) != np.max(k):
        raise ValueError("it takes a band of diagonals, and only a single one can be run")
    return int(np.min(k))


def _part(x: Array, k: Any = 0, padding: Any = 0, *, align: str = "") -> Array:
    return x.diagonal(_offset(k), -2, -1)


def _replaced(x: Array, diagonal: Array, k: Any = 0, *, align: str = "") -> Array:
    y, steps = x.copy(), np.arange(_part(x, k).shape[-1])
    y[..., steps + max(-_offset(k), 0), steps + max(_offset(k), 0)] = diagonal
    return y


def _matrix(
    diagonal: Array,
    k: Any = 0,
    rows: Any = -1,
    columns: Any = -1,
    padding: Any = 0,
    *,
    align: str = "",
) -> Array:
    least = [diagonal.shape[-1] + max(sign * _offset(k), 0) for sign in (-1, 1)]
    least = [max(least)] * 2 if rows == columns == -1 else least
    shape = bounded([*diagonal.shape[:-1], max(int(rows), least[0]), max(int(columns), least[1])])
    return _replaced(np.broadcast_to(np.array(padding, diagonal.dtype), shape), diagonal, k)


ROWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"), _matrix),
    **dict.fromkeys(("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3"), _part),
    **dict.fromkeys(("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3"), _replaced),
}

"""How two sets of tensors differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array, Shape
from weightpack._core.errors import some
from weightpack._core.public import abridged, public
from weightpack._core.tensor import Cursor, Tensor

_BLOCK = 1 << 17


@public
@dataclass(frozen=True)
class Change:
    """A tensor that both sources of a `diff` have, and that is not the same in both.

    Attributes:
        dtypes: The name of its dtype in each source.
        shapes: Its shape in each source.
        differing: How many values are beyond the tolerances; None if they can't be compared.
        max_abs: The largest absolute difference.
        max_rel: The largest difference relative to the first source. Where only one side is NaN,
            both measures are infinite.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> change = wp.diff({"w": np.ones(2)}, {"w": np.zeros(2)}).changed["w"]
        >>> change.differing, change.max_abs
        (2, 1.0)
    """

    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    differing: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None


@public
@dataclass(frozen=True)
class Diff:
    """What `weightpack.diff` found.

    Attributes:
        added: The names that only the second source has.
        removed: The names that only the first source has.
        changed: By name, a `Change` for each tensor that differs in dtype, shape or values.
        close: The same, for those whose values differ only within the tolerances.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> result = wp.diff({"w": np.ones(2)}, {"w": np.zeros(2), "b": np.ones(1)})
        >>> result.added, list(result.changed)
        (['b'], ['w'])
    """

    added: list[str]
    removed: list[str]
    changed: dict[str, Change]
    close: dict[str, Change]

    @property
    def equal(self) -> bool:
        """Whether no tensor was added, removed or changed beyond the tolerances.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.diff({"w": np.ones(2)}, {"w": np.ones(2) + 1e-9}, atol=1e-6).equal
            True
        """
        return not (self.added or self.removed or self.changed)

    def __repr__(self) -> str:
        parts = ["equal" if self.equal else "not equal"]
        for kind in ("added", "removed", "changed", "close"):
            if names := getattr(self, kind):
                parts.append(abridged(f"{kind}: {some(names, 3)}"))
        return f"<Diff: {'; '.join(parts)}>"


def compare(a: Contents, b: Contents, rtol: float, atol: float) -> Diff:
    pairs = {name: (a.tensors[name], b.tensors[name]) for name in a.tensors if name in b.tensors}
    for first, second in pairs.values():
        if first.shape == second.shape:
            first.announce()
            second.announce()
    changed, close = {}, {}
    for name, (first, second) in pairs.items():
        change = _change(first, second, rtol, atol)
        if change.differing != 0 or first.dtype is not second.dtype:
            changed[name] = change
        elif change.max_abs:
            close[name] = change
    added = [name for name in b.tensors if name not in pairs]
    return Diff(added, [name for name in a.tensors if name not in pairs], changed, close)


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.dtype is not b.dtype or a.shape != b.shape:
        return False
    if a.dtype is STRING:
        return bool(np.array_equal(a.read(), b.read()))
    return all(x == y for x, y in _blocks(a, b))


def _change(a: Tensor, b: Tensor, rtol: float, atol: float) -> Change:
    kinds = (a.dtype.name, b.dtype.name), (a.shape, b.shape)
    if a.shape != b.shape or (a.dtype is STRING) != (b.dtype is STRING):
        return Change(*kinds)
    if a.dtype is STRING:
        return Change(*kinds, int(np.count_nonzero(a.read() != b.read())))
    differing, max_abs, max_rel = 0, 0.0, 0.0
    for x, y in _blocks(a, b):
        if a.dtype is b.dtype and x == y:
            continue
        with np.errstate(all="ignore"):
            gap, size = _gaps(np.frombuffer(x, a.dtype.numpy), np.frombuffer(y, b.dtype.numpy))
            differing += int(np.count_nonzero(np.isinf(gap) | (gap > atol + rtol * size)))
            max_abs = max(max_abs, float(gap.max(initial=0)))
            max_rel = max(max_rel, float((gap / size).max(initial=0)))
    return Change(*kinds, differing, max_abs, max_rel)


def _gaps(x: Array, y: Array) -> tuple[Array, Array]:
    """Where the two differ: by how much, and the size of the first."""
    if x.dtype == y.dtype and x.dtype.kind in "iu":  # float64 can't tell large integers apart
        x, y = x[x != y], y[x != y]
        gap = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        return gap.astype(float), np.abs(x.astype(float))
    wide = complex if "c" in (x.dtype.kind, y.dtype.kind) else float
    x, y = x.astype(wide), y.astype(wide)
    differ = (x != y) & ~(np.isnan(x) & np.isnan(y))
    gap, size = np.abs(x[differ] - y[differ]), np.abs(x[differ])
    return np.where(np.isnan(gap), np.inf, gap), np.where(np.isfinite(size), size, 1.0)


def _blocks(a: Tensor, b: Tensor) -> Iterator[tuple[bytearray, bytearray]]:
    first, second, total = Cursor(a), Cursor(b), math.prod(a.shape)
    for start in range(0, total, _BLOCK):
        count = min(_BLOCK, total - start)
        yield first.take(count * a.dtype.itemsize), second.take(count * b.dtype.itemsize)
    first.finish()
    second.finish()

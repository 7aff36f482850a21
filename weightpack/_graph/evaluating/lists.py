"""TF2's TensorLists and TF1's TensorArrays, as values that never change.

A TensorArray's contents travel in its flow, which every op that uses them has to wait for anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.dtypes import Array
from weightpack._graph.evaluating.movement import bounded

_Shape = tuple[int | None, ...] | None
_Tree = dict[int, Any]
_BITS = 5  # of an index, for each level of a tree
_ROOT = (limits.LIST_ITEMS - 1).bit_length() // _BITS * _BITS


def _with_leaf(tree: _Tree, index: int, item: Any, shift: int = _ROOT) -> _Tree:
    """Copies only the path to the leaf, so a write costs the same however long the list is."""
    key = index >> shift
    if shift:
        item = _with_leaf(tree.get(key, {}), index, item, shift - _BITS)
    return tree | {key: item}


def _shape(given: Array) -> _Shape:
    """-1 is a free size, and as a scalar a free rank."""
    return tuple(size if size >= 0 else None for size in given.tolist()) if given.ndim else None


def _merged(a: _Shape, b: _Shape) -> _Shape:
    if a is None or b is None:
        return b if a is None else a
    pairs = list(zip(a, b, strict=False))
    if len(a) != len(b) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(f"the list's items have the shapes {a} and {b}")
    return tuple(y if x is None else x for x, y in pairs)


@dataclass(frozen=True, eq=False)
class _List:
    length: int
    item_shape: _Shape
    item_dtype: str
    can_grow: bool = False
    rows: Any = ()
    """The tensor that it was made from. What was written since hides its rows."""
    written: _Tree = field(default_factory=dict)
    size: int = 0
    """The number of elements that were written, as an array has it."""

    def __post_init__(self) -> None:
        if self.length < 0:
            raise ValueError(f"a list can't have {self.length} items")
        limits.check("The graph", "the length of a list in it", self.length, limits.LIST_ITEMS)
        limits.check("The graph", "the size of a list in it", self.size, limits.RUN_ELEMENTS)

    def _written_at(self, index: int) -> Any:
        node: Any = self.written
        for shift in range(_ROOT, -1, -_BITS):
            if (node := node.get(index >> shift)) is None:
                break
        return node

    def _at(self, index: int) -> Any:
        """None if the item was never set."""
        if not 0 <= index < self.length:
            raise IndexError(f"a list of {self.length} has no item {index}")
        item = self._written_at(index)
        return self.rows[index, ...] if item is None and index < len(self.rows) else item

    def _unset(self, shape: _Shape, count: int = 1) -> Array:
        """Items that were never set are zeros, in the shape of the others."""
        shape = _merged(shape, self.item_shape)
        if shape is None or None in shape:
            others = (item for item in map(self._at, range(self.length)) if item is not None)
            shape = _merged(shape, getattr(next(others, None), "shape", None))
        if shape is None or None in shape:
            raise ValueError("an item of the list was never set, and its shape is unknown")
        zero = np.zeros((), dtypes.BY_NAME[self.item_dtype].numpy)
        return np.broadcast_to(zero, bounded([count, *(size or 0 for size in shape)]))

    def get(self, index: int, shape: _Shape = None) -> Any:
        return self._unset(shape)[0, ...] if (item := self._at(index)) is None else item

    def put(self, index: int, item: Any, can_grow: bool = False) -> _List:
        if index < 0 or (index >= self.length and not (can_grow or self.can_grow)):
            raise IndexError(f"a list of {self.length} has no item {index}")
        size = self.size + item.size - getattr(self._written_at(index), "size", 0)
        written = _with_leaf(self.written, index, item)
        return replace(self, length=max(self.length, index + 1), written=written, size=size)

    def scatter(self, indices: Iterable[int], items: Any, can_grow: bool = False) -> _List:
        pairs = zip(map(int, indices), map(np.asarray, items), strict=True)
        return reduce(lambda made, pair: made.put(*pair, can_grow), pairs, self)

    def gather(self, indices: Iterable[int], shape: _Shape) -> Array:
        items = [self._at(int(index)) for index in indices]
        if not items:
            return self._unset(shape, 0)
        zeros = self._unset(shape)[0, ...] if any(item is None for item in items) else None
        items = [zeros if item is None else item for item in items]
        bounded([len(items), items[0].size])
        return np.stack(items)

    def joined(self, shape: _Shape) -> list[Array]:
        """The items, end to end, and the length of each."""
        items = [self.get(index, shape) for index in range(self.length)]
        lengths = np.array(list(map(len, items)), np.int64)
        bounded([sum(item.size for item in items)])
        if items:
            return [np.concatenate(items), lengths]
        rest = (_merged(shape, self.item_shape) or ())[1:]
        return [replace(self, item_shape=None)._unset(rest, 0), lengths]

    def resized(self, length: int) -> _List:
        written, size = self.written, self.size
        for index in range(max(length, 0), self.length):
            size -= getattr(self._written_at(index), "size", 0)
            written = _with_leaf(written, index, None)
        return replace(self, length=length, rows=self.rows[:length], written=written, size=size)


def _pieces(x: Array, lengths: Array) -> list[Array]:
    if lengths.sum() != len(x) or (lengths < 0).any():
        raise ValueError(f"the lengths don't add up to {len(x)}")
    return np.split(x, np.cumsum(lengths))[:-1]


def _from_tensor(x: Array, shape: Array) -> _List:
    return _List(len(x), _merged(_shape(shape), x.shape[1:]), x.dtype.name, rows=x)


def _from_pieces(x: Array, shape: Array, lengths: Array) -> _List:
    empty = _List(len(lengths), _shape(shape), x.dtype.name)
    return empty.scatter(range(len(lengths)), _pieces(x, lengths))


def _from_scattered(x: Array, indices: Array, shape: Array, length: Any = 0) -> _List:
    return _List(max(int(length), 0), _shape(shape), x.dtype.name).scatter(indices, x, True)


def _set_item(
    items: _List, index: Array, item: Any, *, resize_if_index_out_of_bounds: bool = False
) -> _List:
    return items.put(index.item(), item, resize_if_index_out_of_bounds)


def _stack(items: _List, shape: Array, *, num_elements: int = -1) -> Array:
    if num_elements not in (-1, items.length):
        raise ValueError(f"expected a list of {num_elements}, found one of {items.length}")
    return items.gather(range(items.length), _shape(shape))


def _item_shape(items: _List, *, shape_type: str = "int32") -> Array:
    shape = items.item_shape
    return np.array(-1 if shape is None else [-1 if n is None else n for n in shape], shape_type)


_LIST_ROWS: dict[str, Callable[..., Any]] = {
    "Reserve": lambda shape, n, *, element_dtype: _List(n.item(), _shape(shape), element_dtype),
    "FromTensor": _from_tensor,
    "Split": _from_pieces,
    "Scatter": _from_scattered,
    "ScatterV2": _from_scattered,
    "ScatterIntoExistingList": lambda items, x, indices: items.scatter(indices, x, True),
    "GetItem": lambda items, index, shape: items.get(index.item(), _shape(shape)),
    "SetItem": _set_item,
    "PushBack": lambda items, item: items.put(items.length, item, True),
    "PopBack": lambda items, shape: [
        items.resized(items.length - 1),
        items.get(items.length - 1, _shape(shape)),
    ],
    "Resize": lambda items, length: items.resized(length.item()),
    "Stack": _stack,
    "Gather": lambda items, indices, shape: items.gather(indices, _shape(shape)),
    "Concat": lambda items, *, element_shape=None: items.joined(element_shape),
    "ConcatV2": lambda items, shape, leading_dims: items.joined(_shape(shape)),
    "Length": lambda items: np.int32(items.length),
    "ElementShape": _item_shape,
}


def _new_array(
    size: Array,
    *,
    dtype: str,
    element_shape: _Shape = None,
    dynamic_size: bool = False,
    # These only forbid things, or name the array.
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> list[_List]:
    return [_List(size.item(), element_shape, dtype, dynamic_size)] * 2


def _now(handle: _List, flow: Any) -> _List:
    """Before V3, an array's first flow is a plain zero."""
    return flow if isinstance(flow, _List) else handle


def _pack(handle: _List, flow: Any, *, element_shape: _Shape = None) -> Array:
    items = _now(handle, flow)
    return items.gather(range(items.length), element_shape)


def _scatter(handle: _List, indices: Iterable[int], x: Any, flow: Any) -> _List:
    items = _now(handle, flow)
    if isinstance(x, np.ndarray) and items.item_shape is None:  # x may have no rows to show it
        items = replace(items, item_shape=None if len(x) else x.shape[1:])
    return items.scatter(indices, x)


def _concat(handle: _List, flow: Any, *, element_shape_except0: _Shape = None) -> list[Array]:
    rest = element_shape_except0
    return _now(handle, flow).joined(None if rest is None else (None, *rest))


_ARRAY_ROWS: dict[str, Callable[..., Any]] = {
    "": _new_array,
    "Read": lambda handle, index, flow: _now(handle, flow).get(index.item()),
    "Write": lambda handle, index, item, flow: _now(handle, flow).put(index.item(), item),
    "Scatter": _scatter,
    "Gather": lambda handle, indices, flow, *, element_shape=None: _now(handle, flow).gather(
        indices, element_shape
    ),
    "Split": lambda handle, x, lengths, flow: _scatter(
        handle, range(len(lengths)), _pieces(x, lengths), flow
    ),
    "Concat": _concat,
    "Size": lambda handle, flow: np.int32(_now(handle, flow).length),
}

ROWS: dict[str, Callable[..., Any]] = {
    "EmptyTensorList": lambda shape, most, *, element_dtype: _List(0, _shape(shape), element_dtype),
    **{f"TensorList{name}": row for name, row in _LIST_ROWS.items()},
    **{f"TensorArray{name}{v}": row for name, row in _ARRAY_ROWS.items() for v in ("", "V2", "V3")},
    "TensorArrayPack": _pack,
    "TensorArrayUnpack": lambda handle, x, flow: _scatter(handle, range(len(x)), x, flow),
}

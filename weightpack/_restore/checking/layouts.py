"""The forms that a port's example may have had in the original."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations, product

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.shapes import FreeShape

_MOST_INPUTS = 6


def arrangements(
    example: Sequence[Array], shapes: Sequence[FreeShape | None]
) -> Iterator[tuple[Array, ...]]:
    """Each way to give the example's arrays to inputs of these shapes, the plainest first."""
    forms = [[_forms(array, shape) for array in example[:_MOST_INPUTS]] for shape in shapes]
    for order in permutations(range(min(len(example), _MOST_INPUTS)), len(shapes)):
        yield from product(*(forms[place][index] for place, index in enumerate(order)))


def _forms(x: Array, shape: FreeShape | None) -> list[Array]:
    turned = [x]
    if x.ndim > 2:  # channels last, or first
        turned += [np.moveaxis(x, 1, -1), np.moveaxis(x, -1, 1)]
    if x.ndim > 1:  # time-major, or not
        turned += [each.swapaxes(0, 1) for each in turned[:2]]
    found: list[Array] = []
    for form in (form for each in turned for form in _reshaped(each, shape)):
        if not any(np.array_equal(form, earlier) for earlier in found):
            found.append(form)
    return found


def _reshaped(x: Array, shape: FreeShape | None) -> Iterator[Array]:
    """With axes of 1 added or dropped, or flattened or not. Any size of batch will do."""
    if not x.ndim or not shape:
        yield from [x, x[..., None]] if shape is None else [x] * (x.ndim == len(shape))
        return
    batch, sizes = len(x), shape[1:]
    long = [size for size in x.shape[1:] if size != 1]
    rest = iter(long)
    filled = [1 if size == 1 else next(rest, 1) for size in sizes]
    options = [x.shape[1:], filled, [math.prod(long)]]
    known = [size for size in sizes if size]
    is_flat = len(long) == 1 and len(known) == len(sizes) > 1
    for option in options + [known] * is_flat:
        fits = len(option) == len(sizes) and math.prod(option) == math.prod(long)
        if fits and all(size in (None, own) for size, own in zip(sizes, option, strict=True)):
            yield x.reshape(batch, *option)
    if is_flat and math.prod(known) == long[0]:  # flattened with its channels first
        yield np.moveaxis(x.reshape(batch, known[-1], *known[:-1]), 1, -1)

"""Parses a slice such as `[0, :4]`. It is never evaluated."""

import re
from typing import NamedTuple

from weightpack._core.dtypes import Shape
from weightpack._core.errors import UsageError

_NUMBER = r"\s*([-+]?[0-9]{1,30})\s*"
_BOUND = rf"(?:{_NUMBER}|\s*)"
_RANGE = re.compile(rf"{_BOUND}:{_BOUND}(?::{_BOUND})?")


class Selection(NamedTuple):
    axes: list[range]
    """For each axis of the tensor, the positions in the order asked for."""
    shape: Shape
    """The shape of the result, which lacks the axes that one number picked."""


def parse(text: str, shape: Shape, where: str) -> Selection:
    """What NumPy takes for whole numbers, ranges and `...`. The brackets may be left out."""
    inner = text.strip()
    if inner.startswith("[") and inner.endswith("]"):
        inner = inner[1:-1].strip()
    items = [item.strip() for item in inner.removesuffix(",").split(",")] if inner else []
    if "..." not in items:
        items.append("...")
    gap = items.index("...")
    terms = [_term(item, text, where) for item in items[:gap] + items[gap + 1 :]]
    if len(terms) > len(shape):
        raise UsageError(
            f"{where} has the shape {shape}, and the slice {text!r} has more axes than that. "
            f"Leave out {len(terms) - len(shape)}."
        )
    terms[gap:gap] = [slice(None)] * (len(shape) - len(terms))
    axes, kept = [], []
    for axis, (term, size) in enumerate(zip(terms, shape, strict=True)):
        if isinstance(term, slice):
            axes.append(range(size)[term])
            kept.append(len(axes[-1]))
        elif -size <= term < size:
            axes.append(range(term % size, term % size + 1))
        else:
            raise UsageError(
                f"{where} has the shape {shape}, so the index {term} is out of range for axis "
                f"{axis}. Give one below {size}."
            )
    return Selection(axes, tuple(kept))


def _term(item: str, text: str, where: str) -> int | slice:
    if re.fullmatch(_NUMBER, item):
        return int(item)
    if match := _RANGE.fullmatch(item):
        term = slice(*(bound and int(bound) for bound in match.groups()))
        if term.step != 0:
            return term
    raise UsageError(
        f"{where}: expected a slice such as [0:3] or [0, ::2], found {text!r:.80}. Use whole "
        "numbers, ranges whose step is not 0, and '...' at most once."
    )

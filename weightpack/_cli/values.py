"""Prints one tensor: its values, its statistics and its histogram."""

import math
import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from weightpack._archive import look_up
from weightpack._cli import fitting, output, slices
from weightpack._cli.slices import Selection
from weightpack._compare.statistics import Statistics, measure, real_values
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array
from weightpack._core.tensor import InMemory, Tensor
from weightpack._formats.excerpts import excerpt
from weightpack.names import strip_suffix

_MOST_VALUES, _EDGE_VALUES, _LONGEST_STRING = 1000, 3, 200
_HELD_BYTES = 32 << 20
_BINS, _LONGEST_BAR = 10, 40


def show(contents: Contents, name: str, cut: str, everything: bool) -> None:
    name, cut = _resolved(contents, name, cut)
    tensor = look_up(contents, name)
    selection = slices.parse(cut, tensor.shape, f"{contents.origin}: tensor {name!r}")
    part = excerpt(tensor, [_rising(axis) for axis in selection.axes])
    if part is tensor:
        tensor.announce()
    if everything or part.nbytes <= _HELD_BYTES or part.dtype is STRING:
        part = InMemory(part.dtype, part.read())
    statistics = measure(part)  # before anything is printed, since it may come upon damage
    lines = _value_lines(part, selection, everything)
    sliced = f", {cut} is {selection.shape}" if cut else ""
    output.paragraph(f"{name}: {tensor.describe()}{sliced}")
    output.paragraph(*lines)
    if part.dtype is not STRING and math.prod(part.shape) > 1:
        output.paragraph(_summary(statistics, part))
        if width := output.terminal_width():
            output.paragraph(*_histogram(part, statistics, width))


def _resolved(contents: Contents, name: str, cut: str) -> tuple[str, str]:
    """The tensor's full name and the slice. Brackets are a slice unless a name has them."""
    readings = [(name, cut)]
    if not cut and name.endswith("]") and (start := name.rfind("[")) > 0:
        readings.append((name[:start], name[start:]))
    for short, rest in readings:
        if short in contents.tensors:
            return short, rest
        if len(found := [full for full in contents.tensors if strip_suffix(full) == short]) == 1:
            return found[0], rest
    return readings[-1]


def _rising(axis: range) -> range:
    return axis if axis.step > 0 else axis[::-1]


def _value_lines(part: Tensor, selection: Selection, everything: bool) -> list[str]:
    count = math.prod(part.shape)
    if not count:
        return ["[]"]
    edge = max(part.shape, default=1)
    if count > _MOST_VALUES and not everything:
        for edge in range(_EDGE_VALUES, 0, -1):
            if math.prod(min(size, 2 * edge) for size in part.shape) <= _MOST_VALUES:
                break
        else:
            return [f"{count:,} values on too many axes to print. Give a slice, or --all."]
    array = excerpt(part, [_edges(size, edge) for size in part.shape]).read()
    array = np.flip(array, tuple(n for n, axis in enumerate(selection.axes) if axis.step < 0))
    array = np.asarray(array, part.dtype.numpy)  # flipping a scalar unwraps it
    if part.dtype.from_ml_dtypes:
        array = array.astype(np.float32 if part.dtype.is_float else np.int8)
    text = np.array2string(
        array.reshape([min(size, 2 * edge + 1) for size in selection.shape]),
        max_line_width=output.line_width(),
        threshold=1,
        edgeitems=edge,
        floatmode="unique",
        formatter={"object": partial(_quoted, most=sys.maxsize if everything else _LONGEST_STRING)},
    )
    return text.split("\n")


def _edges(size: int, edge: int) -> Sequence[int]:
    """Both ends of an axis, and one position between them, which NumPy prints as `...`."""
    return range(size) if size <= 2 * edge + 1 else [*range(edge + 1), *range(size - edge, size)]


def _quoted(string: object, most: int) -> str:
    assert isinstance(string, bytes)
    try:
        text: str | bytes = string.decode()
    except UnicodeDecodeError:
        text = string
    return repr(text) if len(text) <= most else f"{text[:most]!r}... ({len(string):,} bytes)"


def _summary(statistics: Statistics, part: Tensor) -> str:
    named = zip(Statistics._fields[:4], statistics, strict=False)
    figures = ", ".join(f"{name} {output.number(value)}" for name, value in named)
    subject = "magnitudes: " if part.dtype.numpy.kind == "c" else ""
    return f"{subject}{figures}, {statistics.nan:,} NaN, {statistics.inf:,} inf"


def _histogram(part: Tensor, statistics: Statistics, width: int) -> list[str]:
    """The lines of a histogram of the finite values. Each has the lower end of its bin."""
    low, high = statistics.min, statistics.max
    if low is None or high is None or not (half := high / 2 - low / 2):  # halves can't overflow
        return []
    bins = _BINS
    if not part.dtype.is_float and part.dtype.numpy.kind != "c" and high - low < 2 * _BINS:
        bins = int(high - low) + 1  # one for each whole number
        half = bins / 2
    counts: Array = np.zeros(bins, np.int64)
    for values in real_values(part):
        places = (values[np.isfinite(values)] / 2 - low / 2) / (half / bins or half)
        counts += np.bincount(places.astype(int).clip(0, bins - 1), minlength=bins)
    starts = _distinct([(low / 2 + half / bins * n) * 2 for n in range(bins)])
    rows = [(start, f"{count:,}") for start, count in zip(starts, counts.tolist(), strict=True)]
    labels = fitting.aligned(rows, right=(0, 1))
    scale = max(1, min(_LONGEST_BAR, width - len(labels[0]) - 2)) / counts.max()
    block = output.glyph("█", "#")
    bars = (block * int(max(count * scale, count > 0)) for count in counts)
    return ["", *(f"{label}  {bar}".rstrip() for label, bar in zip(labels, bars, strict=True))]


def _distinct(numbers: list[float]) -> list[str]:
    """The numbers as text, with as many digits as it takes to tell them apart."""
    for digits in range(4, 18):
        if len(set(texts := [f"{number:.{digits}g}" for number in numbers])) == len(numbers):
            break
    return texts

"""`diff_traces`, and what it gives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightpack._archive import Source
from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, printable
from weightpack._core.public import abridged, public
from weightpack._opening import opened
from weightpack._storage import StorageOptions
from weightpack._traces.alignment import Alignment, Pair, Side
from weightpack._traces.causes import Diagnosis

RTOL = 3e-5
_ROWS_AFTER_FAULT = 10


class LayerDiff(NamedTuple):
    a: str | None
    b: str | None
    input_error: float | None
    output_error: float | None
    differs: bool


@public
@dataclass(frozen=True, repr=False)
class TraceDiff:
    """What `weightpack.diff_traces` found. It prints as a table of errors, and the likely cause.

    Attributes:
        equal: Whether the traces agree.
        first: The layer of `b` at which they part. None if they don't, or if no layer is to blame.
        cause: The likely cause in words, or None if they agree.
        layers: A row for each call of a layer, with `a`, `b`, `input_error`, `output_error` and
            `differs`. They are in the order of `b`, and those that only `a` has come last.
        output_error: The error between the two models' outputs.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
        >>> trace = wp.torch.trace(model, torch.ones(1, 3))
        >>> result = wp.diff_traces(trace, trace)
        >>> result.equal, result.first
        (True, None)
    """

    equal: bool
    first: str | None
    cause: str | None
    layers: list[LayerDiff]
    output_error: float

    def __str__(self) -> str:
        faults = [index for index, row in enumerate(self.layers) if row.differs]
        shown = self.layers[: faults[0] + 1 + _ROWS_AFTER_FAULT] if faults else self.layers
        rows: list[tuple[str, ...]] = [("a", "b", "input error", "output error", "")]
        rows += [
            (
                *(printable(name or "-") for name in (row.a, row.b)),
                *map(_figure, (row.input_error, row.output_error)),
                "differs" if row.differs else "",
            )
            for row in shown
        ]
        if hidden := len(self.layers) - len(shown):
            rows.append((f"... and {hidden:,} more", "", "", "", ""))
        rows.append(("(outputs)", "(outputs)", "", _figure(self.output_error), ""))
        left, right = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{a:<{left}}  {b:<{right}}  {x:>11}  {y:>12}  {z}" for a, b, x, y, z in rows]
        if self.first is not None:
            lines.append(f"The traces part at {self.first!r}.")
        lines += map(printable, (self.cause or "The traces agree.").split("\n"))
        return "\n".join(map(str.rstrip, lines))

    def __repr__(self) -> str:
        return abridged(str(self))


@public
def diff_traces(
    a: Source,
    b: Source,
    *,
    report: Any = None,
    rtol: float = RTOL,
    atol: float = 0.0,
    storage_options: StorageOptions = None,
) -> TraceDiff:
    """Line up the traces of two models on one example, and find the first layer where they part.

    An error is the root mean square of the difference, less `atol`, as a share of that of the
    values.

    Args:
        a: The original's trace, from a `trace` function or from a file that it was saved to.
        b: The port's trace.
        report: The `Report` of the restore between the two, in either direction, or its `mapping`.
        rtol: The error that a layer may add to the rounding errors that reach it.
        atol: The absolute difference that counts as none.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A `TraceDiff`.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UsageError: A source is no trace, `report` is no report, or a tolerance is negative.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
        >>> trace = wp.torch.trace(model, torch.ones(1, 3))
        >>> _ = torch.nn.init.constant_(model[0].bias, 5.0)
        >>> wp.diff_traces(trace, wp.torch.trace(model, torch.ones(1, 3))).first
        '0'
    """
    mapping = {} if report is None else getattr(report, "mapping", report)
    if not isinstance(mapping, Mapping) or not all(
        isinstance(name, str) for pair in mapping.items() for name in pair
    ):
        raise UsageError(
            f"Expected the report of a restore, or its mapping, found {type(report).__name__}."
        )
    with opened(a, storage_options) as first, opened(b, storage_options) as second:
        return compare(first, second, mapping, rtol, atol)


def compare(
    a: Contents, b: Contents, mapping: Mapping[str, str], rtol: float, atol: float
) -> TraceDiff:
    if not (rtol >= 0 and atol >= 0):
        raise UsageError(f"Expected tolerances of 0 or more, found rtol={rtol} and atol={atol}.")
    alignment = Alignment(Side(a), Side(b), mapping, rtol, atol)
    diagnosis = Diagnosis(alignment)
    fault, differing = diagnosis.fault(), set(diagnosis.differing)
    rows = [_row(pair, pair in differing) for pair in alignment.pairs]
    rows += [LayerDiff(step.path, None, None, None, False) for step in alignment.unpaired]
    first = fault.step.name if fault and fault.step else None
    return TraceDiff(
        fault is None, first, fault.cause if fault else None, rows, diagnosis.output_error
    )


def _row(pair: Pair, differs: bool) -> LayerDiff:
    if pair.a is None:
        return LayerDiff(None, pair.b.path, None, None, differs)
    # If the outputs agree, the inputs differ only in form, so their error would mislead.
    is_telling = not pair.agrees or pair.input_error <= pair.limit
    input_error = pair.input_error if is_telling else None
    return LayerDiff(pair.a.path, pair.b.path, input_error, pair.output_error, differs)


def _figure(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if math.isfinite(error) else "inf"

"""What a restore did, or would have done."""

from dataclasses import dataclass, field

from weightpack._core import html_tables
from weightpack._core.errors import WeightpackError, printable
from weightpack._core.public import abridged, public

Row = tuple[str, str, str]

_MOST_ROWS, _WIDEST_NAME = 20, 60


@public
@dataclass(repr=False)
class Report:
    """What a `restore` did. It prints as a table, with what needs attention first.

    Attributes:
        loaded: The variables that got their value from the source.
        missing: The variables that the source has nothing for.
        mismatched: The variables whose tensor has the wrong shape or dtype.
        unused: The source's tensors that went nowhere, by stored name. Bookkeeping is not listed.
        reset: The state that was set as at the start of training.
        mapping: From each layer of the source to the target's. You can give it as `rename=` later.
        changed: Each setting of an optimizer that took the saved value, with its old and new one.
        checked: The largest error between the model and the source's graph on `example`, as a share
            of the values' scale. None if they were not compared, and the table then says why.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> model = torch.nn.Linear(3, 2)
        >>> report = wp.torch.restore({"bias": torch.zeros(2)}, model, strict=False)
        >>> report.loaded, report.missing
        (['bias'], ['weight'])
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    reset: list[str] = field(default_factory=list)
    mapping: dict[str, str] = field(default_factory=dict)
    changed: dict[str, tuple[float, float]] = field(default_factory=dict)
    checked: float | None = None
    _check: str = ""
    """What was compared, or why nothing was."""
    _inferred: list[tuple[str, int]] = field(default_factory=list)
    """Pairs of layers with their repeats folded, and how many each stands for."""
    _turned: list[str] = field(default_factory=list)
    _details: dict[tuple[str, str], str] = field(default_factory=dict)
    _dropped: set[str] = field(default_factory=set)
    """Unused tensors of layers that were otherwise loaded."""
    _unasked: set[str] = field(default_factory=set)
    """Unused tensors of an optimizer, where none was given."""

    def _rows(self) -> list[Row]:
        others = [
            name for name in self.unused if name not in self._dropped and name not in self._unasked
        ]
        rows = self._listed("mismatched", self.mismatched) + self._listed("missing", self.missing)
        rows += self._listed("unused", [name for name in self.unused if name in self._dropped])
        rows += self._listed("unused", others, _MOST_ROWS)
        if self._unasked:
            rows.append(
                ("unused", f"{len(self._unasked):,} slots", "since no optimizer asked for them")
            )
        if self._check:
            error = "" if self.checked is None else f"error {self.checked:.1e}"
            rows.append(("checked" if error else "unchecked", error or "the outputs", self._check))
        rows += [("changed", k, f"from {old:g} to {new:g}") for k, (old, new) in self._changed()]
        rows += self._listed("reset", self.reset, _MOST_ROWS)
        rows += [("turned", name, "transposed, since it fits only so") for name in self._turned]
        rows += [("inferred", pair, f"{n:,} times" * (n > 1)) for pair, n in self._inferred]
        return rows + self._listed("loaded", self.loaded, 0 if self._inferred else _MOST_ROWS)

    def _changed(self) -> list[tuple[str, tuple[float, float]]]:
        """The table in a refusal lists nothing as loaded, and so nothing as changed."""
        return list(self.changed.items()) if self.loaded else []

    def _listed(self, status: str, names: list[str], most: int | None = None) -> list[Row]:
        rows = [(status, name, self._details.get((status, name), "")) for name in names[:most]]
        if len(names) > len(rows):
            more = f"... and {len(names) - len(rows):,} more" if rows else f"{len(names):,} tensors"
            rows.append((status, more, ""))
        return rows

    def _summary(self) -> str:
        statuses = ("mismatched", "missing", "unused", "reset", "loaded")
        counts = [(len(getattr(self, status)), status) for status in statuses]
        counts.append((len(self._changed()), "changed"))
        return ", ".join(f"{count:,} {status}" for count, status in counts if count)

    def __str__(self) -> str:
        rows = [tuple(map(printable, row)) for row in self._rows()]
        width = min(max((len(name) for _, name, _ in rows), default=0), _WIDEST_NAME)
        lines = (f"  {status:<10}  {name:<{width}}  {detail}" for status, name, detail in rows)
        return "\n".join([self._summary(), *map(str.rstrip, lines)])

    def __repr__(self) -> str:
        return abridged(str(self))

    def _repr_html_(self) -> str:
        rows = self._rows()
        return html_tables.table(self._summary(), ("status", "name", "detail"), rows, len(rows))


@public
class RestoreError(WeightpackError, ValueError):
    """The source does not fit the target, and nothing was assigned.

    Attributes:
        report: The `Report` of the plan that failed. Its `loaded` lists what would have fitted.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> try:
        ...     wp.torch.restore({"bias": torch.zeros(2)}, torch.nn.Linear(3, 2))
        ... except wp.RestoreError as error:
        ...     error.report.missing
        ['weight']
    """

    report: Report

"""The commands that only read."""

import math
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

from weightpack import _api
from weightpack._archive import Archive
from weightpack._cli import options, output
from weightpack._compare.difference import Change
from weightpack._compare.statistics import Statistics, measure
from weightpack._core import plain_json, progress
from weightpack._core.contents import ROLES, Contents
from weightpack._core.errors import UsageError
from weightpack._runs.steps import steps_of
from weightpack._sources import opened
from weightpack._storage import StorageOptions
from weightpack._traces import comparison, trace

_MOST_STEPS = 30


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@options.as_json
@click.option("--stats", is_flag=True, help="Read the data: min, max, mean, deviation, NaN, inf.")
@options.storage
def ls(
    sources: tuple[str, ...], as_json: bool, stats: bool, storage_options: StorageOptions
) -> None:
    """List the tensors, with totals by role, without reading them.

    For a run's folder, it lists the newest step and names the others.

    \b
    Examples:
      weightpack ls run/
      weightpack ls model.npz --stats
    """
    steps: list[int] = []
    statistics: dict[str, Statistics] = {}
    with opened(sources, storage_options) as contents, output.progress_bar("Reading"):
        with suppress(UsageError):  # several runs share the folder
            steps = [step for step, _ in steps_of(sources[0], None, storage_options)]
        if stats:
            contents.announce()
            statistics = {n: measure(t) for n, t in progress.watched(contents).tensors.items()}
    if as_json:
        output.as_json(_listing(contents, steps, statistics))
    else:
        _show_tensors(contents, statistics)
        _show_totals(contents, steps)


def _listing(contents: Contents, steps: list[int], statistics: dict[str, Statistics]) -> Any:
    tensors = []
    for name, tensor in contents.tensors.items():
        role, variable, slot = contents.note(name)[:3]
        entry = {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape, "role": role}
        entry |= {"variable": variable, "slot": slot, "nbytes": tensor.nbytes}  # type: ignore[dict-item]
        tensors.append(entry | (plain_json.pack(statistics[name]._asdict()) if statistics else {}))
    about = {"format": contents.format, "step": contents.step, "steps": steps}
    return about | {"metadata": plain_json.pack(contents.metadata), "tensors": tensors}


def _show_tensors(contents: Contents, statistics: dict[str, Statistics]) -> None:
    extra = Statistics._fields if statistics else ()
    rows = [("name", "dtype", "shape", "parameters", "size", *extra, "role")]
    for name, tensor in contents.tensors.items():
        note, found = contents.note(name), statistics.get(name)
        role = " ".join(
            filter(None, (note.role, note.slot, note.variable and f"of {note.variable}"))
        )
        figures = (*map(output.number, found[:4]), str(found.nan), str(found.inf)) if found else ()
        sizes = (f"{math.prod(tensor.shape):,}", output.size(tensor.nbytes))
        rows.append((name, tensor.dtype.name, str(tensor.shape), *sizes, *figures, role))
    output.table(rows, right=range(3, 5 + len(extra)))


def _show_totals(contents: Contents, steps: list[int]) -> None:
    groups = {role: names for role in ROLES if (names := contents.named(role))}
    rows = []
    for title, names in (*groups.items(), ("total", list(contents.tensors))):
        tensors = [contents.tensors[name] for name in names]
        parameters = output.counted(sum(math.prod(tensor.shape) for tensor in tensors), "parameter")
        size = output.size(sum(tensor.nbytes for tensor in tensors))
        rows.append((title, output.counted(len(names), "tensor"), parameters, size))
    output.say("")
    output.table(rows, right=(1, 2, 3))
    step = "" if contents.step is None else f", step {contents.step}"
    output.say(f"{contents.origin}: {contents.format}{step}")
    if len(steps) > 1:
        shown = ["..."] * (len(steps) > _MOST_STEPS) + list(map(str, steps[-_MOST_STEPS:]))
        output.say(f"The run has {len(steps):,} steps: {', '.join(shown)}")
    if "average" in groups:
        output.say(
            "It has moving averages, which often score better: convert --use-ema takes them."
        )


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@options.storage
def verify(sources: tuple[str, ...], storage_options: StorageOptions) -> int:
    """Read everything, and name each damaged tensor.

    The exit status is 1 if anything is damaged.

    \b
    Example:
      weightpack verify model.npz
    """
    with output.progress_bar("Verifying"):
        result = _api.verify(sources, storage_options=storage_options)
    for line in (*result.problems, *(f"damaged: {name}" for name in result.damaged)):
        output.say(line)
    if result.ok:
        checks = "checksums match" if result.has_checksums else "but the format has no checksums"
        output.say(f"ok: {output.counted(result.checked, 'tensor')} read, {checks}")
    return 0 if result.ok else 1


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, help="Tolerance, as a share of the value in A.")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance, added to that.")
@options.as_json
@options.storage
def diff(
    a: str, b: str, rtol: float | None, atol: float, as_json: bool, storage_options: StorageOptions
) -> int:
    """Compare two sources, of any formats, tensor by tensor.

    Two traces are compared layer by layer, to find where a port goes wrong.
    The exit status is 1 if they differ.

    \b
    Example:
      weightpack diff run/ model.npz --atol 1e-6
    """
    with opened(a, storage_options) as first, opened(b, storage_options) as second:
        if trace.INDEX in first.tensors and trace.INDEX in second.tensors:
            rtol = comparison.RTOL if rtol is None else rtol
            return _show_traces(comparison.compare(first, second, {}, rtol, atol), as_json)
        with output.progress_bar("Comparing"):
            result = _api.diff(Archive(first), Archive(second), rtol=rtol or 0.0, atol=atol)
    if as_json:
        output.as_json(plain_json.pack({"equal": result.equal, **asdict(result)}))
        return 0 if result.equal else 1
    rows = [("removed", name, "") for name in result.removed]
    rows += [("added", name, "") for name in result.added]
    rows += [("changed", name, _described(change)) for name, change in result.changed.items()]
    rows += [("close", name, _described(change)) for name, change in result.close.items()]
    output.table(rows)
    counts = f"{len(result.added):,} added, {len(result.removed):,} removed"
    output.say("equal" if result.equal else f"{counts}, {len(result.changed):,} changed")
    return 0 if result.equal else 1


def _show_traces(result: comparison.TraceDiff, as_json: bool) -> int:
    if as_json:
        layers = [row._asdict() for row in result.layers]
        output.as_json(plain_json.pack(asdict(result) | {"layers": layers}))
    else:
        for line in str(result).split("\n"):
            output.say(line)
    return 0 if result.equal else 1


def _described(change: Change) -> str:
    kinds = {"dtype": change.dtypes, "shape": change.shapes}
    parts = [f"{kind} {old} -> {new}" for kind, (old, new) in kinds.items() if old != new]
    if change.differing:
        parts.append(f"{change.differing:,} of {math.prod(change.shapes[0]):,} values")
    if change.max_abs:
        parts.append(f"max abs {output.number(change.max_abs)}")
        parts.append(f"max rel {output.number(change.max_rel)}")
    return ", ".join(parts)

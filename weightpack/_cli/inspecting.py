"""The commands that only read."""

import math
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from weightpack import _api, _edits
from weightpack._archive import Archive
from weightpack._cli import options, output
from weightpack._compare.difference import Change
from weightpack._compare.statistics import Statistics, measure
from weightpack._core import plain_json, progress
from weightpack._core.errors import UsageError, WeightpackError
from weightpack._opening import opened
from weightpack._runs.steps import Steps, steps_of
from weightpack._storage import StorageOptions, locate

if TYPE_CHECKING:
    from weightpack._traces.comparison import TraceDiff

_STEPS_WITH_METRICS = 5


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--tree", is_flag=True, help="Show the hierarchy, with slots and repeats folded.")
@click.option("--depth", type=click.IntRange(min=1), metavar="N", help="A tree of N levels.")
@click.option("--layers", is_flag=True, help="Show the model's layers, from its graph.")
@options.graph
@options.include
@options.exclude
@options.no_optimizer
@options.as_json
@click.option("--stats", is_flag=True, help="Read the data: min, max, mean, deviation, NaN, inf.")
@options.storage
def ls(
    sources: tuple[str, ...],
    tree: bool,
    depth: int | None,
    layers: bool,
    graph: str | None,
    as_json: bool,
    stats: bool,
    storage_options: StorageOptions,
    **selection: Any,
) -> None:
    """List the tensors, with totals by role, without reading them.

    For a run's folder, it lists the newest step and names the others. On a terminal, the list
    is fitted to the width and followed by the metadata. Piped, each name is whole.

    \b
    Examples:
      weightpack ls run/ --tree
      weightpack ls saved_model/ --layers
      weightpack ls model.npz --stats --include 'encoder/*'
    """
    from weightpack._cli import listing

    tree = tree or depth is not None
    if layers:
        if tree or stats or any(selection.values()):
            raise click.UsageError(
                "--layers shows the whole model, so it goes only with --graph and --json."
            )
        _list_layers(sources, graph, as_json, storage_options)
        return
    if graph is not None:
        raise click.UsageError("--graph is for --layers.")
    if tree and as_json:
        raise click.UsageError("--json lists every tensor, so it takes no --tree or --depth.")
    steps: list[int] = []
    statistics: dict[str, Statistics] = {}
    with opened(sources, storage_options) as whole, output.progress_bar("Reading"):
        contents = _edits.selected(whole.without_variants(), **selection)
        with suppress(UsageError):  # several runs share the folder
            steps = [step for step, _ in steps_of(sources[0], None, storage_options)]
        if stats:
            contents.announce()
            statistics = {n: measure(t) for n, t in progress.watched(contents).tensors.items()}
    if as_json:
        listing.as_json(contents, steps, statistics)
        return
    if tree:
        listing.as_tree(contents, statistics, depth)
    else:
        listing.as_list(contents, statistics)
    listing.totals(contents, steps)
    if tree or output.terminal_width():
        has_history = len(steps) > 1 and "metrics" in contents.metadata
        listing.metadata(
            contents, _last_metrics(sources[0], storage_options) if has_history else {}
        )


def _list_layers(
    sources: tuple[str, ...], graph: str | None, as_json: bool, storage_options: StorageOptions
) -> None:
    from weightpack._cli import layers

    with opened(sources, storage_options, graph) as contents:
        (layers.as_json if as_json else layers.as_table)(contents, Archive(contents).layers)


def _last_metrics(folder: str, storage_options: StorageOptions) -> dict[int, dict[str, Any]]:
    steps = Steps(locate(folder, storage_options), None)
    try:
        last = steps.look(
            lambda run: steps.readable(run, islice(run.newest_first(), _STEPS_WITH_METRICS))
        )
    except WeightpackError:  # an older step's trouble is no reason to fail the listing
        return {}
    return {checkpoint.step: checkpoint.metrics for checkpoint in last}


@click.command()
@click.argument("source")
@click.argument("tensor")
@click.argument("cut", metavar="[SLICE]", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Print every value, however many.")
@options.storage
def show(
    source: str,
    tensor: str,
    cut: tuple[str, ...],
    everything: bool,
    storage_options: StorageOptions,
) -> None:
    """Print a tensor's values and statistics.

    A SLICE is written as in NumPy, with whole numbers, ranges and '...'. It may also be joined to
    the name. On a terminal, a histogram follows.

    \b
    Examples:
      weightpack show run/ net/fc1/bias
      weightpack show run/ net/fc1/kernel '[0, :4]'
    """
    from weightpack._cli import values

    with opened(source, storage_options) as contents:
        values.show(contents, tensor, " ".join(cut), everything)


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
    from weightpack._traces import comparison, trace  # which the other commands need not wait for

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


def _show_traces(result: "TraceDiff", as_json: bool) -> int:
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

"""The commands that write an archive."""

import os
import warnings
from typing import Any

import click

from weightpack import _api, _edits
from weightpack._cli import options, output
from weightpack._core.contents import Contents
from weightpack._core.errors import WeightpackError
from weightpack._formats import writing
from weightpack._formats.payloads import WriteOptions
from weightpack._opening import opened
from weightpack._storage import StorageOptions, locate


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("destination")
@options.force
@options.format
@options.compress
@click.option("-n", "--dry-run", is_flag=True, help="Show what would become of each tensor.")
@click.option("--use-ema", is_flag=True, help="Put each moving average in its weight's place.")
@options.include
@options.exclude
@options.no_optimizer
@click.option("--clean-names", is_flag=True, help="Make names readable.")
@click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    callback=options.pairs,
    help="Rename whole leading components.",
)
@click.option(
    "--rules", metavar="FILE", help="JSON rules: regex renames, drops and changes of shape."
)
@click.option("--dtype", metavar="TYPE", help="Cast weights to float16, bfloat16 or float32.")
@options.graph
@options.no_graph
@click.option(
    "--metadata",
    metavar="KEY=VALUE",
    multiple=True,
    callback=options.pairs,
    help="Add this text to the metadata.",
)
@options.storage
def convert(
    sources: tuple[str, ...],
    destination: str,
    force: bool,
    format: str | None,
    compress: bool,
    dry_run: bool,
    graph: str | None,
    metadata: dict[str, str],
    storage_options: StorageOptions,
    **edits: Any,
) -> None:
    """Convert weights to another format, with edits on the way.

    The ending of DESTINATION gives its format: .npz, .h5, .hdf5, .safetensors, .pt, .ckpt,
    .ckpt-N, or none for a directory. Several sources are merged. Edits apply in the order listed
    below, and slots and averages follow their weight.

    \b
    Examples:
      weightpack convert run/ model.npz
      weightpack convert run/ small.npz --no-optimizer --dtype float16
      weightpack convert model.npz out/model.ckpt --rename net=encoder
    """
    if "" in metadata:
        raise click.BadParameter("expected KEY=VALUE, found no key", param_hint="'--metadata'")
    if dry_run:
        location = locate(destination, storage_options)
        writing.choose(location, format, WriteOptions(True, compress))
        with opened(sources, storage_options, graph) as contents:
            writing.settle(contents, location, format, WriteOptions(True, compress))
            _show_fates(contents, edits)
        return
    with output.progress_bar("Converting"):
        _api.convert(
            sources,
            destination,
            format=format,
            overwrite=force,
            compress=compress,
            metadata=metadata,
            graph=graph,
            storage_options=storage_options,
            **edits,
        )
    if os.isatty(2) or os.isatty(1):
        (output.tell if os.isatty(2) else output.say)(_written(destination, storage_options))


def _written(destination: str, storage: StorageOptions) -> str:
    """Says what was written, from the destination's own header: a format may leave some out."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with opened(destination, storage) as found:
                count = output.counted(len(found.without_variants().tensors), "tensor")
                return f"Wrote {count}, {output.size(found.nbytes)}, to {found.origin}"
    except (WeightpackError, OSError):  # the right to write there is no right to read
        return f"Wrote {locate(destination, storage)}"


def _show_fates(before: Contents, edits: dict[str, Any]) -> None:
    after, origins = _edits.apply(before, **edits)
    new_names: dict[str, list[str]] = {}
    for name in after.tensors:
        for origin in origins.get(name, (name,)):
            new_names.setdefault(origin, []).append(name)
    rows = []
    for name, old in before.tensors.items():
        if name not in new_names:
            rows.append(("drop", name, old.describe(), "", ""))
        for new_name in new_names.get(name, ()):
            new = after.tensors[new_name]
            if new_name == name and new is old:
                rows.append(("keep", name, old.describe(), "", ""))
                continue
            action = "rename" if new is old else "change"
            rows.append((action, name, old.describe(), f"-> {new_name}", new.describe()))
    output.table(rows)
    total = output.counted(len(before.tensors), "tensor")
    output.say(
        f"Would write {len(after.tensors):,} of {total}, "
        f"{output.size(after.nbytes)} of {output.size(before.nbytes)}."
    )


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    "destination",
    metavar="DESTINATION",
    required=True,
    help="Where to write, as for convert.",
)
@options.force
@options.format
@options.compress
@options.no_optimizer
@options.no_graph
@options.storage
def average(
    sources: tuple[str, ...],
    destination: str,
    force: bool,
    storage_options: StorageOptions,
    **rest: Any,
) -> None:
    """Write the mean of several checkpoints' weights.

    Floating-point weights are summed in float64. Integers and the optimizer's state come from
    the source with the highest step, or else from the last.

    \b
    Example:
      weightpack average run/step-800.npz run/step-900.npz -o mean.npz
    """
    with (
        _api.average(sources, storage_options=storage_options) as mean,
        output.progress_bar("Averaging"),
    ):
        _api.convert(mean, destination, overwrite=force, storage_options=storage_options, **rest)

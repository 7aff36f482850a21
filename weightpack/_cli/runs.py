"""The commands for a training run and for TensorBoard."""

from typing import Any

import click

from weightpack import _api
from weightpack._cli import options, output
from weightpack._core.errors import NotFoundError
from weightpack._storage import StorageOptions, locate


@click.command()
@click.argument("directory")
@click.option("--keep-last", type=int, metavar="N", help="Keep the last N steps.")
@click.option("--keep-every", type=int, metavar="N", help="Keep each step that is a multiple of N.")
@click.option("--keep-best", type=int, metavar="N", help="Keep the N steps with the best metric.")
@click.option("--metric", default="loss", show_default=True, help="What ranks the steps.")
@click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Which end is best. By default, what the metric's name makes clear.",
)
@click.option("--foreign", is_flag=True, help="Delete other tools' checkpoints too.")
@options.pattern
@click.option("-n", "--dry-run", is_flag=True, help="Only show what would be deleted.")
@options.storage
def prune(directory: str, foreign: bool, dry_run: bool, **settings: Any) -> None:
    """Delete the checkpoints that a run no longer needs.

    A step stays if any --keep option keeps it, and the newest whole one always does. Only what
    CheckpointManager saved is deleted, unless --foreign is given. TensorFlow's state file is then
    kept true.

    \b
    Example:
      weightpack prune run/ --keep-last 3 --keep-every 10000 --dry-run
    """
    from weightpack._runs.manager import CheckpointManager

    if all(settings[f"keep_{kind}"] is None for kind in ("last", "every", "best")):
        raise click.UsageError("Say what to keep, with --keep-last, --keep-every or --keep-best.")
    run = CheckpointManager(directory, **settings)
    if not (steps := run.steps()):
        raise NotFoundError(
            f"{locate(directory, settings['storage_options'])} holds no numbered checkpoints. "
            "Check the path, or say how they are named with --pattern."
        )
    deleted = run.prune(foreign=foreign, dry_run=dry_run)
    gone = "would delete" if dry_run else "deleted"
    output.table([(gone if step in deleted else "keep", f"step {step}") for step in steps])
    if not foreign and set(run.prune(foreign=True, dry_run=True)) - set(deleted):
        output.tell("Some checkpoints are another tool's. To prune those too, add --foreign.")


@click.command()
@click.argument("source")
@click.argument("tensor")
@click.argument("logdir")
@click.option("--labels", metavar="FILE", help="A label a line, or TSV or CSV with a header row.")
@click.option("--images", metavar="FILE", help="A .npy of (points, height, width[, channels]).")
@click.option("--name", help="The embedding's name in TensorBoard. By default, the tensor's.")
@options.storage
def projector(
    source: str,
    tensor: str,
    logdir: str,
    name: str | None,
    storage_options: StorageOptions,
    **extras: Any,
) -> None:
    """Show a 2-D tensor in TensorBoard's projector.

    Several embeddings can share LOGDIR, and its other files are left alone.

    \b
    Example:
      weightpack projector run/ embedding/embeddings logs/ --labels words.txt
    """
    from weightpack import tensorboard

    with _api.open(source, storage_options=storage_options) as archive:
        tensorboard.projector(archive[tensor], logdir, name=name or tensor, **extras)
    output.tell(f"To see it, run: tensorboard --logdir {locate(logdir)}")


@click.command()
@click.argument("source")
@click.argument("logdir")
@options.pattern
@options.storage
def summaries(source: str, logdir: str, **settings: Any) -> None:
    """Show a run's weights in TensorBoard, step by step.

    Each weight gets its mean and its histogram, at each step.

    \b
    Example:
      weightpack summaries run/ logs/
    """
    from weightpack import tensorboard

    steps = output.counted(len(tensorboard.summaries(source, logdir, **settings)), "step")
    shown = locate(logdir, settings["storage_options"])
    output.tell(f"Wrote {steps}. To see them, run: tensorboard --logdir {shown}")

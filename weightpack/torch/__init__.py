"""Capture the state of a PyTorch module, and restore it, from any framework's weights."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from weightpack._archive import Archive, Source
from weightpack._core.contents import Layout
from weightpack._core.errors import import_extra
from weightpack._edits.renaming import Rename
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Globs, Matching, Options, Transforms
from weightpack._restore.report import Report
from weightpack._storage import PathLike, StorageOptions

import_extra("torch", "torch")

from weightpack.torch._target import describe  # noqa: E402
from weightpack.torch._tracing import traced  # noqa: E402

__all__ = ["capture", "restore", "trace"]


def capture(module: Any, optimizer: Any = None, *, extra: Extra | None = None) -> Archive:
    """Take a snapshot of a PyTorch module, and of its optimizer's state.

    The optimizer's schedulers are included. With FSDP, FSDP2 or ZeRO, every process must call
    this, and each gets the whole state.

    Args:
        module: A `torch.nn.Module`.
        optimizer: Its optimizer, or a list or dict of them.
        extra: Further objects to keep, by name, such as a scheduler, a random generator or a dict.

    Returns:
        An `Archive`, to pass to `weightpack.save`, `CheckpointManager.save` or a `restore`.

    Raises:
        UsageError: An argument is not of a kind whose state can be captured.
        UnsupportedError: Some of the state could only be pickled.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> model = torch.nn.Linear(3, 2)
        >>> wp.save("model.npz", wp.torch.capture(model))
        >>> sorted(wp.load("model.npz"))
        ['bias', 'weight']
    """
    live = describe(module, optimizer)
    with live.agreement() if live.spread.is_gathered else nullcontext():
        extra = extras.with_schedulers(extra, live.schedulers())
        snapshot = extras.captured(live.snapshot(), extra)
    if live.spread.is_gathered:
        snapshot = extras.with_all_processes(snapshot, live.spread.from_all)
    return Archive(snapshot)


def restore(
    source: Source,
    module: Any,
    optimizer: Any = None,
    *,
    rename: Rename | None = None,
    strict: bool = True,
    reshape: bool = False,
    resize: Globs = (),
    reset_optimizer: bool = False,
    hyperparameters: bool | None = None,
    extra: Extra | None = None,
    layout: Layout | None = None,
    transforms: Transforms | None = None,
    match: Matching = "auto",
    example: Any = None,
    check: bool = True,
    graph: PathLike | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Load any framework's weights into a PyTorch module, and into its optimizer.

    Nothing is assigned unless the whole plan holds and the data has passed its checksums.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        module: A `torch.nn.Module`.
        optimizer: Its optimizer, or a list or dict of them.
        rename: Old to new leading components of names, as a mapping, or a function of a name.
        strict: If false, load what fits and report the rest.
        reshape: Allow another shape with the same number of elements.
        resize: Globs of weights or layers that may have grown or shrunk. The shared part is loaded.
        reset_optimizer: Set slots and step as at the start of training, whatever was saved.
        hyperparameters: Whether the optimizer takes the saved learning rate and other settings. By
            default it does, unless it is reset or `strict=False` leaves weights unloaded.
        extra: Objects to fill in place, by their names in a capture or keys in a checkpoint. None
            stands for a saved state that you do without.
        layout: "tf", "torch" or "flax": whose order of axes the source has, if it does not say.
        transforms: By a weight's name or a glob, a function from the stored array to its value, in
            place of the usual conversion. A second parameter gets the source's tensors.
        match: "auto" pairs by structure where both sides have one, and "name" only by name. "infer"
            also pairs the remaining layers by their kinds, shapes and order.
        example: An input to run the model on, which shows the order of its layers for "infer", and
            how it flattens and pads.
        check: Whether to run the source's graph on `example` too, and refuse a model that differs.
        graph: A file with the source's graph, such as a `.meta`, if the source carries none.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A `Report` of what was loaded, missing, mismatched, unused, reset and changed.

    Raises:
        RestoreError: The source does not fit. The error's `report` says where.
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UsageError: An argument is not of the kind described.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> model = torch.nn.Linear(3, 2)
        >>> wp.save("model.npz", wp.torch.capture(model))
        >>> report = wp.torch.restore("model.npz", model)
        >>> sorted(report.loaded)
        ['bias', 'weight']
    """
    options = Options.among(locals())
    live = describe(module, optimizer)
    if reset_optimizer:  # a new training may bring a new temperature
        live.optional |= dict.fromkeys(live.hints)
    return pipeline.restore(source, live, options)


def trace(module: Any, example: Any) -> Archive:
    """Record what each layer with weights takes and gives on an example.

    The model runs once, in inference mode, and is left as it was.

    Args:
        module: A `torch.nn.Module`.
        example: An input with its batch axis: a tensor or an array, a tuple of arguments, or a dict
            of keywords.

    Returns:
        An `Archive`, to pass to `weightpack.diff_traces` or to save.

    Raises:
        UsageError: The model can't be run on the example.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
        >>> trace = wp.torch.trace(model, torch.ones(1, 3))
        >>> wp.diff_traces(trace, trace).equal
        True
    """
    return Archive(traced(module, describe(module, None).contents, example))

"""Capture and restore Keras 3 models on any backend, and save and resume `fit`."""

from __future__ import annotations

from typing import Any

from weightpack._archive import Archive, Source
from weightpack._core.contents import Layout
from weightpack._core.errors import import_extra
from weightpack._edits.renaming import Rename
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Globs, Matching, Options, Transforms
from weightpack._restore.report import Report
from weightpack._storage import PathLike, StorageOptions
from weightpack._tracked.describing import describe, traced

import_extra("keras", "keras")

from weightpack.keras._callback import Callback  # noqa: E402

__all__ = ["Callback", "capture", "restore", "trace"]


def capture(model: Any, optimizer: Any = None, *, extra: Extra | None = None) -> Archive:
    """Take a snapshot of a Keras 3 model, and of its optimizer's state.

    Args:
        model: A built model or layer, on any backend.
        optimizer: Its optimizer, or a list or dict of them.
        extra: Further objects to keep, by name, such as a scheduler, a random generator or a dict.

    Returns:
        An `Archive`, to pass to `weightpack.save`, `CheckpointManager.save` or a `restore`.

    Raises:
        UsageError: An argument is not of a kind whose state can be captured.

    Example:
        >>> import weightpack as wp
        >>> import keras
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
        >>> wp.save("model.npz", wp.keras.capture(model))
        >>> sorted(wp.load("model.npz"))
        ['fc/bias', 'fc/kernel']
    """
    return Archive(extras.captured(describe(model, optimizer).snapshot(), extra))


def restore(
    source: Source,
    model: Any,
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
    """Load any framework's weights into a Keras 3 model, and into its optimizer.

    Nothing is assigned unless the whole plan holds and the data has passed its checksums.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        model: A built model or layer, on any backend.
        optimizer: Its optimizer, or a list or dict of them.
        rename: Old to new leading components of names, as a mapping, or a function of a name.
        strict: If false, load what fits and report the rest.
        reshape: Allow another shape with the same number of elements.
        resize: Globs of weights or layers that may have grown or shrunk. The shared part is loaded.
        reset_optimizer: Set slots and step as at the start of training, whatever was saved.
        hyperparameters: Whether the optimizer takes the saved learning rate and other settings. By
            default it does, unless it is reset or `strict=False` leaves weights unloaded.
        extra: The objects that `capture` got as `extra`, by name, to fill in place.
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
        >>> import keras
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
        >>> wp.save("model.npz", wp.keras.capture(model))
        >>> report = wp.keras.restore("model.npz", model)
        >>> sorted(report.loaded)
        ['fc/bias', 'fc/kernel']
    """
    options = Options.among(locals())
    return pipeline.restore(source, describe(model, optimizer), options)


def trace(model: Any, example: Any) -> Archive:
    """Record what each layer with weights takes and gives on an example.

    The model runs once, in inference mode, and is left as it was.

    Args:
        model: A built Keras model.
        example: An input with its batch axis: an array, a list or dict of inputs, a tuple of
            arguments, or a dict of keywords.

    Returns:
        An `Archive`, to pass to `weightpack.diff_traces` or to save.

    Raises:
        UsageError: The model can't be run on the example.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> import keras
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
        >>> trace = wp.keras.trace(model, np.ones((1, 3), "float32"))
        >>> wp.diff_traces(trace, trace).equal
        True
    """
    return Archive(traced(model, example))

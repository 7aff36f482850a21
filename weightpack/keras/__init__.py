"""Capture and restore Keras 3 models on any backend, and save and resume `fit`."""

from typing import Any

from weightpack._archive import Archive
from weightpack._core.contents import Layout
from weightpack._core.errors import import_extra
from weightpack._edits.renaming import Rename
from weightpack._opening import Source
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Globs, Matching, Options, Transforms
from weightpack._restore.report import Report
from weightpack._storage import StorageOptions
from weightpack._tracked.describing import describe
from weightpack._tracked.tracing import traced

import_extra("keras", "keras")

from weightpack.keras._callback import Callback  # noqa: E402

__all__ = ["Callback", "capture", "restore", "trace"]


def capture(model: Any, optimizer: Any = None, *, extra: Extra | None = None) -> Archive:
    """A snapshot of a model's variables and of its optimizer's, for `weightpack.save`."""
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
    hyperparameters: bool = False,
    extra: Extra | None = None,
    layout: Layout | None = None,
    transforms: Transforms | None = None,
    match: Matching = "auto",
    example: Any = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Load a source into a model, and into its optimizer.

    Nothing is assigned unless the whole plan holds and the data has passed its checksums.
    """
    options = Options.among(locals())
    return pipeline.restore(source, describe(model, optimizer), options)


def trace(model: Any, example: Any) -> Archive:
    """What each layer with weights takes and gives on an example, for `weightpack.diff_traces`.

    The model runs once, in inference mode, and is left as it was.

    example: an array, a list or dict of inputs, a tuple of arguments, or a dict of keywords.
    """
    return Archive(traced(model, example))

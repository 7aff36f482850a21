"""Capture the state of a PyTorch module, and restore it, from any framework's weights."""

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

import_extra("torch", "torch")

from weightpack.torch._target import describe  # noqa: E402
from weightpack.torch._tracing import traced  # noqa: E402

__all__ = ["capture", "restore", "trace"]


def capture(module: Any, optimizer: Any = None, *, extra: Extra | None = None) -> Archive:
    """A snapshot of a module's `state_dict` and of its optimizer's state, for `weightpack.save`."""
    return Archive(extras.captured(describe(module, optimizer).snapshot(), extra))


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
    hyperparameters: bool = False,
    extra: Extra | None = None,
    layout: Layout | None = None,
    transforms: Transforms | None = None,
    match: Matching = "auto",
    example: Any = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Load a source into a module, and into its optimizer.

    Nothing is assigned unless the whole plan holds and the data has passed its checksums.

    rename: a mapping from old to new leading components, or a function of a weight's name.
    strict: if false, load what fits and report the rest.
    reshape: allow another shape with the same number of elements.
    reset_optimizer: set slots and step as at the start of training, whatever the source holds.
    layout: "tf" or "torch", for a source that does not record whose order of axes it has.
    transforms: by parameter name, a function from the stored array to the parameter's value.
        It replaces the layer's own conversion, and is applied to the slots too.
    """
    options = Options.among(locals())
    return pipeline.restore(source, describe(module, optimizer), options)


def trace(module: Any, example: Any) -> Archive:
    """What each layer with weights takes and gives on an example, for `weightpack.diff_traces`.

    The module runs once, in inference mode, and is left as it was.

    example: a tensor or an array, a tuple of arguments, or a dict of keywords.
    """
    return Archive(traced(module, example))

"""Capture the state of a live TensorFlow or Keras model, and restore it."""

from typing import Any

from weightpack._archive import Archive
from weightpack._core.contents import Layout
from weightpack._core.errors import import_extra, some, warn
from weightpack._edits.renaming import Rename
from weightpack._opening import Source
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Globs, Matching, Options, Transforms
from weightpack._restore.report import Report
from weightpack._restore.target import Target
from weightpack._storage import StorageOptions
from weightpack._tracked.describing import describe
from weightpack._tracked.tracing import traced

_tf1 = import_extra("tensorflow", "tf").compat.v1

__all__ = ["capture", "restore", "trace"]


def capture(
    target: Any, optimizer: Any = None, *, session: Any = None, extra: Extra | None = None
) -> Archive:
    """A snapshot of a target's variables and of its optimizer's, for `weightpack.save`.

    The target is a `tf.compat.v1.Session`, a Keras model, a `tf.Module`, a `tf.train.Checkpoint`,
    or a list or dict of variables. Graph-mode variables need `session`, or a default one.
    """
    return Archive(extras.captured(_describe(target, optimizer, session).snapshot(), extra))


def restore(
    source: Source,
    target: Any,
    optimizer: Any = None,
    *,
    session: Any = None,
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
    """Load a source into a target of a kind that `capture` takes, and into its optimizer.

    Nothing is assigned unless the whole plan holds and the data has passed its checksums.

    rename: a mapping from old to new leading components, or a function of a weight's name.
    strict: if false, load what fits and report the rest.
    reshape: allow another shape with the same number of elements.
    reset_optimizer: set slots and step as at the start of training, whatever the source holds.
    match: "auto" goes by structure where both sides have one, and "name" never does.
    """
    options = Options.among(locals())
    return pipeline.restore(source, _describe(target, optimizer, session), options)


def trace(model: Any, example: Any) -> Archive:
    """What each layer with weights takes and gives on an example, for `weightpack.diff_traces`.

    The model runs once, in inference mode, and is left as it was.

    example: an array, a list or dict of inputs, a tuple of arguments, or a dict of keywords.
    """
    return Archive(traced(model, example))


def _describe(target: Any, optimizer: Any, session: Any) -> Target:
    if not isinstance(target, _tf1.Session | _tf1.InteractiveSession):
        return describe(target, optimizer, session)
    saveables = target.graph.get_collection("saveable_objects")
    if others := [getattr(saveable, "name", saveable) for saveable in saveables]:
        warn(f"The graph holds state that is no variable, which is left out: {some(others)}.")
    return describe(target.graph.get_collection("variables"), optimizer, target, is_whole=True)

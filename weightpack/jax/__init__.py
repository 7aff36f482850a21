"""Capture trees of parameters and their optax state, and fill them from any framework's weights."""

from typing import Any

from weightpack._archive import Archive
from weightpack._core.contents import Layout
from weightpack._core.errors import import_extra, warn
from weightpack._edits.renaming import Rename
from weightpack._opening import Source
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Globs, Matching, Options, Transforms
from weightpack._restore.report import Report
from weightpack._storage import StorageOptions

import_extra("jax", "jax")

from weightpack.jax._target import describe  # noqa: E402

__all__ = ["capture", "restore"]


def capture(params: Any, opt_state: Any = None, *, extra: Extra | None = None) -> Archive:
    """A snapshot of a pytree or an nnx module, and of its optax state, for `weightpack.save`."""
    return Archive(extras.captured(describe(params, opt_state).snapshot(), extra))


def restore(
    source: Source,
    params: Any,
    opt_state: Any = None,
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
    storage_options: StorageOptions = None,
) -> tuple[Any, Any, Report]:
    """New parameters and a new optimizer state with the source's values, and a report.

    They have the structure, dtypes and sharding of those given, which are not changed.

    rename: a mapping from old to new leading components, or a function of a weight's name.
    strict: if false, load what fits and report the rest.
    reshape: allow another shape with the same number of elements.
    resize: globs of the leaves that may be larger or smaller than the source's.
    reset_optimizer: set slots and counts as at the start of training, whatever the source holds.
    hyperparameters: assign the saved rates to a state from `optax.inject_hyperparams`.
    extra: by name, further objects to fill in, such as random generators.
    layout: "tf", "torch" or "flax", for a source that does not record whose order of axes it has.
    transforms: by a leaf's path, a function from the stored array to the leaf's value.
        It replaces the layer's own conversion, and is applied to the slots too.
    """
    options = Options.among(locals())
    live = describe(params, opt_state)
    if hyperparameters and not any(t.injected or t.scheduled for t in live.trainers.values()):
        warn("No hyperparameters can be assigned: that takes a state from inject_hyperparams.")
    report = pipeline.restore(source, live, options)
    new_params, new_state = live.results
    return new_params, new_state, report

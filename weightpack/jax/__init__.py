"""Capture trees of parameters and their optax state, and fill them from any framework's weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from weightpack._archive import Archive, Source
from weightpack._core.contents import Layout
from weightpack._core.errors import UsageError, import_extra, warn
from weightpack._edits.renaming import Rename
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Globs, Matching, Options, Transforms
from weightpack._restore.report import Report
from weightpack._storage import PathLike, StorageOptions

import_extra("jax", "jax")

from weightpack.jax._running import own_apply, traced  # noqa: E402
from weightpack.jax._target import CANNOT_RUN, describe  # noqa: E402

__all__ = ["capture", "restore", "trace"]


def capture(params: Any, opt_state: Any = None, *, extra: Extra | None = None) -> Archive:
    """Take a snapshot of a tree of JAX parameters, and of its optimizer's state.

    Args:
        params: A pytree of arrays, or a Flax nnx module.
        opt_state: Its optax state.
        extra: Further objects to keep, by name, such as a scheduler, a random generator or a dict.

    Returns:
        An `Archive`, to pass to `weightpack.save`, `CheckpointManager.save` or a `restore`.

    Raises:
        UsageError: An argument is not of a kind whose state can be captured.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> import jax.numpy as jnp
        >>> params = {"w": jnp.ones(2)}
        >>> wp.save("model.npz", wp.jax.capture(params))
        >>> sorted(wp.load("model.npz"))
        ['w']
    """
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
    hyperparameters: bool | None = None,
    extra: Extra | None = None,
    layout: Layout | None = None,
    transforms: Transforms | None = None,
    match: Matching = "auto",
    example: Any = None,
    apply: Callable[..., Any] | None = None,
    check: bool = True,
    graph: PathLike | None = None,
    storage_options: StorageOptions = None,
) -> tuple[Any, Any, Report]:
    """Load any framework's weights into a tree of JAX parameters, and into its optimizer.

    Nothing is assigned unless the whole plan holds and the data has passed its checksums.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        params: A pytree of arrays, or a Flax nnx module.
        opt_state: Its optax state.
        rename: Old to new leading components of names, as a mapping, or a function of a name.
        strict: If false, load what fits and report the rest.
        reshape: Allow another shape with the same number of elements.
        resize: Globs of weights or layers that may have grown or shrunk. The shared part is loaded.
        reset_optimizer: Set slots and step as at the start of training, whatever was saved.
        hyperparameters: Whether the optimizer takes the saved learning rate and other settings. By
            default it does, unless it is reset or `strict=False` leaves weights unloaded.
            Only a state from `optax.inject_hyperparams` has room for them.
        extra: The objects that `capture` got as `extra`, by name, to fill in place.
        layout: "tf", "torch" or "flax": whose order of axes the source has, if it does not say.
        transforms: By a weight's name or a glob, a function from the stored array to its value, in
            place of the usual conversion. A second parameter gets the source's tensors.
        match: "auto" pairs by structure where both sides have one, and "name" only by name. "infer"
            also pairs the remaining layers by their kinds, shapes and order.
        example: An input to run the model on, which shows the order of its layers for "infer". If
            the source has a graph, the restored model must give the graph's outputs on it.
        apply: How to run the model, as `apply(params, example)`: for linen, `model.apply`. An nnx
            module and a `TrainState` need none.
        check: If false, do not compare the outputs on `example` with those of the source's graph.
        graph: A file with the source's graph, such as a `.meta`, if the source carries none.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        New parameters, a new optimizer state and a `Report`. The first two have the structure,
        dtypes and sharding of those given, which are not changed.

    Raises:
        RestoreError: The source does not fit. The error's `report` says where.
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UsageError: An argument is not of the kind described.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> import jax.numpy as jnp
        >>> params = {"w": jnp.ones(2)}
        >>> wp.save("model.npz", wp.jax.capture(params))
        >>> params, _, report = wp.jax.restore("model.npz", params)
        >>> sorted(report.loaded)
        ['w']
    """
    options = Options.among(locals())
    live = describe(params, opt_state)
    live.apply = apply or own_apply(params)
    if example is not None and live.apply is None:
        raise UsageError(CANNOT_RUN)
    if hyperparameters and not any(t.injected or t.scheduled for t in live.trainers.values()):
        warn("No hyperparameters can be assigned: that takes a state from inject_hyperparams.")
    report = pipeline.restore(source, live, options)
    new_params, new_state = live.results
    return new_params, new_state, report


def trace(function_or_module: Any, example: Any) -> Archive:
    """Record what each Flax layer with weights takes and gives on an example.

    The model runs once, without `jit` and with Flax's layers in inference mode, and is left as it
    was. Of a function that calls no such layer, only the inputs and outputs are recorded.

    Args:
        function_or_module: An nnx module, a linen module from `model.bind(variables)`, or a
            function of the example.
        example: An input with its batch axis: an array, a tuple of arguments, or a dict of
            keywords.

    Returns:
        An `Archive`, to pass to `weightpack.diff_traces` or to save.

    Raises:
        UsageError: The model can't be run on the example.

    Example:
        >>> import weightpack as wp
        >>> import jax.numpy as jnp
        >>> trace = wp.jax.trace(jnp.tanh, jnp.ones((1, 3)))
        >>> wp.diff_traces(trace, trace).equal
        True
    """
    return Archive(traced(function_or_module, example))

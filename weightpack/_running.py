"""`run`: a source's own graph, evaluated in NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from weightpack._archive import Archive, OneSource, Source
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError
from weightpack._core.public import public
from weightpack._graph import reading
from weightpack._graph.ops import Graph
from weightpack._graph.running import extracting, feeding, own_ends
from weightpack._graph.running.program import Program
from weightpack._opening import opened
from weightpack._storage import StorageOptions

Outputs = str | Sequence[str] | None


@public
def run(
    source: Source,
    inputs: Any,
    *,
    outputs: Outputs = None,
    graph: OneSource | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Array]:
    """Run the model that a source carries, for inference, with NumPy alone.

    Dropout is off, and batch norms use their moving statistics.

    Args:
        source: Anything that `open` takes. An open `Archive` keeps its graph and its weights in
            memory, so later runs are quicker.
        inputs: One array, or a dict of them by name. Any tensor of the graph can be fed.
        outputs: The names of the tensors to compute. By default they are the model's own.
        graph: The model's graph, for a source that carries none.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        Each output, under the name that it was asked by.

    Raises:
        UsageError: There is no graph, an input is missing or does not fit, or a name is unknown.
        UnsupportedError: The outputs need ops that can't be run. The message names them all.
        DamagedError: The source is cut short or corrupt.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> import weightpack as wp
        >>> keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")]).save("a.keras")
        >>> wp.run("a.keras", np.ones((5, 3)))["fc"].shape
        (5, 2)
    """
    with runner_of(source, graph, storage_options) as runner:
        program, arrays = runner.prepared(inputs, outputs)
        return program(arrays)


class Runner:
    """Runs one source's graph, and remembers what it worked out for the last call."""

    def __init__(self, contents: Contents, keeps_weights: bool = False) -> None:
        self.contents, self._keeps_weights = contents, keeps_weights
        with reading.checking(contents):
            self.graph = _graph_of(contents)
        self._own_inputs = cache(partial(own_ends.own_inputs, self.graph))
        self._last: tuple[object, Program] | None = None

    def prepared(self, inputs: Any, outputs: Outputs = None) -> tuple[Program, dict[str, Array]]:
        """The program for these outputs, and its inputs by name."""
        asked = names_in(outputs)
        with reading.checking(self.contents):
            given = feeding.named_inputs(self.graph, inputs, partial(self._own_inputs, asked))
            call = asked, [(name, x.dtype, x.ndim or [x.item()]) for name, x in given.items()]
            if self._last is None or self._last[0] != call:
                extract = extracting.extract(self.graph, given, asked)
                self._last = call, Program(extract, self.contents, self._keeps_weights)
        return self._last[1], given


@contextmanager
def runner_of(source: Source, graph: OneSource | None, options: StorageOptions) -> Iterator[Runner]:
    if isinstance(source, Archive) and graph is None:
        source._runner = source._runner or Runner(source._contents, keeps_weights=True)
        yield source._runner
        return
    with opened(source, options, graph) as contents:
        yield Runner(contents)


def names_in(given: Outputs) -> tuple[str, ...] | None:
    if given is not None and not isinstance(given, str | Sequence | Mapping):
        raise UsageError(f"Expected a list of tensors' names, found {given!r:.60}.")
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


def _graph_of(contents: Contents) -> Graph:
    if (graph := reading.read(contents)) is None:
        raise UsageError(
            f"{contents.origin} has weights, but no graph of its model. Name one with graph= or "
            "--graph: a .meta or .pb file, a SavedModel, or a Keras model that is not subclassed."
        )
    return graph

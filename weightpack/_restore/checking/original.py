"""Runs the source's graph on a port's example, in each way that the example fits."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError, UsageError, WeightpackError, some
from weightpack._graph.ops import Edge, Op
from weightpack._graph.running.extracting import placeholder
from weightpack._graph.running.program import Program
from weightpack._restore.checking import layouts
from weightpack._restore.checking.stretch import Stretch
from weightpack._traces.graphs import GraphRecorder

_MOST_STARTS, _MOST_ARRANGEMENTS, _MOST_RUNS = 32, 64, 64


class Original(NamedTuple):
    trace: Contents
    stops: dict[str, set[Op]]
    """The trace's values that a port may return, each with the last layers that it comes from."""
    start: str
    """The tensors that were fed, if they are not the model's own inputs."""


def runs(stretch: Stretch, source: Contents, example: Sequence[Array]) -> Iterator[Original]:
    """Raises if there is none."""
    problems: list[WeightpackError] = []
    count = 0
    for start in islice(stretch.starts(), _MOST_STARTS):
        shapes = [stretch.layers.shapes.of(edge) for edge in start]
        for arrays in islice(layouts.arrangements(example, shapes), _MOST_ARRANGEMENTS):
            try:
                yield _run(stretch, source, dict(zip(start, arrays, strict=True)))
            except (UsageError, UnsupportedError) as error:
                problems.append(error)
            else:
                if (count := count + 1) == _MOST_RUNS:
                    return
    if not count:
        known = (list(map(stretch.layers.shapes.of, start)) for start in stretch.starts())
        wanted = next((f", and it takes {each}" for each in known if all(each)), "")
        found = [array.shape for array in example]
        cause = "".join(f" {problem}" for problem in problems[:1])
        raise UsageError(f"the example has the shapes {found}{wanted}.{cause}")


def _run(stretch: Stretch, source: Contents, given: dict[Edge, Array]) -> Original:
    fed = {edge: placeholder(edge, array) for edge, array in given.items()}
    for op in fed.values():
        op.attributes["shape"] = None  # the arrays fit it, but for the size of the batch
    extract, ends = stretch.extract(fed)
    recorder = _StopRecorder(source, Program(extract, source), ends)
    recorder.run({fed[edge].name: array for edge, array in given.items()})
    stops: dict[str, set[Op]] = {}
    for index, (edge, value) in enumerate(recorder.at_stops.items()):
        forms = [value, *(end(value) for end in _endings(stretch, value))]
        names = recorder.keep(f"stop_{index}", forms)
        stops |= dict.fromkeys(names, stretch.last_before(ends[edge.op]))
    inner = [edge.op.layer or edge.name for edge in given if edge.op.inputs]
    return Original(recorder.contents(), stops, some(inner) if inner else "")


class _StopRecorder(GraphRecorder):
    def __init__(self, source: Contents, program: Program, stops: dict[Op, Op]) -> None:
        super().__init__(source, program)
        self._stops, self.at_stops = stops, dict[Edge, Array]()

    def watch(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        super().watch(op, inputs, outputs)
        made = ((op[port], value) for port, value in enumerate(outputs))
        for edge, value in (*zip(op.inputs, inputs, strict=True), *made):
            if edge.op in self._stops and isinstance(value, np.ndarray):
                self.at_stops[edge] = value


def _endings(stretch: Stretch, value: Array) -> list[Callable[[Array], Array]]:
    """What a port may do to the logits, where the graph does the like or leaves it to its loss."""
    if value.dtype.kind != "f" or not value.ndim or not value.size:
        return []
    found: list[Callable[[Array], Array]] = [lambda x: np.asarray(x.argmax(-1))]
    if stretch.decides or not stretch.graph.outputs:
        found += [_log_softmax] * (not np.allclose(value.sum(-1), 1))  # not a softmax twice
    if not stretch.decides and not stretch.graph.outputs:
        found += [lambda x: np.exp(_log_softmax(x)), lambda x: np.exp(-np.logaddexp(0, -x))]
    return found


def _log_softmax(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, -1, keepdims=True))

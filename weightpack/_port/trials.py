"""Runs the original on inputs of two sizes, which shows each tensor's dtype and its free sizes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array, Shape
from weightpack._core.errors import UsageError, WeightpackError
from weightpack._graph.evaluating.movement import bounded
from weightpack._graph.ops import Edge, Op
from weightpack._graph.running import feeding
from weightpack._graph.running.program import Program
from weightpack._graph.shapes import FreeShape

Inputs = dict[str, Array]

_BATCH = 2
_FREE_SIZES = (96, 16, 224)  # most networks halve theirs five times, and many texts are short
_ID_COUNTS = (4, 2)


class Trial(NamedTuple):
    inputs: Inputs
    outputs: dict[str, Array]
    shapes: dict[Edge, Shape]
    dtypes: dict[Edge, np.dtype[Any]]


class Trials:
    def __init__(self, program: Program, example: Mapping[str, Array | None]) -> None:
        self._program, self._random = program, np.random.default_rng(0)
        self._placeholders = program.extract.inputs
        first = self._first({name: example[name] for name in self._placeholders})
        self.each = [first, self._second(first) or first]

    def shape(self, edge: Edge) -> FreeShape:
        return tuple(a if a == b else None for a, b in zip(*self.sizes(edge), strict=True))

    def sizes(self, edge: Edge) -> list[Shape]:
        """Its shape in each trial."""
        return [trial.shapes[edge] for trial in self.each]

    def dtype(self, edge: Edge) -> np.dtype[Any]:
        return self.each[0].dtypes[edge]

    def reached(self, edge: Edge) -> bool:
        """Whether it is an array in each trial, and of one rank."""
        ranks = {len(trial.shapes[edge]) if edge in trial.shapes else None for trial in self.each}
        return len(ranks) == 1 and None not in ranks

    def _run(self, inputs: Inputs) -> Trial:
        shapes, kinds = {}, {}

        def watch(op: Op, given: Sequence[Any], made: Sequence[Any]) -> None:
            for port, value in enumerate(made):
                if isinstance(value, np.ndarray):
                    shapes[op[port]], kinds[op[port]] = value.shape, value.dtype

        origin, fitted = self._program.extract.graph.origin, {}
        for name, op in self._placeholders.items():
            fitted[name] = feeding.fitted(origin, name, op, inputs[name])
            watch(op, (), [fitted[name]])
        return Trial(fitted, self._program(fitted, watch), shapes, kinds)

    def _first(self, example: Mapping[str, Array | None]) -> Trial:
        given = {name: value for name, value in example.items() if value is not None}
        if len(given) == len(example):
            return self._run(given)
        lacking, errors = {n: self._placeholders[n] for n in example if n not in given}, []
        for size, ids in product(_FREE_SIZES, _ID_COUNTS):
            made = {name: self._made_up(name, op, size, ids) for name, op in lacking.items()}
            try:
                return self._run(given | made)
            except UsageError as error:
                errors.append(error)
        raise UsageError(f"{errors[0]} That input was made up. {_give_one(next(iter(lacking)))}")

    def _made_up(self, name: str, op: Op, size: int, ids: int) -> Array:
        stated, dtype = op.attributes["shape"], dtypes.BY_NAME.get(op.attributes["dtype"])
        if stated is None or dtype is None:
            origin = self._program.extract.graph.origin
            raise UsageError(f"{origin} does not state the shape of {name!r}. {_give_one(name)}")
        shape = bounded([n or (size if axis else _BATCH) for axis, n in enumerate(stated)])
        if dtype.is_float:
            return np.asarray(self._random.random(shape, np.float32))
        return np.asarray(self._random.integers(0, ids, shape)).astype(dtype.numpy)

    def _second(self, first: Trial) -> Trial | None:
        """Most graphs that state a batch size work with any, so that is tried too."""
        stated = {op: op.attributes["shape"] for op in self._placeholders.values()}
        for op, shape in stated.items():
            op.attributes["shape"] = shape and (None, *shape[1:])
        tried = [{name: value.shape for name, value in first.inputs.items()}]
        for shapes in self._other_shapes(tried[0]):
            if shapes not in tried:
                tried.append(shapes)
                with suppress(WeightpackError):
                    found = self._run({n: _resized(x, shapes[n]) for n, x in first.inputs.items()})
                    if self._channels(found) == self._channels(first):
                        return found
        return None

    def _channels(self, trial: Trial) -> list[int]:
        """Given more channels, a convolution would not fail: it would take them as groups."""
        return [
            trial.shapes[op.inputs[0]][1 if op.attributes["channels_first"] else -1]
            for op in self._program.extract.ops
            if op.type == "Convolution" and op[0] in trial.shapes
        ]

    def _other_shapes(self, shapes: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
        """Those that change the most come first. If all axes grew alike, two could be confused."""
        changes = (
            lambda size, axis: size * 2 + 32 * (axis - 1) * (size > 32) + (axis - 1) * (size <= 32),
            lambda size, axis: size * 2,
            lambda size, axis: max(1, size // 2),
            lambda size, axis: size,
        )
        for frees_batch, change, keeps_last in product((True, False), changes, (False, True)):
            made = {}
            for name, shape in shapes.items():
                stated = self._placeholders[name].attributes["shape"] or (None,) * len(shape)
                batch = [_BATCH + (size == _BATCH) if frees_batch else size for size in shape[:1]]
                stated = (*stated[:-1], shape[-1]) if keeps_last and len(shape) > 2 else stated
                rest = (stated[axis] or change(shape[axis], axis) for axis in range(1, len(shape)))
                made[name] = (*batch, *rest)
            yield made


def _resized(example: Array, shape: Shape) -> Array:
    """The example's own values, which are valid ids and lengths, repeated to fill the shape."""
    return np.resize(example, bounded(shape))


def _give_one(name: str) -> str:
    return f"Give an example of it, with example= or --input '{name}=FILE.npy'."

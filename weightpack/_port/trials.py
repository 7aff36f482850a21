"""Runs the original at several sizes, which shows each tensor's dtype and its free sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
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

_Axis = tuple[str, int]
"""An input's name, and one of its axes."""
_Change = Callable[[int, int], int]
"""From an axis's size and its place to another size."""
_CHANGES: tuple[_Change, ...] = (
    lambda size, axis: size * 2 + (axis - 1) * (32 if size > 32 else 1),  # so that no two are alike
    lambda size, axis: size * 2,
    lambda size, axis: max(1, size // 2),
)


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
        self.each = [first]
        """Those that the written model is checked on."""
        self._all = [first]
        self._free = {
            (name, axis)
            for name, op in self._placeholders.items()
            for axis, size in enumerate(op.attributes["shape"] or [None] * first.inputs[name].ndim)
            if size is None
        }
        """The axes that the source leaves free."""
        self._vary()

    @cached_property
    def precisions(self) -> set[str]:
        """The dtypes of the weights."""
        weights = (op[0] for op in self._program.extract.ops if op.type == "Weight")
        return {self.dtype(edge).name for edge in weights if self.reached(edge)}

    @property
    def is_double(self) -> bool:
        return "float64" in self.precisions

    def shape(self, edge: Edge) -> FreeShape:
        axes = zip(*self.sizes(edge), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)

    def sizes(self, edge: Edge) -> list[Shape]:
        """Its shape in each trial."""
        return [trial.shapes[edge] for trial in self._all]

    def dtype(self, edge: Edge) -> np.dtype[Any]:
        return self.each[0].dtypes[edge]

    def reached(self, edge: Edge) -> bool:
        """Whether it is an array in each trial, and of one rank."""
        ranks = {len(trial.shapes[edge]) if edge in trial.shapes else None for trial in self._all}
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

    def _vary(self) -> None:
        """Changes every size that can change. One that never does is taken as fixed."""
        first = self.each[0]
        sizes = {(n, axis): s for n, x in first.inputs.items() for axis, s in enumerate(x.shape)}
        free = [key for key in sizes if key in self._free]
        for op in self._placeholders.values():
            op.attributes["shape"] = op.attributes["shape"] and (None, *op.attributes["shape"][1:])

        # Most graphs that state a batch size work with any, so that is tried first.
        batch = {key: _BATCH + (size == _BATCH) for key, size in sizes.items() if not key[1]}
        batches = [batch, {key: batch[key] for key in free if key in batch}]
        batches += [{key: size} for key, size in batch.items()]
        inner = [key for key in free if key[1]]

        def changed(change: _Change, keys: Sequence[_Axis]) -> dict[_Axis, int]:
            return {key: change(sizes[key], key[1]) for key in keys}

        if not self._add([batch | changed(change, inner) for change in _CHANGES]):
            # Some size is free only in name, as the channels of an input with no stated shape are.
            self._add(batches)
            for key in list(inner):
                if self._has_varied(key):
                    continue
                alike = [k for k in inner if (k[1], sizes[k]) == (key[1], sizes[key])]
                choices = product((alike, [key]), _CHANGES)
                if not self._add([changed(change, keys) for keys, change in choices]):
                    inner.remove(key)
        # Odd sizes show what is rounded, and sizes that differ between inputs what is not shared.
        odd = changed(lambda size, axis: size + 2 * axis - 1 + size % 2, inner)
        self._add([{key: size + 2 * n for n, (key, size) in enumerate(odd.items())}, odd])
        # Tiny ones show what is clipped, as `x[:, :10]` is. PyTorch may refuse them, unlike `run`.
        self._add([changed(lambda size, axis: 1 + axis, inner)], is_checked=False)

    def _channels(self, trial: Trial) -> list[int]:
        """Given more channels, a convolution would not fail: it would take them as groups."""
        return [
            trial.shapes[op.inputs[0]][1 if op.attributes["channels_first"] else -1]
            for op in self._program.extract.ops
            if op.type == "Convolution" and op[0] in trial.shapes
        ]

    def _has_varied(self, key: _Axis) -> bool:
        return self.shape(self._placeholders[key[0]][0])[key[1]] is None

    def _add(self, choices: Sequence[Mapping[_Axis, int]], is_checked: bool = True) -> bool:
        """Keeps the first choice of other sizes that the graph takes, if there is one."""
        first = self.each[0]
        for sizes in filter(None, (c for n, c in enumerate(choices) if c not in choices[:n])):
            try:
                trial = self._run({n: _resized(n, x, sizes) for n, x in first.inputs.items()})
            except WeightpackError:
                continue
            if self._channels(trial) != self._channels(first):
                continue
            if _has_same_ranks(first, trial) or (is_checked and self._free.issuperset(sizes)):
                self._all.append(trial)
                self.each += [trial] * is_checked
                return True
        return False


def _has_same_ranks(first: Trial, other: Trial) -> bool:
    ranks = [{edge: len(shape) for edge, shape in each.shapes.items()} for each in (first, other)]
    return ranks[0] == ranks[1]


def _resized(name: str, example: Array, sizes: Mapping[_Axis, int]) -> Array:
    """The example's own values, which are valid ids and lengths, repeated to fill the shape."""
    shape = [sizes.get((name, axis), size) for axis, size in enumerate(example.shape)]
    return np.resize(example, bounded(shape))


def _give_one(name: str) -> str:
    return f"Give an example of it, with example= or --input '{name}=FILE.npy'."

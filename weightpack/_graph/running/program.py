"""Evaluates the ops of an extract in order, and frees each tensor after its last use."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError, UsageError, WeightpackError, damaged
from weightpack._graph import reading
from weightpack._graph.evaluating import MISFITS, evaluate
from weightpack._graph.evaluating.movement import bounded
from weightpack._graph.ops import Edge, Op, in_order
from weightpack._graph.running import control, feeding, refusals
from weightpack._graph.running.extracting import Extract

Watcher = Callable[[Op, Sequence[Any], Sequence[Any]], None]
"""Is shown each op outside a loop, with its inputs and its outputs."""


class _Failure(NamedTuple):
    """An op's error. It counts only if an output needs it, which a `Cond` or a loop may not."""

    error: WeightpackError


_NOT_TAKEN = _Failure(UsageError("The tensor is in a branch that was not taken."))


def read_weight(op: Op, contents: Contents) -> Array:
    """In the dtype that the graph computes in, which a smaller copy of the source may not have."""
    value: Array = contents.tensors[op.attributes["tensor"]].read()[op.attributes.get("box", ...)]
    dtype = dtypes.BY_NAME.get(op.attributes.get("dtype") or "")
    return value.astype(dtype.numpy, copy=False) if dtype and dtype.is_float else value


class Program:
    def __init__(self, extract: Extract, contents: Contents, keeps_weights: bool = False) -> None:
        reading.refuse_other_model(extract.graph, contents, extract.ops)
        refusals.refuse_missing_inputs(extract)
        problems = {op: found for op in extract.ops if (found := refusals.problem_of(op))}
        refusals.refuse(extract, problems, "run")
        self.extract, self._contents = extract, contents
        self._weights: dict[Op, Array] | None = {} if keeps_weights else None
        self._loop_of = self._loops()
        self._blocks: dict[Op | None, list[Op]] = {}
        """The ops of each loop, and under None all others."""
        for op in extract.ops:
            if op.type not in ("Parameter", "Placeholder"):
                self._blocks.setdefault(self._loop_of[op], []).append(op)
        self._tests = {loop: self._test_of(loop) for loop in extract.ops if loop.type == "While"}
        self._freed_after = self._last_uses()
        self.guards = control.guards_of(extract.ops, extract.outputs.values(), self._loop_of)
        self.counters = {op: list(control.counters_of(op, self._loop_of)) for op in self._tests}

    def _loops(self) -> dict[Op, Op | None]:
        """An op is in the innermost loop on whose variables it depends."""
        ops = self.extract.ops
        loops = {op: rank for rank, op in enumerate(ops) if op.type == "While"}
        around = {each: {loop} for loop in loops for each in loop.attributes["parameters"]}
        for op in ops:
            if op.type == "Parameter":
                around.setdefault(op, {op})  # no output needs the end of its loop
            else:
                around[op] = set().union(*(around[edge.op] for edge in op.inputs)) - {op}
        for name, edge in self.extract.outputs.items():
            if around[edge.op]:
                raise UsageError(
                    f"{self.extract.graph.origin}: {name!r} is inside a loop, and has a value for "
                    "each step. Ask for what the loop gives."
                )
        return {op: min(around[op], key=loops.__getitem__, default=None) for op in ops}

    def _test_of(self, loop: Op) -> set[Op]:
        """The ops of a loop that its condition needs."""
        condition = loop.inputs[len(loop.attributes["parameters"])]
        return set(
            in_order([condition.op], lambda op: (e.op for e in op.inputs if self._loop_of[e.op]))
        )

    def _last_uses(self) -> dict[Op, list[Op]]:
        rank = {op: index for index, op in enumerate(self.extract.ops)}
        last: dict[Op, Op] = {}
        for op in self.extract.ops:
            user = op
            while loop := self._loop_of[user]:
                user = loop
            for source in (edge.op for edge in op.inputs):
                last[source] = max(last.get(source, user), user, key=rank.__getitem__)
        kept, freed = {edge.op for edge in self.extract.outputs.values()}, dict[Op, list[Op]]()
        for op in last.keys() - kept:
            freed.setdefault(last[op], []).append(op)
        return freed

    def __call__(
        self, inputs: Mapping[str, Array], watch: Watcher | None = None
    ) -> dict[str, Array]:
        origin = self.extract.graph.origin
        run = _Run(self, origin)
        for name, op in self.extract.inputs.items():
            run.values[op] = [feeding.fitted(origin, name, op, inputs[name])]
        with np.errstate(all="ignore"):
            for op in self._blocks.get(None, ()):
                run.step(op)
                if watch and op.type != "While" and not isinstance(run.values[op], _Failure):
                    watch(op, list(map(run.value_of, op.inputs)), run.values[op])
                for used in self._freed_after.get(op, ()):
                    run.values.pop(used, None)
        return {name: run.result(name, edge) for name, edge in self.extract.outputs.items()}

    def weight(self, op: Op) -> Array:
        if self._weights is None:
            return read_weight(op, self._contents)
        if op not in self._weights:
            self._weights[op] = read_weight(op, self._contents)
        return self._weights[op]

    def parts_of(self, loop: Op) -> tuple[list[Op], list[Op]]:
        """The ops of its condition, and those of its body."""
        ops, test = self._blocks.get(loop, []), self._tests[loop]
        return [op for op in ops if op in test], [op for op in ops if op not in test]


class _Run:
    def __init__(self, program: Program, origin: str) -> None:
        self._program, self._origin, self._steps = program, origin, 0
        self.values: dict[Op, Any] = {}
        """Each op's outputs, or a `_Failure`."""

    def value_of(self, edge: Edge) -> Any:
        outputs = self.values[edge.op]
        if isinstance(outputs, _Failure):
            return outputs
        if edge.port >= len(outputs):
            problem = f"{self._origin}: {edge.name!r} is no output that {edge.op.type} gives here."
            return _Failure(UnsupportedError(problem))
        return outputs[edge.port]

    def result(self, name: str, edge: Edge) -> Array:
        if isinstance(value := self.value_of(edge), _Failure):
            raise value.error
        if not isinstance(value, np.ndarray):
            raise UsageError(f"{self._origin}: {name!r} is no array. Ask for a later tensor.")
        return np.array(value, order="C")  # a copy, since it may be a view of a weight

    def step(self, op: Op) -> None:
        for predicate, side in self._program.guards.get(op, ()):
            value = self.value_of(predicate)
            if isinstance(value, np.ndarray) and value.size == 1 and bool(value) != side:
                self.values[op] = _NOT_TAKEN
                return
        if op.type == "Weight":
            self.values[op] = [self._program.weight(op)]
            return
        count = {"While": len(op.inputs) // 2, "Cond": 1}.get(op.type)
        inputs = list(map(self.value_of, op.inputs[:count]))
        try:
            failure = next((each for each in inputs if isinstance(each, _Failure)), None)
            self.values[op] = failure or self._outputs(op, inputs)
        except MemoryError:
            problem = f"{self._origin}: there is not enough memory for {op.name!r}."
            raise UnsupportedError(f"{problem} Run fewer examples at a time.") from None
        except UnsupportedError:  # a limit
            raise
        except (*MISFITS, WeightpackError) as error:
            self.values[op] = _Failure(self._misfit(op, inputs, error))

    def _outputs(self, op: Op, inputs: list[Any]) -> Any:
        if op.type == "Const":
            return [op.attributes["value"]]
        if op.type == "Cond":
            chosen = self.value_of(op.inputs[1 if inputs[0] else 2])
            return chosen if isinstance(chosen, _Failure) else [chosen]
        return self._loop(op, inputs) if op.type == "While" else evaluate(op, inputs)

    def _loop(self, loop: Op, state: list[Any]) -> Any:
        test, body = self._program.parts_of(loop)
        condition, *results = loop.inputs[len(state) :]
        deadline = None if self._ends_in_time(loop) else time.thread_time() + limits.LOOP_SECONDS
        while True:
            pairs = zip(loop.attributes["parameters"], state, strict=True)
            self.values |= {parameter: [value] for parameter, value in pairs}
            for op in test:
                self.step(op)
            if isinstance(goes_on := self.value_of(condition), _Failure) or not goes_on:
                return goes_on if isinstance(goes_on, _Failure) else state
            self._steps += 1
            if self._steps > limits.LOOP_STEPS:
                raise UnsupportedError(
                    f"{self._origin}: its loops take more than {limits.LOOP_STEPS:,} steps, the "
                    f"limit, at {loop.name!r}. Run a shorter sequence."
                )
            if deadline is not None and time.thread_time() > deadline:
                raise UnsupportedError(
                    f"{self._origin}: its loop {loop.name!r} has no end in sight after "
                    f"{limits.LOOP_SECONDS} seconds, the limit. Check the values that you feed, "
                    "or run fewer examples at a time."
                )
            for op in body:
                self.step(op)
            state = list(map(self.value_of, results))
            if failure := next((each for each in state if isinstance(each, _Failure)), None):
                return failure
            for value in state:
                bounded([value.size])

    def _ends_in_time(self, loop: Op) -> bool:
        """Whether it counts up to a bound that is within the limit on steps."""
        spans = (map(self.value_of, pair) for pair in self._program.counters[loop])
        return any(
            not isinstance(bound, _Failure) and bound.item() - first.item() <= limits.LOOP_STEPS
            for first, bound in spans
        )

    def _misfit(self, op: Op, inputs: list[Any], error: Exception) -> WeightpackError:
        if isinstance(error, AttributeError):
            return damaged(self._origin, f"its op {op.name!r} is malformed ({error!r:.200})")
        shapes = ", ".join(str(getattr(each, "shape", "a list")) for each in inputs[:6])
        return UsageError(
            f"{self._origin}: {op.type} {op.layer or op.name!r} can't take inputs of the shapes "
            f"{shapes}: {str(error).strip():.300}. Check the shapes and the values that you feed."
        )

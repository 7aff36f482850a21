"""A loop that takes cells over a sequence is one `Recurrent` op for each cell."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from weightpack._graph.evaluating import MISFITS
from weightpack._graph.fusing.algebra import ADDS, either_order
from weightpack._graph.fusing.cells import sequences
from weightpack._graph.fusing.cells.sequences import apply, flipped, is_zeros, swapped
from weightpack._graph.fusing.cells.steps import Step
from weightpack._graph.ops import Edge, Op, constant, number_of, value_of

_DEEPEST = 100


class _Mask(NamedTuple):
    role: str
    """In a `Recurrent` op: "mask" or "lengths"."""
    source: Edge


class _Choice(NamedTuple):
    mask: _Mask | None
    new: Edge
    otherwise: Edge | None = None


def fused(
    ops: Sequence[Op], steps: Mapping[Edge, Step], used: Collection[Edge]
) -> dict[Edge, Edge]:
    """What stands for the outputs of each loop, if we can give all of them that are `used`."""
    owners = {p: op for op in ops if op.type == "While" for p in op.attributes["parameters"]}
    inside: dict[Op, frozenset[Op]] = {}
    found: dict[Edge, Edge] = {}
    for op in ops if owners else ():
        around = frozenset[Op]().union(*(inside[edge.op] for edge in op.inputs))
        inside[op] = frozenset([owners[op]]) if op in owners else around - {op}
        if op.type == "While":
            with suppress(*MISFITS):
                found |= _Loop(op, steps, inside, used).outputs()
    return found


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("the loop is not a recurrent layer")


class _Loop:
    """Its sequences are (batch, time, n), in the order of its steps."""

    def __init__(
        self,
        op: Op,
        steps: Mapping[Edge, Step],
        inside: Mapping[Op, frozenset[Op]],
        used: Collection[Edge],
    ) -> None:
        self._op, self._steps, self._inside = op, steps, inside
        variables = [parameter[0] for parameter in op.attributes["parameters"]]
        self._wanted = {op[port]: v for port, v in enumerate(variables) if op[port] in used}
        self._initial = dict(zip(variables, op.inputs, strict=False))
        self._next = dict(zip(variables, op.inputs[len(variables) + 1 :], strict=True))
        self._joined = {v: step for v in variables if (step := self._take_apart(v))}
        self._counters = set(filter(self._is_counter, self._next))
        self._bounds = list(self._bounds_of(op.inputs[len(variables)]))
        choices = {v: self._choice(result) for v, result in self._next.items()}
        self._states = {
            variable: (step, port)
            for choice in choices.values()
            if (step := steps.get(choice.new))
            for port, variable in enumerate(step.state, 1)
        }
        masks = {choices[variable].mask for variable in self._states}
        (self._mask,) = masks
        self._lengths = self._mask.source if self._mask and self._mask.role == "lengths" else None
        self._holds_output = any(
            choice.otherwise == v and v not in self._states for v, choice in choices.items()
        )
        self._source = self._source_of(next(iter(self._states.values()))[0].x)
        self._is_backward = sequences.is_reversed(self._source, self._lengths)
        self._count = self._fixed_count()
        self._cells: dict[Step, Op] = {}
        self._sequences: dict[Edge, Edge] = {}

    def outputs(self) -> dict[Edge, Edge]:
        return {output: self._last(variable) for output, variable in self._wanted.items()}

    def _take_apart(self, variable: Edge) -> Step | None:
        """If the variable is an LSTM's c and h side by side, makes each a variable of its own."""
        result = self._next[variable]
        joined = next((e for e in (result, *result.op.inputs) if e.op.type == "ConcatV2"), result)
        if joined.op.type != "ConcatV2" or len(joined.op.inputs) != 3:
            return None
        c, h, axis = joined.op.inputs
        if not (step := self._steps.get(h)) or step.new_state != (h, c) or number_of(axis) != 1:
            return None
        split = step.state[0].op
        is_halved = split.type == "Split" and split.attributes["num_split"] == 2
        if not is_halved or step.state != (split[1], split[0]):
            return None
        _require(number_of(split.inputs[0]) == 1 and split.inputs[1] == variable)
        first = self._initial[variable]
        halves = replace(split, name=f"{split.name}/initial", inputs=[split.inputs[0], first])
        for old, new in zip(step.state, step.new_state, strict=True):
            self._initial[old] = first if is_zeros(first) else halves[old.port]
            chosen = [{variable: old, joined: new}.get(e, e) for e in result.op.inputs]
            self._next[old] = new if result == joined else replace(result.op, inputs=chosen)[0]
        del self._next[variable]
        return step

    def _last(self, variable: Edge) -> Edge:
        if variable in self._joined:
            cell = self._cell(self._joined[variable], 0)
            return apply("ConcatV2", cell[2], cell[1], 1)
        result = self._next[variable]
        if variable in self._counters:
            return reduce(lambda a, b: apply("Minimum", a, b), self._bounds)
        if variable in self._states:
            step, port = self._states[variable]
            return self._cell(step, 0)[port]
        if not (write := self._write(variable)):
            return self._last_output(result)
        size, index, value = write
        if number_of(size) == 1 and number_of(index) == 0:  # each step overwrites the one before
            rows = apply("ExpandDims", self._last_output(value), 0)
        else:
            is_full = number_of(size) == self._count if self._count else self._is_length(size)
            _require(index in self._counters and is_full)
            rows = swapped(self._output(value))
        initial = self._initial[variable]
        if result.op.type == "TensorListSetItem":
            return apply("TensorListFromTensor", rows, initial.op.inputs[0])
        indices = apply("Range", constant(0), size, 1)
        return apply("TensorArrayScatterV3", result.op.inputs[0], indices, rows, initial)

    def _write(self, variable: Edge) -> tuple[Edge, Edge, Edge] | None:
        """The size, index and value, if the variable is an empty list that each step writes to."""
        op, empty = self._next[variable].op, self._initial[variable].op
        if op.type == "TensorListSetItem" and empty.type == "TensorListReserve":
            items, size = op.inputs[0], empty.inputs[1]
        elif op.type.startswith("TensorArrayWrite") and empty is op.inputs[0].op:
            items, size = op.inputs[3], empty.inputs[0]
        else:
            return None
        return (size, op.inputs[1], op.inputs[2]) if items == variable else None

    def _output(self, value: Edge) -> Edge:
        """The sequence of a value, at masked steps too."""
        mask, new, otherwise = self._choice(value)
        _require(mask == self._mask)
        if otherwise:
            held = self._next.get(otherwise) == value and is_zeros(self._initial[otherwise])
            _require(held and not self._lengths if self._holds_output else is_zeros(otherwise))
            inner = new
            while inner.op.type == "Dropout":
                inner = inner.op.inputs[0]
            _require(inner in self._steps)  # whose op fills the masked steps in the same way
        return self._sequence(new, 0)

    def _last_output(self, value: Edge) -> Edge:
        _require(not self._lengths)
        sequence, step = self._output(value), self._steps.get(self._choice(value).new)
        if step and (not self._mask or self._holds_output):
            cell = self._cell(step, 0)
            if not self._mask or "initial_h" not in cell.roles:
                return cell[1]
        masks = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}
        return apply("StridedSlice", sequence, [0, -1], [0, 0], [1, 1], **masks)

    def _sequence(self, edge: Edge, depth: int) -> Edge:
        """The sequence of a value. It is right at the steps that are not masked."""
        _require(depth < _DEEPEST)
        if edge in self._sequences:
            return self._sequences[edge]
        op = edge.op
        if source := self._read(edge):
            _require(source == self._source)
            made = self._cut(source)
        elif edge in self._steps:
            made = self._cell(self._steps[edge], depth)[0]
            if self._is_backward and self._lengths:  # its padding comes first
                made = flipped(flipped(made), self._lengths)
        else:
            _require(op.type in ("Dropout", "Activation", "Dense", *ADDS))
            count = 2 if op.type in ADDS else 1
            _require(all(each.op.type == "Weight" for each in op.inputs[count:]))
            inputs = [self._sequence(each, depth + 1) for each in op.inputs[:count]]
            made = replace(op, inputs=[*inputs, *op.inputs[count:]])[0]
        self._sequences[edge] = made
        return made

    def _cell(self, step: Step, depth: int) -> Op:
        if step not in self._cells:
            for old, new in zip(step.state, step.new_state, strict=True):
                wanted = _Choice(self._mask, new, old if self._mask else None)
                _require(self._choice(self._next[old]) == wanted)
            _require(all(map(self._is_fixed, step.parts.values())))
            x, masks = self._turned(self._sequence(step.x, depth + 1)), {}
            settings = {"go_backwards": self._is_backward}
            if self._mask:
                role, source = self._mask
                if role == "mask":
                    source = apply("Squeeze", self._turned(self._cut(source)), squeeze_dims=[-1])
                masks[role], settings["zero_output_for_mask"] = source, not self._holds_output
            initial = [self._initial[old] for old in step.state]
            self._cells[step] = sequences.run(step, x, initial, masks, **settings)
        return self._cells[step]

    def _turned(self, sequence: Edge) -> Edge:
        return flipped(sequence, self._lengths) if self._is_backward else sequence

    def _cut(self, time_first: Edge) -> Edge:
        sequence = swapped(time_first)
        return sequences.first_steps(sequence, self._count) if self._count else sequence

    def _source_of(self, edge: Edge) -> Edge:
        """The tensor, time first, that a cell's input comes from."""
        for _ in range(_DEEPEST):
            if source := self._read(edge):
                return source
            edge = self._steps[edge].x if edge in self._steps else edge.op.inputs[0]
        raise ValueError("the loop reads no sequence")

    def _read(self, edge: Edge) -> Edge | None:
        """The tensor of which this is the current step's row."""
        op = edge.op
        is_read = op.type == "TensorListGetItem" or op.type.startswith("TensorArrayRead")
        if not is_read or op.inputs[1] not in self._counters:
            return None
        items = op.inputs[0 if op.type == "TensorListGetItem" else 2]
        return sequences.listed_tensor(items) if self._is_fixed(items) else None

    def _choice(self, edge: Edge) -> _Choice:
        """Takes apart a value that a mask or a length may hold back."""
        if edge.op.type in ("Select", "SelectV2"):
            condition, if_true, if_false = edge.op.inputs
            test = condition.op
            if test.type == "GreaterEqual" and edge.op.type == "Select":
                time, lengths = test.inputs
                if time in self._counters and self._is_fixed(lengths):
                    return _Choice(_Mask("lengths", lengths), if_false, if_true)
            if test.type == "Tile" and _keeps_batch(test.inputs[1]):
                source = self._read(test.inputs[0])
                if source and _has_one_column(source):
                    return _Choice(_Mask("mask", source), if_true, if_false)
        return _Choice(None, edge)

    def _is_fixed(self, edge: Edge) -> bool:
        return self._op not in self._inside[edge.op]

    def _is_counter(self, variable: Edge) -> bool:
        op = self._next[variable].op
        counts = op.type in ADDS and any(
            a == variable and number_of(b) == 1 for a, b in either_order(op.inputs)
        )
        return counts and number_of(self._initial[variable]) == 0

    def _bounds_of(self, condition: Edge) -> Iterator[Edge]:
        """The loop takes as many steps as the least of these."""
        for test in _operands(condition, "LogicalAnd"):
            _require(test.op.type == "Less" and test.op.inputs[0] in self._counters)
            _require(self._is_fixed(test.op.inputs[1]))
            yield from _operands(test.op.inputs[1], "Minimum")

    def _fixed_count(self) -> int | None:
        """How many steps the loop takes. None if it takes the whole sequence."""
        bounds = [bound for bound in self._bounds if not self._is_past_lengths(bound)]
        if not bounds:  # it stops early, but its outputs are as long as their lists
            bounds = [write[0] for write in map(self._write, self._next) if write]
        is_whole = any(map(self._is_length, bounds)) and all(
            any(map(self._is_length, _operands(bound, "Maximum"))) for bound in bounds
        )
        if is_whole or not bounds:
            return None
        count = min(int(number_of(bound)) for bound in bounds)
        _require(count > 0)
        return count

    def _is_length(self, edge: Edge) -> bool:
        tensor = sequences.measured(edge)
        return tensor in (self._source, sequences.unreversed(self._source))

    def _is_past_lengths(self, bound: Edge) -> bool:
        """Whether every sequence has ended by this step."""
        if not self._lengths:
            return False
        if number_of(bound) is not None and value_of(self._lengths) is not None:
            return bool(number_of(bound) >= value_of(self._lengths).max())
        longest = (each.op for each in _operands(bound, "Maximum"))
        return any(op.type == "Max" and op.inputs[0] == self._lengths for op in longest)


def _operands(edge: Edge, type: str, depth: int = 3) -> list[Edge]:
    if edge.op.type != type or not depth:
        return [edge]
    return [found for each in edge.op.inputs for found in _operands(each, type, depth - 1)]


def _keeps_batch(multiples: Edge) -> bool:
    if multiples.op.type == "Pack":
        return bool(number_of(multiples.op.inputs[0]) == 1)
    return bool((sequences.listed(multiples) or [0])[0] == 1)


def _has_one_column(mask: Edge) -> bool:
    if (value := value_of(mask)) is not None:
        return bool(value.shape[2:] == (1,))
    mask = sequences.unreversed(mask)
    op = mask.op.inputs[0].op if sequences.is_swap(mask.op) else mask.op
    return op.type == "ExpandDims" and number_of(op.inputs[1]) in (2, -1)

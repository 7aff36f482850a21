"""From the ops of a graph to one flat block of steps."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from weightpack._graph.ops import Edge, Op, value_of
from weightpack._graph.running import refusals
from weightpack._graph.running.extracting import Extract
from weightpack._port.rules import RULES, sizes
from weightpack._port.steps import Block, Step, Var
from weightpack._port.trials import Trials
from weightpack._port.writer import Inexpressible, Tensor, Writer, in_place

_KERNEL_WORD = re.compile(r"(^|_)(kernel|weights?|gamma|embeddings)$")
_NOT_REACHED = "(the example does not reach it, or it gives no array)"


def translated(extract: Extract, trials: Trials) -> Block:
    """Raises if some ops can't be written. The block's inputs are those of the extract."""
    outputs = list(extract.outputs.values())
    writer = Writer(extract.ops, outputs, trials)
    for name, op in extract.inputs.items():
        writer.inputs.append(Var(name))
        writer.op, var, dtype = op, writer.inputs[-1], trials.dtype(op[0])
        if _needs_cast(writer, dtype):
            var = writer.emit(f"$0.{writer.method(op[0])}()", var, path=())
        writer.held[op[0]] = Tensor(var, in_place(writer.rank(op[0])))
    for writer.op in extract.ops:
        if writer.op.type not in ("Placeholder", "Weight") and writer.op[0] not in writer.held:
            _write(writer, writer.op)
    first = len(writer.steps)
    results = [_result(writer, edge) for edge in outputs]
    for step in writer.steps[first:]:
        step.path, step.op = (), None
    steps = _needed(writer.steps, results)
    refusals.refuse(extract, {s.op: s.problem for s in steps if s.problem and s.op}, "ported")
    layers = [
        module for module in dict.fromkeys(step.module for step in steps) if module in writer.words
    ]
    shared = Counter(module.path for module in layers if module)
    for module in layers:
        if module and module.recipes and (shared[module.path] > 1 or not module.path):
            module.path = (*module.path, _KERNEL_WORD.sub("", writer.words[module]))
    return Block(writer.inputs, _chained(steps), results)


def _needs_cast(writer: Writer, dtype: np.dtype[Any]) -> bool:
    """Keras casts an input to its layer's precision, where PyTorch would raise."""
    if dtype == np.float32:
        return writer.float_method == "double"
    if dtype == np.float64:
        return writer.float_method == "float" and "float32" in writer.trials.precisions
    return dtype.itemsize < 4 and dtype.kind != "b"


def _result(writer: Writer, edge: Edge) -> Var:
    held = writer.held.get(edge)
    if isinstance(held, Tensor) and not writer.trials.reached(edge):
        return held.var  # its op is refused
    return writer.turned(edge, in_place(writer.rank(edge)))


def _write(writer: Writer, op: Op) -> None:
    if any(edge.op in writer.doubted for edge in op.inputs):
        writer.doubted.add(op)
    try:
        made = _outputs(writer, op)
    except Inexpressible as error:
        writer.doubted.add(op)
        held = (writer.held.get(edge) for edge in op.inputs)
        given = [each.var for each in held if isinstance(each, Tensor)]
        what = "a loop that is no recurrent layer" if op.type == "While" else f"{op.type} {error}"
        var = writer.emit("", *given, problem=what.strip())
        ports = range(max(len(op.inputs), op.attributes.get("num_split", 0), 8))
        ranks = (writer.rank(op[n]) if writer.trials.reached(op[n]) else 0 for n in ports)
        made = [Tensor(var, in_place(rank)) for rank in ranks]
    made = made if isinstance(made, list) else [made]
    writer.held.update((op[port], value) for port, value in enumerate(made))


def _outputs(writer: Writer, op: Op) -> Any:
    if op.type == "Const":
        return value_of(op[0])
    if op.type != "Cond" and not all(map(writer.trials.reached, (op[0], *op.inputs))):
        raise Inexpressible(_NOT_REACHED if op.type in RULES else "")
    if (made := sizes.folded(writer, op)) is not None:
        return made
    if op.type not in RULES:
        raise Inexpressible("")
    return RULES[op.type](writer, op)


def _needed(steps: Sequence[Step], results: Sequence[Var]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if wanted.intersection(step.results):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _chained(steps: list[Step]) -> list[Step]:
    """The same steps, where parallel branches each run to their end and don't take turns."""
    makers = {var: step for step in steps for var in step.results}
    users: dict[Step, set[Step]] = {step: set() for step in steps}
    for step in steps:
        for var in step.inputs:
            if var in makers:
                users[makers[var]].add(step)
    done: dict[Step, None] = {}
    for step in steps:
        while step.inputs and step not in done:
            needs = [
                makers[var] for var in step.inputs if var in makers and makers[var] not in done
            ]
            if any(each.inputs for each in needs):
                break
            done |= dict.fromkeys([*needs, step])
            if len(users[step]) == 1:
                (step,) = users[step]
    return list(done | dict.fromkeys(steps))

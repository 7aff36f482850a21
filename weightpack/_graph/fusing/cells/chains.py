"""An unrolled layer is a chain of steps, each of which takes its state from the one before."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from weightpack._graph.fusing.cells import sequences
from weightpack._graph.fusing.cells.sequences import apply, flipped, swapped
from weightpack._graph.fusing.cells.steps import Step
from weightpack._graph.ops import Edge, Op, constant, number_of
from weightpack._graph.shapes import Shapes


def fused(
    ops: Sequence[Op], steps: Mapping[Edge, Step], shapes: Callable[[], Shapes]
) -> dict[Edge, Edge]:
    """What stands for each step's h, and for the last c. A lone step is a chain of one."""
    found: dict[Edge, Edge] = {}
    made: dict[tuple[Edge, ...], Op] = {}
    for chain in _chains(ops, steps):
        inputs = [step.x for step in chain]
        x, is_backward = _sequence(inputs, made, shapes) if chain[1:] else (None, False)
        x = x or (apply("Pack", *inputs, axis=1) if chain[1:] else apply("ExpandDims", *inputs, 1))
        direction = {"go_backwards": is_backward} if chain[1:] else {}  # one step does not show it
        op = sequences.run(chain[0], x, chain[0].state, {}, **direction)
        outputs = tuple(step.new_state[0] for step in chain)
        each = apply("Unpack", op[0], num=len(chain), axis=1).op
        found |= {h: each[port] for port, h in enumerate(outputs)}
        found |= {edge: op[port] for port, edge in enumerate(chain[-1].new_state, 1)}
        made[outputs] = op
    joins = (op for op in ops if op.type in ("Pack", "ConcatV2"))
    return found | {op[0]: whole for op in joins if (whole := _joined(op, made))}


def _joined(op: Op, made: Mapping[tuple[Edge, ...], Op]) -> Edge | None:
    """What stands for an op that puts the outputs of all a chain's steps together again."""
    is_pack = op.type == "Pack"
    axis = op.attributes.get("axis", 0) if is_pack else number_of(op.inputs[-1])
    rows, dropouts = _before_dropout(op.inputs if is_pack else op.inputs[:-1])
    if not (layer := made.get(tuple(rows))) or axis not in ((0, 1) if is_pack else (0, 1, -1)):
        return None
    x = layer[0]
    for dropout in dropouts:
        x = replace(dropout, inputs=[x])[0]
    if axis:
        return x if is_pack else apply("ReshapeEach", x, shape=(-1,))
    width = apply("Gather", apply("Shape", x), [2])
    shape = apply("ConcatV2", constant(np.array([-1], np.int32)), width, 0)
    return swapped(x) if is_pack else apply("Reshape", swapped(x), shape)


def _before_dropout(rows: list[Edge]) -> tuple[list[Edge], list[Op]]:
    """The rows before the dropouts that they all go through, and those in running order."""
    dropouts: list[Op] = []
    while rows and all(
        row.op.type == "Dropout" and row.op.attributes == rows[0].op.attributes for row in rows
    ):
        dropouts.insert(0, rows[0].op)
        rows = [row.op.inputs[0] for row in rows]
    return rows, dropouts


def _chains(ops: Sequence[Op], steps: Mapping[Edge, Step]) -> list[list[Step]]:
    """A chain's inputs must all be there before it starts, which a decoder's are not.

    So each op has a level, and a chain's is above those of all its inputs.
    """
    by_op = {h.op: step for h, step in steps.items()}
    levels: dict[Op, int] = {}
    ending_in: dict[tuple[Edge, ...], list[Step]] = {}
    chains: list[list[Step]] = []
    for op in ops:
        levels[op] = max((levels[edge.op] for edge in op.inputs), default=0)
        if step := by_op.get(op):
            chain = ending_in.get(step.state)
            level = levels[step.state[0].op]
            if chain and chain[0].cell == step.cell and levels[step.x.op] < level:
                del ending_in[step.state]
            else:
                chains.append(chain := [])
                level = levels[op] + 1
            chain.append(step)
            ending_in[step.new_state] = chain
            levels.update((edge.op, level) for edge in step.new_state)
    return chains


def _sequence(
    rows: list[Edge], made: Mapping[tuple[Edge, ...], Op], shapes: Callable[[], Shapes]
) -> tuple[Edge | None, bool]:
    """The tensor that has these steps, if there is one, and whether they run backwards in it."""
    rows, dropouts = _before_dropout(rows)
    if layer := made.get(tuple(rows)):
        is_backward = layer.attributes["go_backwards"]
        x: Edge | None = flipped(layer[0]) if is_backward else layer[0]
    else:
        is_backward = not (x := _whole(rows, shapes))
        x = x or _whole(rows[::-1], shapes)
    for dropout in dropouts:
        x = x and replace(dropout, inputs=[x])[0]
    return x, bool(x) and is_backward


def _whole(rows: list[Edge], shapes: Callable[[], Shapes]) -> Edge | None:
    """The sequence that was taken apart into just these rows."""
    squeezed = {tuple(row.op.attributes.get("squeeze_dims") or ()) for row in rows}
    if is_squeezed := squeezed == {(1,)}:
        rows = [row.op.inputs[0] for row in rows]
    op = rows[0].op
    count = op.attributes.get("num") or op.attributes.get("num_split")
    if count != len(rows) or rows != [op[port] for port in range(count)]:
        return None
    if op.type == "Unpack" and not is_squeezed and op.attributes.get("axis", 0) in (0, 1):
        return op.inputs[0] if op.attributes.get("axis") else swapped(op.inputs[0])
    if op.type != "Split" or number_of(op.inputs[0]) != int(is_squeezed):
        return None
    if is_squeezed:
        return op.inputs[1]
    width = (shapes().of(op.inputs[1]) or (None,))[-1]
    return swapped(apply("Reshape", op.inputs[1], [count, -1, width])) if width else None

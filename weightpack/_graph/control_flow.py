"""Turns TF1's loops and branches, wired from Switch and Merge, into `While` and `Cond`."""

from collections.abc import Collection, Mapping, Sequence

from weightpack._core import limits
from weightpack._core.errors import damaged
from weightpack._graph.ops import Edge, Op, in_order

_PASSING = """Identity RefIdentity StopGradient PreventGradient Snapshot ReadVariableOp
CheckNumerics EnsureShape GuaranteeConst DebugIdentity Print Enter RefEnter Exit RefExit
NextIteration RefNextIteration LoopCond Switch RefSwitch"""
PASSING_ON = frozenset(_PASSING.split())
"""Ops whose output is their first input. A branch is chosen by its `Cond`, so a switch is one."""

_SWITCHES, _MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
Branches = tuple[tuple[Edge, int], ...]
"""The predicates around an op, outermost first, each with the side that the op is on."""


def passed_on(edge: Edge) -> Edge | None:
    """The input that this output merely repeats, if it does."""
    op = edge.op
    port = edge.port if op.type == "IdentityN" else 0 if op.type in PASSING_ON else len(op.inputs)
    return op.inputs[port] if port < len(op.inputs) else None


def origin_of(edge: Edge) -> Edge:
    for _ in range(limits.OPS):
        if (earlier := passed_on(edge)) is None:
            return edge
        edge = earlier
    raise damaged("The graph", f"its op {edge.op.name!r} depends on itself")


def fill_loop(
    loop: Op, parameters: list[Op], initial: Sequence[Edge], condition: Edge, results: list[Edge]
) -> list[Edge]:
    """Wires a `While`, and gives each variable's last value.

    A variable that never changes, such as a kernel, is no variable: the body reads its first value.
    """
    changing = [n for n, each in enumerate(parameters) if origin_of(results[n]).op is not each]
    final = dict(enumerate(initial)) | {n: loop[port] for port, n in enumerate(changing)}
    for n in set(range(len(parameters))) - set(changing):
        parameters[n].type, parameters[n].inputs = "Identity", [initial[n]]
    loop.inputs = [*(initial[n] for n in changing), condition, *(results[n] for n in changing)]
    loop.attributes = {"parameters": [parameters[n] for n in changing]}
    return list(final.values())


def make_functional(ops: Collection[Op], controls: dict[Op, list[Op]]) -> None:
    switches = [op for op in ops if op.type in _SWITCHES and len(op.inputs) == 2]
    if switches:
        _make_loops(ops, switches, controls)
        _make_branches(ops, controls)


def _make_loops(ops: Collection[Op], switches: list[Op], controls: dict[Op, list[Op]]) -> None:
    """A loop's variable is Merge(Enter, NextIteration), with a Switch that leads on or out."""
    frames: dict[Op, list[Op]] = {}
    for switch in switches:
        merge, predicate = (edge.op for edge in switch.inputs)
        if predicate.type == "LoopCond" and merge.type in _MERGES and len(merge.inputs) == 2:
            frames.setdefault(predicate, []).append(switch)
    exits: dict[Edge, Edge] = {}
    for predicate, own in frames.items():
        merges = [switch.inputs[0].op for switch in own]
        if any(len(merge.inputs) != 2 for merge in merges) or len(set(merges)) < len(merges):
            raise damaged("The graph", f"its loop at {predicate.name!r} shares a variable")
        sides = [sorted(m.inputs, key=lambda e: "NextIteration" in e.op.type) for m in merges]
        for merge, (first, _) in zip(merges, sides, strict=True):
            merge.type, merge.inputs, merge.attributes = "Parameter", [], {}
            controls.setdefault(merge, []).append(first.op)
        loop = Op("While", predicate.name.rpartition("/")[0] or predicate.name)
        initial, results = ([side[n] for side in sides] for n in (0, 1))
        final = fill_loop(loop, merges, initial, predicate[0], results)
        for switch, merge, last in zip(own, merges, final, strict=True):
            exits |= {switch[0]: last, switch[1]: merge[0]}
            switch.type = "Identity"
    for op in ops if exits else ():
        op.inputs[:] = (exits.get(edge, edge) for edge in op.inputs)


def _make_branches(ops: Collection[Op], controls: Mapping[Op, list[Op]]) -> None:
    merges = [op for op in ops if op.type in _MERGES]
    seen: set[Op] = set()

    def before(op: Op) -> list[Op]:
        seen.add(op)
        # A control edge only says where an op is, so one that would close a cycle is passed over.
        return [e.op for e in op.inputs] + [
            each for each in controls.get(op, ()) if each not in seen
        ]

    inside: dict[Op, Branches] = {}

    def branches_of(edge: Edge) -> Branches:
        outer, op = inside[edge.op], edge.op
        is_switch = op.type in _SWITCHES and len(op.inputs) == 2 and len(outer) < limits.NESTING
        return (*outer, (op.inputs[1], edge.port)) if is_switch else outer

    for op in in_order(merges, before):
        each = list(map(branches_of, op.inputs))
        if op.type in _MERGES and all(each) and sorted(own[-1][1] for own in each) == [0, 1]:
            if_false, if_true = op.inputs[:: 1 if each[1][-1][1] else -1]
            op.type, op.inputs, op.attributes = "Cond", [each[0][-1][0], if_true, if_false], {}
            inside[op] = each[0][:-1]
        else:
            waits = (inside.get(other, ()) for other in controls.get(op, ()))
            inside[op] = max((*each, *waits), key=len, default=())

"""Tells a model's forward pass from the rest of a graph that was made for training."""

import re
from collections.abc import Iterable

from weightpack._graph.ops import Edge, Graph, Op, consumers_of, in_order

_GRADIENTS = re.compile(r"(^|/)gradients?(_\d+|_tape)?/")
_OBSERVING = re.compile(r".*Summary.*|Save.*|Assert|Print.*|(VarIs|IsVariable)Initialized(Op)?")
_CHANGING_STATE = re.compile(
    r"(Resource)?(Sparse)?(Apply|Scatter(?!Nd$)).*|Assign.*|NoOp|CountUpTo|.*Enqueue.*|MakeIterator"
    r"|.*(Insert|Import|InitializeTable).*|MergeV2Checkpoints|StackPush.*"
)
_NO_RESULT = ("Const", "Weight", "Placeholder", "Parameter", "Switch", "RefSwitch", "Unsupported")


def last_ops(graph: Graph) -> list[Op]:
    """The ops of the forward pass that no other one of it uses, such as predictions and losses."""
    ops, aside = in_order(graph.ops.values()), set()
    for op in ops:
        is_aside = _GRADIENTS.search(op.name) or _OBSERVING.fullmatch(op.type)
        if is_aside or any(edge.op in aside for edge in op.inputs):
            aside.add(op)
    ops = [op for op in ops if op not in aside]
    consumers, updates = consumers_of(ops), set[Op]()
    for op in reversed(ops):
        users = consumers.get(op, ())
        if _CHANGING_STATE.fullmatch(op.type) or (users and updates.issuperset(users)):
            updates.add(op)
    for op in ops:
        if any(
            edge.op in updates and _CHANGING_STATE.fullmatch(edge.op.type) for edge in op.inputs
        ):
            updates.add(op)
    return [
        op for op in ops if op not in updates and op not in consumers and op.type not in _NO_RESULT
    ]


def ends_of(graph: Graph) -> list[Edge]:
    """The model's own outputs, or if the file names none, all that the forward pass gives."""
    if graph.outputs:
        return list(graph.outputs.values())
    if graph.ends is None:
        last = (op.inputs if op.type == "IdentityN" else [op[0]] for op in last_ops(graph))
        graph.ends = [edge for edges in last for edge in edges]
    return graph.ends


def in_running_order(graph: Graph, outputs: Iterable[Edge]) -> list[Op]:
    """The simplified ops that these outputs need.

    Where several orders are possible, the author's is the one in which the ops were made.
    """
    rank = {name: index for index, name in enumerate(graph.ops)}
    last = [edge.op for edge in outputs]
    made = (op for op in in_order(last) if op.inputs)
    return in_order([*sorted(made, key=lambda op: rank.get(op.name, len(rank))), *last])

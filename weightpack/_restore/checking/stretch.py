"""The stretch of a source's graph that a port stands for: where it may start, and where stop.

A port may lack the graph's front end, such as decoding or rescaling, and its head or its loss.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from weightpack._core.contents import Contents
from weightpack._graph import forward
from weightpack._graph.evaluating.movement import MEASURES
from weightpack._graph.layers import Layers, forward_ops
from weightpack._graph.ops import Edge, Graph, Op, consumers_of, in_order, rewritten
from weightpack._graph.running import own_ends, refusals
from weightpack._graph.running.extracting import Extract

_DECIDING = ("Softmax", "LogSoftmax", "ArgMax", "TopKV2")
_REARRANGING = re.compile(r"Reshape.*|Squeeze|ExpandDims|Transpose|Cast|Dropout|StridedSlice")


def is_deciding(op: Op) -> bool:
    """Whether the op turns logits into probabilities or classes."""
    return op.type in _DECIDING or op.attributes.get("function") == "sigmoid"


class Stretch:
    def __init__(self, graph: Graph, contents: Contents, loaded: Collection[str]) -> None:
        """`loaded` has the source's tensors that the port runs with."""
        self.graph, self.ops = graph, forward_ops(graph)
        self.layers = Layers(self.ops, contents)
        self._users = consumers_of(op for op in self.ops if op.type not in MEASURES)
        ported = [
            op
            for op, weights in self.layers.calls.items()
            if any(weight.attributes["tensor"] in loaded for weight in weights.values())
        ]
        self._body = self._after(ported)
        self._data = self._after(op for op in self.ops if _is_data_source(op))
        ported += [op for op in self.ops if op.type == "While" and op in self._body]
        ported = [op for op in ported if op in self._data]  # not a penalty on the weights
        earlier = set(in_order(edge.op for op in ported for edge in op.inputs))
        self.last = [op for op in ported if op not in earlier]
        """The ported layers that lead to no other."""
        self._needed = earlier | set(self.last)
        self._tails = {op: self._after([op]) for op in self.last}
        self._tail = set[Op]().union(*self._tails.values())

    def _after(self, firsts: Iterable[Op]) -> set[Op]:
        return set(in_order(firsts, lambda op: self._users.get(op, ())))

    def last_before(self, op: Op) -> set[Op]:
        return {last for last, tail in self._tails.items() if op in tail}

    @property
    def decides(self) -> bool:
        return any(map(is_deciding, self._tail))

    def starts(self) -> Iterator[list[Edge]]:
        """Each set of tensors that a port's inputs may stand for, the model's own first."""
        needed = [op for op in self.ops if op in self._needed]
        front = self._data - self._body
        edges = [(edge, op) for op in needed for edge in op.inputs if edge.op in front]
        # A port that lacks the first layer's padding is wrong.
        inner = [edge for edge, _ in edges if "Pad" not in edge.op.type]
        found = [
            own_ends.sources_in(self.ops) if self.graph.outputs else [],
            own_ends.sources_in(needed),
            list(dict.fromkeys(e for e, op in edges if op in self._body and e in inner)),
            *([edge] for edge in reversed(inner)),
        ]
        return map(list, filter(None, dict.fromkeys(map(tuple, found))))

    def extract(self, fed: Mapping[Edge, Op]) -> tuple[Extract, dict[Op, Op]]:
        """The ops from these placeholders on, and the original of each that a port may end at."""
        tail = [op for op in self.ops if op in self._tail]
        new = rewritten(
            [op[0] for op in tail], lambda op: None, lambda e: fed[e][0] if e in fed else e
        )
        copies = {op: edge.op for op in tail if (edge := new(op[0]))}
        blocked: set[Op] = set()
        for op in in_order(copies.values()):
            is_lacking = _is_data_source(op) and op not in fed.values()
            if is_lacking or refusals.problem_of(op) or any(e.op in blocked for e in op.inputs):
                blocked.add(op)
        usable = [op for op in tail if copies[op] not in blocked]
        ends = [copies[op][0] for op in (*self.last, *usable)]
        outputs = {op.name: copies[op][0] for op in self.last if op.type != "While"}
        inputs = {op.name: op for op in fed.values()}
        extract = Extract(self.graph, inputs, outputs, forward.in_running_order(self.graph, ends))
        return extract, {copies[op]: op for op in self._stops(usable)}

    def _stops(self, usable: list[Op]) -> list[Op]:
        """The model's outputs, the logits behind them, and what leads to a head or a loss."""
        heads = (op for op in self._tail if op not in self.last and self._is_layer(op))
        stops = set(in_order(edge.op for op in heads for edge in op.inputs))
        stops |= self._after(filter(is_deciding, usable))
        stated = {edge.op.name for edge in self.graph.outputs.values()}
        can_run = set(usable)
        for op in reversed(usable):
            users = self._users.get(op, [])
            if (not users or op.name in stated) or any(
                user not in can_run or (user in stops and self._is_optional(user)) for user in users
            ):
                stops.add(op)
        return [op for op in usable if op in stops]

    def _is_layer(self, op: Op) -> bool:
        return op in self.layers.calls or any(e.op.attributes.get("is_missing") for e in op.inputs)

    def _is_optional(self, op: Op) -> bool:
        """Where no outputs are stated, only an activation or a merge is sure to be the model's."""
        if is_deciding(op) or _REARRANGING.fullmatch(op.type):
            return True
        is_merge = len({edge for edge in op.inputs if edge.op in self._data}) > 1
        return not (self.graph.outputs or is_merge or op.type == "Activation")


def _is_data_source(op: Op) -> bool:
    return bool(own_ends.DATA_SOURCES.fullmatch(op.type))

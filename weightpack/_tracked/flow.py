"""Reads which layer feeds which from a Sequential or Functional Keras model, without a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightpack._core.flow import Feeders, Flow, merged
from weightpack._tracked.variables import inherits


def stated(model: Any, lineages: Mapping[str, Sequence[Any]]) -> Flow | None:
    """None unless the model is a graph. `lineages` has the layers down to each weight's own."""
    if not _is_graph(model):
        return None
    reader = _Reader(lineages)
    reader.flow.outputs = merged(reader.outputs_of(model, []))
    return reader.flow


def _is_graph(layer: Any) -> bool:
    return inherits(layer, "Functional", "Sequential") and bool(getattr(layer, "outputs", None))


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _node_of(tensor: Any) -> Any:
    layer, call, _ = tensor._keras_history
    return layer._inbound_nodes[call]


def _operands(node: Any) -> list[Any]:
    """Keras 2 has the tensors of all arguments in `keras_inputs`."""
    return _listed(node.keras_inputs if hasattr(node, "keras_inputs") else node.input_tensors)


class _Reader:
    def __init__(self, lineages: Mapping[str, Sequence[Any]]) -> None:
        self.flow = Flow()
        self._weights: dict[int, list[str]] = {}
        for name, lineage in lineages.items():
            for layer in lineage:
                self._weights.setdefault(id(layer), []).append(name)

    def outputs_of(self, model: Any, given: list[Feeders]) -> list[Feeders]:
        made: dict[int, list[Feeders]] = {}  # by node, for each of its outputs
        for index, tensor in enumerate(model.inputs):
            count = tensor._keras_history[2] + 1
            made[id(_node_of(tensor))] = (given[index : index + 1] or [{}]) * count

        def feeders(tensor: Any) -> Feeders:
            outputs = made[id(_node_of(tensor))]
            return outputs[min(tensor._keras_history[2], len(outputs) - 1)]

        waiting = list(model.outputs)[::-1]
        while waiting:
            layer, node = waiting[-1]._keras_history[0], _node_of(waiting[-1])
            if id(node) in made:
                waiting.pop()
            elif needed := [each for each in _operands(node) if id(_node_of(each)) not in made]:
                waiting += reversed(needed)
            else:
                made[id(node)] = self._called(layer, list(map(feeders, _operands(node))))
        return list(map(feeders, model.outputs))

    def _called(self, layer: Any, given: list[Feeders]) -> list[Feeders]:
        if _is_graph(layer):
            return self.outputs_of(layer, given)
        weights = self._weights.get(id(layer), [])
        made = self.flow.through(weights, merged(given, inherits(layer, "Concatenate", "Stack")))
        if weights and (function := getattr(layer, "activation", None)):
            self.flow.activations[max(made)] = getattr(function, "__name__", "")
        return [made]

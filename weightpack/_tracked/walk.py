"""Turns live objects into the same kind of graph that a checkpoint stores."""

from collections.abc import Mapping
from typing import Any

from weightpack._dialects.keras.layers import OWN_STATE
from weightpack._dialects.objects import Node
from weightpack._dialects.paths import UNNAMED
from weightpack._tracked import optimizers
from weightpack._tracked.hooks import Hooks, has_vocabulary
from weightpack._tracked.saveables import Saved, saved_by
from weightpack._tracked.variables import (
    inherits,
    is_sharded,
    is_variable,
    own_name,
    tensorflow,
    unwrapped,
)

# Keras's call graph, in place of which we number the layers, and its tracking machinery.
_PRIVATE = (
    *("_self_", "_operations", "_functional", "_nodes", "_inbound", "_outbound", "_tracker"),
    *("_coalesced", "_modules", "_torch_params", "_obj_reference", "_layer_call_argspecs"),
)


def is_layer(value: Any) -> bool:
    return inherits(value, "Layer")


def is_trackable(value: Any) -> bool:
    return inherits(value, "Trackable", package="tensorflow")


def attributes_of(value: Any) -> dict[str, Any]:
    everything = vars(value) | vars(value).get("_modules", {})  # where PyTorch keeps layers
    hidden = ("",) if has_vocabulary(value) else _PRIVATE
    return {name: held for name, held in everything.items() if not name.startswith(hidden)}


class Walk:
    def __init__(self, stand_ins: Mapping[int, Any]) -> None:
        """`stand_ins` maps the `id` of an object to another that is walked in its place."""
        self.objects: dict[Node, Any] = {}
        self._stand_ins = stand_ins
        self._nodes: dict[int, Node] = {}
        self._hooks: dict[int, Hooks] = {}

    def node(self, value: Any) -> Node:
        """The node for `value`. The first call also walks all that the value holds."""
        pending: list[Node] = []

        def visit(value: Any) -> Node:
            value = self._stand_ins.get(id(value), value)
            if (node := self.find(value)) is None:
                node = Node(is_variable=not isinstance(value, Saved))
                node.is_live_optimizer = optimizers.is_optimizer(value)
                for each in (value, *(value.variables if is_sharded(value) else ())):
                    self._nodes[_identity(each)] = node
                self.objects[node] = value
                pending.append(node)
            return node

        root = visit(value)
        while pending:
            node = pending.pop()
            children = self._children(self.objects[node]).items()
            node.children = {
                n: visit(c) for n, c in sorted(children, key=lambda c: not is_sharded(c[1]))
            }
        return root

    def find(self, value: Any) -> Node | None:
        return self._nodes.get(_identity(value))

    def hooks(self, layer: Any) -> Hooks:
        if id(layer) not in self._hooks:
            self._hooks[id(layer)] = Hooks(layer)
        return self._hooks[id(layer)]

    def own_states(self, layer: Any) -> list[Saved]:
        """What the layer and its inner layers save beside their variables."""
        return [state for each in layer._flatten_layers() if (state := self.hooks(each).own_state)]

    def variables(self) -> dict[Node, Any]:
        return {n: v for n, v in self.objects.items() if is_variable(v) or isinstance(v, Saved)}

    def optimizers(self) -> dict[Node, Any]:
        found = {n: value for n, value in self.objects.items() if optimizers.is_optimizer(value)}
        inner = [getattr(value, "inner_optimizer", None) for value in found.values()]
        return {n: value for n, value in found.items() if not any(value is i for i in inner)}

    def add_slots(self) -> None:
        """Adds older optimizers' slots. They are held by weight, so walk the weights first."""
        variables = filter(is_variable, self.objects.values())
        weights = [w for v in variables for w in (v.variables if is_sharded(v) else [v])]
        for node, optimizer in self.optimizers().items():
            node.slots = [
                (self.node(weight), kind, self.node(slot))
                for weight, kind, slot in optimizers.slots(optimizer, weights)
            ]
            if (trained := optimizers.trained(optimizer, weights)) is not None:
                node.children["_trainable_variables"] = self.node(trained)
            node.children |= {n: self.node(v) for n, v in optimizers.powers(optimizer).items()}

    def _children(self, value: Any) -> dict[str, Any]:
        if is_variable(value) or isinstance(value, Saved):
            return {}
        if isinstance(value, Mapping):
            children = {str(key): child for key, child in value.items()}
        elif isinstance(value, list | tuple):
            keys = getattr(value, "_fields", range(len(value)))
            children = dict(zip(map(str, keys), value, strict=True))
        elif inherits(value, "BaseLossScaleOptimizer"):  # Keras 2 saves it as its inner optimizer
            children = self._children(value.inner_optimizer) | {"loss_scale": value._loss_scale}
        elif has_vocabulary(value):
            children = {}
        elif inherits(value, "KerasSaveable", "Operation", "SeedGenerator", "_BaseOptimizer"):
            children = self._attributes(value)
        else:
            children = self._tracked(value)
        if is_layer(value):
            children.pop("optimizer", None)  # a model's optimizer is included only if it is passed
            # Keras 2 tracks a weight that has no name under the key None.
            children = {name: child for name, child in children.items() if name}
            held = set(map(_identity, children.values()))
            for index, variable in enumerate(self.hooks(value).variables):
                if _identity(variable) not in held and UNNAMED.search(own_name(variable)):
                    children[f"weight_{index}"] = variable
            children[OWN_STATE] = self.hooks(value).own_state
        return {name: child for name, child in children.items() if _may_hold(child)}

    def _tracked(self, value: Any) -> dict[str, Any]:
        tf = tensorflow()
        children = dict(tf.train.TrackableView.children(value)) | saved_by(value)
        if isinstance(value, tf.train.Checkpoint) and (root := value._root) is not value:
            root = root() if callable(root) and not _may_hold(root) else root  # a weak reference
            children = (self._children(root) if root is not None else {}) | children
            children.pop("root", None)
        return children

    def _attributes(self, value: Any) -> dict[str, Any]:
        """The children of a Keras object, read from its attributes.

        TensorFlow's tracking is not used, since it misses some of what Keras 3 holds, such as lists
        of layers.

        Also, a Keras 2 optimizer caches its tracked children, which would spoil its later saves.
        """
        children = attributes_of(value)
        if inherits(value, "Sequential", "Functional"):
            stateful = (layer for layer in value.layers if layer.weights or self.own_states(layer))
            children |= {f"layer_with_weights-{n}": layer for n, layer in enumerate(stateful)}
        if is_layer(value):
            own = self.hooks(value).variables
            children = {own_name(v).rpartition("/")[2]: v for v in own} | children
            children["variables"] = list(value.variables)  # as a model that was exported has them
        return children


def _identity(value: Any) -> int:
    return id(unwrapped(value) if is_variable(value) else value)


def _may_hold(value: Any) -> bool:
    return not inherits(value, "Metric") and (
        isinstance(value, list | tuple | Mapping | Saved)
        or is_trackable(value)
        or is_variable(value)
        or inherits(value, "Layer", "SeedGenerator", "BaseOptimizer")
    )

"""Roles and addresses from a graph of objects: one that a checkpoint stored, or a live one.

A checkpoint's keys depend on what else was saved, and on the generation of Keras. An address
does not: it is the path that a user would write, with `#N` for a model's Nth layer with weights.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from weightpack._core import limits
from weightpack._core.addresses import Address
from weightpack._core.contents import STATE, VARIANT_KIND, Note
from weightpack._core.dtypes import Shape
from weightpack._dialects import optimizer_names
from weightpack._dialects.keras.slots import Labels, unique
from weightpack._dialects.tf1 import QUANTITIES
from weightpack._model.optimizers.families import moment_word
from weightpack._model.optimizers.state import LOSS_SCALE

Path = tuple[str, ...]

VARIANT = Note("state", kind=VARIANT_KIND)
"""The note of a variant tensor, such as an iterator's state. We hold its items as strings."""
CONSTANT = "constant"
"""The quantity of a weight that a SavedModel has in its graph, and not as a variable."""

# Second ways to the same variables, which Keras and SavedModel add.
_DETOUR = re.compile(
    r"layer-\d+|_?(all_|trainable_|non_trainable_)?(variables|weights)|regularization_losses"
    r"|_layers|_operations(_by_depth)?|_nodes(_by_depth)?|_(in|out)bound_nodes|signatures"
)
_BOOKKEEPING = re.compile(
    r"keras_api|_metrics|_compile_(metrics|loss)|_loss_tracker|_?seed_generators?|_random_generator"
)
_OF_KERAS = re.compile(
    r"layer(_with_weights)?-\d+|keras_api|_functional|_operations|_layers|_(in|out)bound_nodes"
)
_SEED = re.compile(r"seed_generator_state(_\d+)?$")
_COUNTERS = {"save_counter": "save_counter", "step": "global_step", "global_step": "global_step"}
_AVERAGES = "_model_variables_moving_average"
_KNOWN = {*QUANTITIES.values(), *(f"wrapper_{each}" for each in QUANTITIES.values()), *LOSS_SCALE}


@dataclass(eq=False)
class Node:
    children: dict[str, Node] = field(default_factory=dict)
    slots: list[tuple[Node, str, Node]] = field(default_factory=list)
    """For an optimizer up to Keras 2.10, each slot as (weight, kind of slot, slot)."""
    key: str | None = None
    """The tensor's name, if this is a variable."""
    label: str | None = None
    shape: Shape = ()
    is_variable: bool = True
    """False for a tensor that its parent saves in a way of its own, such as a table's keys."""
    is_live_optimizer: bool = False
    """Never set for a stored optimizer, which is recognised by its children."""

    @property
    def is_optimizer(self) -> bool:
        has = self.children.keys()
        return bool(
            self.is_live_optimizer
            or self.slots
            or ("_variables" in has and has & {"_iterations", "iterations"})
            or ({"iter", "decay"} <= has <= {"iter", "decay", "learning_rate", "momentum"})
        )


class Graph:
    def __init__(self, root: Node) -> None:
        self.root = root
        self._edges: dict[Node, dict[str, Node]] = {}
        self._is_layer = any(map(_OF_KERAS.fullmatch, root.children))
        self._weighted = _holders_of_weights(root)
        self.paths: dict[Node, Path] = {root: ()}
        self._explore(lambda edge: not _DETOUR.fullmatch(edge) and not _BOOKKEEPING.fullmatch(edge))
        plain = set(self.paths)
        self._explore(lambda edge: edge in ("seed_generator", "state"))
        seeds = self.paths.keys() - plain
        self._explore(lambda edge: not _BOOKKEEPING.fullmatch(edge))
        # An exported model has its seeds among its variables, and only their labels tell.
        self._model = {n for n in self.paths.keys() - seeds if not _SEED.search(n.label or "")}
        self._explore(lambda edge: True)

    def edges(self, node: Node) -> dict[str, Node]:
        """The children, under names that are the same in each generation of Keras."""
        if node not in self._edges:
            self._edges[node] = dict(sorted(self._renamed(node), key=_precedence))
        return self._edges[node]

    def follow(self, start: Node, path: Iterable[str]) -> Node | None:
        node: Node | None = start
        for edge in path:
            node = node and self.edges(node).get(edge)
        return node

    def notes(self) -> dict[str, Note]:
        notes = {n.key: self._plain_note(n) for n in self.paths if n.key is not None}
        optimizers = [node for node in self.paths if node.is_optimizer]
        # Wrappers go first: they may list an inner optimizer's variables, whose notes must win.
        for node in sorted(optimizers, key=lambda node: not _ways_inward(node)):
            path = self.paths[node]
            owner = "/".join(path[:-1] if path[-1:] == ("inner_optimizer",) else path)
            self._add_optimizer(notes, node, owner or "optimizer")
        return notes

    def _renamed(self, node: Node) -> Iterator[tuple[str, Node]]:
        children = node.children
        for name, child in children.items():
            if name.startswith("layer_with_weights-"):
                yield f"#{name.rpartition('-')[2]}", child
            elif name == "depthwise_kernel" and "kernel" not in children:
                yield "kernel", child
            elif _DETOUR.fullmatch(name) or _BOOKKEEPING.fullmatch(name) or name[1:] in children:
                yield name, child
            elif name != "_functional":
                yield name.removeprefix("_"), child
        operations = children.get("_functional", node).children.get("_operations")
        layers = [layer for layer in _items(operations).values() if layer in self._weighted]
        yield from ((f"#{rank}", layer) for rank, layer in enumerate(layers))

    def _explore(self, allowed: Callable[[str], bool]) -> None:
        queue = deque(self.paths)
        while queue:
            node = queue.popleft()
            inward = _ways_inward(node) if node.is_optimizer else None
            for edge, child in self.edges(node).items():
                if child in self.paths or (inward is not None and child not in inward):
                    continue
                if allowed(edge) and len(self.paths[node]) < limits.NESTING:
                    self.paths[child] = (*self.paths[node], edge)
                    queue.append(child)

    def _plain_note(self, node: Node) -> Note:
        path = self.paths[node]
        note = Note(label=node.label, address=str(Address("object", path)))
        # What a Keras layer holds is its weight, whatever it is called.
        is_loose = node.is_variable and (not self._is_layer or path == ("save_counter",))
        if is_loose and len(path) == 1 and path[0] in _COUNTERS and node.shape in ((), (1,)):
            return note._replace(role="state", quantity=_COUNTERS[path[0]])
        return note if node in self._model else note._replace(role="state")

    def _add_optimizer(self, notes: dict[str, Note], optimizer: Node, owner: str) -> None:
        children = optimizer.children
        trained = _items(children.get("_trainable_variables"))
        places = {weight: f"trained:{index}" for index, weight in trained.items()}
        for weight in (*places, *(weight for weight, _, _ in optimizer.slots)):
            if weight.key is not None:
                notes.setdefault(weight.key, Note(label=weight.label, address=places.get(weight)))
        kind = self._kind(children.get("inner_optimizer", optimizer), notes)
        listed = list(_items(children.get("_variables")).values())
        found: dict[Node, Note] = {}
        for of, word, slot in (*optimizer.slots, *self._listed_slots(optimizer, kind)):
            variable = of.key if of else None
            is_average = word == "average" and variable is not None
            found[slot] = Note("average", variable) if is_average else Note("slot", variable, word)
        loss_scale = children.get("loss_scale", Node()).children
        for name, child in (*children.items(), *loss_scale.items()):
            if child.key is not None and found.get(child, STATE).role == "state":
                quantity = QUANTITIES.get(name.lstrip("_"), name.lstrip("_"))
                if "inner_optimizer" in children and quantity in QUANTITIES.values():
                    quantity = f"wrapper_{quantity}"
                found[child] = Note("state", quantity=quantity)
        if rest := [node for node in listed if node not in found]:
            found |= self._labelled_slots(optimizer, rest, kind)
        placed = (node for node in listed if found[node].quantity not in _KNOWN)
        positions = {node: f"position:{number}" for number, node in enumerate(placed)}
        for node, note in found.items():
            if node.key is not None:
                notes[node.key] = note._replace(
                    optimizer=owner, address=positions.get(node), kind=kind
                )

    def _kind(self, optimizer: Node, notes: dict[str, Note]) -> str | None:
        own = (
            *optimizer.children.values(),
            *_items(optimizer.children.get("_variables")).values(),
            *(slot for _, _, slot in optimizer.slots),
        )
        weights = (note.label for note in notes.values() if note.role == "weight" and note.label)
        return optimizer_names.from_labels((node.label for node in own if node.label), weights)

    def _listed_slots(
        self, optimizer: Node, kind: str | None
    ) -> Iterator[tuple[Node | None, str, Node]]:
        """The weight, the word and the node of each slot that the optimizer keeps in a list.

        From Keras 2.11 on, each kind of slot is a list with an item for each weight.
        """
        children = optimizer.children
        has_moments = _has_moments(optimizer, kind)
        trained = _items(children.get("_trainable_variables"))
        find = None if trained else self._finder(optimizer)
        for name, child in children.items():
            if name in ("_variables", "_trainable_variables") or "_variables" not in children:
                continue
            word = "average" if name == _AVERAGES else name.lstrip("_")
            word = moment_word(word) if has_moments else word
            for index, slot in _items(child).items():
                if slot.key is not None:
                    yield (find(slot)[0] if find else trained.get(index)), word, slot

    def _labelled_slots(
        self, optimizer: Node, nodes: list[Node], kind: str | None
    ) -> dict[Node, Note]:
        """Notes for slots from their labels, since TensorFlow can't see some of Keras 3's lists."""
        find, has_moments = self._finder(optimizer), _has_moments(optimizer, kind)
        found = {}
        for node in nodes:
            weight, word = find(node)
            if weight is None or word is None:
                found[node] = Note("slot") if node.shape else STATE
            elif word == "average":
                found[node] = Note("average", weight.key)
            else:
                found[node] = Note("slot", weight.key, moment_word(word) if has_moments else word)
        return found

    def _finder(self, optimizer: Node) -> Callable[[Node], tuple[Node | None, str | None]]:
        """A function that gives a slot's weight, and its kind if the slot's label says."""
        trained = _items(optimizer.children.get("_trainable_variables")).values()
        candidates = trained or (node for node in self.paths if node in self._model)
        weights = {n.key: n for n in candidates if n.key is not None and n.is_variable}
        labels = Labels((node.label, key) for key, node in weights.items() if node.label)
        by_shape = unique((node.shape, node) for node in weights.values())

        def find(slot: Node) -> tuple[Node | None, str | None]:
            if parsed := labels.parse(slot.label or ""):
                if weights[parsed[0]].shape == slot.shape:
                    return weights[parsed[0]], parsed[1]
                if parsed[1] in ("r", "c"):  # a factor of Adafactor's may look like a bias
                    return None, None
            return by_shape.get(slot.shape), None

        return find


def _has_moments(optimizer: Node, kind: str | None) -> bool:
    if kind is not None:
        return optimizer_names.keeps_moments(kind)
    has = optimizer.children.keys()  # RMSprop has both lists too, and a third
    return {"_momentums", "_velocities"} <= has and "_average_gradients" not in has


def _ways_inward(optimizer: Node) -> set[Node]:
    """The children that are other optimizers, or hold some: directly, or in a list of records."""

    def leads(child: Node) -> bool:
        records = (node for item in _items(child).values() for node in item.children.values())
        near = (child, *child.children.values(), *records)
        return any(node is not optimizer and node.is_optimizer for node in near)

    children = optimizer.children.items()
    return {child for name, child in children if name == "inner_optimizer" or leads(child)}


def _precedence(edge: tuple[str, Node]) -> tuple[bool, bool, str]:
    """A sort key for edges. Of two that lead to one object, the first makes its address."""
    name, _ = edge
    return name != "variables", name.startswith("_"), name


def _items(node: Node | None) -> dict[int, Node]:
    """The items of a list, in order. Those that TensorFlow does not track are absent."""
    children = node.children if node else {}
    numbers = (name for name in children if name.isdecimal() and len(name) < 10)
    return {int(name): children[name] for name in sorted(numbers, key=int)}


def _holders_of_weights(root: Node) -> set[Node]:
    parents: dict[Node, list[Node]] = {root: []}
    stack = [root]
    while stack:
        node = stack.pop()
        for name, child in node.children.items():
            if child.is_optimizer or _BOOKKEEPING.fullmatch(name) or name.endswith("bound_nodes"):
                continue
            if child not in parents:
                stack.append(child)
            parents.setdefault(child, []).append(node)
    stack = [node for node in parents if node.key is not None and node.is_variable]
    holders = set(stack)
    while stack:
        new = set(parents[stack.pop()]) - holders
        holders |= new
        stack.extend(new)
    return holders

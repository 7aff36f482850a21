"""What the rules write with: steps, modules, and each tensor's order of axes.

A tensor is turned only when a layer needs another order, so it stays channels-first from the first
convolution to the last.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._graph.fusing.algebra import as_weight
from weightpack._graph.ops import Edge, Op
from weightpack._graph.shapes import FreeShape
from weightpack._port import recipes
from weightpack._port.steps import (
    BUFFER,
    PARAMETER,
    Code,
    Module,
    Recipe,
    Setting,
    Step,
    Var,
    path_in,
    placeholders,
    shared_scope,
)
from weightpack._port.trials import Trials

Order = tuple[int, ...]
"""For each axis of a PyTorch tensor, which axis of the source's it is."""

_READING = re.compile(r"(/(Conv\dD|convolution|MatMul|depthwise|BiasAdd|Cast))*/ReadVariableOp.*")
_LEARNT = re.compile(r"(?i)bias|weight|kernel|gamma|beta|embed|alpha|variable|filter|\b[wb]\d*\b")
_STATISTIC = re.compile(r"(?i)mean|variance|moving|count|step")


class Inexpressible(Exception):
    """Says what about an op we can't write in PyTorch."""


class Tensor(NamedTuple):
    var: Var
    order: Order

    def axes_for(self, order: Order) -> Order:
        """What `permute` takes to give it this order."""
        return tuple(map(self.order.index, order))


@dataclass(frozen=True, eq=False)
class Size:
    """A number that follows from a free size. It is a Python number in the written code."""

    var: Var
    anchor: Var
    """The tensor that was measured."""


class Part(NamedTuple):
    """One tensor of a layer, and the moves that make it PyTorch's. See `recipes`."""

    edge: Edge
    order: Order | None = None
    view: Shape | None = None
    shape: Shape | None = None
    partitions: int | None = None


Held = Tensor | Array
"""An array is a constant, or if its dtype is object, has a `Size` among its numbers."""


def in_place(rank: int) -> Order:
    return tuple(range(rank))


def moved(order: Order, axis: int, position: int) -> Order:
    """The order with one of the source's axes in this position."""
    rest = [each for each in order if each != axis % len(order)]
    position %= len(order)
    return (*rest[:position], axis % len(order), *rest[position:])


def channels_first(rank: int, axis: int = -1) -> Order:
    return moved(in_place(rank), axis, 1)


def without(order: Order, axes: Sequence[int]) -> Order:
    kept = [axis for axis in order if axis not in axes]
    return tuple(map(sorted(kept).index, kept))


def literal(number: Any) -> Any:
    """A float32 with no more digits than it has."""
    if isinstance(number, np.floating):
        return float(str(number))
    return number.item() if isinstance(number, np.generic) else number


def short(sizes: Sequence[int]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def axes_text(axes: Sequence[int]) -> str:
    return str(axes[0] if len(axes) == 1 else tuple(axes))


class Writer:
    def __init__(self, ops: Sequence[Op], outputs: Sequence[Edge], trials: Trials) -> None:
        self.trials, self.op = trials, ops[0]
        self.ops = ops
        self.steps: list[Step] = []
        self.held: dict[Edge, Held] = {}
        self.inputs: list[Var] = []
        self.doubted: set[Op] = set()
        """Refused ops and what follows them. Their sizes may depend on the data."""
        self.uses = Counter([*outputs, *(edge for op in ops for edge in op.inputs)])
        self.float_method = "double" if trials.is_double else "float"
        self._places = {op: place for place, op in enumerate(ops)}
        self._turned: dict[tuple[Var, Order], Var] = {}
        self._layers: dict[str, Module] = {}
        self._owners: dict[str, tuple[Module, str]] = {}
        """The module and the attribute that hold each of the source's weights."""
        self.words: dict[Module, str] = {}
        """What each layer's kernel is called, which tells apart those that share a scope."""

    def shape(self, edge: Edge) -> FreeShape:
        return self.trials.shape(edge)

    def rank(self, edge: Edge) -> int:
        return len(self.trials.sizes(edge)[0])

    def method(self, edge: Edge) -> str:
        """Its dtype's name. Whole numbers are all int64, and floats have the model's precision."""
        kinds = {"b": "bool", "i": "long", "u": "long"}
        return kinds.get(self.trials.dtype(edge).kind, self.float_method)

    def place(self, edge: Edge) -> int:
        """In the running order."""
        return self._places[edge.op]

    def fixed(self, edge: Edge, axis: int) -> int:
        if (size := self.shape(edge)[axis]) is None:
            raise Inexpressible("with a free number of channels")
        return size

    def constant(self, edge: Edge) -> Any:
        """A constant as numbers and lists."""
        held = self.held.get(edge)
        if not isinstance(held, np.ndarray) or held.dtype == object:
            raise Inexpressible("with settings that are computed")
        return held.tolist()

    def numbers(self, edge: Edge) -> list[Any]:
        """The items of a small array, each a number or a `Size`."""
        if not isinstance(held := self.held.get(edge), np.ndarray):
            raise Inexpressible("with sizes that depend on the data")
        return list(map(literal, held.ravel()))

    def scalar(self, edge: Edge) -> Any:
        """The number or the `Size` that the edge holds, if it is only one."""
        held = self.held.get(edge)
        return literal(held.flat[0]) if isinstance(held, np.ndarray) and held.size == 1 else None

    def step(self, template: str, *operands: Any, count: int = 1, **more: Any) -> list[Var]:
        """An operand is a `Var`, a `Size`, a `Setting` or a literal."""
        given = list(map(_operand, operands))
        results = [Var() for _ in range(count)]
        path = path_in(self.op.layer or self.op.name.rpartition("/")[0])
        self.steps.append(Step(template, given, results, **{"path": path, "op": self.op, **more}))
        return results

    def emit(self, template: str, *operands: Any, hint: str = "", **more: Any) -> Var:
        (var,) = self.step(template, *operands, **more)
        var.hint = hint
        return var

    def tensor(self, edge: Edge) -> Tensor:
        held, rank = self.held.get(edge), self.rank(edge)
        if isinstance(held, Tensor):
            return held
        if held is None:
            return self._weight(edge)
        if held.dtype != object:
            return Tensor(self._buffer(held), in_place(rank))
        if rank > 1:
            raise Inexpressible("with a table of sizes")
        items = placeholders(held.size, 1)
        dtype = f", dtype=torch.{self.method(edge)}" * _is_float(self.trials.dtype(edge))
        template = f"torch.tensor({f'[{items}]' if rank else items}{dtype}, device=$0.device)"
        return Tensor(self.emit(template, self.anchor(held.flat), *held.flat), in_place(rank))

    def anchor(self, numbers: Any) -> Var:
        """A tensor whose device a new one of these sizes is to share."""
        return next((each.anchor for each in numbers if isinstance(each, Size)), self.inputs[0])

    def is_turned(self, edge: Edge, order: Order) -> bool:
        x = self.tensor(edge)
        return x.order == order or (x.var, x.axes_for(order)) in self._turned

    def turned(self, given: Edge | Tensor, order: Order) -> Var:
        x = given if isinstance(given, Tensor) else self.tensor(given)
        if x.order == order:
            return x.var
        # A transpose gives one var several orders, so a turn is known by what it does to the var.
        axes = x.axes_for(order)
        if (x.var, axes) not in self._turned:
            swapped = tuple(n for n, axis in enumerate(axes) if axis != n)
            call = f"transpose{swapped}" if len(swapped) == 2 else f"permute{axes}"
            outside: dict[str, Any] = {"path": (), "op": None} if not self._layers else {}
            self._turned[x.var, axes] = self.emit(f"$0.{call}", x.var, **outside)
        return self._turned[x.var, axes]

    def operand(self, edge: Edge, order: Order, shape: FreeShape | None = None) -> Any:
        """What broadcasts against a tensor in this order. `shape` adds axes of length 1."""
        if (number := self.scalar(edge)) is not None:
            return number
        own = self.shape(edge)
        padded: Any = (1,) * (len(order) - len(shape or own)) + (shape or own)
        sizes = [padded[axis] for axis in order]
        while sizes and sizes[0] == 1:
            sizes.pop(0)
        held, weight = self.held.get(edge), as_weight(edge)
        if isinstance(held, np.ndarray) and held.dtype != object:
            return self._buffer(held.reshape(padded).transpose(order).reshape(sizes))
        if weight and self.uses[edge] == self.uses[weight.weight] == 1:
            is_moved = tuple(sizes) != weight.weight.op.attributes["shape"] or len(sizes) > 1
            moves = {"view": padded, "order": order, "shape": sizes} if is_moved else {}
            if _key(weight.weight.op) not in self._owners:
                return self._bare(weight.weight.op, tuple(sizes), **moves)
        if shape not in (None, own):
            told = tuple(-1 if size is None else size for size in padded)
            made = self.emit("$0.reshape($1)", self.turned(edge, in_place(len(own))), told)
            return self.turned(Tensor(made, in_place(len(order))), order)
        added = len(order) - len(own)
        var = self.turned(edge, tuple(axis - added for axis in order if axis >= added))
        index = ", ".join(":" if axis >= added else "None" for axis in order)
        index = re.sub(r"^(None(, |$))+|(, :)+$", "", index)
        return self.emit(f"$0[{index}]", var) if "None" in index else var

    def layer(
        self,
        constructor: str,
        kind: str,
        settings: list[Setting],
        parts: Mapping[str, Part | None],
        constants: Mapping[str, Array] = {},
    ) -> Module | None:
        """None unless each part is a weight that no other layer has. A shared one is made once."""
        given = {attribute: part for attribute, part in parts.items() if part}
        found = {attribute: as_weight(part.edge) for attribute, part in given.items()}
        weights = {attribute: each.weight.op for attribute, each in found.items() if each}
        if len(weights) < len(given):
            return None
        made = {}
        for attribute, (edge, order, view, shape, partitions) in given.items():
            view = view or (self.trials.sizes(edge)[0] if edge.op.type != "Weight" else None)
            moves = {"partitions": partitions, "view": view, "order": order, "shape": shape}
            made[attribute] = recipes.of_weight(weights[attribute], **moves)
        return self.module(constructor, kind, settings, made, list(weights.values()), constants)

    def module(
        self,
        constructor: str,
        kind: str,
        settings: list[Setting],
        made: dict[str, Recipe],
        weights: Sequence[Op],
        constants: Mapping[str, Array] = {},
    ) -> Module | None:
        """A layer with these recipes. Parameters among its `constants` are not trained."""
        identity = repr((constructor, settings, made))
        if weights and identity in self._layers:
            return self._layers[identity]
        if any(_key(weight) in self._owners for weight in weights):
            return None
        names = [_variable(weight) for weight in weights]
        path = path_in(self.op.layer) or shared_scope([path_in(name)[:-1] for name in names])
        module = Module(constructor, kind, path, settings, made, dict(constants))
        is_frozen = weights and all(w.attributes.get("trainable") is False for w in weights)
        module.frozen = ("",) if is_frozen else tuple(a for a in constants if "num_" not in a)
        attributes = {recipe.get("tensor"): attribute for attribute, recipe in made.items()}
        for weight in weights:
            self._owners[_key(weight)] = module, attributes.get(weight.attributes["tensor"], "?")
        self._layers[identity] = module
        self.words[module] = "".join(path_in(names[0])[-1:]) if names else ""
        return module

    def _weight(self, edge: Edge) -> Tensor:
        """A weight as a tensor of its own, or as an attribute of the layer that has it."""
        order = in_place(self.rank(edge))
        if _key(edge.op) not in self._owners:
            return Tensor(self._bare(edge.op, self.trials.sizes(edge)[0]), order)
        module, attribute = self._owners[_key(edge.op)]
        recipe = module.recipes.get(attribute, {"view": ()})
        if recipe.keys() & {"view", "shape", "partitions"}:
            raise Inexpressible("with a weight that a layer holds in another shape")
        var = self.emit(f"$m.{attribute}".rstrip("."), module=module)
        return Tensor(var, tuple(recipe.get("order", order)))

    def _bare(self, weight: Op, sizes: Shape, **moves: Any) -> Var:
        name, facts, dtype = _variable(weight), weight.attributes, self.trials.dtype(weight[0])
        is_learnt = (
            _LEARNT.search(name) if facts.get("is_constant") else not _STATISTIC.search(name)
        )
        is_trained = _is_float(dtype) and facts.get("trainable", is_learnt)
        path = path_in(name)
        path = (*path_in(self.op.layer), *path[-1:]) if self.op.layer else path
        module = Module(PARAMETER if is_trained else BUFFER, "weight", path, _blank(sizes, dtype))
        module.recipes[""] = recipes.of_weight(weight, **moves)
        self._owners[_key(weight)] = module, ""
        return self.emit("$m", module=module)

    def _buffer(self, value: Array) -> Var:
        if value.dtype.kind not in "biufV":
            raise Inexpressible(f"with a constant of dtype {value.dtype}")
        path = (*path_in(self.op.layer or self.op.name.rpartition("/")[0]), "constant")
        module = Module(BUFFER, "constant", path, _blank(value.shape, value.dtype))
        module.constants[""] = value
        return self.emit("$m", module=module)


def _operand(given: Any) -> Var | Setting:
    if isinstance(given, Size):
        return given.var
    return given if isinstance(given, Var | Setting) else Setting("value", given)


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fV"  # "V" is bfloat16's


def _blank(shape: Shape, dtype: np.dtype[Any]) -> list[Setting]:
    kind = None if _is_float(dtype) else Code("torch.bool" if dtype.kind == "b" else "torch.long")
    return [Setting("shape", shape[0] if len(shape) == 1 else shape), Setting("dtype", kind, None)]


def _key(weight: Op) -> str:
    return repr(recipes.of_weight(weight))


def _variable(weight: Op) -> str:
    name = str(weight.attributes.get("variable", weight.name))
    return _READING.sub("/weight", name)

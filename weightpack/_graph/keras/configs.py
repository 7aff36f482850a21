"""A model's JSON as a tree of layers, the same for each version of Keras."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from weightpack._core import limits
from weightpack._core.errors import DamagedError, damaged
from weightpack._dialects.keras.config import dig, objects
from weightpack._graph.keras import keras1

_Leaf = TypeVar("_Leaf")
_KERAS_MODULE = re.compile(r"(tf_|tensorflow\.(python\.)?)?keras(\.|$)")


@dataclass(frozen=True)
class Reference:
    """One output of one call of a layer."""

    layer: str
    node: int
    output: int
    rank: int | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class TypedArray:
    value: Any
    dtype: Any


class Node(NamedTuple):
    """The arguments of one call."""

    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Layer:
    class_name: str
    name: str
    config: dict[str, Any]
    is_custom: bool = False
    is_operation: bool = False
    """Whether it is one of `keras.ops`, some of which are named like layers."""
    nodes: list[Node] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    """Those of a model, or the one in a TimeDistributed."""
    inputs: Any = None
    outputs: Any = None
    """A functional model's references, in lists and dicts."""

    @property
    def is_model(self) -> bool:
        return self.class_name in ("Sequential", "Functional") and bool(self.layers)

    @cached_property
    def size(self) -> int:
        """The work of one call, in layers and values, with every inner call spelt out."""
        inner = (max(len(each.nodes), 1) * each.size + _count(each.nodes) for each in self.layers)
        # A layer with a usual number of settings counts as one.
        return 1 + _count(self.config) // 64 + sum(inner)


def _count(value: Any) -> int:
    if isinstance(value, TypedArray):
        return _count(value.value)
    items = value.values() if isinstance(value, dict) else value
    return sum(map(_count, items)) if isinstance(value, dict | list | tuple) else 1


def leaves(value: Any, kind: type[_Leaf]) -> Iterator[_Leaf]:
    """Everything of a kind in nested arguments, in Keras's order: a dict goes by sorted keys."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, dict):
        yield from leaves([value[key] for key in sorted(value)], kind)
    elif isinstance(value, slice):
        yield from leaves([value.start, value.stop, value.step], kind)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, kind)


def resolved(value: Any, resolve: Callable[[Reference], Any]) -> Any:
    """Nested arguments with each reference replaced."""
    if isinstance(value, Reference):
        return resolve(value)
    if isinstance(value, dict):
        return {key: resolved(item, resolve) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*resolved([value.start, value.stop, value.step], resolve))
    return [resolved(item, resolve) for item in value] if isinstance(value, list) else value


def version_of(model: Any, version: str | None) -> tuple[int, int | None]:
    """The major version of the Keras that saved a model, and the minor one if it is stated."""
    for stated in (dig(model, "keras_version"), version):
        if match := re.match(r"([123])\.([0-9]{1,3})", str(stated)):
            return int(match[1]), int(match[2])
    for each in objects(model):
        if "batch_shape" in each["config"] or dig(each, "config", "dtype", "module") == "keras":
            return 3, None
        if "init" in each["config"]:
            return 1, None
    return 2, None


class Reader:
    def __init__(self, origin: str, major: int, minor: int | None) -> None:
        self.origin, self.major, self.minor = origin, major, minor

    def damaged(self, problem: str) -> DamagedError:
        return damaged(self.origin, f"in the model's configuration, {problem}")

    def layer(self, serialized: Any, depth: int = 0, default_name: str = "model") -> Layer:
        limits.check(self.origin, "the nesting of models", depth, limits.NESTING)
        class_name, config = dig(serialized, "class_name"), dig(serialized, "config")
        if class_name == "Sequential" and isinstance(config, list):  # before Keras 2.2.3
            config = {"layers": config}
        if not isinstance(class_name, str) or not isinstance(config or {}, dict):
            raise self.damaged(f"{serialized!r:.60} is not a layer")
        config = dict(config or {})
        name = serialized.get("name") or config.get("name") or default_name
        if not isinstance(name, str):
            raise self.damaged(f"a layer has the name {name!r:.40}")
        limits.check(self.origin, "the length of a name", len(name), limits.NAME_CHARACTERS)
        if self.major == 1:
            class_name, config = keras1.upgraded(class_name, config)
        module = serialized.get("module", "keras")
        layer = Layer("Functional" if class_name == "Model" else class_name, name, config)
        layer.is_custom = not _KERAS_MODULE.match(str(module))
        layer.is_operation = self.major == 3 and (
            ".ops" in str(module) if "module" in serialized else "trainable" not in config
        )
        layer.nodes = list(map(self._node, self._list(serialized.get("inbound_nodes") or [])))
        if layer.class_name in ("Sequential", "Functional") and "layers" in config:
            self._read_model(layer, depth)
        elif class_name == "TimeDistributed":
            layer.layers = [self.layer(config.pop("layer", None), depth + 1, "layer")]
        layer.config = {key: self._plain(value) for key, value in config.items()}
        return layer

    def _read_model(self, model: Layer, depth: int) -> None:
        listed = enumerate(self._list(model.config.pop("layers")))
        model.layers = [self.layer(each, depth + 1, f"layer_{at}") for at, each in listed]
        if len({layer.name for layer in model.layers}) < len(model.layers):
            raise self.damaged(f"two layers of {model.name!r} have the same name")
        if model.class_name == "Functional":
            model.inputs = self._plain(model.config.pop("input_layers", None), True)
            model.outputs = self._plain(model.config.pop("output_layers", None), True)
            if not all(any(leaves(ends, Reference)) for ends in (model.inputs, model.outputs)):
                raise self.damaged(f"{model.name!r} lacks its inputs or its outputs")

    def _list(self, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise self.damaged(f"{value!r:.60} is where a list should be")
        return value

    def _node(self, node: Any) -> Node:
        match node:
            case {"args": args, "kwargs": dict(kwargs)}:
                named = {key: self._plain(value) for key, value in kwargs.items()}
                return Node(self._list(self._plain(args)), named)
        keywords: dict[str, Any] = {}

        def first_argument(entry: Any) -> Any:
            """Before Keras 3, each tensor in the first argument has a copy of all the others."""
            match entry:
                case [str(name), int(index), output, *rest]:
                    if rest and isinstance(rest[0], dict):
                        keywords.update(rest[0])
                    if name == "_CONSTANT_VALUE":
                        return self._plain(output)
                    if isinstance(output, int):
                        return Reference(name, index, output)
                case {"class_name": "__tuple__", "items": list(items)} | list(items):
                    return list(map(first_argument, items))
                case dict():
                    return {key: first_argument(item) for key, item in entry.items()}
            raise self.damaged(f"{entry!r:.60} is not the input of a layer")

        first = first_argument(node)
        return Node([first], {key: self._plain(value, True) for key, value in keywords.items()})

    def _plain(self, value: Any, has_bare_references: bool = False) -> Any:
        """Undoes the ways in which Keras writes what JSON has no form for."""

        def plain(item: Any) -> Any:
            match item:
                case [str(name), int(node), int(output)] if has_bare_references:
                    return Reference(name, node, output)
                case list() | tuple():
                    return list(map(plain, item))
                case {"class_name": "__tuple__" | "TensorShape", "items": items}:
                    return plain(items)
                case {"class_name": "__tuple__", "config": {"value": items} | list(items)}:
                    return plain(items)
                case {"class_name": "__numpy__" | "__tensor__", "config": dict(array)}:
                    return TypedArray(array.get("value"), array.get("dtype"))
                case {"class_name": "__keras_tensor__", "config": dict(tensor)}:
                    return self._reference(tensor)
                case {"class_name": "__ellipsis__"}:
                    return ...
                case {"class_name": "__slice__", "config": dict(bounds)}:
                    return slice(*(plain(bounds.get(key)) for key in ("start", "stop", "step")))
                case dict() if "class_name" not in item:
                    return {key: plain(each) for key, each in item.items()}
            return item

        return plain(value)

    def _reference(self, tensor: dict[str, Any]) -> Reference:
        shape, dtype = self._plain(tensor.get("shape")), tensor.get("dtype")
        match self._plain(tensor.get("keras_history")):
            case [str(name), int(node), int(output)]:
                rank = len(shape) if isinstance(shape, list) else None
                return Reference(name, node, output, rank, dtype and str(dtype))
        raise self.damaged(f"the tensor {tensor!r:.60} comes from no layer")

"""Describes Keras layers: the kind of each, and how Keras's own files see them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from weightpack._core.contents import Contents
from weightpack._core.dtypes import Shape
from weightpack._dialects import classes
from weightpack._dialects.keras import counters
from weightpack._dialects.paths import group, split_path
from weightpack._dialects.structure import Holder
from weightpack._model.kinds.resolving import convolution_sizes
from weightpack._model.layers import HALVES, RECURRENT, STOCK, Layer, Settings
from weightpack._tracked.variables import inherits, is_variable, own_name
from weightpack._tracked.walk import Walk, attributes_of, is_layer

NameOf = Callable[[Any], str | None]
"""From a live variable to its name in the target."""

_PACKAGES = ("keras.", "tf_keras.", "tensorflow.python.keras.")


class Described(NamedTuple):
    """A Keras layer, or one half of a separable convolution."""

    names: list[str]
    kind: str | None
    settings: Settings


def described(layer: Any, variables: list[Any], name_of: NameOf) -> list[Described]:
    shapes = {name: tuple(v.shape) for v in variables if (name := name_of(v))}
    if not shapes:
        return []
    bases = [base.__name__ for base in type(layer).__mro__ if base.__module__.startswith(_PACKAGES)]
    kind, settings = classes.described_in_keras(
        bases, lambda key: getattr(layer, key, None), is_keras3="Operation" in bases
    )
    is_plain_cell = "units" in settings and not hasattr(layer, "cell")
    if kind is None or (kind in RECURRENT and not is_plain_cell) or "_CuDNNRNN" in bases:
        is_stock = type(layer).__module__.startswith(_PACKAGES) and not inherits(layer, "Model")
        kind, settings = STOCK if is_stock else None, {}
    first, *rest = shapes
    if not inherits(layer, "BaseSeparableConv", "SeparableConv"):
        is_depthwise = inherits(layer, "BaseDepthwiseConv", "DepthwiseConv")
        sizes = _sizes(layer, kind, shapes[first], is_depthwise)
        return [Described([first, *rest], kind, {**settings, **sizes})]
    return [
        Described(names, kind, _sizes(layer, kind, shapes[names[0]], half == HALVES[0]))
        for half, names in zip(HALVES, ([first], rest), strict=True)
        if names
    ]


def placed(found: list[Described], live: Contents) -> list[Layer]:
    """Keras's layers with their paths, and then the other weights, grouped by their scopes."""
    kinds = {name: each.kind for each in found for name in each.names}

    def may_be_cell(name: str) -> bool:
        return kinds.get(name) in (None, STOCK, *RECURRENT)

    def grouped(names: Iterable[str]) -> list[Layer]:
        return list(group(((n, n) for n in names), live.tensors, may_be_cell, "tf").values())

    # A path may depend on the other layers, as a cell's depth in a stack does.
    paths = {name: each.path for each in grouped(kinds) for name in each.parts.values()}
    layers = []
    for names, kind, settings in found:
        split = {name: split_path(name, may_be_cell(name)) for name in names}
        parts = {word: name for name, (_, word) in split.items()}
        shapes = {word: live.tensors[name].shape for word, name in parts.items()}
        path = paths.get(names[0], split[names[0]][0])
        layers.append(Layer(path, parts, shapes, kind=kind, settings=settings, layout="tf"))
    return layers + grouped(name for name in live.named("weight") if name not in kinds)


def _sizes(layer: Any, kind: str | None, kernel: Shape, is_depthwise: bool) -> Settings:
    if kind == "dense" and len(kernel) == 2:
        return {"inputs": kernel[0]}
    if kind not in ("convolution", "transposed_convolution"):
        return {}
    if is_depthwise:
        return {"rank": len(kernel) - 2, "groups": kernel[-2], "inputs": kernel[-2], "depthwise": 1}
    return convolution_sizes(kernel, getattr(layer, "groups", 1))


class Holders:
    def __init__(self, walk: Walk, name_of: NameOf) -> None:
        self._walk, self._name_of = walk, name_of
        self._made: dict[int, Holder] = {}
        self.unsorted_dicts: list[dict[str, Holder]] = []

    def of(self, layer: Any) -> Holder:
        if id(layer) in self._made:
            return self._made[id(layer)]
        names = [counters.stem(counters.snake_case(base.__name__)) for base in type(layer).__mro__]
        names += ["functional", "sequential"] if "model" in names else []
        holder = self._made[id(layer)] = Holder([name for name in names if name != "layer"])
        hooks = self._walk.hooks(layer)
        holder.stored = {str(k): n for k, v in hooks.stored.items() if (n := self._name_of(v))}
        holder.implied = self._names(hooks.implied)
        holder.own_state = self._name_of(hooks.own_state)
        weights = filter(is_variable, (*layer.trainable_weights, *layer.non_trainable_weights))
        holder.listed = {name: own_name(v) for v in weights if (name := self._name_of(v))}
        holder.variables = [*holder.listed, *self._names(self._walk.own_states(layer))]
        inner = getattr(layer, "layers", None)
        holder.layers = (
            [self.of(each) for each in inner if is_layer(each)] if isinstance(inner, list) else []
        )
        held = {name: self._held(value) for name, value in attributes_of(layer).items()}
        holder.attributes = {name: value for name, value in held.items() if value}
        return holder

    def _names(self, variables: Iterable[Any]) -> list[str]:
        return list(filter(None, map(self._name_of, variables)))

    def _held(self, value: Any) -> Any:
        if is_layer(value):
            return self.of(value)
        if isinstance(value, list | tuple):
            return list(filter(None, map(self._held, value)))
        if not isinstance(value, Mapping):
            return None
        held = {str(key): found for key, each in value.items() if (found := self._held(each))}
        layers = {key: each for key, each in held.items() if isinstance(each, Holder)}
        if list(layers) != sorted(layers):
            self.unsorted_dicts.append(layers)
        return held

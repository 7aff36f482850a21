"""Describes Keras layers: the kind of each, and how Keras's own files see them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from weightpack._core.dtypes import Shape
from weightpack._dialects.keras import classes as keras_classes
from weightpack._dialects.keras import counters
from weightpack._dialects.structure import Holder
from weightpack._model.layers import HALVES, STOCK, Layer, group, split_path
from weightpack._tracked.variables import inherits, is_variable, own_name
from weightpack._tracked.walk import Walk, attributes_of, is_layer

NameOf = Callable[[Any], str | None]
"""From a live variable to its name in the target."""

_PACKAGES = ("keras.", "tf_keras.", "tensorflow.python.keras.")
_RECURRENT = ("lstm", "gru", "rnn")


def described(layer: Any, variables: list[Any], name_of: NameOf) -> list[Layer]:
    shapes = {name: tuple(v.shape) for v in variables if (name := name_of(v))}
    if not shapes:
        return []
    bases = [base for base in type(layer).__mro__ if base.__module__.startswith(_PACKAGES)]
    is_keras3 = any(base.__name__ == "Operation" for base in bases)
    kind, settings = keras_classes.described(
        [base.__name__ for base in bases], lambda key: getattr(layer, key, None), is_keras3
    )
    if (
        kind is None
        or (kind in _RECURRENT and "units" not in settings)
        or hasattr(layer, "cell")
        or inherits(layer, "_CuDNNRNN")
    ):
        is_stock = type(layer).__module__.startswith(_PACKAGES) and not inherits(layer, "Model")
        kind, settings = STOCK if is_stock else None, {}
    first, *rest = shapes
    if not inherits(layer, "BaseSeparableConv", "SeparableConv"):
        is_depthwise = inherits(layer, "BaseDepthwiseConv", "DepthwiseConv")
        settings |= _sizes(layer, kind, shapes[first], is_depthwise)
        return [_layer([first, *rest], kind, settings)]
    return [
        _layer(names, kind, _sizes(layer, kind, shapes[names[0]], half == HALVES[0]))
        for half, names in zip(HALVES, ([first], rest), strict=True)
        if names
    ]


def place(layers: list[Layer]) -> None:
    """Give each layer the path that depends on the others, as a cell's depth in a stack does."""
    found = group((name, name) for layer in layers for name in layer.parts.values())
    paths = {name: each.path for each in found.values() for name in each.parts.values()}
    for layer in layers:
        layer.path = paths.get(next(iter(layer.parts.values())), layer.path)


def _layer(names: list[str], kind: str | None, settings: dict[str, float]) -> Layer:
    parts = {split_path(name)[1]: name for name in names}
    return Layer(split_path(names[0])[0], parts, kind, settings)


def _sizes(layer: Any, kind: str | None, kernel: Shape, is_depthwise: bool) -> dict[str, float]:
    if kind == "dense" and len(kernel) == 2:
        return {"inputs": kernel[0]}
    if kind not in ("convolution", "transposed_convolution"):
        return {}
    if is_depthwise:
        return {"rank": len(kernel) - 2, "groups": kernel[-2], "inputs": kernel[-2], "depthwise": 1}
    groups = getattr(layer, "groups", 1)
    return {"rank": len(kernel) - 2, "groups": groups, "inputs": kernel[-2] * groups}


class Holders:
    def __init__(self, walk: Walk, name_of: NameOf) -> None:
        self._walk, self._name_of = walk, name_of
        self._made: dict[int, Holder] = {}
        self.unsorted_dicts: list[dict[str, Holder]] = []

    def of(self, layer: Any) -> Holder:
        if id(layer) in self._made:
            return self._made[id(layer)]
        classes = [
            counters.stem(counters.snake_case(base.__name__)) for base in type(layer).__mro__
        ]
        classes += ["functional", "sequential"] if "model" in classes else []
        holder = self._made[id(layer)] = Holder([name for name in classes if name != "layer"])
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

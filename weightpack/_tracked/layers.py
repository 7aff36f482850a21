"""Describes Keras layers: the kind of each, and how Keras's own files see them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from weightpack._layouts.layers import STOCK, Layer, split_path
from weightpack._restore.target import Holder
from weightpack._roles import stores
from weightpack._tracked.variables import inherits, is_variable, own_name
from weightpack._tracked.walk import Walk, attributes_of, is_layer

NameOf = Callable[[Any], str | None]
"""From a live variable to its name in the target."""


def _convolution(layer: Any, kernel: tuple[int, ...]) -> dict[str, float]:
    groups = getattr(layer, "groups", 1)
    return {"rank": len(kernel) - 2, "groups": groups, "inputs": kernel[-2] * groups}


def _depthwise(layer: Any, kernel: tuple[int, ...]) -> dict[str, float]:
    return {"rank": len(kernel) - 2, "groups": kernel[-2], "inputs": kernel[-2], "depthwise": 1}


def _attributes(*names: str) -> Callable[..., dict[str, float]]:
    return lambda layer, _: {n: float(getattr(layer, n)) for n in names if hasattr(layer, n)}


# Classes, their kind, and their settings given the first variable's shape. The first row that
# fits is the one, since Keras 2 derives its other convolutions from the plain ones.
_KINDS: list[tuple[str, str, Callable[..., dict[str, float]]]] = [
    ("Dense", "dense", _attributes()),
    ("Embedding", "embedding", _attributes()),
    ("BaseSeparableConv SeparableConv", STOCK, _attributes()),
    ("BaseDepthwiseConv DepthwiseConv", "convolution", _depthwise),
    ("Conv1DTranspose Conv2DTranspose Conv3DTranspose", "transposed_convolution", _convolution),
    ("BaseConv Conv", "convolution", _convolution),
    ("BatchNormalization BatchNormalizationBase", "norm", _attributes("epsilon")),
    ("LayerNormalization GroupNormalization RMSNormalization", "norm", _attributes("epsilon")),
    ("LSTMCell", "lstm", _attributes("units")),
    ("GRUCell", "gru", _attributes("units", "reset_after")),
    ("SimpleRNNCell", "rnn", _attributes("units")),
]


def described(layer: Any, variables: list[Any], name_of: NameOf) -> list[Layer]:
    names = list(filter(None, map(name_of, variables)))
    if not names:
        return []
    found = Layer(split_path(names[0])[0], {split_path(name)[1]: name for name in names})
    for classes, kind, settings in _KINDS:
        if inherits(layer, *classes.split()):
            found.kind, found.settings = kind, settings(layer, tuple(variables[0].shape))
            return [found]
    is_stock = type(layer).__module__.startswith(("keras.", "tf_keras."))
    found.kind = STOCK if is_stock and not inherits(layer, "Model") else None
    return [found]


class Holders:
    def __init__(self, walk: Walk, name_of: NameOf) -> None:
        self._walk, self._name_of = walk, name_of
        self._made: dict[int, Holder] = {}
        self.unsorted_dicts: list[dict[str, Holder]] = []

    def of(self, layer: Any) -> Holder:
        if id(layer) in self._made:
            return self._made[id(layer)]
        classes = [stores.stem(stores.snake_case(base.__name__)) for base in type(layer).__mro__]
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

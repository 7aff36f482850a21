"""Follows tensors through a run of a module, to see which of its layers feeds which."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from weightpack._core.flow import Flow, merged

_CONCATENATIONS = ("cat", "concat", "concatenate", "stack", "hstack", "column_stack")
_ACTIVATIONS = ("relu", "tanh", "sigmoid", "softplus", "softmax", "gelu", "silu", "elu")


class Follower(TorchFunctionMode):  # type: ignore[misc]
    """Sees every call of a PyTorch function, so also a weight that is used outside its module."""

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.flow = Flow()
        self._feeders: Any = WeakIdKeyDictionary()
        self._weights: Any = WeakIdKeyDictionary()
        """For a tensor that is made of weights alone, their names."""
        self._makers: Any = WeakIdKeyDictionary()
        """For a tensor that comes straight from a layer, its step."""
        named = (root.named_parameters, root.named_buffers)
        for name, tensor in chain(*(each(remove_duplicate=False) for each in named)):
            self._weights.setdefault(tensor, []).append(name)

    def note_outputs(self, outputs: Any) -> None:
        self.flow.outputs = merged(self._feeders.get(each, {}) for each in _tensors(outputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        made = list(_tensors(args[0] if name == "setitem" else result))
        if made and not name.startswith("new") and not name.endswith("_like"):
            given = list(_tensors((args, kwargs)))
            # The second tensor of `x.type_as(y)` lends only its dtype or its shape.
            self._follow(name, given[:1] if name == "to" or name.endswith("_as") else given, made)
        return result

    def _follow(self, function: str, given: list[Any], made: list[Any]) -> None:
        weights = [name for each in given for name in self._weights.get(each, ())]
        data = [each for each in given if each not in self._weights]
        if not data:
            for tensor in made if weights else ():
                self._weights.setdefault(tensor, list(dict.fromkeys(weights)))
            return
        if function in _ACTIVATIONS and data[0] in self._makers:
            self.flow.activations.setdefault(self._makers[data[0]], function)
        operands = (self._feeders.get(each, {}) for each in data)
        feeders = self.flow.through(weights, merged(operands, function in _CONCATENATIONS))
        for tensor in made:
            self._feeders[tensor] = feeders
            self._makers.pop(tensor, None)
            if weights:
                self._makers[tensor] = max(feeders)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)
    elif is_dataclass(value):
        yield from _tensors(getattr(value, "__dict__", None))

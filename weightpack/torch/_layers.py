"""Which kind of layer each module is."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from weightpack._layouts.layers import STOCK, Layer, group

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, getattr(nn, "RMSNorm", ()))
_CONVOLUTION = {"rank": "kernel_size", "groups": "groups", "inputs": "in_channels"}

# The classes, their kind, and the attribute that holds each setting.
_KINDS: list[tuple[Any, str, dict[str, str]]] = [
    (nn.Linear, "dense", {}),
    ((nn.Embedding, nn.EmbeddingBag), "embedding", {}),
    (nn.modules.conv._ConvTransposeNd, "transposed_convolution", _CONVOLUTION),
    (nn.modules.conv._ConvNd, "convolution", _CONVOLUTION),
    (_NORMS, "norm", {"epsilon": "eps"}),
    ((nn.LSTM, nn.LSTMCell), "lstm", {"units": "hidden_size"}),
    ((nn.GRU, nn.GRUCell), "gru", {"units": "hidden_size"}),
    ((nn.RNN, nn.RNNCell), "rnn", {"units": "hidden_size"}),
]


def layers_of(root: Any, names: Iterable[str]) -> list[Layer]:
    modules = dict(root.named_modules(remove_duplicate=False))
    layers = list(group((name, name) for name in names).values())
    for layer in layers:
        module = modules.get(next(iter(layer.parts.values())).rpartition(".")[0])
        layer.kind, layer.settings = _described(module)
    return layers


def _described(module: Any) -> tuple[str | None, dict[str, float]]:
    for classes, kind, attributes in _KINDS:
        if isinstance(module, classes) and not getattr(module, "proj_size", 0):
            values = {key: getattr(module, attribute) for key, attribute in attributes.items()}
            sizes = {key: len(value) for key, value in values.items() if isinstance(value, tuple)}
            return kind, {
                key: value for key, value in (values | sizes).items() if value is not None
            }
    is_stock = any(
        base.__module__.startswith("torch.")
        and not base.__name__.startswith(("Module", "Parameter", "Sequential"))
        for base in type(module).__mro__
    )
    return (STOCK if is_stock else None), {}

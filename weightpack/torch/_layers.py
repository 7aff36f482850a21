"""Which kind of layer each module is."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from weightpack._model.layers import STOCK, Layer, group

_RMS_NORM = getattr(nn, "RMSNorm", ())
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, _RMS_NORM)
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_CONVOLUTION = {"rank": "kernel_size", "groups": "groups", "inputs": "in_channels"}

# The classes, their kind, and the attribute that holds each setting.
_KINDS: list[tuple[Any, str, dict[str, str]]] = [
    (nn.Linear, "dense", {"inputs": "in_features"}),
    (nn.MultiheadAttention, "dense", {"heads": "num_heads", "add_zero_attn": "add_zero_attn"}),
    (nn.PReLU, "prelu", {}),
    ((nn.Embedding, nn.EmbeddingBag), "embedding", {}),
    (nn.modules.conv._ConvTransposeNd, "transposed_convolution", _CONVOLUTION),
    (nn.modules.conv._ConvNd, "convolution", _CONVOLUTION),
    (_NORMS, "norm", {"epsilon": "eps", "norm_groups": "num_groups"}),
    ((nn.LSTM, nn.LSTMCell), "lstm", {"units": "hidden_size", "projects": "proj_size"}),
    ((nn.GRU, nn.GRUCell), "gru", {"units": "hidden_size"}),
    ((nn.RNN, nn.RNNCell), "rnn", {"units": "hidden_size"}),
]


def unwrapped_names(root: Any, names: Iterable[str]) -> dict[str, str]:
    """Each name as it would be with no `DataParallel` or `torch.compile` at any depth."""
    modules = root.named_modules(remove_duplicate=False)
    wrappers = {path for path, module in modules if isinstance(module, _WRAPPERS)}

    def unwrapped(steps: list[str]) -> str:
        return ".".join(
            step
            for depth, step in enumerate(steps)
            if step != "_orig_mod"
            and not (step == "module" and ".".join(steps[:depth]) in wrappers)
        )

    return {name: unwrapped(name.split(".")) for name in names}


def layers_of(root: Any, names: Iterable[str]) -> list[Layer]:
    modules = dict(root.named_modules(remove_duplicate=False))
    layers = list(group(unwrapped_names(root, names).items()).values())
    for layer in layers:
        module = modules.get(next(iter(layer.parts.values())).rpartition(".")[0])
        layer.kind, layer.settings = _described(module)
    return layers


def _implied(module: Any, kind: str) -> dict[str, float]:
    """The settings that PyTorch has no number for."""
    if isinstance(module, _RMS_NORM) and module.eps is None and module.weight is not None:
        return {"rms": 1, "epsilon": torch.finfo(module.weight.dtype).eps}
    if kind == "norm":
        return {"rms": int(isinstance(module, _RMS_NORM))}
    if kind == "rnn":
        return {f"activation={module.nonlinearity}": 1}
    gated: dict[str, float] = {"activation=tanh": 1, "recurrent_activation=sigmoid": 1}
    return {"lstm": gated, "gru": gated | {"reset_after": 1}}.get(kind, {})


def _described(module: Any) -> tuple[str | None, dict[str, float]]:
    for classes, kind, attributes in _KINDS:
        if isinstance(module, classes):
            values = {key: getattr(module, name, None) for key, name in attributes.items()}
            return kind, _implied(module, kind) | {
                key: len(value) if isinstance(value, tuple) else float(value)
                for key, value in values.items()
                if value is not None
            }
    if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        return "dense", {"inputs_first": 1}  # GPT-2's
    is_stock = any(
        base.__module__.startswith("torch.")
        and not base.__name__.startswith(("Module", "Parameter", "Sequential"))
        for base in type(module).__mro__
    )
    return (STOCK if is_stock else None), {}

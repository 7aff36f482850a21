"""The public face of a layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightpack._core.public import public


@public
@dataclass(frozen=True)
class LayerInfo:
    """What a source says of one of its layers. `Archive.layers` has one for each.

    Attributes:
        name: What the model called it.
        kind: "dense", "convolution", "transposed_convolution", "embedding", "norm", "prelu",
            "lstm", "gru" or "rnn". Any other layer, or one of unknown kind, is "other".
        settings: Its strides, padding, epsilon, activation and the like. An unknown one is absent.
        tensors: The name of its tensor in the source, for each part such as "kernel" or "bias".
        inputs: The names of the nearest layers whose outputs reach it.
        output_shape: With None for a free size, such as the batch's. None if it is unknown.

    Example:
        >>> import weightpack as wp
        >>> import torch
        >>> layer = wp.torch.capture(torch.nn.Sequential(torch.nn.Linear(3, 2))).layers[0]
        >>> layer.kind, layer.tensors
        ('dense', {'kernel': '0.weight', 'bias': '0.bias'})
    """

    name: str
    kind: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, str]
    inputs: tuple[str, ...] = ()
    output_shape: tuple[int | None, ...] | None = None

"""Which kind of layer each module is."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from weightpack._core.tensor import Tensor
from weightpack._dialects import classes
from weightpack._dialects.paths import group
from weightpack._model.layers import STOCK, Layer, Settings
from weightpack._restore.target import Port

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_GATED = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_IMPLIED: dict[str | None, Settings] = {"lstm": _GATED, "gru": {**_GATED, "reset_after": True}}
"""What PyTorch has no attribute for, since it offers no choice."""


def unwrapped_names(root: Any, names: Iterable[str]) -> dict[str, str]:
    """Each name as it would be with no wrapper, such as `DataParallel`, at any depth."""
    modules = root.named_modules(remove_duplicate=False)
    wrappers = {path for path, module in modules if isinstance(module, _WRAPPERS)}

    def unwrapped(steps: list[str]) -> str:
        return ".".join(
            step
            for depth, step in enumerate(steps)
            if step not in _WRAPPED
            and not (step == "module" and ".".join(steps[:depth]) in wrappers)
        )

    return {name: unwrapped(name.split(".")) for name in names}


def modules_by_path(root: Any) -> dict[str, Any]:
    """Each module by its unwrapped name, which a wrapper leaves to what it wraps."""
    modules = dict(root.named_modules(remove_duplicate=False))
    return {plain: modules[path] for path, plain in unwrapped_names(root, modules).items()}


def ports_in(root: Any, unwrapped: Mapping[str, str]) -> list[Port]:
    """The modules that `port` wrote, which it marks with their file of weights."""
    ports = []
    for path, module in modules_by_path(root).items():
        file, prefix = getattr(type(module), "weights_file", None), path and f"{path}."
        if isinstance(file, Path) and file.suffix == ".safetensors":
            inside = (name for name, plain in unwrapped.items() if plain.startswith(prefix))
            ports.append(Port(file, {unwrapped[n].removeprefix(prefix): n for n in inside}))
    return ports


def layers_of(root: Any, tensors: Mapping[str, Tensor]) -> list[Layer]:
    modules, plain = modules_by_path(root), unwrapped_names(root, tensors)
    layers = group(plain.items(), tensors, lambda name: False, "torch")
    paths = (plain[each.first].rpartition(".")[0] for each in layers.values())
    described = (_described(modules.get(path)) for path in paths)
    return [
        replace(layer, kind=kind, settings=settings)
        for layer, (kind, settings) in zip(layers.values(), described, strict=True)
    ]


def _described(module: Any) -> tuple[str | None, Settings]:
    if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        return "dense", {"inputs_first": 1}  # GPT-2's
    stock = [base for base in type(module).__mro__ if base.__module__.startswith("torch.")]
    names = [base.__name__ for base in stock if base.__module__.startswith("torch.nn.modules.")]
    # Through `vars`, since a module's own search for an attribute is slow to fail.
    kind, settings = classes.described(names, getattr(module, "__dict__", {}).get)
    if kind is None:
        containers = ("Module", "Parameter", "Sequential")
        return (
            STOCK if any(not base.__name__.startswith(containers) for base in stock) else None
        ), {}
    if isinstance(module, nn.Linear):
        settings["inputs"] = module.in_features
    elif isinstance(module, nn.modules.conv._ConvNd):
        settings |= {
            "rank": len(module.kernel_size),
            "groups": module.groups,
            "inputs": module.in_channels,
            "strides": tuple(module.stride),
            "dilation": tuple(module.dilation),
        }
    elif settings.get("rms") and module.weight is not None:
        settings.setdefault("epsilon", torch.finfo(module.weight.dtype).eps)
    return kind, {**_IMPLIED.get(kind, {}), **settings}

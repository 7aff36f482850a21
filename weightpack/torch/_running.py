"""Runs a module once while watching its layers, and leaves it as it was."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from weightpack._core.arrays import to_torch
from weightpack._core.running import Order, Run, Watcher, trying_example
from weightpack.torch._flow import Follower


def places(root: Any, names: Iterable[str]) -> dict[str, tuple[int | str, ...]]:
    positions = {
        id(module): {step: index for index, step in enumerate(module._modules)}
        for module in root.modules()
        if type(module).forward is nn.Sequential.forward
    }
    return {
        name: tuple(
            positions.get(id(parent), {}).get(step, step)
            for parent, step in zip(lineage(root, name)[:-1], name.split("."), strict=False)
        )
        for name in names
    }


def lineage(root: Any, name: str) -> list[Any]:
    """The modules from the root down to the one that a weight belongs to."""
    modules = [root]
    for step in name.split(".")[:-1]:
        if step == "parametrizations" or step not in modules[-1]._modules:
            break
        modules.append(modules[-1]._modules[step])
    return modules


def has_lazy_layers(root: Any) -> bool:
    return any(map(is_lazy, chain(root.parameters(), root.buffers())))


def run_order(root: Any, names: Iterable[str], example: Any) -> Run:
    if has_lazy_layers(root):
        root = deepcopy(root)  # running would give it shapes and values
    order, follower = Order(), Follower(root)

    def watch(module: Any, arguments: Any) -> Callable[[Any], None]:
        finish = order(module, arguments)
        return follower.note_outputs if module is root else finish

    with follower:
        run(root, example, watch)
    return Run(order.of_weights({name: lineage(root, name) for name in names}), follower.flow)


def run(root: Any, example: Any, watcher: Watcher) -> None:
    """Runs the module in inference mode, calling the watcher for it and for each submodule."""
    with trying_example(), torch.no_grad(), ExitStack() as undo:
        _forbid_shortcuts(undo)
        for module in root.modules():
            _preserve(module, undo)
            module.training = False  # `eval` can be overridden to do more, such as merge weights
            _watch(module, watcher, undo)
        given = _as_tensors(example, root)
        if isinstance(given, Mapping):
            root(**given)
        else:
            root(*(given if isinstance(given, tuple) else [given]))


def _forbid_shortcuts(undo: ExitStack) -> None:
    """Turns off fused attention and compiled code, which skip the layers that we watch."""
    if mha := getattr(torch.backends, "mha", None):
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        undo.enter_context(torch.compiler.set_stance("force_eager"))


def _preserve(module: Any, undo: ExitStack) -> None:
    undo.callback(setattr, module, "training", module.training)
    undo.callback(module._buffers.update, dict(module._buffers))
    # An embedding with a `max_norm` rescales the rows that it looks up.
    rescaled = [module.weight] if getattr(module, "max_norm", None) else []
    for tensor in (*module.buffers(recurse=False), *rescaled):
        undo.callback(_put_back, tensor, tensor.clone())


def _put_back(tensor: Any, value: Any) -> None:
    # Through `data`, or a backward pass that is still to come would take it for changed.
    if tensor.shape != value.shape:
        tensor.data = value
    elif not tensor.is_sparse and not torch.equal(tensor, value):
        tensor.data.copy_(value)


def _watch(module: Any, watcher: Watcher, undo: ExitStack) -> None:
    pending: list[Callable[[Any], None]] = []

    def before(module: Any, args: Any, kwargs: Any) -> None:
        pending.append(watcher(module, (args, kwargs)))

    def after(module: Any, args: Any, outputs: Any) -> None:
        pending.pop()(outputs)

    undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    undo.enter_context(module.register_forward_hook(after))


def _as_tensors(value: Any, root: Any) -> Any:
    """Copies, since a module may work in place. Arrays get the module's device and precision."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(each, root) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_tensors(each, root) for each in value)
    if not isinstance(value, np.ndarray):
        return value.clone() if torch.is_tensor(value) else value
    tensor = to_torch(value.copy())
    like = next((each for each in root.parameters() if each.is_floating_point()), None)
    if like is None:
        return tensor
    return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

"""Asks a PyTorch optimizer what state it keeps, without touching it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from weightpack._dialects.torch.groups import SETTING_NAMES
from weightpack._model.optimizers.settings import Settings

State = dict[str, Any]


def parameters(optimizer: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    return ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])


def adjust(group: dict[str, Any], settings: Mapping[str, float]) -> None:
    """Assign hyperparameters, each in the type that the group has for it."""
    keys = {ours: theirs for theirs, ours in SETTING_NAMES.items() if theirs in group}

    def like(present: Any, value: float) -> Any:
        if torch.is_tensor(present):
            return present.fill_(value)
        return type(present)(value) if isinstance(present, int) and value.is_integer() else value

    for name, value in settings.items():
        if name in ("beta_1", "beta_2"):
            betas = enumerate(group["betas"], 1)
            group["betas"] = tuple(like(b, value) if name == f"beta_{n}" else b for n, b in betas)
        else:
            group[keys.get(name, name)] = like(group.get(keys.get(name, name)), value)


def on_device(state: dict[str, Any], parameter: Any, group: dict[str, Any]) -> dict[str, Any]:
    moves_counters = group.get("capturable") or group.get("fused")
    return {
        key: value.to(parameter.device)
        if torch.is_tensor(value)
        and (value.shape == parameter.shape or value.ndim or moves_counters)
        else value
        for key, value in state.items()
    }


def first_states(optimizer: Any) -> dict[Any, State]:
    """Each parameter's state in a new optimizer. Most have none until their first step."""
    twin = _twin(optimizer, lambda parameter: parameter)
    return dict(twin.state) if twin else {}


def blank_states(optimizer: Any, switches: Sequence[Settings] = ()) -> dict[Any, State]:
    """Zeros, of no size in memory, in the form that each parameter's state has after a step.

    A twin takes that step on tiny parameters, whose axis number n has the length n + 2.
    """
    tiny = {
        p: p.new_zeros(tuple(range(2, p.ndim + 2))).requires_grad_()
        for p, _ in parameters(optimizer)
        if p.requires_grad
    }
    twin = _twin(optimizer, tiny.get, switches)
    if twin is None:
        return {}
    for parameter in tiny.values():
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if isinstance(twin, torch.optim.SparseAdam) else zeros
    with suppress(RuntimeError):  # then only a source can tell
        twin.step(lambda: torch.zeros(()))

    def blank(value: Any, parameter: Any) -> Any:
        if not torch.is_tensor(value):
            return type(value)()
        shape = [parameter.shape[size - 2] if size > 1 else size for size in value.shape]
        return torch.zeros((), dtype=value.dtype).expand(shape)

    return {
        parameter: {key: blank(value, parameter) for key, value in twin.state[small].items()}
        for parameter, small in tiny.items()
    }


def _twin(optimizer: Any, stand_in: Callable[[Any], Any], switches: Sequence[Settings] = ()) -> Any:
    """A new optimizer of the nearest class that is PyTorch's own, with the same settings."""
    stock = next(c for c in type(optimizer).__mro__ if c.__module__.startswith("torch.optim"))
    groups = [
        group | {"params": [p for p in map(stand_in, group["params"]) if p is not None]}
        for group in optimizer.param_groups
    ]
    for group, settings in zip(groups, switches, strict=False):
        adjust(group, settings)
    groups = [
        {k: v for k, v in group.items() if k != "param_names"}
        for group in groups
        if group["params"]
    ]
    if stock is torch.optim.Optimizer or not groups:
        return None
    accepted = inspect.signature(stock).parameters
    return stock(groups, **{key: v for key, v in optimizer.defaults.items() if key in accepted})

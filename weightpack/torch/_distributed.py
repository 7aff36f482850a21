"""A module and optimizers that are spread over processes, as with FSDP, FSDP2 or ZeRO.

Each process gathers a whole copy, which is captured or restored like any other. A restore then
hands each process its share, so the number of processes plays no part in a file.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from weightpack._core.errors import UnsupportedError, UsageError, WeightpackError
from weightpack.torch import _layers, _optimizers


def _is_a(value: Any, module: str, name: str) -> bool:
    """Whether the value is of a class in `torch.distributed`, whose modules are slow to import."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def _is_zero(optimizer: Any) -> bool:
    return _is_a(optimizer, "optim", "ZeroRedundancyOptimizer")


def _is_dtensor(value: Any) -> bool:
    return _is_a(value, "tensor", "DTensor")


def _whole(value: Any) -> Any:
    if not torch.is_tensor(value) or value.is_meta:
        return value
    return (value.full_tensor() if _is_dtensor(value) else value).detach().to("cpu", copy=True)


def _from_all(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _stand_in(optimizer: Any, groups: list[list[Any]], state: Mapping[Any, Any]) -> Any:
    """An optimizer of the same class and settings for these parameters. It never takes a step."""
    inner = optimizer.optim if _is_zero(optimizer) else optimizer
    made = object.__new__(type(inner))
    made.defaults, made.state = inner.defaults, defaultdict(dict, state)
    pairs = zip(optimizer.param_groups, groups, strict=True)
    made.param_groups = [group | {"params": parameters} for group, parameters in pairs]
    return made


@contextmanager
def _never_stepping(optimizer: Any) -> Iterator[None]:
    """PyTorch makes a new optimizer take a step to get its state, and Adam would count that."""
    own = vars(optimizer).get("step")
    optimizer.step = lambda closure=None: None
    try:
        yield
    finally:
        del optimizer.step
        if own:
            optimizer.step = own


class Spread:
    """The live objects, and whole copies of those that each process has only a part of."""

    def __init__(self, module: Any, optimizers: Mapping[str, Any]) -> None:
        self._module, self.optimizers = module, optimizers
        members = list(module.modules())
        self._is_flat = any(_is_a(m, "fsdp", "FullyShardedDataParallel") for m in members)
        self.is_sharded = self._is_flat or any(map(_is_dtensor, module.parameters()))
        zeros = list(filter(_is_zero, optimizers.values()))
        replicas = [m for m in members if isinstance(m, torch.nn.parallel.DistributedDataParallel)]
        self.is_gathered = self.is_sharded or bool(zeros)
        self.trains_together = self.is_gathered or bool(replicas and optimizers)
        owners = [] if self.is_sharded else zeros + replicas
        self._group = owners[0].process_group if owners else None
        self._copies: dict[int, Any] = {}
        """The whole copy of each sharded tensor, by the tensor's id."""
        self.state: dict[str, Any] = (
            self._state() if self.is_sharded else module.state_dict(keep_vars=True)
        )
        self.stand_ins = {name: self._gathered(each) for name, each in optimizers.items()}

    @property
    def process(self) -> tuple[int, int]:
        if not self.trains_together:
            return 0, 1
        return dist.get_rank(self._group), dist.get_world_size(self._group)

    def from_all(self, value: Any) -> list[Any]:
        return _from_all(value, self._group)

    @contextmanager
    def agreement(self) -> Iterator[None]:
        """Raises in every process if the block does in one, which the others would wait for."""
        try:
            yield
        except Exception as error:
            kind = type(error) if isinstance(error, WeightpackError) else UsageError
            _from_all((kind, str(error), getattr(error, "report", None)), self._group)
            raise
        for rank, failure in enumerate(_from_all(None, self._group)):
            if failure:
                kind, message, report = failure
                refusal = kind(f"In process {rank}: {message}")
                vars(refusal).update({"report": report} if report else {})
                raise refusal

    def _options(self, is_full: bool) -> Any:
        return _checkpoint().StateDictOptions(full_state_dict=is_full, strict=False)

    def _state(self) -> dict[str, Any]:
        # FSDP2's tensors are gathered one by one, so that a device never holds the whole model.
        found = _checkpoint().get_model_state_dict(
            self._module, options=self._options(self._is_flat)
        )
        modules, state = _layers.modules_by_path(self._module), {}
        copies = self._copies
        for name, value in found.items():
            path, _, attribute = name.rpartition(".")
            own = getattr(modules.get(path), attribute, None)
            key = id(own) if torch.is_tensor(own) else id(value)  # tied names share a copy
            if key not in copies:
                copies[key] = _whole(value)
                if getattr(own, "requires_grad", False) or self._is_trained_view(own):
                    copies[key].requires_grad_()
            state[name] = copies[key]
        return state

    def _is_trained_view(self, own: Any) -> bool:
        """FSDP leaves views of a flat parameter in the layers, which may not say if it learns."""
        return self._is_flat and getattr(getattr(own, "_base", None), "requires_grad", False)

    def _gathered(self, optimizer: Any) -> Any:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"Expected a torch optimizer, found {type(optimizer).__name__}.")
        groups = [group["params"] for group in optimizer.param_groups]
        if _is_zero(optimizer):
            return _stand_in(optimizer, groups, self._zero_state(optimizer))
        if not self.is_sharded:
            return optimizer
        if self._is_flat:
            return self._unflattened(optimizer)
        state = {
            self._copy_of(p): {key: _whole(value) for key, value in optimizer.state[p].items()}
            for p, _ in _optimizers.parameters(optimizer)
            if p in optimizer.state
        }
        return _stand_in(optimizer, [list(map(self._copy_of, group)) for group in groups], state)

    def _copy_of(self, parameter: Any) -> Any:
        if id(parameter) not in self._copies and _is_dtensor(parameter):
            raise _outside()
        return self._copies.get(id(parameter), parameter)

    def _zero_state(self, optimizer: Any) -> dict[Any, Any]:
        if self.is_sharded or not isinstance(
            getattr(optimizer, "optim", None), torch.optim.Optimizer
        ):
            raise UnsupportedError(
                "A ZeroRedundancyOptimizer hides its state with overlap_with_ddp=True, or over "
                "sharded parameters. Use it on DistributedDataParallel, without that option."
            )
        parameters = [p for p, _ in _optimizers.parameters(optimizer)]
        state = {}
        for parameter in parameters:  # one by one, since a device has no room for them all
            own = {k: _whole(v) for k, v in optimizer.optim.state.get(parameter, {}).items()}
            state[parameter] = max(_from_all(own, optimizer.process_group), key=len)
        return state

    def _unflattened(self, optimizer: Any) -> Any:
        inside = set(map(id, self._module.parameters()))
        if any(id(p) not in inside for p, _ in _optimizers.parameters(optimizer)):
            raise _outside()
        with _never_stepping(optimizer):
            found = _checkpoint().get_optimizer_state_dict(
                self._module, optimizer, options=self._options(True)
            )
        state = {
            self.state[name]: {key: _whole(value) for key, value in own.items()}
            for name, own in found["state"].items()
        }
        groups = [[self.state[name] for name in g["params"]] for g in found["param_groups"]]
        return _stand_in(optimizer, groups, state)

    def scatter(self, values: dict[str, Any]) -> None:
        """Gives the live objects their share of the module's values and the stand-ins' state."""
        if self.is_sharded:
            _checkpoint().set_model_state_dict(self._module, values, options=self._options(True))
        for name, optimizer in self.optimizers.items():
            if (whole := self.stand_ins[name]) is optimizer:
                continue
            if self._is_flat:
                self._flatten(whole, optimizer)
                continue
            inner = optimizer.optim if _is_zero(optimizer) else optimizer
            for each in (optimizer, inner):
                for group, new in zip(each.param_groups, whole.param_groups, strict=True):
                    group.update(new, params=group["params"])
            for parameter, group in _optimizers.parameters(inner):
                inner.state.pop(parameter, None)
                copy = self._copy_of(parameter) if self.is_sharded else parameter
                if state := whole.state.get(copy):
                    shares = {
                        k: v if k == "step" else _share(v, parameter) for k, v in state.items()
                    }
                    inner.state[parameter] = _optimizers.on_device(shares, parameter, group)

    def _flatten(self, whole: Any, optimizer: Any) -> None:
        names = {id(value): name for name, value in reversed(self.state.items())}
        groups = [g | {"params": [names[id(p)] for p in g["params"]]} for g in whole.param_groups]
        state = {names[id(parameter)]: own for parameter, own in whole.state.items() if own}
        if not state:
            optimizer.state.clear()
            for group, new in zip(optimizer.param_groups, groups, strict=True):
                group.update(new, params=group["params"])
            return
        with _never_stepping(optimizer):
            _checkpoint().set_optimizer_state_dict(
                self._module,
                optimizer,
                {"state": state, "param_groups": groups},
                options=self._options(True),
            )


def _share(value: Any, parameter: Any) -> Any:
    """A slot, sharded as its parameter is."""
    if not (_is_dtensor(parameter) and torch.is_tensor(value) and value.ndim):
        return value
    from torch.distributed.tensor import distribute_tensor

    placements = parameter.placements if value.shape == parameter.shape else None
    return distribute_tensor(value, parameter.device_mesh, placements)


def _checkpoint() -> Any:
    from torch.distributed.checkpoint import state_dict  # slow, and absent from some builds

    return state_dict


def _outside() -> UsageError:
    return UsageError(
        "The optimizer also trains parameters outside the sharded module. Put all the parts in "
        "one torch.nn.ModuleDict, and pass that."
    )

"""Describes a live module and its optimizer, and assigns to them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from weightpack._core import dtypes, threads, trees
from weightpack._core.arrays import as_tensor, to_torch
from weightpack._core.contents import Contents, Note
from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError, UsageError, some
from weightpack._core.running import Run, trying_example
from weightpack._core.tensor import Computed, InMemory, Tensor
from weightpack._dialects.torch.groups import ADAM_WORDS, hyperparameters
from weightpack._model.layers import Layer
from weightpack._model.optimizers import families
from weightpack._model.optimizers.families import ADAM
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import DECOUPLED
from weightpack._model.optimizers.state import group_name
from weightpack._restore.target import Changes, Facts, Need, Target, named_optimizers
from weightpack.torch import (
    _layers,
    _observing,
    _optimizers,
    _running,
    _schedulers,
    _tracing,
    _wiring,
)
from weightpack.torch._distributed import Spread

_OUTSIDE = "outside_the_module"


def _no_storage(name: str) -> UsageError:
    return UsageError(f"{name!r} has no storage yet. Call the module once, or use to_empty.")


class _Value(Computed):
    __slots__ = ("name", "tensor")

    def __init__(self, tensor: Any, name: str) -> None:
        if tensor.is_meta:
            raise _no_storage(name)
        if hasattr(tensor, "device_mesh") or hasattr(tensor, "local_shards"):
            raise UnsupportedError(
                f"{name!r} is sharded in a way that we can't gather. Shard it with FSDP or "
                "fully_shard, or restore into the module before you shard it."
            )
        dtype = dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None or tensor.layout != torch.strided or tensor.is_quantized:
            raise UnsupportedError(f"{name!r} is sparse, quantized or of dtype {tensor.dtype}.")
        super().__init__(dtype, () if is_lazy(tensor) else tuple(tensor.shape))
        self.name, self.tensor = name, tensor

    def compute(self) -> Array:
        if is_lazy(self.tensor):
            raise _no_storage(self.name)
        return as_tensor(self.tensor.detach().to("cpu", copy=True), "a tensor").array


@dataclass
class _Trainer:
    optimizer: Any
    prefix: str
    """What the names of its tensors start with."""
    trained: dict[str, tuple[Any, dict[str, Any]]]
    """Each parameter and its group, by name."""
    words: Mapping[str, str]
    """What we call a key of its state, where that differs."""
    keys: dict[str, str] = field(default_factory=dict)
    """The key in a parameter's state that each of its tensors has."""


@dataclass(kw_only=True)
class Live(Target):
    module: Any
    spread: Spread
    state: dict[str, Any]
    """The module's values, and the parameters that an optimizer trains outside it."""
    trainers: dict[str, _Trainer] = field(default_factory=dict)
    packed: set[str] = field(default_factory=set)
    """Values that are no tensors."""

    def add(self, name: str, value: Any) -> None:
        try:
            is_tensor = torch.is_tensor(value)
            self.contents.tensors[name] = (
                _Value(value, name) if is_tensor else trees.pack(value, repr(name))
            )
        except UnsupportedError:
            if is_tensor:
                raise
            return self.unfillable.append(name)
        if not is_tensor:
            self.packed.add(name)
        if not is_tensor or name.endswith("_extra_state"):
            self.flexible.add(name)

    def add_optimizer(self, optimizer: Any, prefix: str, name: str) -> None:
        names = {id(value): name for name, value in reversed(self.state.items())}
        everything = list(_optimizers.parameters(optimizer))
        trained = {
            names[id(parameter)]: (parameter, group)
            for parameter, group in everything
            if id(parameter) in names
            and (parameter.requires_grad or optimizer.state.get(parameter))
        }
        if all(name.startswith(_OUTSIDE) for name in trained):
            raise UsageError("The optimizer trains none of the module's parameters. Pass its own.")
        classes = [base.__name__ for base in type(optimizer).__mro__]
        groups = [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
        settings = [hyperparameters(group) for group in optimizer.param_groups]
        # An AdamW decouples its decay again whenever it loads a state_dict.
        fixed = {DECOUPLED} if "AdamW" in classes else set()
        described = Optimizer(
            name=name,
            kind=families.kind("torch", classes),
            parameters=groups,
            trained=list(trained),
            is_live=True,
            bases=classes,
            adjustable={key for group in settings for key in group} - fixed,
            is_built=False,
            shows_all=True,
        )
        is_adam = described.family is ADAM
        self.trainers[name] = _Trainer(optimizer, prefix, trained, ADAM_WORDS if is_adam else {})
        self.optimizers[name], self.unprepared[name] = described, []
        self.given.add(name)
        self.contents.hyperparameters |= {group_name(name, i): s for i, s in enumerate(settings)}

    def _add_state(self, owner: str, weight: str, state: Mapping[str, Any]) -> None:
        trainer = self.trainers[owner]
        groups = [id(group) for group in trainer.optimizer.param_groups]
        index = groups.index(id(trainer.trained[weight][1]))
        for key, value in state.items():
            word = trainer.words.get(key, key)
            name = f"{trainer.prefix}/{word}/{weight}"
            if value is None:
                continue
            self.add(name, value)
            if name in self.contents.tensors:
                shape = self.contents.tensors[weight].shape
                is_slot = key != "step" and torch.is_tensor(value) and value.shape == shape
                note = (
                    Note("slot", weight, word) if is_slot else Note("state", weight, quantity=word)
                )
                self.contents.notes[name] = note._replace(
                    optimizer=owner,
                    kind=self.optimizers[owner].kind,
                    settings={"group": index} if index else None,
                )
                trainer.keys[name] = key

    def snapshot(self) -> Contents:
        for owner, trainer in self.trainers.items():
            states = trainer.optimizer.state
            if trainer.words and not all(states.get(p) for p, _ in trainer.trained.values()):
                states = _optimizers.blank_states(trainer.optimizer) | {
                    p: s for p, s in states.items() if s
                }
            for weight, (parameter, _) in trainer.trained.items():
                self._add_state(owner, weight, states.get(parameter, {}))
            self._add_counter(owner)
        if self.unfillable:
            raise UnsupportedError(
                f"A capture would lose {some(self.unfillable)}, which only a pickle could store. "
                "Have get_extra_state return plain values and tensors, and capture a model before "
                "you quantize it. Or save it with torch.save."
            )
        return super().snapshot()

    def schedulers(self) -> list[Any]:
        return _schedulers.driving(list(self.spread.optimizers.values()))

    def agreement(self) -> AbstractContextManager[None]:
        return self.spread.agreement() if self.spread.trains_together else nullcontext()

    def _add_counter(self, owner: str) -> None:
        """Merges the parameters' step counters if they agree, since other frameworks have one."""
        trainer, live = self.trainers[owner], self.contents
        counters = [n for n, key in trainer.keys.items() if key == "step" and n not in self.packed]
        steps = {int(live.tensors[name].read()) for name in counters} if trainer.keys else {0}
        if len(steps) == 1 and (trainer.words or not trainer.keys):
            for name in counters:
                del live.tensors[name], live.notes[name]
            name, kind = f"{trainer.prefix}/step", self.optimizers[owner].kind
            live.tensors[name] = InMemory(dtypes.BY_NAME["int64"], np.array(min(steps), np.int64))
            live.notes[name] = Note("state", optimizer=owner, quantity="step", kind=kind)

    def run_order(self, example: Any) -> Run:
        return _running.run_order(self.module, self.places, example)

    def traced(self, example: Any, changes: Changes) -> Contents:
        if self.spread.is_sharded:
            raise UnsupportedError("the module is sharded")
        values = {
            name: trees.unpack(t.read(), name) if name in self.packed else to_torch(t.read())
            for name, t in changes.values.items()
            if name in self.state and not name.startswith(_OUTSIDE)
        }
        module = self.module
        if self.flexible or not all(map(_loads_plainly, module.modules())):
            try:  # only its own loading shows what it makes of the values
                module = deepcopy(module)
            except Exception as error:
                raise UnsupportedError(f"the module can't be copied ({error!r:.100})") from error
            with trying_example():
                module.load_state_dict(module.state_dict() | values, strict=False)
            values = {}
        if _running.has_lazy_layers(module):
            raise UnsupportedError("the module has lazy layers that get no weights")
        with _tracing.holding(module, ((self.state[n], value) for n, value in values.items())):
            return _tracing.traced(module, describe(module, None).contents, example)

    def wiring(self) -> Facts:
        return _wiring.by_tensor(self.module, self.layers, _wiring.stated)

    def observed(self, example: Any) -> Facts:
        root = deepcopy(self.module) if _running.has_lazy_layers(self.module) else self.module
        return _wiring.by_tensor(root, self.layers, partial(_observing.observed, example=example))

    def line_for(self, layer: Layer, settings: Mapping[str, Any]) -> str:
        return _wiring.line_for(_running.lineage(self.module, layer.first)[-1], settings)

    def prepared(self, needs: Mapping[str, Need]) -> Live:
        """The target with blank state for each optimizer, including any more that the source has.

        PyTorch makes state as it goes, so a source may know more than a first step shows.
        """
        tensors, notes = dict(self.contents.tensors), dict(self.contents.notes)
        live = replace(self, contents=replace(self.contents, tensors=tensors, notes=notes))
        for owner, need in needs.items():
            trainer = self.trainers[owner]
            blanks = _optimizers.blank_states(trainer.optimizer, need.switches)
            keys = {word: key for key, word in trainer.words.items()}
            firsts = _optimizers.first_states(trainer.optimizer)  # what a resized slot keeps
            for weight, (parameter, _) in trainer.trained.items():
                saved = need.saved.get(weight, {})
                further = {
                    keys.get(w, w): _blank_like(*each, parameter) for w, each in saved.items()
                }
                state = further | blanks.get(parameter, {}) | firsts.get(parameter, {})
                if state and trainer.words:  # its counter may be in the source as one for all
                    state.setdefault("step", torch.zeros(()))
                live._add_state(owner, weight, state)
        return live

    def assign(self, changes: Changes) -> None:
        is_sharded = self.spread.is_sharded
        copies = {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in self.state.items()
            if is_sharded or name.startswith(_OUTSIDE)
        }
        loaded = {} if is_sharded else self.module.state_dict()
        loaded.update(copies)
        with self.agreement():
            self._assign_whole(changes, loaded)
        self.spread.scatter(loaded)

    def _assign_whole(self, changes: Changes, loaded: dict[str, Any]) -> None:
        states: dict[tuple[str, str], dict[str, Any]] = {}
        in_place = {
            name: tensor
            for name, tensor in changes.values.items()
            if name not in self.flexible and _is_plain_memory(loaded.get(name))
        }
        _fill(loaded, in_place, changes.is_local)
        for name, tensor in changes.values.items():
            if name in in_place:
                continue
            note, array = self.contents.note(name), tensor.read()
            value = trees.unpack(array, name) if name in self.packed else to_torch(array)
            if note.optimizer is not None:
                state = states.setdefault((note.optimizer, note.variable or ""), {})
                state[self.trainers[note.optimizer].keys[name]] = value
            elif name in self.flexible:
                loaded[name] = value
            else:
                loaded[name].copy_(value)
        # Most values are in place by now. This lets hooks and caches hear of them.
        has_hooks = self.flexible or not all(map(_loads_plainly, self.module.modules()))
        if has_hooks and not self.spread.is_sharded:
            self.module.load_state_dict(loaded, strict=False)
        for note in map(self.contents.note, changes.resets):
            states.pop((note.optimizer or "", note.variable or ""), None)
        for owner, trainer in self.trainers.items():
            for index, group in enumerate(trainer.optimizer.param_groups):
                _optimizers.adjust(group, changes.hyperparameters.get(group_name(owner, index), {}))
            firsts = _optimizers.first_states(trainer.optimizer)
            for weight, (parameter, group) in trainer.trained.items():
                trainer.optimizer.state.pop(parameter, None)
                if state := states.get((owner, weight)) or firsts.get(parameter, {}):
                    trainer.optimizer.state[parameter] = _optimizers.on_device(
                        state, parameter, group
                    )


def _is_plain_memory(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.device.type != "cpu" or not value.numel():
        return False
    return bool(value.is_contiguous() and not (value.is_conj() or value.is_neg()))


def _fill(values: dict[str, Any], tensors: dict[str, Tensor], is_local: bool) -> None:
    """Reads tensors straight into the values' memory, with no copy in between."""
    memory = {}
    for name in tensors:  # before the threads start, or each call would wait for the GIL
        flat = values[name].view(-1)
        flat[:0].zero_()  # tells autograd that the values change
        memory[name] = flat.view(torch.uint8).numpy().data
    threads.each(lambda name, tensor: tensor.reread_into(memory[name]), tensors, is_local)


def _loads_plainly(module: Any) -> bool:
    """Whether the module has no hooks or methods of its own for loading.

    If none has, we skip PyTorch's loader, whose time grows as the square of the model's width.
    """
    methods = ("load_state_dict", "_load_from_state_dict", "state_dict", "_save_to_state_dict")
    hooks = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")
    return not any(getattr(module, name, True) for name in hooks) and all(
        getattr(getattr(module, name), "__module__", "").startswith("torch.nn.modules.")
        for name in methods
    )


def _blank_like(tensor: Tensor, note: Note, parameter: Any) -> Any:
    if note.role == "state" and tensor.dtype.name == "uint8" and len(tensor.shape) == 1:
        return []  # packed values
    shape = parameter.shape if note.role == "slot" else tensor.shape
    return torch.zeros((), dtype=getattr(torch, tensor.dtype.name)).expand(shape)


def _outside(spread: Spread) -> dict[str, Any]:
    """The parameters that are trained beside the module's, such as a loss's temperature."""
    known = set(map(id, spread.state.values()))
    found: dict[str, Any] = {}
    for owner, optimizer in spread.stand_ins.items():
        for parameter, _ in _optimizers.parameters(optimizer):
            if id(parameter) not in known and parameter.requires_grad:
                known.add(id(parameter))
                found[f"{_OUTSIDE}.{owner}_{len(found)}"] = parameter
    return found


def describe(module: Any, optimizer: Any) -> Live:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, found {type(module).__name__}.")
    spread = Spread(module, named_optimizers(optimizer))
    outside = _outside(spread)
    state, contents = spread.state | outside, Contents({}, origin="the module", layout="torch")
    live = Live(
        contents=contents, module=module, spread=spread, state=state, process=spread.process
    )
    live.hints = dict.fromkeys(
        outside,
        "The optimizer also trains parameters outside the module. Put all the parts in one "
        "torch.nn.ModuleDict, and restore into that.",
    )
    firsts: dict[Any, str] = {}
    for name, value in state.items():
        live.add(name, value)
        if is_lazy(value):  # it takes its shape from what it is given
            live.flexible.add(name)
            # PyTorch's own loader leaves a lazy instance norm unable to run.
            owner = module.get_submodule(name.rpartition(".")[0])
            if optimizer is not None or isinstance(
                owner, torch.nn.modules.instancenorm._InstanceNorm
            ):
                raise _no_storage(name)
        elif name in live.flexible:
            live.optional[name] = f"has nothing for {name!r}, which stays as it is."
        elif name.endswith("num_batches_tracked"):  # which only PyTorch has
            live.optional[name] = None
        elif torch.is_tensor(value) and value.numel():
            place = value.device, value.data_ptr(), value.shape, value.stride()
            if firsts.setdefault(place, name) != name:
                live.tied[name] = firsts[place]
    unwrapped = _layers.unwrapped_names(module, live.contents.tensors)
    live.aliases |= {name: [plain] for name, plain in unwrapped.items() if plain != name}
    live.layers = _layers.layers_of(module, live.contents.tensors)
    live.ports = _layers.ports_in(module, unwrapped)
    live.places = _running.places(module, live.contents.tensors)
    for name, each in spread.stand_ins.items():
        is_lone = spread.optimizers[name] is optimizer
        live.add_optimizer(each, name, type(each).__name__ if is_lone else name)
    return live

"""Prepares live Keras and TensorFlow objects for a restore, and assigns to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from weightpack._core import threads
from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, UsageError
from weightpack._core.flow import Flow
from weightpack._core.running import Order, Run
from weightpack._model.layers import Layer
from weightpack._model.optimizers.state import POWERS
from weightpack._restore.target import Changes, Facts, Need, Target
from weightpack._tracked import optimizers, running, saveables, sessions, tracing, wiring
from weightpack._tracked.flow import stated
from weightpack._tracked.hooks import Hooks, checked_state
from weightpack._tracked.saveables import Saved
from weightpack._tracked.variables import Variable


class Subject(NamedTuple):
    """What the caller passed."""

    target: Any
    optimizers: dict[str, Any]
    session: Any
    is_graph: bool
    """Whether the target is all the variables of the session's graph."""


@dataclass(kw_only=True)
class Live(Target):
    subject: Subject
    again: Callable[[Mapping[int, Any]], Live]
    """Describes the same objects anew, with stand-ins for some, by their identity."""
    variables: dict[str, Variable] = field(default_factory=dict)
    saved: dict[str, Saved] = field(default_factory=dict)
    hooked: list[tuple[Hooks, dict[str, str], list[str]]] = field(default_factory=list)
    """Each layer's hooks, its stored variables' names by key, and all its own variables' names."""
    objects: dict[str, Any] = field(default_factory=dict)
    """The optimizers themselves."""
    trainable: list[str] = field(default_factory=list)
    objection: str | None = None
    """Why the target can be captured but not restored, if that is so."""
    to_build: dict[str, list[str]] = field(default_factory=dict)
    lineages: dict[str, list[Any]] = field(default_factory=dict)
    """For each weight, the layers from the root down to its own."""

    @classmethod
    def blank(cls, subject: Subject, again: Callable[[Mapping[int, Any]], Live]) -> Live:
        contents = Contents({}, origin="the target", layout="tf")
        return cls(contents=contents, subject=subject, again=again)

    def add(self, wish: str, variable: Variable | Saved) -> str:
        name, number = wish, 0
        while name in self.contents.tensors:
            name = f"{wish}_{(number := number + 1)}"
        self.contents.tensors[name] = variable
        if isinstance(variable, Saved):
            self.saved[name] = variable
        else:
            self.variables[name] = variable
        if isinstance(variable, Saved) or variable.is_flexible:
            self.flexible.add(name)
        return name

    def add_optimizer(self, name: str, optimizer: Any) -> None:
        self.objects[name], self.optimizers[name] = optimizer, optimizers.described(name, optimizer)
        self.contents.hyperparameters[name] = optimizers.hyperparameters(optimizer)
        for each, note in self.contents.notes.items():
            if note.optimizer == name:
                self.contents.notes[each] = note._replace(kind=self.optimizers[name].kind)

    def outermost(self, optimizer: str) -> str:
        return min(
            (name for name in self.objects if f"{optimizer}/".startswith(f"{name}/")),
            key=len,
            default=optimizer,
        )

    def parts(self, names: Iterable[str]) -> list[Any]:
        return [part for name in names for part in self.variables[name].parts]

    def stated_flow(self) -> Flow | None:
        return stated(self.subject.target, self.lineages)

    def run_order(self, example: Any) -> Run:
        running.run(self.subject.target, example, order := Order())
        return Run(order.of_weights(self.lineages), self.stated_flow())

    def traced(self, example: Any, changes: Changes) -> Contents:
        model, values = self.subject.target, changes.values
        weights = {
            name: variable
            for name, variable in self.variables.items()
            if name in values and self.contents.note(name).optimizer is None
        }
        if any(variable.session for variable in weights.values()):
            raise UnsupportedError("a session does not say what its inputs and outputs are")
        if not running.is_module(model) or not callable(model):
            raise UnsupportedError(f"a {type(model).__name__} can't be called")
        if self.unbuilt_layers:
            raise UnsupportedError("a run would build layers of the model")
        filled = [hooks for hooks, _, names in self.hooked if not weights.keys().isdisjoint(names)]
        is_custom = any(hooks.has_custom_loading or hooks.implied for hooks in filled)
        if is_custom or not values.keys().isdisjoint(self.saved):
            raise UnsupportedError("the model loads state of its own, which can't be taken back")
        with ExitStack() as undo:
            for hooks in filled:
                undo.callback(hooks.refresh, was_loaded_by_itself=False)
            for name, variable in weights.items():
                undo.callback(variable.assign, variable.compute())
                variable.assign(values[name].read())
            for hooks in filled:
                hooks.refresh(was_loaded_by_itself=False)
            return tracing.recorded(model, self.contents, self.lineages, example)

    def _keras_layers(self) -> list[tuple[Any, list[str]]]:
        return [(hooks.layer, names) for hooks, _, names in self.hooked]

    def wiring(self) -> Facts:
        facts = sessions.stated(self, self.variables)
        in_keras = wiring.stated(self.subject.target, self._keras_layers())
        return facts | {name: facts.get(name, {}) | more for name, more in in_keras.items()}

    def snapshot(self) -> Contents:
        session, is_graph = self.subject.session, self.subject.is_graph
        graph = sessions.graph_of(session, self.variables) if is_graph else None
        return replace(super().snapshot(), graph=graph)

    def observed(self, example: Any) -> Facts:
        return wiring.observed(self.subject.target, self._keras_layers(), example)

    def line_for(self, layer: Layer, settings: Mapping[str, Any]) -> str:
        owners = (each for each, names in self._keras_layers() if layer.first in names)
        owner = next(owners, None)
        return wiring.line_for(owner, settings) if owner else super().line_for(layer, settings)

    def prepared(self, needs: Mapping[str, Need]) -> Live:
        """The target with a built twin in place of each optimizer, so a refusal changes nothing."""
        if self.objection:
            raise UsageError(self.objection)
        trainable, twins, to_build = set(self.trainable), {}, {}
        for name, need in needs.items():
            if weights := [weight for weight in need.weights if weight in trainable]:
                optimizer, [switches] = self.objects[name], need.switches or [{}]
                twins[id(optimizer)] = optimizers.stand_in(optimizer, self.parts(weights), switches)
                to_build[name] = weights
        live = self.again(twins) if twins else self
        live.to_build, live.objects = to_build, self.objects
        live.contents.hyperparameters |= self.contents.hyperparameters
        for name in to_build:
            live.optimizers[name] = replace(self.optimizers[name], is_built=False)
        for name, note in live.contents.notes.items():
            if note.quantity in POWERS and (beta := live.variables[name].initial_value()):
                live.contents.notes[name] = note._replace(settings={POWERS[note.quantity]: beta})
        return live

    def assign(self, changes: Changes) -> None:
        self._check_resets([name for name in changes.resets if name in self.variables])
        self._assign_model(changes)
        for name, settings in changes.hyperparameters.items():
            if optimizers.adjust(self.objects[name], settings):
                self._forget_traces()
        live = self
        if self.to_build:  # only now, since an optimizer may start from the weights' values
            self.variables = {n: v for n, v in self.variables.items() if not self._owner(n)}
            self.contents.tensors.clear()  # frees the twins
            for name, weights in self.to_build.items():
                optimizers.build(self.objects[name], self.parts(weights))
            live = self.again({})
        live._reset([name for name in changes.resets if self._owner(name) not in self.to_build])
        for name, variable in live.variables.items():
            note = live.contents.note(name)
            if name in changes.values and note.optimizer is not None:
                variable.assign(changes.values[name].read())
            elif name not in changes.values:
                variable.initialize_if_unset()
        for name in changes.resets:
            if (note := live.contents.note(name)).role == "average" and note.variable:
                live.variables[name].assign(live.variables[note.variable].compute())
        for optimizer in live.objects.values():
            optimizers.resync(optimizer)

    def _forget_traces(self) -> None:
        """Rebuilds each compiled training step, which has the old hyperparameters built in."""
        for hooks, _, _ in self.hooked:
            if getattr(hooks.layer, "train_function", None) is not None:
                hooks.layer.make_train_function(force=True)

    def _owner(self, name: str) -> str | None:
        optimizer = self.contents.note(name).optimizer
        return optimizer and self.outermost(optimizer)

    def _assign_model(self, changes: Changes) -> None:
        values = changes.values
        states = {
            id(saved.owner): checked_state(values[name].read(), repr(name))
            for name, saved in self.saved.items()
            if isinstance(saved.owner, Hooks) and name in values
        }
        done: set[str] = set()
        for hooks, stored, _ in self.hooked:
            own = {
                k: n for k, n in stored.items() if n in changes.from_store and hooks.loads_itself
            }
            hooks.load(
                {key: values[name].read() for key, name in own.items()}, states.get(id(hooks), {})
            )
            done.update(own.values())
        own_weights = {
            name: values[name]
            for name in self.variables
            if name in values and name not in done and self.contents.note(name).optimizer is None
        }
        for name, array in threads.reread_ahead(own_weights, changes.is_local):
            self.variables[name].assign(array)
        saveables.restore(
            {n: s for n, s in self.saved.items() if not isinstance(s.owner, Hooks)}, values
        )
        for hooks, _, names in self.hooked:
            if not values.keys().isdisjoint(names):
                hooks.refresh(was_loaded_by_itself=not done.isdisjoint(names))

    def _check_resets(self, names: list[str]) -> None:
        """Only a new optimizer knows its first values, which need not be zeros."""
        owners = {self._owner(name) or "" for name in names if not self.variables[name].session}
        for owner in owners & self.objects.keys() - self.to_build.keys():
            if not optimizers.has_twin(self.objects[owner]):
                raise UsageError(
                    f"The state of {owner!r} has to be reset, and it can't be made anew from its "
                    "get_config. Pass a new optimizer, which has taken no step."
                )

    def _reset(self, names: list[str]) -> None:
        """Sets these variables to their first values, taken from a new twin of their optimizer."""
        eager = [name for name in names if not self.variables[name].session]
        twins = {}
        for owner in {self._owner(name) or "" for name in eager} & self.objects.keys():
            slots = (name for name in self.variables if self._owner(name) == owner)
            trained = filter(None, (self.contents.note(name).variable for name in slots))
            weights = self.parts(self._in_order(set(trained)) or self.trainable)
            twins[id(self.objects[owner])] = optimizers.twin(self.objects[owner], weights)
        fresh = self.again(twins) if twins else self
        for name in names:
            if id(self.objects.get(self._owner(name) or "")) in twins and name in fresh.variables:
                self.variables[name].assign(fresh.variables[name].compute())
            else:
                self.variables[name].initialize()

    def _in_order(self, weights: set[str]) -> list[str]:
        return [
            name for name in dict.fromkeys((*self.trainable, *self.variables)) if name in weights
        ]

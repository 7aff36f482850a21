"""What an adapter tells a restore about a live model, and what it is asked to do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UnsupportedError, UsageError
from weightpack._core.flow import Flow
from weightpack._core.running import Run
from weightpack._core.tensor import Computed, InMemory, Tensor
from weightpack._dialects.structure import Structure
from weightpack._model.kinds.settings import as_numbers
from weightpack._model.layers import Layer
from weightpack._model.model import Model
from weightpack._model.optimizers import state
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import Settings

Facts = dict[str, dict[str, Any]]
"""Further settings of layers, each under the name of any of its tensors."""


def with_facts(layer: Layer, facts: Facts) -> Layer:
    """The layer with these settings too. One that is None has turned out to be unknown."""
    found = {k: v for name in layer.parts.values() for k, v in facts.get(name, {}).items()}
    settings = {k: v for k, v in {**layer.settings, **found}.items() if v is not None}
    return replace(layer, settings=settings) if found else layer


class Need(NamedTuple):
    """What an optimizer is to be prepared for."""

    weights: list[str]
    saved: Mapping[str, Mapping[str, tuple[Tensor, Note]]]
    """By weight and word, what an optimizer of its very class kept in the source."""
    switches: Sequence[Settings] = ()
    """For each group, the settings that it will get and that change which slots it has."""


class Changes(NamedTuple):
    values: Mapping[str, Tensor]
    """Checked, and of each variable's dtype and shape. Read one at a time, to spare memory."""
    resets: list[str]
    """State to set as at the start of training, once the weights have their values."""
    from_store: Collection[str]
    """Variables whose values are as a Keras layer's own saving left them."""
    hyperparameters: Mapping[str, Mapping[str, float]]
    """The values to assign, by the name of an optimizer or of its group."""
    is_local: bool
    """Whether several threads may read the values."""


class Port(NamedTuple):
    """A part of the target whose code `port` wrote."""

    weights_file: Path
    variables: Mapping[str, str]
    """The target's name for each, by its name within that part."""


def named_optimizers(given: Any) -> dict[str, Any]:
    """Names the optimizers that a caller passed: none, one, a list or a dict."""
    if isinstance(given, Mapping):
        return {str(name): each for name, each in given.items()}
    listed = given if isinstance(given, list | tuple) else [given] * (given is not None)
    return {f"optimizer_{index}" if index else "optimizer": o for index, o in enumerate(listed)}


@dataclass(kw_only=True)
class Target(Model, ABC):
    """An adapter describes a model by filling in these fields. It does no matching."""

    flexible: set[str] = field(default_factory=set)
    """Variables that take a value of any shape."""
    optional: dict[str, str | None] = field(default_factory=dict)
    """Variables that a source may lack, with the warning to give then."""
    hints: dict[str, str] = field(default_factory=dict)
    """What a refusal is to say if the source lacks a variable."""
    required: set[str] = field(default_factory=set)
    """State of no optimizer that we know, which a resume can't do without all the same."""
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    """What only an adapter knows of each optimizer, by the name that its tensors' notes use."""
    given: set[str] = field(default_factory=set)
    """Optimizers whose names we made up, since they were passed beside the model."""
    unprepared: dict[str, list[list[str]]] = field(default_factory=dict)
    """For each optimizer with no state yet, the weights it may train: all, or one model's.

    The list is empty for an optimizer that knows its weights already."""
    process: tuple[int, int] = (0, 1)
    """This process's rank among those that train the model, and their number."""
    structure: Structure | None = None
    is_selection: bool = False
    """The user chose these variables, so they need not make up whole layers."""
    unfillable: list[str] = field(default_factory=list)
    """State of the model that we can neither read nor assign, such as a packed quantized kernel."""
    unbuilt_layers: list[str] = field(default_factory=list)
    ports: list[Port] = field(default_factory=list)
    places: dict[str, tuple[int | str, ...]] = field(default_factory=dict)
    """For each weight, the steps from the root down to its layer.

    A number is a position in a container that runs its members in order."""

    def stated_flow(self) -> Flow | None:
        """Which layer feeds which, if the model tells without a run."""
        return None

    def run_order(self, example: Any) -> Run:
        """In which order the layers run, and which feeds which. The model is not changed."""
        raise UsageError("This kind of target can't be run on an example. Leave out `example`.")

    def traced(self, example: Any, changes: Changes) -> Contents:
        """A trace of the model as it would be with `changes.values`. The model is not changed.

        Raises:
            UnsupportedError: This target can't be traced, so the restore goes unchecked.
        """
        raise UnsupportedError("this kind of target can't be run on an example")

    def wiring(self) -> Facts:
        """What the model's structure says of each layer's neighbors, such as a flatten or a pad."""
        return {}

    def observed(self, example: Any) -> Facts:
        """What a run on the example shows of the same. The model is not changed."""
        return {}

    def line_for(self, layer: Layer, settings: Mapping[str, Any]) -> str:
        """How to write the layer so that it has these settings."""
        return ", ".join(f"{key}={value!r}" for key, value in settings.items())

    def schedulers(self) -> list[Any]:
        """The objects that set its optimizers' rates from outside."""
        return []

    def agreement(self) -> AbstractContextManager[None]:
        """A block that fails in all the processes that share the model, if it does in one."""
        return nullcontext()

    def described_optimizers(self) -> list[Optimizer]:
        """Each optimizer with its tensors and settings, also one that only a graph's slots show."""
        found = state.by_optimizer(self.contents)
        shown = {
            name: Optimizer(name=name, kind=state.stated_kind(notes), is_live=True)
            for name, notes in found.items()
        }
        return [
            replace(
                each,
                contents=self.contents,
                notes=found.get(each.name, {}),
                stated=state.stated_groups(self.contents, each.name),
            )
            for each in (shown | self.optimizers).values()
        ]

    def prepared(self, needs: Mapping[str, Need]) -> Target:
        """The target as it will be once its optimizers have state. The model is not changed."""
        return self

    @abstractmethod
    def assign(self, changes: Changes) -> None:
        """Make the changes. No earlier step of a restore touches the model."""

    def snapshot(self) -> Contents:
        """A copy of every value, with what is known of each layer."""
        live = self.contents
        tensors: dict[str, Tensor] = {
            name: InMemory(t.dtype, t.compute() if isinstance(t, Computed) else t.read())
            for name, t in live.tensors.items()
        }
        notes, described = dict(live.notes), [layer for layer in self.layers if layer.kind]
        wiring = self.wiring() if described else {}
        for layer in described:
            settings = as_numbers(with_facts(layer, wiring).settings) or None
            for name in layer.parts.values():
                notes[name] = live.note(name)._replace(kind=layer.kind, settings=settings)
        counters = (n for n, note in notes.items() if note.quantity in ("step", "global_step"))
        steps = {int(tensors[n].read().item()) for n in counters if n not in self.flexible}
        step = steps.pop() if len(steps) == 1 else None
        return replace(live, tensors=tensors, notes=notes, origin="the capture", step=step)

"""Reads an optax state: which optimizers it holds, and what each of its arrays is for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from weightpack._core.contents import STATE, Note
from weightpack._core.dtypes import Shape
from weightpack._core.errors import UsageError
from weightpack._model.optimizers.families import moment_word
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import CLIPS, DECOUPLED, RATE, Settings
from weightpack.jax._trees import Leaf

# The class of optimizer that a state stands for, where that is not in its name.
_CLASSES = {
    "Amsgrad": "Adam",
    "Rms": "RMSprop",
    "RmsWithCount": "RMSprop",
    "RStdDev": "RMSprop",
    "RStdDevWithCount": "RMSprop",
    "Rss": "Adagrad",
    "AdaDelta": "Adadelta",
}
_HYPERPARAMETERS = {"b1": "beta_1", "b2": "beta_2", "eps": "epsilon", "decay": "rho"}
# States that go with any optimizer, and so don't say which this is.
_COMPANIONS = ("Trace", "Ema", "MultiSteps", "ApplyEvery", "ZeroNans")
_START_AT_ZERO = (
    *("Adam", "Amsgrad", "Rms", "RmsWithCount", "RStdDev", "RStdDevWithCount", "AdaDelta", "Lion"),
    *("Factored", "Novograd", "Belief", "Adan", *_COMPANIONS),
)
_COUNTERS = ("count", "step", "gradient_step", "mini_step")


class Part(NamedTuple):
    """A leaf, as a field of one of optax's states."""

    leaf: Leaf
    state: str
    """Its class, as `Adam` for `ScaleByAdamState`."""
    field: str
    within: str
    """The rest of its path, which for a slot is that of its weight."""
    branch: str
    """The path of the mask that it is under, as in a `multi_transform`."""

    @property
    def name(self) -> str:
        return f"optimizer/{self.leaf.path}"

    @property
    def is_counter(self) -> bool:
        return self.field in _COUNTERS and not self.within and not np.shape(self.leaf.value)

    @property
    def starts_at_zero(self) -> bool:
        return self.is_counter or self.state in _START_AT_ZERO


@dataclass
class Trainer:
    """One optimizer: the whole chain, or what one mask holds."""

    parts: list[Part] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)
    """The weight of each part that has one."""
    injected: dict[str, Part] = field(default_factory=dict)
    """Its fixed hyperparameters, under our names. These are not in `parts`."""
    scheduled: dict[str, Part] = field(default_factory=dict)
    """The hyperparameters that a schedule sets at each step. These are in `parts` too."""

    @property
    def class_name(self) -> str:
        states = (p.state for p in self.parts if p.name in self.weights)
        own = [_CLASSES.get(state, state) for state in states if state not in _COMPANIONS]
        return "".join(dict.fromkeys(own)) or "SGD"

    def described(self, name: str) -> Optimizer:
        kind, bases = f"optax.{self.class_name}", [self.class_name]
        return Optimizer(name=name, kind=kind, is_live=True, bases=bases, adjustable=self.injected)

    @property
    def has_schedule(self) -> bool:
        return RATE in self.scheduled or any(part.state == "Schedule" for part in self.parts)

    def implied(self) -> Settings:
        """What the length of the chain rules out, though a link with no state could be anything.

        Clipping and an L2 decay come before the link that has the slots. A decoupled decay comes
        after it, as does the learning rate.
        """
        own = [part.leaf for part in self.parts if part.name in self.weights]
        if not own:
            return {}
        links = jax.tree_util.tree_leaves(own[0].holders[0], is_leaf=_is_link)
        links = [link for link in links if _is_link(link)]
        at = next((i for i, link in enumerate(links) if any(link is h for h in own[0].holders)), -1)
        has_room_before, has_room_after = at != 0, at < len(links) - 2
        if at < 0 or (has_room_before and has_room_after):
            return {}
        found = {} if has_room_before else dict.fromkeys(CLIPS, 0.0)
        has_room = has_room_before or has_room_after
        return found | ({DECOUPLED: float(has_room_after)} if has_room else {"weight_decay": 0.0})

    @property
    def is_untouched(self) -> bool:
        """Whether it has taken no step: its counters are zero, or else its slots are constant."""
        real = [p for p in self.parts if not isinstance(p.leaf.value, jax.ShapeDtypeStruct)]
        if counters := [part.leaf.value for part in real if part.is_counter]:
            return not any(counters)
        slots = ((part, part.leaf.value) for part in real if part.name in self.weights)
        return all(
            not slot.any() if part.starts_at_zero else not slot.size or slot.min() == slot.max()
            for part, slot in slots
        )

    def notes(self, name: str, shapes: Mapping[str, Shape]) -> dict[str, Note]:
        own = Note("state", optimizer=name, kind=self.described(name).kind)
        has_moments, step = self.class_name == "Adam", self._step()
        notes: dict[str, Note] = {}
        seen: Counter[tuple[str, str]] = Counter()
        for part in self.parts:
            # A chain may have the same transformation twice.
            word = moment_word(part.field) if has_moments else part.field
            word += "'" * seen[part.field, part.within]
            seen[part.field, part.within] += 1
            if (weight := self.weights.get(part.name)) is not None:
                is_slot = np.shape(part.leaf.value) == shapes[weight]
                note = own._replace(variable=weight)
                notes[part.name] = (
                    note._replace(role="slot", slot=word)
                    if is_slot
                    else note._replace(quantity=word)
                )
            elif part.is_counter and part.field != "mini_step":
                notes[part.name] = own._replace(quantity="step" if part is step else "global_step")
            elif part.state == "ApplyIfFinite" or part.field == "hyperparams":
                notes[part.name] = STATE  # which no other framework has, and none needs
            else:
                notes[part.name] = own._replace(
                    quantity="/".join(filter(None, (word, part.within)))
                )
        return notes

    def _step(self) -> Part | None:
        """The counter beside its slots, or else the innermost. The others are of schedules."""
        with_slots = {p.state for p in self.parts if p.name in self.weights} - set(_COMPANIONS)
        counters = (part for part in self.parts if part.is_counter and part.field != "mini_step")
        return max(counters, key=lambda p: (p.state in with_slots, len(p.leaf.keys)), default=None)


def trainers(leaves: list[Leaf], weights: Mapping[str, str]) -> dict[str, Trainer]:
    """The optimizers in an optax state, by name.

    `weights` has the name of each weight, by each path that a state may give it.
    """
    parts = [_part(leaf, weights) for leaf in leaves]
    # What is outside every mask, such as a shared schedule, goes with the first optimizer.
    branches = list(dict.fromkeys(part.branch for part in parts if part.within in weights))
    shared = branches[0] if branches and "" not in branches else ""
    found = {shared: Trainer()}
    for part in parts:
        trainer = found.setdefault(part.branch or shared, Trainer())
        if part.field == "hyperparams":
            _inject(trainer, part)
            continue
        trainer.parts.append(part)
        if part.within in weights:
            trainer.weights[part.name] = weights[part.within]
        elif part.within and np.ndim(part.leaf.value):
            raise UsageError(
                f"The optimizer's {part.leaf.path!r} is for {part.within!r}, which is not one of "
                "the parameters. Pass the tree that the optimizer was initialized with."
            )
    named: dict[str, Trainer] = {}
    for trainer in found.values():
        kind = trainer.class_name
        named[f"{kind}_{len(named)}" if kind in named else kind] = trainer
    return named


def _inject(trainer: Trainer, part: Part) -> None:
    key = _HYPERPARAMETERS.get(part.within, part.within)
    holder, value = next(filter(_is_state, reversed(part.leaf.holders))), part.leaf.value
    is_number = not np.shape(value) and not isinstance(value, jax.ShapeDtypeStruct)
    is_scheduled = part.within in getattr(holder, "hyperparams_states", ())
    if is_number and not is_scheduled and key not in trainer.injected:
        trainer.injected[key] = part
        return
    trainer.parts.append(part)
    if is_number and is_scheduled:
        trainer.scheduled.setdefault(key, part)


def _is_state(node: Any) -> bool:
    """Whether the node is one of optax's states, and not just any named tuple."""
    kind = type(node)
    is_named_so = kind.__name__.endswith("State") or kind.__module__.startswith("optax")
    return isinstance(node, tuple) and is_named_so


def _is_link(node: Any) -> bool:
    """Whether the node is the state of one transformation, and wraps no other."""
    if not _is_state(node) or type(node).__name__ == "MaskedNode":
        return False
    return not any(map(_is_link, jax.tree_util.tree_leaves(tuple(node), is_leaf=_is_link)))


def _part(leaf: Leaf, weights: Container[str]) -> Part:
    depths = [depth for depth, holder in enumerate(leaf.holders) if _is_state(holder)]
    if not depths and leaf.keys == ("step",):  # an nnx.Optimizer's
        return Part(leaf, "", "step", "", "")
    if not depths:
        raise UsageError(
            f"Expected an optax state, from tx.init(params), found a bare array at {leaf.path!r}."
        )
    last = depths[-1]
    masks = [d for d in depths if type(leaf.holders[d]).__name__ == "MaskedState"]
    word, within = leaf.keys[last], "/".join(leaf.keys[last + 1 :])
    outer, _, index = within.rpartition("/")
    if within not in weights and outer in weights:  # several arrays for each weight, as in SM3
        word, within = f"{word}_{index}", outer
    return Part(
        leaf,
        re.sub(r"^ScaleBy|State$", "", type(leaf.holders[last]).__name__),
        word,
        within,
        "/".join(leaf.keys[: masks[-1] + 1]) if masks else "",
    )

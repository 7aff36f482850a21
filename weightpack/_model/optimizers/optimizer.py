"""An optimizer as a restore sees it, whether it is in a file or alive."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from weightpack._core import trees
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UsageError, some
from weightpack._model.optimizers import state
from weightpack._model.optimizers.families import Family, Slot, family_of_kind
from weightpack._model.optimizers.settings import (
    ACCUMULATION,
    CONVENTIONS,
    DEFAULT_BETAS,
    IN_VARIABLES,
    RATE,
    SCHEDULE,
    Convention,
    Settings,
)

_SYNONYMS = {"current_loss_scale": "dynamic_scale", "good_steps": "step_counter"}


@dataclass(kw_only=True, eq=False)
class Optimizer:
    name: str | None
    kind: str | None
    """Its framework and class, such as "keras.SGD". None if the file does not say."""
    contents: Contents = field(default_factory=lambda: Contents({}))
    notes: dict[str, Note] = field(default_factory=dict)
    """Its slots and counters among the `contents`."""
    stated: Sequence[Settings] = ()
    """For each group, the settings that are no tensors."""
    parameters: Sequence[Sequence[str | None]] = ()
    """Each group's weights in order, if its state goes by their numbers. None where unknown."""
    trained: Collection[str] = ()
    """The weights that a live one trains, where it says so even without state for them."""
    is_live: bool = False
    bases: Sequence[str] = ()
    """The names of a live one's class and base classes."""
    adjustable: Collection[str] = ()
    """The settings that can be assigned."""
    is_built: bool = True
    """Whether it is too late to change which slots it has."""
    shows_all: bool = False
    """Whether it states every setting that it has."""
    schedule: Callable[[int], float] | None = None
    """Its learning rate after so many steps, if that follows a schedule that we can ask."""

    @property
    def framework(self) -> str:
        """Only Keras's files leave their optimizer unnamed."""
        return (self.kind or "keras").partition(".")[0]

    @property
    def class_name(self) -> str:
        return (self.kind or "").partition(".")[2]

    @cached_property
    def family(self) -> Family | None:
        return family_of_kind(self.kind)

    @cached_property
    def convention(self) -> Convention:
        # Of Keras's optimizers, only those from before 2.11 have a `decay`.
        has_decay = any("decay" in group for group in self.stated) or self.scalars("decay")
        name = "legacy" if self.framework == "keras" and has_decay else self.framework
        return CONVENTIONS.get(name) or Convention(name, name, ())

    def __str__(self) -> str:
        maker = self.convention.maker
        article = "an" if maker.startswith(tuple("aeiou")) else "a"
        return f"{article} {maker} {self.class_name}" if self.kind else "such an optimizer"

    @cached_property
    def slots(self) -> list[str]:
        return [name for name, note in self.notes.items() if note.role != "state"]

    @cached_property
    def placed(self) -> list[str]:
        """The tensors that have a position in its list of variables, in that order."""
        return [name for name, note in self.notes.items() if state.position(note) >= 0]

    @cached_property
    def weights(self) -> dict[str, int]:
        """The weights that it has state for, with the number of each one's group."""
        return {n.variable: state.group_of(n) for n in self.notes.values() if n.variable}

    @cached_property
    def words(self) -> set[str]:
        return {word for name in self.slots if (word := self.notes[name].slot)}

    def word(self, name: str, family: Family | None) -> str | None:
        """What a family calls one of its tensors, or else its own word for it."""
        word = state.word_of(self.notes[name])
        return (word and family and family.slot_called(word, self.words)) or word

    def slot(self, name: str) -> Slot:
        """What its family knows of one of its slots."""
        known = self.family.slots if self.family else {}
        only = next(iter(known)) if len(known) == 1 else ""
        return known.get(self.word(name, self.family) or only, Slot(""))

    @cached_property
    def groups(self) -> list[Settings]:
        """The settings of each group, including those that a file holds as tensors."""
        first, *others = self.stated or [{}]
        if self.is_live:
            return [first, *others]
        stored = {key: self.value(key) for key in IN_VARIABLES}
        first = first | {key: value for key, value in stored.items() if value is not None}
        would_have_rate = first or (self.placed and self.contents.is_tf_checkpoint)
        if self.convention.stores_rate and would_have_rate and RATE not in first:
            first[SCHEDULE] = 1.0
        return [first, *others]

    def settings(self, name: str) -> Settings:
        """The settings that apply to one of its tensors."""
        return dict(enumerate(self.groups)).get(state.group_of(self.notes[name]), {})

    def is_idle(self, name: str) -> bool:
        """Whether a slot is kept though it is switched off, as a momentum of 0 may be."""
        return self.settings(name).get(self.slot(name).switch or "") == 0

    @property
    def is_stateless(self) -> bool:
        """Whether it is plain SGD, whose next step depends on no slot."""
        if self.family is None or self.family.name != "SGD":
            return False
        return all(map(self.is_idle, self.slots)) and not any(
            group.get("momentum") for group in self.groups
        )

    @property
    def hides_its_steps(self) -> bool:
        """Whether it looks the same before its first step and after any number of them."""
        return self.convention.is_lazy and self.is_stateless

    @cached_property
    def was_not_built(self) -> bool:
        if self.slots or self.hides_its_steps:
            return False
        return self.value("step") == 0 if self.notes else self.convention.is_lazy

    def scalars(self, quantity: str) -> list[str]:
        """The names of this optimizer's tensors that hold a quantity, such as "step".

        TF1 does not say which optimizer a beta power belongs to, so there its scope decides.
        """
        found = self._scalars.get(_SYNONYMS.get(quantity, quantity), [])
        if own := [name for name in found if self.contents.notes[name].optimizer == self.name]:
            return own
        found = [name for name in found if self.contents.notes[name].optimizer is None]
        first = self.slots[0] if self.slots else ""
        return [n for n in found if "/" in n and first.startswith(n[: n.rfind("/") + 1])] or found

    @cached_property
    def _scalars(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, note in (self.contents.notes | self.notes).items():
            if note.quantity and not note.variable:
                found.setdefault(_SYNONYMS.get(note.quantity, note.quantity), []).append(name)
        return found

    def value(self, quantity: str) -> float | None:
        names = self.scalars(quantity)
        values = {self.scalar(name) for name in names}
        if len(values) > 1:
            raise UsageError(
                f"{self.contents.origin}: {some(names)} differ, and nothing says which is this "
                f"optimizer's. Leave the others out: weightpack.edit(source, exclude={names[1:]})."
            )
        return values.pop() if values else None

    def scalar(self, name: str) -> float:
        tensor = self.contents.tensors[name]
        if tensor.dtype.name == "uint8" and tensor.shape > (8,):  # a plain Python number
            tensor = as_tensor(trees.unpack(tensor.read(), self.contents.origin), repr(name))
        is_number = math.prod(tensor.shape) == 1 and tensor.dtype.numpy.kind not in "Oc"
        if not is_number or not math.isfinite(value := tensor.read().item()):
            raise UsageError(
                f"{self.contents.origin}: expected one finite number in {name!r}. "
                "Restore with reset_optimizer=True."
            )
        return float(value)

    def _betas(self, live: Settings) -> Settings:
        return DEFAULT_BETAS | live | self.groups[0]

    def _steps_by_powers(self, live: Settings) -> list[int | None]:
        betas = self._betas(live)
        return [state.steps_from_power(self.value(q), betas[b]) for q, b in state.POWERS.items()]

    def has_other_betas(self, live: Settings) -> bool:
        """Whether its beta powers show that it was not trained with the `live` betas."""
        first, second = self._steps_by_powers(live)
        return first is not None and second is not None and abs(first - second) > 1

    def steps_done(self, live: Settings) -> int | None:
        """The number of steps taken, from a counter or else from the beta powers.

        The `live` settings stand in for the betas, which a TF1 checkpoint does not hold.
        """
        if self.hides_its_steps:
            return None
        if (step := self.value("step")) is not None:
            # Keras 3 counts batches, of which several may make one update.
            ours = live.get(ACCUMULATION) or 1
            theirs = self.groups[0].get(ACCUMULATION, ours) or 1
            return round(step if theirs == ours else step // theirs * ours)
        if own := [n for n, note in self.notes.items() if note.quantity == "step"]:
            return round(max(map(self.scalar, own)))  # it has a counter for each weight
        betas, (first, second) = self._betas(live), self._steps_by_powers(live)
        if self.has_other_betas(live) and self.value("global_step") == first:
            return first
        if second is not None:
            return second
        counted = self.value("global_step")
        if self.value(list(state.POWERS)[1]) is None:
            return first if counted is None else round(counted)
        # The power has run down to zero, so the bias correction is 1, and any late step will do.
        least = state.steps_from_power(state.SMALLEST_NORMAL, betas["beta_2"]) or 0
        return round(counted) if counted else max(least, self.contents.step or 0)

"""Finds the optimizer in the source for a live one, and each of its tensors."""

from collections.abc import Callable, Collection
from functools import cached_property

from weightpack._core.addresses import address_of
from weightpack._core.contents import Note
from weightpack._core.errors import UsageError, some
from weightpack._model.optimizers.families import Slot, family_of
from weightpack._model.optimizers.state import OptimizerState, group_of, word_of
from weightpack._restore.plan import Plan
from weightpack._restore.resume import numbered
from weightpack._restore.target import Need

_IN_ANY_FAMILY = ("average", "accumulated_gradients", "gradient_accumulator", "extra")
_KEEP_AN_IDLE_MOMENTUM = (("tf1", "RMSprop"), ("keras", "SGD"))


def needs(plan: Plan, saved: list[OptimizerState]) -> dict[str, Need]:
    """For each optimizer that has no state yet, which weights it is to be built for."""
    target, origins = plan.target, {name: v.sources[0] for name, v in plan.recipes.items()}
    trained = {weight for state in saved for weight, _ in state.by_weight}
    has_strangers = any(state.slots and state.name not in target.optimizers for state in saved)
    found = {}
    for name, choices in target.unprepared.items():
        everything, *models = choices or [[]]
        namesake = next((state for state in saved if state.name == name and state.slots), None)
        if not choices or target.given == {name} or len(target.optimizers) == 1:
            weights = [*everything, *(w for w in origins if origins[w] in trained)]
        elif namesake is None and not has_strangers:
            continue
        else:
            weights = _trained_by(namesake, plan, everything, models) if namesake else []
            if not weights:
                raise UsageError(
                    f"{plan.source.origin} does not say which weights {name!r} trains. "
                    "Build that optimizer first: optimizer.build(model.trainable_variables)."
                )
        kept: dict[str, dict[str, str]] = {}
        for state in (s for s in saved if s.kind == target.optimizers[name].kind):
            for (weight, word), tensor in state.by_weight.items():
                kept.setdefault(weight, {})[word or ""] = tensor
        tensors, notes = plan.source.contents.tensors, plan.source.contents.note
        found[name] = Need(
            list(dict.fromkeys(weights)),
            {
                ours: {word: (tensors[n], notes(n)) for word, n in kept[theirs].items()}
                for ours, theirs in origins.items()
                if theirs in kept
            },
        )
    return found


def _trained_by(
    saved: OptimizerState, plan: Plan, everything: list[str], models: list[list[str]]
) -> list[str]:
    """The live weights that a saved optimizer trained, by its notes or its slots' shapes."""
    trained = {saved.contents.note(slot).variable for slot in saved.slots}
    if None not in trained:
        in_order = dict.fromkeys((*everything, *plan.recipes))
        return [w for w in in_order if w in plan.recipes and plan.recipes[w].sources[0] in trained]
    shapes = {saved.contents.tensors[slot].shape for slot in saved.slots}
    live = plan.target.contents.tensors
    fitting = [weights for weights in models if {live[w].shape for w in weights} == shapes]
    return fitting[0] if len(fitting) == 1 else []


class Match:
    """A saved optimizer beside a live one."""

    def __init__(
        self, saved: OptimizerState, ours: OptimizerState, classes: Collection[str]
    ) -> None:
        self.saved, self.ours, self._classes = saved, ours, classes
        self.family = next(filter(None, map(family_of, classes)), ours.family)

    @cached_property
    def is_same_family(self) -> bool:
        """Whether both keep the same state: by the saved class, or else by the slots' words."""
        if self.saved.kind and (self.ours.kind or self._classes):
            is_same_class = self.saved.kind.partition(".")[2] in self._classes
            is_kin = self.family is not None and self.saved.family is self.family
            return is_same_class or is_kin or self.saved.kind == self.ours.kind
        return self._knows_their_words or self._words_are_guessed

    @cached_property
    def _knows_their_words(self) -> bool:
        known = {*_IN_ANY_FAMILY, *(self.word(w, self.ours) for w in self.ours.words)}
        known.update(self.family.slots if self.family else ())
        return all(self.word(word, self.saved) in known for word in self.saved.words)

    @cached_property
    def _words_are_guessed(self) -> bool:
        """Whether the reader only guessed what the slots are.

        In a `.weights.h5` file that names no optimizer, any two slots look like Adam's.
        """
        schemes = (address_of(note).scheme for note in self.saved.contents.notes.values())
        return self.saved.kind is None and "store" in schemes

    @cached_property
    def has_loose_state(self) -> bool:
        return bool(numbered.loose(self.saved))

    def word(self, word: str | None, state: OptimizerState) -> str | None:
        """The family's word for a kind of slot, in place of one framework's."""
        return (word and self.family and self.family.slot_called(word, state.words)) or word

    def slot(self, name: str) -> Slot:
        """What the family knows of a live slot."""
        word = self.word(self.ours.contents.note(name).slot, self.ours)
        return (self.family.slots if self.family else {}).get(word or "", Slot(""))

    def settings(self, name: str) -> dict[str, float]:
        """The hyperparameters that apply to a live slot."""
        return dict(enumerate(self.ours.groups())).get(group_of(self.ours.contents.note(name)), {})

    def slots_left_over(self) -> list[str]:
        """The kinds of slot that the saved one made use of, and the live one lacks."""
        theirs, ours = ({self.word(w, s) for w in s.words} for s in (self.saved, self.ours))
        # A checkpoint of these does not say whether the momentum was 0.
        is_in_doubt = (
            self.saved.framework,
            self.family and self.family.name,
        ) in _KEEP_AN_IDLE_MOMENTUM
        if not self.saved.hyperparameters().get("momentum", not is_in_doubt):
            theirs.discard("momentum")
        known = self.family.slots if self.family else {}
        return [word for word in known if word in theirs - ours]

    def tied(self, weight: str, note: Note) -> str | None:
        """The saved tensor of the same kind as `note`, for one of the source's weights."""
        return self._by_weight.get((weight, self.word(word_of(note), self.ours)))

    @cached_property
    def _by_weight(self) -> dict[tuple[str, str | None], str]:
        saved = self.saved.by_weight.items() if self._knows_their_words or self.saved.kind else ()
        named = {(weight, self.word(word, self.saved)): name for (weight, word), name in saved}
        return named | self.by_order

    @cached_property
    def by_order(self) -> dict[tuple[str, str | None], str]:
        """The saved slots by weight and word, for a file that has no words for them.

        A `.weights.h5` file keeps each weight's slots in the family's order.
        """
        if self.saved.words or self.family is None or self.family.counts_steps:
            return {}
        ours = {
            self.word(self.ours.contents.note(name).slot, self.ours)
            for name in self.ours.slots
            if not self.is_idle(name)
        }
        words = [word for word in self.family.slots if word in ours]
        return {
            (weight, word): name
            for weight, names in self.saved.slots_of.items()
            if weight and len(names) == len(words) == len(ours)
            for word, name in zip(words, names, strict=True)
        }

    def is_idle(self, name: str) -> bool:
        """Whether a live slot is a momentum that the optimizer multiplies by zero."""
        return bool(self.slot(name).rate_signs) and self.settings(name).get("momentum") == 0

    @cached_property
    def by_position(self) -> dict[str, str]:
        """Pairs live tensors with saved ones by their order, where the shapes agree.

        This is for tensors whose weight or kind the source does not state.
        """
        saved, ours = self.saved, self.ours
        theirs = {n: self.word(word_of(saved.contents.note(n)), saved) for n in saved.placed}
        mine = {
            n: self.word(word_of(ours.contents.note(n)), ours) for n in ours.placed or ours.slots
        }
        if self._words_are_guessed and not self._knows_their_words:
            theirs = dict.fromkeys(theirs)

        def run(keep: Callable[[str, str | None, OptimizerState], bool]) -> dict[str, str]:
            left = [name for name, word in mine.items() if keep(name, word, ours)]
            right = [name for name, word in theirs.items() if keep(name, word, saved)]
            shapes = [
                [s.contents.tensors[n].shape for n in ns]
                for s, ns in ((ours, left), (saved, right))
            ]
            pairs = dict(zip(left, right, strict=True)) if shapes[0] == shapes[1] else {}
            agree = all(
                theirs[b] in (None, mine[a]) or theirs[b] not in words for a, b in pairs.items()
            )
            return pairs if agree else {}

        words = set(mine.values())
        whole = run(lambda *_: True) or run(
            lambda name, _, state: bool(state.contents.tensors[name].shape)
        )
        # Within one kind of slot, the order is the same in any generation.
        runs = (run(lambda _, word, __: word == each) for each in words - {None})  # noqa: B023
        return whole or {name: found for pairs in runs for name, found in pairs.items()}


def choose(plan: Plan, candidates: list[OptimizerState], ours: OptimizerState) -> Match | None:
    """The saved optimizer that trained the same weights as the live one, if there is any."""
    target = plan.target
    classes = target.optimizers[ours.name].classes if ours.name in target.optimizers else []
    recipes = [plan.recipes[w] for w, _ in ours.by_weight if w in plan.recipes]
    weights = {name for value in recipes or plan.recipes.values() for name in value.sources}

    def trained_them(match: Match) -> bool:
        return any(weight in weights for weight, _ in match.saved.by_weight)

    def may_have(match: Match) -> bool:
        """Whether it could have trained these weights: some files don't say, or have no slots."""
        return trained_them(match) or len(match.saved.by_weight) < max(1, len(match.saved.slots))

    clues: list[Callable[[Match], bool]] = [
        lambda match: match.is_same_family,
        lambda match: bool(match.saved.slots) == bool(ours.slots),
        trained_them,
        lambda match: bool(match.by_position),
        # The name that we gave a lone optimizer says nothing of which in the source is meant.
        lambda match: (
            match.saved.name == ours.name and not (target.given == {ours.name} and target.structure)
        ),
    ]
    fitting = list(filter(may_have, (Match(saved, ours, classes) for saved in candidates)))
    for clue in clues:
        if len(fitting) > 1:
            fitting = list(filter(clue, fitting)) or fitting
    is_doubtful = len(fitting) > 1 and fitting[0].is_same_family
    if is_doubtful and (ours.slots or len({m.saved.value("step") for m in fitting}) > 1):
        raise UsageError(
            f"{plan.source.origin} holds several optimizers for these weights: "
            f"{some([match.saved.name for match in fitting])}. Leave out the slots of all but one, "
            "with weightpack.edit(source, exclude=...)."
        )
    return fitting[0] if fitting else None

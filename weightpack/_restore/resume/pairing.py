"""Finds the optimizer in the source for a live one, and each of its tensors."""

from collections.abc import Callable
from functools import cached_property

from weightpack._core.addresses import address_of
from weightpack._core.errors import UsageError, some
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import SCHEDULE
from weightpack._model.optimizers.state import word_of
from weightpack._restore.plan import Plan
from weightpack._restore.resume import positions
from weightpack._restore.target import Need

_IN_ANY_FAMILY = ("accumulated_gradients", "gradient_accumulator", "extra")


def needs(plan: Plan, saved: list[Optimizer]) -> dict[str, Need]:
    """For each optimizer that has no state yet, which weights it is to be built for."""
    target, origins = plan.target, {name: v.sources[0] for name, v in plan.recipes.items()}
    has_strangers = any(each.slots and each.name not in target.optimizers for each in saved)
    found = {}
    for name, choices in target.unprepared.items():
        everything, *models = choices or [[]]
        namesake = next((each for each in saved if each.name == name and each.slots), None)
        if not choices or target.given == {name} or len(target.optimizers) == 1:
            trained = (w for w in origins if any(origins[w] in each.weights for each in saved))
            weights = [*everything, *trained]
        elif namesake is None and not has_strangers:
            continue
        elif not (weights := _trained_by(namesake, plan, everything, models) if namesake else []):
            raise UsageError(
                f"{plan.source.origin} does not say which weights {name!r} trains. "
                "Build that optimizer first: optimizer.build(model.trainable_variables)."
            )
        kept = {
            (note.variable, word_of(note) or ""): (each.contents.tensors[tensor], note)
            for each in saved
            if each.kind == target.optimizers[name].kind
            for tensor, note in each.notes.items()
        }
        words = dict.fromkeys(word for _, word in kept)
        by_weight = {
            ours: {word: kept[theirs, word] for word in words if (theirs, word) in kept}
            for ours, theirs in origins.items()
        }
        found[name] = Need(list(dict.fromkeys(weights)), by_weight)
    return found


def _trained_by(
    saved: Optimizer, plan: Plan, everything: list[str], models: list[list[str]]
) -> list[str]:
    """The live weights that a saved optimizer trained, by its notes or its slots' shapes."""
    if all(saved.notes[slot].variable for slot in saved.slots):
        loaded = (w for w in dict.fromkeys((*everything, *plan.recipes)) if w in plan.recipes)
        return [weight for weight in loaded if plan.recipes[weight].sources[0] in saved.weights]
    shapes = {saved.contents.tensors[slot].shape for slot in saved.slots}
    live = plan.target.contents.tensors
    fitting = [weights for weights in models if {live[w].shape for w in weights} == shapes]
    return fitting[0] if len(fitting) == 1 else []


class Match:
    """A saved optimizer beside a live one."""

    def __init__(self, plan: Plan, saved: Optimizer, live: Optimizer) -> None:
        self._plan, self.saved, self.live = plan, saved, live

    @cached_property
    def is_same_family(self) -> bool:
        """Whether both keep the same state: by the saved class, or else by the slots' words."""
        saved, live = self.saved, self.live
        if saved.kind and live.kind:
            is_kin = live.family is not None and saved.family is live.family
            return is_kin or saved.class_name in live.bases or saved.kind == live.kind
        return self._knows_their_words or self._words_are_guessed

    @cached_property
    def _knows_their_words(self) -> bool:
        saved, live, family = self.saved, self.live, self.live.family
        known = {*_IN_ANY_FAMILY, *(live.word(name, family) for name in live.slots)}
        known.update(family.slots if family else ())
        return all(saved.word(n, family) in known for n in saved.slots if saved.notes[n].slot)

    @cached_property
    def _words_are_guessed(self) -> bool:
        """Where a file numbers its variables and names no optimizer, two slots pass for Adam's."""
        schemes = (address_of(note).scheme for note in self.saved.contents.notes.values())
        return self.saved.kind is None and "store" in schemes

    @cached_property
    def by_position(self) -> dict[positions.Key, str]:
        has_words = self._knows_their_words or not self._words_are_guessed
        return positions.by_position(self._plan, self.saved, self.live, has_words)

    @cached_property
    def _tensors(self) -> dict[positions.Key, str]:
        notes = self.saved.notes if self.saved.kind or self._knows_their_words else {}
        words = {name: self.saved.word(name, self.live.family) for name in notes}
        named: dict[positions.Key, str] = {
            (notes[n].variable, w): n for n, w in words.items() if w and notes[n].variable
        }
        return named | self.by_position

    def find(self, name: str, weight: str | None) -> str | None:
        """The saved tensor that stands for a live one, given the source's name for its weight."""
        word = self.live.word(name, self.live.family) if name in self.live.notes else None
        return self._tensors.get(positions.key_of(name, weight, word))

    def had_no_gradient(self, name: str) -> bool:
        """Whether a live tensor has no saved one because its weight was never trained."""
        recipe = self._plan.recipes.get(self.live.contents.note(name).variable or "")
        return bool(
            recipe and self._is_lazy and self.saved.weights.keys().isdisjoint(recipe.sources)
        )

    @cached_property
    def _is_lazy(self) -> bool:
        is_all_tied = all(self.saved.notes[name].variable for name in positions.numbers(self.saved))
        return self.saved.convention.is_lazy and self.live.convention.is_lazy and is_all_tied


def choose(plan: Plan, candidates: list[Optimizer], live: Optimizer) -> Match | None:
    """The saved optimizer that trained the same weights as the live one, if there is any."""
    recipes = [plan.recipes[weight] for weight in live.weights if weight in plan.recipes]
    weights = {name for value in recipes or plan.recipes.values() for name in value.sources}
    # The name that we gave a lone optimizer says nothing of which in the source is meant.
    is_named = not (plan.target.given == {live.name} and plan.target.structure)

    def may_have_trained(saved: Optimizer) -> bool:
        has_untied = any(not saved.notes[slot].variable for slot in saved.slots)
        return has_untied or not saved.weights or not weights.isdisjoint(saved.weights)

    clues: list[Callable[[Match], bool]] = [
        lambda match: match.is_same_family,
        lambda match: bool(match.saved.slots) == bool(live.slots),
        lambda match: not weights.isdisjoint(match.saved.weights),
        lambda match: bool(match.by_position),
        lambda match: is_named and match.saved.name == live.name,
    ]
    fitting = [Match(plan, saved, live) for saved in filter(may_have_trained, candidates)]
    for clue in clues:
        if len(fitting) > 1:
            fitting = list(filter(clue, fitting)) or fitting
    is_doubtful = len(fitting) > 1 and fitting[0].is_same_family
    if is_doubtful and (live.slots or len({m.saved.value("step") for m in fitting}) > 1):
        raise UsageError(
            f"{plan.source.origin} holds several optimizers for these weights: "
            f"{some([match.saved.name for match in fitting])}. Leave out the slots of all but one, "
            "with weightpack.edit(source, exclude=...)."
        )
    if not fitting and live.is_stateless and live.groups[0].get(SCHEDULE):
        # Plain SGD may leave nothing in a file but the global step, which the schedule needs.
        plain = Optimizer(name=None, kind=None, contents=plan.source.contents)
        return Match(plan, plain, live) if plain.scalars("global_step") else None
    return fitting[0] if fitting else None

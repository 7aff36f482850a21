"""Takes what a file does not say about a slot from the live optimizer's slot at the same place."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

from weightpack._core.addresses import address_of
from weightpack._core.dtypes import Shape
from weightpack._dialects.saved_optimizers import could_be
from weightpack._dialects.torch.names import WRAPPER
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.state import PARAMETER
from weightpack._restore.plan import Plan

Key = tuple[str | None, str]
"""A weight of the source and the family's word for a slot, or else None and a live tensor."""


class _Entry(NamedTuple):
    name: str
    weight: str | None
    word: str | None
    shape: Shape


def key_of(name: str, weight: str | None, word: str | None) -> Key:
    return (weight, word) if weight and word else (None, name)


def by_position(plan: Plan, saved: Optimizer, live: Optimizer, has_words: bool) -> dict[Key, str]:
    """The saved tensor for each live one that has its place in a run.

    Both lists are cut into runs. Two runs pair up if they are as long, their shapes agree, and
    nothing that the file states speaks against it.
    """
    family = live.family
    theirs = [
        _Entry(n, saved.notes[n].variable, saved.word(n, family) if has_words else None, t.shape)
        for n in saved.placed
        for t in [saved.contents.tensors[n]]
    ]
    ours = [
        _Entry(name, source, live.word(name, family), live.contents.tensors[name].shape)
        for name in live.placed or live.slots
        for recipe in [plan.recipes.get(live.notes[name].variable or "")]
        for source in (recipe.sources if recipe else [None])
    ]
    words = {entry.word for entry in ours}

    def fits(one: _Entry, other: _Entry) -> bool:
        if one.word not in (None, other.word) and one.word in words:
            return False
        return (
            one.weight == other.weight if one.weight and other.weight else one.shape == other.shape
        )

    def paired(
        left: Iterable[_Entry], right: Iterable[_Entry], run_of: Callable[[_Entry], Hashable]
    ) -> dict[Key, str]:
        runs: dict[Hashable, tuple[list[_Entry], list[_Entry]]] = {}
        for side, entries in enumerate((left, right)):
            for entry in filter(run_of, entries):
                runs.setdefault(run_of(entry), ([], []))[side].append(entry)
        return {
            key_of(other.name, other.weight, other.word): one.name
            for ones, others in runs.values()
            if len(ones) == len(others) and all(map(fits, ones, others))
            for one, other in zip(ones, others, strict=True)
        }

    # The order within one kind of slot is the same in any generation, and the whole order in one.
    found = paired(theirs, ours, lambda entry: entry.word)
    found |= paired(theirs, ours, lambda _: True) or paired(theirs, ours, lambda e: bool(e.shape))
    if family and not family.counts_steps and not saved.words:
        # A weight's unnamed slots are in the family's order.
        used = {(e.weight, e.word): e for e in ours if not live.is_idle(e.name)}
        in_order = (e for word in family.slots for e in used.values() if e.word == word)
        found |= paired((e for e in theirs if not e.word), in_order, lambda entry: entry.weight)
    return found


def in_trained_order(plan: Plan, saved: Optimizer) -> Optimizer:
    """The optimizer, with the slots that it only lists tied to weights, if all then agree."""
    order, tensors = plan.trained_order, saved.contents.tensors
    runs: dict[str | None, list[str]] = {}
    for name in saved.placed:
        if saved.notes[name].role == "slot" and saved.notes[name].slot != "placeholder":
            runs.setdefault(saved.notes[name].slot, []).append(name)
    if not order or any(len(run) % len(order) for run in runs.values()):
        return saved
    ties = {name: weight for run in runs.values() for name, weight in zip(run, cycle(order))}
    if any(
        tensors[name].shape != tensors[weight].shape
        or saved.notes[name].variable not in (None, weight)
        for name, weight in ties.items()
    ):
        return saved
    tied = {name: saved.notes[name]._replace(variable=weight) for name, weight in ties.items()}
    return replace(saved, notes={**saved.notes, **tied})


def numbers(saved: Optimizer) -> dict[str, tuple[str, ...]]:
    """For each tensor that is known by its parameter's number, its group and that number."""
    addresses = {name: address_of(note) for name, note in saved.notes.items()}
    return {name: each.path for name, each in addresses.items() if each.scheme == PARAMETER}


def with_weights(plan: Plan, saved: Optimizer) -> Optimizer:
    """The optimizer, with each numbered parameter tied to the live optimizer's of that number."""
    places = numbers(saved)
    if not places and (saved.notes or not saved.parameters):
        return saved
    every = [live for live in plan.target.described_optimizers() if live.parameters]
    fitting = {live: t for live in every if (t := _ties(plan, saved, places, live)) is not None}
    if len(fitting) > 1:  # go by the name in a dict of optimizers, or by the place in a list
        last = (saved.name or "").rpartition("/")[2]
        meant = [o for i, o in enumerate(every) if o.name in (saved.name, last) or str(i) == last]
        fitting = {live: ties for live, ties in fitting.items() if live in meant}
    if len(fitting) == 1:
        [(live, ties)] = fitting.items()
        notes = {name: note._replace(variable=ties.get(name)) for name, note in saved.notes.items()}
        return replace(saved, notes=notes, kind=live.kind if could_be(saved, live) else saved.kind)
    if any(not saved.notes[name].variable for name in places):
        plan.hints.append(
            f"It does not say which weights {saved.name!r} trained. Restore it into a "
            f"{saved.convention.maker} optimizer with the same groups of parameters, in the same "
            "order. A capture of that one then fits any framework."
        )
    return saved


def _ties(
    plan: Plan, saved: Optimizer, places: dict[str, tuple[str, ...]], live: Optimizer
) -> dict[str, str] | None:
    """The source's weight for each numbered tensor. None if the orders can't be the same."""
    if saved.parameters and [*map(len, saved.parameters)] != [*map(len, live.parameters)]:
        return None
    tensors, stored = saved.contents.tensors, plan.source.stored_name
    weights: dict[tuple[str, ...], str | None] = {
        (str(g), str(n)): w for g, ws in enumerate(live.parameters) for n, w in enumerate(ws)
    }
    origins = {w: plan.recipes[w].sources[0] for w in weights.values() if w and w in plan.recipes}
    if not weights.keys() >= set(places.values()):
        return None
    ties = {n: origins[w] for n, place in places.items() if (w := weights[place] or "") in origins}
    slots = (name for name in saved.slots if name in ties)
    if (places and not ties) or any(tensors[n].shape != tensors[ties[n]].shape for n in slots):
        return None
    models = [{stored(w).rpartition("/")[0] for w in ws} for ws in (saved.weights, ties.values())]
    if not models[0] <= models[1]:  # it trained another of the file's models
        return None
    # The reader assumed that each group is in the model's order. The live optimizer knows better
    # only if its model has the same names as the saved one.
    if all(saved.notes[name].variable in (None, weight) for name, weight in ties.items()) or all(
        WRAPPER.sub("", stored(old).rpartition("/")[2]).endswith(WRAPPER.sub("", new))
        for new, old in origins.items()
    ):
        return ties
    if not (plan.options.reset_optimizer or saved.weights.keys().isdisjoint(ties.values())):
        plan.object(
            f"{plan.source.origin} numbers the parameters of {saved.name!r}, and the live "
            "optimizer has them in another order",
            "Restore it into the model that saved it, and use a capture of that. Or pass "
            "strict=False, if the saved optimizer had them in its model's order.",
            "They are taken to be in the saved model's order.",
        )
    return None

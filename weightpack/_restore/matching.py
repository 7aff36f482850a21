"""Pairs the target's layers with the source's by a rename, by structure and by name.

Variables are paired with tensors first, since a rename or a structure may split a layer. Each
layer then takes the tensors of its variables, and whatever else the source has beside those.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from weightpack._core.errors import UsageError, some
from weightpack._dialects import following
from weightpack._dialects.following.places import Doubt, Places
from weightpack._dialects.paths import last
from weightpack._dialects.source import Source
from weightpack._dialects.spellings import Spellings
from weightpack._model.layers import HALVES, Layer, Pair
from weightpack._restore import by_name
from weightpack._restore.plan import Objection
from weightpack._restore.target import Target


class Matching(NamedTuple):
    pairs: list[Pair]
    tensors: Mapping[str, str]
    """From variable to tensor, where the two were paired by themselves."""
    places: Places
    """All that following the structure found."""
    went_by_structure: bool
    doubts: list[Objection]


def match(source: Source, target: Target, use_structure: bool) -> Matching:
    live = target.contents
    own = [n for n in live.tensors if live.note(n).role == "weight" or n in target.aliases]
    named = by_name.pair(source, {name: target.aliases.get(name, []) for name in own})
    places = Places(source.contents, live)
    if use_structure and target.structure is not None:
        places = following.follow(source.contents, live, target.structure)
    if places.beside or any(live.note(name).role == "weight" for name, _ in places.pairs):
        found = _with_structure(source, target, places, named)
    else:
        found = Matching([], dict(reversed(places.pairs)) | named, places, False, [])
    return found._replace(pairs=list(_layers(source, target, found)))


def _with_structure(
    source: Source, target: Target, places: Places, named: dict[str, str]
) -> Matching:
    """A rename wins over the structure, and the structure over a name that a counter made."""
    renamed = {ours: theirs for ours, theirs in named.items() if theirs in source.chosen}
    by_hand = {ours: theirs for ours, theirs in named.items() if ours in target.hand_named}
    taken, claimed = set(renamed.values()), set(by_hand.values())
    # Where one side has a layer more, names settle what the order can't.
    doubted = {name for doubt in places.doubts for name in doubt.variables}
    places.pairs = [
        (ours, theirs)
        for ours, theirs in places.pairs
        if ours not in renamed and theirs not in taken
        if ours not in doubted or not (ours in by_hand or theirs in claimed)
    ]
    placed = dict(reversed(places.pairs))
    for ours, theirs in placed.items():
        is_contradicted = by_hand.get(ours) != theirs and (ours in by_hand or theirs in claimed)
        if is_contradicted and following.is_counted(source.contents.note(theirs)):
            raise UsageError(
                f"{source.origin}: by the order of the layers, {ours!r} would get "
                f"{source.called(theirs)}, but the layers' names say otherwise. "
                'Pass match="name" to go by names, or rename= to pair the layers yourself.'
            )
    taken = set(placed.values())
    rest = {
        ours: theirs
        for ours, theirs in named.items()
        if theirs not in taken and (ours in by_hand or not source.contents.note(theirs).address)
    }
    by_order = {*placed, *places.beside} - by_hand.keys() - renamed.keys()
    causes = [_described(source, d) for d in places.doubts if by_order.intersection(d.variables)]
    if moved := [name for name in places.out_of_order if name in by_order]:
        causes.append(
            f"{source.origin} has its classes of layers in another order than the target. Taken "
            f"class by class, {some(moved, 2)} may get another layer's values"
        )
    way_out, outcome = "Pair the layers yourself with rename=.", "Check that they did not."
    doubts = [Objection(cause, way_out, outcome) for cause in causes]
    return Matching([], rest | placed | renamed, places, True, doubts)


def _described(source: Source, doubt: Doubt) -> str:
    theirs, ours = doubt.counts
    spare = source.called(doubt.spare) if theirs > ours else repr(doubt.spare)
    return (
        f"{source.origin} has {'more' if theirs > ours else 'fewer'} layers than the target "
        f"({theirs} against {ours} in one list), and nothing says that the odd one is the last, "
        f"with {spare}. Taken in order, {some(doubt.variables, 2)} may get another layer's values"
    )


def _layers(source: Source, target: Target, found: Matching) -> Iterator[Pair]:
    """A tensor that is already paired with a variable goes by the variable's word."""
    spellings, taken = Spellings(source), set(found.tensors.values())

    def by_path(ours: Layer) -> Iterator[Layer]:
        # Where the structure fits, a name such as `dense_2` is too weak to go against it.
        is_weak = found.went_by_structure and ours.first not in target.hand_named
        for theirs in spellings.layers_for(ours, target.aliases.get(ours.first, ())):
            names = theirs.parts.values()
            has_place = any(source.contents.note(name).address for name in names)
            if not (is_weak and has_place and source.chosen.isdisjoint(names)):
                yield theirs

    for ours in target.layers:
        parts = {w: found.tensors[name] for w, name in ours.parts.items() if name in found.tensors}
        thirds = {word: third for word, third in ours.thirds.items() if word in parts}
        whole = (name for word, name in parts.items() if word not in thirds)
        clue = next(filter(None, (*whole, *map(found.places.beside.get, ours.parts.values()))), "")
        held = None if clue in source.chosen else source.layer_of.get(clue)
        if held := _same_half(source, held, ours) if held else next(by_path(ours), None):
            rest = {w: n for w, n in held.parts.items() if n not in taken and w not in parts}
            thirds |= {word: third for word, third in held.thirds.items() if word in rest}
            parts |= rest
        if parts:
            theirs = source.layer_with(parts, thirds)
            if not source.chosen.isdisjoint(parts.values()):
                yield Pair(theirs, ours, "rename")
            else:
                yield Pair(theirs, ours, "structure" if found.went_by_structure else "name")


def _same_half(source: Source, held: Layer, ours: Layer) -> Layer:
    """The half of a saved separable convolution that corresponds to `ours`, or else `held`."""
    if (last(held.path), last(ours.path)) != HALVES or "pointwise_kernel" not in ours.parts:
        return held
    return source.layers_by_path.get(held.path.removesuffix(HALVES[0]) + HALVES[1], held)

"""Decides which tensor each variable gets: by the caller's rename, by structure, or by name."""

from dataclasses import dataclass, field

from weightpack._core.addresses import address_of
from weightpack._core.errors import UsageError, some
from weightpack._dialects.keras import config
from weightpack._dialects.structure import Structure
from weightpack._restore import by_keras_files, by_name, by_objects
from weightpack._restore.places import Branch, Doubt, Places
from weightpack._restore.source import Source
from weightpack._restore.target import Target


@dataclass
class Pairing:
    places: Places
    pairs: dict[str, str]
    """From variable to tensor, for all but the optimizers' own."""
    went_by_structure: bool = False
    doubts: list[str] = field(default_factory=list)


def pair(source: Source, target: Target, use_structure: bool) -> Pairing:
    live = target.contents
    own = [n for n in live.tensors if live.note(n).role == "weight" or n in target.aliases]
    named = by_name.pair(source, {name: target.aliases.get(name, []) for name in own})
    places = Places(source.contents, live)
    if use_structure and target.structure is not None:
        places = _locate(places, target.structure)
    placed = dict(reversed(places.pairs))
    if not places.beside and not any(live.note(name).role == "weight" for name in placed):
        return Pairing(places, placed | named)
    explicit = {ours: theirs for ours, theirs in named.items() if theirs in source.chosen}
    taken = set(explicit.values())
    places.pairs = [(o, t) for o, t in places.pairs if o not in explicit and t not in taken]
    sure = {ours: theirs for ours, theirs in named.items() if ours in target.hand_named}
    # Where one side has a layer more, names settle what the order can't.
    doubted, claimed = (
        {name for doubt in places.doubts for name in doubt.variables},
        set(sure.values()),
    )
    places.pairs = [
        (o, t) for o, t in places.pairs if o not in doubted or not (o in sure or t in claimed)
    ]
    placed = dict(reversed(places.pairs))
    _refuse_contradiction(source, placed, sure)
    taken = set(placed.values())
    rest = {
        ours: theirs
        for ours, theirs in named.items()
        if theirs not in taken and (ours in sure or not source.contents.note(theirs).address)
    }
    guessed = {o for o in (*placed, *places.beside) if o not in sure and o not in explicit}
    doubts = [_described(source, d) for d in places.doubts if guessed.intersection(d.variables)]
    model = target.structure and target.structure.model
    moved = by_keras_files.out_of_order(places, model) if model else []
    if moved := [name for name in moved if name in guessed]:
        doubts.append(
            f"{source.origin} has its classes of layers in another order than the target. Taken "
            f"class by class, {some(moved, 2)} may get another layer's values"
        )
    return Pairing(places, rest | placed | explicit, went_by_structure=True, doubts=doubts)


def _locate(places: Places, structure: Structure) -> Places:
    places = by_objects.locate(places, structure.graph)
    if structure.model is None:
        return places
    by_attribute = len(places.pairs)
    by_keras_files.in_lists(places, structure.model)
    by_keras_files.in_store(places, structure.model)
    # A Keras 3 checkpoint may reach a list of layers only through its optimizer.
    trained = Branch.of(places.source, "trained").numbered()
    placed = dict(places.pairs)
    spare = [name for name in structure.trainable if name not in placed]
    if len(spare) == len(trained):
        places.pairs += zip(spare, (leaf.tensors[0] for leaf in trained.values()), strict=True)
    version = str(config.dig(places.source.metadata, "keras", "version"))
    if structure.is_keras3 != (version.startswith("3") or bool(trained)):
        _refuse_unsorted_dicts(places, structure, {ours for ours, _ in places.pairs[by_attribute:]})
    return places


def _refuse_unsorted_dicts(places: Places, structure: Structure, counted: set[str]) -> None:
    """Raises if layers in a dict were paired by an order that may differ between the sides.

    Keras 2 counts the layers in a dict by their keys, and Keras 3 in the order of insertion.
    """
    for layers in structure.unsorted_dicts:
        if any(counted.intersection(layer.variables) for layer in layers.values()):
            raise UsageError(
                f"{places.source.origin} is from another generation of Keras, which orders the "
                f'dict of layers {some(layers)} differently. Pass match="name" if the layers have '
                "names. Or load it in its own Keras, and restore from a capture of that."
            )


def _refuse_contradiction(source: Source, placed: dict[str, str], sure: dict[str, str]) -> None:
    """Raises if the order of the layers pairs a variable otherwise than a user's name does."""
    claimed = set(sure.values())
    for ours, theirs in placed.items():
        scheme, path = address_of(source.contents.note(theirs))
        is_counted = scheme != "object" or any(e.startswith("#") or e == "variables" for e in path)
        if is_counted and sure.get(ours) != theirs and (ours in sure or theirs in claimed):
            raise UsageError(
                f"{source.origin}: by the order of the layers, {ours!r} would get "
                f"{source.called(theirs)}, but the layers' names say otherwise. "
                'Pass match="name" to go by names, or rename= to pair the layers yourself.'
            )


def _described(source: Source, doubt: Doubt) -> str:
    theirs, ours = doubt.counts
    spare = source.called(doubt.spare) if theirs > ours else repr(doubt.spare)
    return (
        f"{source.origin} has {'more' if theirs > ours else 'fewer'} layers than the target "
        f"({theirs} against {ours} in one list), and nothing says that the odd one is the last, "
        f"with {spare}. Taken in order, {some(doubt.variables, 2)} may get another layer's values"
    )

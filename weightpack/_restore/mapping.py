"""Which layer went where, as plain data that `rename=` takes, and folded for a reader."""

import re
from collections.abc import Mapping

from weightpack._dialects.paths import split_path, without_last
from weightpack._dialects.source import Source
from weightpack._model.kinds import PART_WORDS
from weightpack._model.layers import Pair
from weightpack._model.values import ABSENT, Value
from weightpack._restore.axes import Filling
from weightpack._restore.plan import Plan

_NUMBER = re.compile(r"(\d+)")


def record(plan: Plan, fillings: list[Filling]) -> None:
    """Put in the report where each layer that is loaded came from."""
    pairs = [each.pair for each in fillings if each.pair.evidence == "inference"]
    by_inference = {name for pair in pairs for name in pair.ours.parts.values()}
    inferred: dict[str, str] = {}
    for filling in fillings:
        theirs, ours, evidence = filling.pair
        own = (n for n in ours.parts.values() if evidence == "inference" or n not in by_inference)
        loaded = {source for name in own for source in plan.recipes.get(name, ABSENT).sources}
        if words := {word: word for word, name in theirs.parts.items() if name in loaded}:
            pair = filling.pair._replace(theirs=theirs.narrowed(words))
            found = entries(plan.source, pair, plan.recipes, is_turned=bool(filling.turned))
            plan.report.mapping |= found
            inferred |= found if evidence == "inference" else {}
    plan.report._inferred = _folded(inferred)


def entries(
    source: Source, pair: Pair, recipes: Mapping[str, Value] = {}, is_turned: bool = False
) -> dict[str, str]:
    """One for the layer, or where that would not lead to the same result, one for each tensor."""
    theirs, ours, _ = pair
    names = {word: source.known_as(name) for word, name in theirs.parts.items()}
    first, is_cell = next(iter(names.values())), source.may_be_cell(theirs.first)
    scope = _scope(ours.first, ours.path, is_cell=ours.layout != "torch")
    if theirs.thirds:  # only all three projections can move
        return {without_last(first): scope.rpartition("/")[0] or without_last(ours.first)}
    is_plain, split = scope and not is_turned, [split_path(n, is_cell) for n in names.values()]
    scopes, has_own_words = {path for path, _ in split}, [word for _, word in split] == list(names)
    # Variables with names of their own, such as `cls_token`, may each go somewhere else.
    saved = source.layer_of.get(theirs.first, theirs)
    is_whole = ours.kind is not None or {*saved.parts.values()} == {*theirs.parts.values()}
    if is_plain and len(scopes) == 1 and has_own_words and is_whole:
        if old := _scope(first, scopes.pop(), is_cell):
            return {old: scope}
    elif is_plain and len(ours.parts) == 1 and ours.kind in ("dense", "embedding"):
        return {first: ours.first if split[0][1] in PART_WORDS else scope}
    variables = {word: name for word, name in ours.parts.items() if word not in ours.thirds}
    if len(names) == len(variables) == 1:
        return {first: ours.first}
    made = ((recipes.get(name, ABSENT).sources, name) for name in variables.values())
    made_from = {sources[0]: name for sources, name in made if len(sources) == 1}
    return {
        name: variables.get(w) or made_from.get(theirs.parts[w]) or f"{scope}/{w}".lstrip("/")
        for w, name in names.items()
    }


def _scope(name: str, path: str, is_cell: bool) -> str:
    """The layer's path as its framework spells it, where it has a path of its own there."""
    written = without_last(name)
    is_own = path in (written.replace(".", "/"), split_path(f"{written}/kernel", is_cell)[0])
    return written if is_own else path


def _folded(mapping: Mapping[str, str]) -> list[tuple[str, int]]:
    """Such as ("layer_N -> layer.N", 12)."""
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for theirs, ours in mapping.items():
        pieces = _NUMBER.split(f"{theirs} -> {ours}")
        groups.setdefault(tuple(pieces[::2]), []).append(pieces)
    return [
        ("".join(c[0] if len(set(c)) == 1 else "N" for c in zip(*rows, strict=True)), len(rows))
        for rows in groups.values()
    ]

"""Which layer went where, as plain data that `rename=` takes, and folded for a reader."""

import re
from collections.abc import Mapping

from weightpack._model.kinds import PART_WORDS
from weightpack._model.kinds.attention import Third
from weightpack._model.layers import split_path
from weightpack._model.values import ABSENT
from weightpack._restore.layer_values import LayerMatch
from weightpack._restore.plan import Plan
from weightpack.names import strip_suffix

_NUMBER = re.compile(r"(\d+)")


def record(plan: Plan, matches: list[LayerMatch]) -> None:
    """Put in the report where each layer that is loaded came from."""
    by_inference = {name for m in matches if m.is_inferred for name in m.layer.parts.values()}
    inferred: dict[str, str] = {}
    for match in matches:
        own = (n for n in match.layer.parts.values() if match.is_inferred or n not in by_inference)
        loaded = {source for name in own for source in plan.recipes.get(name, ABSENT).sources}
        if tensors := {word: name for word, name in match.tensors.items() if name in loaded}:
            found = entries(plan, match._replace(tensors=tensors))
            plan.report.mapping |= found
            inferred |= found if match.is_inferred else {}
    plan.report._inferred, plan.report._turned = _folded(inferred), sorted(plan.turned)


def entries(plan: Plan, match: LayerMatch) -> dict[str, str]:
    """One for the layer, or where that would not lead to the same result, one for each tensor."""
    layer, tensors = match.layer, match.tensors
    names = {word: _called(plan, name) for word, name in tensors.items()}
    variable = next(iter(layer.parts.values()))
    first, ours = next(iter(names.values())), _scope(variable, layer.path)
    if any(isinstance(name, Third) for name in tensors.values()):  # only all three can move
        return {_parent(first): ours.rpartition("/")[0] or _parent(variable)}
    is_plain = plan.turned.isdisjoint(layer.parts.values()) and ours
    scopes = {split_path(name)[0] for name in names.values()}
    has_own_words = all(split_path(name)[1] == word for word, name in names.items())
    if is_plain and len(scopes) == 1 and has_own_words and _has_whole_layer(plan, match):
        if theirs := _scope(first, scopes.pop()):
            return {theirs: ours}
    elif is_plain and len(layer.parts) == 1 and layer.kind in ("dense", "embedding"):
        return {first: ours} if split_path(first)[1] not in PART_WORDS else {first: variable}
    by_word = {word: name for word, name in layer.parts.items() if not isinstance(name, Third)}
    if len(names) == len(by_word) == 1:
        return {first: variable}
    made_from = {
        recipe.sources[0]: name
        for name in by_word.values()
        if (recipe := plan.recipes.get(name)) and len(recipe.sources) == 1
    }
    return {
        name: by_word.get(word) or made_from.get(tensors[word]) or f"{ours}/{word}".lstrip("/")
        for word, name in names.items()
    }


def _called(plan: Plan, tensor: str) -> str:
    """By the model's own name for it, if no other layer has that."""
    source, stored = plan.source, plan.source.stored_name(tensor)
    label = source.stored.note(stored).label
    is_telling = label and tensor not in source.made_up and label not in source.repeated_labels
    return label if label and is_telling else strip_suffix(stored)


def _has_whole_layer(plan: Plan, match: LayerMatch) -> bool:
    """Variables with names of their own, such as `cls_token`, may each go somewhere else."""
    whole = plan.source.layer_of[next(iter(match.tensors.values()))]
    return match.layer.kind is not None or set(whole.parts.values()) == set(match.tensors.values())


def _parent(name: str) -> str:
    return re.sub(r"[./]?[^./]*$", "", name, count=1)


def _scope(name: str, path: str) -> str:
    """The layer's path as its framework spells it, where it has a path of its own there."""
    return _parent(name) if split_path(f"{_parent(name)}/kernel")[0] == path else path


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

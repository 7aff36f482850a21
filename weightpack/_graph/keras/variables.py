"""Finds each layer's tensors, by the addresses and labels in their notes.

Keras loads by position, since a model that is built twice has other counters in its names. So do
we, and names decide only where positions can't.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents
from weightpack._dialects.keras import counters
from weightpack._dialects.keras.layers import OWN_STATE
from weightpack._graph.keras.configs import Layer
from weightpack.names import strip_suffix

_KERAS1_WORD = re.compile(r"(.+?)_([WUb](?:_[ifcozrh])?|gamma|beta|running_\w+?|alphas)(?:_\d+)?")
_WORDS = {
    "W": "kernel", "U": "recurrent_kernel", "b": "bias", "alphas": "alpha",
    "running_mean": "moving_mean", "running_std": "moving_variance",
    "adapt_mean": "mean", "adapt_variance": "variance",
    "depthwise_kernel": "kernel", "embeddings": "kernel",
}  # fmt: skip
"""Words that mean the same within one layer."""


class Saved(NamedTuple):
    name: str
    scheme: str
    steps: tuple[str, ...]
    """What is left of its address, down to the object that holds it."""
    scopes: tuple[str, ...]
    """Its label, without the word."""
    word: str
    position: int
    """Its place in its layer's list, or -1."""

    @property
    def holders(self) -> tuple[str, ...]:
        """What the objects around it are called, the innermost last."""
        return self.steps if self.scheme in ("store", "object") else self.scopes


def with_words(saved: Sequence[Saved], words: Sequence[str]) -> dict[str, Saved]:
    """Which tensor is which of a layer's variables. `words` are in the order of their creation."""
    if all(each.scheme == "store" and each.position >= 0 for each in saved):
        by_position = {each.position: each for each in saved}  # their words are only our guesses
        return {word: by_position[at] for at, word in enumerate(words) if at in by_position}
    wanted = {_WORDS.get(word, word): word for word in words}
    theirs = [_WORDS.get(each.word, each.word) for each in saved]
    if len(saved) == len(words) and wanted.keys().isdisjoint(theirs):
        is_unnamed = all(each.word in ("param", "Variable", "variable") for each in saved)
        return dict(zip(words, saved, strict=True)) if is_unnamed or len(words) == 1 else {}
    counts = Counter(theirs)
    pairs = zip(theirs, saved, strict=True)
    return {wanted[word]: each for word, each in pairs if word in wanted and counts[word] == 1}


def of_each_layer(
    model: Layer, contents: Contents, has_variables: Callable[[Layer], bool | None]
) -> dict[Layer, list[Saved]]:
    """`has_variables` answers for a layer that holds no others, with None if it can't tell."""
    saved = [each for name in contents.named("weight") if (each := _saved(name, contents))]
    for scheme in ("listed", "store", "object"):
        if placed := [each for each in saved if each.scheme == scheme]:
            saved = _below_root(placed) if scheme == "object" else placed
            break
    # Only a legacy file stores a layer again for each model that holds it.
    copies = [] if saved and saved[0].scheme == "listed" else _copies(model)
    finder = _Finder(has_variables, {layer for alike in copies for layer in alike})
    finder.share_out(model, sorted(saved, key=lambda each: each.position))
    for alike in copies:
        if len(stored := [finder.found[x] for x in alike if x in finder.found]) == 1:
            finder.found |= dict.fromkeys(alike, stored[0])
    return finder.found


def _saved(name: str, contents: Contents) -> Saved | None:
    note = contents.note(name)
    address = address_of(note)
    *scopes, word = (note.label or strip_suffix(name)).split("/")
    if address.scheme == "object" and address.path and address.number < 0:
        word = address.path[-1].lstrip("_")
    elif old := _KERAS1_WORD.fullmatch(word):
        scopes, word = [*scopes, old[1]], old[2]
    if word == OWN_STATE or any(step.endswith("seed_generator") for step in address.path[-2:-1]):
        return None
    steps = address.path[:-1]
    return Saved(name, address.scheme, steps, tuple(scopes), counters.stem(word), address.number)


def _below_root(saved: list[Saved]) -> list[Saved]:
    """Leaves out the attributes that lead to the model, as in `Checkpoint(model=model)`."""
    roots: dict[tuple[str, ...], list[Saved]] = {}
    for each in saved:
        at = next((at for at, step in enumerate(each.steps) if step.startswith("#")), None)
        if at is not None:
            roots.setdefault(each.steps[:at], []).append(each._replace(steps=each.steps[at:]))
    return next(iter(roots.values())) if len(roots) == 1 else roots.get((), [])


def _within(layer: Layer) -> Iterator[Layer]:
    for inner in layer.layers:
        yield inner
        yield from _within(inner)


def _copies(model: Layer) -> list[list[Layer]]:
    """Layers with one name and the same settings, which is all that shows that they are one."""
    alike: dict[object, list[Layer]] = {}
    for layer in _within(model):
        plain = {key: value for key, value in layer.config.items() if not isinstance(value, dict)}
        if not layer.layers:
            alike.setdefault((layer.class_name, layer.name, repr(plain)), []).append(layer)
    return [layers for layers in alike.values() if len(layers) > 1]


class _Finder:
    def __init__(self, has_variables: Callable[[Layer], bool | None], shared: set[Layer]) -> None:
        self.found: dict[Layer, list[Saved]] = {}

        @cache
        def holds(layer: Layer, counts_shared: bool) -> bool | None:
            if layer in shared and not counts_shared:
                return False
            answers = {holds(inner, counts_shared) for inner in layer.layers}
            if not answers:
                return has_variables(layer)
            return True if True in answers else None if None in answers else False

        self._holds = holds

    def share_out(self, layer: Layer, saved: list[Saved]) -> None:
        if not saved:
            return
        if not layer.layers:
            self.found[layer] = saved
        elif not layer.is_model:
            inside = [each._replace(steps=each.steps[1:]) for each in saved]
            self.share_out(layer.layers[0], inside)
        elif not any(each.steps for each in saved):
            self._by_labels(layer, saved)
        else:
            by_class: dict[str, list[Layer]] = {}
            for inner in layer.layers:
                kind = counters.snake_case(inner.class_name.rpartition(">")[2])
                by_class.setdefault(kind if saved[0].scheme == "store" else "", []).append(inner)
            for kind, groups in _groups(saved).items():
                for inner, group in self._paired(by_class.get(kind, []), groups):
                    self.share_out(inner, group)

    def _paired(
        self, layers: list[Layer], groups: list[list[Saved]]
    ) -> list[tuple[Layer, list[Saved]]]:
        """Pairs layers with the groups of a file, which has none for a layer without variables."""
        names = {layer.name for layer in layers}
        owners = [next((s for s in group[0].scopes if s in names), "") for group in groups]
        named = dict(zip(owners, groups, strict=True))
        for counts_shared in (True, False):
            possible = [each for each in layers if self._holds(each, counts_shared) is not False]
            likely = [x for x in possible if self._holds(x, counts_shared) or x.name in named]
            for chosen in (likely, possible):
                if len(chosen) == len(groups):
                    return list(zip(chosen, groups, strict=True))
        if "" in named or len(named) < len(groups):
            return []
        return [(layer, named[layer.name]) for layer in layers if layer.name in named]

    def _by_labels(self, model: Layer, saved: list[Saved]) -> None:
        """A legacy file lists a nested model's weights as one layer's, the frozen ones last."""

        @cache
        def by_name(layer: Layer) -> dict[str, list[Layer]]:
            found: dict[str, list[Layer]] = {}
            for inner in _within(layer):  # a label may omit the models around its layer
                found.setdefault(inner.name, []).append(inner)
            return found | {inner.name: [inner] for inner in layer.layers}

        def owner(each: Saved, renamed: Callable[[str], str | None]) -> Layer:
            layer = model
            for scope in each.scopes:
                if len(found := by_name(layer).get(renamed(scope) or scope, [])) == 1:
                    layer = found[0]
            while layer.layers and not layer.is_model:
                layer = layer.layers[0]
            return layer

        names = {x.name for x in _within(model) if self._holds(x, True) is not False}
        recounted = _recounted({scope for each in saved for scope in each.scopes}, names)
        # In a graph, TensorFlow adds a counter to a scope that it has seen before.
        for renamed in (str, recounted.get, counters.stem):
            owners = [owner(each, renamed) for each in saved]
            if not any(layer.layers for layer in owners):
                for layer, each in zip(owners, saved, strict=True):
                    self.found.setdefault(layer, []).append(each)
                return


def _groups(saved: list[Saved]) -> dict[str, list[list[Saved]]]:
    """The tensors of each of a model's layers, in order. A store has one order for each class."""
    groups: dict[tuple[str, int], list[Saved]] = {}
    for each in saved:
        match each.scheme, each.steps:
            case "store", (holder, group, *rest) if holder in counters.LAYER_LISTS:
                key = counters.order(f"{group}/")[0]
            case "listed" | "object", (step, *rest) if re.fullmatch(r"#?[0-9]{1,9}", step):
                key = "", int(step.lstrip("#"))
            case _:
                continue
        groups.setdefault(key, []).append(each._replace(steps=tuple(rest)))
    by_class: dict[str, list[list[Saved]]] = {}
    for key in sorted(groups):
        by_class.setdefault(key[0], []).append(groups[key])
    return by_class


def _recounted(theirs: set[str], ours: set[str]) -> dict[str, str]:
    """Pairs names that differ only in where Keras's counters began."""
    by_stem: dict[str, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((theirs, ours)):
        for name in sorted(names, key=lambda name: counters.order(f"{name}/")):
            by_stem.setdefault(counters.stem(name), ([], []))[side].append(name)
    return {
        a: b for x, y in by_stem.values() if len(x) == len(y) for a, b in zip(x, y, strict=True)
    }

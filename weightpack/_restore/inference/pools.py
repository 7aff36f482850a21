"""Layers that could be one another's, and the evidence that tells them apart.

Each kind of evidence cuts a pool into smaller ones, or says nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from weightpack._dialects.outlines import Place
from weightpack._dialects.words import Name, telling
from weightpack._model.layers import Layer


@dataclass(eq=False)
class Candidate:
    """A layer of either side."""

    layer: Layer
    keys: frozenset[object]
    """One for each of its tensors."""
    name: Name
    form: Hashable
    """Equal for layers of the same kind, settings and shapes."""
    size: int
    """The element count of its kernels, which no conversion changes."""
    is_norm: bool
    place: Place | None = None
    is_counted: bool = False
    """Its number only tells in which order the layers were defined."""
    words: frozenset[str] = frozenset()
    """Those of its name, spelled alike on both sides."""


class Pool(NamedTuple):
    theirs: list[Candidate]
    ours: list[Candidate]


Links = dict[Candidate, Candidate]
"""From ours to theirs."""
Key = Callable[[Candidate], Hashable]
T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def sortable(candidate: Candidate) -> tuple[tuple[bool, int | str], ...]:
    return tuple((isinstance(step, str), step) for step in candidate.place or ())


def runs_before(a: Candidate, b: Candidate) -> bool:
    """False also where their places don't tell."""
    steps = zip(a.place or (), b.place or (), strict=False)
    first, second = next((pair for pair in steps if pair[0] != pair[1]), ("", ""))
    return isinstance(first, int) and isinstance(second, int) and first < second


def in_running_order(side: list[Candidate]) -> list[Candidate]:
    """Empty if that order is not known."""
    in_order = sorted(side, key=sortable)
    return in_order if all(runs_before(a, b) for a, b in pairwise(in_order)) else []


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_words(pool: Pool) -> list[Pool]:
    """Groups whose names have the same telling words, or clearly the most alike."""
    theirs, ours = map(_dividing, pool)
    dividing = frozenset(theirs.keys() & ours.keys())
    equally_common = frozenset(word for word in dividing if theirs[word] == ours[word])
    for words in dict.fromkeys((dividing, equally_common)):
        if parts := _by_telling_words(pool, telling(words)):
            return parts

    def key(each: Candidate) -> Hashable:
        return each.words & dividing

    # Words such as `fc` and `dense` count only if they agree throughout.
    return by_keys(pool, key, key) if all(map(key, pool.ours)) else []


def _dividing(side: list[Candidate]) -> dict[str, int]:
    """How many layers have each word. Shared words don't count, unless only numbers differ."""
    counts = Counter(word for each in side for word in each.words)
    is_one_family = len({each.name.family for each in side}) == 1
    return {word: n for word, n in counts.items() if n < len(side) or is_one_family}


def _by_telling_words(pool: Pool, useful: frozenset[str]) -> list[Pool]:
    theirs, ours = (grouped(side, lambda each: each.words & useful) for side in pool)
    matches = [(words, words) for words in theirs if words and words in ours]
    if not matches:
        back = {words: _most_alike(words, theirs) for words in ours}
        best = ((words, _most_alike(words, ours)) for words in theirs)
        matches = [(a, b) for a, b in best if b is not None and back[b] == a]
    return _cut(pool, [Pool(theirs[a], ours[b]) for a, b in matches])


def _cut(pool: Pool, parts: list[Pool]) -> list[Pool]:
    """Those of the parts that have as many on each side, and the rest."""
    found = [part for part in parts if len(part.theirs) == len(part.ours)]
    taken = {each for part in found for side in part for each in side}
    rest = Pool(*([each for each in side if each not in taken] for side in pool))
    parts = [*found, rest] if any(rest) else found
    return parts if len(parts) > 1 else []


def _most_alike(words: frozenset[str], others: Iterable[frozenset[str]]) -> frozenset[str] | None:
    """A word that only one has counts against them, since another layer has it."""
    scores = {other: len(words & other) - len(words ^ other) for other in others if words & other}
    best = max(scores.values(), default=0)
    winners = [other for other, score in scores.items() if score == best]
    return winners[0] if len(winners) == 1 and best >= 0 else None


def by_keys(pool: Pool, their_key: Key, our_key: Key) -> list[Pool]:
    """Splits a pool by a key, but only if the groups have the same sizes on both sides."""
    theirs, ours = grouped(pool.theirs, their_key), grouped(pool.ours, our_key)
    sizes = [{key: len(group) for key, group in side.items()} for side in (theirs, ours)]
    is_alike = len(theirs) > 1 and sizes[0] == sizes[1]
    return [Pool(theirs[key], ours[key]) for key in theirs] if is_alike else []


class Neighbours:
    """Tells layers apart by the pairs that are known already."""

    def __init__(self, layers: Pool, pairs: Links, before: Mapping[Candidate, Candidate]) -> None:
        """`before` has the layer that runs before each of ours."""
        self._before = before
        self._theirs = _Relatives(layers.theirs, zip(pairs.values(), pairs, strict=True))
        self._ours = _Relatives(layers.ours, zip(pairs, pairs, strict=True))
        self._links = [_linked(pairs, key) for key in (_family, _place_in_block)]

    def divide(self, pool: Pool) -> list[Pool]:
        keys = list(self._links)
        # Each norm must have a layer to follow. One that has none could shift every match.
        if pool.ours[0].is_norm and all(
            len(self._theirs.of_norm(each)) == 1 for each in pool.theirs
        ):
            ways: list[Key] = [lambda each: frozenset([self._before.get(each)]), self._ours.of_norm]
            keys[:0] = [(self._theirs.of_norm, way) for way in ways]
        divisions = (by_keys(pool, *each) for each in keys)
        return next(filter(None, divisions), None) or self._by_scopes(pool)

    def _by_scopes(self, pool: Pool) -> list[Pool]:
        theirs = grouped(pool.theirs, self._theirs.scope_of)
        ours = grouped(pool.ours, self._ours.scope_of)
        return _cut(pool, [Pool(theirs[key], ours[key]) for key in theirs if key and key in ours])


def _linked(pairs: Links, kind_of: Key) -> tuple[Key, Key]:
    """Where the known layers of one kind all went to one other kind, the rest will too."""
    links = {(kind_of(theirs), kind_of(ours)) for ours, theirs in pairs.items()}
    counts = [Counter(link[side] for link in links) for side in (0, 1)]
    forward = {a: b for a, b in links if counts[0][a] == counts[1][b] == 1}
    linked = {b: b for b in forward.values()}
    return (lambda theirs: forward.get(kind_of(theirs))), (lambda ours: linked.get(kind_of(ours)))


def _family(candidate: Candidate) -> Hashable:
    return candidate.name.family


def _place_in_block(candidate: Candidate) -> Hashable:
    """The family, and all its numbers but the first, which tells the block."""
    return candidate.name.family, sum(candidate.name.numbers, ())[1:]


class _Relatives:
    """For a layer, the known pairs that are nearest to it in one side's tree of names."""

    def __init__(self, side: list[Candidate], known: Iterable[tuple[Candidate, Candidate]]) -> None:
        """`known` has each paired layer of this side, and the target's layer of that pair."""
        found: dict[Hashable, list[Candidate]] = {}
        self._siblings: dict[Hashable, Candidate] = {}
        for member, pair in known:
            siblings = [] if member.is_norm else _sibling_keys(member.name)
            self._siblings |= dict.fromkeys(siblings, member)
            for key in (*siblings, *_scopes(member.name), member.name.components):
                found.setdefault(key, []).append(pair)
        self._found = {key: frozenset(pairs) for key, pairs in found.items()}
        self._sizes = Counter(scope for each in side for scope in _scopes(each.name))

    def of_norm(self, norm: Candidate) -> frozenset[Candidate]:
        siblings = (key for key in _sibling_keys(norm.name) if key in self._siblings)
        keys = [key for key in siblings if _may_follow(norm, self._siblings[key])]
        return next(filter(None, map(self._found.get, (*keys, *_scopes(norm.name)))), frozenset())

    def scope_of(self, candidate: Candidate) -> Hashable:
        """Equal for two scopes that have the same known pairs, and as many layers in all."""
        scopes = (scope for scope in _scopes(candidate.name) if scope in self._found)
        return next(((self._found[scope], self._sizes[scope]) for scope in scopes), None)


def _may_follow(norm: Candidate, layer: Candidate) -> bool:
    """The same number is a coincidence if the layer runs later, or if their words conflict."""
    ours, theirs = (telling(frozenset(each.name.last.words)) for each in (norm, layer))
    return not runs_before(norm, layer) and (ours <= theirs or theirs <= ours)


def _sibling_keys(name: Name) -> list[Hashable]:
    """What `bn2` has in common with `conv2`."""
    scope, last = name.components[:-1], name.last
    return [(scope, last.values, telling(frozenset(last.words))), (scope, last.values, None)]


def _scopes(name: Name) -> list[Hashable]:
    """The innermost first, and not the root."""
    return [name.components[:depth] for depth in range(len(name.components) - 1, 0, -1)]

"""Layers that could be one another's, and the evidence that tells them apart.

Each kind of evidence cuts a pool into smaller ones, or says nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from weightpack._layouts.layers import Layer
from weightpack._restore.inference.names import Name, telling

Place = tuple[int | str, ...]
"""Steps down to a layer. A number is a position among things that run in that order."""


@dataclass(eq=False)
class Candidate:
    """A layer of either side."""

    layer: Layer
    keys: frozenset[object]
    """For its tensors."""
    name: Name
    form: Hashable
    """Equal for layers of the same kind, settings and shapes."""
    size: int
    """Of its matrices together, which no conversion changes."""
    is_norm: bool
    place: Place | None = None
    is_made_up: bool = False
    """Its number only tells in which order the layers were defined."""
    words: frozenset[str] = frozenset()
    """Those of its name, spelled alike on both sides."""


class Pool(NamedTuple):
    theirs: list[Candidate]
    ours: list[Candidate]


Pairs = dict[Candidate, Candidate]
"""From ours to theirs."""
Key = Callable[[Candidate], Hashable]
T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_words(pool: Pool) -> list[Pool]:
    """Groups whose names have the same telling words, or clearly the most alike."""
    dividing = _dividing(pool.theirs) & _dividing(pool.ours)
    return _by_words(pool, telling(dividing), True) or _by_words(pool, dividing, False)


def _dividing(side: list[Candidate]) -> frozenset[str]:
    """A word that all have tells nothing, unless there is only one to have it."""
    counts = Counter(word for each in side for word in each.words)
    is_one_family = len({each.name.family for each in side}) == 1
    return frozenset(w for w, count in counts.items() if count < len(side) or is_one_family)


def _by_words(pool: Pool, useful: frozenset[str], may_differ: bool) -> list[Pool]:
    theirs, ours = (grouped(side, lambda each: each.words & useful) for side in pool)
    matches = [(words, words) for words in theirs if words and words in ours]
    if not matches and may_differ:
        back = {words: _most_alike(words, theirs) for words in ours}
        best = ((words, _most_alike(words, ours)) for words in theirs)
        matches = [(a, b) for a, b in best if b is not None and back[b] == a]
    found = [Pool(theirs[a], ours[b]) for a, b in matches if len(theirs[a]) == len(ours[b])]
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
    """A coincidence would not divide both sides alike, so anything less is no evidence."""
    theirs, ours = grouped(pool.theirs, their_key), grouped(pool.ours, our_key)
    sizes = [{key: len(group) for key, group in side.items()} for side in (theirs, ours)]
    is_alike = len(theirs) > 1 and sizes[0] == sizes[1]
    return [Pool(theirs[key], ours[key]) for key in theirs] if is_alike else []


class Neighbours:
    """Tells layers apart by the pairs that are known already."""

    def __init__(self, pairs: Pairs, before: Mapping[Candidate, Candidate]) -> None:
        """`before` has the layer that runs before each of ours."""
        self._before = before
        self._theirs = _Relatives((theirs, ours) for ours, theirs in pairs.items())
        self._ours = _Relatives((ours, ours) for ours in pairs)
        links = {(theirs.name.family, ours.name.family) for ours, theirs in pairs.items()}
        counts = [Counter(link[side] for link in links) for side in (0, 1)]
        self._families = {a: b for a, b in links if counts[0][a] == counts[1][b] == 1}
        self._linked = set(self._families.values())

    def divide(self, pool: Pool) -> list[Pool]:
        keys: list[tuple[Key, Key]] = [
            (self._theirs.of, self._ours.of),
            (lambda each: self._families.get(each.name.family), self._linked_family),
        ]
        if pool.ours[0].is_norm:  # it follows the layer before it
            keys.insert(0, (self._theirs.of, lambda each: frozenset([self._before.get(each)])))
        return next(filter(None, (by_keys(pool, *each) for each in keys)), [])

    def _linked_family(self, ours: Candidate) -> Hashable:
        return ours.name.family if ours.name.family in self._linked else None


class _Relatives:
    """For a layer, the known pairs that are nearest to it in one side's tree of names."""

    def __init__(self, known: Iterable[tuple[Candidate, Candidate]]) -> None:
        found: dict[Hashable, list[Candidate]] = {}
        for member, pair in known:
            name = member.name
            siblings = [] if member.is_norm else _sibling_keys(name)
            for key in (*siblings, *_scopes(name), name.components):
                found.setdefault(key, []).append(pair)
        self._found = {key: frozenset(pairs) for key, pairs in found.items()}

    def of(self, candidate: Candidate) -> Hashable:
        siblings = _sibling_keys(candidate.name) if candidate.is_norm else []
        keys = (*siblings, *_scopes(candidate.name))
        return next((self._found[key] for key in keys if key in self._found), None)


def _sibling_keys(name: Name) -> list[Hashable]:
    """What `bn2` has in common with `conv2`."""
    scope, last = name.components[:-1], name.last
    return [(scope, last.values, telling(frozenset(last.words))), (scope, last.values, None)]


def _scopes(name: Name) -> list[Hashable]:
    """The innermost first, and not the root."""
    return [name.components[:depth] for depth in range(len(name.components) - 1, 0, -1)]

"""Pairs the members of a pool by the numbers in their names, or by the order in which they run."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from weightpack._dialects.outlines import Place
from weightpack._dialects.words import Component, Number, is_counter
from weightpack._restore.inference.pools import (
    Candidate,
    Links,
    Pool,
    grouped,
    in_running_order,
    runs_before,
    sortable,
)
from weightpack._restore.inference.wiring import Wiring


class Proposal(NamedTuple):
    pairs: Links
    needs_checking: bool
    """It assumes that both models run their layers in the same order."""


class Ordering:
    def __init__(
        self,
        ours: list[Candidate],
        defined: Mapping[str, int],
        their_wiring: Wiring,
        our_wiring: Wiring,
    ) -> None:
        """`defined` has the position of each of the target's variables."""
        self._defined, self._theirs, self._ours = defined, their_wiring, our_wiring
        self._line = sorted((each for each in ours if each.place is not None), key=sortable)
        self._position = {each: index for index, each in enumerate(self._line)}
        self.before = {b: a for a, b in pairwise(self._line) if runs_before(a, b)}
        """The layer that runs before each of ours."""

    def pairs(self, pools: list[Pool], known: Links) -> Iterator[Links]:
        """For those pools whose order agrees with that of the pairs around them."""
        undecided = self._ours.bits([each for pool in pools for each in pool.ours])
        proposals = [found for pool in pools if (found := self._proposal(pool, undecided))]
        runs = list(self._out_of_order_runs(known))
        run_of = {each: n for n, run in enumerate(runs) for each in self._span(run)}
        displaced = {each for run in runs for each in run}
        assumed = {ours: theirs for ours, theirs in known.items() if ours not in displaced}
        for proposal in proposals:
            assumed |= proposal.pairs if proposal.needs_checking else {}
        crossing = {each for run in self._out_of_order_runs(assumed) for each in run}
        for pairs, needs_checking in proposals:
            together = Counter(run_of[each] for each in pairs if each in run_of)
            is_doubtful = max(together.values(), default=0) > 1 or not crossing.isdisjoint(pairs)
            if not (needs_checking and is_doubtful):
                yield pairs

    def _proposal(self, pool: Pool, undecided: int) -> Proposal | None:
        if len(pool.theirs) != len(pool.ours):
            return None
        their_numbered, our_numbered = map(_by_numbers, pool)
        their_run, our_run = map(in_running_order, pool)
        both = their_numbered and our_numbered
        is_numbered_alike = both and _varying(their_numbered) == _varying(our_numbered)
        if their_run and our_run and self._theirs.is_chain(their_run):
            return _zipped(their_run, our_run, needs_checking=False)
        are_branches = self._theirs.are_parallel(pool.theirs) and self._ours.are_parallel(pool.ours)
        if is_numbered_alike and not (are_branches and _is_counted(their_numbered)):
            return _zipped(their_numbered, our_numbered, needs_checking=False)
        if are_branches:  # where they begin decides the rest of each branch
            return self._of_branches(pool) if self._ours.start_alike(pool.ours, undecided) else None
        if self._theirs.contradicts(their_numbered):
            return None  # the source counts down, and the target may or may not
        if self._theirs.shows(their_run) and not self._theirs.is_chain(their_run):
            their_run = their_run if self._ours.is_chain(our_run) and our_run else []
        if our_run and self._ours.shows(our_run) and self._is_by_chance(our_run):
            return None
        if their_run or _is_counted(their_numbered):
            # An index in a plain list is only the order of definition, and a run can tell better.
            is_listed = self._line and any(not step.words for step in _changing(our_numbered))
            ours = our_run or ([] if is_listed else our_numbered)
            return _zipped(their_run or their_numbered, ours, needs_checking=bool(our_run))
        if not both:
            return _zipped(their_numbered, our_run, needs_checking=True)
        if (our_run and our_run != our_numbered) or _are_crossed(their_numbered, our_numbered):
            return None
        return _zipped(their_numbered, our_numbered, needs_checking=False)

    def _of_branches(self, pool: Pool) -> Proposal | None:
        """Parallel layers have no order of their own, so every way to order them must agree."""
        theirs, ours = self._theirs.as_run(pool.theirs), self._ours.as_run(pool.ours)
        is_agreed = (
            all(_counted(side) in ([], side) for side in (theirs, ours))
            and self._theirs.as_used(theirs) == theirs
            and self._ours.as_used(ours) == ours == self._as_defined(ours)
        )
        return _zipped(theirs, ours, needs_checking=False) if is_agreed else None

    def _as_defined(self, ours: list[Candidate]) -> list[Candidate]:
        return sorted(ours, key=lambda each: self._defined[each.layer.first])

    def _is_by_chance(self, run: list[Candidate]) -> bool:
        """Whether two parallel layers of ours run in another order than they were defined in."""
        return any(
            self._ours.are_parallel([a, b]) and self._as_defined([a, b]) != [a, b]
            for a, b in pairwise(run)
        )

    def _out_of_order_runs(self, pairs: Links) -> Iterator[list[Candidate]]:
        """Runs of our layers that the source has in another order, as with a ResNet's shortcuts."""
        placed = (ours for ours in pairs if ours in self._position)
        for chain in grouped(placed, lambda ours: (_root(ours), _chain(pairs[ours]))).values():
            chain.sort(key=lambda ours: _rank(pairs[ours]))
            positions = [self._position[ours] for ours in chain]
            lowest_after = [*accumulate([len(self._line), *positions[:0:-1]], min)][::-1]
            start = 0
            for end, highest in enumerate(accumulate(positions, max)):
                if highest < lowest_after[end]:
                    yield from [chain[start : end + 1]] if end > start else []
                    start = end + 1

    def _span(self, run: list[Candidate]) -> list[Candidate]:
        """With all that runs in between, and the norm that follows."""
        positions = [self._position[each] for each in run]
        first, end = min(positions), max(positions) + 1
        return self._line[first:end] + [each for each in self._line[end : end + 2] if each.is_norm]


def _zipped(
    theirs: list[Candidate], ours: list[Candidate], needs_checking: bool
) -> Proposal | None:
    if not theirs or not ours:
        return None
    return Proposal(dict(zip(ours, theirs, strict=True)), needs_checking)


def _by_numbers(side: list[Candidate]) -> list[Candidate]:
    """In order, if they are one family. Otherwise empty."""
    is_family = len({each.name.family for each in side}) == 1
    are_distinct = len({each.name.numbers for each in side}) == len(side)
    if not is_family or not are_distinct or any(each.is_counted for each in side):
        return []
    return sorted(side, key=lambda each: each.name.numbers)


def _counted(side: list[Candidate]) -> list[Candidate]:
    """In the order of their numbers, whoever gave those. Empty unless they are one family."""
    is_family = len({each.name.family for each in side}) == 1
    return sorted(side, key=lambda each: each.name.numbers) if is_family else []


def _root(candidate: Candidate) -> Place:
    return tuple(takewhile(lambda step: isinstance(step, str), candidate.place or ()))


def _is_placed(theirs: Candidate) -> bool:
    return any(isinstance(step, int) for step in theirs.place or ())


def _chain(theirs: Candidate) -> Hashable:
    """Equal for the source's layers whose order is known."""
    if _is_placed(theirs):
        return tuple(step for step in theirs.place or () if isinstance(step, str))
    return theirs.name.family


def _rank(theirs: Candidate) -> tuple[Any, ...]:
    return sortable(theirs) if _is_placed(theirs) else theirs.name.numbers


def _differing(family: list[Candidate]) -> list[int]:
    """The components of their names that tell them apart."""
    columns = zip(*(each.name.numbers for each in family), strict=True)
    return [index for index, column in enumerate(columns) if len(set(column)) > 1]


def _changing(family: list[Candidate]) -> list[Component]:
    return [family[-1].name.steps[index] for index in _differing(family)]


def _varying(family: list[Candidate]) -> list[list[Number]]:
    indices = _differing(family)
    return [[n for index in indices for n in each.name.steps[index].numbers] for each in family]


def _is_counted(family: list[Candidate]) -> bool:
    """A framework counts the layers as a graph is built, which is the order in which they run."""
    return any(is_counter(family[-1].name.components[index]) for index in _differing(family))


def _are_crossed(theirs: list[Candidate], ours: list[Candidate]) -> bool:
    """Whether two numbers may have changed places, as from `block_i/conv_j` to `convs_j.i`."""
    rows = [_varying(family) for family in (theirs, ours)]
    words = [list(dict.fromkeys(number.after for number in each[-1])) for each in rows]
    shared = [[word for word in mine if word in words[1 - side]] for side, mine in enumerate(words)]
    if shared[0] != shared[1]:
        return True
    if min(len(each[-1]) for each in rows) < 2:
        return False
    is_swapped = any(a[0] == b[-1] for a, b in (words, words[::-1]) if len(a) > 1 and len(b) > 1)
    outer = [[a[:1] == b[:1] for a, b in pairwise(each)] for each in rows]
    return is_swapped or (len(rows[0][-1]) == len(rows[1][-1]) and outer[0] != outer[1])

"""Tells layers apart by what feeds them and what they feed, where both sides show that."""

from collections.abc import Hashable, Iterator
from itertools import pairwise

from weightpack._core.flow import Flow
from weightpack._restore.inference.pools import Candidate, Key, Links, Pool, by_keys

_UNTELLING = ("linear", "")


class Wiring:
    """One side's flow, in terms of its candidates. Sets of steps are the bits of an integer."""

    def __init__(self, flow: Flow, side: list[Candidate]) -> None:
        self._flow, self._steps = flow, dict[Candidate, int]()
        for each in side:
            names = (each.layer.parts[each.layer.main], *each.layer.parts.values())
            for name in [name for name in names if name in flow.steps][:1]:
                self._steps[each] = flow.steps[name]
        own = {step: 1 << step for step in flow.feeders}
        self._upstream, self._downstream = flow.upstream(own), flow.downstream(own)
        self._turns = flow.order_of_use()
        self._first_user = {
            feeder: step
            for step in sorted(flow.feeders, reverse=True)
            for feeder in flow.feeders[step]
        }

    def shows(self, side: list[Candidate]) -> bool:
        return all(each in self._steps for each in side)

    def reaches(self, a: Candidate, b: Candidate) -> bool:
        return self.shows([a, b]) and bool(self._upstream[self._steps[b]] >> self._steps[a] & 1)

    def is_chain(self, side: list[Candidate]) -> bool:
        return all(self.reaches(a, b) for a, b in pairwise(side))

    def contradicts(self, side: list[Candidate]) -> bool:
        """Whether one of them reaches another that is listed before it."""
        earlier = 0
        for step in (self._steps[each] for each in side if each in self._steps):
            if self._downstream[step] & earlier:
                return True
            earlier |= 1 << step
        return False

    def are_parallel(self, side: list[Candidate]) -> bool:
        is_apart = self.shows(side) and self.bits(side).bit_count() == len(side)
        return is_apart and set(map(self.depth_among(side), side)) == {(0, 0)}

    def start_alike(self, side: list[Candidate], undecided: int) -> bool:
        """Whether the same of the `undecided` steps lie before each of them."""
        return len({self._upstream[self._steps[each]] & undecided for each in side}) == 1

    def bits(self, side: list[Candidate]) -> int:
        return sum(1 << step for step in {self._steps[c] for c in side if c in self._steps})

    def as_run(self, side: list[Candidate]) -> list[Candidate]:
        return sorted(side, key=self._steps.__getitem__)

    def as_used(self, side: list[Candidate]) -> list[Candidate]:
        return sorted(side, key=lambda each: self._turns.get(self._steps[each], 0))

    def as_joined(self, side: list[Candidate], concatenated: bool) -> list[Candidate]:
        """In the order in which they enter one layer. Empty if they don't, or not in that way."""
        steps = {self._steps[each]: each for each in side}
        users = set(map(self._first_user.get, steps))
        if len(users) > 1 or (user := users.pop()) is None:
            return []
        feeders = self._flow.feeders[user]
        if concatenated and len({feeders[step] for step in steps}) < len(side):
            return []
        return [steps[step] for step in feeders if step in steps]

    def depth_among(self, side: list[Candidate]) -> Key:
        """How many of these layers lie before a layer, and how many behind it."""
        bits, both = self.bits(side), (self._upstream, self._downstream)
        return lambda c: tuple((way[self._steps[c]] & bits).bit_count() for way in both)

    def places_among(self, paired: list[Candidate]) -> list[Key]:
        """Which of these layers lie before a layer, and which behind it."""
        marks: dict[int, int] = {}
        for index, each in enumerate(paired):
            marks[self._steps[each]] = marks.get(self._steps[each], 0) | 1 << index

        def key(found: dict[int, int]) -> Key:
            return lambda each: found[self._steps[each]]

        return [key(self._flow.upstream(marks)), key(self._flow.downstream(marks))]

    def activation(self, candidate: Candidate) -> Hashable:
        function = self._flow.activations.get(self._steps[candidate])
        return None if function in _UNTELLING else function


def divided(pools: list[Pool], theirs: Wiring, ours: Wiring, known: Links) -> list[list[Pool]]:
    """The parts of each pool, or none where the wiring says nothing."""
    shown = {a: b for a, b in known.items() if ours.shows([a]) and theirs.shows([b])}
    places = theirs.places_among(list(shown.values())), ours.places_among(list(shown))

    def divisions(pool: Pool) -> Iterator[list[Pool]]:
        if not theirs.shows(pool.theirs) or not ours.shows(pool.ours):
            return
        yield by_keys(pool, theirs.depth_among(pool.theirs), ours.depth_among(pool.ours))
        for keys in (*zip(*places, strict=True), (theirs.activation, ours.activation)):
            yield by_keys(pool, *keys)
        # The next layer's kernel has its rows in the order of a concatenation.
        joined = theirs.as_joined(pool.theirs, False), ours.as_joined(pool.ours, True)
        are_parallel = theirs.are_parallel(pool.theirs) and ours.are_parallel(pool.ours)
        if are_parallel and len(joined[0]) == len(joined[1]):
            yield [Pool([a], [b]) for a, b in zip(*joined, strict=True)]

    return [next(filter(None, divisions(pool)), []) for pool in pools]

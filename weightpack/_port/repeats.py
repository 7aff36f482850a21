"""Finds the run of steps whose repeats would save the most as one class.

Runs grow step by step from every place where one may start, and part as soon as they differ.
"""

from collections.abc import Hashable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from weightpack._port.signatures import Signatures
from weightpack._port.steps import Block

ROUNDS = (1, 2, 3, 1000)
"""How many tensors may be alive where a block starts or ends. Few keep residual blocks whole."""

_LONGEST = 120
_LEAST_LAYERS, _LEAST_SAVED = 4, 10


class _Body:
    """The steps of one class."""

    def __init__(self, blocks: list[Block], signatures: Signatures, most_live: int) -> None:
        self.blocks, steps, last = blocks, blocks[0].steps, blocks[0].last_uses()
        made = {var: (at, n) for at, step in enumerate(steps) for n, var in enumerate(step.results)}
        changes = [0] * (len(steps) + 2)
        for var, end in last.items():
            changes[made.get(var, (-1,))[0] + 1] += 1
            changes[end + 1] -= 1
        self.live = list(accumulate(changes))
        self.may_cut = [count <= most_live for count in self.live]
        for at, (before, step) in enumerate(pairwise(steps), 1):
            is_attached = step.follows and all(last.get(var) == at for var in before.results)
            if is_attached or (step.op is before.op and step.op) or not before.inputs:
                self.may_cut[at] = False
        users: dict[object, int] = {}
        self._tokens: list[int | None] = []
        for step in steps:
            users[step.module] = users.get(step.module, 0) + 1
        for step in steps:
            module = step.module
            is_barrier = module and (
                users[module] > 1 or (module.block and not module.block.is_scope)
            )
            self._tokens.append(None if is_barrier else signatures.of_step(step))
        self._sources = [[made.get(var, (-1, 0)) for var in step.inputs] for step in steps]
        self.layers = [0, *accumulate(int(step.has_layer) for step in steps)]
        self.blocks_called = [0, *accumulate(int(bool(s.module and s.module.block)) for s in steps)]

    def token(self, start: int, at: int) -> Hashable:
        """A step and its wiring, as a run that starts at `start` has them. None ends the run."""
        if at >= len(self._tokens) or self._tokens[at] is None:
            return None
        wiring = ((at - made, n) if made >= start else None for made, n in self._sources[at])
        return self._tokens[at], *wiring


class _Place(NamedTuple):
    body: _Body
    start: int


Found = list[tuple[list[Block], list[tuple[int, int]]]]
"""The blocks of some classes, each with the spans of their steps."""


def best(classes: list[list[Block]], most_live: int) -> Found:
    signatures = Signatures()
    bodies = [_Body(blocks, signatures, most_live) for blocks in classes if _has_own(blocks[0])]
    groups = [
        [_Place(b, at) for b in bodies for at in range(len(b.blocks[0].steps)) if b.may_cut[at]]
    ]
    most, winners, winning_length = 0, list[_Place](), 0
    for length in range(1, _LONGEST):
        groups = [each for group in groups for each in _parted(group, length)]
        for group in groups if length > 1 else ():
            places = _apart([p for p in group if _may_end(p, length)], length)
            saved = _saved(places, length)
            if saved > most or (saved == most > 0 and places[0] == winners[0]):
                most, winners, winning_length = saved, places, length
    spans: dict[_Body, list[tuple[int, int]]] = {}
    for body, start in winners:
        spans.setdefault(body, []).append((start, start + winning_length))
    return [(body.blocks, own) for body, own in spans.items()]


def _has_own(block: Block) -> bool:
    """Whether any of its layers is not in a submodule yet."""
    return any(module.is_layer and not module.block for module in block.modules)


def _parted(group: list[_Place], length: int) -> Iterator[list[_Place]]:
    parts: dict[Hashable, list[_Place]] = {}
    for place in group:
        parts.setdefault(place.body.token(place.start, place.start + length - 1), []).append(place)
    for token, part in parts.items():
        # Once most of them overlap, they have outgrown one period of what repeats.
        if token is not None and 2 * len(apart := _apart(part, length)) > len(part) and apart[1:]:
            yield part


def _may_end(place: _Place, length: int) -> bool:
    body, start = place
    return body.may_cut[start + length] and length < len(body.blocks[0].steps)


def _apart(places: list[_Place], length: int) -> list[_Place]:
    kept: list[_Place] = []
    for place in places:
        if not kept or kept[-1].body is not place.body or kept[-1].start + length <= place.start:
            kept.append(place)
    return kept


def _saved(places: list[_Place], length: int) -> int:
    """The layers that need not be written again, if these are enough to be worth a class."""
    if len(places) < 2:
        return 0
    (body, start), stop = places[0], places[0].start + length
    layers, blocks = (counts[stop] - counts[start] for counts in (body.layers, body.blocks_called))
    saved, branches = (len(places) - 1) * layers, max(body.live[start:stop]) > body.live[start]
    is_worth_it = saved >= _LEAST_SAVED or layers >= (2 if branches else _LEAST_LAYERS)
    return saved if is_worth_it and layers > blocks else 0

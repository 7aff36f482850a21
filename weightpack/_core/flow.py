"""How data flows through a model: which layer feeds which, and in what order they run."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

Feeders = Mapping[int, tuple[int, ...]]
"""The nearest steps that reach a tensor, in the order of the operands that they came through.

Each has its positions in the concatenations on the way, the outermost first.
"""

_MOST_FEEDERS = 64  # a residual stream gathers every layer before it


@dataclass
class Flow:
    """A step is the first use of a layer's weights. Steps are numbered in running order."""

    steps: dict[Hashable, int] = field(default_factory=dict)
    """By the name of each weight."""
    feeders: dict[int, Feeders] = field(default_factory=dict)
    activations: dict[int, str] = field(default_factory=dict)
    outputs: Feeders = field(default_factory=dict)

    def through(self, weights: Sequence[Hashable], given: Feeders) -> Feeders:
        """Notes that these weights were applied to a tensor, and gives the result's feeders."""
        if not weights:
            return given
        if new := [name for name in weights if name not in self.steps]:
            self.steps |= dict.fromkeys(new, len(self.feeders))
            self.feeders[len(self.feeders)] = given
        return {self.steps[name]: () for name in weights}

    def upstream(self, marks: Mapping[int, int]) -> dict[int, int]:
        """For each step, the union of the bits with which the steps that reach it are marked."""
        found: dict[int, int] = {}
        for step in sorted(self.feeders):
            found[step] = 0
            for feeder in self.feeders[step]:
                found[step] |= found.get(feeder, 0) | marks.get(feeder, 0)
        return found

    def downstream(self, marks: Mapping[int, int]) -> dict[int, int]:
        """The same for the steps that it reaches."""
        found = dict.fromkeys(self.feeders, 0)
        for step in sorted(self.feeders, reverse=True):
            for feeder in self.feeders[step].keys() & found.keys():
                found[feeder] |= found[step] | marks.get(step, 0)
        return found

    def order_of_use(self) -> dict[int, int]:
        """Each step's turn if the outputs were computed one by one, operands from left to right."""
        used = {feeder for feeders in self.feeders.values() for feeder in feeders}
        waiting = [*self.outputs, *sorted(self.feeders.keys() - used)][::-1]
        turns: dict[int, int] = {}
        opened = set()
        while waiting:
            if (step := waiting[-1]) in opened:
                turns.setdefault(waiting.pop(), len(turns))
            else:
                opened.add(step)
                waiting += reversed([f for f in self.feeders.get(step, ()) if f not in opened])
        return turns


def merged(operands: Iterable[Feeders], is_concatenation: bool = False) -> Feeders:
    found: dict[int, tuple[int, ...]] = {}
    for index, feeders in enumerate(operands):
        for step, positions in feeders.items():
            found.setdefault(step, (index, *positions) if is_concatenation else positions)
    for step in sorted(found)[:-_MOST_FEEDERS]:
        del found[step]
    return found

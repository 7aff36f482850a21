"""Which of the source's layers each of the target's could take, by trying the conversion."""

from collections.abc import Collection, Hashable, Iterator
from enum import IntEnum

from weightpack._dialects.outlines import LONE
from weightpack._model.kinds.conversion import KERNEL
from weightpack._model.kinds.norm import COUNTERS
from weightpack._model.layers import Pair
from weightpack._restore.axes import Filling, tried
from weightpack._restore.inference.pools import Candidate, Pool, grouped
from weightpack._restore.target import Target


class Fit(IntEnum):
    EXACT = 0
    TURNED = 1
    PARTLY = 2
    """One side has a part more, such as a bias. The plan then says so."""
    NONE = 3


def pair_of(ours: Candidate, theirs: Candidate) -> Pair:
    """A tensor with no word of its own is the other layer's main part."""
    words, layer = ours.layer.parts, theirs.layer
    if LONE in layer.parts:
        layer = layer.narrowed(
            {next((w for w in words if w in KERNEL.split()), next(iter(words))): LONE}
        )
    elif LONE in words and len(layer.parts) == 1:
        layer = layer.narrowed({LONE: layer.main})
    return Pair(layer, ours.layer, "inference")


def _fit(filling: Filling, word: str) -> Fit:
    if not filling.values[word]:
        return Fit.PARTLY
    if filling.fits_only_turned(word) and not filling.values[word].problem:
        return Fit.TURNED
    return Fit.EXACT if filling.fits(word) else Fit.NONE


class Fitting:
    def __init__(self, target: Target, excused: Collection[str]) -> None:
        """The `excused` variables may have any shape, since they are resized or transformed."""
        self._target, self._excused = target, excused
        self._known: dict[Hashable, Fit] = {}

    def holds(self, pair: Pair) -> bool:
        filling, parts = tried(pair), pair.ours.parts.items()
        return all(_fit(filling, word) < Fit.NONE or name in self._excused for word, name in parts)

    def of(self, theirs: Candidate, ours: Candidate) -> Fit:
        if (key := (theirs.form, ours.form)) not in self._known:
            self._known[key] = self._tried(pair_of(ours, theirs))
        return self._known[key]

    def _tried(self, pair: Pair) -> Fit:
        filling, (theirs, ours, _) = tried(pair), pair
        if not filling.values[ours.main]:
            return Fit.NONE
        used = {name for value in filling.values.values() for name in value.sources}
        has_spare = any(n not in used and w not in COUNTERS for w, n in theirs.parts.items())
        may_lack = {
            w for w, n in ours.parts.items() if n in self._target.optional or n in self._target.tied
        }
        needed = (
            _fit(filling, w) for w, value in filling.values.items() if value or w not in may_lack
        )
        return max(*needed, Fit.PARTLY if has_spare else Fit.EXACT)

    def pools(self, pool: Pool, loosest: Fit) -> Iterator[Pool]:
        """The parts of a pool between which nothing fits."""
        theirs, ours = (grouped(side, lambda each: each.size) for side in pool)
        for size in (size for size in ours if size in theirs):
            left, right = (
                list(grouped(side[size], lambda each: each.form).values())
                for side in (theirs, ours)
            )
            while right:
                found = Pool([], right.pop())
                kinds = [found.ours[0]]
                for kind in kinds:  # which grows as we go
                    for group in [g for g in left if self.of(g[0], kind) <= loosest]:
                        left.remove(group)
                        found.theirs.extend(group)
                        for other in [g for g in right if self.of(group[0], g[0]) <= loosest]:
                            right.remove(other)
                            found.ours.extend(other)
                            kinds.append(other[0])
                if found.theirs:
                    yield found

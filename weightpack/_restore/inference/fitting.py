"""Which of the source's layers each of the target's could take, by trying the conversion."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from enum import IntEnum

from weightpack._model.kinds.conversion import KERNEL
from weightpack._model.layers import Layer
from weightpack._model.values import Value, squeezed
from weightpack._restore.inference.candidates import LONE
from weightpack._restore.inference.pools import Candidate, Pool, grouped
from weightpack._restore.layer_values import LayerMatch, LayerPair
from weightpack._restore.plan import Plan
from weightpack._restore.wholeness import NO_EFFECT


class Fit(IntEnum):
    EXACT = 0
    TURNED = 1
    PARTLY = 2
    """One side has a part more, such as a bias. The plan then says so."""
    NONE = 3


def match_of(ours: Candidate, theirs: Candidate) -> LayerMatch:
    """A tensor with no word of its own is the other layer's main part."""
    words, tensors = ours.layer.parts, theirs.layer.parts
    if LONE in tensors:
        main = next((word for word in words if word in KERNEL.split()), next(iter(words)))
        tensors = {main: tensors[LONE]}
    elif LONE in words and len(tensors) == 1:
        tensors = dict.fromkeys(words, *tensors.values())
    return LayerMatch(ours.layer, tensors, is_inferred=True)


class Fitting:
    def __init__(self, plan: Plan) -> None:
        self._plan = Plan(plan.source, plan.target, plan.options)  # whose warnings nobody hears
        self._plan.transforms = plan.transforms
        self._known: dict[Hashable, Fit] = {}

    def values(self, match: LayerMatch) -> list[tuple[str, Value, Fit]]:
        """What each variable would get."""
        pair = LayerPair(self._plan, replace(match.layer), match.tensors)
        made = pair.values(())
        return [
            (name, made[name], self._fit(made[name], pair.live[word], name in pair.turned))
            for word, name in match.layer.parts.items()
        ]

    def holds(self, match: LayerMatch) -> bool:
        """The caller has accounted for the shape of a variable that is resized or transformed."""
        excused = self._plan.resizable, self._plan.transforms
        return all(
            fit < Fit.NONE or any(name in each for each in excused)
            for name, _, fit in self.values(match)
        )

    @staticmethod
    def _fit(value: Value, live: Value, is_turned: bool) -> Fit:
        if not value:
            return Fit.PARTLY
        if value.problem or squeezed(value.shape) != squeezed(live.shape):
            return Fit.NONE
        return Fit.TURNED if is_turned else Fit.EXACT

    def of(self, theirs: Candidate, ours: Candidate) -> Fit:
        if (key := (theirs.form, ours.form)) not in self._known:
            self._known[key] = self._tried(match_of(ours, theirs), theirs.layer)
        return self._known[key]

    def _tried(self, match: LayerMatch, theirs: Layer) -> Fit:
        target, values = self._plan.target, self.values(match)
        largest = max(values, key=lambda each: len(target.contents.tensors[each[0]].shape))
        used = {name for _, value, _ in values for name in value.sources}
        needed = [
            fit
            for name, value, fit in values
            if value or not (name in target.optional or name in target.tied)
        ]
        if not largest[1]:
            return Fit.NONE
        has_spare = any(n not in used and w not in NO_EFFECT for w, n in theirs.parts.items())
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

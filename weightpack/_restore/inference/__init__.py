"""`match="infer"`: pairs the layers that names and structure leave over, and never guesses.

Layers whose shapes fit one another form a pool. Words, neighbours and order then cut each pool down
to pairs, the surest evidence first. What is still in a pool at the end is refused.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from weightpack._model.layers import split_path
from weightpack._restore.inference import candidates, doubts
from weightpack._restore.inference.fitting import Fit, Fitting, match_of
from weightpack._restore.inference.names import is_counter, synonyms
from weightpack._restore.inference.order import Order
from weightpack._restore.inference.pools import Candidate, Neighbours, Pairs, Place, Pool, by_words
from weightpack._restore.layer_values import LayerMatch
from weightpack._restore.plan import Plan


def all_fit(plan: Plan, matches: list[LayerMatch]) -> bool:
    return all(map(Fitting(plan).holds, matches))


def completed(plan: Plan, matches: list[LayerMatch], are_sure: bool) -> list[LayerMatch]:
    """With the pairs that can be inferred. Unless `are_sure`, some of those given may yield."""
    return _Inference(plan).completed(matches, are_sure)


class _Inference:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._fitting = plan, Fitting(plan)
        target, example = plan.target, plan.options.example
        places: dict[str, Place] = dict(target.places)
        if example is not None:
            places = {name: (rank,) for name, rank in target.run_order(example).items()}
        self._all = Pool(
            list(candidates.of_source(plan.source)), list(candidates.of_target(target, places))
        )
        spelled = synonyms(*({w for each in side for w in each.name.words} for side in self._all))
        for each in (*self._all.theirs, *self._all.ours):
            each.words = frozenset(spelled.get(word, word) for word in each.name.words)
        self._theirs, self._ours = (
            {key: each for each in reversed(side) for key in each.keys} for side in self._all
        )
        self._order = Order(list(dict.fromkeys(self._ours.values())))
        self._pairs: Pairs = {}
        self._taken: tuple[set[object], set[object]] = set(), set()
        self._inferred: list[LayerMatch] = []

    def completed(self, matches: list[LayerMatch], are_sure: bool) -> list[LayerMatch]:
        links = [self._links(match) for match in matches]
        may_mislead = self._coincidences(links)
        kept, set_aside = [], []
        for match, pairs in zip(matches, links, strict=True):
            is_chosen = not self._plan.source.chosen.isdisjoint(match.tensors.values())
            is_chosen &= not (may_mislead(pairs) and self._has_only_a_new_scope(match))
            if is_chosen or are_sure or (self._fitting.holds(match) and not may_mislead(pairs)):
                kept.append(match)
                self._take(pairs.items())
            else:
                set_aside.append((match, pairs))
            if is_chosen:  # the rename names the layer, and its tensors may have odd words
                self._solve(self._within(match), Fit.TURNED)
        unsolved = self._solve(self._untied(), Fit.PARTLY)
        self._solve(self._all, Fit.EXACT)  # a second copy of a tied weight has to be equal
        unsolved = [pool for pool in map(self._free, unsolved) if all(pool)]
        doubts.object_to(self._plan, unsolved, is_blind=self._plan.options.example is None)
        in_doubt = {each for pool in unsolved for each in pool.ours}
        kept += [
            match
            for match, pairs in set_aside
            if in_doubt.isdisjoint(pairs) and all(self._are_free(*pair) for pair in pairs.items())
        ]
        rank = {name: index for index, name in enumerate(self._plan.target.contents.tensors)}
        return kept + sorted(
            self._inferred, key=lambda m: min(map(rank.__getitem__, m.layer.parts.values()))
        )

    def _links(self, match: LayerMatch) -> Pairs:
        """The candidates that a match joins."""
        by_name = {str(name): name for name in match.tensors.values()}
        keys = (
            (candidates.key(name), candidates.key(by_name[source]))
            for name, value, _ in self._fitting.values(match)
            for source in value.sources
        )
        return {
            self._ours[ours]: self._theirs[theirs]
            for ours, theirs in keys
            if ours in self._ours and theirs in self._theirs
        }

    def _coincidences(self, links: list[Pairs]) -> Callable[[Pairs], bool]:
        """Tells which equal names may mislead, as when one side counts from 0 and one from 1."""
        linked = {each for pairs in links for pair in pairs.items() for each in pair}
        theirs, ours = ({c.name.family for c in side if c not in linked} for side in self._all)

        # Keras counts layers as they are defined, and an example shows how they really run.
        can_tell_better = self._plan.target.structure and self._plan.options.example is not None

        def is_doubtful(a: Candidate, b: Candidate) -> bool:
            has_spare_kin = a.name.family in ours, b.name.family in theirs
            if is_counter(a.layer.path.rpartition("/")[2]):
                return bool(can_tell_better) or any(has_spare_kin)
            return all(has_spare_kin)

        return lambda pairs: any(is_doubtful(*pair) for pair in pairs.items())

    def _has_only_a_new_scope(self, match: LayerMatch) -> bool:
        """A rename such as {"bert": ""} says nothing of which block is which."""
        rename, tensor = self._plan.options.rename, next(iter(match.tensors.values()))
        scope = split_path(self._plan.source.stored_name(tensor))[0]
        keys = (key.replace(".", "/") for key in rename) if isinstance(rename, Mapping) else ()
        used = [key.rstrip("/") for key in keys if scope.startswith(key.rstrip("/"))]
        return bool(used) and not any(key == scope or re.search(r"\d", key) for key in used)

    def _within(self, match: LayerMatch) -> Pool:
        def members(names: Iterable[str], side: dict[object, Candidate]) -> list[Candidate]:
            return list(dict.fromkeys(filter(None, map(side.get, map(candidates.key, names)))))

        theirs, ours = match.tensors.values(), match.layer.parts.values()
        return Pool(members(theirs, self._theirs), members(ours, self._ours))

    def _untied(self) -> Pool:
        tied = self._plan.target.tied.keys()
        return Pool(
            self._all.theirs, [c for c in self._all.ours if set(c.layer.parts.values()) - tied]
        )

    def _free(self, pool: Pool) -> Pool:
        sides = zip(pool, self._taken, strict=True)
        return Pool(*([c for c in side if taken.isdisjoint(c.keys)] for side, taken in sides))

    def _are_free(self, ours: Candidate, theirs: Candidate) -> bool:
        return all(self._free(Pool([theirs], [ours])))

    def _take(self, pairs: Iterable[tuple[Candidate, Candidate]]) -> None:
        for ours, theirs in pairs:
            self._pairs[ours] = theirs
            self._taken[0].update(theirs.keys)
            self._taken[1].update(ours.keys)

    def _solve(self, everything: Pool, loosest: Fit) -> list[Pool]:
        """A looser fit counts only for what no closer one has taken. Gives what is in doubt."""
        pools: list[Pool] = []
        for fit in (fit for fit in Fit if fit <= loosest and all(self._free(everything))):
            pools = list(self._divided([self._free(everything)], fit))
            while pools and (smaller := self._advanced(pools, fit)) is not None:
                pools = smaller
        return pools

    def _divided(self, pools: Iterable[Pool], fit: Fit) -> Iterator[Pool]:
        """By shapes and by words, as far as they go. Pairs are taken, and the rest is given."""
        waiting = list(pools)
        while waiting:
            for pool in self._fitting.pools(self._free(waiting.pop()), fit):
                if len(pool.theirs) == len(pool.ours) == 1:
                    self._accept({pool.ours[0]: pool.theirs[0]}, fit)
                elif parts := by_words(pool):
                    waiting += parts
                else:
                    yield pool

    def _advanced(self, pools: list[Pool], fit: Fit) -> list[Pool] | None:
        """One step by what depends on the known pairs. None if nothing more can be told."""
        neighbours = Neighbours(self._all, self._pairs, self._order.before)
        parts = [neighbours.divide(pool) for pool in pools]
        if any(parts):
            both = zip(parts, pools, strict=True)
            return list(self._divided((p for each, pool in both for p in each or [pool]), fit))
        for is_norm in (False, True):  # a norm may yet follow a layer that the order pairs
            alike = [pool for pool in pools if pool.ours[0].is_norm == is_norm]
            if sum(self._accept(pairs, fit) for pairs in self._order.pairs(alike, self._pairs)):
                return list(self._divided(pools, fit))
        return None

    def _accept(self, pairs: Pairs, fit: Fit) -> bool:
        if not all(
            self._fitting.of(b, a) <= fit and self._are_free(a, b) for a, b in pairs.items()
        ):
            return False
        self._take(pairs.items())
        self._inferred += [match_of(ours, theirs) for ours, theirs in pairs.items()]
        return True

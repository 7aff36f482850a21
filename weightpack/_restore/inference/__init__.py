"""`match="infer"`: pairs the layers that names and structure leave over, and never guesses.

Layers whose shapes fit one another form a pool. Words, wiring, neighbours and order then cut each
pool down to pairs, the surest evidence first. What is still in a pool at the end is refused.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from weightpack._core.errors import UsageError
from weightpack._core.flow import Flow
from weightpack._core.running import Run
from weightpack._dialects.outlines import Place, flow_of
from weightpack._dialects.paths import last, without_last
from weightpack._dialects.words import is_counter, synonyms
from weightpack._model.layers import Layer, Pair
from weightpack._restore import examples
from weightpack._restore.axes import tried
from weightpack._restore.inference import candidates, doubts, wiring
from weightpack._restore.inference.fitting import Fit, Fitting, pair_of
from weightpack._restore.inference.order import Ordering
from weightpack._restore.inference.pools import Candidate, Links, Neighbours, Pool, by_words
from weightpack._restore.matching import Matching, match
from weightpack._restore.plan import Plan


def completed(plan: Plan, matched: Matching) -> Matching:
    """With the pairs that can be inferred. They may replace pairs by name, but none by structure.

    A structure that is in doubt, or pairs layers that don't fit, is not used at all.
    """
    fitting = Fitting(plan.target, plan.resizable | plan.transforms.keys())
    if matched.went_by_structure and (matched.doubts or not all(map(fitting.holds, matched.pairs))):
        matched = match(plan.source, plan.target, use_structure=False)
    return _Inference(plan, fitting, _run(plan, matched)).completed(matched)


def _run(plan: Plan, matched: Matching) -> Run | None:
    """How the target runs. Only the caller's own example has to work."""
    target = plan.target
    if plan.options.example is not None:
        return target.run_order(plan.options.example)
    has_graph = any(layer.rank is not None for layer in plan.source.layers)
    if not has_graph or target.unbuilt_layers:
        return None
    if flow := target.stated_flow():
        return Run({str(name): step for name, step in flow.steps.items()}, flow)
    if len(matched.pairs) < len(target.layers):
        for example in examples.made_up(plan.source.layers):
            with suppress(UsageError):
                return target.run_order(example)
    return None


class _Inference:
    def __init__(self, plan: Plan, fitting: Fitting, run: Run | None) -> None:
        self._source, self._target, self._options = plan.source, plan.target, plan.options
        self._fitting = fitting
        places: dict[str, Place] = dict(plan.target.places)
        if run:
            places = {name: (rank,) for name, rank in run.ranks.items()}
        self._could_run = bool(places) and not run
        flows = flow_of(plan.source.layers), (run and run.flow) or Flow()
        self._all = Pool(
            list(candidates.of_source(plan.source, flows[0].steps)),
            list(candidates.of_target(plan.target, places)),
        )
        spelled = synonyms(*({w for each in side for w in each.name.words} for side in self._all))
        for each in (*self._all.theirs, *self._all.ours):
            each.words = frozenset(spelled.get(word, word) for word in each.name.words)
        self._theirs, self._ours = (
            {key: each for each in reversed(side) for key in each.keys} for side in self._all
        )
        self._wirings = tuple(map(wiring.Wiring, flows, self._all))
        defined = {name: index for index, name in enumerate(plan.target.contents.tensors)}
        self._order = Ordering(list(dict.fromkeys(self._ours.values())), defined, *self._wirings)
        self._links: Links = {}
        self._taken: tuple[set[object], set[object]] = set(), set()
        self._inferred: list[Pair] = []

    def completed(self, matched: Matching) -> Matching:
        joined = [self._links_of(pair) for pair in matched.pairs]
        may_mislead = self._coincidences(joined)
        kept, set_aside = [], []
        for pair, links in zip(matched.pairs, joined, strict=True):
            is_doubtful = may_mislead(links)
            is_chosen = pair.evidence == "rename" and not (is_doubtful and self._is_rescoped(pair))
            if (
                is_chosen
                or matched.went_by_structure
                or (not is_doubtful and self._fitting.holds(pair))
            ):
                kept.append(pair)
                self._take(links)
            else:
                set_aside.append((pair, links))
            if is_chosen:  # the rename names the layer, and its tensors may have odd words
                self._solve(self._within(pair), Fit.TURNED)
        unsolved = self._solve(self._untied(), Fit.PARTLY)
        self._solve(self._all, Fit.EXACT)  # a second copy of a tied weight has to be equal
        unsolved = [pool for pool in map(self._free, unsolved) if all(pool)]
        in_doubt, tensors = {each for pool in unsolved for each in pool.ours}, dict(matched.tensors)
        for pair, links in set_aside:
            if in_doubt.isdisjoint(links) and all(self._are_free(*link) for link in links.items()):
                kept.append(pair)
            else:
                for name in pair.ours.parts.values():
                    tensors.pop(name, None)
        rank = {name: index for index, name in enumerate(self._target.contents.tensors)}
        kept += sorted(
            self._inferred, key=lambda p: min(map(rank.__getitem__, p.ours.parts.values()))
        )
        objections = list(doubts.objections(self._source, unsolved, self._could_run))
        return matched._replace(pairs=kept, tensors=tensors, doubts=objections)

    def _links_of(self, pair: Pair) -> Links:
        """The candidates that a pair joins."""
        theirs, ours = candidates.keys_of(pair.theirs), candidates.keys_of(pair.ours)
        by_name = {name: theirs[word] for word, name in pair.theirs.parts.items()}
        values = tried(pair).values.items()
        keys = ((ours[word], by_name[name]) for word, value in values for name in value.sources)
        return {
            self._ours[a]: self._theirs[b] for a, b in keys if a in self._ours and b in self._theirs
        }

    def _coincidences(self, joined: list[Links]) -> Callable[[Links], bool]:
        """Tells which equal names may mislead, as when one side counts from 0 and one from 1."""
        linked = {each for links in joined for link in links.items() for each in link}
        theirs, ours = ({c.name.family for c in side if c not in linked} for side in self._all)
        # A counter tells when a layer was defined, and an example shows when it really runs.
        can_tell_better = self._target.structure and self._options.example is not None

        def is_doubtful(a: Candidate, b: Candidate) -> bool:
            has_spare_kin = a.name.family in ours, b.name.family in theirs
            if is_counter(last(a.layer.path)):
                return bool(can_tell_better) or any(has_spare_kin)
            return all(has_spare_kin)

        return lambda links: any(is_doubtful(*link) for link in links.items())

    def _is_rescoped(self, pair: Pair) -> bool:
        """Whether a rename gave it only a new outer scope, and so didn't say which block it is."""
        rename, tensor = self._options.rename, self._source.stored_name(pair.theirs.first)
        scope = without_last(tensor).replace(".", "/")
        keys = (key.replace(".", "/") for key in rename) if isinstance(rename, Mapping) else ()
        used = [key.rstrip("/") for key in keys if scope.startswith(key.rstrip("/"))]
        return bool(used) and not any(key == scope or re.search(r"\d", key) for key in used)

    def _within(self, pair: Pair) -> Pool:
        def members(layer: Layer, side: dict[object, Candidate]) -> list[Candidate]:
            found = map(side.get, candidates.keys_of(layer).values())
            return list(dict.fromkeys(filter(None, found)))

        return Pool(members(pair.theirs, self._theirs), members(pair.ours, self._ours))

    def _untied(self) -> Pool:
        tied = self._target.tied.keys()
        return Pool(
            self._all.theirs, [c for c in self._all.ours if set(c.layer.parts.values()) - tied]
        )

    def _free(self, pool: Pool) -> Pool:
        sides = zip(pool, self._taken, strict=True)
        return Pool(*([c for c in side if taken.isdisjoint(c.keys)] for side, taken in sides))

    def _are_free(self, ours: Candidate, theirs: Candidate) -> bool:
        return all(self._free(Pool([theirs], [ours])))

    def _take(self, links: Links) -> None:
        for ours, theirs in links.items():
            self._links[ours] = theirs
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
        theirs, ours = self._wirings
        parts = wiring.divided(pools, theirs, ours, self._links)
        if not any(parts):
            neighbours = Neighbours(self._all, self._links, self._order.before)
            parts = [neighbours.divide(pool) for pool in pools]
        if any(parts):
            both = zip(parts, pools, strict=True)
            return list(self._divided((p for each, pool in both for p in each or [pool]), fit))
        for is_norm in (False, True):  # a norm may yet follow a layer that the order pairs
            alike = [pool for pool in pools if pool.ours[0].is_norm == is_norm]
            if sum(self._accept(pairs, fit) for pairs in self._order.pairs(alike, self._links)):
                return list(self._divided(pools, fit))
        return None

    def _accept(self, pairs: Links, fit: Fit) -> bool:
        if not all(
            self._fitting.of(b, a) <= fit and self._are_free(a, b) for a, b in pairs.items()
        ):
            return False
        self._take(pairs)
        self._inferred += [pair_of(ours, theirs) for ours, theirs in pairs.items()]
        return True

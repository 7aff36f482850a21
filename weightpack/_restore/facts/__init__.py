"""Makes each pair of layers compute the same, by moving weights or by saying what to change."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError
from weightpack._model.kinds.padding import UNSEEN, sizes_in
from weightpack._model.layers import Pair
from weightpack._restore.axes import Filling
from weightpack._restore.facts import differences, rearranging
from weightpack._restore.plan import Plan
from weightpack._restore.target import Facts, with_facts

_FREE_SIZE = 64


def reconciled(plan: Plan, fillings: list[Filling]) -> list[Filling]:
    """The fillings with their values in the target's order. It objects to settings that differ."""
    if not any(f.pair.theirs.kind or f.pair.theirs.layout != f.pair.ours.layout for f in fillings):
        return fillings  # the source states nothing, and is of the target's framework
    fillings = _informed(fillings, plan.target.wiring())
    fillings = _informed(fillings, _observed(plan, [each.pair for each in fillings]))
    for filling in fillings:
        rearranging.rearrange(filling)
    differences.object_to(plan, [f.pair for f in fillings if f.fits(f.pair.ours.main)])
    return fillings


def _informed(fillings: list[Filling], facts: Facts) -> list[Filling]:
    pairs = (f.pair._replace(ours=with_facts(f.pair.ours, facts)) for f in fillings)
    return [replace(f, pair=p, values=dict(f.values)) for f, p in zip(fillings, pairs, strict=True)]


def _observed(plan: Plan, pairs: list[Pair]) -> Facts:
    """Runs the target, if that can show something. Only the caller's own example has to work."""
    if plan.options.example is not None:
        has_images = any("convolution" in (pair.ours.kind or "") for pair in pairs)
        return plan.target.observed(plan.options.example) if has_images else {}
    if any(_needs_a_run(plan, pair) for pair in pairs):
        for example in _examples(pairs):
            with suppress(UsageError):
                return plan.target.observed(example)
    return {}


def _needs_a_run(plan: Plan, pair: Pair) -> bool:
    theirs, ours, _ = pair
    if theirs.layout == ours.layout:
        return False
    if any(key in theirs.settings and key not in ours.settings for key in rearranging.RESHAPES):
        return not plan.transforms.keys() >= set(ours.parts.values())
    as_it_stands = replace(ours, settings={**ours.settings, UNSEEN: 0})
    return bool(ours.settings.get(UNSEEN)) and "padding" in differences.of_window(
        theirs, as_it_stands
    )


def _examples(pairs: list[Pair]) -> Iterator[Array]:
    """Inputs like the source's, with the channels at either end."""
    ranked = sorted(pairs, key=lambda pair: (pair.theirs.rank is None, pair.theirs.rank))
    images = [pair for pair in ranked if "convolution" in (pair.ours.kind or "")]
    dense = [pair.ours for pair in ranked if pair.ours.kind == "dense"]
    random = np.random.default_rng(0).random
    for theirs, ours, _ in images[:1]:
        rank, channels = int(ours.settings.get("rank", 2)), int(ours.settings.get("inputs", 1))
        sizes = sizes_in(theirs.settings, "input_size", rank) or (_FREE_SIZE,) * rank
        if any(pair.ours.kind == "embedding" for pair in pairs):
            yield np.zeros((2, sizes[0]), np.int64)
        image = random((2, *sizes, channels), np.float32)
        yield from (np.moveaxis(image, -1, 1), image, image.reshape(2, -1))
    for ours in dense[:1]:
        yield random((2, int(ours.settings.get("inputs", 1))), np.float32)

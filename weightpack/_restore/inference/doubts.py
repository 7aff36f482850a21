"""Says what inference could not tell apart, and how the caller can settle it."""

from collections.abc import Iterator

from weightpack._core.errors import some
from weightpack._dialects.source import Source
from weightpack._restore import mapping
from weightpack._restore.inference.fitting import pair_of
from weightpack._restore.inference.pools import Candidate, Pool, grouped, in_running_order
from weightpack._restore.plan import Objection

_MOST_POOLS, _MOST_ANSWERS, _LONGEST_ANSWER = 5, 3, 8


def objections(source: Source, pools: list[Pool], could_run: bool) -> Iterator[Objection]:
    """`could_run` says that an example would show the target's order, and none was given."""
    pools = sorted(pools, key=lambda pool: pool.ours[0].is_norm)  # norms may follow the others
    for pool in pools[:_MOST_POOLS]:
        theirs = some([_entries(source, pool.ours[0], each)[0][0] for each in pool.theirs], 6)
        ours = some([_entries(source, each, pool.theirs[0])[0][1] for each in pool.ours], 6)
        way_out = "Say which, as with " + ", or ".join(_answers(source, pool))
        if could_run and not in_running_order(pool.ours):
            way_out += ". If they run one after another, example= may settle it"
        yield Objection(
            f"{source.origin}: nothing says which of {theirs} goes to which of {ours}",
            f"{way_out}.",
            f"So they are not loaded. {way_out}.",
        )
    if others := len(pools[_MOST_POOLS:]):
        yield Objection(f"{others} more groups of layers are in doubt", "Settle these first.", "")


def _entries(source: Source, ours: Candidate, theirs: Candidate) -> list[tuple[str, str]]:
    found = mapping.entries(source, pair_of(ours, theirs))
    return list(found.items()) or [(theirs.layer.path, ours.layer.path)]


def _answers(source: Source, pool: Pool) -> Iterator[str]:
    """Possible renames. One pair settles all its numbered siblings, and the last needs none."""
    families = [
        [min(family, key=lambda each: each.name.numbers) for family in found.values()]
        for found in (grouped(side, lambda each: each.name.family) for side in pool)
    ]
    theirs, ours = families if len(families[0]) == len(families[1]) > 1 else pool
    count = min(len(theirs), len(ours)) - (len(theirs) == len(ours))
    for turn in range(min(_MOST_ANSWERS, max(len(theirs), len(ours)))):
        sides = [ours, theirs]
        longer = len(theirs) >= len(ours)
        sides[longer] = sides[longer][turn:] + sides[longer][:turn]
        pairs = list(zip(*sides, strict=False))[: min(count, _LONGEST_ANSWER)]
        answer = {old: new for pair in pairs for old, new in _entries(source, *pair)}
        yield f"rename={answer}" + " and so on" * (count > _LONGEST_ANSWER)

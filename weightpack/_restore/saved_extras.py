"""Pairs the objects of a training with their saved states, and objects to those left behind."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any

from weightpack._core import trees
from weightpack._core.contents import Contents
from weightpack._core.errors import some
from weightpack._dialects.saved_optimizers import saved_optimizers
from weightpack._dialects.torch import objects
from weightpack._dialects.torch.objects import GENERATOR, SCALER, SCHEDULER
from weightpack._model.optimizers.settings import SCHEDULE
from weightpack._restore import extras
from weightpack._restore.extras import PREFIX, WAY_OUT, Filling
from weightpack._restore.plan import Plan
from weightpack._restore.resume.settings import are_taken, object_to_rule

_PURPOSES = {
    SCHEDULER: r".*(LR|WarmRestarts)|ChainedScheduler",
    SCALER: r".*GradScaler",
    GENERATOR: r".*Generator|Random(State)?|torch\.cuda",
    "input": r".*(Sampler|Loader|Dataset)",
}
"""The classes of object that the next steps depend on."""


class _Saved:
    """The states in a source: the extras of a capture, or the branches of a PyTorch checkpoint."""

    def __init__(self, source: Contents) -> None:
        self._source = source
        self._kinds = extras.kinds_in(source)
        self._tree = objects.tree_of(source) if source.layout == "torch" else {}

    @cached_property
    def purposes(self) -> dict[str, str | None]:
        found: dict[str, str | None] = dict(objects.found_in(self._tree))
        found = {path: purpose for path, purpose in found.items() if not path.startswith(PREFIX)}
        for name, kind in self._kinds.items():
            found[name] = _purpose(kind or "", self._unpacked(name))
        return found

    def _unpacked(self, name: str) -> Any:
        return trees.unpack(self._source.tensors[PREFIX + name].read(), self._source.origin)

    def called(self, name: str) -> str | None:
        paths = (name, f"{name}_state_dict", f"{name}_state")
        found = (path for path in paths if objects.at(self._tree, path) is not None)
        path = name if name in self._kinds else next(found, None)
        # Lightning keeps even a lone scheduler in a list.
        is_list = f"{path}/0" in self.purposes and f"{path}/1" not in self.purposes
        return f"{path}/0" if is_list else path

    def misfit(self, name: str, item: Any) -> str | None:
        kind = extras.kind_of(item)
        if name in self._kinds:
            found = self._kinds[name] or kind
            is_same = found == kind
        else:
            found = "different class"
            is_same = objects.fits(objects.at(self._tree, name), extras.state_of(item))
        return (
            None if is_same else f"the state of a {found} as extra {name!r}, and this is a {kind}"
        )

    def state(self, name: str, item: Any) -> Any:
        if name in self._kinds:
            return self._unpacked(name)
        return objects.rebuilt(objects.at(self._tree, name), extras.state_of(item))

    def only_one_for(self, item: Any, taken: set[str]) -> str | None:
        purpose = _purpose(extras.kind_of(item), extras.state_of(item))
        alike = (name for name, its in self.purposes.items() if purpose and its == purpose)
        fitting = [name for name in alike if name not in taken and not self.misfit(name, item)]
        return fitting[0] if len(fitting) == 1 else None

    def processes(self, name: str) -> int:
        """How many processes saved a state of their own under this name."""
        return next(n for n in count(1) if extras.of_process(name, n) not in self._kinds)

    def is_captured(self, name: str) -> bool:
        return name in self._kinds


def _purpose(kind: str, state: Any) -> str | None:
    if isinstance(state, dict) and not state:  # as of a scaler that is turned off
        return None
    by_class = (purpose for purpose, classes in _PURPOSES.items() if re.fullmatch(classes, kind))
    return objects.purpose_of(state) or next(by_class, None)


def plan_extras(plan: Plan) -> list[Filling]:
    """Each object that gets a saved state: the caller's, and the optimizers' own schedulers."""
    extra = extras.checked(plan.options.extra)
    is_resume = bool(plan.target.optimizers) and not plan.options.reset_optimizer
    if not (extra or is_resume):
        return []
    saved = _Saved(plan.source.stored)
    places = {name: saved.called(name) for name in extra}
    taken = {place for place in places.values() if place}
    fillings: list[Filling] = []
    for name, item in extra.items():
        if item is None:
            continue
        # A checkpoint's keys are not the caller's choice, as those of a capture are.
        only = None if places[name] else saved.only_one_for(item, taken)
        if place := places[name] or (None if saved.is_captured(only or "") else only):
            taken.add(place)
            fillings += _filling(plan, saved, name, place, item)
        else:
            others = f", only {some(saved.purposes)}" if saved.purposes else ""
            _object(plan, "missing", name, item, f"no extra {name!r}{others}")
    if is_resume and are_taken(plan):
        fillings += _plan_schedulers(plan, saved, taken)
    if is_resume:
        _object_to_unasked(plan, saved, taken)
    return fillings


def _filling(plan: Plan, saved: _Saved, name: str, place: str, item: Any) -> Iterator[Filling]:
    (rank, size), savers = plan.target.process, saved.processes(place)
    if savers == size:
        place = extras.of_process(place, rank)
    elif savers > 1 and saved.purposes[place]:
        each = f"a state as extra {place!r} for each of {savers} processes, and not of {size}"
        return _object(plan, "mismatched", name, item, each)
    if problem := saved.misfit(place, item):
        return _object(plan, "mismatched", name, item, problem)
    try:
        state = saved.state(place, item)
    except ValueError as error:
        return _object(plan, "mismatched", name, item, f"a state as {place!r}, but {error}")
    plan.record("loaded", PREFIX + name, extras.kind_of(item))
    yield Filling(name, item, state)


def _object(plan: Plan, status: str, name: str, item: Any, problem: str) -> None:
    plan.record(status, PREFIX + name, extras.kind_of(item))
    plan.object(f"{plan.source.origin} has {problem}", WAY_OUT, "It stays as it is.")


def _plan_schedulers(plan: Plan, saved: _Saved, taken: set[str]) -> Iterator[Filling]:
    """Fills the live schedulers that the caller did not pass, where it is clear from what."""
    states = [name for name, purpose in saved.purposes.items() if purpose == SCHEDULER]
    scheduled = [o for o in saved_optimizers(plan.source.contents) if "initial_lr" in o.groups[0]]
    if not (set(states) - taken if states else scheduled):
        return
    live = extras.unlisted(plan.target.schedulers(), plan.options.extra)
    for scheduler in live:
        rivals = [each for each in live if type(each) is type(scheduler)]
        place = saved.only_one_for(scheduler, taken) if len(rivals) == 1 else None
        if place:
            taken.add(place)
            yield from _filling(plan, saved, place, place, scheduler)
    is_new = any(getattr(each, "last_epoch", None) == 0 for each in live)
    if not states and is_new and not all(each.was_not_built for each in scheduled):
        object_to_rule(
            plan,
            "it had a scheduler whose state it lacks, so the live scheduler would start again",
            "Bring the scheduler to the saved step before you restore",
        )


def _object_to_unasked(plan: Plan, saved: _Saved, taken: set[str]) -> None:
    unasked = {
        name: purpose
        for name, purpose in saved.purposes.items()
        if not any(f"{name}/".startswith(f"{place}/") for place in taken)
        if not re.search(r"/process_\d+$", name)
    }
    live = plan.target.described_optimizers()
    if not are_taken(plan) or any(each.groups[0].get(SCHEDULE) for each in live):
        unasked = {name: purpose for name, purpose in unasked.items() if purpose != SCHEDULER}
    holds = f"{plan.source.origin} also holds the state of"
    if needed := [name for name, purpose in unasked.items() if purpose]:
        purposes = " and ".join(dict.fromkeys(filter(None, unasked.values())))
        plan.object(
            f"{holds} {some(needed)}, and without its {purposes} the next steps would differ",
            f"Pass those objects in extra=, or extra={dict.fromkeys(needed)} to go on without.",
            "Pass those objects in extra= to go on exactly as before.",
        )
    elif unasked:
        plan.warnings.append(f"{holds} {some(unasked)}. To get it, pass those objects in extra=.")

"""Takes over a saved optimizer's settings, or refuses where the live one can't hold them."""

from collections.abc import Iterator
from dataclasses import replace

from weightpack._core.errors import some
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.rules import Comparison, is_close
from weightpack._model.optimizers.settings import (
    IN_VARIABLES,
    RATE,
    SCHEDULE,
    SLOT_SWITCHES,
    Settings,
)
from weightpack._model.optimizers.state import group_name
from weightpack._restore.plan import Plan
from weightpack._restore.resume.pairing import Match


def are_taken(plan: Plan) -> bool:
    """By default a resume takes them. With a new optimizer or new layers, it is no resume."""
    if (asked := plan.options.hyperparameters) is not None:
        return asked
    is_partial = not plan.strict and (plan.report.missing or plan.report.mismatched)
    return not (plan.options.reset_optimizer or is_partial)


def object_to_rule(plan: Plan, difference: str, remedy: str) -> None:
    """Refuses a resume whose next steps would differ, unless the caller chose the live rule."""
    cause = f"{plan.source.origin} was trained by another rule: {difference}"
    if plan.options.hyperparameters is not False:
        way_out = f"{remedy}, or pass hyperparameters=False to go on by this optimizer's rule."
        plan.object(cause, way_out, "The next steps will differ.")


class Takeover:
    """The settings that a live optimizer gets, group by group."""

    def __init__(self, plan: Plan, match: Match, is_wanted: bool) -> None:
        self.saved, self._live, self._plan = match.saved, match.live, plan
        self._is_wanted = is_wanted
        self._changes: list[Settings] = [{} for _ in match.live.groups]
        self._conflicts: list[str] = []
        if match.is_same_family and plan.options.hyperparameters is not False:
            for index, theirs in self._saved_groups():
                found = Comparison(self.saved, theirs, self._live, self._live.groups[index])
                self._changes[index] = found.changes
                self._conflicts += found.conflicts
        self.switches = [
            {k: v for k, v in new.items() if k in SLOT_SWITCHES and bool(v) != bool(old.get(k))}
            for old, new in zip(self._live.groups, self._changes, strict=True)
            if is_wanted
        ]

    def _saved_groups(self) -> Iterator[tuple[int, Settings]]:
        """For each live group, the settings with which its weights were trained."""
        saved, live = self.saved, self._live
        origins: dict[int, set[int]] = {}
        for weight, index in live.weights.items() if any(saved.weights.values()) else ():
            found = (saved.weights.get(source) for source in self._sources(weight))
            origins.setdefault(index, set()).update(i for i in found if i is not None)
        for index, ours in enumerate(live.groups):
            same_place = {index} if len(live.groups) == len(saved.groups) else None
            indices = origins.get(index) or same_place or range(len(saved.groups))
            rivals = [group for i, group in enumerate(saved.groups) if i in indices] or [{}]
            theirs = {k: v for k, v in rivals[0].items() if all(r.get(k) == v for r in rivals)}
            disputed = [k for k in rivals[0] if k not in theirs and k in (*ours, *IN_VARIABLES)]
            if disputed:
                self._conflicts.append(
                    f"it has the weights of one live group in {len(rivals)} groups, which differ "
                    f"in {some(disputed)}"
                )
            # A framework without groups may spare some weights the decay, and not say which.
            is_spared = ours.get("weight_decay") == 0 and not saved.convention.has_groups
            if is_spared and any(group.get("weight_decay") for group in live.groups):
                theirs.pop("weight_decay", None)
            yield index, theirs

    def _sources(self, weight: str) -> tuple[str, ...]:
        return self._plan.recipes[weight].sources if weight in self._plan.recipes else ()

    def applied_to(self, live: Optimizer) -> Optimizer:
        groups = [old | new for old, new in zip(live.groups, self._changes, strict=True)]
        return replace(live, stated=groups) if self._is_wanted else live

    def record(self) -> None:
        plan, changed = self._plan, {}
        for index, (old, new) in enumerate(zip(self._live.groups, self._changes, strict=True)):
            group = group_name(self._live.name or "", index)
            plan.hyperparameters |= {group: new} if new and self._is_wanted else {}
            for key in (key for key in new if key in old and not is_close(old[key], new[key])):
                changed[f"{group}/{key}"] = old[key], new[key]
        conflicts = list(dict.fromkeys(self._conflicts))
        if self._is_wanted:
            plan.report.changed |= changed
            if conflicts:
                object_to_rule(plan, "; ".join(conflicts), "Make the optimizer as it was")
            self._check_what_is_implied()
            self._mention_uneven_groups()
        elif found := [f"{k} was {b:g} and is {a:g}" for k, (a, b) in changed.items()] + conflicts:
            plan.warnings.append(
                f"{plan.source.origin} fills only a part of the model, so the optimizer keeps its "
                f"own settings: {'; '.join(found)}. Choose with hyperparameters=True or False."
            )

    def _mention_uneven_groups(self) -> None:
        """Groups that were made alike and now differ suggest that the code has lost a setting."""
        before, after = self._live.groups, self.applied_to(self._live).groups
        keys = dict.fromkeys(key for changes in self._changes for key in changes)
        old, new = (
            {key: len({repr(group.get(key)) for group in groups}) for key in keys}
            for groups in (before, after)
        )
        uneven = [key for key in keys if old[key] == 1 < new[key]]
        if uneven and self._plan.options.hyperparameters is None:
            self._plan.warnings.append(
                f"{self._plan.source.origin} has groups that differ in {some(uneven)}, and this "
                "optimizer's were made alike. They now differ too, as report.changed lists. "
                "Confirm that with hyperparameters=True, or keep yours with False."
            )

    def _check_what_is_implied(self) -> None:
        """Objects to differences that no setting states."""
        saved, ours, schedule = self.saved, self._live.groups[0], self._live.schedule
        theirs = saved.groups[0]
        if "beta_2" in ours and "beta_2" not in theirs and saved.has_other_betas(ours):
            difference = "its beta powers show other values of beta_1 and beta_2"
            object_to_rule(self._plan, difference, "Give the optimizer the betas that it had")
        if schedule and RATE in theirs and not theirs.get(SCHEDULE):
            rate = schedule(saved.steps_done({}) or saved.contents.step or 0)
            if abs(rate - theirs[RATE]) > 1e-3 * abs(rate):
                difference = (
                    f"it has the learning rate {theirs[RATE]:g}, and the live schedule goes on "
                    f"with {rate:g}"
                )
                object_to_rule(self._plan, difference, "Give the optimizer the rate that it had")

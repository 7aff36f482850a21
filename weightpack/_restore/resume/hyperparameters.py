"""Compares an optimizer's saved settings with its live ones, and takes them over on request."""

import math

import numpy as np

from weightpack._core.errors import some
from weightpack._model.optimizers import rules
from weightpack._model.optimizers.state import (
    ACCUMULATION,
    SCHEDULED_RATE,
    OptimizerState,
    group_name,
    group_of,
)
from weightpack._restore.plan import Plan
from weightpack._restore.resume.pairing import Match

Settings = dict[str, float]

_DECIDE_THE_SLOTS = ("amsgrad", "centered", ACCUMULATION)


def plan_hyperparameters(plan: Plan, match: Match) -> None:
    name, origin = match.ours.name or "", plan.source.origin
    differences, is_asked = [], plan.options.hyperparameters
    for index, (live, saved) in enumerate(_paired_groups(plan, match)):
        for key, value in saved.items():
            present = live.get(key)
            if key == SCHEDULED_RATE:
                continue
            if present is not None and value in (present, float(np.float32(present))):
                continue
            if is_asked and _can_assign(plan, match, key, value, present):
                plan.hyperparameters.setdefault(group_name(name, index), {})[key] = value
            elif present is not None and not math.isclose(value, present, rel_tol=1e-6):
                where = f" in group {index}" if index else ""
                differences.append(f"{key} was {value:g} and is now {present:g}{where}")
        if is_asked and "learning_rate" in live.keys() - saved.keys():
            plan.warnings.append(f"{origin} states no learning rate, so the live one is kept.")
    _warn_of_other_rules(plan, match)
    if differences:
        advice = "set them yourself" if is_asked else "pass hyperparameters=True"
        plan.warnings.append(
            f"{origin} was trained with other settings: {', '.join(differences)}. "
            f"The live ones are kept, so {advice} to go on exactly as before."
        )


def _warn_of_other_rules(plan: Plan, match: Match) -> None:
    saved, ours = match.saved, match.ours
    if match.family is None or match.family.counts_steps:
        return
    found = dict.fromkeys(
        difference
        for theirs in (saved.hyperparameters(), *saved.groups()[1:])
        for live in ours.groups() or [{}]
        for difference in rules.differences(saved.framework, theirs, ours.framework, live)
    )
    if unused := match.slots_left_over():
        found[f"only the saved one keeps {some(unused)}"] = None
    if found:
        plan.warnings.append(
            f"{plan.source.origin} was trained by another rule, so the next steps will differ: "
            f"{', '.join(found)}."
        )


def _paired_groups(plan: Plan, match: Match) -> list[tuple[Settings, Settings]]:
    """Each live group of parameters, beside the saved one in which its weights were trained."""
    ours, theirs = match.ours.groups(), [match.saved.hyperparameters(), *match.saved.groups()[1:]]
    origins: dict[int, set[int]] = {}
    is_recorded = any(_group(match.saved, name) for name in match.saved.slots)
    for name in match.ours.slots if is_recorded else ():
        found = plan.recipes[name].sources if name in plan.recipes else ()
        origins.setdefault(_group(match.ours, name), set()).update(
            _group(match.saved, slot) for slot in found
        )
    pairs = []
    for index, live in enumerate(ours):
        indices = origins.get(index) or ({index} if len(ours) == len(theirs) else None)
        rivals = [saved for i, saved in enumerate(theirs) if indices is None or i in indices]
        first = rivals[0] if rivals else {}
        agreed = {k: v for k, v in first.items() if all(other.get(k) == v for other in rivals)}
        if disputed := [key for key in first if key in live and key not in agreed]:
            cause = (
                f"{plan.source.origin} trained the weights of one live group in {len(rivals)} "
                f"groups, which differ in {some(disputed)}"
            )
            if plan.options.hyperparameters:
                plan.object(cause, "Make the groups as they were.", "The live ones are kept.")
            else:
                plan.warnings.append(f"{cause}. Make the same groups to go on exactly as before.")
        pairs.append((live, agreed | {key: live[key] for key in disputed}))
    return pairs


def _group(state: OptimizerState, name: str) -> int:
    return group_of(state.contents.note(name))


def _can_assign(plan: Plan, match: Match, key: str, value: float, present: float | None) -> bool:
    ours = plan.target.optimizers.get(match.ours.name or "")
    if ours is None or not ours.is_adjustable:
        return False
    if match.saved.kind == ours.kind and ours.framework == "torch":
        return True  # it takes whatever its own class saved, slots and all
    if present is None or key in _DECIDE_THE_SLOTS:
        return False
    if key == "weight_decay":  # PyTorch adds it to the gradient, except in AdamW
        kinds = (match.saved.kind or "", ours.kind)
        return all(not kind.startswith("torch.") or kind.endswith("AdamW") for kind in kinds)
    return key != "momentum" or bool(value) == bool(present)

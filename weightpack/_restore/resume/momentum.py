"""Converts a momentum, which some frameworks keep multiplied by the learning rate."""

from weightpack._model.optimizers.state import SCHEDULED_RATE, group_of
from weightpack._model.values import Value
from weightpack._restore.plan import Plan
from weightpack._restore.resume.pairing import Match


def with_live_rate(plan: Plan, match: Match, name: str, value: Value) -> Value:
    """A saved momentum, rescaled to the way in which the live optimizer keeps it."""
    signs = match.slot(name).rate_signs
    theirs, ours = signs.get(match.saved.framework), signs.get(match.ours.framework)
    if not value or theirs == ours:
        return value
    if theirs and ours:
        return value.scaled(-1)
    saved, live = _saved_rate(match, value), _live_rate(plan, match, name)
    if not (rate := (saved or live) if theirs or plan.options.hyperparameters else (live or saved)):
        way_out = ". Use optax.inject_hyperparams" * (match.ours.framework == "optax")
        return value.refused(
            f"converting it takes the learning rate, which neither side states{way_out}"
        )
    if not saved and match.saved.framework == "keras":  # as when it had a schedule
        doubt = (
            f"{plan.source.origin} keeps its momentum multiplied by a learning rate that it does "
            f"not state. That is taken to be the live one, {rate:g}."
        )
        plan.warnings += [doubt] * (doubt not in plan.warnings)
    return value.scaled(theirs / rate if theirs else (ours or 1) * rate)


def _saved_rate(match: Match, value: Value) -> float | None:
    saved = match.saved
    index = group_of(saved.contents.note(value.sources[0]))
    settings = dict(enumerate(saved.groups())).get(index, {}) if index else saved.hyperparameters()
    return (
        settings.get("learning_rate") or settings.get(SCHEDULED_RATE) or saved.value(SCHEDULED_RATE)
    )


def _live_rate(plan: Plan, match: Match, name: str) -> float | None:
    described = plan.target.optimizers.get(match.ours.name or "")
    if described and described.schedule:
        return described.schedule(match.saved.steps_done({}) or match.saved.contents.step or 0)
    return match.settings(name).get("learning_rate")

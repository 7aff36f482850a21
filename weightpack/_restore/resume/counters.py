"""Plans the variables that are neither weights nor slots: counters, beta powers and seeds."""

from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import IN_VARIABLES, SCHEDULE
from weightpack._model.optimizers.state import LOSS_SCALE, POWERS, beta_power
from weightpack._model.values import ABSENT
from weightpack._restore.plan import Plan
from weightpack._restore.resume.pairing import Match
from weightpack._restore.resume.settings import object_to_rule
from weightpack._restore.resume.slots import is_orphan, start_afresh

_SETTINGS = (*IN_VARIABLES, "epsilon", "weight_decay", "amsgrad", "wrapper_learning_rate")


def plan_state(
    plan: Plan,
    name: str,
    paired: str | None,
    resumed: dict[str | None, Match],
    takes_settings: bool,
) -> None:
    live, reset = plan.target.contents, plan.options.reset_optimizer
    note = live.note(name)
    if note.quantity in (*_SETTINGS, *live.hyperparameters.get(note.optimizer or "", ())):
        if paired and takes_settings:
            plan.load(name, plan.source.value(paired))
        return
    if name in plan.target.required:
        if paired and not reset:
            plan.load(name, plan.source.value(paired))
            return
        return start_afresh(plan, name, is_expected=reset or name in plan.target.optional)
    # A graph's beta powers and global step don't say which optimizer they belong to.
    match = resumed.get(note.optimizer) if note.optimizer else next(iter(resumed.values()), None)
    is_optimizers = note.optimizer is not None or note.quantity in POWERS
    goes_with_fresh_slots = is_optimizers and not match and (reset or live.named("slot"))
    if paired and not goes_with_fresh_slots:
        plan.load(name, plan.source.value(paired))
    elif not is_optimizers and note.quantity != "global_step":
        return  # seeds and metrics may stay as they are
    elif match is not None:
        _counter(plan, match, name)
    elif note.optimizer is not None or reset:
        plan.reset(name)  # along with its slots, which the report already lists
    elif not is_optimizers and (step := _global_step(plan)):
        plan.put_number(name, step)
    else:
        start_afresh(plan, name)


def _global_step(plan: Plan) -> float | None:
    return Optimizer(name=None, kind=None, contents=plan.source.contents).value("global_step")


def _counter(plan: Plan, match: Match, name: str) -> None:
    live, saved, settings = plan.target.contents, match.saved, match.live.groups[0]
    if saved.was_not_built or match.had_no_gradient(name) or is_orphan(plan, name):
        return plan.reset(name)
    note = live.note(name)
    quantity, recipe = note.quantity or "", plan.recipes.get(note.variable or "", ABSENT)
    own = match.find(name, recipe.sources[0] if recipe else None)
    found = (not recipe and saved.scalars(quantity)) or ([own] if own else [])
    is_shared_number = not (recipe or live.tensors[name].shape or name in plan.target.flexible)
    number: float | None = None
    if quantity in ("step", "wrapper_step", "global_step") and not (recipe and found):
        stated = None if quantity == "step" else saved.value(quantity)
        number = saved.steps_done(settings) if stated is None else stated
        if number is None and match.live.family and not match.live.family.counts_steps:
            number = saved.contents.step or 0
            if not number and quantity == "step" and settings.get(SCHEDULE):
                difference = "it counts no steps, so this one's schedule would start again"
                object_to_rule(plan, difference, "Save it with step=")
    elif len(found) == 1 and not is_shared_number:
        plan.load(name, plan.source.value(found[0]))
        return None
    elif found:
        number = saved.value(quantity) if saved.scalars(quantity) else saved.scalar(found[0])
    elif quantity in POWERS and (done := saved.steps_done(settings)) is not None:
        beta = settings.get(POWERS[quantity]) or (note.settings or {}).get(POWERS[quantity])
        number = beta and beta_power(beta, done)
    if number is not None:
        plan.used.update(found)
        return plan.put_number(name, number)
    if quantity in LOSS_SCALE:
        return None if saved.scalars("wrapper_step") else plan.reset(name)
    return start_afresh(plan, name)

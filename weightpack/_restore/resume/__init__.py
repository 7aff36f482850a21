"""Plans the state of training: each optimizer's slots and counters, and averages."""

from collections.abc import Mapping

from weightpack._core.errors import some
from weightpack._dialects.tf1 import LOSS_SCALE
from weightpack._model.optimizers.state import (
    HYPERPARAMETERS,
    POWERS,
    OptimizerState,
    beta_power,
    states,
)
from weightpack._model.values import ABSENT, Value
from weightpack._restore.plan import Plan
from weightpack._restore.resume import numbered
from weightpack._restore.resume.hyperparameters import plan_hyperparameters
from weightpack._restore.resume.momentum import with_live_rate
from weightpack._restore.resume.pairing import Match, choose, needs

_MAKERS = {"tf1": "TF1", "keras": "Keras", "torch": "PyTorch", "optax": "optax"}


def plan_training(plan: Plan, pairs: Mapping[str, str]) -> None:
    numbered.tie(plan)
    plan.target = plan.target.prepared(needs(plan, states(plan.source.contents)))
    reset = plan.options.reset_optimizer
    live, saved = plan.target.contents, states(plan.source.contents)
    _averages(plan, pairs)
    ours = {state.name: state for state in states(live)}
    ours |= {
        name: OptimizerState(live, name) for name in plan.target.optimizers if name not in ours
    }
    resumed: dict[str | None, Match] = {}
    for state in ours.values():
        match = None if reset else _resume(plan, saved, state)
        if match is not None:
            resumed[state.name] = match
            plan_hyperparameters(plan, match)
            continue
        if reset and plan.options.hyperparameters and (match := choose(plan, saved, state)):
            plan_hyperparameters(plan, match)
        as_asked = reset or _is_stateless(plan, state)
        for name in state.slots:
            _start_afresh(plan, name, as_asked)
    for name in live.named("state"):
        _state(plan, name, pairs.get(name), resumed, reset)


def _state(
    plan: Plan, name: str, paired: str | None, resumed: dict[str | None, Match], reset: bool
) -> None:
    """Plans one state variable, such as a counter, a beta power or a seed."""
    live = plan.target.contents
    note, settings = live.note(name), live.hyperparameters.get(live.note(name).optimizer or "", {})
    # A graph's beta powers and global step don't say which optimizer they belong to.
    match = resumed.get(note.optimizer) if note.optimizer else next(iter(resumed.values()), None)
    is_setting = note.quantity in HYPERPARAMETERS or note.quantity in settings
    is_optimizers = not is_setting and (note.optimizer is not None or note.quantity in POWERS)
    goes_with_fresh_slots = is_optimizers and not match and (reset or live.named("slot"))
    if paired and not goes_with_fresh_slots:
        plan.load(name, plan.source.value(paired))
    elif not is_optimizers and note.quantity != "global_step":
        return  # seeds, metrics and hyperparameters may stay as they are
    elif match is not None:
        _counter(plan, match, name)
    elif note.optimizer is not None or reset:
        plan.reset(name)  # along with its slots, which the report already lists
    elif not is_optimizers and (step := _global_step(plan)):
        plan.put_number(name, step)
    else:
        _start_afresh(plan, name, as_asked=False)


def _global_step(plan: Plan) -> float | None:
    return OptimizerState(plan.source.contents, None).value("global_step")


def _start_afresh(plan: Plan, name: str, as_asked: bool) -> None:
    if not as_asked and not _is_orphan(plan, name):
        plan.miss(name)
    if as_asked or not plan.strict or _is_orphan(plan, name):
        plan.reset(name)


def _is_orphan(plan: Plan, name: str) -> bool:
    """Whether a slot's weight is not being loaded, which the report says already."""
    weight = plan.target.contents.note(name).variable
    return weight is not None and weight not in plan.recipes and weight not in plan.implied


def _averages(plan: Plan, pairs: Mapping[str, str]) -> None:
    """Plans the moving averages that no optimizer keeps."""
    source, live = plan.source.contents, plan.target.contents
    saved = {source.note(name).variable: name for name in source.named("average")}
    for name in (name for name in live.named("average") if live.note(name).optimizer is None):
        recipe = plan.recipes.get(live.note(name).variable or "", ABSENT)
        if recipe and (found := pairs.get(name) or saved.get(recipe.sources[0])):
            plan.load(name, _like(recipe, plan.source.value(found)))
        else:
            _start_afresh(plan, name, as_asked=False)


def _resume(plan: Plan, candidates: list[OptimizerState], ours: OptimizerState) -> Match | None:
    """Plans a live optimizer's slots. Gives None, and says why, if the source has none for it."""
    match, origin = choose(plan, candidates, ours), plan.source.origin
    described = plan.target.optimizers.get(ours.name or "")
    lack = f"{origin} has no state of {_called(described.kind if described else ours.kind)}"
    if match is not None and not match.is_same_family:
        lack += f", but of {_called(match.saved.kind)}, whose slots mean something else"
    elif match is not None and match.saved.was_not_built:
        for name in ours.slots:
            plan.reset(name)
        return match
    elif match is not None:
        values = {name: _slot(plan, match, name) for name in ours.slots}
        if negative := _negative_square(plan, match, values):
            lack += f": {negative} has negative values, which a mean of squares never has"
        elif any(values.values()) or all(map(match.is_idle, ours.slots)):
            for name, value in values.items():
                if value:
                    plan.load(name, value)
                else:
                    _start_afresh(plan, name, _is_never_stored(plan, match, name))
            _warn_of_second_biases(plan, ours)
            _warn_of_guesses(plan, match)
            return match
        elif match.saved.slots:
            lack += " for these weights. If some were frozen when it was saved, freeze them now"
    if _is_stateless(plan, ours) or not plan.strict:
        if ours.members or match:
            plan.warnings.append(f"{lack}. So the optimizer starts afresh.")
    elif ours.slots:
        plan.hints.append(f"{lack}.")
    else:
        plan.object(lack, "Pass reset_optimizer=True to start it afresh.", "")
    return None


def _is_stateless(plan: Plan, ours: OptimizerState) -> bool:
    described = plan.target.optimizers.get(ours.name or "")
    if not (described and described.family) or described.family.counts_steps:
        return False
    return all(map(Match(ours, ours, described.classes).is_idle, ours.slots))


def _warn_of_second_biases(plan: Plan, ours: OptimizerState) -> None:
    if split := [w for w in sorted(ours.weights) if plan.recipes.get(w, ABSENT).is_second_bias]:
        plan.warnings.append(
            "The source's recurrent layer has one bias and this one has two, so their sum will now "
            f"move twice as fast. To train on exactly, set requires_grad=False on {some(split)}."
        )


def _warn_of_guesses(plan: Plan, match: Match) -> None:
    if match.by_order and not match.saved.kind and match.ours.framework != "keras":
        plan.warnings.append(
            f"{plan.source.origin} does not name its optimizer. Its slots are taken to be the "
            f"Keras form of those of {_called(match.ours.kind)}."
        )


def _called(kind: str | None) -> str:
    framework, _, name = (kind or "").partition(".")
    return f"a {_MAKERS.get(framework, framework)} {name}" if kind else "such an optimizer"


def _is_never_stored(plan: Plan, match: Match, name: str) -> bool:
    live = plan.target.contents
    weight = live.tensors.get(live.note(name).variable or "")
    is_placeholder = weight is not None and weight.shape != () == live.tensors[name].shape
    return is_placeholder or match.is_idle(name) or _had_no_gradient(plan, match, name)


def _had_no_gradient(plan: Plan, match: Match, name: str) -> bool:
    """Whether the slot is absent because its weight was never trained.

    PyTorch keeps nothing for a weight until it gets its first gradient.
    """
    recipe = plan.recipes.get(plan.target.contents.note(name).variable or "", ABSENT)
    is_lazy = match.saved.framework == match.ours.framework == "torch"
    return is_lazy and not match.has_loose_state and match.saved.weights.isdisjoint(recipe.sources)


def _slot(plan: Plan, match: Match, name: str) -> Value:
    note, source = plan.target.contents.note(name), plan.source
    if _is_orphan(plan, name):
        return ABSENT
    recipe = plan.recipes.get(note.variable or "", ABSENT)

    def tied(weight: str) -> Value:
        found = match.tied(weight, note)
        return source.value(found) if found else ABSENT

    value = tied(recipe.source) if recipe.source else recipe and recipe.for_slots(tied)
    if not value or value.shape != plan.target.contents.tensors[name].shape:
        found = match.by_position.get(name)
        owner = source.contents.note(found or "").variable
        if found and (not recipe or owner in (None, *recipe.sources)):
            value = _like(recipe, source.value(found))
    return with_live_rate(plan, match, name, value)


def _like(recipe: Value, slot: Value) -> Value:
    """A slot, laid out as its weight was."""
    return recipe.for_slots(lambda _: slot) if recipe.make and len(recipe.sources) == 1 else slot


def _negative_square(plan: Plan, match: Match, values: Mapping[str, Value]) -> str | None:
    """Describes a slot of squares that would get negative values, if there is one.

    Only slots that were guessed or transformed are read.
    """
    read = plan.source.read
    for name, value in values.items():
        is_transformed = plan.target.contents.note(name).variable in plan.transformed
        is_doubtful = match.slot(name).is_square and (is_transformed or not match.saved.kind)
        if is_doubtful and value and not value.problem and (value.compute(read) < 0).any():
            return f"what {name!r} would get from {plan.source.called(value.sources[0])}"
    return None


def _counter(plan: Plan, match: Match, name: str) -> None:
    live, saved = plan.target.contents, match.saved
    note, settings = live.note(name), live.hyperparameters.get(match.ours.name or "", {})
    quantity, recipe = note.quantity or "", plan.recipes.get(note.variable or "", ABSENT)
    found = [match.tied(recipe.sources[0], note)] if recipe else saved.scalars(quantity)
    found = list(filter(None, found or [match.by_position.get(name)]))
    number: float | None = None
    never_counted = saved.was_not_built or (recipe and _had_no_gradient(plan, match, name))
    if never_counted or _is_orphan(plan, name):
        return plan.reset(name)
    is_shared_number = not (recipe or live.tensors[name].shape or name in plan.target.flexible)
    if quantity in ("step", "wrapper_step", "global_step") and not (recipe and found):
        stated = None if quantity == "step" else saved.value(quantity)
        number = saved.steps_done(settings) if stated is None else stated
        if number is None and match.family and not match.family.counts_steps:
            number = saved.contents.step or 0
            _warn_of_restarted_schedule(plan, match, quantity)
    elif len(found) == 1 and not is_shared_number:
        plan.load(name, plan.source.value(found[0] or ""))
        return None
    elif found:
        number = saved.value(quantity) if saved.scalars(quantity) else saved.scalar(found[0] or "")
    elif quantity in POWERS and (done := saved.steps_done(settings)) is not None:
        beta = settings.get(POWERS[quantity]) or (note.settings or {}).get(POWERS[quantity])
        number = beta and beta_power(beta, done)
    if number is not None:
        plan.used.update(filter(None, found))
        return plan.put_number(name, number)
    if quantity in LOSS_SCALE:
        return None if saved.scalars("wrapper_step") else plan.reset(name)
    return _start_afresh(plan, name, as_asked=False)


def _warn_of_restarted_schedule(plan: Plan, match: Match, quantity: str) -> None:
    """Warns if a live schedule must start again because the source has no step.

    PyTorch's and optax's SGD count no steps, nor does a graph with no global step.
    """
    ours = plan.target.optimizers.get(match.ours.name or "")
    # optax has a counter in such an optimizer only for the sake of a schedule.
    has_schedule = ours is not None and (ours.schedule or ours.framework == "optax")
    if has_schedule and quantity == "step" and match.saved.contents.step is None:
        plan.warnings.append(
            f"{plan.source.origin} counts no steps, so any schedule starts again from 0. "
            "Save it with step=."
        )

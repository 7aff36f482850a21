"""Plans an optimizer's slots, and the moving averages that no optimizer keeps."""

from collections.abc import Mapping

from weightpack._core.errors import some
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.rules import bias_correction
from weightpack._model.optimizers.settings import RATE, SCHEDULE, SCHEDULED_RATE
from weightpack._model.values import ABSENT, Value
from weightpack._restore.plan import Plan
from weightpack._restore.resume.pairing import Match
from weightpack._restore.resume.settings import object_to_rule


def start_afresh(plan: Plan, name: str, is_expected: bool = False) -> None:
    is_expected = is_expected or is_orphan(plan, name)
    if not is_expected:
        plan.miss(name)
    if is_expected or not plan.strict:
        plan.reset(name)


def is_orphan(plan: Plan, name: str) -> bool:
    """Whether a slot's weight is not being loaded, which the report says already."""
    weight = plan.target.contents.note(name).variable
    return weight is not None and weight not in plan.recipes and weight not in plan.implied


def plan_averages(plan: Plan, pairs: Mapping[str, str]) -> None:
    source, live = plan.source.contents, plan.target.contents
    saved = {source.note(name).variable: name for name in source.named("average")}
    for name in (name for name in live.named("average") if live.note(name).optimizer is None):
        recipe = plan.recipes.get(live.note(name).variable or "", ABSENT)
        if recipe and (found := pairs.get(name) or saved.get(recipe.sources[0])):
            plan.load(name, _like(recipe, plan.source.value(found)))
        else:
            start_afresh(plan, name)


def plan_slots(plan: Plan, live: Optimizer, match: Match | None) -> bool:
    """Returns whether the optimizer resumes. If it does not, the plan says why."""
    is_expected = plan.options.reset_optimizer
    if not is_expected:
        if (reason := _load(plan, match) if match else "") is None:
            return True
        lack = f"{plan.source.origin} has no state of {live}{reason}"
        is_expected = live.is_stateless and not live.groups[0].get(SCHEDULE)
        if is_expected and not match and plan.source.contents.hyperparameters:
            _check_biases(plan, live, None)  # optax's plain SGD leaves only its settings
        if is_expected or not plan.strict:
            plan.warnings += [f"{lack}. So the optimizer starts afresh."] * bool(
                live.notes or match
            )
        elif live.slots:
            plan.hints.append(f"{lack}.")
        else:
            plan.object(lack, "Pass reset_optimizer=True to start it afresh.", "")
    for name in live.slots:
        start_afresh(plan, name, is_expected)
    return False


def _load(plan: Plan, match: Match) -> str | None:
    """Plans to load the slots. If the saved ones won't do, it returns the end of a sentence."""
    saved, live = match.saved, match.live
    if not match.is_same_family:
        return f", but of {saved}, whose slots mean something else"
    values = {name: _value(plan, match, name) for name in live.slots}
    if not (saved.was_not_built or any(values.values()) or all(map(live.is_idle, live.slots))):
        frozen = " for these weights. If some were frozen when it was saved, freeze them now"
        return frozen * bool(saved.slots)
    for name, value in values.items():  # only those that were guessed or transformed are read
        is_doubtful = not saved.kind or live.notes[name].variable in plan.transformed
        is_checked = is_doubtful and live.slot(name).is_square and value and not value.problem
        if is_checked and (value.compute(plan.source.read) < 0).any():
            return (
                f": what {name!r} would get from {plan.source.called(value.sources[0])} has "
                "negative values, which a mean of squares never has"
            )
    for name, value in values.items():
        if value:
            plan.load(name, value)
        else:
            start_afresh(plan, name, _is_never_stored(match, name))
    _check_dropped_slots(plan, match, values)
    _check_biases(plan, live, saved)
    if saved.slots and not (saved.kind or saved.words or saved.framework == live.framework):
        plan.warnings.append(
            f"{plan.source.origin} does not name its optimizer. Its slots are taken to be the "
            f"{saved.convention.maker} form of those of {live}."
        )
    return None


def _is_never_stored(match: Match, name: str) -> bool:
    tensors, weight = match.live.contents.tensors, match.live.notes[name].variable
    is_placeholder = weight in tensors and tensors[weight or ""].shape != () == tensors[name].shape
    is_unused = match.saved.was_not_built or match.live.is_idle(name)
    return is_placeholder or is_unused or match.had_no_gradient(name)


def _value(plan: Plan, match: Match, name: str) -> Value:
    def saved(weight: str | None) -> Value:
        found = match.find(name, weight)
        return plan.source.value(found) if found else ABSENT

    if is_orphan(plan, name):
        return ABSENT
    recipe = plan.recipes.get(match.live.notes[name].variable or "", ABSENT)
    value = recipe.for_slots(saved) if recipe.make else saved(recipe.source)
    return value and _with_live_rate(plan, match, name, _with_live_bias(plan, match, name, value))


def _like(recipe: Value, slot: Value) -> Value:
    """A slot, laid out as its weight was."""
    return recipe.for_slots(lambda _: slot) if recipe.make and len(recipe.sources) == 1 else slot


def _with_live_bias(plan: Plan, match: Match, name: str, value: Value) -> Value:
    """AMSGrad's maximum, with or without the bias correction, as the live optimizer keeps it."""
    saved, live, corrected = match.saved, match.live, match.live.slot(name).corrected
    power = (saved.notes[value.sources[0]].slot == corrected) - (live.notes[name].slot == corrected)
    if not corrected or not power:
        return value
    if (correction := bias_correction(saved, live.settings(name))) < 0.99:
        difference = f"of {saved} and {live}, one takes AMSGrad's maximum after the bias correction"
        object_to_rule(plan, difference, "Resume in the framework that saved it")
    return value.scaled(correction**power)


def _with_live_rate(plan: Plan, match: Match, name: str, value: Value) -> Value:
    """A momentum, with or without the learning rate in it, as the live optimizer keeps it."""
    saved, live, signs = match.saved, match.live, match.live.slot(name).rate_signs
    theirs, ours = signs.get(saved.framework), signs.get(live.framework)
    if bool(theirs) == bool(ours):
        return value if theirs == ours else value.scaled(-1)
    settings = saved.settings(value.sources[0])
    old, new = settings.get(RATE) or settings.get(SCHEDULED_RATE), live.settings(name).get(RATE)
    if live.schedule:
        new = live.schedule(saved.steps_done({}) or saved.contents.step or 0)
    if not (rate := (old or new) if theirs else (new or old)):
        why = "converting it takes the learning rate, which neither side states"
        return value.refused(why + live.convention.to_show_settings)
    if not old and saved.convention.stores_rate:
        plan.warnings.append(
            f"{plan.source.origin} keeps its momentum multiplied by a learning rate that it does "
            f"not state. That is taken to be the live one, {rate:g}."
        )
    return value.scaled(theirs / rate if theirs else (ours or 1) * rate)


def _check_dropped_slots(plan: Plan, match: Match, values: Mapping[str, Value]) -> None:
    """Objects to a kind of slot that the saved optimizer made use of, and the live one lacks."""
    saved, family = match.saved, match.live.family
    used = {saved.word(source, family) for value in values.values() for source in value.sources}
    loaded = {None, *(source for recipe in plan.recipes.values() for source in recipe.sources)}
    for name in saved.slots if plan.options.hyperparameters is not False else ():
        word = saved.word(name, family)
        is_dropped = word not in used and saved.notes[name].variable in loaded
        if is_dropped and not saved.is_idle(name) and plan.source.read(name).any():
            what = f"only the saved one keeps a {word or 'momentum or other'} slot"
            where = f"{what}, such as {plan.source.called(name)}"
            return object_to_rule(plan, where, "Give the optimizer the settings that it had")


def _was_trained(plan: Plan, saved: Optimizer, bias: str) -> bool:
    """With no slots to tell, only a bias of zeros is taken to have been frozen."""
    return bias in saved.weights or (saved.hides_its_steps and bool(plan.source.read(bias).any()))


def _check_biases(plan: Plan, live: Optimizer, saved: Optimizer | None) -> None:
    """Objects if one side trains two biases that are added: their sum moves twice as far."""
    # Plain SGD keeps nothing that shows which weights it trains.
    trained = live.trained or (plan.recipes if live.is_stateless else live.weights)
    recipes = {w: plan.recipes[w] for w in trained if w in plan.recipes}
    if second := [weight for weight, recipe in recipes.items() if recipe.is_second_bias]:
        difference = "it trains one bias in a recurrent layer, and this one trains two biases"
        object_to_rule(plan, difference, f"Set requires_grad=False on {some(second)}")
    added = [
        source
        for recipe in recipes.values()
        if len(recipe.sources) > 1
        for source in set(recipe.sources) - set(recipe.for_slots(plan.source.value).sources)
        if saved and _was_trained(plan, saved, source)
    ]
    if added:
        names = some(sorted({plan.source.stored_name(name) for name in added}))
        difference = f"it trains two biases where this one has their sum, the second being {names}"
        object_to_rule(plan, difference, "Pass reset_optimizer=True")

"""The steps of a restore, the same for every framework."""

from contextlib import ExitStack
from dataclasses import replace

from weightpack._archive import Source as Given
from weightpack._core.contents import Contents
from weightpack._core.errors import WeightpackError, some
from weightpack._dialects.following import is_from_store
from weightpack._dialects.following.places import Places
from weightpack._graph import describing
from weightpack._model.converting import LAYOUT_OWNERS
from weightpack._opening import opened
from weightpack._restore import (
    accounting,
    axes,
    checking,
    extras,
    inference,
    mapping,
    matching,
    ported,
    renames,
    resume,
    saved_extras,
    weights,
)
from weightpack._restore.options import Options
from weightpack._restore.plan import Plan
from weightpack._restore.report import Report
from weightpack._restore.target import Changes, Target


def restore(given: Given, target: Target, options: Options) -> Report:
    with ExitStack() as files:
        with ExitStack() as undo:
            with target.agreement():
                contents = files.enter_context(
                    opened(given, options.storage_options, options.graph)
                )
                plan = _new_plan(contents, target, options)
                _plan_model(plan)
                fillings = saved_extras.plan_extras(plan)
                report = plan.settle()
                changes = _changes(plan, contents)
                if options.check and options.example is not None:
                    checking.check(plan, contents, changes)
                extras.assign(plan, fillings, undo)
            undo.pop_all()
        plan.target.assign(changes)
    return report


def _changes(plan: Plan, contents: Contents) -> Changes:
    notes = plan.source.contents.note
    from_store = {n for n, v in plan.recipes.items() if is_from_store(notes(v.sources[0]))}
    resets = [name for name in plan.report.reset if name not in plan.implied]
    return Changes(plan.values, resets, from_store, plan.hyperparameters, contents.is_local)


def _new_plan(contents: Contents, target: Target, options: Options) -> Plan:
    try:
        shown = describing.from_graph(contents, may_be_partial=options.graph is None) or []
    except WeightpackError:
        # Within one framework the names suffice, as they do for its own loader.
        if options.graph is not None or contents.layout != target.contents.layout:
            raise
        shown = []
    source, misspelt = renames.described(contents, target, options.rename, options.layout, shown)
    plan = Plan(source, target, options)
    if misspelt:
        plan.object(
            f"{source.origin}: there is nothing to rename from {some(misspelt)}",
            "A rename matches whole leading components, and the names are "
            f"{some(source.stored.tensors)}.",
            "So that rename does nothing.",
        )
    return plan


def _plan_model(plan: Plan) -> None:
    source, options = plan.source, plan.options
    matched = matching.match(source, plan.target, use_structure=options.match != "name")
    settled = ported.follow(plan, matched)
    is_open = not all(name in settled for name in plan.target.contents.named("weight"))
    if options.match == "infer" and is_open:
        matched = inference.completed(plan, matched)
    matched = settled.rest_of(matched)
    for doubt in matched.doubts:
        plan.object(*doubt)
    fillings = axes.fillings(source, matched.pairs, options)
    weights.plan_weights(plan, matched, fillings, settled)
    accounting.check(plan)
    _check_extra_state(plan)
    plan.hints += filter(None, map(plan.target.hints.get, plan.report.missing))
    mapping.record(plan, fillings)
    will_refuse = plan.strict or not plan.values
    if options.match != "infer" and is_open and plan.report.missing and will_refuse:
        plan.hints += _causes(plan, matched.places)
        if _could_be_inferred(plan, matched):
            plan.hints.append('With match="infer", all its layers would find their places.')
    resume.plan_training(plan, matched.tensors)


def _check_extra_state(plan: Plan) -> None:
    """Only another framework's weights may lack a PyTorch module's extra state."""
    lacking = [
        n for n in plan.target.optional if n.endswith("_extra_state") and n not in plan.values
    ]
    if lacking and plan.strict and plan.source.contents.layout == "torch":
        plan.object(
            f"{plan.source.origin} has nothing that we can read for {some(lacking)}",
            "Have get_extra_state return plain values and tensors, and save again. Or pass "
            "strict=False to keep the module's own.",
            "",
        )


def _could_be_inferred(plan: Plan, matched: matching.Matching) -> bool:
    """It looks only at shapes, so none of the caller's transforms runs."""
    try:
        inferred = inference.completed(plan, matched)
    except WeightpackError:
        return False
    fillings = axes.fillings(plan.source, inferred.pairs, replace(plan.options, match="infer"))
    filled = {f.pair.ours.parts[word] for f in fillings for word in f.values if f.fits(word)}
    filled |= plan.transforms.keys() | plan.target.tied.keys()
    return not inferred.doubts and filled.issuperset(plan.report.missing + plan.report.mismatched)


def _causes(plan: Plan, places: Places) -> list[str]:
    """Why tensors may have been left over while variables lack theirs."""
    source, causes = plan.source, []
    spare = set(source.contents.named("weight")) - plan.used
    if strangers := [kind for kind, names in places.other_classes.items() if spare & set(names)]:
        causes.append(
            "It lists its layers class by class, and the target has no layer of class "
            f"{some(sorted(strangers))} there. Use the same classes, or pair them with rename=."
        )
    if spare & source.made_up:
        causes.append(
            "It calls its layers only by class and counter, as in `dense_1`, which says nothing of "
            "which is which. Pair them with rename=."
        )
    layout = source.contents.layout
    if spare and layout != plan.target.contents.layout and layout in LAYOUT_OWNERS:
        causes.append(
            f"It has {LAYOUT_OWNERS[layout]}'s layout, which is converted for each layer "
            "whose name matches."
        )
    return causes

"""The steps of a restore, the same for every framework."""

from dataclasses import replace

from weightpack._archive import Source as Given
from weightpack._core.addresses import address_of
from weightpack._core.errors import WeightpackError, some
from weightpack._model.layers import split_path
from weightpack._opening import opened
from weightpack._restore import (
    extras,
    inference,
    mapping,
    pairing,
    resume,
    transforms,
    weights,
    wholeness,
    wrapped,
)
from weightpack._restore.layer_values import FRAMEWORKS, LayerMatch, source_layers
from weightpack._restore.options import Options
from weightpack._restore.pairing import Pairing
from weightpack._restore.places import Places
from weightpack._restore.plan import Plan
from weightpack._restore.report import Report
from weightpack._restore.source import Source
from weightpack._restore.target import Changes, Target


def restore(given: Given, target: Target, options: Options) -> Report:
    with opened(given, options.storage_options) as contents:
        spellings = (
            n for name in target.contents.tensors for n in (name, *target.aliases.get(name, ()))
        )
        scopes = (
            {split_path(name)[0] or name for name in spellings}
            if callable(options.rename)
            else set()
        )
        source = Source(
            wrapped.with_inner_names(contents, target, options.rename),
            options.rename,
            options.layout,
            lambda name: name in scopes or split_path(name)[0] in scopes,
        )
        plan = _planned(source, target, options)
        assign_extras = extras.plan_extras(plan)
        report = plan.settle()
        from_store = {
            name
            for name, value in plan.recipes.items()
            if address_of(source.contents.note(value.sources[0])).scheme == "store"
        }
        resets = [name for name in report.reset if name not in plan.implied]
        changes = Changes(plan.values, resets, from_store, plan.hyperparameters, contents.is_local)
        plan.target.assign(changes)
        assign_extras()
    return report


def _planned(source: Source, target: Target, options: Options) -> Plan:
    plan, paired = _with_weights(source, target, options)
    if options.match != "infer" and plan.report.missing and _could_be_inferred(plan):
        plan.hints.append('With match="infer", all its layers would find their places.')
    resume.plan_training(plan, paired.pairs)
    _name_causes(plan, paired.places)
    return plan


def _with_weights(source: Source, target: Target, options: Options) -> tuple[Plan, Pairing]:
    plan = Plan(source, target, options)
    plan.transforms = transforms.by_weight(options.transforms or {}, target)
    paired = pairing.pair(source, target, use_structure=options.match != "name")
    matches = list(source_layers(plan, paired))
    if options.match == "infer":
        paired, matches = _inferred(plan, paired, matches)
    weights.plan_weights(plan, paired, matches)
    wholeness.check(plan)
    mapping.record(plan, matches)
    return plan, paired


def _inferred(
    plan: Plan, paired: Pairing, matches: list[LayerMatch]
) -> tuple[Pairing, list[LayerMatch]]:
    if paired.went_by_structure and (paired.doubts or not inference.all_fit(plan, matches)):
        paired = pairing.pair(plan.source, plan.target, use_structure=False)
        matches = list(source_layers(plan, paired))
    found = inference.completed(plan, matches, are_sure=paired.went_by_structure)
    kept = {id(match) for match in found}
    for match in (match for match in matches if id(match) not in kept):
        for name in match.layer.parts.values():
            paired.pairs.pop(name, None)
    return paired, found


def _could_be_inferred(plan: Plan) -> bool:
    if not plan.strict and plan.values:  # there will be no refusal to say it in
        return False
    options = replace(plan.options, match="infer", strict=True)
    try:
        return _with_weights(plan.source, plan.target, options)[0].has_no_faults
    except WeightpackError:
        return False


def _name_causes(plan: Plan, places: Places) -> None:
    source, target = plan.source, plan.target
    spare = [name for name in source.contents.named("weight") if name not in plan.used]
    if spare and target.unbuilt_layers:
        cause = f"The layers {some(target.unbuilt_layers)} get nothing: they are not built yet."
        plan.warnings.append(cause)
        plan.hints.append(cause)
    strangers = [kind for kind, names in places.other_classes.items() if set(names) & set(spare)]
    if strangers and plan.report.missing:
        plan.hints.append(
            "It lists its layers class by class, and the target has no layer of class "
            f"{some(sorted(strangers))} there. Use the same classes, or pair them with rename=."
        )
    if source.made_up.intersection(spare):
        plan.hints.append(
            "It calls its layers only by class and counter, as in `dense_1`, which says nothing of "
            "which is which. Pair them with rename=."
        )
    layout = source.contents.layout
    is_foreign = layout != target.contents.layout and plan.options.match != "infer"
    if spare and plan.report.missing and is_foreign and layout in FRAMEWORKS:
        plan.hints.append(
            f"It has {FRAMEWORKS[layout]}'s layout, which is converted for each layer "
            "whose name matches."
        )

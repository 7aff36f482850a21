"""Gives a TF1 optimizer the settings that its graph holds."""

from dataclasses import replace

from weightpack._core.errors import WeightpackError
from weightpack._graph import optimizers, reading
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._restore.plan import Plan

_PLAIN_RULE = "GradientDescent"


def with_settings(plan: Plan, saved: list[Optimizer]) -> list[Optimizer]:
    """The saved optimizers with their settings. Plain SGD leaves no tensors, so it may be new."""
    is_stated = saved and all(each.framework != "tf1" or each.stated for each in saved)
    updates = [] if is_stated or not plan.target.optimizers else _updates(plan)
    if not saved and updates and all(each.rule == _PLAIN_RULE for each in updates):
        loaded = {plan.source.stored_name(n) for v in plan.recipes.values() for n in v.sources}
        groups = [each.settings for each in updates if loaded.intersection(each.tensors)]
        if not groups or any(group != groups[0] for group in groups):
            return []
        kind, contents = f"tf1.{_PLAIN_RULE}", plan.source.contents
        return [Optimizer(name=_PLAIN_RULE, kind=kind, contents=contents, stated=groups[:1])]
    by_slot: dict[str, dict[str, float]] = {}
    for update in updates:
        for slot in update.tensors[1:]:  # of two updates, only what they agree on is known
            earlier = by_slot.get(slot, update.settings)
            by_slot[slot] = {k: v for k, v in update.settings.items() if earlier.get(k) == v}
    return [each if each.stated else _in_groups(plan, each, by_slot) for each in saved]


def _updates(plan: Plan) -> list[optimizers.Update]:
    stored = plan.source.stored
    if stored.graph is None or stored.graph.form == "keras":
        return []
    try:
        graph = reading.read(stored)
    except WeightpackError:  # the restore of the weights has found that it can do without
        return []
    return list(optimizers.updates(graph)) if graph else []


def _in_groups(plan: Plan, saved: Optimizer, by_slot: dict[str, dict[str, float]]) -> Optimizer:
    """Two optimizers of one class name their slots alike, as a GAN's do. Each becomes a group."""
    found = {name: by_slot.get(plan.source.stored_name(name)) for name in saved.slots}
    groups = [dict(each) for each in dict.fromkeys(tuple(s.items()) for s in found.values() if s)]
    if not groups or saved.framework != "tf1":
        return saved
    numbered = {
        name: saved.notes[name]._replace(settings={"group": groups.index(settings)})
        for name, settings in found.items()
        if settings
    }
    return replace(saved, stated=groups, notes=saved.notes | numbered)

"""Plans the state of training: each optimizer's settings, slots and counters, and averages."""

from collections.abc import Mapping

from weightpack._dialects.saved_optimizers import saved_optimizers
from weightpack._restore.plan import Plan
from weightpack._restore.resume import counters, from_graph, pairing, positions, settings, slots
from weightpack._restore.resume.pairing import Match


def plan_training(plan: Plan, pairs: Mapping[str, str]) -> None:
    reset, takes_settings = plan.options.reset_optimizer, settings.are_taken(plan)
    saved = [positions.with_weights(plan, each) for each in saved_optimizers(plan.source.contents)]
    saved = [positions.in_trained_order(plan, each) for each in saved]
    saved = from_graph.with_settings(plan, saved)
    unprepared, needs = plan.target, pairing.needs(plan, saved)
    plan.target = unprepared.prepared(needs)
    chosen = {
        live.name: settings.Takeover(plan, match, takes_settings)
        for live in plan.target.described_optimizers()
        if (takes_settings or not reset) and (match := pairing.choose(plan, saved, live))
    }
    # A setting such as amsgrad brings slots of its own.
    if switched := {n: each.switches for n, each in chosen.items() if any(each.switches)}:
        plan.target = unprepared.prepared(
            {name: need._replace(switches=switched.get(name, ())) for name, need in needs.items()}
        )
    slots.plan_averages(plan, pairs)
    resumed: dict[str | None, Match] = {}
    for live in plan.target.described_optimizers():
        takeover = chosen.get(live.name)
        match = Match(plan, takeover.saved, takeover.applied_to(live)) if takeover else None
        if slots.plan_slots(plan, live, match) and match:
            resumed[live.name] = match
        if takeover and (reset or live.name in resumed):
            takeover.record()
    for name in plan.target.contents.named("state"):
        counters.plan_state(plan, name, pairs.get(name), resumed, takes_settings)

"""Accounts for what a restore leaves over, on both sides.

A head that stays behind is ordinary. Half of a layer, a block too few or a hole in the middle
leaves a model that computes something else, and is refused.
"""

from collections.abc import Iterator

from weightpack._core.errors import some
from weightpack._dialects import outlines
from weightpack._dialects.paths import last
from weightpack._model.kinds import PART_WORDS
from weightpack._model.kinds.conversion import BIAS
from weightpack._model.kinds.norm import COUNTERS
from weightpack._model.layers import HALVES, Layer
from weightpack._restore import gaps
from weightpack._restore.plan import Plan

_LEAVE_OUT = "or leave them out with weightpack.edit(source, exclude=...)."


def check(plan: Plan) -> None:
    source, target = plan.source, plan.target
    if target.unfillable:
        plan.object(
            f"The target holds {some(target.unfillable)}, which we can't assign",
            "Restore before you quantize or pack the model, or use its framework's own loader.",
            "They stay as they are.",
        )
    variables = (n for n in source.contents.named("weight") if not gaps.is_constant(plan, n))
    spare = [name for name in variables if name not in plan.used and name not in plan.cut_off]
    if spare and target.unbuilt_layers:
        plan.object(
            f"The layers {some(target.unbuilt_layers)} get nothing: they are not built yet",
            "Call the model so that they run, and then restore.",
            "They will start at random.",
        )
    if not spare or target.is_selection:
        return
    loaded = {name for value in plan.recipes.values() for name in value.sources}
    if dropped := list(_dropped_parts(plan, loaded)):
        plan.object(
            f"{source.origin}: the target has no place for {some(dropped)}, whose layers it loads",
            f"Give those layers the parts that they had, {_LEAVE_OUT}",
            "So those layers will give other outputs than they did.",
        )
    if plan.report.missing or target.unbuilt_layers:  # those may be the spare layers' places
        return
    for cause, layers in gaps.find(plan).items():
        names = [source.stored_name(layer.parts[layer.main]) for layer in layers]
        plan.object(
            f"{source.origin}: the target has no place for {some(dict.fromkeys(names))}, {cause}",
            f"Give the target those layers, {_LEAVE_OUT}",
            "So it will give other outputs than the source did.",
        )


def _dropped_parts(plan: Plan, loaded: set[str]) -> Iterator[str]:
    """The tensors that affect the output of a layer which is loaded without them."""
    source, by_path = plan.source, plan.source.layers_by_path
    for layer in source.layers:
        host = (
            by_path.get(path, layer)
            if (path := outlines.host_of(layer.path)) is not None
            else layer
        )
        if last(layer.path) == HALVES[1] and loaded.isdisjoint(layer.parts.values()):
            host = by_path.get(layer.path.removesuffix(HALVES[1]) + HALVES[0], layer)
        taken = {word: name for word, name in host.parts.items() if name in loaded}
        for word, name in layer.parts.items() if taken else ():
            if name not in plan.used and _is_part(host, word, taken) and _matters(plan, word, name):
                plan.drop(name, source.called(next(iter(taken.values()))))
                yield source.stored_name(name)


def _is_part(layer: Layer, word: str, taken: dict[str, str]) -> bool:
    """Whether `word` is a part of the loaded layer, and not just a variable in the same scope."""
    belongs = bool(layer.path) or word in PART_WORDS or outlines.host_of(word) is not None
    return layer.is_certain or (belongs and not PART_WORDS.isdisjoint(taken))


def _matters(plan: Plan, word: str, name: str) -> bool:
    """Whether leaving the tensor out would change the outputs. A bias of zeros would not."""
    tensor = plan.source.contents.tensors[name]
    if word in (*BIAS.split(), "beta") and tensor.dtype.is_float:
        return any(values.any() for values in tensor.values())
    return word not in COUNTERS

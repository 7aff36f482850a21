"""Plans each weight: which tensors it is made from, and laid out how."""

from weightpack._compare.difference import same_bits
from weightpack._core import trees
from weightpack._core.errors import some
from weightpack._model.kinds.attention import PROJECTIONS, Third
from weightpack._model.values import ABSENT, Value, joined
from weightpack._restore.layer_values import LayerMatch, LayerPair
from weightpack._restore.pairing import Pairing
from weightpack._restore.plan import Plan, Planned
from weightpack._restore.resizing import Resized
from weightpack._restore.source import OWN_STATE
from weightpack._restore.transforms import Transformer


def plan_weights(plan: Plan, pairing: Pairing, matches: list[LayerMatch]) -> None:
    target, source = plan.target, plan.source
    weights = target.contents.named("weight")
    transformer = Transformer(plan)
    for doubt in pairing.doubts:
        plan.object(doubt, "Pair the layers yourself with rename=.", "Check that they did not.")
    values = {name: source.value(found) for name, found in pairing.pairs.items()}
    values |= _by_layers(plan, pairing, matches)
    for change, layers in plan.changed_settings.items():
        plan.warnings.append(
            f"{source.origin}: {change}, in {some(layers)}. Set it as it was for the same outputs."
        )
    rivals: dict[str, list[Value]] = {}
    for name, found in pairing.places.pairs:
        if found != pairing.pairs[name]:
            rivals.setdefault(name, []).append(source.value(found))
    firsts = {target.tied.get(name, name): name for name in reversed(weights) if values.get(name)}
    for name in weights:
        value, first = values.get(name, ABSENT), firsts.get(target.tied.get(name, name))
        if name in pairing.places.own_states:
            _load_own_state(plan, name, pairing.places.own_states[name])
        elif name in pairing.places.implied and not value:
            plan.implied.add(name)
            plan.reset(name, "by its layer, since the source has it merged into the others")
        elif not value and first is None:
            _lack(plan, name)
        elif value and name in plan.transforms:
            transformer.load(name, value)
        elif value:
            plan.load(name, value, remark="turned" * (name in plan.turned))
        for rival in rivals.get(name, ()):
            _check_tie(plan, name, rival)
        if first not in (None, name) and name in plan.recipes:
            del plan.values[name]
            _check_tie(plan, first or name, plan.recipes[name])
    for name, first in target.tied.items():  # an optimizer knows a weight by its first name
        if name in plan.recipes:
            plan.recipes.setdefault(first, plan.recipes[name])


def _by_layers(plan: Plan, pairing: Pairing, matches: list[LayerMatch]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    thirds: dict[str, list[Value]] = {}
    for layer, tensors, _ in matches:
        pair = LayerPair(plan, layer, tensors)
        made = pair.values(plan.transforms)
        plan.turned |= pair.turned
        for name, value in made.items():
            if isinstance(name, Third):
                thirds.setdefault(str(name), [ABSENT] * len(PROJECTIONS))[name.number] = value
            else:
                values[name] = value
    for name, pieces in thirds.items():
        found = pairing.pairs.get(name)
        if found is None or plan.source.contents.layout_of(found) in ("tf", "flax"):
            values[name] = joined(pieces, axis=0)
        else:  # fused in the same way, so it need not be taken apart
            values[name] = plan.source.value(found)
    return values


def _lack(plan: Plan, name: str) -> None:
    if name not in plan.target.optional:
        plan.miss(name)
    elif warning := plan.target.optional[name]:
        plan.warnings.append(f"{plan.source.origin} {warning}")


def _check_tie(plan: Plan, name: str, rival: Value) -> None:
    """Objects if a tied variable would get two tensors that differ."""
    if (loaded := plan.values.get(name)) is None:
        return
    loaded = loaded.loaded if isinstance(loaded, Resized) else loaded
    plan.used.update(rival.sources)
    other = Planned(rival, plan.source.contents.tensors, loaded.dtype, rival.shape)
    if not same_bits(loaded, other):
        first, second = (plan.source.called(v.sources[0]) for v in (plan.recipes[name], rival))
        plan.object(
            f"{first} and {second} differ, and the target has only the tied {name!r} for both",
            "Untie it, or leave one of them out with weightpack.edit.",
            "It got the first.",
        )


def _load_own_state(plan: Plan, name: str, parts: dict[str, str]) -> None:
    tensors, where = plan.source.contents.tensors, plan.source.origin
    state = trees.unpack(tensors[parts[OWN_STATE]].read(), where) if OWN_STATE in parts else {}
    if not state and trees.unpack(plan.target.contents.tensors[name].read(), name).get("assets"):
        _lack(plan, name)  # a .weights.h5 file has none
    state["variables"] = {key: tensors[n].read() for key, n in parts.items() if key != OWN_STATE}
    plan.put(name, trees.pack(state, where), list(parts.values()))

"""Plans each weight: which tensors it is made from, and laid out how."""

from dataclasses import replace

from weightpack._compare.difference import same_bits
from weightpack._core.contents import LAYOUTS
from weightpack._core.errors import some
from weightpack._dialects.keras.layers import joined_own_state
from weightpack._dialects.objects import VARIANT
from weightpack._model.converting import converted
from weightpack._model.layers import PROJECTIONS, Pair
from weightpack._model.values import ABSENT, Value, joined
from weightpack._restore import facts
from weightpack._restore.axes import Filling
from weightpack._restore.matching import Matching
from weightpack._restore.plan import Plan, Planned
from weightpack._restore.ported import Ported
from weightpack._restore.resizing import Resized
from weightpack._restore.transforms import Transformed, Transformer


def plan_weights(plan: Plan, matching: Matching, fillings: list[Filling], ported: Ported) -> None:
    target, source, places = plan.target, plan.source, matching.places
    weights = target.contents.named("weight")
    transformer = Transformer(source)
    values = {name: source.value(found) for name, found in matching.tensors.items()}
    values |= _by_layers(plan, matching, facts.reconciled(plan, fillings)) | ported.values
    turned = {each.pair.ours.parts[word] for each in fillings for word in each.turned}
    plan.report._turned = sorted(turned - plan.transforms.keys())
    rivals: dict[str, list[Value]] = {}
    for name, found in places.pairs:
        if found != matching.tensors.get(name, found):
            rivals.setdefault(name, []).append(source.value(found))
    firsts = {target.tied.get(name, name): name for name in reversed(weights) if values.get(name)}
    for name in weights:
        value, first = values.get(name, ABSENT), firsts.get(target.tied.get(name, name))
        if name in places.own_states:
            _load_own_state(plan, name, places.own_states[name])
        elif name in ported.constants:
            plan.put(name, ported.constants[name], remark="a constant of the port")
        elif name in places.implied and not value:
            plan.implied.add(name)
            plan.reset(name, "by its layer, since the source has it merged into the others")
        elif not value and first is None:
            _lack(plan, name)
        elif value and name in plan.transforms:
            _load_transformed(
                plan, name, transformer.apply(plan.transforms[name], value.sources[0])
            )
        elif value:
            plan.load(name, value, remark="turned" * (name in turned))
        for rival in rivals.get(name, ()):
            _check_tie(plan, name, rival)
        if first not in (None, name) and name in plan.recipes:
            del plan.values[name]
            _check_tie(plan, first or name, plan.recipes[name])
    for name, note in target.contents.notes.items():
        if note.kind == VARIANT.kind and name not in matching.tensors:  # an iterator's place
            _lack(plan, name)
    for name, first in target.tied.items():  # an optimizer knows a weight by its first name
        if name in plan.recipes:
            plan.recipes.setdefault(first, plan.recipes[name])


def _by_layers(plan: Plan, matching: Matching, fillings: list[Filling]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    thirds: dict[str, list[Value]] = {}
    for filling in fillings:
        ours = filling.pair.ours
        for word, name in ours.parts.items():
            is_transformed = name in plan.transforms
            value = _in_any_layout(filling.pair, word) if is_transformed else filling.values[word]
            if word in ours.thirds:
                thirds.setdefault(name, [ABSENT] * len(PROJECTIONS))[ours.thirds[word]] = value
            else:
                values[name] = value
    for name, pieces in thirds.items():
        found = matching.tensors.get(name)
        is_fused_alike = found and plan.source.contents.layout_of(found) not in ("tf", "flax")
        is_sound = not any(piece.problem for piece in pieces)
        as_stored = found and is_fused_alike and is_sound and plan.source.value(found)
        values[name] = as_stored or joined(pieces, axis=0)
    return values


def _in_any_layout(pair: Pair, word: str) -> Value:
    """A transform takes the stored array, so any conversion that finds its tensor will do."""
    found = (
        converted(replace(pair.theirs, layout=each), pair.ours)
        for each in (pair.theirs.layout, *LAYOUTS)
    )
    return next(filter(None, (each.values[word] for each in found)), ABSENT)


def _load_transformed(plan: Plan, name: str, made: Transformed) -> None:
    plan.transformed.add(name)
    plan.used.update(made.others)  # reading them has checked their data
    stored = [plan.source.stored_name(other) for other in made.others]
    remark = f"transformed with {some(stored)}" if stored else "transformed"
    plan.load(name, made.value, made.dtype, remark)


def _lack(plan: Plan, name: str) -> None:
    if name not in plan.target.optional:
        plan.miss(name)
    elif lack := plan.target.optional[name]:
        plan.object(
            f"{plan.source.origin} {lack.removesuffix('.')}",
            "To load the rest without it, pass strict=False.",
            "So the model may not do what it did.",
        )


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
    live = plan.target.contents.tensors[name]
    state, is_whole = joined_own_state(plan.source.contents, parts, live)
    if not is_whole:
        _lack(plan, name)
    plan.put(name, state, list(parts.values()))

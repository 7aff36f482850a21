"""Plans each weight: which tensors it is made from, and laid out how."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from weightpack._compare.difference import same_bits
from weightpack._core import dtypes, trees
from weightpack._core.contents import LAYOUTS, Layout
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError, some
from weightpack._layouts import conversion_of
from weightpack._layouts.conversion import KERNEL, convert
from weightpack._layouts.layers import STOCK, Layer, split_path
from weightpack._layouts.values import ABSENT, Value, derived
from weightpack._restore.pairing import Pairing
from weightpack._restore.plan import Plan, Planned
from weightpack._restore.source import OWN_STATE

Transforms = Mapping[str, Callable[[Array], Array]]

FRAMEWORKS = {"tf": "TensorFlow", "torch": "PyTorch", "flax": "Flax"}


def plan_weights(plan: Plan, pairing: Pairing, transforms: Transforms) -> None:
    target, source = plan.target, plan.source
    weights = target.contents.named("weight")
    if unknown := transforms.keys() - set(weights):
        raise UsageError(
            f"There are transforms for {some(unknown)}, which the target does not have. "
            f"Its weights are {some(weights)}."
        )
    for doubt in pairing.doubts:
        plan.object(doubt, "Pair the layers yourself with rename=.", "Check that they did not.")
    values = {name: source.value(found) for name, found in pairing.pairs.items()}
    finder = _Finder(plan, pairing, transforms)
    for layer in target.layers:
        values |= finder.values(layer)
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
        elif value and name in transforms:
            _load_transformed(plan, name, value, transforms[name])
        elif value:
            plan.load(name, value)
        for rival in rivals.get(name, ()):
            _check_tie(plan, name, rival)
        if first not in (None, name) and name in plan.recipes:
            del plan.values[name]
            _check_tie(plan, first or name, plan.recipes[name])
    for name, first in target.tied.items():  # an optimizer knows a weight by its first name
        if name in plan.recipes:
            plan.recipes.setdefault(first, plan.recipes[name])


def _lack(plan: Plan, name: str) -> None:
    if name not in plan.target.optional:
        plan.miss(name)
    elif warning := plan.target.optional[name]:
        plan.warnings.append(f"{plan.source.origin} {warning}")


def _check_tie(plan: Plan, name: str, rival: Value) -> None:
    """One variable can take two tensors only if they are equal."""
    if (loaded := plan.values.get(name)) is None:
        return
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


def _load_transformed(plan: Plan, name: str, usual: Value, transform: Callable[..., Array]) -> None:
    tensors, stored = plan.source.contents.tensors, plan.source.value(usual.sources[0])
    tensor = tensors[usual.sources[0]]
    try:  # now, so that it can't fail once others have been assigned
        trial = np.asarray(transform(tensor.read()))
    except ValueError as error:
        plan.mismatch(name, stored.sources, f"its transform failed on {tensor.describe()}: {error}")
        return
    plan.transformed.add(name)
    value = derived(transform, [stored], trial.shape)
    plan.load(name, value, dtypes.from_numpy(trial.dtype), "transformed")


class _Finder:
    """Finds the source's layer for one of the target's, and converts it."""

    def __init__(self, plan: Plan, pairing: Pairing, transforms: Transforms) -> None:
        self._plan, self._pairing, self._transforms = plan, pairing, transforms
        self._source, self._target = plan.source, plan.target
        self._layout: Layout = plan.target.contents.layout or "tf"
        self._taken = set(pairing.pairs.values())

    def values(self, layer: Layer) -> dict[str, Value]:
        found = self._tensors_for(layer)
        if not found:
            return {}
        by_word = {word: self._source.value(name) for word, name in found.items()}
        as_stored = {name: by_word.get(word, ABSENT) for word, name in layer.parts.items()}
        stated = self._source.contents.layout_of(next(iter(found.values())))
        layout = stated if stated in FRAMEWORKS else self._layout
        wanted = self._target.contents.tensors
        fits = all(value and value.shape == wanted[name].shape for name, value in as_stored.items())
        self._compare_settings(layer, found)
        if stated is None:
            self._doubt_layout(layer, by_word, as_stored)
        goes_as_stored = layout == self._layout and (
            fits or stated == "given" or self._is_torch_guess(stated)
        )
        converted = (
            None if goes_as_stored else self._converted(layer, by_word, layout or self._layout)
        )
        values = converted or {n: self._unconverted(layer, v, layout) for n, v in as_stored.items()}
        for name in self._transforms.keys() & values.keys():
            others = (self._converted(layer, by_word, other) or {} for other in LAYOUTS)
            usual = (each.get(name) for each in (values, as_stored, *others))
            values[name] = next(filter(None, usual), ABSENT)
        return {
            name: value or self._unconverted(layer, as_stored[name], layout)
            for name, value in values.items()
        }

    def _is_torch_guess(self, stated: Layout | None) -> bool:
        """Words such as `kernel` say that a source of unknown layout is not PyTorch's."""
        return stated is None and self._layout == "torch"

    def _tensors_for(self, layer: Layer) -> dict[str, str]:
        """By word. A tensor that is paired with a variable goes by that variable's word."""
        pairs, source = self._pairing.pairs, self._source
        paired = {word: pairs[name] for word, name in layer.parts.items() if name in pairs}
        beside = (self._pairing.places.beside.get(name) for name in layer.parts.values())
        known = next(filter(None, (*paired.values(), *beside)), None)
        found = source.layer_of.get(known or "") if known not in source.chosen else None
        found = found or next(self._by_path(layer), None)
        rest = {w: n for w, n in (found.parts if found else {}).items() if n not in self._taken}
        return paired | {word: name for word, name in rest.items() if word not in paired}

    def _by_path(self, layer: Layer) -> Iterator[Layer]:
        first = next(iter(layer.parts.values()))
        is_weak = self._pairing.went_by_structure and first not in self._target.hand_named
        others = (split_path(other)[0] for other in self._target.spellings.get(first, ()))
        for path in dict.fromkeys((layer.path, *filter(None, others))):
            found = self._source.layer_at(path)
            names = found.parts.values() if found else ()
            is_placed = any(self._source.contents.note(name).address for name in names)
            if found and not (is_weak and is_placed and self._source.chosen.isdisjoint(names)):
                yield found

    def _converted(
        self, layer: Layer, by_word: dict[str, Value], layout: Layout
    ) -> dict[str, Value] | None:
        wanted = self._target.contents.tensors
        live = {word: Value(wanted[name].shape, name) for word, name in layer.parts.items()}
        theirs = conversion_of(layer.kind, layout, by_word)
        ours = conversion_of(layer.kind, self._layout, live)
        if theirs is None or ours is None:
            return None
        saved = self._source.contents.note(next(iter(by_word.values())).sources[0]).settings or {}
        made = convert(theirs.parts(by_word), theirs, ours, saved, layer.settings)
        return {name: made[ours.part_called(word) or ""] for word, name in layer.parts.items()}

    def _unconverted(self, layer: Layer, value: Value, layout: Layout | None) -> Value:
        """A matrix from another framework goes as it is only into a layer of the user's own."""
        if layout == self._layout or sum(size > 1 for size in value.shape) < 2:
            return value
        word = split_path(self._source.stored_name(value.sources[0]))[1]
        if layer.kind is None and not (layout == "torch" and word in KERNEL.split()):
            return value
        return value.refused(
            f"it has {FRAMEWORKS[layout or '']}'s layout, and we know no way from that to this "
            "layer's: give a transform"
        )

    def _doubt_layout(
        self, layer: Layer, by_word: dict[str, Value], as_stored: dict[str, Value]
    ) -> None:
        """Say so where the source does not record its layout, and its words are another's."""
        stored = {
            split_path(self._source.stored_name(v.sources[0]))[1]: v for v in by_word.values()
        }
        other = "tf" if self._layout == "torch" else "torch"
        matrices = (v for w, v in stored.items() if len(v.shape) > 1 and w in _TELLING_WORDS[other])
        matrix = next(matrices, None)
        if matrix is None or layer.kind in (None, STOCK, "embedding"):
            return
        if not self._transforms.keys().isdisjoint(layer.parts.values()):
            return
        message = (
            f"{self._source.origin} does not record its layout, and "
            f"{self._source.called(matrix.sources[0])} is named as in {FRAMEWORKS[other]}. Pass "
            f'layout="{other}" if its axes are in that order too, or else layout="{self._layout}".'
        )
        if matrix not in as_stored.values():
            raise UsageError(message)
        self._plan.hints.append(message)
        if len(set(matrix.shape)) < len(matrix.shape):  # or else its shape tells
            self._plan.warnings.append(message)

    def _compare_settings(self, layer: Layer, found: dict[str, str]) -> None:
        saved = self._source.contents.note(next(iter(found.values()))).settings or {}
        for key in saved.keys() & layer.settings.keys() & _COMPARED:
            if not math.isclose(saved[key], layer.settings[key], rel_tol=1e-6):
                self._plan.warnings.append(
                    f"{self._source.origin}: {key} was {saved[key]:g}, and in {layer.path!r} it is "
                    f"{layer.settings[key]:g}. Set it as it was to get the same outputs."
                )


_TELLING_WORDS = {
    "tf": {
        "kernel",
        "weights",
        "w",
        "W",
        "depthwise_kernel",
        "depthwise_weights",
        "recurrent_kernel",
    },
    "torch": {"weight", "weight_ih", "weight_hh"},
}
_COMPARED = {"epsilon", "reset_after"}

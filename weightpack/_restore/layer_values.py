"""Finds the source's layer for one of the target's, and converts it."""

import math
from collections.abc import Collection, Iterator

from weightpack._core.contents import LAYOUTS, Layout
from weightpack._core.errors import UsageError
from weightpack._layouts import conversion_of
from weightpack._layouts.conversion import KERNEL, convert
from weightpack._layouts.layers import STOCK, Layer, split_path
from weightpack._layouts.values import ABSENT, Value
from weightpack._restore.pairing import Pairing
from weightpack._restore.plan import Plan

FRAMEWORKS = {"tf": "TensorFlow", "torch": "PyTorch", "flax": "Flax"}

# What only that framework calls a matrix.
_TELLING_WORDS = {
    "tf": "kernel weights w W depthwise_kernel depthwise_weights recurrent_kernel",
    "torch": "weight weight_ih weight_hh",
}
_SETTINGS_THAT_CHANGE_OUTPUTS = ("epsilon", "reset_after")


def source_layers(plan: Plan, pairing: Pairing) -> Iterator[tuple[Layer, dict[str, str]]]:
    """Each of the target's layers that has one, with that one's tensors by their words.

    A tensor that is already paired with a variable goes by the variable's word.
    """
    source, pairs, taken = plan.source, pairing.pairs, set(pairing.pairs.values())
    for layer in plan.target.layers:
        paired = {word: pairs[name] for word, name in layer.parts.items() if name in pairs}
        beside = map(pairing.places.beside.get, layer.parts.values())
        known = next(filter(None, (*paired.values(), *beside)), "")
        found = None if known in source.chosen else source.layer_of.get(known)
        found = found or next(_by_path(plan, pairing, layer), Layer(""))
        rest = {w: name for w, name in found.parts.items() if name not in taken and w not in paired}
        if paired or rest:
            yield layer, paired | rest


def _by_path(plan: Plan, pairing: Pairing, layer: Layer) -> Iterator[Layer]:
    source, first = plan.source, next(iter(layer.parts.values()))
    # Where the structure fits, a name such as `dense_2` is too weak to go against it.
    is_weak = pairing.went_by_structure and first not in plan.target.hand_named
    others = (split_path(other)[0] for other in plan.target.spellings.get(first, ()))
    for found in filter(None, map(source.layer_at, (layer.path, *filter(None, others)))):
        names = found.parts.values()
        has_place = any(source.contents.note(name).address for name in names)
        if not (is_weak and has_place and source.chosen.isdisjoint(names)):
            yield found


class LayerPair:
    """One of the target's layers, and the source's tensors for it."""

    def __init__(self, plan: Plan, layer: Layer, tensors: dict[str, str]) -> None:
        self._plan, self._layer = plan, layer
        self._by_word = {word: plan.source.value(name) for word, name in tensors.items()}
        self._as_stored = {n: self._by_word.get(word, ABSENT) for word, n in layer.parts.items()}
        first = next(iter(tensors.values()))
        self._saved_settings = plan.source.contents.note(first).settings or {}
        self._stated = plan.source.contents.layout_of(first)
        self._ours: Layout = plan.target.contents.layout or "tf"
        self._theirs = self._stated if self._stated and self._stated in FRAMEWORKS else self._ours

    def values(self, transformed: Collection[str]) -> dict[str, Value]:
        """For each of the layer's variables. A transformed one needs only its tensor found."""
        self._compare_settings()
        own_transforms = [name for name in self._as_stored if name in transformed]
        if self._stated is None and not own_transforms:
            self._doubt_layout()
        converted = {} if self._goes_as_stored() else self._converted(self._theirs)
        values = {n: converted.get(n) or self._unconverted(v) for n, v in self._as_stored.items()}
        for name in own_transforms:
            in_any_layout = (self._converted(layout).get(name) for layout in LAYOUTS)
            values[name] = values[name] or next(filter(None, in_any_layout), ABSENT)
        return values

    def _goes_as_stored(self) -> bool:
        wanted = self._plan.target.contents.tensors
        fits = all(v and v.shape == wanted[name].shape for name, v in self._as_stored.items())
        # Only PyTorch's own words show that a source of unknown layout is PyTorch's.
        is_unproven = self._stated is None and self._ours == "torch"
        return self._theirs == self._ours and (fits or is_unproven or self._stated == "given")

    def _converted(self, layout: Layout) -> dict[str, Value]:
        layer, wanted = self._layer, self._plan.target.contents.tensors
        live = {word: Value(wanted[name].shape, name) for word, name in layer.parts.items()}
        theirs = conversion_of(layer.kind, layout, self._by_word)
        ours = conversion_of(layer.kind, self._ours, live)
        if theirs is None or ours is None:
            return {}
        made = convert(
            theirs.parts(self._by_word), theirs, ours, self._saved_settings, layer.settings
        )
        return {name: made[ours.part_called(word) or ""] for word, name in layer.parts.items()}

    def _unconverted(self, value: Value) -> Value:
        """A matrix from another framework goes as it is only into a layer of the user's own."""
        if self._theirs == self._ours or sum(size > 1 for size in value.shape) < 2:
            return value
        is_turned = self._theirs == "torch" and self._stored_word(value) in KERNEL.split()
        if self._layer.kind is None and not is_turned:
            return value
        return value.refused(
            f"it has {FRAMEWORKS[self._theirs]}'s layout, and we know no way from that to this "
            "layer's: give a transform"
        )

    def _stored_word(self, value: Value) -> str:
        return split_path(self._plan.source.stored_name(value.sources[0]))[1]

    def _doubt_layout(self) -> None:
        """Say so where the source does not record its layout, and its words are another's."""
        source, other = self._plan.source, "tf" if self._ours == "torch" else "torch"
        matrices = (value for value in self._by_word.values() if len(value.shape) > 1)
        matrix = next(
            (v for v in matrices if self._stored_word(v) in _TELLING_WORDS[other].split()), None
        )
        if matrix is None or self._layer.kind in (None, STOCK, "embedding"):
            return
        message = (
            f"{source.origin} does not record its layout, and {source.called(matrix.sources[0])} "
            f'is named as in {FRAMEWORKS[other]}. Pass layout="{other}" if its axes are in that '
            f'order too, or else layout="{self._ours}".'
        )
        if matrix not in self._as_stored.values():
            raise UsageError(message)
        self._plan.hints.append(message)
        if len(set(matrix.shape)) < len(matrix.shape):  # or else its shape tells
            self._plan.warnings.append(message)

    def _compare_settings(self) -> None:
        saved, live = self._saved_settings, self._layer.settings
        for key in saved.keys() & live.keys() & set(_SETTINGS_THAT_CHANGE_OUTPUTS):
            if not math.isclose(saved[key], live[key], rel_tol=1e-6):
                change = f"{key} was {saved[key]:g} and is now {live[key]:g}"
                self._plan.changed_settings.setdefault(change, []).append(self._layer.path)

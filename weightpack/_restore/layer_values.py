"""Finds the source's layer for one of the target's, and converts it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from weightpack._core.contents import LAYOUTS, Contents, Layout
from weightpack._core.dtypes import Shape
from weightpack._core.errors import UsageError
from weightpack._model.kinds import attention, conversion_of, settings
from weightpack._model.kinds.attention import Third
from weightpack._model.kinds.conversion import BIAS, KERNEL, convert
from weightpack._model.layers import HALVES, STOCK, Layer, split_path
from weightpack._model.values import ABSENT, Value, squeezed
from weightpack._restore.open_kinds import settle
from weightpack._restore.pairing import Pairing
from weightpack._restore.plan import Plan
from weightpack._restore.source import Source
from weightpack.names import strip_suffix

FRAMEWORKS = {"tf": "TensorFlow", "torch": "PyTorch", "flax": "Flax"}

# Words for a matrix that only one framework uses.
_TELLING_WORDS = {
    "tf": "kernel weights w W depthwise_kernel depthwise_weights recurrent_kernel",
    "torch": "weight weight_ih weight_hh",
}
_ORDERS = ("inputs_first", "outputs_first")
_INNER_LAYER = re.compile("|".join([*attention.PROJECTIONS, *HALVES, r"l\d+"]))
# The halves of a separable convolution may be a sequence of two layers, on either side.
_IN_SEQUENCE = {"0": "depthwise", "1": "pointwise", "depthwise": "0", "pointwise": "1"}
# Words for the same part, in a layer of the user's own.
_SYNONYMS = (f"{KERNEL} gamma scale g".split(), f"{BIAS} beta offset".split())
# What TensorFlow's own layers call their variables, by the kind of layer.
_STOCK_WORDS = {
    "dense": "kernel weights bias biases",
    "convolution": "kernel weights depthwise_kernel depthwise_weights bias biases",
    "transposed_convolution": "kernel weights bias biases",
    "norm": "gamma beta moving_mean moving_variance",
}


class LayerMatch(NamedTuple):
    """One of the target's layers, and the source's tensors for it by their words."""

    layer: Layer
    tensors: dict[str, str]
    is_inferred: bool = False


def live_shape(live: Contents, name: str) -> Shape:
    shape = live.tensors[name].shape
    is_third = isinstance(name, Third) and shape
    return (shape[0] // len(attention.PROJECTIONS), *shape[1:]) if is_third else shape


def source_layers(plan: Plan, pairing: Pairing) -> Iterator[LayerMatch]:
    """Matches each of the target's layers with the source's tensors, by name or structure.

    A tensor that is already paired with a variable goes by the variable's word.
    """
    source, pairs, taken = plan.source, pairing.pairs, set(pairing.pairs.values())
    for layer in plan.target.layers:
        paired = {w: _like(name, pairs[name]) for w, name in layer.parts.items() if name in pairs}
        beside = map(pairing.places.beside.get, layer.parts.values())
        clues = (name for name in (*paired.values(), *beside) if not isinstance(name, Third))
        known = next(filter(None, clues), "")
        found = None if known in source.chosen else source.layer_of.get(known)
        found = found and _same_half(source, found, layer)
        found = found or next(_by_path(plan, pairing, layer), Layer(""))
        rest = {w: name for w, name in found.parts.items() if name not in taken and w not in paired}
        if paired or rest:
            yield LayerMatch(layer, paired | rest)


def _like(variable: str, tensor: str) -> str:
    return Third.of(tensor, variable.number) if isinstance(variable, Third) else tensor


def _same_half(source: Source, found: Layer, layer: Layer) -> Layer:
    """The half of a saved separable convolution that corresponds to `layer`, or else `found`."""
    (scope, _, theirs), ours = found.path.rpartition("/"), layer.path.rpartition("/")[2]
    if (theirs, ours) != HALVES or "pointwise_kernel" not in layer.parts:
        return found
    return source.layers_by_path.get(f"{scope}/{ours}", found)


def _by_path(plan: Plan, pairing: Pairing, layer: Layer) -> Iterator[Layer]:
    source, first = plan.source, next(iter(layer.parts.values()))
    # Where the structure fits, a name such as `dense_2` is too weak to go against it.
    is_weak = pairing.went_by_structure and first not in plan.target.hand_named
    for found in filter(None, map(source.layer_at, _paths(plan, layer, first))):
        names = found.parts.values()
        has_place = any(source.contents.note(name).address for name in names)
        if not (is_weak and has_place and source.chosen.isdisjoint(names)):
            yield found


def _paths(plan: Plan, layer: Layer, first: str) -> Iterator[str]:
    """The paths that the layer may have in a source, best first."""
    yield layer.path
    last, others = layer.path.rpartition("/")[2], plan.target.aliases.get(first)
    # Where one layer stands for several, its variables' names lack the last component.
    is_inner = _INNER_LAYER.fullmatch(last) and last not in split_path(first)[0].split("/")[-2:]
    for other in (*others, first) if others else ():
        if scope := split_path(other)[0]:
            yield f"{scope}/{last}" if is_inner else scope
    if layer.kind == "convolution" and last in _IN_SEQUENCE:
        yield layer.path.removesuffix(last) + _IN_SEQUENCE[last]
    if "units" in layer.settings:  # a source's paths are read without TF1's scope around a cell
        yield re.sub(r"/rnn(?=(/l\d+)?$)", "", layer.path)


class LayerPair:
    """Converts the tensors of a `LayerMatch`."""

    def __init__(self, plan: Plan, layer: Layer, tensors: dict[str, str]) -> None:
        if plan.target.contents.layout == "flax":
            plan.warnings += settle(
                plan.source, plan.target.contents, layer, tensors, plan.transforms
            )
        self._plan, self._layer = plan, layer
        self.turned: set[str] = set()
        self._by_word = {word: plan.source.value(name) for word, name in tensors.items()}
        self.live = {
            w: Value(live_shape(plan.target.contents, n), n) for w, n in layer.parts.items()
        }
        first = max(tensors.values(), key=lambda name: len(plan.source.value(name).shape))
        kind, saved = plan.source.described(first)
        kernel = max((value.shape for value in self.live.values()), key=len)
        self._saved_settings, self._settings = saved, dict(layer.settings)
        if layer.kind == "dense" and kind in (None, STOCK, "dense"):
            self._add_heads(plan.source.value(first).shape, kernel)
        self._conflict = settings.conflict(kind, layer.kind, saved, self._settings)
        self._stated = plan.source.contents.layout_of(first)
        self._ours: Layout = plan.target.contents.layout or "tf"
        self._theirs = self._stated if self._stated and self._stated in FRAMEWORKS else self._ours
        if layer.kind is None and (self._theirs, self._ours) == ("torch", "tf"):
            self._take_kind(kind, is_same_rank=len(kernel) == len(plan.source.value(first).shape))
        if kind != "dense" and self._theirs == self._ours:  # taken for a layer like this one
            saved |= {key: layer.settings[key] for key in _ORDERS if key in layer.settings}
        self._as_stored = {n: self._stored_for(word) for word, n in layer.parts.items()}

    def _take_kind(self, kind: str | None, is_same_rank: bool) -> None:
        """Gives a TF1 graph's layer the saved layer's kind, if its variables have the usual names.

        A graph does not say what its layers are.
        """
        words = self._layer.parts.keys()
        if is_same_rank and words <= set(_STOCK_WORDS.get(kind or "", "").split()):
            self._layer = replace(self._layer, kind=kind)
            self._settings = {k: v for k, v in self._saved_settings.items() if k not in _ORDERS}
            self._settings["depthwise"] = any(word.startswith("depthwise") for word in words)

    def _add_heads(self, theirs: Shape, ours: Shape) -> None:
        """Adds attention's settings to each side whose kernel has an axis for the heads.

        A kernel of shape (1, m, n) gets none, since it may be any dense layer's.
        """
        for shape, known in ((theirs, self._saved_settings), (ours, self._settings)):
            told = attention.settings_of(self._layer.path, shape)
            is_plain = shape[:1] == (1,) and told.get("input_axes") == 1
            if told and not is_plain and known.get("input_axes") in (None, told["input_axes"]):
                known.update(told)

    def _stored_for(self, word: str) -> Value:
        """The stored tensor for one of the live layer's words.

        In a custom layer from another framework, a synonym will do if only one fits.
        """
        if word in self._by_word or self._layer.kind is not None or self._theirs == self._ours:
            return self._by_word.get(word, ABSENT)
        alike = next((words for words in _SYNONYMS if word in words), ())
        found = [value for other, value in self._by_word.items() if other in alike]
        if len(found) != 1 or sum(other in alike for other in self.live) != 1:
            return ABSENT
        sizes = squeezed(found[0].shape)
        if len(set(sizes)) < len(sizes):
            return found[0].refused("nothing says how this layer orders its axes: give a transform")
        return found[0]

    def values(self, transformed: Collection[str]) -> dict[str, Value]:
        """The value for each of the layer's variables. Those in `transformed` need not fit yet."""
        for change in settings.changes(self._saved_settings, self._settings):
            self._plan.changed_settings.setdefault(change, []).append(self._layer.path)
        own_transforms = [name for name in self._as_stored if name in transformed]
        if self._stated is None and not own_transforms:
            self._doubt_layout()
        converted = {} if self._goes_as_stored() else self._converted(self._theirs)
        values = {
            name: converted.get(name) or self._unconverted(self._as_stored[name], self.live[word])
            for word, name in self._layer.parts.items()
        }
        for word, name in self._layer.parts.items():
            if name not in own_transforms and self._fits_only_turned(values[name], self.live[word]):
                values[name] = values[name].transposed()
                self.turned.add(name)
        if self._conflict:
            some = next(iter(self._by_word.values()))
            values = {
                name: value if name in own_transforms else (value or some).refused(self._conflict)
                for name, value in values.items()
            }
        for name in own_transforms:
            in_any_layout = (self._converted(layout).get(name) for layout in LAYOUTS)
            values[name] = values[name] or next(filter(None, in_any_layout), ABSENT)
        return values

    def _fits_only_turned(self, value: Value, live: Value) -> bool:
        """Whether to transpose a matrix that fits only the other way round.

        That is allowed only if the match was inferred, or the caller renamed this very tensor.
        """
        is_reversed = len(live.shape) == 2 and value.shape == live.shape[::-1]
        if not is_reversed or squeezed(value.shape) == squeezed(live.shape) or not self._stated:
            return False
        options, source = self._plan.options, self._plan.source
        stored = source.stored_name(value.sources[0])
        names = (stored, strip_suffix(stored), source.stored.note(stored).label)
        is_named = isinstance(options.rename, Mapping) and any(n in options.rename for n in names)
        return options.match == "infer" or is_named

    def _goes_as_stored(self) -> bool:
        """Whether the tensors need no conversion of their layout."""
        stored = self._as_stored.values()
        fits = all(
            v and v.shape == w.shape for v, w in zip(stored, self.live.values(), strict=True)
        )
        if any(self._saved_settings.get(key) != self._settings.get(key) for key in _ORDERS):
            return False
        # Only PyTorch's own words show that a source of unknown layout is PyTorch's.
        is_unproven = self._stated is None and self._ours == "torch"
        return self._theirs == self._ours and (fits or is_unproven or self._stated == "given")

    def _converted(self, layout: Layout) -> dict[str, Value]:
        layer, live = self._layer, self.live
        theirs = conversion_of(layer.kind, layout, self._by_word)
        ours = conversion_of(layer.kind, self._ours, live)
        if theirs is None or ours is None:
            return {}
        parts, like = theirs.parts(self._by_word), ours.parts(live)
        made = convert(parts, theirs, ours, self._saved_settings, self._settings, like)
        return {name: made[ours.part_called(word) or ""] for word, name in layer.parts.items()}

    def _unconverted(self, value: Value, live: Value) -> Value:
        """The value for a variable that no conversion covers, or a refusal.

        A matrix from another framework is taken as it is only by a layer of the user's own.
        """
        if self._theirs == self._ours:
            return value
        if value and value.shape != live.shape and squeezed(value.shape) == squeezed(live.shape):
            value = value.reshaped(live.shape)
        if len(squeezed(value.shape)) < 2:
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
        """Warns or raises if the source has no recorded layout, but another framework's names."""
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

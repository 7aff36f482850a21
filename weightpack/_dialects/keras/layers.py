"""What a Keras file says of its layers: their classes, settings, order and own state."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from weightpack._core import trees
from weightpack._core.addresses import address_of, parse
from weightpack._core.contents import Contents, Note
from weightpack._core.tensor import Tensor
from weightpack._dialects import classes
from weightpack._dialects.keras import config, counters
from weightpack._model.kinds.settings import from_numbers

OWN_STATE = "own_state"
"""The last component of the name of what a Keras layer saves beside its variables."""

_KERAS1_KERNEL = re.compile(r".*_W(_\d+)?")


class SavedLayers:
    def __init__(self, stored: Contents) -> None:
        self._stored, self._about = stored, stored.metadata.get("keras")
        self._model = config.of_layers(self._about)
        self._inner: dict[int, dict[str, Any]] = {}

    def described(self, name: str) -> tuple[str | None, dict[str, Any]]:
        """The kind and the settings of a tensor's layer, by the configuration or by its class."""
        note, version = self._stored.note(name), config.dig(self._about, "version")
        scheme, steps = address_of(note)
        if scheme not in ("listed", "store"):
            return None, {}
        # A legacy file has the layer's name in the tensor's, and its label may be an older one.
        layer, path = self._model, name if scheme == "listed" else note.label or ""
        for component in path.split("/")[:-1]:
            layer = self._layers_in(layer).get(component, layer)
        kind, numbers = config.described(layer, path, version)
        settings = dict(from_numbers(numbers))
        is_in_class_group = len(steps) > 2 and steps[-3] in counters.LAYER_LISTS
        if kind is None and is_in_class_group and "einsum" not in steps[-2]:
            return classes.described([counters.stem(steps[-2])], lambda key: None)
        is_keras1 = str(version or 1).startswith("1") and _KERAS1_KERNEL.fullmatch(note.label or "")
        if is_keras1 and len(self._stored.tensors[name].shape) > 2:
            is_theanos = config.dig(layer, "config", "dim_ordering") == "th"
            settings |= {"unknown_order": True} if is_theanos else {"inputs_first": True}
        return kind, settings

    def rank(self, label: str) -> int | None:
        """The place of a tensor's outermost layer in the configuration's list of layers."""
        return self._ranks.get(label.partition("/")[0])

    def made_up(self) -> set[str]:
        """Tensors whose layer is called only by its class and a counter, among others like it."""
        if self._model or str(config.dig(self._about, "version")).startswith("3"):
            return set()
        groups: dict[str, str] = {}
        for name, note in self._stored.notes.items():
            scheme, path = address_of(note)
            if scheme == "store" and note.label and set(path) & set(counters.LAYER_LISTS):
                groups[name] = "/".join(path[:-1])
        counts = Counter(map(counters.stem, set(groups.values())))
        return {name for name, path in groups.items() if counts[counters.stem(path)] > 1}

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {name: rank for rank, name in enumerate(self._layers_in(self._model))}

    def _layers_in(self, model: Any) -> dict[str, Any]:
        if id(model) not in self._inner:
            self._inner[id(model)] = config.layers_by_name(model)
        return self._inner[id(model)]


def with_own_states(source: Contents) -> Contents:
    """Packs each layer's assets and adapted settings into one tensor, as a capture does."""
    states: dict[tuple[str, ...], dict[str, dict[str, object]]] = {}
    about = source.metadata.get("keras")
    assets, model = config.dig(about, "assets"), config.of_layers(about)
    for place, text in assets.items() if isinstance(assets, dict) else ():
        *layer, file = parse(place).path or ("",)
        files = states.setdefault(tuple(layer), {}).setdefault("assets", {})
        files[file] = str(text).encode(errors="surrogateescape")
    if model and any(address_of(note).scheme == "store" for note in source.notes.values()):
        for path, attributes in config.adapted_attributes(model):
            states.setdefault(path, {})["attributes"] = attributes
    if not states:
        return source
    source = replace(source, tensors=dict(source.tensors), notes=dict(source.notes))
    for layer_path, state in states.items():
        name = "/".join([*layer_path, OWN_STATE])
        source.tensors[f"assets/{name}"] = trees.pack(state, source.origin)
        source.notes[f"assets/{name}"] = Note(address=f"store:{name}")
    return source


def joined_own_state(
    source: Contents, parts: Mapping[str, str], live: Tensor
) -> tuple[Tensor, bool]:
    """One layer's saved `parts` as its own state, and whether that has all that the `live` one has.

    A `.weights.h5` file has no assets.
    """
    arrays = {key: source.tensors[name].read() for key, name in parts.items()}
    state = trees.unpack(arrays.pop(OWN_STATE), source.origin) if OWN_STATE in arrays else {}
    is_whole = bool(state) or not trees.unpack(live.read(), "the target").get("assets")
    return trees.pack({**state, "variables": arrays}, source.origin), is_whole

"""Has a Keras layer do its own part of saving and loading."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from weightpack._core import trees
from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import Array
from weightpack._core.errors import damaged
from weightpack._dialects.keras.layers import OWN_STATE
from weightpack._tracked.saveables import Saved
from weightpack._tracked.variables import inherits, is_eager, is_variable


class Hooks:
    """What one layer's own saving gives, sorted into its variables and the rest."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.variables = own_variables(layer)
        self.stored = {str(index): variable for index, variable in enumerate(self.variables)}
        self.implied: list[Any] = []
        """Variables that it does not store, such as an adapter that it merges into its kernel."""
        self.own_state: Saved | None = None
        if not all(map(is_eager, self.variables)):
            return
        state = {"assets": self._assets(), "attributes": _adapted_attributes(layer)}
        if self._overrides("save_own_variables"):
            state["variables"] = self._sort(self._store())
        if any(state.values()):
            self.own_state = Saved(OWN_STATE, trees.pack(state, f"Layer {layer.name!r}"), self)

    @property
    def lack(self) -> str | None:
        """What to object if a source lacks the layer's own state. None if it needs none."""
        if has_vocabulary(self.layer) and self.layer.get_vocabulary(include_special_tokens=False):
            return None
        if any(_adapted_attributes(self.layer).values()):
            return None
        return (
            f"lacks what the layer {self.layer.name!r} keeps beside its weights, such as a "
            "vocabulary. Adapt or set it first, or restore from a capture or a .keras file."
        )

    def _overrides(self, method: str) -> bool:
        owner = next((base for base in type(self.layer).__mro__ if method in vars(base)), None)
        return owner is not None and not (_is_keras(owner) and owner.__name__ in ("Layer", "Model"))

    def _store(self) -> dict[str, Any]:
        store: dict[str, Any] = {}
        with suppress(AttributeError, ValueError):  # it is not built, or not adapted
            self.layer.save_own_variables(store)
        return store

    def _sort(self, store: dict[str, Any]) -> dict[str, Any]:
        """Fills in `stored` and `implied`, and gives what belongs to no variable."""
        self.stored = {key: value for key, value in store.items() if is_variable(value)}
        self.implied = [v for v in self.variables if not any(v is s for s in self.stored.values())]
        rest = {}
        for key, value in store.items():
            if key in self.stored:
                continue
            array = as_tensor(value, f"Layer {self.layer.name!r}").array
            alike = (i for i, v in enumerate(self.implied) if tuple(v.shape) == array.shape)
            if str(key).isdecimal() and (index := next(alike, None)) is not None:
                self.stored[key] = self.implied.pop(index)
            else:
                rest[key] = array
        return rest

    def _assets(self) -> dict[str, bytes]:
        if not self._overrides("save_assets"):
            return {}
        with tempfile.TemporaryDirectory() as folder:
            self.layer.save_assets(folder)
            files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    @property
    def loads_itself(self) -> bool:
        return self._overrides("load_own_variables")

    @property
    def has_custom_loading(self) -> bool:
        return self.loads_itself and not _is_keras(type(self.layer).load_own_variables)

    def load(self, variables: Mapping[str, Array], state: Mapping[str, Any]) -> None:
        if self.loads_itself and (variables or state.get("variables")):
            self.layer.load_own_variables(
                {**self._store(), **variables, **state.get("variables", {})}
            )
        if state.get("assets"):
            with tempfile.TemporaryDirectory() as folder:
                for name, data in state["assets"].items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(data)
                self.layer.load_assets(folder)
        for attribute in _adapted_attributes(self.layer).keys() & state.get("attributes", {}):
            setattr(self.layer, attribute, state["attributes"][attribute])

    def refresh(self, was_loaded_by_itself: bool) -> None:
        """Has the layer bring up to date whatever it derives from its variables."""
        if self.has_custom_loading and not was_loaded_by_itself and not self.implied:
            store = {
                key: np.array(as_tensor(value, key).array) for key, value in self._store().items()
            }
            self.layer.load_own_variables(store)
        if hasattr(self.layer, "finalize_state") and all(map(is_eager, self.variables)):
            self.layer.finalize_state()


def checked_state(packed: Array, where: str) -> dict[str, Any]:
    """Unpacks a layer's own state, and refuses assets with paths that leave their folder."""
    state = trees.unpack(packed, where)
    if not isinstance(state, dict) or not all(isinstance(each, dict) for each in state.values()):
        raise damaged(where, "expected a layer's own state")
    for name, data in state.get("assets", {}).items():
        path = PurePosixPath(str(name))
        if not isinstance(data, bytes):
            raise damaged(where, f"expected bytes as its asset {name!r}")
        if path.is_absolute() or ".." in path.parts or {*"\\:\0"} & {*str(name)}:
            raise damaged(where, f"its asset {name!r} would lie outside its folder")
    return state


def own_variables(layer: Any) -> list[Any]:
    if has_vocabulary(layer):  # its variables come and go as it is adapted
        return []
    kind = "variables" if hasattr(layer, "_trainable_variables") else "weights"
    both = (*getattr(layer, f"_trainable_{kind}"), *getattr(layer, f"_non_trainable_{kind}"))
    return list(filter(is_variable, both))


def has_vocabulary(layer: Any) -> bool:
    return inherits(layer, "IndexLookup", "TextVectorization")


def _adapted_attributes(layer: Any) -> dict[str, Any]:
    """What Keras 3 learns in `adapt`, and saves only in the model's configuration."""
    is_adapted = inherits(layer, "Discretization") and layer.num_bins and not layer.weights
    return {"bin_boundaries": layer.bin_boundaries} if is_adapted else {}


def _is_keras(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] in ("keras", "tf_keras")

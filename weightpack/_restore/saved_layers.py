"""What a source knows of the layer that held a tensor: its kind and its settings."""

from typing import Any

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents
from weightpack._dialects.keras import config

# What a part of a tensor's name says of its layer.
_TELLING_NAMES: dict[str, dict[str, float]] = {
    "cudnn_compatible_lstm_cell": {"forget_bias": 0},
    "layer_norm_basic_lstm_cell": {"normalizes_gates": 1},
    "einsum_dense": {"einsum": 1},
    "weight_ih": {"reset_after": 1},
    "weight_hh": {"reset_after": 1},
}


class SavedLayers:
    def __init__(self, stored: Contents) -> None:
        self._stored, self._about = stored, stored.metadata.get("keras")
        self._inner: dict[int, dict[str, Any]] = {}

    def of(self, name: str) -> tuple[str | None, dict[str, float]]:
        """The kind and the settings of a tensor's layer.

        They come from a capture's notes or a Keras configuration, and a few from the name.
        """
        note = self._stored.note(name)
        spelled = f"{name} {note.label} {note.address}"
        told = {k: v for w, each in _TELLING_NAMES.items() if w in spelled for k, v in each.items()}
        kind, settings = (note.kind, note.settings or {}) if note.kind else self._configured(name)
        return kind, {**told, **settings}

    def _configured(self, name: str) -> tuple[str | None, dict[str, float]]:
        note, layer = self._stored.note(name), config.dig(self._about, "model_config")
        # A legacy file has the layer's name in the tensor's, and its label may be an older one.
        path = {"listed": name, "store": note.label}.get(address_of(note).scheme) or ""
        for component in path.split("/")[:-1]:
            layer = self._layers_in(layer).get(component, layer)
        return config.described(layer, path, config.dig(self._about, "version"))

    def _layers_in(self, model: Any) -> dict[str, Any]:
        if id(model) not in self._inner:
            self._inner[id(model)] = config.layers_by_name(model)
        return self._inner[id(model)]

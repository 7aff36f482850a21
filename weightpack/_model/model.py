"""A model as a restore sees it, whether it is in a file or alive."""

from dataclasses import dataclass, field
from functools import cached_property

from weightpack._core.contents import Contents
from weightpack._model.layers import Layer


@dataclass(kw_only=True)
class Model:
    contents: Contents
    """The tensors, with their roles."""
    layers: list[Layer] = field(default_factory=list)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """The other names that each tensor may have on the other side, best first."""
    hand_named: set[str] = field(default_factory=set)
    """Tensors of layers that the user gave a name, unlike `dense_2`."""
    tied: dict[str, str] = field(default_factory=dict)
    """From each further name of a shared weight to its first."""

    @cached_property
    def layers_by_path(self) -> dict[str, Layer]:
        return {layer.path: layer for layer in self.layers}

    @cached_property
    def layer_of(self) -> dict[str, Layer]:
        """The layer that has each tensor."""
        return {name: layer for layer in self.layers for name in layer.parts.values()}

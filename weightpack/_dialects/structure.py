"""A live model as its framework's own files see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from weightpack._dialects.objects import Graph


@dataclass(eq=False)
class Holder:
    """A Keras layer, as Keras's own files see it. Variables go by their names in the target."""

    classes: list[str]
    """Its class and then the base classes, in snake case."""
    stored: dict[str, str] = field(default_factory=dict)
    """Its own variables, by their keys in a `.weights.h5` file."""
    implied: list[str] = field(default_factory=list)
    """Its own variables that it does not store, but sets as it loads the others."""
    own_state: str | None = None
    """The variable that stands for whatever else it saves, such as a vocabulary."""
    listed: dict[str, str] = field(default_factory=dict)
    """Its weights and its inner layers', in a legacy file's order, each with its label."""
    layers: list[Holder] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    """Holders, and lists and dicts of them."""
    variables: list[str] = field(default_factory=list)
    """All its variables, with those of its inner layers."""


@dataclass
class Structure:
    graph: Graph
    model: Holder | None = None
    is_keras3: bool = False
    trainable: list[str] = field(default_factory=list)
    unsorted_dicts: list[dict[str, Holder]] = field(default_factory=list)

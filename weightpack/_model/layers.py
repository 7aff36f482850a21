"""A layer of either side, and a pair of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from weightpack._core.contents import Layout
from weightpack._core.dtypes import Shape
from weightpack._model.values import Value

Settings = Mapping[str, Any]
"""Numbers and words, such as an epsilon or an activation. What is absent is unknown."""

STOCK = "stock"
"""The kind of a framework's own layer for which we have no conversion."""
RECURRENT = ("lstm", "gru", "rnn")
HALVES = ("depthwise", "pointwise")
"""A separable convolution `X` is the two layers `X/depthwise` and `X/pointwise`."""
PROJECTIONS = ("query", "key", "value")
"""Attention `X` is four dense layers: these three below `X`, and `X/output`."""


@dataclass(frozen=True, eq=False)
class Layer:
    path: str
    """Its place in the model, spelled alike for every framework, as in `encoder/rnn/l1/forward`."""
    parts: Mapping[str, str]
    """The name of each tensor, by its word, such as `kernel` or `bias`."""
    shapes: Mapping[str, Shape]
    """The shape of each part's tensor."""
    thirds: Mapping[str, int] = field(default_factory=dict)
    """For a part that is fused with those of the other two projections, which third it has."""
    kind: str | None = None
    """A conversion's kind, or `STOCK`. None for a user's own layer, or where nothing says."""
    settings: Settings = field(default_factory=dict)
    layout: Layout | None = None
    is_layout_stated: bool = True
    """False if `layout` is only what the words of its parts suggest."""
    is_certain: bool = False
    """Whether its tensors are known to be one layer's, and don't merely share a scope."""
    title: str = ""
    """What its model called it, where a file keeps it at another path."""
    rank: int | None = None
    """Its place in the running order, where a graph shows it."""
    fed_by: tuple[int, ...] = ()
    """The ranks of the nearest layers whose outputs reach it."""
    saved_words: Mapping[str, str] = field(default_factory=dict)
    """The file's word for each part, where a rename or the structure gave it another."""

    @property
    def first(self) -> str:
        return next(iter(self.parts.values()))

    @property
    def main(self) -> str:
        """The word for the part with the most axes, which is the kernel if there is one."""
        return max(self.shapes, key=lambda word: (len(self.shapes[word]), word != "bias"))

    def saved_word(self, word: str) -> str:
        return self.saved_words.get(word, word)

    def narrowed(self, words: Mapping[str, str]) -> "Layer":
        """The layer with only some of its parts. `words` leads from each new word to the old."""
        if words.keys() == self.parts.keys() and all(new == old for new, old in words.items()):
            return self
        return replace(
            self,
            parts={new: self.parts[old] for new, old in words.items()},
            shapes={new: self.shapes[old] for new, old in words.items()},
            thirds={new: self.thirds[old] for new, old in words.items() if old in self.thirds},
            saved_words={new: self.saved_word(old) for new, old in words.items()},
        )

    def value(self, word: str) -> Value:
        whole = Value(self.shapes[word], self.parts[word])
        if word not in self.thirds:
            return whole
        outputs = -1 if self.layout in ("tf", "flax") else 0
        return whole.split(len(PROJECTIONS), outputs)[self.thirds[word]]

    def values(self) -> dict[str, Value]:
        return {word: self.value(word) for word in self.parts}


class Pair(NamedTuple):
    """A layer of the source, and the target's layer that it fills."""

    theirs: Layer
    ours: Layer
    evidence: Literal["rename", "structure", "name", "inference"]

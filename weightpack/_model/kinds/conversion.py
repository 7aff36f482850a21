"""How one framework holds one kind of layer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from weightpack._core.contents import Layout
from weightpack._model.layers import Settings
from weightpack._model.values import ABSENT, Value

KERNEL = "kernel weight weights w W"
BIAS = "bias biases b"

# How a live layer stores its tensors, which is no clue to how the source's did.
_ONLY_OURS = ("inputs_first", "outputs_first", "forget_bias")


class Parts(dict[str, Value]):
    def __missing__(self, part: str) -> Value:
        return ABSENT


Step = Callable[[Parts, Settings], Mapping[str, Value]]
"""Gives the parts that it changes. The others pass as they are."""


def unchanged(parts: Parts, settings: Settings) -> Mapping[str, Value]:
    return {}


class Conversion(NamedTuple):
    """Converts one kind of layer to and from its neutral layout.

    The neutral layout is that of Keras 3, unless the kind's module says otherwise.
    """

    kind: str
    layouts: tuple[Layout, ...]
    words: Mapping[str, str]
    """For each part, what it may be called."""
    to_neutral: Step = unchanged
    from_neutral: Step = unchanged
    fits: Callable[[Parts], bool] = bool
    """Whether it applies to these parts. Of a kind's conversions, the first to fit is used."""
    refit: Callable[[Parts, Parts, Parts, Settings], Mapping[str, Value]] | None = None
    """A last step, which also sees the shapes of the source's parts and of the live layer's."""

    def part_called(self, word: str) -> str | None:
        return next((part for part, words in self.words.items() if word in words.split(" ")), None)

    def parts(self, by_word: Mapping[str, Value]) -> Parts:
        parts = Parts()
        for word, value in by_word.items():
            if (part := self.part_called(word)) is None:
                continue
            if part in parts:
                rivals = f"{parts[part].sources[0]!r} or {value.sources[0]!r}"
                value = value.refused(f"it could be {rivals}: say which with rename=")
            parts[part] = value
        return parts


def convert(
    parts: Parts, theirs: Conversion, ours: Conversion, saved: Settings, live: Settings, like: Parts
) -> Parts:
    """Converts the source's parts to the live layer's layout, by way of the neutral one.

    `like` has the live layer's shapes. Live settings stand in for those that the source lacks.
    """
    assumed = {key: value for key, value in live.items() if key not in _ONLY_OURS}
    neutral = Parts({**parts, **theirs.to_neutral(parts, {**assumed, **saved})})
    made = Parts({**neutral, **ours.from_neutral(neutral, live)})
    return Parts({**made, **ours.refit(made, parts, like, live)}) if ours.refit else made

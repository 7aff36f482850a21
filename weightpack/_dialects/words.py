"""What a layer's name says: its words, its numbers, and the family that it is one of."""

import re
from collections.abc import Collection
from typing import NamedTuple

# These tell a layer's class, which its shapes have told already.
_CLASSES = """batch bn conv convolution cell connected dense depthwise einsum embed
embedding fc fully gn gru linear ln lstm norm normalization rms rnn separable transpose variable"""
_CLASS_WORDS = frozenset(_CLASSES.split())
_WEAK_WORDS = (_CLASS_WORDS - {"depthwise", "embed", "embedding"}) | {"layer", "layers"}
_IN_CLASS_NAMES = {"layer", "group", "multi", "head", "dot", "product", "attention"}
_ABBREVIATIONS = {
    **dict.fromkeys(("q", "wq"), "query"),
    **dict.fromkeys(("k", "wk"), "key"),
    **dict.fromkeys(("v", "wv"), "value"),
    **dict.fromkeys(("o", "wo", "out"), "output"),
    "attn": "attention",
    "dw": "depthwise",
    "pw": "pointwise",
}
_SHORTEST_PREFIX = 3

_DIMENSIONS = re.compile(r"(?<=conv|tion|norm)[123]d", re.IGNORECASE)  # as in `Conv2D`
# A kernel's size is a word, and a letter after a digit goes on counting, as in `block2a`.
_TOKEN = re.compile(
    r"(?P<size>\d+x\d+)|(?P<number>\d{1,18})|(?<=\d)(?P<letter>[a-z])(?![a-z])"
    r"|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+"
)


class Number(NamedTuple):
    value: int
    after: str
    """The word before it."""


class Component(NamedTuple):
    """One component of a path."""

    words: tuple[str, ...]
    numbers: tuple[Number, ...]

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(number.value for number in self.numbers)


class Name:
    def __init__(self, path: str) -> None:
        self.components = tuple(filter(None, path.split("/")))
        self.steps, word = [], ""
        for component in self.components:
            words, numbers = [], []
            for token in _TOKEN.finditer(_DIMENSIONS.sub("_", component)):
                if token["number"] or token["letter"]:
                    numbers.append(Number(int(token[0], 10 if token["number"] else 36), word))
                else:
                    words.append(word := _ABBREVIATIONS.get(token[0].lower(), token[0].lower()))
            self.steps.append(Component(tuple(words), tuple(numbers)))
        self.family = tuple(step.words for step in self.steps)
        self.numbers = tuple(step.values for step in self.steps)
        self.words = frozenset(word for words in self.family for word in words)

    @property
    def last(self) -> Component:
        return self.steps[-1] if self.steps else Component((), ())


def is_counter(component: str) -> bool:
    """Whether a framework may have made it up from a class, as it does `conv2d_3`."""
    words = set(Name(component).words)
    has_form = re.fullmatch(r"\D*(_\d+)?", _DIMENSIONS.sub("", component))
    others = words - _CLASS_WORDS
    return bool(has_form and (words != others or "multi" in words) and others <= _IN_CLASS_NAMES)


def telling(words: frozenset[str]) -> frozenset[str]:
    return words - _WEAK_WORDS


def synonyms(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """From a word of one side to the other side's shorter form of it, as `pooler` to `pool`."""
    found: dict[str, list[str]] = {}
    for longer, shorter in ((theirs, ours), (ours, theirs)):
        for word in (word for word in longer if word not in shorter):
            for prefix in (word[:size] for size in range(_SHORTEST_PREFIX, len(word))):
                if prefix in shorter and prefix not in _WEAK_WORDS:
                    found.setdefault(prefix, []).append(word)
    return {words[0]: prefix for prefix, words in found.items() if len(words) == 1}

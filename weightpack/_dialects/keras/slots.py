"""Pairs a Keras optimizer's variables with their weights, by label, by order or by shape."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from weightpack._core.dtypes import Shape
from weightpack._dialects import optimizer_names
from weightpack._model.optimizers import families

Key = TypeVar("Key")
Value = TypeVar("Value")
Order = list[tuple[str, int]]
"""For each of an optimizer's slots, its kind and its weight's number."""

STATISTIC = re.compile(r"(moving|running)_(mean|variance|std)(_\d+)?$")
NUMBERED = re.compile(r"(?P<word>m|v|vhat|moment|(delta_)?accumulator)_(?P<number>\d{1,6})(_\d+)?")
"""How Keras 2.2.5 and 2.3 name a slot: for its kind and its weight's number."""

_LATER_WORDS = {
    ("SGD", "moment"): "momentum",
    ("RMSprop", "accumulator"): "rms",
    ("Adadelta", "accumulator"): "accum_grad",
    ("Adadelta", "delta_accumulator"): "accum_var",
}


def unique(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, Value]:
    """A dict of those keys that stand for one value only."""
    found: dict[Key, Value] = {}
    clashes = {key for key, value in pairs if found.setdefault(key, value) != value}
    return {key: value for key, value in found.items() if key not in clashes}


class Labels:
    """Reads the weight and the kind of slot out of the name that Keras gave a slot."""

    def __init__(self, labels: Iterable[tuple[str, str]]) -> None:
        """Takes pairs of a weight's label and its name."""
        labels = list(labels)
        self._weights = unique(labels)
        self._flattened = unique((label.replace("/", "_"), name) for label, name in labels)

    def parse(self, label: str) -> tuple[str, str] | None:
        """The weight's name and the kind of slot, or None if the label quotes no weight."""
        parts = label.split("/")
        for start in range(min(len(parts), 4)):  # past a prefix such as training/Adam
            first, *rest = parts[start:]
            weight = self._weights.get("/".join(rest))  # Adam/m/W, of Keras 2.11
            if weight and (start or first in (*optimizer_names.SLOT_WORDS, "average")):
                return weight, first
        for start in range(min(len(parts), 4)):
            if weight := self._weights.get("/".join(parts[start:-1])):  # Adam/W/m
                return weight, parts[-1]
        words = parts[-1].split("_")
        for length in (1, 2, 3):  # adam/W_momentum, adam/W_velocity_hat
            if weight := self._flattened.get("_".join(words[:-length])):
                return weight, "_".join(words[-length:])
        return None


def interleaved(shapes: Sequence[Shape]) -> Iterator[Order]:
    """Each way to read these as Adam's slots in Keras 2.11 or later.

    The order is m0, v0, m1, v1 and so on. One more variable for each weight may come before
    those (summed gradients, or an average that is not known for one), and one after (amsgrad's).
    """
    for before, after in ((0, 0), (0, 1), (1, 0), (1, 1)):
        numbers = range(len(shapes) // (2 + before + after))
        layout = [("extra", number) for number in numbers] * before
        layout += [(kind, number) for number in numbers for kind in "mv"]
        layout += [("vhat", number) for number in numbers] * after
        if _consistent(layout, shapes):
            yield layout


def blocked(shapes: Sequence[Shape]) -> Iterator[Order]:
    """Each way to read these as Adam's slots up to Keras 2.10: all of m, then all of v."""
    for words in (("m", "v"), ("m", "v", "vhat"), ("m", "v", "placeholder")):
        layout = [(word, number) for word in words for number in range(len(shapes) // len(words))]
        if _consistent(layout, shapes):
            yield layout


def unnamed_blocks(shapes: Sequence[Shape], counts: Iterable[int]) -> Iterator[Order]:
    """Each way to read these as so many runs of slots, with one for each weight in a run."""
    for count in counts:
        layout = [("unnamed", number) for number in range(len(shapes) // count)] * count
        if _consistent(layout, shapes):
            yield layout


def unnamed(leaves: Sequence[str], shapes: Sequence[Shape], kind: str | None) -> list[Order]:
    """Each way to read slots that are not named for their weights, as up to Keras 2.3."""
    matches = [match for leaf in leaves if (match := NUMBERED.fullmatch(leaf))]
    if not matches or len(matches) != len(leaves):
        return list(blocked(shapes)) if optimizer_names.may_keep_moments(kind) else []
    family = families.family_of_kind(kind)
    layout = [
        (_LATER_WORDS.get((family.name if family else "", m["word"]), m["word"]), int(m["number"]))
        for m in matches
    ]
    stored = dict(zip(layout, shapes, strict=True))
    if any(word == "vhat" and stored.get(("m", n)) != stored[word, n] for word, n in layout):
        layout = [("placeholder" if word == "vhat" else word, n) for word, n in layout]
    numbers = {number for word, number in layout if word != "placeholder"}
    is_whole = numbers == set(range(len(numbers))) == {number for _, number in layout}
    return [layout] if is_whole and _consistent(layout, shapes) else []


def among(wanted: Sequence[Shape], weights: Mapping[str, Shape]) -> list[str | None] | None:
    """The weights that have these shapes in this order, where the others may be frozen.

    An item is None if several weights fit there. The result is None if the shapes don't occur.
    """

    def earliest(shapes: Iterable[Shape], names: Iterator[str]) -> list[str | None]:
        return [next((name for name in names if weights[name] == shape), None) for shape in shapes]

    first = earliest(wanted, iter(weights))
    last = earliest(reversed(wanted), reversed(list(weights)))[::-1]
    if None in first:
        return None
    return [one if one == other else None for one, other in zip(first, last, strict=True)]


def weight_shapes(layout: Order, shapes: Sequence[Shape]) -> list[Shape]:
    pairs = zip(layout, shapes, strict=True)
    by_number = {number: shape for (kind, number), shape in pairs if kind != "placeholder"}
    return [by_number[number] for number in sorted(by_number)]


def all_occur(needed: Iterable[Shape], weights: Mapping[str, Shape]) -> bool:
    return not Counter(needed) - Counter(weights.values())


def _consistent(layout: Order, shapes: Sequence[Shape]) -> bool:
    seen: dict[int, Shape] = {}
    return 0 < len(layout) == len(shapes) and all(
        shape in (((), (1,)) if kind == "placeholder" else (seen.setdefault(number, shape),))
        for (kind, number), shape in zip(layout, shapes, strict=True)
    )

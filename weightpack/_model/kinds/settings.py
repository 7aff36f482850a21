"""What it means when a source's layer and a live one differ in kind or in a setting."""

import math
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

from weightpack._model.layers import STOCK, Layer, Settings

_ALIKE = {"dense", "convolution"}  # where the kernel is of size 1
_IRRECONCILABLE = {
    "reset_after": "the source's GRU has reset_after={0} and this one reset_after={1}: it applies "
    "the reset gate at another point",
    "rms": "one is an RMS norm and the other subtracts the mean",
    "rms_scaling": "only one has rms_scaling=True, which divides by the standard deviation and "
    "leaves the mean in",
    "statistics": "the source's is a {0} norm and this one a {1} norm: it averages over other axes",
    "heads": "the source's attention has {0} heads and this one {1}",
}
# No layer of another layout has these, so there they need not be stated to be off.
_OF_ONE_LAYOUT = {"rms_scaling": False}


def why_unlike(key: str, saved: object, live: object) -> str:
    as_type = {"heads": "{:g}".format, "statistics": str}.get(key, bool)
    difference = _IRRECONCILABLE[key].format(as_type(saved), as_type(live))  # type: ignore[operator]
    return f"{difference}, so no weights give the same outputs"


def conflict(theirs: Layer, ours: Layer) -> str | None:
    """Why one layer can't take the weights of the other, if it can't."""
    kinds = {theirs.kind, ours.kind}
    if len(kinds) > 1 and kinds != _ALIKE and kinds.isdisjoint((None, STOCK)):
        return (
            f"the source's layer is of kind {theirs.kind!r} and this one of kind {ours.kind!r}: "
            "pair it with another by rename=, or give a transform"
        )
    implied = _OF_ONE_LAYOUT if theirs.layout != ours.layout else {}
    saved, live = {**implied, **theirs.settings}, {**implied, **ours.settings}
    unlike = (k for k in _IRRECONCILABLE if k in saved and k in live and saved[k] != live[k])
    return next((why_unlike(key, saved[key], live[key]) for key in unlike), None)


def as_numbers(settings: Settings) -> dict[str, float]:
    """The settings as a header stores them, which holds only numbers.

    A word is `key=word: 1`. A tuple's members are `key.0` and so on, with -1 for a free size.
    """
    numbers: dict[str, float] = {}
    for key, value in settings.items():
        if isinstance(value, str):
            numbers[f"{key}={value}"] = 1.0
        elif isinstance(value, tuple):
            numbers |= as_numbers({f"{key}.{i}": each for i, each in enumerate(value)})
        else:
            numbers[key] = -1.0 if value is None else float(value)
    return numbers


def from_numbers(stored: Mapping[str, float]) -> Settings:
    settings: dict[str, Any] = {}
    for name, number in stored.items():
        key, is_word, word = name.partition("=")
        if is_word or "." not in key:
            settings[key] = word if is_word else number
        elif (key := key.partition(".")[0]) not in settings:
            settings[key] = _members(stored, key) or tuple(
                takewhile(bool, (_members(stored, f"{key}.{axis}") for axis in count()))
            )
    return settings


def _members(stored: Mapping[str, float], key: str) -> tuple[int, ...]:
    numbers = (stored.get(f"{key}.{index}", math.nan) for index in count())
    return tuple(map(int, takewhile(math.isfinite, numbers)))

"""What it means when a source's layer and a live one differ in kind or in a setting."""

import math
from collections.abc import Iterator, Mapping

from weightpack._model.layers import STOCK, Layer, Settings

_ALIKE = {"dense", "convolution"}  # where the kernel is of size 1
_CHANGING_OUTPUTS = (
    *("epsilon", "norm_groups", "forget_bias", "add_zero_attn"),
    *("activation", "recurrent_activation"),
)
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


def changes(saved: Settings, live: Settings) -> Iterator[str]:
    """Describes each changed setting that alters the outputs, and that the user can set back."""
    for key in (key for key in _CHANGING_OUTPUTS if key in saved and key in live):
        before, now = saved[key], live[key]
        if isinstance(before, str) or isinstance(now, str):
            yield from [f"{key} was {before} and is now {now}"] * (before != now)
        elif not math.isclose(before, now, rel_tol=1e-6):
            yield f"{key} was {before:g} and is now {now:g}"


def as_numbers(settings: Settings) -> dict[str, float]:
    """The settings as a header stores them. It holds only numbers, so a word is `key=word: 1`."""
    return dict(
        (f"{key}={value}", 1.0) if isinstance(value, str) else (key, float(value))
        for key, value in settings.items()
    )


def from_numbers(stored: Mapping[str, float]) -> Settings:
    split = ((*key.partition("="), number) for key, number in stored.items())
    return {key: word if is_word else number for key, is_word, word, number in split}

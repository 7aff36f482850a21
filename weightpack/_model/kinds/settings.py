"""What it means when a source's layer and a live one differ in kind or in a setting."""

import math
from collections.abc import Iterator

from weightpack._model.kinds.conversion import Settings
from weightpack._model.layers import STOCK

_ALIKE = {"dense", "convolution"}  # where the kernel is of size 1
_CHANGING_OUTPUTS = ("epsilon", "norm_groups", "forget_bias", "add_zero_attn")
_IRRECONCILABLE = {
    "reset_after": "the source's GRU has reset_after={0} and this one reset_after={1}: it applies "
    "the reset gate at another point",
    "rms": "one is an RMS norm and the other subtracts the mean",
    "heads": "the source's attention has {0} heads and this one {1}",
}


def why_unlike(key: str, saved: float, live: float) -> str:
    shown = (f"{each:g}" if key == "heads" else bool(each) for each in (saved, live))
    return f"{_IRRECONCILABLE[key].format(*shown)}, so no weights give the same outputs"


def conflict(theirs: str | None, ours: str | None, saved: Settings, live: Settings) -> str | None:
    """Why a layer of one kind can't take the weights of another, if it can't."""
    kinds = {theirs, ours}
    if len(kinds) > 1 and kinds != _ALIKE and kinds.isdisjoint((None, STOCK)):
        return (
            f"the source's layer is of kind {theirs!r} and this one of kind {ours!r}: pair it "
            "with another by rename=, or give a transform"
        )
    unlike = (k for k in _IRRECONCILABLE if k in saved and k in live and saved[k] != live[k])
    return next((why_unlike(key, saved[key], live[key]) for key in unlike), None)


def changes(saved: Settings, live: Settings) -> Iterator[str]:
    """Describes each changed setting that alters the outputs, and that the user can set back.

    A setting that is a word is stored as `key=word`.
    """
    for key in _CHANGING_OUTPUTS:
        if key in saved and key in live and not math.isclose(saved[key], live[key], rel_tol=1e-6):
            yield f"{key} was {saved[key]:g} and is now {live[key]:g}"
    before, now = (dict(k.split("=", 1) for k in each if "=" in k) for each in (saved, live))
    for key, word in before.items():
        if now.get(key, word) != word:
            yield f"{key} was {word} and is now {now[key]}"


def as_numbers(settings: Settings) -> dict[str, float]:
    return dict(settings)

"""Attention is four dense layers: `X/query`, `X/key`, `X/value` and `X/output`.

PyTorch fuses the first three into one tensor, of which each of those layers then has a third.
"""

from __future__ import annotations

from weightpack._core.dtypes import Shape

PROJECTIONS = ("query", "key", "value")
OUTPUT = "output"

_FUSED = {"in_proj_weight": "weight", "in_proj_bias": "bias"}
_APART = {
    "q_proj_weight": ("query", "weight"),
    "k_proj_weight": ("key", "weight"),
    "v_proj_weight": ("value", "weight"),
    "bias_k": ("key", "bias_k"),
    "bias_v": ("value", "bias_v"),
}


class Third(str):
    """The name of a fused tensor, in a layer that has only one third of it."""

    number: int

    @classmethod
    def of(cls, name: str, number: int) -> Third:
        third = cls(name)
        third.number = number
        return third


def projections(name: str, word: str) -> list[tuple[str, str, str]]:
    """The (projection, word, name) of each layer that shares a tensor of PyTorch's attention."""
    if word in _FUSED:
        return [(each, _FUSED[word], Third.of(name, n)) for n, each in enumerate(PROJECTIONS)]
    return [(*_APART[word], name)] if word in _APART else []


def settings_of(path: str, kernel: Shape) -> dict[str, float]:
    """What a projection's name says of a kernel that has an axis for the heads."""
    projection = path.rpartition("/")[2]
    if len(kernel) != 3:
        return {}
    if projection in PROJECTIONS:
        return {"input_axes": 1, "heads": kernel[1]}
    return {"input_axes": 2, "heads": kernel[0]} if projection == OUTPUT else {}

"""Dense layers and embeddings. A neutral kernel is a matrix of inputs by outputs."""

from weightpack._layouts.conversion import BIAS, KERNEL, Conversion, Parts, Settings
from weightpack._layouts.values import Value

_WORDS = {"kernel": KERNEL, "bias": BIAS}


def _as_matrix(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {"kernel": parts["kernel"].with_rank(2)}


def _transposed(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {"kernel": parts["kernel"].transposed()}


CONVERSIONS = (
    Conversion("dense", ("tf", "flax"), _WORDS, _as_matrix),
    Conversion("dense", ("torch",), _WORDS, _transposed, _transposed),
    # The last word is empty, since TF1 names an embedding's only variable for the layer itself.
    Conversion(
        "embedding", ("tf", "torch", "flax"), {"table": "embeddings embedding weight weights "}
    ),
)

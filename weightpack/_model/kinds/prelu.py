"""PReLU. The neutral slopes are a vector: one for each channel, or one for all."""

from weightpack._model.kinds.conversion import Conversion, Parts
from weightpack._model.layers import Settings
from weightpack._model.values import Value, squeezed

_WORDS = {"slopes": "alpha alphas weight negative_slope"}


def _by_channel(slopes: Value, layer: Value) -> Value:
    if not squeezed(layer.shape[:-1]):
        return slopes
    return slopes.refused(
        f"a PReLU of shape {layer.shape} has slopes along other axes than the last, and the other "
        "has one for each channel: set shared_axes, or give a transform"
    )


def _as_vector(parts: Parts, settings: Settings) -> dict[str, Value]:
    return {"slopes": _by_channel(parts["slopes"], parts["slopes"]).with_rank(1)}


def _refit(made: Parts, saved: Parts, live: Parts, settings: Settings) -> dict[str, Value]:
    return {"slopes": _by_channel(made["slopes"], live["slopes"])}


CONVERSIONS = (Conversion("prelu", ("tf", "torch", "flax"), _WORDS, _as_vector, refit=_refit),)

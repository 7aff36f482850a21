"""Norms, which differ between frameworks in their words alone."""

from weightpack._model.kinds.conversion import Conversion

_WORDS = {
    "scale": "gamma weight scale g",
    "bias": "beta bias offset b",
    "mean": "moving_mean running_mean mean",
    "variance": "moving_variance running_var var",
}

COUNTERS = ("num_batches_tracked", "count")
"""Parts that have no effect on the outputs."""

CONVERSIONS = (Conversion("norm", ("tf", "torch", "flax"), _WORDS),)

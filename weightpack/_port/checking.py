"""Runs the written model in PyTorch, and compares its outputs with the original's."""

import runpy
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError
from weightpack._port.trials import Trial

TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2  # of an output's largest value. A mistake gives far more.

_WAY_OUT = (
    "Nothing was written. This is a fault of weightpack's: please report it. Meanwhile, port a "
    "part of the model with --input and --output."
)


def is_possible() -> bool:
    return find_spec("torch") is not None


def largest_error(
    file: str, weights: dict[str, Array], trials: Sequence[Trial], origin: str
) -> float:
    """`file` is the `model.py` that we have just written."""
    import torch

    is_half = any(kind.kind in "fV" and kind.itemsize == 2 for kind in trials[0].dtypes.values())
    state = {name: torch.from_numpy(np.array(value)) for name, value in weights.items()}
    errors = [0.0]
    for trial in trials:
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                model = runpy.run_path(file)["Model"]()
                model.load_state_dict(state, assign=True)
                found = model.eval()(*(torch.tensor(_widened(x)) for x in trial.inputs.values()))
        except Exception as error:
            raise UnsupportedError(
                f"{origin}: the written model fails ({error!r:.300}). {_WAY_OUT}"
            ) from error
        found = found if isinstance(found, tuple) else (found,)
        for (name, wanted), tensor in zip(trial.outputs.items(), found, strict=True):
            errors.append(_error(tensor.numpy(), wanted))
            if not errors[-1] <= (HALF_TOLERANCE if is_half else TOLERANCE):
                how = (
                    f"by {errors[-1]:.1e}"
                    if tensor.shape == wanted.shape
                    else f"in shape: {tuple(tensor.shape)} for {wanted.shape}"
                )
                raise UnsupportedError(
                    f"{origin}: the written model's {name!r} differs from the original's {how}. "
                    f"{_WAY_OUT}"
                )
    return max(errors)


def _widened(array: Array) -> Any:
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _error(found: Array, wanted: Array) -> float:
    if found.shape != wanted.shape:
        return np.inf
    found, wanted = found.astype(float), wanted.astype(float)
    is_finite = np.isfinite(wanted)
    if not np.array_equal(found[~is_finite], wanted[~is_finite], equal_nan=True):
        return np.inf
    gap = np.abs(found[is_finite] - wanted[is_finite]).max(initial=0)
    return float(gap / (np.abs(wanted[is_finite]).max(initial=0) or 1))

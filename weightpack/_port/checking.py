"""Runs the written model in PyTorch, and compares its outputs with the original's."""

import runpy
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError
from weightpack._port.trials import Trial

TOLERANCE, COARSE_TOLERANCE = 1e-3, 5e-2  # of an output's largest value. A mistake gives far more.

_WAY_OUT = (
    "Nothing was written. This is a fault of weightpack's: please report it. Meanwhile, port a "
    "part of the model with --input and --output."
)


def is_possible() -> bool:
    return find_spec("torch") is not None


def largest_error(file: str, trials: Sequence[Trial], origin: str) -> float:
    """`file` is the `model.py` that we have just written."""
    try:
        outputs = _outputs(file, trials)
    except Exception as error:
        problem = f"the written model fails ({error!r:.300})"
        raise UnsupportedError(f"{origin}: {problem}. {_WAY_OUT}") from error
    # TensorFlow takes a bicubic resize's weights from a table, which is about as coarse as float16.
    is_coarse = any(
        edge.op.type == "ResizeBicubic" or (dtype.kind in "fV" and dtype.itemsize == 2)
        for edge, dtype in trials[0].dtypes.items()
    )
    errors = [0.0]
    for trial, given in zip(trials, outputs, strict=True):
        for (name, wanted), found in zip(trial.outputs.items(), given, strict=True):
            errors.append(_error(found, wanted))
            if not errors[-1] <= (COARSE_TOLERANCE if is_coarse else TOLERANCE):
                how = f"in shape: {found.shape} for {wanted.shape}"
                how = f"by {errors[-1]:.1e}" if found.shape == wanted.shape else how
                problem = f"the written model's {name!r} differs from the original's {how}"
                raise UnsupportedError(f"{origin}: {problem}. {_WAY_OUT}")
    return max(errors)


def _outputs(file: str, trials: Sequence[Trial]) -> list[list[Array]]:
    import torch

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        written = runpy.run_path(file)
        model = written["Model"]().eval()
        # `load_state_dict` takes quadratic time on a long stack of blocks.
        saved, own = written["load_file"](model.weights_file), model.state_dict(keep_vars=True)
        if {n: t.shape for n, t in saved.items()} != {n: t.shape for n, t in own.items()}:
            raise ValueError("its weights don't fit it")
        for name, tensor in own.items():
            tensor.data = saved[name].clone()
        made = [model(*(torch.tensor(_widened(x)) for x in t.inputs.values())) for t in trials]
    return [[y.numpy() for y in (each if isinstance(each, tuple) else [each])] for each in made]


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

"""Inspect, convert, restore and port trained models, with no TensorFlow installed.

`open`, `load`, `save`, `convert`, `edit`, `average`, `verify` and `diff` work on files. `run` and
`trace` evaluate the graph that a file carries, and `port` writes it as a PyTorch model.
`CheckpointManager` keeps the checkpoints of a training run.

The modules `tf`, `keras`, `torch` and `jax` capture and restore live models, and `tensorboard`
shows weights in TensorBoard. Each imports its framework when you first use it.

Example:
    >>> import numpy as np
    >>> import weightpack as wp
    >>> wp.save("model.npz", {"w": np.ones(2)})
    >>> wp.convert("model.npz", "model.safetensors")
    >>> wp.load("model.safetensors")
    {'w': array([1., 1.])}
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightpack import names
from weightpack._api import average, convert, diff, edit, load, open, save, verify
from weightpack._archive import Archive, TensorInfo
from weightpack._compare.difference import Change, Diff
from weightpack._compare.verification import Verification
from weightpack._core.errors import (
    DamagedError,
    ExistsError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    UsageError,
    WeightpackError,
    WeightpackWarning,
)
from weightpack._core.public import LazyModule
from weightpack._model.layer_info import LayerInfo

if TYPE_CHECKING:
    from weightpack import jax as jax
    from weightpack import keras as keras
    from weightpack import tensorboard as tensorboard
    from weightpack import tf as tf
    from weightpack import torch as torch
    from weightpack._port.porting import port
    from weightpack._restore.report import Report, RestoreError
    from weightpack._running import run
    from weightpack._runs.interrupts import deferred_interrupt
    from weightpack._runs.manager import CheckpointManager
    from weightpack._runs.steps import Checkpoint
    from weightpack._traces.comparison import TraceDiff, diff_traces
    from weightpack._traces.graphs import trace

__version__ = "1.0.0"
__all__ = [
    "Archive",
    "Change",
    "Checkpoint",
    "CheckpointManager",
    "DamagedError",
    "Diff",
    "ExistsError",
    "LayerInfo",
    "NotFoundError",
    "Report",
    "RestoreError",
    "StorageError",
    "TensorInfo",
    "TraceDiff",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "WeightpackError",
    "WeightpackWarning",
    "average",
    "convert",
    "deferred_interrupt",
    "diff",
    "diff_traces",
    "edit",
    "load",
    "names",
    "open",
    "port",
    "run",
    "save",
    "trace",
    "verify",
]

_ON_DEMAND = {
    "Checkpoint": "_runs.steps",
    "CheckpointManager": "_runs.manager",
    "Report": "_restore.report",
    "RestoreError": "_restore.report",
    "TraceDiff": "_traces.comparison",
    "deferred_interrupt": "_runs.interrupts",
    "diff_traces": "_traces.comparison",
    "port": "_port.porting",
    "run": "_running",
    "trace": "_traces.graphs",
}
# These are not in `__all__`, or `from weightpack import *` would hide the frameworks themselves.
_ADAPTERS = {
    name: LazyModule(f"weightpack.{name}")
    for name in ("jax", "keras", "tensorboard", "tf", "torch")
}


def __dir__() -> list[str]:
    return sorted({*__all__, *_ADAPTERS, *(name for name in globals() if name.startswith("__"))})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _ADAPTERS:
            return _ADAPTERS[name]
        if name in _ON_DEMAND:
            return getattr(importlib.import_module(f"weightpack.{_ON_DEMAND[name]}"), name)
        raise AttributeError(f"module 'weightpack' has no attribute {name!r}")

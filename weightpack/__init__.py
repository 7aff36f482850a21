"""Convert, edit and restore trained weights, with no TensorFlow installed."""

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

if TYPE_CHECKING:
    from weightpack._restore.report import Report, RestoreError
    from weightpack._runs.interrupts import deferred_interrupt
    from weightpack._runs.manager import CheckpointManager
    from weightpack._runs.steps import Checkpoint
    from weightpack._traces.comparison import TraceDiff, diff_traces

__version__ = "1.0.0"
__all__ = [
    "Archive",
    "Change",
    "Checkpoint",
    "CheckpointManager",
    "DamagedError",
    "Diff",
    "ExistsError",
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
    "save",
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
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("jax", "keras", "tensorboard", "tf", "torch"):
            return importlib.import_module(f"weightpack.{name}")
        if name in _ON_DEMAND:
            return getattr(importlib.import_module(f"weightpack.{_ON_DEMAND[name]}"), name)
        raise AttributeError(f"module 'weightpack' has no attribute {name!r}")

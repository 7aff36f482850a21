"""Writes each weight's mean and histogram, for each step of a run."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from weightpack._archive import Source
from weightpack._compare.statistics import Statistics, measure, real_values
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING
from weightpack._core.errors import DamagedError, NotFoundError, printable, some, warn
from weightpack._core.public import public
from weightpack._core.tensor import Tensor
from weightpack._opening import opened
from weightpack._runs.steps import steps_of
from weightpack._storage import PathLike, StorageOptions, locate

# TensorBoard follows only the last file by name, which must stay that of a live run.
_FILE = "events.out.tfevents.0000000000.weightpack"
_OURS = re.compile(re.escape(_FILE) + r"(\.\d{9})?")
_BINS = 30


@public
def summaries(
    source: Source,
    logdir: PathLike,
    *,
    pattern: str | None = None,
    storage_options: StorageOptions = None,
) -> list[int]:
    """Write each weight's mean and histogram for TensorBoard, at each step of a run.

    This replaces what an earlier call wrote to `logdir`. A damaged step is left out, with a
    warning.

    Args:
        source: A run's folder, or one checkpoint of any kind that `weightpack.open` takes.
        logdir: TensorBoard's log directory, as a path or a URL.
        pattern: The names of an older script's checkpoints, such as "iter_{step}.model.npz".
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        The steps that were written.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: No step is whole.
        StorageError: The disk or the network failed.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> run = wp.CheckpointManager("run")
        >>> run.save(1, {"w": np.ones(2)})
        >>> wp.tensorboard.summaries("run", "logs")
        [1]
    """
    written, problems, reported = [], [], set[str]()
    sources: dict[int | None, Source] = {
        step: location.address for step, location in steps_of(source, pattern, storage_options)
    }
    folder = locate(logdir, storage_options)
    earlier = [name for name in folder.names() or () if _OURS.fullmatch(name)]
    # A running TensorBoard reads on from where it was in a file, so each call needs a new one.
    number = int(earlier[-1].removeprefix(_FILE)[1:] or 0) + 1 if earlier else 0
    with (folder / (f"{_FILE}.{number:09}" if number else _FILE)).commit_file(replace=True) as sink:
        records = RecordWriter(sink)
        records.write(
            Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )
        for step, one in (sources or {None: source}).items():
            try:
                with opened(one, storage_options) as contents:
                    event = _event(contents, step or contents.step or 0, reported)
            except (DamagedError, NotFoundError) as error:
                problems.append(error)
                continue
            records.write(event.SerializeToString())
            written.append(event.step)
        if not written:
            raise problems[-1]
    for name in earlier:
        (folder / name).remove()
    for problem in problems:
        warn(f"Left out a step. {problem}")
    return written


def _event(contents: Contents, step: int, reported: set[str]) -> Any:
    event, newly_bad = Event(wall_time=time.time(), step=step), []
    for name, tensor in _weights(contents):
        tensor.announce()
        statistics, tag = measure(tensor), printable(name)
        mean = float("nan") if statistics.mean is None else statistics.mean
        event.summary.value.add(tag=f"{tag}/mean", simple_value=mean)
        if statistics.mean is not None:
            event.summary.value.add(tag=f"{tag}/histogram", histo=_histogram(tensor, statistics))
        if bad := statistics.nan + statistics.inf:
            event.summary.value.add(tag=f"{tag}/not_finite", simple_value=bad)
            newly_bad += [] if name in reported else [name]
    if newly_bad:
        reported.update(newly_bad)
        warn(f"Step {step} is the first with NaN or infinity in {some(newly_bad)}.")
    return event


def _weights(contents: Contents) -> Iterator[tuple[str, Tensor]]:
    for name in contents.named("weight"):
        if contents.tensors[name].dtype is not STRING and contents.tensors[name].nbytes:
            yield name, contents.tensors[name]


def _histogram(tensor: Tensor, statistics: Statistics) -> dict[str, Any]:
    low, high, mean, std = (value or 0.0 for value in statistics[:4])
    shares = np.linspace(0, 1, _BINS + 1)[1:]
    limits = np.unique(low * (1 - shares) + high * shares) if low < high else np.array([high])
    counts = np.zeros(len(limits), np.int64)
    tensor.announce()
    for values in real_values(tensor):
        bins = np.searchsorted(limits[:-1], values[np.isfinite(values)])
        counts += np.bincount(bins, minlength=len(limits))
    count = int(counts.sum())
    return {
        "min": low,
        "max": high,
        "num": count,
        "sum": mean * count,
        "sum_squares": (std * std + mean * mean) * count,
        "bucket_limit": limits.tolist(),
        "bucket": counts.tolist(),
    }

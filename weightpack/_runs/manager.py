"""Saves a run's checkpoints, finds them again, and deletes those that are no longer wanted."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from weightpack._api import as_step, labelled
from weightpack._core.contents import Contents
from weightpack._core.errors import (
    DamagedError,
    ExistsError,
    NotFoundError,
    UsageError,
    WeightpackError,
    some,
    warn,
)
from weightpack._core.public import public
from weightpack._core.tensor import InMemory, Tensor, read_bits
from weightpack._formats import series, step_names, writing
from weightpack._formats.containers import directory as directory_format
from weightpack._formats.containers import h5
from weightpack._formats.payloads import WriteOptions
from weightpack._formats.series import Run
from weightpack._formats.step_names import Entry
from weightpack._opening import contents_of
from weightpack._runs import deleting, steps
from weightpack._runs.background import Background
from weightpack._runs.retention import Retention
from weightpack._runs.steps import Checkpoint, is_ours
from weightpack._storage import Location, PathLike, StorageOptions, locate

log = logging.getLogger("weightpack")


@public
class CheckpointManager:
    """The checkpoints of one training run, as `step-N.npz` and so on in one folder.

    A step stays if any `keep_` rule keeps it. The newest always stays, and with no rule so does
    everything. `run[step]` gives a `Checkpoint`, and `step in run` tells whether there is one. As a
    context manager, it waits for a background save when the block ends.

    Args:
        directory: The run's folder, as a path or a URL.
        keep_last: Keep this many of the newest steps.
        keep_every: Keep the steps that are multiples of this.
        keep_best: Keep this many of the best steps.
        metric: The entry of `metrics` that ranks the steps.
        mode: Whether the "min" or the "max" of the metric is best.
        format: "npz", "h5" or "directory".
        pattern: The names of an older script's checkpoints, such as "iter_{step}.model.npz".
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Raises:
        UsageError: A setting is not valid, or `directory` is a file.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> run = wp.CheckpointManager("run", keep_last=2)
        >>> for step in (1, 2, 3):
        ...     run.save(step, {"w": np.ones(2)})
        >>> run.steps()
        [2, 3]
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str = "loss",
        mode: Literal["min", "max"] = "min",
        format: str = "npz",
        pattern: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._folder, self._storage_options = locate(directory, storage_options), storage_options
        self._retention = Retention(keep_last, keep_every, keep_best, metric, mode)
        self._format = writing.format_named(format)
        if self._format not in steps.ENDINGS:
            raise UsageError(f"A run is stored as one of {some(steps.ENDINGS)}, not {format!r}.")
        if self._folder.is_local and self._folder.is_file():
            raise UsageError(f"{self._folder} is a file. Give the folder of the run.")
        self._steps = steps.Steps(self._folder, pattern)
        self._background = Background()

    def __repr__(self) -> str:
        """This reads nothing, since the folder may be far away."""
        settings = [f"format={self._format!r}"]
        settings += [
            f"keep_{rule}={n}"
            for rule in ("last", "every", "best")
            if (n := getattr(self._retention, rule))
        ]
        if self._retention.best:
            settings.append(f"metric={self._retention.metric!r}, mode={self._retention.mode!r}")
        return f"CheckpointManager({str(self._folder)!r}, {', '.join(settings)})"

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def save(
        self,
        step: int,
        tensors: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        config: Any = None,
        background: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Commit tensors, metrics and config together, then delete the steps that no rule keeps.

        Args:
            step: The training step, 0 or more.
            tensors: An `Archive` such as `capture` gives, or a mapping of arrays.
            metrics: Numbers by name, such as the loss.
            config: The run's settings, as a mapping, a dataclass or a namespace.
            background: Return as soon as the tensors are copied. A failure is then raised by the
                next `save`, by `wait`, or at exit.
            overwrite: Replace this step if it was saved before.

        Raises:
            ExistsError: The step exists, and may not be replaced.
            UsageError: An argument is not of the kind described.
            StorageError: The disk or the network failed.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> run.save(1, {"w": np.ones(2)}, metrics={"loss": 0.5})
            >>> run[1].metrics
            {'loss': 0.5}
        """
        self.wait()
        if not 0 <= (step := as_step(step)) < 10**18:
            raise UsageError(f"Expected a step of 0 or more, found {step}.")
        about = {"metrics": metrics or {}, "config": {} if config is None else config}
        contents = labelled(contents_of(tensors), step, series.signature(self._format) | about)
        if not all(isinstance(contents.metadata[key], dict) for key in about):
            raise UsageError("Expected mappings as `metrics` and `config`.")
        commit = partial(self._commit, step, overwrite)
        if background:
            self._occupants(step, overwrite)
            if self._format == "h5":  # now, since a fork may come before the save has begun
                h5.fork_guard()
            copies: dict[str, Tensor] = {n: _copy(t) for n, t in contents.tensors.items()}
            self._background.start(partial(commit, replace(contents, tensors=copies)), step)
        else:
            commit(contents)

    def wait(self) -> None:
        """Wait for a background save to end.

        Raises:
            WeightpackError: The save failed, with this error.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> run.save(1, {"w": np.ones(2)}, background=True)
            >>> run.wait()
        """
        self._background.wait()

    def steps(self) -> list[int]:
        """List the steps whose checkpoints open. Their tensors are not read.

        Returns:
            The steps, in ascending order.

        Raises:
            StorageError: The disk or the network failed.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> run.save(1, {"w": np.ones(2)})
            >>> run.steps()
            [1]
        """
        self._background.join()
        return sorted(checkpoint.step for checkpoint in self._steps.look(self._steps.readable))

    def latest(self) -> Checkpoint | None:
        """Find the newest checkpoint that passes its checksums, and warn of any passed over.

        Returns:
            A `Checkpoint`, or None on a new run.

        Raises:
            DamagedError: The run has checkpoints, but none is whole.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> run.save(1, {"w": np.ones(2)})
            >>> run.latest().step
            1
        """
        self._background.join()
        return self._steps.look(self._latest)

    def best(self) -> Checkpoint | None:
        """Find the whole checkpoint with the best metric.

        Returns:
            A `Checkpoint`, or None if no step has a number for the metric.

        Raises:
            DamagedError: The run has checkpoints, but none is whole.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> for step, loss in enumerate([0.9, 0.2, 0.4]):
            ...     run.save(step, {"w": np.ones(2)}, metrics={"loss": loss})
            >>> run.best().step
            1
        """
        self._background.join()
        return self._steps.look(self._best)

    def __getitem__(self, step: int) -> Checkpoint:
        """The `Checkpoint` of one step. It raises `NotFoundError` if there is none."""
        self._background.join()
        step = as_step(step)
        for entry in self._steps.look(lambda run: list(run.newest_first())):
            if entry.step == step:
                return self._steps.read(entry)
        raise NotFoundError(f"{self._folder} has no step {step}. It has {some(self.steps(), 20)}.")

    def __contains__(self, step: int) -> bool:
        return step in self.steps()

    __iter__ = None  # indexing by step is not indexing a sequence

    def prune(self, *, foreign: bool = False, dry_run: bool = False) -> list[int]:
        """Delete the steps that no `keep_` rule keeps, now.

        Args:
            foreign: Delete other tools' checkpoints in the folder too.
            dry_run: Delete nothing, and only tell what would go.

        Returns:
            The steps that were deleted, or with `dry_run` would be.

        Raises:
            DamagedError: The run has checkpoints, but none is whole.
            StorageError: The disk or the network failed.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> for step in (1, 2, 3):
            ...     run.save(step, {"w": np.ones(2)})
            >>> wp.CheckpointManager("run", keep_last=1).prune()
            [1, 2]
        """
        self.wait()
        self._steps.distrust_all()
        if (newest := self.latest()) is None:
            return []
        with self._folder.lock():
            return self._delete(self._unwanted(newest.step, foreign), dry_run)

    def clear(self) -> list[int]:
        """Delete this manager's own checkpoints, and nothing else.

        Returns:
            The steps that were deleted.

        Raises:
            StorageError: The disk or the network failed.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> run.save(1, {"w": np.ones(2)})
            >>> run.clear()
            [1]
        """
        self.wait()
        with self._folder.lock():
            self._sweep()
            run = self._steps.survey()
            found = self._steps.readable(run, (e for e in run.entries[::-1] if e.has_our_name))
            return self._delete(list(filter(is_ours, found)))

    def _name_of(self, step: int) -> str:
        return f"step-{step}{steps.ENDINGS[self._format]}"

    def _commit(self, step: int, overwrite: bool, contents: Contents) -> None:
        destination = self._folder / self._name_of(step)
        with self._folder.lock():
            self._sweep(steps.ENDINGS[self._format])
            replaced, broken = self._occupants(step, overwrite)
            for location in broken:
                location.move(location.plus(f".damaged-{os.urandom(4).hex()}"))
                log.warning("Set %s aside, since it is damaged", location)
            options = WriteOptions(overwrite)
            writing.write(
                contents, destination, writing.choose(destination, self._format, options), options
            )
            log.info("Saved step %d to %s", step, destination)
            self._steps.trust(Entry(destination, step, "", is_tensorflow=False))
            self._delete([c for c in replaced if c._entry.location.name != destination.name])
            try:
                self._delete(self._unwanted(step))
            except WeightpackError as error:  # the step is safe, and the next save tries again
                log.warning("Saved step %d, but could not prune: %s", step, error)

    def _occupants(self, step: int, overwrite: bool) -> tuple[list[Checkpoint], list[Location]]:
        """Our checkpoints of this step: the whole ones, if they may be replaced, and the others."""
        whole, broken = [], []
        for entry in self._steps.survey().by_step.get(step, ()):
            location = entry.location
            is_in_the_way = location.name == self._name_of(step)
            try:
                whole.append(self._steps.verified(entry))
            except series.UNREADABLE as error:
                if not series.is_damage(error):
                    raise
                is_archive = location.is_file() or (location / directory_format.HEADER).is_file()
                if entry.has_our_name and (is_archive or (is_in_the_way and location.exists())):
                    broken.append(location)
                continue
            if not is_in_the_way and self._steps.is_export(entry):
                continue
            if not overwrite:
                raise ExistsError(f"{location} already holds step {step}. Pass overwrite=True.")
            if not is_ours(whole[-1]) and is_in_the_way:
                raise ExistsError(
                    f"{location} is another tool's, so it is never replaced. Move it."
                )
        return [checkpoint for checkpoint in whole if is_ours(checkpoint)], broken

    def _latest(self, run: Run) -> Checkpoint | None:
        found = self._first_whole(run, run.newest_first())
        if found is None and run.recorded and not run.named:
            raise DamagedError(
                f"{self._folder} has no whole checkpoint, though its state file names "
                f"{run.recorded!r}. Copy that back, or delete the state file to start afresh."
            )
        return found

    def _best(self, run: Run) -> Checkpoint | None:
        found = {checkpoint.step: checkpoint for checkpoint in self._steps.readable(run)}
        if not found:
            self._latest(run)  # raises unless the run is empty
        ranked = self._retention.ranked(self._metrics(list(found.values())))
        return self._first_whole(run, (found[step]._entry for step in ranked))

    def _first_whole(self, run: Run, entries: Iterator[Entry]) -> Checkpoint | None:
        found, passed = run.first_whole(entries, self._steps.verified)
        if found is None:
            if passed:
                raise DamagedError(f"{self._folder} has no whole checkpoint. {passed[0][1]}")
            return None
        for entry, problem in passed:
            warn(f"Passed over step {entry.step} for step {found.step}. {problem}")
        log.info("Restoring step %d from %s", found.step, found._entry.location)
        return found

    def _metrics(self, checkpoints: list[Checkpoint]) -> dict[int, dict[str, Any]]:
        metrics = {checkpoint.step: checkpoint.metrics for checkpoint in checkpoints}
        if self._retention.lacks_metric(metrics):
            names = {name for found in metrics.values() for name in found}
            warn(
                f"No step in {self._folder} has a number as its metric {self._retention.metric!r}, "
                f"so none is best. Its metrics are [{some(sorted(names))}]: pass metric= and mode=."
            )
        return metrics

    def _unwanted(self, spared: int, foreign: bool = False) -> list[Checkpoint]:
        if self._retention.keeps_everything:
            return []
        run = self._steps.survey()
        found = {c.step: c for c in self._steps.readable(run) if foreign or is_ours(c)}
        if self._retention.best:
            metrics = self._metrics(list(found.values()))
        else:
            metrics = {step: {} for step in found}
        kept = self._retention.kept(metrics, lambda step: self._steps.is_whole(found[step]._entry))
        # The highest may be one that TensorFlow is about to put in its state file.
        kept |= {spared, max(found, default=spared)}
        return [c for c in found.values() if c.step not in kept and c._entry != run.named]

    def _delete(self, checkpoints: list[Checkpoint], dry_run: bool = False) -> list[int]:
        deleted = deleting.delete(self._folder, checkpoints, dry_run)
        for checkpoint in deleted:
            self._steps.forget(checkpoint._entry)
        return sorted({checkpoint.step for checkpoint in deleted})

    def _sweep(self, ending: str | None = None) -> None:
        """Deletes what killed saves left behind. The caller holds the lock, so none is running.

        Given an `ending`, others are spared: they may be exports in progress, which take no lock.
        """
        for name, location in self._folder.unfinished():
            if (match := step_names.OUR_NAME.fullmatch(name)) and ending in (None, match[2]):
                try:
                    location.remove()
                    log.info("Cleared %s, which an interrupted save left", location)
                except WeightpackError as error:
                    log.warning("Could not clear what an interrupted save left: %s", error)


def _copy(tensor: Tensor) -> InMemory:
    array = tensor.array.copy(order="K") if isinstance(tensor, InMemory) else read_bits(tensor)
    return InMemory(tensor.dtype, array)

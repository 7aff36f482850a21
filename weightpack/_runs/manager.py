"""Saves a run's checkpoints, finds them again, and deletes those that are no longer wanted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from weightpack._api import as_step, labelled
from weightpack._core.errors import (
    NotFoundError,
    UsageError,
    some,
)
from weightpack._core.public import public
from weightpack._core.tensor import InMemory, Tensor, read_bits
from weightpack._formats import series, writing
from weightpack._formats.containers import h5
from weightpack._opening import contents_of
from weightpack._runs import steps
from weightpack._runs.background import Background
from weightpack._runs.keeper import Keeper
from weightpack._runs.retention import Retention
from weightpack._runs.steps import Checkpoint, is_ours
from weightpack._storage import PathLike, StorageOptions, locate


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
        mode: Whether the "min" or the "max" of the metric is best. It can be left out where the
            name is clear, as with a loss or an accuracy.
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
        mode: Literal["min", "max"] | None = None,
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
        self._keeper = Keeper(self._folder, self._steps, self._retention, self._format)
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
            settings.append(
                f"metric={self._retention.metric!r}, mode={self._retention.direction()!r}"
            )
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
                next `save`, by `wait`, or at exit, where it makes the exit status 1.
            overwrite: Replace this step if it was saved before.

        Raises:
            ExistsError: The step exists, and may not be replaced.
            UsageError: The run has a later step, or an argument is not of the kind described.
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
        # Now, since the order of saves is that of the calls, whenever their files are written.
        self._keeper.check_is_newest(step)
        commit = partial(self._keeper.commit, step, overwrite)
        if background:
            self._keeper.occupants(step, overwrite)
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
        return self._steps.look(self._keeper.latest)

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
        return self._steps.look(self._keeper.best)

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
            return self._keeper.delete(self._keeper.unwanted(newest.step, foreign), dry_run)

    def roll_back(self, step: int) -> list[int]:
        """Make an earlier step the latest, so that the training can go on from there.

        The later steps move to a new subfolder, `abandoned-N`, where nothing deletes them.

        Args:
            step: The step to go on from.

        Returns:
            The steps that were moved.

        Raises:
            NotFoundError: The run has no such step.
            DamagedError: That step is not whole.
            UsageError: A later step is another tool's.
            StorageError: The disk or the network failed.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> for step in (10, 20, 30):
            ...     run.save(step, {"w": np.ones(2)})
            >>> run.roll_back(10)
            [20, 30]
        """
        self.wait()
        return self._keeper.roll_back(self._steps.verified(self[step]._entry).step)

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
            self._keeper.sweep()
            run = self._steps.survey()
            found = self._steps.readable(run, (e for e in run.entries[::-1] if e.has_our_name))
            return self._keeper.delete(list(filter(is_ours, found)))


def _copy(tensor: Tensor) -> InMemory:
    array = tensor.array.copy(order="K") if isinstance(tensor, InMemory) else read_bits(tensor)
    return InMemory(tensor.dtype, array)

"""The checkpoints of a run, ours and those that other tools left."""

import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from weightpack._compare.verification import verify
from weightpack._core.errors import DamagedError, StorageError, UsageError
from weightpack._core.public import public
from weightpack._formats import resolving, series
from weightpack._formats.containers import directory
from weightpack._formats.series import UNREADABLE, Claim, Header, Run
from weightpack._formats.step_names import Entry
from weightpack._storage import Location, StorageOptions, locate

T = TypeVar("T")

ENDINGS = {"npz": ".npz", "h5": ".h5", "directory": ""}

_FORBIDDEN = (errno.EACCES, errno.EPERM)


@public
@dataclass(repr=False)
class Checkpoint:
    """One step of a run, as a `CheckpointManager` gives it.

    Attributes:
        step: The training step.
        path: Its path or URL, to pass to `load`, `open` or a `restore`.
        metrics: The metrics that were saved with it.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> run = wp.CheckpointManager("run")
        >>> run.save(1, {"w": np.ones(2)})
        >>> wp.load(run.latest().path)
        {'w': array([1., 1.])}
    """

    step: int
    path: Path | str
    metrics: dict[str, Any]
    _config: dict[str, Any] | None = field(compare=False)
    """None if another tool saved it."""
    _entry: Entry = field(compare=False)
    _is_tf_checkpoint: bool = field(compare=False)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config as saved. For another tool's checkpoint, the option files beside it, by stem.

        Raises:
            UnsupportedError: An option file is not YAML of plain data.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> run = wp.CheckpointManager("run")
            >>> run.save(1, {"w": np.ones(2)}, config={"rate": 0.1})
            >>> run[1].config
            {'rate': 0.1}
        """
        if self._config is not None:
            return self._config
        from weightpack._runs import options  # YAML is slow to import

        return options.read(self._entry.location.parent)

    def __repr__(self) -> str:
        return f"<Checkpoint of step {self.step} at {self._entry.location}>"


def is_ours(checkpoint: Checkpoint) -> bool:
    return checkpoint._config is not None


class Steps:
    """Always goes by what is in the folder now. It only remembers files that have not changed."""

    def __init__(self, folder: Location, pattern: str | None) -> None:
        series.check_pattern(pattern)
        self._folder, self._pattern = folder, pattern
        self._headers: dict[str, tuple[object, Header]] = {}
        self._whole: dict[str, object] = {}

    def survey(self) -> Run:
        return Run(self._folder, self._header, self._pattern)

    def look(self, at: Callable[[Run], T]) -> T:
        """For a reader, which a writer may overtake."""

        def at_one_run(run: Run) -> T:
            if run.rivalry and not run.by_step:
                raise UsageError(run.rivalry)
            return at(run)

        return series.steadily(self.survey, at_one_run)

    def readable(self, run: Run, entries: Iterator[Entry] | None = None) -> list[Checkpoint]:
        """Those that open, oldest first. Their data is not read."""
        found, missed = [], False
        for entry in run.newest_first() if entries is None else entries:
            try:
                found.append(self.read(entry))
            except UNREADABLE:
                missed = True
            except StorageError as error:
                if error.errno not in _FORBIDDEN and entry.location.exists():
                    run.confirm()
                    raise
                missed = True
        if missed or not found:
            run.confirm()
        return found[::-1]

    def read(self, entry: Entry) -> Checkpoint:
        header = self._header(entry)
        metrics, config = (header.about.get(key) for key in ("metrics", "config"))
        metrics, config = (value if isinstance(value, dict) else {} for value in (metrics, config))
        own_config = config if header.claim == Claim.OURS else None
        address = entry.location.address
        return Checkpoint(
            entry.step or 0, address, metrics, own_config, entry, header.is_tf_checkpoint
        )

    def verified(self, entry: Entry) -> Checkpoint:
        version = entry.version()
        self._whole.pop(entry.location.name, None)
        with resolving.opened(entry) as contents:
            header = series.header_of(entry, contents)
            # The audit of a directory only asks that each file is there, with its size.
            audits = contents.audits if contents.has_file_per_tensor else []
            problems = verify(replace(contents, audits=audits)).problems
        if problems:
            raise DamagedError(problems[0])
        self._headers[entry.location.name] = version, header
        self._whole[entry.location.name] = version
        return self.read(entry)

    def is_whole(self, entry: Entry) -> bool:
        """One that has passed, or that we wrote, is not read again until it changes."""
        version = entry.version()
        if version is None or self._whole.get(entry.location.name) != version:
            try:
                self.verified(entry)
            except (*UNREADABLE, StorageError):
                return False
        return True

    def trust(self, entry: Entry) -> None:
        self._whole[entry.location.name] = entry.version()

    def distrust_all(self) -> None:
        self._whole.clear()

    def forget(self, entry: Entry) -> None:
        self._headers.pop(entry.location.name, None)
        self._whole.pop(entry.location.name, None)

    def _header(self, entry: Entry) -> Header:
        name, version = entry.location.name, entry.version()
        known = self._headers.get(name)
        if known is None or version is None or known[0] != version:
            known = self._headers[name] = version, resolving.read_header(entry)
        return known[1]


def steps_of(
    source: object, pattern: str | None, options: StorageOptions
) -> list[tuple[int, Location]]:
    """The steps of a source that is a run's folder; none if it is anything else."""
    if not isinstance(source, str | os.PathLike):
        return []
    folder = locate(source, options)
    if folder.is_file() or (folder / directory.HEADER).is_file():
        return []
    entries = Steps(folder, pattern).look(lambda run: list(run.newest_first()))
    return [(entry.step or 0, entry.location) for entry in reversed(entries)]

"""Makes the changes to a run's folder: adds a step, and deletes or sets aside others."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile
from typing import Any

from weightpack._core.contents import Contents
from weightpack._core.errors import (
    DamagedError,
    ExistsError,
    UsageError,
    WeightpackError,
    some,
    warn,
)
from weightpack._formats import series, step_names, writing
from weightpack._formats.containers import directory as directory_format
from weightpack._formats.payloads import WriteOptions
from weightpack._formats.series import Claim, Run
from weightpack._formats.step_names import Entry
from weightpack._runs import deleting, steps
from weightpack._runs.retention import Retention
from weightpack._runs.steps import Checkpoint, is_ours
from weightpack._storage import Location

log = logging.getLogger("weightpack")


class Keeper:
    def __init__(
        self, folder: Location, found: steps.Steps, retention: Retention, format: str
    ) -> None:
        self._folder, self._steps, self._retention, self._format = folder, found, retention, format

    def _name_of(self, step: int) -> str:
        return f"step-{step}{steps.ENDINGS[self._format]}"

    def commit(self, step: int, overwrite: bool, contents: Contents) -> None:
        destination = self._folder / self._name_of(step)
        with self._folder.lock():
            self.sweep(steps.ENDINGS[self._format])
            replaced, broken = self.occupants(step, overwrite)
            for location in broken:
                location.move(location.plus(f".damaged-{os.urandom(4).hex()}"))
                log.warning("Set %s aside, since it is damaged", location)
            options = WriteOptions(overwrite)
            writing.write(
                contents, destination, writing.choose(destination, self._format, options), options
            )
            log.info("Saved step %d to %s", step, destination)
            self._steps.trust(Entry(destination, step, "", is_tensorflow=False))
            self.delete([c for c in replaced if c._entry.location.name != destination.name])
            try:
                self.delete(self.unwanted(step))
            except WeightpackError as error:  # the step is safe, and the next save tries again
                log.warning("Saved step %d, but could not prune: %s", step, error)

    def occupants(self, step: int, overwrite: bool) -> tuple[list[Checkpoint], list[Location]]:
        """Our checkpoints of this step: the whole ones, if they may be replaced, and the others."""
        whole, broken = [], []
        run = self._steps.survey()
        for entry in run.by_step.get(step, ()):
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
            if not is_in_the_way and run.claim(entry) == Claim.EXPORT:
                continue
            if not overwrite:
                raise ExistsError(f"{location} already holds step {step}. Pass overwrite=True.")
            if not is_ours(whole[-1]) and is_in_the_way:
                raise ExistsError(
                    f"{location} is another tool's, so it is never replaced. Move it."
                )
        return [checkpoint for checkpoint in whole if is_ours(checkpoint)], broken

    def check_is_newest(self, step: int) -> None:
        series.steadily(self._steps.survey, partial(self._refuse_later, step))

    def _refuse_later(self, step: int, run: Run) -> None:
        if later := next(filter(self._steps.is_whole, _later(run, step)), None):
            raise UsageError(
                f"Can't save step {step}: {self._folder} has the later step {later.step}, which "
                "would stay the latest. To go on from an earlier step, first call "
                "run.roll_back(that_step), which sets the later ones aside. Or use another folder."
            )

    def roll_back(self, step: int) -> list[int]:
        with self._folder.lock():
            run = self._steps.survey()
            later = list(_later(run, step))
            if foreign := [entry.location.name for entry in later if not entry.has_our_name]:
                raise UsageError(
                    f"{self._folder} has another tool's checkpoints after step {step}: "
                    f"{some(foreign)}. Move them away, or go on in another folder."
                )
            folders = (self._folder / f"abandoned-{number}" for number in count(1))
            aside = next(folder for folder in folders if not folder.exists())
            for entry in reversed(later):  # the latest goes last, in case we are interrupted
                entry.location.move(aside / entry.location.name)
                self._steps.forget(entry)
                log.info("Moved step %d to %s", entry.step, aside)
        return sorted(entry.step or 0 for entry in later)

    def latest(self, run: Run) -> Checkpoint | None:
        found = self._first_whole(run, run.newest_first())
        if found is None and run.recorded and not run.named:
            raise DamagedError(
                f"{self._folder} has no whole checkpoint, though its state file names "
                f"{run.recorded!r}. Copy that back, or delete the state file to start afresh."
            )
        return found

    def best(self, run: Run) -> Checkpoint | None:
        found = {checkpoint.step: checkpoint for checkpoint in self._steps.readable(run)}
        if not found:
            self.latest(run)  # raises unless the run is empty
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

    def unwanted(self, spared: int, foreign: bool = False) -> list[Checkpoint]:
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

    def delete(self, checkpoints: list[Checkpoint], dry_run: bool = False) -> list[int]:
        deleted = deleting.delete(self._folder, checkpoints, dry_run)
        for checkpoint in deleted:
            self._steps.forget(checkpoint._entry)
        return sorted({checkpoint.step for checkpoint in deleted})

    def sweep(self, ending: str | None = None) -> None:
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


def _later(run: Run, step: int) -> Iterator[Entry]:
    """The steps that would count as newer than this one, the newest first."""
    if max(run.by_step, default=0) <= step:
        return iter(())
    above = takewhile(lambda entry: (entry.step or 0) > step, run.newest_first())
    return (entry for entry in above if run.claim(entry) != Claim.EXPORT)

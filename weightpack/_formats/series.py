"""Which things in a folder are the steps of its run, and which of them is the newest.

Whatever opens, lists or prunes a run asks here, so they all agree.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from weightpack._core.contents import Contents
from weightpack._core.errors import (
    DamagedError,
    NewerFormatError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    UsageError,
    WeightpackError,
    some,
)
from weightpack._formats import step_names
from weightpack._formats.foreign import npy_folder
from weightpack._formats.foreign.tensorflow import state_file
from weightpack._formats.step_names import Entry
from weightpack._storage import Location

T = TypeVar("T")

UNREADABLE = (DamagedError, NotFoundError, UnsupportedError)

_SIGNER = "weightpack.CheckpointManager"
_SAYS_STEP = re.compile(r"(?i:step|iter|iteration|epoch|ckpt|checkpoint)[-_.=]?N")
_MOST_LOOKS = 100


class Claim(IntEnum):
    """Of several checkpoints with one number, the one with the highest claim is the step."""

    EXPORT = 0
    UNSIGNED = 1
    OTHER_TOOL = 2
    UNREADABLE = 3  # may be our own save, damaged, so an export of the step must not hide it
    OURS = 4


class Header(NamedTuple):
    step: int | None
    is_tf_checkpoint: bool
    claim: Claim
    about: dict[str, Any]
    """The metadata, if a manager saved it."""
    is_by_weightpack: bool


class _Moved(Exception):
    """A writer changed the folder while we looked."""


def signature(format: str) -> dict[str, Any]:
    """The metadata that marks a manager's save. It names the format, so no conversion passes."""
    return {"saved_by": f"{_SIGNER} ({format})"}


def header_of(entry: Entry, contents: Contents) -> Header:
    signer = str(contents.metadata.get("saved_by"))
    signed = contents.has_header and signer == signature(contents.format)["saved_by"]
    if signed and entry.has_our_name and contents.step == entry.step:
        claim = Claim.OURS
    elif signer.startswith(_SIGNER) and (not signed or entry.has_our_name):
        claim = Claim.EXPORT
    else:
        claim = Claim.UNSIGNED if entry.has_our_name else Claim.OTHER_TOOL
    about = dict(contents.metadata) if signed else {}
    # Our TensorFlow checkpoints have no header, and have a record only if they need one.
    is_named_by_us = contents.is_tf_checkpoint and entry.location.name.endswith(".ckpt")
    is_by_weightpack = contents.has_header or contents.has_record or is_named_by_us
    return Header(contents.step, contents.is_tf_checkpoint, claim, about, is_by_weightpack)


def is_damage(error: Exception) -> bool:
    """Whether the error means that a step is damaged, and not that it needs a newer reader."""
    return isinstance(error, UNREADABLE) and not isinstance(error, NewerFormatError)


class Run:
    """The steps in a folder at one moment. Headers are read only where names leave a doubt."""

    def __init__(
        self,
        folder: Location,
        header: Callable[[Entry], Header],
        pattern: str | None = None,
        recorded: str | None = None,
    ) -> None:
        self.folder, self._header, self._pattern = folder, header, pattern
        self.may_look_again = False
        self.rivalry: str | None = None
        """Why there are no steps, if that is because several runs share the folder."""
        self._names = folder.names() or []
        self.entries = step_names.entries(folder, self._names)
        self._state = _recorded(folder)
        self.recorded = self._state if recorded is None else recorded
        """The latest according to the state file: None with no such file, "" if it is invalid."""
        self.named = self._named()
        """The checkpoint that `recorded` names, if it exists."""
        self.by_step: dict[int, list[Entry]] = {}
        ours = [entry for entry in self.entries if entry.has_our_name]
        members = [*self._others(bool(ours)), *ours]
        for entry in members:
            self.by_step.setdefault(entry.step or 0, []).append(entry)
        self._kinds = Counter(map(_kind, members))

    def newest_first(self) -> Iterator[Entry]:
        """One checkpoint for each step, whole or not."""
        exports, has_steps = [], False
        for step in sorted(self.by_step, key=self._recency, reverse=True):
            rivals = self.by_step[step]
            only = rivals[-1] if len(self._kinds) == 1 else None
            if only and (has_steps or not only.has_our_name or len(self.by_step) == 1):
                yield only
                continue
            claims = [(self.claim(e), e is self.named, self._kinds[_kind(e)]) for e in rivals]
            best, place = max((claim, place) for place, claim in enumerate(claims))
            if best[0] == Claim.EXPORT:
                exports.append(rivals[place])
            else:
                has_steps = True
                yield rivals[place]
        if not has_steps:
            yield from exports

    def first_whole(
        self, entries: Iterator[Entry], read: Callable[[Entry], T]
    ) -> tuple[T | None, list[tuple[Entry, WeightpackError]]]:
        """What `read` gives for the first whole entry, and the damaged entries before it."""
        passed: list[tuple[Entry, WeightpackError]] = []
        for entry in entries:
            before = entry.version() if self.folder.is_local else None
            try:
                found = read(entry)
            except (*UNREADABLE, StorageError) as error:
                if self.may_look_again and self.folder.is_local and entry.version() != before:
                    raise _Moved from None
                if not is_damage(error):
                    self.confirm()
                    raise
                passed.append((entry, error))
                continue
            if passed:
                self.confirm()
            return found, passed
        self.confirm()
        return None, passed

    def confirm(self) -> None:
        """Raises `_Moved` if the folder has changed since it was listed.

        Call this before believing that a step is missing: it may just have been pruned.
        """
        if self.may_look_again and (
            _numbered(self.folder.names() or []) != _numbered(self._names)
            or _recorded(self.folder) != self._state
        ):
            raise _Moved

    def _recency(self, step: int) -> tuple[bool, int]:
        """A sort key for steps. Those above the state file's latest are stale, and sort lowest."""
        named = self.named
        is_left_over = (
            named is not None
            and named in self.by_step.get(named.step or 0, ())
            and step > (named.step or 0)
            and not any(entry.has_our_name for entry in self.by_step[step])
        )
        return not is_left_over, step

    def claim(self, entry: Entry) -> Claim:
        """In a manager's run, what else weightpack wrote is an export, whatever its metadata says.

        The exception is a `step-N` from before the manager took over.
        """
        try:
            header = self._header(entry)
        except (*UNREADABLE, StorageError):
            return Claim.UNREADABLE if entry.has_our_name else Claim.OTHER_TOOL
        if header.is_by_weightpack and header.claim != Claim.OURS:
            managed = self._newest_managed
            if managed is not None and (not entry.has_our_name or (entry.step or 0) >= managed):
                return Claim.EXPORT
        return header.claim

    @cached_property
    def _newest_managed(self) -> int | None:
        for entry in reversed(self.entries):
            with suppress(*UNREADABLE, StorageError):
                if entry.has_our_name and self._header(entry).claim == Claim.OURS:
                    return entry.step
        return None

    def _named(self) -> Entry | None:
        location = step_names.beside(self.folder, self.recorded) if self.recorded else None
        if location is None:
            return None
        name = state_file.base_name(self.recorded or "")
        if location.parent.identity == (self.folder / name).parent.identity:
            for entry in self.entries:
                if entry.location.name == name:
                    return entry
        return Entry(location, *step_names.split_step(name), is_tensorflow=True)

    def _others(self, has_ours: bool) -> list[Entry]:
        """The steps that go by other names than ours."""
        others = [entry for entry in self.entries if not entry.has_our_name]
        if self._pattern:
            return self._matching(self._pattern, others)
        named = self.named
        if named and named not in self.entries:
            others.append(named)
        series = step_names.split_step(state_file.base_name(self.recorded or ""))[1]
        known = [
            entry
            for entry in others
            if entry.is_tensorflow
            or (named and entry.series == series and _kind(entry) == _kind(named))
            or (entry.location / npy_folder.INDEX).is_file()
        ]
        numbered = [entry for entry in known if entry.step is not None]
        if not known and not has_ours:
            numbered = list(filter(_says_step, others))
        numbered = [entry for entry in numbered if entry.series == series] or numbered
        runs = {entry.series for entry in numbered}
        kinds = [count for _, count in Counter(map(_kind, numbered)).most_common(2)]
        if not known and len(kinds) == 2 and kinds[0] == kinds[1]:  # can't tell steps from exports
            runs = {entry.location.name for entry in numbered}
        if len(runs) > 1:
            self.rivalry = (
                f"{self.folder} holds several runs: {some(sorted(runs))}. "
                "Say which with a pattern, such as 'model.ckpt-{step}'."
            )
            numbered = []
        is_alone = len(known) == 1 and (known[0].is_tensorflow or len(others) == 1)
        lone = named or (known[0] if is_alone else None)
        if lone and lone.step is None and not has_ours:  # a `model.ckpt`, saved over and over
            step = None
            with suppress(*UNREADABLE):
                step = self._header(lone).step
            highest = max((entry.step or 0 for entry in numbered), default=0)
            numbered.append(lone._replace(step=highest if step is None else step))
            self.named = named and numbered[-1]
        return numbered

    def _matching(self, pattern: str, entries: list[Entry]) -> list[Entry]:
        """The entries whose names fit the pattern, with any files too damaged to be recognised."""
        regex = re.compile(re.escape(pattern).replace(r"\{step\}", "([0-9]{1,18})"))
        by_name = {entry.location.name: entry for entry in entries}
        taken = {name for e in self.entries for name in (e.location.name, *e.parts)}
        for name in filter(regex.fullmatch, self._names):
            if name not in taken and not name.endswith(".meta") and (self.folder / name).is_file():
                by_name[name] = Entry(self.folder / name, None, pattern, is_tensorflow=False)
        found = []
        for name, entry in by_name.items():
            if match := regex.fullmatch(name):
                found.append(entry._replace(step=int(match[1])))
                self.named = found[-1] if entry is self.named else self.named
        return found


def steadily(survey: Callable[[], Run], look: Callable[[Run], T]) -> T:
    """Calls `look` on a survey of the run, and again on a new one if a writer got in the way.

    Readers take no lock.
    """
    for _ in range(_MOST_LOOKS):
        with suppress(_Moved):
            run = survey()
            run.may_look_again = True
            return look(run)
    return look(survey())


def check_pattern(pattern: str | None) -> None:
    if pattern is not None and pattern.count("{step}") != 1:
        raise UsageError(f"Expected a pattern such as 'iter_{{step}}.npz', found {pattern!r}.")


def _recorded(folder: Location) -> str | None:
    if not (state := folder / state_file.NAME).is_file():
        return None
    for _ in range(_MOST_LOOKS):
        try:
            return state_file.StateFile(state).latest
        except UNREADABLE:
            return ""
        except StorageError as error:
            if error.errno or not folder.is_local:  # or else a writer has just replaced it
                raise
    return state_file.StateFile(state).latest


def _says_step(entry: Entry) -> bool:
    is_data = entry.location.name.endswith(".npy")
    return entry.step is not None and bool(_SAYS_STEP.search(entry.series)) and not is_data


def _kind(entry: Entry) -> tuple[bool, str]:
    return entry.is_tensorflow, re.sub(r"[0-9]+", "", entry.location.name)


def _numbered(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(".") and re.search("[0-9]", name)]

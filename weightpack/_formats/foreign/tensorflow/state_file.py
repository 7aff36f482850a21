"""The text file named `checkpoint`, which lists the checkpoints in a folder."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from weightpack._core.errors import DamagedError, ExistsError, damaged
from weightpack._formats.foreign.tensorflow import messages
from weightpack._storage import Location

NAME = "checkpoint"

_START = re.compile(rb"(\xef\xbb\xbf)?\s*(#.*\s+)*(all_)?model_checkpoint_paths?\s*:")
_SHARD_GLOB = re.compile(r"-\?{5}-of-\d{5}$")
_STEP = re.compile(r"(.*?)(?:-([0-9]{1,18}))?", re.DOTALL)
_OF_A_RUN = re.compile(r"(.*-[0-9]+)\.index|(step-[0-9]+)(?:\.npz|\.h5)?")


def matches(head: bytes) -> bool:
    return bool(_START.match(head))


class StateFile:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._load()

    def _load(self) -> None:
        from google.protobuf import text_format

        location = self._location
        self._state: Any = messages.new("CheckpointState")
        if location.is_file():
            try:
                text = location.read_whole().decode("utf-8-sig")
                text_format.Merge(text, self._state, allow_unknown_field=True)
            except (text_format.ParseError, UnicodeError, RecursionError) as error:
                raise damaged(location, f"it is not a valid state file ({error!s:.100})") from None

    @classmethod
    def in_folder(cls, folder: Location) -> "StateFile":
        """The state file that a writer is about to change."""
        try:
            if (folder / NAME).names() is None:
                return cls(folder / NAME)
        except DamagedError:
            pass
        raise ExistsError(
            f"{folder / NAME} is not a valid state file, and TensorFlow needs that name for one. "
            "Move it, or write to another folder."
        )

    @property
    def latest(self) -> str:
        """The latest checkpoint's path as recorded, which may be a path on another machine."""
        return messages.text(self._state.model_checkpoint_path)

    def is_continued_by(self, name: str, may_go_back: bool) -> bool:
        """Whether a new checkpoint is the folder's latest, and not an export beside a run.

        A live training `may_go_back` to a lower step. A conversion of an old step does not.
        """
        series, step = _numbered(name)
        names, latest = self._location.parent.names() or [], base_name(self.latest)
        if latest and (latest != self.latest or any(each.startswith(latest) for each in names)):
            theirs, their_step = _numbered(latest)
            return theirs == series and (may_go_back or step >= their_step)
        steps = (match[1] or match[2] for match in map(_OF_A_RUN.fullmatch, names) if match)
        return all(_numbered(each)[0] == series for each in steps)

    def add(self, name: str) -> None:
        import time

        with self._changing() as state:
            paths, times = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
            is_timed = bool(times)
            if state.model_checkpoint_path and state.model_checkpoint_path not in paths:
                paths.append(state.model_checkpoint_path)
            self._forget({name})
            state.model_checkpoint_path = name.encode(errors="surrogateescape")
            paths.append(state.model_checkpoint_path)
            if is_timed:  # TensorFlow's manager pairs the two lists, and forgets what has no time
                times.extend([time.time()] * (len(paths) - len(times)))

    def drop(self, names: Collection[str]) -> None:
        with self._changing() as state:
            self._forget(names)
            paths = state.all_model_checkpoint_paths
            if self._means_one_of(self.latest, names):
                state.model_checkpoint_path = paths[-1] if paths else b""

    @contextmanager
    def _changing(self) -> Iterator[Any]:
        """Locks the file and reads it afresh, gives the state to change, and then saves it."""
        with self._location.exclusive():
            self._load()
            yield self._state
            if self._state.model_checkpoint_path or self._state.all_model_checkpoint_paths:
                self._save()
            else:
                self._location.remove()

    def _forget(self, names: Collection[str]) -> None:
        paths = self._state.all_model_checkpoint_paths
        times = self._state.all_model_checkpoint_timestamps
        for index in reversed(range(len(paths))):
            if self._means_one_of(messages.text(paths[index]), names):
                del paths[index]
                del times[index : index + 1]

    def _means_one_of(self, recorded: str, names: Collection[str]) -> bool:
        """Whether a recorded path refers to one of these checkpoints in our folder.

        Its folder may be stale, so the name decides, unless it leads to a checkpoint in a
        subfolder.
        """
        if base_name(recorded) not in names:
            return False
        folder = self._location.parent
        try:
            index = folder.member(recorded).plus(".index")
        except DamagedError:
            return True
        return index.identity == (folder / index.name).identity or not index.is_file()

    def _save(self) -> None:
        from google.protobuf import text_format

        with self._location.commit_file(replace=True) as sink:
            sink.write(text_format.MessageToString(self._state).encode())


def _numbered(name: str) -> tuple[str, int]:
    """A checkpoint's series, which is its name up to any step, and that step."""
    series, step = _STEP.fullmatch(name).groups()  # type: ignore[union-attr]
    return (f"{series}-", int(step)) if step else (series, 0)


def base_name(recorded: str) -> str:
    return _SHARD_GLOB.sub("", re.split(r"[/\\]", recorded)[-1])

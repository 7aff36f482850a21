"""The checkpoints in a folder, and the steps in their names."""

import re
from typing import NamedTuple

from weightpack._core.errors import DamagedError
from weightpack._formats import detection
from weightpack._formats.containers import directory
from weightpack._formats.foreign.tensorflow import bundle, prefixes, state_file, v1
from weightpack._storage import UNFINISHED, Location

OUR_NAME = re.compile(r"step-(0|[1-9][0-9]{0,17})(\.npz|\.h5|)")

_ENDING = re.compile(f"(?i)({'|'.join(map(re.escape, detection.ENDINGS))})$")
_NEVER_WEIGHTS = re.compile(r"(?i)^\.|\.meta$|\.tempstate|\.damaged|\.previous-|^events\.out\.")
# A number after a word such as `resnet_` is no step.
_STEP = re.compile(
    r"(?i)(?P<head>|.*-|(.*[^a-z])?(step|iter|iteration|epoch|ckpt|checkpoint|model)[_.=]?)"
    r"(?P<step>[0-9]{1,18})(?P<tail>(\.[a-z][a-z0-9]*)*)"
)


class Entry(NamedTuple):
    location: Location
    """A file, a folder, or the prefix of a TensorFlow checkpoint."""
    step: int | None
    series: str
    """The name, with N for the step and without the ending."""
    is_tensorflow: bool
    parts: tuple[str, ...] = ()
    """For a prefix, the names of its index, data files and shards."""

    @property
    def has_our_name(self) -> bool:
        return not self.is_tensorflow and bool(OUR_NAME.fullmatch(self.location.name))

    def version(self) -> object:
        """Changes when the checkpoint is written again. None if we can't tell."""
        location = self.location
        heads = [location.sibling(part) for part in self.parts] or [location]
        if not self.parts and not location.is_file():
            heads = [location / directory.HEADER]
        try:
            return [head.open(hold=False).version for head in heads]
        except (OSError, DamagedError):
            return None


def split_step(name: str) -> tuple[int | None, str]:
    stem = _ENDING.sub("", name)
    match = _STEP.fullmatch(stem)
    return (int(match["step"]), f"{match['head']}N{match['tail']}") if match else (None, stem)


def entries(folder: Location, names: list[str] | None = None) -> list[Entry]:
    """Each thing in `folder` that looks like a checkpoint, whole or not, in the order of steps."""
    found: dict[str, list[str]] = {}
    for name in (folder.names() or ()) if names is None else names:
        if _NEVER_WEIGHTS.search(name):
            continue
        if name.endswith(".index"):
            found.setdefault(name.removesuffix(".index"), []).append(name)
        elif match := bundle.DATA_FILE.fullmatch(name) or v1.SHARD.fullmatch(name):
            found.setdefault(match["prefix"], []).append(name)
        elif _has_ending(folder / name) or _holds_weights(folder / name):
            found.setdefault(name, [])
    listed = [
        Entry(folder / name, *split_step(name), bool(parts) or _is_v1_name(name), tuple(parts))
        for name, parts in found.items()
    ]
    return sorted(listed, key=lambda entry: (entry.step or 0, entry.location.name))


def has_marker(folder: Location) -> bool:
    return any(marker.is_in(folder) for marker in detection.MARKERS)


def is_entry_folder(folder: Location) -> bool:
    """Whether `entries` of its parent lists it."""
    return not _NEVER_WEIGHTS.search(folder.name) and _holds_weights(folder)


def beside(folder: Location, recorded: str) -> Location | None:
    """The checkpoint in this folder that a state file's path names, if there is one.

    The path may be stale or lead to another run, so nothing outside the folder counts.
    """
    first_shard = recorded.replace("-?????-of-", "-00000-of-")
    for name in (first_shard, re.split(r"[/\\]", first_shard)[-1], state_file.base_name(recorded)):
        try:
            location = folder.member(name)
        except DamagedError:
            continue
        if not location.is_within(folder):
            continue
        if location.is_file():
            if not state_file.matches(location.open(hold=False).peek(0, detection.HEAD_BYTES)):
                return location
        elif prefixes.is_prefix(location):
            return location
    return None


def _has_ending(location: Location) -> bool:
    """Whether the name has a checkpoint's ending. In a tar or ZIP file, folders don't count."""
    return bool(_ENDING.search(location.name)) and (not location.packing or location.is_file())


def _is_v1_name(name: str) -> bool:
    """Whether it is named as a V1 checkpoint is. An export, `model.ckpt-5.npz`, is not."""
    return ".ckpt" in name and (name.endswith(".ckpt") or not _ENDING.search(name))


def _holds_weights(location: Location) -> bool:
    has_our_name = bool(OUR_NAME.fullmatch(location.name))
    try:
        if location.is_file():
            is_numbered_v1 = re.search(r"\.ckpt-[0-9]+$", location.name)
            return bool(is_numbered_v1 or detection.signature_of(location.open(hold=False)))
        return has_marker(location) or (has_our_name and _was_archive(location))
    except OSError:  # a stranger's file that we may not read, or one that has just gone
        if location.packing:
            raise
        return has_our_name


def _was_archive(folder: Location) -> bool:
    """Whether the folder is an archive that lost its header, or was just pruned."""
    names = folder.names()
    return names is None or (UNFINISHED not in names and any(n.endswith(".npy") for n in names))

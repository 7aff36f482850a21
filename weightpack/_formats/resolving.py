"""From any path that a user would give to the one set of weights that it means.

This asks for files by name before it lists a folder, since a web server may not list one.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from weightpack._core import limits, readers
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import (
    DamagedError,
    NotFoundError,
    UsageError,
    WeightpackError,
    damaged,
    some,
    warn,
)
from weightpack._core.tensor import Bytes, InMemory, Tensor, read_bits
from weightpack._formats import detection, searching, series, step_names
from weightpack._formats.containers import directory
from weightpack._formats.foreign.tensorflow import bundle, prefixes, state_file, v1
from weightpack._formats.foreign.tensorflow.roles import add_roles
from weightpack._formats.step_names import Entry
from weightpack._storage import Location

_CHECKED_BYTES = 32 << 20
"""A run's step up to this size is checked as it is opened, and a larger one as it is read."""
_MOST_SHARDS = 1025
_OF_THEIR_FOLDER = {
    name for marker in detection.MARKERS if marker.stands_for_folder for name in marker.names
}
_HUGGING_FACE = (  # one model in several forms, in the order in which `from_pretrained` looks
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_NUMBERED_CHECKPOINT = re.compile(r"-([0-9]{1,18})$")
_NUMBERED_FILE = re.compile(r"(?i)(?:^|[^a-z])(?:step|iter|iteration)[-_]?([0-9]{1,18})(\.|$)")


class _Held(Tensor):
    """A tensor that was read at once, and so outlives its file."""

    __slots__ = ("_copy", "_stored")

    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored.dtype, stored.shape, stored.nbytes, stored.checksum)
        self._stored, self._copy = stored, InMemory(stored.dtype, read_bits(stored))

    def chunks(self) -> Iterator[Bytes]:
        return self._copy.chunks()

    def map(self) -> Array:
        try:
            return self._stored.map()
        except WeightpackError:
            return self.read()


def whole_of(location: Location) -> Location:
    """For one file of a checkpoint, its prefix or its folder."""
    name = location.name
    if name in _OF_THEIR_FOLDER and location.is_file():
        return location.parent
    if match := bundle.DATA_FILE.fullmatch(name):
        return location.sibling(match["prefix"])
    if (match := v1.SHARD.fullmatch(name)) and location.parent.names() is not None:
        return location.sibling(match["prefix"])
    stem, _, ending = name.rpartition(".")
    if stem and ending in ("index", "meta") and prefixes.is_prefix(location.sibling(stem)):
        return location.sibling(stem)
    if stem and ending == "meta" and location.sibling(stem).is_file():
        return location.sibling(stem)
    return location


def read(location: Location) -> Contents:
    location = whole_of(location)
    if location.is_file():
        return _read_file(location)
    if location.plus(".index").is_file():
        return _finish(bundle.read(location), location)
    if location.packing and location.names() is not None and not _has_state(location):
        return _search(location)
    return (
        _read_folder(location)
        or _read_shards(location)
        or _read_inside(location)
        or _explain_absence(location)
    )


def read_entry(entry: Entry) -> Contents:
    """Like `read`, but with no need to list the folder again."""
    location = entry.location
    if not location.is_file() and not location.plus(".index").is_file():
        shards = [match for match in map(v1.SHARD.fullmatch, entry.parts) if match]
        if len({match["count"] for match in shards}) == 1:
            return _read_file(location.sibling(shards[0][0]))
        if entry.has_our_name and location.exists() and not step_names.has_marker(location):
            location.names()  # raises if we may not look, which is no damage
            raise damaged(location, f"expected a folder with a {directory.HEADER} in it")
    return read(location)


@contextmanager
def opened(entry: Entry) -> Iterator[Contents]:
    own = entry.location.detached()
    try:
        yield read_entry(entry._replace(location=own))
    finally:
        own.close()


def read_header(entry: Entry) -> series.Header:
    with opened(entry) as contents:
        return series.header_of(entry, contents)


def _read_file(location: Location) -> Contents:
    if match := v1.SHARD.fullmatch(location.name):
        prefix = location.sibling(match["prefix"])
        return _finish(v1.read_shards(prefix, int(match["count"])), prefix)
    file = location.open()
    if state_file.matches(file.peek(0, detection.HEAD_BYTES)):
        return _read_run(location.parent, state_file.StateFile(location).latest)
    found = detection.read_file(file)
    if isinstance(found, Location):
        return _as_private_as(_search(found), [location])
    return _finish(found, location)


def _search(root: Location) -> Contents:
    model = searching.the_model(root, _choices)
    return _read_folder(model) or read(model)


def _choices(folder: Location) -> list[Location]:
    run = series.Run(folder, read_header)
    if run.by_step:
        return [next(run.newest_first()).location]
    rivals = _rivals(run.entries)
    return [entry.location for entry in (rivals[-1:] if _is_one_series(rivals) else rivals)]


def _read_inside(location: Location) -> Contents | None:
    """Reads a path that goes on inside a tar or ZIP file. None if it is no such path."""
    outer, inner = location.parent, location.name
    while outer.parent.identity != outer.identity:
        # A server may refuse a question about a folder, so it is asked only of likely names.
        if (outer.is_local or "." in outer.name) and outer.is_file():
            file = outer.open()
            packing = detection.packing_of(file)
            return _as_private_as(read(packing.unpack(file) / inner), [outer]) if packing else None
        outer, inner = outer.parent, f"{outer.name}/{inner}"
    return None


def _has_state(folder: Location) -> bool:
    return (folder / state_file.NAME).is_file()


def _read_folder(folder: Location) -> Contents | None:
    for marker in detection.MARKERS:
        if marker.is_in(folder) and (found := marker.read(folder)) is not None:
            return _finish(read(found) if isinstance(found, Location) else found, folder)
    return _read_run(folder) if _has_state(folder) or folder.names() is not None else None


def _read_shards(prefix: Location) -> Contents | None:
    match = v1.SHARD.fullmatch(prefix.name)  # with question marks, as Saver.save returns it
    counts = {match["count"]} if match else prefixes.shard_counts(prefix)
    if not counts:
        return None
    if len(counts) > 1:
        raise UsageError(f"{prefix} has shards of several saves ({some(counts)}). Keep one set.")
    prefix = prefix.sibling(match["prefix"]) if match else prefix
    return _finish(v1.read_shards(prefix, int(counts.pop())), prefix)


def _read_run(folder: Location, recorded: str | None = None) -> Contents:
    """Reads a run's newest step. `recorded` is the latest in a state file that the caller named."""
    return series.steadily(partial(series.Run, folder, read_header, recorded=recorded), _newest)


def _newest(run: series.Run) -> Contents:
    folder, doubt = run.folder, None
    if run.recorded is not None and run.named is None:
        doubt = f"{folder / state_file.NAME} names {run.recorded!r}, which is not there"
    if not run.by_step:
        run.confirm()
    loose = [] if run.by_step else _one_series(run, doubt)
    has_choice = len(loose or run.by_step) > 1

    def attempt(entry: Entry) -> tuple[Entry, Contents]:
        contents = read_entry(entry)
        if folder.is_local and (has_choice or entry.has_our_name):
            _check_cheaply(contents, has_choice)
        return entry, contents

    found, passed = run.first_whole(reversed(loose) if loose else run.newest_first(), attempt)
    if found is None:  # if the newest opens at all, its whole tensors can still be read
        return read_entry(passed[0][0])
    entry, contents = found
    if passed:
        warn(f"Using {entry.location}, since the step after it is not whole. {passed[-1][1]}")
        contents.audits += [partial(_raise, DamagedError(str(error))) for _, error in passed]
    elif doubt and not entry.has_our_name:
        run.confirm()
        warn(f"{doubt}. Using {entry.location}, the highest step beside it.")
    elif has_choice and entry.is_tensorflow and run.recorded is None:
        warn(f"There is no state file, so using {entry.location}, the highest step.")
    return contents


def _check_cheaply(contents: Contents, has_choice: bool) -> None:
    """Find what damage we can now, while there is still another step to turn to."""
    is_small = sum(tensor.nbytes for tensor in contents.tensors.values()) <= _CHECKED_BYTES
    if contents.has_file_per_tensor:
        for audit in contents.audits:
            audit()
        if is_small:  # its files are not held open, and a trainer may prune them
            contents.tensors = {name: _Held(t) for name, t in contents.tensors.items()}
            contents.audits = []
    elif is_small and has_choice:
        for tensor in contents.tensors.values():
            tensor.check()


def _one_series(run: series.Run, doubt: str | None) -> list[Entry]:
    """The one checkpoint, or the one numbered set, in a folder that has no steps."""
    if not (entries := run.entries):
        raise NotFoundError(_nothing_in(run.folder, doubt))
    entries = _rivals(entries)
    if not _is_one_series(entries):
        raise UsageError(
            f"{run.folder} holds several unrelated checkpoints: "
            f"{some([entry.location.name for entry in entries], 8)}. Give the path of one."
        )
    return entries


def _rivals(entries: list[Entry]) -> list[Entry]:
    """The entries that could be the folder's model, without conversions, shards or other forms."""
    entries = [entry for entry in entries if entry.is_tensorflow] or entries
    indexes = [entry for entry in entries if entry.location.name.endswith(".json")]
    is_hugging_face = bool(entries) and entries[0].location.sibling("config.json").is_file()
    by_name = {entry.location.name: entry for entry in entries} if is_hugging_face else {}
    return [by_name[name] for name in _HUGGING_FACE if name in by_name][:1] or indexes or entries


def _is_one_series(entries: list[Entry]) -> bool:
    return len({e.series for e in entries}) == 1 and len({e.step for e in entries}) == len(entries)


def _finish(contents: Contents, location: Location) -> Contents:
    contents.origin, contents.is_local = str(location), location.is_local
    contents.has_checksums |= location.has_checksums
    limits.check_names(location, contents.tensors)
    if not contents.has_header:
        add_roles(contents)
        if contents.step is None:
            contents.step = _step(contents, location.name)
    return _as_private_as(contents, _files_of(location))


def _files_of(location: Location) -> list[Location]:
    """The file or folder, with the files beside it that hold its tensors."""
    if not location.is_local:
        return [location]
    if location.name.endswith(".json"):  # an index, whose shards start as it does
        stem = location.name.partition(".")[0]
        return [location.sibling(n) for n in location.parent.names() or () if n.startswith(stem)]
    if location.exists():
        return [location]
    # Guessing the first shard's name spares a listing of the folder for each step of a run.
    firsts = (f"{kind}-00000-of-{n:05}" for n in range(1, _MOST_SHARDS) for kind in (".data", ""))
    first = next(filter(lambda file: file.is_file(), map(location.plus, firsts)), location)
    return [location.plus(".index"), first]


def _as_private_as(contents: Contents, files: list[Location]) -> Contents:
    contents.readers = readers.of_all([contents.readers, *(file.readers() for file in files)])
    return contents


def _step(contents: Contents, name: str) -> int | None:
    pattern = _NUMBERED_CHECKPOINT if contents.is_tf_checkpoint else _NUMBERED_FILE
    if match := pattern.search(name):
        return int(match[1])
    counters = [n for n, note in contents.notes.items() if note.quantity == "global_step"]
    try:
        return int(contents.tensors[counters[0]].read().item()) if len(counters) == 1 else None
    except (ValueError, TypeError, OverflowError):  # damage is for a read or `verify` to report
        return None


def _nothing_in(folder: Location, doubt: str | None) -> str:
    if doubt:
        return f"{doubt}, and no other checkpoint is. Copy its .index and .data files too."
    names = folder.names() or []
    if packed := [name for name in names if re.search(r"\.(tar|t?gz|zip|xz|bz2)$", name)]:
        return f"{folder} holds no checkpoint, but it has {some(packed)}. Give the path of that."
    held = f"only {some(names)}" if names else "it is empty"
    return f"{folder} holds no checkpoint: {held}. Give the path of one. {detection.WHAT_WE_READ}."


def _explain_absence(location: Location) -> NoReturn:
    location.raise_if_refused()
    if location.is_local and location.exists():
        raise UsageError(
            f"{location} is a pipe, a socket or a device, and we need a file that we can seek in. "
            "Copy its bytes to a file first."
        )
    if bundle.data_files(location):
        raise NotFoundError(
            f"{location}.index is missing, and the .data files can't be read without it. "
            "Copy or download it into the same folder."
        )
    near = [e.location.name for e in step_names.entries(location.parent)]
    near = [name for name in near if name.startswith(location.name.partition("-")[0])] or near
    if location.packing and not near:
        near = (location.parent.names() or [])[::-1]
    hint = f"Beside it are {some(near[::-1])}." if near else "Check the path."
    raise NotFoundError(f"{location} does not exist, as a file, a folder or a checkpoint. {hint}")


def _raise(error: WeightpackError) -> None:
    raise error

"""From any path that a user would give to the one set of weights that it means.

This asks for files by name before it lists a folder, since a web server may not list one.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.errors import (
    DamagedError,
    NotFoundError,
    UsageError,
    WeightpackError,
    some,
    warn,
)
from weightpack._formats import diagnosis, directory, folders, npy_folder, reading
from weightpack._formats.keras import package
from weightpack._formats.tensorflow import bundle, graph, state_file, v1
from weightpack._storage import Location

_OF_THEIR_FOLDER = (directory.HEADER, npy_folder.INDEX, *folders.SAVED_MODEL_FILES)
_NUMBERED_CHECKPOINT = re.compile(r"-([0-9]{1,18})$")
_NUMBERED_FILE = re.compile(r"(?i)(?:^|[^a-z])(?:step|iter|iteration)[-_]?([0-9]{1,18})(\.|$)")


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
    if stem and ending in ("index", "meta") and _is_prefix(location.sibling(stem)):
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
    return _read_folder(location) or _read_shards(location) or _explain_absence(location)


def _read_file(location: Location) -> Contents:
    if match := v1.SHARD.fullmatch(location.name):
        prefix = location.sibling(match["prefix"])
        return _finish(v1.read_shards(prefix, int(match["count"])), prefix)
    file = location.open()
    if state_file.matches(file.peek(0, reading.HEAD_BYTES)):
        return _read_run(location.parent, state_file.StateFile(location).latest)
    return _finish(reading.read_file(file), location)


def _read_folder(folder: Location) -> Contents | None:
    readers: dict[str, Callable[[Location], Contents]] = {
        directory.HEADER: directory.read,
        npy_folder.INDEX: npy_folder.read,
        **dict.fromkeys(folders.SAVED_MODEL_FILES, _read_saved_model),
        "variables/variables.index": _read_saved_model,
    }
    if (folder / package.CONFIG).is_file():
        readers[package.WEIGHTS] = package.read_folder
    state = folder / state_file.NAME
    has_state = state.is_file()
    if has_state:  # a run may keep its own notes in a file of that name
        del readers[npy_folder.INDEX]
    for marker, reader in readers.items():
        if (folder / marker).is_file():
            return _finish(reader(folder), folder)
    if not has_state:
        return None if folder.names() is None else _read_run(folder, None)
    try:
        latest = state_file.StateFile(state).latest
    except DamagedError:
        latest = ""
    return _read_run(folder, latest)


def _read_saved_model(folder: Location) -> Contents:
    prefix, model = folder / "variables" / "variables", folder / "saved_model.pb"
    if _is_prefix(prefix):
        return read(prefix)
    if model.is_file():
        file = model.open()
        diagnosis.refuse_placeholder(file)
        if constants := graph.read_saved_model(file):
            return constants
    raise NotFoundError(
        f"{folder} is a SavedModel with no variables: {prefix}.index is not there. "
        "If the model has weights, copy or download its variables folder too."
    )


def _read_shards(prefix: Location) -> Contents | None:
    match = v1.SHARD.fullmatch(prefix.name)  # with question marks, as Saver.save returns it
    counts = {match["count"]} if match else _shard_counts(prefix)
    if not counts:
        return None
    if len(counts) > 1:
        raise UsageError(f"{prefix} has shards of several saves ({some(counts)}). Keep one set.")
    prefix = prefix.sibling(match["prefix"]) if match else prefix
    return _finish(v1.read_shards(prefix, int(counts.pop())), prefix)


def _read_run(folder: Location, recorded: str | None) -> Contents:
    """`recorded` is the latest according to the state file, if there is one."""
    entries = folders.entries(folder)
    doubt = None
    if recorded is not None:
        named = _beside(folder, recorded)
        step, series = folders.split_step(state_file.base_name(recorded))
        # Our CheckpointManager may have carried on from where TensorFlow left off.
        ours = [e for e in entries if e.series == "step-N" and not e.is_tensorflow]
        if ours and (ours[-1].step or 0) > (step or 0):
            return _newest_whole(ours, None)
        doubt = f"{folder / state_file.NAME} names {recorded!r}, which is not there"
        if named is not None:
            try:
                return read(named)
            except NotFoundError:
                if len(entries) < 2:
                    raise
        entries = [entry for entry in entries if entry.series == series] or entries
    return _newest_whole(_one_series(folder, entries, doubt), doubt)


def _beside(folder: Location, recorded: str) -> Location | None:
    """A recorded path may be stale, or lead to another run. Only this folder counts."""
    first_shard = recorded.replace("-?????-of-", "-00000-of-")
    for name in (first_shard, re.split(r"[/\\]", first_shard)[-1], state_file.base_name(recorded)):
        try:
            location = folder.member(name)
        except DamagedError:
            continue
        if not location.is_within(folder):
            continue
        if location.is_file():
            if not state_file.matches(location.open(hold=False).peek(0, reading.HEAD_BYTES)):
                return location
        elif _is_prefix(location):
            return location
    return None


def _one_series(
    folder: Location, entries: list[folders.Entry], doubt: str | None
) -> list[folders.Entry]:
    if not entries:
        raise NotFoundError(_nothing_in(folder, doubt))
    ours = [entry for entry in entries if entry.series == "step-N"]
    if entries[-1] in ours and not entries[-1].is_tensorflow:
        return ours
    # What was converted from a checkpoint, and left beside it, is no rival to it.
    entries = [entry for entry in entries if entry.is_tensorflow] or entries
    entries = [entry for entry in entries if entry.location.name.endswith(".json")] or entries
    if len({e.series for e in entries}) > 1 or len({e.step for e in entries}) < len(entries):
        raise UsageError(
            f"{folder} holds several unrelated checkpoints: "
            f"{some([entry.location.name for entry in entries], 8)}. Give the path of one."
        )
    return entries


def _newest_whole(entries: list[folders.Entry], doubt: str | None) -> Contents:
    errors: list[WeightpackError] = []
    for entry in reversed(entries):
        try:
            contents = read(entry.location)
        except (DamagedError, NotFoundError) as error:
            errors.append(error)
            continue
        if errors:
            warn(f"Using {entry.location}, since the step after it is not whole. {errors[-1]}")
            contents.audits += [partial(_raise, error) for error in errors]
        elif doubt:
            warn(f"{doubt}. Using {entry.location}, the highest step beside it.")
        elif len(entries) > 1 and entry.is_tensorflow:
            warn(f"There is no state file, so using {entry.location}, the highest step.")
        return contents
    raise errors[0]


def _finish(contents: Contents, location: Location) -> Contents:
    contents.origin = str(location)
    limits.check_names(location, contents.tensors)
    if not contents.has_header:
        reading.add_roles(contents)
        if contents.step is None:
            contents.step = _step(contents, location.name)
    return contents


def _step(contents: Contents, name: str) -> int | None:
    pattern = _NUMBERED_CHECKPOINT if "checkpoint" in contents.format else _NUMBERED_FILE
    if match := pattern.search(name):
        return int(match[1])
    counters = [n for n, note in contents.notes.items() if note.quantity == "global_step"]
    try:
        return int(contents.tensors[counters[0]].read().item()) if len(counters) == 1 else None
    except (ValueError, TypeError, OverflowError):  # damage is for a read or `verify` to report
        return None


def _is_prefix(location: Location) -> bool:
    return (
        location.plus(".index").is_file()
        or bundle.data_file(location, 0, 1).is_file()
        or bool(_shard_counts(location))
    )


def _shard_counts(prefix: Location) -> set[str]:
    return {match["count"] for match in prefix.parts(v1.SHARD)}


def _nothing_in(folder: Location, doubt: str | None) -> str:
    if doubt:
        return f"{doubt}, and no other checkpoint is. Copy its .index and .data files too."
    names = folder.names() or []
    if packed := [name for name in names if re.search(r"\.(tar|t?gz|zip|xz|bz2)$", name)]:
        return f"{folder} holds no checkpoint, but it has {some(packed)}. Unpack that first."
    held = f"only {some(names)}" if names else "it is empty"
    return f"{folder} holds no checkpoint: {held}. Give the path of one. {diagnosis.WHAT_WE_READ}"


def _explain_absence(location: Location) -> NoReturn:
    location.raise_if_refused()
    if bundle.data_files(location):
        raise NotFoundError(
            f"{location}.index is missing, and the .data files can't be read without it. "
            "Copy or download it into the same folder."
        )
    near = [e.location.name for e in folders.entries(location.parent)]
    near = [name for name in near if name.startswith(location.name.partition("-")[0])] or near
    hint = f"Beside it are {some(near[::-1])}." if near else "Check the path."
    raise NotFoundError(f"{location} does not exist, as a file, a folder or a checkpoint. {hint}")


def _raise(error: WeightpackError) -> None:
    raise error

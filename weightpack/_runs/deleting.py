"""Deletes the files that a checkpoint consists of, and no others."""

import logging
import os

from weightpack._core import plain_json
from weightpack._core.errors import StorageError, WeightpackError, some
from weightpack._formats.containers import directory
from weightpack._formats.foreign import npy_folder
from weightpack._formats.foreign.keras import package
from weightpack._formats.foreign.tensorflow import bundle, saved_model, state_file
from weightpack._runs.steps import Checkpoint
from weightpack._storage import Location

log = logging.getLogger("weightpack")

_OF_A_MODEL = {
    *saved_model.FILES,
    *("fingerprint.pb", "keras_metadata.pb", "variables/variables.index"),
    *(package.CONFIG, package.WEIGHTS, "metadata.json"),
}


def delete(folder: Location, checkpoints: list[Checkpoint], dry_run: bool) -> list[Checkpoint]:
    """Deletes the checkpoints and returns those that went. Any error is raised at the end."""
    plans, errors = [], []
    for checkpoint in checkpoints:
        try:
            if parts := _parts(checkpoint):
                plans.append((checkpoint, parts))
        except WeightpackError as error:
            errors.append(error)
    if dry_run:
        return [checkpoint for checkpoint, _ in plans]
    prefixes = {c._entry.location.name for c, _ in plans if c._is_tf_checkpoint}
    if prefixes and (folder / state_file.NAME).is_file():
        state_file.StateFile(folder / state_file.NAME).drop(prefixes)
    for checkpoint, parts in plans:
        try:
            for part in parts:
                part.remove()
            log.info("Deleted step %d at %s", checkpoint.step, checkpoint._entry.location)
        except WeightpackError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return [checkpoint for checkpoint, _ in plans]


def _parts(checkpoint: Checkpoint) -> list[Location]:
    """The files to delete, or none if the checkpoint must stay.

    The file that marks it as a checkpoint comes first, so that nobody finds half of one.
    """
    location, names = checkpoint._entry.location, checkpoint._entry.parts
    graph = location.plus(".meta")
    graphs = [graph] if checkpoint._is_tf_checkpoint and graph.is_file() else []
    if location.is_file():
        if location.name.endswith(".json"):
            log.warning("Kept %s, since other checkpoints may share the files it lists", location)
            return []
        return [location, *graphs]
    if (index := f"{location.name}.index") in names:
        names = (index, *filter(bundle.DATA_FILE.fullmatch, names))
    if names:
        return [part for part in map(location.sibling, names) if part.is_file()] + graphs
    if others := _strangers(location):
        log.warning("Kept %s, since it also holds %s", location, some(others))
        return []
    if not location.is_local:  # there is no rename that could hide it all at once
        return [location / directory.HEADER, location]
    if location.exists() and not os.access(location.address, os.W_OK):
        raise StorageError(f"Can't delete {location}: it is write-protected. Allow it, or move it.")
    return [location]


def _strangers(folder: Location) -> list[str]:
    if (folder / directory.HEADER).is_file():
        return directory.strangers(folder)
    if (index := folder / npy_folder.INDEX).is_file():
        files = plain_json.parse_object(index.read_whole(), index).values()
        own = {npy_folder.INDEX, *(f"{file}" for file in files)}
        own |= {f"{file}.npy" for file in files if not (folder / f"{file}").is_file()}
    else:
        shards = bundle.data_files(folder / "variables" / "variables")
        own = _OF_A_MODEL | {f"variables/{shard.name}" for shard in shards}
    return _unnamed(folder, own, "")


def _unnamed(folder: Location, own: set[str], prefix: str) -> list[str]:
    found = []
    for name in folder.names() or ():
        path = prefix + name
        if (folder / name).is_file():
            found += [] if path in own else [path]
        elif any(file.startswith(f"{path}/") for file in own):
            found += _unnamed(folder / name, own, f"{path}/")
        elif (folder / name).names() != []:
            found.append(path)
    return found

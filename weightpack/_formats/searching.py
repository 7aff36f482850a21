"""Looks through all the folders of a tar or ZIP file for the models in it."""

from collections.abc import Callable, Iterator

from weightpack._core.errors import NotFoundError, UsageError, some
from weightpack._formats import detection, step_names
from weightpack._storage import Location

_MOST_LISTED = 20

Choices = Callable[[Location], list[Location]]
"""The models that lie right in a folder. For a run, that is its newest step."""


def the_model(root: Location, choices: Choices) -> Location:
    """The one model below `root`; for a run its folder, so that damage can fall back a step."""
    found = list(_models(root, choices)) or [(file, file) for file in _files(root) if _packs(file)]
    if len(found) > 1:
        paths = some([str(shown) for _, shown in found], _MOST_LISTED)
        raise UsageError(f"{root} holds {len(found):,} models: {paths}. Give the path of one.")
    if not found:
        names = [str(file).removeprefix(f"{root}/") for file in _files(root)]
        held = f"only {some(names)}" if names else "it is empty"
        raise NotFoundError(f"{root} holds no checkpoint: {held}. {detection.WHAT_WE_READ}.")
    return found[0][0]


def _models(folder: Location, choices: Choices) -> Iterator[tuple[Location, Location]]:
    """Each model below the folder, as what to read and a path that means it alone."""
    if step_names.has_marker(folder):
        yield folder, folder
        return
    here = choices(folder)
    yield from ((folder if len(here) == 1 else one, one) for one in here)
    for name in folder.names() or ():
        inner = folder / name
        if not inner.is_file() and not step_names.is_entry_folder(inner):
            yield from _models(inner, choices)


def _files(folder: Location) -> Iterator[Location]:
    for name in folder.names() or ():
        inner = folder / name
        yield from [inner] if inner.is_file() else _files(inner)


def _packs(location: Location) -> bool:
    return detection.packing_of(location.open()) is not None

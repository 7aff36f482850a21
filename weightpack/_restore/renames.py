"""Gives a source's tensors the names that the caller's `rename` asks for."""

from collections.abc import Callable, Mapping

from weightpack._core.addresses import Address, address_of
from weightpack._core.contents import Contents, Layout
from weightpack._dialects.paths import split_path
from weightpack._dialects.source import Source, as_saved, spellings_of
from weightpack._edits import renaming
from weightpack._edits.renaming import Rename
from weightpack._model.layer_info import LayerInfo
from weightpack._model.model import Model


def described(
    contents: Contents,
    target: Model,
    rename: Rename | None,
    layout: Layout | None,
    shown: list[LayerInfo],
) -> tuple[Source, list[str]]:
    """The source under its new names, and the old names in `rename` that it does not have."""
    olds = list(rename) if isinstance(rename, Mapping) else []
    stored = as_saved(contents, layout, target.contents, olds if rename else None)
    if not rename:
        return Source(stored, shown=shown), []
    if isinstance(rename, Mapping):
        contents, moves, unused = _by_mapping(stored, rename)
        return Source(stored, contents, moves, shown), unused
    moves = _by_function(stored, rename, target)
    return Source(stored, renaming.move(stored, moves), moves, shown), []


def _by_mapping(
    stored: Contents, rename: Mapping[str, str]
) -> tuple[Contents, dict[str, str], list[str]]:
    prefixes = renaming.Prefixes(rename, stored)
    wanted, confirmed = {}, {}
    for name, spellings in spellings_of(stored).items():
        matching = (old for old in spellings if prefixes.head_of(old) is not None)
        wanted[name] = next(filter(None, map(prefixes, matching)), name)
        if wanted[name] == name and prefixes.head_of(name) is not None:
            confirmed[name] = name
    moves = renaming.with_followers(stored, wanted)
    contents = renaming.move(stored, moves, keep_addresses=True)
    for name, note in contents.notes.items():
        if note.address and address_of(note).scheme == "object":
            path = prefixes(note.address.partition(":")[2])
            contents.notes[name] = note._replace(address=f"{Address('object')}{path}")
    return contents, confirmed | moves, list(prefixes.unused)


def _by_function(
    stored: Contents, rename: Callable[[str], str | None], target: Model
) -> dict[str, str]:
    """It is tried on the stored names, and then on the labels if the target wants none of those."""
    known = (n for name in target.contents.tensors for n in (name, *target.aliases.get(name, ())))
    scopes = {split_path(name, is_cell=True)[0] or name for name in known}

    def moves(spellings: Mapping[str, str]) -> dict[str, str]:
        called = {name: renaming.called(rename, old) for name, old in spellings.items()}
        changed = {name: new for name, new in called.items() if new != spellings[name]}
        return renaming.with_followers(stored, {name: name for name in stored.tensors} | changed)

    names = {name: name for name in stored.named("weight")}
    labels = {name: stored.note(name).label or name for name in names}
    outcomes: list[dict[str, str] | Exception] = []
    for spellings in (names, labels) if labels != names else (names,):
        try:
            outcomes.append(found := moves(spellings))
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            outcomes.append(error)  # it may have been written for the other spelling
            continue
        if any(n in scopes or split_path(n, is_cell=True)[0] in scopes for n in found.values()):
            return found
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]

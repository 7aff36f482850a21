"""What was known about the arrays that we handed out, for when they come back in a plain dict.

`load` has to give a real dict of real arrays, since JAX takes any other mapping for a leaf. So the
facts are kept here, by the identity of each array, for as long as it lives.
"""

import weakref
from dataclasses import replace
from typing import Any, NamedTuple

from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array


class Provenance(NamedTuple):
    name: str
    source: Contents


class _Entry(weakref.ref[Array]):
    __slots__ = ("facts", "key", "name")
    facts: Contents
    key: int
    name: str


_by_id: dict[int, _Entry] = {}


def facts_of(source: Contents) -> Contents:
    """The source without its tensors, so that no array keeps a file open."""
    return replace(source, tensors={}, audits=[], graph=None)


def remember(name: str, array: Array, facts: Contents) -> None:
    if facts.layout or facts.notes or not facts.readers.everyone:
        entry = _by_id[id(array)] = _Entry(array, _forget)
        entry.key, entry.name, entry.facts = id(array), name, facts


def recall(value: Any) -> Provenance | None:
    """None for a copy or a view, which may have been rearranged."""
    entry = _by_id.get(id(value))
    return None if entry is None else Provenance(entry.name, entry.facts)


def _forget(entry: _Entry, entries: dict[int, _Entry] = _by_id) -> None:
    """Runs as an array dies, before its id is free, and perhaps after this module is cleared."""
    entries.pop(entry.key, None)

"""Turns whatever a caller gives as a source into contents, and keeps track of open files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from weightpack import names
from weightpack._archive import Archive, OneSource, Source
from weightpack._core import layouts, provenance, readers, state_dicts
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import STATE, WEIGHT, Contents, Layout, Note
from weightpack._core.errors import UsageError
from weightpack._core.provenance import Provenance
from weightpack._edits.merge import merge
from weightpack._formats import given_graphs, resolving
from weightpack._formats.foreign import shards
from weightpack._formats.foreign.tensorflow import state_file
from weightpack._formats.foreign.tensorflow.roles import add_roles
from weightpack._storage import GivenLocation, Location, StorageOptions, locate


class Opener:
    """Closes what it opened if the `with` block fails, or else leaves that to an `Archive`."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        self._locations: list[Location] = []

    def __enter__(self) -> Opener:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self.close()

    def close(self) -> None:
        for location in self._locations:
            location.close()

    def archive(self, contents: Contents) -> Archive:
        return Archive(contents, self._locations)

    def merged(self, source: Source, graph: OneSource | None = None) -> Contents:
        given = self._distinct(source)
        each = list(map(_read, given))
        parts = shards.rejoined(list(zip(given, each, strict=True)))
        whole = parts[0] if len(parts) == 1 else merge(parts, add_roles)
        whole.readers = readers.of_all(part.readers for part in each)
        if graph is None:
            return whole
        if isinstance(graph, Mapping):
            return replace(whole, graph=given_graphs.carried_by(contents_of(graph)))
        return replace(whole, graph=given_graphs.at(self._locate(graph)))

    def each(self, source: Source) -> list[Contents]:
        """The sources of one result. Each is as private as any, whichever the result copies."""
        each = list(map(_read, self._distinct(source)))
        shared = readers.of_all(part.readers for part in each)
        return [replace(part, readers=shared) for part in each]

    def _distinct(self, source: Source) -> list[Location | Mapping[str, Any]]:
        """Several files of one checkpoint, as from `model.*`, count as one source."""
        sources = source if isinstance(source, list | tuple) else [source]
        if not sources:
            raise UsageError("The list of sources is empty.")
        distinct: dict[object, Location | Mapping[str, Any]] = {}
        located: dict[int, Location] = {}  # a stream can be read only once
        for one in sources:
            if isinstance(one, Mapping):
                distinct[len(distinct)] = one
            else:
                location = located[id(one)] = located.get(id(one)) or self._locate(one)
                whole = resolving.whole_of(location) if len(sources) > 1 else location
                distinct.setdefault(whole.identity, whole)
        given = list(distinct.values())
        return [one for one in given if not _is_redundant_state_file(one, given)]

    def _locate(self, source: Any) -> Location:
        if isinstance(source, str | os.PathLike):
            self._locations.append(locate(source, self._options))
        elif callable(getattr(source, "read", None)):
            self._locations.append(GivenLocation(source))
        else:
            raise UsageError(
                "Expected a path, a URL, a binary file object or an Archive as the source, "
                f"found {type(source).__name__}."
            )
        return self._locations[-1]


@contextmanager
def opened(
    source: Source, options: StorageOptions = None, graph: OneSource | None = None
) -> Iterator[Contents]:
    opener = Opener(options)
    try:
        yield opener.merged(source, graph)
    finally:
        opener.close()


def contents_of(tensors: Mapping[str, Any]) -> Contents:
    if isinstance(tensors, Archive):
        return tensors._contents
    if not isinstance(tensors, Mapping):
        raise UsageError(
            f"Expected a mapping from names to arrays, found {type(tensors).__name__}. "
            "For a model, pass weightpack.tf.capture(model) or weightpack.torch.capture(model)."
        )
    leaves = list(names._leaves(state_dicts.with_packed_extras(tensors)))
    contents = Contents({name: as_tensor(value, f"Tensor {name!r}") for name, value, _ in leaves})
    known: dict[str, Layout | None] = {}
    judged: dict[str, Layout] = {}
    nested: dict[str, Provenance] = {}
    loaded: dict[str, Provenance] = {}
    for name, value, holders in leaves:
        for prefix, holder in holders:
            if isinstance(holder, Archive):
                nested[name] = Provenance(name.removeprefix(prefix), holder._contents)
            elif state_dicts.is_state_dict(holder):
                if prefix not in judged:
                    judged[prefix] = state_dicts.layout_of(holder)
                known[name], contents.notes[name] = judged[prefix], WEIGHT
        if name not in known and (found := provenance.recall(value)):
            loaded[name] = found
    contents.readers = readers.of_all(one.source.readers for one in (loaded | nested).values())
    # A matrix of the caller's own making may be one step of a conversion by hand.
    others = contents.tensors.keys() - loaded.keys() - nested.keys() - known.keys()
    is_by_hand = any(len(contents.tensors[name].shape) > 1 for name in others)
    known |= _inherit(contents, nested if is_by_hand else loaded | nested)
    for name in state_dicts.training_state(contents.tensors):
        contents.notes.setdefault(name, STATE)
    add_roles(contents)
    if len(shared := set(known.values())) == 1:
        # An epoch or a list of losses beside a model has no axes to order.
        axisless = (name for name, tensor in contents.tensors.items() if len(tensor.shape) < 2)
        known |= dict.fromkeys(axisless, shared.pop())
    if known:
        layouts.assign(contents, known)
    return contents


def _inherit(contents: Contents, origins: Mapping[str, Provenance]) -> dict[str, Layout | None]:
    """Gives tensors the notes that they had in their sources, and returns their layouts.

    Roles and addresses tie a tensor to others, so they hold only if none is new or renamed.
    """
    is_unchanged = all(name in origins and origins[name].name == name for name in contents.tensors)
    for name, (old, source) in origins.items():
        note = source.note(old)
        if is_unchanged and old in source.notes:
            contents.notes[name] = note
            if note.optimizer:
                contents.hyperparameters |= source.hyperparameters
        elif note.role == "weight" and note.kind:
            contents.notes[name] = Note(kind=note.kind, settings=note.settings)
    return {name: source.layout_of(old) for name, (old, source) in origins.items()}


def _read(source: Location | Mapping[str, Any]) -> Contents:
    return resolving.read(source) if isinstance(source, Location) else contents_of(source)


def _is_redundant_state_file(one: object, given: Sequence[object]) -> bool:
    if not isinstance(one, Location) or one.name != state_file.NAME or len(given) == 1:
        return False
    others = (other for other in given if isinstance(other, Location) and other is not one)
    return one.is_file() and any(other.parent.identity == one.parent.identity for other in others)

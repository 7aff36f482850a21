"""Rule files: renames, transposes and drops by regular expression, one after another."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightpack._core import plain_json, schemas
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UsageError, some
from weightpack._core.tensor import Transposed
from weightpack._edits import renaming, selection
from weightpack._storage import PathLike, locate


class Rule:
    def __init__(self, fields: Mapping[str, Any], where: str) -> None:
        self._fields, self._where = fields, f"{where} ({fields['match']!r})"
        try:
            self._pattern = re.compile(fields["match"])
            self._pattern.sub(fields.get("rename", ""), "")
        except (re.error, IndexError, OverflowError, RecursionError) as error:
            raise UsageError(f"{self._where} is not a valid regular expression: {error}.") from None

    def apply(self, contents: Contents) -> tuple[Contents, dict[str, str]]:
        """Also returns the new name of each tensor whose name changed."""
        matched = {name for name in contents.tensors if self._pattern.search(name)}
        if not matched:
            raise UsageError(
                f"{self._where} matches no tensor of {contents.origin}. After the rules before "
                f"it, the names are {some(contents.tensors)}."
            )
        if self._fields.get("drop"):
            dropped = selection.with_followers(contents, matched)
            return selection.only(contents, contents.tensors.keys() - dropped), {}
        if "transpose" in self._fields:
            contents = self._transpose(contents, selection.with_followers(contents, matched))
        if "rename" not in self._fields:
            return contents, {}
        moves = renaming.plan(
            contents, lambda name: self._pattern.sub(self._fields["rename"], name)
        )
        return renaming.move(contents, moves), moves

    def _transpose(self, contents: Contents, names: set[str]) -> Contents:
        tensors, given = dict(contents.tensors), self._fields["transpose"]
        if unpaired := [n for n in contents.named("slot") if contents.note(n).variable is None]:
            raise UsageError(
                f"{self._where}: {contents.origin} does not say which weights {some(unpaired)} "
                "belong to, so they can't be transposed with them. Add --no-optimizer."
            )
        for name in sorted(names):
            if contents.note(name).variable is not None and not tensors[name].shape:
                continue  # a number that an optimizer keeps for the weight, such as its step
            natural = list(range(len(tensors[name].shape)))
            axes = natural[::-1] if given is True else [int(axis) for axis in given]
            if sorted(axes) != natural:
                raise UsageError(
                    f"{self._where}: the axes {axes} don't fit tensor {name!r}, whose shape is "
                    f"{tensors[name].shape}. Make the rule match only tensors of that rank."
                )
            tensors[name] = Transposed(tensors[name], axes)
        notes = {name: _as_given(note) for name, note in contents.notes.items()}
        return replace(contents, tensors=tensors, notes=notes, layout="given")


def _as_given(note: Note) -> Note:
    """The user has taken over the conversion, so nothing may prompt a restore to convert again."""
    note = note._replace(layout=None)
    return note._replace(kind=None, settings=None) if note.role == "weight" else note


def read_rules(rules: PathLike | Sequence[Mapping[str, Any]]) -> list[Rule]:
    where = "The rules"
    if isinstance(rules, str | os.PathLike):
        location = locate(rules)
        where, text = str(location), location.read_whole()
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{where} is not valid JSON: {error}. In JSON a backslash is written twice."
            ) from None
    else:
        document = plain_json.pack(rules, "rules")
    if isinstance(document, list):
        document = {"rules": document}
    if problem := schemas.first_problem(document, "rules"):
        raise UsageError(
            f'{where}: {problem}. A rule has "match", and then "rename", "transpose" or "drop".'
        )
    return [Rule(fields, f"{where}: rule {n}") for n, fields in enumerate(document["rules"], 1)]

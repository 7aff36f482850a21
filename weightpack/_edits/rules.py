"""Rule files: edits of the tensors that match a regular expression, one after another."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightpack._core import plain_json, schemas
from weightpack._core.contents import Contents, Layout
from weightpack._core.errors import UsageError, some
from weightpack._edits import renaming, selection
from weightpack._edits.shaping import Origins, Shaper
from weightpack._storage import PathLike, locate

Rules = PathLike | Sequence[Mapping[str, Any]] | Mapping[str, Any]

_FORM = (
    'A rule has "match", and then "drop", "rename", "transpose", "reshape", "split" with "axis", '
    'or "concat" with "axis" and "rename". Only "rename" can go with "transpose" or "reshape".'
)


class Rule:
    def __init__(self, fields: Mapping[str, Any], where: str) -> None:
        self._fields, self._where = fields, f"{where} ({fields['match']!r})"
        self._pieces: Sequence[str] = fields.get("split") or fields.get("concat") or ()
        self.transposes = "transpose" in fields
        self.reshapes = self.transposes or "reshape" in fields or bool(self._pieces)
        try:
            self._pattern = re.compile(fields["match"])
            for replacement in (fields.get("rename", ""), *self._pieces):
                self._pattern.sub(replacement, "")
        except (re.error, IndexError, OverflowError, RecursionError) as error:
            raise UsageError(f"{self._where} is not a valid regular expression: {error}.") from None
        if len(sizes := fields.get("sizes", self._pieces)) != len(self._pieces):
            raise UsageError(f"{self._where} has {len(self._pieces)} names and {len(sizes)} sizes.")

    def apply(self, contents: Contents) -> tuple[Contents, Origins]:
        fields = self._fields
        matched = {name for name in contents.tensors if self._pattern.search(name)}
        if not matched:
            raise UsageError(
                f"{self._where} matches no tensor of {contents.origin}. After the rules before "
                f"it, the names are {some(contents.tensors)}."
            )
        if fields.get("drop"):
            dropped = selection.with_followers(contents, matched)
            return selection.only(contents, contents.tensors.keys() - dropped), {}
        if self._pieces:
            return self._split_or_concat(Shaper(contents, self._where), matched)
        if self.transposes:
            contents = Shaper(contents, self._where).transpose(matched, fields["transpose"])
        if "reshape" in fields:
            contents = Shaper(contents, self._where).reshape(matched, fields["reshape"])
        if "rename" not in fields:
            return contents, {}
        moves = renaming.plan(contents, lambda name: self._replaced(name, fields["rename"]))
        return renaming.move(contents, moves), {new: (old,) for old, new in moves.items()}

    def _split_or_concat(self, shaper: Shaper, matched: set[str]) -> tuple[Contents, Origins]:
        fields = self._fields
        pieces = {
            name: tuple(self._replaced(name, piece) for piece in self._pieces)
            for name in shaper.leaders(matched)
        }
        if "split" in fields:
            return shaper.split(pieces, fields["axis"], fields.get("sizes"))
        wholes = {row: self._replaced(name, fields["rename"]) for name, row in pieces.items()}
        uses = Counter(name for row in wholes for name in row)
        for name, row in pieces.items():
            if uses[name] != 1 or wholes[row] != self._replaced(name, fields["rename"]):
                raise UsageError(
                    f"{self._where} matches {name!r}, and joins {some(row)} for it. Each tensor "
                    "that it matches has to be one piece of one new tensor."
                )
        return shaper.concat(wholes, fields["axis"])

    def _replaced(self, name: str, replacement: str) -> str:
        return renaming.called(lambda old: self._pattern.sub(replacement, old), name)


def with_layout(contents: Contents, layout: Layout) -> Contents:
    """The contents, marked as being in the layout that the rule file states."""
    notes = {name: note._replace(layout=None) for name, note in contents.notes.items()}
    return replace(contents, notes=notes, layout=layout)


def read_rules(rules: Rules) -> tuple[list[Rule], Layout | None]:
    where = "The rules"
    if isinstance(rules, str | os.PathLike):
        location = locate(rules)
        where, text = str(location), location.read_whole()
        plain_json.check_size(text, where)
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
        raise UsageError(f"{where}: {problem}. {_FORM}")
    read = [Rule(fields, f"{where}: rule {n}") for n, fields in enumerate(document["rules"], 1)]
    return read, document.get("layout")

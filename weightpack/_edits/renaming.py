"""Gives tensors new names."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UsageError, some
from weightpack.names import strip_suffix

Rename = Mapping[str, str] | Callable[[str], str | None]
"""Old to new leading components, or a function. None from it leaves a name as it is."""


class Prefixes:
    """Renames by whole leading components. The longest that fits is the one that applies."""

    def __init__(self, mapping: Mapping[str, str], contents: Contents) -> None:
        if not all(isinstance(part, str) for pair in mapping.items() for part in pair):
            raise UsageError(f"Expected strings in `rename`, found {mapping!r:.100}.")
        self._contents = contents
        ends = "./" if "torch" in map(contents.layout_of, contents.tensors) else "/"
        self._mapping = {old.rstrip(ends): new.rstrip(ends) for old, new in mapping.items()}
        self.unused = dict.fromkeys(self._mapping)

    def head_of(self, name: str) -> str | None:
        """The key that applies to a name, if any does."""
        head = name if name in self._mapping else name.removesuffix(":0")
        while head and head not in self._mapping:
            head = head[: max(0, *map(head.rfind, self._separators(name)))]
        return head if head in self._mapping else None

    def _separators(self, name: str) -> str:
        return "./" if self._contents.layout_of(name) == "torch" else "/"

    def __call__(self, name: str) -> str:
        if (head := self.head_of(name)) is None:
            return name
        separators = self._separators(name)
        self.unused.pop(head, None)
        new, rest = self._mapping[head], name[len(head) :]
        if not new:
            return rest.lstrip(separators) if head else name
        return new + rest if head else new + separators[0] + rest

    def refuse_unused(self, contents: Contents) -> None:
        if self.unused:
            raise UsageError(
                f"{contents.origin}: there is nothing to rename from {some(self.unused)}. A rename "
                f"matches whole leading components, and the names are {some(contents.tensors)}."
            )


def plan(contents: Contents, rename: Rename) -> dict[str, str]:
    """The new name of each tensor whose name changes."""
    function = Prefixes(rename, contents) if isinstance(rename, Mapping) else rename
    wanted = {name: called(function, name) for name in contents.tensors}
    if isinstance(function, Prefixes):
        function.refuse_unused(contents)
    return with_followers(contents, wanted)


def with_followers(contents: Contents, wanted: dict[str, str]) -> dict[str, str]:
    """The names in `wanted` that change, with each slot renamed along with its weight."""
    for name, note in contents.notes.items():
        if note.variable is not None and wanted.get(note.variable, note.variable) != note.variable:
            old, new = strip_suffix(note.variable), strip_suffix(wanted[note.variable])
            if wanted[name] == name or old not in new:
                wanted[name] = substituted(wanted[name], old, new)
    return {old: new for old, new in wanted.items() if new != old}


def called(function: Callable[[str], str | None], name: str) -> str:
    if not callable(function):
        raise UsageError(f"Expected a mapping or a function as `rename`, found {function!r:.60}.")
    new = function(name)
    if not isinstance(new, str | None) or new == "":
        raise UsageError(f"Expected a new name for {name!r}, found {new!r:.60}.")
    return new or name


def move(contents: Contents, moves: Mapping[str, str], keep_addresses: bool = False) -> Contents:
    sources: dict[str, str] = {}
    for name in contents.tensors:
        new = moves.get(name, name)
        if sources.setdefault(new, name) != name:
            raise UsageError(
                f"{contents.origin}: {sources[new]!r} and {name!r} would both be named {new!r}. "
                "Change the rename, or leave one of them out."
            )

    def updated(name: str, note: Note) -> Note:
        if note.variable is not None and note.variable in moves:
            note = note._replace(variable=moves[note.variable])
        if name not in moves:
            return note
        if note.address == f"object:{strip_suffix(name)}" and not keep_addresses:
            note = note._replace(address=f"object:{strip_suffix(moves[name])}")
        return note._replace(label=None)  # the user's name is now the one to go by

    return replace(
        contents,
        tensors={new: contents.tensors[old] for new, old in sources.items()},
        notes={moves.get(name, name): updated(name, note) for name, note in contents.notes.items()},
    )


def substituted(name: str, old: str, new: str) -> str:
    """A slot's name, with its weight's `old` name replaced by `new`.

    The forms are `W/Adam`, `scope/W/Adam`, `Adam/m/W` and `m_W`.
    """
    for at in (0, name.rfind(f"/{old}/") + 1, len(name.removesuffix(":0")) - len(old)):
        end = at + len(old)
        starts_whole = at == 0 or (at > 0 and name[at - 1] in "/_")
        if starts_whole and name[at:end] == old and name[end : end + 1] in ("", "/", ":"):
            return name[:at] + new + name[end:]
    return name

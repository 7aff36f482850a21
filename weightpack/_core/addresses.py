"""A tensor's place in its model, and its text in a note, as the archive specification has it."""

from functools import lru_cache
from typing import NamedTuple

from weightpack._core.contents import Note


class Address(NamedTuple):
    scheme: str = ""
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        escaped = (part.replace("%", "%25").replace("/", "%2F") for part in self.path)
        return f"{self.scheme}:{'/'.join(escaped)}"

    @property
    def number(self) -> int:
        """The position in a list that the path ends in, or -1 if it ends in something else."""
        last = self.path[-1] if self.path else ""
        return int(last) if last.isdecimal() and len(last) < 10 else -1


@lru_cache(maxsize=1 << 15)  # a restore asks for each address many times
def parse(text: str | None) -> Address:
    scheme, _, path = (text or "").partition(":")
    parts = filter(None, path.split("/"))
    return Address(scheme, tuple(part.replace("%2F", "/").replace("%25", "%") for part in parts))


def address_of(note: Note) -> Address:
    return parse(note.address)

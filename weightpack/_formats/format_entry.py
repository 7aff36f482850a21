"""What an entry in the list of formats says: how to recognise the format, and how to read it."""

from collections.abc import Callable
from typing import NamedTuple

from weightpack._core.contents import Contents
from weightpack._formats.payloads import ZipMember
from weightpack._storage import File, Location


class Signature(NamedTuple):
    """A file that is told by its content."""

    matches: Callable[[File, bytes], bool]
    """Whether a file is of this format, given the file and its first bytes."""
    read: Callable[[File], Contents | Location]
    """Reads the file. One that only packs other files gives the folder of them."""


class Packing(NamedTuple):
    """A file that holds other files, so that a path may go on inside it."""

    matches: Callable[[bytes], bool]
    """Whether a file is of this kind, given its first bytes."""
    unpack: Callable[[File], Location]


class Members(NamedTuple):
    """A kind of ZIP file, which is told by its members."""

    matches: Callable[[dict[str, ZipMember]], bool]
    read: Callable[[File, dict[str, ZipMember]], Contents]


class Marker(NamedTuple):
    """A folder that is told by a file in it."""

    names: tuple[str, ...]
    """Any one of these is enough."""
    read: Callable[[Location], Contents | Location | None]
    """Reads the folder. It may name what to read in its place, or decline with None."""
    matches: Callable[[Location], bool] = lambda marker: True
    """A further test of the file, for a name that other tools use too."""
    stands_for_folder: bool = False
    """Whether the path of the file means the whole folder."""
    is_local_only: bool = False
    """Whether it only leads to a better message, which is not worth a request to a server."""

    def is_in(self, folder: Location) -> bool:
        if self.is_local_only and not folder.is_local:
            return False
        files = (folder / name for name in self.names)
        return any(file.is_file() and self.matches(file) for file in files)


class Reader(NamedTuple):
    description: str
    """As it goes in the sentence "We read ...". Empty for a variant of another entry."""
    endings: tuple[str, ...] = ()
    """In a folder, a file with one of these is a checkpoint even if it is damaged."""
    signature: Signature | None = None
    members: Members | None = None
    marker: Marker | None = None
    packing: Packing | None = None

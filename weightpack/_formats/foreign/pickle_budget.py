"""What the pickles of one file may cost. Shared references let a few bytes stand for a lot."""

from collections.abc import Hashable
from typing import Any

from weightpack._core import limits
from weightpack._core.errors import UnsupportedError

_SHARED = "It repeats the same values too often. Save it again without the repeats."


class Budget:
    """stored: the bytes that the pickles take on disk. file_size: the same, with their tensors."""

    def __init__(self, where: object, stored: int, file_size: int) -> None:
        self.where = where
        self.steps = 0
        self.most_steps = limits.most_values(stored, limits.PICKLE_STEPS)
        self._file_size = file_size
        self._unpacked = self._values = self._names = self._text = 0
        self._distinct_bytes = self._named_bytes = 0
        self._marks: set[Hashable] = set()
        self._path: list[tuple[Any, str]] = []

    def add_pickle(self, size: int) -> None:
        self._unpacked += size

    def too_many_steps(self) -> UnsupportedError:
        what = "the number of instructions in its pickle"
        return limits.passed(self.where, what, self.most_steps, limits.FEWER_VALUES)

    def visit(self, value: Any, name: str, depth: int) -> None:
        """Counts a value each time that it is reached."""
        self._path[depth:] = [(value, name)]
        self._values += 1
        self._names += len(name)
        if depth > limits.NESTING:
            self._refuse("the depth of nesting", limits.NESTING, "Save it in a flatter form.")
        if len(name) > limits.NAME_CHARACTERS:
            self._refuse("the length of a name", limits.NAME_CHARACTERS, "Use shorter keys.")
        most = min(10_000 + 2 * self._unpacked, limits.FREE_VALUES + 2 * self.steps)
        if self._values > most:
            self._refuse("the number of values", most, _SHARED)
        most = min((16 << 20) + 100 * self._unpacked, limits.FREE_EXPANSION_BYTES)
        if self._names > most:
            self._refuse("the length of all its names", most, "Use shorter keys.")
        if isinstance(value, str | bytes | bytearray):
            self.add_text(len(value))

    def add_text(self, size: int) -> None:
        self._text += size
        if self._text > (most := limits.FREE_TEXT_BYTES + 4 * self._unpacked):
            self._refuse("the size of its text", most, _SHARED)

    def add_tensor(self, size: int, mark: Hashable) -> None:
        """mark: the same for all the names of a tied weight."""
        self._named_bytes += size
        self._distinct_bytes += 0 if mark in self._marks else size
        self._marks.add(mark)
        if self._distinct_bytes > (most := limits.most_bytes(self._file_size)):
            way_out = "If the file is sound, save clones of its tensors, without compression."
            self._refuse("the size of its tensors", most, way_out)
        if self._named_bytes > (most := limits.most_bytes(self._file_size, limits.TIED_RATIO)):
            what = "the size of its tensors, counted once for each name,"
            self._refuse(what, most, "Save each tied tensor under fewer names.")

    def _refuse(self, what: str, limit: int, way_out: str) -> None:
        """A cycle runs into one limit or another, and is then the cause to name."""
        outer: set[int] = set()
        for value, name in self._path:
            if id(value) in outer:
                what, limit = f"{name!r:.100} contains itself, so its depth", limits.NESTING
                way_out = "Remove that reference, and save the file again."
                break
            outer.add(id(value))
        raise limits.passed(self.where, what, limit, way_out)

"""One temporary copy of each storage that its views would otherwise read over and over."""

from functools import partial
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.forks import PerProcess
from weightpack._formats.payloads import ZipMember
from weightpack._storage import File, Scratch

_ALIGNMENT = 64


class Copies:
    """The copies for one file. Each is made and checked when it is first read.

    They are mapped, so a view costs only the pages that it touches. The file itself is not: a
    rewrite of it would go unnoticed, or crash us. Each has a fixed place, so threads need no lock.
    """

    def __init__(self, file: File, places: list[int] | None = None) -> None:
        self._file, self._places = file, places or [0]  # the last is the next free one
        self._made = PerProcess(partial(_mapped_scratch, file, self._places))

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (self._file, self._places)

    def reserve(self, size: int) -> int:
        """The place for a copy. All are reserved before the first is read."""
        place = self._places[-1]
        self._places.append(place + size + -size % _ALIGNMENT)
        return place

    def of(self, member: ZipMember, place: int, where: object) -> Array:
        scratch, whole, filled = self._made.get()
        if place not in filled:
            member.file.settle()
            member.file.announce(member.offset, member.stored_size)
            scratch.fill(place, member.chunks(where))
            filled.add(place)
        return whole[place : place + member.size]


def _mapped_scratch(file: File, places: list[int]) -> tuple[Scratch, Array, set[int]]:
    scratch = Scratch(file.location)
    scratch.fill(places[-1], [b"\0"])  # gives it its full size
    return scratch, np.frombuffer(scratch.window(), np.uint8), set()

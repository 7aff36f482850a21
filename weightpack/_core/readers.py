"""Who may read a source, so that no copy of it is open to more people."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Readers(NamedTuple):
    """Those beside the owner: everyone, one group, or nobody."""

    everyone: bool = False
    group: int | None = None

    def mask(self, group: int | None) -> int:
        """The permission bits that a copy may have, if it belongs to this group."""
        if self.everyone:
            return 0o7777
        return 0o7770 if group is not None and group == self.group else 0o7700


EVERYONE = Readers(everyone=True)
OWNER = Readers()


def of_all(several: Iterable[Readers]) -> Readers:
    """Those who may read every one of several sources."""
    limited = set(several) - {EVERYONE}
    if len(limited) > 1:
        return OWNER
    return limited.pop() if limited else EVERYONE

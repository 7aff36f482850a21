"""The hidden names that writes go to first, and the clearing of those that a kill left.

A writer puts its name in a ticket, a small file that it keeps locked for as long as it lives.
A destination's tickets have a few fixed names, so finding them takes no listing of the folder.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from weightpack._storage import locks

ASIDE = re.compile(r"\.(?P<name>.+)\.([0-9a-f]{12}|lock)\.partial")

_TOKEN_BYTES = 6
_TOKEN = re.compile(rb"[0-9a-f]{12}")
_TICKETS = 16  # further writers of one destination go without, and nothing clears up after them


def unowned(path: str) -> str:
    return _named(path, _new_token())


@contextmanager
def owned(path: str) -> Iterator[str]:
    """Give a free name beside `path`. At the end, whatever has that name is deleted.

    What dead writers left goes only once this write has succeeded. Until then it may be the
    only whole copy, or the very source of this write.
    """
    token = _new_token()
    with ExitStack() as stack:
        for ticket in _tickets(path):
            if (descriptor := stack.enter_context(locks.new_file(ticket))) is not None:
                os.write(descriptor, token.encode())
                break
        stack.callback(_discard, aside := _named(path, token))
        yield aside
    for ticket in filter(_is_ticket, _tickets(path)):
        with suppress(OSError), locks.abandoned_file(ticket) as descriptor:
            if descriptor is not None and _TOKEN.fullmatch(found := os.read(descriptor, 64)):
                _clear(_named(path, found.decode()), aside)


def _new_token() -> str:
    return os.urandom(_TOKEN_BYTES).hex()


def _named(path: str, token: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:56]}.{token}.partial")


def _tickets(path: str) -> Iterator[str]:
    return (_named(path, f"{number:012x}") for number in range(_TICKETS))


def _is_ticket(path: str) -> bool:
    """Whether it holds a token, or nothing yet."""
    with suppress(OSError):
        return os.lstat(path).st_size in (0, 2 * _TOKEN_BYTES)
    return False


def _clear(left: str, spare_name: str) -> None:
    # Where locks don't span machines its writer may live, and must not commit half of a folder.
    os.rename(left, spare_name)
    _discard(spare_name)


def _discard(aside: str) -> None:
    if os.path.isdir(aside):
        shutil.rmtree(aside, ignore_errors=True)
    with suppress(OSError):
        os.unlink(aside)

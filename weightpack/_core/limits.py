"""Bounds on input, far above real use. `docs/reference/limits.md` states them."""

import math
from collections.abc import Collection, Iterable

from weightpack._core.errors import UnsupportedError, damaged

HEADER_BYTES = 256 << 20
TENSORS = 1_000_000
NAME_CHARACTERS = 4096
RANK = 32  # the most that NumPy 1 can hold
NESTING = 100
MEMBERS = 100_000
MEMBER_CHARACTERS = 16 << 20  # of all the names in a tar or ZIP file
NESTED_ARCHIVES = 4
STRING_TENSOR_BYTES = (2 << 30) - 1  # the largest NumPy record
MESSAGE_BYTES = 2 << 30  # protobuf's own bound, which holds for graphs and V1 blocks
GRAPH_TEXT_BYTES = 64 << 20
RUN_ELEMENTS = 1 << 28  # in one tensor that an op makes
LOOP_STEPS = 100_000  # of all the loops in one run
LOOP_SECONDS = 20  # of CPU time, in a loop that does not count up to a bound
LIST_ITEMS = 1_000_000  # in a TensorList or a TensorArray
OPS = 500_000  # in a graph, with each call of a function spelt out
FREE_EXPANSION_BYTES = 512 << 20
EXPANSION_RATIO = 100
TIED_RATIO = 1000  # the same, with a tied tensor counted once for each of its names
FREE_VALUES = 1_000_000  # in JSON or a pickle, however small its file is
VALUES_PER_BYTE = 10
FREE_TEXT_BYTES = 64 << 20  # in a pickle, however small its file is
PICKLE_STEPS = 10_000_000
JSON_VALUES = 32_000_000
JSON_CONTAINERS = 6_000_000

FEWER_VALUES = "If the file is sound, save it without compression, and with long lists as arrays."


def check(where: object, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnsupportedError(
            f"{where}: {what} is {found:,}, above the limit of {limit:,}. "
            "If that is no mistake, split it with the tool that made it."
        )


def passed(where: object, what: str, limit: int, way_out: str) -> UnsupportedError:
    """The refusal for a count that stopped at its limit, so that the total is not known."""
    return UnsupportedError(f"{where}: {what} is above the limit of {limit:,}. {way_out}")


def most_values(stored: int, ceiling: int) -> int:
    """How many values we parse from `stored` bytes on disk, whatever those unpack to."""
    return min(FREE_VALUES + VALUES_PER_BYTE * stored, ceiling)


def most_bytes(stored: int, ratio: int = EXPANSION_RATIO) -> int:
    return max(FREE_EXPANSION_BYTES, ratio * stored)


def check_names(where: object, names: Collection[str]) -> None:
    check(where, "the number of tensors", len(names), TENSORS)
    check(where, "the length of a name", max(map(len, names), default=0), NAME_CHARACTERS)


def check_expansion(where: object, declared: int, stored: int) -> None:
    """Refuse a small file that claims to hold a vast amount of data."""
    limit = most_bytes(stored)
    if declared > limit:
        raise UnsupportedError(
            f"{where}: {stored:,} bytes claim to unpack to at least {declared:,}, above the "
            f"limit of {limit:,}. If the file is sound, save it again without compression."
        )


def checked_shape(where: object, name: str, sizes: Iterable[object]) -> tuple[int, ...]:
    shape = []
    for size in sizes:
        if type(size) is not int or size < 0:
            raise damaged(where, f"tensor {name!r} has an axis of length {size!r:.40}")
        shape.append(size)
    if len(shape) > RANK:
        check(where, f"the rank of {name!r}", len(shape), RANK)
    # Empty axes are passed over: NumPy refuses (0, 2**62) too.
    if math.prod(filter(None, shape)) >> 58:
        raise damaged(where, f"tensor {name!r} has the impossible shape {tuple(shape)}")
    return tuple(shape)

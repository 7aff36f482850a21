"""Deflate, by ISA-L. On weights it is ten times as fast as zlib, and its output is no larger."""

from typing import Any

from weightpack._core.errors import damaged
from weightpack._core.tensor import Bytes

LEVEL = 1


def _window(framed: bool) -> int:
    """The `wbits` for a stream with zlib's frame, as in HDF5, or without, as in ZIP."""
    return 15 if framed else -15


def deflater(framed: bool = False) -> Any:
    from isal import isal_zlib

    return isal_zlib.compressobj(LEVEL, wbits=_window(framed))


def inflater(framed: bool = False) -> Any:
    from isal import isal_zlib

    return isal_zlib.decompressobj(_window(framed))


def inflate(stream: Any, data: Bytes, most: int, where: object) -> bytes:
    from isal import isal_zlib

    try:
        return bytes(stream.decompress(data, most))
    except isal_zlib.error as error:  # type: ignore[misc]  # its stub calls it an instance
        raise damaged(where, f"its compressed data is invalid ({error})") from None

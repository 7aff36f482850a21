"""Byte ranges in, atomic commits out. Only this code parses a URL: the rest asks `is_local`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from weightpack._core.errors import UsageError
from weightpack._storage.base import UNFINISHED, File, Location, MemoryFile, Sink, Stream
from weightpack._storage.given import GivenLocation, Readable
from weightpack._storage.local import LocalLocation
from weightpack._storage.packed import Part, Tree
from weightpack._storage.scratch import Scratch

__all__ = [
    "UNFINISHED",
    "File",
    "GivenLocation",
    "Location",
    "MemoryFile",
    "Part",
    "PathLike",
    "Readable",
    "Scratch",
    "Sink",
    "StorageOptions",
    "Stream",
    "Tree",
    "locate",
]

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")


def locate(path: PathLike, options: StorageOptions = None) -> Location:
    """A new location. Closing it closes each file opened through it or its relatives."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path or a URL, found a {type(path).__name__}.")
    text = os.fspath(path)
    if not text or "\0" in text:
        raise UsageError(f"Expected a path or a URL, found {text!r}.")
    if text.startswith("file://") or not _URL.match(text):
        return LocalLocation(os.path.expanduser(text.removeprefix("file://")))
    from weightpack._storage.remote import RemoteLocation

    return RemoteLocation.parse(text, dict(options or {}))

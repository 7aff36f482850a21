"""`.keras`: a ZIP file or a folder of `config.json`, `metadata.json` and `model.weights.h5`."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, UsageError, some, warn
from weightpack._core.forks import PerProcess
from weightpack._core.tensor import Bytes, Tensor
from weightpack._dialects.keras import config
from weightpack._formats.foreign.keras import weights_h5
from weightpack._formats.payloads import ZipMember
from weightpack._storage import File, Location, MemoryFile, Part

WEIGHTS, CONFIG, METADATA = "model.weights.h5", "config.json", "metadata.json"

_ASSETS = "assets"
_CHECKED_WHEN_OPENED = 16 << 20
_checking = PerProcess(threading.Lock)


def read_zip(file: File, members: dict[str, ZipMember]) -> Contents:
    def whole(name: str) -> bytes:
        return members[name].read_whole(name)

    texts = {}
    for name in members.keys() & {CONFIG, METADATA}:
        limits.check(file, f"the size of {name}", members[name].size, limits.HEADER_BYTES)
        texts[name] = whole(name)
    others = sorted(n for n in members.keys() - {WEIGHTS, CONFIG, METADATA} if n[-1:] != "/")
    sizes = {name: members[name].size for name in others if name.startswith(f"{_ASSETS}/")}
    if unknown := [name for name in others if name not in sizes]:
        warn(f"{file}: left out {some(unknown)}, which are not weights.")
    assets = _assets(file, sizes, whole, texts)
    member = members[WEIGHTS]
    # HDF5 has to seek, and can hang on damage, so where we can afford it, it gets a checked copy.
    if member.deflated or member.size <= _CHECKED_WHEN_OPENED:
        contents = _read(MemoryFile(file.location, whole(WEIGHTS)), texts, assets)
    else:
        contents = _read(Part(file, member.offset, member.size, file.location), texts, assets)
        gate = _Gate(member)
        if not contents.tensors:  # damage may have hidden them, and no read would check
            gate.check()
        contents.tensors = {name: _Gated(t, gate) for name, t in contents.tensors.items()}
    contents.has_checksums = True
    return contents


def read_folder(folder: Location) -> Contents:
    names = (name for name in (CONFIG, METADATA) if (folder / name).is_file())
    texts = {name: (folder / name).read_whole() for name in names}
    sizes = dict(_asset_sizes(folder))
    assets = _assets(folder, sizes, lambda name: folder.member(name).read_whole(), texts)
    return _read((folder / WEIGHTS).open(), texts, assets)


def _asset_sizes(folder: Location) -> Iterator[tuple[str, int]]:
    queue, seen, outside = deque([_ASSETS]), set(), []
    while queue:
        name = queue.popleft()
        location = folder.member(name)
        if location.is_file():
            try:
                yield name, location.open(hold=False).size
            except UsageError:  # a link out of the folder
                outside.append(name)
        elif not (location / "_").is_within(folder):
            outside.append(name)
        elif (real := (location / "_").identity) not in seen:  # links may go in a circle
            seen.add(real)
            queue += (f"{name}/{child}" for child in location.names() or ())
    if outside:
        raise UsageError(
            f"{folder}: its assets {some(outside)} are links that lead out of it. "
            "Put the files themselves in their place."
        )


def _assets(
    where: object, sizes: dict[str, int], read: Callable[[str], bytes], texts: dict[str, bytes]
) -> dict[str, str]:
    """Reads the assets, such as vocabularies, as far as they fit in a header's metadata."""
    room = limits.HEADER_BYTES * 3 // 4 - sum(map(len, texts.values()))
    assets, too_large = {}, []
    for name, size in sizes.items():
        text = read(name).decode(errors="surrogateescape") if size <= room else None
        if text is not None and (needed := len(json.dumps([name, text]))) <= room:
            assets[name.partition("/")[2]] = text
            room -= needed
        else:
            too_large.append(name)
    if too_large:
        raise UnsupportedError(
            f"{where}: its assets {some(too_large)} are too large to keep with the weights. "
            f"For the weights alone, copy {WEIGHTS} out of it, and give that."
        )
    return assets


def _read(file: File, texts: dict[str, bytes], assets: dict[str, str]) -> Contents:
    parsed: dict[str, Any] = {
        name: config.parse(text, file, file.stored_size) for name, text in texts.items()
    }
    contents = weights_h5.describe(*weights_h5.scan(file), parsed.get(CONFIG), assets)
    contents.format = "Keras model"
    version = config.dig(parsed.get(METADATA), "keras_version")
    about = contents.metadata.setdefault("keras", {})
    about |= {"version": version, "model_config": parsed.get(CONFIG)}
    return contents


class _Gate:
    """ZIP has one checksum for all the weights, so the first read checks them all."""

    def __init__(self, member: ZipMember) -> None:
        self._unchecked: ZipMember | None = member

    def check(self) -> None:
        with _checking.get():
            if self._unchecked is not None:
                for _ in self._unchecked.chunks(f"{self._unchecked.file}: member {WEIGHTS!r}"):
                    pass
                self._unchecked = None


class _Gated(Tensor):
    __slots__ = ("gate", "source")

    def __init__(self, source: Tensor, gate: _Gate) -> None:
        super().__init__(source.dtype, source.shape, source.nbytes)
        self.source, self.gate = source, gate

    def chunks(self) -> Iterator[Bytes]:
        self.gate.check()
        return self.source.chunks()

"""TensorFlow.js: a JSON manifest of groups, on its own or in a model's `weightsManifest`.

A group lists its weights and the paths of its shards. The shards, end to end, hold the weights
in that order with no gaps.
"""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits, plain_json
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import DamagedError, UnsupportedError, damaged, some
from weightpack._core.tensor import Bytes, Computed, Derived, Tensor, bytes_of, string_array
from weightpack._formats import diagnosis
from weightpack._formats.foreign.keras import topology
from weightpack._formats.payloads import Stored
from weightpack._storage import File

_START = re.compile(
    rb'(?s)(\xef\xbb\xbf)?\s*(\[\s*\{\s*"(paths|weights)"\s*:\s*\[\s*[]"{]'
    rb'|\{.*("(modelTopology|weightsManifest)"\s*:|"format"\s*:\s*"(layers|graph)-model"))'
)
_DTYPES = ("float32", "int32", "bool", "complex64", "string")
_MOST_HELD_OPEN = 64


class _Group(File):
    """A group's shards, read as one file."""

    def __init__(self, manifest: File, shards: list[File]) -> None:
        self.location, self._shards = manifest.location, shards
        self._starts = list(accumulate((shard.size for shard in shards), initial=0))
        self.size = self._starts[-1]

    def read_into(self, offset: int, target: memoryview) -> None:
        for shard, start, size in self._pieces(offset, len(target)):
            shard.settle()
            shard.read_into(start, target[:size])
            target = target[size:]

    def peek(self, offset: int, size: int) -> bytes:
        pieces = self._pieces(offset, min(size, self.size - offset))
        return b"".join(shard.peek(start, length) for shard, start, length in pieces)

    def announce(self, offset: int, size: int) -> None:
        for shard, start, length in self._pieces(offset, size):
            shard.announce(start, length)

    def cut_short(self, expected: int, found: int) -> DamagedError:
        return self.misfit(f"at least {expected:,}")

    def misfit(self, expected: str) -> DamagedError:
        """The error for a wrong total size. It lists odd-sized shards first, as suspects."""
        counts = Counter(shard.size for shard in self._shards)
        shards = sorted(self._shards, key=lambda shard: -counts[shard.size])[::-1]
        sizes = some([f"{shard.location.name}: {shard.size:,}" for shard in shards])
        return damaged(
            self, f"expected {expected} bytes in its shards, found {self.size:,} ({sizes})"
        )

    def _pieces(self, offset: int, size: int) -> Iterator[tuple[File, int, int]]:
        self.require(offset, size)
        end = offset + size
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            length = min(end, self._starts[index + 1]) - offset
            yield self._shards[index], offset - self._starts[index], length
            offset += length


class _Dequantized(Derived):
    """Quantized values, restored as JavaScript does: in float64, with halves rounded up."""

    def __init__(self, source: Tensor, dtype: DType, affine: tuple[float, float] | None) -> None:
        super().__init__(source, dtype)
        self.affine = affine

    def chunks(self) -> Iterator[Bytes]:
        for values in self.source.values():
            with np.errstate(all="ignore"):
                if self.affine:
                    values = values.astype(np.float64) * self.affine[0] + self.affine[1]
                if not self.dtype.is_float:
                    values = np.floor(values + 0.5).astype(np.int64)
                values = values.astype(self.dtype.code)
            yield bytes_of(values)


class _Strings(Computed):
    """Each string follows its length, a uint32. Only a walk through them shows where they end."""

    def __init__(self, group: _Group, offset: int, name: str, shape: Shape) -> None:
        count, end = math.prod(shape), offset
        group.require(offset, 4 * count)
        start, page = offset, b""
        for _ in range(count):
            if end + 4 > start + len(page):
                group.require(end, 4)
                start, page = end, group.peek(end, 4096)
            end += 4 + int.from_bytes(page[end - start : end - start + 4], "little")
        super().__init__(STRING, shape, end - offset + 4 * count)
        limits.check(group, f"the size of {name!r}", self.nbytes, limits.STRING_TENSOR_BYTES)
        self.stored = Stored(group, offset, name, dtypes.BY_NAME["uint8"], (end - offset,))

    def compute(self) -> Array:
        data, strings, end = self.stored.payload(), [], 0
        for _ in range(math.prod(self.shape)):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            strings.append(data[start:end])
        return string_array(strings, self.shape)


def matches(head: bytes) -> bool:
    return bool(_START.match(head))


def read(file: File) -> Contents:
    parsed = plain_json.parse(file.read_whole(), file, file.stored_size)
    model = parsed if isinstance(parsed, dict) else {"weightsManifest": parsed}
    groups = _groups(file, model.get("weightsManifest"))
    shards = _shards(file, [path for paths, _ in groups for path in paths])
    tensors: dict[str, Tensor] = {}
    of_optimizer = []
    # A shard may be listed over and over.
    listed_bytes = sum(shards[path].size for paths, _ in groups for path in paths)
    stored_bytes = {shard.location.identity: shard.size for shard in shards.values()}
    limits.check_expansion(file, listed_bytes, sum(stored_bytes.values()))
    for paths, weights in groups:
        group, offset = _Group(file, [shards[path] for path in paths]), 0
        for weight in weights:
            tensor, stored = _tensor(group, offset, weight)
            if tensors.setdefault(stored.name, tensor) is not tensor:
                raise damaged(file, f"two of its weights are both named {stored.name!r}")
            if weight.get("group") == "optimizer":
                of_optimizer.append(stored.name)
            offset = stored.end
        if offset != group.size:
            raise group.misfit(f"{offset:,}")
    limits.check_names(file, tensors)
    contents = Contents(tensors, format="TensorFlow.js", layout="tf")
    topology.describe(contents, model, of_optimizer, file)
    return contents


def _groups(file: File, manifest: Any) -> list[tuple[list[str], list[Any]]]:
    if manifest is None:
        raise UnsupportedError(
            f"{file} describes a TensorFlow.js model, but has no weightsManifest. "
            "Open the manifest of its weights, or save the model again with them."
        )
    groups = []
    for group in manifest if isinstance(manifest, list) else [None]:
        match group:
            case {"paths": list(paths), "weights": list(weights)} if {*map(type, paths)} <= {str}:
                groups.append((paths, weights))
            case _:
                raise damaged(file, "expected a list of groups, each with paths and weights")
    count = sum(len(weights) for _, weights in groups)
    limits.check(file, "the number of tensors", count, limits.TENSORS)
    return groups


def _shards(manifest: File, paths: list[str]) -> dict[str, File]:
    limits.check(manifest, "the number of shards", len(paths), limits.TENSORS)
    shards = {}
    for path in dict.fromkeys(paths):
        location = diagnosis.listed_shard(manifest, path)
        shards[path] = location.open(hold=len(paths) <= _MOST_HELD_OPEN)
        diagnosis.refuse_lfs_pointer(shards[path])
    return shards


def _tensor(group: _Group, offset: int, weight: Any) -> tuple[Tensor, Stored]:
    """The tensor, and the bytes that it is made from."""
    match weight:
        case {"name": str(name), "shape": list(sizes), "dtype": str(declared)}:
            shape = limits.checked_shape(group, name, sizes)
        case _:
            raise damaged(group, f"expected a name, a shape and a dtype, found {weight!r:.100}")
    if declared not in _DTYPES:
        raise UnsupportedError(
            f"{group}: tensor {name!r} has the dtype {declared!r:.20}. "
            f"We read {', '.join(_DTYPES)}, as TensorFlow.js does."
        )
    dtype = dtypes.BY_NAME[declared]
    match declared, weight.get("quantization"):
        case "string", None:
            strings = _Strings(group, offset, name, shape)
            return strings, strings.stored
        case _, None:
            stored = Stored(group, offset, name, dtype, shape)
            return stored, stored
        case "float32", {"dtype": "float16" as code}:
            affine = None
        case "float32" | "int32", {
            "dtype": "uint8" | "uint16" as code,
            "scale": int(scale) | float(scale),
            "min": int(lowest) | float(lowest),
        } if abs(scale) < 1e300 and abs(lowest) < 1e300:
            affine = float(scale), float(lowest)
        case _, other:
            raise UnsupportedError(
                f"{group}: tensor {name!r} is {declared}, quantized as {other!r:.100}. We read "
                "float16, and uint8 or uint16 with a scale and a min. Convert the model again."
            )
    stored = Stored(group, offset, name, dtypes.BY_NAME[code], shape)
    return _Dequantized(stored, dtype, affine), stored

"""Writes the zip form of a PyTorch file, for `torch.load(weights_only=True)`.

One more member, which PyTorch ignores, has our header, so that layout and roles survive.
"""

import math
import pickle
import struct
from collections import Counter, OrderedDict
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, some
from weightpack._core.tensor import InMemory
from weightpack._formats import header
from weightpack._formats.foreign.torch import files, nests
from weightpack._formats.foreign.torch.nests import Global, Named
from weightpack._formats.foreign.torch.tensors import STORAGE_DTYPES
from weightpack._formats.payloads import WriteOptions, payload_size
from weightpack._formats.zip_writer import ZipWriter
from weightpack._storage import Location

_FOLDER = "archive/"
_STORAGES = {dtype: kind for kind, dtype in STORAGE_DTYPES.items() if kind[0] not in "QU_"}
_UNTYPED = (
    *("uint16", "uint32", "uint64", "float8_e8m0fnu"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"),
)


def write(contents: Contents, destination: Location, options: WriteOptions) -> None:
    fit = {n: None for n, t in contents.tensors.items() if t.dtype.name in (*_STORAGES, *_UNTYPED)}
    # Bookkeeping of other types is stored too, where only our header points to it.
    if unfit := [n for n in contents.named("weight", "slot", "average") if n not in fit]:
        raise UnsupportedError(
            f"{destination}: PyTorch has no dtype for {some(unfit)} (the first is "
            f"{contents.tensors[unfit[0]].dtype.name}). Write an .npz, or use --exclude."
        )
    pickled = _Pickler(contents).whole(nests.rebuilt(contents, list(fit)))
    contents.announce()
    with destination.commit_file(replace=options.overwrite, size=contents.nbytes) as sink:
        writer = ZipWriter(sink, compress=False)

        def add(name: str, data: bytes) -> None:
            tensor = InMemory(dtypes.BY_NAME["uint8"], np.frombuffer(data, np.uint8))
            writer.add(f"{_FOLDER}{name}".encode(), b"", tensor, len(data))

        add(files.PICKLE, pickled)
        add("byteorder", b"little")
        entries = []
        for key, (name, tensor) in enumerate(contents.tensors.items()):
            size = payload_size(name, tensor)
            crc, _ = writer.add(f"{_FOLDER}data/{key}".encode(), b"", tensor, size)
            entries.append(header.entry(contents, name, size, crc, f"data/{key}", 0))
        add("version", b"3\n")
        add(files.HEADER, header.encode(contents, entries))
        sink.write(writer.directory(sink.position, comment_size=0))


class _Pickler:
    """Python's own pickler would import PyTorch, to look up each name that it writes."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._keys = {name: str(key) for key, name in enumerate(contents.tensors)}

    def whole(self, value: Any) -> bytes:
        return pickle.PROTO + b"\2" + self._value(value) + pickle.STOP

    def _value(self, value: Any) -> bytes:
        match value:
            case None:
                return pickle.NONE
            case bool():
                return pickle.NEWTRUE if value else pickle.NEWFALSE
            case int() if (size := value.bit_length() // 8 + 1) < 256:
                return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
            case float():
                return pickle.BINFLOAT + struct.pack(">d", value)
            case str():
                text = value.encode(errors="surrogatepass")
                return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
            case bytes():
                return self._call("_codecs", "encode", self._all(value.decode("latin1"), "latin1"))
            case Global():
                return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
            case Named():
                return self._tensor(value.name)
            case Counter():
                return self._call("collections", "Counter", self._value(dict(value)))
            case set():
                return self._call("builtins", "set", self._value(sorted(value, key=repr)))
            case tuple():
                return pickle.MARK + self._all(*value) + pickle.TUPLE
            case list():
                return pickle.EMPTY_LIST + pickle.MARK + self._all(*value) + pickle.APPENDS
            case dict():
                is_ordered = isinstance(value, OrderedDict)
                new = self._call("collections", "OrderedDict") if is_ordered else pickle.EMPTY_DICT
                items = self._all(*(part for item in value.items() for part in item))
                return new + (items and pickle.MARK + items + pickle.SETITEMS)
        raise UnsupportedError(
            f"{self._contents.origin} has a {type(value).__name__} among its plain values or in a "
            "module's extra state, which we can't write for PyTorch. Write an .npz."
        )

    def _all(self, *values: Any) -> bytes:
        return b"".join(map(self._value, values))

    def _call(self, module: str, name: str, arguments: bytes = b"") -> bytes:
        callee = self._value(Global(module, name))
        return callee + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE

    def _tensor(self, name: str) -> bytes:
        tensor = self._contents.tensors[name]
        shape, dtype = tuple(map(int, tensor.shape)), tensor.dtype.name
        strides = tuple(math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))
        view = self._all(0, shape, strides, False, OrderedDict())
        if dtype in _STORAGES:
            kind, count, version = (
                Global("torch", f"{_STORAGES[dtype]}Storage"),
                math.prod(shape),
                2,
            )
        else:
            kind, count, version = Global("torch.storage", "UntypedStorage"), int(tensor.nbytes), 3
            view += self._value(Global("torch", dtype))
        storage = self._value(("storage", kind, self._keys[name], "cpu", count)) + pickle.BINPERSID
        return self._call("torch._utils", f"_rebuild_tensor_v{version}", storage + view)

"""NumPy's arrays in pickled dicts and lists, read as data from what `unpickler` records."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from weightpack._core import limits
from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import Array, Shape
from weightpack._core.errors import UnsupportedError, damaged, some, warn
from weightpack._core.tensor import Tensor
from weightpack._formats.foreign import unpickler
from weightpack._formats.foreign.pickle_budget import Budget
from weightpack._formats.foreign.unpickler import Call, Odd, as_bytes, as_text

_ALLOWED = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|collections\.OrderedDict|_codecs\.encode|(__builtin__|builtins)\.bytes"
)
_PLAIN_DTYPE = re.compile(r"[biufcSUO]\d+")
_ARRAY = re.compile(r"numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)")
_BYTES = ("_codecs.encode", "__builtin__.bytes", "builtins.bytes")


def read(
    data: bytes, name: str, where: str, keep_prefix: bool, budget: Budget
) -> dict[str, Tensor]:
    """Each array in the pickle, under its keys joined by `/`."""

    def admit(function: str) -> None:
        if not _ALLOWED.fullmatch(function):
            raise _refusal(where, repr(function[:100]))

    budget.add_pickle(len(data))
    collector = _Collector(where, budget)
    with unpickler.parsing(where):
        collector.visit(unpickler.run(io.BytesIO(data), budget, admit), name, 0, keep_prefix)
    if collector.nones:
        warn(f"{where}: left out {some(collector.nones)}, which hold None and not an array.")
    return collector.tensors


def from_buffer(
    data: bytes, dtype: np.dtype[Any], shape: Shape, fortran_order: bool, where: object
) -> Array:
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")
    if dtype.kind == "U" and np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
        raise damaged(where, "a string array holds what is not Unicode")
    return array


def is_value(call: Call) -> bool:
    """Whether `value_of` knows what it would make."""
    return call.function in _BYTES or bool(_ARRAY.fullmatch(call.function))


def value_of(call: Call, where: str, budget: Budget) -> Any:
    """The array or the bytes that `call` describes; for an array of objects, its items."""
    if call.function in _BYTES:
        return as_bytes(call)
    shape: Shape
    axes = None
    if call.name == "scalar":
        (dtype, data), shape, fortran_order = call.arguments, (), False
    elif call.name == "_frombuffer":
        data, dtype, shape, order, *rest = call.arguments
        axes = rest[0] if rest else None  # for an array in neither C's order nor Fortran's
        fortran_order = order == "F"
    elif call.name == "_reconstruct":
        shape, dtype, fortran_order, data = call.state[-4:]
    else:
        raise _refusal(where, f"a bare numpy.{call.name}")
    shape = limits.checked_shape(where, "a pickled array", shape)
    if dtype.name != "dtype" or not isinstance(dtype.arguments[0], str):
        raise _refusal(where, f"a dtype from {dtype.function!r:.100}")
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not _PLAIN_DTYPE.fullmatch(code) or byte_order not in ("<", ">", "|", "="):
        raise _refusal(where, f"the dtype {code!r:.20}")
    if code[0] != "O":
        stored = np.dtype(byte_order + code)
        if not stored.itemsize and not shape:
            return np.zeros((), stored)  # an empty string
        array = from_buffer(as_bytes(data), stored, shape, fortran_order, where)
        return array if axes is None else array.transpose(axes)
    if len(data) != math.prod(shape):
        raise ValueError("an array has the wrong number of items")
    if not shape:
        return data[0]
    if all(map(_is_string, data)):
        return np.array(_strings(data, budget), object).reshape(shape)
    indexes = np.ndindex(*shape)
    return {"/".join(map(str, index)): item for index, item in zip(indexes, data, strict=True)}


def _refusal(where: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where} is a pickle that uses {what}. We build only arrays, dicts and lists from a "
        "pickle, so that no file can run code. If you trust it, read it with "
        "np.load(allow_pickle=True) and store its arrays with weightpack.save."
    )


class _Collector:
    def __init__(self, where: str, budget: Budget) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.nones: list[str] = []
        self._where = where
        self._budget = budget
        self._made: dict[Call, Any] = {}

    def visit(self, value: Any, name: str, depth: int, keep_prefix: bool = True) -> None:
        self._budget.visit(value, name, depth)
        if isinstance(value, Call):
            if value not in self._made:
                self._made[value] = value_of(value, self._where, self._budget)
            value = self._made[value]
            if isinstance(value, Call):
                return self.visit(value, name, depth + 1, keep_prefix)
        if isinstance(value, dict):
            if any(isinstance(key, Odd) for key in value):
                raise _refusal(self._where, "an object as a key")
            children = [(as_text(key), child) for key, child in value.items()]
        elif isinstance(value, list | tuple) and value and all(map(_is_string, value)):
            return self._add(name, _strings(value, self._budget))
        elif isinstance(value, list | tuple) and not _are_numbers(value):
            children = [(str(index), child) for index, child in enumerate(value)]
        else:
            return self._add(name, value)
        for key, child in children:
            self.visit(child, f"{name}/{key}" if keep_prefix else key, depth + 1)

    def _add(self, name: str, value: Any) -> None:
        if value is None:
            return self.nones.append(name)
        if name in self.tensors:
            raise UnsupportedError(f"{self._where}: two arrays are both named {name!r}.")
        self.tensors[name] = tensor = as_tensor(value, f"{self._where}: {name!r}")
        limits.check(self._where, "the number of tensors", len(self.tensors), limits.TENSORS)
        is_shared = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        self._budget.add_tensor(tensor.nbytes, id(value) if is_shared else object())


def _are_numbers(items: Sequence[Any]) -> bool:
    return bool(items) and set(map(type, items)) <= {bool, int, float}


def _is_string(item: Any) -> bool:
    return isinstance(item, str | bytes) or (isinstance(item, Call) and item.function in _BYTES)


def _strings(items: Sequence[Any], budget: Budget) -> list[str | bytes]:
    made = {id(item): item for item in items}
    made = {key: as_bytes(item) if isinstance(item, Call) else item for key, item in made.items()}
    strings = [made[id(item)] for item in items]
    budget.add_text(len(strings) + sum(map(len, strings)))
    return strings

"""Nested Python values in one tensor of bytes, exactly, and with no pickle.

The tensor holds the length of a JSON text as a uint64, that text, then the payloads of the arrays
that it refers to. `docs/reference/archive-specification.md` has the details.
"""

import json
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits, plain_json
from weightpack._core.arrays import as_tensor, to_torch
from weightpack._core.dtypes import STRING, Array
from weightpack._core.errors import UnsupportedError, damaged
from weightpack._core.tensor import InMemory, unpack_strings

_SEQUENCES: dict[str, Callable[..., Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "deque": deque,
    "window": lambda items: deque((found := list(items))[1:], maxlen=found[0]),
}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_ARRAYS: dict[str, Callable[[Array], Any]] = {
    "array": np.asarray,
    "scalar": lambda array: array[()],
    "bytes": lambda array: array.tobytes(),
    "torch": to_torch,
}


def pack(value: Any, where: str) -> InMemory:
    payloads = bytearray()

    def array(form: str, item: Any) -> list[Any]:
        tensor, start = as_tensor(item, where), len(payloads)
        for chunk in tensor.chunks():
            payloads.extend(chunk)
        return [form, [tensor.dtype.name, tensor.shape, start, len(payloads)]]

    def encoded(item: Any, depth: int) -> Any:
        limits.check(where, "the depth of nesting", depth, limits.NESTING)
        if isinstance(item, np.generic):
            return array("scalar", item)
        if item is None or isinstance(item, str | int):
            return item
        if isinstance(item, float):
            return item if math.isfinite(item) else ["float", str(item)]
        if isinstance(item, bytes):
            return array("bytes", np.frombuffer(item, np.uint8))
        if isinstance(item, Mapping):
            form = type(item).__name__ if type(item) in _MAPPINGS.values() else "dict"
            return [form, [[encoded(k, depth + 1), encoded(v, depth + 1)] for k, v in item.items()]]
        if isinstance(item, deque) and item.maxlen is not None:
            return ["window", [item.maxlen, *(encoded(each, depth + 1) for each in item)]]
        if isinstance(item, list | tuple | set | deque):
            form = next(
                name for name in _SEQUENCES if name in (c.__name__ for c in type(item).__mro__)
            )
            return [form, [encoded(each, depth + 1) for each in item]]
        if not hasattr(item, "__array__"):
            raise UnsupportedError(
                f"{where} holds a {type(item).__name__}, which only a pickle could store. "
                "Keep to arrays, numbers, strings, None, and lists and dicts of those."
            )
        is_torch = isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))
        return array("torch" if is_torch else "array", item)

    text = json.dumps(encoded(value, 0), separators=(",", ":")).encode()
    data = len(text).to_bytes(8, "little") + text + payloads
    return InMemory(dtypes.BY_NAME["uint8"], np.frombuffer(data, np.uint8))


def unpack(packed: Array, where: object) -> Any:
    data = packed.tobytes()
    end = 8 + int.from_bytes(data[:8], "little")

    def array(dtype_name: str, sizes: list[int], start: int, stop: int) -> Array:
        dtype, shape = dtypes.BY_NAME[dtype_name], limits.checked_shape(where, "an array", sizes)
        payload = data[end + start : end + stop]
        if dtype is STRING:
            return unpack_strings(payload, shape, where)
        return np.frombuffer(payload, dtype.numpy).reshape(shape).copy()

    def decoded(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        form, body = item
        if form in _SEQUENCES:
            return _SEQUENCES[form](map(decoded, body))
        if form in _MAPPINGS:
            return _MAPPINGS[form]({decoded(key): decoded(value) for key, value in body})
        return float(body) if form == "float" else _ARRAYS[form](array(*body))

    plain_json.check_size(data[8:end], where)
    try:
        return decoded(json.loads(data[8:end]))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise damaged(where, f"expected packed values ({error!s:.100})") from None

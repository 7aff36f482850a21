"""JSON as we read it from files, and as we store a user's metadata in it."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from types import SimpleNamespace
from typing import Any

from weightpack._core import limits
from weightpack._core.errors import UsageError, damaged

_NOT_FINITE = "$float"  # JSON has no NaN or infinity, so they are stored as {"$float": "nan"}


def check_size(data: bytes | str, where: object, stored: int | None = None) -> None:
    """Refuse JSON with too many values, before any is built.

    stored: the size on disk of the file that it came from, if that may be compressed.
    """
    if len(data) <= limits.FREE_VALUES:
        return
    commas, *brackets = map(data.count, ",[{") if isinstance(data, str) else map(data.count, b",[{")
    most = limits.most_values(stored or len(data), limits.JSON_VALUES)
    if commas + sum(brackets) > most:
        raise limits.passed(where, "the number of values in its JSON", most, limits.FEWER_VALUES)
    if sum(brackets) > limits.JSON_CONTAINERS:
        what = "the number of lists and objects in its JSON"
        raise limits.passed(where, what, limits.JSON_CONTAINERS, "Store long lists as arrays.")


def parse(data: bytes | str, where: object, stored: int | None = None) -> Any:
    check_size(data, where, stored)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(where, f"expected JSON ({error})") from None


def parse_object(data: bytes | str, where: object, stored: int | None = None) -> dict[str, Any]:
    value = parse(data, where, stored)
    if not isinstance(value, dict):
        raise damaged(where, f"expected a JSON object, found {type(value).__name__}")
    return value


def pack(value: Any, where: str = "metadata", depth: int = 0) -> Any:
    """`value` in the types of strict JSON. Tuples become lists, and keys strings."""
    limits.check(where[:60], "the depth of nesting", depth, limits.NESTING)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {_NOT_FINITE: str(float(value))}
    if isinstance(value, Mapping):
        packed = {str(k): pack(v, f"{where}[{k!r}]", depth + 1) for k, v in value.items()}
        if len(packed) != len(value):
            raise UsageError(f"Two keys of {where} are the same as strings. Rename one of them.")
        return packed
    if isinstance(value, list | tuple):
        return [pack(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
    return pack(_simpler(value, where), where, depth + 1)


def unpack(value: Any, where: object, depth: int = 0) -> Any:
    limits.check(where, "the depth of nesting in the metadata", depth, limits.NESTING + 1)
    if isinstance(value, list):
        return [unpack(item, where, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get(_NOT_FINITE) in ("nan", "inf", "-inf"):
        return float(value[_NOT_FINITE])
    return {key: unpack(item, where, depth + 1) for key, item in value.items()}


def _simpler(value: Any, where: str) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, SimpleNamespace) or type(value).__module__ == "argparse":
        return vars(value)
    for method in ("tolist", "numpy"):
        if callable(getattr(value, method, None)):
            return getattr(value, method)()
    raise UsageError(
        f"{where} is a {type(value).__name__}, which JSON can't hold. "
        "Use numbers, strings, booleans, None, lists and dicts."
    )

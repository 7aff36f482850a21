"""The arrays that a caller feeds: by name, checked, and in the graph's dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError, in_lines
from weightpack._graph.ops import Graph, Op
from weightpack._graph.running.extracting import placeholder
from weightpack._graph.running.naming import edge_called, listed
from weightpack._graph.shapes import FreeShape


def named_inputs(graph: Graph, inputs: Any, own: Callable[[], list[str]]) -> dict[str, Array]:
    """The caller's inputs as arrays by name. A tuple has the model's own, in order."""
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, tuple) else (inputs,)
        names = own()
        if len(names) != len(values):
            edges = {
                name: placeholder(edge_called(graph, name, graph.inputs), None) for name in names
            }
            choices = listed({name: op[0] for name, op in edges.items()}, list(edges.values()))
            raise in_lines(
                UsageError,
                f"{graph.origin} takes {len(names)} inputs, and got {len(values)}. Give them by "
                "name, as a dict or with --input NAME=FILE.",
                *choices,
            )
        inputs = dict(zip(names, values, strict=True))
    return {name: _as_array(name, value) for name, value in inputs.items()}


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The input {name!r} is no array: {error}") from None
    if array.dtype.kind in "OSU":
        raise UsageError(f"Expected numbers as the input {name!r}, found {value!r:.60}.")
    return array


def fitted(origin: str, name: str, op: Op, value: Array) -> Array:
    """The value in the input's dtype. Only floats are rounded."""
    shape, stated = op.attributes["shape"], op.attributes["dtype"]
    dtype = dtypes.BY_NAME[stated].numpy if stated in dtypes.BY_NAME else np.dtype(object)
    if shape is not None and not _fits(value.shape, shape):
        hints = {
            " Add an axis for the batch.": (1, *value.shape),
            " Put the channels last.": (*value.shape[:1], *value.shape[2:], *value.shape[1:2]),
        }
        hint = next((text for text, other in hints.items() if _fits(other, shape)), "")
        raise UsageError(
            f"{origin}: expected the input {name!r} to have the shape {shape}, "
            f"found {value.shape}.{hint}"
        )
    with np.errstate(all="ignore"):
        made = value.astype(dtype, copy=False) if value.dtype.kind != "c" else value
    is_changed = dtype.kind in "biu" and (made != value).any()
    if made.dtype != dtype or dtype.kind == "O" or is_changed:
        raise UsageError(
            f"{origin}: expected the input {name!r} to be {stated}, found {value.dtype} with "
            "values that it can't hold. Convert it first, or feed a later tensor."
        )
    return made


def _fits(found: Sequence[int], shape: FreeShape) -> bool:
    return len(found) == len(shape) and all(
        size in (None, own) for size, own in zip(shape, found, strict=True)
    )

"""What was known about the arrays that we handed out, for when they come back in a plain dict.

`load` has to give a real dict of real arrays, since JAX takes any other mapping for a leaf. So the
facts are kept here, by the identity of each array, for as long as it lives.
"""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array


class Provenance(NamedTuple):
    name: str
    source: Contents


_by_id: dict[int, tuple[str, Contents, weakref.ref[Array]]] = {}


def remember(arrays: Mapping[str, Array], source: Contents) -> None:
    if source.layout or source.notes:
        facts = replace(source, tensors={}, audits=[])  # so that no array keeps a file open
        for name, array in arrays.items():
            key = id(array)
            # The callback is `pop(key, dead_reference)`, and runs before the id can be used again.
            _by_id[key] = name, facts, weakref.ref(array, partial(_by_id.pop, key))


def recall(value: Any) -> Provenance | None:
    """None for a copy or a view, which may have been rearranged."""
    found = _by_id.get(id(value))
    return found and Provenance(*found[:2])

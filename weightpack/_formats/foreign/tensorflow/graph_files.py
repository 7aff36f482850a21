"""Finds the file that holds a graph, without reading it."""

import re
from functools import partial
from typing import cast

from weightpack._core import limits
from weightpack._core.graphs import CarriedGraph, GraphForm
from weightpack._formats import diagnosis
from weightpack._storage import File, Location

META = ".meta"
SAVED_MODEL = "saved_model.pb"

_OF_THE_RUN = "graph.pbtxt"
_STEP = re.compile(r"-[0-9]+$")


def in_file(location: Location, form: GraphForm) -> CarriedGraph:
    return CarriedGraph(form, str(location), partial(_read, location))


def of_checkpoint(prefix: Location, may_share: bool = True) -> CarriedGraph | None:
    """The checkpoint's own graph or, if it `may_share`, the one that its run wrote once."""
    if prefix.plus(META).is_file():
        return in_file(prefix.plus(META), "meta_graph")
    if prefix.name == prefix.parent.name == "variables":
        model = prefix.parent.sibling(SAVED_MODEL)
        return in_file(model, "saved_model") if model.is_file() else None
    return shared_by_run(prefix) if may_share else None


def shared_by_run(prefix: Location) -> CarriedGraph | None:
    try:
        names = prefix.parent.names() or ()
    except OSError:  # the right to read a file is no right to list its folder
        names = ()
    series = _STEP.sub("", prefix.name)
    stems = (name.removesuffix(META) for name in names if name.endswith(META))
    found = [stem for stem in stems if stem != prefix.name and _STEP.sub("", stem) == series]
    if len(found) == 1:
        return in_file(prefix.sibling(found[0] + META), "meta_graph")
    text = prefix.sibling(_OF_THE_RUN)
    return in_file(text, "graph_text") if text.is_file() else None


def whole(file: File) -> bytes:
    limits.check(file, "the size of the graph", file.size, limits.MESSAGE_BYTES)
    file.read_into(0, memoryview(data := bytearray(file.size)))
    return cast(bytes, data)  # a copy would double the memory


def _read(location: Location) -> bytes:
    file = location.open(hold=False)
    diagnosis.refuse_lfs_pointer(file)
    return whole(file)

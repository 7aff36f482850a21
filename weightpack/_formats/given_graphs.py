"""The graph that a caller names with `graph=`, for weights that carry none."""

import json
import re

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError
from weightpack._core.graphs import CarriedGraph, GraphForm
from weightpack._formats import detection, resolving
from weightpack._formats.foreign.tensorflow import graph, graph_files
from weightpack._storage import Location

_TEXT_START = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*"
_STARTS: dict[GraphForm, bytes] = {
    "graph_text": _TEXT_START + rb"(node|versions|library)\s*:?\s*[{<]",
    "keras": _TEXT_START + rb'\{\s*"(module|class_name|config|keras_version|backend)"',
    "saved_model": rb"\x08\x01\x12",
}
_ENDINGS: dict[str, GraphForm] = {".meta": "meta_graph", ".pbtxt": "graph_text", ".pb": "graph_def"}


def at(location: Location) -> CarriedGraph:
    if location.is_file():
        if form := _form_of(location):
            return graph_files.in_file(location, form)
    elif (model := location / graph_files.SAVED_MODEL).is_file():
        return graph_files.in_file(model, "saved_model")
    return carried_by(resolving.read(location))


def carried_by(contents: Contents) -> CarriedGraph:
    if contents.graph:
        return contents.graph
    about = contents.metadata.get("keras")
    if isinstance(about, dict) and about.get("model_config"):
        model = about["model_config"]
        if isinstance(model, dict) and about.get("version"):  # how masks flow depends on it
            model = {"keras_version": about["version"], **model}
        return CarriedGraph("keras", contents.origin, json.dumps(model).encode)
    raise UsageError(
        f"Expected a graph in {contents.origin}, found only weights. Give a .meta, .pb or .pbtxt "
        "file, a SavedModel, or a whole Keras model or its JSON."
    )


def _form_of(location: Location) -> GraphForm | None:
    head = location.open(hold=False).peek(0, detection.HEAD_BYTES)
    if graph.matches(head):
        return "graph_def"
    by_start = (form for form, start in _STARTS.items() if re.match(start, head))
    by_name = (form for ending, form in _ENDINGS.items() if location.name.lower().endswith(ending))
    return next(by_start, None) or next(by_name, None)

"""A session's graph, and what it says of the layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightpack._core.errors import WeightpackError
from weightpack._core.graphs import CarriedGraph
from weightpack._graph import describing
from weightpack._model.model import Model
from weightpack._restore.target import Facts
from weightpack._tracked.variables import Variable, is_piece, tensorflow


def graph_of(session: Any, variables: Mapping[str, Variable]) -> CarriedGraph | None:
    try:
        graph_def = session.graph.as_graph_def(add_shapes=True)
        for name, variable in variables.items():
            for part in filter(is_piece, variable.parts):
                _tie(graph_def, part.op.name, name, part._save_slice_info.spec)
        data = graph_def.SerializeToString()
    except ValueError:  # it is over 2 GB
        return None
    return CarriedGraph("graph_def", "the session's graph", lambda: data)


def _tie(graph_def: Any, partition: str, tensor: str, extent: str) -> None:
    """Adds what a `Saver` would, since only its ops say which slice of a tensor a partition is."""
    scope = f"{partition}/weightpack"
    texts = {f"{scope}/prefix": "", f"{scope}/names": [tensor], f"{scope}/slices": [extent]}
    for name, text in texts.items():
        value = graph_def.node.add(name=name, op="Const").attr["value"]
        value.tensor.CopyFrom(tensorflow().make_tensor_proto(text))
    graph_def.node.add(name=f"{scope}/restore", op="RestoreV2", input=list(texts))
    graph_def.node.add(name=f"{scope}/assign", op="Assign", input=[partition, f"{scope}/restore"])


def stated(model: Model, variables: Mapping[str, Variable]) -> Facts:
    # A scope may hold several layers, and stands for the one with the most axes.
    mains = [name for layer in model.layers if (name := layer.parts[layer.main]) in variables]
    session = next(filter(None, (variables[name].session for name in mains)), None)
    if session is None:
        return {}
    is_needed = not all(layer.kind for layer in model.layers)
    contents = replace(model.contents, graph=graph_of(session, variables) if is_needed else None)
    try:
        shown = describing.from_graph(contents, may_be_partial=True)
    except WeightpackError:  # then it states nothing
        shown = None
    settings = {n: info.settings for info in reversed(shown or []) for n in info.tensors.values()}
    counts = {name: len(variables[name].parts) for name in mains}
    return {
        n: ({"partitions": c} if c > 1 else {}) | dict(settings.get(n, {}))
        for n, c in counts.items()
    }

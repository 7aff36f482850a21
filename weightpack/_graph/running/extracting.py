"""The part of a graph between what is fed and what is asked for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from weightpack._core import dtypes
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError
from weightpack._graph import forward
from weightpack._graph.control_flow import origin_of
from weightpack._graph.ops import Edge, Graph, Op, constant
from weightpack._graph.running.naming import edge_called
from weightpack._graph.running.own_ends import DATA_SOURCES, own_outputs
from weightpack._graph.simplifying import constant_value, simplified

_TYPE_ATTRIBUTES = ("DstT", "out_type", "output_type", "dtype", "T")


@dataclass
class Extract:
    graph: Graph
    inputs: dict[str, Op]
    """A `Placeholder` for each fed tensor that the outputs need, by the caller's name for it."""
    outputs: dict[str, Edge]
    ops: list[Op]
    """Simplified, and in running order."""


def extract(
    graph: Graph, given: Mapping[str, Array | None], outputs: Sequence[str] | None
) -> Extract:
    """`given` has an example of each input, or None where there is none."""
    if not outputs and graph.why_no_outputs:
        raise graph.why_no_outputs
    fed, inputs = {}, {}
    for name, example in given.items():
        edge = edge_called(graph, name, graph.inputs)
        if edge in fed:
            raise UsageError(f"{graph.origin}: the input {name!r} is given twice.")
        if example is not None and example.dtype == bool and not example.shape:
            fed[edge] = _switch(graph, name, edge, example)
        else:
            inputs[name] = placeholder(edge, example)
            fed[edge] = inputs[name][0]
    wanted = {name: edge_called(graph, name, graph.outputs) for name in outputs or ()}
    wanted = wanted or graph.outputs or own_outputs(graph, fed)
    new = simplified(list(wanted.values()), fed)
    made = {name: new(edge) or edge for name, edge in wanted.items()}
    ops = forward.in_running_order(graph, made.values())
    needed = set(ops)
    for name, op in inputs.items():
        if op not in needed and (rate := given[name]) is not None:
            _refuse_dropout(graph, name, rate)
    return Extract(graph, {n: op for n, op in inputs.items() if op in needed}, made, ops)


def placeholder(edge: Edge, example: Array | None) -> Op:
    """With the dtype and the shape that the graph states, or else with the example's."""
    op, port = origin_of(edge)
    facts = op.attributes
    listed = facts.get("output_types") or facts.get("component_types")
    dtype = listed[port] if listed else next(filter(None, map(facts.get, _TYPE_ATTRIBUTES)), None)
    shapes = facts.get("output_shapes") or facts.get("shapes")
    shape = shapes[port] if shapes else facts.get("shape") if "Placeholder" in op.type else None
    if example is not None and not DATA_SOURCES.match(op.type):
        is_same_kind = dtype in dtypes.BY_NAME and (
            dtypes.BY_NAME[dtype].numpy.kind == example.dtype.kind
        )
        if not is_same_kind:  # `T` is the type of an op's inputs, and many state none
            dtype = "float32" if example.dtype.kind == "f" else example.dtype.name
    attributes = {"dtype": dtype or "float32", "shape": shape}
    return Op("Placeholder", edge.name.removesuffix(":0"), [], attributes, layer=edge.op.layer)


def _switch(graph: Graph, name: str, edge: Edge, value: Array) -> Edge:
    for_inference = constant_value(Op("Placeholder", edge.op.name, [], {"dtype": "bool"})[0])
    if for_inference is not None and for_inference != value:
        raise _for_training(graph, name, value)
    return constant(value, edge.op.name)


def _refuse_dropout(graph: Graph, name: str, value: Array) -> None:
    """A number that inference does not need is most likely a rate of dropout."""
    is_rate = value.dtype.kind == "f" and not value.shape and 0 < value < 1
    if is_rate and re.search("(?i)keep|drop|placeholder", name):
        raise _for_training(graph, name, value)


def _for_training(graph: Graph, name: str, value: Array) -> UsageError:
    return UsageError(
        f"{graph.origin}: {name!r} = {value} asks for training, and a graph is run only for "
        "inference. Leave that input out."
    )

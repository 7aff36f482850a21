"""A SavedModel serves without dropout or momentum. Its `__call__` for training may have them."""

import re

from weightpack._core.contents import Contents
from weightpack._graph import graph_def
from weightpack._graph.control_flow import origin_of
from weightpack._graph.fusing.elementwise import uniform_behind
from weightpack._graph.ops import Graph, Op

_CALL = re.compile(r"__call__|(Stateful)?PartitionedCall(_\d+)?")


def add_rates(graph: Graph, contents: Contents) -> list[str]:
    """Gives the graph the rates that the source states. Returns what is known to lack one."""
    if contents.graph is None or not graph.has_objects:
        return []
    training = graph_def.read(contents.graph, contents, for_training=True)
    if not training.outputs:
        labels = " ".join(contents.note(name).label or name for name in contents.tensors)
        signs = {"dropout": "seed_generator", "batch norm": "moving_mean"}
        return [what for what, sign in signs.items() if sign in labels]
    noted = (op.attributes for op in training.ops.values() if op.type == "Weight")
    momenta = {facts["tensor"]: facts["momentum"] for facts in noted if "momentum" in facts}
    identities: dict[tuple[str, ...], list[Op]] = {}
    for op in graph.ops.values():
        if op.type == "Weight" and op.attributes["tensor"] in momenta:
            op.attributes["momentum"] = momenta[op.attributes["tensor"]]
        elif op.type == "Identity" and (path := _path(op))[1:] and path[-1] == "Identity":
            for scope in (path[:-1], path[1:-1]):  # serving may add the model's name
                identities.setdefault(scope, []).append(op)
    lacking = []
    for op in training.ops.values():
        is_test = op.type == "GreaterEqual" and op.name.startswith("__call__/")
        if is_test and (noise := uniform_behind(op.inputs[0])):
            scope, rates = _path(op)[:-2], noise.attributes["thresholds"]
            is_by_element = origin_of(noise.inputs[0]).op.name.endswith("/Shape")
            if scope and scope in identities and is_by_element and len(rates - {None}) == 1:
                rate = round(max(rates - {None}), 6)
                for each in identities[scope]:  # which is all that inference keeps of the layer
                    each.type, each.roles, each.attributes = "Dropout", ("x",), {"rate": rate}
            else:
                lacking.append(f"the dropout in {'/'.join(scope)!r}")
    return list(dict.fromkeys(lacking))


def _path(op: Op) -> tuple[str, ...]:
    return tuple(step for step in op.name.split("/") if not _CALL.fullmatch(step))

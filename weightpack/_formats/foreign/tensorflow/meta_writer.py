"""Makes the `.meta` of a checkpoint that we write, with a saver that fits its tensors."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, WeightpackError, damaged, some, warn
from weightpack._core.graphs import CarriedGraph
from weightpack._core.tensor import Bytes
from weightpack._formats.foreign.tensorflow import graph_messages, graph_trimming, messages

_RESTORE, _SAVE = b"RestoreV2", b"SaveV2"
_SAVER_VERSION = 2
_LARGE_BYTES = 16 << 20


class _AllButSaverKeys:
    def __contains__(self, name: object) -> bool:
        return not re.search("tensor_names|shape_and_slices", str(name))


def encode(contents: Contents) -> list[Bytes] | None:
    """The file in pieces. None if there is no graph of TensorFlow's, or none that can fit."""
    graph = contents.graph
    if graph is None or graph.form == "keras":
        return None
    try:
        data = graph.read()
        if graph.form == "meta_graph" and len(data) > _LARGE_BYTES:
            # Parsing copies each constant twice, so see without them whether anything changes.
            outline = _parsed(graph, data, _AllButSaverKeys())
            if outline.SerializeToString() == _fitted(outline, contents, graph):
                return list(graph_trimming.trimmed(graph.form, data, (), graph.origin))
        return [_fitted(_parsed(graph, data, ()), contents, graph)]
    except WeightpackError as error:
        warn(f"The checkpoint gets no .meta file. {error}")
        return None


def _parsed(graph: CarriedGraph, data: bytes, emptied: Container[str]) -> Any:
    trimmed = b"".join(graph_trimming.trimmed(graph.form, data, emptied, graph.origin))
    return graph_messages.meta_graph(graph.form, trimmed, graph.origin)


def _fitted(meta: Any, contents: Contents, graph: CarriedGraph) -> bytes:
    _fill_constants(meta.graph_def.node, contents, graph)
    _fit_saver(meta.graph_def.node, contents, graph)
    for function in meta.graph_def.library.function:
        _fit_saver(function.node_def, contents, graph, may_prune=False)
    if not meta.HasField("saver_def"):
        _describe_saver(meta)
    data: bytes = meta.SerializeToString()
    return data


def _attribute(node: Any, key: bytes) -> Any:
    found = (entry.value for entry in node.attr if entry.key == key)
    return next(found, None) or graph_messages.new("Attr")


def _fill_constants(nodes: Any, contents: Contents, graph: CarriedGraph) -> None:
    """Puts a frozen graph's weights back into it."""
    for node in nodes:
        name = messages.text(node.name)
        tensor = contents.tensors.get(graph.renamed.get(name, name))
        if node.op == b"Const" and tensor and tensor.dtype.is_float and tensor.shape:
            if name in graph.renamed:
                raise UnsupportedError(f"{graph.origin} has no saver to give {name!r} a new name.")
            proto = _attribute(node, b"value").tensor
            dtype = messages.DTYPES.get(proto.dtype)
            if dtype is None or tuple(d.size for d in proto.tensor_shape.dim) != tensor.shape:
                raise damaged(graph.origin, f"its constant {name!r} is not {tensor.describe()}")
            for values in ("float_val", "double_val", "half_val"):
                proto.ClearField(values)
            proto.tensor_content = np.asarray(tensor.read(), dtype.numpy).tobytes()


def _fit_saver(nodes: Any, contents: Contents, graph: CarriedGraph, may_prune: bool = True) -> None:
    """Gives the saver the tensors' new names, and has it restore only those that are left."""
    outputs: dict[bytes, dict[int, int]] = {}
    for node, names, slices in _saver_ops(nodes):
        keys = [graph.renamed.get(key, key) for key in map(messages.text, names.string_val)]
        names.string_val[:] = [key.encode(errors="surrogateescape") for key in keys]
        if node.op != _RESTORE:
            continue
        dtypes = _attribute(node, b"dtypes").list.type
        if not len(keys) == len(dtypes) == len(slices.string_val):
            continue
        for key, number in zip(keys, dtypes, strict=True):
            found = contents.tensors.get(key)
            if found and (wanted := messages.DTYPES.get(number, found.dtype)) is not found.dtype:
                raise UnsupportedError(
                    f"{graph.origin} has {key!r} as {wanted.name}, and it is {found.dtype.name}."
                )
        kept = [index for index, key in enumerate(keys) if key in contents.tensors]
        if len(kept) == len(keys):
            continue
        if not may_prune:
            absent = [key for key in keys if key not in contents.tensors]
            raise UnsupportedError(f"The saver in {graph.origin} would look for {some(absent)}.")
        outputs[node.name] = {old: new for new, old in enumerate(kept)}
        for values in (names.string_val, slices.string_val, dtypes):
            values[:] = [values[index] for index in kept]
        for proto in (names, slices):
            del proto.tensor_shape.dim[:]
            proto.tensor_shape.dim.add(size=len(kept))
    if outputs:
        _prune(nodes, outputs, graph.origin)


def _saver_ops(nodes: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each op that saves or restores, with the constants of its keys and of their slices."""
    ops = [node for node in nodes if node.op in (_RESTORE, _SAVE) and len(node.input) > 2]
    wanted = {edge.partition(b":")[0] for op in ops for edge in op.input[1:3]}
    constants = {node.name: node for node in nodes if node.name in wanted and node.op == b"Const"}
    for op in ops:
        inputs = [constants.get(edge.partition(b":")[0]) for edge in op.input[1:3]]
        if all(inputs):
            yield op, *(_attribute(node, b"value").tensor for node in inputs)


def _prune(nodes: Any, outputs: Mapping[bytes, Mapping[int, int]], where: str) -> None:
    """Renumbers the outputs of restore ops, and removes the ops that took one that is gone."""
    gone = {name for name, numbers in outputs.items() if not numbers}
    for node in nodes:  # a saver's ops come after their inputs
        edges = []
        for edge in node.input:
            source, _, number = edge.removeprefix(b"^").partition(b":")
            if edge.startswith(b"^"):
                edges += [edge] * (source not in gone)
            elif source in outputs and not (number or b"0").isdigit():
                raise damaged(where, f"expected a number in the input {messages.text(edge)!r}")
            elif source in gone or (source in outputs and int(number or 0) not in outputs[source]):
                gone.add(node.name)
            elif source in outputs:
                edges.append(b"%s:%d" % (source, outputs[source][int(number or 0)]))
            else:
                edges.append(edge)
        node.input[:] = edges
        if node.name.removesuffix(b"/tensor_names").removesuffix(b"/shape_and_slices") in outputs:
            for index in reversed(range(len(node.attr))):
                if node.attr[index].key == b"_output_shapes":
                    del node.attr[index]
    for index in reversed(range(len(nodes))):
        if nodes[index].name in gone:
            del nodes[index]


def _describe_saver(meta: Any) -> None:
    """A bare graph has its saver's ops, without the note that tells TensorFlow of them."""
    names = {node.name for node in meta.graph_def.node}
    saves = [name for name in (b"save/control_dependency", b"save/Identity") if name in names]
    if saves and {b"save/Const", b"save/restore_all"} <= names:
        saver = meta.saver_def
        saver.filename_tensor_name, saver.save_tensor_name = b"save/Const:0", saves[-1] + b":0"
        saver.restore_op_name, saver.version = b"save/restore_all", _SAVER_VERSION

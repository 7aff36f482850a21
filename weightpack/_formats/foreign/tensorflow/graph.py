"""Frozen graphs: a GraphDef whose `Const` nodes hold the weights."""

import re
from collections.abc import Iterator
from contextlib import suppress

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, DType, Shape
from weightpack._core.errors import DamagedError, WeightpackError, damaged, some, warn
from weightpack._core.tensor import Bytes, Tensor
from weightpack._formats.foreign.tensorflow import messages, tensor_proto, wire
from weightpack._storage import File, Location

_VARIABLE_OPS = (b"Variable", b"VariableV2", b"VarHandleOp")
_NODE, _LIBRARY = 1, 2
_NAME, _OP, _ATTRIBUTE = 1, 2, 5
_KEY, _VALUE, _TENSOR = 1, 2, 8
_FUNCTION, _SIGNATURE, _BODY = 1, 1, 3
_META_GRAPHS, _GRAPH_DEF = 2, 2
_LARGE_CONSTANT_BYTES = 4096


class _Constant(Tensor):
    __slots__ = ("proto", "where")

    def __init__(self, proto: Bytes, dtype: DType, shape: Shape, where: str) -> None:
        size = (
            tensor_proto.strings_size(memoryview(proto), shape, where) if dtype is STRING else None
        )
        super().__init__(dtype, shape, size)
        self.proto, self.where = proto, where

    def __reduce__(self) -> tuple[object, ...]:
        return _Constant, (bytes(self.proto), self.dtype, self.shape, self.where)

    def chunks(self) -> Iterator[Bytes]:
        proto = memoryview(self.proto)
        return tensor_proto.chunks(proto, self.dtype, self.shape, self.where, repeat_last=True)

    def payload_size(self) -> int:
        return sum(map(len, self.chunks())) if self.dtype is STRING else self.nbytes


def matches(head: bytes) -> bool:
    """Whether this starts as a graph does, with a node's name and op. There is no magic number."""
    try:
        _, position = wire.varint(head, 1, "")
        size, start = wire.varint(head, position + 1, "")
    except DamagedError:
        return False
    op = re.match(rb"\x12[\x01-\x7f][A-Z_]", head[start + size :])
    return head[0] == head[position] == 0x0A and bool(op)


def read(file: File) -> Contents:
    return _constants(_whole(file), file)


def read_saved_model(file: File) -> Contents | None:
    """The constants of a SavedModel that was frozen; None if it has variables or no weights."""
    graph = wire.one(wire.one(_whole(file), _META_GRAPHS, file), _GRAPH_DEF, file)
    if any(wire.one(node, _OP, file) in _VARIABLE_OPS for node in wire.every(graph, _NODE, file)):
        return None
    contents = _constants(graph, file)
    return contents if any(map(_could_be_weight, contents.tensors.values())) else None


def warn_of_constants(location: Location) -> None:
    """Warns if a SavedModel with variables also has weights as constants in its graph."""
    with suppress(WeightpackError):  # the variables can be read without it
        file = location.open(hold=False)
        graph = wire.one(wire.one(_whole(file), _META_GRAPHS, file), _GRAPH_DEF, file)
        nodes = (node for _, node in _nodes(graph, file) if len(node) >= _LARGE_CONSTANT_BYTES)
        constants = {
            messages.text(wire.one(n, _NAME, file)): n
            for n in nodes
            if bytes(wire.one(n, _OP, file)) == b"Const"
        }
        tensors = {name: _constant(node, name, file) for name, node in constants.items()}
        if large := [
            name for name, tensor in tensors.items() if tensor and _could_be_weight(tensor)
        ]:
            warn(
                f"{file} holds large constants, which are left out: {some(large)}. To get them, "
                "freeze the model in TensorFlow (convert_variables_to_constants_v2), and open the "
                "graph that it gives."
            )


def _whole(file: File) -> memoryview:
    limits.check(file, "the size of the graph", file.size, limits.MESSAGE_BYTES)
    return memoryview(file.read(0, file.size))


def _constants(graph: memoryview, file: File) -> Contents:
    tensors: dict[str, Tensor] = {}
    variables = []
    for scope, node in _nodes(graph, file):
        name, op = scope + messages.text(wire.one(node, _NAME, file)), wire.one(node, _OP, file)
        if op in _VARIABLE_OPS:
            variables.append(name)
        tensor = _constant(node, name, file) if bytes(op) == b"Const" else None
        # The bodies of loops and branches are full of axes and counters that nobody wants.
        if tensor is not None and (not scope or _could_be_weight(tensor)):
            if name in tensors:
                raise damaged(file, f"two nodes are both named {name!r}")
            tensors[name] = tensor
    contents = Contents(tensors, origin=str(file), format="frozen graph", layout="tf")
    limits.check_expansion(file, contents.nbytes, file.size)
    if variables:
        warn(
            f"{file} is not frozen: the values of its variables {some(variables)} are not in the "
            "file. Convert the checkpoint that goes with it."
        )
    return contents


def _nodes(graph: memoryview, file: File) -> Iterator[tuple[str, memoryview]]:
    for node in wire.every(graph, _NODE, file):
        yield "", node
    for function in wire.every(wire.one(graph, _LIBRARY, file), _FUNCTION, file):
        name = messages.text(wire.one(wire.one(function, _SIGNATURE, file), _NAME, file))
        limits.check(file, "the length of a name", len(name), limits.NAME_CHARACTERS)
        for node in wire.every(function, _BODY, file):
            yield f"{name}/", node


def _constant(node: memoryview, name: str, file: File) -> Tensor | None:
    where = f"{file}: tensor {name!r}"
    for attribute in wire.every(node, _ATTRIBUTE, where):
        if bytes(wire.one(attribute, _KEY, where)) == b"value":
            proto = wire.one(wire.one(attribute, _VALUE, where), _TENSOR, where)
            number, _ = wire.varint(wire.one(proto, tensor_proto.DTYPE, where), 0, where)
            dims = messages.parse("Shape", wire.one(proto, tensor_proto.SHAPE, where), where)
            dtype = messages.dtype_of(number, file, name)
            shape = messages.shape_of(dims, file, name)
            return None if dtype is None else _Constant(proto, dtype, shape, where)
    raise damaged(where, "it has no value")


def _could_be_weight(tensor: Tensor) -> bool:
    return tensor.dtype.name not in ("int32", "int64", "string") and tensor.shape != ()

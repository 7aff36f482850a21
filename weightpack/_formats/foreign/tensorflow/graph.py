"""Frozen graphs: a GraphDef whose `Const` nodes hold the weights."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, DType, Shape
from weightpack._core.errors import DamagedError, UnsupportedError, damaged, some, warn
from weightpack._core.graphs import CarriedGraph
from weightpack._core.tensor import Bytes, Tensor
from weightpack._formats.foreign.tensorflow import graph_files, messages, tensor_proto, wire
from weightpack._storage import File, Location

_VARIABLE_OPS = (b"Variable", b"VariableV2", b"VarHandleOp")
_NODE, _LIBRARY = 1, 2
_NAME, _OP, _ATTRIBUTE = 1, 2, 5
_KEY, _VALUE, _SHAPE, _TENSOR = 1, 2, 7, 8
_FUNCTION, _SIGNATURE, _BODY = 1, 1, 3
_META_GRAPHS, _GRAPH_DEF = 2, 2
_LARGE_CONSTANT_BYTES = 4096
_INITIAL = re.compile(r"/(Initializer/|initial_value$)")
# The attribute `value`, holding a tensor that has axes and is not of int32, string or int64.
_HAS_ARRAY = re.compile(rb"(?s)\x0a\x05value\x12.{1,5}\x42.{1,5}\x08[^\x03\x07\x09]\x12[^\x00]")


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
    whole = _whole(file)
    contents = _constants(whole, file)
    contents.graph = CarriedGraph("graph_def", str(file), partial(_held, whole.obj))
    return contents


def read_saved_model(file: File) -> Contents | None:
    """The constants of a SavedModel that was frozen; None if it has variables or no weights."""
    whole = _whole(file)
    graph = wire.one(wire.one(whole, _META_GRAPHS, file), _GRAPH_DEF, file)
    if any(wire.one(node, _OP, file) in _VARIABLE_OPS for node in wire.every(graph, _NODE, file)):
        return None
    contents = _constants(graph, file)
    contents.graph = CarriedGraph("saved_model", str(file), partial(_held, whole.obj))
    return contents if any(map(_could_be_weight, contents.tensors.values())) else None


def constant_weights(location: Location) -> dict[str, Tensor]:
    """The weights that a SavedModel with variables has in its graph.

    Every graph has small constants, such as a scale. They count only beside a large one.
    """
    file = location.open(hold=False)
    try:
        graph = wire.one(wire.one(_whole(file), _META_GRAPHS, file), _GRAPH_DEF, file)
        nodes = [each for each in _nodes(graph, file, _HAS_ARRAY) if _HAS_ARRAY.search(each[1])]
    except DamagedError:  # the variables can be read without it
        return {}
    tensors, has_large = {}, False
    for scope, node in nodes if any(len(n) >= _LARGE_CONSTANT_BYTES for _, n in nodes) else ():
        name = scope + messages.text(wire.one(node, _NAME, file))
        is_wanted = bytes(wire.one(node, _OP, file)) == b"Const" and not _INITIAL.search(name)
        if is_wanted and (tensor := _constant(node, name, file)) and _could_be_weight(tensor):
            tensors[name] = tensor
            has_large |= len(node) >= _LARGE_CONSTANT_BYTES
    limits.check_expansion(file, sum(each.nbytes for each in tensors.values()), file.size)
    return tensors if has_large else {}


def _held(data: Any) -> bytes:
    """The bytes that the tensors are views of. A copy would double the memory."""
    return cast(bytes, data)


def _whole(file: File) -> memoryview:
    return memoryview(graph_files.whole(file))


def _constants(graph: memoryview, file: File) -> Contents:
    tensors: dict[str, Tensor] = {}
    variables, was_frozen, lacks_arrays = [], False, False
    for scope, node in _nodes(graph, file):
        found = wire.each_last(node, file)
        name, op = scope + messages.text(found[_NAME]), found[_OP]
        if op in _VARIABLE_OPS:
            variables.append(name)
            lacks_arrays |= not _is_one_number(node, file)
        if bytes(op) == b"Identity":  # freezing leaves the op that read a variable
            was_frozen |= name.endswith("/ReadVariableOp") or (
                name.endswith("/read") and name.removesuffix("/read") in tensors
            )
        tensor = _constant(node, name, file) if bytes(op) == b"Const" else None
        # The bodies of loops and branches are full of axes and counters that nobody wants.
        if tensor is not None and (not scope or _could_be_weight(tensor)):
            if name in tensors:
                raise damaged(file, f"two nodes are both named {name!r}")
            tensors[name] = tensor
    contents = Contents(tensors, origin=str(file), format="frozen graph", layout="tf")
    limits.check_expansion(file, contents.nbytes, file.size)
    if lacks_arrays and not was_frozen:
        raise UnsupportedError(
            f"{file} is not frozen: the values of its variables {some(variables)} are not in the "
            "file. Give the path of the checkpoint that goes with it."
        )
    if variables:  # such as a step counter, or the state of a streaming model
        warn(f"{file} is not frozen for {some(variables)}, whose values are not in the file.")
    return contents


def _nodes(
    graph: memoryview, file: File, sign: re.Pattern[bytes] | None = None
) -> Iterator[tuple[str, memoryview]]:
    """Each node with its scope. A function that lacks the `sign` is passed over unparsed."""
    for node in wire.every(graph, _NODE, file):
        yield "", node
    for function in wire.every(wire.one(graph, _LIBRARY, file), _FUNCTION, file):
        if sign and not sign.search(function):
            continue
        name = messages.text(wire.one(wire.one(function, _SIGNATURE, file), _NAME, file))
        limits.check(file, "the length of a name", len(name), limits.NAME_CHARACTERS)
        for node in wire.every(function, _BODY, file):
            yield f"{name}/", node


def _is_one_number(variable: memoryview, file: File) -> bool:
    for attribute in wire.every(variable, _ATTRIBUTE, file):
        if bytes(wire.one(attribute, _KEY, file)) == b"shape":
            found = wire.one(wire.one(attribute, _VALUE, file), _SHAPE, file)
            shape = messages.parse("Shape", found, file)
            return not shape.unknown_rank and all(dim.size == 1 for dim in shape.dim)
    return False


def _constant(node: memoryview, name: str, file: File) -> Tensor | None:
    where = f"{file}: tensor {name!r}"
    for attribute in wire.every(node, _ATTRIBUTE, where):
        if bytes((entry := wire.each_last(attribute, where))[_KEY]) == b"value":
            proto = wire.one(entry[_VALUE], _TENSOR, where)
            found = wire.each_last(proto, where)
            number, _ = wire.varint(found[tensor_proto.DTYPE], 0, where)
            dims = messages.parse("Shape", found[tensor_proto.SHAPE], where)
            dtype = messages.dtype_of(number, file, name)
            shape = messages.shape_of(dims, file, name)
            return None if dtype is None else _Constant(proto, dtype, shape, where)
    raise damaged(where, "it has no value")


def _could_be_weight(tensor: Tensor) -> bool:
    return tensor.dtype.name not in ("int32", "int64", "string") and tensor.shape != ()

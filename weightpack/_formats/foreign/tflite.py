"""TFLite: a FlatBuffer of subgraphs, whose constant tensors point into one list of buffers.

A buffer holds its bytes, or in a large model gives their place after the FlatBuffer. Whatever
else follows, such as a ZIP file of labels, is no concern of ours.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array, DType, Shape
from weightpack._core.errors import UnsupportedError, damaged
from weightpack._core.tensor import (
    Bytes,
    Computed,
    Derived,
    Tensor,
    allocate,
    bytes_of,
    read_bits,
    split_strings,
)
from weightpack._formats.foreign.flatbuffer import Table
from weightpack._formats.foreign.packed_bits import Unpacked
from weightpack._formats.payloads import Refused, Stored
from weightpack._storage import File

# The numbers of fields, with a line for each table of the schema.
_OP_CODES, _SUBGRAPHS, _BUFFERS = 1, 2, 4
_SHORT_CODE, _CODE = 0, 3
_TENSORS, _OPS = 0, 3
_OP_CODE, _INPUTS, _OUTPUTS = 0, 1, 2
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTIZATION, _SPARSITY, _EXTERNAL = 0, 1, 2, 3, 4, 6, 10
_DATA, _OFFSET, _SIZE = 0, 1, 2
_SCALE, _ZERO_POINT, _DETAILS_TYPE, _AXIS = 2, 3, 4, 6
_ORDER, _BLOCK_MAP, _LEVELS = 0, 1, 2
_IS_SPARSE, _DENSE_SIZE, _SEGMENTS, _INDICES = 0, 1, 3, 5

_DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 5: "string", 6: "bool",
    7: "int16", 8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64",
    15: "uint32", 16: "uint16", 17: "int4", 18: "bfloat16", 19: "int2", 20: "uint4",
    21: "float8_e4m3fn", 22: "float8_e5m2",
}  # fmt: skip
# Convolution, embedding lookup, fully connected, SVDF, and the kinds of RNN and LSTM.
_HYBRID_OPS = (3, 7, 9, 27, 16, 24, 35, 44, 46, 52)
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_INDEX_DTYPES = {1: "int32", 2: "uint16", 3: "uint8"}
_BYTE, _FLOAT32 = dtypes.BY_NAME["uint8"], dtypes.BY_NAME["float32"]
_MOST_OPERANDS = 100
_BATCH = 1 << 17  # elements, so that their float64 copies stay small


def _refused(data: Stored, dtype: DType, shape: Shape, problem: str) -> Refused:
    way_out = "Leave it out with --exclude, or open the model that the file was made from."
    return Refused(dtype, shape, f"{data} {problem}, which we don't read. {way_out}")


class _Strings(Computed):
    """An int32 count, the offset of each string and of the end, and then the strings."""

    def __init__(self, data: Stored, shape: Shape) -> None:
        count = math.prod(shape)
        if 4 * (count + 2) > data.nbytes:
            raise damaged(data, f"{data.nbytes:,} bytes are too few for {count:,} strings")
        super().__init__(STRING, shape, data.nbytes + 4 * count - 8)
        self.data = data

    def compute(self) -> Array:
        data, count = self.data.payload(), math.prod(self.shape)
        numbers = np.frombuffer(data, "<u4", count + 2).astype(np.int64)
        start, lengths = 4 * len(numbers), np.diff(numbers[1:])
        if numbers[0] != count or numbers[1] != start or (lengths < 0).any():
            raise damaged(self.data, f"expected the offsets of {count:,} strings")
        return split_strings(data[start:], lengths, self.shape, self.data)


class _Level(NamedTuple):
    """One step of the walk through a sparse tensor, along an axis of blocks or within one."""

    size: int
    stride: int
    compressed: tuple[Stored, Stored] | None
    """Where each row's indices start, and the indices. None if every index is there."""


class _Densified(Computed):
    def __init__(self, kept: Tensor, shape: Shape, levels: list[_Level], where: str) -> None:
        super().__init__(kept.dtype, shape)
        self.kept, self.levels, self.where = kept, levels, where

    def compute(self) -> Array:
        places, kept = self._places(), read_bits(self.kept)
        self._require(len(kept) == len(places) == len(np.unique(places)))
        dense = allocate(self, self.dtype.code)
        dense[...] = 0
        dense.reshape(-1)[places] = kept
        return dense.view(self.dtype.numpy)

    def _places(self) -> Array:
        places: Array = np.zeros(1, np.int64)
        for number, (size, stride, compressed) in enumerate(self.levels):
            if compressed:
                starts, indices = (each.read().astype(np.int64) for each in compressed)
                counts = np.diff(starts)
                self._require(len(starts) == len(places) + 1 and (counts >= 0).all())
                self._require(starts[0] == 0 and starts[-1] == len(indices))
                self._require(((indices >= 0) & (indices < size)).all())
                places = np.repeat(places, counts) + indices * stride
            elif len(places):
                # Each place must lead to a value, or to a row of the next compressed level.
                rows = (each.compressed[0] for each in self.levels[number:] if each.compressed)
                self._require(len(places) * size <= next(rows, self.kept).shape[0])
                places = np.add.outer(places, np.arange(size) * stride).ravel()
        return places

    def _require(self, holds: object) -> None:
        if not holds:
            raise damaged(self.where, f"its sparse indices don't fit its values and {self.shape}")


class _Dequantized(Derived):
    """`(integer - zero) * scale`. The channels alternate, with `run` elements each in turn."""

    def __init__(self, integers: Tensor, scales: Stored, zeros: Stored, run: int) -> None:
        super().__init__(integers, _FLOAT32)
        self.scales, self.zeros, self.run = scales, zeros, run

    def chunks(self) -> Iterator[Bytes]:
        scales, position = self.scales.read(), 0
        zeros = np.broadcast_to(self.zeros.read() if self.zeros.nbytes else 0, scales.shape)
        for chunk in self.source.values():
            for start in range(0, len(chunk), _BATCH):
                batch = chunk[start : start + _BATCH].astype(np.float64)
                channels = np.arange(position, position + len(batch)) // self.run % len(scales)
                position += len(batch)
                with np.errstate(all="ignore"):
                    values = ((batch - zeros[channels]) * scales[channels]).astype("<f4")
                yield bytes_of(values)


def matches(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def read(file: File) -> Contents:
    model = Table.root(file)
    buffers = model.vector(_BUFFERS, 4)
    found: list[tuple[str, str, Table, Table]] = []
    signed: set[str] = set()
    for number, subgraph in enumerate(model.tables(_SUBGRAPHS)):
        signed |= {f"#{number}.{index}" for index in _hybrid_inputs(model, subgraph)}
        for index, tensor in enumerate(subgraph.tables(_TENSORS)):
            buffer = model.item(buffers, tensor.integer(_BUFFER, "I"))
            if _span(buffer)[1] or tensor.integer(_EXTERNAL, "I"):
                found.append((tensor.string(_NAME), f"#{number}.{index}", tensor, buffer))
        limits.check(file, "the number of tensors", len(found), limits.TENSORS)
    given = {name for name, *_ in found}
    tensors: dict[str, Tensor] = {}
    for name, place, tensor, buffer in found:
        # The converter joins the names of all the ops that it fused, which can come to a lot.
        if not name or name in tensors or len(name) > limits.NAME_CHARACTERS:
            name = name[: limits.NAME_CHARACTERS - 100] + place
            if name in given:
                raise damaged(file, f"two tensors would both be named {name!r}")
        start, size = _span(buffer)
        file.require(start, size)
        tensors[name] = _constant(
            tensor, Stored(file, start, name, _BYTE, (size,)), place in signed
        )
    contents = Contents(tensors, format="TFLite", layout="tflite")
    limits.check_expansion(file, contents.nbytes, file.size)
    return contents


def _hybrid_inputs(model: Table, subgraph: Table) -> Iterator[int]:
    """The inputs of the ops that can take 8-bit weights, and here give floats.

    TensorFlow 1.12 and 1.13 had no type INT8, and stored those signed weights as UINT8.
    """
    codes, tensors = model.vector(_OP_CODES, 4), subgraph.vector(_TENSORS, 4)
    for op in subgraph.tables(_OPS):
        code = model.item(codes, op.integer(_OP_CODE, "I"))
        if max(code.integer(_SHORT_CODE, "b"), code.integer(_CODE, "i")) in _HYBRID_OPS:
            outputs = [subgraph.item(tensors, i) for i in _indices(op, _OUTPUTS)[-1:]]
            if any(_DTYPES.get(each.integer(_TYPE, "b")) == "float32" for each in outputs):
                yield from _indices(op, _INPUTS)


def _indices(op: Table, field: int) -> list[int]:
    indices = op.array(field, "int32", "the tensors of an op")
    limits.check(op.file, "the number of an op's tensors", indices.shape[0], _MOST_OPERANDS)
    return [index for index in indices.read().tolist() if index >= 0]  # -1 is an absent one


def _span(buffer: Table) -> tuple[int, int]:
    offset = buffer.integer(_OFFSET, "Q")  # 1 is the converter's placeholder
    return (offset, buffer.integer(_SIZE, "Q")) if offset > 1 else buffer.vector(_DATA, 1)


def _constant(tensor: Table, data: Stored, is_hybrid: bool) -> Tensor:
    number = tensor.integer(_TYPE, "b")
    if number not in _DTYPES:
        raise UnsupportedError(
            f"{data} has TFLite's type number {number}, which we don't read. "
            "Open the model that the file was made from."
        )
    dtype = dtypes.BY_NAME[_DTYPES[number]]
    if is_hybrid and dtype is _BYTE:
        dtype = dtypes.BY_NAME["int8"]
    shape = limits.checked_shape(data.file, data.name, tensor.axes(_SHAPE))
    if tensor.integer(_EXTERNAL, "I"):
        return _refused(data, dtype, shape, "has its data in another file")
    if dtype is STRING:
        return _Strings(data, shape)
    if (sparsity := tensor.table(_SPARSITY)) is None:
        stored = _numbers(data, dtype, shape)
    elif dtype.name in _PACKED_BITS:
        return _refused(data, dtype, shape, "is both sparse and packed")
    else:
        kept = _numbers(data, dtype, (data.nbytes // dtype.itemsize,))
        stored = _Densified(kept, shape, _levels(sparsity, shape, data), str(data))
    quantization = tensor.table(_QUANTIZATION)
    # A wider float may have kept the scales from its training, which no longer apply.
    is_quantizable = "int" in dtype.name or "float8" in dtype.name
    return _real(stored, quantization, data) if quantization and is_quantizable else stored


def _numbers(data: Stored, dtype: DType, shape: Shape) -> Tensor:
    size = -(-math.prod(shape) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) // 8)
    if size != data.nbytes:
        problem = f"expected {size:,} bytes for {dtype.name} {shape}, found {data.nbytes:,}"
        raise damaged(data, problem)
    if dtype.name in _PACKED_BITS:
        return Unpacked(data, _PACKED_BITS[dtype.name], dtype, shape)
    return Stored(data.file, data.offset, data.name, dtype, shape)


def _real(integers: Tensor, quantization: Table, data: Stored) -> Tensor:
    shape = integers.shape
    if quantization.integer(_DETAILS_TYPE, "B"):
        return _refused(data, _FLOAT32, shape, "is quantized by blocks or in a way of its own")
    scales = quantization.array(_SCALE, "float32", data.name)
    zeros = quantization.array(_ZERO_POINT, "int64", data.name)
    (channels,) = scales.shape
    if not channels or (channels == 1 and not scales.read()[0]):  # as for a shape or an axis
        return integers
    # Early converters gave a bias the axis of its kernel.
    axis = quantization.integer(_AXIS, "i") if len(shape) > 1 else 0
    if channels > 1 and (axis < 0 or shape[axis : axis + 1] != (channels,)):
        raise damaged(data, f"it has {channels:,} scales for axis {axis} of the shape {shape}")
    if zeros.shape[0] not in (0, 1, channels):
        raise damaged(data, f"expected {channels:,} zero points, found {zeros.shape[0]:,}")
    return _Dequantized(integers, scales, zeros, math.prod(shape[axis + 1 :]))


def _levels(sparsity: Table, shape: Shape, data: Stored) -> list[_Level]:
    """In the order of the walk, the tensor's own axes are numbered first, and then a block's."""
    order, blocked, rank = sparsity.axes(_ORDER), sparsity.axes(_BLOCK_MAP), len(shape)
    misfit = damaged(data, f"its sparse layout does not fit the shape {shape}")
    if (
        sorted(order) != list(range(rank + len(blocked)))
        or sparsity.vector(_LEVELS, 4).length != len(order)
        or len(set(blocked) & set(range(rank))) != len(blocked)
    ):
        raise misfit
    tables = dict(zip(order, sparsity.tables(_LEVELS), strict=True))
    block = {axis: tables[rank + i].integer(_DENSE_SIZE, "i") for i, axis in enumerate(blocked)}
    if any(size < 1 or shape[axis] % size for axis, size in block.items()):
        raise misfit
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    steps = [(shape[a] // block.get(a, 1), strides[a] * block.get(a, 1)) for a in range(rank)]
    steps += [(block[axis], strides[axis]) for axis in blocked]

    def indices(table: Table, field: int) -> Stored:
        """The vector in a union field, whose type is in the field before it."""
        dtype, holder = _INDEX_DTYPES.get(table.integer(field - 1, "B")), table.table(field)
        if dtype is None or holder is None:
            raise misfit
        return holder.array(0, dtype, data.name)

    return [
        _Level(*steps[axis], (indices(table, _SEGMENTS), indices(table, _INDICES)))
        if table.integer(_IS_SPARSE, "b")
        else _Level(*steps[axis], None)
        for axis, table in tables.items()
    ]

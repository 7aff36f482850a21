"""PyTorch's tensors: views, by offset and strides, into flat storages that several may share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.dtypes import Array, DType, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Computed, Derived, Tensor, read_bits
from weightpack._formats.foreign.torch.copies import Copies
from weightpack._formats.foreign.unpickler import Call
from weightpack._formats.payloads import BigEndian, Stored, ZipMember

STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    **dict.fromkeys(("Untyped", "_Untyped", "QUInt4x2", "QUInt2x4"), "uint8"),
}
_MOST_WASTED_READS = 4  # of a whole block, before it is copied
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
_FROM_DEVICES = (
    "_rebuild_xla_tensor",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)
_UNREADABLE = {
    "_rebuild_sparse_tensor": "sparse in blocks",
    "_rebuild_sparse_csr_tensor": "sparse in blocks",
    "_rebuild_qtensor": "quantized",
    "_rebuild_meta_tensor_no_storage": "on the meta device, with no values",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_wrapper_subclass": "of a subclass that wraps other tensors",
    "UninitializedParameter": "not initialized",
    "UninitializedBuffer": "not initialized",
}


@dataclass(eq=False)
class Block:
    """The bytes of a storage. A legacy file says where they are only after its pickle."""

    itemsize: int
    member: ZipMember
    copies: Copies
    is_big_endian: bool = False
    is_checked: bool = False
    wasted: int = 0
    """The bytes that its views would read, or inflate, only to pass over them."""
    place: int | None = None
    """Where its copy is, if it has one."""

    def add_view(self, span: int, size: int) -> None:
        self.wasted += max(0, (self.member.size if self.member.deflated else span) - size)
        if self.place is None and self.wasted > _MOST_WASTED_READS * self.member.size:
            self.place = self.copies.reserve(self.member.size)


@dataclass(eq=False)
class Storage:
    block: Block
    dtype: DType
    start: int
    count: int


def storage_dtype(storage_class: Call) -> DType:
    return dtypes.BY_NAME[STORAGE_DTYPES[storage_class.name.removesuffix("Storage")]]


class Run(Tensor):
    """Elements that follow each other in a block."""

    __slots__ = ("block", "name", "start")

    def __init__(self, block: Block, start: int, name: str, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self.block, self.start, self.name = block, start, name

    def __str__(self) -> str:
        return f"{self.block.member.file}: tensor {self.name!r}"

    def announce(self) -> None:
        member = self.block.member
        if self.block.place is not None:
            return
        if self._is_direct:
            self._stored().announce()
        else:
            member.file.announce(member.offset, member.stored_size)

    def chunks(self) -> Iterator[Bytes]:
        if (copied := self.copied()) is not None:
            for start in range(0, self.nbytes, CHUNK_BYTES):
                yield copied[start : start + CHUNK_BYTES].tobytes()
            return
        if self._is_direct:
            yield from self._stored().chunks()
            return
        left = self.nbytes
        for chunk in self.block.member.chunks(self, skip=self.start):
            if left:
                yield chunk[:left] if left < len(chunk) else chunk
            left = max(0, left - len(chunk))
        self.block.is_checked = True

    def copied(self) -> Array | None:
        """Its bytes in the copy of its block, if there is one."""
        block = self.block
        if block.place is None:
            return None
        whole = block.copies.of(block.member, block.place, self)
        return whole[self.start : self.start + self.nbytes]

    def map(self) -> Array:
        return self.read() if self.block.member.deflated else self._stored().map()

    @property
    def _is_direct(self) -> bool:
        """Whether we can read just this range, and need not check the whole block first.

        A checksum covers the whole block, so the first of its views to be read checks it all.
        """
        member = self.block.member
        is_checked_part = self.block.is_checked and self.nbytes < member.size
        return not member.deflated and (member.crc32 is None or is_checked_part)

    def _stored(self) -> Stored:
        member = self.block.member
        return Stored(member.file, member.offset + self.start, self.name, self.dtype, self.shape)


class Strided(Derived, Computed):
    __slots__ = ("strides",)
    source: Run

    def __init__(self, span: Run, shape: Shape, strides: Shape) -> None:
        super().__init__(span, shape=shape)
        self.strides = strides

    def compute(self) -> Array:
        steps = [stride * self.dtype.itemsize for stride in self.strides]
        copied = self.source.copied()
        span = read_bits(self.source) if copied is None else copied.view(self.dtype.code)
        return np.lib.stride_tricks.as_strided(span, self.shape, steps)


class Signed(Derived):
    """A view that PyTorch has marked as conjugated or negated, and not yet computed."""

    __slots__ = ("conjugates", "negates")

    def __init__(self, source: Tensor, conjugates: bool, negates: bool) -> None:
        super().__init__(source)
        self.conjugates, self.negates = conjugates, negates

    def chunks(self) -> Iterator[Bytes]:
        for values in self.source.values():
            values = values.conj() if self.conjugates else values
            yield (-values if self.negates else values).tobytes()


def is_tensor(value: Any) -> bool:
    names = (*_VIEWS, *_WRAPPERS, *_SUBCLASSES, *_FROM_DEVICES, *_UNREADABLE)
    return isinstance(value, Storage) or (
        isinstance(value, Call)
        and value.function.startswith("torch.")
        and value.name in names
        and bool(value.arguments)
    )


def unwrapped(value: Any) -> Any:
    """The tensor in a Parameter or in a subclass, or None if `value` is neither."""
    if isinstance(value, Call) and value.name in _SUBCLASSES:
        return Call(value.arguments[0].function, value.arguments[2])
    if isinstance(value, Call) and value.name in (*_WRAPPERS, *_FROM_DEVICES):
        return value.arguments[0]
    return None


def why_unreadable(value: Call | Storage) -> str | None:
    if isinstance(value, Storage):
        return None
    if value.name == _VIEWS[-1] and value.arguments[6].name not in dtypes.BY_NAME:
        return f"of dtype {value.arguments[6].name}"
    if value.name in _VIEWS and isinstance(value.arguments[0], Call):
        return "in a pickle of its own"
    return _UNREADABLE.get(value.name)


def sparse_layout(value: Call | Storage) -> str | None:
    if isinstance(value, Storage) or not value.name.startswith("_rebuild_sparse"):
        return None
    layout = value.arguments[0]
    return str(layout.arguments[0] if layout.arguments else layout.function)


def view(value: Call | Storage, name: str, where: object) -> tuple[Tensor, object]:
    """The tensor, and a mark that is the same for all the names of a tied weight."""
    if isinstance(value, Storage):
        value = Call(_VIEWS[0], (value, 0, (value.count,), (1,)))
    storage, offset, sizes, steps, *rest = value.arguments
    further = rest[2:]  # after requires_grad and the hooks
    dtype = dtypes.BY_NAME[further.pop(0).name] if value.name == _VIEWS[-1] else storage.dtype
    flags = (further[0] if further else None) or {}
    if not all(type(number) is int and number >= 0 for number in (offset, *steps)):
        raise damaged(where, f"tensor {name!r} has an invalid offset or stride")
    if not all(type(size) is int for size in sizes):
        raise damaged(where, f"tensor {name!r} has an invalid shape")
    shape = limits.checked_shape(where, name, sizes)
    strides = tuple(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    offset, span = (0, 0) if 0 in shape else (offset, span)
    block = storage.block
    start = storage.start * storage.dtype.itemsize + offset * dtype.itemsize
    if start + span * dtype.itemsize > block.member.size:
        raise damaged(where, f"tensor {name!r} goes past the {block.member.size:,} bytes it has")
    is_run = not span or _is_contiguous(shape, strides)
    run = Run(block, start, name, dtype, shape if is_run else (span,))
    tensor: Tensor = run if is_run else Strided(run, shape, strides)
    block.add_view(run.nbytes, tensor.nbytes)
    if block.is_big_endian:
        tensor = BigEndian(tensor)
    if (flags.get("conj") or flags.get("neg")) and dtype.name != "bool":
        conjugates = bool(flags.get("conj")) and "complex" in dtype.name
        tensor = Signed(tensor, conjugates, bool(flags.get("neg")))
    return tensor, (block, start, shape, strides)


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True

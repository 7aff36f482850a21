"""The two forms of a PyTorch file. In both, a pickle refers to storages that lie outside it.

zip      NAME/data.pkl, NAME/byteorder, and NAME/data/KEY for each storage
legacy   five pickles: a magic number, a version, facts about the machine, the object, and a
         list of keys. Then for each key the number of elements as an int64, and the elements
"""

import io
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from weightpack._core import limits, nesting
from weightpack._core.contents import STATE, Contents
from weightpack._core.dtypes import DType, Shape
from weightpack._core.errors import UnsupportedError, damaged, some
from weightpack._core.tensor import Tensor
from weightpack._formats import diagnosis, header
from weightpack._formats.foreign import unpickler, zips
from weightpack._formats.foreign.pickle_budget import Budget
from weightpack._formats.foreign.torch.copies import Copies
from weightpack._formats.foreign.torch.tensors import Block, Storage, storage_dtype
from weightpack._formats.foreign.torch.walk import WAY_OUT, Walk
from weightpack._formats.payloads import Stored, ZipMember, Zipped
from weightpack._storage import File, Stream

FORMAT = nesting.FORMAT

_LONGEST_LOCAL_HEADER = 400
_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY = re.compile(
    rb"(?s)\x80[\x02-\x05](\x95.{8})?\x8a\x0a%b|L%dL" % (_MAGIC.to_bytes(10, "little"), _MAGIC)
)
PICKLE = "data.pkl"
HEADER = "weightpack.json"


def is_legacy(head: bytes) -> bool:
    return bool(_LEGACY.match(head))


def is_zip(members: Collection[str]) -> bool:
    folder = _folder(members)
    is_marked = any(folder + name in members for name in ("version", ".data/version", "data/0"))
    return is_marked and bool(folder)


def read(file: File) -> Contents | None:
    """Reads a PyTorch file in either form. Gives None for a file of another kind."""
    head = file.peek(0, 64)
    if is_legacy(head):
        return read_legacy(file)
    members = zips.listing(file).members if head.startswith(zips.MAGICS) else {}
    return read_zip(file, members) if is_zip(members) else None


def _folder(members: Collection[str]) -> str:
    pickles = (name for name in members if name.partition("/")[2] == PICKLE)
    return next(pickles, "").removesuffix(PICKLE)


def read_zip(file: File, members: Mapping[str, ZipMember]) -> Contents:
    folder = _folder(members)
    if f"{folder}constants.pkl" in members:
        raise UnsupportedError(
            f"{file} is a TorchScript program, which only PyTorch can take apart. If you trust "
            'it, save its weights: torch.save(torch.jit.load(path).state_dict(), "weights.pt").'
        )
    if min(found.offset for found in members.values()) > _LONGEST_LOCAL_HEADER + len(folder):
        raise diagnosis.refusal(file, diagnosis.DISTRIBUTED)  # several files, end to end
    has_checksums = any(found.crc32 for found in members.values())  # PyTorch can write none

    def member(name: str) -> ZipMember:
        if folder + name not in members:
            raise damaged(file, f"it has no member {folder + name!r:.100}")
        found = members[folder + name]
        return found if has_checksums else found._replace(crc32=None)

    def whole(name: str) -> bytes:
        limits.check(file, f"the size of {name}", member(name).size, limits.HEADER_BYTES)
        return member(name).read_whole(name)

    def open_tensor(entry: header.Entry, dtype: DType, shape: Shape, size: int, crc: int) -> Tensor:
        name, found = entry["name"], member(entry["place"])
        if found.size != size:
            raise damaged(file, f"expected {size:,} bytes of {name!r}, found {found.size:,}")
        if found.deflated:
            return Zipped(found, name, dtype, shape, size, crc)
        return Stored(file, found.offset, name, dtype, shape, size, crc)

    def audit() -> None:
        """Checks the members that we skip and `torch.load` depends on."""
        for name in (PICKLE, "byteorder", "version"):
            whole(name)

    if folder + HEADER in members:
        ours = header.decode(whole(HEADER), file, FORMAT, open_tensor)
        ours.audits.append(audit)
        return ours
    byte_order = whole("byteorder") if f"{folder}byteorder" in members else b"little"
    if byte_order not in (b"little", b"big"):
        raise damaged(file, f"expected little or big as its byte order, found {byte_order[:20]!r}")
    stored = min(member(PICKLE).stored_size, file.stored_size)
    if member(PICKLE).size > (most := limits.FREE_TEXT_BYTES + limits.EXPANSION_RATIO * stored):
        raise limits.passed(file, "the unpacked size of its pickle", most, limits.FEWER_VALUES)
    data, copies, is_big_endian = whole(PICKLE), Copies(file), byte_order == b"big"
    budget = Budget(file, stored, file.stored_size)
    budget.add_pickle(len(data))
    storages = _Storages(
        lambda key, size: Block(size, member(f"data/{key}"), copies, is_big_endian)
    )
    with unpickler.parsing(file):
        root = unpickler.run(io.BytesIO(data), budget, persistent=storages.load)
        contents = _describe(root, file, budget)
    contents.has_checksums = has_checksums
    return contents


def read_legacy(file: File) -> Contents:
    unplaced = ZipMember(file, 0, 0, 0, deflated=False, crc32=None)
    copies, budget = Copies(file), Budget(file, min(file.size, file.stored_size), file.stored_size)
    storages = _Storages(lambda key, itemsize: Block(itemsize, unplaced, copies))
    with unpickler.parsing(file):
        stream = _Pickles(_Start(file))
        *_, root, keys = (unpickler.run(stream, budget, persistent=storages.load) for _ in range(5))
        budget.add_pickle(position := stream.tell())
        if sorted(map(_key, keys)) != sorted(storages.blocks):
            raise damaged(file, "its list of storages is not that of its tensors")
        for block in map(storages.blocks.__getitem__, map(_key, keys)):
            file.require(position, 8)
            size = int.from_bytes(file.peek(position, 8), "little") * block.itemsize
            file.require(position + 8, size)
            block.member = unplaced._replace(offset=position + 8, stored_size=size, size=size)
            position += 8 + size
        return _describe(root, file, budget)


class _Start(Stream):
    """The start of a file, up to the most that its pickles may take."""

    def readinto(self, target: Any) -> int:
        end = min(self.tell() + len(target), self.file.size)
        limits.check(self.file, "the size of its pickle", end, limits.HEADER_BYTES)
        return super().readinto(target)


class _Pickles(io.BufferedReader):
    def read(self, size: int | None = -1, /) -> bytes:
        """Reads a bounded amount, since room is made first and the size comes from the file."""
        return super().read(min(size or 0, limits.HEADER_BYTES))


class _Storages:
    def __init__(self, new_block: Callable[[str, int], Block]) -> None:
        self.blocks: dict[str, Block] = {}
        self._new_block = new_block

    def load(self, reference: Any) -> Any:
        if reference[0] == "module":  # a class, with its source code
            return reference[1]
        _, storage_class, key, _device, count, *rest = reference
        dtype, key = storage_dtype(storage_class), _key(key)
        _, start, count = rest[0] if rest and rest[0] else (key, 0, count)  # part of another
        if type(start) is not int or start < 0:
            raise ValueError("a storage has an invalid offset")
        if key not in self.blocks:
            self.blocks[key] = self._new_block(key, dtype.itemsize)
        return Storage(self.blocks[key], dtype, start, count)


def _key(key: Any) -> str:
    if not isinstance(key, str | int):
        raise TypeError("a storage has an invalid key")
    return str(key)


def _describe(root: Any, file: File, budget: Budget) -> Contents:
    walk, name = Walk(str(file), budget), file.location.name
    metadata = walk.metadata(root, lone_name=name.rpartition(".")[0] or name)
    contents = Contents(walk.tensors, format=FORMAT, layout="torch", metadata=metadata)
    from weightpack._dialects.torch import (
        checkpoints,  # imported late, to keep the command quick to start
    )

    checkpoints.describe(contents, walk.optimizers, walk.marks)
    if walk.modules and not any(map(checkpoints.is_modules, contents.named("weight"))):
        place = "".join(f"[{key!r}]" for key in walk.modules[0].split("/") if key)
        raise UnsupportedError(
            f"{file} holds a whole pickled module, which can't be rebuilt without running its "
            "code. If you trust it, save its weights where its classes can be imported: "
            f'torch.save(torch.load(path, weights_only=False){place}.state_dict(), "weights.pt").'
        )
    if walk.unreadable and len(walk.unreadable) == len(contents.tensors):
        listed = some([f"{name or 'all'}: {reason}" for name, reason in walk.unreadable.items()])
        raise UnsupportedError(f"{file} has only tensors that we can't read: {listed}. {WAY_OUT}")
    contents.notes |= dict.fromkeys(walk.objects, STATE)
    return contents

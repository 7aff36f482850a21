"""ZIP files from other tools: their members, as a folder or as a plain `.npz`."""

import struct
from collections import deque
from functools import partial
from typing import NamedTuple

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, WeightpackError, damaged, some, warn
from weightpack._core.tensor import Tensor
from weightpack._formats.foreign import npy
from weightpack._formats.foreign.pickle_budget import Budget
from weightpack._formats.payloads import ZipMember, Zipped
from weightpack._storage import File, Location, Part, Scratch, Tree

MAGICS = (b"PK\3\4", b"PK\5\6")

_END_SIZE, _LOCAL_SIZE = 22, 30
_STORED, _DEFLATED = 0, 8


class Listing(NamedTuple):
    members: dict[str, ZipMember]
    directory_offset: int


def listing(file: File) -> Listing:
    import zipfile

    count = _check_end_record(file)
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            infos, directory_offset = archive.infolist(), archive.start_dir
    except WeightpackError:
        raise
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        raise damaged(file, f"its ZIP directory is invalid ({error})") from None
    if count not in (len(infos) & 0xFFFF, 0xFFFF):
        raise damaged(file, f"expected {count:,} members, found {len(infos):,}")
    limits.check(file, "the number of members", len(infos), limits.TENSORS)
    limits.check_expansion(file, sum(info.file_size for info in infos), file.stored_size)
    members = {}
    for info in infos:
        name = info.filename
        if info.flag_bits & 1 or info.compress_type not in (_STORED, _DEFLATED):
            raise UnsupportedError(
                f"{file}: member {name!r} is encrypted, or compressed in a way other than deflate. "
                "Unpack the file and zip it again."
            )
        if name in members:
            raise damaged(file, f"two members are both named {name!r}")
        encoded = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
        offset = _data_offset(file, info.header_offset, encoded)
        deflated = info.compress_type == _DEFLATED
        member = ZipMember(file, offset, info.compress_size, info.file_size, deflated, info.CRC)
        member.check_size(f"{file}: member {name!r}")
        if not name.endswith("/") and not name.startswith("__MACOSX/"):
            members[name] = member
    return Listing(members, directory_offset)


def unpack(file: File) -> Location:
    return folder_of(file, listing(file).members)


def folder_of(file: File, members: dict[str, ZipMember]) -> Location:
    tree = Tree(file, has_checksums=True)
    is_at_hand = file.location.is_local or file.location.packing
    copied = {name for name, member in members.items() if member.deflated or not is_at_hand}
    scratch, offset = Scratch(file.location) if copied else None, 0
    for name, member in members.items():
        tree.count(name)
        if not name.endswith("\\"):  # some Windows tools write their own slashes
            opener = _Opener(member, scratch if name in copied else None, offset)
            tree.add(name.replace("\\", "/"), opener)
        offset += member.size if name in copied else 0
    if scratch:
        scratch.size = offset
    return tree.finish()


class _Opener:
    """Checks a member when it is first opened, and copies it if it can't be read where it is.

    Each has a fixed place in the scratch file, so threads and forked processes need no lock.
    """

    __slots__ = ("_is_checked", "_member", "_offset", "_scratch")

    def __init__(self, member: ZipMember, scratch: Scratch | None, offset: int) -> None:
        self._member, self._scratch, self._offset = member, scratch, offset
        self._is_checked = False

    def __call__(self, location: Location) -> File:
        member = self._member
        if not self._is_checked:
            member.file.announce(member.offset, member.stored_size)
            if self._scratch:
                self._scratch.fill(self._offset, member.chunks(location))
            else:
                deque(member.chunks(location), maxlen=0)
            self._is_checked = True
        if self._scratch:
            return Part(self._scratch, self._offset, member.size, location)
        return Part(member.file, member.offset, member.size, location)


def read_npz(file: File, members: dict[str, ZipMember]) -> Contents:
    tensors: dict[str, Tensor] = {}
    others = []
    budget = Budget(file, file.stored_size, file.stored_size)
    for member_name, member in members.items():
        name = member_name.removesuffix(".npy")
        head = member.head(npy.LONGEST_PREAMBLE, file)
        if name == member_name and not head.startswith(npy.MAGIC):
            others.append(name)
            continue
        preamble = npy.parse_preamble(head, file, name)
        payload = partial(Zipped, member, name)
        found = npy.tensors(name, preamble, member.size - preamble.size, payload, file, budget)
        if clashes := found.keys() & tensors.keys():
            raise UnsupportedError(f"{file}: two arrays are both named {some(clashes)}.")
        tensors |= found
    if others:
        warn(f"{file}: left out {some(others)}, which are not arrays.")
    return Contents(tensors, format="plain npz", has_checksums=True)


def _check_end_record(file: File) -> int:
    """Checks the ZIP end record, and gives the number of members that it states.

    `zipfile` forgives a cut comment and a wrong count, and either may mean lost data.
    """
    start = max(0, file.size - _END_SIZE - 0xFFFF)
    tail = file.peek(start, file.size - start)
    at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END_SIZE + 4))
    if at < 0:
        raise damaged(file, "truncated: it starts as a ZIP file, but has no ZIP directory")
    count, directory_size, _, comment_size = struct.unpack_from("<HIIH", tail, at + 10)
    limits.check(file, "the size of the ZIP directory", directory_size, limits.HEADER_BYTES)
    file.require(start + at + _END_SIZE, comment_size)
    return int(count)


def _data_offset(file: File, offset: int, name: bytes) -> int:
    file.require(offset, _LOCAL_SIZE + len(name))
    local = file.peek(offset, _LOCAL_SIZE + len(name))
    if not local.startswith(MAGICS[0]) or local[_LOCAL_SIZE:] != name:
        raise damaged(file, f"member {name!r} is not where the ZIP directory says")
    return offset + _LOCAL_SIZE + int(sum(struct.unpack_from("<2H", local, 26)))

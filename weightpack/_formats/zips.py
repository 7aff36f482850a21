"""ZIP files from other tools: the list of members, and plain `.npz` files made of them."""

import struct
from functools import partial
from typing import NamedTuple

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, WeightpackError, damaged, some, warn
from weightpack._core.tensor import Tensor
from weightpack._formats import npy
from weightpack._formats.stored import ZipMember, Zipped
from weightpack._storage import File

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
    limits.check_expansion(file, sum(info.file_size for info in infos), file.size)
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


def is_npz(members: dict[str, ZipMember]) -> bool:
    return not members or any(m.head(6, m.file) == npy.MAGIC for m in members.values())


def read_npz(file: File, members: dict[str, ZipMember]) -> Contents:
    tensors: dict[str, Tensor] = {}
    others = []
    for member_name, member in members.items():
        name = member_name.removesuffix(".npy")
        head = member.head(npy.LONGEST_PREAMBLE, file)
        if name == member_name and not head.startswith(npy.MAGIC):
            others.append(name)
            continue
        preamble = npy.parse_preamble(head, file, name)
        payload = partial(Zipped, member, name)
        found = npy.tensors(name, preamble, member.size - preamble.size, payload, file)
        if clashes := found.keys() & tensors.keys():
            raise UnsupportedError(f"{file}: two arrays are both named {some(clashes)}.")
        tensors |= found
    if others:
        warn(f"{file}: left out {some(others)}, which are not arrays.")
    return Contents(tensors, format="plain npz", has_checksums=True)


def _check_end_record(file: File) -> int:
    """`zipfile` forgives a cut comment and a wrong count, and either may mean lost data."""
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

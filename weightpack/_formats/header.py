"""The JSON header that our containers share, as in `docs/reference/archive-specification.md`."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from weightpack._core import dtypes, limits, plain_json, schemas
from weightpack._core.contents import LAYOUTS, ROLES, WEIGHT, Contents, Layout, Note
from weightpack._core.dtypes import STRING, DType, Shape
from weightpack._core.errors import DamagedError, NewerFormatError, damaged
from weightpack._core.tensor import Tensor, crc32c
from weightpack._formats import attachments
from weightpack._formats.attachments import FindBlock

MAJOR = 1

Entry = dict[str, Any]
OpenTensor = Callable[[Entry, DType, Shape, int, int], Tensor]
"""Makes a tensor from its entry, dtype, shape, payload size and checksum."""

# What the header's own checksum covers. Version 1 fixes these lists for good.
_FIELDS = ("step", "layout", "metadata", "hyperparameters")
_NOTE_TEXTS = ("variable", "slot", "optimizer", "quantity", "label", "address")
_ENTRY_FIELDS = (
    *("name", "dtype", "shape", "crc32c", "place", "offset", "nbytes", "deflated"),
    *("role", *_NOTE_TEXTS),
)
# What version 1.1 adds to an entry. A reader of 1.0 ignores it, so it has its own checksum.
_DETAILS = ("kind", "layout", "settings")
_DETAILS_CHECKSUM = "details_checksum"
# What version 1.2 adds, again with a checksum of its own.
_ATTACHMENTS, _ATTACHMENTS_CHECKSUM = "attachments", "attachments_checksum"
_PLAIN_ENTRY_SIZE = 7


def entry(contents: Contents, name: str, size: int, crc: int, place: str, offset: int) -> Entry:
    tensor, note = contents.tensors[name], contents.note(name)
    fields = {
        "name": name,
        "dtype": tensor.dtype.name,
        "shape": tensor.shape,
        "role": note.role,
        "crc32c": f"{crc:08x}",
        "place": place,
        "offset": offset,
    }
    if tensor.dtype is STRING:
        fields["nbytes"] = size
    if note is not WEIGHT:
        fields.update(note_fields(note))
    return fields


def note_fields(note: Note) -> Entry:
    fields = {key: getattr(note, key) for key in ("role", *_NOTE_TEXTS, *_DETAILS)}
    if note.settings is not None:
        fields["settings"] = plain_json.pack(note.settings, "settings")
    return {key: value for key, value in fields.items() if value is not None}


def encode(contents: Contents, entries: list[Entry], attached: Sequence[Entry] = ()) -> bytes:
    """The header's text. Its length does not depend on the checksums in it."""
    fields = {
        "step": contents.step,
        "layout": contents.layout,
        "metadata": plain_json.pack(contents.metadata),
        "hyperparameters": plain_json.pack(contents.hyperparameters),
    }
    top = {"format": "weightpack", "version": "1.0", "checksum": _checksum(fields, entries)}
    if _has_details(entries) or contents.layout not in (None, "tf", "torch"):
        top |= {"version": "1.1", _DETAILS_CHECKSUM: _details_checksum(entries)}
    if attached:
        top |= {"version": "1.2", _ATTACHMENTS_CHECKSUM: _digest(list(attached))}
        fields[_ATTACHMENTS] = attached
    lines = json.dumps(entries).replace('}, {"name": ', '},\n{"name": ')[1:-1]
    data = f'{json.dumps(top | fields)[:-1]}, "tensors": [\n{lines}\n]}}\n'.encode()
    limits.check(contents.origin, "the size of the header", len(data), limits.HEADER_BYTES)
    plain_json.check_size(data, contents.origin)
    return data


def decode(
    data: bytes,
    where: object,
    container: str,
    open_tensor: OpenTensor,
    find_block: FindBlock | None = None,
) -> Contents:
    header = parse(data, where)
    contents = Contents(
        {},
        origin=str(where),
        format=container,
        step=_field(header, "step", int, where, optional=True),
        layout=layout_in(header),
        metadata=plain_json.unpack(_field(header, "metadata", dict, where), where),
        hyperparameters=hyperparameters_in(header, where),
        has_header=True,
        has_checksums=True,
        audits=[partial(_check_schema, data, where)],
    )
    for fields in header["tensors"]:
        name = _field(fields, "name", str, where)
        if name in contents.tensors:
            raise damaged(where, f"the header lists {name!r} twice")
        contents.tensors[name] = open_tensor(fields, *_describe(fields, name, where))
        if len(fields) > _PLAIN_ENTRY_SIZE or fields.get("role") != "weight":
            contents.notes[name] = note_in(fields, where)
    if find_block and (_ATTACHMENTS in header or _ATTACHMENTS_CHECKSUM in header):
        _attach(contents, header, find_block)
    return contents


def _attach(contents: Contents, header: dict[str, Any], find_block: FindBlock) -> None:
    where, entries = contents.origin, header.get(_ATTACHMENTS, [])
    try:
        if header.get("checksum", "") is not None:
            _check(header, _ATTACHMENTS_CHECKSUM, partial(_digest, entries), where)
        for name, fields in attachments.attach(contents, entries, find_block).items():
            contents.notes[name] = note_in(fields, where)
    except DamagedError as error:
        contents.graph = attachments.unreadable(where, error)


def parse(data: bytes, where: object) -> dict[str, Any]:
    location = getattr(where, "location", where)  # it may lie in a compressed tar or ZIP file
    stored = getattr(location, "packed_size", None)
    header = plain_json.parse_object(data, f"{where} (its header)", stored)
    if header.get("format") != "weightpack":
        raise damaged(
            where, f'expected the format "weightpack", found {header.get("format")!r:.40}'
        )
    version = str(header.get("version"))
    if version.partition(".")[0] != str(MAJOR):
        raise NewerFormatError(
            f"{where} is in format version {version!r:.20}, and this weightpack reads version "
            f"{MAJOR}. If it is from a newer weightpack, upgrade."
        )
    entries = _field(header, "tensors", list, where)
    limits.check(where, "the number of tensors", len(entries), limits.TENSORS)
    if not all(type(fields) is dict for fields in entries):
        raise damaged(where, "expected an object for each tensor in the header")
    if header.get("checksum", "") is not None:
        _check(header, "checksum", partial(_checksum, header, entries), where)
        if _DETAILS_CHECKSUM in header or _has_details(entries):
            _check(header, _DETAILS_CHECKSUM, partial(_details_checksum, entries), where)
    return header


def _check(header: dict[str, Any], key: str, compute: Callable[[], str], where: object) -> None:
    expected = header.get(key, "")
    try:
        found = compute()
    except RecursionError:
        raise damaged(where, "the header is nested too deeply") from None
    if found != expected:
        raise damaged(
            where,
            f"expected the header {key} {expected!r:.20}, found {found!r} "
            '(after an edit by hand, set "checksum" to null)',
        )


def _checksum(fields: dict[str, Any], entries: Iterable[Entry]) -> str:
    """The header's checksum. It covers values, so line ends and unknown fields do no harm."""
    rows = [list(map(entry.get, _ENTRY_FIELDS)) for entry in entries]
    return _digest([list(map(fields.get, _FIELDS)), rows])


def _has_details(entries: Iterable[Entry]) -> bool:
    return not all(entry.keys().isdisjoint(_DETAILS) for entry in entries)


def _details_checksum(entries: Iterable[Entry]) -> str:
    return _digest([list(map(entry.get, _DETAILS)) for entry in entries])


def _digest(covered: list[Any]) -> str:
    return f"{crc32c(json.dumps(covered, separators=(',', ':'), sort_keys=True).encode()):08x}"


def _describe(fields: Entry, name: str, where: object) -> tuple[DType, Shape, int, int]:
    dtype = dtypes.BY_NAME.get(_field(fields, "dtype", str, where))
    if dtype is None:
        raise NewerFormatError(
            f"{where}: tensor {name!r} has the unknown dtype {fields['dtype']!r:.40}. "
            "If it is from a newer weightpack, upgrade."
        )
    shape = limits.checked_shape(where, name, _field(fields, "shape", list, where))
    nbytes = math.prod(shape) * dtype.itemsize
    if dtype is STRING:
        least, nbytes = 8 * nbytes, _field(fields, "nbytes", int, where)
        if nbytes < least:
            raise damaged(where, f"{nbytes:,} bytes are too few for the strings of {name!r}")
    _field(fields, "place", str, where)
    if _field(fields, "offset", int, where) < 0:
        raise damaged(where, f"tensor {name!r} has a negative offset")
    try:
        return dtype, shape, nbytes, int(_field(fields, "crc32c", str, where), 16)
    except ValueError:
        raise damaged(where, f"tensor {name!r} has no valid checksum in the header") from None


def note_in(fields: Entry, where: object) -> Note:
    role = fields.get("role")
    found = {
        key: _field(fields, key, str, where)
        for key in (*_NOTE_TEXTS, "kind", "layout")
        if fields.get(key) is not None
    }
    found["layout"] = layout_in(found)
    settings = _field(fields, "settings", dict, where, optional=True)
    if settings and not _are_numbers(settings := plain_json.unpack(settings, where)):
        raise damaged(
            where,
            f"expected numbers as the header's 'settings' of {fields['name']!r:.200}, "
            f"found {settings!r:.60}",
        )
    note = Note(role if role in ROLES else "weight", settings=settings, **found)
    return WEIGHT if note == WEIGHT else note


def layout_in(fields: Entry) -> Layout | None:
    """The stated layout. None if there is none, or it is one that a later version added."""
    layout = fields.get("layout")
    return layout if layout in LAYOUTS else None


def hyperparameters_in(header: dict[str, Any], where: object) -> dict[str, dict[str, float]]:
    stored = plain_json.unpack(_field(header, "hyperparameters", dict, where), where)
    if not isinstance(stored, dict) or not all(map(_are_numbers, stored.values())):
        raise damaged(where, "expected numbers as the hyperparameters in the header")
    return stored


def _are_numbers(values: Any) -> bool:
    return isinstance(values, dict) and all(isinstance(v, int | float) for v in values.values())


def _field(fields: Entry, key: str, kind: type, where: object, optional: bool = False) -> Any:
    value = fields.get(key)
    if type(value) is not kind and not (optional and value is None):
        owner = f" of {fields['name']!r:.200}" if "name" in fields else ""
        raise damaged(
            where, f"expected {kind.__name__} as the header's {key!r}{owner}, found {value!r:.40}"
        )
    return value


def _check_schema(data: bytes, where: object) -> None:
    if problem := schemas.first_problem(json.loads(data), "header"):
        raise damaged(where, f"the header breaks its schema: {problem}")

"""What a checkpoint's names and object graph can't say, as JSON in a field of its header.

TensorFlow skips a protobuf field that it doesn't know, and the index's checksums cover it.
`docs/reference/archive-specification.md` is its specification.
"""

import json

from weightpack._core import limits, plain_json
from weightpack._core.contents import WEIGHT, Contents
from weightpack._core.errors import damaged
from weightpack._formats import header
from weightpack._formats.foreign.tensorflow.roles import add_roles


def encode(contents: Contents) -> bytes | None:
    """The record's bytes. None if a reader would infer the same facts without it."""
    if contents.layout == "tf" and not contents.hyperparameters and _is_inferred(contents):
        return None
    notes = {name: note for name in contents.tensors if (note := contents.note(name)) != WEIGHT}
    fields = {
        "layout": contents.layout,
        "hyperparameters": plain_json.pack(contents.hyperparameters),
        "tensors": [{"name": name, **header.note_fields(note)} for name, note in notes.items()],
    }
    data = json.dumps(fields, separators=(",", ":")).encode()
    limits.check(contents.origin, "the size of the header", len(data), limits.HEADER_BYTES)
    return data


def apply(data: bytes, contents: Contents, index: object) -> None:
    where = f"{index} (its weightpack record)"
    fields = plain_json.parse_object(data, where)
    entries = fields.get("tensors")
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
    ):
        raise damaged(where, f"expected a list of named tensors, found {entries!r:.60}")
    notes = {entry["name"]: header.note_in(entry, where) for entry in entries}
    # A note for every tensor, so that no guess from a name overrules the writer.
    contents.notes = {name: notes.get(name, WEIGHT) for name in contents.tensors}
    contents.has_record = True
    contents.layout = header.layout_in(fields)
    contents.hyperparameters = header.hyperparameters_in(fields, where)


def _is_inferred(contents: Contents) -> bool:
    as_read = Contents(dict(sorted(contents.tensors.items())), origin=contents.origin)
    add_roles(as_read)
    return all(as_read.note(name) == contents.note(name) for name in contents.tensors)

"""What a checkpoint's names and object graph can't say, as JSON in a field of its header.

TensorFlow skips a protobuf field that it doesn't know, and the index's checksums cover it.
`docs/reference/archive-specification.md` is its specification.
"""

import json
import re

from weightpack._core import limits, plain_json
from weightpack._core.contents import WEIGHT, Contents
from weightpack._core.errors import damaged
from weightpack._dialects.objects import VARIANT
from weightpack._formats import header
from weightpack._formats.foreign.tensorflow.roles import add_roles

_NUMBERED = re.compile(r"-[0-9]+$")


def encode(contents: Contents, name: str, is_needed: bool = False) -> bytes | None:
    """The record's bytes. None if a reader would infer the same facts without it."""
    step = None if _shows_step(contents, name) else contents.step
    is_bare = step is None and not contents.hyperparameters and not contents.metadata
    if not is_needed and contents.layout == "tf" and is_bare and _is_inferred(contents):
        return None
    notes = {name: note for name in contents.tensors if (note := contents.note(name)) != WEIGHT}
    fields = {
        "layout": contents.layout,
        "step": step,
        "metadata": plain_json.pack(contents.metadata),
        "hyperparameters": plain_json.pack(contents.hyperparameters),
        "tensors": [{"name": name, **header.note_fields(note)} for name, note in notes.items()],
    }
    data = json.dumps(fields, separators=(",", ":")).encode()
    limits.check(contents.origin, "the size of the header", len(data), limits.HEADER_BYTES)
    plain_json.check_size(data, contents.origin)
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
    step, metadata = fields.get("step"), fields.get("metadata", {})
    if not (step is None or type(step) is int) or not isinstance(metadata, dict):
        raise damaged(where, "expected a whole number as its step, and an object as its metadata")
    contents.metadata = plain_json.unpack(metadata, where)
    contents.step = None if _NUMBERED.search(str(index).removesuffix(".index")) else step


def _shows_step(contents: Contents, name: str) -> bool:
    """Whether a reader will take the step from the checkpoint's name, or find it in a counter."""
    counters = [n for n, note in contents.notes.items() if note.quantity == "global_step"]
    if _NUMBERED.search(name) or len(counters) != 1:
        return bool(_NUMBERED.search(name))
    return bool(contents.tensors[counters[0]].read().ravel().tolist() == [contents.step])


def _is_inferred(contents: Contents) -> bool:
    as_read = Contents(dict(sorted(contents.tensors.items())), origin=contents.origin)
    as_read.notes = {n: VARIANT for n, note in contents.notes.items() if note.kind == VARIANT.kind}
    add_roles(as_read)
    return all(as_read.note(name) == contents.note(name) for name in contents.tensors)

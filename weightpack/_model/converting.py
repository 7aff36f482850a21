"""Makes the values for one layer's variables from another layer's tensors."""

from collections.abc import Mapping
from typing import NamedTuple

from weightpack._model.kinds import conversion_of, settings
from weightpack._model.kinds.conversion import BIAS, KERNEL, convert
from weightpack._model.kinds.resolving import AXIS_ORDERS, UnresolvedError, resolved
from weightpack._model.layers import Layer
from weightpack._model.values import ABSENT, Value, squeezed

LAYOUT_OWNERS = {"tf": "TensorFlow", "torch": "PyTorch", "flax": "Flax"}

# Words for the same part, in a layer of the user's own.
_SYNONYMS = (f"{KERNEL} gamma scale g".split(), f"{BIAS} beta offset".split())


class Converted(NamedTuple):
    values: Mapping[str, Value]
    """By the target's word. One that can't be made is absent, or says why."""
    conflict: str | None = None
    """Why no values would make the target's layer compute what the source's does."""


def converted(theirs: Layer, ours: Layer) -> Converted:
    is_as_given = theirs.layout == "given"
    try:
        theirs, ours = resolved(theirs, ours)
    except UnresolvedError as doubt:
        stored = _stored(theirs, ours)
        return Converted(stored | {ours.main: theirs.value(theirs.main).refused(str(doubt))})
    values = stored = _stored(theirs, ours)
    if not _lies_alike(theirs, ours, stored, is_as_given):
        made = _through_neutral(theirs, ours)
        values = {w: made.get(w) or _unconverted(stored[w], theirs, ours, w) for w in stored}
    return Converted(values, settings.conflict(theirs, ours))


def _stored(theirs: Layer, ours: Layer) -> dict[str, Value]:
    """The source's tensor for each of the target's words, as it lies."""
    return {
        w: theirs.value(w) if w in theirs.parts else _synonym(w, theirs, ours) for w in ours.parts
    }


def _synonym(word: str, theirs: Layer, ours: Layer) -> Value:
    """In a user's own layer from another framework, a synonym will do if only one fits."""
    if ours.kind is not None or theirs.layout == ours.layout:
        return ABSENT
    alike = next((words for words in _SYNONYMS if word in words), ())
    found = [theirs.value(other) for other in theirs.parts if other in alike]
    if len(found) != 1 or sum(other in alike for other in ours.parts) != 1:
        return ABSENT
    sizes = squeezed(found[0].shape)
    if len(set(sizes)) < len(sizes):
        return found[0].refused("nothing says how this layer orders its axes: give a transform")
    return found[0]


def _lies_alike(theirs: Layer, ours: Layer, stored: Mapping[str, Value], is_as_given: bool) -> bool:
    if theirs.layout != ours.layout or theirs.settings.get("unknown_order"):
        return False
    if any(theirs.settings.get(key) != ours.settings.get(key) for key in AXIS_ORDERS):
        return False
    return is_as_given or all(v and v.shape == ours.value(w).shape for w, v in stored.items())


def _through_neutral(theirs: Layer, ours: Layer) -> dict[str, Value]:
    saved, live = theirs.values(), ours.values()
    reading = conversion_of(ours.kind, theirs.layout, saved)
    writing = conversion_of(ours.kind, ours.layout, live)
    if reading is None or writing is None:
        return {}
    parts, like = reading.parts(saved), writing.parts(live)
    made = convert(parts, reading, writing, theirs.settings, ours.settings, like)
    return {word: made[writing.part_called(word) or ""] for word in live}


def _unconverted(value: Value, theirs: Layer, ours: Layer, word: str) -> Value:
    """The value for a variable that no conversion covers, or a refusal.

    A matrix of another layout is taken as it lies only by a layer of the user's own.
    """
    if not value or theirs.layout == ours.layout:
        return value
    shape = ours.value(word).shape
    if value.shape != shape and squeezed(value.shape) == squeezed(shape):
        value = value.reshaped(shape)
    words = (theirs.saved_word(w) for w, name in theirs.parts.items() if name in value.sources)
    has_outputs_first = theirs.layout == "torch" and next(words) in KERNEL.split()
    if len(squeezed(value.shape)) < 2 or (ours.kind is None and not has_outputs_first):
        return value
    return value.refused(
        f"it has {LAYOUT_OWNERS[theirs.layout or '']}'s layout, and we know no way from that to "
        "this layer's: give a transform"
    )

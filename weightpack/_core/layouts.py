"""One set of tensors whose layouts may differ."""

from collections.abc import Iterable, Mapping

from weightpack._core.contents import WEIGHT, Contents, Layout, Note


def assign(contents: Contents, layouts: Mapping[str, Layout | None]) -> None:
    """Sets the layout that all weights share on `contents`, and any other in a tensor's note.

    Infer roles first, since inference leaves a tensor with a note alone.
    """
    shared = {layouts.get(name) for name in contents.named("weight") or contents.tensors}
    contents.layout = shared.pop() if len(shared) == 1 else None
    for name in contents.tensors:
        own = None if layouts.get(name) == contents.layout else layouts.get(name)
        if own != contents.note(name).layout:
            contents.notes[name] = contents.note(name)._replace(layout=own)


def stated_notes(part: Contents) -> dict[str, Note]:
    """The notes that a part brings to a merge, before the other roles are inferred.

    A header has no note for a plain weight. Among TensorFlow's names one may yet prove to be a slot
    of a weight in another part, but what a PyTorch module held is certain.
    """
    is_certain = part.has_header and part.layout == "torch"
    return dict.fromkeys(part.tensors, WEIGHT) | part.notes if is_certain else part.notes


def known_in(parts: Iterable[Contents]) -> dict[str, Layout]:
    """For each tensor, the layout from the first part that knows it."""
    known: dict[str, Layout] = {}
    for part in parts:
        for name in part.tensors:
            if layout := part.layout_of(name):
                known.setdefault(name, layout)
    return known

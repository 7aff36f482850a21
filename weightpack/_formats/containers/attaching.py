"""Parts what our containers store as tensors from what they attach."""

from dataclasses import replace

from weightpack._core.contents import Contents
from weightpack._formats import header
from weightpack._formats.attachments import Block, measures
from weightpack._formats.foreign.tensorflow import graph_packing


def set_aside(contents: Contents) -> tuple[Contents, Block]:
    """The contents without variant tensors, and a block of them and the graph."""
    entries, parts = [], []
    for name in contents.variants():
        tensor, note = contents.tensors[name], header.note_fields(contents.note(name))
        parts.append(payload := tensor.payload())
        fields = {"holds": "variant", "name": name, "shape": tensor.shape, **note}
        entries.append(fields | measures(payload))
    graph = graph_packing.block_of(contents)
    shown = replace(contents.without_variants(), graph=None)
    data = b"".join([*parts, graph.data]) if parts else graph.data
    return shown, Block((*entries, *graph.entries), data)

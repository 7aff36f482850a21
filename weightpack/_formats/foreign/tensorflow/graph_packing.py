"""Packs a graph and variant tensors as an archive's attachments, and checks a graph."""

from dataclasses import replace

from weightpack._core import deflate
from weightpack._core.contents import Contents
from weightpack._core.errors import WeightpackError, warn
from weightpack._core.graphs import CarriedGraph
from weightpack._core.tensor import CHUNK_BYTES
from weightpack._formats import header
from weightpack._formats.attachments import Block, measures
from weightpack._formats.foreign.tensorflow import graph_messages, graph_trimming


def set_aside(contents: Contents) -> tuple[Contents, Block]:
    """The contents without variant tensors, and a block of them and the graph."""
    entries, parts = [], []
    for name in contents.variants():
        tensor, note = contents.tensors[name], header.note_fields(contents.note(name))
        parts.append(payload := tensor.payload())
        fields = {"holds": "variant", "name": name, "shape": tensor.shape, **note}
        entries.append(fields | measures(payload))
    graph = _block_of(contents)
    shown = replace(contents.without_variants(), graph=None)
    data = b"".join([*parts, graph.data]) if parts else graph.data
    return shown, Block((*entries, *graph.entries), data)


def _block_of(contents: Contents) -> Block:
    """A block of just the graph. It is empty if there is none, or none that can be read."""
    if (graph := contents.graph) is None:
        return Block()
    packed, size, deflater = bytearray(), 0, deflate.deflater()
    try:
        weights = _weights_in(graph, contents)
        for piece in graph_trimming.trimmed(graph.form, graph.read(), weights, graph.origin):
            size += len(piece)
            for start in range(0, len(piece), CHUNK_BYTES):
                packed += deflater.compress(piece[start : start + CHUNK_BYTES])
    except WeightpackError as error:
        warn(f"Left out the graph, which can't be read. {error}")
        return Block()
    packed += deflater.flush()
    entry = {"holds": "graph", "form": graph.form, "inflated": size, **measures(packed)}
    return Block((entry | ({"renamed": dict(graph.renamed)} if graph.renamed else {}),), packed)


def _weights_in(graph: CarriedGraph, contents: Contents) -> set[str]:
    """The graph's names for the tensors that a constant in it need not repeat."""
    tensors = contents.tensors
    names = {n for n in contents.named("weight") if tensors[n].dtype.is_float and tensors[n].shape}
    moved = {old for old, new in graph.renamed.items() if new in names}
    return moved | (names - set(graph.renamed.values()) - graph.renamed.keys())


def check(graph: CarriedGraph) -> None:
    """Raises if the graph fails its checksum, or is not in the form that it claims."""
    data = graph.read()
    if graph.form not in ("keras", "graph_text"):
        graph_messages.meta_graph(graph.form, data, graph.origin)

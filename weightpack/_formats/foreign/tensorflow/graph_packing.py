"""Packs a graph and variant tensors as an archive's attachments, and checks a graph."""

from dataclasses import replace
from typing import IO

from weightpack._core import deflate
from weightpack._core.contents import Contents
from weightpack._core.errors import WeightpackError, warn
from weightpack._core.graphs import CarriedGraph
from weightpack._core.tensor import CHUNK_BYTES
from weightpack._formats import header
from weightpack._formats.attachments import Block, measures
from weightpack._formats.foreign.tensorflow import graph_messages, graph_trimming
from weightpack._storage.durable import explained

_LARGEST_HELD_BYTES = 2 << 20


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
    import tempfile

    # A large result waits on the disk until the graph is let go, so that memory holds only one.
    with (
        explained(graph.origin, "make a temporary file in TMPDIR for"),
        tempfile.SpooledTemporaryFile(_LARGEST_HELD_BYTES) as spool,
    ):
        try:
            size = _pack(graph, _weights_in(graph, contents), spool)
        except WeightpackError as error:
            warn(f"Left out the graph, which can't be read. {error}")
            return Block()
        spool.seek(0)
        packed = spool.read()
    entry = {"holds": "graph", "form": graph.form, "inflated": size, **measures(packed)}
    return Block((entry | ({"renamed": dict(graph.renamed)} if graph.renamed else {}),), packed)


def _pack(graph: CarriedGraph, weights: set[str], packed: IO[bytes]) -> int:
    """Trims and deflates the graph. Returns its size between the two."""
    size, deflater = 0, deflate.deflater()
    for piece in graph_trimming.trimmed(graph.form, graph.read(), weights, graph.origin):
        size += len(piece)
        for start in range(0, len(piece), CHUNK_BYTES):
            if data := deflater.compress(piece[start : start + CHUNK_BYTES]):
                packed.write(data)
    packed.write(deflater.flush())
    return size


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

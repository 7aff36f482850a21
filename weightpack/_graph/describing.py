"""A source's layers: from its graph, or where it has none, from its names."""

from weightpack._core.contents import Contents
from weightpack._dialects import outlines
from weightpack._dialects.source import Source
from weightpack._graph import reading
from weightpack._model.kinds import conversion_of
from weightpack._model.layer_info import LayerInfo
from weightpack._model.layers import STOCK, Layer

_NORM_PARTS = {
    "scale": "gamma",
    "bias": "beta",
    "mean": "moving_mean",
    "variance": "moving_variance",
}


def from_graph(contents: Contents, may_be_partial: bool = False) -> list[LayerInfo] | None:
    """None if the source carries no graph. If it `may_be_partial`, some tensors may be absent."""
    with reading.checking(contents):
        if (graph := reading.read(contents)) is None:
            return None
        from weightpack._graph.layers import Layers, forward_ops

        ops = forward_ops(graph)
        missing = sum(bool(op.attributes.get("is_missing")) for op in ops)
        if not may_be_partial or missing >= sum(op.type == "Weight" for op in ops):
            reading.refuse_other_model(graph, contents, ops)
        return list(Layers(ops, contents).by_op.values())


def layers_of(contents: Contents) -> list[LayerInfo]:
    if (found := from_graph(contents)) is not None:
        return found
    source = Source(contents)
    scopes = dict.fromkeys((*source.in_saved_order(), *source.layers))
    return [_info(layer) for scope in scopes for layer in outlines.separated(scope)]


def _info(layer: Layer) -> LayerInfo:
    kind = "other" if layer.kind in (None, STOCK) else layer.kind or ""
    words = conversion_of(kind if kind != "other" else "dense", "tf", layer.values())
    words = conversion_of("norm", "tf", layer.values()) if outlines.is_norm(layer) else words
    parts = {w: words and words.part_called(w) for w in layer.parts}
    if outlines.is_norm(layer):
        parts = {word: _NORM_PARTS.get(part or "") for word, part in parts.items()}
    is_clear = len(set(parts.values()) - {None}) == sum(map(bool, parts.values()))
    tensors = {(is_clear and parts[w]) or w or "value": name for w, name in layer.parts.items()}
    return LayerInfo(layer.title or layer.path, kind, dict(layer.settings), tensors)

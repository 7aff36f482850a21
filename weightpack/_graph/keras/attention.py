"""Rows for attention."""

from collections.abc import Sequence

from weightpack._dialects.keras import counters
from weightpack._graph.keras.calls import Call, Flow, Sizes, Unhandled
from weightpack._graph.keras.merges import folded, operands
from weightpack._graph.keras.pointwise import applied
from weightpack._graph.keras.spatial import repeated
from weightpack._graph.ops import Edge

_HOLDERS = {"attention_output": ("attention_output", "output")}
_MASKED_LOGIT = -1e9


def _projected(call: Call, name: str, x: Edge, equation: str, kernel: Sizes, bias: Sizes) -> Edge:
    saved = [
        each
        for each in call.saved
        for holder in each.holders[-1:]
        if counters.stem(holder).lstrip("_").removesuffix("_dense") in _HOLDERS.get(name, [name])
    ]
    part = call.part(name, saved)
    parts = part.weights(kernel=kernel, bias=bias if call.flag("use_bias", True) else None)
    return part.compound("EinsumDense", {"x": x, **parts}, equation=equation)


def _attention_mask(call: Call, query: Flow, value: Flow, key: Flow) -> Edge | None:
    sides = {"query_mask": (query, -1), "value_mask": (value, -2), "key_mask": (key, -2)}
    found = dict.fromkeys((call.mask(x, name), axis) for name, (x, axis) in sides.items())
    masks = [call.op("ExpandDims", mask, axis) for mask, axis in found if mask]
    if passed := call.mask(None, "attention_mask"):
        rank = call.tensor("attention_mask").rank
        if rank == 4:  # only one that is the same for each head
            passed = call.op("Squeeze", passed, squeeze_dims=(1,))
        masks.append(call.op("ExpandDims", passed, 0) if rank == 2 else passed)
    return folded(call, "LogicalAnd", masks) if masks else None


def _flattened(call: Call, x: Flow) -> Edge:
    """Attention over several axes is attention over all their positions."""
    if x.rank in (3, None):
        return x.edge
    sizes: list[Edge | int] = [call.shape(x.edge, 0), -1, call.shape(x.edge, -1)]
    return call.op("Reshape", x.edge, call.vector(sizes))


def multi_head(call: Call) -> list[Flow]:
    call.bind("query", "value", "key")
    query, value = call.floats("query"), call.floats("value")
    key = call.floats("key") if call.get("key") else value
    call.ignore("query_shape key_shape value_shape flash_attention")
    heads, size = call.size("num_heads num_query_heads"), call.size("key_dim head_dim")
    shared, value_size = call.size("num_key_value_heads", heads), call.size("value_dim", size)
    rank, rate = query.rank or 3, call.number("dropout", 0)
    inner = list(range(1, rank - 1))
    if rank < 3 or [axis % rank for axis in call.integers("attention_axes", inner)] != inner:
        raise call.unhandled("attention_axes")
    if heads % shared:
        raise call.unhandled("num_key_value_heads")
    if rate:
        call.refuse_training()
    mask, is_causal = _attention_mask(call, query, value, key), call.flag("use_causal_mask")
    gives_scores = call.flag("return_attention_scores")
    if rank > 3 and (mask or is_causal or gives_scores):
        raise Unhandled("with a mask or scores over several axes")

    def split(name: str, x: Flow, count: int, size: int) -> Edge:
        flat = _flattened(call, x)
        y = _projected(call, name, flat, "abc,cde->abde", (None, count, size), (count, size))
        return repeated(call, y, heads // count, 2)

    inputs = {
        "query": split("query", query, heads, size),
        "key": split("key", key, shared, size),
        "value": split("value", value, shared, value_size),
        "mask": mask,
    }
    context = call.compound(
        "Attention", inputs, scale=size**-0.5, is_causal=is_causal, dropout=rate
    )
    y, scores = context, context.op[1]
    if mask and call.is_keras3 and (rate or gives_scores):
        # Here a query with no key attends to nothing. Elsewhere it attends to all alike.
        has_key = call.op("Any", mask, -1, keep_dims=True)
        y = call.op("SelectV2", call.op("ExpandDims", has_key, -1), y, 0.0)
        scores = call.op("SelectV2", call.op("ExpandDims", has_key, 1), scores, 0.0)
    if call.flag("use_gate"):
        y = call.op("Mul", y, applied(call, "sigmoid", split("gate", query, heads, value_size)))
    last = call.integers("output_shape", least=1) if call.get("output_shape") else (None,)
    if not 0 < len(last) < 5:
        raise call.unhandled("output_shape")
    letters = "efgh"[: len(last)]
    equation = f"abcd,cd{letters}->ab{letters}"
    y = _projected(call, "attention_output", y, equation, (heads, value_size, *last), last)
    if rank > 3:
        sizes = [call.shape(query.edge, slice(-1)), call.shape(y, slice(2, None))]
        y = call.op("Reshape", y, call.concat(sizes, 0))
    output = Flow(y, rank - 1 + len(last), query.mask)
    return [output, Flow(scores, 4)] if gives_scores else [output]


def _scores(call: Call, query: Edge, key: Edge) -> Edge:
    is_additive = call.class_name == "AdditiveAttention"
    is_concat = call.choice("score_mode", ("dot", "concat"), "dot") == "concat"
    # Many people call a layer of their own `Attention`, and those have no such setting.
    has_scale = call.checked("use_scale", None, lambda value: isinstance(value, bool))
    scale: Sizes = (None,) if is_additive else ()
    parts = call.weights(
        scale=scale if has_scale else None, concat_score_weight=() if is_concat else None
    )

    def times(word: str, x: Edge) -> Edge:
        return call.op("Mul", x, parts[word]) if word in parts else x

    if not is_additive and not is_concat:
        return times("scale", call.op("BatchMatMulV2", query, key, adj_x=False, adj_y=True))
    pairs = call.op("AddV2", call.op("ExpandDims", query, -2), call.op("ExpandDims", key, -3))
    if is_additive:
        terms = times("scale", applied(call, "tanh", pairs))
    else:
        terms = applied(call, "tanh", times("scale", pairs))
    return times("concat_score_weight", call.op("Sum", terms, -1, keep_dims=False))


def _causal_mask(call: Call, scores: Edge) -> Edge:
    queries, keys = (call.op("Range", 0, call.shape(scores, axis), 1) for axis in (-2, -1))
    return call.op("GreaterEqual", call.op("ExpandDims", queries, -1), keys)


def single_head(call: Call) -> list[Flow]:
    """Luong's and Bahdanau's, which project nothing."""
    flows: Sequence[Flow] = operands(call, 2, 3)
    query, value, key = flows[0], flows[1], flows[-1]
    if call.number("dropout", 0):
        call.refuse_training()
    scores = _scores(call, query.edge, key.edge)
    masks = [call.op("ExpandDims", value.mask, -2)] if value.mask else []
    if call.flag("use_causal_mask") | call.flag("causal"):
        masks.append(_causal_mask(call, scores))
    mask = folded(call, "LogicalAnd", masks) if masks else None
    logits = call.op("SelectV2", mask, scores, _MASKED_LOGIT) if mask else scores
    shares = applied(call, "softmax", logits)
    if mask and call.is_keras3:
        shares = call.op("SelectV2", mask, shares, 0.0)
    y = call.op("BatchMatMulV2", shares, value.edge, adj_x=False, adj_y=False)
    if query.mask:
        y = call.op("SelectV2", call.op("ExpandDims", query.mask, -1), y, 0.0)
    return [query.then(y), *[Flow(shares, query.rank)] * call.flag("return_attention_scores")]

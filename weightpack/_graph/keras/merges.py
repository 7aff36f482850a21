"""Rows for layers that join several tensors. The two lines of Keras join masks differently."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from string import ascii_lowercase

from weightpack._graph.keras.calls import Call, Flow, Unhandled, as_array, listed
from weightpack._graph.keras.dense import unit_length
from weightpack._graph.ops import Edge


def operands(call: Call, least: int = 1, most: int | None = None) -> list[Flow]:
    """The tensors in the first argument, each with the mask that the call passes for it."""
    call.bind("inputs")
    flows = [
        each if isinstance(each, Flow) else Flow(call.constant(as_array(each, "float32")))
        for each in listed(call.get("inputs", []))
    ]
    if not least <= len(flows) <= (most or len(flows)):
        raise Unhandled(f"with {len(flows)} inputs")
    for at, mask in enumerate(listed(call.get("mask"))[: len(flows)]):
        if isinstance(mask, Flow):
            flows[at] = replace(flows[at], mask=call.cast(mask, "bool").edge)
    if any("float" in each.dtype for each in flows):
        return [each if "float" in each.dtype else call.cast(each, "float32") for each in flows]
    return flows


def folded(call: Call, type: str, edges: Sequence[Edge]) -> Edge:
    return reduce(lambda a, b: call.op(type, a, b), edges)


def _joined_mask(call: Call, flows: Sequence[Flow]) -> Edge | None:
    masks = list(dict.fromkeys(each.mask for each in flows if each.mask))
    if not masks or (call.is_keras3 and not all(each.mask for each in flows)):
        return None
    return folded(call, "LogicalOr" if call.is_keras3 else "LogicalAnd", masks)


def _of_one_rank(call: Call, flows: list[Flow]) -> list[Flow]:
    """Keras inserts the axes that an input lacks after the batch, and not before it."""
    highest = max(each.rank or 0 for each in flows)
    for at, each in enumerate(flows):
        for _ in range(highest - (each.rank or highest)):
            flows[at] = replace(each, edge=call.op("ExpandDims", flows[at].edge, 1), rank=highest)
    return flows


def _where_unmasked(call: Call, x: Flow, otherwise: Edge | float) -> Edge:
    if x.mask is None:
        return x.edge
    return call.op("SelectV2", call.op("ExpandDims", x.mask, -1), x.edge, otherwise)


def elementwise(type: str, call: Call) -> Flow:
    flows = _of_one_rank(call, operands(call))
    y = replace(flows[0], rank=max(each.rank or 0 for each in flows) or None)
    y = replace(y, mask=_joined_mask(call, flows))
    if call.is_keras3 and type == "Mul":  # a masked step takes no part
        y = y.then(folded(call, type, [_where_unmasked(call, each, 1.0) for each in flows]))
        return y.then(_where_unmasked(call, y, 0.0))
    if call.is_keras3 and type in ("Maximum", "Minimum"):
        so_far = flows[0]
        for each in flows[1:]:
            other = _where_unmasked(call, each, so_far.edge)
            edge = call.op(type, _where_unmasked(call, so_far, other), other)
            so_far = Flow(edge, mask=_joined_mask(call, [so_far, each]))
        return y.then(so_far.edge)
    return y.then(folded(call, type, [each.edge for each in flows]))


def average(call: Call) -> Flow:
    total = call.cast(elementwise("AddV2", call), "float32")
    return total.then(call.op("RealDiv", total.edge, float(len(listed(call.get("inputs"))))))


def concatenate(call: Call) -> Flow:
    flows, axis = operands(call), call.axis()
    ranked = next((each for each in flows if each.rank), flows[0])
    y = replace(ranked, edge=call.concat([each.edge for each in flows], axis))
    if axis == -1 or not any(each.mask for each in flows) or axis == y.known_rank - 1:
        return replace(y, mask=_joined_mask(call, flows))
    masks = [x.mask or call.op("Fill", call.shape(x.edge, slice(-1)), True) for x in flows]
    return replace(y, mask=call.concat(masks, axis % y.known_rank))


def dot(call: Call) -> Flow:
    flows, axes = operands(call, 2, 2), call.sizes("axes", 2, least=-8)
    letters, terms, edges, kept = iter(ascii_lowercase[2:]), [], [], "a"
    is_cosine = call.flag("normalize")
    for x, axis in zip(flows, axes, strict=True):
        if not 2 <= x.known_rank <= 8 or not 0 < abs(axis) < x.known_rank:
            raise call.unhandled("axes")
        free = "".join(next(letters) for _ in range(x.known_rank - 2))
        before = axis % x.known_rank - 1
        terms.append(f"a{free[:before]}b{free[before:]}")
        edges.append(unit_length(call, x.edge, (axis,)) if is_cosine else x.edge)
        kept += free
    y = call.op("Einsum", *edges, equation=f"{','.join(terms)}->{kept}", N=2)
    return Flow(y, len(kept)) if len(kept) > 1 else Flow(call.op("ExpandDims", y, 1), 2)


def scaled_sum(call: Call) -> Flow:
    """InceptionResNetV2's."""
    x, residual = operands(call, 2, 2)
    scaled = call.op("Mul", residual.edge, call.number("scale"))
    return Flow(call.op("AddV2", x.edge, scaled), x.rank)

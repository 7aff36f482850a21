"""Ops that join, cut, pad, gather or make tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weightpack._graph.ops import Edge, Op
from weightpack._port import expressions
from weightpack._port.rules import sizes
from weightpack._port.rules.arithmetic import leading_order
from weightpack._port.steps import Code, Setting, Var, placeholders
from weightpack._port.writer import (
    Inexpressible,
    Size,
    Tensor,
    Writer,
    axes_text,
    channels_first,
    in_place,
    without,
)

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _concat(writer: Writer, op: Op) -> Tensor:
    axis, *items = op.inputs if op.type == "Concat" else (op.inputs[-1], *op.inputs[:-1])
    order = leading_order(writer, items, writer.rank(op[0]))
    at = order.index(writer.constant(axis) % len(order))
    given = [writer.turned(edge, order) for edge in items]
    return Tensor(writer.emit(f"torch.cat([{placeholders(len(items))}], {at})", *given), order)


def _pack(writer: Writer, op: Op) -> Tensor:
    order = leading_order(writer, op.inputs, writer.rank(op.inputs[0]))
    axis = op.attributes.get("axis", 0) % (len(order) + 1)
    given = [writer.turned(edge, order) for edge in op.inputs]
    var = writer.emit(f"torch.stack([{placeholders(len(given))}], {axis})", *given)
    later = [each + (each >= axis) for each in order]
    return Tensor(var, (*later[:axis], axis, *later[axis:]))


def _split(writer: Writer, op: Op) -> list[Tensor]:
    x, axis = op.inputs[::-1] if op.type == "Split" else op.inputs[::2]
    (var, order), count = writer.tensor(x), op.attributes["num_split"]
    axis_at = writer.constant(axis) % len(order)
    if count == 1:
        return [Tensor(var, order)]
    if op.type == "Split":
        made = writer.step(f"$0.chunk({count}, {order.index(axis_at)})", var, count=count)
    elif any(writer.shape(op[n])[axis_at] is None for n in range(count)):
        lengths = writer.numbers(op.inputs[1])
        if -1 in lengths:
            rest = sizes.measured(writer, x)[axis_at]
            for length in (each for each in lengths if each != -1):
                rest = sizes.formula(writer, "Sub", rest, length)
            lengths[lengths.index(-1)] = rest
        template = f"$0.split([{placeholders(count, 1)}], {order.index(axis_at)})"
        made = writer.step(template, var, *lengths, count=count)
    else:
        writer.numbers(op.inputs[1])  # which refuses lengths that depend on the data
        parts = Setting("sizes", tuple(writer.fixed(op[n], axis_at) for n in range(count)))
        made = writer.step(f"$0.split($1, {order.index(axis_at)})", var, parts, count=count)
    return [Tensor(each, order) for each in made]


def _indexed(writer: Writer, var: Var, index: Sequence[Any]) -> Var:
    """Each item is None, a number, or the start, the stop and the step of a slice."""
    operands: list[Any] = [var]

    def text(number: Any) -> str:
        operands.extend([number] * isinstance(number, Size))
        return f"${len(operands) - 1}" if isinstance(number, Size) else str(number)

    items = []
    for item in index:
        if not isinstance(item, tuple):
            items.append(text(item))
            continue
        bounds = [item[0] or None, item[1], *([item[2]] if item[2] != 1 else [])]
        colon = " : " if any(isinstance(each, Size) for each in bounds) else ":"
        items.append(colon.join("" if each is None else text(each) for each in bounds).strip())
    while items and items[-1] == ":":
        items.pop()
    return writer.emit(f"$0[{', '.join(items)}]", *operands) if items else var


def _strided_slice(writer: Writer, op: Op) -> Tensor:
    x, index = writer.tensor(op.inputs[0]), list[Any]()
    masks, whole = [op.attributes.get(name, 0) for name in _MASKS], (None, None, 1)
    spans = zip(*map(writer.numbers, op.inputs[1:]), strict=True)
    for at, (start, stop, step) in enumerate(spans):
        from_start, to_end, is_ellipsis, is_new, is_single = (mask >> at & 1 for mask in masks)
        cut = (None if from_start else start, None if to_end else stop, step)
        index.append(... if is_ellipsis else None if is_new else start if is_single else cut)
    rest = [whole] * (len(x.order) - sum(item not in (None, ...) for item in index))
    gap = index.index(...) if ... in index else len(index)
    index[gap : gap + 1] = rest
    if None in index:
        x = Tensor(writer.turned(x, in_place(len(x.order))), in_place(len(x.order)))
    else:
        index = [index[axis] for axis in x.order]
    var, own = x.var, [item for item in index if item is not None]
    if flipped := [at for at, item in enumerate(own) if item == (None, None, -1)]:
        var = writer.emit(f"$0.flip({axes_text(flipped)})", var)
        index = [whole if item == (None, None, -1) else item for item in index]
    if any(
        isinstance(item, tuple) and (isinstance(item[2], Size) or item[2] < 0) for item in index
    ):
        raise Inexpressible("with steps backwards")
    gone = [axis for axis, item in zip(x.order, own, strict=True) if not isinstance(item, tuple)]
    order = in_place(writer.rank(op[0])) if None in index else without(x.order, gone)
    return Tensor(_indexed(writer, var, index), order)


def _slice(writer: Writer, op: Op) -> Tensor:
    (var, order), old = writer.tensor(op.inputs[0]), op.inputs[0]
    for axis, (start, count) in enumerate(zip(*map(writer.numbers, op.inputs[1:]), strict=True)):
        if start == 0 and count in (-1, writer.shape(old)[axis]):
            continue
        if count == -1:
            count = sizes.formula(writer, "Sub", sizes.measured(writer, old)[axis], start)
        named = {"start": start, "length": count}
        bounds = (n if isinstance(n, Size) else Setting(name, n) for name, n in named.items())
        var = writer.emit(f"$0.narrow({order.index(axis)}, $1, $2)", var, *bounds)
    return Tensor(var, order)


def padded(writer: Writer, x: Tensor, pairs: Mapping[int, Sequence[Any]], more: str = "") -> Var:
    """`pairs` has what goes before and after each of the source's axes."""
    amounts = [n for axis in reversed(x.order) for n in pairs.get(axis, (0, 0))]
    least = 2 * len(x.order) - 4 if "mode" in more else 0  # a mode wants every spatial axis
    while len(amounts) > least and amounts[-2:] == [0, 0]:
        del amounts[-2:]
    if not any(amounts):
        return x.var
    if any(isinstance(each, Size) for each in amounts):
        return writer.emit(f"F.pad($0, ({placeholders(len(amounts), 1)}){more})", x.var, *amounts)
    return writer.emit(f"F.pad($0, $1{more})", x.var, Setting("padding", tuple(amounts)))


def _pad(writer: Writer, op: Op) -> Tensor:
    x, amounts = writer.tensor(op.inputs[0]), writer.numbers(op.inputs[1])
    pairs, rank = dict(enumerate(zip(amounts[::2], amounts[1::2], strict=True))), len(x.order)
    mode = op.attributes.get("mode", "CONSTANT")
    is_spatial = rank > 2 and not any((*pairs[0], *pairs[rank - 1]))
    if is_spatial and (rank > 3 or mode != "CONSTANT"):
        x = Tensor(writer.turned(x, channels_first(rank)), channels_first(rank))
    if mode == "CONSTANT":
        value = writer.constant(op.inputs[2]) if op.inputs[2:] else 0
        more = f", value={expressions.literal(value)}" if value else ""
        return Tensor(padded(writer, x, pairs, more), x.order)
    is_native = 3 <= rank <= 5 and not any(n for axis in x.order[:2] for n in pairs[axis])
    if is_native and (mode == "REFLECT" or set(amounts) <= {0, 1}):
        more = ', mode="reflect"' if mode == "REFLECT" else ', mode="replicate"'
        return Tensor(padded(writer, x, pairs, more), x.order)
    var = x.var
    for at, axis in enumerate(x.order):
        if any(pairs[axis]):
            template = f"pad_mirrored($0, {at}, $1, $2, skip={int(mode == 'REFLECT')})"
            var = writer.emit(template, var, *pairs[axis])
    return Tensor(var, x.order)


def _tile(writer: Writer, op: Op) -> Tensor:
    (var, order), counts = writer.tensor(op.inputs[0]), writer.numbers(op.inputs[1])
    if set(counts) <= {1}:
        return Tensor(var, order)
    template = f"$0.repeat({placeholders(len(order), 1)})"
    return Tensor(writer.emit(template, var, *(counts[axis] for axis in order)), order)


def _broadcast(writer: Writer, op: Op) -> Tensor:
    shape = writer.numbers(op.inputs[1])
    if writer.scalar(op.inputs[0]) is not None:
        return _filled(writer, op, shape, op.inputs[0])
    order = leading_order(writer, op.inputs[:1], len(shape))
    x = writer.operand(op.inputs[0], order)
    template = f"$0.expand({placeholders(len(order), 1)})"
    return Tensor(writer.emit(template, x, *(shape[axis] for axis in order)), order)


def _filled(writer: Writer, op: Op, shape: list[Any], value: Edge) -> Tensor:
    if (number := writer.scalar(value)) is None:
        template = f"$0.expand({placeholders(len(shape), 1) or '()'})"
        return Tensor(writer.emit(template, writer.tensor(value).var, *shape), in_place(len(shape)))
    sized = f"({placeholders(len(shape), 3)}{',' * (len(shape) == 1)})"
    given = (writer.anchor(shape), number, Code(f"torch.{writer.method(op[0])}"), *shape)
    return Tensor(writer.emit(f"$0.new_full({sized}, $1, dtype=$2)", *given), in_place(len(shape)))


def _range(writer: Writer, op: Op) -> Tensor:
    bounds = [writer.numbers(edge)[0] for edge in op.inputs]
    bounds = bounds[1:2] if bounds[::2] == [0, 1] else bounds
    template = f"torch.arange({placeholders(len(bounds), 1)}, device=$0.device)"
    var = writer.emit(template, writer.anchor(bounds), *bounds, hint="positions")
    if writer.trials.dtype(op[0]).kind == "f":
        var = writer.emit(f"$0.{writer.float_method}()", var)
    return Tensor(var, (0,))


def _gather(writer: Writer, op: Op) -> Tensor:
    (var, order), indices = writer.tensor(op.inputs[0]), op.inputs[1]
    axis = writer.constant(op.inputs[2]) % len(order) if op.inputs[2:] else 0
    at, whole = order.index(axis), (None, None, 1)
    if batch_axes := op.attributes.get("batch_dims"):
        if op.inputs[2:] and batch_axes != axis:
            raise Inexpressible("for each example, along a later axis")
        given = (writer.turned(edge, in_place(writer.rank(edge))) for edge in op.inputs[:2])
        var = writer.emit(f"gather_each($0, $1, {batch_axes})", *given)
        return Tensor(var, in_place(writer.rank(op[0])))
    if not writer.rank(indices) and (number := writer.scalar(indices)) is not None:
        return Tensor(_indexed(writer, var, [*[whole] * at, number]), without(order, [axis]))
    (chosen, own), extra = writer.tensor(indices), writer.rank(indices) - 1
    kept = [each + extra * (each > axis) for each in order]
    made = (*kept[:at], *(axis + each for each in own), *kept[at + 1 :])
    return Tensor(writer.emit(f"$0[{':, ' * at}$1]", var, chosen), made)


def _gather_points(writer: Writer, op: Op) -> Tensor:
    given = (writer.turned(edge, in_place(writer.rank(edge))) for edge in op.inputs)
    return Tensor(writer.emit("$0[$1.unbind(-1)]", *given), in_place(writer.rank(op[0])))


def _one_hot(writer: Writer, op: Op) -> Tensor:
    """An index that is out of range gives no hot place, where `F.one_hot` would raise."""
    ids = writer.turned(op.inputs[0], in_place(writer.rank(op.inputs[0])))
    depth, on, off = (writer.numbers(edge)[0] for edge in op.inputs[1:])
    var = writer.emit("$0.unsqueeze(-1) == torch.arange($1, device=$0.device)", ids, depth)
    if (on, off) == (1, 0):
        var = writer.emit(f"$0.{writer.method(op[0])}()", var)
    else:
        var = writer.emit("torch.where($0, $1, $2)", var, on, off)
    axis, rank = op.attributes.get("axis", -1) % writer.rank(op[0]), writer.rank(op[0])
    return Tensor(var, (*(each for each in range(rank) if each != axis), axis))


def _reverse(writer: Writer, op: Op) -> Tensor:
    var, order = writer.tensor(op.inputs[0])
    axes = sorted(order.index(axis % len(order)) for axis in writer.constant(op.inputs[1]))
    return Tensor(writer.emit(f"$0.flip({axes_text(axes)})", var) if axes else var, order)


def _roll(writer: Writer, op: Op) -> Tensor:
    var, order = writer.tensor(op.inputs[0])
    axes = tuple(order.index(axis % len(order)) for axis in writer.numbers(op.inputs[2]))
    writer.constant(op.inputs[1])
    shifts = Setting("shifts", tuple(writer.numbers(op.inputs[1])))
    return Tensor(writer.emit(f"$0.roll($1, {axes})", var, shifts), order)


def _band(writer: Writer, op: Op) -> Tensor:
    order, (lower, upper) = in_place(writer.rank(op[0])), map(writer.constant, op.inputs[1:])
    calls = f".triu({-lower})" * (lower >= 0) + f".tril({upper})" * (upper >= 0)
    return Tensor(writer.emit(f"$0{calls}", writer.turned(op.inputs[0], order)), order)


def _diagonal(writer: Writer, op: Op) -> Tensor:
    """Makes the main diagonal of a square matrix, as `tf.eye` does, or takes one."""
    is_taken = "Part" in op.type
    usual = [0, 0] if is_taken else [0, -1, -1, 0]
    if [writer.scalar(edge) for edge in op.inputs[1:]] not in ([], usual):
        raise Inexpressible("other than the main one")
    x = writer.turned(op.inputs[0], in_place(writer.rank(op.inputs[0])))
    var = writer.emit("$0.diagonal(0, -2, -1)" if is_taken else "$0.diag_embed()", x)
    return Tensor(var, in_place(writer.rank(op[0])))


def _branch(writer: Writer, op: Op) -> Any:
    predicate, if_true, if_false = op.inputs
    if not isinstance(choice := writer.scalar(predicate), Size | None):
        chosen = if_true if choice else if_false
        return writer.held[chosen] if chosen in writer.held else writer.tensor(chosen)
    if not all(map(writer.trials.reached, op.inputs)):
        raise Inexpressible("that depends on the data")
    order = writer.tensor(if_true).order
    operands = (writer.turned(if_true, order), choice or writer.tensor(predicate).var)
    return Tensor(writer.emit("$0 if $1 else $2", *operands, writer.turned(if_false, order)), order)


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    **dict.fromkeys(("Concat", "ConcatV2"), _concat),
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(("Gather", "GatherV2", "ResourceGather"), _gather),
    **{f"MatrixDiag{part}{v}": _diagonal for part in ("", "Part") for v in ("", "V2", "V3")},
    "GatherNd": _gather_points,
    "Pack": _pack,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Tile": _tile,
    "BroadcastTo": _broadcast,
    "Fill": lambda writer, op: _filled(writer, op, writer.numbers(op.inputs[0]), op.inputs[1]),
    "Range": _range,
    "OneHot": _one_hot,
    "ReverseV2": _reverse,
    "Roll": _roll,
    "MatrixBandPart": _band,
    "Cond": _branch,
}

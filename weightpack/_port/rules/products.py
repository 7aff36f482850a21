"""Dense layers, embeddings, matrix products and attention."""

import math
import re
from collections.abc import Callable
from typing import Any

from weightpack._graph.ops import Edge, Op
from weightpack._port.steps import Module, Setting, Var, placeholders
from weightpack._port.writer import Inexpressible, Order, Part, Tensor, Writer, in_place, moved

_HEADS_FIRST = (0, 2, 1, 3)
_EQUATION = re.compile(r"[a-zA-Z.,]+->[a-zA-Z.]*")


def _linear(
    writer: Writer, inputs: int, outputs: int, kernel: Part, bias: Part | None
) -> Module | None:
    settings = [
        Setting("in_features", inputs),
        Setting("out_features", outputs),
        Setting("bias", bias is not None, True),
    ]
    return writer.layer("nn.Linear", "fc", settings, {"weight": kernel, "bias": bias})


def _dense(writer: Writer, op: Op) -> Tensor:
    x, kernel, bias = op.named["x"], op.named["kernel"], op.named.get("bias")
    order, turn = (
        moved(writer.tensor(x).order, -1, -1),
        (0, 1) if op.attributes["transpose_b"] else (1, 0),
    )
    outputs, inputs = (writer.fixed(kernel, axis) for axis in turn)
    var = writer.turned(x, order)
    if module := _linear(writer, inputs, outputs, Part(kernel, turn), bias and Part(bias)):
        return Tensor(writer.emit("$m($0)", var, module=module), order)
    parts = [writer.turned(kernel, turn), *([writer.tensor(bias).var] if bias else [])]
    return Tensor(writer.emit(f"F.linear($0, $1{', $2' * bool(bias)})", var, *parts), order)


def _einsum_dense(writer: Writer, op: Op) -> Tensor:
    """One that contracts the last axes with the kernel's first is a dense layer of them all."""
    x, kernel, bias = op.named["x"], op.named["kernel"], op.named.get("bias")
    given, _, result = op.attributes["equation"].replace(" ", "").partition("->")
    (own, kernels), shape = given.split(","), writer.trials.sizes(kernel)[0]
    count = sum(letter in own for letter in kernels)
    made, first = shape[count:], writer.rank(x) - count
    is_dense = count and made and own.endswith(kernels[:count]) and "." not in kernels
    is_dense = is_dense and result == own[:-count] + kernels[count:]
    if is_dense and (bias is None or math.prod(writer.trials.sizes(bias)[0]) == math.prod(made)):
        inputs, outputs = math.prod(shape[:count]), math.prod(made)
        parts = Part(kernel, (1, 0), (inputs, outputs)), bias and Part(bias, shape=(outputs,))
        if module := _linear(writer, inputs, outputs, *parts):
            var = writer.turned(x, in_place(writer.rank(x)))
            var = writer.emit(f"$0.flatten({first})", var) if count > 1 else var
            var = writer.emit("$m($0)", var, module=module)
            if len(made) > 1:
                var = writer.emit(
                    "$0.unflatten(-1, ($1, -1))" if len(made) == 2 else "$0.unflatten(-1, $1)",
                    var,
                    Setting("heads", made[0]) if len(made) == 2 else Setting("shape", made),
                )
            return Tensor(var, in_place(writer.rank(op[0])))
    y = _einsum(writer, op, [x, kernel])
    if bias is None:
        return y
    return Tensor(writer.emit("$0 + $1", y.var, writer.operand(bias, y.order)), y.order)


def _einsum(writer: Writer, op: Op, edges: list[Edge] | None = None) -> Tensor:
    equation = op.attributes["equation"].replace(" ", "")
    if not _EQUATION.fullmatch(equation):
        raise Inexpressible("with such an equation")
    given = [writer.turned(edge, in_place(writer.rank(edge))) for edge in edges or op.inputs]
    places = placeholders(len(given))
    var = writer.emit(f'torch.einsum("{equation}", {places})', *given)
    return Tensor(var, in_place(writer.rank(op[0])))


def _matmul(writer: Writer, op: Op) -> Tensor:
    def order_of(edge: Edge, *flags: str) -> Order:
        order = in_place(writer.rank(edge))
        return moved(order, -1, -2) if any(map(op.attributes.get, flags)) else order

    a, b = op.inputs
    left, right = order_of(a, "transpose_a", "adj_x"), order_of(b, "transpose_b", "adj_y")
    var = writer.emit("$0 @ $1", writer.turned(a, left), writer.turned(b, right))
    return Tensor(var, in_place(writer.rank(op[0])))


def _embedding(writer: Writer, op: Op) -> Tensor:
    (ids, order), table = writer.tensor(op.named["ids"]), op.named["embeddings"]
    rows, width = writer.trials.sizes(table)[0]
    is_dealt = op.attributes.get("partition_strategy") == "mod"
    part = Part(table, partitions=op.attributes["partitions"] if is_dealt else None)
    settings = [Setting("count", rows), Setting("features", width)]
    if module := writer.layer("nn.Embedding", "embedding", settings, {"weight": part}):
        return Tensor(writer.emit("$m($0)", ids, module=module), (*order, len(order)))
    if is_dealt:
        raise Inexpressible("whose partitions have other uses")
    var = writer.emit("F.embedding($0, $1)", ids, writer.turned(table, (0, 1)))
    return Tensor(var, (*order, len(order)))


def _attention(writer: Writer, op: Op) -> list[Tensor]:
    """A masked logit is very low but finite, so a query with no key attends to all alike."""
    facts, mask = op.attributes, op.named.get("mask")
    heads = [writer.turned(op.named[role], _HEADS_FIRST) for role in ("query", "key", "value")]
    for var, role in zip(heads, ("query", "key", "value"), strict=True):
        var.hint = role
    scale, rate, is_causal = facts["scale"], facts.get("dropout", 0), facts.get("is_causal")
    is_usual = math.isclose(scale, writer.fixed(op.named["query"], -1) ** -0.5)
    if not mask and not writer.uses[op[1]]:
        keywords = {
            "is_causal=True": is_causal,
            "scale=$3": not is_usual,
            "dropout_p=$4 * self.training": rate,
        }
        more = "".join(f", {text}" for text, applies in keywords.items() if applies)
        template = f"F.scaled_dot_product_attention($0, $1, $2{more})"
        settings = (
            Setting("scale", scale if not is_usual else None),
            Setting("attention_dropout", rate),
        )
        return [Tensor(writer.emit(template, *heads, *settings), _HEADS_FIRST)]
    logits = writer.emit("$0 @ $1.mT * $2", *heads[:2], Setting("scale", scale), hint="logits")
    allowed: Var | None = mask and writer.emit("$0.unsqueeze(1)", writer.turned(mask, (0, 1, 2)))
    if is_causal:
        earlier = writer.emit("torch.ones_like($0, dtype=torch.bool).tril()", logits, hint="causal")
        allowed = writer.emit("$0 & $1", allowed, earlier, hint="mask") if allowed else earlier
    if allowed:
        logits = writer.emit("$0.masked_fill(~$1, -1e9)", logits, allowed, hint="logits")
    scores = dropped = writer.emit("$0.softmax(-1)", logits, hint="scores")
    if rate:
        dropped = writer.emit(
            "F.dropout($0, $1, self.training)", scores, Setting("attention_dropout", rate)
        )
    context = writer.emit("$0 @ $1", dropped, heads[2])
    return [Tensor(context, _HEADS_FIRST), Tensor(scores, in_place(4))]


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Dense": _dense,
    "EinsumDense": _einsum_dense,
    "Einsum": _einsum,
    "Embedding": _embedding,
    "Attention": _attention,
}

"""Ops that work element by element, reductions, and activations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from weightpack._graph.ops import Edge, Op
from weightpack._port.steps import DROPOUT, Module, Setting, Var, path_in
from weightpack._port.writer import (
    Inexpressible,
    Order,
    Tensor,
    Writer,
    axes_text,
    channels_first,
    in_place,
    without,
)

_METHODS = """Abs Sign Square Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Sinh Cosh Asin Acos Atan
Asinh Acosh Atanh Floor Ceil Round Reciprocal IsNan IsInf IsFinite Erf Erfc"""
_OPERATORS = {
    "Add": "+", "AddV2": "+", "Sub": "-", "Mul": "*", "RealDiv": "/", "FloorDiv": "//",
    "FloorMod": "%", "Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">=",
    "Equal": "==", "NotEqual": "!=", "LogicalAnd": "&", "LogicalOr": "|",
}  # fmt: skip
_FORMULAS = {
    **{name: f"$0.{name.lower()}()" for name in _METHODS.split()},
    **{name: f"$0 {operator} $1" for name, operator in _OPERATORS.items()},
    "Neg": "-$0",
    "Inv": "$0.reciprocal()",
    "Rint": "$0.round()",
    "LogicalNot": "~$0",
    "ZerosLike": "torch.zeros_like($0)",
    "OnesLike": "torch.ones_like($0)",
    "Pow": "torch.pow($0, $1)",
    "Mod": "torch.fmod($0, $1)",
    "TruncateMod": "torch.fmod($0, $1)",
    "Atan2": "torch.atan2($0, $1)",
    "SquaredDifference": "($0 - $1).square()",
    "DivNoNan": "torch.where($1 == 0, 0.0, $0 / $1)",
    "MulNoNan": "torch.where($1 == 0, 0.0, $0 * $1)",
    "ClipByValue": "$0.clamp($1, $2)",
    "SelectV2": "torch.where($0, $1, $2)",
}
ACTIVATIONS = {
    **{
        name: f"F.{name}($0)"
        for name in ("relu", "relu6", "elu", "selu", "softplus", "softsign", "silu", "mish", "gelu")
    },
    "linear": "$0",
    "sigmoid": "torch.sigmoid($0)",
    "tanh": "torch.tanh($0)",
    "gelu_tanh": 'F.gelu($0, approximate="tanh")',
    "hard_sigmoid": "F.hardsigmoid($0)",
    "hard_sigmoid_keras2": "(0.2 * $0 + 0.5).clamp(0, 1)",
    "hard_silu": "F.hardswish($0)",
    "exponential": "$0.exp()",
    "leaky_relu": "F.leaky_relu($0, $1)",
}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin"}
_AXIS_BY_AXIS = {"Prod": "prod", "All": "all", "Any": "any"}


def leading_order(writer: Writer, edges: Sequence[Edge], rank: int) -> Order:
    """The order in which the fewest of the largest operands must be turned."""
    held = [e for e in edges if isinstance(writer.held.get(e), Tensor) and writer.rank(e) == rank]
    long = {edge: sum(size != 1 for size in writer.shape(edge)) for edge in held}
    largest = [edge for edge in held if long[edge] == max(long.values())]
    orders = [writer.tensor(edge).order for edge in sorted(largest, key=writer.place)]
    return max(
        orders,
        key=lambda order: sum(writer.is_turned(edge, order) for edge in largest),
        default=in_place(rank),
    )


def _operands(writer: Writer, op: Op) -> tuple[list[Any], Order]:
    rank = writer.rank(op[0])
    order = leading_order(writer, op.inputs, rank)
    operands = [writer.operand(edge, order) for edge in op.inputs]
    if not any(isinstance(each, Var) for each in operands):
        operands[0] = writer.tensor(op.inputs[0]).var
    return operands, order


def _result(writer: Writer, op: Op, template: str, operands: Sequence[Any], order: Order) -> Tensor:
    hint = "mask" if writer.trials.dtype(op[0]).kind == "b" else ""
    var = writer.emit(template, *operands, hint=hint)
    tensors = [edge for edge in op.inputs if isinstance(writer.held.get(edge), Tensor)]
    if order and all(writer.rank(e) < len(order) for e in tensors) and writer.shape(op[0])[0] == 1:
        var = writer.emit(
            "$0.reshape($1)", var, tuple(-1 if n is None else n for n in writer.shape(op[0]))
        )
    return Tensor(var, order)


def _formula(writer: Writer, op: Op) -> Tensor:
    return _result(writer, op, _FORMULAS[op.type], *_operands(writer, op))


def _extreme(bound: str, writer: Writer, op: Op) -> Tensor:
    operands, order = _operands(writer, op)
    operands.sort(key=lambda each: not isinstance(each, Var))
    is_tensor = isinstance(operands[1], Var)
    template = f"torch.{op.type.lower()}($0, $1)" if is_tensor else f"$0.clamp({bound}=$1)"
    return _result(writer, op, template, operands, order)


def _divide(writer: Writer, op: Op) -> Tensor:
    is_whole = writer.trials.dtype(op[0]).kind in "iu"
    template = 'torch.div($0, $1, rounding_mode="trunc")' if is_whole else "$0 / $1"
    return _result(writer, op, template, *_operands(writer, op))


def _add_all(writer: Writer, op: Op) -> Tensor:
    template = " + ".join(f"${n}" for n in range(len(op.inputs)))
    return _result(writer, op, template, *_operands(writer, op))


def _select(writer: Writer, op: Op) -> Tensor:
    """The first version takes a vector of conditions as one for each row."""
    condition, rank = op.inputs[0], writer.rank(op[0])
    order = leading_order(writer, op.inputs, rank)
    shape = (*writer.shape(condition), *(1,) * rank)[:rank]
    operands = [writer.operand(edge, order) for edge in op.inputs[1:]]
    mask = writer.operand(condition, order, shape)
    return Tensor(writer.emit(_FORMULAS["SelectV2"], mask, *operands), order)


def _bias_add(writer: Writer, op: Op) -> Tensor:
    (var, order), bias = writer.tensor(op.inputs[0]), op.inputs[1]
    trailing = (len(order) - 2) * str(op.attributes.get("data_format")).startswith("NC")
    shape = (*writer.shape(bias), *(1,) * trailing)
    return Tensor(
        writer.emit("$0 + $1", var, writer.operand(bias, order, shape), follows=True), order
    )


def _cast(writer: Writer, op: Op) -> Tensor:
    """Whole numbers are all int64, and floats have the model's one precision."""
    x, (old, new) = writer.tensor(op.inputs[0]), map(writer.trials.dtype, (op.inputs[0], op[0]))
    methods = [{"b": "bool", "i": "long", "u": "long"}.get(each.kind) for each in (old, new)]
    if new.kind == "c" or (new.kind in "iu" and new.itemsize < 4 and methods[0] == "long"):
        raise Inexpressible(f"to {new}")
    if methods[0] == methods[1]:
        return x
    return Tensor(writer.emit(f"$0.{methods[1] or writer.float_method}()", x.var), x.order)


def _activation(writer: Writer, op: Op) -> Tensor:
    x, function = writer.tensor(op.inputs[0]), op.attributes["function"]
    if function == "linear":
        return x
    slope = Setting("slope", float(f"{op.attributes.get('slope', 0.2):.7g}"))
    operands = (x.var, slope) if function == "leaky_relu" else (x.var,)
    return Tensor(writer.emit(ACTIVATIONS[function], *operands, follows=True), x.order)


def _softmax(method: str, writer: Writer, op: Op) -> Tensor:
    (var, order), axis = writer.tensor(op.inputs[0]), op.attributes.get("axis", -1)
    axes = [
        order.index(each % len(order)) for each in (axis if isinstance(axis, tuple) else [axis])
    ]
    if len(axes) > 1:
        shifted = f"$0 - $0.logsumexp({axes_text(axes)}, keepdim=True)"
        template = f"({shifted}).exp()" if method == "softmax" else shifted
    else:
        template = f"$0.{method}({-1 if axes[0] == len(order) - 1 else axes[0]})"
    return Tensor(writer.emit(template, var, follows=True), order)


def _dropout(writer: Writer, op: Op) -> Tensor:
    (var, order), rate = writer.tensor(op.inputs[0]), op.attributes["rate"]
    noise, constructor, template = op.attributes.get("noise_shape") or (), "nn.Dropout", "$m($0)"
    if rate == 0:
        return Tensor(var, order)
    shared = [n - len(noise) + len(order) for n, size in enumerate(noise) if size == 1]
    if len(order) > 2 and sorted(shared) == sorted(order[2:]):
        constructor = f"nn.Dropout{len(shared)}d"
    elif shared:
        index = ", ".join(":1" if axis in shared else ":" for axis in order)
        template = f"$0 * $m(torch.ones_like($0[{index}]))"
    settings = [Setting("dropout", DROPOUT if rate is None else round(rate, 6))]
    module = Module(constructor, "dropout", path_in(op.layer), settings)
    return Tensor(writer.emit(template, var, module=module, follows=True), order)


def _axes(writer: Writer, op: Op) -> list[int]:
    rank = writer.rank(op.inputs[0])
    writer.constant(op.inputs[1])
    return sorted({axis % max(rank, 1) for axis in writer.numbers(op.inputs[1])})


def _reduction(writer: Writer, op: Op) -> Tensor:
    (var, order), axes = writer.tensor(op.inputs[0]), _axes(writer, op)
    keeps = op.attributes.get("keep_dims")
    if not axes or not order:
        return Tensor(var, order)
    if op.type == "Mean" and writer.trials.dtype(op[0]).kind in "iu":
        raise Inexpressible("of whole numbers")
    positions, keyword = sorted(map(order.index, axes)), ", keepdim=True" * bool(keeps)
    if op.type in _REDUCTIONS:
        calls = f".{_REDUCTIONS[op.type]}({axes_text(positions)}{keyword})"
    else:
        calls = "".join(f".{_AXIS_BY_AXIS[op.type]}({n}{keyword})" for n in reversed(positions))
    return Tensor(writer.emit(f"$0{calls}", var), order if keeps else without(order, axes))


def _position(writer: Writer, op: Op) -> Tensor:
    (var, order), axes = writer.tensor(op.inputs[0]), _axes(writer, op)
    var = writer.emit(f"$0.{op.type.lower()}({order.index(axes[0])})", var)
    return Tensor(var, without(order, axes))


def _running_sum(writer: Writer, op: Op) -> Tensor:
    (var, order), axes = writer.tensor(op.inputs[0]), _axes(writer, op)
    at, is_exclusive = order.index(axes[0]), op.attributes.get("exclusive")
    flip = f".flip({at})" * bool(op.attributes.get("reverse"))
    return Tensor(
        writer.emit(f"$0{flip}.cumsum({at}){flip}" + " - $0" * bool(is_exclusive), var), order
    )


def _top(writer: Writer, op: Op) -> list[Tensor]:
    var, order = writer.tensor(op.inputs[0])
    template = f"$0.topk($1, {order.index(len(order) - 1)})"
    made = writer.step(template, var, Setting("k", writer.constant(op.inputs[1])), count=2)
    return [Tensor(each, order) for each in made]


def _local_response(writer: Writer, op: Op) -> Tensor:
    facts, order = (
        {"depth_radius": 5, "bias": 1, "alpha": 1, "beta": 0.5} | op.attributes,
        channels_first(4),
    )
    size = 2 * facts["depth_radius"] + 1
    numbers = {
        "size": size,
        "alpha": facts["alpha"] * size,
        "beta": facts["beta"],
        "k": facts["bias"],
    }
    settings = (
        Setting(key, n if key == "size" else float(f"{n:.7g}")) for key, n in numbers.items()
    )
    template = "F.local_response_norm($0, $1, alpha=$2, beta=$3, k=$4)"
    return Tensor(writer.emit(template, writer.turned(op.inputs[0], order), *settings), order)


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    **dict.fromkeys(_FORMULAS, _formula),
    **dict.fromkeys((*_REDUCTIONS, *_AXIS_BY_AXIS), _reduction),
    "Maximum": partial(_extreme, "min"),
    "Minimum": partial(_extreme, "max"),
    "Div": _divide,
    "AddN": _add_all,
    "Select": _select,
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "Activation": _activation,
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Dropout": _dropout,
    "ArgMax": _position,
    "ArgMin": _position,
    "Cumsum": _running_sum,
    "TopKV2": _top,
    "LRN": _local_response,
}

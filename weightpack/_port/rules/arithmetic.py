"""Ops that work element by element, reductions, and activations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from weightpack._graph.ops import Edge, Op
from weightpack._port.steps import DROPOUT, Module, Setting, Var, path_in
from weightpack._port.writer import (
    Inexpressible,
    Order,
    Size,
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
    "Xdivy": "torch.where($0 == 0, 0.0, $0 / $1)",
    "Xlogy": "torch.xlogy($0, $1)",
    "Xlog1py": "torch.special.xlog1py($0, $1)",
    "BitwiseAnd": "$0 & $1",
    "BitwiseOr": "$0 | $1",
    "BitwiseXor": "torch.bitwise_xor($0, $1)",
}
_TENSORS_ONLY = {
    **dict.fromkeys(("Mod", "TruncateMod", "ClipByValue", "SelectV2", "Xdivy"), (0,)),
    **dict.fromkeys(("DivNoNan", "MulNoNan"), (1,)),
    "Atan2": (0, 1),
}
"""The operands for which PyTorch takes no Python number."""
_OVERFLOWING = frozenset(("Add", "AddV2", "AddN", "Sub", "Mul", "Neg", "Square", "Pow"))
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
    is_full = {edge: writer.rank(edge) == rank for edge in op.inputs}
    as_tensors = {op.inputs[n] for n in _TENSORS_ONLY.get(op.type, ())}
    if not any(is_full[e] and isinstance(writer.held.get(e), Tensor) for e in op.inputs):
        # An operand sheds its leading axes of length 1, so one must keep the result's rank.
        has_tensor = any(isinstance(writer.held.get(edge), Tensor) for edge in op.inputs)
        if rank or not has_tensor:
            full = [edge for edge in op.inputs if is_full[edge]]
            as_tensors.add(min(full, key=lambda edge: writer.scalar(edge) is not None))
    if op.type == "ClipByValue" and any(writer.scalar(edge) is None for edge in op.inputs[1:]):
        as_tensors.update(op.inputs)

    def operand(edge: Edge) -> Any:
        if edge in as_tensors and is_full[edge]:
            return writer.turned(edge, order)
        if edge in as_tensors and writer.scalar(edge) is not None:
            return writer.tensor(edge).var
        return writer.operand(edge, order)

    return list(map(operand, op.inputs)), order


def _result(writer: Writer, op: Op, template: str, operands: Sequence[Any], order: Order) -> Tensor:
    dtype = writer.trials.dtype(op[0])
    if dtype.kind in "iu" and dtype.itemsize < 4 and op.type in _OVERFLOWING:
        raise Inexpressible(f"of {dtype}, which wraps around")
    return Tensor(writer.emit(template, *operands, hint="mask" * (dtype.kind == "b")), order)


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
    is_number = writer.scalar(condition) is not None
    mask = writer.tensor(condition).var if is_number else writer.operand(condition, order, shape)
    return Tensor(writer.emit(_FORMULAS["SelectV2"], mask, *operands), order)


def _bias_add(writer: Writer, op: Op) -> Tensor:
    (var, order), bias = writer.tensor(op.inputs[0]), op.inputs[1]
    trailing = (len(order) - 2) * str(op.attributes.get("data_format")).startswith("NC")
    shape = (*writer.shape(bias), *(1,) * trailing)
    return Tensor(
        writer.emit("$0 + $1", var, writer.operand(bias, order, shape), follows=True), order
    )


def _cast(writer: Writer, op: Op) -> Tensor:
    x, edges = writer.tensor(op.inputs[0]), (op.inputs[0], op[0])
    (old, new), (before, after) = map(writer.trials.dtype, edges), map(writer.method, edges)
    if new.kind == "c" or (before == after == "long" and new.itemsize < 4):
        raise Inexpressible(f"to {new}")
    if before == after and "float64" not in (old.name, new.name):  # an input may be of either
        return x
    return Tensor(writer.emit(f"$0.{after}()", x.var), x.order)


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
    shared = [axis for axis in shared if writer.trials.sizes(op[0])[0][axis] != 1]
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


def _running(writer: Writer, op: Op) -> Tensor:
    (var, order), axes = writer.tensor(op.inputs[0]), _axes(writer, op)
    at = order.index(axes[0])
    flip = f".flip({at})" if op.attributes.get("reverse") else ""
    template = f"$0{flip}.{op.type.lower()}({at}){flip}"
    if op.attributes.get("exclusive"):
        if op.type == "Cumprod":
            raise Inexpressible("that is exclusive")
        template += " - $0"
    return Tensor(writer.emit(template, var), order)


def _top(writer: Writer, op: Op) -> list[Tensor]:
    """Unlike `topk`, a stable sort puts the first of equal values first, as TensorFlow does."""
    (var, order), (count,) = writer.tensor(op.inputs[0]), writer.numbers(op.inputs[1])
    at, k = order.index(len(order) - 1), count if isinstance(count, Size) else Setting("k", count)
    ranked = writer.emit(f"$0.sort(dim={at}, descending=True, stable=True)", var, hint="ranked")
    templates = (f"$0.{part}.narrow({at}, 0, $1)" for part in ("values", "indices"))
    return [Tensor(writer.emit(template, ranked, k), order) for template in templates]


def _local_response(writer: Writer, op: Op) -> Tensor:
    facts = {"depth_radius": 5, "bias": 1, "alpha": 1, "beta": 0.5} | op.attributes
    order, size = channels_first(4), 2 * facts["depth_radius"] + 1
    numbers = {"alpha": facts["alpha"] * size, "beta": facts["beta"], "k": facts["bias"]}
    settings = [Setting(name, float(f"{number:.7g}")) for name, number in numbers.items()]
    template = "F.local_response_norm($0, $1, alpha=$2, beta=$3, k=$4)"
    x = writer.turned(op.inputs[0], order)
    return Tensor(writer.emit(template, x, Setting("size", size), *settings), order)


def _half_square_sum(writer: Writer, op: Op) -> Tensor:
    return Tensor(writer.emit("$0.square().sum() / 2", writer.tensor(op.inputs[0]).var), ())


def _cross_entropy(writer: Writer, op: Op) -> Tensor:
    if writer.uses[op[1]]:
        raise Inexpressible("whose gradient is used")
    given = (writer.turned(edge, in_place(writer.rank(edge))) for edge in op.inputs)
    labels = "$1.long()" if op.type.startswith("Sparse") else "$1"
    template = f'F.cross_entropy($0, {labels}, reduction="none")'
    return Tensor(writer.emit(template, *given, hint="loss"), (0,))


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
    "Cumsum": _running,
    "Cumprod": _running,
    "L2Loss": _half_square_sum,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "TopKV2": _top,
    "LRN": _local_response,
}

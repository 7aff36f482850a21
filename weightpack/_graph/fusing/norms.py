"""Batch norm and layer norm, fused or spelt out as (x - mean) / sqrt(variance + epsilon)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightpack._graph.evaluating.arithmetic import ELEMENTWISE
from weightpack._graph.fusing.algebra import (
    ADDS,
    Product,
    as_weight,
    either_order,
    product,
    scalar_of,
    terms,
    values_at,
)
from weightpack._graph.ops import Edge, Op, Replacement, compound, value_of

_IN_STATISTICS = {*ELEMENTWISE, "Mean", "Squeeze"} - {"Dropout"}
_DEEPEST_MEAN, _HIGHEST_RANK = 4, 8
_NORMS = ("BatchNorm", "LayerNorm")


class _Scaled(NamedTuple):
    """value * gamma / sqrt(variance + epsilon)"""

    value: Edge
    gamma: Edge | None
    variance: Edge
    epsilon: float


def _batch_norm(op: Op, inputs: Mapping[str, Edge | None], axis: int | None, epsilon: float) -> Op:
    norm = compound("BatchNorm", op.name, inputs, axis=axis, epsilon=epsilon)
    if momentum := norm.named["moving_mean"].op.attributes.get("momentum"):
        norm.attributes["momentum"] = momentum
    return norm


def _fused(op: Op) -> Replacement:
    x, gamma, beta, mean, variance = op.inputs
    parts = {"x": x, "gamma": _unless_all(gamma, 1), "beta": _unless_all(beta, 0)}
    statistics: dict[str, Edge] | None = {"moving_mean": mean, "moving_variance": variance}
    if op.attributes.get("is_training", True):
        statistics = _statistics_beside(gamma, beta)
    if statistics is None:
        return None
    axis = 1 if op.attributes.get("data_format", "NHWC").startswith("NC") else -1
    epsilon = op.attributes.get("epsilon", 1e-4)
    norm = _batch_norm(op, parts | statistics, axis, epsilon)
    return [norm[0], *statistics.values()]


def _global(op: Op) -> Op:
    """The batch norm of TensorFlow's first year."""
    x, mean, variance, beta, gamma = op.inputs
    parts = {"gamma": gamma if op.attributes["scale_after_normalization"] else None, "beta": beta}
    inputs = {"x": x, **parts, "moving_mean": mean, "moving_variance": variance}
    epsilon = op.attributes["variance_epsilon"]
    return _batch_norm(op, inputs, -1, epsilon)


def _unless_all(edge: Edge, neutral: float) -> Edge | None:
    value = value_of(edge)
    return None if value is not None and (value == neutral).all() else edge


def _statistics_beside(*parts: Edge | None) -> dict[str, Edge] | None:
    """The moving statistics of a norm that is wired to those of the batch, for training."""
    weights = (as_weight(part) for part in parts if part)
    return next(
        filter(None, (w.weight.op.attributes.get("statistics") for w in weights if w)), None
    )


def _scaled(term: Product, sign: float = 1.0, known: Edge | None = None) -> _Scaled | None:
    """`known` is the variance. With it, the value may be a weight too, and comes first."""
    roots = [e for e in term.factors if e.op.type == "Rsqrt"]
    roots += [e for e in term.divisors if e.op.type == "Sqrt"]
    rest = [edge for edge in term.factors if edge not in roots]
    if term.coefficient != sign or len(roots) != 1 or set(term.divisors) - set(roots):
        return None
    total = roots[0].op.inputs[0].op
    if total.type not in ADDS or len(rest) not in (1, 2):
        return None
    rest = rest if known else sorted(rest, key=lambda edge: as_weight(edge) is not None)
    for variance, epsilon in either_order(total.inputs):
        if (number := scalar_of(epsilon)) is not None and known in (None, variance):
            return _Scaled(rest[0], rest[1] if rest[1:] else None, variance, number)
    return None


def _centered_first(op: Op) -> Replacement:
    """(x - mean) * gamma / sqrt(variance + epsilon), or an RMS norm."""
    found = _scaled(product(op[0]))
    if found is None or (found.gamma and not as_weight(found.gamma)):
        return None
    is_centered = found.value.op.type == "Sub" and found.value.op.inputs[1].op.type != "Const"
    if is_centered and (
        norm := _norm(op, found.value.op.inputs[0], found.value.op.inputs[1], found, None)
    ):
        return norm
    is_rms = not as_weight(found.variance) and _keeps_axes(
        found.value, found.variance, _mean_square
    )
    return _layer_norm(op, found.value, found, None, rms=True) if is_rms else None


def _centered_last(op: Op) -> Replacement:
    """x * scale + (beta - mean * scale), as `tf.nn.batch_normalization` has it."""
    if not any(edge.op.type == "Mul" for edge in op.inputs):
        return None
    first, *rest = terms(op[0])
    if (found := _scaled(first)) is None or len(rest) not in (1, 2):
        return None
    shifts = [(each, _scaled(each, -1.0, found.variance)) for each in rest]
    betas = [term for term, shift in shifts if shift is None]
    shift = next((shift for _, shift in shifts if shift), None)
    if shift is None or len(betas) != len(rest) - 1 or shift.gamma != found.gamma:
        return None
    is_plain = betas and (betas[0].coefficient, len(betas[0].factors), betas[0].divisors) == (
        1,
        1,
        [],
    )
    beta = betas[0].factors[0] if is_plain else None
    if (betas and beta is None) or not all(as_weight(e) for e in (beta, found.gamma) if e):
        return None
    return _norm(op, found.value, shift.value, found, beta)


def _norm(op: Op, x: Edge, mean: Edge, found: _Scaled, beta: Edge | None) -> Op | None:
    statistics = {"moving_mean": mean, "moving_variance": found.variance}
    if not (as_weight(mean) and as_weight(found.variance)):
        kept = {_keeps_axes(x, mean, np.mean), _keeps_axes(x, found.variance, np.var)}
        if None in kept or set(_axes(mean)) != set(_axes(found.variance)):
            return None
        if 0 not in _axes(mean) or not (moving := _statistics_beside(found.gamma, beta)):
            return _layer_norm(op, x, found, beta) if kept == {True} else None
        statistics = moving
    parts = {"gamma": found.gamma, "beta": beta, **statistics}
    weights = {role: weight for role, edge in parts.items() if edge and (weight := as_weight(edge))}
    axes = {_channel_axis(weight.shape) for weight in weights.values()}
    if (
        len(axes) != 1
        or None in axes
        or any(len(w.weight.op.attributes["shape"]) != 1 for w in weights.values())
    ):
        return None
    inputs = {"x": x} | {role: each.weight for role, each in weights.items()}
    return _batch_norm(op, inputs, axes.pop(), found.epsilon)


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    long = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
    return None if len(long) > 1 else long[0] if long else -1


def _layer_norm(op: Op, x: Edge, found: _Scaled, beta: Edge | None, rms: bool = False) -> Op | None:
    norm = compound(
        "LayerNorm", op.name, {"x": x}, axes=_axes(found.variance), epsilon=found.epsilon
    )
    norm.attributes |= {"rms": True} if rms else {}
    for role, edge in (("gamma", found.gamma), ("beta", beta)):
        if edge and (norm := _with_part(norm, role, edge)) is None:  # type: ignore[assignment]
            return None
    return norm


def _axes(statistic: Edge) -> tuple[int, ...]:
    """The axes of the nearest mean behind a statistic."""
    for _ in range(_DEEPEST_MEAN):
        if statistic.op.type == "Mean":
            return tuple(value_of(statistic.op.inputs[1]).ravel().tolist())
        statistic = statistic.op.inputs[0]
    return ()


def _keeps_axes(x: Edge, statistic: Edge, function: Callable[..., Any]) -> bool | None:
    """Whether the statistic keeps its axes, with length 1. None if it is not `function` of x."""
    axes = _axes(statistic)
    rank = max(2, max(axes) + 2 if min(axes) >= 0 else max(abs(axis) + 2 for axis in axes))
    if rank > _HIGHEST_RANK:
        return None
    sample = np.cos(np.arange(2**rank, dtype=np.float32) ** 2).reshape((2,) * rank) + 0.5
    found, wanted = (
        values_at(statistic, {x: sample}, _IN_STATISTICS),
        function(sample, axes, keepdims=True),
    )
    if (
        found is None
        or found.size != wanted.size
        or not np.allclose(found.ravel(), wanted.ravel(), 0, 1e-6)
    ):
        return None
    return bool(found.ndim == rank)


def _mean_square(x: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    return np.mean(x * x, axes, keepdims=keepdims)


def _with_part(norm: Op, role: str, edge: Edge) -> Op | None:
    """The norm with a gamma or a beta that is applied after it."""
    if (found := as_weight(edge)) is None or role in norm.roles or "beta" in norm.roles:
        return None
    own = found.weight.op.attributes["shape"]
    if norm.type == "BatchNorm":
        fits = len(own) == 1 and _channel_axis(found.shape) == norm.attributes["axis"]
        return norm.changed({role: found.weight}) if fits else None
    if "gamma" in norm.roles:
        shape = norm.attributes.get("parameter_shape", norm.named["gamma"].op.attributes["shape"])
        return norm.changed({role: found.weight}) if shape == found.shape else None
    reshaped = {} if own == found.shape else {"parameter_shape": found.shape}
    return norm.changed({role: found.weight}, **reshaped)


def _affine(op: Op) -> Replacement:
    for normalized, part in either_order(op.inputs):
        norm = (
            normalized.op if normalized.op.type in _NORMS else _by_batch_norm(op, normalized, part)
        )
        if norm and (made := _with_part(norm, "gamma" if op.type == "Mul" else "beta", part)):
            made.name = op.name
            return made
    return None


def _by_batch_norm(op: Op, normalized: Edge, part: Edge) -> Op | None:
    """Keras 2 makes a layer norm by giving a fused batch norm a channel for each of its rows."""
    if normalized.op.type != "Reshape" or not (gamma := as_weight(part)):
        return None
    fused = normalized.op.inputs[0].op
    is_by_rows = fused.attributes.get("data_format") == "NCHW" and fused.attributes.get(
        "is_training", True
    )
    if not fused.type.startswith("FusedBatchNorm") or not is_by_rows:
        return None
    rows, ones, zeros = (edge.op for edge in fused.inputs[:3])
    if rows.type != "Reshape" or {ones.type, zeros.type} - {"Fill", "Const"}:
        return None
    axes = tuple(range(-len(gamma.weight.op.attributes["shape"]), 0))
    return compound(
        "LayerNorm", op.name, {"x": rows.inputs[0]}, axes=axes, epsilon=fused.attributes["epsilon"]
    )


RULES = (
    ("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", _fused),
    ("BatchNormWithGlobalNormalization", _global),
    ("Mul RealDiv Div", _centered_first),
    ("Add AddV2", _centered_last),
    ("Mul Add AddV2", _affine),
)

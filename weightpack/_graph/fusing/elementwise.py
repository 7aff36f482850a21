"""Activations, PReLU and dropout."""

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._graph.activations import ACTIVATIONS, activate
from weightpack._graph.evaluating.arithmetic import ELEMENTWISE
from weightpack._graph.fusing.algebra import (
    DIVISIONS,
    as_weight,
    either_order,
    scalar_of,
    values_at,
)
from weightpack._graph.ops import Edge, Op, Replacement, compound, value_of

_FUNCTIONS = {
    "Relu": "relu", "Relu6": "relu6", "Sigmoid": "sigmoid", "Tanh": "tanh", "Elu": "elu",
    "Selu": "selu", "Softplus": "softplus", "Softsign": "softsign", "LeakyRelu": "leaky_relu",
}  # fmt: skip
_HALF = (0.01, 0.4, 1.3, 2.6, 3.2, 6.5, 300, 1e6)
_POINTS = np.array([*(-point for point in reversed(_HALF)), 0, *_HALF], np.float32)
_AT_POINTS = {
    name: f(_POINTS) for name, f in ACTIVATIONS.items() if name not in ("linear", "exponential")
}
_LARGEST_FORMULA, _TRIAL_SLOPE = 12, np.float32(0.37)
_POINTWISE = ELEMENTWISE.keys() - {"Dropout"}
COMPARISONS = ("Add", "AddV2", "GreaterEqual", "Less")
"""The ops in which a dropout's noise meets its rate."""
_SCALINGS = ("Mul", *DIVISIONS)


def _activation(op: Op) -> Op:
    slope = {"slope": op.attributes.get("alpha", 0.2)} if op.type == "LeakyRelu" else {}
    return compound(
        "Activation", op.name, {"x": op.inputs[0]}, function=_FUNCTIONS[op.type], **slope
    )


def _formula(op: Op) -> Replacement:
    """An activation or a PReLU in any spelling. It is told by its values at some points."""
    inner, seen = [op[0]], set()
    for edge in inner:  # which grows as we go
        if len(inner) > _LARGEST_FORMULA:
            break
        if edge.op.type in ELEMENTWISE and edge.op.type not in ("Cast", "Dropout"):
            fresh = [e for e in edge.op.inputs if e not in seen and scalar_of(e) is None]
            seen.update(fresh)
            inner += dict.fromkeys(fresh)
    bends = (
        e.op.type not in ("Mul", "Add", "AddV2", "Sub") and e.op.type in ELEMENTWISE for e in inner
    )
    if not any(bends):
        return None
    alphas = [found for edge in inner if (found := as_weight(edge)) and edge.op.type == "Weight"]
    for x in (edge for edge in inner[1:] if edge.op.type not in ("Weight", "Const")):
        if (values := values_at(op[0], {x: _POINTS}, _POINTWISE)) is not None:
            if named := _named(op, x, values):
                return named
        elif len(alphas) == 1:
            alpha = alphas[0].weight
            values = values_at(op[0], {x: _POINTS, alpha: np.array(_TRIAL_SLOPE)}, _POINTWISE)
            if _is_close(
                values, activate(_POINTS, function="leaky_relu", slope=float(_TRIAL_SLOPE))
            ):
                return compound("PRelu", op.name, {"x": x, "alpha": alpha})
    return None


def _named(op: Op, x: Edge, values: Array) -> Op | None:
    for function, expected in _AT_POINTS.items():
        if _is_close(values, expected):
            return compound("Activation", op.name, {"x": x}, function=function)
    slope = float(f"{values.flat[0] / _POINTS[0]:.6g}")
    if 0 < slope < 1 and _is_close(values, activate(_POINTS, function="leaky_relu", slope=slope)):
        return compound("Activation", op.name, {"x": x}, function="leaky_relu", slope=slope)
    return None


def _is_close(values: Array | None, expected: Array) -> bool:
    if values is None or values.shape != expected.shape or values.dtype.kind != "f":
        return False
    # A zero must be exact, or an epsilon that is added to an activation would be lost.
    zeros = (expected == 0) & np.isin(_POINTS, (_POINTS[0], 0))
    return not values[zeros].any() and bool(
        (np.abs(values - expected) <= 1e-6 + 5e-6 * np.abs(expected)).all()
    )


def _dropout(op: Op) -> Replacement:
    """A scaled input, times or selected by a mask that compares uniform noise with the rate."""
    options = either_order(op.inputs) if op.type == "Mul" else [(op.inputs[1], op.inputs[0])]
    for scaled, mask in options:
        mask = mask.op.inputs[0] if mask.op.type == "Cast" else mask
        is_keep = mask.op.type == "Floor"  # floor(keep + noise), where later it is noise >= rate
        test = mask.op.inputs[0].op if is_keep else mask.op
        if scaled.op.type not in _SCALINGS or test.type not in COMPARISONS:
            continue
        for noise, threshold in either_order(test.inputs):
            if uniform := uniform_behind(noise):
                rate = _rate(threshold, uniform, is_keep or test.type == "Less")
                x = {"x": scaled.op.inputs[0]}
                return compound("Dropout", op.name, x, rate=rate, **_noise_shape(uniform))
    return None


def _noise_shape(noise: Op) -> dict[str, tuple[int | None, ...]]:
    """Along an axis of length 1, all elements are dropped together."""
    shape = noise.inputs[0]
    sizes = list(map(scalar_of, shape.op.inputs)) if shape.op.type == "Pack" else value_of(shape)
    ones = () if sizes is None else tuple(1 if size == 1 else None for size in sizes)[1:]
    return {"noise_shape": (None, *ones)} if 1 in ones else {}  # a batch of 1 shares nothing


def _rate(threshold: Edge, noise: Op, is_kept_share: bool) -> float | None:
    """The rate in training, where a flag or a default makes it 0 for inference."""
    numbers = {scalar_of(threshold), *noise.attributes.get("thresholds", ())}
    stated = {round(1 - n if is_kept_share else n, 6) for n in numbers if n is not None}
    if len(in_training := stated - {0}) == 1:
        return in_training.pop()
    return None if in_training or None in numbers else 0.0


def uniform_behind(edge: Edge) -> Op | None:
    for _ in range(2):  # past the ops that fit it to its range
        is_fitting = edge.op.type in ("Add", "AddV2", "Mul") and edge.op.inputs
        edge = edge.op.inputs[0] if is_fitting else edge
    return edge.op if "RandomUniform" in edge.op.type else None


RULES = (
    (" ".join(_FUNCTIONS), _activation),
    ("Mul Select SelectV2", _dropout),
    ("Mul RealDiv Add AddV2 Sub Maximum Minimum ClipByValue SelectV2", _formula),
)

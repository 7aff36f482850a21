"""Normalizations, softmax among them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._graph.evaluating.arithmetic import mean
from weightpack._graph.evaluating.movement import bounded, check_indices


def softmax(x: Array, *, axis: int | tuple[int, ...] = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _log_softmax(x: Array, *, axis: int | tuple[int, ...] = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _cross_entropy(logits: Array, labels: Array) -> list[Array]:
    """The loss, and its gradient."""
    bounded(np.broadcast_shapes(logits.shape, labels.shape))
    return [-(labels * _log_softmax(logits)).sum(-1), softmax(logits) - labels]


def _sparse_cross_entropy(logits: Array, labels: Array) -> list[Array]:
    check_indices(labels, logits.shape[1])
    loss = -np.take_along_axis(_log_softmax(logits), labels[:, None], 1)[:, 0]
    return [loss, softmax(logits) - (labels[:, None] == np.arange(logits.shape[1]))]


def _along(axis: int, x: Array) -> Shape:
    """The shape in which a vector broadcasts along this axis of x."""
    return x.shape[axis], *(1,) * (x.ndim - 1 - axis % x.ndim)


def _affine(y: Array, gamma: Array | None, beta: Array | None, shape: Shape | None) -> Array:
    y = y if gamma is None else y * gamma.reshape(shape or gamma.shape)
    return y if beta is None else y + beta.reshape(shape or beta.shape)


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    centered = x - mean(x, axes, keepdims=True)
    return np.asarray(centered / np.sqrt(mean(np.square(centered), axes, keepdims=True) + epsilon))


def _batch_norm(
    x: Array,
    moving_mean: Array,
    moving_variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    momentum: float | None = None,
) -> Array:
    scale = (1 if gamma is None else gamma) / np.sqrt(moving_variance + epsilon)
    shift = (0 if beta is None else beta) - moving_mean * scale
    y = x * scale.reshape(_along(axis, x))
    return np.asarray(np.add(y, shift.reshape(_along(axis, x)), out=y))


def _fused_batch_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    moving_mean: Array,
    moving_variance: Array,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,
) -> Array:
    """One that stays in training has no moving statistics, as in an instance norm."""
    axis = 1 if data_format.startswith("NC") else x.ndim - 1
    if not is_training:
        return _batch_norm(x, moving_mean, moving_variance, gamma, beta, axis=axis, epsilon=epsilon)
    others = tuple(each for each in range(x.ndim) if each != axis)
    return _affine(_standardized(x, others, epsilon), gamma, beta, _along(axis, x))


def _layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
    rms: bool = False,
    rms_scaling: bool = False,
    parameter_shape: Shape | None = None,
) -> Array:
    if rms or rms_scaling:  # Keras's `rms_scaling` divides by the deviation, and does not center
        spread = np.square(x).mean(axes, keepdims=True) if rms else x.var(axes, keepdims=True)
        return _affine(x / np.sqrt(spread + epsilon), gamma, beta, parameter_shape)
    return _affine(_standardized(x, axes, epsilon), gamma, beta, parameter_shape)


def _group_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    groups: int,
    axis: int,
    epsilon: float,
) -> Array:
    first = np.moveaxis(x, axis, 1)
    y = _standardized(first.reshape(len(x), groups, -1), (2,), epsilon).reshape(first.shape)
    return _affine(np.moveaxis(y, 1, axis), gamma, beta, _along(axis, x))


def _local_response(
    x: Array, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Array:
    channels = np.arange(bounded(x.shape[-1:] * 2)[0])
    neighbors = (abs(channels - channels[:, None]) <= depth_radius).astype(x.dtype)
    return np.asarray(x / (bias + alpha * (np.square(x) @ neighbors)) ** beta)


ROWS: dict[str, Callable[..., Any]] = {
    "Softmax": softmax,
    "LogSoftmax": _log_softmax,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "BatchNorm": _batch_norm,
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _fused_batch_norm),
    "LayerNorm": _layer_norm,
    "GroupNorm": _group_norm,
    "LRN": _local_response,
    "PRelu": lambda x, alpha: np.where(x < 0, x * alpha, x),
}

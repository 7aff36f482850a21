"""Norms, and PReLU, which also has a parameter for each channel."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._graph.ops import Op
from weightpack._port.steps import Setting
from weightpack._port.writer import (
    Inexpressible,
    Order,
    Part,
    Tensor,
    Writer,
    axes_text,
    channels_first,
    in_place,
)

_AFFINE = {"weight": ("gamma", 1), "bias": ("beta", 0)}


def _epsilon(op: Op, default: float | None = 1e-5) -> Setting:
    return Setting("eps", float(f"{op.attributes['epsilon']:.7g}"), default)


def _normed(
    writer: Writer,
    op: Op,
    order: Order,
    constructor: str,
    settings: list[Setting],
    shape: Shape,
    others: Mapping[str, str] = {},
    constants: Mapping[str, Array] = {},
) -> Tensor | None:
    """PyTorch's norms have a gamma and a beta or neither, so one that is lacking is frozen."""
    roles = {attribute: role for attribute, (role, _) in _AFFINE.items()} | dict(others)
    parts = {a: Part(op.named[role], shape=shape) for a, role in roles.items() if role in op.named}
    own = [attribute for attribute in _AFFINE if attribute == "weight" or "RMS" not in constructor]
    if is_affine := bool(parts.keys() & _AFFINE.keys()):
        lacking = {a: np.full(shape, _AFFINE[a][1], np.float32) for a in own if a not in parts}
        constants = {**constants, **lacking}
    keyword = "elementwise_affine" if constructor in ("nn.LayerNorm", "nn.RMSNorm") else "affine"
    settings = [*settings, Setting(keyword, is_affine, "Instance" not in constructor)]
    if not (module := writer.layer(constructor, "norm", settings, parts, constants)):
        return None
    x = writer.turned(op.inputs[0], order)
    # PyTorch's group norm can crash in the backward pass if its input's memory is channels-last.
    template = "$m($0.contiguous())" if constructor == "nn.GroupNorm" else "$m($0)"
    return Tensor(writer.emit(template, x, module=module, follows=True), order)


def _or_refuse(made: Tensor | None) -> Tensor:
    if made is None:
        raise Inexpressible("whose parameters are computed or shared")
    return made


def _second(writer: Writer, op: Op, axis: int) -> Order:
    """An order with the batch first and this axis second."""
    order = writer.tensor(op.inputs[0]).order
    return order if order[:2] == (0, axis % len(order)) else channels_first(len(order), axis)


def _batch_norm(writer: Writer, op: Op) -> Tensor:
    order, momentum = _second(writer, op, op.attributes["axis"]), op.attributes.get("momentum")
    channels = writer.fixed(op[0], order[1])
    if not 2 <= len(order) <= 5:
        raise Inexpressible(f"of {len(order)} axes")
    settings = [
        Setting("channels", channels),
        _epsilon(op),
        Setting("momentum", 0.1 if momentum is None else round(1 - momentum, 6), 0.1),
    ]
    statistics = {"running_mean": "moving_mean", "running_var": "moving_variance"}
    count = {"num_batches_tracked": np.zeros((), np.int64)}
    constructor = f"nn.BatchNorm{max(len(order) - 2, 1)}d"
    return _or_refuse(
        _normed(writer, op, order, constructor, settings, (channels,), statistics, count)
    )


def _group_norm(writer: Writer, op: Op, groups: int | None = None, axis: int = -1) -> Tensor:
    order = _second(writer, op, op.attributes.get("axis", axis))
    channels, groups = writer.fixed(op[0], order[1]), groups or op.attributes["groups"]
    settings = [Setting("groups", groups), Setting("channels", channels), _epsilon(op)]
    constructor = "nn.GroupNorm"
    if groups == channels and 3 <= len(order) <= 5:
        constructor, settings = f"nn.InstanceNorm{len(order) - 2}d", settings[1:]
    return _or_refuse(_normed(writer, op, order, constructor, settings, (channels,)))


def _layer_norm(writer: Writer, op: Op) -> Tensor:
    facts, shape, (var, order) = op.attributes, writer.shape(op[0]), writer.tensor(op.inputs[0])
    rank, is_rms = len(order), facts.get("rms")
    axes = sorted({axis % rank for axis in facts["axes"]})
    parts = {role: op.named[role] for role in ("gamma", "beta") if role in op.named}
    spread = {role: facts.get("parameter_shape") or writer.shape(e) for role, e in parts.items()}
    varying = {
        tuple(n - len(own) + rank for n, size in enumerate(own) if size != 1)
        for own in spread.values()
    }
    sizes = tuple(shape[axis] or 0 for axis in axes)
    is_usual = not facts.get("rms_scaling") and not (is_rms and "beta" in parts)
    if is_usual and all(sizes) and varying <= {tuple(a for a in axes if shape[a] != 1)}:
        last = (*(axis for axis in order if axis not in axes), *axes)
        constructor, default = ("nn.RMSNorm", None) if is_rms else ("nn.LayerNorm", 1e-5)
        settings = [
            Setting("features", sizes[0] if len(sizes) == 1 else sizes),
            _epsilon(op, default),
        ]
        if made := _normed(writer, op, last, constructor, settings, sizes):
            return made
    elif is_usual and not is_rms and rank > 2:
        for axis in (axis for axis in (rank - 1, 1) if varying <= {(axis,)}):
            if axes == [each for each in range(1, rank) if each != axis]:
                return _group_norm(writer, op, shape[axis], axis)
            if axes == list(range(1, rank)):
                return _group_norm(writer, op, 1, axis)
    over = f"{axes_text(sorted(map(order.index, axes)))}, keepdim=True"
    centered = "$0" if is_rms or facts.get("rms_scaling") else f"($0 - $0.mean({over}))"
    square = f"$0.square().mean({over})" if is_rms else f"$0.var({over}, correction=0)"
    scale = writer.emit(f"torch.rsqrt({square} + $1)", var, _epsilon(op), hint="scale")
    var = writer.emit(f"{centered} * $1", var, scale)
    for role, edge in parts.items():
        operand = writer.operand(edge, order, spread[role])
        var = writer.emit("$0 * $1" if role == "gamma" else "$0 + $1", var, operand)
    return Tensor(var, order)


def _by_the_batch(writer: Writer, op: Op) -> Tensor:
    """A fused batch norm that has no moving statistics."""
    rank, is_first = writer.rank(op[0]), op.attributes.get("data_format", "NHWC").startswith("NC")
    order = in_place(rank) if is_first else channels_first(rank)
    parts = (writer.tensor(edge).var for edge in op.inputs[1:3])
    epsilon = Setting("eps", float(f"{op.attributes.get('epsilon', 1e-4):.7g}"))
    template = "F.batch_norm($0, None, None, $1, $2, training=True, eps=$3)"
    return Tensor(writer.emit(template, writer.turned(op.inputs[0], order), *parts, epsilon), order)


def _prelu(writer: Writer, op: Op) -> Tensor:
    (var, order), alpha = writer.tensor(op.inputs[0]), op.named["alpha"]
    shape = writer.trials.sizes(alpha)[0]
    varying = [n - len(shape) + len(order) for n, size in enumerate(shape) if size != 1]
    if varying in ([], list(order[1:2])):
        count = math.prod(shape)
        part = {"weight": Part(alpha, shape=(count,))}
        if module := writer.layer("nn.PReLU", "prelu", [Setting("channels", count)], part):
            return Tensor(writer.emit("$m($0)", var, module=module, follows=True), order)
    template = "torch.where($0 < 0, $0 * $1, $0)"
    return Tensor(writer.emit(template, var, writer.operand(alpha, order), follows=True), order)


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    "BatchNorm": _batch_norm,
    "GroupNorm": _group_norm,
    "LayerNorm": _layer_norm,
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _by_the_batch),
    "PRelu": _prelu,
}

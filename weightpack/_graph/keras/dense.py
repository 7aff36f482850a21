"""Rows for dense layers, embeddings and normalizations."""

import re

from weightpack._graph.keras.calls import Call, Flow, Unhandled, as_array, is_integer, listed
from weightpack._graph.keras.pointwise import activated
from weightpack._graph.ops import Edge

_EQUATION = re.compile(
    r"((?:\.\.\.)?[a-zA-Z]+(?:\.\.\.)?),([a-zA-Z]+)->((?:\.\.\.)?[a-zA-Z]+(?:\.\.\.)?)"
)
_KERAS_EPSILON = 1e-7


def dense(call: Call) -> Flow:
    x, units = call.floats(), call.size("units")
    bias = (units,) if call.flag("use_bias", True) else None
    parts = call.weights(kernel=(None, units), bias=bias)
    return activated(
        call, x.then(call.compound("Dense", {"x": x.edge, **parts}, transpose_b=False))
    )


def einsum_dense(call: Call) -> Flow:
    x, equation = call.floats(), str(call.get("equation"))
    if not (match := _EQUATION.fullmatch(equation)):
        raise call.unhandled("equation")
    before, kernel, after = match.groups()
    sizes = call.checked(
        "output_shape", None, lambda v: all(n is None or is_integer(n, 0) for n in listed(v))
    )
    size_of = dict(zip(reversed(after.strip(".")), reversed(listed(sizes)), strict=False))
    bias = (-1,) if call.get("bias_axes") else None
    parts = call.weights(kernel=tuple(map(size_of.get, kernel)), bias=bias)
    y = call.compound("EinsumDense", {"x": x.edge, **parts}, equation=equation)
    return activated(call, Flow(y, x.grown(len(after) - len(before))))


def embedding(call: Call) -> Flow:
    ids = call.tensor()
    ids = ids if ids.dtype in ("int32", "int64") else call.cast(ids, "int32")
    parts = call.weights(embeddings=(call.size("input_dim"), call.size("output_dim")))
    mask_zero = call.flag("mask_zero")
    y = call.compound("Embedding", {"ids": ids.edge, **parts}, mask_zero=mask_zero)
    mask = call.op("NotEqual", ids.edge, call.constant(0, ids.dtype)) if mask_zero else None
    return Flow(y, ids.grown(1), mask)


def _from_the_end(x: Flow, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Keras 2 saves axes as it counted them once it knew the rank."""
    if x.rank is not None and not all(-x.rank <= axis < x.rank for axis in axes):
        raise Unhandled(f"with the axes {axes} on an input of rank {x.rank}")
    return tuple(sorted(axis - x.rank if x.rank and axis >= 0 else axis for axis in axes))


def _channel_axis(call: Call, x: Flow) -> int:
    axis = call.axis()
    return -1 if _from_the_end(x, (axis,)) == (-1,) else axis


def _gamma_and_beta(
    call: Call, shape: tuple[int | None, ...]
) -> dict[str, tuple[int | None, ...] | None]:
    flags = {"gamma": call.flag("scale", True), "beta": call.flag("center", True)}
    return {word: shape if is_there else None for word, is_there in flags.items()}


def batch_norm(call: Call) -> Flow:
    x = call.floats()
    if call.is_trainable:
        call.refuse_training()
    call.ignore("mask synchronized fused renorm_clipping renorm_momentum")
    if call.flag("renorm"):  # its further statistics serve only in training
        call.ignore_tensors()
    parts = call.weights(
        **_gamma_and_beta(call, (None,)), moving_mean=(None,), moving_variance=(None,)
    )
    settings = {"epsilon": call.number("epsilon", 1e-3), "momentum": call.number("momentum", 0.99)}
    axis = _channel_axis(call, x)
    return x.then(call.compound("BatchNorm", {"x": x.edge, **parts}, axis=axis, **settings))


def _shape_along(axes: tuple[int, ...], parameter: Edge) -> tuple[int, ...] | None:
    """The shape in which a parameter over `axes` broadcasts, if that is not its own."""
    shape = parameter.op.attributes.get("shape")
    if shape is None or axes == tuple(range(-len(axes), 0)):
        return None
    if max(axes) >= 0:
        raise Unhandled("on an input of unknown rank")
    size_of = dict(zip(axes, shape, strict=True))
    return tuple(size_of.get(axis, 1) for axis in range(axes[0], 0))


def layer_norm(call: Call) -> Flow:
    x = call.floats()
    axes = _from_the_end(x, call.integers("axis", -1))
    shape, settings = (None,) * len(axes), dict[str, object]()
    if call.class_name == "RMSNormalization":
        parts = {"gamma": call.weights(scale=shape)["scale"]}
        settings = {"rms": True, "epsilon": call.number("epsilon", 1e-6)}
    else:
        shapes, settings = _gamma_and_beta(call, shape), {"epsilon": call.number("epsilon", 1e-3)}
        if call.flag("rms_scaling"):
            shapes, settings["rms_scaling"] = {"gamma": shape}, True
        parts = call.weights(**shapes)
    if parts and (spread := _shape_along(axes, next(iter(parts.values())))):
        settings["parameter_shape"] = spread
    y = call.compound("LayerNorm", {"x": x.edge, **parts}, axes=axes, **settings)
    return Flow(y, x.rank) if "rms" in settings else x.then(y)


def group_norm(call: Call) -> Flow:
    x, groups = call.floats(), call.checked("groups", 32, lambda n: n != 0 and is_integer(n, -1))
    if call.mask(x) and not call.is_keras3:
        raise Unhandled("with a mask")
    parts = call.weights(**_gamma_and_beta(call, (None,)))
    if groups == -1:  # one for each channel
        shapes = [each.op.attributes.get("shape", (1,)) for each in parts.values()]
        if not shapes:
            raise call.unhandled("groups")
        (groups,) = shapes[0]
    settings = {"axis": _channel_axis(call, x), "epsilon": call.number("epsilon", 1e-3)}
    return x.then(call.compound("GroupNorm", {"x": x.edge, **parts}, groups=groups, **settings))


def unit_length(call: Call, x: Edge, axes: tuple[int, ...], epsilon: float | None = None) -> Edge:
    """Keras 3 bounds the length from below, where TensorFlow bounds its square."""
    if epsilon is None:
        epsilon = _KERAS_EPSILON**2 if call.is_keras3 else 1e-12
    squares = call.op("Sum", call.op("Square", x), call.vector(axes), keep_dims=True)
    return call.op("Mul", x, call.op("Rsqrt", call.op("Maximum", squares, epsilon)))


def unit_norm(call: Call) -> Flow:
    x = call.floats()
    return x.then(unit_length(call, x.edge, call.integers("axis", -1)))


def normalization(call: Call) -> Flow:
    x = call.floats()
    axes = _from_the_end(x, call.integers("axis", []))
    if call.get("mean") is None:
        shape = (None,) * len(axes)
        parts = call.weights(mean=shape, variance=shape, count=())
        mean, variance = parts["mean"], parts["variance"]
        if spread := _shape_along(axes, mean):
            mean, variance = (call.op("Reshape", each, spread) for each in (mean, variance))
    else:
        if (len(axes) > 1 and axes != tuple(range(-len(axes), 0))) or (axes and axes[-1] >= 0):
            raise call.unhandled("axis")
        ones = (1,) * (-1 - axes[-1]) if axes else ()
        arrays = (as_array(call.get(key), "float32") for key in ("mean", "variance"))
        mean, variance = (call.constant(each.reshape(each.shape + ones)) for each in arrays)
    deviation = call.op("Maximum", call.op("Sqrt", variance), _KERAS_EPSILON)
    if call.flag("invert"):
        y = call.op("AddV2", call.op("Mul", x.edge, deviation), mean)
    else:
        y = call.op("RealDiv", call.op("Sub", x.edge, mean), deviation)
    return Flow(y, x.rank, x.mask if call.is_keras3 else None)

"""Rows for convolutions, pooling, and layers that move or resize axes."""

from typing import Any

from weightpack._dialects.keras.config import dig
from weightpack._graph.keras.calls import Call, Flow, Sizes, Unhandled, is_integer
from weightpack._graph.keras.pointwise import activated
from weightpack._graph.ops import Edge

_RESIZES = {
    "nearest": "ResizeNearestNeighbor", "bilinear": "ResizeBilinear", "bicubic": "ResizeBicubic",
}  # fmt: skip


def _window(call: Call, count: int) -> tuple[tuple[int, ...], dict[str, Any]]:
    """A convolution's kernel size, and the attributes of its op."""
    size, dilation = call.sizes("kernel_size", count), call.sizes("dilation_rate", count, 1)
    padding: Any = call.choice("padding", ("valid", "same", "causal"), "valid")
    if padding == "causal":
        padding = tuple((step * (n - 1), 0) for step, n in zip(dilation, size, strict=True))
    backend = dig(call.lowering.contents.metadata, "keras", "backend")
    if backend == "theano" or (call.lowering.reader.major == 1 and call.channels_first):
        raise Unhandled("in Theano's order, whose kernels may be flipped")
    return size, {
        "strides": call.sizes("strides", count, 1),
        "dilation": dilation,
        "padding": padding,
        "channels_first": call.channels_first,
    }


def _bias(call: Call, size: int | None) -> Sizes | None:
    return (size,) if call.flag("use_bias", True) else None


def convolution(count: int, call: Call) -> Flow:
    x, filters, (size, window) = call.floats(), call.size("filters"), _window(call, count)
    call.size("groups", 1)  # the kernel's shape implies them
    is_stored_as_2d = count == 1 and call.lowering.reader.major == 1
    shape = (*size, *[1] * is_stored_as_2d, None, filters)
    parts = call.weights(kernel=shape, bias=_bias(call, filters))
    if is_stored_as_2d:
        parts["kernel"] = call.op("Squeeze", parts["kernel"], squeeze_dims=(1,))
    y = call.compound("Convolution", {"x": x.edge, **parts}, **window, depthwise=False)
    return activated(call, Flow(y, count + 2))


def depthwise(count: int, call: Call) -> Flow:
    x, (size, window) = call.floats(), _window(call, count)
    call.checked("groups", 1, lambda groups: groups == 1)
    shape = (*size, None, call.size("depth_multiplier", 1))
    word = "kernel" if call.is_keras3 else "depthwise_kernel"
    parts = call.weights(**{word: shape}, bias=_bias(call, None))
    inputs = {"x": x.edge, "kernel": parts[word], "bias": parts.get("bias")}
    y = call.compound("Convolution", inputs, **window, depthwise=True)
    return activated(call, Flow(y, count + 2))


def separable(count: int, call: Call) -> Flow:
    x, filters, (size, window) = call.floats(), call.size("filters"), _window(call, count)
    call.checked("groups", 1, lambda groups: groups == 1)
    ones = (1,) * count
    parts = call.weights(
        depthwise_kernel=(*size, None, call.size("depth_multiplier", 1)),
        pointwise_kernel=(*ones, None, filters),
        bias=_bias(call, filters),
    )
    inputs = {"x": x.edge, "kernel": parts["depthwise_kernel"]}
    y = call.compound("Convolution", inputs, **window, depthwise=True)
    window |= {"strides": ones, "dilation": ones, "padding": "valid"}
    second = {"x": y, "kernel": parts["pointwise_kernel"], "bias": parts.get("bias")}
    y = call.compound("Convolution", second, **window, depthwise=False)
    return activated(call, Flow(y, count + 2))


def transposed(count: int, call: Call) -> Flow:
    x, filters, (size, window) = call.floats(), call.size("filters"), _window(call, count)
    call.checked("groups", 1, lambda groups: groups == 1)
    call.choice("padding", ("valid", "same"), "valid")
    if call.get("output_padding") is not None:
        window["output_padding"] = call.sizes("output_padding", count, least=0)
    parts = call.weights(kernel=(*size, filters, None), bias=_bias(call, filters))
    y = call.compound("TransposedConvolution", {"x": x.edge, **parts}, **window)
    return activated(call, Flow(y, count + 2))


def pool(reduction: str, count: int, call: Call) -> Flow:
    x, size = call.floats(), call.sizes("pool_size", count, 2)
    y = call.compound(
        "Pool",
        {"x": x.edge},
        reduction=reduction,
        size=size,
        strides=call.sizes("strides", count, size),
        padding=call.choice("padding", ("valid", "same"), "valid"),
        channels_first=call.channels_first,
    )
    return Flow(y, count + 2)


def _spatial_axes(call: Call, count: int) -> range:
    return range(2, count + 2) if call.channels_first else range(1, count + 1)


def global_pool(type: str, count: int, call: Call) -> Flow:
    x, keeps = call.floats(), call.flag("keepdims")
    axes = list(_spatial_axes(call, count))
    if (type, count) == ("Mean", 1) and (mask := call.mask(x)):
        counted = call.op("Cast", call.op("ExpandDims", mask, 3 - axes[0]), DstT="float32")
        total = call.op("Sum", call.op("Mul", x.edge, counted), axes, keep_dims=keeps)
        y = call.op("RealDiv", total, call.op("Sum", counted, axes, keep_dims=keeps))
    else:
        y = call.op(type, x.edge, axes, keep_dims=keeps)
    return Flow(y, count + 2 if keeps else 2)


def _margins(call: Call, key: str, count: int) -> list[list[int]]:
    """The amounts before and after, for every axis of the input."""
    given = call.get(key, 1)
    per_axis = given if isinstance(given, list) and count > 1 else [given] * count
    pairs = [each if isinstance(each, list) else [each, each] for each in per_axis]
    if len(pairs) != count or not all(
        len(pair) == 2 and all(is_integer(n, 0) for n in pair) for pair in pairs
    ):
        raise call.unhandled(key)
    return [[0, 0], [0, 0], *pairs] if call.channels_first else [[0, 0], *pairs, [0, 0]]


def zero_padding(count: int, call: Call) -> Flow:
    x = call.tensor()
    return Flow(call.op("Pad", x.edge, _margins(call, "padding", count)), count + 2, None, x.dtype)


def cropping(count: int, call: Call) -> Flow:
    x, margins = call.tensor(), _margins(call, "cropping", count)
    index = (slice(before or None, -after or None) for before, after in margins)
    return Flow(call.sliced(x.edge, *index), count + 2, None, x.dtype)


def repeated(call: Call, x: Edge, times: int, axis: int) -> Edge:
    """Has each element `times` in a row."""
    if times == 1:
        return x
    places = call.op("Range", 0, call.op("Mul", call.shape(x, axis), times), 1)
    return call.op("GatherV2", x, call.op("FloorDiv", places, times), axis, batch_dims=0)


def resized(call: Call, x: Edge, size: Any, method: str) -> Edge:
    if call.channels_first:
        x = call.op("Transpose", x, [0, 2, 3, 1])
    y = call.op(_RESIZES[method], x, size, align_corners=False, half_pixel_centers=True)
    return call.op("Transpose", y, [0, 3, 1, 2]) if call.channels_first else y


def resize_method(call: Call, default: str) -> str:
    return call.choice("interpolation method", _RESIZES, default)


def upsampling(count: int, call: Call) -> Flow:
    x, factors, axes = call.floats(), call.sizes("size", count, 2), _spatial_axes(call, count)
    y = x.edge
    if count == 2:
        size = call.op("Mul", call.shape(y, slice(axes.start, axes.stop)), factors)
        return Flow(resized(call, y, size, resize_method(call, "nearest")), 4)
    for factor, axis in zip(factors, axes, strict=True):
        y = repeated(call, y, factor, axis)
    return Flow(y, count + 2)


def resizing(call: Call) -> Flow:
    x, size = call.floats(), [call.size("height"), call.size("width")]
    call.ignore("fill_mode fill_value")  # they serve `pad_to_aspect_ratio`
    return Flow(resized(call, x.edge, size, resize_method(call, "bilinear")), 4)


def center_crop(call: Call) -> Flow:
    """Keras resizes an image that is too small. Here the slice fails on one."""
    x, begin, size = call.floats(), list[Edge | int]([0] * 4), [-1] * 4
    for axis, key in zip(_spatial_axes(call, 2), ("height", "width"), strict=True):
        size[axis] = call.size(key)
        begin[axis] = call.op("FloorDiv", call.op("Sub", call.shape(x.edge, axis), size[axis]), 2)
    return Flow(call.op("Slice", x.edge, call.vector(begin), size), 4)


def flatten(call: Call) -> Flow:
    x = call.tensor()
    y = x.edge
    if call.channels_first and x.known_rank > 2:
        y = call.op("Transpose", y, [0, *range(2, x.known_rank), 1])
    return Flow(call.compound("ReshapeEach", {"x": y}, shape=(-1,)), 2, None, x.dtype)


def reshape(call: Call) -> Flow:
    x, shape = call.tensor(), call.integers("target_shape", least=-1)
    if shape.count(-1) > 1:
        raise call.unhandled("target_shape")
    y = call.compound("ReshapeEach", {"x": x.edge}, shape=shape)
    return Flow(y, len(shape) + 1, None, x.dtype)


def permute(call: Call) -> Flow:
    x, order = call.tensor(), [0, *call.integers("dims")]
    if sorted(order) != list(range(len(order))):
        raise call.unhandled("dims")
    return Flow(call.op("Transpose", x.edge, order), len(order), None, x.dtype)


def repeat_vector(call: Call) -> Flow:
    x = call.tensor()
    y = call.op("Tile", call.op("ExpandDims", x.edge, 1), [1, call.size("n"), 1])
    return Flow(y, 3, None, x.dtype)

"""Convolutions, pooling and resizing. Padding is an argument wherever PyTorch can express it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from weightpack._graph.ops import Op
from weightpack._graph.windows import Padding, Window, space_of
from weightpack._port.rules.movement import padded
from weightpack._port.rules.sizes import formula, measured
from weightpack._port.steps import Module, Setting, Var, placeholders
from weightpack._port.writer import (
    Inexpressible,
    Part,
    Size,
    Tensor,
    Writer,
    channels_first,
    in_place,
    short,
)

_LARGE = 1000


def _input(writer: Writer, op: Op) -> Tensor:
    x, rank = op.inputs[0], writer.rank(op.inputs[0])
    order = in_place(rank) if op.attributes.get("channels_first") else channels_first(rank)
    return Tensor(writer.turned(x, order), order)


def _spaces(writer: Writer, op: Op, window: Window) -> Iterator[tuple[int, ...]]:
    """The input's size, where a free axis has each remainder by its stride in turn."""
    space = space_of(writer.shape(op.inputs[0]), op.attributes["channels_first"])
    for extra in range(max(window.strides)):
        yield tuple(_LARGE + extra if size is None else size for size in space)


def _same(writer: Writer, x: Tensor, window: Window, more: str = "") -> Var:
    """Pads at run time, for an input of any size."""
    given = Setting("span", window.spans), Setting("strides", window.strides)
    return writer.emit(f"pad_same($0, $1, $2{more})", x.var, *given)


def _by_axis(x: Tensor, pairs: Padding) -> dict[int, tuple[int, int]]:
    return dict(zip(x.order[2:], pairs, strict=True))


def _settings(window: Window, channels: tuple[int, int], padding: Any) -> list[Setting]:
    return [
        *map(Setting, ("in_channels", "out_channels"), channels),
        Setting("kernel_size", short(window.size)),
        Setting("stride", short(window.strides), 1),
        Setting("padding", padding, 0),
        Setting("dilation", short(window.dilation), 1),
    ]


def _convolution(writer: Writer, op: Op) -> Tensor:
    x, kernel, bias = _input(writer, op), op.named["kernel"], op.named.get("bias")
    *size, inputs, _ = writer.trials.sizes(kernel)[0]
    window, rank = Window.of(op.attributes, size), len(size)
    channels = writer.fixed(op.inputs[0], x.order[1]), writer.fixed(op[0], x.order[1])
    groups = channels[0] if op.attributes["depthwise"] else channels[0] // inputs
    pairs, *others = {window.padding_for(space) for space in _spaces(writer, op, window)}
    var, padding = x.var, short([before for before, _ in pairs])
    if others:
        var, padding = _same(writer, x, window), 0
    elif any(before != after for before, after in pairs):
        if window.padding == "same" and set(window.strides) == {1}:
            padding = "same"  # type: ignore[assignment]
        else:
            var, padding = padded(writer, x, _by_axis(x, pairs)), 0
    settings = [*_settings(window, channels, padding), Setting("groups", groups, 1)]
    order = (rank + 1, rank, *range(rank))
    view = (*size, 1, channels[1]) if op.attributes["depthwise"] else None
    parts = {"weight": Part(kernel, order, view), "bias": bias and Part(bias)}
    has_bias = Setting("bias", bias is not None, True)
    if module := writer.layer(f"nn.Conv{rank}d", "conv", [*settings, has_bias], parts):
        return Tensor(writer.emit("$m($0)", var, module=module), x.order)
    weight = writer.tensor(kernel)
    if view:
        flat = writer.emit("$0.reshape($1)", writer.turned(weight, in_place(rank + 2)), view)
        weight = Tensor(flat, in_place(rank + 2))
    given = (writer.turned(weight, order), bias and writer.tensor(bias).var, *settings[3:])
    return Tensor(writer.emit(f"F.conv{rank}d($0, $1, $2, $3, $4, $5, $6)", var, *given), x.order)


def _transposed(writer: Writer, op: Op) -> Tensor:
    """PyTorch cuts `padding` off both ends, and gives back `output_padding` at the far one."""
    x, kernel, bias = _input(writer, op), op.named["kernel"], op.named.get("bias")
    *size, outputs, inputs = writer.trials.sizes(kernel)[0]
    window, rank, is_first = (
        Window.of(op.attributes, size),
        len(size),
        op.attributes["channels_first"],
    )
    given, made = (space_of(writer.trials.sizes(e)[0], is_first) for e in (op.inputs[0], op[0]))
    told = op.named.get("output_shape")
    wanted = space_of(writer.numbers(told), is_first) if told else ()
    # A size that comes from another tensor, as in a U-Net, may be odd or even.
    own = writer.tensor(op.inputs[0]).var
    is_told = any(isinstance(n, Size) and n.anchor is not own for n in wanted)
    before = [0] * rank if is_told else [pair[0] for pair in window.padding_for(made)]
    axes = zip(given, made, window.strides, window.spans, before, strict=True)
    extra = [0 if is_told else m - (n - 1) * s - span + 2 * b for n, m, s, span, b in axes]
    settings = [
        *_settings(window, (inputs, outputs), short(before)),
        Setting("output_padding", short([max(each, 0) for each in extra]), 0),
        Setting("bias", bias is not None, True),
    ]
    parts = {"weight": Part(kernel, (rank + 1, rank, *range(rank))), "bias": bias and Part(bias)}
    if not (module := writer.layer(f"nn.ConvTranspose{rank}d", "deconv", settings, parts)):
        raise Inexpressible("whose kernel is computed or shared")
    if is_told:
        return Tensor(_to_size(writer, op, window, module, wanted), x.order)
    var = writer.emit("$m($0)", x.var, module=module)
    if min(extra) < 0:
        var = writer.emit(f"$0[..., {', '.join(f':{n}' if n < 0 else ':' for n in extra)}]", var)
    return Tensor(var, x.order)


def _to_size(writer: Writer, op: Op, window: Window, module: Module, wanted: Sequence[Any]) -> Var:
    """`output_size` adds what the windows don't reach, and "same" cuts what they overshoot."""
    x, places = _input(writer, op), placeholders(len(wanted), 1)
    sized = f"$m($0, output_size=[{places}])"
    if window.padding == "valid":
        return writer.emit(sized, x.var, *wanted, module=module)
    if window.padding != "same":
        raise Inexpressible("to a free size, with padding of its own")
    if all(map(int.__ge__, window.spans, window.strides)):
        var = writer.emit("$m($0)", x.var, module=module)
    else:
        given, least = measured(writer, op.inputs[0]), []
        for axis, stride, span, size in zip(
            x.order[2:], window.strides, window.spans, wanted, strict=True
        ):
            steps = formula(writer, "Mul", given[axis], stride)
            reach = formula(writer, "Sub", steps, stride - span)
            least.append(formula(writer, "Maximum", reach, size))
        var = writer.emit(sized, x.var, *least, module=module)
    return writer.emit(f"crop_center($0, {places})", var, *wanted)


def _pool(writer: Writer, op: Op) -> Tensor:
    x, window = _input(writer, op), Window.of(op.attributes, op.attributes["size"])
    is_max, spaces = op.attributes["reduction"] == "max", list(_spaces(writer, op, window))
    call = f"F.{'max' if is_max else 'avg'}_pool{len(window.size)}d"
    sizes = Setting("pool_size", short(window.size)), Setting("pool_stride", short(window.strides))
    own = "$1" if window.size == window.strides else "$1, $2"
    before = [pair[0] for pair in window.padding_for(spaces[0])]
    for ceils in (False, True):
        if all(_is_native(window, space, before, ceils) for space in spaces):
            more = ", padding=$3" * any(before) + ", ceil_mode=True" * ceils
            more += ", count_include_pad=False" * (not is_max and any(before))
            padding = Setting("pool_padding", short(before))
            return Tensor(writer.emit(f"{call}($0, {own}{more})", x.var, *sizes, padding), x.order)

    def pooled(y: Tensor, more: str = "") -> Var:
        is_stated = (
            not isinstance(window.padding, str) or None not in writer.shape(op.inputs[0])[1:]
        )
        pairs = _by_axis(y, window.padding_for(spaces[0]))
        var = padded(writer, y, pairs, more) if is_stated else _same(writer, y, window, more)
        return writer.emit(f"{call}($0, {own})", var, *sizes)

    if is_max:
        return Tensor(pooled(x, ", value=-torch.inf"), x.order)
    ones = Tensor(writer.emit("torch.ones_like($0[:1, :1])", x.var), x.order)
    return Tensor(writer.emit("$0 / $1", pooled(x), pooled(ones)), x.order)


def _is_native(window: Window, space: tuple[int, ...], before: list[int], ceils: bool) -> bool:
    """Whether PyTorch's own padding puts the same windows on an input of this size."""
    if [pair[0] for pair in window.padding_for(space)] != before:
        return False
    counts = []
    for size, span, stride, pad in zip(space, window.size, window.strides, before, strict=True):
        count = (math.ceil if ceils else math.floor)((size + 2 * pad - span) / stride) + 1
        counts.append(count - ((count - 1) * stride >= size + pad) if 2 * pad <= span else 0)
    return tuple(counts) == window.sizes(space)


def _resize(writer: Writer, op: Op) -> Tensor:
    x, size = _input(writer, op), writer.numbers(op.inputs[1])
    aligns, centers = map(op.attributes.get, ("align_corners", "half_pixel_centers"))
    old, new = (np.array(writer.trials.sizes(edge))[:, 1:3] for edge in (op.inputs[0], op[0]))
    factors, own = new // old, writer.tensor(op.inputs[0]).var
    is_own = all(
        each.anchor is own if isinstance(each, Size) else given is not None
        for each, given in zip(size, writer.shape(op.inputs[0])[1:3], strict=True)
    )
    is_scaled = is_own and (factors[0] * old == new).all()
    amounts = [Setting("scale", short(factors[0].tolist()))] if is_scaled else size
    amount = "scale_factor=$1" if is_scaled else "($1, $2)"
    if op.type == "ResizeNearestNeighbor" and not aligns:
        mode = ', mode="nearest-exact"' if centers and not is_scaled else ""
    elif op.type == "ResizeBilinear" and (aligns or centers):
        mode = ', mode="bilinear"' + ", align_corners=True" * bool(aligns)
    elif op.type == "ResizeBicubic" and aligns:
        mode = ', mode="bicubic", align_corners=True'
    elif op.type == "ResizeBicubic" and centers and (new >= old).all():
        mode = ', mode="bicubic", antialias=True'  # which has TensorFlow's cubic
    elif op.type == "ResizeBilinear":
        return Tensor(writer.emit("resize_from_corner($0, $1, $2)", x.var, *size), x.order)
    elif op.type == "ResizeNearestNeighbor":
        return Tensor(writer.emit("resize_nearest_aligned($0, $1, $2)", x.var, *size), x.order)
    else:
        raise Inexpressible("with these settings")
    return Tensor(writer.emit(f"F.interpolate($0, {amount}{mode})", x.var, *amounts), x.order)


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    "Convolution": _convolution,
    "TransposedConvolution": _transposed,
    "Pool": _pool,
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"), _resize),
}

"""Dense layers, embeddings, convolutions and pooling."""

from typing import Any

from weightpack._graph.fusing.algebra import as_weight, either_order, scalar_of
from weightpack._graph.ops import Edge, Op, Replacement, compound, constant, number_of, value_of

_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_BIASED = ("Dense", "Convolution", "TransposedConvolution")


def _spatial(op: Op, key: str) -> tuple[Any, ...]:
    """An attribute that has an item for each axis, without those of the batch and the channels."""
    items = op.attributes.get(key) or [1] * len(op.attributes["strides"])
    kept = items[2:] if _is_channels_first(op) else items[1:-1]
    if sorted([*kept, 1, 1]) != sorted(items):
        raise ValueError(f"{key} applies to the batch or the channels")
    return tuple(kept)


def _is_channels_first(op: Op) -> bool:
    return str(op.attributes.get("data_format", "")).startswith("NC")


def _window(op: Op) -> dict[str, Any]:
    padding = op.attributes["padding"].lower()
    if padding == "explicit":
        flat = op.attributes["explicit_paddings"]
        pairs = tuple(zip(flat[::2], flat[1::2], strict=True))
        padding = pairs[2:] if _is_channels_first(op) else pairs[1:-1]
    strides = _spatial(op, "strides")
    return {"strides": strides, "padding": padding, "channels_first": _is_channels_first(op)}


def _convolution(op: Op) -> Op:
    inputs = dict(zip(("x", "kernel"), op.inputs, strict=True))
    settings = {"dilation": _spatial(op, "dilations"), "depthwise": op.type.startswith("Depthwise")}
    return compound("Convolution", op.name, inputs, **_window(op), **settings)


def _transposed_convolution(op: Op) -> Op:
    shape, kernel, x = op.inputs
    inputs = {"x": x, "kernel": kernel, "output_shape": shape}
    dilation = _spatial(op, "dilations")
    return compound("TransposedConvolution", op.name, inputs, **_window(op), dilation=dilation)


def _pool(op: Op) -> Op:
    reduction, size = "max" if op.type.startswith("Max") else "average", _spatial(op, "ksize")
    return compound(
        "Pool", op.name, {"x": op.inputs[0]}, reduction=reduction, size=size, **_window(op)
    )


def _pool_by_inputs(op: Op) -> Replacement:
    x, size, strides = op.inputs
    if value_of(size) is None or value_of(strides) is None:
        return None
    window = {"ksize": value_of(size).tolist(), "strides": value_of(strides).tolist()}
    return _pool(Op(op.type, op.name, [x], op.attributes | window))


def _padded(op: Op) -> Replacement:
    """Zeros that are added just before a convolution are its padding."""
    pad = op.named["x"].op
    is_zeros = pad.type == "Pad" or (pad.type == "PadV2" and scalar_of(pad.inputs[2]) == 0)
    if op.attributes["padding"] != "valid" or not is_zeros or value_of(pad.inputs[1]) is None:
        return None
    pairs = [tuple(pair) for pair in value_of(pad.inputs[1]).tolist()]
    others = pairs.pop(1 if op.attributes["channels_first"] else -1) + pairs.pop(0)
    return None if any(others) else op.changed({"x": pad.inputs[0]}, padding=tuple(pairs))


def _one_dimensional(op: Op) -> Replacement:
    """TensorFlow has no 1D windows. It gives a sequence an axis of length 1, and takes it back."""
    window = op.inputs[0].op
    if (
        window.type not in ("Convolution", "TransposedConvolution", "Pool")
        or "bias" in window.roles
    ):
        return None
    settings, expand = window.attributes, window.named["x"].op
    axes = op.attributes.get("squeeze_dims") or []
    if expand.type != "ExpandDims" or len(settings["strides"]) != 2 or len(axes) != 1:
        return None
    added = axes[0] % 4 - (2 if settings["channels_first"] else 1)
    if number_of(expand.inputs[1]) % 4 != axes[0] % 4 or added not in (0, 1):
        return None
    inputs = {"x": expand.inputs[0]}
    if window.type != "Pool":
        kernel = as_weight(window.named["kernel"])
        if (
            not kernel
            or kernel.shape[:added] + kernel.shape[added + 1 :]
            != kernel.weight.op.attributes["shape"]
        ):
            return None
        inputs["kernel"] = kernel.weight
    if shape := window.named.get("output_shape"):
        kept = constant([axis for axis in range(4) if axis != axes[0] % 4])
        inputs["output_shape"] = Op("Gather", shape.op.name, [shape, kept])[0]
    each_axis = {k: v for k, v in settings.items() if isinstance(v, tuple)}
    if "padding" in each_axis and any(each_axis["padding"][added]):
        return None
    made = window.changed(inputs, **{key: (items[1 - added],) for key, items in each_axis.items()})
    made.name = op.name
    return made


def _dilated(op: Op) -> Replacement:
    """A convolution of the image's interleaved parts, as a batch, is a dilated one."""
    convolution = op.inputs[0].op
    split = convolution.named["x"].op if convolution.type == "Convolution" else convolution
    if split.type != "SpaceToBatchND" or convolution.attributes["channels_first"]:
        return None
    block, paddings, same_block, crops = map(value_of, (*split.inputs[1:], *op.inputs[1:]))
    settings = convolution.attributes
    is_plain = settings["padding"] == "valid" and {*settings["strides"], *settings["dilation"]} == {
        1
    }
    if any(each is None for each in (block, paddings, same_block, crops)) or not is_plain:
        return None
    if (
        block.tolist() != same_block.tolist()
        or (paddings < crops).any()
        or block.size != len(settings["strides"])
    ):
        return None
    pairs = tuple(map(tuple, (paddings - crops).tolist()))
    padding = pairs if any(map(any, pairs)) else "valid"
    made = convolution.changed(
        {"x": split.inputs[0]}, dilation=tuple(block.tolist()), padding=padding
    )
    made.name = op.name
    return made


def _dense(op: Op) -> Replacement:
    x, kernel = op.inputs
    is_turned = bool(op.attributes.get("transpose_b") or op.attributes.get("adj_y"))
    if kernel.op.type == "Transpose" and value_of(kernel.op.inputs[1]).tolist() == [1, 0]:
        kernel, is_turned = kernel.op.inputs[0], not is_turned
    is_plain = not (op.attributes.get("transpose_a") or op.attributes.get("adj_x"))
    is_plain &= op.attributes.get("Ta") == op.attributes.get("Tout")
    if not is_plain or kernel.op.type != "Weight" or len(kernel.op.attributes["shape"]) != 2:
        return None
    return compound("Dense", op.name, {"x": x, "kernel": kernel}, transpose_b=is_turned)


def _einsum(op: Op) -> Replacement:
    if len(op.inputs) != 2 or op.inputs[0].op.type == "Weight" or op.inputs[1].op.type != "Weight":
        return None
    inputs = dict(zip(("x", "kernel"), op.inputs, strict=True))
    return compound("EinsumDense", op.name, inputs, equation=op.attributes["equation"])


def _reshape(op: Op) -> Replacement:
    """Drops a weight's reshape to its own shape, and those that `tensordot` puts around Dense."""
    x = op.inputs[0]
    if (weight := as_weight(op[0])) and weight.shape == weight.weight.op.attributes["shape"]:
        return weight.weight
    if x.op.type != "Dense" or not op.name.rpartition("/")[2].startswith("Tensordot"):
        return None
    rows = x.op.named["x"].op
    if rows.type != "Reshape" or rows.inputs[0].op.type == "Transpose" or "bias" in x.op.roles:
        return None
    made = x.op.changed({"x": rows.inputs[0]})
    made.name = op.name
    return made


def _needless_transpose(op: Op) -> Replacement:
    order = value_of(op.inputs[1])
    return op.inputs[0] if order is not None and order.tolist() == list(range(order.size)) else None


def _whole_weight(op: Op) -> Replacement:
    """The partitions of a variable, joined again."""
    *pieces, axis = op.inputs
    whole = _whole([edge.op for edge in pieces], number_of(axis))
    return whole[0] if whole else None


def _whole(pieces: list[Op], axis: int) -> Op | None:
    if not all("box" in piece.attributes for piece in pieces):
        return None
    first, sizes = pieces[0].attributes, [piece.attributes["shape"][axis] for piece in pieces]
    starts = [piece.attributes["box"][axis].start or 0 for piece in pieces]
    is_one_tensor = all(piece.attributes["tensor"] == first["tensor"] for piece in pieces)
    if not is_one_tensor or starts != [sum(sizes[:n]) for n in range(len(sizes))]:
        return None
    shape, box = list(first["shape"]), list(first["box"])
    shape[axis], box[axis] = sum(sizes), slice(0, sum(sizes))
    variable = first["variable"].rpartition("/part_")[0] or first["variable"]
    return Op(
        "Weight",
        variable,
        [],
        first | {"shape": tuple(shape), "box": tuple(box), "variable": variable},
    )


def _embedding(op: Op) -> Replacement:
    table, ids, *axis = op.inputs
    is_by_rows = all(number_of(each) == 0 for each in axis) and not op.attributes.get("batch_dims")
    if not is_by_rows or table.op.type != "Weight" or len(table.op.attributes["shape"]) != 2:
        return None
    return compound("Embedding", op.name, {"ids": ids, "embeddings": table})


def _partitioned_embedding(op: Op) -> Replacement:
    """Each partition looks up its own ids, and their rows are stitched together again."""
    lookups = [edge.op for edge in op.inputs[len(op.inputs) // 2 :]]
    if any(each.type != "Embedding" for each in lookups):
        return None
    split = lookups[0].named["ids"].op
    table = _whole([each.named["embeddings"].op for each in lookups], 0)
    if split.type != "DynamicPartition" or table is None:
        return None
    owners = split.inputs[1].op
    owners = owners.inputs[0].op if owners.type == "Cast" else owners
    is_by_remainder = owners.type in ("FloorMod", "Mod")
    quotient = owners if is_by_remainder else owners.inputs[0].op
    if not is_by_remainder and (owners.type, quotient.type) != ("Maximum", "FloorDiv"):
        return None
    strategy = "mod" if is_by_remainder else "div"
    inputs: dict[str, Edge] = {"ids": quotient.inputs[0], "embeddings": table[0]}
    return compound(
        "Embedding", op.name, inputs, partitions=len(lookups), partition_strategy=strategy
    )


def _biased(op: Op) -> Replacement:
    for edge, bias in either_order(op.inputs):
        layer, found = edge.op, as_weight(bias)
        if found is None or layer.type not in (*_BIASED, "EinsumDense") or "bias" in layer.roles:
            continue
        if layer.type == "EinsumDense":
            fits = op.type != "BiasAdd" and found.weight == bias
        else:
            rank = len(layer.attributes["strides"]) if layer.attributes.get("channels_first") else 0
            trailing = rank * _is_channels_first(op) if op.type == "BiasAdd" else None
            sizes = (*found.shape, *(1,) * (trailing or 0))
            channels = sizes[len(sizes) - rank - 1 :] if len(sizes) > rank else ()
            is_vector = found.weight.op.attributes["shape"] == channels[:1] == (_outputs(layer),)
            fits = is_vector and len(sizes) <= len(layer.attributes.get("strides", ())) + 2
        if fits:
            made = layer.changed({"bias": found.weight})
            made.name = op.name
            return made
    return None


def _outputs(layer: Op) -> int | None:
    if (kernel := as_weight(layer.named["kernel"])) is None:
        return None
    if layer.attributes.get("depthwise"):
        return kernel.shape[-2] * kernel.shape[-1]
    is_turned = layer.type == "TransposedConvolution" or layer.attributes.get("transpose_b")
    return kernel.shape[-2 if is_turned else -1]


RULES = (
    ("Conv2D Conv3D DepthwiseConv2dNative", _convolution),
    ("Conv2DBackpropInput Conv3DBackpropInputV2", _transposed_convolution),
    ("MaxPool MaxPool3D AvgPool AvgPool3D", _pool),
    ("MaxPoolV2", _pool_by_inputs),
    ("Convolution", _padded),
    ("Squeeze", _one_dimensional),
    ("BatchToSpaceND", _dilated),
    ("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", _dense),
    ("Einsum", _einsum),
    ("Reshape", _reshape),
    ("Transpose", _needless_transpose),
    ("ConcatV2", _whole_weight),
    (" ".join(_GATHERS), _embedding),
    ("DynamicStitch ParallelDynamicStitch", _partitioned_embedding),
    ("BiasAdd Add AddV2", _biased),
)

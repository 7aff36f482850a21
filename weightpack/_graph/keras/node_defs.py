"""The row for TensorFlowOpLayer, in which TensorFlow 2.0 to 2.3 kept one op as its JSON."""

import base64
from typing import Any

from weightpack._dialects.keras.config import dig
from weightpack._graph.keras import functions
from weightpack._graph.keras.calls import Call, Flow, Unhandled, as_array
from weightpack._graph.ops import Edge

_KEEP_THE_RANK = {
    *functions.UNARY.values(),
    *functions.ARITHMETIC.values(),
    *functions.COMPARISONS.values(),
    *("Add", "BatchMatMulV2", "BiasAdd", "Cast", "ConcatV2", "DepthToSpace", "Elu", "LeakyRelu"),
    *("MatMul", "MirrorPad", "Pad", "PadV2", "Relu", "Relu6", "ResizeBilinear", "ReverseV2"),
    *("ResizeNearestNeighbor", "SelectV2", "Selu", "Sigmoid", "Slice", "Softmax", "Softplus"),
    *("SpaceToDepth", "Split", "SplitV", "Tanh", "Tile", "Transpose"),
}
_CHANGE_THE_RANK = {
    *functions.REDUCTIONS.values(),
    *("ArgMax", "Einsum", "ExpandDims", "Fill", "GatherV2", "Pack", "Range", "Reshape", "Shape"),
    *("Squeeze", "StridedSlice", "Unpack"),
}
_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}
_MOST_OUTPUTS = 1024


def _attribute(value: Any) -> Any:
    match value:
        case {"type": str(name)}:
            return _DTYPES.get(name, name.removeprefix("DT_").lower())
        case {"i": str(number) | int(number)}:
            return int(number)
        case {"b": bool(plain)} | {"f": float(plain) | int(plain)}:
            return plain
        case {"s": str(text)}:
            return base64.b64decode(text).decode()
        case {"list": dict(lists)} if all(isinstance(each, list) for each in lists.values()):
            return tuple(_attribute({kind: item}) for kind in lists for item in lists[kind])
    raise ValueError(value)


def op_layer(call: Call) -> list[Flow]:
    node, flows = call.get("node_def"), call.tensors()
    type = str(dig(node, "op"))
    if type not in _KEEP_THE_RANK | _CHANGE_THE_RANK:
        raise Unhandled(f"with the op {type:.60}")
    constants = call.checked("constants", {}, lambda value: isinstance(value, dict))
    stated = dig(node, "attr") or {}
    try:
        attributes = {key: _attribute(stated[key]) for key in stated if key[:1] != "_"}
        places = sorted((int(key), key) for key in constants)
    except (ValueError, TypeError):
        raise call.unhandled("node_def") from None
    inputs: list[Edge] = [each.edge for each in flows]
    for at, key in places:
        if not 0 <= at <= len(inputs):
            raise call.unhandled("constants")
        is_operand = type in functions.ARITHMETIC.values() or type == "Add"
        value = as_array(constants[key], attributes.get("T") if is_operand else None)
        inputs.insert(at, call.constant(value, value.dtype.name))
    count = attributes.get("num_split", attributes.get("num", 1))
    if not isinstance(count, int) or not 0 < count <= _MOST_OUTPUTS:
        raise call.unhandled("node_def")
    ranks = [each.rank or 0 for each in flows if type in _KEEP_THE_RANK]
    dtype = next((attributes[k] for k in ("DstT", "out_type", "T") if k in attributes), "float32")
    dtype = "bool" if type in functions.COMPARISONS.values() else str(dtype)
    y = call.op(type, *inputs)
    y.op.attributes = attributes
    return [Flow(y.op[at], max(ranks, default=0) or None, None, dtype) for at in range(count)]

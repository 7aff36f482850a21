"""The shape of each tensor in a simplified graph, with no weight read and no layer computed.

We work the shapes out twice, with other numbers for the sizes that the inputs leave free. A size
that comes out differently is free too. Small integer tensors, such as shapes, are computed in full.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightpack._core.dtypes import Shape
from weightpack._graph import windows
from weightpack._graph.evaluating import MISFITS, attempt, is_small
from weightpack._graph.evaluating.arithmetic import ELEMENTWISE
from weightpack._graph.evaluating.movement import MEASURES
from weightpack._graph.evaluating.products import einsum_shape
from weightpack._graph.evaluating.selecting import SIZED_BY_VALUES
from weightpack._graph.ops import Edge, Op, value_of

FreeShape = tuple[int | None, ...]

_TRIALS = ((3, 96), (5, 160))  # a batch, and any other size. Most networks halve theirs five times.
_MOST_ELEMENTS = 1 << 27
_SAME_SHAPE = """BatchNorm LayerNorm GroupNorm PRelu Softmax LogSoftmax BiasAdd LRN Cumsum Cumprod
FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 ReverseSequence ReverseV2 MatrixBandPart Roll
Real Imag FFT IFFT FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin"""
_AS_INPUT = frozenset(_SAME_SHAPE.split())
# The inputs whose values don't matter to the output's shape, where that is not just the first.
_DATA_INPUTS = {
    "Pack": slice(None), "ConcatV2": slice(-1), "Concat": slice(1, None), "Split": slice(1, 2),
    "Gather": slice(2), "GatherV2": slice(2), "ResourceGather": slice(2), "GatherNd": slice(2),
    "Select": slice(None), "Fill": slice(1, 2), "Range": slice(0),
}  # fmt: skip


class Shapes:
    def __init__(self, ops: Sequence[Op]) -> None:
        """Each of `ops` comes after its inputs."""
        self.trials = [Trial(ops, *sizes) for sizes in _TRIALS]

    def of(self, edge: Edge) -> FreeShape | None:
        first, second = (trial.shapes.get(edge) for trial in self.trials)
        if first is None or second is None or len(first) != len(second):
            return None
        return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


class Trial:
    """The shapes and the small values for one choice of the free sizes."""

    def __init__(self, ops: Sequence[Op], batch: int, size: int) -> None:
        self.shapes: dict[Edge, Shape] = {}
        self.values: dict[Edge, Any] = {}
        self._batch, self._size = batch, size
        firsts = {
            parameter: first
            for op in ops
            if op.type == "While"
            for parameter, first in zip(op.attributes["parameters"], op.inputs, strict=False)
        }
        for op in ops:
            try:
                found = [self.shapes.get(firsts[op])] if op in firsts else self._outputs(op)
                known = (
                    (port, tuple(map(int, s))) for port, s in enumerate(found) if s is not None
                )
                self.shapes.update({op[p]: s for p, s in known if min(s, default=0) >= 0})
            except MISFITS:
                continue

    def _outputs(self, op: Op) -> Sequence[Shape | None]:
        shapes, values = ([each.get(e) for e in op.inputs] for each in (self.shapes, self.values))
        if op.type == "Const":
            return self._computed(op, [value_of(op[0])])
        if op.type in ("Placeholder", "Weight"):
            return [self._filled(op.attributes.get("shape"))]
        if op.type in MEASURES:
            return self._computed(op, attempt(op, list(map(_hollow, shapes))) or [])
        if values and all(map(is_small, values)) and (made := attempt(op, values)):
            return self._computed(op, made)
        if op.type in _AS_INPUT:
            return shapes[:1]
        if op.type in ELEMENTWISE:
            return [None if None in shapes else np.broadcast_shapes(*shapes)]  # type: ignore[arg-type]
        if rule := _RULES.get(op.type):
            named = dict(zip(op.roles, shapes, strict=False))
            if "kernel" in named and "strides" in op.attributes and named["x"] is None:
                shapes[0] = self._filled((None,) * (len(op.attributes["strides"]) + 2))
            return rule(op, shapes, values)
        return self._moved(op, shapes, values) or self._stated(op, values)

    def _computed(self, op: Op, outputs: list[Any]) -> list[Shape | None]:
        self.values.update((op[port], v) for port, v in enumerate(outputs) if is_small(v))
        return [np.shape(each) for each in outputs]

    def _filled(self, shape: FreeShape | None) -> Shape | None:
        if shape is None:
            return None
        free = (self._batch, *(self._size,) * len(shape))
        return tuple(free[axis] if size is None else size for axis, size in enumerate(shape))

    def _moved(self, op: Op, shapes: list[Any], values: list[Any]) -> list[Shape | None]:
        """Runs the op on stand-ins for its data, which take no memory."""
        if op.type in SIZED_BY_VALUES:
            return []
        data = range(len(shapes))[_DATA_INPUTS.get(op.type, slice(1))]
        if any(shapes[n] is None or math.prod(shapes[n]) > _MOST_ELEMENTS for n in data):
            return []
        inputs = [_hollow(shapes[n]) if n in data else value for n, value in enumerate(values)]
        made = attempt(op, inputs) if all(each is not None for each in inputs) else None
        return [np.shape(each) for each in made or ()]

    def _stated(self, op: Op, values: list[Any]) -> list[Shape | None]:
        """What the graph itself says, for an op whose input is unknown."""
        if op.type in ("Reshape", "Fill") and (shape := values[op.type == "Reshape"]) is not None:
            return [self._filled(tuple(None if size < 0 else size for size in shape.tolist()))]
        stated = op.attributes.get("output_shapes") or op.attributes.get("_output_shapes") or ()
        return list(map(self._filled, stated))


def _hollow(shape: Any) -> Any:
    return np.broadcast_to(np.int8(0), shape)


def _dense(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    return [(*shapes[0][:-1], shapes[1][0 if op.attributes["transpose_b"] else 1])]


def _matmul(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    (a, b), flags = shapes, op.attributes
    rows = a[-1] if flags.get("transpose_a") or flags.get("adj_x") else a[-2]
    columns = b[-2] if flags.get("transpose_b") or flags.get("adj_y") else b[-1]
    return [(*np.broadcast_shapes(a[:-2], b[:-2]), rows, columns)]


def _einsum(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    return [einsum_shape(op.attributes["equation"], shapes)]


def _window(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    settings, x = op.attributes, shapes[0]
    space = windows.space_of(x, settings["channels_first"])
    window = windows.Window.of(settings, settings.get("size") or shapes[1][:-2])
    if op.type == "Pool":
        channels, made = x[1 if settings["channels_first"] else -1], window.sizes(space)
    elif op.type == "Convolution":
        channels = shapes[1][-1] * (shapes[1][-2] if settings["depthwise"] else 1)
        made = window.sizes(space)
    elif "output_shape" in op.roles:
        return [tuple(values[op.roles.index("output_shape")].tolist())]
    else:
        channels = shapes[1][-2]
        made = window.transposed_sizes(space, settings.get("output_padding"))
    return [(x[0], channels, *made) if settings["channels_first"] else (x[0], *made, channels)]


def _recurrent(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    (batch, steps, _), units = shapes[0], op.attributes["units"]
    projections = (s[-1] for role, s in zip(op.roles, shapes, strict=True) if "projection" in role)
    width = next(projections, units)
    return [(batch, steps, width), (batch, width), (batch, units)]


def _attention(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    query, key, value = shapes[:3]
    return [(*query[:-1], value[-1]), (query[0], query[2], query[1], key[1])]


def _resize(op: Op, shapes: list[Any], values: list[Any]) -> list[Shape]:
    return [(shapes[0][0], *values[1].tolist(), shapes[0][-1])]


_RULES: dict[str, Callable[[Op, list[Any], list[Any]], Sequence[Shape | None]]] = {
    "Dense": _dense,
    "Embedding": lambda op, shapes, values: [(*shapes[0], *shapes[1][1:])],
    "Recurrent": _recurrent,
    "Attention": _attention,
    "Cond": lambda op, shapes, values: [shapes[1] if shapes[1] == shapes[2] else None],
    "While": lambda op, shapes, values: shapes[: len(op.attributes["parameters"])],
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(("Einsum", "EinsumDense"), _einsum),
    **dict.fromkeys(("Convolution", "TransposedConvolution", "Pool"), _window),
    **dict.fromkeys(
        (
            "ResizeBilinear",
            "ResizeNearestNeighbor",
            "ResizeBicubic",
            "ResizeArea",
            "ScaleAndTranslate",
        ),
        _resize,
    ),
    "CropAndResize": lambda op, shapes, values: [(shapes[1][0], *values[3], shapes[0][-1])],
}

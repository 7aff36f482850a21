"""The layers that a graph shows: their kinds, tensors, settings and wiring, in running order."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from weightpack._core.contents import Contents
from weightpack._dialects.classes import einsum_settings
from weightpack._dialects.paths import scopes_around, split_path
from weightpack._graph import flattening, forward, windows
from weightpack._graph.evaluating.movement import MEASURES
from weightpack._graph.evaluating.recurrent import PEEPHOLES
from weightpack._graph.fusing.algebra import as_weight
from weightpack._graph.ops import Graph, Op, consumers_of, value_of
from weightpack._graph.shapes import FreeShape, Shapes
from weightpack._graph.simplifying import simplified
from weightpack._model.kinds.resolving import head_settings
from weightpack._model.layer_info import LayerInfo

_KINDS = {
    "Dense": "dense",
    "EinsumDense": "dense",
    "Embedding": "embedding",
    "Convolution": "convolution",
    "TransposedConvolution": "transposed_convolution",
    "BatchNorm": "norm",
    "LayerNorm": "norm",
    "GroupNorm": "norm",
    "PRelu": "prelu",
}
_SETTINGS = (
    *("strides", "dilation", "padding", "channels_first", "depthwise", "transpose_b", "epsilon"),
    *("rms_scaling", "momentum", "partitions", "partition_strategy", "mask_zero", "units"),
    *("activation", "recurrent_activation", "forget_bias", "reset_after", "go_backwards"),
    "cell_clip",
)
_DATA_ROLES = ("x", "ids", "output_shape", "mask", "lengths")
_MOST_INPUTS = 8  # a residual stream gathers every layer before it


def forward_ops(graph: Graph) -> list[Op]:
    """The simplified forward pass, in running order."""
    ends = forward.ends_of(graph)
    new = simplified(ends)
    # An op stands for its first output, so an end that is a later one needs an op to read it.
    outputs = (
        Op("Identity", edge.name, [edge])[0] if edge.port else edge
        for edge in filter(None, map(new, ends))
    )
    return forward.in_running_order(graph, outputs)


class Layers:
    def __init__(self, ops: list[Op], contents: Contents | None = None) -> None:
        """With `contents`, a tensor counts only if it is a weight there."""
        self.ops, self.shapes, self._contents = ops, Shapes(ops), contents
        self._consumers = consumers_of(op for op in ops if op.type not in MEASURES)
        self._flattens = flattening.settings(ops, self.shapes)
        self.calls = dict(self._calls())
        """The weights of each op that is a layer, by part. A shared layer is several ops."""
        self.by_op: dict[Op, LayerInfo] = {}
        """Each layer, by the op that is its first call."""
        first: dict[tuple[str, ...], Op] = {}
        for op, weights in self.calls.items():
            first.setdefault(_identity(op, weights), op)
        names = dict(zip(first, _names({op: self.calls[op] for op in first.values()}), strict=True))
        self.names = {op: names[_identity(op, weights)] for op, weights in self.calls.items()}
        ranks = {name: rank for rank, name in enumerate(names.values())}
        behind: dict[Op, tuple[str, ...]] = {}
        for op in ops:
            flows = (n for edge in op.inputs if op.type not in MEASURES for n in behind[edge.op])
            found = dict.fromkeys(flows)
            latest = sorted(found, key=ranks.__getitem__)[-_MOST_INPUTS:]
            inputs = tuple(name for name in found if name in latest)
            behind[op] = (self.names[op],) if op in self.calls else inputs
            if op in self.calls and first[_identity(op, self.calls[op])] is op:
                self.by_op[op] = self._info(op, inputs)

    def _calls(self) -> Iterator[tuple[Op, dict[str, Op]]]:
        sources: dict[Op, list[Op]] = {}  # for an op that is made of weights and constants alone
        found, claimed = {}, set[Op]()
        for op in self.ops:
            if op.type == "Weight":
                is_weight = (
                    not self._contents
                    or self._contents.note(op.attributes["tensor"]).role == "weight"
                )
                sources[op] = [op] * (is_weight and op.attributes["dtype"] != "bool")
            elif op.type == "Const" or (op.type in MEASURES and op.inputs[0].op in sources):
                sources[op] = []
            elif op.type in _KINDS or op.type == "Recurrent":
                parts = {r: sources.get(e.op) for r, e in op.named.items() if r not in _DATA_ROLES}
                found[op] = _by_part(parts)
                claimed.update(found[op].values())
            elif op.inputs and all(e.op in sources for e in op.inputs) and not self._takes_data(op):
                sources[op] = list(dict.fromkeys(w for e in op.inputs for w in sources[e.op]))[
                    :_MOST_INPUTS
                ]
            elif op.type not in MEASURES and op.type != "While":
                found[op] = {_word(w): w for e in op.inputs for w in sources.get(e.op, ())}
        for op, weights in found.items():
            if op.type not in _KINDS and op.type != "Recurrent":
                weights = {
                    word: weight for word, weight in weights.items() if weight not in claimed
                }
            if weights:
                yield op, weights

    @staticmethod
    def _takes_data(op: Op) -> bool:
        """Whether one input is a constant that stands for the model's input."""
        values = (value_of(edge) for edge in op.inputs)
        return any(v is not None and v.ndim > 1 and v.dtype.kind == "f" for v in values)

    def _info(self, op: Op, inputs: tuple[str, ...]) -> LayerInfo:
        kind = op.attributes["cell"] if op.type == "Recurrent" else _KINDS.get(op.type, "other")
        weights = self.calls[op]
        parts = (part for part in weights if part in op.roles and not part.startswith("initial_"))
        is_direct = all(as_weight(op.named[part]) for part in parts)
        if kind != "other" and not (is_direct and weights.keys() <= set(op.roles)):
            kind = "other"  # its kernel is computed, as under a weight norm
        if any(edge.op.attributes.get("is_missing") for edge in op.inputs):
            kind = "other"
        settings = self._settings(op) if kind != "other" else {}
        tensors = {part: weight.attributes["tensor"] for part, weight in weights.items()}
        if kind == "dense" and op.inputs[0].op.type == "OneHot" and len(tensors) == 1:
            kind, settings, tensors = "embedding", {}, {"embeddings": tensors["kernel"]}
        return LayerInfo(self.names[op], kind, settings, tensors, inputs, self._output_shape(op))

    def _output_shape(self, op: Op) -> FreeShape | None:
        """Of the first output in use: a recurrent layer may give only its last step."""
        edges = (edge for user in self._consumers.get(op, ()) for edge in user.inputs)
        return self.shapes.of(op[min((e.port for e in edges if e.op is op), default=0)])

    def _settings(self, op: Op) -> dict[str, Any]:
        found = {key: op.attributes[key] for key in _SETTINGS if op.attributes.get(key) is not None}
        if "epsilon" in found:
            found["epsilon"] = float(f"{found['epsilon']:.7g}")  # it was stored as a float32
        if "strides" in found:
            found |= self._of_window(op)
        elif op.type.endswith("Norm"):
            found |= self._of_norm(op)
        elif op.type == "EinsumDense":
            found |= einsum_settings(op.attributes["equation"], "")
            projection = split_path(f"{self.names[op]}/kernel")[0]
            told = head_settings(projection, op.named["kernel"].op.attributes["shape"])
            found |= told if told.get("input_axes") == found["input_axes"] else {}
        if op.type == "Recurrent":
            found |= self._of_cell(op)
        else:
            found["activation"] = self._activation(op)
        return {k: v for k, v in found.items() if v is not None} | self._flattens.get(op, {})

    def _of_cell(self, op: Op) -> dict[str, Any]:
        projection = op.named.get("projection_kernel")
        shape = self.shapes.of(projection) if projection else None
        has_peepholes = any(word in op.roles for word in PEEPHOLES["forget_peephole"])
        return {"peepholes": has_peepholes or None, "projection": shape[-1] if shape else None}

    def _of_window(self, op: Op) -> dict[str, Any]:
        found: dict[str, Any] = {}
        x, is_first = op.named["x"], op.attributes["channels_first"]
        kernel, given, made = (self.shapes.of(e) for e in (op.named["kernel"], x, op[0]))
        channels = given and given[1 if is_first else -1]
        if kernel and kernel[-2] and (op.attributes.get("depthwise") or op.type != "Convolution"):
            found["groups"] = kernel[-2] if op.type == "Convolution" else 1
        elif kernel and kernel[-2] and channels:
            found["groups"] = channels // kernel[-2]
        for key, shape in (
            ("input_size", given),
            ("output_size", op.type != "Convolution" and made),
        ):
            found |= {key: windows.space_of(shape, is_first)} if shape else {}
        if op.type != "Convolution" and any("Slice" in e.type for e in self._consumers.get(op, ())):
            found |= {"padding": None, "output_size": None}  # the crop is its padding
        if x.op.type == "SpaceToBatchND":  # a dilated one, whose padding depends on the input
            block = value_of(x.op.inputs[1])
            return {"dilation": None if block is None else tuple(block.tolist()), "padding": None}
        return found

    def _of_norm(self, op: Op) -> dict[str, Any]:
        settings, shape = op.attributes, self.shapes.of(op.named["x"])
        if op.type != "LayerNorm":
            groups = {"norm_groups": settings["groups"]} if op.type == "GroupNorm" else {}
            return {"rms": False, "statistics": "group" if groups else "batch", **groups}
        found: dict[str, Any] = {"rms": bool(settings.get("rms"))}
        if settings["axes"] == (-1,) or op.layer:
            return found | {"statistics": "layer"}
        axes = sorted(axis % len(shape) for axis in settings["axes"]) if shape else []
        parts = [self.shapes.of(edge) for role, edge in op.named.items() if role != "x"]
        if shape and axes == list(range(1, len(shape) - 1)) and axes and parts[:1] == [shape[-1:]]:
            return found | {"statistics": "group", "norm_groups": shape[-1]}  # an instance norm
        is_over_its_parts = (
            shape and axes and parts[:1] == [shape[axes[0] :]] and axes[-1] == len(shape) - 1
        )
        return found | ({"statistics": "layer"} if is_over_its_parts else {})

    def _activation(self, op: Op) -> str:
        users = [user for user in self._consumers.get(op, ()) if "CrossEntropy" not in user.type]
        if len(users) != 1:
            return "linear"
        return str(
            users[0].attributes.get("function", {"Softmax": "softmax"}.get(users[0].type, "linear"))
        )


def _word(weight: Op) -> str:
    return str(weight.attributes.get("variable", weight.name)).rpartition("/")[2]


def _by_part(parts: Mapping[str, list[Op] | None]) -> dict[str, Op]:
    found: dict[str, Op] = {}
    for role, weights in parts.items():
        found |= (
            {role: weights[0]}
            if weights and len(weights) == 1
            else {_word(w): w for w in weights or ()}
        )
    return found


def _identity(op: Op, weights: Mapping[str, Op]) -> tuple[str, ...]:
    return op.type, *(weight.attributes["tensor"] for weight in weights.values())


def _names(calls: Mapping[Op, Mapping[str, Op]]) -> list[str]:
    """A layer is called after its variables' scope, or if it shares that, after its kernel."""
    variables = {
        op: [str(w.attributes.get("variable", w.name)) for w in weights.values()]
        for op, weights in calls.items()
    }
    scopes = {op: op.layer or _common_scope(names) for op, names in variables.items()}
    shared, taken, names = Counter(scopes.values()), Counter[str](), []
    for op, scope in scopes.items():
        name = scope if scope and shared[scope] == 1 else variables[op][0]
        names.append(f"{name}_{taken[name]}" if taken[name] else name)
        taken[name] += 1
    return names


def _common_scope(names: list[str]) -> str:
    shared = (s for s in scopes_around(names[0]) if all(n.startswith(f"{s}/") for n in names))
    return next(shared, "")

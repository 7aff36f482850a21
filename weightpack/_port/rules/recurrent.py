"""Recurrent layers: PyTorch's own where it has them, and else a cell from `pieces`, unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightpack._graph.fusing.algebra import as_weight
from weightpack._graph.ops import Edge, Op, value_of
from weightpack._port import recipes
from weightpack._port.rules.arithmetic import ACTIVATIONS
from weightpack._port.steps import (
    Code,
    Module,
    Recipe,
    Setting,
    Var,
    path_in,
    placeholders,
    shared_scope,
)
from weightpack._port.writer import Inexpressible, Tensor, Writer, in_place, literal

_STATES = ("initial_h", "initial_c")
_MASKS = ("mask", "lengths")
_DIRECTIONS = ("_l0", "_l0_reverse")
_SEQUENCE, _BATCH = in_place(3), in_place(2)
_BATCH_FIRST = Setting("batch_first", True, False)
_FUNCTIONS = {"linear": "nn.Identity()", "hard_sigmoid_keras2": "hard_sigmoid"}


class _Layer:
    """One direction: how to construct it, and where its tensors come from."""

    def __init__(self, op: Op) -> None:
        found = {r: as_weight(e) for r, e in op.named.items() if r not in ("x", *_MASKS, *_STATES)}
        parts = {role: each for role, each in found.items() if each}
        if len(parts) < len(found):
            raise Inexpressible("with weights that are computed")
        self.facts, self.weights = op.attributes, [each.weight.op for each in parts.values()]
        self.recipes = recipes.of_cell(parts, self.facts)
        self.cell, self.units = self.facts["cell"], int(self.facts["units"])
        whole = {role: {"tensor": role} for role in parts}
        shapes = {role: each.shape for role, each in parts.items()}
        (self.gates, self.inputs), (_, self.width) = (
            recipes.value_of(self.recipes[name] | {"parts": whole}, shapes.__getitem__).shape
            for name in ("weight_ih", "weight_hh")
        )
        self.activation = self.facts.get("activation", "tanh")
        self.gate = self.facts.get("recurrent_activation") or "sigmoid"
        self.clip = literal(np.float32(self.facts.get("cell_clip") or 0)) or None
        self.resets_after = bool(self.facts.get("reset_after")) or "bias_hh" in self.recipes
        self.projection = self.width if "weight_hr" in self.recipes else 0
        self.state_sizes = (self.width, self.units)[: 1 + (self.cell == "lstm")]

    @property
    def is_built_in(self) -> bool:
        if self.cell == "rnn":
            return self.activation in ("tanh", "relu")
        if (self.activation, self.gate) != ("tanh", "sigmoid"):
            return False
        if self.cell == "gru":
            return self.resets_after
        return not (self.clip or "input_peephole" in self.recipes) and self.projection < self.units

    def constructor(self) -> tuple[str, list[Setting]]:
        settings = [
            Setting("input_size", self.inputs),
            Setting("hidden_size", self.units),
            Setting("bias", "bias_ih" in self.recipes, True),
        ]
        projection = Setting("proj_size", self.projection, 0)
        if self.is_built_in:
            own = Setting("nonlinearity", self.activation, "tanh")
            return f"nn.{self.cell.upper()}", [*settings, own, projection, _BATCH_FIRST]
        settings.append(Setting("act", _function(self.activation), _function("tanh")))
        if self.cell == "rnn":
            return "CustomRNNCell", settings
        settings.append(Setting("gate", _function(self.gate), _function("sigmoid")))
        if self.cell == "gru":
            return "CustomGRUCell" if self.resets_after else "ResetBeforeGRUCell", settings
        settings.append(Setting("clip", self.clip, None))
        if self.projection or "input_peephole" in self.recipes:
            return "PeepholeLSTMCell", [*settings, projection]
        return "CustomLSTMCell", settings

    def zeros(self) -> dict[str, int]:
        """The length of each parameter that the module has and the source lacks."""
        constructor, _ = self.constructor()
        has_two = "bias_ih" in self.recipes and constructor != "ResetBeforeGRUCell"
        sizes = {"bias_hh": self.gates} if has_two else {}
        if constructor == "PeepholeLSTMCell":
            sizes |= {f"{gate}_peephole": self.units for gate in ("input", "forget", "output")}
        return {name: size for name, size in sizes.items() if name not in self.recipes}

    def likeness(self) -> object:
        """What the two directions of one module must share."""
        is_frozen = all(weight.attributes.get("trainable") is False for weight in self.weights)
        return self.constructor(), is_frozen


def _function(name: str) -> Code:
    call = _FUNCTIONS.get(name) or ACTIVATIONS[name].replace("($0)", "")
    if "$1" in call:
        raise Inexpressible(f"with the activation {name}")
    return Code(f"lambda x: {call.replace('$0', 'x')}" if "$0" in call else call)


def _module(writer: Writer, layers: Sequence[_Layer]) -> Module:
    constructor, settings = layers[0].constructor()
    settings += [Setting("bidirectional", len(layers) == 2, False)] * layers[0].is_built_in
    made: dict[str, Recipe] = {}
    zeros: dict[str, Any] = {}
    for layer, suffix in zip(layers, _DIRECTIONS if layers[0].is_built_in else [""], strict=False):
        made |= {name + suffix: recipe for name, recipe in layer.recipes.items()}
        zeros |= {name + suffix: np.zeros(size) for name, size in layer.zeros().items()}
    weights = [weight for layer in layers for weight in layer.weights]
    module = writer.module(constructor, layers[0].cell, settings, made, weights, zeros)
    if module is None:
        raise Inexpressible("with weights that another layer has")
    return module


def _is_same(a: Edge | None, b: Edge | None, depth: int = 8) -> bool:
    """Whether they are one tensor, or are computed in the same way."""
    if a == b or not (a and b and depth) or a.op.type == "Dropout":
        return a == b
    if (a.op.type, a.port, len(a.op.inputs)) != (b.op.type, b.port, len(b.op.inputs)):
        return False
    if a.op.type == "Const":
        return np.array_equal(value_of(a), value_of(b))
    is_alike = bool(a.op.inputs) and repr(a.op.attributes) == repr(b.op.attributes)
    pairs = zip(a.op.inputs, b.op.inputs, strict=True)
    return is_alike and all(_is_same(*pair, depth - 1) for pair in pairs)


def _reverses(op: Op, backward: Op) -> bool:
    """Whether the op turns time round in the way that this backward layer does."""
    if backward.attributes.get("go_backwards"):
        return op.type == "ReverseV2" and np.ravel(value_of(op.inputs[1])).tolist() in ([1], [-2])
    axes = op.attributes.get("seq_dim"), op.attributes.get("batch_dim", 0)
    is_along_time = op.type == "ReverseSequence" and axes == (1, 0) and "mask" not in backward.named
    return is_along_time and _is_same(op.inputs[1], backward.named.get("lengths"))


def _is_pair(forward: Op, backward: Op) -> bool:
    x = backward.named["x"]
    if not backward.attributes.get("go_backwards"):
        if not _reverses(x.op, backward):
            return False
        x = x.op.inputs[0]
    if forward.attributes.get("go_backwards") or not _is_same(x, forward.named["x"]):
        return False
    if not all(_is_same(forward.named.get(role), backward.named.get(role)) for role in _MASKS):
        return False
    a, b = _Layer(forward), _Layer(backward)
    return a.is_built_in and a.likeness() == b.likeness() and not set(a.weights) & set(b.weights)


def _directions(writer: Writer, op: Op) -> list[Op]:
    """The op, or the bidirectional pair that it is the first of."""
    for other in writer.ops:
        if other.type != "Recurrent" or other is op or other[0] in writer.held:
            continue
        states = [other.named[role] for role in _STATES if role in other.named]
        if writer.trials.reached(other[0]) and all(edge in writer.held for edge in states):
            for forward, backward in ((op, other), (other, op)):
                if _is_pair(forward, backward):
                    return [forward, backward]
    return [op]


def _mask(writer: Writer, op: Op, x: Var) -> Var | None:
    masks = []
    if edge := op.named.get("mask"):
        mask = writer.turned(edge, in_place(writer.rank(edge)))
        calls = ".flatten(1)" * (writer.rank(edge) > 2)
        calls += ".bool()" * (writer.trials.dtype(edge).kind != "b")
        masks.append(writer.emit(f"$0{calls}", mask, hint="mask") if calls else mask)
    if edge := op.named.get("lengths"):
        masks.append(writer.emit("length_mask($0, $1)", x, writer.tensor(edge).var, hint="mask"))
    return writer.emit("$0 & $1", *masks, hint="mask") if masks[1:] else next(iter(masks), None)


def _initial(writer: Writer, op: Op, role: str, x: Var, size: int) -> Var:
    if (edge := op.named.get(role)) is None:
        return writer.emit("$0.new_zeros(len($0), $1)", x, Setting("size", size))
    state = writer.turned(edge, in_place(writer.rank(edge)))
    is_whole = writer.shape(edge) == (writer.shape(op[0])[0], size)
    return state if is_whole else writer.emit("$0.expand(len($1), -1)", state, x)


def _stacked(writer: Writer, states: Sequence[Var], hint: str) -> Var:
    """With an axis of directions first. An encoder's last state has that already."""
    if states[1:]:
        return writer.emit("torch.stack([$0, $1])", *states, hint=hint)
    for step in writer.steps:
        if step.results == states and step.template == "$0.squeeze(0)":
            return step.inputs[0]
    return writer.emit("$0[None]", *states, hint=hint)


def _called(
    writer: Writer, ops: Sequence[Op], x: Var, mask: Var | None
) -> tuple[Var, list[list[Var]]]:
    """The outputs, which are zero where masked, and each direction's last states."""
    layers = [_Layer(op) for op in ops]
    layer, module = layers[0], _module(writer, layers)
    where: dict[str, Any] = {"module": module, "count": 1 + len(layer.state_sizes)}
    if ops[1:] and (scope := shared_scope([path_in(op.layer) for op in ops]) or module.path):
        module.path = where["path"] = scope
    initial = []
    if any(role in op.named for op in ops for role in _STATES):
        for role, size in zip(_STATES, layer.state_sizes, strict=False):
            given = [_initial(writer, op, role, x, size) for op in ops]
            initial.append(_stacked(writer, given, role[-1]) if layer.is_built_in else given[0])
    masks = [mask] if mask else []
    state = placeholders(len(initial), 1 + len(masks))
    state = f"({state})" if layer.is_built_in and initial[1:] else state
    if not layer.is_built_in:
        call = ["unroll($m, $0", state, "mask=$1" * len(masks)]
    else:
        call = ["run_masked($m, $0, $1" if mask else "$m($0", state]
        where["targets"] = "$0, ($1, $2)" if layer.cell == "lstm" else ""
    y, *last = writer.step(f"{', '.join(filter(None, call))})", x, *masks, *initial, **where)
    for var, hint in zip((y, *last), "xhc", strict=False):
        var.hint = hint
    if not layer.is_built_in:
        return y, [last]
    picks = {"$0[0]": "_forward", "$0[1]": "_backward"} if ops[1:] else {"$0.squeeze(0)": ""}
    return y, [[writer.emit(pick, v, hint=v.hint + picks[pick]) for v in last] for pick in picks]


def _repeats_outputs(op: Op) -> bool:
    """Whether a masked step gives the output before it, and not zeros."""
    is_zero = op.attributes.get("zero_output_for_mask") or "lengths" in op.named
    return "mask" in op.named and not is_zero


def _flipped(writer: Writer, x: Var | None) -> Any:
    return x and writer.emit("$0.flip(1)", x, hint=x.hint if x.hint == "mask" else "")


def _outputs(writer: Writer, op: Op, y: Var, mask: Var | None, last: list[Var]) -> list[Tensor]:
    if _repeats_outputs(op):
        y = writer.emit("repeat_over_masked($0, $1)", y, mask)
    return [Tensor(y, _SEQUENCE), *(Tensor(var, _BATCH) for var in last)]


def _recurrent(writer: Writer, op: Op) -> list[Tensor]:
    ops, source = _directions(writer, op), op.named["x"]
    if op is not ops[0] and not op.attributes.get("go_backwards"):
        source = source.op.inputs[0]
    x = writer.turned(source, _SEQUENCE)
    mask = _mask(writer, op, x)
    if rate := op.attributes.get("dropout"):  # Keras drops the same features at every step
        dropout = Module("nn.Dropout1d", "dropout", (), [Setting("dropout", round(rate, 6))])
        x = writer.emit("$m($0.mT).mT", x, module=dropout)
    if ops[1:]:
        return _bidirectional(writer, ops, x, mask)[ops.index(op)]
    if op.attributes.get("go_backwards"):
        x, mask = _flipped(writer, x), _flipped(writer, mask)
    y, (last,) = _called(writer, ops, x, mask)
    return _outputs(writer, op, y, mask, last)


def _bidirectional(
    writer: Writer, ops: Sequence[Op], x: Var, mask: Var | None
) -> list[list[Tensor]]:
    """Writes both ops, and those that turn the backward outputs round and join the two."""
    (forward, backward), (y, last) = ops, _called(writer, ops, x, mask)
    ahead, behind = writer.step("$0.chunk(2, 2)", y, count=2)
    ahead.hint, behind.hint = "ahead", "behind"
    if backward.attributes.get("go_backwards"):
        steps = _flipped(writer, behind)
    else:
        lengths = writer.tensor(writer.op.named["lengths"]).var
        steps = writer.emit("reverse_within($0, $1)", behind, lengths)
    made = [
        _outputs(writer, forward, ahead, mask, last[0]),
        _outputs(writer, backward, steps, _flipped(writer, mask), last[1]),
    ]
    for op, tensors in zip(ops, made, strict=True):
        writer.held.update((op[port], tensor) for port, tensor in enumerate(tensors))
    if any(map(_repeats_outputs, ops)):
        return made
    turned = [
        op[0] for op in writer.ops if op.inputs[:1] == [backward[0]] and _reverses(op, backward)
    ]
    writer.held.update(dict.fromkeys(turned, Tensor(behind, _SEQUENCE)))
    for op in writer.ops:
        joins_features = op.type == "ConcatV2" and value_of(op.inputs[-1]) in (2, -1)
        if joins_features and any(op.inputs[:-1] == [forward[0], e] for e in turned):
            writer.held[op[0]] = Tensor(y, _SEQUENCE)
    return made


def _reverse_sequence(writer: Writer, op: Op) -> Tensor:
    rank = writer.rank(op[0])
    first = op.attributes.get("batch_dim", 0) % rank, op.attributes["seq_dim"] % rank
    order = (*first, *(axis for axis in range(rank) if axis not in first))
    x, lengths = writer.turned(op.inputs[0], order), writer.tensor(op.inputs[1]).var
    return Tensor(writer.emit("reverse_within($0, $1)", x, lengths), order)


RULES: dict[str, Callable[[Writer, Op], Any]] = {
    "Recurrent": _recurrent,
    "ReverseSequence": _reverse_sequence,
}

"""Recognises one step of an LSTM, a GRU or a plain recurrent cell."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from weightpack._graph.evaluating import MISFITS
from weightpack._graph.evaluating.recurrent import PEEPHOLES
from weightpack._graph.fusing.algebra import ADDS, either_order, scalar_of
from weightpack._graph.fusing.cells.affine import Affine, Term, affine_edges
from weightpack._graph.ops import Edge, Op, number_of
from weightpack._graph.shapes import Shapes

_Sums = Mapping[Edge, Affine]
# A plain cell that was written by hand is dense layers to its author, and to a restore.
_STOCK_CELL = re.compile(r"(?i)cell|recurrent")
_CHOICES = ("Select", "SelectV2", "Cond")
_LONGEST_WAY_BACK = 16


@dataclass(frozen=True, eq=False)
class Step:
    settings: dict[str, Any]
    parts: dict[str, Edge]
    """The attributes and the parts of its `Recurrent` op."""
    x: Edge
    state: tuple[Edge, ...]
    new_state: tuple[Edge, ...]
    """Each is h, and for an LSTM c."""

    @cached_property
    def cell(self) -> tuple[Any, ...]:
        """What the steps of one layer have in common."""
        parts = (
            (role, edge.op.attributes.get("tensor", edge)) for role, edge in self.parts.items()
        )
        return *self.settings.items(), *parts


def steps_in(ops: Sequence[Op], shapes: Callable[[], Shapes]) -> dict[Edge, Step]:
    """Each step by its new h, in the order of `ops`."""
    sums = affine_edges(ops)
    readings: dict[Edge, list[Step]] = {}
    for op in (op for op in ops if not op.layer):
        with suppress(*MISFITS):
            for step in _readings(op, sums, readings):
                readings.setdefault(step.new_state[0], []).append(step)
    following = {
        parameter[0]: result
        for loop in ops
        if loop.type == "While"
        for parameter, result in zip(
            loop.attributes["parameters"][::-1], loop.inputs[::-1], strict=False
        )
    }
    recurring = {
        step.cell
        for own in readings.values()
        for step in own
        for origin in _origins(step.state[0], following)
        if any(other.cell == step.cell for other in readings.get(origin, ()))
    }
    found: dict[Edge, Step] = {}
    for h, own in readings.items():
        sure = [step for step in own if step.cell in recurring]
        for step in sure or (step for step in own if _is_cell_by_shape(step, shapes())):
            if all(len(shapes().of(edge) or "bn") == 2 for edge in (step.x, *step.state)):
                if "projection_kernel" in step.parts:
                    found.pop(h.op.named["x"], None)
                found[h] = step
                break
    return found


def _origins(edge: Edge, following: Mapping[Edge, Edge]) -> list[Edge]:
    """Where a state may come from, by way of masks, dropout and a loop's variable."""
    found = [edge]
    for each in found:  # which grows as we go
        if len(found) < _LONGEST_WAY_BACK:
            found += [following[each]] if each in following else []
            found += each.op.inputs[-2:] if each.op.type in (*_CHOICES, "Dropout") else []
    return found


def _is_cell_by_shape(step: Step, shapes: Shapes) -> bool:
    """Whether a step whose state we can't follow, as in a streaming model, is one all the same."""
    if step.settings["cell"] != "lstm":
        return bool(step.settings["cell"] == "gru")
    width, units = (shapes.of(step.state[0]) or (None,))[-1], step.settings["units"]
    if projection := step.parts.get("projection_kernel"):
        return bool(units != width == projection.op.attributes["shape"][1])
    return bool(width == units)


def _readings(op: Op, sums: _Sums, earlier: Mapping[Edge, list[Step]]) -> Iterator[Step]:
    """The steps that could end in this op."""
    if op.type == "Mul":
        yield from _lstm(op, sums)
    elif op.type in ADDS:
        yield from _gru(op, sums)
    elif op.type == "LSTMBlockCell":
        x, c, h, *weights = op.inputs
        yield Step(*block_lstm(op, weights), x, (h, c), (op[6], op[1]))
    elif op.type == "GRUBlockCell":
        x, h, *weights = op.inputs
        roles = ("gates_kernel", "candidate_kernel", "gates_bias", "candidate_bias")
        settings = _settings("gru", weights[1].op.attributes["shape"][1], "tanh", "sigmoid")
        parts = dict(zip(roles, weights, strict=True))
        yield Step(settings | {"reset_after": False}, parts, x, (h,), (op[3],))
    elif op.type == "Dense" and "bias" not in op.roles and not op.attributes["transpose_b"]:
        for step in earlier.get(op.named["x"], ()):
            if "forget_bias" in step.settings and "projection_kernel" not in step.parts:
                parts = step.parts | {"projection_kernel": op.named["kernel"]}
                yield replace(step, parts=parts, new_state=(op[0], step.new_state[1]))
    if op[0] in sums:
        yield from _rnn(op[0], sums[op[0]])


def block_lstm(op: Op, weights: Sequence[Edge]) -> tuple[dict[str, Any], dict[str, Edge]]:
    """The settings and parts of one of TensorFlow's own fused LSTM ops."""
    kernel, *peepholes, bias = weights
    is_v2, parts = op.type.endswith("V2"), {"kernel": kernel, "bias": bias}
    settings = _settings("lstm", kernel.op.attributes["shape"][1] // 4, "tanh", "sigmoid")
    settings |= {} if is_v2 else {"forget_bias": op.attributes.get("forget_bias", 1.0)}
    if (clip := op.attributes.get("cell_clip", 0.0 if is_v2 else 3.0)) > 0:
        settings["cell_clip"] = clip
    if op.attributes.get("use_peephole"):
        parts |= {words[0]: w for words, w in zip(PEEPHOLES.values(), peepholes, strict=True)}
    return settings, parts


def _settings(cell: str, units: int, activation: str, gate: str) -> dict[str, Any]:
    return {"cell": cell, "units": units, "activation": activation, "recurrent_activation": gate}


def _operands(edge: Edge | None, *types: str) -> list[tuple[Edge, Edge]]:
    return either_order(edge.op.inputs) if edge and edge.op.type in types else []


def _joined(edge: Edge | None) -> tuple[Edge, Edge] | None:
    """The input and the state that a TF1 cell puts side by side."""
    if edge is None or edge.op.type not in ("Concat", "ConcatV2") or len(edge.op.inputs) != 3:
        return None
    inputs = edge.op.inputs
    x, h, axis = inputs if edge.op.type == "ConcatV2" else (*inputs[1:], inputs[0])
    return (x, h) if number_of(axis) in (1, -1) else None


def _has_terms(gate: Affine, terms: Sequence[Term], place: int, count: int) -> bool:
    """Whether the gate sums just these terms, each from that place among its weight's gates."""
    wanted = {term._replace(start=place * gate.width) for term in terms}
    fits = all(term.shape[-1] == count * gate.width for term in terms)
    return fits and len(gate.terms) == len(terms) and set(gate.terms) == wanted


def _layouts(gate: Affine) -> Iterator[tuple[dict[str, Edge], Edge, Edge]]:
    """The parts, x and h, for a gate with one kernel as in TF1 or two as in Keras."""
    products = [(term.weight, term.source) for term in gate.terms if term.source]
    biases = [term for term in gate.terms if not term.source]
    if len(biases) > 1 or any(term.factor or term.row is not None for term in gate.terms):
        return
    bias = {"bias": biases[0].weight} if biases else {}
    if len(products) == 1 and bias and (both := _joined(products[0][1])):
        yield {"kernel": products[0][0], **bias}, *both
    for (kernel, x), (recurrent, h) in (products, products[::-1]) if len(products) == 2 else ():
        if recurrent.op.attributes["shape"][0] == gate.width:
            yield {"kernel": kernel, "recurrent_kernel": recurrent, **bias}, x, h


def _rnn(new_h: Edge, gate: Affine) -> Iterator[Step]:
    names = (term.weight.op.attributes.get("variable", "") for term in gate.terms)
    if (
        not gate.constant
        and _has_terms(gate, gate.terms, 0, 1)
        and any(map(_STOCK_CELL.search, names))
    ):
        settings = {"cell": "rnn", "units": gate.width, "activation": gate.function}
        for parts, x, h in _layouts(gate):
            yield Step(settings, parts, x, (h,), (new_h,))


def _lstm(op: Op, sums: _Sums) -> Iterator[Step]:
    """h = o * activation(c), where c = f * the last c + i * g."""
    for o, shown in either_order(op.inputs):
        is_activated = shown.op.type == "Activation"
        new_c = shown.op.inputs[0] if is_activated else shown
        activation = shown.op.attributes["function"] if is_activated else "linear"
        total, clip = _unclipped(new_c)
        products = (
            (kept, added)
            for old, new in _operands(total, *ADDS)
            for kept in _operands(old, "Mul")
            for added in _operands(new, "Mul")
        )
        for (f, c), (i, g) in products:
            if all(gate in sums for gate in (i, f, g, o)) and sums[g].function == activation:
                gates = [sums[gate] for gate in (i, f, o)]
                for settings, parts, x, h in _lstm_gates(gates, sums[g], (c, c, new_c)):
                    yield Step(settings | clip, parts, x, (h, c), (op[0], new_c))


def _unclipped(edge: Edge) -> tuple[Edge, dict[str, float]]:
    op, inputs = edge.op, edge.op.inputs
    if op.type == "Maximum" and inputs[0].op.type == "Minimum":
        (x, high), low = inputs[0].op.inputs, inputs[1]
    elif op.type == "ClipByValue":
        x, low, high = inputs
    else:
        return edge, {}
    limit = scalar_of(high) or 0
    return (x, {"cell_clip": limit}) if limit > 0 and scalar_of(low) == -limit else (edge, {})


def _lstm_gates(
    gates: list[Affine], g: Affine, seen: tuple[Edge, ...]
) -> Iterator[tuple[dict[str, Any], dict[str, Edge], Edge, Edge]]:
    """`gates` are i, f and o, and `seen` has the c that each may see through a peephole."""
    i, f, o = gates
    if i.constant or o.constant or g.constant or len({(e.function, e.width) for e in gates}) > 1:
        return
    peepholes = [
        term.weight
        for gate, c in zip(gates, seen, strict=True)
        for term in gate.terms
        if term == Term(term.weight, factor=c) and term.shape == (g.width,)
    ]
    counts = {sum(bool(term.factor) for term in gate.terms) for gate in gates}
    if (len(peepholes), counts) not in ((0, {0}), (3, {1})) or i.width != g.width:
        return
    plain = [e._replace(terms=tuple(t for t in e.terms if not t.factor)) for e in gates]
    for parts, x, h in _layouts(g):
        is_keras = "recurrent_kernel" in parts
        places = zip((*plain, g), (0, 1, 3, 2) if is_keras else (0, 2, 3, 1), strict=True)
        if all(_has_terms(e, g.terms, at, 4) for e, at in places) and not (is_keras and f.constant):
            settings = _settings("lstm", g.width, g.function, i.function)
            settings |= {} if is_keras else {"forget_bias": f.constant}
            words = (each[is_keras] for each in PEEPHOLES.values())
            yield settings, parts | dict(zip(words, peepholes, strict=False)), x, h


def _gru(op: Op, sums: _Sums) -> Iterator[Step]:
    """h = z * the last h + (1 - z) * n, where the reset gate r is somewhere in n."""
    for old, new in either_order(op.inputs):
        for (z, h), (rest, n) in (
            (kept, added) for kept in _operands(old, "Mul") for added in _operands(new, "Mul")
        ):
            one, taken = rest.op.inputs if rest.op.type == "Sub" else (rest, None)
            if scalar_of(one) != 1 or taken != z or z not in sums or n not in sums:
                continue
            for r in _reset_gates(sums[n], h):
                gates = sums[z], sums.get(r, sums[z]), sums[n]
                if len({(e.width, e.constant) for e in gates}) > 1 or gates[0].constant:
                    continue
                is_tf1 = sum(bool(term.source) for term in gates[0].terms) == 1
                found = (_tf1_gru if is_tf1 else _keras_gru)(*gates, r, h)
                if found and gates[0].function == gates[1].function:
                    settings = _settings("gru", sums[n].width, sums[n].function, sums[z].function)
                    settings["reset_after"] = any(term.factor for term in sums[n].terms)
                    yield Step(settings, *found, (h,), (op[0],))


def _reset_gates(n: Affine, h: Edge) -> set[Edge]:
    sources = [(_joined(term.source) or (term.source,))[-1] for term in n.terms]
    before = {r for source in sources for r, state in _operands(source, "Mul") if state == h}
    return {term.factor for term in n.terms if term.factor} or before


def _is_product(edge: Edge | None, a: Edge, b: Edge) -> bool:
    return (a, b) in _operands(edge, "Mul")


def _tf1_gru(
    z: Affine, r: Affine, n: Affine, reset: Edge, h: Edge
) -> tuple[dict[str, Edge], Edge] | None:
    for gates, x, state in _layouts(z):
        if state != h or not (_has_terms(r, z.terms, 0, 2) and _has_terms(z, z.terms, 1, 2)):
            continue
        parts = {f"gates_{word}": weight for word, weight in gates.items()}
        if not _has_terms(n, n.terms, 0, 1):
            continue
        for own, same_x, reset_h in _layouts(n):
            if (
                len(n.terms) == 2 == len(own)
                and "bias" in own
                and same_x == x
                and _is_product(reset_h, reset, h)
            ):
                return parts | {f"candidate_{word}": w for word, w in own.items()}, x
        roles: dict[tuple[Edge | None, Edge | None], str] = {  # of the cuDNN-compatible cell
            (x, None): "candidateinput_kernel",
            (None, None): "candidateinput_bias",
            (h, reset): "candidatehidden_kernel",
            (None, reset): "candidatehidden_bias",
        }
        weights = {(t.source, t.factor): t.weight for t in n.terms if t.row is None}
        if len(n.terms) == 4 and weights.keys() == roles.keys():
            return parts | {role: weights[key] for key, role in roles.items()}, x
    return None


def _keras_gru(
    z: Affine, r: Affine, n: Affine, reset: Edge, h: Edge
) -> tuple[dict[str, Edge], Edge] | None:
    of_x = [term for term in z.terms if term.source not in (None, h)]
    of_h = [term for term in z.terms if term.source == h]
    biases = [term for term in z.terms if not term.source]
    if len(of_x) != 1 or len(of_h) != 1 or any(term.factor for term in z.terms):
        return None
    if any(term.factor for term in n.terms):
        rows: set[int | None] = {0, 1}
        wanted = [t._replace(factor=reset) if t.source == h or t.row else t for t in z.terms]
    else:
        rows = {None}
        reset_h = next((t.source for t in n.terms if _is_product(t.source, reset, h)), None)
        wanted = [t._replace(source=reset_h) if t.source == h else t for t in z.terms]
    parts = {"kernel": of_x[0].weight, "recurrent_kernel": of_h[0].weight}
    parts |= {"bias": biases[0].weight} if biases else {}
    has_stock_bias = (
        {t.row for t in biases} == rows
        and len(biases) == len(rows)
        and all(t.weight == parts["bias"] and t.shape[:-1] in ((), (2,)) for t in biases)
    )
    gates = (z, z.terms), (r, z.terms), (n, wanted)
    fits = all(_has_terms(gate, terms, at, 3) for at, (gate, terms) in enumerate(gates))
    x = of_x[0].source
    return (parts, x) if x and fits and (has_stock_bias or not biases) else None

"""Rows for recurrent layers, and for the wrappers that work along time."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from weightpack._dialects.keras import counters
from weightpack._graph.activations import ACTIVATIONS
from weightpack._graph.keras.calls import Call, Flow, Sizes, Unhandled
from weightpack._graph.keras.pointwise import function_name
from weightpack._graph.keras.variables import Saved
from weightpack._graph.ops import Edge

CELLS = {
    "LSTM": "lstm", "LSTMCell": "lstm", "CuDNNLSTM": "lstm",
    "GRU": "gru", "GRUCell": "gru", "CuDNNGRU": "gru",
    "SimpleRNN": "rnn", "SimpleRNNCell": "rnn",
}  # fmt: skip
_GATES = {"lstm": "icfo", "gru": "zrh", "rnn": "h"}
"""In the order in which Keras 1 made their variables."""
_DIRECTION = re.compile(r"(forward|backward)(_.*)?")
_ON_THE_LAST_AXIS = ("Dense", "Activation", "Dropout", "ReLU", "LeakyReLU", "ELU")


def _parts(call: Call, cell: str, units: int, has_two_biases: bool) -> dict[str, Edge]:
    width = units * len(_GATES[cell])
    if cell != "rnn" and call.lowering.reader.major == 1 and len(call.saved) > 3:
        each: dict[str, Sizes] = {"W": (None, units), "U": (units, units), "b": (units,)}
        return call.weights(**{f"{k}_{gate}": v for gate in _GATES[cell] for k, v in each.items()})
    bias: Sizes = (2, width) if has_two_biases else (width,)
    if call.class_name.startswith("CuDNN"):
        bias = (2 * width,)
    has_bias = call.flag("use_bias", True)
    return call.weights(
        kernel=(None, width), recurrent_kernel=(units, width), bias=bias if has_bias else None
    )


def _cell(
    call: Call, inputs: dict[str, Edge | None], states: Iterator[Flow], **settings: Any
) -> tuple[Edge, list[Edge]]:
    """Runs one cell over a sequence, and gives its outputs and its last states."""
    if call.class_name not in CELLS:
        raise Unhandled(f"with the cell {call.class_name:.60}")
    cell, units = CELLS[call.class_name], call.size("units")
    is_cudnn = call.class_name.startswith("CuDNN")
    call.ignore("unit_forget_bias implementation use_cudnn")
    for key in ("dropout", "recurrent_dropout"):
        if rate := call.number(key, 0):
            settings[key] = rate
            call.refuse_training()
    functions = {"activation": "tanh"} | (
        {} if cell == "rnn" else {"recurrent_activation": "sigmoid"}
    )
    for key, default in functions.items():
        settings[key] = function_name(call, key, default)
        if settings[key] not in ACTIVATIONS:
            raise call.unhandled(key)
    if cell == "lstm":
        settings["forget_bias"] = 0.0
    elif cell == "gru":
        settings["reset_after"] = call.flag("reset_after", is_cudnn)
    roles = ("initial_h", "initial_c")[: 1 + (cell == "lstm")]
    initial = {role: state.edge for role, state in zip(roles, states, strict=False)}
    parts = _parts(call, cell, units, settings.get("reset_after", False))
    ordered = {"x": inputs["x"], **parts, **inputs, **initial}
    y = call.compound("Recurrent", ordered, cell=cell, units=units, **settings)
    return y, [y.op[1 + at] for at in range(len(roles))]


def _cells(call: Call) -> list[Call]:
    if call.class_name != "RNN":
        return [call]
    cell = call.inner_layer(call.get("cell"))
    if cell.class_name != "StackedRNNCells":
        return [call.part("", call.saved, cell)]
    stack = call.part("", (), cell)
    listed = stack.checked("cells", None, lambda cells: isinstance(cells, list) and bool(cells))
    stack.finish()
    by_place: dict[str, list[Saved]] = {}
    kernels = 0
    for each in call.saved:  # a legacy file lists one cell after another, each from its kernel on
        kernels += each.word == "kernel"
        by_place.setdefault(each.steps[-1] if each.steps else str(kernels - 1), []).append(each)
    calls, counts = [], Counter[str]()
    for at, layer in enumerate(map(call.inner_layer, listed)):
        kind = counters.snake_case(layer.class_name)
        saved = by_place.get(str(at)) or by_place.get(counters.numbered(kind, counts[kind]), [])
        counts[kind] += 1
        calls.append(call.part(f"cell_{at}", saved, layer))
    return calls


def _passed_on(call: Call, mask: Edge | None) -> Edge | None:
    """The mask of the output. In Keras 3.16, the layers of this file give none."""
    minor = call.lowering.reader.minor
    if mask is None or not call.is_keras3:
        return mask
    if minor is None:
        what = f"the mask after {call.path!r}, which depends on the unstated version of Keras 3"
        return call.op("Unsupported", mask, what=what)
    return mask if minor < 16 else None


def _sequence_and_states(call: Call) -> tuple[Flow, Edge | None, list[Flow]]:
    """The input, the mask that the cells obey, and the initial states."""
    call.bind("inputs", "initial_state")
    if not (flows := call.tensors()):
        raise Unhandled("without an input")
    x = flows[0] if "float" in flows[0].dtype else call.cast(flows[0], "float32")
    passed = call.get("mask")
    if isinstance(passed, list):  # one for each state too
        call.given["mask"] = passed[0] if passed else None
    x, states = replace(x, mask=call.mask(x)), call.tensors("initial_state") or flows[1:]
    # Keras 3 hands the input's mask to a layer only if the call has no other tensor.
    is_dropped = call.is_keras3 and states and call.get("mask") is None
    return x, None if is_dropped else x.mask, states


def _run(call: Call, x: Flow, mask: Edge | None, initial: Sequence[Flow]) -> list[Flow]:
    call.ignore("unroll stateful")  # a stateful layer starts from zeros too, once it is loaded
    is_time_major, is_backward = call.flag("time_major"), call.flag("go_backwards")
    zeroes = call.flag("zero_output_for_mask")
    y, states, waiting = x.edge, [], iter(initial)
    if is_time_major:
        y, mask = call.op("Transpose", y, [1, 0, 2]), mask and call.op("Transpose", mask, [1, 0])
    for cell in _cells(call):
        settings = {"go_backwards": is_backward, "zero_output_for_mask": zeroes}
        y, last = _cell(cell, {"x": y, "mask": mask}, waiting, **settings)
        states += last
        if cell is not call:
            cell.finish()
        if is_backward:  # the cells above get the steps as this one took them
            mask, is_backward = mask and call.op("ReverseV2", mask, [1]), False
    if len(initial) not in (0, len(states)):
        raise Unhandled(f"with {len(initial)} initial states")
    if call.flag("return_sequences"):
        y = call.op("Transpose", y, [1, 0, 2]) if is_time_major else y
        output = Flow(y, 3, _passed_on(call, x.mask))
    else:
        output = Flow(call.sliced(y, slice(None), -1) if zeroes and mask else y.op[1], 2)
    return [output, *(Flow(state, 2) for state in states if call.flag("return_state"))]


def recurrent(call: Call) -> list[Flow]:
    return _run(call, *_sequence_and_states(call))


def _direction(saved: Saved) -> str | None:
    found = (match[1] for name in reversed(saved.holders) if (match := _DIRECTION.fullmatch(name)))
    return next(found, "forward" if saved.steps[:1] == ("layer",) else None)


def bidirectional(call: Call) -> list[Flow]:
    x, mask, initial = _sequence_and_states(call)
    half, results = len(initial) // 2, []
    for direction, states in (("forward", initial[:half]), ("backward", initial[half:])):
        own = call.get("backward_layer") if direction == "backward" else None
        layer = call.inner_layer(own or call.get("layer"))
        saved = [each for each in call.saved if _direction(each) == direction]
        name = f"{direction}_{layer.name.removeprefix(f'{direction}_')}"
        part = call.part(name, saved, layer)
        if part.flag("time_major"):
            raise part.unhandled("time_major")
        if direction == "backward" and not own:
            part.given["go_backwards"] = not part.flag("go_backwards")
        part.given["zero_output_for_mask"] = part.flag("return_sequences")
        results.append(_run(part, x, mask, states))
        part.finish()
    (forward, *forward_states), (backward, *backward_states) = results
    if backward.rank == 3:
        backward = backward.then(call.op("ReverseV2", backward.edge, [1]))
    if call.given.get("merge_mode", "concat") is None:
        return [forward, backward, *forward_states, *backward_states]
    mode = call.choice("merge_mode", ("concat", "sum", "ave", "mul"), "concat")
    if mode == "concat":
        y = call.concat([forward.edge, backward.edge], -1)
    else:
        y = call.op("Mul" if mode == "mul" else "AddV2", forward.edge, backward.edge)
    y = call.op("RealDiv", y, 2.0) if mode == "ave" else y
    return [forward.then(y), *forward_states, *backward_states]


def time_distributed(call: Call) -> list[Flow]:
    x, (layer,) = call.tensor(), call.layers
    x = replace(x, mask=call.mask(x))
    if layer.class_name in _ON_THE_LAST_AXIS and not layer.config.get("noise_shape"):
        return [replace(call.lowering.call_inner(call, layer, x)[0], mask=_passed_on(call, x.mask))]

    def reshaped(edge: Edge, leading: Any, replaced: int) -> Edge:
        rest = call.shape(edge, slice(replaced, None))
        return call.op("Reshape", edge, call.concat([leading, rest], 0))

    steps = Flow(reshaped(x.edge, [-1], 2), x.grown(-1), None, x.dtype)
    if x.mask and x.rank != 3:
        steps = replace(steps, mask=reshaped(x.mask, [-1], 2))
    batch_and_time, results = call.shape(x.edge, slice(2)), []
    for y in call.lowering.call_inner(call, layer, steps):
        mask = x.mask if x.rank == 3 else None
        if call.is_keras3:
            mask = _passed_on(call, x.mask)
        elif y.mask:
            mask = reshaped(y.mask, batch_and_time, 1)
        elif steps.mask and x.mask:
            mask = call.op("Any", x.mask, call.vector(range(2, x.known_rank - 1)), keep_dims=False)
        results.append(Flow(reshaped(y.edge, batch_and_time, 1), y.grown(1), mask, y.dtype))
    return results

"""Ties a TensorFlow graph's variables to the source's tensors, which makes them `Weight` ops."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from weightpack._core.contents import Contents
from weightpack._core.errors import DamagedError
from weightpack._formats.foreign.tensorflow import messages, wire
from weightpack._graph.control_flow import origin_of
from weightpack._graph.ops import Edge, Op, value_of

FROZEN = "FrozenWeight"
"""The type of a constant that is one of the source's tensors, until it is bound."""

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_SLICE = re.compile(r"(?P<shape>(\d{1,18} )+)(?P<extents>(-|\d{1,18},\d{1,18})(:[-\d,]{1,37})*)")
_WRITES = re.compile(r"Assign\w*VariableOp|Resource(Scatter|StridedSliceAssign)\w*")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
_STATISTICS = ("moving_mean", "moving_variance")


def name_in(variable_def: bytes) -> str:
    with suppress(DamagedError):
        return messages.text(wire.one(memoryview(variable_def), 1, ""))
    return ""


def bind(
    ops: Mapping[str, Op], names: Mapping[str, str], contents: Contents, trainable: set[str] | None
) -> None:
    """`names` leads from a tensor's name as it was saved to its name in `contents`.

    A `Weight` gets the further attributes `variable`, which is the model's name for it, and for one
    partition of a tensor `box`, which has a slice for each axis.
    """
    restored: dict[Op, tuple[str, str]] = {}
    for op, name, piece in _restored(ops):
        if name in names:
            restored.setdefault(op, (name, piece))
    by_variable: dict[str, Op] = {}
    for op in (op for op in ops.values() if op.type in (*_VARIABLES, FROZEN)):
        facts = op.attributes
        variable = str(facts.get("shared_name") or op.name)
        own = (
            name
            for name in (facts.get("tensor"), op.name)
            if isinstance(name, str) and name in names
        )
        name, piece = next(((name, "") for name in own), restored.get(op, (variable, "")))
        op.attributes = {"shape": facts.get("shape"), "dtype": facts.get("dtype")}
        op.attributes |= {"variable": variable, "is_constant": op.type == FROZEN}
        if trainable is not None and op.type != FROZEN:
            op.attributes["trainable"] = op.name in trainable
        op.inputs = []
        if problem := _tie(op, names.get(name, name), piece, contents):
            op.type, op.attributes = "Unsupported", {"what": problem, "is_missing": True}
        else:
            by_variable[variable] = op
    for variable, op in by_variable.items():  # a graph for training never wires these to its norm
        scope = variable.removesuffix("beta").removesuffix("gamma")
        if scope != variable and all(scope + word in by_variable for word in _STATISTICS):
            op.attributes["statistics"] = {w: by_variable[scope + w][0] for w in _STATISTICS}


def refuse_changed(sequels: Iterable[tuple[list[Op], list[Op]]]) -> None:
    """A `Weight` always has its saved value, which is wrong for a read that follows a write."""
    for earlier, later in sequels:
        writes = (op for op in earlier if op.inputs and _WRITES.fullmatch(op.type))
        changed = {origin_of(op.inputs[0]).op for op in writes}
        for op in (op for op in later if changed and op.type in _READS and op.inputs):
            if (variable := origin_of(op.inputs[0]).op) in changed:
                what = f"a read of the variable {variable.name!r} after the model has changed it"
                op.type, op.attributes = "Unsupported", {"what": what}


def _tie(op: Op, name: str, piece: str, contents: Contents) -> str | None:
    """Makes the op a `Weight`, or says why the source has no tensor for it."""
    if name not in contents.tensors:
        return f"the variable {op.attributes['variable']!r}, for which there is no tensor"
    tensor, wanted = contents.tensors[name], op.attributes["shape"]
    shape = tensor.shape
    if (match := _SLICE.fullmatch(piece)) and tuple(map(int, match["shape"].split())) == shape:
        extents = (re.findall(r"\d+", extent) for extent in match["extents"].split(":"))
        box = tuple(
            slice(int(e[0]), int(e[0]) + int(e[1])) if e[1:] else slice(None) for e in extents
        )
        shape = tuple(len(range(size)[cut]) for size, cut in zip(shape, box, strict=False))
        op.attributes["box"] = box
    is_known = isinstance(wanted, tuple) and None not in wanted
    if is_known and wanted != shape:
        return f"a tensor {name!r} of shape {wanted}, where the source's is {shape}"
    op.type = "Weight"
    op.attributes |= {"tensor": name, "shape": shape}
    return None


def _restored(ops: Mapping[str, Op]) -> Iterator[tuple[Op, str, str]]:
    """Each variable that the graph's saver restores, with the tensor's name and its slice."""
    for op in ops.values():
        if op.type in ("Assign", "AssignVariableOp") and len(op.inputs) == 2:
            variable, value = map(origin_of, op.inputs)
            if value.op.type in ("RestoreV2", "RestoreSlice") and len(value.op.inputs) == 3:
                name, piece = (_text_at(edge, value.port) for edge in value.op.inputs[1:])
                yield variable.op, name, piece


def _text_at(edge: Edge, index: int) -> str:
    texts = value_of(origin_of(edge))
    is_there = texts is not None and texts.dtype == object and index < texts.size
    return messages.text(texts.flat[index]) if is_there else ""

"""Fills a model that `port` wrote, by the recipes that it keeps with its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightpack._core.contents import Contents
from weightpack._core.dtypes import Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import InMemory, Tensor
from weightpack._model.values import ABSENT, Value
from weightpack._opening import opened
from weightpack._restore.matching import Matching
from weightpack._restore.plan import Plan
from weightpack._restore.target import Port

_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


@dataclass
class Ported:
    """What the recipes settle, each by the name of a variable."""

    values: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.values or name in self.constants

    def rest_of(self, matched: Matching) -> Matching:
        pairs = [p for p in matched.pairs if not any(n in self for n in p.ours.parts.values())]
        tensors = {name: found for name, found in matched.tensors.items() if name not in self}
        return matched._replace(pairs=pairs, tensors=tensors)


class _UnmadeError(Exception):
    """Holds the value that stands for a recipe whose tensor is lacking, or has another shape."""


def follow(plan: Plan, matched: Matching) -> Ported:
    """It leaves to the usual matching a source from PyTorch, and what a rename gives a layer."""
    found, source = Ported(), plan.source.contents
    renamed = {n for p in matched.pairs if p.evidence == "rename" for n in p.ours.parts.values()}
    is_tensorflows = source.layout == "tf" or source.is_tf_checkpoint
    for port in plan.target.ports if source.layout != "torch" else ():
        if port.weights_file.is_file():
            if is_tensorflows or not port.variables.keys() <= source.tensors.keys():
                with opened(port.weights_file, None, None) as written:
                    _follow(plan, port, written, renamed, found)
        elif is_tensorflows:
            plan.object(
                f"{port.weights_file} is not there, and it says how a ported model is filled",
                "Put it back beside the model's code, or port the model again.",
                "So its layers are paired by name.",
            )
    return found


def _follow(plan: Plan, port: Port, written: Contents, renamed: set[str], found: Ported) -> None:
    from weightpack._port import ancestry, recipes

    if recipes.KEY not in written.metadata:
        return
    what = "its record of the source"
    try:
        made_by, record = written.metadata[recipes.KEY], written.metadata[ancestry.KEY]
        names = ancestry.counterparts(record, plan.source.contents)
        trained = [names.get(old, "") for old in record.get("trained", ())]
        values = {}
        for own, recipe in made_by.items():
            what = f"its recipe for {own!r}"
            if own in port.variables:
                values[port.variables[own]] = _value(plan, recipe, names, record["shapes"])
    except _MALFORMED as error:
        why = f"{what} is malformed ({error!r:.200}). Port the model again"
        raise damaged(written.origin, why) from error
    if not any(values.values()):
        return
    for name, value in values.items():
        is_overruled = name in renamed and plan.source.chosen.isdisjoint(value.sources)
        if name not in renamed or (value and not is_overruled):
            found.values[name] = value
    for own, tensor in written.tensors.items():
        if own not in made_by and own in port.variables:
            live = plan.target.contents.tensors[port.variables[own]]
            if live.shape == tensor.shape:
                array = tensor.read().astype(live.dtype.numpy)
                found.constants[port.variables[own]] = InMemory(live.dtype, array)
    plan.trained_order = trained if all(trained) else []
    plan.cut_off |= set(names.values()) - {n for v in values.values() for n in v.sources}


def _value(plan: Plan, recipe: Any, names: Mapping[str, str], shapes: Mapping[str, Any]) -> Value:
    from weightpack._port import recipes

    def shape_of(old: str) -> Shape:
        expected = tuple(shapes[old])
        stored = plan.source.value(names[old]) if old in names else ABSENT
        if not stored or stored.shape != expected:
            what = f"shape {expected}, as in the source of the port"
            raise _UnmadeError(stored.expecting(False, what))
        return expected

    try:
        value = recipes.value_of(recipe, shape_of)
    except _UnmadeError as unmade:
        stand_in: Value = unmade.args[0]
        return stand_in
    if value.problem or not value.sources:
        raise ValueError("its steps don't fit its tensor")
    return _with_names(value, names)


def _with_names(value: Value, names: Mapping[str, str]) -> Value:
    return replace(
        value,
        source=value.source and names[value.source],
        inputs=tuple(_with_names(each, names) for each in value.inputs),
        slots_from=value.slots_from and _with_names(value.slots_from, names),
    )

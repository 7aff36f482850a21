"""Ties the numbered state in a PyTorch file to weights, by the live optimizer's order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from weightpack._core.addresses import address_of
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note
from weightpack._dialects.keras.config import dig
from weightpack._dialects.torch import groups as torch_groups
from weightpack._dialects.torch.checkpoints import PARAMETER
from weightpack._model.optimizers.families import ADAM
from weightpack._model.optimizers.state import OptimizerState, states
from weightpack._restore.plan import Plan
from weightpack._restore.source import WRAPPER

_UNKNOWN = f"torch.{torch_groups.UNKNOWN}"


def tie(plan: Plan) -> None:
    """Notes which weight each numbered tensor belongs to. Only PyTorch's files have any."""
    live = [name for name, optimizer in plan.target.optimizers.items() if optimizer.groups]
    source = plan.source.contents
    source = plan.source.contents = replace(
        source, tensors=dict(source.tensors), notes=dict(source.notes)
    )
    for saved in states(source):
        if any(_is_numbered(saved, name) for name in saved.members):
            _tie(plan, saved, live)
    for name in source.hyperparameters.keys() - {saved.name for saved in states(source)}:
        state, groups = _plain(source, name, "state"), _plain(source, name, "param_groups", "0")
        if isinstance(state, dict) and isinstance(groups, dict) and _is_empty(state):
            # It has taken no step, or keeps nothing. A capture says so with a counter.
            kind = f"torch.{torch_groups.class_of(groups, ())}"
            source.tensors[f"{name}/step"] = as_tensor(np.int64(0), name)
            source.notes[f"{name}/step"] = Note("state", optimizer=name, quantity="step", kind=kind)


def loose(saved: OptimizerState) -> list[str]:
    """The optimizer's numbered tensors that are not tied to any weight."""
    return [
        n for n in saved.members if _is_numbered(saved, n) and not saved.contents.note(n).variable
    ]


def _tie(plan: Plan, saved: OptimizerState, live: list[str]) -> None:
    fitting = {ours: ties for ours in live if (ties := _by_order(plan, saved, ours))}
    if len(fitting) > 1:  # go by the name in a dict of optimizers, or by the place in a list
        last = (saved.name or "").rpartition("/")[2]
        meant = (saved.name, last, live[int(last)] if last in map(str, range(len(live))) else None)
        fitting = {ours: ties for ours, ties in fitting.items() if ours in meant}
    notes = saved.contents.notes
    if len(fitting) == 1:
        [(ours, ties)] = fitting.items()
        described = plan.target.optimizers[ours]
        is_its_class = _could_be_its_class(plan, saved, ours)
        for name in saved.members:
            note = notes[name]._replace(variable=ties.get(name))
            notes[name] = note._replace(kind=described.kind) if is_its_class else note
    elif loose(saved):
        plan.hints.append(
            f"It does not say which weights {saved.name!r} trained. Restore it into a PyTorch "
            "optimizer with the same groups of parameters, in the same order. A capture of that "
            "one then fits any framework."
        )


def _by_order(plan: Plan, saved: OptimizerState, ours: str) -> dict[str, str]:
    """The source's weight for each tensor, or nothing if the orders can't be the same."""
    source, groups = saved.contents, plan.target.optimizers[ours].groups
    sizes = _plain(source, saved.name or "", "param_groups")
    if isinstance(sizes, list):
        counts = [len(p) if isinstance(p := dig(group, "params"), list) else 0 for group in sizes]
        if counts != list(map(len, groups)):
            return {}
    places: dict[tuple[str, ...], str] = {
        (str(index), str(number)): plan.recipes[weight].sources[0] if weight in plan.recipes else ""
        for index, group in enumerate(groups)
        for number, weight in enumerate(group)
    }
    ties = {}
    for name in (name for name in saved.members if _is_numbered(saved, name)):
        weight = places.get(address_of(source.note(name)).path)
        if weight is None:
            return {}
        if weight:
            is_slot = source.note(name).role == "slot"
            if is_slot and source.tensors[weight].shape != source.tensors[name].shape:
                return {}
            ties[name] = weight
    return ties if _overrules_the_file(plan, saved, ours, ties) else {}


def _overrules_the_file(plan: Plan, saved: OptimizerState, ours: str, ties: dict[str, str]) -> bool:
    """Whether `ties`, from the live optimizer's order, may replace those read from the file.

    The reader assumed that each group is in the model's order. A live optimizer knows better only
    if its module has the same names as the saved one.
    """
    stored = plan.source.stored_name

    def models(weights: Iterable[str]) -> set[str]:
        return {stored(weight).rpartition("/")[0] for weight in weights}

    if not models(saved.weights) <= models(ties.values()):
        return False
    if all(saved.contents.note(name).variable in (None, weight) for name, weight in ties.items()):
        return True
    names = (w for group in plan.target.optimizers[ours].groups for w in group if w in plan.recipes)
    origins = {WRAPPER.sub("", w): stored(plan.recipes[w].sources[0]) for w in names if w}
    if all(WRAPPER.sub("", old.rpartition("/")[2]).endswith(new) for new, old in origins.items()):
        return True
    if not saved.weights.isdisjoint(ties.values()):
        plan.warnings.append(
            f"{plan.source.origin} numbers the parameters of {saved.name!r}, and the live "
            "optimizer has them in another order. They are taken to be in the saved model's order."
        )
    return False


def _could_be_its_class(plan: Plan, saved: OptimizerState, ours: str) -> bool:
    """Whether a saved optimizer whose class is in doubt could be of the live one's class.

    Before PyTorch 2.6, a file of AdamW looked just like one of Adam.
    """
    if saved.kind == _UNKNOWN:  # a scheduler adds settings, so the saved ones may be more
        return plan.target.contents.hyperparameters[ours].keys() <= saved.hyperparameters().keys()
    told = _plain(saved.contents, saved.name or "", "param_groups", "0", "decoupled_weight_decay")
    return (
        saved.kind == "torch.Adam" and told is None and plan.target.optimizers[ours].family is ADAM
    )


def _plain(source: Contents, optimizer: str, *keys: str) -> Any:
    """One of the plain values in an optimizer's state_dict."""
    value: Any = source.metadata
    for key in (*optimizer.split("/"), *keys):
        items = {str(i): item for i, item in enumerate(value)} if isinstance(value, list) else value
        value = dig(items, key)
    return value


def _is_empty(state: dict[str, Any]) -> bool:
    return all(isinstance(s, dict) and all(v is None for v in s.values()) for s in state.values())


def _is_numbered(saved: OptimizerState, name: str) -> bool:
    return address_of(saved.contents.note(name)).scheme == PARAMETER

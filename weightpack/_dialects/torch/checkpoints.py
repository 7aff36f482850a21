"""Roles in a PyTorch checkpoint.

An optimizer's state_dict numbers its parameters, and does not name them. Each of its tensors gets
that number as its address, and is tied to a weight only where the file leaves one possibility.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightpack._core.addresses import Address
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import STATE, WEIGHT, Contents, Note
from weightpack._core.dtypes import Shape
from weightpack._dialects.torch import groups as torch_groups
from weightpack._model.optimizers.families import ADAM, family_of
from weightpack._model.optimizers.state import PARAMETER, group_name

_STEPS = ("global_step", "step", "iteration", "iter", "iter_num", "steps")
_BOOKKEEPING = re.compile(
    r"(?i)(.*[/_])?((rng|random)_?states?|rng|schedulers?|callbacks|loops)(_state_dict)?(/.*)?"
)
_STATISTICS = re.compile(r"(.*[./])?(running_mean|running_var)")
_AVERAGED_COPY = re.compile(r"(?i)(?<![a-z])(ema|swa)(?![a-z])")
_NOT_LIKE_THE_WEIGHT = re.compile(r"step|mu_product|eta|(.*_)?(row|col)(_.*)?")
_MOST_COMPARISONS = 20_000_000


@dataclass
class _Parameter:
    group: int
    number: int
    name: str | None
    """The parameter's name, if the optimizer was given named parameters."""
    state: dict[str, str] = field(default_factory=dict)
    """The name of the tensor for each key."""
    shape: Shape | None = None
    """None for a parameter that never had a gradient."""


def is_modules(name: str) -> bool:
    """Whether the name looks like a key in a module's state_dict."""
    key = name.rpartition("/")[2]
    return "." in key or key in ("weight", "bias") or key.startswith("weight_")


def describe(
    contents: Contents, optimizers: Mapping[str, Mapping[str, Any]], marks: Mapping[str, object]
) -> None:
    """Fills in the step, the notes and the hyperparameters of a PyTorch file.

    `optimizers` has each optimizer's plain values by its prefix. Tied weights have equal `marks`.
    """
    contents.step = _step(contents)
    optimizers = {prefix: plain for prefix, plain in optimizers.items() if _groups(plain)}
    owned: dict[str, list[str]] = {prefix: [] for prefix in optimizers}
    for name in contents.tensors:
        inner = re.finditer(r"(?<![^/])(state|param_groups)/", name)
        owner = next((name[: m.start()] for m in inner if name[: m.start()] in owned), None)
        if owner is not None:
            owned[owner].append(name)
        # Lightning keys its best scores by their files' paths, whose dots are no module's.
        is_modules_own = is_modules(name) and "/best_k_models/" not in name
        is_state = owner is not None or (_BOOKKEEPING.fullmatch(name) and not is_modules_own)
        contents.notes[name] = STATE if is_state else WEIGHT
    models = _models(contents, marks)
    passes = sum(len(_groups(plain)) for plain in optimizers.values())
    if passes * len(contents.tensors) > _MOST_COMPARISONS:
        models = []
    for prefix, plain in optimizers.items():
        _describe_optimizer(contents, prefix, plain, owned[prefix], models)


def _step(contents: Contents) -> int | None:
    for key in _STEPS:
        value, tensor = contents.metadata.get(key), contents.tensors.get(key)
        if tensor is not None and not tensor.shape and tensor.dtype.name.startswith("int"):
            value = tensor.read().item()
        if type(value) is int and 0 <= value < 1 << 63:
            return value
    return None


def _groups(plain: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = plain["param_groups"]
    is_usual = isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(isinstance(key, int | str) for key in group["params"])
        for group in groups
    )
    return groups if is_usual else []


def _models(contents: Contents, marks: Mapping[str, object]) -> list[list[str]]:
    """For each state_dict, the tensors that could be parameters, in order."""
    models: dict[str, dict[object, str]] = {}
    for name in contents.named("weight"):
        prefix, dtype = name.rpartition("/")[0], contents.tensors[name].dtype
        can_learn = name in marks and (dtype.is_float or "complex" in dtype.name)
        if can_learn and not _STATISTICS.fullmatch(name) and not _AVERAGED_COPY.search(prefix):
            models.setdefault(prefix, {}).setdefault(marks[name], name)
    return [list(model.values()) for model in models.values()]


def _describe_optimizer(
    contents: Contents,
    prefix: str,
    plain: Mapping[str, Any],
    members: list[str],
    models: list[list[str]],
) -> None:
    owner, groups = prefix.removesuffix("/") or "optimizer", _groups(plain)
    members = [*members, *_add_counters(contents, prefix, plain)]
    parameters = _parameters(contents, prefix, groups, members)
    keys = {key for parameter in parameters for key in parameter.state}
    called = torch_groups.class_of(groups[0], keys)
    is_adam = family_of(called) is ADAM
    words = torch_groups.ADAM_WORDS if is_adam else {}
    base = Note("state", optimizer=owner, kind=f"torch.{called}")
    contents.notes |= dict.fromkeys(members, base)
    for index, group in enumerate(groups):
        settings = _with_tensors(contents, f"{prefix}param_groups/{index}/", group)
        contents.hyperparameters[group_name(owner, index)] = torch_groups.hyperparameters(settings)
    is_flat = called != "LBFGS"  # which keeps one history for all the parameters
    weights = _weights(contents, parameters, models if is_flat else [])
    for parameter, weight in zip(parameters, weights, strict=True):
        place = (str(parameter.group), str(parameter.number)) if is_flat else ()
        note = base._replace(
            variable=weight,
            address=None if weight and parameter.name else str(Address(PARAMETER, place)),
            settings={"group": parameter.group} if parameter.group else None,
        )
        for key, name in parameter.state.items():
            word = words.get(key, key)
            if is_flat and contents.tensors[name].shape == parameter.shape and key != "step":
                contents.notes[name] = note._replace(role="slot", slot=word)
            else:
                contents.notes[name] = note._replace(quantity=word)


def _add_counters(contents: Contents, prefix: str, plain: Mapping[str, Any]) -> Iterator[str]:
    """Adds an optimizer's plain numbers as tensors, and yields their names.

    Before PyTorch 1.12 counters were plain numbers, which its loader now makes into tensors.
    """
    for index, state in plain.get("state", {}).items():
        for key, value in state.items() if isinstance(state, dict) else ():
            name = f"{prefix}state/{index}/{key}"
            if (
                type(value) in (int, float)
                and abs(value) < 1 << 63
                and name not in contents.tensors
            ):
                contents.tensors[name] = as_tensor(np.float32(value), name)
                yield name


def _with_tensors(contents: Contents, prefix: str, group: dict[str, Any]) -> dict[str, Any]:
    """The group's settings, with any rate or beta that is a tensor read as a number."""

    def number(key: str, plain: Any) -> Any:
        tensor = contents.tensors.get(prefix + key)
        is_number = tensor is not None and tensor.shape in ((), (1,)) and tensor.dtype.is_float
        return float(tensor.read().item()) if tensor and is_number else plain

    betas = group.get("betas")
    by_key = {str(i): b for i, b in enumerate(betas)} if isinstance(betas, list) else betas
    by_key = by_key if isinstance(by_key, dict) else {}
    return group | {
        "lr": number("lr", group.get("lr")),
        "betas": [number(f"betas/{key}", by_key.get(key)) for key in "012"],
    }


def _parameters(
    contents: Contents, prefix: str, groups: list[dict[str, Any]], members: list[str]
) -> list[_Parameter]:
    found: dict[str, _Parameter] = {}
    for index, group in enumerate(groups):
        names = group.get("param_names")
        told = dict(enumerate(names)) if isinstance(names, list) else {}
        for number, key in enumerate(group["params"]):
            name = told.get(number, key)  # a distributed state_dict has names as its keys
            found[str(key)] = _Parameter(index, number, name if isinstance(name, str) else None)
    for name in members:
        part, key, word = (*name.removeprefix(prefix).split("/", 2), "")[:3]
        if part == "state" and key in found and word:
            found[key].state[word] = name
    for parameter in found.values():
        alike = (n for k, n in parameter.state.items() if not _NOT_LIKE_THE_WEIGHT.fullmatch(k))
        shapes = (contents.tensors[name].shape for name in alike)
        parameter.shape = max(shapes, key=lambda s: (len(s), math.prod(s)), default=None)
        if {"row_var", "col_var"} <= parameter.state.keys():  # Adafactor's, of (n, 1) and (1, m)
            rows, columns = (contents.tensors[parameter.state[k]] for k in ("row_var", "col_var"))
            parameter.shape = tuple(map(max, rows.shape, columns.shape))
    return list(found.values())


def _weights(
    contents: Contents, parameters: list[_Parameter], models: list[list[str]]
) -> list[str | None]:
    """The weight of each parameter, from the one state_dict that fits, or from all together."""
    fitting = [found for model in models if (found := _within(contents, parameters, model))]
    if not fitting:
        together = [name for model in models for name in model]
        fitting = [found] if (found := _within(contents, parameters, together)) else []
    return fitting[0] if len(fitting) == 1 else [None] * len(parameters)


def _within(
    contents: Contents, parameters: list[_Parameter], model: list[str]
) -> list[str | None] | None:
    """The weight in `model` for each parameter, where only one fits. None if the model does not.

    A group keeps the model's order, so a parameter is settled when matching from the front and
    from the back give the same weight.
    """
    if len(parameters) > len(model):
        return None
    by_key = {name.rpartition("/")[2]: name for name in model}
    named = [by_key.get(parameter.name or "") for parameter in parameters]
    if all(named) and len(by_key) == len(model):
        pairs = zip(parameters, named, strict=True)
        return named if all(_earliest(contents, [p], [n or ""]) for p, n in pairs) else None
    groups: dict[int, list[_Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(parameter.group, []).append(parameter)
    found: dict[int, list[str | None]] = {}
    claimed: dict[str, int] = {}
    for index, group in [*groups.items()] * 2:  # what one group claims may settle an earlier one
        free = [name for name in model if claimed.get(name, index) == index]
        first = _earliest(contents, group, free)
        last = _earliest(contents, group[::-1], free[::-1])[::-1]
        if not first:
            return None
        found[index] = [a if a == b else None for a, b in zip(first, last, strict=True)]
        claimed |= dict.fromkeys(filter(None, found[index]), index)
    return [name for names in found.values() for name in names]


def _earliest(contents: Contents, group: Sequence[_Parameter], model: list[str]) -> list[str]:
    rest, found = iter(model), []
    for parameter in group:
        name = next((n for n in rest if parameter.shape in (None, contents.tensors[n].shape)), None)
        if name is None:
            return []
        found.append(name)
    return found

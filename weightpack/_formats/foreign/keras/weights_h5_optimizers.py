"""The optimizers in a `.weights.h5` file, where nothing says which slot is of which weight."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

from weightpack._core.contents import Contents, Note
from weightpack._core.dtypes import Shape
from weightpack._core.tensor import Tensor
from weightpack._dialects import optimizer_names
from weightpack._dialects.keras import counters
from weightpack._dialects.keras import optimizers as keras_optimizers
from weightpack._dialects.keras import slots as keras_slots
from weightpack._dialects.keras.optimizers import OptimizerConfig
from weightpack._model.optimizers import families
from weightpack._model.optimizers.settings import ACCUMULATION, SCHEDULE, SLOT_SWITCHES

Groups = dict[str, list[str]]
"""The tensors of each object, in Keras's order."""

_NAMED = re.compile(r"(^|_)optimizer$")
_HINT = re.compile(r"(^|[/_])opt(s|im[a-z]*)?($|[/_\d])")
_INNER = re.compile(r"/inner_optimizer$")
_OF_LOSS_SCALE = ("wrapper_step", "wrapper_learning_rate", "step_counter", "dynamic_scale")
_MOST_COMPARED = 1 << 20
# The parts of Keras's own layers, in the order of their weights, and the rank of their kernels.
_PARTS = (
    (("query_dense", "key_dense", "value_dense", "output_dense"), 3),
    (("forward_layer/cell", "backward_layer/cell"), 2),
)
_PART = re.compile(rf"(.+)/_?({'|'.join(part for parts, _ in _PARTS for part in parts)})")


def find(groups: Groups, tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> Groups:
    """The groups that are optimizers: those that start with a counter, and have a name or slots.

    A counter alone is not enough, since a layer may start with one too.
    """
    counting = {
        owner: members
        for owner, members in groups.items()
        if owner
        and not tensors[members[0]].shape
        and tensors[members[0]].dtype.numpy.kind in "iu"
        and owner.rpartition("/")[0].rpartition("/")[2] not in counters.LAYER_LISTS
    }
    weights = {n: tensors[n].shape for o in groups if o not in counting for n in groups[o]}
    slot_shapes = {part for s in weights.values() for part in (s, s[:-1], s[:-2] + s[-1:])}

    def is_optimizer(owner: str) -> bool:
        called = (owner.rpartition("/")[2], names.get(owner, ""))
        if any(
            _NAMED.search(counters.stem(name)) or optimizer_names.from_name(name) for name in called
        ):
            return True
        shapes = [tensors[name].shape for name in groups[owner]]
        if _HINT.search(owner):  # Keras 3, which stores names, has a rate or slots after the step
            return set(shapes) <= {(), *slot_shapes} and (len(shapes) > 1 or not names)
        return any(shapes) and bool(_readings(shapes, (1, 2), weights))

    return {owner: members for owner, members in counting.items() if is_optimizer(owner)}


def add(
    contents: Contents, optimizers: Groups, layers: Groups, names: Mapping[str, str], compiled: Any
) -> None:
    """Notes the role of each optimizer's tensors.

    `compiled` is the configuration of the model's own optimizer, if the file has one.
    """
    within = list(keras_optimizers.optimizers_within(compiled))
    counts = Counter(each.name for each in within)
    by_name = {each.name: each for each in within if counts[each.name] == 1}

    def settings_of(group: str) -> OptimizerConfig:
        name = names.get(group, "")
        is_own = _INNER.sub("", group) == "optimizer"
        found = keras_optimizers.optimizer(compiled) if is_own else by_name.get(name)
        found = found or OptimizerConfig()
        # In a list, a group is named for its class.
        parent, _, leaf = group.rpartition("/")
        listed = optimizer_names.from_name(leaf) if parent and parent not in layers else None
        return found._replace(kind=found.kind or optimizer_names.from_name(name) or listed)

    inside: dict[str, list[str]] = {}
    for group in optimizers:
        outer = group.rpartition("/")[0]
        while outer and outer not in optimizers:
            outer = outer.rpartition("/")[0]
        inside.setdefault(outer, []).append(group)
    for group, members in optimizers.items():
        inner = inside.get(group, [])
        members = _without_repeats(contents, members, [n for i in inner for n in optimizers[i]])
        if wrapped := next((each for each in inner if _INNER.sub("", each) == group), None):
            note = Note("state", optimizer=group, kind=settings_of(wrapped).kind)
            for name, quantity in zip(members, _OF_LOSS_SCALE, strict=False):
                contents.notes[name] = note._replace(quantity=quantity)
            continue
        if counters.stem(names.get(group, "")) == "multi_optimizer":
            members = members[:2]  # those inside it may be stored under other attributes
        owner, settings = _INNER.sub("", group), settings_of(group)
        _add_one(contents, owner, members, layers, settings)
        # Keras 3, which stores names, has a constant rate right after the step.
        if names and members[1:] and contents.tensors[members[1]].shape:
            contents.hyperparameters[owner] = settings.hyperparameters | {SCHEDULE: 1.0}


def _without_repeats(contents: Contents, members: list[str], inner: list[str]) -> list[str]:
    """A wrapper's own variables, without those of its inner optimizers that it repeats."""
    own = max(0, len(members) - len(inner))
    last, theirs = (Counter(contents.tensors[n].shape for n in x) for x in (members[own:], inner))
    return members[:own] if last == theirs else members


def _add_one(
    contents: Contents,
    owner: str,
    members: list[str],
    layers: Groups,
    settings: OptimizerConfig,
) -> None:
    if settings.hyperparameters:
        contents.hyperparameters[owner] = settings.hyperparameters
    tensors, own = contents.tensors, Note("state", optimizer=owner, kind=settings.kind)
    weights = {name: tensors[name].shape for names in layers.values() for name in names}
    averages = _averages(tensors, members, layers, weights, settings)
    others = [name for name in members if name not in averages]
    shapes = [tensors[name].shape for name in others]
    scalars = next((index for index, shape in enumerate(shapes) if shape), len(shapes))
    starts = range(2 if settings.has_rate and scalars > 1 else 1, min(scalars, 4) + 1)
    readings = (
        _readings(shapes, starts, weights)
        if optimizer_names.may_keep_moments(settings.kind)
        else []
    )
    is_nadam = families.family_of_kind(settings.kind) is families.family_of("Nadam")
    if is_nadam and not readings and shapes[-1:] == [()]:  # Keras 3 ends with the product of its u
        readings = _readings(shapes[:-1], starts, weights)
    readings = readings or _block_readings(shapes, starts, weights, settings)
    start = readings[0][0] if readings else scalars
    layouts = [layout for at, layout in readings if at == start]
    layout = layouts[0] if len(layouts) == 1 else []
    wanted = keras_slots.weight_shapes(layout, shapes[start : start + len(layout)])
    trained = _trained(wanted, layers, weights) if layout else []
    slots = dict(zip(others[start:], layout, strict=False))

    has_rate = start > 1 and settings.has_rate is not False and tensors[members[1]].dtype.is_float
    known = ("step", "learning_rate")[: 1 + has_rate]
    for name, quantity in zip(members, known, strict=False):
        contents.notes[name] = own._replace(quantity=quantity)
    has_scalars = () in weights.values()
    for position, name in enumerate(members[len(known) :]):
        note, tensor = own._replace(address=f"position:{position}"), tensors[name]
        if name in averages:
            note = note._replace(role="average", variable=averages[name])
        elif name in slots:
            word, number = slots[name]
            note = note._replace(role="slot", variable=trained[number], slot=word)
            if word in ("unnamed", "extra"):
                note = note._replace(slot=None)
        elif is_nadam and layout and name == members[-1]:
            note = note._replace(quantity="u_product")
        elif tensor.shape or (has_scalars and tensor.dtype.is_float and not layout):
            note = note._replace(role="slot")
        contents.notes[name] = note


def _averages(
    tensors: Mapping[str, Tensor],
    members: list[str],
    layers: Groups,
    weights: dict[str, Shape],
    settings: OptimizerConfig,
) -> dict[str, str]:
    """The weight of each moving average. They come before the slots, one for each trained weight.

    A file with no configuration does not say whether it has any, so there their values tell.
    """
    uses_ema = settings.hyperparameters.get("use_ema")
    slots = list(dropwhile(lambda name: not tensors[name].shape, members))
    shapes = [tensors[name].shape for name in slots]
    for runs in range(1, 6) if uses_ema != 0 else ():
        wanted = shapes[: len(slots) // runs]
        if not wanted or len(slots) % runs > 1 or not keras_slots.all_occur(wanted, weights):
            continue
        found = dict(zip(slots, _trained(wanted, layers, weights), strict=False))
        tied = {name: weight for name, weight in found.items() if weight}
        # With only some of them, `use_ema` would mix two models.
        is_stated = uses_ema and runs == _count_of_runs(settings)
        if len(set(tied.values())) == len(found) and (is_stated or _are_near(tensors, tied)):
            return tied
    return {}


def _count_of_runs(settings: OptimizerConfig) -> int:
    """How many variables the optimizer keeps for each weight, by its configuration."""
    family = families.family_of_kind(settings.kind)
    always = [slot for slot in family.slots.values() if not slot.switch] if family else []
    return len(always) + sum(bool(settings.hyperparameters.get(key)) for key in SLOT_SWITCHES)


def _are_near(tensors: Mapping[str, Tensor], averages: dict[str, str]) -> bool:
    """Whether the smallest kernels lie close to their supposed averages, as no slot does."""
    sizes = {n: math.prod(tensors[n].shape) for n in averages if len(tensors[n].shape) > 1}
    small = sorted((n for n in sizes if 1 < sizes[n] <= _MOST_COMPARED), key=sizes.__getitem__)[:3]
    pairs = ([tensors[n].read().astype(float) for n in (name, averages[name])] for name in small)
    return (
        bool(small)
        and all(tensors[n].dtype.is_float for name in small for n in (name, averages[name]))
        and all(np.linalg.norm(mean - now) < np.linalg.norm(now) / 2 for mean, now in pairs)
    )


def _readings(
    shapes: list[Shape], starts: Iterable[int], weights: Mapping[str, Shape]
) -> list[tuple[int, keras_slots.Order]]:
    """Each way to read these as Adam's moments, after the step, perhaps a rate, and so on."""
    return [
        (start, layout)
        for start in starts
        for layout in keras_slots.interleaved(shapes[start:])
        if keras_slots.all_occur(keras_slots.weight_shapes(layout, shapes[start:]), weights)
    ]


def _block_readings(
    shapes: list[Shape],
    starts: Iterable[int],
    weights: Mapping[str, Shape],
    settings: OptimizerConfig,
) -> list[tuple[int, keras_slots.Order]]:
    """Each way to read these as slots of SGD, RMSprop or Adagrad, stored one kind at a time."""
    family, stated = families.family_of_kind(settings.kind), settings.hyperparameters
    if settings.kind and (family is None or family.counts_steps):
        return []
    if stated.get(ACCUMULATION):
        return []
    counts: Sequence[int] = range(1, len(family.slots) + 1 if family else 4)
    if family and "centered" in stated:
        counts = [_count_of_runs(settings) - bool(stated.get("use_ema"))]
    return [
        (start, layout)
        for start in starts
        for layout in keras_slots.unnamed_blocks(shapes[start:], counts)
        if keras_slots.all_occur(keras_slots.weight_shapes(layout, shapes[start:]), weights)
    ]


def _whole_layers(layers: Groups, shapes: Mapping[str, Shape]) -> Groups:
    """Joins the parts of a layer, where their shapes are alike but their order is known."""
    parts: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_PART.fullmatch, layers)):
        parts.setdefault(match[1], {})[match[2]] = match[0]
    joined = dict(layers)
    for parent, found in parts.items():
        ranks = {len(shapes[layers[owner][0]]) for owner in found.values()}
        for order, rank in _PARTS:
            if found.keys() == set(order) and ranks == {rank} and parent not in layers:
                joined[parent] = [name for part in order for name in joined.pop(found[part])]
    return {owner: joined[owner] for owner in sorted(joined, key=lambda o: counters.order(f"{o}/"))}


def _trained(wanted: list[Shape], layers: Groups, shapes: dict[str, Shape]) -> list[str | None]:
    """The weight behind each of the optimizer's shapes, where only one can be meant.

    Counters give the order of the layers within a class, but not how the classes interleave.
    That shows in the shapes, as long as just one class's next layer fits at each point.
    """
    queues: dict[str, deque[list[str]]] = {}
    for owner, members in _whole_layers(layers, shapes).items():
        kind = re.sub(r"(?<=layers/)(\w+?)_\d+(?=(/\w+)?$)", r"\1", owner)
        statistics = 2 if counters.stem(owner).endswith("batch_normalization") else 0
        if trainable := members[: len(members) - statistics]:
            queues.setdefault(kind, deque()).append(trainable)
    order: list[str | None] = []
    while queues:
        at = len(order)
        fitting = [
            kind
            for kind, queue in queues.items()
            if [shapes[name] for name in queue[0]] == wanted[at : at + len(queue[0])]
        ]
        if len(fitting) != 1:
            break
        order += queues[fitting[0]].popleft()
        if not queues[fitting[0]]:
            del queues[fitting[0]]
    if not queues and len(order) == len(wanted):
        return order
    by_shape = keras_slots.unique((shape, name) for name, shape in shapes.items())
    return [by_shape.get(shape) for shape in wanted]

"""The HDF5 files of Keras 1 and 2, which list their layers and weights in attributes.

`layer_names` gives a group for each layer, and its `weight_names` the datasets in it. A whole
model has those under `model_weights`, with `optimizer_weights` beside it.
"""

import posixpath
import re
from itertools import count, product, takewhile
from typing import Any

import numpy as np

from weightpack._core.contents import Contents, Note
from weightpack._core.errors import some, warn
from weightpack._core.tensor import Tensor
from weightpack._dialects import optimizer_names
from weightpack._dialects.keras import config, counters
from weightpack._dialects.keras import optimizers as keras_optimizers
from weightpack._dialects.keras import slots as keras_slots
from weightpack._dialects.keras.optimizers import OptimizerConfig
from weightpack._dialects.tf1 import QUANTITIES
from weightpack._formats.foreign import plain_hdf5
from weightpack._model.optimizers.families import moment_word
from weightpack._model.optimizers.state import LOSS_SCALE

Labelled = dict[str, str]
"""The name that Keras gave each tensor, by its name in the file."""

_OWN_WEIGHTS = "top_level_model_weights"
_OPTIMIZER = "optimizer"
_WRAPPER = "loss_scale_optimizer"


def matches(root: Any) -> bool:
    return any(_lists_layers(group) for group in (root, _group(root, "model_weights")))


def read(root: Any, tensors: dict[str, Tensor], where: object) -> Contents:
    contents = Contents(tensors, format="Keras HDF5", layout="tf")
    base = "" if _lists_layers(root) else "model_weights/"
    model = _group(root, base) if base else root
    layers = _names(model, "layer_names")
    about: dict[str, Any] = {"layers": layers}
    if "keras_version" in model.attrs:
        about["version"] = plain_hdf5.text(model.attrs["keras_version"])
    if plain_hdf5.text(model.attrs.get("backend", "")) == "theano":  # it flips its kernels
        about["backend"] = "theano"
    for key in ("model_config", "training_config"):
        if key in root.attrs:
            about[key] = config.parse(plain_hdf5.text(root.attrs[key]), where)
    contents.metadata["keras"] = about

    absent = [name for name in layers if _group(root, base + name) is None]

    def listed(group: str) -> Labelled:
        names = _names(_group(root, group), "weight_names")
        paths = {
            posixpath.normpath(posixpath.join(group, name)).lstrip("/"): name for name in names
        }
        absent.extend(path for path in paths if path not in tensors)
        return {path: name.removesuffix(":0") for path, name in paths.items() if path in tensors}

    weighted = [(name, weights) for name in layers if (weights := listed(base + name))]
    labels = add_layers(contents, weighted, own=listed(base + _OWN_WEIGHTS))
    settings = keras_optimizers.optimizer(config.dig(about, "training_config", "optimizer_config"))
    add_optimizer(contents, listed("optimizer_weights"), labels, settings)
    if absent:  # people cut the last layer out of these files by hand
        warn(f"{where} lists {some(absent)}, and has no data for them.")
    contents.tensors = {name: tensors[name] for name in (*contents.notes, *tensors)}
    return contents


def add_layers(contents: Contents, layers: list[tuple[str, Labelled]], own: Labelled) -> Labelled:
    """Notes each weight's label and address, and gives the names that Keras gave them all.

    `layers` are those that have weights, in order, and `own` is the model's own weights.
    """
    labels: Labelled = {}
    for rank, (layer, weights) in [*enumerate(layers), ("own", ("", own))]:
        for index, (name, label) in enumerate(weights.items()):
            labels[name] = label
            label = label if not layer or "/" in label else f"{layer}/{label}"
            contents.notes[name] = Note(label=label, address=f"listed:{rank}/{index}")
    return labels


def add_optimizer(
    contents: Contents, variables: Labelled, weights: Labelled, settings: OptimizerConfig
) -> None:
    if settings.hyperparameters:
        contents.hyperparameters[_OPTIMIZER] = settings.hyperparameters
    kind = settings.kind or optimizer_names.from_labels(variables.values(), weights.values())
    tensors, own = contents.tensors, Note("state", optimizer=_OPTIMIZER, kind=kind)
    labels = keras_slots.Labels((label, name) for name, label in weights.items())
    slots: dict[str, tuple[str | None, str | None]] = {}
    for name, label in variables.items():
        weight, word = labels.parse(label) or (None, "")
        *scopes, leaf = label.split("/")
        if weight is not None and tensors[weight].shape == tensors[name].shape:
            word = moment_word(word) if optimizer_names.may_keep_moments(kind) else word
            slots[name] = weight, word
        elif tensors[name].shape or (slots and leaf not in LOSS_SCALE):
            slots[name] = None, None
        else:
            is_counter = name == next(iter(variables)) and leaf.startswith("Variable")
            quantity = "step" if is_counter else QUANTITIES.get(re.sub(r"_\d+$", "", leaf), leaf)
            if [*map(counters.stem, scopes[-1:])] == [_WRAPPER] and leaf not in LOSS_SCALE:
                quantity = f"wrapper_{quantity}"
            contents.notes[name] = own._replace(quantity=quantity)
    anonymous = not any(weight for weight, _ in slots.values())
    if anonymous:
        slots |= _by_order(contents, {name: variables[name] for name in slots}, weights, kind)
    has_scalars = any(not tensors[name].shape for name in weights)
    for position, (name, (weight, slot)) in enumerate(slots.items()):
        # Before slots had names, their order was not today's, so a position would mislead.
        note = own._replace(variable=weight, address=None if anonymous else f"position:{position}")
        if slot == "placeholder" or not (tensors[name].shape or has_scalars):
            contents.notes[name] = note._replace(variable=None)
        elif slot == "average":
            contents.notes[name] = note._replace(role="average")
        else:
            contents.notes[name] = note._replace(role="slot", slot=slot)


def _by_order(
    contents: Contents, slots: Labelled, weights: Labelled, kind: str | None
) -> dict[str, tuple[str | None, str | None]]:
    """The weight and word of each slot by its order, for Keras versions that gave it no name."""
    tensors, about = contents.tensors, contents.metadata["keras"]
    trainable = [name for name in weights if not keras_slots.STATISTIC.search(weights[name])]
    frozen = {
        str(layer["config"].get("name"))
        for layer in config.objects(about.get("model_config"))
        if layer["config"].get("trainable") is False
    }
    shapes = [tensors[name].shape for name in slots]
    leaves = [label.rpartition("/")[2] for label in slots.values()]
    layouts = keras_slots.unnamed(leaves, shapes, kind)

    def fits(names: list[str], exactly: bool) -> set[tuple[tuple[str | None, str], ...]]:
        orders = [names]
        if re.match(r"$|[01]\.|2\.0\.", about.get("version", "")):  # these might sort by name
            orders.append(sorted(names, key=lambda name: f"{weights[name]}:"))
        found = set()
        for layout, order in product(layouts, orders):
            wanted = keras_slots.weight_shapes(layout, shapes)
            tied = keras_slots.among(wanted, {name: tensors[name].shape for name in order})
            if tied and (len(tied) == len(order) or not exactly):
                found.add(tuple((tied[number], word) for word, number in layout))
        return found

    # A layer may have been frozen after compiling, so its flag only settles a doubt.
    thawed = [name for name in trainable if frozen.isdisjoint(name.split("/")[1:-1])]
    found = fits(trainable, True) or fits(thawed, True) or fits(trainable, False)
    return dict(zip(slots, found.pop(), strict=True)) if len(found) == 1 else {}


def _lists_layers(group: Any) -> bool:
    return group is not None and ("layer_names" in group.attrs or "layer_names0" in group.attrs)


def _group(root: Any, path: str) -> Any:
    return root.get(plain_hdf5.encode(path)) if path else None


def _names(group: Any, key: str) -> list[str]:
    """The list of names in an attribute, or in the numbered attributes that a long list fills."""
    if group is None:
        return []
    numbered = takewhile(group.attrs.__contains__, (f"{key}{number}" for number in count()))
    keys = [key] if key in group.attrs else numbered
    return [plain_hdf5.text(name) for part in keys for name in np.ravel(group.attrs[part])]

"""A TensorFlow.js layers model, described as a Keras 2 file would be.

Its manifest is flat, and in an order that depends on who wrote it. So the order of the layers
comes from the configuration in `modelTopology`, and a weight's layer from its name.
"""

import json
import re
from functools import cached_property
from typing import Any

from weightpack._core.contents import Contents
from weightpack._dialects.keras import config
from weightpack._dialects.keras.optimizers import OptimizerConfig
from weightpack._formats.foreign.keras import legacy, weights_h5
from weightpack._model.optimizers import families

_KERAS_WORDS = {
    "learningRate": "learning_rate", "beta1": "beta_1", "beta2": "beta_2", "epsilon": "epsilon",
    "momentum": "momentum", "useNesterov": "nesterov", "rho": "rho", "centered": "centered",
}  # fmt: skip


class _Layer:
    def __init__(self, serialized: Any, top: str | None = None) -> None:
        self.serialized = serialized
        self.top = top
        """The name of the model's own layer that is this one or holds it."""

    @cached_property
    def children(self) -> dict[str, "_Layer"]:
        layers = config.layers_by_name(self.serialized).items()
        return {name: _Layer(layer, self.top or name) for name, layer in layers}

    @cached_property
    def within(self) -> dict[str, list["_Layer"]]:
        """The inner layers at any depth, by name: a weight's name may omit the models around it."""
        found: dict[str, list[_Layer]] = {}
        for child in self.children.values():
            for name, layers in child.within.items():
                found.setdefault(name, []).extend(layers)
        return found | {name: [child] for name, child in self.children.items()}

    def owner(self, weight: str) -> "_Layer":
        layer = self
        for scope in weight.split("/")[:-1]:
            if len(found := layer.within.get(scope, [])) == 1:
                layer = found[0]
        return layer


def describe(
    contents: Contents, model: dict[str, Any], of_optimizer: list[str], where: object
) -> None:
    """Adds the notes and the configuration from `model`, the whole of `model.json`.

    A graph model and a bare manifest have no layers, and are left as they are.
    """
    topology = model.get("modelTopology")
    serialized = config.dig(topology, "model_config") or topology
    training = model.get("trainingConfig") or config.dig(topology, "training_config")
    if not config.dig(serialized, "class_name"):
        return
    kept = config.parse(
        json.dumps({"model_config": serialized, "training_config": training}), where
    )
    about = {key: value for key, value in (kept or {}).items() if value}
    if isinstance(version := config.dig(topology, "keras_version"), str):
        about["version"] = version
    contents.metadata["keras"] = about
    # A model that was converted from a .keras file keeps that file's names.
    if weights_h5.matches((), contents.tensors):
        contents.notes = weights_h5.describe(contents.tensors, {}, about.get("model_config")).notes
        return
    variables = {name: _label(name, contents) for name in of_optimizer}
    weights = {name: name for name in contents.tensors if name not in variables}
    _add_layers(contents, list(weights), about)
    if variables:
        settings = _optimizer(config.dig(about, "training_config", "optimizer_config"))
        legacy.add_optimizer(contents, variables, weights, settings)


def _label(slot: str, contents: Contents) -> str:
    """A slot's name, without the number that TensorFlow.js adds to a live weight's name.

    It does so when a second model has the same names. The weight is saved without that number.
    """
    weight, _, word = slot.rpartition("/")
    plain = re.sub(r"_\d+$", "", weight)
    return (
        f"{plain}/{word}" if weight not in contents.tensors and plain in contents.tensors else slot
    )


def _add_layers(contents: Contents, weights: list[str], about: dict[str, Any]) -> None:
    model = _Layer(about.get("model_config"))
    about["layers"] = list(model.children)
    owners = {name: model.owner(name) for name in weights}
    listed: dict[str, dict[str, str]] = {name: {} for name in model.children}
    for name, owner in owners.items():
        if owner.top is None:  # its layer would seem to have no weights, and shift all the rest
            return
        listed[owner.top][name] = name
    legacy.add_layers(contents, [each for each in listed.items() if each[1]], own={})
    for name, owner in owners.items():  # a name alone does not lead into a nested model
        kind, settings = config.described(owner.serialized, name, about.get("version"))
        contents.notes[name] = contents.notes[name]._replace(kind=kind, settings=settings or None)


def _optimizer(serialized: Any) -> OptimizerConfig:
    """The optimizer's configuration, as a TF1 kind, since TensorFlow.js follows TF1's rules.

    Its momentum, for example, does not include the learning rate.
    """
    match serialized:
        case {"class_name": str(name), "config": dict(given)}:
            words = _KERAS_WORDS | ({"decay": "rho"} if name == "RMSProp" else {})
            numbers = {
                words[key]: float(value)
                for key, value in given.items()
                if key in words and isinstance(value, int | float) and abs(value) < 1e300
            }
            return OptimizerConfig(families.kind("tf1", [name]), hyperparameters=numbers)
    return OptimizerConfig()

"""What PyTorch's optimizers call their settings and their state, live or in a file."""

from collections.abc import Collection, Mapping
from typing import Any

from weightpack._model.optimizers.families import ADAM

ADAM_WORDS = {
    word: name
    for name, slot in ADAM.slots.items()
    for word in slot.words.split()
    if "exp_avg" in word
}
SETTING_NAMES = {"lr": "learning_rate", "eps": "epsilon", "alpha": "rho"}
UNKNOWN = "Optimizer"

_HOW_IT_RUNS = ("foreach", "fused", "capturable", "differentiable")
# A file does not name the class. We take the first whose keys are all in a group or the state.
_TELLING_KEYS = {
    "NAdam": "betas momentum_decay",
    "Adam": "betas amsgrad",
    "AdamW": "betas correct_bias",
    "Adamax": "betas exp_inf",
    "RAdam": "betas decoupled_weight_decay",
    "SGD": "momentum dampening nesterov",
    "RMSprop": "alpha centered",
    "Adagrad": "lr_decay",
    "Adadelta": "rho eps",
    "Adafactor": "beta2_decay d",
    "Muon": "ns_steps ns_coefficients",
    "ASGD": "lambd t0",
    "Rprop": "etas step_sizes",
    "LBFGS": "history_size",
}


def hyperparameters(group: Mapping[str, Any]) -> dict[str, float]:
    betas = {f"beta_{number}": beta for number, beta in enumerate(group.get("betas") or (), 1)}
    return {
        SETTING_NAMES.get(key, key): float(value)
        for key, value in {**group, **betas}.items()
        if key not in _HOW_IT_RUNS
        if isinstance(value, int | float) or (hasattr(value, "numel") and value.numel() == 1)
    }


def class_of(group: Mapping[str, Any], state_keys: Collection[str]) -> str:
    keys = {*group, *state_keys}
    found = next((c for c, told in _TELLING_KEYS.items() if keys.issuperset(told.split())), UNKNOWN)
    return "AdamW" if found == "Adam" and group.get("decoupled_weight_decay") else found

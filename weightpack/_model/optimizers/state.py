"""What the notes on an optimizer's tensors mean."""

import math
from itertools import count, takewhile

import numpy as np

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents, Note
from weightpack._model.optimizers.settings import Settings

POWERS = {"beta1_power": "beta_1", "beta2_power": "beta_2"}
LOSS_SCALE = ("current_loss_scale", "good_steps", "dynamic_scale", "step_counter")
PARAMETER = "parameter"
"""The scheme of an address that is a group's number, and then a number within that group."""
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def by_optimizer(contents: Contents) -> dict[str | None, dict[str, Note]]:
    """The notes on each optimizer's tensors. Those that have a position are in that order."""
    found: dict[str | None, dict[str, Note]] = {}
    notes = contents.notes.items()
    members = ((n, note) for n, note in notes if note.optimizer is not None or note.role == "slot")
    for name, note in sorted(members, key=lambda item: position(item[1])):
        found.setdefault(note.optimizer, {})[name] = note
    return found


def stated_kind(notes: dict[str, Note]) -> str | None:
    return next((note.kind for note in notes.values() if note.kind), None)


def stated_groups(contents: Contents, optimizer: str | None) -> list[Settings]:
    names = (group_name(optimizer or "", index) for index in count())
    stated = contents.hyperparameters
    return [stated[name] for name in takewhile(stated.__contains__, names)]


def group_name(optimizer: str, index: int) -> str:
    return f"{optimizer}#{index}" if index else optimizer


def group_of(note: Note) -> int:
    """The group of parameters that a slot is in."""
    return int((note.settings or {}).get("group", 0))


def word_of(note: Note) -> str | None:
    return "average" if note.role == "average" else note.slot or note.quantity


def position(note: Note) -> int:
    address = address_of(note)
    return address.number if address.scheme == "position" else -1


def beta_power(beta: float, steps_done: int) -> float:
    power = float(np.float32(beta)) ** (steps_done + 1)
    return power if power >= SMALLEST_NORMAL else 0.0


def steps_from_power(power: float | None, beta: float) -> int | None:
    if power is None or not SMALLEST_NORMAL <= power < 1 or not 0 < beta < 1:
        return None
    # TensorFlow multiplies by the float32 beta. With the float64 one, the count drifts.
    return max(0, round(math.log(power) / math.log(np.float32(beta))) - 1)

"""Which settings a live optimizer must take to step as a saved one did, and which it can't."""

import math
from collections.abc import Iterator

import numpy as np

from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import (
    ACCUMULATION,
    CLIPS,
    DECOUPLED,
    DEFAULT_BETAS,
    RATE,
    SCHEDULE,
    SCHEDULED_RATE,
    SLOT_SWITCHES,
    SWITCHES,
    UNSCALED,
    Settings,
)

_PARTS_OF = {
    "weight_decay": (DECOUPLED, UNSCALED),
    "momentum": ("nesterov", "dampening"),
    "use_ema": ("ema_momentum", "ema_overwrite_frequency"),
}
"""The settings that do nothing while a switch is off."""
_FIRST_VALUES = ("initial_accumulator_value", "initial_scale")
_NEGLIGIBLE_EPSILON = 1e-5


class Comparison:
    """One group of a saved optimizer beside one group of a live optimizer."""

    def __init__(self, saved: Optimizer, theirs: Settings, live: Optimizer, ours: Settings) -> None:
        self._saved, self._live = saved, live
        self._theirs, self._ours = self._completed(saved, theirs), self._completed(live, ours)
        self.changes: Settings = {}
        self.conflicts: list[str] = []
        """The differences that no assignment can remove."""
        for switch, parts in _PARTS_OF.items():
            if not theirs.get(switch, ours.get(switch)):
                self._skip(*parts)
        self._skip(*_FIRST_VALUES)
        self.conflicts += [*self._schedules(), *self._epsilons(), *self._decays()]
        for key in self._theirs | self._ours:
            if conflict := self._compare(key):
                self.conflicts.append(conflict)

    def _completed(self, optimizer: Optimizer, settings: Settings) -> Settings:
        """The settings, with what the optimizer's class implies."""
        decouples = optimizer.class_name == "AdamW" or optimizer.convention.decouples
        may_decay = "weight_decay" in (*settings, *_unstated_switches(optimizer))
        is_telling = may_decay and self._saved.kind != self._live.kind and decouples is not None
        found = {DECOUPLED: float(bool(decouples))} | settings if is_telling else dict(settings)
        return found | {ACCUMULATION: 0.0} if found.get(ACCUMULATION) == 1 else found

    def _skip(self, *keys: str) -> None:
        for key in keys:
            self._theirs.pop(key, None)
            self._ours.pop(key, None)

    def _compare(self, key: str) -> str | None:
        saved, live = self._saved, self._live
        value, present = self._theirs.get(key), self._ours.get(key)
        if value is None:
            may_have = (*_unstated_switches(saved), *CLIPS)  # a loop may clip by itself
            if present and key in SWITCHES and key not in may_have:
                return f"only this one has {key}={present:g}"
        elif present is None:
            if value and key in SWITCHES and key not in _unstated_switches(live):
                return f"only the saved one has {key}={value:g}"
            if live.convention.has_groups and saved.kind == live.kind and key not in SWITCHES:
                self.changes[key] = value  # such as what a scheduler has put there
        elif value != present and value != float(np.float32(present)):
            changes_slots = key in SLOT_SWITCHES and bool(value) != bool(present)
            if key in live.adjustable and (not changes_slots or not live.is_built):
                self.changes[key] = value
            elif key == DECOUPLED:
                forms = ("is added to the gradient", "shrinks the weight")
                return f"its weight decay {forms[bool(value)]}, and this one's {forms[not value]}"
            elif not is_close(value, present):
                return f"{key} was {value:g}, and is fixed at {present:g} in this one"
        return None

    def _schedules(self) -> Iterator[str]:
        theirs, ours = self._theirs, self._ours
        classes = [[key for key in s if key.startswith(f"{SCHEDULE}=")] for s in (theirs, ours)]
        is_constant = not ours.get(SCHEDULE, RATE not in ours)
        if theirs.get(SCHEDULE) and is_constant and not _has_scheduler_in_step(theirs, ours):
            yield "its learning rate follows a schedule, and this one has none at that step"
        elif all(classes) and classes[0] != classes[1]:
            yield f"it has {classes[0][0]}, and this one has {classes[1][0]}"
        if bool(theirs.get(SCHEDULE)) != bool(ours.get(SCHEDULE)):
            self._skip(RATE)
        if classes[0] != classes[1]:
            self._skip(*(key for key in theirs if key.startswith(SCHEDULE)))
        self._skip(SCHEDULE, SCHEDULED_RATE)

    def _epsilons(self) -> Iterator[str]:
        """Where the two add epsilon at different points, no value makes their steps the same."""
        theirs, ours, family = self._theirs, self._ours, self._live.family
        if family is None or "epsilon" not in theirs:
            return
        names = {self._saved.convention.name, self._live.convention.name}
        suffix = "+momentum" * bool(theirs.get("momentum"))
        inner = {not {n, n + suffix}.isdisjoint(family.inner_epsilon.split()) for n in names}
        if len(inner) == 1:
            return
        small, large = sorted((theirs["epsilon"], ours.get("epsilon", 0)))
        if not family.counts_steps and large < 1 and math.isclose(large**2, small, rel_tol=0.25):
            self._skip("epsilon")  # the user has converted it, from under the root to beside it
        elif theirs["epsilon"] > _NEGLIGIBLE_EPSILON and not (
            family.counts_steps and bias_correction(self._saved, ours) > 0.99
        ):
            yield f"it adds its epsilon={theirs['epsilon']:g} at another point of the step"

    def _decays(self) -> Iterator[str]:
        is_unstated = self._saved.class_name == "AdamW" and "weight_decay" not in self._theirs
        if is_unstated and self._ours.get("weight_decay") == 0:
            yield "it is an AdamW, and this one has no weight decay"


def _unstated_switches(optimizer: Optimizer) -> tuple[str, ...]:
    """The switches that may be on though the optimizer does not state them."""
    has_decay = optimizer.class_name in ("AdamW", "AdamWeightDecay")
    decay = ("weight_decay", UNSCALED) if has_decay else ()
    return () if optimizer.shows_all else (*optimizer.convention.switches, *decay)


def _has_scheduler_in_step(theirs: Settings, ours: Settings) -> bool:
    """Whether a scheduler outside the live optimizer seems to stand at the saved step."""
    if "initial_lr" not in ours:
        return False
    if SCHEDULED_RATE in theirs:
        return math.isclose(theirs[SCHEDULED_RATE], ours[RATE], rel_tol=1e-4)
    return ours[RATE] != ours["initial_lr"]


def is_close(value: float, other: float) -> bool:
    """Whether two settings are the same, but for rounding to float32."""
    return math.isclose(value, other, rel_tol=1e-6)


def bias_correction(saved: Optimizer, live: Settings) -> float:
    """What Adam divides its second moment by in the step after the saved one."""
    beta = min(abs((DEFAULT_BETAS | live | saved.groups[0])["beta_2"]), 1 - 1e-9)
    return 1 - beta ** (max(saved.steps_done(live) or 0, 0) + 1)

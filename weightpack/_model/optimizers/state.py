"""An optimizer's state in one neutral form: slots by weight and kind, and the steps done."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile

import numpy as np

from weightpack._core import trees
from weightpack._core.addresses import address_of
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UsageError, some, warn
from weightpack._model.optimizers.families import Family, family_of_kind

SCHEDULED_RATE = "current_learning_rate"
HYPERPARAMETERS = (
    *("learning_rate", "beta_1", "beta_2", "epsilon", "weight_decay", "amsgrad"),
    *("decay", "momentum", "rho", "wrapper_learning_rate", SCHEDULED_RATE),
)
ACCUMULATION = "gradient_accumulation_steps"
DEFAULT_BETAS = {"beta_1": 0.9, "beta_2": 0.999}
POWERS = {"beta1_power": "beta_1", "beta2_power": "beta_2"}

_IN_VARIABLES = ("learning_rate", "beta_1", "beta_2", "momentum", "rho", "decay")
_SYNONYMS = {"current_loss_scale": "dynamic_scale", "good_steps": "step_counter"}
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


@dataclass
class OptimizerState:
    contents: Contents
    name: str | None
    members: list[str] = field(default_factory=list)
    """All its tensors. Those that have a position are in its order."""

    @cached_property
    def slots(self) -> list[str]:
        return [name for name in self.members if self.contents.note(name).role != "state"]

    @cached_property
    def placed(self) -> list[str]:
        return [name for name in self.members if position(self.contents.note(name)) >= 0]

    @cached_property
    def by_weight(self) -> dict[tuple[str, str | None], str]:
        """The tensor for each weight and word."""
        notes = {name: self.contents.note(name) for name in self.members}
        return {(note.variable, word_of(note)): n for n, note in notes.items() if note.variable}

    @cached_property
    def slots_of(self) -> dict[str | None, list[str]]:
        """Each weight's slots, in order."""
        found: dict[str | None, list[str]] = {}
        for name in self.slots:
            found.setdefault(self.contents.note(name).variable, []).append(name)
        return found

    @cached_property
    def weights(self) -> set[str]:
        return {weight for weight, _ in self.by_weight}

    @cached_property
    def words(self) -> set[str]:
        return {word for name in self.slots if (word := self.contents.note(name).slot)}

    @cached_property
    def kind(self) -> str | None:
        """The optimizer's kind, such as "keras.SGD". In format 1.0 only its name tells."""
        if stated := next(filter(None, (self.contents.note(n).kind for n in self.members)), None):
            return stated
        if self.name and self.contents.layout == "torch":
            return f"torch.{self.name}"
        return f"tf1.{self.name}" if self.name and self.name in self.words else None

    @property
    def framework(self) -> str:
        return (self.kind or "keras").partition(".")[0]

    @property
    def family(self) -> Family | None:
        return family_of_kind(self.kind)

    @property
    def was_not_built(self) -> bool:
        return not self.slots and self.value("step") == 0

    def scalars(self, quantity: str) -> list[str]:
        """The names of this optimizer's tensors that hold a quantity, such as "step".

        TF1 does not say which optimizer a beta power belongs to, so there its scope decides.
        """
        notes, quantity = self.contents.notes, _SYNONYMS.get(quantity, quantity)
        found = self._scalars.get(quantity, [])
        if own := [name for name in found if notes[name].optimizer == self.name]:
            return own
        found = [name for name in found if notes[name].optimizer is None]
        first = self.slots[0] if self.slots else ""
        return [n for n in found if "/" in n and first.startswith(n[: n.rfind("/") + 1])] or found

    @cached_property
    def _scalars(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, note in self.contents.notes.items():
            if note.quantity and not note.variable:
                found.setdefault(_SYNONYMS.get(note.quantity, note.quantity), []).append(name)
        return found

    def value(self, quantity: str) -> float | None:
        names = self.scalars(quantity)
        values = {self.scalar(name) for name in names}
        if len(values) > 1:
            raise UsageError(
                f"{self.contents.origin}: {some(names)} differ, and nothing says which is this "
                f"optimizer's. Leave the others out: weightpack.edit(source, exclude={names[1:]})."
            )
        return values.pop() if values else None

    def scalar(self, name: str) -> float:
        tensor = self.contents.tensors[name]
        if tensor.dtype.name == "uint8" and tensor.shape > (8,):  # a plain Python number
            tensor = as_tensor(trees.unpack(tensor.read(), self.contents.origin), repr(name))
        is_number = math.prod(tensor.shape) == 1 and tensor.dtype.numpy.kind not in "Oc"
        if not is_number or not math.isfinite(value := tensor.read().item()):
            raise UsageError(
                f"{self.contents.origin}: expected one finite number in {name!r}. "
                "Restore with reset_optimizer=True."
            )
        return float(value)

    def groups(self) -> list[dict[str, float]]:
        """The hyperparameters that are no tensors, for each group of parameters."""
        stated = self.contents.hyperparameters
        names = (group_name(self.name or "", index) for index in count())
        return [stated[name] for name in takewhile(stated.__contains__, names)]

    def hyperparameters(self) -> dict[str, float]:
        stored = {key: self.value(key) for key in _IN_VARIABLES}
        known = {key: value for key, value in stored.items() if value is not None}
        return self.contents.hyperparameters.get(self.name or "", {}) | known

    def steps_done(self, assumed: dict[str, float]) -> int | None:
        """The number of steps taken, from a counter or else from the beta powers.

        `assumed` stands in for the betas, which a TF1 checkpoint does not hold.
        """
        if (step := self.value("step")) is not None:
            # Keras 3 counts batches, of which several may make one update.
            theirs, ours = self.hyperparameters().get(ACCUMULATION), assumed.get(ACCUMULATION, 1)
            return round(step // theirs * ours if theirs and theirs != ours else step)
        if own := [name for (_, word), name in self.by_weight.items() if word == "step"]:
            return round(max(self.scalar(name) for name in own))  # PyTorch's
        betas = DEFAULT_BETAS | assumed | self.hyperparameters()
        powers = [self.value(quantity) for quantity in POWERS]
        first, second = map(_steps_from_power, powers, (betas[key] for key in POWERS.values()))
        if first is not None and second is not None and abs(first - second) > 1:
            counted = self.value("global_step")
            second = first if counted == first else second
            warn(
                f"{self.contents.origin}: its beta powers don't fit beta_1={betas['beta_1']:g} and "
                f"beta_2={betas['beta_2']:g}, so it was trained with others. Taking step {second}."
            )
        if second is not None:
            return second
        counted = self.value("global_step")
        if powers[1] is None:
            return first if counted is None else round(counted)
        # The power has run down to zero, so the bias correction is 1, and any late step will do.
        least = _steps_from_power(_SMALLEST_NORMAL, betas["beta_2"]) or 0
        return round(counted) if counted else max(least, self.contents.step or 0)


def states(contents: Contents) -> list[OptimizerState]:
    found: dict[str | None, OptimizerState] = {}
    notes = contents.notes.items()
    members = ((n, note) for n, note in notes if note.optimizer is not None or note.role == "slot")
    for name, note in sorted(members, key=lambda item: position(item[1])):
        state = found.setdefault(note.optimizer, OptimizerState(contents, note.optimizer))
        state.members.append(name)
    return list(found.values())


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
    return power if power >= _SMALLEST_NORMAL else 0.0


def _steps_from_power(power: float | None, beta: float) -> int | None:
    if power is None or not _SMALLEST_NORMAL <= power < 1 or not 0 < beta < 1:
        return None
    # TensorFlow multiplies by the float32 beta. With the float64 one, the count drifts.
    return max(0, round(math.log(power) / math.log(np.float32(beta))) - 1)

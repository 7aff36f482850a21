"""Roles from names, for sources that have nothing better.

A name alone proves little. So a tensor is a slot only when a weight of the right name and shape
is there too, and anything in doubt stays a weight.
"""

import re
from collections import Counter
from collections.abc import Iterator

from weightpack._core.contents import WEIGHT, Contents, Note
from weightpack._core.dtypes import STRING, Shape
from weightpack._dialects import optimizer_names
from weightpack._dialects.keras import slots as keras_slots
from weightpack._model.optimizers import families
from weightpack.names import strip_suffix

QUANTITIES = {
    **dict.fromkeys(("iter", "iteration", "iterations", "step"), "step"),
    **dict.fromkeys(("learning_rate", "lr"), "learning_rate"),
    "b1p": "beta1_power",
    "b2p": "beta2_power",
}


_FAMILIES = "|".join(family.name for family in families.FAMILIES)
_KERAS_OPTIMIZER = rf"(?i:({_FAMILIES}|adam\w*|optimizer)(_\d+)?)"
_KERAS_SLOT = f"(?P<slot>{'|'.join(sorted(optimizer_names.SLOT_WORDS))})"
_KERAS_SLOTS = [
    re.compile(rf"(.+/)?(?P<owner>{_KERAS_OPTIMIZER})/{_KERAS_SLOT}/(?P<weight>.+)"),
    re.compile(rf"(.+/)?(?P<owner>{_KERAS_OPTIMIZER})/(?P<weight>.+)/{_KERAS_SLOT}"),
    re.compile(r"(?P<weight>.+)/\.OPTIMIZER_SLOT/(?P<owner>.+)/(?P<slot>[^/]+)"),
]
_HINT = re.compile(rf"(^|/){_KERAS_OPTIMIZER}/|/\.OPTIMIZER_SLOT/")
_KERAS_STATE = re.compile(
    rf"((.+/)?(?P<owner>{_KERAS_OPTIMIZER})/(?P<leaf>iter|iterations?|step|learning_rate|lr|beta_[12]"
    r"|decay|momentum|rho|beta|epsilon|weight_decay|learning_rate_power|momentum_cache|m_schedule"
    r"|l[12]_(shrinkage_)?regularization_strength|initial_accumulator_value)|(?P<bare>iterations))"
)
# Keras makes nothing but an optimizer's variables in this scope.
_TRAINING = re.compile(r"(?P<scope>(.+/)?training(_\d+)?/(?P<owner>[^/]+))/(?P<leaf>[^/]+)")
_ANONYMOUS = re.compile(r"Variable(_(?P<number>\d{1,6}))?")
_COUNTERS = {
    "beta1_power": re.compile(r"(.+/)?beta1_power(_\d+)?"),
    "beta2_power": re.compile(r"(.+/)?beta2_power(_\d+)?"),
    "global_step": re.compile(r"(.+/)?(?i:global_?step)(_\d+)?"),
    "training_step": re.compile(r"(.+/)?Training_step(_\d+)?"),  # TFLearn's
    "save_counter": re.compile(r"save_counter"),
}


def infer(contents: Contents) -> None:
    """Add notes for the tensors that have none."""
    _Inference(contents).run()


class _Inference:
    def __init__(self, contents: Contents) -> None:
        self._tensors, self._notes = contents.tensors, contents.notes
        self._open = [name for name in contents.tensors if name not in contents.notes]
        self._by_stem = {strip_suffix(name): name for name in contents.named("weight")}
        self._has_short_powers = {"b1p", "b2p"} <= set(map(strip_suffix, contents.tensors))

    def run(self) -> None:
        for name in self._open:
            if note := self._state(name):
                self._notes[name] = note
        has_powers = any(note.quantity == "beta2_power" for note in self._notes.values())
        for name in self._open:
            if name not in self._notes and (note := self._slot(name, has_powers)):
                self._notes[name] = note
        self._add_training_scopes()
        self._name_the_powers()

    def _state(self, name: str) -> Note | None:
        tensor = self._tensors[name]
        if tensor.shape not in ((), (1,)) or tensor.dtype is STRING:
            return None
        stem = strip_suffix(name)
        for quantity, pattern in _COUNTERS.items():
            if pattern.fullmatch(stem):
                return Note("state", quantity=quantity)
        if tensor.shape:
            return None
        if stem in ("b1p", "b2p") and self._has_short_powers:
            return Note("state", quantity=QUANTITIES[stem])
        if match := _KERAS_STATE.fullmatch(stem):
            return _keras_state(match["owner"], match["leaf"] or match["bare"])
        return None

    def _add_training_scopes(self) -> None:
        """Notes the optimizer's variables under scopes such as `training/Adam`.

        Up to Keras 2.3, and in tf.keras 1, slots have numbers in place of weights' names.
        """
        scopes: dict[tuple[str, str], dict[str, str]] = {}
        for name in self._open:
            match = None if name in self._notes else _TRAINING.fullmatch(strip_suffix(name))
            if match and optimizer_names.from_name(match["owner"]):
                scopes.setdefault((match["scope"], match["owner"]), {})[name] = match["leaf"]
        if not scopes:
            return
        inside = {name for leaves in scopes.values() for name in leaves}
        weights = [
            (tensor.shape, name)
            for name, tensor in self._tensors.items()
            if name not in inside
            and self._notes.get(name, WEIGHT).role == "weight"
            and not keras_slots.STATISTIC.search(strip_suffix(name))
        ]
        shapes, by_shape = {shape for shape, _ in weights}, keras_slots.unique(weights)
        owners = Counter(owner for _, owner in scopes)
        for (scope, owner), leaves in scopes.items():
            slot = Note("slot", optimizer=owner if owners[owner] == 1 else scope)
            self._add_scope(
                leaves, slot._replace(kind=optimizer_names.from_name(owner)), shapes, by_shape
            )

    def _add_scope(
        self, leaves: dict[str, str], slot: Note, known: set[Shape], by_shape: dict[Shape, str]
    ) -> None:
        numbers = {}
        for name, leaf in leaves.items():
            shape = self._tensors[name].shape
            match = _ANONYMOUS.fullmatch(leaf) or keras_slots.NUMBERED.fullmatch(leaf)
            if match and (shape in known or shape == (1,)):
                numbers[name] = int(match["number"] or 0)
            elif not shape:
                self._notes[name] = slot._replace(role="state", quantity=None if match else leaf)
        names = sorted(numbers, key=numbers.__getitem__)
        shapes = [self._tensors[name].shape for name in names]
        layouts = keras_slots.unnamed([leaves[name] for name in names], shapes, slot.kind)
        layout = layouts[0] if len(layouts) == 1 else []
        # A checkpoint does not keep the weights' order, so only a shape can tell.
        trained = Counter(keras_slots.weight_shapes(layout, shapes) if layout else ())
        for index, (name, shape) in enumerate(zip(names, shapes, strict=True)):
            word = layout[index][0] if layout else None
            if word == "placeholder" or shape not in known:
                self._notes[name] = slot._replace(role="state")
            else:
                weight = by_shape.get(shape) if trained[shape] <= 1 else None
                self._notes[name] = slot._replace(variable=weight, slot=word)

    def _name_the_powers(self) -> None:
        """Gives TF1's beta powers their optimizer's kind, if only one kind could own them."""
        notes = {name: self._notes[name] for name in self._open if name in self._notes}
        found = {note.kind for note in notes.values() if note.slot == "v"}
        if len(found) == 1:
            for name, note in notes.items():
                if note.quantity in ("beta1_power", "beta2_power"):
                    self._notes[name] = note._replace(kind=next(iter(found)))

    def _slot(self, name: str, has_powers: bool) -> Note | None:
        stem = strip_suffix(name)
        scope, _, leaf = stem.rpartition("/")
        if (match := optimizer_names.TF1_SLOT.fullmatch(leaf)) and (
            weight := self._weight_for(name, scope)
        ):
            note = _tf1_note(weight, match["kind"], int(match["number"] or 0))
            return note._replace(kind=optimizer_names.of_tf1_slot(match["kind"]))
        for pattern in _KERAS_SLOTS if _HINT.search(stem) else ():
            if (match := pattern.fullmatch(stem)) and self._fits(name, match["weight"]):
                owner, weight = match["owner"], self._by_stem[match["weight"]]
                # In an object's key, the owner is only an attribute's name.
                kind = None if "/.OPTIMIZER_SLOT/" in stem else optimizer_names.from_name(owner)
                return Note("slot", weight, match["slot"], owner, kind=kind)
        if self._has_short_powers and stem[:2] in ("m_", "v_"):
            base = stem[2:]
            if self._fits(name, base, f"m_{base}", f"v_{base}"):
                return Note("slot", self._by_stem[base], stem[0], "Adam")
        if has_powers and scope in self._by_stem:  # an Adam that was given a name of its own
            first = stem.removesuffix("_1")
            if self._fits(name, scope, first, f"{first}_1"):
                slot = "m" if stem == first else "v"
                return Note("slot", self._by_stem[scope], slot, leaf.removesuffix("_1"))
        return None

    def _weight_for(self, name: str, scope: str) -> str | None:
        """The weight that a TF1 slot belongs to: the longest ending of `scope` that fits.

        An optimizer made inside scopes puts them before the weight's own name.
        """
        stems = (stem for stem in _endings(strip_suffix(scope)) if self._fits(name, stem))
        return self._by_stem.get(next(stems, ""))

    def _fits(self, name: str, *stems: str) -> bool:
        shape = self._tensors[name].shape
        return all(
            stem in self._by_stem and self._tensors[self._by_stem[stem]].shape == shape
            for stem in stems
        )


def _keras_state(owner: str | None, leaf: str) -> Note:
    kind = optimizer_names.from_name(owner or "")
    return Note("state", optimizer=owner, quantity=QUANTITIES.get(leaf, leaf), kind=kind)


def _tf1_note(weight: str, kind: str, number: int) -> Note:
    if kind == "ExponentialMovingAverage":
        return Note("average", weight)
    if kind in ("adam_m", "adam_v"):
        return Note("slot", weight, kind[-1], "adam")
    if not optimizer_names.keeps_moments(families.kind("tf1", [kind])):
        return Note("slot", weight, f"{kind}_{number}" if number else kind, kind)
    first = number - number % 2  # each Adam takes the next two numbers
    return Note("slot", weight, "mv"[number % 2], f"{kind}_{first}" if first else kind)


def _endings(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]

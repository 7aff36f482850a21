"""Which optimizers keep the same state, and what each framework calls its parts.

A family is one row of `FAMILIES`. Readers and adapters take their words from there.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple


class Slot(NamedTuple):
    words: str
    """The slot's names, separated by spaces, in any framework or generation."""
    is_square: bool = False
    """Whether it is made of squares or magnitudes, and so never negative."""
    rate_signs: Mapping[str, int] = {}
    """The frameworks that keep this momentum multiplied by the learning rate, and the sign."""
    switch: str | None = None
    """The setting without which the optimizer has no use for it."""
    corrected: str | None = None
    """The one of its words under which it is kept with Adam's bias correction applied."""


class Family(NamedTuple):
    name: str
    classes: str
    slots: Mapping[str, Slot] = {}
    """In the order in which Keras 2.11 and later store them."""
    tf1_names: str = ""
    """What TF1 calls its slots, before any number."""
    tf1_orders: tuple[str, ...] = ()
    """The order of TF1's numbered slots, such as `RMSProp_1`, for each possible count of them."""
    counts_steps: bool = True
    """Whether an update depends on how many came before it."""
    inner_epsilon: str = ""
    """The conventions that add epsilon earlier: under the root, or before the bias correction."""

    def slot_called(self, word: str, all_words: Collection[str] = ()) -> str | None:
        """The family's own name for a slot. `all_words` are those of the same optimizer."""
        stem, _, number = word.partition("_")
        if stem[:1].isupper() and family_of(stem) is self and number in ("", "1", "2"):
            count = sum(other.partition("_")[0] == stem for other in all_words)
            orders = (order.split() for order in self.tf1_orders)
            return next(
                (o[int(number or 0)] for o in orders if int(number or 0) < len(o) == count), None
            )
        return next((name for name, slot in self.slots.items() if word in slot.words.split()), None)


_MOMENTS = {
    "m": Slot("m momentum momentums exp_avg mu"),
    "v": Slot("v velocity velocities exp_avg_sq nu", is_square=True),
    "vhat": Slot(
        "vhat velocity_hat velocity_hats max_exp_avg_sq nu_max",
        is_square=True,
        switch="amsgrad",
        corrected="nu_max",
    ),
}

FAMILIES = (
    ADAM := Family(
        "Adam",
        "Adam AdamW AdamWeightDecay LazyAdam SparseAdam",
        _MOMENTS,
        "Adam AdamW AdamWeightDecay LazyAdam adam_m adam_v",
        inner_epsilon="tf1 legacy keras",
    ),
    Family("Nadam", "Nadam", _MOMENTS, "Nadam"),
    Family("RAdam", "RAdam", _MOMENTS),
    Family("Lamb", "Lamb", _MOMENTS),
    Family(
        "SGD",
        "SGD Momentum GradientDescent",
        {
            "momentum": Slot(
                "momentum momentums m momentum_buffer trace",
                rate_signs={"keras": -1},
                switch="momentum",
            )
        },
        "Momentum",
        ("momentum",),
        counts_steps=False,
    ),
    Family(
        "RMSprop",
        "RMSprop",
        {
            "mean_square": Slot("rms velocity velocities square_avg nu", is_square=True),
            "momentum": Slot(
                "momentum momentums momentum_buffer trace",
                rate_signs={"keras": 1, "tf1": 1, "optax": -1},
                switch="momentum",
            ),
            "mean": Slot("mg average_gradient average_gradients grad_avg mu", switch="centered"),
        },
        "RMSProp",
        ("mean_square momentum", "mean_square mean momentum"),
        counts_steps=False,
        inner_epsilon="tf1 legacy+momentum keras optax",
    ),
    Family(
        "Adagrad",
        "Adagrad",
        {"sum": Slot("accumulator accumulators sum sum_of_squares", is_square=True)},
        "Adagrad ProximalAdagrad",
        ("sum",),
        counts_steps=False,
        inner_epsilon="keras optax",
    ),
    Family(
        "Adadelta",
        "Adadelta",
        {
            "gradients": Slot(
                "accum accum_grad accumulated_grad accumulated_grads square_avg e_g", True
            ),
            "updates": Slot(
                "accum_update accum_var accumulated_delta_var accumulated_delta_vars acc_delta e_x",
                True,
            ),
        },
        "Adadelta",
        ("gradients updates",),
        counts_steps=False,
    ),
    Family(
        "Adamax", "Adamax", {"m": _MOMENTS["m"], "norm": Slot("u v norm exp_inf", is_square=True)}
    ),
    Family(
        "Ftrl",
        "Ftrl",
        {
            "sum": Slot("accum accumulator accumulators", is_square=True),
            "linear": Slot("linear linears"),
        },
        "Ftrl",
        ("sum linear",),
    ),
    Family("Lion", "Lion", {"m": _MOMENTS["m"]}),
    Family("Adafactor", "Adafactor", {word: Slot(word, is_square=True) for word in "rcv"}),
    Family("Muon", "Muon"),
    Family("ScheduleFreeAdamW", "ScheduleFreeAdamW", {"v": _MOMENTS["v"]}),
)


def _plain(name: str) -> str:
    return re.sub(r"(optimizer)?\d*$", "", name.replace("_", "").lower())


_BY_CLASS = {_plain(name): family for family in FAMILIES for name in family.classes.split()}


def family_of(name: str) -> Family | None:
    """The family of a class, or of a name that was made from one, such as `adam_w_1`."""
    return _BY_CLASS.get(_plain(name))


def kind(framework: str, classes: Iterable[str]) -> str:
    """What a note records of an optimizer, such as "keras.SGD". `classes` has the derived first.

    The framework is "tf1", "keras", "torch" or "optax".
    """
    classes = list(classes)
    return f"{framework}.{next(filter(family_of, classes), classes[0])}"


def family_of_kind(kind: str | None) -> Family | None:
    return family_of(kind.partition(".")[2]) if kind else None


def moment_word(word: str) -> str:
    """What a note calls one of Adam's slots: "m", "v" or "vhat", unless it holds something else."""
    found = ADAM.slot_called(word)
    return found if found and word != ADAM.slots[found].corrected else word

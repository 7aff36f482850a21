"""Which optimizer a name stands for. Users choose names freely, so only known ones count."""

import re
from collections.abc import Iterable

from weightpack._model.optimizers import families

_TF1_NAMES = "|".join(name for family in families.FAMILIES for name in family.tf1_names.split())
TF1_SLOT = re.compile(rf"(?P<kind>{_TF1_NAMES}|ExponentialMovingAverage)(_(?P<number>\d{{1,6}}))?")
SLOT_WORDS = frozenset(
    word
    for family in families.FAMILIES
    for slot in family.slots.values()
    for word in slot.words.split()
)


def from_name(name: str) -> str | None:
    """The kind of optimizer that a Keras name stands for: "keras.AdamW" for `adam_w_1`."""
    family = families.family_of(name)
    if family is None or name in SLOT_WORDS:  # "momentum" is TF1's word for SGD
        return None
    letters = name.replace("_", "").lower()
    fitting = (each for each in family.classes.split() if letters.startswith(each.lower()))
    return families.kind("keras", [max(fitting, key=len, default=family.name)])


def from_labels(labels: Iterable[str], weights: Iterable[str]) -> str | None:
    """The kind of an optimizer, from its variables' labels.

    Those labels quote the labels of the `weights`, whose components are therefore ignored.
    """
    quoted = {part for label in weights for part in label.split("/")}
    keras, tf1 = set(), set()
    for label in labels:
        *scopes, leaf = label.split("/")
        keras |= {from_name(scope) for scope in scopes if scope not in quoted}
        if scopes and (match := TF1_SLOT.fullmatch(leaf)):
            tf1.add(of_tf1_slot(match["kind"]))
    found = tf1 - {None} or keras - {None}
    return found.pop() if len(found) == 1 else None


def of_tf1_slot(word: str) -> str | None:
    if word == "ExponentialMovingAverage":
        return None
    return families.kind("tf1", ["AdamWeightDecay" if word.startswith("adam_") else word])


def keeps_moments(kind: str | None) -> bool:
    """Whether this kind of optimizer keeps an m and a v for each weight, as Adam does."""
    found = families.family_of_kind(kind)
    return found is not None and {"m", "v"} <= found.slots.keys()


def may_keep_moments(kind: str | None) -> bool:
    return kind is None or keeps_moments(kind)

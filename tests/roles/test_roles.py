"""Roles from names alone."""

import numpy as np
import pytest
from helpers import roles

import weightpack as wp

W = np.zeros((2, 3), np.float32)
POWERS = {"beta1_power": 0.9, "beta2_power": 0.999}


@pytest.mark.parametrize(
    ("weight", "m", "v", "others"),
    [
        ("w", "w/Adam", "w/Adam_1", {}),
        ("w:0", "w/Adam:0", "w/Adam_1:0", {}),
        ("s/w", "train/s/s/w/Adam", "train/s/s/w/Adam_1", {}),
        ("w", "w/Adam_2", "w/Adam_3", {}),
        ("w", "w/Opt", "w/Opt_1", POWERS),
        ("bert/w", "bert/w/adam_m", "bert/w/adam_v", {}),
        ("a/w", "training/Adam/a/w/m", "training/Adam/a/w/v", {}),
        ("a/w", "Adam/m/a/w", "Adam/v/a/w", {}),
        ("m_w", "m_m_w", "v_m_w", {"b1p": 0.9, "b2p": 0.999}),
    ],
)
def test_adam_in_each_layout(weight, m, v, others):
    found = roles({weight: W, m: W, v: W} | others)
    assert [found[name] for name in (weight, m, v)] == [
        ("weight", None, None),
        ("slot", weight, "m"),
        ("slot", weight, "v"),
    ]
    assert all(found[name][0] == "state" for name in others)


def test_what_only_looks_like_a_slot_is_a_weight():
    tensors = dict.fromkeys(
        ["w", "m_w", "v_w", "Adam/x", "orphan/Adam", "w/m", "bn/moving_mean"], W
    )
    tensors |= {"w/Adam": W.T, "global_step": W}
    assert {role for role, _, _ in roles(tensors).values()} == {"weight"}


def test_the_longest_name_is_the_weight():
    assert roles({"w": W, "a/w": W, "a/w/Adam": W})["a/w/Adam"][1] == "a/w"


def notes(tensors):
    return wp.edit(tensors)._contents.notes


@pytest.mark.parametrize(
    ("slot", "kind"),
    [
        ("w/Adam", "tf1.Adam"),
        ("w/RMSProp_1", "tf1.RMSProp"),
        ("w/Momentum", "tf1.Momentum"),
        ("w/adam_m", "tf1.AdamWeightDecay"),
        ("training/SGD/w/momentum", "keras.SGD"),
        ("AdamW/m/w", "keras.AdamW"),
        ("optimizer/m/w", None),
        ("w/ExponentialMovingAverage", None),
    ],
)
def test_a_slot_says_whose_it_is(slot, kind):
    assert notes({"w": W, slot: W})[slot].kind == kind


def test_slots_that_have_only_numbers():
    names = ["training/Adam/Variable", *(f"training/Adam/Variable_{n}" for n in range(1, 6))]
    values = [W, W[0], W, W[0], W[0, :1], W[0, :1]]
    found = roles({"k": W, "b": W[0]} | dict(zip(names, values, strict=True)))
    assert [found[name] for name in names] == [
        *(("slot", weight, kind) for kind in "mv" for weight in "kb"),
        *[("state", None, None)] * 2,
    ]


def test_a_numbered_slot_is_not_tied_to_one_of_two_alike():
    found = roles({"a": W, "b": W, "training/SGD/Variable": W, "training/head/Variable": W})
    assert found["training/SGD/Variable"] == ("slot", None, None)
    assert found["training/head/Variable"][0] == "weight"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("training/Ftrl/l1_regularization_strength", 0.0),
        ("Ftrl/learning_rate_power", 0.0),
        ("training_2/Nadam/a_setting_of_its_own", 0.0),
        ("Global_Step", 3.0),
        ("Training_step", 3.0),
        ("global_step", np.array([3])),
    ],
)
def test_settings_and_counters_are_state(name, value):
    assert roles({"w": W, name: value})[name][0] == "state"

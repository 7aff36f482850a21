"""A resumed optimizer steps by the saved rule, or the restore is refused with the cause."""

import json
import struct

import numpy as np
import pytest
from helpers import keras_of, refused, warns
from optimizing import RATE, Graph, Keras2, Keras3, Legacy, Optax, Torch

import weightpack as wp


def trained(framework, family, **options):
    source = framework(family, **options)
    source.train()
    return source


def assert_goes_on_alike(source, target, steps=3):
    np.testing.assert_allclose(target.train(steps), source.train(steps), rtol=0, atol=1e-5)


def decay(rate=0.5):
    return keras_of(3).optimizers.schedules.ExponentialDecay(0.1, 1, rate)


@pytest.mark.parametrize(
    "origin, family, theirs, framework, ours",
    [
        (Keras3, "Adam", {"learning_rate": 0.1, "beta_1": 0.5}, Torch, {}),
        (Torch, "Adam", {"beta_1": 0.5}, Legacy, {}),
        (Keras3, "Adam", {"epsilon": 0.1, "clipnorm": 0.5}, Keras2, {"clipvalue": 1.0}),
        (Keras3, "Adam", {"weight_decay": 0.5}, Torch, {}),
        (Keras3, "Adam", {"use_ema": True, "ema_overwrite_frequency": 2}, Keras3, {}),
        (Keras3, "Adam", {"gradient_accumulation_steps": 2}, Keras3, {}),
        (Keras2, "Adam", {"amsgrad": True}, Keras3, {}),
        (Torch, "Adam", {}, Torch, {"amsgrad": True, "maximize": True}),
        (Keras3, "SGD", {"momentum": 0.9, "nesterov": True}, Torch, {}),
        (Torch, "SGD", {"momentum": 0.9, "learning_rate": 0.1}, Legacy, {}),
        (Legacy, "SGD", {"decay": 0.5}, Legacy, {}),
        (Graph, "RMSprop", {"momentum": 0.5, "centered": True}, Keras3, {}),
    ],
)
def test_stated_settings_come_back(origin, family, theirs, framework, ours):
    source, target = trained(origin, family, **theirs), framework(family, seed=1, **ours)
    report = target.restore(source.capture())
    assert {key.rpartition("/")[2] for key in report.changed} >= {*theirs, *ours}
    assert all(key in str(report) for key in report.changed)
    assert_goes_on_alike(source, target)


def test_a_decay_stays_decoupled():
    source, target = trained(Torch, "AdamW", weight_decay=0.5), Torch("Adam")
    if "decoupled_weight_decay" not in target.optimizer.defaults:
        pytest.skip("this PyTorch is older")
    target.restore(source.capture())
    assert_goes_on_alike(source, target)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_gives_its_settings_and_its_schedule(tmp_path, name):
    source = trained(Keras3, "Adam", learning_rate=decay(), beta_1=0.5)
    source.write(tmp_path / name)
    target = Keras3("Adam", decay(0.9))
    changed = target.restore(tmp_path / name).changed
    assert changed.keys() == {"optimizer/beta_1", "optimizer/schedule.decay_rate"}
    assert_goes_on_alike(source, target)


@pytest.mark.parametrize("name", Keras3.files)
def test_a_saved_schedule_is_not_lost(tmp_path, name):
    trained(Keras3, "Adam", learning_rate=decay()).write(tmp_path / name)
    with refused("follows a schedule"):
        Keras3("Adam").restore(tmp_path / name)


@pytest.mark.parametrize(
    "origin, family, theirs, framework, ours, cause",
    [
        (Torch, "Adam", {"weight_decay": 0.1}, Keras3, {}, "decay is added to the gradient"),
        (Keras3, "SGD", {"weight_decay": 0.1}, Torch, {}, "decay shrinks the weight"),
        (Keras3, "Adam", {"weight_decay": 0.1}, Optax, {}, "weight_decay was 0.1"),
        (Keras3, "Adam", {"weight_decay": 0.1}, Legacy, {}, "weight_decay was 0.1"),
        (Keras3, "Adam", {"clipnorm": 0.1}, Torch, {}, "only the saved one has clipnorm"),
        (Keras3, "Adam", {"epsilon": 0.1}, Torch, {}, "epsilon=0.1 at another point"),
        (Keras3, "Adam", {"beta_1": 0.5}, Graph, {}, "beta_1 was 0.5"),
        (Graph, "Adam", {}, Torch, {"weight_decay": 0.1}, "only this one has weight_decay"),
        (Torch, "Adam", {"maximize": True}, Optax, {}, "only the saved one has maximize"),
        (Torch, "SGD", {"momentum": 0.9, "dampening": 0.5}, Keras3, {"momentum": 0.9}, "dampening"),
        (Legacy, "SGD", {"decay": 0.1}, Keras3, {}, "only the saved one has decay"),
    ],
)
def test_another_rule_is_refused_unless_it_is_chosen(
    origin, family, theirs, framework, ours, cause
):
    source, target = trained(origin, family, **theirs), framework(family, seed=1, **ours)
    with refused(f"{cause}.*hyperparameters=False"):
        target.restore(source.capture())
    assert_goes_on_alike(framework(family, seed=1, **ours), target)
    target.restore(source.capture(), hyperparameters=False)
    assert_goes_on_alike(source, target, steps=0)


def test_a_built_optimizer_gets_no_further_slots():
    with refused("amsgrad was 1"):
        trained(Keras3, "Adam").restore(trained(Keras3, "Adam", amsgrad=True).capture())


@pytest.mark.parametrize("momentum", [0.0, 1e-6])
def test_a_schedule_needs_the_step(tmp_path, momentum):
    source, target = Torch("SGD", 0.1, momentum=momentum), Keras3("SGD", decay(), momentum=momentum)
    scheduler = source.torch.optim.lr_scheduler.ExponentialLR(source.optimizer, 0.5)
    for _ in range(3):
        source.train(1), scheduler.step()
    with refused("would start again. Save it with step="):
        target.restore(source.capture())
    wp.save(tmp_path / "a.npz", source.capture(), step=3)
    target.restore(tmp_path / "a.npz")
    assert_goes_on_alike(source, target, steps=1)


def test_fine_tuning_keeps_its_own_settings():
    saved = trained(Torch, "Adam", learning_rate=0.5).capture()

    def rate(source=saved, **options):
        (target := Torch("Adam")).restore(source, **options)
        return target.optimizer.param_groups[0]["lr"]

    assert rate(reset_optimizer=True) == rate(hyperparameters=False) == RATE
    assert rate(strict=False) == rate(reset_optimizer=True, hyperparameters=True) == 0.5
    with warns("keeps its own settings: Adam/learning_rate was 0.5"):
        assert rate(wp.edit(saved, exclude="b.*"), strict=False) == RATE


@pytest.mark.parametrize("into_optax", [True, False])
def test_amsgrad_goes_to_and_from_optax(into_optax):
    pair = [Torch("Adam", amsgrad=True), Optax("amsgrad")]
    source, target = pair if into_optax else pair[::-1]
    source.step([np.full_like(weight, 50) for weight in source.weights()])
    source.train()
    with refused("maximum after the bias correction"):
        target.restore(source.capture())
    target.restore(source.capture(), hyperparameters=False)
    assert_goes_on_alike(source, target, steps=1)


def test_two_trained_biases_do_not_go_into_one():
    torch, keras = pytest.importorskip("torch"), keras_of(3)
    module = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(3, 3)})
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.LSTM(3, name="lstm")])

    def restore():
        saved = wp.torch.capture(module, torch.optim.Adam(module.parameters()))
        return wp.keras.restore(saved, model, keras.optimizers.Adam())

    with refused("two biases.*bias_hh_l0"):
        restore()
    module.lstm.bias_hh_l0.requires_grad = False
    assert not restore().missing


@pytest.mark.parametrize("framework", [Legacy, Keras2, Keras3])
def test_a_refusal_builds_no_optimizer(framework):
    source, target = trained(framework, "Adam"), framework("Adam", seed=1)

    class Own(type(target.optimizer)):
        def __init__(self, unsaved):
            super().__init__(RATE)

    target.optimizer = Own("its configuration lacks this")
    with refused("missing"):
        target.restore(wp.edit(source.capture(), exclude="b/*"))
    variables = target.optimizer.variables
    assert all(not tuple(v.shape) for v in (variables() if callable(variables) else variables))
    target.restore(source.capture())
    assert_goes_on_alike(source, target)


@pytest.mark.parametrize("framework", [Keras2, Keras3])
@pytest.mark.parametrize("family", ["Adam", "SGD", "RMSprop"])
def test_every_keras_file_shows_its_moving_averages(tmp_path, framework, family):
    source = trained(framework, family, use_ema=True, ema_momentum=0.5)
    averages = sorted(v.numpy().tobytes() for v in source.optimizer._model_variables_moving_average)
    plain = trained(framework, family)
    for name in ("checkpoint", "model.keras", "model.weights.h5", "model.h5"):
        source.write(tmp_path / name)
        found = wp.edit(tmp_path / name, use_ema=True, no_optimizer=True)
        assert sorted(array.tobytes() for array in found.values()) == averages, name
        plain.write(tmp_path / name)
        with refused("no moving averages"):
            wp.edit(tmp_path / name, use_ema=True)


def test_tfjs_slots_may_carry_a_number_that_their_weight_lacks(tmp_path):
    """TensorFlow.js numbers the live weights of a second model that has the same names."""
    names = ["fc/kernel", "fc/kernel_1/m", "fc/kernel_1/v"]
    entries = [{"name": name, "shape": [1, 1], "dtype": "float32"} for name in names]
    entries.insert(1, {"name": "iter", "shape": [], "dtype": "int32"})
    entries[1:] = [entry | {"group": "optimizer"} for entry in entries[1:]]
    (tmp_path / "w.bin").write_bytes(struct.pack("<fiff", 1, 3, 0.5, 0.25))
    layers = [{"class_name": "Dense", "config": {"name": "fc"}}]
    described = {
        "modelTopology": {"class_name": "Sequential", "config": {"layers": layers}},
        "trainingConfig": {"optimizer_config": {"class_name": "Adam", "config": {}}},
        "weightsManifest": [{"paths": ["w.bin"], "weights": entries}],
    }
    (tmp_path / "model.json").write_text(json.dumps(described))
    keras = keras_of(3)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, name="fc")])
    wp.keras.restore(tmp_path / "model.json", model, adam := keras.optimizers.Adam(0.1))
    adam.apply([keras.ops.zeros((1, 1))], model.trainable_variables)
    m, v = 0.5 * 0.9 / (1 - 0.9**4), 0.25 * 0.999 / (1 - 0.999**4)
    np.testing.assert_allclose(model.get_weights()[0], 1 - 0.1 * m / v**0.5, rtol=1e-5)


def test_groups_that_were_made_alike_take_their_saved_rates_with_a_warning():
    torch = pytest.importorskip("torch")

    def build():
        module = torch.nn.Linear(2, 2)
        return module, torch.optim.SGD([{"params": [p]} for p in module.parameters()], 0.5, 0.9)

    (module, saved), (fresh, live) = build(), build()
    module(torch.ones(2)).sum().backward()
    saved.step()
    saved.param_groups[1]["lr"] = 0.125
    with warns("groups that differ in 'learning_rate'"):
        wp.torch.restore(wp.torch.capture(module, saved), fresh, live)
    assert [group["lr"] for group in live.param_groups] == [0.5, 0.125]
    wp.torch.restore(wp.torch.capture(module, saved), *build(), hyperparameters=True)

"""Models in which a weight could go to the wrong place."""

import models
import numpy as np
import pytest
import tensorflow as tf
from helpers import RUN, assert_same, keras_of, refused
from models import FILES, X, mlp, save, train, values

import weightpack as wp
import weightpack.tf


@pytest.mark.parametrize("name", FILES)
def test_order_against_names_is_refused(tmp_path, keras, name):
    if name == "model.weights.h5" and keras.__version__ < "3":
        pytest.skip("Keras 2 stores no names in this file")
    model, swapped = mlp(keras, "ab", (5, 5), "tanh"), mlp(keras, "ba", (5, 5), "tanh")
    source = save(tmp_path, name, model, keras.optimizers.SGD())
    with refused('match="name"'):
        wp.tf.restore(source, swapped)
    wp.tf.restore(source, swapped, match="name")
    assert_same(values(swapped.get_layer("a")), values(model.get_layer("a")))


def test_a_spare_layer_that_also_fits_is_refused(keras):
    saved = wp.tf.capture(mlp(keras, [None] * 3, (5, 5, 5)))
    with refused("more layers than the target"):
        wp.tf.restore(saved, mlp(keras, [None] * 2, (5, 5)))


def test_a_nested_model_that_was_frozen_differently(tmp_path, keras):
    def build():
        return keras.Sequential([keras.Input((5,)), mlp(keras, "ab", (5, 5))])

    model, fresh = build(), build()
    model.layers[0].get_layer("a").trainable = False
    wp.tf.restore(save(tmp_path, "model.h5", model, keras.optimizers.SGD()), fresh)
    np.testing.assert_array_equal(fresh(X), model(X))


def test_a_new_head(keras):
    model, optimizer = mlp(keras), keras.optimizers.Adam()
    train(model, optimizer, 1)
    tuned = mlp(keras, widths=(7, 9))
    saved = wp.tf.capture(model, optimizer)
    report = wp.tf.restore(saved, tuned, keras.optimizers.Adam(), strict=False)
    assert report.mismatched == ["fc2/kernel", "fc2/bias"]
    assert_same(values(tuned.layers[0]), values(model.layers[0]))
    assert "mismatched  fc2/kernel" in str(report)


def test_an_unbuilt_model(keras):
    with refused("build it"):
        wp.tf.restore(RUN, keras.Sequential([keras.layers.Dense(3)]))


def test_a_checkpoint_of_two_models_and_two_optimizers(tmp_path, keras):
    def build():
        parts = {"g": mlp(keras, "ab"), "d": mlp(keras), "step": tf.Variable(0)}
        return tf.train.Checkpoint(
            **parts, g_opt=keras.optimizers.Adam(), d_opt=keras.optimizers.Adam()
        )

    state = build()
    train(state.g, state.g_opt, 1), train(state.d, state.d_opt, 3), state.step.assign(4)
    for source in (wp.tf.capture(state), state.write(f"{tmp_path}/c")):
        fresh = build()
        wp.tf.restore(source, fresh)
        assert_same(wp.tf.capture(fresh), wp.tf.capture(state))
        with refused("equally well at 'd', 'g'"):
            wp.tf.restore(source, mlp(keras))
        alone, optimizer = mlp(keras), keras.optimizers.Adam()
        wp.tf.restore(source, alone, optimizer, rename={"d": ""})
        assert_same(wp.tf.capture(alone, optimizer), wp.tf.capture(state.d, state.d_opt))


def test_optimizers_that_cannot_be_told_apart_have_to_be_built_first(tmp_path):
    def build():
        adam = keras_of(2).optimizers.Adam
        return tf.train.Checkpoint(
            g=models.Module(1), d=models.Module(2), g_opt=adam(), d_opt=adam()
        )

    state, fresh = build(), build()
    train(state.g, state.g_opt, 1), train(state.d, state.d_opt, 3)
    source = state.write(f"{tmp_path}/c")
    with refused("Build that optimizer first"):
        wp.tf.restore(source, fresh)
    fresh.g_opt.build(fresh.g.trainable_variables), fresh.d_opt.build(fresh.d.trainable_variables)
    wp.tf.restore(source, fresh)
    assert_same(wp.tf.capture(fresh), wp.tf.capture(state))


@pytest.mark.parametrize("name", FILES)
def test_a_layer_shared_with_a_nested_model(tmp_path, keras, name):
    def build():
        shared, inputs = keras.layers.Dense(5), keras.Input((5,))
        inner = keras.Sequential([keras.Input((5,)), shared, keras.layers.Dense(5)])
        return keras.Model(inputs, keras.layers.Dense(5)(shared(inner(inputs))))

    model, fresh = build(), build()
    wp.tf.restore(save(tmp_path, name, model, keras.optimizers.SGD()), fresh)
    np.testing.assert_array_equal(fresh(X), model(X))


@pytest.mark.parametrize("name", FILES)
def test_leaving_out_a_layer_does_not_shift_the_others(tmp_path, keras, name):
    model, fresh = (mlp(keras, [None] * 3, (5, 5, 5)) for _ in range(2))
    with wp.open(save(tmp_path, name, model, keras.optimizers.SGD())) as archive:
        first = [n for n in archive if np.array_equal(archive[n], values(model)["0"])]
        whole_layer = [
            n for n in archive if n in (first[0][:-1] + "1", first[0].replace("kernel", "bias"))
        ]
        rest = wp.edit(archive, exclude=first + whole_layer, no_graph=True)
        wp.tf.restore(rest, fresh, strict=False)
    assert not np.array_equal(values(fresh)["0"], values(model)["2"])
    assert_same(values(fresh.layers[2]), values(model.layers[2]))


@pytest.mark.parametrize("into", [2, 3])
@pytest.mark.parametrize("name", ["capture.npz", "ckpt", "model.weights.h5"])
def test_a_dict_of_layers_is_right_or_refused(tmp_path, keras, name, into):
    def build(keras):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.heads = {"z": keras.layers.Dense(3), "a": keras.layers.Dense(3)}
                self.spread = keras.metrics.Mean()

            def call(self, x):
                return self.heads["z"](x) - 2 * self.heads["a"](x)

        model = Net()
        model(X)
        return model

    model, optimizer, fresh = build(keras), keras.optimizers.Adam(), build(keras_of(into))
    train(model, optimizer, 1)
    source = save(tmp_path, name, model, optimizer)
    is_counted = name == "model.weights.h5" or (name == "ckpt" and keras.__version__ >= "3")
    if is_counted and keras is not keras_of(into):
        with refused("orders the dict of layers 'z', 'a' differently"):
            wp.tf.restore(source, fresh)
    else:
        wp.tf.restore(source, fresh)
        np.testing.assert_allclose(fresh(X), model(X), atol=1e-6)


def test_an_epoch_beside_the_model_is_not_trained(tmp_path, keras):
    def build():
        extras = {"epoch": tf.Variable(0), "best": tf.Variable(0.0)}
        return tf.train.Checkpoint(model=mlp(keras), optimizer=keras.optimizers.Adam(), **extras)

    state, fresh = build(), build()
    train(state.model, state.optimizer, 2), state.epoch.assign(7)
    wp.tf.restore(state.write(f"{tmp_path}/c"), fresh)
    assert_same(wp.tf.capture(fresh), wp.tf.capture(state))


def test_a_step_is_an_update_and_not_a_batch():
    keras = keras_of(3)
    model, plain = mlp(keras), keras.optimizers.Adam()
    accumulating = keras.optimizers.Adam(gradient_accumulation_steps=4)
    train(model, accumulating, 8)
    wp.tf.restore(wp.tf.capture(model, accumulating), model, plain, hyperparameters=False)
    assert int(plain.iterations.numpy()) == 2

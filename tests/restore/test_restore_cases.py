"""Restores into a model that is almost the saved one."""

import numpy as np
import pytest
from helpers import keras_of, random, refused

import weightpack as wp

X = random(4, 3)


def chain(keras, *layers):
    return keras.Sequential([keras.Input((3,)), *layers])


def test_a_dropout_layer_that_is_gone_shifts_nothing():
    keras = keras_of(3)
    dense = keras.layers.Dense
    old = chain(keras, dense(3), keras.layers.Dropout(0.5), dense(3))
    new = chain(keras, dense(3), dense(3))
    wp.tf.restore(wp.tf.capture(old), new)
    np.testing.assert_array_equal(new(X), old(X))


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize("kind", ["BatchNormalization", "LayerNormalization"])
def test_a_norms_offset_does_not_become_its_scale(tmp_path, generation, kind):
    keras, path = keras_of(generation), str(tmp_path / "model.keras")

    def model(**switches):
        return chain(keras, keras.layers.Dense(3), getattr(keras.layers, kind)(**switches))

    old, same = model(scale=False), model(scale=False)
    old.layers[1].beta.assign(random(3))
    old.save(path)
    wp.tf.restore(path, same)
    np.testing.assert_array_equal(same(X), old(X))
    with refused("gamma"):
        wp.tf.restore(path, model(center=False))


def test_a_dropped_bias_is_not_blamed_on_the_layout():
    torch = pytest.importorskip("torch")
    source = {"0/kernel": random(3, 2), "0/bias": random(2)}
    module = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False))
    with refused("no place for '0/bias'") as caught:
        wp.torch.restore(source, module, layout="tf")
    assert "layout" not in str(caught.value)


def test_a_refusal_names_the_class_that_the_target_lacks(tmp_path):
    keras, path = keras_of(3), str(tmp_path / "model.weights.h5")
    dense = keras.layers.Dense

    class Special(dense):
        pass

    old = chain(keras, Special(3), dense(3))
    old.save_weights(path)
    new = chain(keras, dense(3, name="first"), dense(3, name="second"))
    with refused("no layer of class 'special'"):
        wp.tf.restore(path, new)
    wp.tf.restore(
        path,
        new,
        rename={layer.name: to.name for layer, to in zip(old.layers, new.layers, strict=True)},
    )
    np.testing.assert_array_equal(new(X), old(X))


@pytest.mark.parametrize("generation", [2, 3])
def test_layers_that_are_grouped_otherwise_are_not_swapped(tmp_path, generation):
    keras, path = keras_of(generation), str(tmp_path / "model.keras")

    def layers():
        return [chain(keras, keras.layers.Dense(3), keras.layers.Dense(3)), keras.layers.Dense(3)]

    old, same = chain(keras, *layers()), chain(keras, *layers())
    old.save(path)
    wp.tf.restore(path, same)
    np.testing.assert_array_equal(same(X), old(X))
    with refused("in another order"):
        wp.tf.restore(path, chain(keras, *reversed(layers())))

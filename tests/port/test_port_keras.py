"""Families of Keras models give Keras's outputs, at sizes that the port has not tried."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import random
from porting import assert_like, ported

pytest.importorskip("torch")


def u_net(keras, layers):
    image = keras.Input((None, None, 3))
    top = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(image))
    middle = layers.SeparableConv2D(4, 3, padding="same")(layers.MaxPooling2D()(top))
    x = layers.SpatialDropout2D(0.1)(layers.Conv2D(4, 3, 2, padding="same")(middle))
    x = layers.Concatenate()([layers.Conv2DTranspose(4, 3, 2, padding="same")(x), middle])
    x = layers.GroupNormalization(2)(layers.UpSampling2D(interpolation="bilinear")(x))
    x = layers.PReLU(shared_axes=[1, 2])(layers.Concatenate()([x, top]))
    return keras.Model(image, layers.Conv2D(2, 1, activation="softmax")(x)), [random(5, 12, 20, 3)]


def encoder(keras, layers):
    ids, places = (keras.Input((None,), dtype="int32") for _ in range(2))
    x = layers.Add()([layers.Embedding(9, 8, mask_zero=True)(ids), layers.Embedding(9, 8)(places)])
    words = layers.Embedding(9, 8, mask_zero=True)(ids)
    for is_causal, keys in ((False, words), (True, x)):
        attended = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, keys, use_causal_mask=is_causal)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        x = layers.Dense(8, "gelu")(x)
    given = np.array([[3, 8, 1, 0, 0], [5, 2, 7, 7, 4], [6, 0, 0, 0, 0]], np.int32)
    pooled = layers.GlobalAveragePooling1D()(words)
    return keras.Model([ids, places], [x, pooled]), [given, given[::-1].copy()]


def sequence(keras, layers):
    stack = [
        keras.Input((None, 3)),
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2),
        layers.BatchNormalization(scale=False),
        layers.AveragePooling1D(3, 2, "same"),
        layers.LayerNormalization(),
        layers.Conv1DTranspose(4, 4, 3, padding="same"),
        layers.ZeroPadding1D((1, 2)),
        layers.UpSampling1D(),
        layers.Cropping1D((2, 1)),
        layers.DepthwiseConv1D(2, strides=2, padding="same"),
    ]
    return keras.Sequential(stack), [random(5, 11, 3)]


def siamese(keras, layers):
    stack = [keras.Input((5, 5, 2)), layers.Conv2D(3, 2), layers.Flatten(), layers.Dense(4)]
    tower, shared = keras.Sequential(stack), layers.Dense(4, "tanh")
    inputs = [keras.Input((5, 5, 2)) for _ in range(2)]
    a, b = map(tower, inputs)
    outputs = [layers.Dot(1, normalize=True)([a, b]), shared(shared(layers.Subtract()([a, b])))]
    return keras.Model(inputs, outputs), [random(5, 5, 5, 2), random(5, 5, 5, 2, seed=1)]


def volume(keras, layers):
    stack = [
        keras.Input((None, 5, 4, 2)),
        layers.Conv3D(4, 2, (2, 1, 1), "same"),
        layers.BatchNormalization(axis=2),
        layers.LayerNormalization(axis=[2, 4]),
        layers.MaxPooling3D(2, padding="same"),
        layers.PReLU(shared_axes=[1]),
        layers.Conv3DTranspose(2, 2, 2),
        layers.Dropout(0.5, (None, 1, None, None, None)),
        layers.Permute((2, 1, 4, 3)),
        layers.Softmax(1),
        layers.Reshape((-1, 8)),
    ]
    return keras.Sequential(stack), [random(5, 7, 5, 4, 2)]


def double(keras, layers):
    stack = [keras.Input((3,)), layers.Dense(4, "elu", dtype="float64")]
    return keras.Sequential(stack), [random(5, 3)]


def half(keras, layers):
    stack = [keras.Input((3,), dtype="float16"), layers.Dense(4, "tanh", dtype="float16")]
    return keras.Sequential(stack), [random(5, 3).astype(np.float16)]


@pytest.mark.parametrize(
    ("family", "file"),
    [
        (u_net, "a.keras"),
        (encoder, "a.keras"),
        (encoder, "saved"),
        (sequence, "a.h5"),
        (sequence, "saved"),
        (siamese, "a.h5"),
        (volume, "a.keras"),
        (double, "a.keras"),
        (half, "a.h5"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not state how to train")  # as an export doesn't
def test_families(tmp_path, keras, family, file):
    model, inputs = family(keras, keras.layers)
    for seed, variable in enumerate(model.weights):
        value = random(*variable.shape, seed=seed) / 2
        variable.assign(abs(value) if "variance" in variable.name else value)
    if file == "saved":
        specs = [tf.TensorSpec(x.shape, x.dtype, f"x{n}") for n, x in enumerate(model.inputs)]
        holder = tf.Module()
        holder.kept = [getattr(each, "_value", each) for each in model.variables]
        serve = tf.function(lambda *given: model(list(given) if given[1:] else given[0]))
        tf.saved_model.save(holder, tmp_path / file, serve.get_concrete_function(*specs))
    else:
        model.save(tmp_path / file)
    wanted = [y.numpy() for y in tf.nest.flatten(model(inputs if inputs[1:] else inputs[0]))]
    port = ported(tmp_path / file, tmp_path / "port")
    assert any(each.requires_grad for each in port.parameters())
    assert_like(port, [(inputs, wanted)], tmp_path / "port", 5e-3 if family is half else 1e-4)

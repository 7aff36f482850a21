"""Compares `wp.run` with Keras on the smallest model of each family in `keras.applications`.

`applications.py FOLDER [MODEL ...]` saves each model that the folder lacks, with random weights, as
a `.keras` file and as a SavedModel. It prints the error of each, and how many agree.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path

import numpy as np

import weightpack as wp

SIDES = {  # of the image: the usual one for the models that are timed, or else the least allowed
    "ResNet50": 224,
    "MobileNetV2": 224,
    "EfficientNetB0": 224,
    "MobileNet": 32,
    "MobileNetV3Small": 32,
    "ConvNeXtTiny": 32,
    "VGG16": 32,
    "Xception": 71,
    "ResNet50V2": 32,
    "EfficientNetV2B0": 32,
    "InceptionV3": 75,
    "DenseNet121": 32,
    "NASNetMobile": 32,
    "InceptionResNetV2": 75,
}
FORMS = ("model.keras", "saved_model")
TOLERANCE = 1e-4


def randomize(model, images, generator):
    """Fresh weights let the signal die out, so that an output would hide a wrong layer."""
    for weight in model.trainable_weights:
        if weight.name in ("beta", "bias"):
            weight.assign(generator.normal(0, 0.1, weight.shape))
        elif len(weight.shape) == 1:
            weight.assign(generator.uniform(0.5, 1, weight.shape))
    norms = [layer for layer in model.layers if hasattr(layer, "moving_variance")]
    for norm in norms:
        norm.momentum = 0.0
    model(images, training=True)
    for norm in norms:  # a few images understate the variance of some channels
        variance = norm.moving_variance.numpy()
        norm.moving_variance.assign(variance + variance.mean() / 4)


def save(name, folder):
    import keras

    keras.utils.set_random_seed(0)
    generator, shape = np.random.default_rng(0), (SIDES[name], SIDES[name], 3)
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=shape, classifier_activation=None)
    images = generator.uniform(0, 255, (2 if SIDES[name] > 100 else 8, *shape)).astype("float32")
    randomize(model, images, generator)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.keras")
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(folder / "saved_model")
    np.save(folder / "input.npy", images[:1])
    np.save(folder / "output.npy", model(images[:1], training=False))
    keras.backend.clear_session()


def saved(name, root):
    """The model's folder, which is filled if need be."""
    if not (root / name / "output.npy").exists():
        save(name, root / name)
    return root / name


def agrees(folder, form):
    expected = np.load(folder / "output.npy")
    try:
        (found,) = wp.run(folder / form, np.load(folder / "input.npy")).values()
    except wp.WeightpackError as refusal:
        print(f"{folder.name:20}{form:14}{refusal}", flush=True)
        return False
    error = abs(found - expected).max() / abs(expected).max()
    print(f"{folder.name:20}{form:14}{error:.1e}", flush=True)
    return found.shape == expected.shape and error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(SIDES))
    options = parser.parse_args()
    folders = (saved(name, options.folder) for name in options.models)
    results = [agrees(folder, form) for folder in folders for form in FORMS]
    print(f"{sum(results)} of {len(results)} files give Keras's outputs, within {TOLERANCE}.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())

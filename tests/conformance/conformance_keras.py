"""The rows and the drivers for both generations of Keras."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import numpy as np
import pytest
from conformance_driver import INCIDENTAL, Driver, UnwritableError
from helpers import keras_of, random

import weightpack as wp

ON_TENSORFLOW = os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow"

FLAT, STEPS, IMAGES = random(2, 3), random(2, 2, 3), abs(random(8, 4, 4, 3)) / 4
IDS = np.int64([[0, 2], [1, 1]])
WORDS = np.array([["oak"], ["elm"], ["oak"], ["yew"], ["oak"], ["elm"]], object)
NUMBERS = np.int64([[40], [12], [40], [7], [40], [12]])
LINES = np.array([["oak elm oak"], ["yew oak"], ["elm oak"]], object)


@dataclass
class Row:
    make: Callable
    """From `keras.layers` to the layer, or to a dict of layers that draw random numbers."""
    x: np.ndarray
    arguments: int = 1
    """How often the layer is given `x`."""
    as_list: bool = False
    adapt: bool = False


def row(name, *arguments, on=FLAT, adapt=False, **options):
    return Row(lambda k: getattr(k, name)(*arguments, **options), on, adapt=adapt)


def seeded(table):
    def make(k):
        found = {name: getattr(k, name) for name in table if hasattr(k, name)}
        return {name: kind(*table[name], seed=1) for name, kind in found.items()}

    return Row(make, IMAGES)


LAYERS = {
    "Dense": row("Dense", 3),
    "EinsumDense": row("EinsumDense", "ab,bc->ac", 3, bias_axes="c"),
    "Embedding": row("Embedding", 3, 3, on=IDS),
    "PReLU": row("PReLU"),
    "BatchNormalization": row("BatchNormalization"),
    "LayerNormalization": row("LayerNormalization"),
    "GroupNormalization": row("GroupNormalization", 1),
    "SpectralNormalization": Row(lambda k: k.SpectralNormalization(k.Dense(3)), FLAT),
    "Attention": Row(lambda k: k.Attention(True, score_mode="concat"), STEPS, 2, as_list=True),
    "AdditiveAttention": Row(lambda k: k.AdditiveAttention(), STEPS, 2, as_list=True),
    "MultiHeadAttention": Row(lambda k: k.MultiHeadAttention(3, 3), STEPS, 2),
    "TimeDistributed": Row(lambda k: k.TimeDistributed(k.Dense(3)), STEPS),
    "Bidirectional": Row(lambda k: k.Bidirectional(k.SimpleRNN(3, unroll=True)), STEPS),
    "RNN": Row(lambda k: k.RNN(k.SimpleRNNCell(3), unroll=True), STEPS),
    "StackedRNNCells": Row(
        lambda k: k.RNN(k.StackedRNNCells([k.GRUCell(3), k.LSTMCell(3)]), unroll=True), STEPS
    ),
    "Normalization": row("Normalization", on=FLAT * 3 + 5, adapt=True),
    "Discretization": row("Discretization", num_bins=3, adapt=True),
    "IntegerLookup": row("IntegerLookup", on=NUMBERS, adapt=True),
    "StringLookup": row("StringLookup", on=WORDS, adapt=True),
    "TextVectorization": row("TextVectorization", output_sequence_length=3, on=LINES, adapt=True),
    "TextVectorization-tf_idf": row(
        "TextVectorization", 4, output_mode="tf_idf", pad_to_max_tokens=True, on=LINES, adapt=True
    ),
}
for name in ("SimpleRNN", "GRU", "LSTM"):
    LAYERS[name] = row(name, 3, unroll=True, on=STEPS)
for rank in (1, 2, 3):
    image = random(1, *[2] * rank, 2)
    LAYERS[f"Conv{rank}D"] = row(f"Conv{rank}D", 2, 2, on=image)
    LAYERS[f"Conv{rank}DTranspose"] = row(f"Conv{rank}DTranspose", 2, 2, on=image)
    LAYERS[f"ConvLSTM{rank}D"] = row(f"ConvLSTM{rank}D", 2, 1, on=np.stack([image, -image], 1))
    if rank < 3:
        LAYERS[f"SeparableConv{rank}D"] = row(f"SeparableConv{rank}D", 2, 2, on=image)
        LAYERS[f"DepthwiseConv{rank}D"] = row(f"DepthwiseConv{rank}D", 2, on=image)

# Layers whose only state is a seed share one model, and each gives an output of its own.
SEEDED = {
    "RandomBrightness": [0.5],
    "RandomContrast": [0.5],
    "RandomCrop": [2, 2],
    "RandomFlip": [],
    "RandomRotation": [0.5],
    "RandomTranslation": [0.5, 0.5],
    "RandomZoom": [0.5],
}
SEEDED_2 = SEEDED | {"RandomHeight": [0.9], "RandomWidth": [0.9]}
_DROPOUTS = "Dropout AlphaDropout GaussianDropout GaussianNoise SpatialDropout2D"
SEEDED_3 = SEEDED | {name: [0.5] for name in _DROPOUTS.split()}

LAYERS_2 = LAYERS | {
    "LocallyConnected1D": row("LocallyConnected1D", 2, 1, on=STEPS),
    "LocallyConnected2D": row("LocallyConnected2D", 2, 1, on=random(1, 2, 2, 2)),
    "seeds": seeded(SEEDED_2),
}
LAYERS_3 = LAYERS | {
    "GroupedQueryAttention": Row(lambda k: k.GroupQueryAttention(3, 2, 1), STEPS, 2),
    "Pipeline": Row(lambda k: k.Pipeline([k.Dense(3), k.Dense(3)]), FLAT),
    "ReversibleEmbedding": row("ReversibleEmbedding", 3, 3, tie_weights=False, on=IDS),
    "RMSNormalization": row("RMSNormalization"),
    "STFTSpectrogram": row("STFTSpectrogram", "real", 4, 2, 4, on=random(1, 8, 1)),
    "TernaryDense": row("TernaryDense", 3),
    "seeds": seeded(SEEDED_3),
}

NEED_TENSORFLOW = {"Discretization", "IntegerLookup", "StringLookup", "TextVectorization"}

EXEMPT_LAYERS = {
    "a base class": "Layer Wrapper AbstractRNNCell",
    "run by the rows RNN and StackedRNNCells": "SimpleRNNCell GRUCell LSTMCell",
    "no state": """
        InputLayer Identity Lambda Masking Activation ELU LeakyReLU ReLU Softmax ThresholdedReLU
        Add Average Concatenate Dot Maximum Minimum Multiply Subtract UnitNormalization *Pooling?D
        CategoryEncoding HashedCrossing Hashing CenterCrop Rescaling Resizing Flatten Permute
        ActivityRegularization Cropping?D RepeatVector Reshape UpSampling?D ZeroPadding?D
        AutoContrast Equalization ContrastLimitedAdaptiveHistogramEqualization MaxNumBoundingBoxes
        MelSpectrogram
    """,
}
EXEMPT_LAYERS_2 = EXEMPT_LAYERS | {
    "draws from TensorFlow's global generator": "*Dropout SpatialDropout?D GaussianNoise",
    "needs feature columns, which are deprecated": "DenseFeatures",
}
EXEMPT_LAYERS_3 = EXEMPT_LAYERS | {
    "holds another framework's model": "TFSMLayer FlaxLayer JaxLayer TorchModuleWrapper",
    "keeps its seed as those in the row 'seeds' do, and is slow": """
        SpatialDropout1D SpatialDropout3D AugMix CutMix MixUp Mosaic RandAugment Solarization
        RandomColorDegeneration RandomColorJitter RandomElasticTransform RandomErasing RandomHue
        RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective RandomPosterization
        RandomSaturation RandomSharpness RandomShear
    """,
}

_EVERYWHERE = {name: {} for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Nadam")} | {
    "RMSprop": {},
    "RMSprop-momentum": {"momentum": 0.9},
    "RMSprop-centered": {"centered": True},
    "RMSprop-both": {"momentum": 0.9, "centered": True},
    "SGD": {"momentum": 0.9},
    "SGD-stateless": {},
    "Adam-amsgrad": {"amsgrad": True, "beta_2": 0.5},
}
_AVERAGED = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
OPTIMIZERS = _EVERYWHERE | {
    "Adafactor": {},
    "AdamW": {},
    "Lion": {},
    "Adagrad-primed": {"initial_accumulator_value": 0.5},
    "Adam-ema": _AVERAGED,
    "SGD-ema": _AVERAGED,
    "LossScaleOptimizer": {},
}
OPTIMIZERS_2 = (
    OPTIMIZERS
    | {f"legacy.{name}": options for name, options in _EVERYWHERE.items()}
    | {"LossScaleOptimizer-legacy": {}}
)
OPTIMIZERS_3 = OPTIMIZERS | {
    "Lamb": {},
    "Muon": {},
    "ScheduleFreeAdamW": {},
    "MultiOptimizer": {},
    "Adam-accumulating": {"gradient_accumulation_steps": 2},
    "SGD-accumulating": {"gradient_accumulation_steps": 2, "momentum": 0.9},
}
SCALING = {"initial_scale": 4.0, "dynamic_growth_steps": 2}


def _classes(namespace, base):
    found = vars(namespace).values()
    return {c.__name__ for c in found if isinstance(c, type) and issubclass(c, base)}


class Keras(Driver):
    """What the generations share."""

    generation: int
    seeded: dict
    files = ("model.keras", "model.weights.h5", "model.h5", *["checkpoint"] * ON_TENSORFLOW)

    def __init__(self):
        self.exempt_optimizers = {"a base class": "Optimizer legacy.OptimizerV2"}

    @cached_property
    def keras(self):
        pytest.importorskip(os.environ.get("KERAS_BACKEND", "tensorflow"))
        return keras_of(self.generation)

    @cached_property
    def tf(self):
        return pytest.importorskip("tensorflow")

    @property
    def adapter(self):
        return wp.tf

    def tensor(self, array):
        return self.tf.constant(array)

    def array(self, tensor):
        return np.array(tensor.numpy())

    def builtin_layers(self):
        return _classes(self.keras.layers, self.keras.layers.Layer)

    def builtin_optimizers(self):
        return _classes(self.keras.optimizers, self.keras.optimizers.Optimizer)

    def covered_layers(self):
        return super().covered_layers() | set(self.seeded)

    def model(self, row):
        """The layer, and a Dense beside it that shows whether the rest has been shifted."""
        keras, spec, name = self.keras, self.layers[row], row.partition("-")[0]
        if name != "seeds" and name not in self.builtin_layers():
            pytest.skip(f"This Keras has no {name}")
        if name in NEED_TENSORFLOW and not ON_TENSORFLOW:
            pytest.skip(f"Keras runs {name} with TensorFlow")
        dtype = "string" if spec.x.dtype == object else spec.x.dtype.name
        x, side = keras.Input(spec.x.shape[1:], dtype=dtype), keras.Input((3,))
        layer, inputs = spec.make(keras.layers), [x] * spec.arguments
        if isinstance(layer, dict):
            outputs = {INCIDENTAL + name: each(x) for name, each in layer.items()}
        else:
            outputs = {"layer": layer(inputs) if spec.as_list else layer(*inputs)}
        return keras.Model([x, side], outputs | {"side": keras.layers.Dense(3)(side)})

    def unsettle(self, row, model):
        spec = self.layers[row]
        for number, layer in enumerate(model.layers):
            if spec.adapt and hasattr(layer, "adapt"):
                layer.adapt(self.tensor(spec.x))
                continue
            for seed, weight in enumerate(layer.weights, 100 * number):
                value = self.array(weight)
                if value.dtype.kind == "f":
                    unusual = random(value.size, seed=seed).reshape(value.shape) / 2
                    weight.assign(abs(unusual) if "variance" in weight.name else unusual)
        if row == "seeds":
            self.outputs(row, model)

    def outputs(self, row, model):
        x = self.layers[row].x
        inputs = [self.tensor(x), self.tensor(random(len(x), 3))]
        try:
            found = model(inputs, training=row == "seeds")
        except Exception:  # each backend has its own
            if not self.layers[row].adapt:
                raise
            return {}  # some layers won't run until they have been adapted
        return {name: self.array(value) for name, value in found.items()}

    def trainee(self):
        keras = self.keras
        layers = [keras.layers.Dense(3, name=name) for name in ("hidden", "head")]
        return keras.Sequential([keras.Input((3,)), *layers], name="trainee")

    def train(self, model, optimizer, steps):
        weights = model.trainable_weights
        for _ in range(steps):
            scale = self.loss_scale(optimizer) if self.generation == 3 else 1  # 3 divides by it
            values = map(self.array, weights)
            gradients = [self.tensor((np.sin(3 * v) + v + 0.1) * scale) for v in values]
            optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))
        found = {str(index): self.array(weight) for index, weight in enumerate(weights)}
        return found | {f"{INCIDENTAL}loss_scale": np.array(self.loss_scale(optimizer))}

    def state(self, model, optimizer):
        variables = [v for v in model.variables if hasattr(v, "numpy")]
        parts = [optimizer, getattr(optimizer, "inner_optimizer", None)]
        parts = [part for part in parts if part is not None]
        built = [getattr(part, "built", getattr(part, "_built", None)) for part in parts]
        for part in parts:
            variables += part.variables() if callable(part.variables) else part.variables
        lookups = [layer for layer in model.layers if hasattr(layer, "vocabulary_size")]
        sizes = [int(layer.vocabulary_size()) for layer in lookups]
        return built, sizes, [self.array(variable).tobytes() for variable in variables]

    def _checkpoint(self, model, optimizer):
        more = {} if optimizer is None else {"optimizer": optimizer}
        return self.tf.train.Checkpoint(model=model, **more)

    def _compile(self, model, optimizer):
        if optimizer is not None and getattr(model, "optimizer", None) is not optimizer:
            model.compile(optimizer, self.keras.losses.MeanSquaredError())

    def write(self, kind, folder, model, optimizer=None):
        path = str(folder / kind)
        self._compile(model, optimizer)
        try:
            if kind == "checkpoint":
                self._checkpoint(model, optimizer).write(path)
            else:
                (model.save_weights if "weights" in kind else model.save)(path)
        except Exception as error:
            raise UnwritableError(f"{type(error).__name__}: {error}"[:200]) from error
        return path

    def load(self, kind, source, model, optimizer=None):
        # `load_weights` reads neither the assets of the one nor the optimizer of the other.
        if kind == "model.keras" or (kind == "model.h5" and optimizer is not None):
            model = self.keras.models.load_model(source)
            return model, getattr(model, "optimizer", None)
        self._compile(model, optimizer)
        if hasattr(optimizer, "build"):
            optimizer.build(model.trainable_weights)
        if kind == "checkpoint":
            self._checkpoint(model, optimizer).read(source).expect_partial()
        else:
            model.load_weights(source)
        return model, optimizer


class Keras3(Keras):
    name, generation = "keras3", 3
    layers, exempt_layers, seeded = LAYERS_3, EXEMPT_LAYERS_3, SEEDED_3
    optimizers = OPTIMIZERS_3

    @property
    def adapter(self):
        return wp.tf if ON_TENSORFLOW else wp.keras

    def tensor(self, array):
        return self.keras.ops.convert_to_tensor(array, "string" if array.dtype == object else None)

    def array(self, tensor):
        return np.array(self.keras.ops.convert_to_numpy(tensor))

    def files_that_name(self, row):
        return ("model.keras",)

    def train(self, model, optimizer, steps):
        # On JAX, this one assigns inside a `cond`, which works only where nothing is traced.
        is_traced = self.keras.backend.backend() == "jax" and hasattr(optimizer, "inner_optimizer")
        with pytest.importorskip("jax").disable_jit() if is_traced else nullcontext():
            return super().train(model, optimizer, steps)

    def loss_scale(self, optimizer):
        return float(optimizer.scale_loss(1.0))

    def optimizer(self, row, model):
        kinds, name = self.keras.optimizers, row.partition("-")[0]
        if not hasattr(kinds, name):
            pytest.skip(f"This Keras has no {name}")
        if name == "LossScaleOptimizer":
            return kinds.LossScaleOptimizer(kinds.Adam(0.1), **SCALING)
        if name == "MultiOptimizer":
            others = {".*bias": kinds.SGD(0.1, momentum=0.9)}
            return kinds.MultiOptimizer(kinds.OptimizerMap(kinds.Adam(0.1), others))
        return getattr(kinds, name)(learning_rate=0.1, **self.optimizers[row])


class Keras2(Keras):
    name, generation = "keras2", 2
    layers, exempt_layers, seeded = LAYERS_2, EXEMPT_LAYERS_2, SEEDED_2
    optimizers = OPTIMIZERS_2

    def files_that_name(self, row):
        return ("model.h5",)  # a `.keras` file holds no state of a legacy optimizer

    def loss_scale(self, optimizer):
        return float(getattr(optimizer, "loss_scale", 1))

    def _own_input_spec(self):
        """SpectralNormalization asks `tf.keras` for this class, and may get that of Keras 3."""
        return mock.patch.object(self.tf.keras.layers, "InputSpec", self.keras.layers.InputSpec)

    def model(self, row):
        with self._own_input_spec():
            return super().model(row)

    def load(self, kind, source, model, optimizer=None):
        with self._own_input_spec():
            return super().load(kind, source, model, optimizer)

    def builtin_optimizers(self):
        legacy = self.keras.optimizers.legacy
        older = {f"legacy.{name}" for name in _classes(legacy, legacy.Optimizer)}
        return super().builtin_optimizers() | older

    def optimizer(self, row, model):
        kinds = self.keras.optimizers.legacy if "legacy" in row else self.keras.optimizers
        name = row.partition("-")[0].removeprefix("legacy.")
        if name == "LossScaleOptimizer":
            return self.keras.mixed_precision.LossScaleOptimizer(kinds.Adam(0.1), **SCALING)
        return getattr(kinds, name)(learning_rate=0.1, **self.optimizers[row])

"""The rows and the driver for PyTorch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from conformance_driver import Driver
from helpers import random

import weightpack as wp


@dataclass
class Row:
    make: Callable
    """From `torch.nn` to the layer."""
    inputs: tuple
    """For each argument, the shape of a float tensor, or a list of integers."""


def row(name, *arguments, on, **options):
    def make(nn):
        return getattr(nn, name)(*arguments, **options)

    return Row(make, tuple(on))


def loss(name, *inputs, argument="weight"):
    def make(nn):
        return getattr(nn, name)(**{argument: nn.Linear(1, 3).bias.detach()})

    return Row(make, inputs)


def parametrized(wrap):
    return Row(lambda nn: getattr(nn.utils.parametrizations, wrap)(nn.Linear(3, 3)), (FLAT,))


FLAT, STEPS, IDS, LABELS = (2, 3), (2, 3, 4), [[0, 2], [1, 1]], [0, 2]
BLOCK = {"dim_feedforward": 4, "dropout": 0.0}

LAYERS = {
    "Linear": row("Linear", 3, 3, on=[FLAT]),
    "Linear-weight_norm": parametrized("weight_norm"),
    "Linear-spectral_norm": parametrized("spectral_norm"),
    "Linear-orthogonal": parametrized("orthogonal"),
    "LazyLinear": row("LazyLinear", 3, on=[FLAT]),
    "Bilinear": row("Bilinear", 3, 3, 3, on=[FLAT, FLAT]),
    "Embedding": row("Embedding", 3, 3, on=[IDS]),
    "EmbeddingBag": row("EmbeddingBag", 3, 3, on=[IDS]),
    "PReLU": row("PReLU", 3, on=[FLAT]),
    "LayerNorm": row("LayerNorm", 3, on=[FLAT]),
    "RMSNorm": row("RMSNorm", 3, on=[FLAT]),
    "GroupNorm": row("GroupNorm", 1, 3, on=[FLAT]),
    "SyncBatchNorm": row("SyncBatchNorm", 3, on=[FLAT]),
    "LSTM-deep": row("LSTM", 4, 4, 2, bidirectional=True, proj_size=2, on=[STEPS]),
    "MultiheadAttention": row("MultiheadAttention", 4, 2, on=[STEPS] * 3),
    "MultiheadAttention-apart": row(
        "MultiheadAttention", 4, 2, add_bias_kv=True, kdim=3, on=[STEPS, (2, 3, 3), STEPS]
    ),
    "Transformer": row("Transformer", 4, 2, 1, 1, batch_first=True, **BLOCK, on=[STEPS] * 2),
    "TransformerEncoderLayer": row("TransformerEncoderLayer", 4, 2, **BLOCK, on=[STEPS]),
    "TransformerDecoderLayer": row("TransformerDecoderLayer", 4, 2, **BLOCK, on=[STEPS] * 2),
    "TransformerEncoder": Row(
        lambda nn: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, batch_first=True, **BLOCK), 2
        ),
        (STEPS,),
    ),
    "TransformerDecoder": Row(
        lambda nn: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, **BLOCK), 2),
        (STEPS, STEPS),
    ),
    "Sequential": Row(lambda nn: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), (FLAT,)),
    "DataParallel": Row(lambda nn: nn.DataParallel(nn.Linear(3, 3)), (FLAT,)),
    "AdaptiveLogSoftmaxWithLoss": row(
        "AdaptiveLogSoftmaxWithLoss", 3, 4, [2], div_value=1.0, on=[FLAT, LABELS]
    ),
    "LinearCrossEntropyLoss": row("LinearCrossEntropyLoss", 3, 3, on=[FLAT, LABELS]),
    "BCEWithLogitsLoss": loss("BCEWithLogitsLoss", FLAT, FLAT, argument="pos_weight"),
    "MultiLabelSoftMarginLoss": loss("MultiLabelSoftMarginLoss", FLAT, FLAT),
    "BCELoss": loss("BCELoss", FLAT, FLAT),
}
for name in ("CrossEntropyLoss", "NLLLoss", "MultiMarginLoss"):
    LAYERS[name] = loss(name, FLAT, LABELS)
for name in ("RNN", "GRU", "LSTM"):
    LAYERS[name] = row(name, 4, 4, on=[STEPS])
    LAYERS[f"{name}Cell"] = row(f"{name}Cell", 3, 3, on=[FLAT])
for rank in (1, 2, 3):
    image = [(2, 2, *[3] * rank)]
    for name in (f"Conv{rank}d", f"ConvTranspose{rank}d"):
        LAYERS[name] = row(name, 2, 2, 2, on=image)
        LAYERS[f"Lazy{name}"] = row(f"Lazy{name}", 2, 2, on=image)
    for name in (f"BatchNorm{rank}d", f"InstanceNorm{rank}d"):
        LAYERS[name] = row(name, 2, affine=True, track_running_stats=True, on=image)
        LAYERS[f"Lazy{name}"] = row(f"Lazy{name}", on=image)

EXEMPT_LAYERS = {
    "a base class": "Module RNNBase RNNCellBase",
    "a container with no call": "ModuleDict ModuleList ParameterDict ParameterList",
    "deprecated": "Container NLLLoss2d",
    "draws from the global generator": "*Dropout Dropout?d RReLU",
    "no state": """
        *Pool?d MaxUnpool?d *Pad?d Upsampl* Flatten Unflatten Fold Unfold Identity *[sS]huffle
        CELU ELU GELU GLU SELU SiLU ReLU ReLU6 LeakyReLU Mish Threshold Sigmoid LogSigmoid
        Hardshrink Hardsigmoid Hardswish Hardtanh Tanh Tanhshrink LogSoftmax Softmax Softmax2d
        Softmin Softplus Softshrink Softsign CosineSimilarity PairwiseDistance CrossMapLRN2d
        LocalResponseNorm CTCLoss CosineEmbeddingLoss GaussianNLLLoss HingeEmbeddingLoss HuberLoss
        KLDivLoss L1Loss MSELoss MarginRankingLoss MultiLabelMarginLoss PoissonNLLLoss SmoothL1Loss
        SoftMarginLoss TripletMarginLoss TripletMarginWithDistanceLoss
    """,
}

_PLAIN = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop"
OPTIMIZERS = {name: {} for name in (*_PLAIN.split(), "SparseAdam")} | {
    "SGD": {"momentum": 0.9},
    "SGD-stateless": {},
    "SGD-dampened": {"momentum": 0.9, "dampening": 0.5},
    "Adam-amsgrad": {"amsgrad": True, "betas": (0.9, 0.5)},
    "Adagrad-primed": {"initial_accumulator_value": 0.5, "lr_decay": 0.1},
    "RMSprop-momentum": {"momentum": 0.9},
    "RMSprop-centered": {"centered": True},
    "LBFGS": {"max_iter": 2},
}


def _classes(namespace, base):
    found = vars(namespace).items()
    return {name for name, c in found if isinstance(c, type) and issubclass(c, base)}


class Torch(Driver):
    name = "torch"
    files = ("state_dict",)
    layers, exempt_layers = LAYERS, EXEMPT_LAYERS
    optimizers = OPTIMIZERS

    def __init__(self):
        self.exempt_optimizers = {"a base class": "Optimizer"}

    @property
    def torch(self):
        return pytest.importorskip("torch")

    @property
    def adapter(self):
        return wp.torch

    def builtin_layers(self):
        return _classes(self.torch.nn, self.torch.nn.Module)

    def builtin_optimizers(self):
        return _classes(self.torch.optim, self.torch.optim.Optimizer)

    def model(self, row):
        nn, name = self.torch.nn, row.partition("-")[0]
        if not hasattr(nn, name):
            pytest.skip(f"This PyTorch has no {name}")
        return nn.ModuleDict({"layer": LAYERS[row].make(nn)}).eval()

    def unsettle(self, row, model):
        self.outputs(row, model)  # a lazy layer makes its parameters now
        for seed, value in enumerate(model.state_dict().values()):
            unusual = abs(random(value.numel(), seed=seed)) / 2 + 0.1
            value.copy_(
                self.torch.tensor(unusual).view_as(value)
                if value.is_floating_point()
                else value + 7
            )

    def outputs(self, row, model):
        torch = self.torch
        inputs = [
            torch.tensor(x if isinstance(x, list) else random(*x, seed=n))
            for n, x in enumerate(LAYERS[row].inputs)
        ]
        if row == "BCELoss":
            inputs = [x.sigmoid() for x in inputs]
        with torch.no_grad():
            output = model["layer"](*inputs)
        return {"output": (output[0] if isinstance(output, tuple) else output).numpy()}

    def trainee(self):
        nn = self.torch.nn
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    def optimizer(self, row, model):
        name = row.partition("-")[0]
        if not hasattr(self.torch.optim, name):
            pytest.skip(f"This PyTorch has no {name}")
        parameters = [p for p in model.parameters() if name != "Muon" or p.ndim == 2]
        return getattr(self.torch.optim, name)(parameters, lr=0.1, **OPTIMIZERS[row])

    def train(self, model, optimizer, steps):
        is_sparse = isinstance(optimizer, self.torch.optim.SparseAdam)

        def closure():
            for p in model.parameters():
                gradient = (3 * p.detach()).sin() + p.detach() + 0.1
                p.grad = gradient.to_sparse() if is_sparse else gradient
            values = [p.detach() for p in model.parameters()]
            return sum((p * p / 2 + p / 10 - (3 * p).cos() / 3).sum() for p in values)

        for _ in range(steps):
            optimizer.step(closure)
        return {name: value.numpy().copy() for name, value in model.state_dict().items()}

    def state(self, model, optimizer):
        return self._plain([model.state_dict(), optimizer and optimizer.state_dict()])

    def _plain(self, value):
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if self.torch.nn.parameter.is_lazy(value):
            return "lazy"
        return value.tolist() if self.torch.is_tensor(value) else value

    def write(self, kind, folder, model, optimizer=None):
        return copy.deepcopy(model.state_dict())

    def load(self, kind, source, model, optimizer=None):
        model.load_state_dict(source)
        return model, optimizer

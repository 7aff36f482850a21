"""Traces find where a port between Keras and PyTorch goes wrong, and raise no false alarm."""

import json
from collections import OrderedDict

import numpy as np
import pytest

import weightpack as wp
from weightpack._cli.main import weightpack as command

torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")
nn, L = torch.nn, keras.layers

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3))
PLANES = IMAGES.transpose(0, 3, 1, 2)
WORDS = np.random.default_rng(0).normal(size=(2, 5, 8))
MEND = {"fc1.weight": lambda w: w.reshape(16, 4, -1).transpose(2, 1, 0).reshape(-1, 64)}
UNORDERED = {"fc1.weight": lambda w: w.T}


def randomized(model):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "gamma" in weight.name or "variance" in weight.name:
            weight.assign(rng.uniform(0.5, 1.5, shape).astype("float32"))
        else:
            spread = np.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.2
            weight.assign(rng.normal(0, spread, shape).astype("float32"))
    return model


def keras_net(keras=keras):
    layers = keras.layers
    parts = [
        layers.ZeroPadding2D(1),
        layers.Conv2D(4, 3, name="conv1"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(),
        layers.Conv2D(4, 3, 2, "same", activation="relu", name="conv2"),
        layers.Flatten(),
        layers.Dense(6, activation="relu", name="fc1"),
        layers.Dropout(0.5),
        layers.Dense(6, activation="tanh", name="fc2"),
        layers.Dense(6, name="fc3"),
    ]
    return randomized(keras.Sequential([keras.Input((8, 8, 3)), *parts]))


def ported(model, rename=None, transforms=MEND, epsilon=1e-3, **changes):
    parts = OrderedDict(
        conv1=nn.Conv2d(3, 4, 3, padding=1),
        norm=nn.BatchNorm2d(4, eps=1e-3),
        act1=nn.ReLU(inplace=True),
        pad=nn.ZeroPad2d((0, 1, 0, 1)),
        conv2=nn.Conv2d(4, 4, 3, 2),
        act2=nn.ReLU(inplace=True),
        flatten=nn.Flatten(),
        fc1=nn.Linear(64, 6),
        act3=nn.ReLU(inplace=True),
        drop=nn.Dropout(),
        fc2=nn.Linear(6, 6),
        act4=nn.Tanh(),
        fc3=nn.Linear(6, 6),
        end=nn.Identity(),
    )
    module = nn.Sequential(parts)
    wp.torch.restore(wp.tf.capture(model), module, rename=rename, transforms=transforms)
    module.norm.eps = epsilon  # only now, since a restore would refuse these mistakes
    for name, layer in changes.items():
        layer.load_state_dict(parts[name].state_dict())
        setattr(module, name, layer)
    return module


@pytest.fixture(scope="module")
def model():
    return keras_net()


@pytest.fixture(scope="module")
def original(model):
    return wp.keras.trace(model, IMAGES)


def both_ways(a, b, **options):
    return wp.diff_traces(a, b, **options), wp.diff_traces(b, a, **options)


def assert_agree(a, b):
    for result in both_ways(a, b):
        assert (result.equal, result.first) == (True, None), result


def assert_part(a, b, in_b, in_a, words="", **options):
    for result, first in zip(both_ways(a, b, **options), (in_b, in_a), strict=True):
        assert (result.equal, result.first) == (False, first), result
        assert words in str(result)


def test_a_right_port(model, original):
    module = ported(model)
    assert_agree(original, wp.torch.trace(module, PLANES))
    assert wp.diff(wp.torch.trace(module, PLANES), wp.torch.trace(module, PLANES)).equal
    assert wp.diff(original, wp.keras.trace(model, IMAGES)).equal


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_precision(model, original, dtype):
    assert_agree(original, wp.torch.trace(ported(model).to(dtype), PLANES))


def test_the_report_says_which_model_is_the_port(model, original):
    module = nn.Sequential(*ported(model))
    names = {"conv1": "0", "norm": "1", "conv2": "4", "fc1": "7", "fc2": "10", "fc3": "12"}
    unordered = {"7.weight": lambda w: w.T}
    report = wp.torch.restore(wp.keras.capture(model), module, rename=names, transforms=unordered)
    trace = wp.torch.trace(module, PLANES)
    assert_part(original, trace, "7", "fc1", "transforms={'7.weight'", report=report)


def test_keras_2():
    model = keras_net(pytest.importorskip("tf_keras"))
    original = wp.tf.trace(model, IMAGES)
    assert_agree(original, wp.torch.trace(ported(model), PLANES))
    assert_part(original, wp.torch.trace(ported(model, act3=nn.ELU()), PLANES), "fc2", "fc2")


@pytest.mark.parametrize("report", [None, {n: n for n in ("conv1", "norm", "fc2", "fc3")}])
@pytest.mark.parametrize(
    ("mistake", "first", "words"),
    [
        ({"epsilon": 1e-5}, "norm", "its epsilon is"),
        ({"act1": nn.SiLU()}, "conv2", "between 'norm' and it"),
        ({"act3": nn.GELU()}, "fc2", "The activation of 'fc1' is relu"),
        ({"pad": nn.Identity(), "conv2": nn.Conv2d(4, 4, 3, 2, 1)}, "conv2", "its padding"),
        ({"transforms": UNORDERED}, "fc1", "transforms="),
        ({"rename": {"fc2": "fc3", "fc3": "fc2"}}, "fc2", "swapped"),
        ({"end": nn.Softmax(1)}, None, "the outputs do not"),
    ],
)
def test_a_mistake_is_located(model, original, mistake, first, words, report):
    trace = wp.torch.trace(ported(model, **mistake), PLANES)
    assert_part(original, trace, first, first, words, report=report)


def test_a_swap_that_the_report_has_too(model, original):
    swap = {"fc2": "fc3", "fc3": "fc2"}
    trace = wp.torch.trace(ported(model, rename=swap), PLANES)
    assert_part(original, trace, "fc2", "fc2", "swapped", report=swap)


def test_the_printed_transform_mends_a_flatten(model, original):
    def printed(result):
        return eval(str(result).rpartition("transforms=")[2])

    module = ported(model, transforms=UNORDERED)
    trace = wp.torch.trace(module, PLANES)
    mended = ported(model, transforms=printed(wp.diff_traces(original, trace)))
    assert_agree(original, wp.torch.trace(mended, PLANES))
    back = keras_net()
    transforms = printed(wp.diff_traces(trace, original))
    wp.keras.restore(wp.torch.capture(module), back, transforms=transforms)
    assert_agree(trace, wp.keras.trace(back, IMAGES))


def test_padding_on_the_wrong_side():
    def padded(*sides):
        torch.manual_seed(0)
        return wp.torch.trace(nn.Sequential(nn.ZeroPad2d(sides), nn.Conv2d(3, 2, 3)), PLANES)

    assert_part(padded(0, 1, 0, 1), padded(1, 0, 1, 0), "1", "1", "padding on other sides")


def test_nan_and_other_examples(model, original):
    module = ported(model)
    assert_part(original, wp.torch.trace(module, PLANES + 1), None, None, "different examples")
    assert_part(original, wp.torch.trace(module, PLANES[:1]), None, None, "different examples")
    module.fc2.bias.data[0] = np.nan
    trace = wp.torch.trace(module, PLANES)
    assert_part(original, trace, "fc2", "fc2", "NaN")
    assert not wp.diff_traces(trace, trace).equal


def test_a_bias_folded_into_the_norm(model, original):
    module = ported(model)
    module.norm.running_mean -= module.conv1.bias.data
    module.conv1.bias = None
    assert_agree(original, wp.torch.trace(module, PLANES))


def test_a_deep_model_with_shortcuts():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3, eps=1e-3)
            self.short = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return torch.relu_(self.short(x) + self.norm(self.conv(x)))

    x = inputs = keras.Input((8, 8, 3))
    for n in range(20):
        y = L.BatchNormalization(name=f"{n}.norm")(L.Conv2D(3, 3, 1, "same", name=f"{n}.conv")(x))
        x = L.ReLU()(y + L.Conv2D(3, 1, name=f"{n}.short")(x))
    model, module = randomized(keras.Model(inputs, x)), nn.Sequential(*(Block() for _ in range(20)))
    wp.torch.restore(wp.keras.capture(model), module)
    original = wp.keras.trace(model, IMAGES)
    assert_agree(original, wp.torch.trace(module, PLANES))
    module[18].norm.eps = 1e-5
    assert_part(original, wp.torch.trace(module, PLANES), "18.norm", "18.norm", "epsilon")
    module[3].norm, module[5].norm = module[5].norm, module[3].norm
    assert_part(original, wp.torch.trace(module, PLANES), "3.norm", "3.norm", "swapped")


class Sequence(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.sep = nn.Sequential(
            nn.Conv1d(8, 8, 3, padding=1, groups=8, bias=False), nn.Conv1d(8, 8, 1)
        )
        self.attention, self.twice, self.rnn = attention, nn.Linear(8, 8), nn.LSTM(8, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = self.sep(x.transpose(1, 2)).permute(2, 0, 1)
        x = self.twice(self.twice(self.attention(x, x, x)[0]))
        return {"logits": self.head(self.rnn(x)[0][-1])}


class Attention(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: nn.Linear(8, 8) for name in ("query", "key", "value", "output")})

    def forward(self, *inputs):
        parts = [self[name](inputs[0]) for name in ("query", "key", "value")]
        heads = [part.reshape(5, 2, 2, 4).permute(1, 2, 0, 3) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return [self["output"](mixed.permute(2, 0, 1, 3).reshape(5, 2, 8))]


@pytest.mark.parametrize(
    "attention", [nn.MultiheadAttention(8, 2), Attention()], ids=["one", "four"]
)
def test_layers_that_are_split_or_run_twice(attention):
    inputs, twice = keras.Input((5, 8)), L.Dense(8, name="twice")
    x = L.SeparableConv1D(8, 3, padding="same", name="sep")(inputs)
    x = twice(twice(L.MultiHeadAttention(2, 4, name="attention")(x, x)))
    outputs = L.Dense(2, name="head")(L.LSTM(4, name="rnn")(x))
    model, module = randomized(keras.Model(inputs, outputs)), Sequence(attention)
    wp.torch.restore(wp.keras.capture(model), module)
    original = wp.keras.trace(model, WORDS)
    assert_agree(original, wp.torch.trace(module, WORDS))
    module.rnn.bias_hh_l0.data += 1
    assert_part(original, wp.torch.trace(module, WORDS), "rnn", "rnn", "the layer itself")
    if isinstance(attention, Attention):
        attention["key"], attention["value"] = attention["value"], attention["key"]
        result = wp.diff_traces(original, wp.torch.trace(module, WORDS))
        assert result.first == "attention.key", result
    module.sep[0].padding_mode = "reflect"
    assert_part(original, wp.torch.trace(module, WORDS), "sep.0", "sep")


@pytest.mark.parametrize("format", ["directory", "npz", "h5", "safetensors", "checkpoint"])
def test_saved_traces(model, original, tmp_path, format):
    wp.save(tmp_path / "a", original, format=format)
    wrong = wp.torch.trace(ported(model, epsilon=1e-5), PLANES)
    assert wp.diff_traces(tmp_path / "a", wrong).first == "norm"
    assert wp.diff_traces(wp.load(tmp_path / "a"), original).equal


def test_the_command(model, original, tmp_path, capsys):
    a, b = str(tmp_path / "a.npz"), str(tmp_path / "b.npz")
    wp.save(a, original)
    wp.save(b, wp.torch.trace(ported(model, epsilon=1e-5), PLANES))

    def run(*arguments):
        status = command.main(["diff", *arguments], standalone_mode=False)
        return status, capsys.readouterr().out

    assert run(a, a)[0] == run(a, b, "--rtol", "0.1")[0] == 0
    status, text = run(a, b)
    assert status == 1
    assert "The traces part at 'norm'" in text
    assert json.loads(run(a, b, "--json")[1])["first"] == "norm"


def test_bad_input(model, original):
    with pytest.raises(wp.WeightpackError, match="expected a trace"):
        wp.diff_traces(original, wp.keras.capture(model))
    with pytest.raises(wp.WeightpackError, match="incomplete"):
        wp.diff_traces(original, wp.edit(original, exclude="output*"))
    with pytest.raises(wp.WeightpackError, match="report of a restore"):
        wp.diff_traces(original, original, report=3)
    with pytest.raises(wp.WeightpackError, match="can't be run on the example"):
        wp.keras.trace(model, WORDS)
    assert model.get_layer("fc1").activation is keras.activations.relu

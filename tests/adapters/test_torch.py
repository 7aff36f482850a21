import copy

import models
import numpy as np
import pytest
from helpers import assert_same, random, refused

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn

# The Keras layer, the PyTorch one, the input's shape, and whether PyTorch wants channels first.
LAYERS = {
    "dense": (lambda k: k.Dense(4), lambda: nn.Linear(4, 4), (4,), False),
    "conv1d": (lambda k: k.Conv1D(3, 3), lambda: nn.Conv1d(3, 3, 3), (5, 3), True),
    "conv2d": (lambda k: k.Conv2D(3, 3), lambda: nn.Conv2d(3, 3, 3), (5, 5, 3), True),
    "conv3d": (lambda k: k.Conv3D(2, 2), lambda: nn.Conv3d(2, 2, 2), (3, 3, 3, 2), True),
    "groups": (
        lambda k: k.Conv2D(4, 2, groups=2),
        lambda: nn.Conv2d(4, 4, 2, groups=2),
        (3, 3, 4),
        True,
    ),
    "depthwise": (
        lambda k: k.DepthwiseConv2D(2, depth_multiplier=2),
        lambda: nn.Conv2d(2, 4, 2, groups=2),
        (3, 3, 2),
        True,
    ),
    "transposed1d": (
        lambda k: k.Conv1DTranspose(3, 3),
        lambda: nn.ConvTranspose1d(3, 3, 3),
        (4, 3),
        True,
    ),
    "transposed2d": (
        lambda k: k.Conv2DTranspose(3, 3, 2),
        lambda: nn.ConvTranspose2d(3, 3, 3, 2),
        (4, 4, 3),
        True,
    ),
    "embedding": (lambda k: k.Embedding(4, 4), lambda: nn.Embedding(4, 4), (3,), False),
    "batch_norm": (lambda k: k.BatchNormalization(), lambda: nn.BatchNorm1d(4, 1e-3), (4,), False),
    "layer_norm": (lambda k: k.LayerNormalization(), lambda: nn.LayerNorm(4, 1e-3), (4,), False),
    "lstm": (
        lambda k: k.LSTM(3, return_sequences=True),
        lambda: nn.LSTM(3, 3, batch_first=True),
        (4, 3),
        False,
    ),
    "gru": (
        lambda k: k.GRU(3, return_sequences=True),
        lambda: nn.GRU(3, 3, batch_first=True),
        (4, 3),
        False,
    ),
    "rnn": (
        lambda k: k.SimpleRNN(3, return_sequences=True),
        lambda: nn.RNN(3, 3, batch_first=True),
        (4, 3),
        False,
    ),
    "both_ways": (
        lambda k: k.Bidirectional(k.LSTM(3, return_sequences=True)),
        lambda: nn.LSTM(3, 3, batch_first=True, bidirectional=True),
        (4, 3),
        False,
    ),
}


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def train(module, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (
            (
                module(torch.tensor(models.X).to(next(module.parameters()).dtype))
                - torch.tensor(models.Y)
            )
            ** 2
        ).mean().backward()
        optimizer.step()


@pytest.mark.parametrize("file", ["capture.npz", "model.keras", "model.h5"])
@pytest.mark.parametrize("kind", LAYERS)
def test_each_layer_gives_the_same_outputs(tmp_path, keras, kind, file):
    make_keras, make_torch, shape, channels_first = LAYERS[kind]
    layer = make_keras(keras.layers)
    model = keras.Sequential([keras.Input(shape), layer])
    model.set_weights([abs(random(*w.shape, seed=n)) / 3 for n, w in enumerate(model.weights)])
    x = np.int64([[0, 3, 1], [2, 2, 1]]) if kind == "embedding" else random(2, *shape)
    if file == "capture.npz":
        wp.save(tmp_path / file, wp.tf.capture(model))
    else:
        model.save(str(tmp_path / file))
    module = nn.ModuleDict({layer.name: make_torch()}).eval()
    assert wp.torch.restore(tmp_path / file, module).unused == []
    found = module[layer.name](torch.tensor(np.moveaxis(x, -1, 1) if channels_first else x))
    found = (found[0] if isinstance(found, tuple) else found).detach().numpy()
    np.testing.assert_allclose(
        np.moveaxis(found, 1, -1) if channels_first else found, model(x), atol=1e-5
    )


def test_a_tf1_lstm_cell():
    import tensorflow as tf

    kernel, bias, x, zeros = random(7, 12), random(12), random(2, 4), np.zeros((2, 3), np.float32)
    state, peepholes = (
        {"cs_prev": zeros + 1, "h_prev": zeros + 0.5},
        dict.fromkeys(("wci", "wcf", "wco"), zeros[0]),
    )
    expected = tf.raw_ops.LSTMBlockCell(x=x, w=kernel, b=bias, cell_clip=-1, **state, **peepholes).h
    module = nn.ModuleDict({"rnn": nn.LSTMCell(4, 3)})
    saved = {"rnn/basic_lstm_cell/kernel": kernel, "rnn/basic_lstm_cell/bias": bias}
    wp.torch.restore(saved, module, layout="tf")
    found, _ = module.rnn(torch.tensor(x), (torch.tensor(zeros + 0.5), torch.tensor(zeros + 1)))
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


def test_a_gru_that_pytorch_cannot_express_is_refused(keras):
    model = keras.Sequential(
        [keras.Input((4, 3)), keras.layers.GRU(3, reset_after=False, name="g")]
    )
    with refused("reset_after=True"):
        wp.torch.restore(wp.tf.capture(model), nn.ModuleDict({"g": nn.GRU(3, 3)}))


def test_a_plain_npz_needs_its_layout_said(tmp_path):
    np.savez(tmp_path / "a.npz", **{"fc/kernel": random(3, 3), "fc/bias": random(3)})
    module = nn.ModuleDict({"fc": nn.Linear(3, 3)})
    with refused('layout="tf"'):
        wp.torch.restore(tmp_path / "a.npz", module)
    wp.torch.restore(tmp_path / "a.npz", module, layout="tf")
    np.testing.assert_array_equal(module.fc.weight.detach(), random(3, 3).T)


def test_pytorchs_layout_is_refused_by_tensorflow(keras):
    with refused("PyTorch's layout"):
        wp.tf.restore(wp.torch.capture(mlp()), models.mlp(keras))


def test_a_tensorflow_run_trains_on(path, keras):
    model, adam = models.mlp(keras), keras.optimizers.Adam(0.01, epsilon=1e-12)
    models.train(model, adam, 20)
    wp.save(path, wp.tf.capture(model, adam))
    module = mlp()
    optimizer = torch.optim.Adam(module.parameters(), 0.01, eps=1e-12)
    wp.torch.restore(path, module, optimizer, rename={"fc1": "0", "fc2": "2"})
    models.train(model, adam, 10), train(module, optimizer, 10)
    found = {str(n): p.detach().numpy().T for n, p in enumerate(module.parameters())}
    models.assert_close(found, models.values(model))


def test_an_lstms_two_biases_are_refused(keras):
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.LSTM(3, name="lstm")])
    adam = keras.optimizers.Adam(epsilon=1e-8)
    adam.build(model.trainable_variables)
    saved = wp.tf.capture(model, adam)
    module = nn.ModuleDict({"lstm": nn.LSTM(3, 3)})
    with refused("requires_grad=False on 'lstm.bias_hh_l0'"):
        wp.torch.restore(saved, module, torch.optim.Adam(module.parameters()))
    module.lstm.bias_hh_l0.requires_grad = False
    wp.torch.restore(saved, module, torch.optim.Adam(module.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {}),
        ("AdamW", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {}),
        ("NAdam", {}),
        ("RMSprop", {}),
    ],
)
def test_pytorch_resumes_bit_for_bit(path, kind, options, dtype):
    module, fresh = (nn.Sequential(mlp(), nn.BatchNorm1d(3)).to(dtype) for _ in range(2))
    optimizer, other = (
        getattr(torch.optim, kind)(m.parameters(), 0.01, **options) for m in (module, fresh)
    )
    train(module, optimizer, 3)
    captured = wp.torch.capture(module, optimizer)
    train(module, optimizer, 3)
    wp.save(path, captured)
    wp.torch.restore(path, fresh, other)
    train(fresh, other, 3)
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_nothing_is_assigned_unless_all_fits():
    module, other = mlp(), nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 9))
    before, optimizer = copy.deepcopy(other.state_dict()), torch.optim.Adam(other.parameters())
    with refused("(?s)mismatched  2.weight.*missing     optimizer/m/0.weight"):
        wp.torch.restore(wp.torch.capture(module), other, optimizer)
    torch.testing.assert_close(other.state_dict(), before)
    report = wp.torch.restore(
        wp.torch.capture(module), other, optimizer, strict=False, reset_optimizer=True
    )
    assert (report.loaded, len(optimizer.state)) == (["0.weight", "0.bias"], 0)


def test_state_follows_a_rename_and_is_never_dropped_silently():
    wrapped, module = nn.ModuleDict({"module": mlp()}), mlp()
    optimizer, other = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (wrapped, module))
    train(wrapped.module, optimizer, 1)
    saved = wp.torch.capture(wrapped, optimizer)
    wp.torch.restore(saved, module, other, rename={"module": ""})
    assert_same(wp.torch.capture(module, other), wp.torch.capture(wrapped.module, optimizer))
    with refused("no state of a PyTorch SGD"):
        wp.torch.restore(wp.edit(saved, exclude="optimizer/*"), wrapped, optimizer)
    with refused("trains none"):
        wp.torch.restore(saved, wrapped, other)
    assert "outside_the_module.optimizer_1" in wp.torch.capture(module[0], other)

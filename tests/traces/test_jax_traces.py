"""Traces of Flax models and JAX functions, beside those of PyTorch."""

from functools import partial

import numpy as np
import pytest

import weightpack as wp

jax = pytest.importorskip("jax")
nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
torch = pytest.importorskip("torch")

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
RENAME = {"0": "first", "1": "norm", "4": "last"}


class Linen(nn.Module):
    """It is written for training alone."""

    activation: object = nn.tanh

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, name="norm")(nn.Dense(4, name="first")(x))
        return nn.Dense(4, name="last")(nn.Dropout(0.5)(self.activation(x), False))


class Nnx(nnx.Module):
    def __init__(self, activation=nn.tanh):
        rngs, self.activation = nnx.Rngs(0), activation
        self.first, self.last = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.calls = nnx.Variable(jax.numpy.zeros((), int))

    def __call__(self, x):
        return self.predict(x)

    def predict(self, x):
        self.calls[...] += 1
        return self.last(self.dropout(self.activation(self.norm(self.first(x)))))


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    t = torch.nn
    module = t.Sequential(t.Linear(4, 4), t.BatchNorm1d(4), t.Tanh(), t.Dropout(), t.Linear(4, 4))
    module(torch.randn(8, 4))
    return module


def port(original, form, activation):
    source = wp.torch.capture(original)
    if form.startswith("nnx"):
        model = wp.jax.restore(source, Nnx(activation), rename=RENAME, strict=False)[0]
        return {"nnx": model, "nnx method": model.predict, "nnx closure": lambda x: model(x)}[form]
    model = Linen(activation)
    variables = wp.jax.restore(source, model.init(jax.random.key(0), X), rename=RENAME)[0]
    function = partial(model.apply, variables)
    return {"bound": model.bind(variables), "apply": function, "jit": jax.jit(function)}[form]


def layers(trace):
    return [row.b for row in wp.diff_traces(trace, trace).layers]


@pytest.mark.parametrize("form", ["nnx", "nnx method", "nnx closure", "bound", "apply", "jit"])
def test_a_port_agrees_and_a_wrong_one_parts_at_its_fault(original, form):
    theirs = wp.torch.trace(original, X)
    right = wp.jax.trace(port(original, form, nn.tanh), X)
    assert wp.diff_traces(theirs, right).equal
    assert layers(right) == ["first", "norm", "last"]
    wrong = wp.diff_traces(theirs, wp.jax.trace(port(original, form, nn.relu), X))
    assert not wrong.equal
    assert "last" in str(wrong.first)


def test_the_model_and_flax_are_left_as_they_were():
    model, call = Nnx(), nnx.Linear.__call__
    before = wp.jax.capture(model)
    for each in (model, model.predict, lambda x: model(x)):
        wp.jax.trace(each, {"x": X})
    with pytest.raises(wp.UsageError, match="can't be run on the example"):
        wp.jax.trace(model, X[:, :3])
    assert wp.diff(before, wp.jax.capture(model)).equal
    assert not model.dropout.deterministic
    assert nnx.Linear.__call__ is call


def test_a_function_without_layers_is_compared_by_its_outputs():
    linear = torch.nn.Linear(4, 2)
    w, b = (each.detach().numpy() for each in linear.parameters())
    theirs = wp.torch.trace(linear, X)
    assert wp.diff_traces(theirs, wp.jax.trace(lambda x: x @ w.T + b, X)).equal
    assert not wp.diff_traces(theirs, wp.jax.trace(lambda x: x @ w.T, X)).equal


def test_a_function_may_call_several_modules():
    a, b = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    assert layers(wp.jax.trace(lambda x: a(b(a(x))), X)) == ["Linear", "Linear_1", "Linear"]


def test_recurrent_and_attention_layers_are_one_step_each():
    class Sequences(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(nn.GRUCell(4), name="rnn")(x)
            x = nn.remat(nn.Dense)(4)(nn.MultiHeadAttention(2, name="attention")(x))
            return nn.Dense(4, name="last")(x)

    x, rngs = X[None], nnx.Rngs(0)
    bound = Sequences().bind(Sequences().init(jax.random.key(0), x))
    assert layers(wp.jax.trace(bound, x)) == ["rnn", "attention", "last"]
    model = nnx.Sequential(
        nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs)), nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
    )
    assert layers(wp.jax.trace(model, x)) == ["layers/0", "layers/1"]


@pytest.mark.parametrize("model", [Linen(), {"w": X}])
def test_what_cannot_be_called_is_refused(model):
    with pytest.raises(wp.UsageError, match=r"model\.bind\(variables\)"):
        wp.jax.trace(model, X)

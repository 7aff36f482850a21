"""Running a model on an example shows the order of its layers, and leaves no mark."""

import numpy as np
import pytest

import weightpack as wp
from weightpack._tracked.describing import describe

X = np.random.default_rng(0).normal(size=(2, 3, 4))


def layers_in_order(ranks):
    names = sorted(ranks, key=ranks.get)
    return list(dict.fromkeys(name.replace(".", "/").split("/")[0] for name in names))


def test_torch():
    torch = pytest.importorskip("torch")
    from weightpack.torch._target import describe

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = torch.nn.ModuleList([torch.nn.Linear(4, 4)])
            self.last = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.BatchNorm1d(3))
            self.attention = torch.nn.MultiheadAttention(4, 2)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.last(self.attention(x, x, x + torch.rand(4))[0])

    net = Net()
    net.attention.eval()
    before, seed, target = wp.torch.capture(net), torch.get_rng_state(), describe(net, None)
    ranks = target.run_order({"x": X}).ranks
    assert layers_in_order(ranks) == ["calls", "attention", "last"]
    assert ranks["attention.out_proj.weight"] == ranks["attention.in_proj_weight"]
    assert target.places["last.1.weight"] == ("last", 1)
    assert target.places["unused.0.bias"] == ("unused", "0")
    with pytest.raises(wp.WeightpackError, match="can't be run on the example"):
        target.run_order(X[..., :3])
    assert wp.diff(before, wp.torch.capture(net)).equal
    assert torch.equal(seed, torch.get_rng_state())
    assert (net.training, net.attention.training) == (True, False)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in net.modules())


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras(package):
    keras = pytest.importorskip(package)
    layers = keras.layers

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.unused = layers.Dense(2, name="unused")
            self.unused.build((2, 2))
            inner = [layers.Dropout(0.5), layers.BatchNormalization(name="norm")]
            self.last = keras.Sequential(inner, name="last")
            self.rnn = layers.LSTM(4, stateful=True, name="rnn")

        def call(self, x):
            return self.last(self.rnn(x), training=True)

    net = Net()
    net(X.astype("float32"))
    variables = [*net.variables, *net.rnn.states]
    before, target = [each.numpy() for each in variables], describe(net, None)
    assert layers_in_order(target.run_order(X).ranks) == ["rnn", "last"]
    assert target.places["last/norm/gamma"] == ("last", 0)
    with pytest.raises(wp.WeightpackError, match="can't be run on the example"):
        target.run_order(X[..., :3])
    assert all(map(np.array_equal, before, (each.numpy() for each in variables)))
    assert "call" not in vars(net.rnn)


def test_module():
    tf = pytest.importorskip("tensorflow")

    class Scale(tf.Module):
        def __init__(self):
            self.w = tf.Variable(2.0)

        @tf.function
        def __call__(self, x):
            return x * self.w

    class Net(tf.Module):
        def __init__(self):
            self.a, self.b = Scale(), Scale()

        def __call__(self, x):
            return self.a(self.b(x))

    assert layers_in_order(describe(Net(), None).run_order(X).ranks) == ["b", "a"]
    assert Net()(1.0) == 4
    with pytest.raises(wp.WeightpackError, match="Pass the model itself"):
        describe([Scale().w], None).run_order(X)

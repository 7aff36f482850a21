"""Restores into JAX that run the model on an example."""

import numpy as np
import pytest

import weightpack as wp

jax = pytest.importorskip("jax")
nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")
keras = pytest.importorskip("keras", minversion="3")
TrainState = pytest.importorskip("flax.training.train_state").TrainState

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
FORMS = ["nnx", "variables", "abstract", "params", "train state"]


class Linen(nn.Module):
    """Its layers have one shape, and run in neither the order of their names nor its reverse."""

    activation: object

    @nn.compact
    def __call__(self, x):
        x = self.activation(nn.Dense(4, name="stem")(x))
        return nn.Dense(4, name="top")(nn.tanh(nn.Dense(4, name="body")(x)))


class Nnx(nnx.Module):
    def __init__(self, activation):
        rngs, self.activation = nnx.Rngs(0), activation
        self.top, self.body, self.stem = (nnx.Linear(4, 4, rngs=rngs) for _ in range(3))

    def __call__(self, x):
        return self.top(nn.tanh(self.body(self.activation(self.stem(x)))))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, each) for each in ("relu", "tanh", None)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.save(path := tmp_path_factory.mktemp("original") / "model.keras")
    return path, keras.ops.convert_to_numpy(model(X))


def port(form, activation):
    """The target, its `apply=`, and how to run what a restore returns."""
    if form == "nnx":
        return Nnx(activation), None, lambda module: module(X)
    model, key = Linen(activation), jax.random.key(0)
    variables = jax.eval_shape(model.init, key, X) if form == "abstract" else model.init(key, X)

    def apply(params, x):
        return model.apply({"params": params}, x)

    if form == "train state":
        adam = optax.adam(0.1)
        state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=adam)
        return state, None, lambda state: apply(state.params, X)
    if form == "params":
        return variables["params"], apply, lambda params: apply(params, X)
    return variables, model.apply, lambda variables: model.apply(variables, X)


def restore(path, target, **options):
    return wp.jax.restore(path, target, match="infer", example=X, reset_optimizer=True, **options)


@pytest.mark.parametrize("form", FORMS)
def test_the_example_shows_the_order_of_layers(original, form):
    (path, expected), (target, apply, run) = original, port(form, nn.relu)
    restored, _, _ = restore(path, target, apply=apply)
    np.testing.assert_allclose(run(restored), expected, atol=1e-5)


def test_a_tree_that_cannot_be_run_names_the_way_out():
    params = {"w": np.ones(2)}
    with pytest.raises(wp.UsageError, match=r"apply=model\.apply"):
        wp.jax.restore(params, params, example=X)

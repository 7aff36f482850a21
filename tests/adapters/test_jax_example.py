"""Restores into JAX that run the model on an example."""

from functools import partial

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
    keras.backend.clear_session()  # so that its layers are `dense`, `dense_1` and `dense_2`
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


@pytest.mark.parametrize("form", FORMS)
def test_a_right_port_is_checked(original, form):
    target, apply, _ = port(form, nn.relu)
    assert restore(original[0], target, apply=apply)[2].checked < 1e-5


@pytest.mark.parametrize("form", ["nnx", "variables"])
def test_a_wrong_port_is_refused_at_its_layer(original, form):
    target, apply, run = port(form, nn.gelu)
    before = run(target)
    with pytest.raises(wp.RestoreError, match="first at '(stem|body)'"):
        restore(original[0], target, apply=apply)
    np.testing.assert_array_equal(run(target), before)
    assert restore(original[0], target, apply=apply, check=False)[2].checked is None


@pytest.mark.parametrize("hidden", ["all layers", "the last"])
def test_layers_that_show_no_values_are_checked_by_the_outputs(original, hidden):
    def layer(params, name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    class Rematerialized(nn.Module):
        activation: object

        @nn.compact
        def __call__(self, x):
            x = nn.Dense(4, name="body")(nn.relu(nn.Dense(4, name="stem")(x)))
            return nn.remat(nn.Dense)(4, name="top")(self.activation(x))

    def apply(activation, params, x):
        if hidden == "the last":
            return Rematerialized(activation).apply({"params": params}, x)
        x = layer(params, "body", nn.relu(layer(params, "stem", x)))
        return layer(params, "top", activation(x))

    path, params = original[0], port("params", nn.relu)[0]
    rename = {"dense": "stem", "dense_1": "body", "dense_2": "top"}
    assert restore(path, params, rename=rename, apply=partial(apply, nn.tanh))[2].checked < 1e-5
    with pytest.raises(wp.RestoreError, match="differs"):
        restore(path, params, rename=rename, apply=partial(apply, nn.relu))

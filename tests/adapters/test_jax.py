"""wp.jax, against Flax and optax themselves."""

from functools import partial

import numpy as np
import pytest
from helpers import RUN, keras_of, python, random, refused, warns

import weightpack as wp

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
flax = pytest.importorskip("flax")
nn, jnp = flax.linen, jax.numpy

close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
FLAT, STEPS, IMAGE = random(2, 4), random(2, 3, 4), random(2, 5, 5, 4)


@pytest.fixture
def nnx():
    """It uses private parts of JAX, so it may fail to import beside a newer one."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def filled(tree, seed=0):
    """Positive, since some leaves are variances."""
    leaves, structure = jax.tree.flatten(tree)
    values = (abs(random(*x.shape, seed=100 * seed + n)) / 3 + 0.05 for n, x in enumerate(leaves))
    return structure.unflatten(
        [jnp.asarray(v, x.dtype) for v, x in zip(values, leaves, strict=True)]
    )


def variables(module, x, seed=0):
    return filled(jax.eval_shape(module.init, jax.random.key(0), x), seed)


def assert_equal_trees(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), found, expected)


def around(make, name="layer"):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return make(name=name)(x)

    return Net()


def unrolled(cell):
    return lambda name: nn.RNN(cell(4, name=name))


attention = partial(nn.MultiHeadDotProductAttention, 2)
batch_norm = partial(nn.BatchNorm, use_running_average=True, epsilon=1e-3)
upsampling = partial(nn.ConvTranspose, 3, (2, 3), padding="VALID")

# Flax's layer, its input, and the class and arguments in Keras and in PyTorch.
LAYERS = {
    "dense": (partial(nn.Dense, 4), FLAT, ("Dense", 4), ("Linear", 4, 4)),
    "conv": (
        partial(nn.Conv, 4, (2, 2), padding="VALID"),
        IMAGE,
        ("Conv2D", 4, 2),
        ("Conv2d", 4, 4, 2),
    ),
    "grouped": (
        partial(nn.Conv, 4, (2, 2), padding="VALID", feature_group_count=2),
        IMAGE,
        ("Conv2D", 4, 2, {"groups": 2}),
        ("Conv2d", 4, 4, 2, {"groups": 2}),
    ),
    "depthwise": (
        partial(nn.Conv, 8, (2, 2), padding="VALID", feature_group_count=4),
        IMAGE,
        ("DepthwiseConv2D", 2, {"depth_multiplier": 2}),
        ("Conv2d", 4, 8, 2, {"groups": 4}),
    ),
    **{
        name: (make, IMAGE, ("Conv2DTranspose", 3, (2, 3)), ("ConvTranspose2d", 4, 3, (2, 3)))
        for name, make in {
            "transposed": upsampling,
            "transposed_kernel": partial(upsampling, transpose_kernel=True),
        }.items()
    },
    "batch_norm": (batch_norm, FLAT, ("BatchNormalization",), ("BatchNorm1d", 4, 1e-3)),
    "rms_norm": (nn.RMSNorm, FLAT, ("RMSNormalization",), ("RMSNorm", 4, 1e-6)),
    "embedding": (
        partial(nn.Embed, 4, 4),
        np.array([[0, 3]]),
        ("Embedding", 4, 4),
        ("Embedding", 4, 4),
    ),
    "prelu": (nn.PReLU, FLAT, ("PReLU", {"shared_axes": [1]}), ("PReLU",)),
    "general": (
        partial(nn.DenseGeneral, (2, 2)),
        FLAT,
        ("EinsumDense", "ab,bcd->acd", (2, 2), {"bias_axes": "cd"}),
        ("Linear", 4, 4),
    ),
    "attention": (
        attention,
        STEPS,
        ("MultiHeadAttention", 2, 2),
        ("MultiheadAttention", 4, 2, {"batch_first": True}),
    ),
    **{
        name: (
            unrolled(cell),
            STEPS,
            (in_keras, 4, {"return_sequences": True}),
            (name.upper(), 4, 4, {"batch_first": True}),
        )
        for name, cell, in_keras in [
            ("lstm", nn.OptimizedLSTMCell, "LSTM"),
            ("gru", nn.GRUCell, "GRU"),
            ("rnn", nn.SimpleCell, "SimpleRNN"),
        ]
    },
}


def built(namespace, name, /, *arguments, **options):
    if arguments and isinstance(arguments[-1], dict):
        *arguments, more = arguments
        options |= more
    return getattr(namespace, name)(*arguments, **options)


def in_torch(row, x):
    torch = pytest.importorskip("torch")
    layer = built(torch.nn, *LAYERS[row][3]).eval()

    def run():
        given = torch.tensor(np.moveaxis(x, -1, 1) if x is IMAGE else x)
        y = layer(*[given] * (3 if row == "attention" else 1))
        y = (y[0] if isinstance(y, tuple) else y).detach().numpy()
        return np.moveaxis(y, 1, -1) if x is IMAGE else y

    return wp.torch, torch.nn.ModuleDict({"layer": layer}), run


def in_keras(row, x):
    keras = keras_of(3)
    layer, given = built(keras.layers, *LAYERS[row][2], name="layer"), keras.Input(x.shape[1:])
    model = keras.Model(given, layer(*[given] * (2 if row == "attention" else 1)))
    return wp.tf, model, lambda: model(x).numpy()


@pytest.mark.parametrize("other", [in_torch, in_keras])
@pytest.mark.parametrize("row", LAYERS)
def test_a_layer_gives_the_same_outputs_there_and_back(row, other):
    make, x, *_ = LAYERS[row]
    net = around(make)
    first = variables(net, x)
    expected = net.apply(first, x)
    adapter, model, run = other(row, x)
    adapter.restore(wp.jax.capture(first), model)
    close(run().reshape(expected.shape), expected)
    back, state, report = wp.jax.restore(adapter.capture(model), variables(net, x, seed=1))
    close(net.apply(back, x), expected)
    assert state is None and set(report.unused) <= {"layer.num_batches_tracked"}


@pytest.mark.parametrize("row", ["lstm", "gru", "rnn"])
def test_both_biases_of_a_recurrent_layer_count(row):
    adapter, model, run = in_torch(row, STEPS)
    net = around(LAYERS[row][0])
    params, _, _ = wp.jax.restore(adapter.capture(model), variables(net, STEPS))
    close(net.apply(params, STEPS), run())


@pytest.mark.parametrize("cell", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"])
def test_nnx_cells(nnx, cell):
    row = {"GRUCell": "gru", "SimpleCell": "rnn"}.get(cell, "lstm")

    def make(seed):
        return nnx.Dict(layer=nnx.RNN(getattr(nnx, cell)(4, 4, rngs=nnx.Rngs(seed))))

    first, (adapter, model, run) = make(0), in_torch(row, STEPS)
    if row == "gru":
        with refused("nnx.GRUCell has none"):
            wp.jax.restore(adapter.capture(model), first)
    nnx.update(first, filled(nnx.state(first, nnx.Param)))
    adapter.restore(wp.jax.capture(first), model)
    close(run(), first["layer"](STEPS))
    close(wp.jax.restore(adapter.capture(model), make(1))[0]["layer"](STEPS), run())


def test_a_gru_that_resets_first_is_refused():
    keras = keras_of(3)
    model = keras.Sequential(
        [keras.Input((3, 4)), keras.layers.GRU(4, reset_after=False, name="layer")]
    )
    with refused("reset_after=False"):
        wp.jax.restore(wp.tf.capture(model), variables(around(LAYERS["gru"][0]), STEPS))


def test_a_kernel_whose_class_nothing_tells_is_not_guessed(torch, nnx):
    model = torch.nn.ModuleDict({"layer": torch.nn.ConvTranspose2d(4, 4, 2)})
    net = around(partial(nn.ConvTranspose, 4, (2, 2), padding="VALID"))
    params, source = variables(net, IMAGE), model.state_dict()
    expected = model["layer"](torch.tensor(IMAGE).movedim(-1, 1)).movedim(1, -1).detach()
    with refused("Conv or of a ConvTranspose"):
        wp.jax.restore(source, params)
    turn = {"params/layer/kernel": lambda kernel: kernel.transpose(2, 3, 0, 1)[::-1, ::-1]}
    close(net.apply(wp.jax.restore(source, params, transforms=turn)[0], IMAGE), expected)
    with warns("transpose_kernel"):
        close(net.apply(wp.jax.restore(wp.torch.capture(model), params)[0], IMAGE), expected)
    module = nnx.Dict(layer=nnx.ConvTranspose(4, 4, (2, 2), padding="VALID", rngs=nnx.Rngs(0)))
    close(wp.jax.restore(source, module)[0]["layer"](IMAGE), expected)


def test_a_modules_own_matrix_is_not_turned_on_a_guess(torch):
    model = torch.nn.ParameterDict({"w": torch.tensor(random(3, 3))})
    with refused("give a transform"):
        wp.jax.restore(wp.torch.capture(model), {"w": jnp.zeros((3, 3))})


@pytest.mark.parametrize("rename", [{"old": "layer"}, {"old": "params/layer"}])
def test_a_rename_may_leave_out_the_collection(rename):
    first = variables(around(batch_norm, "old"), FLAT)
    fresh = variables(around(batch_norm), FLAT, seed=1)
    found, _, _ = wp.jax.restore(wp.jax.capture(first), fresh, rename=rename)
    assert_equal_trees(jax.tree.leaves(found), jax.tree.leaves(first))


def test_every_kind_of_leaf_and_node_comes_back(path):
    def make(seed):
        kernel = jnp.asarray(random(2, 3, seed=seed), jnp.bfloat16)
        return {
            "frozen": flax.core.freeze({"kernel": nn.Partitioned(kernel, ("a", None))}),
            "listed": [(random(2, seed=seed), None), np.int16(seed), seed, jnp.tanh],
            "key": jax.random.key(seed, impl="rbg"),
        }

    wp.save(path, wp.jax.capture(make(1)))
    assert sorted(wp.load(path)) == ["frozen/kernel", "key", "listed/0/0", "listed/1", "listed/2"]
    found, expected = wp.jax.restore(path, make(2))[0], make(1)
    assert found.pop("key") == expected.pop("key")
    assert_equal_trees(found, expected)
    assert jax.tree.map(type, found) == jax.tree.map(type, expected)
    assert not found["frozen"]["kernel"].value.committed


def test_shapes_alone_will_do_as_the_target():
    tx, params = optax.adam(0.1), toy()
    trained = train(tx, params, tx.init(params))
    found = wp.jax.restore(wp.jax.capture(*trained), *jax.eval_shape(lambda: trained))
    assert_equal_trees(found[:2], trained)


def test_nnx_training_goes_on_with_the_same_dropout(nnx, tmp_path):
    class Dropped(nnx.Module):
        def __init__(self, seed):
            rngs = nnx.Rngs(seed)
            self.fc, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(self.fc(x)))

    def make(seed):
        model = Dropped(seed)
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m(STEPS) ** 3).sum())(model))
        return model(STEPS)

    first, fresh, path = make(0), make(1), tmp_path / "a.npz"
    step(*first)
    wp.save(path, wp.jax.capture(*first))
    model, optimizer, _ = wp.jax.restore(path, *fresh)
    assert optimizer.step[...] == 1 and fresh[1].step[...] == 0
    for state in (nnx.state(fresh[0]), nnx.to_pure_dict(nnx.state(fresh[0]))):
        found = wp.jax.restore(path, state)[0]
        assert jax.tree.structure(found) == jax.tree.structure(state)
        np.testing.assert_array_equal(found["norm"]["mean"][...], first[0].norm.mean[...])
    np.testing.assert_array_equal(step(model, optimizer), step(*first))


def toy(seed=0):
    return filled({name: {"kernel": random(3, 3), "bias": random(3)} for name in "ab"}, seed)


def train(tx, params, state, steps=3):
    for _ in range(steps):
        updates, state = tx.update(jax.tree.map(lambda p: jnp.sin(3 * p), params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def rate(step):
    return 0.1 / (1 + step)


CHAINS = {
    "schedule": lambda: optax.chain(optax.clip(0.5), optax.adamw(rate)),
    "plain schedule": lambda: optax.sgd(rate),
    "two traces": lambda: optax.chain(optax.trace(0.5), optax.sgd(0.1, 0.9)),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(rate),
    "accumulated": lambda: optax.MultiSteps(optax.adam(rate), 2),
    "finite": lambda: optax.apply_if_finite(optax.adam(0.1), 2),
    "partition": lambda: optax.multi_transform(
        {"a": optax.adam(rate), "b": optax.sgd(rate, 0.9)}, {"a": "a", "b": "b"}
    ),
    "two rates": lambda: optax.multi_transform(
        {"a": optax.adam(0.1), "b": optax.adam(rate)}, {"a": "a", "b": "b"}
    ),
    "frozen": lambda: optax.multi_transform(
        {"a": optax.adam(0.1), "b": optax.set_to_zero()}, {"a": "a", "b": "b"}
    ),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_comes_back_bit_for_bit(chain, tmp_path):
    tx = CHAINS[chain]()
    trained = train(tx, toy(), tx.init(toy()))
    wp.save(tmp_path / "a.npz", wp.jax.capture(*trained))
    assert_equal_trees(wp.jax.restore(tmp_path / "a.npz", toy(1), tx.init(toy(1)))[:2], trained)


@pytest.mark.parametrize("chain", ["schedule", "injected", "finite", "two rates"])
def test_pytorchs_adam_and_its_schedule_go_on_in_optax_and_back(torch, chain):
    def step(index):
        for name, group in zip("ab", optimizer.param_groups, strict=True):
            is_constant = chain == "finite" or (chain, name) == ("two rates", "a")
            group["lr"] = 0.1 if is_constant else rate(index)
        for p in model.parameters():
            p.grad = (3 * p.detach()).sin().clip(*(-0.5, 0.5) if chain == "schedule" else (-1, 1))
        optimizer.step()

    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in "ab"})
    groups = [{"params": layer.parameters()} for layer in model.values()]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4 * (chain == "schedule"))
    tx = CHAINS[chain]()
    wp.torch.restore(wp.jax.capture(toy(2)), model)
    for index in range(3):
        step(index)
    params, state, _ = wp.jax.restore(wp.torch.capture(model, optimizer), toy(), tx.init(toy()))
    params, state = train(tx, params, state)
    for index in range(3, 6):
        step(index)
    close(params["b"]["kernel"], model["b"].weight.detach().T)
    wp.torch.restore(
        wp.jax.capture(params, state), model, optimizer, hyperparameters=chain == "finite"
    )
    step(6)
    close(train(tx, params, state, 1)[0]["b"]["kernel"], model["b"].weight.detach().T)


def test_a_tf1_run_gives_its_slots_and_its_step():
    saved = wp.load(RUN)
    weights = {n: np.zeros_like(v) for n, v in saved.items() if n.endswith(("kernel", "bias"))}
    tree = {"params": wp.names.unflatten(weights)}
    _, (adam, schedule), _ = wp.jax.restore(RUN, tree, optax.adam(rate).init(tree["params"]))
    assert adam.count == schedule.count == 20
    np.testing.assert_array_equal(adam.nu["net"]["fc1"]["kernel"], saved["net/fc1/kernel/Adam_1"])


def test_injected_hyperparameters_are_assigned():
    make = optax.inject_hyperparams(optax.adam)
    tx = make(0.03, b1=0.8)
    trained, fresh = train(tx, toy(), tx.init(toy())), (toy(), make(0.1).init(toy()))
    source = wp.jax.capture(*trained)
    kept = wp.jax.restore(source, *fresh, hyperparameters=False)[1]
    assert kept.hyperparams == fresh[1].hyperparams
    assert_equal_trees(wp.jax.restore(source, *fresh)[:2], trained)
    with warns("inject_hyperparams"):
        wp.jax.restore(source, toy(), optax.adam(0.1).init(toy()), hyperparameters=True)


def test_a_reset_needs_first_values_that_are_known():
    tx, source = optax.adagrad(0.1, 0.5), wp.jax.capture(toy())
    new = tx.init(toy())
    assert_equal_trees(wp.jax.restore(source, toy(), new, reset_optimizer=True)[1], new)
    with refused("tx.init"):
        wp.jax.restore(source, *train(tx, toy(), new), reset_optimizer=True)


def test_extras_and_a_grown_table():
    generator, later = np.random.default_rng(0), np.random.default_rng(1)
    source = wp.jax.capture({"embedding": jnp.ones((2, 3))}, extra={"data": generator})
    grown = {"embedding": jnp.zeros((3, 3))}
    params, _, _ = wp.jax.restore(source, grown, resize="embedding", extra={"data": later})
    assert params["embedding"][:, 0].tolist() == [1, 1, 0]
    assert later.random() == generator.random()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda: (nn.Dense(3),), "what its `init` returns"),
        (lambda: (toy(), optax.adam(0.1)), r"tx.init\(params\)"),
        (lambda: (toy(), toy()), "Expected an optax state"),
        (lambda: (toy(), optax.adam(0.1).init({"c": FLAT})), "not one of the parameters"),
        (lambda: (jax.eval_shape(toy),), "no values"),
        (lambda: ({"a/b": FLAT, "a": {"b": FLAT}},), "both have the path"),
    ],
)
def test_a_mistaken_argument_is_explained(arguments, message):
    with refused(message):
        wp.jax.capture(*arguments())


def test_sharding_is_kept_with_no_other_framework_loaded():
    script = """if True:
        import sys, jax, numpy as np, weightpack as wp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        rows = NamedSharding(Mesh(np.array(jax.devices()), ["x"]), PartitionSpec("x"))
        values = np.arange(8, dtype="float32").reshape(4, 2)
        source = wp.jax.capture({"kernel": jax.device_put(values, rows)})
        abstract = jax.ShapeDtypeStruct((4, 2), "f4", sharding=rows)
        for leaf in jax.device_put(0 * values, rows), abstract:
            found = wp.jax.restore(source, {"kernel": leaf})[0]["kernel"]
            assert found.sharding == rows and len(found.devices()) == 2 and (found == values).all()
        assert not {"flax", "optax", "tensorflow", "torch"} & set(sys.modules)
    """
    python("-c", script, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})


def test_a_train_state_with_a_stateless_optimizer(tmp_path):
    from flax.training.train_state import TrainState

    net = nn.Dense(3)
    saved, fresh = (
        TrainState.create(
            apply_fn=net.apply, params=variables(net, FLAT, seed)["params"], tx=optax.sgd(0.1)
        )
        for seed in (0, 1)
    )
    wp.save(tmp_path / "weights.npz", wp.jax.capture({"params": saved.params}))
    wp.save(tmp_path / "state.npz", wp.jax.capture(saved.replace(step=7)))
    for name, step in (("weights.npz", 0), ("state.npz", 7)):
        restored = wp.jax.restore(tmp_path / name, fresh)[0]
        assert_equal_trees(restored.params, saved.params)
        assert restored.step == step

"""Each kind of layer gives equal outputs after a trip between frameworks, or is refused."""

import numpy as np
import pytest
from helpers import keras_of, random, refused

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn


class Attention(nn.MultiheadAttention):
    def __init__(self, heads=2, **options):
        super().__init__(4, heads, batch_first=True, **options)

    def forward(self, x):
        memory = x[..., : self.kdim]
        return super().forward(x, memory, memory)[0]


class FourLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        heads = (
            projection(x).unflatten(-1, (2, 2)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Separable(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv1d(4, 8, 2, groups=4, bias=False)
        self.pointwise = nn.Conv1d(8, 8, 1)

    def forward(self, x):
        return self.pointwise(self.depthwise(x.mT)).mT


def attend(k, x, width=4):
    memory = x if width == 4 else k.Cropping1D((0, 1))(k.Permute((2, 1))(x))
    memory = x if width == 4 else k.Permute((2, 1))(memory)
    return k.MultiHeadAttention(2, 2, name="it")(x, memory)


def einsum(equation, shape, bias):
    return lambda k, x: k.EinsumDense(equation, shape, bias_axes=bias, name="it")(x)


def stack(k, x):
    return k.RNN([k.GRUCell(4), k.GRUCell(4)], return_sequences=True, name="it")(x)


def both_ways(k, x, name="it"):
    return k.Bidirectional(k.LSTM(2, return_sequences=True), name=name)(x)


# How to apply the Keras layer to inputs of shape (4, 4), and the PyTorch layer.
LAYERS = {
    "attention": (attend, Attention),
    "attention_apart": (lambda k, x: attend(k, x, 3), lambda: Attention(kdim=3, vdim=3)),
    "four_linears": (attend, FourLinears),
    "einsum": (einsum("abc,cde->abde", (4, 2, 2), "de"), lambda: nn.Linear(4, 4)),
    "separable": (
        lambda k, x: k.SeparableConv1D(8, 2, depth_multiplier=2, name="it")(x),
        Separable,
    ),
    "prelu": (lambda k, x: k.PReLU(shared_axes=[1], name="it")(x), lambda: nn.PReLU(4)),
    "stack": (stack, lambda: nn.GRU(4, 4, 2, batch_first=True)),
    "bidirectional": (both_ways, lambda: nn.LSTM(4, 2, bidirectional=True, batch_first=True)),
}
X = random(2, 4, 4) - 0.5


def model_of(keras, apply):
    inputs = keras.Input((4, 4))
    model = keras.Model(inputs, apply(keras.layers, inputs))
    model.set_weights([random(*w.shape, seed=n) / 2 for n, w in enumerate(model.weights)])
    return model


def named(layer):
    with torch.no_grad():
        for number, parameter in enumerate(layer.parameters()):
            parameter.copy_(torch.tensor(random(*parameter.shape, seed=50 + number) / 2))
    return nn.ModuleDict({"it": layer})


def output(layer, x=X):
    x = torch.tensor(x)
    found = layer(x.mT).mT if isinstance(layer, nn.PReLU) else layer(x)
    return found[0] if isinstance(found, tuple) else found


def assert_agree(model, layer):
    expected = np.asarray(model(X))
    np.testing.assert_allclose(output(layer).detach().reshape(expected.shape), expected, atol=2e-5)


def saved(model, folder, form):
    if form == "capture":
        return wp.tf.capture(model)
    model.save(str(folder / f"model.{form}"))
    return folder / f"model.{form}"


@pytest.mark.parametrize("kind", LAYERS)
def test_a_trip_in_each_direction(tmp_path, keras, kind):
    apply, make = LAYERS[kind]
    model = model_of(keras, apply)
    for form in ("capture", "keras", "h5"):
        module = named(make())
        assert wp.torch.restore(saved(model, tmp_path, form), module).unused == []
        assert_agree(model, module.it)
    for take in (wp.torch.capture, nn.Module.state_dict):
        module, model = named(make()), model_of(keras, apply)
        assert wp.tf.restore(take(module), model).unused == []
        assert_agree(model, module.it)


@pytest.mark.parametrize("kind", ["attention", "separable", "einsum", "stack", "bidirectional"])
def test_from_a_tensorflow_checkpoint(tmp_path, kind):
    import tensorflow as tf

    model, module = model_of(keras_of(2), LAYERS[kind][0]), named(LAYERS[kind][1]())
    path = tf.train.Checkpoint(it=model.get_layer("it")).write(str(tmp_path / "saved"))
    wp.torch.restore(path, module)
    assert_agree(model, module.it)


def test_fused_and_separate_projections_within_pytorch():
    fused, apart = named(Attention()), nn.ModuleDict({"it": FourLinears()})
    wp.torch.restore(wp.torch.capture(fused), apart)
    again = nn.ModuleDict({"it": Attention()})
    wp.torch.restore(wp.torch.capture(apart), again)
    for module in (apart, again):
        torch.testing.assert_close(output(module.it), output(fused.it))


def test_slots_follow_into_a_fused_tensor_and_out_of_it():
    import tensorflow as tf

    keras = keras_of(3)
    model, adam = model_of(keras, attend), keras.optimizers.Adam(0.01, epsilon=1e-3)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(X) ** 2)
    adam.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    module, native = named(Attention()), named(Attention())
    wp.torch.restore(wp.tf.capture(model_of(keras, attend)), native)
    (output(native.it) ** 2).sum().backward()
    theirs = torch.optim.Adam(module.parameters(), 0.01, eps=1e-3)
    wp.torch.restore(wp.tf.capture(model, adam), module, theirs, hyperparameters=False)
    for ours, twin in zip(module.parameters(), native.parameters(), strict=True):
        torch.testing.assert_close(theirs.state[ours]["exp_avg"], twin.grad / 10, atol=1e-4, rtol=0)
    back = keras.optimizers.Adam(0.01, epsilon=1e-3)
    wp.tf.restore(
        wp.torch.capture(module, theirs), model_of(keras, attend), back, hyperparameters=False
    )
    for found, expected in zip(back.variables, adam.variables, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_an_einsum_with_its_outputs_first(tmp_path, keras):
    model, module = model_of(keras, einsum("abc,dc->abd", (4, 4), "d")), named(nn.Linear(4, 4))
    wp.tf.restore(wp.torch.capture(module), model)
    assert_agree(model, module.it)
    plain = model_of(keras, lambda k, x: k.Dense(4, name="it")(x))
    wp.tf.restore(saved(model, tmp_path, "h5"), plain)
    assert_agree(plain, module.it)
    model.save_weights(str(tmp_path / "no_equation.weights.h5"))
    wp.tf.restore(tmp_path / "no_equation.weights.h5", model)
    assert_agree(model, module.it)


def test_rms_norm(tmp_path):
    model = model_of(keras_of(3), lambda k, x: k.RMSNormalization(epsilon=1e-3, name="it")(x))
    module = named(nn.RMSNorm(4, 1e-3))
    wp.torch.restore(saved(model, tmp_path, "keras"), module)
    assert_agree(model, module.it)
    module = named(nn.RMSNorm(4, 1e-3))
    wp.tf.restore(wp.torch.capture(module), model)
    assert_agree(model, module.it)
    with refused("RMS norm"):
        wp.torch.restore(wp.tf.capture(model), named(nn.LayerNorm(4, 1e-3, bias=False)))


def test_two_keras_layers_are_one_stack(keras):
    model = model_of(keras, lambda k, x: both_ways(k, both_ways(k, x, "a"), "b"))
    module = named(nn.LSTM(4, 2, 2, bidirectional=True, batch_first=True))
    wp.torch.restore(wp.tf.capture(model), module, rename={"a": "it/l0", "b": "it/l1"})
    assert_agree(model, module.it)
    module = named(module.it)
    wp.tf.restore(wp.torch.capture(module), model, rename={"it/l0": "a", "it/l1": "b"})
    assert_agree(model, module.it)


def test_the_halves_of_a_separable_convolution_can_be_renamed(keras):
    model, layer = model_of(keras, LAYERS["separable"][0]), Separable()
    names = {"it/depthwise": "0", "it/pointwise": "1"}
    wp.torch.restore(wp.tf.capture(model), nn.Sequential(*layer.children()), rename=names)
    assert_agree(model, layer)
    module = named(nn.Sequential(*layer.children()))
    wp.tf.restore(wp.torch.capture(module), model)
    assert_agree(model, layer)


@pytest.mark.parametrize(
    ("apply", "make", "why"),
    [
        (attend, lambda: Attention(heads=4), "heads"),
        (einsum("abc,bc->abc", (4, 4), "c"), lambda: nn.Linear(4, 4), "equation"),
        (lambda k, x: k.PReLU(shared_axes=[2], name="it")(x), lambda: nn.PReLU(4), "shared_axes"),
        (lambda k, x: k.LSTM(4, name="it")(x), lambda: nn.LSTM(4, 4, proj_size=2), "projection"),
        (
            lambda k, x: k.GRU(4, use_bias=False, reset_after=False, name="it")(x),
            lambda: nn.GRU(4, 4, bias=False),
            "reset gate",
        ),
        (
            lambda k, x: k.Conv1DTranspose(4, 2, name="it")(x),
            lambda: nn.Conv1d(4, 4, 2),
            "of kind",
        ),
    ],
)
def test_what_computes_something_else_is_refused(tmp_path, keras, apply, make, why):
    model, module = model_of(keras, apply), named(make())
    for form in ("capture", "keras", "h5"):
        with refused(why):
            wp.torch.restore(saved(model, tmp_path, form), module)
    with refused(why):
        wp.tf.restore(wp.torch.capture(module), model)


@pytest.mark.parametrize("form", ["capture", "keras", "h5"])
def test_a_setting_that_differs_is_refused(tmp_path, keras, form):
    def apply(k, x):
        inner = keras.Sequential([k.LayerNormalization(name="it")], name="inner")
        return k.LSTM(2, recurrent_activation="hard_sigmoid", name="lstm")(inner(x))

    source = saved(model_of(keras, apply), tmp_path, form)
    names = {"it": "inner/it"} if form == "h5" and keras.__version__ < "3" else None
    with pytest.raises(wp.RestoreError, match="epsilon was 0.001 and is now 1e-05"):
        wp.torch.restore(source, nn.ModuleDict({"inner": named(nn.LayerNorm(4))}), rename=names)
    with pytest.raises(wp.RestoreError, match="activation was hard_sigmoid.* is now sigmoid"):
        wp.torch.restore(source, nn.ModuleDict({"lstm": nn.LSTM(4, 2)}))


def rnn_module(name):
    return pytest.importorskip(f"{keras_of(2).__name__}.src.layers.rnn.{name}")


def tf1_run(folder, make_cell, both=False):
    """A checkpoint of TensorFlow 1's own cells, and their output."""
    import tensorflow as tf

    legacy_cells = rnn_module("legacy_cells")
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session, v1.variable_scope("it"):
        if both:
            cells = make_cell(legacy_cells), make_cell(legacy_cells)
            y = tf.concat(v1.nn.bidirectional_dynamic_rnn(*cells, X, dtype=tf.float32)[0], -1)
        else:
            y = v1.nn.dynamic_rnn(make_cell(legacy_cells), tf.constant(X), dtype=tf.float32)[0]
        for number, variable in enumerate(v1.global_variables()):
            session.run(variable.assign(random(*variable.shape, seed=number) / 2))
        expected = session.run(y)
        return v1.train.Saver().save(session, str(folder / "model")), lambda _: expected


def cudnn_compatible(cells):
    return cells.LSTMCell(3, forget_bias=0, name="cudnn_compatible_lstm_cell")


@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("make_cell", "kind", "options"),
    [
        (lambda c: c.BasicRNNCell(3), nn.RNN, {}),
        (lambda c: c.LSTMCell(3), nn.LSTM, {"bidirectional": True}),
        (lambda c: c.LSTMCell(3, num_proj=2), nn.LSTM, {"proj_size": 2}),
        (lambda c: c.MultiRNNCell([cudnn_compatible(c) for _ in "ab"]), nn.LSTM, {"num_layers": 2}),
    ],
)
def test_tf1_cells(tmp_path, make_cell, kind, options):
    path, model = tf1_run(tmp_path, make_cell, "bidirectional" in options)
    module = named(kind(4, 3, batch_first=True, **options))
    assert wp.torch.restore(path, module).unused == []
    assert_agree(model, module.it)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_tf1_gru_goes_only_where_the_reset_gate_comes_first(tmp_path, keras):
    path, expected = tf1_run(tmp_path, lambda cells: cells.GRUCell(3))
    model = model_of(
        keras, lambda k, x: k.GRU(3, reset_after=False, return_sequences=True, name="it")(x)
    )
    for rename in (None, {"it/rnn/gru_cell": "it"}):
        wp.tf.restore(path, model, rename=rename)
        np.testing.assert_allclose(model(X), expected(X), atol=1e-5)
    with refused("reset gate"):
        wp.torch.restore(path, named(nn.GRU(4, 3)))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("option", "why"), [({"use_peepholes": True}, "peepholes"), ({"num_proj": 3}, "projection")]
)
def test_a_tf1_lstm_with_more_parts_is_refused(tmp_path, option, why):
    path, _ = tf1_run(tmp_path, lambda cells: cells.LSTMCell(3, **option))
    with refused(why):
        wp.torch.restore(path, named(nn.LSTM(4, 3)), strict=False)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_into_a_tf1_lstm_cell():
    keras, legacy_cells = keras_of(2), rnn_module("legacy_cells")
    cells = keras.layers.LSTMCell(3), legacy_cells.LSTMCell(3)
    source, target = (model_of(keras, lambda k, x, c=c: k.RNN(c, name="it")(x)) for c in cells)
    wp.tf.restore(wp.tf.capture(source), target, match="name")
    np.testing.assert_allclose(target(X), source(X), atol=1e-5)


def test_a_cudnn_compatible_gru():
    """The cell left TensorFlow with `tf.contrib`, so its step is written out."""
    shapes = {"gates": (7, 6), "candidate/input_projection": (4, 3)}
    shapes["candidate/hidden_projection"] = (3, 3)
    layers = [(random(*s, seed=n), random(s[1], seed=n + 5)) for n, s in enumerate(shapes.values())]
    x, state = random(2, 4), random(2, 3)
    inputs = np.hstack([x, state]), x, state
    gates, new, old = (each @ w + b for each, (w, b) in zip(inputs, layers, strict=True))
    reset, update = np.split(1 / (1 + np.exp(-gates)), 2, axis=1)
    source = {
        f"it/cudnn_compatible_gru_cell/{scope}/{word}": array
        for scope, layer in zip(shapes, layers, strict=True)
        for word, array in zip(("kernel", "bias"), layer, strict=True)
    }
    module = named(nn.GRUCell(4, 3))
    wp.torch.restore(source, module, layout="tf")
    found = module.it(torch.tensor(x), torch.tensor(state)).detach()
    np.testing.assert_allclose(
        found, update * state + (1 - update) * np.tanh(new + reset * old), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_files_load_as_keras_2_loads_them(tmp_path, kind):
    cudnn_gru, cudnn_lstm = rnn_module("cudnn_gru"), rnn_module("cudnn_lstm")

    def plain(k, x):
        return getattr(k, kind)(3, return_sequences=True, name="it")(x)

    cudnn = {"LSTM": cudnn_lstm.CuDNNLSTM, "GRU": cudnn_gru.CuDNNGRU}[kind](3, name="it")
    path = saved(model_of(keras_of(2), lambda _, x: cudnn(x)), tmp_path, "h5")
    expected, module = (
        model_of(keras_of(2), plain),
        named(getattr(nn, kind)(4, 3, batch_first=True)),
    )
    expected.load_weights(path)
    wp.torch.restore(path, module)
    assert_agree(expected, module.it)
    model = model_of(keras_of(3), plain)
    wp.tf.restore(path, model)
    assert_agree(model, module.it)


def test_keras_1_gates():
    model = model_of(keras_of(3), lambda k, x: k.GRU(3, reset_after=False, name="it")(x))
    expected = model(X)
    source = {
        f"it/it_{letter}_{gate}": piece
        for letter, weight in zip("WUb", model.get_weights(), strict=True)
        for gate, piece in zip("zrh", np.split(weight, 3, -1), strict=True)
    }
    model.set_weights([0 * weight for weight in model.get_weights()])
    wp.tf.restore(source, model, layout="tf")
    np.testing.assert_array_equal(model(X), expected)


def test_axes_of_length_1_come_and_go(keras):
    model = model_of(keras, lambda k, x: k.Conv1D(4, 1, name="it")(x))
    module, kernel = named(nn.Linear(4, 4)), random(1, 4, 6)
    wp.torch.restore(wp.tf.capture(model), module)
    assert_agree(model, module.it)
    dense, module = (
        model_of(keras, lambda k, x: k.Dense(4, name="it")(x)),
        named(nn.Conv1d(4, 4, 1)),
    )
    wp.tf.restore(wp.torch.capture(module), dense)
    assert_agree(dense, lambda x: module.it(x.mT).mT)
    own = named(nn.ParameterDict({"weight": torch.zeros(4, 6), "bias": torch.zeros(6)}))
    wp.torch.restore({"it/w": kernel, "it/b": random(6)}, own, layout="tf")
    np.testing.assert_array_equal(own.it["weight"].detach(), kernel[0])


def test_gpt2s_own_dense_layer_is_not_transposed():
    module = named(pytest.importorskip("transformers.pytorch_utils").Conv1D(4, 4))
    kernel, bias = random(1, 4, 4), random(4)
    wp.torch.restore({"it/w": kernel, "it/b": bias}, module, layout="tf")
    assert_agree(lambda x: x @ kernel + bias, module.it)


WRAPPINGS = {
    "none": lambda layer: nn.ModuleDict({"it": layer}),
    "outer": lambda layer: nn.DataParallel(nn.ModuleDict({"it": layer})),
    "inner": lambda layer: nn.ModuleDict({"it": nn.DataParallel(layer)}),
    "both": lambda layer: nn.DataParallel(
        nn.ModuleDict({"it": torch.compile(nn.DataParallel(layer), backend="eager")})
    ),
}


@pytest.mark.parametrize("theirs", WRAPPINGS)
def test_wrappers_need_no_rename(theirs):
    layer, model = named(Attention()).it, model_of(keras_of(3), attend)
    source = WRAPPINGS[theirs](layer)
    wp.tf.restore(source.state_dict(), model)
    assert_agree(model, layer)
    for wrap in WRAPPINGS.values():
        for each in (source.state_dict(), wp.torch.capture(source), wp.tf.capture(model)):
            fresh = Attention()
            assert wp.torch.restore(each, wrap(fresh)).unused == []
            assert_agree(model, fresh)

"""Ported recurrent layers give what Keras and TensorFlow give, at sizes the port never saw."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import keras_of
from porting import ported

from weightpack._model.values import Value
from weightpack._port import recipes

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(is deprecated|does not support masking)")
v1 = tf.compat.v1

X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype("float32")
LENGTHS = np.array([6, 2, 0, 5], "int32")
IDS = np.array([[3, 1, 4, 0, 0], [0, 0, 2, 5, 1], [0, 0, 0, 0, 0], [2, 0, 3, 0, 1]], "int32")


def checked(source, folder, given, wanted, **keywords):
    """The ported model, once its outputs are the wanted ones."""
    model = ported(source, folder / "port", **keywords)
    made = tf.nest.flatten(model(*map(torch.from_numpy, given)))
    for ours, theirs in zip(made, tf.nest.flatten(wanted), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs, atol=2e-5, rtol=1e-4)
    return model


def recurrent_modules(model):
    return [m for m in model.modules() if isinstance(m, torch.nn.RNNBase | torch.nn.RNNCellBase)]


def randomized(model):
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.4, each.shape) for each in model.get_weights()])
    return model


def saved(model, folder):
    model.save(folder / "model.keras")
    return folder / "model.keras"


@pytest.mark.parametrize("form", ["keras", "SavedModel"])
@pytest.mark.filterwarnings("ignore:.*does not state how to train")  # as an export doesn't
def test_a_tagger_has_one_bidirectional_module(keras, form, tmp_path):
    layers, ids = keras.layers, keras.Input((None,), dtype="int32")
    x = layers.Embedding(6, 3, mask_zero=True)(ids)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    # Traced with a free length, Keras 3's TimeDistributed takes the batch size for the length.
    is_traced_wrong = form == "SavedModel" and hasattr(keras, "ops")
    tags = layers.Dense(2) if is_traced_wrong else layers.TimeDistributed(layers.Dense(2))
    model = randomized(keras.Model(ids, tags(x)))
    source = saved(model, tmp_path) if form == "keras" else tmp_path / "exported"
    if form == "SavedModel":
        model.export(str(source))
    (lstm,) = recurrent_modules(checked(source, tmp_path, [IDS], model(IDS)))
    assert lstm.bidirectional
    frozen = [name for name, each in lstm.named_parameters() if not each.requires_grad]
    assert frozen == ["bias_hh_l0", "bias_hh_l0_reverse"]


KERAS_LAYERS = {
    "LSTM": ("LSTM", {}),
    "GRU": ("GRU", {}),
    "RNN": ("SimpleRNN", {"activation": "relu", "use_bias": False}),
    "CustomLSTMCell": ("LSTM", {"recurrent_activation": "hard_sigmoid"}),
    "CustomGRUCell": ("GRU", {"activation": "elu"}),
    "ResetBeforeGRUCell": ("GRU", {"reset_after": False}),
    "CustomRNNCell": ("SimpleRNN", {"activation": None}),
}


@pytest.mark.parametrize("kind", KERAS_LAYERS)
def test_masks_states_and_directions(kind, tmp_path):
    keras, (name, settings) = keras_of(2), KERAS_LAYERS[kind]

    def layer(**more):
        return getattr(keras.layers, name)(4, return_state=True, **settings, **more)

    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(6, 3, mask_zero=True)(ids)
    y, *states = layer(return_sequences=True, go_backwards=True)(x)
    both = keras.layers.Bidirectional(layer())(x, initial_state=states * 2)
    model = randomized(keras.Model(ids, [y, *both]))
    port = checked(saved(model, tmp_path), tmp_path, [IDS], model(IDS))
    assert {type(each).__name__ for each in recurrent_modules(port)} == {kind}


def test_an_encoder_and_decoder_get_the_same_gradients(tmp_path):
    keras = keras_of(2)
    source, target = keras.Input((None, 3), name="source"), keras.Input((None, 3), name="target")
    _, *state = keras.layers.LSTM(4, return_state=True, name="encoder")(source)
    y = keras.layers.LSTM(4, return_sequences=True, name="decoder")(target, initial_state=state)
    model, inputs = randomized(keras.Model([source, target], y)), [X, X[:, 2:]]
    with tf.GradientTape() as tape:
        wanted = model(inputs)
    port = checked(saved(model, tmp_path), tmp_path, inputs, wanted)
    port(*map(torch.from_numpy, inputs)).sum().backward()
    ours = [each.grad.t() for each in port.encoder.parameters() if each.requires_grad]
    theirs = tape.gradient(wanted, model.get_layer("encoder").weights)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def stacked(cells, x, lengths):
    stack = [
        cells.BasicLSTMCell(4),
        cells.LSTMCell(4, num_proj=2),
        cells.LSTMCell(4, use_peepholes=True, num_proj=3, cell_clip=0.3),
        cells.LSTMCell(3, cell_clip=0.2),
        cells.GRUCell(2),
    ]
    return v1.nn.dynamic_rnn(cells.MultiRNNCell(stack), x, lengths, dtype="float32")


def pair(cells, x, lengths, cell="LSTMCell"):
    forward, backward = (getattr(cells, cell)(4) for _ in "fb")
    y, states = v1.nn.bidirectional_dynamic_rnn(forward, backward, x, lengths, dtype="float32")
    return tf.concat(y, 2), states


TF1_GRAPHS = {
    "stacked": (
        stacked,
        ["LSTM", "LSTM", "PeepholeLSTMCell", "CustomLSTMCell", "ResetBeforeGRUCell"],
    ),
    "pair": (pair, ["LSTM"]),
    "pair of GRUs": (lambda *given: pair(*given, "GRUCell"), ["ResetBeforeGRUCell"] * 2),
}


@pytest.mark.parametrize("name", TF1_GRAPHS)
def test_tf1_cells_with_lengths(name, tmp_path):
    from tf_keras.src.layers.rnn import legacy_cells

    build, kinds = TF1_GRAPHS[name]
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", (None, None, 3), "x")
        lengths = v1.placeholder("int32", (None,), "lengths")
        outputs = [tf.identity(y, "y") for y in tf.nest.flatten(build(legacy_cells, x, lengths))]
        session.run(v1.global_variables_initializer())
        wanted = session.run(outputs, {x: X, lengths: LENGTHS})
        source = v1.train.Saver().save(session, str(tmp_path / "model"))
    names = {"inputs": ["x", "lengths"], "outputs": [y.name for y in outputs]}
    port = checked(source, tmp_path, [X, LENGTHS], wanted, **names)
    assert [type(each).__name__ for each in recurrent_modules(port)] == kinds


def test_sequences_are_reversed_up_to_their_lengths(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", (None, None, 3), "x")
        lengths = v1.placeholder("int32", (None,), "lengths")
        y = tf.reverse_sequence(tf.transpose(x, [2, 1, 0]), lengths, 1, 2, name="y")
        wanted = session.run(y, {x: X, lengths: LENGTHS})
        source = tf.io.write_graph(session.graph, str(tmp_path), "model.pb", as_text=False)
    checked(source, tmp_path, [X, LENGTHS], wanted, inputs=["x", "lengths"], outputs="y")


def test_slots_get_the_order_of_gates_but_no_forget_bias():
    recipe = {
        "parts": {"kernel": {"tensor": "w"}, "bias": {"tensor": "b"}},
        "settings": {"cell": "lstm", "units": 1, "forget_bias": 1.0},
        "part": "bias",
    }
    bias = recipes.value_of(recipe, {"w": (3, 4), "b": (4,)}.get)
    slot = bias.for_slots(lambda name: Value((4,), f"{name}/Adam"))
    stored = {"b": np.arange(4.0), "b/Adam": np.arange(4.0) * 10}
    assert bias.compute(stored.get).tolist() == [0, 3, 1, 3]
    assert slot.compute(stored.get).tolist() == [0, 20, 10, 30]

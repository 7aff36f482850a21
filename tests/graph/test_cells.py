"""Recurrent layers in TensorFlow's graphs become one op each, which gives TensorFlow's outputs."""

import random

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cell_wrappers as wrappers
from tf_keras.src.layers.rnn import legacy_cells as cells

import weightpack as wp
from weightpack._graph import reading
from weightpack._graph.evaluating import evaluate
from weightpack._graph.ops import compound, in_order, value_of
from weightpack._graph.simplifying import simplified

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
X[0, 3:] = X[1, 0] = X[2, 2] = X[2, 4] = 0  # for masks
LENGTHS = np.array([3, 4, 1], "int32")
FED = {"x": X, "lengths": LENGTHS}


def noise(shape, seed):
    return np.random.default_rng(seed).normal(0, 0.5, tuple(shape)).astype("float32")


def run(path, names=None):
    """The simplified graph's ops, and its outputs in NumPy."""
    with wp.open(path) as archive:
        graph = reading.read(archive._contents)
        ends = [graph.ops[name][0] for name in names] if names else list(graph.outputs.values())
        ends = list(map(simplified(ends), ends))
        ops, values = in_order(edge.op for edge in ends), {}
        for op in ops:
            if op.type == "Placeholder":
                values[op] = [FED.get(op.name, X)]
            elif op.type == "Weight":
                values[op] = [archive[op.attributes["tensor"]]]
            elif op.type == "Const":
                values[op] = [value_of(op[0])]
            elif op.type == "BiasAdd":
                values[op] = [sum(values[e.op][e.port] for e in op.inputs)]
            elif op.type == "Dense":
                x, kernel, *bias = (values[e.op][e.port] for e in op.inputs)
                values[op] = [x @ kernel + sum(bias)]
            else:
                values[op] = evaluate(op, [values[e.op][e.port] for e in op.inputs])
    return ops, [values[edge.op][edge.port] for edge in ends]


def check(path, names, wanted, count):
    ops, found = run(path, names)
    assert sum(op.type == "Recurrent" for op in ops) == count
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return ops


def recurrent_layers(path):
    with wp.open(path) as archive:
        return [(layer.kind, dict(layer.settings)) for layer in archive.layers]


def assert_settings(path, wanted):
    found = recurrent_layers(path)
    assert len(found) == len(wanted)
    for kind, settings in wanted:
        assert any(k == kind and settings.items() <= s.items() for k, s in found), (found, settings)


def save_v1(folder, build, shape=(None, 5, 4), functional=False):
    """Gives the checkpoint, the names of the outputs and their values."""
    was_functional = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if functional else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x, lengths = (
                v1.placeholder("float32", shape, "x"),
                v1.placeholder("int32", [None], "lengths"),
            )
            outputs = [tf.identity(each) for each in tf.nest.flatten(build(x, lengths))]
            given = {
                v.initializer.inputs[1]: noise(v.shape, n)
                for n, v in enumerate(v1.global_variables())
            }
            session.run(v1.global_variables_initializer(), given)
            path = v1.train.Saver().save(session, str(folder / "run"))
            return (
                path,
                [e.op.name for e in outputs],
                session.run(outputs, {x: X, lengths: LENGTHS}),
            )
    finally:
        (v1.enable_control_flow_v2 if was_functional else v1.disable_control_flow_v2)()


def tf1_cell(choose, kind):
    """A maker of cells, and their kind and settings."""
    units, activation = choose([2, 3, 4]), choose(["tanh", "relu"])
    options, settings = {"activation": activation}, {"units": units, "activation": activation}
    if "LSTM" in kind:
        options["forget_bias"] = settings["forget_bias"] = choose([0.0, 1.0, 2.5])
    if kind == "LSTMCell":
        options |= {"use_peepholes": choose([False, True]), "num_proj": choose([None, 2, 3])}
        options["cell_clip"] = choose([None, 0.25])
        names = {"use_peepholes": "peepholes", "num_proj": "projection", "cell_clip": "cell_clip"}
        settings |= {name: options[key] for key, name in names.items() if options[key]}
    settings |= {"reset_after": False} if kind == "GRUCell" else {}
    ours = {"GRUCell": "gru", "BasicRNNCell": "rnn"}.get(kind, "lstm")
    return lambda: getattr(cells, kind)(units, **options), ours, settings


@pytest.mark.parametrize("seed", range(24))
def test_tf1_cells(tmp_path, seed):
    choose = random.Random(seed).choice
    kind = ["BasicLSTMCell", "LSTMCell", "GRUCell", "BasicRNNCell"][seed % 4]
    form = ["unrolled", "loop", "functional"][seed % 3]
    make, ours, settings = tf1_cell(choose, kind)
    depth, is_pair, time_major = choose([1, 2]), choose([False, True]), choose([False, True])
    lengths_are = choose([None, "fed", "constant"])

    def build(x, lengths):
        forward, backward = (cells.MultiRNNCell([make() for _ in range(depth)]) for _ in "fb")
        if form == "unrolled" and is_pair:
            return v1.nn.static_bidirectional_rnn(
                forward, backward, tf.unstack(x, axis=1), dtype=x.dtype
            )
        if form == "unrolled":
            return v1.nn.static_rnn(forward, tf.unstack(x, axis=1), dtype=x.dtype)
        lengths = {"fed": lengths, "constant": LENGTHS}.get(lengths_are)
        options = {"sequence_length": lengths, "time_major": time_major, "dtype": x.dtype}
        inputs = tf.transpose(x, [1, 0, 2]) if time_major else x
        if is_pair:
            return v1.nn.bidirectional_dynamic_rnn(forward, backward, inputs, **options)
        initial = tf.nest.map_structure(lambda n: x[:, 1, :n], forward.state_size)
        return v1.nn.dynamic_rnn(forward, inputs, initial_state=initial, **options)

    shapes = [(3, 5, 4), (None, 5, 4)] + [(None, None, 4)] * (form != "unrolled")
    path, names, wanted = save_v1(tmp_path, build, choose(shapes), form == "functional")
    check(path, names, wanted, depth * (1 + is_pair))
    directions = [False, True][: 1 + is_pair] * depth
    assert_settings(path, [(ours, settings | {"go_backwards": each}) for each in directions])


@pytest.mark.parametrize("is_unrolled", [False, True])
def test_dropout_between_cells_is_kept(tmp_path, is_unrolled):
    def build(x, lengths, keep):
        stack = cells.MultiRNNCell(
            [wrappers.DropoutWrapper(cells.GRUCell(3), keep, keep) for _ in "ab"]
        )
        if is_unrolled:
            return v1.nn.static_rnn(stack, tf.unstack(x, axis=1), dtype=x.dtype)
        return v1.nn.dynamic_rnn(stack, x, lengths, dtype=x.dtype)

    wanted = save_v1(tmp_path, lambda *inputs: build(*inputs, 1.0))[2]
    path, names, _ = save_v1(tmp_path, lambda *inputs: build(*inputs, 0.75))
    ops = check(path, names, wanted, 2)
    assert {op.attributes["rate"] for op in ops if op.type == "Dropout"} == {0.25}


def test_a_decoder_that_feeds_itself_stays_in_steps(tmp_path):
    def build(x, lengths):
        cell, output = cells.BasicLSTMCell(4, forget_bias=0.5), x[:, 1]
        state = cell.zero_state(3, x.dtype)
        for _ in range(3):
            output, state = cell(output * 2, state)
        return output, state

    path, names, wanted = save_v1(tmp_path, build)
    check(path, names, wanted, 3)
    assert_settings(path, [("lstm", {"forget_bias": 0.5})])


def test_a_loop_that_is_no_layer_still_lists_its_cell(tmp_path):
    def build(x, lengths):
        cell = cells.GRUCell(4)
        step = lambda n, h: (n + 1, cell(h * 2, h)[0])  # noqa: E731
        return tf.while_loop(lambda n, h: n < 3, step, (0, x[:, 0]))[1]

    assert_settings(save_v1(tmp_path, build)[0], [("gru", {"units": 4})])


def test_a_loop_over_part_of_a_sequence(tmp_path):
    def build(x, lengths):
        cell, rows = (
            cells.GRUCell(4),
            tf.TensorArray(x.dtype, 5).unstack(tf.transpose(x, [1, 0, 2])),
        )
        step = lambda n, h: (n + 1, cell(rows.read(n), h)[0])  # noqa: E731
        return tf.while_loop(lambda n, h: n < 2, step, (0, x[:, 0]))

    check(*save_v1(tmp_path, build, functional=True), 1)


@pytest.mark.parametrize(
    "form", ["BlockLSTM", "BlockLSTMV2", "short", "LSTMBlockCell", "GRUBlockCell"]
)
def test_tensorflows_own_fused_ops(tmp_path, form):
    def build(x, lengths):
        def weights(**shapes):
            return {name: v1.get_variable(f"cell/{name}", shape) for name, shape in shapes.items()}

        h, c = x[:, 1, :3], x[:, 2, :3]
        if form == "GRUBlockCell":
            parts = weights(w_ru=(7, 6), w_c=(7, 3), b_ru=6, b_c=3)
            for row in tf.unstack(x, axis=1):
                h = tf.raw_ops.GRUBlockCell(x=row, h_prev=h, **parts).h
            return h
        parts = weights(w=(7, 12), wci=3, wcf=3, wco=3, b=12) | {
            "use_peephole": True,
            "cell_clip": 0.5,
        }
        if form == "LSTMBlockCell":
            for row in tf.unstack(x, axis=1):
                _, c, *_, h = tf.raw_ops.LSTMBlockCell(x=row, cs_prev=c, h_prev=h, **parts)
            return h, c
        op, count = getattr(tf.raw_ops, form, tf.raw_ops.BlockLSTM), 3 if form == "short" else 5
        made = op(seq_len_max=count, x=tf.transpose(x, [1, 0, 2]), cs_prev=c, h_prev=h, **parts)
        return made.h if form == "short" else (made.h, made.cs[-1])

    check(*save_v1(tmp_path, build), 1)


def keras_layer(keras, choose, kind):
    options = {"units": choose([2, 3, 4]), "activation": choose(["tanh", "relu", "linear"])}
    options["go_backwards"] = choose([False, True])
    options |= {"reset_after": choose([False, True])} if kind == "GRU" else {}
    settings = dict(options)
    if kind != "SimpleRNN":
        gate = options["recurrent_activation"] = choose(["sigmoid", "hard_sigmoid"])
        settings["recurrent_activation"] = gate + "_keras2" * (
            keras is tf_keras and gate != "sigmoid"
        )
        options["implementation"] = choose([1, 2])
    options |= {"use_bias": choose([True, True, False]), "return_sequences": choose([False, True])}
    layer = getattr(keras.layers, kind)(**options, return_state=True)
    return layer, {"SimpleRNN": "rnn"}.get(kind, kind.lower()), settings


@pytest.mark.parametrize("seed", range(12))
def test_keras_layers_in_a_saved_model(tmp_path, seed):
    keras = pytest.importorskip("keras", "3") if seed % 2 else tf_keras
    if keras is not tf_keras and keras.backend.backend() != "tensorflow":
        pytest.skip("Keras runs on another backend")
    choose = random.Random(seed).choice
    layer, kind, settings = keras_layer(keras, choose, ["LSTM", "GRU", "SimpleRNN"][seed % 3])
    steps, is_masked, is_pair = choose([5, None]), choose([False, True]), choose([False, True])
    x = inputs = keras.Input((steps, 4))
    x = keras.layers.Masking()(x) if is_masked else x
    x = keras.layers.GRU(4, return_sequences=True)(x)
    model = keras.Model(inputs, (keras.layers.Bidirectional(layer) if is_pair else layer)(x))
    model.set_weights([noise(w.shape, n) for n, w in enumerate(model.weights)])
    saved = tf.Module()
    saved.parts = [w if keras is tf_keras else w.value for w in model.variables]
    serve = tf.function(
        lambda x: list(model(x)), input_signature=[tf.TensorSpec((None, steps, 4))], autograph=False
    )
    tf.saved_model.save(saved, str(tmp_path), serve.get_concrete_function())

    check(tmp_path, None, [each.numpy() for each in serve(X)], 2 + is_pair)
    other = [(kind, settings | {"go_backwards": not settings["go_backwards"]})] * is_pair
    assert_settings(tmp_path, [("gru", {"units": 4}), (kind, settings), *other])


@pytest.mark.parametrize("layout", ["keras1", "cudnn"])
@pytest.mark.parametrize(("cell", "gates"), [("lstm", "ifco"), ("gru", "zrh")])
def test_the_row_takes_older_layouts(layout, cell, gates):
    options = {"reset_after": layout == "cudnn"} if cell == "gru" else {}
    layer = getattr(tf_keras.layers, cell.upper())(3, return_sequences=True, **options)
    layer.build(X.shape)
    weights = [noise(w.shape, n) for n, w in enumerate(layer.weights)]
    layer.set_weights(weights)
    by_gate = [np.split(weight, len(gates), -1) for weight in weights]
    if layout == "keras1":
        parts = {
            f"{p}_{g}": each[n]
            for p, each in zip("WUb", by_gate, strict=True)
            for n, g in enumerate(gates)
        }
    else:
        kernels = (np.hstack([gate.T.reshape(gate.shape) for gate in each]) for each in by_gate[:2])
        bias = weights[2].ravel() if cell == "gru" else np.tile(weights[2] / 2, 2)
        parts = dict(zip(("kernel", "recurrent_kernel", "bias"), (*kernels, bias), strict=True))
    inputs = {"x": X, "mask": X.any(-1), **parts}
    op = compound("Recurrent", "layer", dict.fromkeys(inputs, ()), cell=cell, units=3, **options)
    wanted = layer(tf.constant(X), mask=tf.constant(inputs["mask"]))
    np.testing.assert_allclose(evaluate(op, list(inputs.values()))[0], wanted, atol=1e-5)

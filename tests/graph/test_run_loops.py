"""Loops, branches, lists and recurrent cells give TensorFlow's outputs, or end at a limit."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st
from tf_keras.src.layers.rnn import legacy_cells as cells

import weightpack as wp
from weightpack._core import limits
from weightpack._graph.evaluating import ROWS
from weightpack._running import runner_of

v1, raw = tf.compat.v1, tf.raw_ops
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
X[0, 3:] = X[1, 0] = 0  # for masks
SPEC = tf.TensorSpec((None, 5, 4), name="x")


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype) == (np.shape(theirs), np.asarray(theirs).dtype)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=["tf1", "tf2"])
def control_flow(request):
    was_on = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if request.param == "tf2" else v1.disable_control_flow_v2)()
    yield
    (v1.enable_control_flow_v2 if was_on else v1.disable_control_flow_v2)()


def saved(build, folder, runs=True):
    """A checkpoint with its graph, and what TensorFlow makes of X."""
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        x = v1.placeholder("float32", SPEC.shape, "x")
        parts = tf.nest.flatten(build(x * v1.get_variable("scale", initializer=1.5)))
        outputs = {f"y{n}": tf.identity(part, f"y{n}") for n, part in enumerate(parts)}
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(folder / "model")), (
            session.run(outputs, {x: X}) if runs else None
        )


def lengths(x):
    return tf.reduce_sum(tf.cast(x[:, :, 0] > -0.5, "int32"), 1)


class Leaky(cells.RNNCell):
    state_size = output_size = 4

    def call(self, x, state):
        return tf.tanh(x - state), 0.5 * state + x


def nested(x):
    def outer(i, total):
        inner = tf.while_loop(lambda j, t: j <= i, lambda j, t: (j + 1, t + x[:, j]), (0, total))
        return i + 1, tf.cond(i % 2 > 0, lambda: inner[1] * 2, lambda: tf.tanh(total))

    return tf.while_loop(lambda i, _: i < 5, outer, (0, x[:, 0]))


def growing(x):
    empty = tf.TensorArray("float32", 0, dynamic_size=True, clear_after_read=False)
    step = lambda i, items: (i + 1, items.write(i, x[:, i] * 2))  # noqa: E731
    items = tf.while_loop(lambda i, _: i < tf.reduce_max(lengths(x)), step, (0, empty))[1]
    pieces = tf.TensorArray("float32", 2, infer_shape=False).split(x, [1, 2])
    return items.stack(), items.concat(), items.size(), items.gather([2, 0]), pieces.read(1)


def endless(x, body=tf.tanh):
    shapes = [tf.TensorShape([None, 5, 4])]
    return tf.nest.flatten(
        tf.while_loop(lambda x: tf.size(x) > 0, lambda x: [body(x)], [x], shapes)
    )[0]


def cases(x):
    branches = [lambda: x + 1, lambda: x * 2, lambda: -x]
    return [tf.switch_case(tf.shape(x)[0] - n, branches) for n in range(5)]


GRAPHS = {
    "static": lambda x: v1.nn.static_rnn(
        cells.LSTMCell(3), tf.unstack(x, axis=1), dtype="float32", sequence_length=lengths(x)
    ),
    "joined state": lambda x: v1.nn.dynamic_rnn(
        cells.BasicLSTMCell(3, state_is_tuple=False), x, lengths(x), dtype="float32"
    ),
    "bidirectional": lambda x: v1.nn.bidirectional_dynamic_rnn(
        cells.GRUCell(3), Leaky(), x, lengths(x), dtype="float32"
    ),
    "stacked": lambda x: v1.nn.dynamic_rnn(
        cells.MultiRNNCell([Leaky(), cells.LSTMCell(3), cells.GRUCell(2)]), x, dtype="float32"
    ),
    "map of scan": lambda x: tf.map_fn(lambda row: tf.scan(lambda a, b: a * 0.5 + b, row), x),
    "nested": nested,
    "growing": growing,
    "cases": cases,
    "endless loop not taken": lambda x: tf.cond(tf.size(x) > 1, lambda: -x, lambda: endless(x)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name, control_flow, tmp_path):
    path, wanted = saved(GRAPHS[name], tmp_path)
    for key, value in wp.run(path, {"x": X}, outputs=list(wanted)).items():
        assert_same(value, wanted[key])


@pytest.mark.parametrize(
    ("limit", "value", "body", "message"),
    [
        ("LOOP_STEPS", 50, tf.tanh, "more than 50 steps"),
        ("LOOP_SECONDS", 0, tf.tanh, "no end in sight"),
        ("RUN_ELEMENTS", 10_000, lambda x: tf.concat([x, x], 0), "above the limit of 10,000"),
    ],
)
def test_endless_loops_end(limit, value, body, message, tmp_path, monkeypatch):
    path, _ = saved(lambda x: endless(x, body), tmp_path, runs=False)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(wp.UnsupportedError, match=message):
        wp.run(path, X, outputs="y0")


@pytest.mark.parametrize("has_lengths", [False, True])
def test_a_joined_state_leaves_no_loop(has_lengths, control_flow, tmp_path):
    def build(x):
        cell = cells.BasicLSTMCell(2, state_is_tuple=False)
        options = {"initial_state": x[:, 1], "sequence_length": lengths(x) if has_lengths else None}
        return v1.nn.dynamic_rnn(cell, x, **options)

    path, wanted = saved(build, tmp_path)
    with runner_of(path, None, None) as runner:
        program, inputs = runner.prepared({"x": X}, list(wanted))
        assert "While" not in {op.type for op in program.extract.ops}
        for key, value in program(inputs).items():
            assert_same(value, wanted[key])


def test_a_loop_over_a_sequence_takes_the_time_it_needs(control_flow, tmp_path, monkeypatch):
    path, wanted = saved(lambda x: tf.scan(tf.add, tf.tile(x[:, 0], [100, 1])), tmp_path)
    monkeypatch.setattr(limits, "LOOP_SECONDS", 0)
    assert_same(wp.run(path, X, outputs="y0")["y0"], wanted["y0"])


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
def test_exported_keras_models(package, tmp_path):
    keras = tf_keras if package == "tf_keras" else pytest.importorskip("keras", "3")
    layers = keras.layers
    x = keras.Input((None, 4))
    y = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(layers.Masking()(x))
    model = keras.Model(x, layers.GRU(2)(y))
    model.export(str(tmp_path / "model"))
    (found,) = wp.run(tmp_path / "model", X).values()
    assert_same(found, model(X).numpy())


class Module(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(1.5)

    @tf.function(input_signature=[SPEC])
    def __call__(self, x):
        tf.debugging.assert_rank(x, 3)
        for row in x:
            if tf.reduce_sum(row) > 0:
                x += self.scale * row
        return {"y": x}

    @tf.function(input_signature=[SPEC])
    def other(self, x):
        return {"y": x - self.scale}


def test_a_module_with_several_signatures(tmp_path):
    module = Module()
    tf.saved_model.save(module, tmp_path, {"serving_default": module.__call__, "b": module.other})
    assert_same(wp.run(tmp_path, X)["y"], module(X)["y"].numpy())
    assert_same(wp.run(tmp_path, X, outputs="b:y")["b:y"], X - 1.5)
    assert_same(wp.run(tmp_path, {"b:x": X}, outputs="b:y")["b:y"], X - 1.5)


@pytest.mark.parametrize("order", ["read, write", "write, read", "call, read", "loop"])
def test_a_variable_that_the_model_changes(order, tmp_path):
    module = tf.Module()
    total = module.total = tf.Variable(1.0)

    def write():
        total.assign_add(1.0)

    @tf.function(input_signature=[SPEC])
    def serve(x):
        {"write, read": write, "call, read": tf.function(write)}.get(order, lambda: None)()
        for _ in tf.range(2) if order == "loop" else range(1):
            x *= total
            write()
        return {"y": x}

    tf.saved_model.save(module, tmp_path, serve)
    if order == "read, write":
        assert_same(wp.run(tmp_path, X)["y"], serve(X)["y"].numpy())
    else:
        with pytest.raises(wp.UnsupportedError, match="after the model has changed it"):
            wp.run(tmp_path, X)


def test_a_tf1_saved_model(control_flow, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", SPEC.shape)
        y, _ = GRAPHS["stacked"](x)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"words": x}, {"tags": y})
        wanted = session.run(y, {x: X})
    assert_same(wp.run(tmp_path / "model", {"words": X})["tags"], wanted)


@pytest.mark.parametrize("version", ["", "V2"])
def test_early_tensor_arrays(version):
    """TensorFlow no longer runs these, so the oracle is what they mean."""

    def call(name, *inputs, **attributes):
        return ROWS[f"TensorArray{name}{version}"](*inputs, **attributes)

    handle = call("", np.int32(3), dtype="float32")[0]
    flow = call("Scatter", handle, np.array([2, 0]), X[:2], np.float32(0))
    assert_same(call("Gather", handle, np.arange(3), flow), np.stack([X[1], 0 * X[2], X[0]]))
    assert_same(
        call("Read", handle, np.int32(1), call("Write", handle, np.int32(1), X[2], flow)), X[2]
    )


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("swpr"), st.integers(0, 70), st.integers(0)), max_size=9))
def test_lists_keep_every_version(edits):
    shape, dtype = np.array([4], "int32"), {"element_dtype": "float32"}
    start = {"tensor": X[0], "element_shape": shape}
    versions = [(ROWS["TensorListFromTensor"](*start.values()), raw.TensorListFromTensor(**start))]
    for kind, number, which in edits:
        ours, theirs = versions[-1 - which % len(versions)]
        item, length = np.full(4, number, "float32"), int(ROWS["TensorListLength"](ours))
        name, inputs = "TensorListResize", {"size": np.int32(number)}
        if kind == "s" and length:
            name, inputs = "TensorListSetItem", {"index": np.int32(number % length), "item": item}
        elif kind == "w":
            name, inputs = "TensorListPushBack", {"tensor": item}
        if kind == "p" and length:
            ours, last = ROWS["TensorListPopBack"](ours, shape)
            theirs, wanted = raw.TensorListPopBack(
                input_handle=theirs, element_shape=shape, **dtype
            )
            assert_same(last, wanted.numpy())
        else:
            ours = ROWS[name](ours, *inputs.values())
            theirs = getattr(raw, name)(input_handle=theirs, **inputs)
        versions.append((ours, theirs))
    for ours, theirs in versions:
        wanted = raw.TensorListStack(input_handle=theirs, element_shape=shape, **dtype)
        assert_same(ROWS["TensorListStack"](ours, shape), wanted.numpy())


@settings(max_examples=25)
@given(st.integers(1, 4), st.integers(1, 5), st.booleans(), st.sampled_from([-1.0, 0.3, 3.0]))
def test_cell_ops(units, steps, use_peephole, cell_clip):
    rng = np.random.default_rng(units)

    def noise(**shapes):
        return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}

    state, rows = (5, units), 4 + units
    lstm = noise(cs_prev=state, h_prev=state, w=(rows, 4 * units), wci=units, wcf=units, wco=units)
    lstm |= noise(b=4 * units)
    gru = noise(h_prev=state, w_ru=(rows, 2 * units), w_c=(rows, units), b_ru=2 * units, b_c=units)
    block = {"seq_len_max": np.int64(steps), "x": noise(x=(steps, 5, 4))["x"], **lstm}
    shared = {"use_peephole": use_peephole, "cell_clip": cell_clip}
    for name, inputs, attributes in [
        ("LSTMBlockCell", {"x": X[0], **lstm}, shared | {"forget_bias": 0.5}),
        ("BlockLSTM", block, shared),
        ("BlockLSTMV2", block, shared),
        ("GRUBlockCell", {"x": X[0], **gru}, {}),
    ]:
        wanted = getattr(raw, name)(**inputs, **attributes)
        for ours, theirs in zip(ROWS[name](*inputs.values(), **attributes), wanted, strict=True):
            assert_same(ours, theirs.numpy())

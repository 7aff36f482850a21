"""What only a TF1 graph says: how its optimizer steps, and how its variables are used."""

import numpy as np
import pytest

import weightpack as wp

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras", minversion="3")
v1 = tf.compat.v1

X = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
IDS = np.arange(7)


def run(build, save=None, restore=None, steps=0):
    """Gives a graph's outputs some steps after it was saved or restored."""
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        outputs, step = build()
        session.run(v1.global_variables_initializer())
        if save:
            for _ in range(steps):
                session.run(step)
            v1.train.Saver().save(session, str(save / "model"))
        else:
            wp.tf.restore(restore, session)
        for _ in range(steps):
            session.run(step)
        return session.run(outputs)


def dense(optimizer=None, transpose_b=False):
    outputs = tf.matmul(X, v1.get_variable("fc/kernel", (4, 4)), transpose_b=transpose_b)
    loss, counter = tf.reduce_mean(outputs**2), v1.train.get_or_create_global_step()
    return outputs, optimizer and optimizer.minimize(loss, counter)


def keras_dense():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False, name="fc")])


@pytest.mark.parametrize(
    ("name", "arguments", "new"),
    [
        ("Adam", (0.05, 0.5, 0.9, 0.1), "Adam"),
        ("GradientDescent", (0.3,), "SGD"),
        ("Momentum", (0.3, 0.7, False, "Momentum", True), "SGD"),
        ("RMSProp", (0.05, 0.5), "RMSprop"),
        ("RMSProp", (0.05, 0.5, 0.8, 1e-3, False, True), "RMSprop"),
        ("Adagrad", (0.3,), "Adagrad"),
        ("Adadelta", (0.9, 0.5, 1e-2), "Adadelta"),
    ],
)
def test_an_optimizer_gets_the_settings_in_the_meta_graph(tmp_path, name, arguments, new):
    wanted = run(
        lambda: dense(getattr(v1.train, f"{name}Optimizer")(*arguments)), tmp_path, steps=3
    )
    model = keras_dense()
    model.compile(getattr(keras.optimizers, new)(), "mse", run_eagerly=True)
    wp.keras.restore(tmp_path, model, model.optimizer)
    for _ in range(3):
        model.train_on_batch(X, 0 * X)
    np.testing.assert_allclose(model(X), wanted, atol=1e-5)


def test_a_computed_rate_is_unknown(tmp_path):
    def build():
        rate = v1.train.exponential_decay(0.1, v1.train.create_global_step(), 10, 0.5)
        return dense(v1.train.AdamOptimizer(rate, 0.5))

    run(build, tmp_path, steps=1)
    wp.keras.restore(tmp_path, keras_dense(), adam := keras.optimizers.Adam(0.25))
    assert (float(adam.learning_rate), adam.beta_1) == (0.25, 0.5)


@pytest.mark.parametrize(("saved", "live"), [(False, True), (True, False), (True, True)])
def test_a_kernel_lies_as_its_product_wants(tmp_path, saved, live):
    wanted = run(lambda: dense(transpose_b=saved), tmp_path)
    found = run(lambda: dense(transpose_b=live), restore=tmp_path)
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_captured_session_has_its_graph():
    with tf.Graph().as_default(), v1.Session() as session:
        outputs, _ = dense(transpose_b=True)
        session.run(v1.global_variables_initializer())
        wanted, captured = session.run(outputs), wp.tf.capture(session)
    wp.keras.restore(captured, model := keras_dense())
    np.testing.assert_allclose(model(X), wanted, atol=1e-6)


@pytest.mark.parametrize(("count", "strategy"), [(1, "mod"), (2, "mod"), (3, "mod"), (3, "div")])
def test_rows_that_were_dealt_by_mod_keep_their_ids(tmp_path, count, strategy):
    def build(count, strategy):
        table = v1.get_variable(
            "e/embeddings", (7, 2), partitioner=v1.fixed_size_partitioner(count)
        )
        outputs = v1.nn.embedding_lookup(table, IDS, partition_strategy=strategy)
        return outputs, v1.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_sum(outputs**2))

    wanted = run(lambda: build(3, "mod"), tmp_path, steps=2)
    found = run(lambda: build(count, strategy), restore=tmp_path, steps=2)
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_list_of_partitions_in_the_default_session_keeps_its_ids(tmp_path):
    def build():
        table = v1.get_variable("e", (7, 2), partitioner=v1.fixed_size_partitioner(3))
        return v1.nn.embedding_lookup(table, IDS), None

    wanted = run(build, tmp_path)
    with tf.Graph().as_default(), v1.Session() as session:
        outputs, _ = build()
        wp.tf.restore(tmp_path, v1.global_variables())
        np.testing.assert_array_equal(session.run(outputs), wanted)


def test_another_forget_bias_goes_into_the_bias(tmp_path):
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")

    def build(forget_bias):
        cell = cells.BasicLSTMCell(3, forget_bias=forget_bias)
        return v1.nn.dynamic_rnn(cell, tf.constant(X[None]), dtype=tf.float32)[0], None

    wanted = run(lambda: build(0.0), tmp_path)
    np.testing.assert_allclose(run(lambda: build(1.0), restore=tmp_path), wanted, atol=1e-6)


def test_a_cell_that_clips_its_state_is_refused_by_one_that_does_not(tmp_path):
    torch = pytest.importorskip("torch")
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")

    def build():
        cell = cells.LSTMCell(3, cell_clip=0.125)
        return v1.nn.dynamic_rnn(cell, tf.constant(X[None]), dtype=tf.float32)[0], None

    wanted = run(build, tmp_path)
    np.testing.assert_allclose(run(build, restore=tmp_path), wanted, atol=1e-6)
    with pytest.raises(wp.RestoreError, match=r"cell_clip was 0\.125"):
        wp.torch.restore(tmp_path, torch.nn.LSTM(X.shape[-1], 3), match="infer")

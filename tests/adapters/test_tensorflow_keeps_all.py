"""Resumes and conversions for TensorFlow and Keras lose nothing by default."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import keras_of, random

import weightpack as wp

X, Y, tf1 = random(16, 4), random(16, 2, seed=1), tf.compat.v1


def dataset():
    tf.random.set_seed(0)
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16, 1).batch(4)


INPUTS = {
    "dataset": lambda: {"x": dataset()},
    "repeated": lambda: {"x": dataset().repeat(), "steps_per_epoch": 3},
    "generator": lambda: {"x": ((X * n / 9, Y) for n in range(99)), "steps_per_epoch": 3},
}


def fit(folder, data, stages=(4,), stop_at=None):
    keras = keras_of(3)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.05), "mse")

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            model.stop_training = int(model.optimizer.iterations) == stop_at

    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=100)
    for epochs in stages:
        callbacks = [wp.keras.Callback(folder), plateau, Stop()]
        model.fit(**data, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0)
    return model(X)


@pytest.mark.parametrize(("kind", "stages"), [*((k, (4,)) for k in INPUTS), ("dataset", (1, 4))])
def test_a_fit_that_was_stopped_within_an_epoch(kind, stages, tmp_path):
    fit(tmp_path / "a", INPUTS[kind](), stages, stop_at=10 if kind == "dataset" else 7)
    assert wp.CheckpointManager(tmp_path / "a").steps() == [1, 2]
    resumed, unbroken = (fit(tmp_path / name, INPUTS[kind](), stages) for name in "ab")
    np.testing.assert_array_equal(resumed, unbroken)


def test_an_iterator_goes_on(tmp_path):
    def build():
        return tf.train.Checkpoint(w=tf.Variable(1.0), it=iter(tf.data.Dataset.range(9)))

    old = build()
    next(old.it), next(old.it)
    path = old.write(f"{tmp_path}/c")
    wp.convert(path, tmp_path / "c.npz")
    wp.convert(tmp_path / "c.npz", tmp_path / "back.ckpt")
    wp.save(tmp_path / "capture.npz", wp.tf.capture(old))
    for source in (path, tmp_path / "c.npz", tmp_path / "capture.npz"):
        wp.tf.restore(source, new := build())
        assert next(new.it) == 2
    (new := build()).read(f"{tmp_path}/back.ckpt").assert_consumed()
    assert next(new.it) == 2
    with pytest.raises(wp.RestoreError, match="ITERATOR_STATE"):
        wp.tf.restore(wp.edit(path, no_optimizer=True), build())


def test_a_table_and_an_iterator_in_a_graph(tmp_path):
    def build():
        tf1.get_variable("w", (2,))
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1, name="ids")
        iterator = tf1.data.make_initializable_iterator(tf.data.Dataset.range(9))
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        tf1.add_to_collection("saveable_objects", saveable)
        return table, iterator, [table.lookup(tf.constant("fig")), iterator.get_next()]

    with tf.Graph().as_default(), tf1.Session() as session:
        table, iterator, outputs = build()
        insert = table.insert(["fig"], tf.constant([7], tf.int64))
        session.run([tf1.global_variables_initializer(), iterator.initializer, insert])
        session.run(outputs)
        sources = [tf1.train.Saver().save(session, f"{tmp_path}/m"), wp.tf.capture(session)]
    for source in sources:
        with tf.Graph().as_default() as graph, tf1.Session() as session:
            _, iterator, outputs = build()
            graph.finalize()
            with pytest.raises(wp.UnsupportedError, match="initializer"):
                wp.tf.restore(source, session)
            session.run(iterator.initializer)
            wp.tf.restore(source, session)
            assert session.run(outputs) == [7, 1] and graph.finalized


@pytest.mark.parametrize("edit", [{"rename": {"a": "c"}}, {"exclude": "b/*"}, {"include": "a/*"}])
def test_the_object_graph_follows_an_edit(edit, tmp_path):
    path = tf.train.Checkpoint(a=[tf.Variable(1.0)], b=tf.Variable(2.0)).write(f"{tmp_path}/c")
    wp.convert(path, tmp_path / "m.ckpt", **edit)
    name, weight = "c" if "rename" in edit else "a", tf.Variable(0.0)
    status = tf.train.Checkpoint(**{name: [weight]}).read(f"{tmp_path}/m.ckpt")
    status.expect_partial().assert_existing_objects_matched()
    assert weight == 1
    with pytest.raises(wp.UnsupportedError, match="object graph"):
        wp.convert(path, tmp_path / "clean.ckpt", clean_names=True)


def test_an_export_keeps_its_facts_and_is_not_the_latest(tmp_path):
    wp.save(tmp_path / "m.ckpt-3", {"w": X})
    wp.save(tmp_path / "best.ckpt", {"w": Y}, step=1, metadata={"note": 1})
    wp.convert(tmp_path / "best.ckpt", tmp_path / "m.ckpt-1")
    assert tf.train.latest_checkpoint(tmp_path) == f"{tmp_path}/m.ckpt-3"
    with wp.open(tmp_path / "best.ckpt") as archive:
        assert (archive.step, archive.metadata) == (1, {"note": 1})


def test_a_keras_shard_needs_those_before_it(tmp_path):
    keras = keras_of(3)
    model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64) for _ in range(3))])
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=2e-5)
    first, second, third = sorted(tmp_path.glob("m_*.h5"))
    for source in (second, [first, third]):
        with pytest.raises(wp.UsageError, match=r"m\.weights\.json"):
            wp.keras.restore(source, model, strict=False)
    model.save_weights(tmp_path / "epoch_00002.weights.h5")
    for source in ([third, first, second], tmp_path / "epoch_00002.weights.h5"):
        assert len(wp.keras.restore(source, model).loaded) == 6

"""Restoring into a TF1 graph, and from one."""

import models
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import RUN, assert_same, damage, random, refused, roles, session, tf_read, warns

import weightpack as wp
import weightpack.tf


def saved_run(folder, steps=5, **options):
    """Returns the weights after ten more steps."""
    with session() as live:
        train, weights = models.graph(**options)
        live.run(tf1.global_variables_initializer())
        models.run(live, train, steps)
        tf1.train.Saver().save(live, f"{folder}/model.ckpt")
        models.run(live, train, 10)
        return live.run(weights)


def test_a_finalized_graph_takes_two_restores_with_no_initializer(tmp_path):
    later = saved_run(tmp_path)
    with session() as live:
        train, weights = models.graph()
        live.graph.finalize()
        for _ in range(2):
            report = wp.tf.restore(tmp_path, live)
            models.run(live, train, 10)
            assert_same(live.run(weights), later)
        assert (len(report.loaded), report.missing, report.unused) == (15, [], [])
        assert wp.tf.capture(live).step == 15


@pytest.mark.parametrize("resource", [False, True])
def test_capture_has_what_saver_saves(tmp_path, resource):
    with session() as live, tf1.variable_scope("", use_resource=resource):
        train, _ = models.graph(partitions=2)
        tf1.train.ExponentialMovingAverage(0.9).apply(tf1.trainable_variables()[-1:])
        tf1.Variable([b"a\0", b""], name="words")
        with refused("no value yet"):
            wp.tf.capture(live)
        for variable in tf1.global_variables():
            live.run(variable.initializer)
        live.run(train)
        captured = wp.tf.capture(live)
        tf1.train.Saver().save(live, f"{tmp_path}/m")
        live.run([train, tf1.global_variables_initializer()])
        assert_same(captured, tf_read(tmp_path))
        assert roles(captured) == roles(tmp_path)
        wp.tf.restore(tmp_path, live)
        assert_same(wp.tf.capture(live), tf_read(tmp_path))


def test_one_report_lists_everything_and_nothing_is_assigned(tmp_path):
    saved_run(tmp_path, scope="old")
    with session() as live:
        models.graph(classes=4)
        live.run(tf1.global_variables_initializer())
        before = wp.tf.capture(live)
        with pytest.raises(wp.RestoreError) as caught:
            wp.tf.restore(tmp_path, live, rename={"old/fc1/bias": "net/fc1/bias"})
        assert_same(wp.tf.capture(live), before)
    assert caught.value.report.missing == ["net/fc1/kernel"]
    assert caught.value.report.mismatched == ["net/fc2/kernel", "net/fc2/bias"]
    assert "likely match: 'old/fc1/kernel'" in str(caught.value)
    assert "expected float32 (7, 4), found float32 (7, 3)" in str(caught.value)


def test_fine_tuning_with_a_new_head(tmp_path):
    saved_run(tmp_path, scope="old")
    with session() as live:
        train, weights = models.graph(classes=4)
        report = wp.tf.restore(tmp_path, live, rename={"old": "net"}, strict=False)
        np.testing.assert_array_equal(live.run(weights["0"]), tf_read(tmp_path)["old/fc1/kernel"])
        live.run(train)
    assert "net/fc1/kernel/Adam_1" in report.loaded
    assert "net/fc2/kernel/Adam" in report.reset


def test_shapes_and_dtypes_are_never_bent_unasked():
    variable = {"w": tf.Variable(np.zeros((4, 3), np.float32))}
    with refused(r"transposed\?"):
        wp.tf.restore({"w": random(3, 4)}, variable)
    with refused("found float64"):
        wp.tf.restore({"w": np.ones((4, 3))}, variable)
    with refused("Nothing in it matches"):
        wp.tf.restore({"v": random(4, 3)}, variable, strict=False)
    assert not variable["w"].numpy().any()
    wp.tf.restore({"w:0": random(12)}, variable, reshape=True)
    assert_same(variable, {"w": random(12).reshape(4, 3)})


def test_damage_is_found_before_anything_is_assigned(path):
    wp.save(path, {"a": random(3), "z": random(4)})
    damage(path, random(4))
    target = {"a": tf.Variable(tf.zeros(3)), "z": tf.Variable(tf.zeros(4))}
    with refused("'z'.*checksum"):
        wp.tf.restore(path, target)
    assert not target["a"].numpy().any()


def test_weights_with_no_slots_fail_or_reset_slots_and_step_together(tmp_path):
    saved_run(tmp_path)
    published = wp.edit(tmp_path, no_optimizer=True)
    with session() as live:
        train, _ = models.graph()
        live.run(tf1.global_variables_initializer())
        fresh = dict(wp.tf.capture(live)) | dict(published)
        with refused("(?s)net/fc1/kernel/Adam.*reset_optimizer=True"):
            wp.tf.restore(published, live)
        live.run(train)
        wp.tf.restore(published, live, reset_optimizer=True)
        assert_same(wp.tf.capture(live), fresh)
        live.run(train)
        with warns("starts afresh"):
            wp.tf.restore(published, live, strict=False)
        assert_same(
            wp.tf.capture(live), fresh | {"global_step": wp.tf.capture(live)["global_step"]}
        )


def test_only_the_trainable_variables(tmp_path):
    saved_run(tmp_path)
    with session() as live:
        models.graph()
        report = wp.tf.restore(tmp_path, tf1.trainable_variables(), session=live)
        captured = wp.tf.capture(tf1.trainable_variables(), session=live)
    assert len(report.loaded) == 4
    assert_same(captured, wp.edit(tmp_path, no_optimizer=True))


def test_a_list_of_variables_with_their_optimizer(tmp_path):
    later = saved_run(tmp_path)
    with session() as live:
        optimizer = tf1.train.AdamOptimizer(0.01, epsilon=1e-7)
        train, weights = models.graph(optimizer=optimizer, step=False)
        wp.tf.restore(tmp_path, tf1.trainable_variables(), optimizer, session=live)
        models.run(live, train, 10)
        assert_same(live.run(weights), later)


def test_two_partitions_into_three(tmp_path):
    later = saved_run(tmp_path, partitions=2)
    with session() as live:
        train, weights = models.graph(partitions=3)
        wp.tf.restore(tmp_path, live)
        models.run(live, train, 10)
        models.assert_close(live.run(weights), later, 1e-6)


@pytest.mark.parametrize("name", ["Momentum", "RMSProp", "Adagrad", "Ftrl"])
def test_other_optimizers(tmp_path, name):
    def optimizer():
        return getattr(tf1.train, f"{name}Optimizer")(
            *[0.01, 0.9][: 2 if name == "Momentum" else 1]
        )

    later = saved_run(tmp_path, optimizer=optimizer())
    assert roles(tmp_path)[f"net/fc1/bias/{name}"][:2] == ("slot", "net/fc1/bias")
    with session() as live:
        train, weights = models.graph(optimizer=optimizer())
        wp.tf.restore(tmp_path, live)
        models.run(live, train, 10)
        assert_same(live.run(weights), later)


@pytest.mark.parametrize("steps", [5, 900])
def test_a_tf1_run_continues_in_keras(tmp_path, keras, steps):
    later = saved_run(tmp_path, steps, step=False)
    assert (tf_read(tmp_path)["beta1_power"] < 1e-38) == (steps == 900)
    model, optimizer = models.mlp(keras), keras.optimizers.Adam(0.01)
    wp.tf.restore(tmp_path, model, optimizer, rename={"net": ""})
    assert int(optimizer.iterations.numpy()) == steps
    models.train(model, optimizer, 10)
    models.assert_close(models.values(model), later)


def test_the_step_comes_from_global_step_once_both_powers_are_zero(keras):
    tensors = dict(wp.open(RUN)) | {"beta1_power": np.float32(0), "beta2_power": np.float32(0)}
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, name="fc1")])
    optimizer = keras.optimizers.Adam()
    wp.tf.restore(tensors | {"global_step": 123_456}, model, optimizer, rename={"net": ""})
    assert int(optimizer.iterations.numpy()) == 123_456


@pytest.mark.parametrize("pass_optimizer", [False, True])
def test_a_keras_run_continues_in_a_graph(path, keras, pass_optimizer):
    model, optimizer = models.mlp(keras), keras.optimizers.Adam(0.01)
    models.train(model, optimizer, 5)
    wp.save(path, wp.tf.capture(model, optimizer))
    models.train(model, optimizer, 10)
    with session() as live:
        adam = tf1.train.AdamOptimizer(0.01, epsilon=1e-7)
        train, weights = models.graph(optimizer=adam)
        wp.tf.restore(
            path, live, adam if pass_optimizer else None, rename=lambda name: f"net/{name}"
        )
        models.run(live, train, 10)
        found, step = live.run([weights, tf1.train.get_global_step()])
    models.assert_close(found, models.values(model))
    assert step == 15


def test_two_adams_on_one_weight(tmp_path, keras):
    def build():
        w = tf1.get_variable("w", (3,))
        return [tf1.train.AdamOptimizer().minimize(tf.reduce_sum(w**n)) for n in (2, 4)]

    with session() as live:
        first, second = build()
        live.run(tf1.global_variables_initializer())
        live.run(first), models.run(live, second, 3)
        tf1.train.Saver().save(live, f"{tmp_path}/m")
    with session() as live:
        build()
        wp.tf.restore(tmp_path, live)
        assert_same(wp.tf.capture(live), tf_read(tmp_path))
    target, optimizer = {"w": tf.Variable(tf.zeros(3))}, keras.optimizers.Adam()
    with refused("several optimizers"):
        wp.tf.restore(tmp_path, target, optimizer)
    chosen = wp.edit(tmp_path, exclude=["w/Adam", "w/Adam_1", "beta?_power"])
    wp.tf.restore(chosen, target, optimizer)
    assert int(optimizer.iterations.numpy()) == 3


def test_a_session_used_from_outside_its_graph():
    with tf.Graph().as_default() as graph:
        w = tf1.get_variable("w", (3,))
        optimizer = tf1.train.AdamOptimizer()
        optimizer.minimize(tf.reduce_sum(w))
    live = tf1.Session(graph=graph)
    with refused("needs a session"):
        wp.tf.restore({"w": random(3)}, [w])
    wp.tf.restore({"w": random(3)}, live, optimizer, reset_optimizer=True)
    assert_same(wp.tf.capture([w], session=live), {"w": random(3)})

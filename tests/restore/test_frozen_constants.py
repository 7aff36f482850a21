"""A frozen graph keeps the settings of its ops as constants, among its weights."""

import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import random, session

import weightpack as wp


def test_only_what_could_be_a_weight_is_reported_as_unused(tmp_path):
    with tf.Graph().as_default() as graph:
        constants = {"w": random(2, 3), "head": random(3), "shape": [-1, 2], "epsilon": 1e-3}
        for name, value in (constants | {"table": list(range(100))}).items():
            tf.constant(value, name=name)
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with session() as live:
        tf1.get_variable("w", (2, 3))
        assert sorted(wp.tf.restore(tmp_path / "g.pb", live).unused) == ["head", "table"]

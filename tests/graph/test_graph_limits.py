"""A graph that is damaged or vast gives only our own errors, and soon."""

import random
from dataclasses import replace

import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import refused, session
from tensorflow.core.framework import graph_pb2

import weightpack as wp
from weightpack._core import limits
from weightpack._core.graphs import CarriedGraph


def layers_with(contents, data, form="graph_def"):
    return wp.Archive(replace(contents, graph=CarriedGraph(form, "g", lambda: data))).layers


@pytest.fixture(scope="module", params=[False, True], ids=["switches", "functions"])
def saved(request, tmp_path_factory):
    (tf1.enable_control_flow_v2 if request.param else tf1.disable_control_flow_v2)()
    try:
        with session() as live:
            kernel, norm = tf1.get_variable("k", (1, 1, 2, 2)), tf1.get_variable("n", (2,))
            x = tf.nn.conv2d(tf1.placeholder("float32", (None, 4, 4, 2)), kernel, 2, "SAME")
            x = tf.nn.relu(tf1.nn.fused_batch_norm(x, *[norm] * 4, is_training=False)[0])
            x = tf.cond(tf1.placeholder("bool", ()), lambda: tf.nn.dropout(x, 0.5), lambda: x)
            x = tf.reshape(x, (tf.shape(x)[0], 8)) @ tf1.get_variable("w", (8, 8))
            tf.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * y), (0, x))
            live.run(tf1.global_variables_initializer())
            graph = live.graph.as_graph_def()
            path = tf1.train.Saver().save(live, f"{tmp_path_factory.mktemp('run')}/model")
    finally:
        tf1.enable_control_flow_v2()
    return wp.open(path)._contents, graph


def spoiled(graph, choose):
    """The graph with one node changed, so that it still parses."""
    graph = graph_pb2.GraphDef.FromString(graph.SerializeToString())
    nodes = choose.choice(
        [graph.node] * 3 + [f.node_def for f in graph.library.function if f.node_def]
    )
    node, other = choose.choice(nodes), choose.choice(nodes)
    change = choose.randrange(5)
    if change == 0:
        node.op = other.op
    elif change == 1 and node.input:
        node.input[choose.randrange(len(node.input))] = f"{other.name}:{choose.randrange(2)}"
    elif change == 2:
        del node.input[choose.randrange(len(node.input) + 1) :]
    elif node.attr and (change == 3 or not other.attr):
        del node.attr[choose.choice(sorted(node.attr))]
    elif node.attr:
        theirs = other.attr[choose.choice(sorted(other.attr))]
        node.attr[choose.choice(sorted(node.attr))].CopyFrom(theirs)
    return graph.SerializeToString()


def flipped(data, choose):
    data = bytearray(data)
    data[choose.randrange(len(data))] ^= 1 << choose.randrange(8)
    return bytes(data)


def test_damage_gives_layers_or_our_own_error(saved):
    (contents, graph), choose, outcomes = saved, random.Random(0), []
    data, text = graph.SerializeToString(deterministic=True), str(graph).encode()
    assert [each.kind for each in layers_with(contents, data)] == ["convolution", "norm", "dense"]
    cases = [(spoiled(graph, choose), "graph_def") for _ in range(250)]
    cases += [(flipped(data, choose), "graph_def") for _ in range(150)]
    cases += [(flipped(text, choose), "graph_text") for _ in range(15)]
    for case in cases:
        try:
            outcomes.append(len(layers_with(contents, *case)))
        except wp.WeightpackError:
            outcomes.append(None)
    assert None in outcomes and outcomes.count(3) > len(cases) / 3


def calling(depth, width):
    """A graph in which each function calls the next one `width` times."""
    graph = graph_pb2.GraphDef()
    graph.node.add(name="call", op="f0")
    for level in range(depth):
        function = graph.library.function.add()
        function.signature.name = f"f{level}"
        for n in range(width if level + 1 < depth else 0):
            function.node_def.add(name=f"c{n}", op=f"f{level + 1}")
    return graph.SerializeToString()


def test_calls_that_nest_too_deep_or_multiply_are_refused(saved, monkeypatch):
    with refused("the depth of its calls"):
        layers_with(saved[0], calling(limits.NESTING + 2, 1))
    monkeypatch.setattr(limits, "OPS", 1000)
    with refused("the number of its ops"):
        layers_with(saved[0], calling(40, 2))

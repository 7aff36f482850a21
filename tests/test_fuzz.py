"""Seeded mutations that reach past checksums and parsers. Only our own errors may come of them.

Set WEIGHTPACK_SEED to try others.
"""

import copy
import json
import os
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT
from samples import WITH_CHECKSUMS
from tensorflow.core.protobuf import meta_graph_pb2

import weightpack as wp
from weightpack._core.graphs import CarriedGraph
from weightpack._graph import reading
from weightpack._port import checking

pytestmark = pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")

BARS = ROOT / "fixtures" / "bars"
ODD_VALUES = [None, -1, 0, 3, 2**40, 0.5, True, "", "same", [], [0], [-1, 2], [[]], {}]


@pytest.fixture
def choose():
    return random.Random(int(os.environ.get("WEIGHTPACK_SEED", 0)))


def succeeds(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except wp.WeightpackError:
        return False
    return True


@pytest.mark.parametrize(
    "kind", ["sliced checkpoint", "object checkpoint", "V1 checkpoint", "directory", "npz"]
)
def test_parsers_behind_checksums(tmp_path, monkeypatch, choose, kind):
    source = tmp_path / WITH_CHECKSUMS[kind](tmp_path)
    assert succeeds(wp.load, source)
    for name, module in list(sys.modules.items()):
        if name.startswith("weightpack") and "check_crc" in vars(module):
            monkeypatch.setattr(module, "check_crc", lambda *arguments: None)
    files, outcomes = sorted(path for path in tmp_path.rglob("*") if path.is_file()), set()
    for file in choose.choices(files, k=120):
        data = bytearray(whole := file.read_bytes())
        for at in choose.choices(range(len(data)), k=choose.randint(1, 3)) if data else ():
            data[at] = choose.choice([0, 1, 0x7F, 0x80, 0xFF, data[at] ^ 1, choose.choice(data)])
        file.write_bytes(data)
        outcomes.add(succeeds(wp.load, source))
        file.write_bytes(whole)
    assert outcomes == {True, False}


@pytest.fixture
def run_and_port(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "is_possible", lambda: False)

    def outcome(contents, x):
        archive = wp.Archive(contents)
        succeeds(lambda: archive.layers)
        ran = succeeds(wp.run, archive, x)
        return succeeds(wp.port, archive, tmp_path / "port", overwrite=True) and ran

    return outcome


def spoil_node(nodes, choose):
    node, other = choose.choice(nodes), choose.choice(nodes)
    attribute = node.attr[choose.choice(sorted(node.attr) or ["T"])]
    change, number = choose.randrange(5), choose.choice([-2, -1, 0, 3, 2**31 - 1])
    if change == 0:
        node.op = other.op
    elif change == 1 and node.input:
        node.input[choose.randrange(len(node.input))] = other.name
    elif change == 2:
        del node.input[-1:]
    elif lists := [node.attr[key].list.i for key in sorted(node.attr) if node.attr[key].list.i]:
        choose.choice(lists)[choose.randrange(4)] = number
    else:
        attribute.i = number


def test_a_mutated_graph(run_and_port, choose):
    contents, x = wp.open(BARS)._contents, np.load(BARS / "images.npy")[:2]
    whole = meta_graph_pb2.MetaGraphDef.FromString((BARS / "model.ckpt-60.meta").read_bytes())
    forward = {name for name in reading.read(contents).ops if "gradients" not in name}
    outcomes = set()
    for _ in range(60):
        meta = copy.deepcopy(whole)
        spoil_node([n for n in meta.graph_def.node if n.name in forward and n.input], choose)
        graph = CarriedGraph("meta_graph", "g", meta.SerializeToString)
        outcomes.add(run_and_port(replace(contents, graph=graph), x))
    assert outcomes == {True, False}


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        if not str(key).endswith(("initializer", "regularizer", "constraint", "dtype", "module")):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places_in(node[key])


def test_a_mutated_keras_configuration(tmp_path, run_and_port, choose):
    keras = pytest.importorskip("keras", minversion="3")
    layers, images = keras.layers, keras.Input((6, 6, 2))
    x = layers.BatchNormalization()(layers.Conv2D(2, 3, padding="same")(images))
    x = layers.Reshape((3, 6))(layers.MaxPooling2D()(layers.Add()([x, images])))
    keras.Model(images, layers.Dense(2)(layers.GRU(2)(x))).save(tmp_path / "a.keras")
    contents, x = wp.open(tmp_path / "a.keras")._contents, np.ones((2, 6, 6, 2), "float32")
    whole, outcomes = json.dumps(reading.keras_config(contents)[0]), set()
    for _ in range(100):
        node, key = choose.choice(list(places_in(config := json.loads(whole))))
        node[key] = choose.choice(ODD_VALUES)
        about = contents.metadata["keras"] | {"model_config": config}
        outcomes.add(run_and_port(replace(contents, graph=None, metadata={"keras": about}), x))
    assert outcomes == {True, False}

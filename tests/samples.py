"""A small file of each format that we read, for the damage sweeps and as seeds for the fuzzer."""

import json
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
from helpers import random, session, strings, tf_write

import weightpack as wp

PLAIN = {"a/w": random(2, 3), "n": np.arange(3)}
TENSORS = PLAIN | {"a/w/Adam": random(2, 3, seed=1), "s": strings(b"ab", b"")}


def ours(name, **options):
    return lambda folder: (
        wp.save(folder / name, TENSORS, step=3, metadata={"a": 1}, **options) or name
    )


def checkpoint(folder):
    return tf_write(folder / "m", TENSORS).name


def object_checkpoint(folder):
    import tensorflow as tf

    tf.train.Checkpoint(a=[tf.Variable(random(2))]).save(f"{folder}/m")
    return "."


def tf1_checkpoint(version):
    def write(folder):
        import tensorflow.compat.v1 as tf1

        with session() as live:
            split, ones = tf1.fixed_size_partitioner(2), tf1.ones_initializer
            tf1.get_variable("p", (4, 2), initializer=ones, partitioner=split)
            tf1.Variable([b"ab"], name="s"), tf1.Variable([-1, 300], name="n")
            live.run(tf1.global_variables_initializer())
            tf1.train.Saver(write_version=version).save(
                live, f"{folder}/m", write_meta_graph=False, write_state=False
            )
        return "m"

    return write


def frozen_graph(folder):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        for value in (random(2, 3), [1.0, 1.0], [b"a"], np.int64(-1)):
            tf.constant(value)
    (folder / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return "g.pb"


def npy_folder(folder):
    np.save(folder / "w.npy", random(2, 3))
    (folder / "info.json").write_text(json.dumps({"w": "w.npy"}))
    return "."


def plain_h5(folder):
    with h5py.File(folder / "a.h5", "w", libver="latest") as file:
        file.update(PLAIN)
    return "a.h5"


def keras_file(name):
    def write(folder):
        import keras

        keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save(folder / name)
        return name

    return write


def packed(format):
    def write(folder):
        with tempfile.TemporaryDirectory() as inner:
            wp.save(f"{inner}/model/a.ckpt", TENSORS)
            return Path(shutil.make_archive(folder / "packed", format, inner)).name

    return write


# Each writes into a folder, and returns the name to open.
WITH_CHECKSUMS = {
    "directory": ours("a"),
    "npz": ours("a.npz"),
    "deflated npz": ours("a.npz", compress=True),
    "h5": ours("a.h5"),
    "gzip h5": ours("a.h5", compress=True),
    "checkpoint": checkpoint,
    "object checkpoint": object_checkpoint,
    "sliced checkpoint": tf1_checkpoint(2),
    "V1 checkpoint": tf1_checkpoint(1),
    "plain npz": lambda folder: np.savez_compressed(folder / "a.npz", **PLAIN) or "a.npz",
    "keras": keras_file("a.keras"),
    **{format: packed(format) for format in ("tar", "gztar", "bztar", "xztar", "zip")},
}
WITHOUT_CHECKSUMS = {
    "frozen graph": frozen_graph,
    "npy folder": npy_folder,
    "pickle": lambda folder: np.save(folder / "a.npy", {"a": [random(2), 1.5]}) or "a.npy",
    "plain h5": plain_h5,
    "safetensors": lambda folder: safetensors.numpy.save_file(PLAIN, folder / "a") or "a",
    "our safetensors": lambda folder: wp.save(folder / "a", PLAIN, format="safetensors") or "a",
}

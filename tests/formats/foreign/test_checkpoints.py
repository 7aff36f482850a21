"""TensorFlow's checkpoints, in both directions, with TensorFlow as the oracle."""

import os
import struct
import subprocess

import cramjam
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from helpers import (
    NUMPY_DTYPES,
    arrays,
    assert_same,
    masked,
    random,
    session,
    snapshot,
    strings,
    tf_read,
    tf_write,
)
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.core.protobuf import tensor_bundle_pb2 as bundle_pb2

import weightpack as wp

TF_DTYPES = [*NUMPY_DTYPES, np.dtype(ml_dtypes.bfloat16)]
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=10)
TENSORS = st.dictionaries(NAMES, arrays(TF_DTYPES), min_size=1, max_size=5)


@given(TENSORS)
def test_we_read_what_tensorflow_writes(tmp_path_factory, tensors):
    prefix = tf_write(tmp_path_factory.mktemp("tf") / "m", tensors)
    assert_same(wp.load(prefix), tensors)


@given(TENSORS)
def test_tensorflow_reads_what_we_write(tmp_path_factory, tensors):
    folder = tmp_path_factory.mktemp("tf")
    wp.save(folder / "m.ckpt", tensors)
    assert_same(tf_read(folder), tensors)


def test_quantized_and_small_types_keep_their_type(tmp_path, path):
    kinds = [tf.qint8, tf.quint16, tf.qint32, tf.dtypes.experimental.float8_e5m2]
    tensors = {kind.name: np.arange(4).astype(kind.as_numpy_dtype) for kind in kinds}
    wp.convert(tf_write(tmp_path / "in" / "m", tensors), path)
    wp.convert(path, tmp_path / "out" / "m.ckpt")
    reader = tf.train.load_checkpoint(str(tmp_path / "out"))
    assert reader.get_variable_to_dtype_map() == {kind.name: kind for kind in kinds}
    assert wp.load(path)["qint32"].tolist() == [0, 1, 2, 3]


def test_an_index_of_many_blocks(tmp_path):
    tensors = {f"{n * 7919 % 10007}/{'x' * 60}": np.int32(n) for n in range(7000)}
    wp.convert(tf_write(tmp_path / "in", tensors), tmp_path / "out.ckpt")
    assert (tmp_path / "in.index").stat().st_size > 2 * 262_144
    reader = tf.train.load_checkpoint(str(tmp_path / "out.ckpt"))
    assert {name: reader.get_tensor(name) for name in tensors} == tensors


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_sliced_and_sharded(tmp_path, version, axis):
    config = tf1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), tf1.Session(config=config) as live:
        split = tf1.fixed_size_partitioner(3, axis)
        values = {"p": tf1.get_variable("p", (70, 8), partitioner=split).as_tensor()}
        with tf.device("/cpu:1"):
            for value in (np.int64([-1, 2**40]), np.float16([1.5]), np.array([True]), b"a\0", 1j):
                values[f"v{len(values)}"] = tf1.Variable(value, name=f"v{len(values)}")
        live.run(tf1.global_variables_initializer())
        tf1.train.Saver(sharded=True, write_version=version).save(live, f"{tmp_path}/m", 7)
        expected = live.run(values)
    assert any("00001-of-00002" in file.name for file in tmp_path.iterdir())
    for source in (tmp_path, tmp_path / "m-7", sorted(tmp_path.glob("m-7*"))):
        assert_same(wp.load(source), expected)
    assert wp.open(tmp_path).step == 7


def test_slices_that_change_axis(tmp_path):
    if not hasattr(tf.train.experimental, "MaxShardSizePolicy"):
        pytest.skip("needs TensorFlow 2.16")
    policy = tf.train.experimental.MaxShardSizePolicy(90)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(w=tf.Variable(random(10, 6))).save(f"{tmp_path}/c", options)
    np.testing.assert_array_equal(wp.load(tmp_path)["w/.ATTRIBUTES/VARIABLE_VALUE"], random(10, 6))


def test_big_endian_data_and_snappy_blocks(tmp_path):
    """No wheel writes either, so the file is built here, and TensorFlow confirms what it holds."""
    data, table = random(5).astype(">f4").tobytes(), bytearray()
    header = bundle_pb2.BundleHeaderProto(num_shards=1, endianness=1, version={"producer": 1})
    shape = {"dim": [{"size": 5}]}
    entry = bundle_pb2.BundleEntryProto(dtype=1, shape=shape, size=20, crc32c=masked(data))

    def add_block(*items):
        block = b"".join(bytes([0, len(key), len(value)]) + key + value for key, value in items)
        stored = bytes(cramjam.snappy.compress_raw(block + struct.pack("<II", 0, 1))) + b"\1"
        handle = bytes([len(table), len(stored) - 1])
        table.extend(stored + struct.pack("<I", masked(stored)))
        return handle

    first = add_block((b"", header.SerializeToString()), (b"w", entry.SerializeToString()))
    footer = (add_block() + add_block((b"w", first))).ljust(40, b"\0")
    (tmp_path / "m.index").write_bytes(table + footer + bytes.fromhex("57fb808b247547db"))
    (tmp_path / "m.data-00000-of-00001").write_bytes(data)
    assert_same(tf_read(tmp_path / "m"), {"w": random(5)})
    assert_same(wp.load(tmp_path / "m"), {"w": random(5)})


def test_saved_model(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(random(3))
    tf.saved_model.save(module, str(tmp_path))
    for source in (tmp_path, tmp_path / "saved_model.pb", tmp_path / "variables"):
        assert_same(wp.load(source), tf_read(tmp_path / "variables" / "variables"))


def test_an_object_checkpoint_goes_through_a_container(tmp_path, path):
    def state(seed):
        return tf.train.Checkpoint(a=tf.Variable(random(3, seed=seed)), b=[tf.Variable(f"{seed}")])

    wp.convert(state(1).save(f"{tmp_path}/in/c"), path)
    wp.convert(path, tmp_path / "out" / "c.ckpt")
    restored = state(2)
    restored.restore(tf.train.latest_checkpoint(tmp_path / "out")).assert_consumed()
    assert_same({"a": restored.a, "b": restored.b[0].numpy()}, {"a": random(3, seed=1), "b": b"1"})
    wp.convert(path, tmp_path / "bare.ckpt", no_optimizer=True)
    (bare := state(3)).restore(f"{tmp_path}/bare.ckpt")
    np.testing.assert_array_equal(bare.a, random(3, seed=1))


def test_saver_restores_and_the_state_file_keeps_its_entries(tmp_path):
    for step in (1, 2, 2):
        wp.save(tmp_path / "a" / f"m.ckpt-{step}", {"w": random(3, seed=step)})
    moved = (tmp_path / "a").rename(tmp_path / "b")
    state = tf.train.get_checkpoint_state(moved)
    assert list(state.all_model_checkpoint_paths) == [f"{moved}/m.ckpt-{n}" for n in (1, 2)]
    assert len(snapshot(moved)) == 5
    with session() as live:
        w = tf1.get_variable("w", (3,))
        tf1.train.Saver().restore(live, state.model_checkpoint_path)
        np.testing.assert_array_equal(live.run(w), random(3, seed=2))


@pytest.mark.skipif(
    "WEIGHTPACK_TF1" not in os.environ, reason="needs a Python with TensorFlow 1.15"
)
def test_tensorflow_1_reads_what_we_write(tmp_path):
    wp.save(tmp_path / "m.ckpt-3", {"a/w": np.float32([1.5, 2]), "s": strings(b"a\0", b"")})
    script = """if True:
        import sys, tensorflow as tf
        w, session = tf.get_variable("a/w", (2,)), tf.Session()
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(sys.argv[1]))
        s = tf.train.load_checkpoint(sys.argv[1]).get_tensor("s")
        print(session.run(w).tolist(), s.tolist())
    """
    shown = subprocess.check_output(
        [os.environ["WEIGHTPACK_TF1"], "-c", script, tmp_path], text=True, env={}
    )
    assert shown.splitlines()[-1] == r"[1.5, 2.0] [b'a\x00', b'']"


def test_frozen_graph(tmp_path):
    values = {"w": random(3, 2), "ones": np.ones((4, 5), np.float32), "i": np.int8([-3, -3])}
    values |= {"h": np.float16(1.5), "s": strings(b"a", b"bc"), "zeros": np.zeros(3, np.int64)}
    with tf.Graph().as_default() as graph:
        for name, value in values.items():
            tf.constant(value, name=name)
        proto = tf.make_tensor_proto([1.0, 2.0], shape=(4,))
        tf.raw_ops.Const(value=proto, dtype=tf.float32, name="short")
        (tmp_path / "frozen").write_bytes(graph.as_graph_def().SerializeToString())
        tf1.Variable([1.0, 2.0], name="loose")
        (tmp_path / "thawed").write_bytes(graph.as_graph_def().SerializeToString())
    assert_same(wp.load(tmp_path / "frozen"), values | {"short": np.float32([1, 2, 2, 2])})
    with pytest.raises(wp.UnsupportedError, match="not frozen.*'loose'"):
        wp.open(tmp_path / "thawed")


@pytest.mark.parametrize("sharded", [False, True])
def test_writing_over_a_v1_checkpoint(tmp_path, sharded):
    prefix, new = tmp_path / "m.ckpt", {"w": random(3)}
    with tf.Graph().as_default(), tf1.Session() as live:
        live.run(tf1.Variable(1.0, name="old").initializer)
        tf1.train.Saver(sharded=sharded, write_version=1).save(live, str(prefix))
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError):
        wp.save(prefix, new, overwrite=False)
    assert snapshot(tmp_path) == before
    wp.save(prefix, new)
    for source in (prefix, tmp_path):
        assert_same(wp.load(source), new)
    assert_same(tf_read(tf.train.latest_checkpoint(tmp_path)), new)


def test_the_state_file_keeps_a_namesake_in_a_folder_below(tmp_path):
    wp.save(tmp_path / "best" / "m.ckpt", {"w": random(3)})
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "best/m.ckpt"\n')
    wp.save(tmp_path / "m.ckpt", {"w": random(3)})
    listed = tf.train.get_checkpoint_state(str(tmp_path)).all_model_checkpoint_paths
    assert list(listed) == [f"{tmp_path}/best/m.ckpt", f"{tmp_path}/m.ckpt"]

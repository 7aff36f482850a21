import tracemalloc

import numpy as np
import pytest

import weightpack as wp
from weightpack._formats.foreign.tensorflow.wire import encode_varint
from weightpack._opening import opened


@pytest.mark.parametrize("compress", [False, True])
def test_a_file_keeps_no_more_of_the_disk_than_it_fills(tmp_path, compress):
    zeros = np.zeros(16 << 20, np.uint8)
    wp.save(path := tmp_path / "a.npz", {"zeros": zeros}, compress=compress)
    status = path.stat()
    assert getattr(status, "st_blocks", 0) * 512 < status.st_size + (1 << 20)
    with np.load(path) as saved:
        assert np.array_equal(saved["zeros"], zeros)


def test_a_large_graph_is_kept_whole_and_held_once(tmp_path):
    wp.save(prefix := tmp_path / "model.ckpt", {"w": np.ones(2)})
    noise = np.random.default_rng(0).bytes(24 << 20)
    graph = b"\x7a" + encode_varint(len(noise)) + noise  # a field that is passed on as it is
    (tmp_path / "model.ckpt.meta").write_bytes(graph)
    tracemalloc.start()
    try:
        wp.convert(prefix, tmp_path / "a.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(graph) < peak < 1.5 * len(graph)
    assert (tmp_path / "a.npz").stat().st_size > len(graph)
    with opened([tmp_path / "a.npz"], None) as contents:
        assert contents.graph.read() == graph

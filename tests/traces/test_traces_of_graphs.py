"""A trace of a source's graph lines up with a framework's."""

import numpy as np
import pytest

import weightpack as wp

torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")
nn, L = torch.nn, keras.layers


def test_it_agrees_with_keras_and_finds_a_ports_mistake(tmp_path):
    layers = [L.Conv1D(5, 3, activation="tanh", name="conv"), L.GlobalMaxPooling1D(), L.Dense(2)]
    model = keras.Sequential([keras.Input((6, 4)), *layers])
    model.save(tmp_path / "model.keras")
    x = np.random.default_rng(0).normal(size=(3, 6, 4))
    wp.save(tmp_path / "trace.npz", wp.trace(tmp_path / "model.keras", x))
    result = wp.diff_traces(tmp_path / "trace.npz", wp.keras.trace(model, x))
    assert result.equal
    assert [(row.a, row.b) for row in result.layers] == [(e.name, e.name) for e in layers[::2]]

    pool = nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Flatten())
    module = nn.Sequential(nn.Conv1d(4, 5, 3), nn.Tanh(), pool, nn.Linear(5, 2))
    wp.torch.restore(tmp_path / "model.keras", module, match="infer")
    assert wp.diff_traces(tmp_path / "trace.npz", wp.torch.trace(module, x.swapaxes(1, 2))).equal
    module[1] = nn.ReLU()
    result = wp.diff_traces(tmp_path / "trace.npz", wp.torch.trace(module, x.swapaxes(1, 2)))
    assert result.first == "3"
    assert "The activation of 'conv' is tanh" in result.cause

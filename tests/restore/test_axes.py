"""A square kernel fits either way round, so it goes by evidence or is refused."""

import json

import h5py
import numpy as np
import pytest
from helpers import keras_of, random, refused
from hypothesis import given
from hypothesis import strategies as st

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn


def outputs(module, x):
    return module(torch.tensor(x)).detach().numpy()


def mlp(widths):
    layers = map(nn.Linear, widths, widths[1:])
    module = nn.Sequential()
    for index, layer in enumerate(layers):
        module.add_module(f"fc{index}", layer)
    return module


@given(st.lists(st.integers(2, 3), min_size=2, max_size=5), st.booleans())
def test_kernels_of_no_stated_layout_go_by_the_oblong_ones(widths, is_transposed):
    old, new, x = mlp(widths), mlp(widths), random(3, widths[0])
    source = {
        name.replace(".weight", "/kernel").replace(".", "/"): value.T if is_transposed else value
        for name, value in ((name, value.numpy()) for name, value in old.state_dict().items())
    }
    if len(set(widths)) == 1:
        with refused("does not record its layout"):
            wp.torch.restore(source, new)
    else:
        wp.torch.restore(source, new)
        np.testing.assert_array_equal(outputs(new, x), outputs(old, x))


def test_the_targets_own_names_load_as_its_own_loader_has_it():
    old, new, x = mlp([3, 3]), mlp([3, 3]), random(2, 3)
    wp.torch.restore(dict(old.state_dict()), new)
    np.testing.assert_array_equal(outputs(new, x), outputs(old, x))


def test_a_square_kernel_is_not_loaded_beside_one_that_is_transposed():
    source = {name: value.numpy().T for name, value in mlp([3, 3, 2]).state_dict().items()}
    report = wp.torch.restore(source, mlp([3, 3, 2]), strict=False)
    assert report.mismatched == ["fc0.weight", "fc1.weight"]


def test_safetensors_without_a_format_go_into_keras(tmp_path, keras):
    library = pytest.importorskip("safetensors.torch")
    for widths in ([3, 3, 2], [3, 3, 3]):
        old, x = mlp(widths), random(2, 3)
        library.save_file(old.state_dict(), tmp_path / "m.safetensors")
        layers = (keras.layers.Dense(n, name=f"fc{i}") for i, n in enumerate(widths[1:]))
        new = keras.Sequential([keras.Input((3,)), *layers])
        if widths[-1] == 3:
            with refused('named as in PyTorch: pass layout="tf", "torch"'):
                wp.tf.restore(tmp_path / "m.safetensors", new)
        wp.tf.restore(tmp_path / "m.safetensors", new, layout="torch" if widths[-1] == 3 else None)
        np.testing.assert_allclose(new(x), outputs(old, x), atol=1e-6)


def test_gpt2s_square_projection_is_turned_with_the_others():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D

    def build(make):
        def pair(first, inner):
            return nn.ModuleDict(
                {first: make(4, inner), "c_proj": make(inner if inner == 8 else 4, 4)}
            )

        body = nn.ModuleDict({"attn": pair("c_attn", 12), "mlp": pair("c_fc", 8)})
        return nn.ModuleDict({"h": body, "pool": nn.Linear(4, 4), "score": nn.Linear(4, 2)})

    old, x = build(lambda inputs, units: conv1d(units, inputs)), random(2, 4)
    with refused("pool.weight +it is square, and kernels beside it fit only transposed"):
        wp.torch.restore(old.state_dict(), build(nn.Linear), match="infer")
    new = build(nn.Linear)
    wp.torch.restore(old.state_dict(), new, match="infer", transforms={"pool.weight": np.copy})
    for path in ("h.attn.c_proj", "h.attn.c_attn", "pool"):
        found, wanted = (outputs(each.get_submodule(path), x) for each in (new, old))
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("order", ["tf", "th"])
def test_keras_1_kept_a_deconvolution_with_its_inputs_first(tmp_path, order):
    import tensorflow as tf

    kernel, bias, x = random(2, 2, 3, 3), random(3), random(1, 4, 4, 3)
    layer = {"class_name": "Deconvolution2D", "config": {"name": "up", "dim_ordering": order}}
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": [layer]})
        file.create_group("model_weights/up").update({"up_W:0": kernel, "up_b:0": bias})
        file["model_weights"].attrs["layer_names"] = [b"up"]
        file["model_weights/up"].attrs["weight_names"] = [b"up_W:0", b"up_b:0"]
    keras = keras_of(3)
    model = keras.Sequential(
        [keras.Input((4, 4, 3)), keras.layers.Conv2DTranspose(3, 2, name="up")]
    )
    if order == "th":
        with refused("Theano"):
            wp.tf.restore(tmp_path / "m.h5", model)
        return
    # Keras 1 swapped the channels of its kernel as it called TensorFlow.
    wanted = tf.nn.conv2d_transpose(x, kernel.swapaxes(2, 3), (1, 5, 5, 3), 1, "VALID") + bias
    wp.tf.restore(tmp_path / "m.h5", model)
    np.testing.assert_allclose(model(x), wanted, atol=1e-5)
    module = nn.ModuleDict({"up": nn.ConvTranspose2d(3, 3, 2)})
    wp.torch.restore(tmp_path / "m.h5", module)
    found = outputs(module.up, x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(found, wanted, atol=1e-5)

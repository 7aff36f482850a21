"""A known layout is carried and an unknown one is never made up, judged by a model's outputs.

Every kernel here is square, so no shape gives a wrong layout away.
"""

import gc
import io

import numpy as np
import pytest
from helpers import keras_of, random

import weightpack as wp
from weightpack._core import provenance

torch = pytest.importorskip("torch")
nn = torch.nn

ENDINGS = ["", ".npz", ".h5", ".safetensors", ".ckpt"]
X = random(2, 4)


def torch_model():
    return nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})


def keras_model(names="ab"):
    keras = keras_of(3)
    dense = (keras.layers.Dense(4, bias_initializer="normal", name=name) for name in names)
    return keras.Sequential([keras.Input((4,)), *dense], name="net")


def output(model):
    return model.b(model.a(torch.tensor(X))).detach() if isinstance(model, nn.Module) else model(X)


def assert_ports(source, old):
    new = keras_model()
    wp.keras.restore(source, new)
    np.testing.assert_allclose(output(new), output(old), atol=1e-5)


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_writer_gives_a_plain_dict_a_layout(tmp_path, ending):
    old, new = torch_model(), torch_model()
    wp.save(tmp_path / f"m{ending}", dict(old.state_dict()))
    with wp.open(tmp_path / f"m{ending}") as archive:
        assert archive.layout is None
        wp.torch.restore(archive, new)
    assert torch.equal(output(new), output(old))


ROUTES = {
    "load": wp.load,
    "mapped": lambda path: wp.load(path, mmap=True),
    "lookups": lambda path: dict(wp.open(path)),
    "new dict": lambda path: wp.names.flatten(wp.names.unflatten(wp.load(path))),
    "renamed and back": lambda path: wp.edit(
        {f"x.{name}": array for name, array in wp.load(path).items()}, rename={"x": ""}
    ),
    "new vector": lambda path: {n: a.copy() if a.ndim < 2 else a for n, a in wp.load(path).items()},
    "cast": lambda path: wp.edit(path, dtype="float32", no_optimizer=True),
    "merge": lambda path: wp.open([wp.edit(path, include="a.*"), wp.edit(path, exclude="a.*")]),
    "average": lambda path: wp.average([path, {n: a.copy() for n, a in wp.load(path).items()}]),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_known_layout_and_kind_are_carried(tmp_path, route, ending):
    old = torch_model()
    wp.save(tmp_path / "first.npz", wp.torch.capture(old))
    wp.save(tmp_path / f"second{ending}", ROUTES[route](tmp_path / "first.npz"))
    with wp.open(tmp_path / f"second{ending}") as archive:
        assert archive._contents.note("a.weight").kind == "dense"
        assert_ports(archive, old)


def test_loaded_arrays_keep_their_optimizer():
    module = torch_model()
    adam = torch.optim.Adam(module.parameters(), lr=0.5)
    module.b(module.a(torch.tensor(X))).sum().backward()
    adam.step()
    capture = wp.torch.capture(module, adam)
    before, after = capture._contents, wp.open(wp.load(capture))._contents
    assert (after.notes, after.hyperparameters) == (before.notes, before.hyperparameters)


def test_a_dict_with_a_matrix_turned_by_hand_has_no_layout():
    arrays = wp.load(wp.torch.capture(torch_model()))
    arrays["a.weight"] = arrays["a.weight"].T
    contents = wp.open(arrays)._contents
    assert set(map(contents.layout_of, arrays)) == {None}


def test_an_array_is_forgotten_when_it_dies():
    arrays = wp.load(wp.torch.capture(torch_model()))
    keys = set(map(id, arrays.values()))
    assert keys <= provenance._by_id.keys()
    del arrays
    gc.collect()
    assert keys.isdisjoint(provenance._by_id)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("step", [1, -1], ids=["kernel first", "bias first"])
def test_a_transpose_leaves_the_other_layers_to_be_converted(tmp_path, ending, step):
    old = torch_model()
    rules = [
        {"match": r"^a\.weight$", "rename": "a/kernel", "transpose": True},
        {"match": r"^a\.bias$", "rename": "a/bias"},
    ]
    wp.convert(wp.torch.capture(old), tmp_path / f"m{ending}", rules=rules[::step])
    assert_ports(tmp_path / f"m{ending}", old)


def test_what_is_left_of_a_mixture_has_its_layout_again():
    turned = wp.edit(wp.torch.capture(torch_model()), rules=[{"match": "^a", "transpose": True}])
    assert (turned.layout, wp.edit(turned, include="b.*").layout) == (None, "torch")


@pytest.mark.parametrize("form", ["paths", "reversed", "with the index", "file objects"])
def test_a_list_of_keras_shards_is_the_model_that_their_index_is(tmp_path, form):
    old, new = keras_model("abcdef"), keras_model("uvwxyz")
    old.save_weights(index := tmp_path / "m.weights.json", max_shard_size=170 / 2**30)
    paths = sorted(tmp_path.glob("*.h5"))
    assert len(paths) > 2
    source = {
        "paths": paths,
        "reversed": paths[::-1],
        "with the index": [*paths, index],
        "file objects": [io.BytesIO(path.read_bytes()) for path in paths],
    }[form]
    assert wp.open(source)._contents.notes == wp.open(index)._contents.notes
    wp.keras.restore(source, new)
    np.testing.assert_array_equal(new(X), old(X))


@pytest.mark.parametrize(("name", "layout"), [("fc/kernel:0", "tf"), ("fc.weight", None)])
def test_a_folder_of_arrays_is_tensorflows_only_by_its_names(tmp_path, name, layout):
    np.save(tmp_path / "0.npy", X)
    (tmp_path / "info.json").write_text(f'{{"{name}": "0.npy"}}')
    assert wp.open(tmp_path).layout == layout

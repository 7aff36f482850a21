"""Archives keep their source's graph, and TensorFlow can use the `.meta` that comes back."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
import pytest

import weightpack as wp

tf = pytest.importorskip("tensorflow").compat.v1

GOLDEN = Path(__file__).parents[2] / "fixtures" / "v1.2"
X = np.float32([[1, -2, 3]])
CONTAINERS = ("a", "a.npz", "a.h5", "a.safetensors")
WORDS = ["/about/us", "/about/jobs"]


def graph_of(source):
    with wp.open(source) as archive:
        return archive._contents.graph and archive._contents.graph.read()


def restored(prefix, *outputs, first=()):
    with tf.Graph().as_default(), tf.Session() as session:
        saver = tf.train.import_meta_graph(f"{prefix}.meta")
        session.run(first)
        saver.restore(session, str(prefix))
        return session.run(outputs, {"x:0": X})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A trained model's folder, and its output."""
    folder = tmp_path_factory.mktemp("run")
    with tf.Graph().as_default() as graph, tf.Session() as session:
        with tf.device("/job:localhost/cpu:0"):
            kernel = tf.get_variable("fc/kernel", (3, 2))
            y = tf.add(
                tf.placeholder(tf.float32, (None, 3), "x") @ kernel, tf.get_variable("b", 2), "y"
            )
        tf.data.make_initializable_iterator(tf.data.TFRecordDataset(["/home/ada/a", r"C:\ada\b"]))
        tf.io.read_file("data/ada.png")
        tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer("/home/ada/v", tf.string, -2, tf.int64, -1), 0
        )
        tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(WORDS, [1, 2]), 0)
        step = tf.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(tf.global_variables_initializer())
        session.run(step, {"x:0": X})
        tf.train.Saver(filename="/home/ada/model").save(session, f"{folder}/m")
        text = folder / "text"
        tf.train.Saver().save(session, f"{text}/m", write_meta_graph=False)
        tf.io.write_graph(graph, str(text), "graph.pbtxt")
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
        return folder, session.run(y, {"x:0": X})


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("source", ["m", "text/m"])
def test_the_graph_comes_back_without_its_authors_paths(run, source, container, tmp_path):
    wp.convert(run[0] / source, tmp_path / container)
    kept = graph_of(tmp_path / container)
    assert b"/home/ada" in graph_of(run[0] / source)
    assert not any(word in kept for word in (b"/ada", b"\\ada", b"job:localhost"))
    assert b"ApplyAdam" in kept and WORDS[0].encode() in kept
    wp.convert(tmp_path / container, tmp_path / "back.ckpt")
    np.testing.assert_array_equal(restored(tmp_path / "back.ckpt", "y:0")[0], run[1])


def test_the_saver_follows_renames_and_a_dropped_optimizer(run, tmp_path):
    wp.convert(run[0] / "m", tmp_path / "a.npz", rename={"fc": "b", "b": "fc"})
    wp.convert(tmp_path / "a.npz", tmp_path / "b.ckpt", rename={"b": "c"}, no_optimizer=True)
    assert set(wp.load(tmp_path / "b.ckpt")) == {"c/kernel", "fc"}
    np.testing.assert_array_equal(restored(tmp_path / "b.ckpt", "y:0")[0], run[1])


def test_a_frozen_graph_has_its_weights_once(run, tmp_path):
    wp.convert(run[0] / "frozen.pb", tmp_path / "a.npz")
    assert wp.load(tmp_path / "a.npz")["fc/kernel"].tobytes() not in graph_of(tmp_path / "a.npz")
    wp.convert(tmp_path / "a.npz", tmp_path / "b.ckpt")
    # TensorFlow rounds otherwise with constants than with variables, so the oracle is frozen too.
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString((run[0] / "frozen.pb").read_bytes()), name="")
        wanted = session.run("y:0", {"x:0": X})
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.import_meta_graph(f"{tmp_path}/b.ckpt.meta")
        np.testing.assert_array_equal(session.run("y:0", {"x:0": X}), wanted)


@pytest.mark.parametrize(
    "edit", [{"exclude": "b"}, {"rules": [{"match": "kernel$", "transpose": True}]}]
)
def test_an_edit_that_makes_the_graph_untrue_drops_it(run, edit, tmp_path):
    wp.convert(run[0] / "m", tmp_path / "m.ckpt-1")
    wp.convert(run[0] / "m", tmp_path / "m.ckpt-2")
    with pytest.warns(wp.WeightpackWarning, match="left out its graph"):
        wp.convert(run[0] / "m", tmp_path / "m.ckpt-2", overwrite=True, **edit)
    assert not (tmp_path / "m.ckpt-2.meta").exists() and graph_of(tmp_path / "m.ckpt-2") is None
    wp.convert(run[0] / "m", tmp_path / "quiet.npz", no_graph=True, **edit)
    assert graph_of(tmp_path / "quiet.npz") is None


@pytest.mark.parametrize("container", CONTAINERS[:3])
def test_a_damaged_graph_spares_the_tensors(run, container, tmp_path):
    wp.convert(run[0] / "m", path := tmp_path / container)
    with wp.open(path) as archive:
        packed = archive._contents.graph.read.func.__self__.read()
    file = path / "weightpack.attachments" if path.is_dir() else path
    file.write_bytes(file.read_bytes().replace(packed, packed[::-1]))
    assert wp.diff(path, run[0] / "m").equal
    found = wp.verify(path)
    assert not found.damaged and any("its graph" in problem for problem in found.problems)
    with pytest.warns(wp.WeightpackWarning, match="Left out the graph"):
        wp.convert(path, tmp_path / "b.npz")
    assert wp.verify(tmp_path / "b.npz")


def test_a_meta_file_that_is_cut_short(run, tmp_path):
    meta = shutil.copytree(run[0], tmp_path / "run") / "m.meta"
    meta.write_bytes(meta.read_bytes()[:5000])
    assert "m.meta" in wp.verify(tmp_path / "run/m").problems[0]
    for name in ("a.npz", "a.ckpt"):
        with pytest.warns(wp.WeightpackWarning, match=r"m\.meta"):
            wp.convert(tmp_path / "run/m", tmp_path / name)


@pytest.mark.parametrize("path", sorted(GOLDEN.iterdir()), ids=lambda path: path.name)
def test_golden_files(path, tmp_path):
    assert list(wp.load(path)) == list(wp.open(path)) == ["dense/kernel"] and wp.verify(path)
    wp.convert(path, tmp_path / "m.ckpt")
    y, item = restored(tmp_path / "m.ckpt", "y:0", "item:0", first="MakeIterator")
    assert (y.tolist(), item) == ([[2, 2.5]], 1)


def test_other_readers_see_only_the_tensors():
    with np.load(GOLDEN / "graph.npz") as plain, h5py.File(GOLDEN / "graph.h5") as root:
        assert list(plain) == ["dense/kernel"] and set(root) == {".weightpack", "dense"}


@pytest.mark.parametrize(
    ("edit", "is_kept"),
    [
        ({"rename": {"model_weights/fc": "head"}}, True),
        ({"clean_names": True}, True),
        ({"exclude": "*/bias:0"}, False),
        ({"rename": lambda name: name.replace("kernel", "w")}, False),
    ],
)
def test_a_keras_configuration_stays_true_or_goes(edit, is_kept, tmp_path):
    keras = pytest.importorskip("tf_keras")
    model = keras.Sequential([keras.layers.Dense(2, "relu", name="fc", input_shape=(3,))])
    model.save(tmp_path / "m.h5")
    with nullcontext() if is_kept else pytest.warns(wp.WeightpackWarning, match="its graph"):
        edited = wp.edit(tmp_path / "m.h5", **edit)
    assert ("model_config" in edited.metadata["keras"]) == is_kept
    if is_kept:
        assert set(edited.layers[0].tensors.values()) == set(edited)

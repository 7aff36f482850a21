"""Which graph a source carries."""

import pickle
import shutil
from pathlib import Path

import pytest

import weightpack as wp

RUN = Path(__file__).parents[2] / "fixtures" / "run"


def graph_of(source, **options):
    with wp.open(source, **options) as archive:
        graph = pickle.loads(pickle.dumps(archive._contents)).graph
        return graph and (graph.form, graph.read())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([], None),
        (["model.ckpt-20.meta", "model.ckpt-0.meta", "graph.pbtxt"], "model.ckpt-20.meta"),
        (["model.ckpt-0.meta", "other.meta"], "model.ckpt-0.meta"),
        (["model.ckpt-0.meta", "model.ckpt-1.meta"], None),
        (["other.meta", "graph.pbtxt"], "graph.pbtxt"),
    ],
)
def test_a_checkpoint_finds_its_graph(files, expected, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    for name in files:
        (run / name).write_text(name)
    found = graph_of(run)
    assert (found and found[1].decode()) == expected


@pytest.mark.parametrize(
    ("data", "form"),
    [
        (b"\xef\xbb\xbf# a graph\r\nnode {\r\n}", "graph_text"),
        (b'{"class_name": "Sequential"}', "keras"),
        (b"\x0a\x07\x0a\x01x\x12\x02Op", "graph_def"),
    ],
)
def test_a_given_graph_is_told_by_its_content(data, form, tmp_path):
    (tmp_path / "given").write_bytes(data)
    assert graph_of(RUN, graph=tmp_path / "given") == (form, data)


def test_weights_are_no_graph():
    with pytest.raises(wp.UsageError, match="found only weights"):
        wp.open(RUN, graph=RUN)

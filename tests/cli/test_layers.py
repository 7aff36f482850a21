"""`ls --layers`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import weightpack as wp
from weightpack._cli import inspecting, output

MODEL = Path(__file__).parents[2] / "fixtures" / "v1.2" / "graph.npz"


def ls(*arguments):
    result = CliRunner().invoke(inspecting.ls, [*map(str, arguments), "--layers"])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("width", [None, 120, 44, 24])
def test_the_table_has_every_fact_at_any_width(width, monkeypatch):
    monkeypatch.setattr(output, "terminal_width", lambda: width)
    text = ls(MODEL)
    assert all(
        fact in " ".join(text.split()) for fact in ("dense", "(None, 2)", "relu", "6 parameters")
    )
    assert not width or max(map(len, text.splitlines())) <= width


def test_a_graph_can_be_named(tmp_path):
    wp.convert(MODEL, bare := tmp_path / "bare.npz", no_graph=True)
    assert "carries no graph" in ls(bare)
    [layer] = json.loads(ls(bare, "--graph", MODEL, "--json"))["layers"]
    assert layer["tensors"] == {"kernel": "dense/kernel"}
    assert (layer["settings"]["activation"], layer["parameters"]) == ("relu", 6)

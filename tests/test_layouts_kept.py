"""A layout, and what else is known about a tensor, survives each writer, merge and edit."""

import json
import math

import numpy as np
import pytest

import weightpack as wp
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents, Note

ENDINGS = ["", ".npz", ".h5", ".safetensors"]
MATRIX = np.arange(6, dtype="float32").reshape(2, 3)
DETAILED = {
    "w": Note(kind="dense", layout="flax", settings={"epsilon": 1e-3, "limit": math.inf}),
    "m": Note("slot", "w", "m", "optimizer", kind="keras.Adam"),
}


def archive(names, layout=None, notes=None, **facts):
    tensors = {name: as_tensor(MATRIX, name) for name in names}
    return wp.Archive(Contents(tensors, dict(notes or {}), layout=layout, **facts))


def facts(source):
    with wp.open(source) as opened:
        contents = opened._contents
        return {name: (contents.note(name), contents.layout_of(name)) for name in opened}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("layout", ["tf", "torch", "flax", "given"])
def test_each_writer_keeps_layouts_and_details(tmp_path, ending, layout):
    source, path = archive(["w", "m", "plain"], layout, DETAILED), tmp_path / f"a{ending}"
    wp.save(path, source)
    assert facts(path) == facts(source)
    assert wp.verify(path).ok


def test_only_new_facts_raise_the_version(tmp_path):
    for notes, version in [({}, "1.0"), (DETAILED, "1.1")]:
        wp.save(tmp_path / "a", archive("wm", "torch", notes))
        header = json.loads((tmp_path / "a/weightpack.json").read_text())
        assert header["version"] == version
        assert ("details_checksum" in header) == bool(notes)


@pytest.mark.parametrize(
    ("old", "new"), [("dense", "dunce"), ('"kind"', '"kine"'), ("details_", "retails_")]
)
def test_damage_to_details_is_found(tmp_path, old, new):
    wp.save(tmp_path / "a", archive("wm", None, DETAILED))
    path = tmp_path / "a/weightpack.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(wp.DamagedError, match="details_checksum"):
        wp.open(tmp_path / "a")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"checksum": None}))
    assert wp.verify(tmp_path / "a").ok
    path.write_text(path.read_text().replace("0.001", '"small"'))
    with pytest.raises(wp.DamagedError, match=r"numbers.*'settings' of 'w'"):
        wp.open(tmp_path / "a")

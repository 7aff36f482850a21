"""Train, save, restore in a new process and train on: the same bits as an unbroken run."""

import numpy as np
import pytest
from helpers import CONTAINERS, SUPPORT, assert_same, keras_of, python

KINDS = ["graph", *(f"{kind}{n}" for kind in ("keras", "module", "mirrored") for n in (2, 3))]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    for process in ("first", "second"):
        python(SUPPORT / "resuming.py", process, folder)
    return folder


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", KINDS)
def test_bit_for_bit(results, kind, container):
    if kind != "graph":
        keras_of(kind[-1])
    resumed, unbroken = (np.load(results / kind / f"end-{n}.npz") for n in (container, "unbroken"))
    assert len(unbroken) >= 3
    assert_same(resumed, unbroken)

"""Keras 3 passes the same tests on PyTorch and on JAX, where TensorFlow can't be imported.

A process has one backend, so each gets its own. WEIGHTPACK_ALL_ROWS=1 runs more than a sample.
"""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from conformance_suite import ALL_ROWS
from helpers import python

HERE = Path(__file__).parent
WITHOUT_TENSORFLOW = "import sys, pytest; sys.modules['tensorflow'] = None; sys.exit(pytest.main())"
SAMPLE = (
    "-BatchNormalization- or -Bidirectional- or -Normalization- or -Dense- "
    "or -Adam-amsgrad- or -RMSprop-both- or -LossScaleOptimizer-capture"
)


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras3_on_another_backend(backend):
    if not (find_spec(backend) and find_spec("keras")) or version("keras").startswith("2."):
        pytest.skip(f"Needs Keras 3 and {backend}")
    rows = "keras3" if ALL_ROWS else f"keras3 and ({SAMPLE})"
    files = [HERE / f"test_conformance_{part}.py" for part in ("layers", "optimizers")]
    options = ["-q", "--numprocesses=0", "-p", "no:cacheprovider", f"-k={rows}"]
    done = python("-c", WITHOUT_TENSORFLOW, *files, *options, env={"KERAS_BACKEND": backend})
    assert " passed" in done.stdout

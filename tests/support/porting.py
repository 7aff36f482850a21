"""Ports a model, and loads the written code as a user would."""

import importlib.util
import subprocess
from pathlib import Path

import numpy as np

import weightpack as wp


def ported(source, folder, **keywords):
    """What the written `load()` gives. The keywords are those of `wp.port`."""
    wp.port(source, folder, **keywords)
    spec = importlib.util.spec_from_file_location("model", Path(folder) / "model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.load()


def assert_like(model, cases, folder, tolerance=1e-4):
    """It gives each case's outputs, all of its parameters learn, and its code passes ruff."""
    import torch
    from ruff.__main__ import find_ruff_bin

    for inputs, outputs in cases:
        found = model(*map(torch.tensor, inputs))
        found = found if isinstance(found, tuple) else (found,)
        for n, (tensor, wanted) in enumerate(zip(found, outputs, strict=True)):
            assert tensor.shape == np.shape(wanted), f"output {n}"
            assert tensor.is_floating_point() == (wanted.dtype.kind == "f"), f"output {n}"
            np.testing.assert_allclose(tensor.detach(), wanted, tolerance, tolerance, True, f"{n}")
    if trained := [each for each in model.parameters() if each.requires_grad]:
        sum(each.sum() for each in found).backward()
        assert all(each.grad is not None for each in trained)
    for job in (["check", "--extend-select=I,B"], ["format", "--diff"]):
        arguments = [find_ruff_bin(), *job, "--isolated", "--no-cache", Path(folder) / "model.py"]
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert not done.returncode, done.stdout

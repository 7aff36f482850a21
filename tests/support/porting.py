"""Ports a model, and loads the written code as a user would."""

import importlib.util
from pathlib import Path

import weightpack as wp


def ported(source, folder, **keywords):
    """What the written `load()` gives. The keywords are those of `wp.port`."""
    wp.port(source, folder, **keywords)
    spec = importlib.util.spec_from_file_location("model", Path(folder) / "model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.load()

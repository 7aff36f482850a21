"""Runs the examples of a page as a reader would paste them: in order, in one session."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from servers import s3_server

EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_OPTIONAL = re.compile(r"^import (flax|jax|optax|torch|tf_keras)\b", re.MULTILINE)
_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_ENDPOINT_URL": "endpoint_url",
}


def text_of(page):
    return page.read_text("utf-8")


def run_examples(page, folder, monkeypatch):
    """From the first example that needs a missing package, the rest is skipped."""
    examples = EXAMPLE.findall(text_of(page))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with ExitStack() as stack:
        if any("s3://" in code for _, code in examples):
            options = stack.enter_context(s3_server(folder))
            for variable, option in _CREDENTIALS.items():
                monkeypatch.setenv(variable, options[option])
        namespace = {}
        for language, code in examples:
            if language == "sh":
                monkeypatch.chdir(_run_in_shell(code))
            else:
                _skip_unless_installed(code)
                exec(compile(code, page.name, "exec"), namespace)


def _run_in_shell(code):
    """Gives the folder that the shell ends in."""
    output = subprocess.check_output(["sh", "-ec", f"{code}echo; pwd"], encoding="utf-8")
    return output.splitlines()[-1]


def _skip_unless_installed(code):
    for package in _OPTIONAL.findall(code):
        pytest.importorskip(package)
    if "wp.keras." in code:
        pytest.importorskip("keras", minversion="3")

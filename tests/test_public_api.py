"""The library as `help()`, a prompt and an editor show it."""

import dataclasses
import doctest
import importlib
import importlib.util
import inspect
import pickle
import re
import subprocess
import sys
import typing
import warnings
from functools import cached_property

import numpy as np
import pytest

import weightpack as wp

FRAMEWORKS = {
    "jax": "jax",
    "keras": "keras",
    "tensorboard": "tensorboard",
    "tf": "tensorflow",
    "torch": "torch",
}
MODULES = ["weightpack", "weightpack.names", *(f"weightpack.{name}" for name in FRAMEWORKS)]
TENSORS = {"w": np.ones(2)}


def definitions(module_name):
    """Each public function and class, and what we define of each class's public members."""
    if framework := FRAMEWORKS.get(module_name.rpartition(".")[2]):
        version = getattr(pytest.importorskip(framework), "__version__", "2")
        if framework == "keras" and version.startswith("2"):
            pytest.skip("needs Keras 3")
    module = importlib.import_module(module_name)
    yield module_name, module
    for name in module.__all__:
        if not inspect.ismodule(value := getattr(module, name)):
            yield name, value
        for base in getattr(value, "__mro__", ()):
            for key, member in vars(base).items() if "weightpack" in base.__module__ else ():
                if isinstance(member, property | cached_property):
                    member = getattr(member, "fget", None) or member.func
                if inspect.isfunction(member) and not key.startswith("_"):
                    yield f"{name}.{key}", member


def entries(definition, *sections):
    text = inspect.getdoc(definition)
    found = re.findall(rf"^(?:{'|'.join(sections)}):\n((?: .*\n?)+)", text, re.M)
    return re.findall(r"^    (\w+): ", "".join(found), re.M)


def parameters(definition):
    if definition is wp.Archive or getattr(definition, "__mro__", [None] * 2)[-2] is BaseException:
        return list(vars(definition).get("__annotations__", ()))  # users construct neither
    names = inspect.signature(definition).parameters
    return [name for name in names if name != "self" and not name.startswith("_")]


@pytest.mark.parametrize("module", MODULES)
def test_each_name_is_documented(module):
    for name, definition in definitions(module):
        assert definition.__doc__, name
        if inspect.ismodule(definition):
            continue
        assert entries(definition, "Args", "Attributes") == parameters(definition), name
        for error in entries(definition, "Raises"):
            assert error in (*wp.__all__, "KeyError", "TypeError"), name
        if not name.startswith("Callback."):  # only Keras calls those
            assert "Example:\n" in definition.__doc__, name
        owner, _, member = name.partition(".")
        is_property = inspect.isdatadescriptor(getattr(getattr(wp, owner, None), member, None))
        gives = typing.get_type_hints(definition).get("return", type(None)) is not type(None)
        if gives and not is_property and name != "Checkpoint.config":
            assert re.search("(Returns|Yields):\n", definition.__doc__), name


@pytest.mark.parametrize("module", MODULES)
def test_each_example_runs_in_an_empty_folder(module, tmp_path, monkeypatch):
    runner, output = doctest.DocTestRunner(verbose=False), []
    for name, definition in definitions(module):
        if "import torch" in definition.__doc__ and not importlib.util.find_spec("torch"):
            continue
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        test = doctest.DocTestParser().get_doctest(definition.__doc__, {}, name, None, 0)
        runner.run(test, out=output.append)
    assert runner.tries
    assert not runner.failures, "".join(output)


@pytest.mark.parametrize("module", MODULES)
def test_each_name_has_its_public_home_and_hints_that_resolve(module):
    for name, definition in list(definitions(module))[1:]:
        hints = typing.get_type_hints(definition)
        if inspect.isclass(definition):
            hints |= typing.get_type_hints(definition.__init__)
        assert not any(isinstance(hint, str | typing.ForwardRef) for hint in hints.values())
        if "." not in name:
            assert definition.__module__ == module
            assert pickle.loads(pickle.dumps(definition)) is definition


@pytest.mark.parametrize("are_installed", [True, False])
def test_looking_at_the_package_loads_no_framework(are_installed):
    script = f"""
import inspect, pydoc, sys
frameworks = {FRAMEWORKS}
if not {are_installed}:
    sys.modules.update(dict.fromkeys(frameworks.values()))
import weightpack as wp
from weightpack import *
assert not frameworks.keys() & globals().keys()
public = {{name for name, _ in inspect.getmembers(wp) if not name.startswith("__")}}
assert public == {{*wp.__all__, *frameworks}}
text = pydoc.plain(pydoc.render_doc(wp))
assert all(hasattr(wp, name) and name in text for name in public)
assert not any(map(sys.modules.get, frameworks.values()))
if {are_installed}:
    assert "Args:" in pydoc.render_doc(wp.tensorboard)
else:
    try:
        sys.exit(wp.torch.restore)
    except ImportError as error:
        assert "weightpack[torch]" in str(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_mistyped_edit_is_named_before_anything_is_opened(tmp_path):
    with pytest.raises(TypeError, match="edit.*'exlude'. Did you mean 'exclude'.*clean_names"):
        wp.edit(tmp_path / "absent", exlude="w")
    with pytest.raises(TypeError, match="convert.*'dtyp'. Did you mean 'dtype'.*overwrite"):
        wp.convert(tmp_path / "absent", tmp_path / "a.npz", dtyp="float16")


def test_reprs_tell_the_gist_and_stay_short(tmp_path):
    many = {f"layer{n}/{'w' * 500}": np.ones(1) for n in range(300)}
    names = list(many)
    comparison = importlib.import_module("weightpack._traces.comparison")
    row = comparison.LayerDiff("a", "b", 0.0, 0.0, False)
    for value, gist in [
        (wp.open(many).info, "300 tensors"),
        (wp.diff(many, TENSORS), "added: 'w'; removed: 'layer0/"),
        (wp.Verification(names, names), "problem 1 of 300"),
        (wp.Report(missing=[name[:9] for name in names * 9]), "2,700 missing"),
        (wp.TraceDiff(True, None, None, [row] * 3000, 0.0), "The traces agree"),
        (wp.CheckpointManager(tmp_path, keep_last=2), "keep_last=2"),
    ]:
        assert gist in repr(value)
        assert len(repr(value)) < 10_000


def test_results_and_errors_survive_pickling():
    result = wp.diff(TENSORS, {"w": np.zeros(2)})
    assert dataclasses.asdict(pickle.loads(pickle.dumps(result))) == dataclasses.asdict(result)
    assert type(pickle.loads(pickle.dumps(wp.DamagedError("cut short")))) is wp.DamagedError


def test_warnings_point_at_the_callers_line(tmp_path):
    for step in (1, 2):
        wp.save(tmp_path / f"{step}.npz", {f"w{step}": np.ones(1)}, step=step)
    wp.save(tmp_path / "secret.npz", TENSORS, metadata={"hub_token": "not a real one"})
    run = wp.CheckpointManager(tmp_path / "run", keep_best=1)
    for call in [
        lambda: wp.average([TENSORS]),
        lambda: wp.load([tmp_path / "1.npz", tmp_path / "2.npz"]),  # in a context manager
        lambda: wp.convert(tmp_path / "secret.npz", tmp_path / "a.ckpt"),
        lambda: [run.save(1, TENSORS, metrics={"accuracy": 1}), run.best()],
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", wp.WeightpackWarning)
            call()
        places = {(w.filename, w.lineno) for w in caught if w.category is wp.WeightpackWarning}
        assert places == {(__file__, call.__code__.co_firstlineno)}

"""`port`: from a source with a graph to a folder with a PyTorch model."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weightpack._archive import OneSource, Source
from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import ExistsError, UsageError, some, warn
from weightpack._core.public import public
from weightpack._formats import writing
from weightpack._formats.payloads import WriteOptions
from weightpack._graph import reading, training_call
from weightpack._graph.running import extracting, feeding, own_ends, refusals
from weightpack._graph.running.naming import edge_called
from weightpack._graph.running.program import Program
from weightpack._port import ancestry, checking, grouping, printing, recipes, translating
from weightpack._port.classes import Classes
from weightpack._port.rules import RULES
from weightpack._port.steps import Block, Recipe
from weightpack._port.trials import Trials
from weightpack._running import Outputs, Runner, names_in, runner_of
from weightpack._storage import Location, PathLike, StorageOptions, locate

MODEL = "model.py"
_SHORT = 150  # lines. A longer model is written again, more compactly.
_MANY_LAYERS = 2000
_WORTH_IT = 1.25  # times as short as the plainer style


@public
def port(
    source: Source,
    folder: PathLike,
    *,
    example: Any = None,
    inputs: Outputs = None,
    outputs: Outputs = None,
    graph: OneSource | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> float | None:
    """Write the model that a source carries as PyTorch code, with its weights, and check it.

    The folder gets `model.py`, which defines `Model` and `load()`, and `weights.safetensors`.
    `forward` takes the inputs in order and in the original's layout.

    Args:
        source: Anything that `open` takes.
        folder: A local folder to make.
        example: Inputs as `run` takes them. Without it they are made up, from the graph's shapes.
        inputs: The names of the tensors that `forward` takes. By default they are the model's own.
        outputs: The names of those that it returns. By default they are the model's own.
        graph: The model's graph, for a source that carries none.
        overwrite: Replace an earlier port.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        The largest error against `run`, relative to an output's largest value. Without PyTorch it
        is None, and a warning says that the port is unchecked.

    Raises:
        ExistsError: The folder exists, and may not be replaced.
        UsageError: There is no graph, a name is unknown, or the example does not fit.
        UnsupportedError: Some ops can't be written in PyTorch, or the written model differs.

    Example:
        >>> import keras
        >>> import torch
        >>> import weightpack as wp
        >>> keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")]).save("a.keras")
        >>> wp.port("a.keras", "ported") < 1e-5
        True
    """
    destination = locate(folder, None) if "://" not in str(folder) else None
    if destination is None:
        raise UsageError("Expected a local folder for the port, found a URL. Copy it there later.")
    _check_replaceable(destination, overwrite)
    with runner_of(source, graph, storage_options) as runner, reading.checking(runner.contents):
        contents = runner.contents
        unstated = training_call.add_rates(runner.graph, contents)
        program, trials = _tried(runner, example, names_in(inputs), names_in(outputs))
        flat = translating.translated(program.extract, trials)
        code, classes = _shortest(flat, contents, program, trials)
        floats = np.float64 if trials.is_double else np.float32
        weights, made_by = _weights(classes, contents, floats)
        used = {op.attributes["tensor"] for op in program.extract.ops if op.type == "Weight"}
        _warn_of_training(program.extract, unstated, contents.origin)
        record = ancestry.record_of(contents, runner.graph, used)
    tensors = {name: as_tensor(value, name) for name, value in weights.items()}
    stored = Contents(
        dict(tensors),
        metadata={recipes.KEY: made_by, ancestry.KEY: record},
        layout="torch",
        step=contents.step,
    )
    destination = destination.limited_to(contents.readers)
    with destination.exclusive(), destination.commit_folder(replace=overwrite) as aside:
        _check_replaceable(destination, overwrite)
        writing.write(stored, aside / printing.WEIGHTS, "safetensors", WriteOptions(True, False))
        with (aside / MODEL).create() as sink:
            sink.write(code.encode())
        aside.sync([MODEL])
        if checking.is_possible():
            file = os.fspath((aside / MODEL).address)
            return checking.largest_error(file, trials.each, contents.origin)
    warn(
        f"{destination} is unchecked, since PyTorch is not installed. To check it, run "
        "pip install 'weightpack[torch]', and then port it again with --force (overwrite=True)."
    )
    return None


def _warn_of_training(extract: extracting.Extract, unstated: Sequence[str], origin: str) -> None:
    """Says where the port will train otherwise than the original."""
    noise = (op for op in extract.graph.ops.values() if "in_training" in op.attributes)
    lost = [f"the {op.attributes['in_training']} {op.layer!r}" for op in noise]
    cells = (op for op in extract.ops if "recurrent_dropout" in op.attributes)
    if lost := lost + [f"the recurrent_dropout of {op.layer!r}" for op in cells]:
        more = f" and {len(lost) - 3:,} more" * (len(lost) > 3)
        warn(
            f"{origin}: the port will train without {', '.join(lost[:3])}{more}, which torch.nn "
            f"lacks. If you need that, add it to {MODEL}. The outputs in eval mode are the same."
        )
    if unstated:
        warn(
            f"{origin} does not state how to train {' and '.join(unstated[:3])}. So the port lacks "
            "that dropout, or has PyTorch's momentum. To train it as before, port the model's "
            f".keras or .h5 file, or add the rates to {MODEL}."
        )


def _check_replaceable(folder: Location, overwrite: bool) -> None:
    present = set(folder.names() or ())
    if folder.is_file() or (others := present - {MODEL, printing.WEIGHTS, "__pycache__"}):
        found = "is a file" if folder.is_file() else f"holds {some(sorted(others))}"
        raise ExistsError(f"{folder} {found}, so a port never replaces it. Choose a new folder.")
    if present and not overwrite:
        raise folder.already_exists()


def _tried(
    runner: Runner, example: Any, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> tuple[Program, Trials]:
    graph = runner.graph

    def own() -> list[str]:
        return list(inputs or own_ends.own_inputs(graph, outputs))

    examples = {} if example is None else feeding.named_inputs(graph, example, own)
    by_edge = {edge_called(graph, name, graph.inputs): name for name in examples}
    given: dict[str, Array | None] = {}
    for name in own() if inputs or not examples else ():
        given[name] = examples.pop(by_edge.get(edge_called(graph, name, graph.inputs), ""), None)
    extract = extracting.extract(graph, given | examples, outputs)
    if unused := [name for name in inputs or () if name not in extract.inputs]:
        raise UsageError(
            f"{graph.origin}: the outputs don't depend on {some(unused)}. Leave that out."
        )
    if any(map(refusals.problem_of, extract.ops)):
        reading.refuse_other_model(graph, runner.contents, extract.ops)
        known = {*RULES, *refusals.STRUCTURE}
        found = {
            op: refusals.problem_of(op) or op.type * (op.type not in known) for op in extract.ops
        }
        refusals.refuse(extract, {op: what for op, what in found.items() if what}, "ported")
    program = Program(extract, runner.contents, keeps_weights=True)
    if not extract.inputs:
        raise UsageError(f"{graph.origin}: the outputs need no input. Choose one with --input.")
    return program, Trials(program, given | examples)


def _shortest(
    flat: Block, contents: Contents, program: Program, trials: Trials
) -> tuple[str, Classes]:
    name = re.sub(r"[^\w.-]+", "_", contents.origin.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    takes = " and ".join(str(trials.shape(op[0])) for op in program.extract.inputs.values())
    gives = " and ".join(str(trials.shape(edge)) for edge in program.extract.outputs.values())
    about = [f"Takes {takes}, and gives {gives}."]
    choices: list[tuple[float, str, Classes]] = []
    # With so many layers, a line for each block is too long already.
    for style in grouping.STYLES[len(flat.modules) > _MANY_LAYERS :]:
        classes = Classes(grouping.grouped(flat, style))
        code = printing.module_text(
            classes, f"A PyTorch port of {name[-50:]}.", about, trials.is_double
        )
        if code.count("\n") <= _SHORT:
            return code, classes
        choices.append((code.count("\n") * _WORTH_IT ** len(choices), code, classes))
    return min(choices, key=lambda choice: choice[0])[1:]


def _weights(
    classes: Classes, contents: Contents, floats: type[np.floating[Any]]
) -> tuple[dict[str, Array], Mapping[str, Recipe]]:
    weights, made_by = {}, {}
    for path, module in printing.named_modules(classes, classes.each[-1].block):
        for attribute, part in (module.recipes | module.constants).items():
            name = f"{path}.{attribute}".rstrip(".")
            if isinstance(part, dict):
                made_by[name] = part
                value = recipes.value_of(part, lambda source: contents.tensors[source].shape)
                part = value.compute(lambda source: contents.tensors[source].read())
            dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(part.dtype.kind, floats)
            weights[name] = np.asarray(part, dtype, order="C")
    return weights, made_by

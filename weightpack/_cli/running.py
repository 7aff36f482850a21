"""The commands that use a model's graph."""

import gc
import os
import shlex
import warnings
from typing import Any

import click

from weightpack import _api
from weightpack._cli import options, output
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError, some
from weightpack._formats import writing
from weightpack._formats.payloads import WriteOptions
from weightpack._storage import StorageOptions, locate

_SHOWN_VALUES = 100

_outputs = click.option(
    "--output", "outputs", metavar="NAME", multiple=True, help="A tensor to compute."
)


@click.command()
@click.argument("source")
@click.option(
    "--input",
    "inputs",
    metavar="[NAME=]FILE.npy",
    multiple=True,
    required=True,
    help="An array, and the tensor that it stands for.",
)
@_outputs
@options.graph
@click.option("--save", metavar="FILE.npz", help="Write the outputs here, and print only shapes.")
@options.force
@options.storage
def run(
    source: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    graph: str | None,
    save: str | None,
    force: bool,
    storage_options: StorageOptions,
) -> None:
    """Run the model that SOURCE carries, for inference, with NumPy alone.

    Any tensor of its graph can be an input or an output. Without names, they are the model's own.

    \b
    Examples:
      weightpack run saved_model/ --input image.npy
      weightpack run model.ckpt --input X=wave.npy --output logits --save out.npz
    """
    import numpy as np

    from weightpack import _running

    if save is not None:
        writing.choose(locate(save, storage_options), None, WriteOptions(force, False))
    arrays = _arrays(inputs, storage_options)
    found = _running.run(
        source, arrays, outputs=outputs or None, graph=graph, storage_options=storage_options
    )
    if save is not None:
        _api.save(save, found, overwrite=force, storage_options=storage_options)
    for name, value in found.items():
        output.say(f"{name}  {value.dtype} {value.shape}")
        if save is None:
            output.paragraph(*np.array2string(value, threshold=_SHOWN_VALUES).splitlines())


@click.command()
@click.argument("source")
@click.argument("folder")
@click.option(
    "--input",
    "inputs",
    metavar="NAME[=FILE.npy]",
    multiple=True,
    help="A tensor that the model is to take, and an example of it.",
)
@_outputs
@options.graph
@options.force
@options.storage
def port(
    source: str,
    folder: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    graph: str | None,
    force: bool,
    storage_options: StorageOptions,
) -> None:
    """Write the model that SOURCE carries as PyTorch code, with its weights, and check it.

    FOLDER gets model.py and weights.safetensors. If PyTorch is installed, the written model is run
    beside the original, and nothing is written unless they agree.

    \b
    Examples:
      weightpack port model.keras ported/
      weightpack port speech.pb ported/ --input Mfcc=features.npy --output logits
    """
    from weightpack._port import porting

    gc.disable()  # a large graph is very many objects, and all of them are needed to the end
    pairs = [item.partition("=")[::2] for item in inputs]
    example: Any = {name: _array(path, storage_options) for name, path in pairs if path}
    if inputs and all(os.path.isfile(item) for item in inputs):  # as `run` takes them
        pairs, example = [], _arrays(inputs, storage_options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is unchecked")
        error = porting.port(
            source,
            folder,
            example=example or None,
            inputs=[name for name, _ in pairs] or None,
            outputs=outputs or None,
            graph=graph,
            overwrite=force,
            storage_options=storage_options,
        )
    output.say(f"Wrote {os.path.join(folder, porting.MODEL)}, and its weights beside it.")
    if error is not None:
        output.say(f"Checked against the original: the largest error is {error:.1e}.")
        return
    given = [source, folder, *(f"--input={each}" for each in inputs)]
    given += [*(f"--output={each}" for each in outputs), *[f"--graph={graph}"] * bool(graph)]
    output.say("It is unchecked, since PyTorch is not installed. To check it, run:")
    again = shlex.join(each if "://" not in each else "URL" for each in given)  # it may be signed
    output.say(f"  pip install 'weightpack[torch]' && weightpack port {again} --force")


def _arrays(given: tuple[str, ...], storage_options: StorageOptions) -> Any:
    """A dict by name, or a tuple if there are no names."""
    pairs = [
        item.split("=", 1) if "=" in item and not os.path.exists(item) else ("", item)
        for item in given
    ]
    arrays = [(name, _array(path, storage_options)) for name, path in pairs]
    if not any(name for name, _ in pairs):
        return tuple(array for _, array in arrays)
    if len(named := dict(arrays)) < len(arrays) or "" in named:
        raise click.BadParameter("give each a name of its own, or none", param_hint="'--input'")
    return named


def _array(path: str, storage_options: StorageOptions) -> Array:
    arrays = _api.load(path, storage_options=storage_options)
    if len(arrays) != 1:
        raise UsageError(
            f"{path}: expected one array as an input, found {some(arrays) or 'none'}. "
            "Save each with numpy.save."
        )
    return next(iter(arrays.values()))

"""Tells a destination's format by its ending, and writes it."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from weightpack._core import limits, nesting
from weightpack._core.contents import Contents
from weightpack._core.errors import ExistsError, UnsupportedError, UsageError, some
from weightpack._formats import resolving
from weightpack._formats.containers import directory, h5, npz
from weightpack._formats.foreign import safetensors
from weightpack._formats.foreign.tensorflow import bundle_writer
from weightpack._formats.foreign.torch import writer as torch_writer
from weightpack._formats.payloads import WriteOptions
from weightpack._storage import Location


class Writer(NamedTuple):
    ending: str
    """A regular expression, for the lower-case ending of a destination's name."""
    write: Callable[[Contents, Location, WriteOptions], None]
    is_one_file: bool = True
    compresses: bool = False


WRITERS = {
    "directory": Writer("", directory.write, is_one_file=False),
    "npz": Writer(r"\.npz", npz.write, compresses=True),
    "h5": Writer(r"\.h5|\.hdf5", h5.write, compresses=True),
    "safetensors": Writer(r"\.safetensors", safetensors.write),
    "pytorch": Writer(r"\.pt|\.pth|\.bin", torch_writer.write),
    "checkpoint": Writer(r"\.ckpt(-\d+)?", bundle_writer.write, is_one_file=False),
}
_SPLIT_CHARACTER = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")
_SYNONYMS = {"dir": "directory", "hdf5": "h5", "ckpt": "checkpoint", "tensorflow": "checkpoint"}
_SYNONYMS |= dict.fromkeys(("pt", "pth", "torch"), "pytorch")
_BY_KERAS = (
    "build the model, call weightpack.keras.restore(source, model) (in Keras 2, "
    "weightpack.tf.restore), and then"
)
_NOT_WRITTEN = {
    ".weights.h5": ("Keras", f"{_BY_KERAS} model.save_weights(path)"),
    ".keras": ("Keras", f"{_BY_KERAS} model.save(path)"),
    ".msgpack": ("Flax", "pass what weightpack.jax.restore gives to flax.serialization.to_bytes"),
    ".onnx": ("ONNX", "restore the weights into the model, and export that to ONNX"),
    ".pt2": ("torch.export", "call weightpack.torch.restore, and then torch.export.save"),
    ".tflite": ("TFLite", "call weightpack.tf.restore, and then use tf.lite.TFLiteConverter"),
}
"""Endings of formats that depend on the model: whose each is, and how to get such a file."""


def format_named(name: str) -> str:
    plain = str(name).lower().removeprefix(".")
    if (plain := _SYNONYMS.get(plain, plain)) not in WRITERS:
        raise UsageError(f"Unknown format {name!r}. Choose one of: {', '.join(WRITERS)}.")
    return plain


def choose(destination: Location, requested: str | None, options: WriteOptions) -> str:
    """The format to write. This makes the checks that need no source, so they come first."""
    if str(destination) == "-":
        raise UsageError(
            "Expected a path as the destination, found '-': weights can't be written to standard "
            "output. Give a name such as weights.npz."
        )
    for ending, (tool, way) in _NOT_WRITTEN.items():
        if destination.name.lower().endswith(ending):
            raise UsageError(
                f"{destination} is named as a file of {tool}, which can't be written from weights "
                f"alone. To get one, {way}. Or choose another ending, such as .safetensors."
            )
    name = _format_by_ending(destination) if requested is None else format_named(requested)
    if name != "pytorch" and re.fullmatch(WRITERS["pytorch"].ending, _ending(destination)):
        raise UsageError(
            f"{destination} is named as a PyTorch file, and torch.load could not read it as "
            f"{name}. Choose another ending, or leave the format out."
        )
    if options.compress and not WRITERS[name].compresses:
        raise UsageError(f"{destination}: only npz and h5 can be compressed, and this is {name}.")
    if options.executor is not None and name != "directory":
        raise UsageError(
            f"{destination}: workers can share the writing of a directory, but not of one {name} "
            "file. Write a directory, or pass no executor."
        )
    if (whole := resolving.whole_of(destination)).name != destination.name:
        raise UsageError(
            f"{destination} has the name of a part of {whole}, and would be read as that. "
            "Choose another destination."
        )
    if WRITERS[name].is_one_file:
        if destination.is_file():
            if not options.overwrite:
                raise destination.already_exists()
        elif destination.is_local and destination.exists():
            raise ExistsError(
                f"{destination} is a directory or a device, and a file never replaces one. "
                "Choose another destination."
            )
    return name


def settle(
    contents: Contents, destination: Location, requested: str | None, options: WriteOptions
) -> str:
    """`choose`, once the source is known. Lightning and TensorFlow both use the ending .ckpt."""
    is_named_so = contents.format == nesting.FORMAT and contents.origin.lower().endswith(".ckpt")
    is_lightning = is_named_so or (
        nesting.LIGHTNING in contents.metadata and not contents.is_tf_checkpoint
    )
    if requested is None and is_lightning and _ending(destination) == ".ckpt":
        requested = "pytorch"
    return choose(destination, requested, options)


def write(contents: Contents, destination: Location, format: str, options: WriteOptions) -> None:
    _check_readable(contents, destination)
    writer = WRITERS[format]
    destination = destination.limited_to(contents.readers)
    # One file is committed by one rename, so its writers have no need to take turns.
    # Nor have those of a remote directory, which has a claim inside it.
    is_alone = writer.is_one_file or (format == "directory" and not destination.is_local)
    with nullcontext() if is_alone else destination.exclusive():
        writer.write(contents, destination, options)


def _check_readable(contents: Contents, destination: Location) -> None:
    """Refuse now what every reader would refuse later, or would read as something else."""
    tensors = contents.tensors
    limits.check_names(destination, tensors)
    if "" in tensors:
        raise UsageError(f"{destination}: a tensor has an empty name. Give it one.")
    if split := [name for name in tensors if not name.isascii() and _SPLIT_CHARACTER.search(name)]:
        raise UnsupportedError(
            f"{destination}: expected text as names, found surrogate pairs in {some(split)}. "
            "Rename them."
        )
    for shape, name in {tensor.shape: name for name, tensor in tensors.items()}.items():
        limits.checked_shape(destination, name, map(int, shape))


def _ending(destination: Location) -> str:
    stem, dot, last = destination.name.lower().rpartition(".")
    return dot + last if stem else ""


def _format_by_ending(destination: Location) -> str:
    ending = _ending(destination)
    for name, writer in WRITERS.items():
        if re.fullmatch(writer.ending, ending):
            return name
    raise UsageError(
        f"{destination} has the unknown ending {ending!r}. Use .npz, .h5, .hdf5, .safetensors, "
        ".pt, .ckpt, .ckpt-N, or none for a directory; or name the format with --format."
    )

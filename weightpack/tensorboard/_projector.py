"""Writes an embedding for TensorBoard's projector."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from weightpack import names
from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import STRING, Array
from weightpack._core.errors import UsageError, printable
from weightpack._core.public import public
from weightpack._core.tensor import crc32c
from weightpack._storage import Location, PathLike, locate
from weightpack.tensorboard import _labels, _sprite

_CONFIG = "projector_config.pbtxt"
_BLOCK = 1 << 16


@public
def projector(
    embedding: Any,
    logdir: PathLike,
    *,
    name: str = "embedding",
    labels: Any = None,
    images: Any = None,
) -> None:
    """Add an embedding to a log directory, for TensorBoard's projector.

    Args:
        embedding: A 2-D array, with a row for each point.
        logdir: TensorBoard's log directory, as a path or a URL.
        name: What TensorBoard calls it. An earlier embedding of this name is replaced.
        labels: A list, a dict of columns, or the path of a text, TSV or CSV file.
        images: Grey or colour pictures as arrays, or the path of a file with one array of them.

    Raises:
        UsageError: The embedding is not 2-D and finite, or the labels or images don't fit it.
        StorageError: The disk or the network failed.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.tensorboard.projector(np.eye(3), "logs", labels=["cat", "dog", "owl"])
    """
    points, name = _points(embedding, name), printable(name)
    metadata = None if labels is None else _labels.tsv(labels, len(points)).encode()
    sheet, side = (None, 0) if images is None else _sprite.sheet(images, len(points))
    folder = locate(logdir)
    # The checksum keeps names apart that differ only in what a file name can't hold.
    stem = f"{names.file_names([name])[name].removesuffix('.npy')}-{crc32c(name.encode()):08x}"
    with folder.lock():
        config = _read_config(folder / _CONFIG)
        entry = next((e for e in config.embeddings if e.tensor_name == name), None)
        entry = config.embeddings.add() if entry is None else entry
        entry.Clear()
        entry.tensor_name, entry.tensor_path = name, f"{stem}.tsv"
        entry.tensor_shape.extend(points.shape)
        with (folder / entry.tensor_path).commit_file(replace=True) as sink:
            for block in np.array_split(points, points.size // _BLOCK + 1):
                text = io.BytesIO()
                np.savetxt(text, block, "%.9g", "\t")  # nine digits keep a float32 exact
                sink.write(text.getvalue())
        if metadata is not None:
            entry.metadata_path = _write(folder / f"{stem}.labels.tsv", metadata)
        if sheet is not None:
            entry.sprite.image_path = _write(folder / f"{stem}.png", sheet)
            entry.sprite.single_image_dim.extend([side, side])
        _write(folder / _CONFIG, text_format.MessageToString(config).encode())


def _points(embedding: Any, name: str) -> Array:
    tensor = as_tensor(embedding, f"Embedding {name!r}")
    is_real = tensor.dtype is not STRING and "complex" not in tensor.dtype.name
    if len(tensor.shape) != 2 or not tensor.nbytes or not is_real:
        raise UsageError(
            f"Embedding {name!r}: expected real numbers of shape (points, dimensions), found "
            f"{tensor.describe()}. Choose a 2-D tensor, or reshape it."
        )
    array = tensor.array.view(tensor.dtype.numpy) if tensor.array.dtype.names else tensor.array
    with np.errstate(over="ignore"):
        points = array.astype(np.float32, copy=False)
    if bad := np.flatnonzero(~np.isfinite(points).all(axis=1)).tolist():
        raise UsageError(
            f"Embedding {name!r} holds NaN or infinity, first in row {bad[0]}, and the projector "
            "can't place those. Replace them, as np.nan_to_num does."
        )
    return points


def _read_config(file: Location) -> Any:
    config = ProjectorConfig()
    try:
        text_format.Merge(file.read_whole().decode("utf-8-sig") if file.is_file() else "", config)
    except (text_format.ParseError, UnicodeError) as error:
        raise UsageError(
            f"{file} can't be read ({error}), so we can't add to it. Correct it, or use another "
            "log directory."
        ) from None
    return config


def _write(file: Location, data: bytes) -> str:
    with file.commit_file(replace=True) as sink:
        sink.write(data)
    return file.name

"""The verbs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from weightpack import _edits
from weightpack._archive import Archive
from weightpack._compare import difference, verification
from weightpack._compare.difference import Diff
from weightpack._compare.verification import Verification
from weightpack._core import plain_json, progress, threads
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import DamagedError, UsageError
from weightpack._edits.average import average as average_of
from weightpack._formats import writing
from weightpack._formats.payloads import WriteOptions
from weightpack._opening import OneSource, Opener, Source, contents_of, opened
from weightpack._storage import PathLike, StorageOptions, locate

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from typing_extensions import Unpack

    from weightpack._edits import Edits


def open(source: Source, *, storage_options: StorageOptions = None) -> Archive:
    """Open a path, a URL or a binary file object in any format that we read, or merge a list."""
    with Opener(storage_options) as opener:
        return opener.archive(opener.merged(source))


def load(
    source: Source, *, mmap: bool = False, storage_options: StorageOptions = None
) -> dict[str, Array]:
    """Read every tensor, and verify its checksum.

    With `mmap`, tensors that lie uncompressed in a local file are read-only views of it. They
    take no memory until they are used, and their checksums are not verified.
    """
    with opened(source, storage_options) as contents:
        if mmap:
            return {name: tensor.map() for name, tensor in contents.tensors.items()}
        contents.announce()
        return threads.each(lambda _, tensor: tensor.read(), contents.tensors, contents.is_local)


def save(
    destination: PathLike,
    tensors: Mapping[str, Any],
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    format: str | None = None,
    compress: bool = False,
    overwrite: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Write an Archive, or a flat or nested mapping of anything array-like.

    The destination is replaced in one step, so it is always the old archive or the new one.
    An Archive keeps its own step unless one is given, and `metadata` is added to its own.
    """
    contents = labelled(contents_of(tensors), step, metadata)
    location, options = locate(destination, storage_options), WriteOptions(overwrite, compress)
    writing.write(contents, location, writing.choose(location, format, options), options)


def convert(
    source: Source,
    destination: PathLike,
    *,
    format: str | None = None,
    overwrite: bool = False,
    compress: bool = False,
    metadata: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
    **edits: Unpack[Edits],
) -> None:
    """Stream a source into another format, a chunk at a time. It takes the keywords of `edit`.

    `metadata` is added to the source's own.
    With an `executor`, its workers read and write the tensors of a directory destination.
    """
    location = locate(destination, storage_options)
    options = WriteOptions(overwrite, compress, executor)
    format = writing.choose(location, format, options)
    with opened(source, storage_options) as contents:
        edited = _edits.apply(contents, **edits).contents
        if metadata is not None:
            edited = labelled(edited, None, metadata)
            writing.warn_of_lost_metadata(location, format, metadata)
        writing.write(progress.watched(edited), location, format, options)


def edit(
    source: Source, *, storage_options: StorageOptions = None, **edits: Unpack[Edits]
) -> Archive:
    """A lazy view of a source, with these changes made in this order.

    use_ema: put each moving average in its weight's place.
    include, exclude: glob patterns for the names to keep, or to leave out.
    no_optimizer: keep only weights and averages.
    clean_names: make names readable.
    rename: a mapping from old to new leading components, or a function of the name.
    rules: the path of a JSON file of rules, or a list of them.
    dtype: "float16", "bfloat16" or "float32", for floating-point weights.

    Slots and averages follow their weight.
    """
    with Opener(storage_options) as opener:
        return opener.archive(_edits.apply(opener.merged(source), **edits).contents)


def average(sources: Sequence[OneSource], *, storage_options: StorageOptions = None) -> Archive:
    """The mean of each floating-point weight, lazily. All else comes from the newest source."""
    with Opener(storage_options) as opener:
        return opener.archive(average_of(opener.each(sources)))


def verify(source: Source, *, storage_options: StorageOptions = None) -> Verification:
    """Read everything, and report all the damage that is found."""
    try:
        with opened(source, storage_options) as contents:
            return verification.verify(progress.watched(contents))
    except DamagedError as error:
        return Verification(damaged=list(error.tensors), problems=[str(error)])


def diff(
    a: Source,
    b: Source,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    storage_options: StorageOptions = None,
) -> Diff:
    """Compare two sources by name. Values agree where `|a - b| <= atol + rtol * |a|`."""
    if not (rtol >= 0 and atol >= 0):
        raise UsageError(f"Expected tolerances of 0 or more, found rtol={rtol} and atol={atol}.")
    with opened(a, storage_options) as first, opened(b, storage_options) as second:
        return difference.compare(progress.watched(first), second, rtol, atol)


def labelled(contents: Contents, step: Any, metadata: Mapping[str, Any] | None) -> Contents:
    """A copy with this step and metadata, which are checked before anything is written."""
    if not isinstance(metadata, Mapping | None):
        raise UsageError(f"Expected a mapping as the metadata, found {type(metadata).__name__}.")
    copied = plain_json.unpack(plain_json.pack({**contents.metadata, **(metadata or {})}), "")
    return replace(contents, step=contents.step if step is None else as_step(step), metadata=copied)


def as_step(step: Any) -> int:
    try:
        return operator.index(step.numpy() if hasattr(step, "numpy") else step)
    except TypeError:
        raise UsageError(f"Expected a whole number as the step, found {step!r:.60}.") from None

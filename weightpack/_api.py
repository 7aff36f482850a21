"""The verbs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from weightpack import _edits
from weightpack._archive import Archive, OneSource, Source
from weightpack._compare import difference, verification
from weightpack._compare.difference import Diff
from weightpack._compare.verification import Verification
from weightpack._core import plain_json, progress, provenance, threads
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.errors import DamagedError, UsageError
from weightpack._core.public import public, suggesting_keywords
from weightpack._edits import Patterns
from weightpack._edits.average import average as average_of
from weightpack._edits.plain_values import without_secrets
from weightpack._edits.renaming import Rename
from weightpack._edits.rules import Rules
from weightpack._formats import writing
from weightpack._formats.foreign.tensorflow import graph_packing
from weightpack._formats.payloads import WriteOptions
from weightpack._opening import Opener, contents_of, opened
from weightpack._storage import PathLike, StorageOptions, locate

if TYPE_CHECKING:
    from concurrent.futures import Executor
else:
    Executor = Any  # for `get_type_hints`, since the real one is slow to import


@public
def open(
    source: Source, *, graph: OneSource | None = None, storage_options: StorageOptions = None
) -> Archive:
    """Open weights in any format, without reading the tensors yet.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        graph: The model's graph, for a source that carries none: a .meta, .pb or .pbtxt file, a
            SavedModel, a Keras model or its JSON, or any source that carries one.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        An `Archive`, which reads a tensor when you look it up. Close it, or use `with`.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UnsupportedError: The source is of a kind or a size that is not read.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> with wp.open("model.npz") as archive:
        ...     archive["w"]
        array([1., 1.])
    """
    with Opener(storage_options) as opener:
        return opener.archive(opener.merged(source, graph))


@public
def load(
    source: Source, *, mmap: bool = False, storage_options: StorageOptions = None
) -> dict[str, Array]:
    """Read every tensor, and verify its checksum.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        mmap: Give read-only views of the tensors that lie uncompressed in a local file. They are
            read once for their checksums, and then take no memory until they are used.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A dict from each tensor's name to a NumPy array. If you save or restore these very arrays,
        they keep their layout.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UnsupportedError: The source is of a kind or a size that is not read.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> wp.load("model.npz")
        {'w': array([1., 1.])}
    """
    with opened(source, storage_options) as whole:
        contents = whole.without_variants()
        if mmap:
            if contents.has_checksums:
                threads.each(lambda _, tensor: tensor.check(), contents.tensors, contents.is_local)
            arrays = {name: tensor.map() for name, tensor in contents.tensors.items()}
        else:
            contents.announce()
            arrays = threads.read_all(contents.tensors, contents.is_local)
    facts = provenance.facts_of(contents)
    for name, array in arrays.items():
        provenance.remember(name, array, facts)
    return arrays


@public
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
    """Write tensors to a file or a directory.

    The destination is replaced in one step, so it is always the old archive or the new one.

    Args:
        destination: A path or a URL. Its ending gives the format: .npz, .h5, .safetensors, .pt,
            .ckpt, or none for a directory.
        tensors: An `Archive`, or a flat or nested mapping of anything array-like.
        step: The training step. An `Archive` keeps its own unless one is given.
        metadata: JSON-like data to store, added to an `Archive`'s own.
        format: "npz", "h5", "safetensors", "pytorch", "checkpoint" or "directory", where the
            ending does not tell.
        compress: Compress the tensors. Only npz and h5 can.
        overwrite: Replace a destination that exists.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Raises:
        ExistsError: The destination exists, and may not be replaced.
        UsageError: The format is unknown, or an argument is not of the kind described.
        UnsupportedError: The format can't hold one of the tensors.
        StorageError: The disk or the network failed.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"dense": {"bias": np.zeros(2)}}, step=100)
        >>> list(wp.load("model.npz"))
        ['dense/bias']
    """
    contents = labelled(without_secrets(contents_of(tensors)), step, metadata)
    location, options = locate(destination, storage_options), WriteOptions(overwrite, compress)
    format = writing.settle(contents, location, format, options)
    writing.write(contents, location, format, options)


@public
@suggesting_keywords
def convert(
    source: Source,
    destination: PathLike,
    *,
    format: str | None = None,
    overwrite: bool = False,
    compress: bool = False,
    metadata: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    use_ema: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    no_optimizer: bool = False,
    clean_names: bool = False,
    rename: Rename | None = None,
    rules: Rules | None = None,
    dtype: Any = None,
    graph: OneSource | None = None,
    no_graph: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Stream a source into another format, a chunk at a time, with any edits that `edit` makes.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        destination: A path or a URL. Its ending gives the format: .npz, .h5, .safetensors, .pt,
            .ckpt, or none for a directory.
        format: "npz", "h5", "safetensors", "pytorch", "checkpoint" or "directory", where the
            ending does not tell.
        overwrite: Replace a destination that exists.
        compress: Compress the tensors. Only npz and h5 can.
        metadata: JSON-like data to add to the source's own.
        executor: A `concurrent.futures.Executor` whose workers read and write the tensors. The
            destination must be a directory.
        use_ema: Put each moving average in its weight's place.
        include: Keep only the names that match this glob, or one of these.
        exclude: Leave out the names that match this glob, or one of these.
        no_optimizer: Keep only the weights and their moving averages.
        clean_names: Make TensorFlow's and Keras's names readable.
        rename: A mapping from old to new leading components of names, or a function of a name.
        rules: A list of rules that drop, rename, transpose, reshape, split or join tensors, such as
            `{"match": "kernel", "transpose": [1, 0]}`, or the path of a JSON file of them.
        dtype: "float16", "bfloat16" or "float32", for the floating-point weights.
        graph: The model's graph, for a source that carries none, as for `open`.
        no_graph: Leave out the graph, or the configuration of a Keras model.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UnsupportedError: The source is of a kind or a size that is not read.
        ExistsError: The destination exists, and may not be replaced.
        UsageError: The format is unknown, or an edit can't be made.
        StorageError: The disk or the network failed.
        TypeError: A keyword is unknown.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> wp.convert("model.npz", "half.safetensors", dtype="float16")
        >>> wp.load("half.safetensors")
        {'w': array([1., 1.], dtype=float16)}
    """
    edits = _edits.among(locals())
    location = locate(destination, storage_options)
    options = WriteOptions(overwrite, compress, executor)
    writing.choose(location, format, options)  # to refuse before a download
    with opened(source, storage_options, graph) as contents:
        format = writing.settle(contents, location, format, options)
        edited = without_secrets(_edits.apply(contents, **edits).contents)
        if metadata is not None:
            edited = labelled(edited, None, metadata)
        writing.write(progress.watched(edited), location, format, options)


@public
@suggesting_keywords
def edit(
    source: Source,
    *,
    use_ema: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    no_optimizer: bool = False,
    clean_names: bool = False,
    rename: Rename | None = None,
    rules: Rules | None = None,
    dtype: Any = None,
    graph: OneSource | None = None,
    no_graph: bool = False,
    storage_options: StorageOptions = None,
) -> Archive:
    """Make an edited view of a source, which is itself left as it is.

    The edits are made in the order below. Slots and averages follow their weight.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        use_ema: Put each moving average in its weight's place.
        include: Keep only the names that match this glob, or one of these.
        exclude: Leave out the names that match this glob, or one of these.
        no_optimizer: Keep only the weights and their moving averages.
        clean_names: Make TensorFlow's and Keras's names readable.
        rename: A mapping from old to new leading components of names, or a function of a name.
        rules: A list of rules that drop, rename, transpose, reshape, split or join tensors, such as
            `{"match": "kernel", "transpose": [1, 0]}`, or the path of a JSON file of them.
        dtype: "float16", "bfloat16" or "float32", for the floating-point weights.
        graph: The model's graph, for a source that carries none, as for `open`.
        no_graph: Leave out the graph, or the configuration of a Keras model.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A lazy `Archive`, to read, save or restore from.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UnsupportedError: The source is of a kind or a size that is not read.
        UsageError: An edit can't be made, as when two tensors would get one name.
        TypeError: A keyword is unknown.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> tensors = {"net/w": np.ones(2), "head/w": np.ones(3)}
        >>> list(wp.edit(tensors, exclude="head/*", rename={"net": "body"}))
        ['body/w']
    """
    edits = _edits.among(locals())
    with Opener(storage_options) as opener:
        return opener.archive(_edits.apply(opener.merged(source, graph), **edits).contents)


@public
def average(sources: Sequence[OneSource], *, storage_options: StorageOptions = None) -> Archive:
    """Average the floating-point weights of several checkpoints.

    Args:
        sources: A list of paths, URLs, archives or mappings with the same weights.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A lazy `Archive` of the means. All else comes from the source with the highest step, or from
        the last one if some have no step.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UnsupportedError: The source is of a kind or a size that is not read.
        UsageError: The sources differ in their weights' names, shapes or layouts.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.average([{"w": np.zeros(2)}, {"w": np.ones(2)}])["w"]
        array([0.5, 0.5])
    """
    with Opener(storage_options) as opener:
        return opener.archive(average_of(opener.each(sources)))


@public
def verify(source: Source, *, storage_options: StorageOptions = None) -> Verification:
    """Read everything, and report all the damage that is found.

    Args:
        source: A path, a URL, a binary file object, an `Archive` or a mapping of arrays. A list of
            them is merged.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A `Verification`, which is true if nothing is wrong. Damage is listed, not raised.

    Raises:
        NotFoundError: The source is not there.
        UnsupportedError: The source is of a kind or a size that is not read.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> wp.verify("model.npz")
        <Verification: ok, 1 tensors checked with checksums>
    """
    try:
        with opened(source, storage_options) as contents:
            graph = [partial(graph_packing.check, contents.graph)] if contents.graph else []
            audited = replace(contents, audits=[*contents.audits, *graph])
            return verification.verify(progress.watched(audited))
    except DamagedError as error:
        return Verification(damaged=list(error.tensors), problems=[str(error)])


@public
def diff(
    a: Source,
    b: Source,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    storage_options: StorageOptions = None,
) -> Diff:
    """Compare two sources by name. Values agree where `|a - b| <= atol + rtol * |a|`.

    Args:
        a: The first source, of any kind that `open` takes.
        b: The second source.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        A `Diff`. Roles, steps and metadata are not compared.

    Raises:
        NotFoundError: The source is not there.
        DamagedError: The source is cut short or corrupt.
        UnsupportedError: The source is of a kind or a size that is not read.
        UsageError: A tolerance is negative.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> result = wp.diff({"w": np.ones(2)}, {"w": np.zeros(2), "b": np.ones(1)})
        >>> result
        <Diff: not equal; added: 'b'; changed: 'w'>
    """
    if not (rtol >= 0 and atol >= 0):
        raise UsageError(f"Expected tolerances of 0 or more, found rtol={rtol} and atol={atol}.")
    with opened(a, storage_options) as first, opened(b, storage_options) as second:
        return difference.compare(
            progress.watched(first.without_variants()), second.without_variants(), rtol, atol
        )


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

"""One model in several files, which a JSON `weight_map` lists: Keras, safetensors or PyTorch."""

import re
from collections.abc import Sequence
from contextlib import suppress

from weightpack._core import layouts, plain_json
from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, WeightpackError, damaged, some
from weightpack._core.tensor import Tensor
from weightpack._dialects import tf1
from weightpack._formats import diagnosis
from weightpack._formats.foreign import plain_hdf5, safetensors
from weightpack._formats.foreign.keras import weights_h5
from weightpack._formats.foreign.torch import files as torch_files
from weightpack._storage import File, Location

_KERAS_SHARD = re.compile(r"(?P<stem>.+)_(?P<number>[0-9]{5})\.weights\.h5")


def matches(head: bytes) -> bool:
    return bool(re.match(rb'(?s)(\xef\xbb\xbf)?\s*\{.*"weight_map"\s*:', head))


def read(index: File) -> Contents:
    fields = plain_json.parse_object(index.read_whole(), index, index.stored_size)
    listed = fields.get("weight_map")
    if not isinstance(listed, dict):
        raise damaged(index, "expected an object as its weight_map")
    files: dict[str, set[str]] = {}
    for tensor, value in listed.items():
        for file_name in value if isinstance(value, list) else [value]:
            files.setdefault(str(file_name), set()).add(tensor)
    tensors: dict[str, Tensor] = {}
    layer_names: dict[str, str] = {}
    parts: list[Contents] = []
    is_keras = is_torch = False
    for name, expected in files.items():
        file = _shard(index, name, expected)
        diagnosis.refuse_placeholder(file)
        if part := _flat(file):
            parts.append(part)
            found = part.tensors
            is_torch |= not _is_safetensors(file)
        else:
            found, names = weights_h5.scan(file)
            layer_names, is_keras = layer_names | names, True
        if twice := found.keys() & tensors.keys():
            raise damaged(index, f"two of its shards both hold {some(twice)}")
        tensors |= found
    present = {*tensors, *(f"/{name.rpartition('/')[0]}" for name in tensors)}
    if absent := [name for name in listed if name not in present]:
        raise damaged(index, f"it lists {some(absent)}, which none of its shards holds")
    if is_keras:
        return weights_h5.describe(tensors, layer_names)
    contents = Contents(tensors, format=torch_files.FORMAT if is_torch else "plain safetensors")
    contents.has_checksums = is_torch and all(part.has_checksums for part in parts)
    for part in parts:
        contents.notes |= layouts.stated_notes(part)
        contents.hyperparameters |= part.hyperparameters
    tf1.infer(contents)
    layouts.assign(contents, layouts.known_in(parts))
    return contents


def rejoined(sources: Sequence[tuple[object, Contents]]) -> list[Contents]:
    """The contents of the sources, with any shards of Keras's read as one file.

    Keras knows a layer by its place among all the others, which no single shard shows.
    """
    _refuse_gaps(sources)
    if len(sources) == 1:
        return [sources[0][1]]
    tensors: dict[str, Tensor] = {}
    layer_names: dict[str, str] = {}
    parts, others = [], []
    for source, part in sources:
        is_new = part.format == weights_h5.FORMAT and tensors.keys().isdisjoint(part.tensors)
        if is_new and (file := _hdf5_at(source)):
            tensors |= part.tensors
            layer_names |= weights_h5.scan(file)[1]
            parts.append(part)
        else:
            others.append(part)
    if len(parts) < 2:
        return [part for _, part in sources]
    whole = weights_h5.describe(tensors, layer_names)
    whole.origin = " + ".join(part.origin for part in parts)
    whole.is_local = all(part.is_local for part in parts)
    return [whole, *others]


def _refuse_gaps(sources: Sequence[tuple[object, Contents]]) -> None:
    """A shard of Keras's needs all those before it, or its layers would take their places."""
    named = [
        (source, match)
        for source, part in sources
        if part.format == weights_h5.FORMAT and isinstance(source, Location)
        if (match := _KERAS_SHARD.fullmatch(source.name))
    ]
    given = {(match["stem"], int(match["number"])) for _, match in named}
    for source, match in named:
        stem, number = match["stem"], int(match["number"])
        if number and (stem, number - 1) not in given and (file := _hdf5_at(source)):
            with plain_hdf5.opened(file) as root:
                is_whole = "vars" in root  # the model's own group; the number is then an epoch
            if not is_whole:
                raise UsageError(
                    f"{source} is one shard of a Keras model, and its layers have no places "
                    f"without the shards before it. Give {stem}.weights.json, or all the shards."
                )


def _hdf5_at(source: object) -> File | None:
    file = source.open() if isinstance(source, Location) and source.is_file() else None
    return file if file and file.peek(0, len(plain_hdf5.MAGIC)) == plain_hdf5.MAGIC else None


def _flat(file: File) -> Contents | None:
    """Reads a safetensors or PyTorch shard. None for any other, such as one of Keras's."""
    return safetensors.read(file) if _is_safetensors(file) else torch_files.read(file)


def _is_safetensors(file: File) -> bool:
    return safetensors.matches(file.peek(0, 16))


def _shard(index: File, name: str, expected: set[str]) -> File:
    location = diagnosis.listed_shard(index, name)
    try:
        return location.open()
    except UsageError:
        # The Hugging Face cache has a link for each file. It may lead to the shard, and no further.
        with suppress(WeightpackError):
            file = index.location.parent.member(name, follow_links=True).open()
            if (part := _flat(file)) and part.tensors.keys() == expected:
                return file
        raise

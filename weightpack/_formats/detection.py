"""The one list of the formats that we read, and how a file or a folder is matched to it."""

import re
from typing import NoReturn

from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError, damaged, warn
from weightpack._formats import diagnosis
from weightpack._formats.containers import directory, h5, h5_index, npz
from weightpack._formats.foreign import (
    npy,
    npy_folder,
    plain_hdf5,
    safetensors,
    shards,
    tars,
    tfjs,
    tflite,
    zips,
)
from weightpack._formats.foreign.keras import legacy, package, weights_h5
from weightpack._formats.foreign.tensorflow import graph, saved_model, state_file, table, v1
from weightpack._formats.foreign.torch import files as torch_files
from weightpack._formats.format_entry import Marker, Members, Packing, Reader, Signature
from weightpack._formats.payloads import ZipMember
from weightpack._storage import File, Location

HEAD_BYTES = 4096
_EXPORTED = re.compile(r"([^/]*/)?(archive_format|serialized_exported_program\.json)")


def _read_zip(file: File) -> Contents | Location:
    pointer = npz.Pointer.before(file, file.size)
    if pointer and pointer.file_size == file.size:
        return npz.read(file, pointer)
    members, directory_offset = zips.listing(file)
    if any(map(_EXPORTED.fullmatch, members)):
        raise diagnosis.refusal(file, diagnosis.EXPORTED)
    if file.location.name.lower().endswith(".distcp"):
        raise diagnosis.refusal(file, diagnosis.DISTRIBUTED)
    spare = npz.Pointer.before(file, directory_offset)
    if spare and spare.file_size == file.size:
        return npz.read(file, spare)
    for kind in _KINDS_OF_ZIP:
        if kind.matches(members):
            if pointer or spare:
                warn(f"{file} was changed by another tool, so it opens as a plain npz.")
            return kind.read(file, members)
    return zips.folder_of(file, members)


def _is_npz(members: dict[str, ZipMember]) -> bool:
    """Whether the members are arrays, perhaps with notes, and not a zipped model's folder."""
    others = [name for name, member in members.items() if member.head(6, member.file) != npy.MAGIC]
    if len(others) in (0, len(members)):
        return not others
    if members[others[0]].file.location.name.endswith(".npz"):
        return True
    telling = (*ENDINGS, ".index", ".pb", *(name for marker in MARKERS for name in marker.names))
    return not any(name.endswith(telling) for name in others)


def _read_hdf5(file: File) -> Contents:
    if (indexed := h5_index.read(file)) is not None:
        return indexed
    with plain_hdf5.opened(file) as root:
        tensors = plain_hdf5.scan(root, file)
        if h5.ATTRIBUTE in root.attrs:
            return h5.read(root, file, tensors)
        if legacy.matches(root):
            return legacy.read(root, tensors, file)
        if weights_h5.matches(root, tensors):
            return weights_h5.describe(tensors, weights_h5.layer_names(root, tensors))
    return Contents(tensors, format="plain h5")


def _read_npy_folder(folder: Location) -> Contents | None:
    """Reads a folder of `.npy` files, unless it is a run that has an `info.json` of its own."""
    return None if (folder / state_file.NAME).is_file() else npy_folder.read(folder)


def _read_keras_folder(folder: Location) -> Contents | None:
    return package.read_folder(folder) if (folder / package.CONFIG).is_file() else None


def _is_npy_index(index: Location) -> bool:
    """Whether an `info.json` is an index. In a tar or ZIP file, `.npy` files must be beside it."""
    return not index.packing or any(name.endswith(".npy") for name in index.parent.names() or ())


def _is_keras_weights(weights: Location) -> bool:
    """Whether this marks a Keras folder. In a tar or ZIP file, that takes a configuration too."""
    return not weights.packing or weights.sibling(package.CONFIG).is_file()


def _is_keras_zip(members: dict[str, ZipMember]) -> bool:
    return package.WEIGHTS in members and package.CONFIG in members


def _refused_folder(known: tuple[str, str], *names: str) -> Reader:
    def refuse(folder: Location) -> NoReturn:
        raise diagnosis.refusal(folder, known)

    return Reader("", marker=Marker(names, refuse, is_local_only=True))


# The first entry that matches wins, so weak signatures come last.
READERS = (
    Reader("", marker=Marker((directory.HEADER,), directory.read, stands_for_folder=True)),
    Reader(
        "",
        marker=Marker((npy_folder.INDEX,), _read_npy_folder, _is_npy_index, stands_for_folder=True),
    ),
    Reader("", signature=Signature(lambda file, head: head.startswith(zips.MAGICS), _read_zip)),
    Reader(
        ".npy",
        endings=(".npy",),
        signature=Signature(lambda file, head: head.startswith(npy.MAGIC), npy.read),
    ),
    Reader(
        "PyTorch files",
        endings=(".pt", ".pth"),
        signature=Signature(
            lambda file, head: torch_files.is_legacy(head), torch_files.read_legacy
        ),
        members=Members(torch_files.is_zip, torch_files.read_zip),
    ),
    Reader(
        "safetensors",
        endings=(".safetensors",),
        signature=Signature(lambda file, head: safetensors.matches(head), safetensors.read),
    ),
    Reader(
        "HDF5",
        endings=(".h5", ".hdf5"),
        signature=Signature(lambda file, head: head.startswith(plain_hdf5.MAGIC), _read_hdf5),
    ),
    Reader(
        "TensorFlow checkpoints",
        endings=(".ckpt",),
        signature=Signature(lambda file, head: table.matches(file), v1.read),
    ),
    Reader(
        "SavedModels",
        marker=Marker(
            (*saved_model.FILES, saved_model.INDEX), saved_model.read, stands_for_folder=True
        ),
    ),
    Reader(
        "frozen graphs", signature=Signature(lambda file, head: graph.matches(head), graph.read)
    ),
    Reader(
        "Keras files",
        endings=(".keras",),
        members=Members(_is_keras_zip, package.read_zip),
        marker=Marker((package.WEIGHTS,), _read_keras_folder, _is_keras_weights),
    ),
    Reader(".npz", endings=(".npz",), members=Members(_is_npz, zips.read_npz)),
    Reader(
        "",
        endings=(".weights.json",),
        signature=Signature(lambda file, head: shards.matches(head), shards.read),
    ),
    Reader("TensorFlow.js", signature=Signature(lambda file, head: tfjs.matches(head), tfjs.read)),
    Reader(
        "TFLite",
        endings=(".tflite",),
        signature=Signature(lambda file, head: tflite.matches(head), tflite.read),
    ),
    Reader(
        "", signature=Signature(lambda file, head: plain_hdf5.follows_user_block(head), _read_hdf5)
    ),
    _refused_folder(diagnosis.ORBAX, "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"),
    _refused_folder(diagnosis.DISTRIBUTED, "__0_0.distcp"),
    Reader("tar", packing=Packing(tars.matches, tars.unpack)),
    Reader(
        "ZIP files of these",
        packing=Packing(lambda head: head.startswith(zips.MAGICS), zips.unpack),
    ),
)

ENDINGS = tuple(ending for reader in READERS for ending in reader.endings)
MARKERS = tuple(reader.marker for reader in READERS if reader.marker)
_SIGNATURES = tuple(reader.signature for reader in READERS if reader.signature)
_KINDS_OF_ZIP = tuple(reader.members for reader in READERS if reader.members)
_PACKINGS = tuple(reader.packing for reader in READERS if reader.packing)
_DESCRIPTIONS = [reader.description for reader in READERS if reader.description]
WHAT_WE_READ = f"We read {', '.join(_DESCRIPTIONS[:-1])} and {_DESCRIPTIONS[-1]}"


def signature_of(file: File) -> Signature | None:
    head = file.peek(0, HEAD_BYTES)
    return next((one for one in _SIGNATURES if head and one.matches(file, head)), None)


def packing_of(file: File) -> Packing | None:
    head = file.peek(0, HEAD_BYTES)
    return next((one for one in _PACKINGS if one.matches(head)), None)


def read_file(file: File) -> Contents | Location:
    """For a tar or ZIP file of other files, this gives the folder of them."""
    if not file.size:
        raise damaged(file, f"it is empty. {WHAT_WE_READ}")
    diagnosis.refuse_placeholder(file)
    if signature := signature_of(file):
        return signature.read(file)
    if packing := packing_of(file):
        return packing.unpack(file)
    raise UnsupportedError(f"{diagnosis.unknown(file, file.peek(0, HEAD_BYTES))} {WHAT_WE_READ}.")

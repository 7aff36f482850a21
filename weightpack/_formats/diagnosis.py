"""Says what a file seems to be, when it is nothing that we read, and what to do about it."""

import re

from weightpack._core.errors import NotFoundError, UnsupportedError, damaged
from weightpack._storage import File, Location

_LARGEST_LFS_POINTER = 1024
_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https?://(git-lfs|hawser)")

_PICKLE = (
    "a pickle that torch.save did not write, which could run code",
    "If you trust it, load it yourself, and pass its tensors to weightpack.save.",
)
DISTRIBUTED = (
    "part of a distributed PyTorch checkpoint (.distcp)",
    "Join its folder into one file, and open that: "
    "python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt",
)
EXPORTED = (
    "a program from torch.export (.pt2)",
    'If you trust it, save its weights: torch.save(torch.export.load(path).state_dict, "w.pt").',
)
ORBAX = (
    "an Orbax checkpoint, or part of one",
    "Restore it with orbax.checkpoint, and pass the tree to weightpack.save.",
)
_ONNX = (
    "an ONNX model",
    "Open the checkpoint that it was made from, or read its initializers with "
    "onnx.numpy_helper.to_array and pass them to weightpack.save.",
)
_MSGPACK = (
    "a Flax msgpack file",
    "Read it with flax.serialization.msgpack_restore, and pass the tree to weightpack.save.",
)
_SIGNATURES = {
    rb"(?:[\x81-\x8f]|\xde..)(?:[\xa1-\xbf]|\xd9.)[ -~]": _MSGPACK,
    rb"\x0c\xdb[\x3a\x20]": ORBAX,
    rb"\x80[\x02-\x05].{0,16}torch\.distributed\.checkpoint": DISTRIBUTED,
    rb"\x08[\x02-\x14][\x12\x1a\x22\x28\x32\x3a\x42]": _ONNX,
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": (
        "compressed with Zstandard, 7-Zip or RAR",
        "Unpack it, and open what comes out.",
    ),
    rb"\x80[\x02-\x05]|\(dp\d|\(lp\d": _PICKLE,
    rb"GGUF": ("a GGUF model", "Open the checkpoint that it was made from."),
    rb"\x08\x01\x12": ("a saved_model.pb under another name", "Open the SavedModel's folder."),
    rb"(?i:\s*<(!doctype|html|\?xml))": (
        "a web page",
        "The download probably failed: fetch the raw file.",
    ),
    rb"\s*(node|meta_graphs|meta_info_def) ?\{|saved_model_schema_version": (
        "a graph in text form",
        "Open the checkpoint that goes with it, or the graph in binary form.",
    ),
    # It starts with the list of the ops that it uses, each with a capital.
    rb"\x0a.{1,3}(\x0a.{1,40})?\x12.{1,3}\x0a.{1,2}\x0a.[A-Z_]\w+[\x0a\x12\x1a\x22]": (
        "a MetaGraph (.meta), which holds no weights",
        "Open the checkpoint that goes with it.",
    ),
    rb"\x00\x00.\x08.{0,8}\x1a\x02\x08": (
        "the start of a checkpoint's index, truncated",
        "Copy or download it again.",
    ),
    rb"\x00\x00.{1,3}\x0a.{1,3}\x0a": (
        "the start of a TensorFlow V1 checkpoint, truncated",
        "Copy or download it again.",
    ),
}


def refusal(where: object, known: tuple[str, str]) -> UnsupportedError:
    kind, way_out = known
    return UnsupportedError(f"{where} is {kind}, which we don't read. {way_out}")


def refuse_lfs_pointer(file: File) -> None:
    if file.size < _LARGEST_LFS_POINTER and _LFS_POINTER.match(file.peek(0, 64)):
        raise UnsupportedError(
            f"{file} is a Git LFS pointer, and not the data itself. Fetch that with: git lfs pull"
        )


def refuse_placeholder(file: File) -> None:
    if not file.size:
        raise damaged(file, "it is empty")
    refuse_lfs_pointer(file)


def listed_shard(index: File, name: str) -> Location:
    location = index.location.parent.member(name)
    if not location.is_file():
        location.raise_if_refused()
        raise NotFoundError(
            f"{location} is missing, and {index} lists it. "
            "Copy or download all the shards into its folder."
        )
    return location


def unknown(file: File, head: bytes) -> str:
    for signature, (kind, way_out) in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return f"{file} seems to be {kind}. {way_out}"
    return f"{file} is in no format that we know: it starts with {head[:16]!r}."

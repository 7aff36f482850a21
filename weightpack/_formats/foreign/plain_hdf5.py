"""HDF5 files from any tool: each dataset as a tensor, under its path.

The HDF5 library reads the structure. Contiguous data, which is the usual kind, we read ourselves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits
from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import STRING, DType, Shape
from weightpack._core.errors import UnsupportedError, WeightpackError, damaged, some, warn
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Tensor, bytes_of, slabs
from weightpack._formats.payloads import BigEndian, Refused, Stored, checked
from weightpack._storage import File

MAGIC = b"\x89HDF\r\n\x1a\n"

_LARGEST_SLAB = 32 << 20


@contextmanager
def opened(file: File, where: object = None) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(file.stream(), "r") as root:
            yield root
    except WeightpackError:
        raise
    except Exception as error:  # h5py maps the library's errors to a dozen builtins
        raise damaged(where or file, f"HDF5 can't read it ({error!s:.200})") from None


class Dataset(Tensor):
    """A dataset that only the HDF5 library can read, such as a chunked or compressed one."""

    __slots__ = ("file", "path")

    def __init__(
        self,
        file: File,
        path: str,
        dtype: DType,
        shape: Shape,
        nbytes: int | None = None,
        checksum: int | None = None,
    ) -> None:
        super().__init__(dtype, shape, nbytes, checksum)
        self.file = file
        self.path = path

    def __str__(self) -> str:
        return f"{self.file}: dataset {self.path!r}"

    def chunks(self) -> Iterator[Bytes]:
        return checked(self._unchecked(), self.checksum, self)

    def _unchecked(self) -> Iterator[Bytes]:
        if not self.nbytes:
            return
        with opened(self.file, self) as root:
            dataset = root[encode(self.path)]
            # Whole rows of chunks, where they fit, so that no chunk is inflated twice.
            row = dataset.nbytes // dataset.shape[0] * dataset.chunks[0] if dataset.chunks else 1
            slab_size = min(row * max(1, CHUNK_BYTES // row), _LARGEST_SLAB)
            for index in slabs(dataset.shape, max(1, slab_size // dataset.dtype.itemsize)):
                slab = np.asarray(dataset[index])
                if slab.dtype.byteorder == ">":
                    slab = slab.astype(slab.dtype.newbyteorder("<"))
                yield bytes_of(slab)


def follows_user_block(head: bytes) -> bool:
    """Whether HDF5 starts after a user block, as in MATLAB's files, and this is no tar file."""
    return head[257:262] != b"ustar" and any(head.startswith(MAGIC, at) for at in (512, 1024, 2048))


def scan(root: Any, file: File) -> dict[str, Tensor]:
    import h5py

    tensors: dict[str, Tensor] = {}
    left_out: list[str] = []
    links: list[tuple[bytes, int]] = []
    root.id.links.visit(lambda path, link: links.append((path, link.type)), info=True)
    limits.check(file, "the number of objects", len(links), 2 * limits.TENSORS)
    declared = 0
    for raw_path, link_type in links:
        path = raw_path.decode(errors="surrogateescape")
        if link_type == h5py.h5l.TYPE_EXTERNAL:
            raise _leads_out(file, path)
        if link_type != h5py.h5l.TYPE_HARD:  # a second name, for something met under its first
            left_out.append(path)
            continue
        item = h5py.h5o.open(root.id, raw_path)
        if not isinstance(item, h5py.h5d.DatasetID):
            continue
        if tensor := _tensor(item, path, file):
            tensors[path] = tensor
            declared += tensor.nbytes
        elif item.shape is not None:
            message = (
                f"{file}: dataset {path!r} holds {item.dtype!s:.100}, which is no tensor's dtype. "
                "Leave it out with --exclude, or save each of its fields as a dataset."
            )
            tensors[path] = Refused(dtypes.BY_NAME["uint8"], (), message)
        else:
            left_out.append(path)
    if "weightpack" not in root.attrs:
        limits.check_expansion(file, declared, file.size)
    if left_out:
        warn(f"{file}: left out {some(left_out)}, which are links or have no values.")
    return tensors


def text(value: Any) -> str:
    """An attribute that may have been stored as bytes or as text."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def encode(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def _tensor(item: Any, path: str, file: File) -> Tensor | None:
    import h5py

    stored, offset = item.dtype, item.get_offset()
    if offset is None:
        creation = item.get_create_plist()
        if creation.get_external_count() or creation.get_layout() == h5py.h5d.VIRTUAL:
            raise _leads_out(file, path)
    if (sizes := item.shape) is None:
        return None
    stored, inner_sizes = stored.subdtype or (stored, ())  # each element may itself be an array
    shape = limits.checked_shape(file, path, (*sizes, *inner_sizes))
    if stored.kind in "OS":
        return _strings(h5py.Dataset(item), path, file) if h5py.check_string_dtype(stored) else None
    dtype = STRING if stored == STRING.on_disk else dtypes.from_numpy(stored)
    if stored.kind == "V" and stored.names is None:  # how Keras 3 stores bfloat16
        dtype = dtypes.BY_NAME.get(text(h5py.Dataset(item).attrs.get("dtype")))
        if dtype is None or dtype.itemsize != stored.itemsize or not dtype.from_ml_dtypes:
            raise UnsupportedError(
                f"{file}: dataset {path!r} holds opaque {stored.itemsize}-byte values, and nothing "
                "says of what type. Save it again as float32."
            )
    if dtype is None:
        return None
    if dtype is STRING:  # ours, but only the header knows its shape
        dtype = dtypes.BY_NAME["uint8"]
    if offset is None or item.get_type() != h5py.h5t.py_create(item.dtype, logical=True):
        return Dataset(file, path, dtype, shape)
    tensor = Stored(file, offset, path, dtype, shape)
    file.require(tensor.offset, tensor.nbytes)
    return BigEndian(tensor) if stored.byteorder == ">" else tensor


def _strings(dataset: Any, path: str, file: File) -> Tensor:
    # Each string is a Python object, of some fifty bytes at least.
    limits.check_expansion(file, dataset.nbytes + 50 * dataset.size, file.size)
    return as_tensor(dataset[()], f"{file}: dataset {path!r}")


def _leads_out(file: File, path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file}: {path!r} is a link to data in another file, which is never followed. "
        "If you trust it, make one file of the two (h5repack --merge, or h5copy -f ext)."
    )

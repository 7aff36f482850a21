"""Turns whatever a caller holds into a tensor."""

import sys
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import STRING, Array
from weightpack._core.errors import UnsupportedError, import_extra
from weightpack._core.tensor import InMemory, string_array


def as_tensor(value: Any, where: str) -> InMemory:
    """Wrap anything array-like, without a copy where that is possible."""
    try:
        array = _as_array(value)
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise UnsupportedError(
            f"{where}: expected an array, found a {type(value).__name__} that NumPy can't make "
            f"into one ({error}). Store its parts under names of their own."
        ) from None
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is None:
        raise UnsupportedError(
            f"{where}: expected numbers, booleans or strings, found dtype {array.dtype}. "
            "Cast it, or store its fields under names of their own."
        )
    if dtype is STRING:
        array = string_array([_as_bytes(item, where) for item in array.flat], array.shape)
    return InMemory(dtype, array)


def _as_array(value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("its mask would be lost")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(value, torch)
    if not isinstance(value, np.ndarray) and callable(getattr(value, "numpy", None)):
        value = value.numpy()
    array = np.asarray(value)
    if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
        return np.asarray(value, object)  # fixed-width strings would lose trailing NULs
    return array


def _from_torch(tensor: Any, torch: Any) -> Array:
    tensor = tensor.detach().cpu().resolve_conj()
    dtype = dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or not dtype.from_ml_dtypes:
        return np.asarray(tensor.numpy())
    bits = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return np.asarray(bits.numpy()).view(dtype.on_disk)


def to_torch(array: Array) -> Any:
    """The same memory, as PyTorch's."""
    torch, dtype = import_extra("torch", "torch"), dtypes.from_numpy(array.dtype)
    if dtype is None or not dtype.from_ml_dtypes:
        return torch.from_numpy(array)
    bits = array.view(np.int16 if dtype.itemsize == 2 else np.uint8)
    return torch.from_numpy(bits).view(getattr(torch, dtype.name))


def _as_bytes(item: object, where: str) -> bytes:
    if isinstance(item, bytes):
        return bytes(item)
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    raise UnsupportedError(
        f"{where}: expected numbers, booleans or strings, found a {type(item).__name__}. "
        "Python objects are never pickled: put plain values in `metadata`."
    )

"""Changes the precision of floating-point weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.contents import Contents
from weightpack._core.dtypes import DType
from weightpack._core.errors import UsageError
from weightpack._core.tensor import Bytes, Derived, Tensor, bytes_of

TARGETS = ("float16", "bfloat16", "float32")


def cast_weights(contents: Contents, target: Any) -> Contents:
    name = getattr(target, "__name__", str(target)).lower()
    if name not in TARGETS:
        raise UsageError(f"Can't cast to {target!r}. Choose one of: {', '.join(TARGETS)}.")
    dtype, tensors = dtypes.BY_NAME[name], dict(contents.tensors)
    for weight in contents.named("weight"):
        if tensors[weight].dtype.is_float and tensors[weight].dtype is not dtype:
            tensors[weight] = Cast(tensors[weight], dtype, f"{contents.origin}: tensor {weight!r}")
    return replace(contents, tensors=tensors)


class Cast(Derived):
    __slots__ = ("where",)

    def __init__(self, source: Tensor, dtype: DType, where: str) -> None:
        super().__init__(source, dtype)
        self.where = where

    def chunks(self) -> Iterator[Bytes]:
        for values in self.source.values():
            with np.errstate(all="ignore"):
                # Not every pair of narrow types has a direct cast.
                wide = values.astype(np.float32) if self.source.dtype.from_ml_dtypes else values
                cast = wide.astype(self.dtype.numpy)
                lost = wide[~np.isfinite(cast)]
            if (lost := lost[np.isfinite(lost)]).size:
                self.source.check()  # damage is the likelier cause, and the one to report
                raise UsageError(
                    f"{self.where} holds {lost[0]}, which would overflow {self.dtype.name}. "
                    "Choose a dtype with a wider range, or leave the tensor out."
                )
            yield bytes_of(cast)

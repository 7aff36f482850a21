"""Elements of 2 or 4 bits, which safetensors and TFLite store several to a byte."""

from collections.abc import Iterator

import numpy as np

from weightpack._core.dtypes import DType, Shape
from weightpack._core.tensor import Bytes, Derived, Tensor, bytes_of


class Unpacked(Derived):
    """Gives each element a byte of its own. In the stored bytes, the lowest bits come first."""

    __slots__ = ("bits",)

    def __init__(self, source: Tensor, bits: int, dtype: DType, shape: Shape) -> None:
        super().__init__(source, dtype, shape)
        self.bits = bits

    def chunks(self) -> Iterator[Bytes]:
        bits, left = self.bits, self.nbytes
        for packed in self.source.values():
            fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
            elements = np.stack(fields, axis=-1).ravel()[:left]
            left -= len(elements)
            yield bytes_of(elements)

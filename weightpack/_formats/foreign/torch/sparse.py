"""PyTorch's sparse tensors, which are read as the dense ones that they stand for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._core.errors import damaged
from weightpack._core.tensor import Computed, Tensor, allocate

LAYOUTS = ("torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc")


class Densified(Computed):
    """`parts` are the indices, in one tensor or as starts and positions, and then the values."""

    def __init__(self, layout: str, parts: Sequence[Tensor], shape: Shape, where: str) -> None:
        super().__init__(parts[-1].dtype, shape)
        self.layout, self.parts, self.where = layout, parts, where

    def compute(self) -> Array:
        *indices, values = (part.read() for part in self.parts)
        dense = allocate(self)
        dense[...] = 0
        try:
            places = list(indices[0]) if len(indices) == 1 else self._expanded(*indices)
            if any((axis < 0).any() for axis in places):
                raise IndexError
            values = values.reshape(places[0].size if places else -1, *self.shape[len(places) :])
            # An index that comes twice stands for the sum of its values.
            np.add.at(dense[None], (np.zeros(len(values), int), *places), values)
        except (IndexError, ValueError, TypeError):
            problem = f"its sparse indices don't fit its values and {self.shape}"
            raise damaged(self.where, problem) from None
        return dense

    def _expanded(self, starts: Array, positions: Array) -> list[Any]:
        """The index of each value along each axis, with any axes of a batch first."""
        counts = np.diff(starts)
        if counts.sum() != positions.size:
            raise IndexError
        rows = np.repeat(np.arange(counts.size), counts.ravel())
        *batch, major = np.unravel_index(rows, counts.shape)
        pair = [major, positions.ravel()]
        return [*batch, *(pair if self.layout.endswith("csr") else pair[::-1])]

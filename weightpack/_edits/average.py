"""The mean of several checkpoints' weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weightpack._core import layouts
from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, some, warn
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Tensor, allocate, bytes_of


def average(sources: list[Contents]) -> Contents:
    """The mean of the weights. All else comes from the highest step, or else the last source."""
    newest = sources[-1]
    if len(sources) == 1:
        warn(f"{newest.origin} is the only source. To average a run's steps, name each of them.")
    if all(source.step is not None for source in sources):
        newest = max(reversed(sources), key=lambda source: source.step or 0)
    for source in sources:
        _check_alike(source, newest)
    _check_layouts(sources)
    tensors, weights = dict(newest.tensors), set(newest.named("weight"))
    for name in newest.named("weight", "average"):
        is_inexact = tensors[name].dtype.is_float or "complex" in tensors[name].dtype.name
        if is_inexact and all(name in source.tensors for source in sources):
            tensors[name] = _Mean([source.tensors[name] for source in sources], tensors[name])
    # The newest may be a plain dict, and another source know what its layers are.
    notes = {n: note for s in sources for n, note in s.notes.items() if note.kind and n in weights}
    mean = replace(newest, tensors=tensors, notes=notes | newest.notes, audits=[])
    mean.graph = next(filter(None, (each.graph for each in (newest, *sources))), None)
    layouts.assign(mean, layouts.known_in([newest, *sources]))
    return mean


def _check_layouts(sources: list[Contents]) -> None:
    """Refuses sources of different layouts, which a square matrix's shape would not reveal."""
    for name in sources[0].named("weight"):
        known = {layout: source for source in sources if (layout := source.layout_of(name))}
        if len(known) > 1:
            (one, first), (other, second), *_ = known.items()
            raise UsageError(
                f"{second.origin}: tensor {name!r} has the layout {other!r}, and in {first.origin} "
                f"it has {one!r}. Restore them into one kind of model, and average its captures."
            )


def _check_alike(source: Contents, newest: Contents) -> None:
    if odd := sorted(set(source.named("weight")) ^ set(newest.named("weight"))):
        raise UsageError(
            f"Only one of {source.origin} and {newest.origin} has the weights {some(odd)}. "
            "Average checkpoints of one model."
        )
    for name in newest.named("weight", "average"):
        found, expected = source.tensors.get(name), newest.tensors[name]
        if found is not None and found.describe() != expected.describe():
            raise UsageError(
                f"{source.origin}: tensor {name!r} is {found.describe()}, and in {newest.origin} "
                f"it is {expected.describe()}. Average checkpoints of one model."
            )


class _Mean(Tensor):
    """The mean of several tensors. It reads one at a time, to keep memory flat."""

    __slots__ = ("sources",)

    def __init__(self, sources: list[Tensor], like: Tensor) -> None:
        super().__init__(like.dtype, like.shape)
        self.sources = sources

    def announce(self) -> None:
        for source in self.sources:
            source.announce()

    def chunks(self) -> Iterator[Bytes]:
        total = allocate(self, "float64" if self.dtype.is_float else "complex128").reshape(-1)
        total[...] = 0
        for source in self.sources:
            position = 0
            for values in source.values():
                with np.errstate(invalid="ignore"):
                    total[position : position + values.size] += values.astype(total.dtype)
                position += values.size
        count = CHUNK_BYTES // total.itemsize
        for start in range(0, total.size, count):
            mean = total[start : start + count] / len(self.sources)
            yield bytes_of(mean.astype(self.dtype.numpy))

"""Loads a tensor into a larger or smaller variable, such as a vocabulary that has grown."""

import fnmatch

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._core.errors import UsageError, some
from weightpack._core.tensor import Computed, Tensor
from weightpack._dialects.paths import without_last
from weightpack._restore.options import Globs
from weightpack._restore.target import Target


def resizable(target: Target, globs: Globs) -> set[str]:
    """The weights that a glob names, or whose layer it names, under all their tied names."""
    weights, found = target.contents.named("weight"), set()
    for glob in [globs] if isinstance(globs, str) else globs or ():
        hits = {name for name in weights if _is_named(name, str(glob))}
        if not hits:
            raise UsageError(
                f"resize={glob!r} matches no weight or layer of the target. "
                f"Its weights are {some(weights)}."
            )
        found |= {target.tied.get(name, name) for name in hits}
    return {name for name in weights if target.tied.get(name, name) in found}


def _is_named(name: str, glob: str) -> bool:
    return any(fnmatch.fnmatchcase(each, glob) for each in (name, without_last(name)))


def is_resizing(found: Shape, wanted: Shape) -> bool:
    """Whether the shapes differ in their sizes, and not in rank or in the order of axes."""
    return len(found) == len(wanted) and sorted(found) != sorted(wanted)


class Resized(Computed):
    """The part that both shapes have comes from `loaded`, and the rest from `kept`."""

    __slots__ = ("kept", "loaded")

    def __init__(self, loaded: Tensor, kept: Tensor) -> None:
        super().__init__(kept.dtype, kept.shape)
        self.loaded, self.kept = loaded, kept

    def announce(self) -> None:
        self.loaded.announce()

    def compute(self) -> Array:
        overlap = tuple(map(slice, map(min, self.loaded.shape, self.shape)))
        array = np.array(self.kept.read())
        array[overlap] = self.loaded.read()[overlap]
        return array

"""The caller's own functions, which make a weight in place of the usual conversion."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array, DType
from weightpack._core.errors import UsageError, some
from weightpack._dialects.paths import without_last
from weightpack._dialects.source import Source
from weightpack._model.values import Value
from weightpack._restore.options import Transform, Transforms
from weightpack._restore.target import Target
from weightpack.names import strip_suffix


def by_weight(transforms: Transforms, target: Target) -> dict[str, Transform]:
    """The transform for each weight that a name or a glob matches. An exact name wins."""
    weights = dict.fromkeys(target.contents.named("weight"))
    keys = {key: key for key in transforms if key in weights}
    for key, transform in transforms.items():
        if not (isinstance(key, str) and callable(transform)):
            raise UsageError(
                f"Expected names and functions in `transforms`, found {key!r}: {transform!r:.60}."
            )
        if key in weights:
            continue
        hits = [n for n in weights if fnmatchcase(n, key) or fnmatchcase(strip_suffix(n), key)]
        if not hits:
            raise UsageError(
                f"There is a transform for {key!r}, which the target does not have. "
                f"Its weights are {some(weights)}."
            )
        for name in hits:
            if keys.setdefault(name, key) not in (key, name):
                raise UsageError(
                    f"The transforms for {keys[name]!r} and {key!r} both match {name!r}. Narrow "
                    "one of them, or give that weight a transform under its exact name."
                )
    return {name: transforms[key] for name, key in keys.items()}


class Transformed(NamedTuple):
    value: Value
    dtype: DType | None
    others: list[str]
    """The source's further tensors that the transform read."""


class Transformer:
    def __init__(self, source: Source) -> None:
        self._source = source

    def apply(self, transform: Transform, own: str) -> Transformed:
        """Runs the transform now, so that it can't fail once other weights have been assigned."""
        tensor, make, stored = (
            self._source.contents.tensors[own],
            transform,
            self._source.value(own),
        )
        were_read: dict[str, None] = {}
        if _takes_source(transform):
            others = SourceTensors(self._source, self._names, own, were_read)
            make = lambda array: transform(array, others)  # noqa: E731
        try:
            trial = np.asarray(make(tensor.read()))
        except (ValueError, _NoSuchTensorError) as error:
            problem = f"its transform failed on {tensor.describe()}: {error}"
            return Transformed(stored.refused(problem), None, [])
        value = (_OfSeveral if were_read else Value)(trial.shape, make=make, inputs=(stored,))
        return Transformed(value, dtypes.from_numpy(trial.dtype), list(were_read))

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        """The source's tensors by their stored names, and by what their model called them."""
        source, names = self._source, defaultdict(list)
        stored = {source.stored_name(name): name for name in source.contents.tensors}
        for old, name in stored.items():
            for spelling in {strip_suffix(old), source.stored.note(old).label or old}:
                names[spelling].append(name)
        return names | {old: [name] for old, name in stored.items()}


def _takes_source(transform: Transform) -> bool:
    """Whether the transform requires a second argument, for the source's other tensors.

    An optional one, such as `np.transpose` has, does not count.
    """
    try:
        parameters = inspect.signature(transform).parameters.values()
    except (TypeError, ValueError):  # built-in functions may have no signature
        return False
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(p.default is p.empty for p in positional) == 2


class _NoSuchTensorError(KeyError):
    __str__ = Exception.__str__  # without the quotes that a KeyError adds


class SourceTensors(Mapping[str, Array]):
    """A transform's second argument. It reads a tensor by its stored name, or by its model's."""

    def __init__(
        self, source: Source, names: Mapping[str, list[str]], own: str, were_read: dict[str, None]
    ) -> None:
        self._source, self._names, self._were_read = source, names, were_read
        stored = source.stored_name(own)
        self.name = source.stored.note(stored).label or strip_suffix(stored)
        """What the source's model called the tensor that is being transformed."""
        self.layer = without_last(self.name)
        """`name` without its last component."""

    def __getitem__(self, key: str) -> Array:
        if key not in self:
            likely = get_close_matches(str(key), self._names, 3) or self
            raise _NoSuchTensorError(f"the source has no {key!r}, but has {some(likely)}")
        found, *rivals = self._names[key]
        if rivals:
            stored = [self._source.stored_name(name) for name in (found, *rivals)]
            raise _NoSuchTensorError(f"{key!r} could be any of {some(stored)}")
        self._were_read[found] = None
        return self._source.read(found)

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._source.stored.tensors)

    def __len__(self) -> int:
        return len(self._source.stored.tensors)


class _OfSeveral(Value):
    """A transform of several tensors. Its slots are refused, since they can't be derived."""

    def for_slots(self, slot_of: Callable[[str], Value]) -> Value:
        refusal = "it can't follow a transform of several tensors (it would follow a concat rule)"
        return super().for_slots(slot_of).refused(refusal)

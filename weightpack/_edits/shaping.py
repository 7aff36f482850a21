"""Transposes, reshapes, splits and joins weights, with their slots and averages."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

from weightpack._core import limits
from weightpack._core.contents import Contents, Note
from weightpack._core.dtypes import STRING, Shape
from weightpack._core.errors import UsageError, some
from weightpack._core.tensor import Reshaped, Tensor, Transposed
from weightpack._edits import renaming, selection
from weightpack._edits.pieces import Agreed, Joined, Piece, with_size
from weightpack.names import strip_suffix

Origins = dict[str, tuple[str, ...]]
"""For each tensor that has a new name, the names of those that it was made from."""


class _Made(NamedTuple):
    name: str
    tensor: Tensor
    note: Note
    origins: tuple[str, ...]


class Shaper:
    """Makes one rule's change. `where` names the rule, for messages."""

    def __init__(self, contents: Contents, where: str) -> None:
        if unpaired := [n for n in contents.named("slot") if contents.note(n).variable is None]:
            raise UsageError(
                f"{where}: {contents.origin} does not say which weights {some(unpaired)} "
                "belong to, so they can't follow them. Add --no-optimizer."
            )
        self._contents, self._tensors, self._where = contents, contents.tensors, where
        self._followers: dict[str | None, list[str]] = defaultdict(list)
        for name, note in contents.notes.items():
            self._followers[note.variable].append(name)

    def transpose(self, names: set[str], given: Sequence[int] | Literal[True]) -> Contents:
        tensors = dict(self._tensors)
        names = selection.with_followers(self._contents, names)
        for name in sorted(names):
            if self._is_number(name):
                continue
            natural = list(range(len(tensors[name].shape)))
            axes = natural[::-1] if given is True else [int(axis) for axis in given]
            if sorted(axes) != natural:
                raise self._misfit(f"the axes {axes} don't fit", name)
            tensors[name] = Transposed(tensors[name], axes)
        return as_given(replace(self._contents, tensors=tensors), names)

    def reshape(self, names: set[str], given: Sequence[int] | Literal["squeeze"]) -> Contents:
        tensors = dict(self._tensors)
        for leader in self.leaders(names):
            shape = self._shape_for(leader, given)
            for name in self._family(leader):
                if not self._is_number(name):
                    tensors[name] = Reshaped(tensors[name], shape)
        return replace(self._contents, tensors=tensors)

    def split(
        self, pieces: Mapping[str, Sequence[str]], axis: int, sizes: Sequence[int] | None
    ) -> tuple[Contents, Origins]:
        """`pieces` has the new names for each weight."""
        return self._with([m for w in pieces for m in self._split(w, pieces[w], axis, sizes)])

    def concat(self, wholes: Mapping[tuple[str, ...], str], axis: int) -> tuple[Contents, Origins]:
        """`wholes` has the new name for each row of weights."""
        return self._with([m for row in wholes for m in self._concat(row, wholes[row], axis)])

    def leaders(self, names: Collection[str]) -> list[str]:
        """The names, without slots and averages whose weight is among them."""
        return [n for n in self._tensors if n in names and self._note(n).variable not in names]

    def _shape_for(self, name: str, given: Sequence[int] | Literal["squeeze"]) -> Shape:
        old = self._tensors[name].shape
        if isinstance(given, str):
            return tuple(size for size in old if size != 1)
        sizes, count = [int(size) for size in given], math.prod(old)
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = count // -math.prod(sizes)
        if -1 in sizes or math.prod(sizes) != count:
            raise self._misfit(f"the shape {list(given)} does not fit", name)
        return limits.checked_shape(self._where, name, sizes)

    def _split(
        self, weight: str, names: Sequence[str], axis: int, sizes: Sequence[int] | None
    ) -> Iterator[_Made]:
        axis = self._axis_of(weight, axis)
        length = self._tensors[weight].shape[axis]
        pieces = f"pieces of {list(sizes)}" if sizes else f"{len(names)} equal pieces"
        sizes = [int(size) for size in sizes or [length // len(names)] * len(names)]
        if sum(sizes) != length:
            raise self._misfit(f"{pieces} don't make up axis {axis} of", weight)
        for new, size, end in zip(names, sizes, accumulate(sizes), strict=True):
            for name in self._family(weight):
                whole = self._tensors[name]
                tensor = whole if self._is_number(name) else Piece(whole, axis, end - size, size)
                yield self._made(tensor, (name,), new)

    def _concat(self, weights: Sequence[str], new: str, axis: int) -> Iterator[_Made]:
        if absent := [name for name in weights if name not in self._tensors]:
            raise UsageError(
                f"{self._where}: there is no {some(absent)} to join into {new!r}. After the rules "
                f"before it, the names are {some(self._tensors)}."
            )
        axis, *_ = (self._axis_of(weight, axis) for weight in weights)
        families = [sorted(self._family(weight), key=self._purpose) for weight in weights]
        purposes = [[self._purpose(name) for name in family] for family in families]
        if any(each != purposes[0] or len(set(each)) < len(each) for each in purposes):
            raise UsageError(
                f"{self._where}: {some(weights)} don't have the same slots and averages, so those "
                "can't be joined. Add --no-optimizer, or --exclude them."
            )
        for names in zip(*families, strict=True):
            self._check_alike(names, axis)
            tensors = [self._tensors[name] for name in names]
            if self._is_number(names[0]):
                yield self._made(Agreed(tensors, f"{self._where}: {some(names)}"), names, new)
            else:
                yield self._made(Joined(tensors, axis), names, new)

    def _check_alike(self, names: Sequence[str], axis: int) -> None:
        tensors, layouts = self._tensors, {self._contents.layout_of(name) for name in names}
        forms = {
            (t.dtype.name, len(t.shape), with_size(t.shape, axis, 0))
            for t in (tensors[name] for name in names)
        }
        if len(forms) > 1 or (len(layouts) > 1 and "given" not in layouts):
            found = ", ".join(f"{name!r} is {tensors[name].describe()}" for name in names)
            raise UsageError(
                f"{self._where}: expected one dtype, one layout, and shapes that differ only in "
                f"axis {axis}, but {found}."
            )

    def _axis_of(self, weight: str, axis: int) -> int:
        tensor, owner = self._tensors[weight], self._note(weight).variable
        if owner is not None or tensor.dtype is STRING:
            what = f"belongs to {owner!r}" if owner else "holds strings"
            raise UsageError(
                f"{self._where}: {weight!r} {what}. Only weights of numbers are split or joined, "
                "and their slots and averages follow them."
            )
        if not -len(tensor.shape) <= axis < len(tensor.shape):
            raise self._misfit(f"there is no axis {axis} in", weight)
        return int(axis) % len(tensor.shape)

    def _family(self, weight: str) -> list[str]:
        shape, followers = self._tensors[weight].shape, self._followers[weight]
        for name in followers:
            if self._tensors[name].shape not in (shape, ()):
                raise UsageError(
                    f"{self._where}: {name!r} has the shape {self._tensors[name].shape} and its "
                    f"weight {shape}, so it can't follow it. Add --no-optimizer."
                )
        return [weight, *followers]

    def _made(self, tensor: Tensor, origins: tuple[str, ...], weight: str) -> _Made:
        """Names a new weight or slot. It loses its label and address, being in no saved model."""
        old, note = origins[0], self._note(origins[0])._replace(label=None, address=None)
        if any(self._contents.layout_of(name) == "given" for name in origins):
            note = _given(note)
        if note.variable is None:
            return _Made(weight, tensor, note, origins)
        name = renaming.substituted(old, strip_suffix(note.variable), strip_suffix(weight))
        if name == old and weight != note.variable:  # it was named by its position
            name = f"{strip_suffix(weight)}/{old}"
        return _Made(name, tensor, note._replace(variable=weight), origins)

    def _with(self, made: Sequence[_Made]) -> tuple[Contents, Origins]:
        """The contents with each new tensor in the place of the first that it was made from."""
        gone = {name for each in made for name in each.origins}
        heirs = defaultdict(list)
        for each in made:
            heirs[each.origins[0]].append(each)
        result: dict[str, _Made] = {}
        for old, tensor in self._tensors.items():
            for each in (
                heirs[old] if old in gone else [_Made(old, tensor, self._note(old), (old,))]
            ):
                if (rival := result.setdefault(each.name, each)) is not each:
                    raise UsageError(
                        f"{self._where}: two tensors, from {rival.origins[0]!r} and {old!r}, would "
                        f"both be named {each.name!r}. Change the names in the rule."
                    )
        tensors = {name: each.tensor for name, each in result.items()}
        notes = {name: each.note for name, each in result.items()}
        origins = {each.name: each.origins for each in made}
        return replace(self._contents, tensors=tensors, notes=notes), origins

    def _note(self, name: str) -> Note:
        return self._contents.note(name)

    def _purpose(self, name: str) -> str:
        note = self._note(name)
        return repr((note.role, note.optimizer, note.slot, note.quantity))

    def _is_number(self, name: str) -> bool:
        """Whether it is a scalar that an optimizer keeps for a weight, such as its step."""
        note = self._note(name)
        if note.variable is None or self._tensors[name].shape:
            return False
        weight = self._tensors.get(note.variable)
        return note.role == "state" or weight is None or weight.shape != ()

    def _misfit(self, problem: str, name: str) -> UsageError:
        return UsageError(
            f"{self._where}: {problem} tensor {name!r}, whose shape is "
            f"{self._tensors[name].shape}. Make the rule match only tensors that it fits."
        )


def as_given(contents: Contents, arranged: Collection[str]) -> Contents:
    """Marks tensors as arranged by the user, so that no restore converts them.

    A layer is converted whole or not at all, so the mark goes on its other tensors too.
    """
    layers = {_layer_of(name) for name in arranged if contents.note(name).role == "weight"}
    weights = {name for name in contents.named("weight") if _layer_of(name) in layers}
    marked = selection.with_followers(contents, {*arranged, *weights})
    notes = contents.notes | {n: _given(contents.note(n)) for n in contents.tensors if n in marked}
    return replace(contents, notes=notes)


def _layer_of(name: str) -> str:
    return strip_suffix(name).replace(".", "/").rpartition("/")[0]


def _given(note: Note) -> Note:
    note = note._replace(layout="given")
    return note._replace(kind=None, settings=None) if note.role == "weight" else note

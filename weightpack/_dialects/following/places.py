"""What following a source's addresses through a model finds, and how lists of layers line up."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Shape
from weightpack._dialects.keras import config
from weightpack._dialects.keras.layers import OWN_STATE

Item = TypeVar("Item")

# What preprocessing layers keep. One generation of Keras counts it as weights, and another not.
_ADAPTED = re.compile(rf"\b(summary|idf_weights|num_documents|table-\w+|{OWN_STATE})\b")

# Settings of Keras layers, and the part that each leaves out when it is false.
_SWITCHES = {"center": "beta", "scale": "gamma"}


@dataclass
class Branch:
    """The source's addresses of one scheme, as a tree."""

    children: dict[str, Branch] = field(default_factory=dict)
    tensor: str | None = None

    @classmethod
    def of(cls, source: Contents, scheme: str) -> Branch:
        root = cls()
        for name, note in source.notes.items():
            if (address := address_of(note)).scheme == scheme:
                branch = root
                for edge in address.path:
                    branch = branch.children.setdefault(edge, cls())
                branch.tensor = name
        return root

    @cached_property
    def tensors(self) -> list[str]:
        inner = [name for child in self.children.values() for name in child.tensors]
        return inner if self.tensor is None else [self.tensor, *inner]

    def leaves(self) -> dict[str, str]:
        return {edge: child.tensor for edge, child in self.children.items() if child.tensor}

    def numbered(self, prefix: str = "") -> dict[int, Branch]:
        pattern = re.compile(rf"{prefix}(\d{{1,9}})")
        matches = ((pattern.fullmatch(edge), child) for edge, child in self.children.items())
        return dict(sorted((int(match[1]), child) for match, child in matches if match))


class Doubt(NamedTuple):
    """Layers that were taken in order, from lists of different lengths."""

    variables: list[str]
    counts: tuple[int, int]
    """How many layers the source has, and how many the target."""
    spare: str
    """A tensor or a variable of a layer that is left over."""


@dataclass
class Places:
    """The pairs and doubts that come from following the source's addresses through a model."""

    source: Contents
    target: Contents
    pairs: list[tuple[str, str]] = field(default_factory=list)
    """A variable and its tensor. A variable that is shared may come twice."""
    beside: dict[str, str] = field(default_factory=dict)
    """For a variable, some tensor of its layer, where only the layers could be paired."""
    implied: set[str] = field(default_factory=set)
    """Variables that their layer sets by itself, as it loads the others."""
    own_states: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each variable that stands for a layer's own state, its tensors by their keys."""
    doubts: list[Doubt] = field(default_factory=list)
    other_classes: dict[str, list[str]] = field(default_factory=dict)
    """The tensors of layers whose class the target's list of layers does not have, by class."""
    out_of_order: list[str] = field(default_factory=list)
    """The variables of layers that the source had at another place in its chain."""

    @cached_property
    def switched_off(self) -> dict[str, set[str]]:
        """By a layer's name, the parts that the source's Keras configuration says it lacks."""
        found: dict[str, set[str]] = {}
        for layer in config.objects(config.dig(self.source.metadata, "keras", "model_config")):
            settings = layer["config"]
            off = {part for switch, part in _SWITCHES.items() if settings.get(switch) is False}
            name = str(settings.get("name"))
            found[name] = found.get(name, off) & off  # nested models may repeat a name
        return found

    def anew(self) -> Places:
        return Places(self.source, self.target)

    def align(
        self,
        theirs: Mapping[int, Branch],
        ours: Sequence[Item],
        variables_of: Callable[[Item], list[str]],
    ) -> Iterator[tuple[Item, Branch]]:
        """Pair two lists of layers in order. A gap in `theirs` is a layer that was left out."""
        saved = {rank: shapes(self.source, branch.tensors) for rank, branch in theirs.items()}
        live = [shapes(self.target, variables_of(item)) for item in ours]
        length = max(theirs, default=-1) + 1
        surplus = length - sum(not each for each in saved.values()) - sum(map(bool, live))
        rank, paired = 0, {}
        for index, learned in enumerate(live):
            while learned and saved.get(rank) == []:
                rank += 1
            if not learned and saved.get(rank) != []:
                if rank in saved or surplus <= 0:
                    continue
                surplus -= 1  # the gap is this layer's, of which the source kept nothing
            if rank in saved:
                paired[index] = rank
                yield ours[index], theirs[rank]
            rank += 1
        if not surplus or not paired:
            return
        spare = [(saved[r], theirs[r].tensors) for r in saved if r >= rank and saved[r]]
        spare += [(s, variables_of(ours[i])) for i, s in enumerate(live) if s and i > max(paired)]
        taken = {tuple(live[index]) for index in paired}
        has_misfit = any(live[index] != saved[rank] for index, rank in paired.items())
        if rivals := [names for each, names in spare if has_misfit or tuple(each) in taken]:
            variables = [name for index in paired for name in variables_of(ours[index])]
            count = sum(map(bool, live))
            self.doubts.append(Doubt(variables, (count + surplus, count), rivals[0][0]))


def shapes(contents: Contents, names: Iterable[str]) -> list[Shape]:
    """What tells one layer from another: the shapes of its largest learned tensors."""
    found = [
        contents.tensors[name].shape
        for name in names
        if (note := contents.note(name)).role == "weight"
        if not _ADAPTED.search(f"{name} {note.label} {note.address}")
    ]
    rank = min(2, max(map(len, found), default=0))
    return sorted({shape for shape in found if len(shape) >= rank})

"""Arranges tensors by their names, with slots under their weight and repeated blocks as one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from weightpack._cli import output
from weightpack._core.contents import Contents
from weightpack.names import strip_suffix

_AFTER_SLASH = re.compile(r"(?<=[^/]/)(?=.)")
_AFTER_SLASH_OR_DOT = re.compile(r"(?:(?<=[^/]/)|(?<=[^\W_]\.))(?=.)")
_NUMBER = re.compile(r"(?:_(?=[0-9]+$))?([0-9]+)")  # so that dense_1 is like dense
_DEEPEST = 32
_MOST_RANGES = 3


class TreeLine(NamedTuple):
    label: str
    tensors: list[str]
    """All the tensors that the row stands for, in every repeated block."""
    folded: list[str]
    """Their slots and averages."""
    is_leaf: bool


@dataclass(eq=False)
class _Node:
    label: str = ""
    separator: str = ""
    """What joins it to its children. A tensor has none."""
    children: dict[str, _Node] = field(default_factory=dict)
    tensors: list[str] = field(default_factory=list)
    folded: list[str] = field(default_factory=list)
    likeness: int = 0
    """Equal for nodes with the same shapes, dtypes, roles and slots, and names but for numbers."""

    @property
    def stem(self) -> str:
        return _NUMBER.sub("", self.label)


def rows(contents: Contents, depth: int | None) -> list[TreeLine]:
    root = _grown(contents)
    _compare(root, contents, {})
    return list(_below([root], None, depth or _DEEPEST + 1))


def _grown(contents: Contents) -> _Node:
    followers: dict[str, list[str]] = {}
    own: list[str] = []
    ownerless: list[str] = []
    for name in contents.tensors:
        role, weight = contents.note(name)[:2]
        if weight and weight in contents.tensors and not contents.note(weight).variable:
            followers.setdefault(weight, []).append(name)
        else:
            (ownerless if role == "slot" else own).append(name)
    if not own:
        own, ownerless = ownerless, []
    root, uses = _Node(), Counter(map(strip_suffix, own))
    for name in own:
        short = strip_suffix(name) if uses[strip_suffix(name)] == 1 else name
        has_plain_dots = contents.layout_of(name) == "tf" and "/" in name
        splitter = _AFTER_SLASH if has_plain_dots else _AFTER_SLASH_OR_DOT
        *path, last = splitter.split(short, maxsplit=_DEEPEST)
        node = root
        for part in path:
            if part not in node.children:
                node.children[part] = _Node(part[:-1], part[-1])
            node = node.children[part]
            node.tensors.append(name)
            node.folded += followers.get(name, ())
        # No part ends in a line break, so a tensor never takes the place of a scope.
        node.children[f"{last}\n"] = _Node(last, tensors=[name], folded=followers.get(name, []))
    if ownerless:
        root.children[""] = _Node("(slots of no listed weight)", "/", tensors=ownerless)
    return root


def _compare(node: _Node, contents: Contents, known: dict[object, int]) -> None:
    """Put its children in order, with their numbers rising, and find what it is like."""

    def facts(name: str) -> tuple[str, str, str]:
        note = contents.note(name)
        return contents.tensors[name].describe(), note.role, note.slot or ""

    places: dict[str, int] = {}
    for child in node.children.values():
        _compare(child, contents, known)
        places.setdefault(child.stem, len(places))
    node.children = dict(
        sorted(node.children.items(), key=lambda item: (places[item[1].stem], _numbers(item[1])))
    )
    if node.children:
        inside: list[object] = [(child.stem, child.likeness) for child in _by_stem(node)]
    else:
        inside = [*map(facts, node.tensors), *sorted(map(facts, node.folded))]
    node.likeness = known.setdefault(tuple(inside), len(known))


def _numbers(node: _Node) -> list[tuple[int, str]]:
    return [(len(digits), digits) for digits in _NUMBER.findall(node.label)]


def _by_stem(node: _Node) -> list[_Node]:
    """Its children, in an order that nodes of one likeness share."""
    return sorted(node.children.values(), key=lambda child: child.stem)


def _groups(repeats: list[_Node]) -> list[tuple[str, list[_Node]]]:
    """The children of the first repeat, alike ones together, with their peers in the others."""
    peers = {same[0]: same for same in zip(*map(_by_stem, repeats), strict=True)}
    groups: dict[tuple[str, int], list[tuple[int, _Node]]] = {}
    for place, child in enumerate(repeats[0].children.values()):
        groups.setdefault((child.stem, child.likeness), []).append((place, child))
    return [
        (_label(members), [peer for _, child in members for peer in peers[child]])
        for members in groups.values()
    ]


def _label(members: list[tuple[int, _Node]]) -> str:
    """The label for a group of alike siblings. A range, such as `h0 ... h11`, has no gaps."""
    if len(members) == 1:
        return members[0][1].label
    runs: dict[int, list[str]] = {}
    for count, (place, node) in enumerate(members):
        runs.setdefault(place - count, []).append(node.label)
    dots = output.glyph("…", "...")
    parts = [f"{run[0]} {dots} {run[-1]}" if run[2:] else ", ".join(run) for run in runs.values()]
    if len(parts) > _MOST_RANGES:
        parts[2:] = [dots]
    return f"{', '.join(parts)} ({output.glyph('×', 'x')}{len(members):,})"  # noqa: RUF001


def _below(repeats: list[_Node], margin: str | None, levels: int) -> Iterator[TreeLine]:
    groups = _groups(repeats) if levels else []
    for count, (label, nodes) in enumerate(groups, 1):
        left, is_single = levels - 1, len(nodes) == len(repeats)
        while is_single and left and len(nodes[0].children) == 1:  # a chain takes one line
            separator, left = nodes[0].separator, left - 1
            [(inner, nodes)] = _groups(nodes)
            label += separator + inner
        if margin is None:
            branch, inset = "", ""
        elif count < len(groups):
            branch, inset = margin + output.glyph("├─ ", "|- "), margin + output.glyph("│  ", "|  ")
        else:
            branch, inset = margin + output.glyph("└─ ", "`- "), margin + "   "
        tensors = [name for node in nodes for name in node.tensors]
        folded = [name for node in nodes for name in node.folded]
        yield TreeLine(branch + label, tensors, folded, not nodes[0].separator)
        yield from _below(nodes, inset, left)

"""Lays text out within a terminal's width, in which some characters take two columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from weightpack.names import strip_suffix

Rows = Sequence[Sequence[str]]

_GAP = "  "
_ROOMY, _CRAMPED = 30, 16  # widths for a column of names
_ROOMY_IN_A_TREE = 22
_COMPONENT = re.compile(r"[^/.]*[/.]|[^/.]+")
_MOST_COMPONENTS = 32
_TREE_LINES = re.compile(r"(?:[│├└|` ][─ -] )*")


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # its tables are slow to import

    return cell_len(text)


def _fitting(text: str, width: int) -> int:
    """How many of the first characters fit. One always does."""
    used = 0
    for count, character in enumerate(text):
        if (used := used + width_of(character)) > width:
            return max(count, 1)
    return len(text)


def clipped(text: str, width: int) -> str:
    fits = _fitting(text, width) == len(text)
    return text if fits else f"{text[: _fitting(text, width - 3)]}..."


def wrapped(text: str, width: int, indent: int = 0) -> list[str]:
    """Lines that break after a space or a slash where there is one, and hold all of the text."""
    if width_of(text) <= width:
        return [text]
    lines: list[str] = []
    start, indent = 0, min(indent, width // 2)
    while start < len(text):
        margin = indent if lines else 0
        piece = text[start : start + 4 * width]
        piece = piece[: _fitting(piece, width - margin)]
        if start + len(piece) < len(text):
            ends = (piece.rfind(mark, len(piece) // 2) + 1 for mark in " /")
            piece = piece[: next(filter(None, ends), None)]
        lines.append(" " * margin + piece)
        start += len(piece)
    return lines


def aligned(rows: Rows, right: Collection[int] = ()) -> list[str]:
    widths = _widths(rows)
    return [
        _GAP.join(_padded(cell, widths[n], n in right) for n, cell in enumerate(row))
        for row in rows
    ]


def _widths(rows: Rows) -> list[int]:
    return [max(map(width_of, column)) for column in zip(*rows, strict=True)]


def _padded(cell: str, width: int, is_right: bool = False) -> str:
    padding = " " * (width - width_of(cell))
    return padding + cell if is_right else cell + padding


def fits(rows: Rows, width: int) -> bool:
    return sum(size + len(_GAP) for size in _widths(rows)) - len(_GAP) <= width


def table(
    rows: Rows, right: Collection[int], spare: Sequence[int], width: int, shorten: bool
) -> list[str]:
    """The first column has names. To make room for them, the `spare` columns go, in that order."""
    widths = dict(enumerate(_widths(rows)))
    longest = widths.pop(0)

    def left_over() -> int:
        return width - sum(size + len(_GAP) for size in widths.values())

    for column in spare:
        if left_over() < min(longest, _ROOMY if shorten else _ROOMY_IN_A_TREE):
            del widths[column]
    is_stacked = left_over() < min(longest, _CRAMPED)
    room = width if is_stacked else min(longest, left_over())
    names = [row[0] for row in rows]
    lines = []
    for name, row in zip(shortened(names, room) if shorten else names, rows, strict=True):
        cells = [_padded(row[n], size, n in right) for n, size in widths.items()]
        depth = match.end() if (match := _TREE_LINES.match(name)) else 0
        first, *rest = wrapped(name, room, depth + len(_GAP))
        if is_stacked:
            facts = _GAP.join(filter(None, map(str.strip, cells)))
            lines += [first, *rest, *wrapped(2 * _GAP + facts, width, 2 * len(_GAP))]
        else:
            lines += [_GAP.join([_padded(first, room), *cells]), *rest]
    return [line.rstrip() for line in lines]


def shortened(names: Sequence[str], width: int) -> list[str]:
    """The names, with `...` for components that don't tell them apart. Some may stay too long."""
    if all(width_of(name) <= width for name in names):
        return list(names)
    paths = [_components(strip_suffix(name)) for name in names]
    prefixes: dict[tuple[int, str], int] = {}  # a trie, from a parent and a component to a child
    parents = []
    for path in paths:
        nodes = [0]
        for component in path:
            nodes.append(prefixes.setdefault((nodes[-1], component), len(prefixes) + 1))
        parents.append(nodes)
    branches = Counter(parent for parent, _ in prefixes)
    short = [
        name if width_of(name) <= width else _elided(path, [branches[n] > 1 for n in nodes], width)
        for name, path, nodes in zip(names, paths, parents, strict=True)
    ]
    uses = Counter(short) + Counter(
        old for old, new in zip(names, short, strict=True) if old != new
    )
    return [new if uses[new] == 1 else old for old, new in zip(names, short, strict=True)]


def _components(name: str) -> list[str]:
    found = _COMPONENT.findall(name)
    return [*found[:_MOST_COMPONENTS], *filter(None, ["".join(found[_MOST_COMPONENTS:])])]


def _elided(path: list[str], is_telling: list[bool], width: int) -> str:
    """The path with `...` for components that are not telling. The last always stays."""
    parts, length, follows_a_gap = list(path), width_of("".join(path)), False
    for n, component in enumerate(path[:-1]):
        if length <= width:
            break
        mark = "" if follows_a_gap else ".../"
        follows_a_gap = not is_telling[n] and width_of(component) > len(mark)
        if follows_a_gap:
            parts[n], length = mark, length - width_of(component) + len(mark)
    return "".join(parts)

"""The text of literals, expressions and long lines, as a formatter would leave it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache

from weightpack._port.steps import Code

WIDTH = 88
INDENT = "    "

_PLACE = re.compile(r"\$(\d+)")
_STATEMENT = re.compile(r"(return |[\w, ]+ = )(.*)")
_LEVELS = ("if else", "== != < <= > >=", "|", "&", "+ -", "* / // % @")
_BINDING = {operator: level for level, each in enumerate(_LEVELS) for operator in each.split()}
_UNARY, _ATOM = len(_LEVELS), len(_LEVELS) + 1


def literal(value: object) -> str:
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return re.sub(r"e\+?(-?)0?", r"e\1", repr(value)) if isinstance(value, float) else repr(value)


def _outside(text: str) -> Iterator[tuple[int, str]]:
    """The characters that are in no brackets or quotes, and the outermost brackets."""
    depth, is_quoted = 0, False
    for at, character in enumerate(text):
        is_quoted ^= character == '"'
        depth -= character in ")]"
        if not depth and not is_quoted:
            yield at, character
        depth += character in "(["


@cache
def _binding(text: str) -> int:
    """How tightly an expression holds together."""
    words = "".join(character for _, character in _outside(text)).split()
    return min(
        (_BINDING[w] for w in words if w in _BINDING), default=_UNARY if text[:1] in "-~" else _ATOM
    )


def filled(template: str, operands: Sequence[str]) -> str:
    """Each operand in its place, in parentheses only where it needs them."""

    def operand(place: re.Match[str]) -> str:
        text, before, after = (
            operands[int(place[1])],
            template[: place.start()],
            template[place.end() :],
        )
        if text.isidentifier():
            return text
        left = (
            _UNARY if before[-1:] in ("-", "~") else _BINDING.get("".join(before.split()[-1:]), -1)
        )
        left = left if before[-1:] in (" ", "-", "~") else -1
        right = _BINDING.get("".join(after.split()[:1]), -1) if after[:1] == " " else -1
        own = _binding(text)
        is_bound = after[:1] in (".", "[") and (own < _ATOM or text[:1].isdigit())
        is_looser = own <= left or own < right or own == right <= _BINDING["=="]
        return f"({text})" if is_bound or is_looser else text

    # A formatter puts spaces around a slice's colon only if a bound is more than a name.
    return re.sub(r"(\[|, )(\w*) ?: (\w+)(?=[\],])", r"\1\2:\3", _PLACE.sub(operand, template))


def _cut(text: str, pattern: str) -> list[str]:
    """The parts between the matches that are in no brackets."""
    outside = {at for at, _ in _outside(text)}
    cuts = [match for match in re.finditer(pattern, text) if match.start() in outside]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def _terms(text: str) -> list[str]:
    """It is cut before each of its loosest operators."""
    operators = [re.escape(each) for each, level in _BINDING.items() if level == _binding(text)]
    return _cut(text, f" (?=({'|'.join(operators)}) )") if operators else [text]


def _links(text: str) -> list[str]:
    """The calls of a chain of three or more."""
    links = _cut(text, r"(?<=[)\]])(?=\.)")
    return links if len(links) > 2 else [text]


def _needs_parentheses(value: str) -> bool:
    """Whether a formatter would rather put it in parentheses than break its last brackets."""
    terms = _terms(value)
    if len(_cut(value, ", ")) > 1 or len(terms) > 2 or len(_links(value)) > 1:
        return True
    return len(terms) == 2 and (value[-1] != ")" or value.endswith("()")) and value[0] != "("


def _enclosed(value: str, depth: int) -> list[str]:
    if len(items := _cut(value, ", ")) > 1:
        return [line for item in items for line in wrapped(f"{item},", depth)]
    parts = [value]
    for split in (_terms, _links):
        fits = WIDTH - len(INDENT * depth)
        parts = [each for part in parts for each in (split(part) if len(part) > fits else [part])]
    return [line for part in parts for line in wrapped(part, depth)]


def wrapped(line: str, depth: int) -> list[str]:
    """A long line is broken in its last brackets, with an item to a line if one won't do."""
    margin = INDENT * depth
    statement = _STATEMENT.fullmatch(line)
    if statement and len(margin + line) > WIDTH and _needs_parentheses(statement[2]):
        return [f"{margin}{statement[1]}(", *_enclosed(statement[2], depth + 1), f"{margin})"]
    brackets = [at for at, character in _outside(line) if character in "([])"]
    pairs = [(a, b) for a, b in zip(brackets[::2], brackets[1::2], strict=True) if b > a + 1]
    if len(margin + line) <= WIDTH or not pairs:
        return [margin + line]
    start, end = next((pair for pair in reversed(pairs) if len(margin) + pair[0] < WIDTH), pairs[0])
    inside = line[start + 1 : end]
    commas = [at for at, character in _outside(inside) if character == ","]
    items = [
        inside[a + 1 : b].strip()
        for a, b in zip([-1, *commas], [*commas, len(inside)], strict=True)
    ]
    is_call = line[:start][-1:].isalnum()
    if not commas or (is_call and len(margin + INDENT + inside) <= WIDTH):
        body = wrapped(inside, depth + 1)
    else:
        body = [each for item in filter(None, items) for each in wrapped(f"{item},", depth + 1)]
    return [margin + line[: start + 1], *body, margin + line[end:]]

"""What `ls` prints: a list or a tree of the tensors, their totals, and the metadata."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from weightpack._cli import fitting, output
from weightpack._compare.statistics import Statistics
from weightpack._core import plain_json
from weightpack._core.contents import ROLES, Contents
from weightpack._core.errors import printable

Measured = Mapping[str, Statistics]

_MOST_STEPS, _MOST_KEYS, _MOST_SLOTS = 30, 10, 4
_DTYPE, _PARAMETERS = 1, 3  # columns


def as_json(contents: Contents, steps: list[int], statistics: Measured) -> None:
    tensors = []
    for name, tensor in contents.tensors.items():
        role, variable, slot = contents.note(name)[:3]
        entry = {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape, "role": role}
        entry |= {"variable": variable, "slot": slot, "nbytes": tensor.nbytes}  # type: ignore[dict-item]
        tensors.append(entry | (plain_json.pack(statistics[name]._asdict()) if statistics else {}))
    about = {"format": contents.format, "step": contents.step, "steps": steps}
    output.as_json(about | {"metadata": plain_json.pack(contents.metadata), "tensors": tensors})


def as_list(contents: Contents, statistics: Measured) -> None:
    rows, owners = [_header(statistics)], [""]
    for name, tensor in contents.tensors.items():
        note = contents.note(name)
        role = " ".join(filter(None, (note.role, note.slot)))
        figures = _figures(statistics[name]) if statistics else ()
        sizes = (f"{math.prod(tensor.shape):,}", output.size(tensor.nbytes))
        rows.append((name, tensor.dtype.name, str(tensor.shape), *sizes, *figures, role))
        owners.append(f" of {note.variable}" if note.variable else "")
    full = [(*row[:-1], row[-1] + owner) for row, owner in zip(rows, owners, strict=True)]
    width = output.terminal_width()
    if not width or fitting.fits([list(map(printable, row)) for row in full], width):
        rows = full
    output.fitted_table(rows, range(_PARAMETERS, len(rows[0]) - 1), (_PARAMETERS,), shorten=True)


def as_tree(contents: Contents, statistics: Measured, depth: int | None) -> None:
    from weightpack._cli import tree

    rows = [_header(statistics)]
    for label, own, folded, is_leaf in tree.rows(contents, depth):
        first = contents.tensors[own[0]]
        kind = (first.dtype.name, str(first.shape)) if is_leaf else ("", "")
        sizes = (f"{_parameters(contents, own):,}", _size(contents, own + folded))
        figures = _figures(_pooled(contents, statistics, own, folded)) if statistics else ()
        rows.append((label, *kind, *sizes, *figures, _roles(contents, own, folded)))
    output.fitted_table(rows, range(_PARAMETERS, len(rows[0]) - 1), (_DTYPE,))


def _header(statistics: Measured) -> tuple[str, ...]:
    extra = Statistics._fields if statistics else ()
    return ("name", "dtype", "shape", "parameters", "size", *extra, "role")


def _figures(found: Statistics) -> tuple[str, ...]:
    return (*map(output.number, found[:4]), str(found.nan), str(found.inf))


def _parameters(contents: Contents, names: Iterable[str]) -> int:
    return sum(math.prod(contents.tensors[name].shape) for name in names)


def _size(contents: Contents, names: Iterable[str]) -> str:
    return output.size(sum(contents.tensors[name].nbytes for name in names))


def _roles(contents: Contents, own: list[str], folded: list[str]) -> str:
    """A tree row's roles, such as "+m +v" for weights with Adam's slots."""
    roles = sorted({contents.note(name).role for name in own}, key=ROLES.index)
    slots = sorted({note.slot or note.role for note in map(contents.note, folded)})
    if len(slots) > _MOST_SLOTS:
        slots[_MOST_SLOTS - 1 :] = ["..."]
    words: list[str] = [] if "weight" in roles else list(roles)
    return " ".join(words + [f"+{slot}" for slot in slots])


def _pooled(
    contents: Contents, statistics: Measured, own: list[str], folded: list[str]
) -> Statistics:
    """The statistics of several tensors together. NaN and infinity count in folded ones too."""
    nan = sum(statistics[name].nan for name in own + folded)
    inf = sum(statistics[name].inf for name in own + folded)
    parts = []
    for name in own:
        low, high, mean, std, *not_finite = statistics[name]
        if low is not None and high is not None and mean is not None and std is not None:
            parts.append((_parameters(contents, [name]) - sum(not_finite), low, high, mean, std))
    if not parts:
        return Statistics(nan=nan, inf=inf)
    counts, lows, highs, _, _ = zip(*parts, strict=True)
    total = sum(counts)
    centre = sum(count / total * mean for count, _, _, mean, _ in parts)
    spreads = (
        math.sqrt(n / total) * math.hypot(std, mean - centre) for n, _, _, mean, std in parts
    )
    return Statistics(min(lows), max(highs), centre, math.hypot(*spreads), nan, inf)


def totals(contents: Contents, steps: list[int]) -> None:
    groups = {role: names for role in ROLES if (names := contents.named(role))}
    rows = []
    for title, names in (*groups.items(), ("total", list(contents.tensors))):
        parameters = output.counted(_parameters(contents, names), "parameter")
        rows.append(
            (title, output.counted(len(names), "tensor"), parameters, _size(contents, names))
        )
    output.say("")
    output.fitted_table(rows, right=(1, 2, 3))
    step = "" if contents.step is None else f", step {contents.step}"
    output.paragraph(f"{contents.origin}: {contents.format}{step}")
    if len(steps) > 1:
        shown = ["..."] * (len(steps) > _MOST_STEPS) + list(map(str, steps[-_MOST_STEPS:]))
        output.paragraph(f"The run has {len(steps):,} steps: {', '.join(shown)}")
    if "average" in groups:
        output.paragraph(
            "It has moving averages, which often score better: convert --use-ema takes them."
        )


def metadata(contents: Contents, metrics: Mapping[int, Mapping[str, Any]]) -> None:
    """A line for each key, and for the metrics of each of these steps."""
    entries = {key: value for key, value in contents.metadata.items() if value != {}}
    if contents.step is not None and metrics.get(contents.step):
        entries.pop("metrics", None)
    lines = [
        f"metrics at step {step}: {_inline(found)}" for step, found in metrics.items() if found
    ]
    lines += (f"{key}: {_inline(value)}" for key, value in islice(entries.items(), _MOST_KEYS))
    if len(entries) > _MOST_KEYS:
        lines.append(f"... and {len(entries) - _MOST_KEYS:,} more keys, which --json shows")
    for line in lines:
        output.say(fitting.clipped(printable(line), output.line_width()))


def _inline(value: Any) -> str:
    return ", ".join(_pairs(value)) if isinstance(value, Mapping) else _plain(value)


def _pairs(mapping: Mapping[str, Any]) -> Iterator[str]:
    """Each `key=value`, with nested values last, since the line may be cut short."""
    for key in sorted(mapping, key=lambda key: isinstance(mapping[key], dict | list)):
        yield f"{key}={_plain(mapping[key])}"


def _plain(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

"""The projector's labels, from a list or a file to a TSV that keeps each on its own point."""

import csv
import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from weightpack._core.errors import UsageError
from weightpack._storage import Location, locate

Rows = list[list[str]]

_BREAKS_A_ROW = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_COLUMN_NAME = re.compile(r"(?i)\s*(label|name|word|token|class|category|text|title|id)s?\s*")


def tsv(labels: Any, count: int) -> str:
    if isinstance(labels, str | os.PathLike):
        names, rows = _read(locate(labels), count)
    else:
        names, rows = _given(labels)
    if len(rows) != count:
        raise UsageError(f"Expected {count:,} labels, one for each point, found {len(rows):,}.")
    # TensorBoard takes the first line for a header exactly when it has a tab.
    lines = [names, *rows] if len(names) > 1 else rows
    return "".join("\t".join(map(_cell, line)) + "\n" for line in lines)


def _cell(text: str) -> str:
    """A label made safe for TensorBoard's TSV, which has no quoting and drops blank lines."""
    text = _BREAKS_A_ROW.sub(lambda match: repr(match[0])[1:-1], text)
    return text if text.replace("\ufeff", "").strip() else "(blank)"


def _given(labels: Any) -> tuple[list[str], Rows]:
    if isinstance(labels, Mapping) or hasattr(labels, "columns"):
        columns = {str(name): _listed(labels[name]) for name in labels}
        if len({len(column) for column in columns.values()}) != 1:
            lengths = {name: len(column) for name, column in columns.items()}
            raise UsageError(f"Expected columns of labels of one length, found {lengths}.")
        return list(columns), [list(map(_text, row)) for row in zip(*columns.values(), strict=True)]
    items = _listed(labels)
    rows = [list(map(_text, i if isinstance(i, list | tuple) else [i])) for i in items]
    if len(widths := set(map(len, rows))) > 1 or 0 in widths:
        raise UsageError(f"Expected rows of labels of one length, found {sorted(widths)}.")
    return [f"column {number + 1}" for number in range(max(widths, default=0))], rows


def _listed(values: Any) -> list[Any]:
    values = values.numpy() if hasattr(values, "numpy") else values
    try:
        return list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise UsageError(f"Expected a list of labels, found {type(values).__name__}.") from None


def _text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _read(file: Location, count: int) -> tuple[list[str], Rows]:
    data = file.read_whole()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text. Save it again with that encoding.")
    rows = _rows(text, file, count)
    while max(map(len, rows), default=0) > 1 and not any(row[-1].strip() for row in rows if row):
        rows = [row[:-1] for row in rows]  # a separator at the end of each line
    filled = _filled(rows)
    width = len(filled[0]) if filled else 1
    if ragged := next((row for row in filled if len(row) != width), None):
        raise UsageError(
            f"{file}: expected {width} columns in each row, found {len(ragged)} in {ragged!r:.80}. "
            "Quote the labels that hold the separator, or list one label a line in a .txt file."
        )
    # A blank row is a blank label only if the count says so.
    end = max((index + 1 for index, row in enumerate(rows) if row and row[0].strip()), default=0)
    for reading in (filled, rows[:end], rows):
        has_header = width > 1 or (len(reading) == count + 1 and reading and _is_name(reading[0]))
        if len(reading) == count + bool(has_header):
            padded = [row if len(row) == width else [""] * width for row in reading]
            return (padded[0], padded[1:]) if has_header else ([], padded)
    header = "a header row and " if width > 1 else ""
    hint = (
        ' If the first row names the column, call it "label".' if len(filled) == count + 1 else ""
    )
    raise UsageError(
        f"{file}: expected {header}{count:,} rows of labels, one for each point, found "
        f"{len(filled):,} rows in all.{hint}"
    )


def _is_name(row: list[str]) -> bool:
    return len(row) == 1 and bool(_COLUMN_NAME.fullmatch(row[0]))


def _rows(text: str, file: Location, count: int) -> Rows:
    lines = [line.rstrip("\n") for line in io.StringIO(text, newline=None)]
    ending = file.name.lower().rpartition(".")[2]
    if ending == "csv":
        readings = _csv_readings(text, ",;\t")
        if not readings:
            raise UsageError(f"{file} is not valid CSV. Check its quotes.")
        return next((rows for rows in readings if _even_width(rows) > 1), readings[0])
    if ending != "tsv" and not all("\t" in line for line in lines if line.strip()):
        return [[line] for line in lines]
    # A vocabulary may hold a lone quote, so only a cell that is all in quotes counts as quoted.
    plain = [[_unquoted(cell) for cell in line.split("\t")] for line in lines]
    if _fits(plain, count):
        return plain
    quoted = _csv_readings(text, "\t")
    is_one_column = all(len(row) < 2 for rows in quoted for row in rows)
    others = _csv_readings(text, ",;") if is_one_column else []
    tables = [rows for rows in others if _even_width(rows) > 1]
    fallback = next(filter(_even_width, (plain, *quoted)), plain)
    return next((rows for rows in (*quoted, *tables) if _fits(rows, count)), fallback)


def _csv_readings(text: str, separators: str) -> list[Rows]:
    """The rows by each separator under which the quotes are sound."""
    if re.match(r"sep=.\r?\n", text):  # a spreadsheet's note to itself
        text = text.partition("\n")[2]
    readings = []
    for separator in separators:
        stream = io.StringIO(text, newline=None)
        with suppress(csv.Error):
            readings.append(
                list(csv.reader(stream, delimiter=separator, strict=True, skipinitialspace=True))
            )
    return readings


def _filled(rows: Rows) -> Rows:
    return [row for row in rows if any(cell.strip() for cell in row)]


def _even_width(rows: Rows) -> int:
    """The number of columns, or 0 if the rows differ in it."""
    widths = set(map(len, _filled(rows)))
    return widths.pop() if len(widths) == 1 else 0


def _fits(rows: Rows, count: int) -> bool:
    """Whether there is a row for each point, under a header if there are several columns."""
    width, filled = _even_width(rows), _filled(rows)
    if len(filled) == count + 1:
        return width > 1 or (width == 1 and _is_name(filled[0]))
    return width == 1 and len(filled) == count


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")+"', cell) else cell

"""Tables, sizes, JSON and the progress bar. Whatever came from a file is printed as text."""

import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
from rich.filesize import pick_unit_and_suffix

from weightpack._cli import fitting
from weightpack._core import progress
from weightpack._core.errors import printable

_WORTH_A_BAR = 64 << 20
_WIDEST_PADDING = 120
_PIPED_WIDTH, _USUAL_WIDTH = 100, 80


def say(text: str) -> None:
    _write(printable(text) + "\n")


def tell(text: str) -> None:
    """Prints a remark on stderr, to keep it out of the results."""
    _write(printable(text) + "\n", is_result=False)


def _write(text: str, is_result: bool = True) -> None:
    try:
        click.echo(text, nl=False, err=not is_result)
    except BrokenPipeError:  # nobody reads on, but the work and its exit status still count
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1 if is_result else 2)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """No cell is ever cut or wrapped, so a name can be copied or piped."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{'>' if n in right else '<'}{w}}}" for n, w in enumerate(widths))
    _write("".join(f"{layout.format(*row).rstrip()}\n" for row in cells))


def fitted_table(
    rows: fitting.Rows, right: Collection[int], spare: Sequence[int] = (), shorten: bool = False
) -> None:
    """`table`, but on a terminal it is laid out by `fitting.table`."""
    if width := terminal_width():
        cells = [list(map(printable, row)) for row in rows]
        paragraph(*fitting.table(cells, right, spare, width, shorten))
    else:
        table(rows, right)


def paragraph(*lines: str) -> None:
    """`say`, but on a terminal long lines are wrapped."""
    shown = list(map(printable, lines))
    if width := terminal_width():
        shown = [part.rstrip() for line in shown for part in fitting.wrapped(line, width, 2)]
    _write("".join(f"{line}\n" for line in shown))


def terminal_width() -> int | None:
    """None if the results go to a pipe or a file."""
    if not os.isatty(1):
        return None
    import shutil

    return shutil.get_terminal_size().columns or _USUAL_WIDTH


def line_width() -> int:
    return terminal_width() or _PIPED_WIDTH


def glyph(drawn: str, plain: str) -> str:
    return drawn if getattr(sys.stdout, "encoding", "").lower().startswith("utf") else plain


def as_json(value: Any) -> None:
    _write(json.dumps(value) + "\n")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def size(count: int) -> str:
    """A number of bytes to three digits, such as "1.49 GB"."""
    rounded_up = count * 2000 // 1999  # 999.5 kB must show as 1 MB
    unit, suffix = pick_unit_and_suffix(rounded_up, ["B", "kB", "MB", "GB", "TB"], 1000)
    return f"{count / unit:.3g} {suffix}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar(verb: str) -> Iterator[None]:
    """Shown on a terminal, for work that is long enough to wonder about."""
    bars = []

    def start(total: int) -> progress.Advance:
        if total < _WORTH_A_BAR:
            return lambda count: None
        from rich import console
        from rich import progress as rich

        columns = (rich.TextColumn(verb), rich.BarColumn(), rich.DownloadColumn())
        speed = (rich.TransferSpeedColumn(), rich.TimeRemainingColumn())
        bar = rich.Progress(
            *columns,
            *speed,
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bars.append(bar)
        bar.start()
        return partial(bar.advance, bar.add_task(verb, total=total))

    token = progress.observer.set(start if os.isatty(2) else None)
    try:
        yield
    finally:
        progress.observer.reset(token)
        for bar in bars:
            bar.stop()

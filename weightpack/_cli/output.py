"""Tables, sizes, JSON and the progress bar. Whatever came from a file is printed as text."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from weightpack._core import progress
from weightpack._core.errors import printable

_WORTH_A_BAR = 64 << 20
_WIDEST_PADDING = 120


def say(text: str) -> None:
    _write(printable(text) + "\n")


def tell(text: str) -> None:
    """On stderr, since it is no result."""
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


def as_json(value: Any) -> None:
    _write(json.dumps(value) + "\n")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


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

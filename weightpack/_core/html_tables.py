"""Tables for a notebook. Whatever came from a file is shown as text."""

import html
from collections.abc import Iterable, Sequence
from itertools import islice

from weightpack._core.errors import printable

_MOST_ROWS, _LONGEST_CELL = 100, 300
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"  # or Jupyter would typeset what is between two $


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]], count: int) -> str:
    """The first of `count` rows. The others are counted, and never asked for."""
    body = [_row("td", row) for row in islice(rows, _MOST_ROWS)]
    if count > len(body):
        more = f"... and {count - len(body):,} more"
        body.append(f'<tr><td colspan="{len(header)}" style="text-align:left">{more}</td></tr>')
    return (
        f'<table class="{_NO_FORMULAS}"><caption>{_escaped(caption)}</caption>'
        f"<thead>{_row('th', header)}</thead><tbody>{''.join(body)}</tbody></table>"
    )


def _row(tag: str, cells: Sequence[str]) -> str:
    inner = "".join(f'<{tag} style="text-align:left">{_escaped(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"


def _escaped(text: str) -> str:
    if len(text) > _LONGEST_CELL:
        text = f"{text[: _LONGEST_CELL // 2]}...{text[-_LONGEST_CELL // 2 :]}"
    return html.escape(printable(text))

"""The text of the definitions in `pieces.py`."""

import re
from functools import cache
from pathlib import Path


@cache
def _by_name() -> dict[str, str]:
    text = Path(__file__).with_name("pieces.py").read_text("utf-8")
    definitions = text.strip().split("\n\n\n")[1:]
    return {re.findall(r"\w+", each)[1]: each for each in definitions}


def names() -> list[str]:
    return list(_by_name())


def used_by(code: str) -> list[str]:
    """A definition may use those before it."""
    found: list[str] = []
    for name, text in reversed(_by_name().items()):
        if any(re.search(rf"(?<![.\w]){name}\b", each) for each in (code, *found)):
            found.insert(0, text)
    return found

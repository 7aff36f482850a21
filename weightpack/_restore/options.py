"""The keywords that every framework's `restore` takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from weightpack._core.contents import LAYOUTS, Layout
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError
from weightpack._edits.renaming import Rename
from weightpack._storage import PathLike, StorageOptions

Extra = Mapping[str, Any]
Globs = str | Sequence[str]
Matching = Literal["auto", "name", "infer"]
Transform = Callable[..., Array]
Transforms = Mapping[str, Transform]

_CHOICES = {"layout": (None, *LAYOUTS), "match": get_args(Matching)}


@dataclass(frozen=True, kw_only=True)
class Options:
    rename: Rename | None = None
    strict: bool = True
    reshape: bool = False
    resize: Globs = ()
    reset_optimizer: bool = False
    hyperparameters: bool | None = None
    extra: Extra | None = None
    layout: Layout | None = None
    transforms: Transforms | None = None
    match: Matching = "auto"
    example: Any = None
    check: bool = True
    graph: PathLike | None = None
    storage_options: StorageOptions = None

    def __post_init__(self) -> None:
        for keyword, choices in _CHOICES.items():
            if (found := getattr(self, keyword)) not in choices:
                expected = " or ".join(f'"{choice}"' for choice in choices if choice)
                raise UsageError(f"Expected {expected} as `{keyword}`, found {found!r:.60}.")

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Options:
        """From all the arguments of a `restore`, which spells them out for editors to show."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

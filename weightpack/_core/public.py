"""How the public names present themselves to `help()`, to a prompt and to a mistyped call."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

_T = TypeVar("_T")
_P = ParamSpec("_P")

_LINES_AT_EACH_END, _WIDEST_LINE = 25, 400


def public(definition: _T) -> _T:
    """Show a class or a function under the package that exports it, not its private module."""
    definition.__module__ = definition.__module__.partition("._")[0]
    return definition


def suggesting_keywords(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Answer an unknown keyword with the closest valid one, and the list of them all."""
    parameters = inspect.signature(function).parameters
    keywords = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        for name in kwargs:
            if name not in parameters:
                from difflib import get_close_matches

                close = get_close_matches(name, parameters, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {name!r}.{hint} "
                    f"Its keywords are: {', '.join(keywords)}."
                )
        return function(*args, **kwargs)

    return checked


def abridged(text: str) -> str:
    """For a repr: the first and the last lines of a text that may be of any length."""
    lines, kept = text.split("\n"), _LINES_AT_EACH_END
    if len(lines) > 2 * kept + 1:
        lines[kept:-kept] = [f"... {len(lines) - 2 * kept:,} more lines, which print() shows ..."]
    return "\n".join(
        line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]}..." for line in lines
    )


class LazyModule(ModuleType):
    """Stands for a module until something in it is used.

    `help`, `hasattr` and editors fetch every attribute of a package. With this they import no
    framework, and don't fail where one is not installed.
    """

    _DESCRIPTIVE = ("__all__", "__dict__", "__doc__", "__file__", "__path__", "__spec__")

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__
        if name.startswith("__") and name not in LazyModule._DESCRIPTIVE:
            return own(name)
        return getattr(importlib.import_module(own("__name__")), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(importlib.import_module(self.__name__), name, value)

    def __dir__(self) -> list[str]:
        return dir(importlib.import_module(self.__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, imported on first use>"

"""Every error that input can cause. Each is also the builtin that a caller would catch."""

import importlib
import warnings
from collections.abc import Collection
from itertools import islice
from types import ModuleType


class WeightpackError(Exception):
    """Base of every error that input can cause."""


class WeightpackWarning(UserWarning):
    """The work went on, but perhaps not as the caller expects."""


class NotFoundError(WeightpackError, FileNotFoundError):
    """A source, or a part of one, is not there."""


class ExistsError(WeightpackError, FileExistsError):
    """The destination holds something that we may not replace."""


class StorageError(WeightpackError, OSError):
    """The disk or the network failed."""


class DamagedError(WeightpackError, ValueError):
    """A file breaks the rules of its own format."""

    tensors: Collection[str] = ()
    """Those known to be lost, when the damage keeps a source from opening."""


class UnsupportedError(WeightpackError, ValueError):
    """Input may be sound, but it is of a kind or a size that we refuse."""


class NewerFormatError(UnsupportedError):
    """A file asks for a later reader than this one, so it is not to be taken for damaged."""


class UsageError(WeightpackError, ValueError):
    """The arguments ask for something that can't be done."""


class MissingExtraError(WeightpackError, ImportError):
    """An optional dependency is not installed."""


class NoSuchTensorError(WeightpackError, KeyError):
    """An archive has no tensor of that name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


def damaged(where: object, problem: str) -> DamagedError:
    return DamagedError(
        f"{where}: {problem}. The file is damaged or incomplete: "
        "copy or download it again, or use an earlier checkpoint."
    )


def warn(message: str) -> None:
    warnings.warn(message, WeightpackWarning, stacklevel=3)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install it with: pip install 'weightpack[{extra}]'"
        ) from error


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def some(names: Collection[object], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(map(repr, islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"

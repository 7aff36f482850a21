"""Every error that input can cause. Each is also the builtin that a caller would catch."""

import importlib
import sys
import warnings
from collections.abc import Collection
from itertools import islice
from types import ModuleType

from weightpack._core.public import public

_NOT_THE_CALLER = sys.stdlib_module_names | {
    *("weightpack", "fsspec", "h5py"),
    *("jax", "keras", "tensorflow", "tf_keras", "torch"),
}
"""Packages whose frames can lie between the user's line and a warning of ours."""


@public
class WeightpackError(Exception):
    """The base of every error that input can cause. Each is also the builtin that fits.

    Example:
        >>> import weightpack as wp
        >>> try:
        ...     wp.load("absent.npz")
        ... except wp.WeightpackError:
        ...     print("no weights")
        no weights
    """

    _has_lines = False


@public
class WeightpackWarning(UserWarning):
    """The work went on, but perhaps not as the caller expects.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", wp.WeightpackWarning)
        ...     mean = wp.average([{"w": np.ones(2)}])  # warns that there is only one source
    """


@public
class NotFoundError(WeightpackError, FileNotFoundError):
    """A source, or a part of one, is not there.

    Example:
        >>> import weightpack as wp
        >>> try:
        ...     wp.load("absent.npz")
        ... except wp.NotFoundError:
        ...     print("not there")
        not there
    """


@public
class ExistsError(WeightpackError, FileExistsError):
    """The destination holds something that may not be replaced.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> try:
        ...     wp.save("model.npz", {"w": np.zeros(2)}, overwrite=False)
        ... except wp.ExistsError:
        ...     print("kept the old one")
        kept the old one
    """


@public
class StorageError(WeightpackError, OSError):
    """The disk or the network failed, or refused.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> try:
        ...     wp.save("model.npz/inside/a.npz", {"w": np.ones(2)})
        ... except wp.StorageError:
        ...     print("not saved")
        not saved
    """


@public
class DamagedError(WeightpackError, ValueError):
    """A file is cut short, fails a checksum, or breaks the rules of its own format.

    Attributes:
        tensors: The names known to be lost, when the damage keeps a source from opening.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> import os
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> os.truncate("model.npz", 100)
        >>> try:
        ...     wp.load("model.npz")
        ... except wp.DamagedError:
        ...     print("damaged")
        damaged
    """

    tensors: Collection[str] = ()


@public
class UnsupportedError(WeightpackError, ValueError):
    """The input may be sound, but it is of a kind or a size that is refused.

    Example:
        >>> import weightpack as wp
        >>> from pathlib import Path
        >>> _ = Path("notes.txt").write_text("These are not weights.")
        >>> try:
        ...     wp.load("notes.txt")
        ... except wp.UnsupportedError:
        ...     print("not weights")
        not weights
    """


class NewerFormatError(UnsupportedError):
    """A file asks for a later reader than this one, so it is not to be taken for damaged."""


@public
class UsageError(WeightpackError, ValueError):
    """The arguments ask for something that can't be done.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> try:
        ...     wp.save("model.png", {"w": np.ones(2)})
        ... except wp.UsageError:
        ...     print("unknown format")
        unknown format
    """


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


def in_lines(kind: type[WeightpackError], *lines: str) -> WeightpackError:
    """An error whose line breaks are all ours, so that a terminal may obey them."""
    error = kind("\n".join(map(printable, lines)))
    error._has_lines = True
    return error


def warn(message: str) -> None:
    """Warn at the line of the user's code that led here."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_CALLER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, WeightpackWarning, stacklevel=level)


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

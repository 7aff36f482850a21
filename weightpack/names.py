"""Tensor names, and the file names, ZIP members and HDF5 paths that stand for them.

The functions that take many names return a dict from each name to its own place. No two
places clash, and the result does not depend on the order of the names.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from weightpack._core import limits
from weightpack._core.errors import UsageError

__all__ = ["file_names", "flatten", "hdf5_paths", "npz_keys", "strip_suffix", "unflatten"]

_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_LONGEST_STEM = 120  # leaves room for the folder within Windows's 260 characters
_NOT_PORTABLE = re.compile(r"[^A-Za-z0-9_.+=,@-]|^[.-]")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_UNSAFE_IN_ZIP = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|\Z)|[\\\0\ud800-\udfff]|\.npy\Z")
_ILLEGAL_IN_HDF5 = re.compile(r"(^|/)\.?(/|\Z)|[\0\ud800-\udfff]")
_ESCAPED = re.compile(r"[/\\%\0\ud800-\udfff]|^\.|\.(?=npy\Z)")

_Holders = tuple[tuple[str, Any], ...]
"""The containers around a value, outermost first, each with the prefix of the names in it."""


def strip_suffix(name: str) -> str:
    """Remove what TensorFlow appends to a variable's name.

    Args:
        name: A variable's name, or its key in a checkpoint.

    Returns:
        The name without `:0` or `/.ATTRIBUTES/VARIABLE_VALUE`.

    Example:
        >>> import weightpack as wp
        >>> wp.names.strip_suffix("dense/kernel:0")
        'dense/kernel'
    """
    return name.removesuffix(":0").removesuffix(_OBJECT_SUFFIX)


def file_names(names: Iterable[str]) -> dict[str, str]:
    """Choose readable `.npy` file names, legal on Windows and distinct whatever their case.

    Args:
        names: The names of all the tensors that will be stored together.

    Returns:
        A dict from each name to its file's name.

    Example:
        >>> import weightpack as wp
        >>> wp.names.file_names(["dense/kernel:0"])
        {'dense/kernel:0': 'dense__kernel.npy'}
    """
    stems = _distinct({name: _file_stem(name) for name in names}, str.lower)
    return {name: f"{stem}.npy" for name, stem in stems.items()}


def npz_keys(names: Iterable[str]) -> dict[str, str]:
    """Choose keys for `np.load`: each name itself, unless it is unsafe or ambiguous in a ZIP.

    Args:
        names: The names of all the tensors that will be stored together.

    Returns:
        A dict from each name to its key.

    Example:
        >>> import weightpack as wp
        >>> wp.names.npz_keys(["dense/kernel", "/w"])
        {'dense/kernel': 'dense/kernel', '/w': '%2Fw'}
    """
    return _distinct({n: _escape(n) if _UNSAFE_IN_ZIP.search(n) else n for n in names})


def hdf5_paths(names: Iterable[str]) -> dict[str, str]:
    """Choose dataset paths: each name itself, unless HDF5 forbids it or a parent is a tensor.

    Args:
        names: The names of all the tensors that will be stored together.

    Returns:
        A dict from each name to its path.

    Example:
        >>> import weightpack as wp
        >>> wp.names.hdf5_paths(["w", "w/Adam"])
        {'w': 'w', 'w/Adam': 'w%2FAdam'}
    """
    names = list(names)
    legal = {n for n in names if not _ILLEGAL_IN_HDF5.search(n) and n.count("/") < limits.NESTING}
    kept = {name for name in legal if legal.isdisjoint(_parents(name))}
    groups = {name.partition("/")[0] for name in kept if "/" in name}
    return _distinct({name: name if name in kept else _escape(name) for name in names}, str, groups)


def flatten(nested: Mapping[Any, Any]) -> dict[str, Any]:
    """Join nested keys with `/`.

    Args:
        nested: A mapping that may hold others. A list of arrays counts as a dict keyed by position,
            and a named tuple as one keyed by field.

    Returns:
        A dict from each joined name to its value.

    Raises:
        UsageError: Two keys flatten to the same name.
        UnsupportedError: The nesting is too deep.

    Example:
        >>> import weightpack as wp
        >>> wp.names.flatten({"dense": {"bias": 0}})
        {'dense/bias': 0}
    """
    return {name: value for name, value, _ in _leaves(nested)}


def _leaves(nested: Mapping[Any, Any]) -> Iterator[tuple[str, Any, _Holders]]:
    seen: set[str] = set()

    def visit(prefix: str, branch: Any, outer: _Holders) -> Iterator[tuple[str, Any, _Holders]]:
        holders = (*outer, (prefix, branch))
        limits.check(repr(prefix[:60]), "the depth of nesting", len(holders), limits.NESTING)
        for key, value in _items(branch):
            name = prefix + (key.decode("latin1") if isinstance(key, bytes) else str(key))
            if _has_keys(value) or _holds_arrays(value, len(holders)):
                yield from visit(f"{name}/", value, holders)
            elif name in seen:
                raise UsageError(f"Two nested keys both flatten to {name!r}. Rename one of them.")
            else:
                seen.add(name)
                yield name, value, holders

    return visit("", nested, ())


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Split names at `/` into nested dicts.

    Args:
        flat: A mapping from name to value, such as `load` gives.

    Returns:
        Nested dicts with the same values.

    Raises:
        UsageError: One name is the parent of another, as `w` is of `w/Adam`.

    Example:
        >>> import weightpack as wp
        >>> wp.names.unflatten({"dense/bias": 0})
        {'dense': {'bias': 0}}
    """
    nested: dict[str, Any] = {}
    for name in flat:
        if parent := next((parent for parent in _parents(name) if parent in flat), None):
            raise UsageError(
                f"{parent!r} is a tensor, so it can't also be the dict that holds {name!r}. "
                "Leave out the optimizer's slots (no_optimizer=True), or rename one of the two."
            )
        *parents, leaf = name.split("/")
        branch = nested
        for part in parents:
            branch = branch.setdefault(part, {})
        branch[leaf] = flat[name]
    return nested


def _has_keys(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _items(branch: Any) -> Iterable[tuple[Any, Any]]:
    if not _has_keys(branch):
        return enumerate(branch)
    if isinstance(branch, tuple):  # as in a JAX pytree, a field that is None holds nothing
        named: Any = branch
        return [(key, value) for key, value in named._asdict().items() if value is not None]
    return cast("Mapping[Any, Any]", branch).items()


def _holds_arrays(value: Any, depth: int) -> bool:
    return isinstance(value, list | tuple) and any(
        depth > limits.NESTING
        or _has_keys(item)
        or len(getattr(item, "shape", ())) > 0
        or _holds_arrays(item, depth + 1)
        for item in value
    )


def _parents(name: str) -> Iterator[str]:
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name


def _file_stem(name: str) -> str:
    stem = _NOT_PORTABLE.sub("_", name.removesuffix(":0").replace("/", "__"))
    if len(stem) > _LONGEST_STEM:
        stem = f"{stem[: _LONGEST_STEM // 2]}...{stem[-_LONGEST_STEM // 2 + 3 :]}"
    return f"_{stem}" if not stem or _WINDOWS_DEVICE.match(stem) else stem


def _escape(name: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", name) or "%"


def _distinct(
    wanted: dict[str, str], fold: Callable[[str], str] = str, reserved: Iterable[str] = ()
) -> dict[str, str]:
    """Number the places that clash. A name that is its own place has first claim to it."""
    taken = set(reserved)
    every_wish = set(map(fold, wanted.values()))
    if len(every_wish) == len(wanted) and taken.isdisjoint(every_wish):
        return wanted
    places = dict(wanted)
    copies: dict[str, int] = {}
    for name in sorted(wanted, key=lambda name: (wanted[name] != name, name)):
        wish = place = wanted[name]
        while fold(place) in taken or (place != wish and fold(place) in every_wish):
            copies[fold(wish)] = number = copies.get(fold(wish), 1) + 1
            place = f"{wish}~{number}"
        taken.add(fold(place))
        places[name] = place
    return places

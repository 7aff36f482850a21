"""Layers, and how a flat list of names falls into them."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

STOCK = "stock"
"""The kind of a framework's own layer for which we have no conversion."""

# What one framework puts in a path and another leaves out.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"/_orig_mod(?=/)", ""),
        (r"(?<=.)/(rnn/)?(\w+_)?cell(_\d+)?(?=/[^/]+$)", ""),
        (r"/(forward|backward)_[^/]+(?=/[^/]+$)", r"/\1"),
        (r"/(weight|bias)_(ih|hh)_(l\d+)_reverse$", r"/\3/backward/\1_\2"),
        (r"/(weight|bias)_(ih|hh)_(l\d+)$", r"/\3/forward/\1_\2"),
        (r"/([^/]+)/\1_(?=[WUb](_\w)?$|gamma$|beta$)", r"/\1/"),  # Keras 1 repeats the layer's name
    )
]
_IN_STACK = re.compile(r"(?P<module>(.*/)?)l(?P<depth>\d+)/(?P<direction>forward|backward)")


@dataclass(eq=False)
class Layer:
    path: str
    """With `/` between its components."""
    parts: dict[str, str] = field(default_factory=dict)
    """The name of each tensor, by the last component of its path."""
    kind: str | None = None
    """A conversion's kind, or `STOCK`. None for a user's own layer, or where nothing says."""
    settings: Mapping[str, float] = field(default_factory=dict)
    rivals: list[str] = field(default_factory=list)
    """Tensors that have the same path as one of its parts."""


def split_path(path: str) -> tuple[str, str]:
    """The layer's path and the part's word, spelled alike for every framework."""
    path = "/" + path.replace(".", "/")
    for pattern, replacement in _RESPELLINGS:
        path = pattern.sub(replacement, path)
    scope, _, word = path.rpartition("/")
    return scope[1:], word


def group(paths: Iterable[tuple[str, str]]) -> dict[str, Layer]:
    """Layers by their paths, from pairs of a tensor's name and its path."""
    split = [(name, _scope_of(path), *split_path(path)) for name, path in paths]
    origins: dict[str, set[str]] = {}
    for _, written, scope, _ in split:
        origins.setdefault(scope, set()).add(written)
    layers: dict[str, Layer] = {}
    for name, written, scope, word in split:
        # Layers that only their spelling tells apart keep it.
        scope = written if len(origins[scope]) > 1 else _without_needless_levels(scope, origins)
        layer = layers.get(scope) or layers.setdefault(scope, Layer(scope))
        if layer.parts.setdefault(word, name) != name:
            layer.rivals += [layer.parts[word], name]
    return layers


def _scope_of(path: str) -> str:
    return path.replace(".", "/").rpartition("/")[0]


def _without_needless_levels(scope: str, scopes: Container[str]) -> str:
    """A recurrent layer's depth and direction count only where it has more than one."""
    if not (match := _IN_STACK.fullmatch(scope)):
        return scope
    module = match["module"]
    levels = [f"l{match['depth']}"] if f"{module}l1/forward" in scopes else []
    levels += [match["direction"]] if f"{module}l0/backward" in scopes else []
    return (module + "/".join(levels)).rstrip("/")

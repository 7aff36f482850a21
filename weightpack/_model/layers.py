"""Layers, and how a flat list of names falls into them."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from weightpack._model.kinds import attention

STOCK = "stock"
"""The kind of a framework's own layer for which we have no conversion."""

HALVES = ("depthwise", "pointwise")
"""A separable convolution `X` is the two layers `X/depthwise` and `X/pointwise`."""

_CELL = r"(?:\w+_)?cell(?:_\d+)?"
_IN_CELL = (
    r"(gates|candidate|projection)/(?:(input|hidden)_projection/)?(kernel|weights|bias|biases)$"
)
_LAST = r"(?=/[^/]+$)"

# What one framework puts in a path and another leaves out.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"/_orig_mod(?=/)", ""),
        (rf"/({_CELL})/{_IN_CELL}", r"/\1/\2\3_\4"),
        (rf"(?<=.)/(rnn/)?{_CELL}{_LAST}", ""),
        (rf"(?:(?<=.)/rnn)?/multi_rnn_cell/cell_(\d+){_LAST}", r"/l\1/forward"),
        (r"/(fw|bw)/(l\d+)/forward(?=/)", r"/\2/\1"),
        (r"/cell_(\d+)/bidirectional_rnn(?=/[fb]w/)", r"/l\1"),
        (r"(?<=.)/(stack_)?bidirectional_rnn(?=(/l\d+)?/[fb]w/)", ""),
        (rf"/fw{_LAST}", "/forward"),
        (rf"/bw{_LAST}", "/backward"),
        (rf"/(forward|backward)_[^/]+{_LAST}", r"/\1"),
        (r"/(weight|bias)_(ih|hh|hr)_(l\d+)_reverse$", r"/\3/backward/\1_\2"),
        (r"/(weight|bias)_(ih|hh|hr)_(l\d+)$", r"/\3/forward/\1_\2"),
        (rf"/(_?query_dense|q_proj){_LAST}", "/query"),
        (rf"/(_?key_dense|k_proj){_LAST}", "/key"),
        (rf"/(_?value_dense|v_proj){_LAST}", "/value"),
        (rf"/(_?output_dense|attention_output|o(ut)?_proj){_LAST}", "/output"),
        (r"/([^/]+)/\1_(?=[WUb](_\w)?$|gamma$|beta$)", r"/\1/"),  # Keras 1 repeats the layer's name
    )
]
_CELL_AND_REST = re.compile(rf"((?:^|/){_CELL})/{_IN_CELL}")
_IN_STACK = re.compile(r"(?P<module>(.*/)?)l(?P<depth>\d+)/(?P<direction>forward|backward)")
_IN_KERAS_STACK = re.compile(
    r"(?P<stack>(.*/)?)(stacked_rnn_cells(_\d+)?(/cells)?|cell/cells)/"
    r"(?P<cell>[^/]+)/(?P<word>[^/]+)"
)


@dataclass(eq=False)
class Layer:
    path: str
    """Its components are joined by `/`, whatever the framework uses."""
    parts: dict[str, str] = field(default_factory=dict)
    """The name of each tensor, by the last component of its path. It may be a `Third`."""
    kind: str | None = None
    """A conversion's kind, or `STOCK`. None for a user's own layer, or where nothing says."""
    settings: Mapping[str, float] = field(default_factory=dict)
    rivals: list[str] = field(default_factory=list)
    """Tensors that have the same path as one of its parts."""


@lru_cache(maxsize=1 << 15)  # a restore asks for each path many times
def split_path(path: str) -> tuple[str, str]:
    """The layer's path and the part's word, spelled alike for every framework."""
    path = "/" + path.replace(".", "/")
    for pattern, replacement in _RESPELLINGS:
        path = pattern.sub(replacement, path)
    scope, _, word = path.rpartition("/")
    return scope[1:], word


def group(paths: Iterable[tuple[str, str]]) -> dict[str, Layer]:
    """Layers by their paths, from pairs of a tensor's name and its path."""
    split = list(_in_neutral_layers(_with_depths(paths)))
    origins: dict[str, set[str]] = {}
    for _, written, scope, _ in split:
        origins.setdefault(scope, set()).add(written)
    layers: dict[str, Layer] = {}
    for name, written, scope, word in split:
        short = _without_needless_levels(scope, origins)
        # Layers that only their spelling tells apart keep it.
        is_alone = all(origins.get(each, {written}) == {written} for each in (scope, short))
        scope = short if is_alone else written
        layer = layers.get(scope) or layers.setdefault(scope, Layer(scope))
        if layer.parts.setdefault(word, name) != name:
            layer.rivals += [layer.parts[word], name]
    return layers


def as_in_cell(path: str) -> str:
    """The path with the scope of a TF1 cell put back, which a rename may have replaced."""
    return re.sub(rf"/(?={_IN_CELL})", "/cell/", path, count=1)


def _with_depths(paths: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Respells the paths of stacked Keras cells by their depth: `l0`, `l1` and so on.

    Keras names a stack's cells by a counter, which may start anywhere.
    """
    matched = [(name, path, _IN_KERAS_STACK.fullmatch(path)) for name, path in paths]
    stacks: dict[str, dict[str, int]] = {}
    for match in filter(None, (match for *_, match in matched)):
        stacks.setdefault(match["stack"], {})[match["cell"]] = 0
    for cells in stacks.values():
        is_counted = len({cell.rstrip("_0123456789") for cell in cells}) == 1
        in_order = sorted(cells, key=lambda cell: (len(cell), cell)) if is_counted else list(cells)
        cells.update((cell, depth) for depth, cell in enumerate(in_order))
    return [
        (name, f"{m['stack']}l{stacks[m['stack']][m['cell']]}/forward/{m['word']}" if m else path)
        for name, path, m in matched
    ]


def _in_neutral_layers(paths: list[tuple[str, str]]) -> Iterator[tuple[str, str, str, str]]:
    """Each tensor's name, its layer's path as written and as respelled, and its word."""
    split = [(name, _scope_of(path), *split_path(path)) for name, path in paths]
    depthwise, pointwise = (
        {written for _, written, _, word in split if word in (f"{half}_kernel", f"{half}_weights")}
        for half in HALVES
    )
    for name, written, scope, word in split:
        inner = attention.projections(name, word)
        if written in depthwise and written in pointwise:
            inner = [(HALVES[not word.startswith("depthwise")], word, name)]
        for layer, part, piece in inner:
            yield piece, _below(written, layer), _below(scope, layer), part
        if not inner:
            yield name, written, scope, word


def _below(scope: str, layer: str) -> str:
    return f"{scope}/{layer}" if scope else layer


def _scope_of(path: str) -> str:
    """The layer's path as written, without the inner scopes of a TF1 cell."""
    return _CELL_AND_REST.sub(r"\1/", path.replace(".", "/")).rpartition("/")[0]


def _without_needless_levels(scope: str, scopes: Container[str]) -> str:
    """Drops a recurrent layer's depth and direction from a path, where it has only one."""
    if not (match := _IN_STACK.fullmatch(scope)):
        return scope
    module = match["module"]
    levels = [f"l{match['depth']}"] if f"{module}l1/forward" in scopes else []
    levels += [match["direction"]] if f"{module}l0/backward" in scopes else []
    return (module + "/".join(levels)).rstrip("/")

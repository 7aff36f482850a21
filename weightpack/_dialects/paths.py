"""Groups tensors into layers, and spells each layer's path alike for every framework.

A respelling belongs to one kind of layer. Those of recurrent cells apply only where the caller
says that a tensor may be a cell's, so a dense layer that is called `lstm_cell` keeps its name.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from weightpack._core.contents import Layout
from weightpack._core.tensor import Tensor
from weightpack._model.layers import HALVES, PROJECTIONS, Layer

UNNAMED = re.compile(r"(^|/)[Vv]ariable(_\d+)?$")
"""What TensorFlow and Keras call a variable that was given no name."""

_CELL = r"(?:\w+_)?cell(?:_\d+)?"
_IN_CELL = (
    r"(gates|candidate|projection)/(?:(input|hidden)_projection/)?(kernel|weights|bias|biases)$"
)
_LAST = r"(?=/[^/]+$)"


def _compiled(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


# These fit only names that a framework made.
_OF_ANY_LAYER = _compiled(
    (r"/_orig_mod(?=/)", ""),  # torch.compile's wrapper
    (r"/(weight|bias)_(ih|hh|hr)_(l\d+)_reverse$", r"/\3/backward/\1_\2"),  # PyTorch's stacks
    (r"/(weight|bias)_(ih|hh|hr)_(l\d+)$", r"/\3/forward/\1_\2"),
    (r"/([^/]+)/\1_(?=[WUb](_\w)?$|gamma$|beta$)", r"/\1/"),  # Keras 1 repeats the layer's name
)
# The scopes that TF1, Keras and Flax put around a recurrent cell.
_OF_A_CELL = _compiled(
    (rf"/({_CELL})/{_IN_CELL}", r"/\1/\2\3_\4"),
    (rf"(?<=.)/(rnn/)?{_CELL}{_LAST}", ""),
    (rf"(?:(?<=.)/rnn)?/multi_rnn_cell/cell_(\d+){_LAST}", r"/l\1/forward"),
    (r"/(fw|bw)/(l\d+)/forward(?=/)", r"/\2/\1"),
    (r"/cell_(\d+)/bidirectional_rnn(?=/[fb]w/)", r"/l\1"),
    (r"(?<=.)/(stack_)?bidirectional_rnn(?=(/l\d+)?/[fb]w/)", ""),
    (rf"/fw{_LAST}", "/forward"),
    (rf"/bw{_LAST}", "/backward"),
)
# The names of a compound layer's pieces. One counts only if the sibling that it needs is there.
_PIECES = {
    "query": (r"_?query_dense|q_proj", "query"),
    "key": (r"_?key_dense|k_proj", "key"),
    "value": (r"_?value_dense|v_proj", "value"),
    "output": (r"_?output_dense|attention_output|o(?:ut)?_proj", "query"),
    "forward": (r"forward_.+", "backward"),
    "backward": (r"backward_.+", "forward"),
}
_PIECE = re.compile("|".join(f"(?P<{piece}>{names})" for piece, (names, _) in _PIECES.items()))
# PyTorch's attention holds the tensors of three projections itself.
_FUSED = {"in_proj_weight": "weight", "in_proj_bias": "bias"}
_APART = {
    "q_proj_weight": ("query", "weight"),
    "k_proj_weight": ("key", "weight"),
    "v_proj_weight": ("value", "weight"),
    "bias_k": ("key", "bias_k"),
    "bias_v": ("value", "bias_v"),
}
_CELL_AND_REST = re.compile(rf"((?:^|/){_CELL})/{_IN_CELL}")
_ONLY_A_PIECE = re.compile(
    r"((lstm|gru|simple_rnn)_cell(_\d+)?|query|key|value|attention_output)/[^/]+"
)
_IN_STACK = re.compile(r"(?P<module>(.*/)?)l(?P<depth>\d+)/(?P<direction>forward|backward)")
_IN_KERAS_STACK = re.compile(
    r"(?P<stack>(.*/)?)(stacked_rnn_cells(_\d+)?(/cells)?|cell/cells)/"
    r"(?P<cell>[^/]+)/(?P<word>[^/]+)"
)


class _Part(NamedTuple):
    tensor: str
    written: str
    """Its layer's path as it was written."""
    scope: str
    """That path, respelled."""
    word: str
    is_cell: bool
    third: int | None = None


class Grouped(dict[str, Layer]):
    """Layers by their paths."""

    def __init__(self) -> None:
        self.rivals: dict[str, set[str]] = {}
        """For a layer's path, the tensors that would all be the same part of it."""


def split_path(path: str, is_cell: bool = False) -> tuple[str, str]:
    """A tensor's layer and its word, respelled as far as that needs no look at other tensors."""
    scope, word = _respelled(path, is_cell)
    return _as_piece(scope, is_cell)[0], word


def last(path: str) -> str:
    return path.rpartition("/")[2]


def scopes_around(path: str) -> list[str]:
    """From the nearest to the root, whose path is empty."""
    return [path[:end] for end in range(len(path) - 1, 0, -1) if path[end] == "/"] + [""]


def without_last(name: str) -> str:
    """A tensor's name without its word, in its framework's own spelling."""
    return name[: max(0, *map(name.rfind, "./"))]


def endings_of(path: str) -> Iterator[str]:
    """The path without its first component, then its first two, down to the last two."""
    while path.count("/") > 1:
        path = path.partition("/")[2]
        yield path


def names_a_layer(ending: str) -> bool:
    """Whether the ending has more than a cell or a projection, which every such layer has."""
    return not _ONLY_A_PIECE.fullmatch(ending)


def as_in_cell(path: str) -> str:
    """The path with the scope of a TF1 cell put back, which a rename may have replaced."""
    return re.sub(rf"/(?={_IN_CELL})", "/cell/", path, count=1)


def group(
    paths: Iterable[tuple[str, str]],
    tensors: Mapping[str, Tensor],
    may_be_cell: Callable[[str], bool],
    layout: Layout | None = None,
) -> Grouped:
    """Layers, from pairs of a tensor's name and its path."""
    parts = list(_parts(_with_depths(paths), may_be_cell))
    scopes = {part.scope for part in parts}
    short = {(p.scope, p.is_cell): _without_needless_levels(p.scope, scopes) for p in parts}
    named = {key: _as_piece(scope, key[1]) for key, scope in short.items()}
    present = {scope for scope, _ in named.values()}
    neutral = {k: scope if needed in present else short[k] for k, (scope, needed) in named.items()}
    origins: dict[str, set[str]] = {}
    for part in parts:
        origins.setdefault(neutral[part.scope, part.is_cell], set()).add(part.written)
    members: dict[str, dict[str, _Part]] = {}
    layers = Grouped()
    for part in parts:
        path = neutral[part.scope, part.is_cell]
        if len(origins[path]) > 1:  # layers that only their spelling tells apart keep it
            path = part.written
        if (first := members.setdefault(path, {}).setdefault(part.word, part)) is not part:
            layers.rivals.setdefault(path, set()).update((first.tensor, part.tensor))
    for path, own in members.items():
        layers[path] = Layer(
            path,
            {word: part.tensor for word, part in own.items()},
            {word: tensors[part.tensor].shape for word, part in own.items()},
            {word: part.third for word, part in own.items() if part.third is not None},
            layout=layout,
        )
    layers.rivals = {path: names for path, names in layers.rivals.items() if len(names) > 1}
    return layers


@lru_cache(maxsize=1 << 15)  # a restore asks for each path many times
def _respelled(path: str, is_cell: bool) -> tuple[str, str]:
    path = "/" + path.replace(".", "/")
    for pattern, replacement in _OF_A_CELL * is_cell + _OF_ANY_LAYER:
        path = pattern.sub(replacement, path)
    scope, _, word = path.rpartition("/")
    return scope[1:], word


def _as_piece(scope: str, is_cell: bool) -> tuple[str, str]:
    """The scope with the neutral name of a piece, and the sibling that would confirm it."""
    parent = scope.removesuffix(last(scope))
    piece = (match := _PIECE.fullmatch(last(scope))) and match.lastgroup
    if not piece or (piece in ("forward", "backward") and not is_cell):
        return scope, scope
    return parent + piece, parent + _PIECES[piece][1]


def _with_depths(paths: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Respells the paths of stacked Keras cells by their depth: `l0`, `l1` and so on.

    Keras names a stack's cells by a counter, which may start anywhere.
    """
    matched = [(name, p, "cells" in p and _IN_KERAS_STACK.fullmatch(p)) for name, p in paths]
    stacks: dict[str, dict[str, int]] = {}
    for match in (match for *_, match in matched if match):
        stacks.setdefault(match["stack"], {})[match["cell"]] = 0
    for cells in stacks.values():
        is_counted = len({cell.rstrip("_0123456789") for cell in cells}) == 1
        in_order = sorted(cells, key=lambda cell: (len(cell), cell)) if is_counted else list(cells)
        cells.update((cell, depth) for depth, cell in enumerate(in_order))
    return [
        (name, f"{m['stack']}l{stacks[m['stack']][m['cell']]}/forward/{m['word']}" if m else path)
        for name, path, m in matched
    ]


def _parts(paths: list[tuple[str, str]], may_be_cell: Callable[[str], bool]) -> Iterator[_Part]:
    """Each tensor as a part of its layer, or of three layers if it is fused."""
    plain = []
    for name, path in paths:
        is_cell, written = may_be_cell(name), path.replace(".", "/")
        written = _CELL_AND_REST.sub(r"\1/", written) if is_cell else written
        plain.append(_Part(name, written.rpartition("/")[0], *_respelled(path, is_cell), is_cell))
    depthwise, pointwise = (
        {part.written for part in plain if part.word in (f"{half}_kernel", f"{half}_weights")}
        for half in HALVES
    )
    for part in plain:
        if part.written in depthwise and part.written in pointwise:
            yield _below(part, HALVES[not part.word.startswith("depthwise")], part.word)
        elif part.word in _FUSED:
            for third, projection in enumerate(PROJECTIONS):
                yield _below(part, projection, _FUSED[part.word])._replace(third=third)
        else:
            yield _below(part, *_APART[part.word]) if part.word in _APART else part


def _below(part: _Part, layer: str, word: str) -> _Part:
    written, scope = (f"{each}/{layer}" if each else layer for each in (part.written, part.scope))
    return part._replace(written=written, scope=scope, word=word)


def _without_needless_levels(scope: str, scopes: Container[str]) -> str:
    """Drops a recurrent layer's depth and direction from a path, where it has only one."""
    if not scope.endswith("ward") or not (match := _IN_STACK.fullmatch(scope)):
        return scope
    module = match["module"]
    levels = [f"l{match['depth']}"] if f"{module}l1/forward" in scopes else []
    levels += [match["direction"]] if f"{module}l0/backward" in scopes else []
    return (module + "/".join(levels)).rstrip("/")

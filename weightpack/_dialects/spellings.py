"""Finds the source's layer that has the same path as one of the target's, in any spelling."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from weightpack._core.addresses import address_of
from weightpack._core.errors import UsageError, some
from weightpack._dialects.paths import (
    UNNAMED,
    Grouped,
    as_in_cell,
    endings_of,
    group,
    last,
    split_path,
)
from weightpack._dialects.source import Source
from weightpack._dialects.torch.names import as_parametrization, unwrapped
from weightpack._model.layers import HALVES, PROJECTIONS, RECURRENT, STOCK, Layer
from weightpack.names import strip_suffix

Paths = list[tuple[str, str]]
"""Tensors, each with a path."""

_PIECE = re.compile("|".join([*PROJECTIONS, *HALVES, r"l\d+"]))
# The halves of a separable convolution may be a sequence of two layers, on either side.
_IN_SEQUENCE = {"0": "depthwise", "1": "pointwise", "depthwise": "0", "pointwise": "1"}


def _each(respell: Callable[[str], str], paths: Paths) -> Paths:
    return [(name, respell(path)) for name, path in paths]


class Spellings:
    def __init__(self, source: Source) -> None:
        self._source = source
        contents, weights = source.contents, source.contents.named("weight")
        names = [(name, strip_suffix(name)) for name in weights]
        labels = [(name, label) for name in weights if (label := source.label(name))]
        addresses = ((name, address_of(contents.note(name))) for name in weights)
        attributes = [(n, "/".join(path)) for n, (scheme, path) in addresses if scheme == "object"]
        # The best come first. Most are never needed, so each is made when it is.
        self._ways: list[Callable[[], Paths]] = [
            lambda: names,
            lambda: [(name, label) for name, label in labels if not UNNAMED.search(label)],
            lambda: [(name, ending) for name, label in labels for ending in endings_of(label)],
            lambda: attributes,
            lambda: _each(lambda path: path.removeprefix("module."), names),
            lambda: _each(unwrapped, names),
            lambda: [(name, unwrapped(path)) for name, path in labels if unwrapped(path) != path],
            lambda: [
                (n, as_parametrization(unwrapped(p))) for n, p in dict(names + labels).items()
            ],
            lambda: _each(as_in_cell, names),
            lambda: _each("{}/".format, names + labels),  # a tensor that is a layer by itself
        ]
        self._is_all_torch = {layer.layout for layer in source.layers} - {None} == {"torch"}
        self._index, self._grouped = cache(self._make_index), cache(self._group)

    def layers_for(self, ours: Layer, aliases: Sequence[str]) -> Iterator[Layer]:
        """The source's layers that `ours` could be by name, best first.

        `aliases` has the other names of its first tensor.
        """
        if ours.layout == "torch":  # its users chose all its names, so they count as written
            as_cell = ours.kind in RECURRENT and not self._is_all_torch
        else:
            as_cell = ours.kind in (None, STOCK, *RECURRENT)
        ways = [(path, as_cell) for path in _paths(ours, aliases, as_cell)]
        is_one_of_several = _PIECE.fullmatch(last(ours.path)) or ours.path.endswith("ward")
        if as_cell and not is_one_of_several:  # the source may have it under its name as written
            ways.append((_scope(ours.first), False))
        return filter(None, (self._layer_at(*way) for way in dict.fromkeys(ways)))

    def _layer_at(self, path: str, is_cell: bool) -> Layer | None:
        for way in range(len(self._ways)):
            index = self._index(way, is_cell)
            if path in index.rivals:
                raise UsageError(
                    f"{self._source.origin}: {path!r} could be any of "
                    f"{some(sorted(index.rivals[path]))}. Say which with rename=."
                )
            if path in index:
                return index[path]
        return None

    def _make_index(self, way: int, is_cell: bool) -> Grouped:
        return self._grouped(tuple(self._ways[way]()), is_cell)  # many ways change nothing

    def _group(self, paths: tuple[tuple[str, str], ...], is_cell: bool) -> Grouped:
        notes = self._source.contents.note
        return group(
            paths,
            self._source.contents.tensors,
            lambda name: is_cell and notes(name).kind in (None, STOCK, *RECURRENT),
        )


def _paths(ours: Layer, aliases: Sequence[str], is_cell: bool) -> Iterator[str]:
    """The paths that the layer may have in a source, best first."""
    yield ours.path
    if is_cell and ours.layout == "torch":
        yield split_path(f"{ours.path}/weight", is_cell)[0]
    piece = last(ours.path)
    # Where one layer stands for several, its variables' names lack the last component.
    own = split_path(ours.first, is_cell)[0].split("/")[-2:]
    is_inner = _PIECE.fullmatch(piece) and piece not in own
    for alias in (*aliases, ours.first) if aliases else ():
        keeps_its_name = last(_scope(alias)) == piece
        if scope := _scope(alias) if keeps_its_name else split_path(alias, is_cell)[0]:
            yield f"{scope}/{piece}" if is_inner else scope
    if ours.kind == "convolution" and piece in _IN_SEQUENCE:
        yield ours.path.removesuffix(piece) + _IN_SEQUENCE[piece]
    if ours.kind in RECURRENT and is_cell:  # a source's paths are read without TF1's `rnn` scope
        yield re.sub(r"/rnn(?=(/l\d+)?$)", "", ours.path)


def _scope(name: str) -> str:
    return name.replace(".", "/").rpartition("/")[0]

"""Describes the layers of the source and of the target in the same terms."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Shape
from weightpack._dialects.keras import counters
from weightpack._model.kinds import PART_WORDS
from weightpack._model.kinds.attention import Third
from weightpack._model.kinds.conversion import BIAS, KERNEL
from weightpack._model.layers import Layer, split_path
from weightpack._restore.inference.names import Name, is_counter
from weightpack._restore.inference.pools import Candidate, Place, grouped
from weightpack._restore.layer_values import live_shape
from weightpack._restore.source import UNNAMED, Source
from weightpack._restore.target import Target
from weightpack._restore.wholeness import NO_EFFECT

LONE = ""
"""The word for a tensor that is a layer by itself, such as `word_embeddings`."""

_PART = "|".join(f"{KERNEL} {BIAS} gamma beta scale offset".split())
# A layer's name and its part's in one component, as in `output_bias`, `W_fc1` and `b2`.
_JOINED = [
    re.compile(rf"(?P<layer>.+)_(?P<word>{_PART})"),
    re.compile(rf"(?P<word>{_PART})(_|(?=\d))(?P<layer>.+)"),
]
_IS_BIAS = re.compile(r"bias|^b(_\w)?$")


def _pieces(layer: Layer, contents: Contents) -> list[Layer]:
    """A scope is not always a layer: it may hold the variables of several."""
    known = {w: name for w, name in layer.parts.items() if w in PART_WORDS or w in NO_EFFECT}
    if layer.kind is not None or len(known) == len(layer.parts):
        return [layer]
    found = [replace(layer, parts=known)] if known else []
    found += _unnamed_layers(layer, contents)
    taken = {name for each in found for name in each.parts.values()}
    others = (word for word, name in layer.parts.items() if name not in taken)
    for inner, words in grouped(others, lambda word: _unjoined(word)[0]).items():
        parts = {_unjoined(word)[1]: layer.parts[word] for word in words}
        if len(words) == len(parts) > 1:
            found.append(Layer(f"{layer.path}/{inner}", parts))
        else:
            found += [Layer(f"{layer.path}/{w}", {LONE: layer.parts[w]}) for w in words]
    return found


def _unnamed_layers(scope: Layer, contents: Contents) -> list[Layer]:
    """`Variable`, `Variable_1` and so on, if their kernels and biases go together in that order."""
    words = sorted(filter(UNNAMED.search, scope.parts), key=lambda word: (len(word), word))
    shapes = {word: contents.tensors[scope.parts[word]].shape for word in words}
    kernels = [word for word in words if len(shapes[word]) > 1]
    biases = [word for word in words if len(shapes[word]) == 1]
    if [shapes[word][-1:] for word in kernels] != [shapes[word] for word in biases]:
        return []
    return [
        Layer(f"{scope.path}/{kernel}", {"kernel": scope.parts[kernel], "bias": scope.parts[bias]})
        for kernel, bias in zip(kernels, biases, strict=True)
    ]


def _unjoined(word: str) -> tuple[str, str]:
    match = next(filter(None, (pattern.fullmatch(word) for pattern in _JOINED)), None)
    return (match["layer"], match["word"]) if match else (word, LONE)


def key(name: str) -> object:
    """Three layers may each have a third of one tensor."""
    return (str(name), name.number) if isinstance(name, Third) else name


def of_source(source: Source) -> Iterator[Candidate]:
    contents = source.contents
    addresses = [address_of(contents.note(name)) for name in contents.named("weight")]
    # A model whose layers have attributes is subclassed, and lists them as they were defined.
    is_graph = all(
        path[0] in counters.LAYER_LISTS for scheme, path in addresses if scheme == "store"
    )
    for whole in source.layers:
        first = next(iter(whole.parts.values()))
        kind, settings = source.described(first)
        scheme, path = address_of(contents.note(first))
        for layer in [whole] if kind or scheme in ("listed", "store") else _pieces(whole, contents):
            shapes = {word: source.value(name).shape for word, name in layer.parts.items()}
            form = kind, tuple(settings.items()), contents.layout_of(first)
            label = contents.note(first).label or (first if scheme else None)
            called = layer.path if layer is not whole or not label else split_path(label)[0]
            candidate = _candidate(layer, contents, called or layer.path, shapes, form)
            candidate.place = _place(scheme, path[:-1], is_graph)
            yield candidate


def of_target(target: Target, places: Mapping[str, Place]) -> Iterator[Candidate]:
    contents = target.contents
    for whole in (piece for layer in target.layers for piece in _pieces(layer, contents)):
        own = {word: name for word, name in whole.parts.items() if name not in target.tied}
        # A source may have all of a head whose kernel is tied, or only its bias.
        forms = [whole, Layer(whole.path, own)] if own and own != whole.parts else [whole]
        for layer in (each for each in forms if set(each.parts.values()) - target.flexible):
            shapes = {word: live_shape(contents, name) for word, name in layer.parts.items()}
            spare = tuple(n in target.tied or n in target.optional for n in layer.parts.values())
            form = layer.kind, tuple(layer.settings.items()), spare
            candidate = _candidate(layer, contents, layer.path, shapes, form)
            candidate.place = places.get(next(iter(layer.parts.values())))
            yield candidate


def _candidate(
    layer: Layer, contents: Contents, called: str, shapes: dict[str, Shape], form: object
) -> Candidate:
    """Keras calls a layer `dense_3` as it is made. The attribute that holds it says more."""
    scheme, path = address_of(contents.note(next(iter(layer.parts.values()))))
    is_made_up = bool(scheme) and is_counter(called.rpartition("/")[2])
    is_listed = any(step.startswith("#") or step in counters.LAYER_LISTS for step in path[-3:])
    if is_made_up and scheme != "listed" and not is_listed and len(path) > 1:
        called, is_made_up = "/".join(path[:-1]), False
    numbered = (each for each in called.split("/")[:-1] if each[-1:].isdigit())
    is_made_up |= bool(scheme) and any(map(is_counter, numbered))
    # A projection's name may say how its kernel is divided among the heads.
    has_heads = any(len(shape) == 3 for shape in shapes.values())
    # A GRU's two biases are one array, and so are those of the heads of an attention.
    main = [shape for word, shape in shapes.items() if not _IS_BIAS.search(word)]
    main = main or list(shapes.values())
    is_norm = all(len(shape) < 2 for shape in main)
    return Candidate(
        layer,
        frozenset(map(key, layer.parts.values())),
        Name(called),
        form=(form, tuple(shapes.items()), has_heads and layer.path.rpartition("/")[2]),
        size=(max if is_norm else sum)(map(math.prod, main)),
        is_norm=is_norm,
        is_made_up=is_made_up,
    )


def _place(scheme: str, path: tuple[str, ...], is_graph: bool) -> Place:
    """Keras's files keep the order of a Sequential or Functional model."""
    place: list[int | str] = []
    for outer, step in zip(("", *path), path, strict=False):
        number = step.removeprefix("#") if scheme == "listed" or step[0] == "#" else ""
        if number.isdecimal() and len(number) < 10:
            place.append(int(number))
        elif scheme == "store" and outer in counters.LAYER_LISTS and (is_graph or len(place) > 1):
            place += [
                counters.stem(step),
                max(Name(step).last.values, default=0),
            ]  # class by class
        else:
            place.append(step)
    return tuple(place)

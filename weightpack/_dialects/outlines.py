"""What names and addresses say of a layer: what it is called, where it runs, what it belongs to."""

import re
from dataclasses import replace
from typing import NamedTuple

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Shape
from weightpack._core.flow import Flow
from weightpack._dialects.keras import counters
from weightpack._dialects.paths import UNNAMED, last
from weightpack._dialects.words import Name, is_counter
from weightpack._model.kinds import PART_WORDS
from weightpack._model.kinds.conversion import BIAS, KERNEL
from weightpack._model.kinds.norm import COUNTERS
from weightpack._model.layers import RECURRENT, Layer

Place = tuple[int | str, ...]
"""Steps down to a layer. A number is a position among things that run in that order."""

LONE = ""
"""The word for a tensor that is a layer by itself, such as `word_embeddings`."""

_PART = "|".join(f"{KERNEL} {BIAS} gamma beta scale offset".split())
# A layer's name and its part's in one component, as in `output_bias`, `W_fc1` and `b2`.
_JOINED = [
    re.compile(rf"(?P<layer>.+)_(?P<word>{_PART})"),
    re.compile(rf"(?P<word>{_PART})(_|(?=\d))(?P<layer>.+)"),
]
# An adapter lies in or beside its layer. Flax's weight norm keeps a scale under the kernel's path.
_ADAPTER = re.compile(r"(?P<host>.*?)/?[^/]*(lora|adapter)[^/]*(/.*)?", re.IGNORECASE)
_KERNEL_WRAPPER = re.compile(r"(?P<scope>(.*/)?)[^/]+/(?P<layer>[^/]+)/kernel")
_PER_CHANNEL = ("weight", "alpha", "alphas", "gamma")
_NORM_NAME = re.compile(r"(?i).*(norm|(?<![a-z])[lbg]n(?![a-z])).*")
_RECURRENT_WORD = re.compile(r"recurrent_kernel|weight_hh|U(_\w)?|(gates|h\w?|dense_h)_kernel")


class Title(NamedTuple):
    text: str
    is_counted: bool
    """Whether its number only tells in which order the layers were defined."""


def title_of(layer: Layer, contents: Contents) -> Title:
    """Keras calls a layer `dense_3` as it is made. The attribute that holds it says more."""
    scheme, path = address_of(contents.note(layer.first))
    text = layer.title or layer.path
    is_counted = bool(scheme) and is_counter(last(text))
    is_listed = any(step.startswith("#") or step in counters.LAYER_LISTS for step in path[-3:])
    if is_counted and scheme != "listed" and not is_listed and len(path) > 1:
        text, is_counted = "/".join(path[:-1]), False
    numbered = (each for each in text.split("/")[:-1] if each[-1:].isdigit())
    return Title(text, is_counted or (bool(scheme) and any(map(is_counter, numbered))))


def places_in(contents: Contents) -> dict[str, Place]:
    """Where each weight's layer runs. Keras's files keep that for a model that is a graph."""
    addresses = {name: address_of(contents.note(name)) for name in contents.named("weight")}
    # A model whose layers have attributes is subclassed, and lists them as they were defined.
    stored = (path for scheme, path in addresses.values() if scheme == "store")
    is_graph = all(path[0] in counters.LAYER_LISTS for path in stored)
    return {name: _place(scheme, path[:-1], is_graph) for name, (scheme, path) in addresses.items()}


def _place(scheme: str, path: tuple[str, ...], is_graph: bool) -> Place:
    place: list[int | str] = []
    for outer, step in zip(("", *path), path, strict=False):
        number = step.removeprefix("#") if scheme == "listed" or step[0] == "#" else ""
        is_in_class_list = scheme == "store" and outer in counters.LAYER_LISTS
        if number.isdecimal() and len(number) < 10:
            place.append(int(number))
        elif is_in_class_list and (is_graph or len(place) > 1):
            place += [counters.stem(step), max(Name(step).last.values, default=0)]
        else:
            place.append(step)
    return tuple(place)


def flow_of(layers: list[Layer]) -> Flow:
    """What a graph shows of these layers. It is empty if there is no graph."""
    flow = Flow()
    for layer in layers:
        if layer.rank is not None:
            flow.feeders[layer.rank] = dict.fromkeys(layer.fed_by, ())
            flow.activations[layer.rank] = str(layer.settings.get("activation", ""))
            main = layer.parts[layer.main]  # the rank of a scope is that of its main tensor
            for each in (each for each in separated(layer) if main in each.parts.values()):
                flow.steps |= dict.fromkeys(each.parts.values(), layer.rank)
    return flow


def separated(scope: Layer) -> list[Layer]:
    """The layers in a scope, which may hold the variables of several."""
    known = [word for word in scope.parts if word in PART_WORDS or word in COUNTERS]
    if scope.kind is not None or scope.is_certain or len(known) == len(scope.parts):
        return [scope]

    def layer(name: str, words: dict[str, str]) -> Layer:
        return replace(
            scope.narrowed(words), path=f"{scope.path}/{name}" if name else scope.path, title=""
        )

    found = [layer("", {word: word for word in known})] if known else []
    pairs = _unnamed_pairs(scope)
    found += [layer(kernel, {"kernel": kernel, "bias": bias}) for kernel, bias in pairs]
    taken = {*known, *(word for pair in pairs for word in pair)}
    others: dict[str, list[str]] = {}
    for word in (word for word in scope.parts if word not in taken):
        others.setdefault(_unjoined(word)[0], []).append(word)
    for name, words in others.items():
        parts = {_unjoined(word)[1]: word for word in words}
        is_one_layer = len(words) == len(parts) > 1
        found += [layer(name, parts)] if is_one_layer else [layer(w, {LONE: w}) for w in words]
    return found


def _unnamed_pairs(scope: Layer) -> list[tuple[str, str]]:
    """`Variable`, `Variable_1` and so on, if their kernels and biases go together in that order."""
    words = sorted(filter(UNNAMED.search, scope.parts), key=lambda word: (len(word), word))
    kernels = [word for word in words if len(scope.shapes[word]) > 1]
    biases = [word for word in words if len(scope.shapes[word]) == 1]
    do_fit = [scope.shapes[word][-1:] for word in kernels] == [scope.shapes[w] for w in biases]
    return list(zip(kernels, biases, strict=True)) if do_fit else []


def _unjoined(word: str) -> tuple[str, str]:
    match = next(filter(None, (pattern.fullmatch(word) for pattern in _JOINED)), None)
    return (match["layer"], match["word"]) if match else (word, LONE)


def host_of(path: str) -> str | None:
    """The path of the layer that this one modifies, if it is an adapter or a kernel's wrapper."""
    if match := _KERNEL_WRAPPER.fullmatch(path):
        return match["scope"] + match["layer"]
    return match["host"] if (match := _ADAPTER.fullmatch(path)) else None


def is_layer(layer: Layer) -> bool:
    """Whether it has a kernel, a norm or slopes, unlike a scope with a mask or with positions."""
    if len(layer.parts) == len(layer.shapes[layer.main]) == 1 and layer.main in _PER_CHANNEL:
        return True
    is_kernel = layer.main in PART_WORDS and layer.main not in BIAS.split()
    return is_norm(layer) or (len(layer.shapes[layer.main]) > 1 and (is_kernel or layer.is_certain))


def is_norm(layer: Layer) -> bool:
    if layer.kind is not None or len(layer.shapes[layer.main]) != 1:
        return layer.kind == "norm"
    known = PART_WORDS.intersection(layer.parts)
    return len(known) > 1 or bool(known and _NORM_NAME.fullmatch(last(layer.title or layer.path)))


def is_recurrent(layer: Layer) -> bool:
    is_in_stack = layer.path.endswith(("forward", "backward")) or re.search(r"/l\d+$", layer.path)
    has_its_words = any(map(_RECURRENT_WORD.fullmatch, layer.parts))
    is_tf1_cell = bool(is_in_stack) and "cell" in layer.first
    return layer.kind in RECURRENT or has_its_words or is_tf1_cell


def widths(layer: Layer) -> Shape:
    """How many channels the layer takes and gives, in either order."""
    shape = layer.shapes[layer.main]
    channels = shape[:2] if layer.layout == "torch" else shape[-2:]
    return channels if min(channels, default=0) > 1 == len(channels) - 1 else (max(channels),) * 2

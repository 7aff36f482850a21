"""The layers of both sides, with what inference needs to know of each."""

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from weightpack._core.contents import Contents
from weightpack._dialects import outlines
from weightpack._dialects.outlines import Place
from weightpack._dialects.paths import last
from weightpack._dialects.source import Source
from weightpack._dialects.words import Name
from weightpack._model.layers import Layer
from weightpack._restore.inference.pools import Candidate
from weightpack._restore.target import Target

_IS_BIAS = re.compile(r"bias|^b(_\w)?$")


def keys_of(layer: Layer) -> dict[str, object]:
    """A key for each part's tensor. Three layers may each have a third of one tensor."""
    return {word: (name, layer.thirds.get(word)) for word, name in layer.parts.items()}


def of_source(source: Source, steps: Mapping[Hashable, int]) -> Iterator[Candidate]:
    places = outlines.places_in(source.contents)
    for layer in (each for scope in source.layers for each in outlines.separated(scope)):
        place = ("graph", steps[layer.first]) if layer.first in steps else places[layer.first]
        yield _candidate(layer, source.contents, place, layer.is_layout_stated)


def of_target(target: Target, places: Mapping[str, Place]) -> Iterator[Candidate]:
    for whole in (each for scope in target.layers for each in outlines.separated(scope)):
        own = {word: word for word, name in whole.parts.items() if name not in target.tied}
        # A source may have all of a head whose kernel is tied, or only its bias.
        forms = [whole]
        if 0 < len(own) < len(whole.parts):
            forms.append(replace(whole.narrowed(own), kind=None, settings={}))
        for layer in (each for each in forms if set(each.parts.values()) - target.flexible):
            spare = tuple(n in target.tied or n in target.optional for n in layer.parts.values())
            yield _candidate(layer, target.contents, places.get(layer.first), spare)


def _candidate(layer: Layer, contents: Contents, place: Place | None, detail: object) -> Candidate:
    """`detail` is whatever else decides which layers fit this one."""
    shapes = {word: value.shape for word, value in layer.values().items()}
    # A projection's name may say how its kernel is divided among the heads.
    projection = any(len(shape) == 3 for shape in shapes.values()) and last(layer.path)
    # Biases don't count toward the size: one framework has two where another has one.
    main = [shape for word, shape in shapes.items() if not _IS_BIAS.search(word)]
    main = main or list(shapes.values())
    is_norm = all(len(shape) < 2 for shape in main)
    title = outlines.title_of(layer, contents)
    form = layer.kind, *layer.settings.items(), layer.layout, *shapes.items(), projection, detail
    return Candidate(
        layer,
        frozenset(keys_of(layer).values()),
        Name(title.text),
        form,
        size=(max if is_norm else sum)(map(math.prod, main)),
        is_norm=is_norm,
        place=place,
        is_counted=title.is_counted,
    )

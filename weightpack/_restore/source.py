"""A source as a restore sees it: under the caller's names, and grouped into layers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial

from weightpack._core import trees
from weightpack._core.addresses import address_of, parse
from weightpack._core.contents import Contents, Layout, Note
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError, some, warn
from weightpack._dialects.keras import config, counters
from weightpack._edits import renaming
from weightpack._edits.renaming import Rename
from weightpack._model.kinds.attention import PROJECTIONS, Third
from weightpack._model.layers import Layer, as_in_cell, group
from weightpack._model.values import Value
from weightpack._restore.saved_layers import SavedLayers
from weightpack.names import strip_suffix

OWN_STATE = "own_state"
"""The last component of the name of what a Keras layer saves beside its variables."""

UNNAMED = re.compile(r"(^|/)[Vv]ariable(_\d+)?$")
WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel's and torch.compile's


class Source:
    def __init__(
        self,
        stored: Contents,
        rename: Rename | None,
        layout: Layout | None,
        is_wanted: Callable[[str], bool],
    ) -> None:
        """`is_wanted` says whether the target has a place for a name."""
        stored = _with_own_states(stored)
        if layout is not None:
            notes = {name: note._replace(layout=None) for name, note in stored.notes.items()}
            stored = replace(stored, layout=layout, notes=notes)
        self.stored, self.origin = stored, stored.origin
        self.contents, self._moves = _renamed(stored, rename, is_wanted)
        self.chosen = set(self._moves.values())
        """The names that the caller gave."""
        self._stored_names = {new: old for old, new in self._moves.items()}
        self._saved_layers = SavedLayers(stored)

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def value(self, name: str) -> Value:
        whole = Value(self.contents.tensors[name].shape, str(name))
        if not isinstance(name, Third):
            return whole
        outputs = -1 if self.contents.layout_of(name) in ("tf", "flax") else 0
        return whole.split(len(PROJECTIONS), outputs)[name.number]

    def described(self, name: str) -> tuple[str | None, dict[str, float]]:
        """The kind and the settings of a tensor's layer, as far as the source knows."""
        return self._saved_layers.of(self.stored_name(name))

    def read(self, name: str) -> Array:
        return self.contents.tensors[name].read()

    def called(self, name: str) -> str:
        """A tensor's name for a message, with its label if that says something else."""
        stored = self.stored_name(name)
        label = self.stored.note(stored).label
        return repr(stored) if not label or label in stored else f"{label!r} (at {stored!r})"

    def label(self, name: str) -> str | None:
        """The name that the model gave a tensor. None if the file only made one up."""
        return None if name in self.made_up else self.contents.note(name).label

    @cached_property
    def made_up(self) -> set[str]:
        """Tensors whose layer is called only by its class and a counter, among others like it."""
        about = self.stored.metadata.get("keras")
        if str(config.dig(about, "version")).startswith("3") or config.dig(about, "model_config"):
            return set()
        counted: dict[str, tuple[str, ...]] = {}
        for name, note in self.contents.notes.items():
            scheme, path = address_of(note)
            if scheme == "store" and note.label and set(path) & set(counters.LAYER_LISTS):
                counted[name] = path[:-1]
        classes = Counter(counters.stem("/".join(path)) for path in set(counted.values()))
        return {
            name for name, path in counted.items() if classes[counters.stem("/".join(path))] > 1
        }

    @cached_property
    def repeated_labels(self) -> set[str | None]:
        labels = Counter(self.stored.note(name).label for name in self.stored.named("weight"))
        return {label for label, count in labels.items() if count > 1}

    @cached_property
    def layers(self) -> list[Layer]:
        """The source's layers, grouped as they were saved, but with their tensors' new names."""
        weights = self.stored.named("weight")
        paths = (
            (self._moves.get(name, name), _place(name, self.stored.note(name))) for name in weights
        )
        return list(group(paths).values())

    @cached_property
    def layers_by_path(self) -> dict[str, Layer]:
        return {layer.path: layer for layer in self.layers}

    @cached_property
    def layer_of(self) -> dict[str, Layer]:
        return {name: layer for layer in self.layers for name in layer.parts.values()}

    def layer_at(self, path: str) -> Layer | None:
        """The layer at a path in any of its spellings. `.` and `/` count as the same."""
        for spelled in self._spellings:
            if layer := spelled().get(path):
                if layer.rivals:
                    rivals = some(sorted(set(layer.rivals)))
                    raise UsageError(
                        f"{self.origin}: {path!r} could be any of {rivals}. Say which with rename=."
                    )
                return layer
        return None

    @cached_property
    def _spellings(self) -> list[Callable[[], dict[str, Layer]]]:
        """Lazy indexes of the layers by path, one for each way to spell a path.

        The best come first: names, labels, their endings, paths of attributes, and lone tensors.
        """
        weights = self.contents.named("weight")
        names = [(name, strip_suffix(name)) for name in weights]
        labels = [(name, label) for name in weights if (label := self.label(name))]
        addresses = ((name, address_of(self.contents.note(name))) for name in weights)
        spellings = [
            names,
            ((name, label) for name, label in labels if not UNNAMED.search(label)),
            ((name, ending) for name, label in labels for ending in endings_of(label)),
            ((name, "/".join(path)) for name, (scheme, path) in addresses if scheme == "object"),
            ((name, path.removeprefix("module.")) for name, path in names),
            ((name, WRAPPER.sub("", path)) for name, path in names),
            ((name, WRAPPER.sub("", label)) for name, label in labels if WRAPPER.search(label)),
            ((name, as_in_cell(path)) for name, path in names),
            ((name, f"{path}/") for name, path in (*names, *labels)),
        ]
        group_once = cache(group)  # many spellings change nothing

        def index(spelling: Iterable[tuple[str, str]]) -> dict[str, Layer]:
            return group_once(tuple(spelling))

        return [cache(partial(index, each)) for each in spellings]  # most are never needed


def endings_of(path: str) -> Iterator[str]:
    """The path without its first component, then its first two, down to the last two."""
    while path.count("/") > 1:
        path = path.partition("/")[2]
        yield path


def _place(name: str, note: Note) -> str:
    """A path that is the same for the tensors of one layer, and ends in the word for the part."""
    address, label = address_of(note), note.label or strip_suffix(name)
    if address.scheme == "object" and address.number < 0:
        return "/".join(address.path)
    if address.scheme in ("listed", "store"):
        return "/".join([*address.path[:-1], label])
    return strip_suffix(name) if UNNAMED.search(label) else label


def _has_store(source: Contents) -> bool:
    return any(address_of(note).scheme == "store" for note in source.notes.values())


def _with_own_states(source: Contents) -> Contents:
    """Packs each Keras layer's assets and adapted settings into one tensor, as a capture does."""
    states: dict[tuple[str, ...], dict[str, dict[str, object]]] = {}
    assets = config.dig(source.metadata, "keras", "assets")
    for place, text in assets.items() if isinstance(assets, dict) else ():
        *layer, file = parse(place).path or ("",)
        files = states.setdefault(tuple(layer), {}).setdefault("assets", {})
        files[file] = str(text).encode(errors="surrogateescape")
    model = config.dig(source.metadata, "keras", "model_config") if _has_store(source) else None
    for path, attributes in config.adapted_attributes(model):
        states.setdefault(path, {})["attributes"] = attributes
    if not states:
        return source
    source = replace(source, tensors=dict(source.tensors), notes=dict(source.notes))
    for layer_path, state in states.items():
        name = "/".join([*layer_path, OWN_STATE])
        source.tensors[f"assets/{name}"] = trees.pack(state, source.origin)
        source.notes[f"assets/{name}"] = Note(address=f"store:{name}")
    return source


def _renamed(
    source: Contents, rename: Rename | None, is_wanted: Callable[[str], bool]
) -> tuple[Contents, dict[str, str]]:
    if not rename:
        return source, {}
    if not isinstance(rename, Mapping):
        moves = _moves_by_function(source, rename, is_wanted)
        return renaming.move(source, moves), moves
    prefixes = renaming.Prefixes(rename, source)
    marks = renaming.Prefixes(dict.fromkeys(rename, "\0"), source)
    neutral = _neutral_names(source)

    def new_name(name: str) -> str:
        label = source.note(name).label or name
        olds = (name, label, WRAPPER.sub("", name), WRAPPER.sub("", label), *neutral.get(name, ()))
        spellings = (old for old in olds if marks(old) != old)
        return next(filter(None, map(prefixes, spellings)), name)

    wanted = {name: new_name(name) for name in source.tensors}
    confirmed = {name: name for name, new in wanted.items() if new == name != marks(name)}
    moves = renaming.with_followers(source, wanted)
    source = renaming.move(source, moves, keep_addresses=True)
    for name, note in source.notes.items():
        if note.address and address_of(note).scheme == "object":
            path = prefixes(note.address.removeprefix("object:"))
            source.notes[name] = note._replace(address=f"object:{path}")
    if prefixes.unused:
        warn(f"{source.origin}: there is nothing to rename from {some(prefixes.unused)}.")
    return source, confirmed | moves


def _neutral_names(source: Contents) -> dict[str, list[str]]:
    """Each weight's names as all frameworks share them, such as `rnn/l1/weight_ih`.

    With these, a rename can pick out one layer of a stack.
    """
    found: dict[str, list[str]] = {}
    names = source.named("weight")
    for paths in (names, [source.note(name).label or name for name in names]):
        plain = (WRAPPER.sub("", strip_suffix(path)) for path in paths)
        for layer in group(zip(names, plain, strict=True)).values():
            for word, name in layer.parts.items():
                if not isinstance(name, Third):
                    found.setdefault(name, []).append(f"{layer.path}/{word}")
    return found


def _moves_by_function(
    source: Contents, rename: Callable[[str], str | None], is_wanted: Callable[[str], bool]
) -> dict[str, str]:
    """The renames that the caller's function makes.

    It is tried on the stored names, and then on the labels if the target wants none of those.
    """

    def moves(spellings: Mapping[str, str]) -> dict[str, str]:
        called = {name: renaming.called(rename, old) for name, old in spellings.items()}
        changed = {name: new for name, new in called.items() if new != spellings[name]}
        return renaming.with_followers(source, {name: name for name in source.tensors} | changed)

    names = {name: name for name in source.named("weight")}
    labels = {name: source.note(name).label or name for name in names}
    outcomes: list[dict[str, str] | Exception] = []
    for spellings in (names, labels) if labels != names else (names,):
        try:
            outcomes.append(found := moves(spellings))
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            outcomes.append(error)  # it may have been written for the other spelling
            continue
        if any(map(is_wanted, found.values())):
            return found
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]

"""Describes a file's tensors as a model: layers, each with its kind, settings and layout."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents, Layout, Note
from weightpack._core.dtypes import Array
from weightpack._dialects import classes
from weightpack._dialects.keras import counters
from weightpack._dialects.keras.layers import SavedLayers, with_own_states
from weightpack._dialects.paths import UNNAMED, group, last, split_path
from weightpack._dialects.torch.names import unwrapped, with_inner_names
from weightpack._model.kinds import PART_WORDS
from weightpack._model.kinds.settings import from_numbers
from weightpack._model.layer_info import LayerInfo
from weightpack._model.layers import RECURRENT, STOCK, Layer
from weightpack._model.model import Model
from weightpack._model.values import Value
from weightpack.names import strip_suffix

# What a piece of a tensor's name says of its layer.
_TELLING_NAMES: dict[str, dict[str, float]] = {
    "cudnn_compatible_lstm_cell": {"forget_bias": 0},
    "layer_norm_basic_lstm_cell": {"normalizes_gates": 1},
    "einsum_dense": {"einsum": 1},
    "weight_ih": {"reset_after": 1},
    "weight_hh": {"reset_after": 1},
}
# Names that frameworks make from a class, and that nobody gives to a layer of another.
_CLASS_NAME = re.compile(
    r"conv\dd_transpose|deconvolution2d|(layer|group|instance)_normalization"
    r"|(Layer|Group|Instance)Norm"
)
# Keras 1's `W_o` is a gate's kernel, and anyone else's is that of an output layer.
_USUAL_WORDS = {word for word in PART_WORDS if not re.fullmatch("[WUb]_.", word)}
_CELL = re.compile(r"(?i)cell(_\d+)?/|(lstm|gru|rnn)(_\d+)?/(kernel|recurrent_kernel|weights)")
_TORCH_WORD = re.compile(r"(\w+_)?weight(_\w+)?")
_TF_WORD = re.compile(r"(\w+_)?(kernel|weights)|[wW]")


def as_saved(
    contents: Contents, layout: Layout | None, target: Contents, renamed: Collection[str] | None
) -> Contents:
    """The contents with all that the file implies made explicit, and the caller's `layout`."""
    contents = with_own_states(with_inner_names(contents, target, renamed))
    if layout is None:
        return contents
    notes = {name: note._replace(layout=None) for name, note in contents.notes.items()}
    return replace(contents, layout=layout, notes=notes)


def spellings_of(stored: Contents) -> dict[str, list[str]]:
    """Each tensor's names that a rename may use, best first.

    The last are neutral, such as `rnn/l1/weight_ih`, so a rename can pick one layer of a stack.
    """
    labels = {name: stored.note(name).label or name for name in stored.tensors}
    found = {n: [n, label, unwrapped(n), unwrapped(label)] for n, label in labels.items()}
    weights = stored.named("weight")
    for paths in dict.fromkeys((tuple(weights), tuple(map(labels.__getitem__, weights)))):
        plain = zip(weights, (unwrapped(strip_suffix(path)) for path in paths), strict=True)
        for layer in group(plain, stored.tensors, lambda n: _may_be_cell(stored, n)).values():
            for word in layer.parts.keys() - layer.thirds.keys():
                found[layer.parts[word]].append(f"{layer.path}/{word}")
    return found


class Source(Model):
    """A saved model. Its tensors have the caller's names, and are grouped as they were saved."""

    def __init__(
        self,
        stored: Contents,
        contents: Contents | None = None,
        moves: Mapping[str, str] = {},
        shown: Sequence[LayerInfo] = (),
    ) -> None:
        """`contents` is `stored` after the renames in `moves`. Its graph has `shown` its layers."""
        super().__init__(contents=contents or stored)
        self.stored, self.origin = stored, stored.origin
        self.chosen = set(moves.values())
        """The names that the caller gave."""
        self._stored_names = {new: old for old, new in moves.items()}
        self._keras = SavedLayers(stored)
        self._ranks = {info.name: rank for rank, info in enumerate(shown)}
        self._shown = {n: info for info in reversed(shown) for n in info.tensors.values()}
        self.made_up = {moves.get(name, name) for name in self._keras.made_up()} - self.chosen
        """Tensors whose layer is called only by its class and a counter, among others like it."""
        paths = ((moves.get(n, n), _path(n, stored.note(n))) for n in stored.named("weight"))
        layers = group(paths, self.contents.tensors, self.may_be_cell)
        self.layers = [
            self._described(each) for scope in layers.values() for each in self._apart(scope)
        ]

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def value(self, name: str) -> Value:
        return Value(self.contents.tensors[name].shape, name)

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

    def known_as(self, name: str) -> str:
        """A tensor's name for a `rename`: the model's own, if no other layer has that."""
        stored = self.stored_name(name)
        label = self.stored.note(stored).label
        is_telling = name not in self.made_up and self._label_counts[label] == 1
        return label if label and is_telling else strip_suffix(stored)

    def may_be_cell(self, name: str) -> bool:
        return _may_be_cell(self.stored, self.stored_name(name))

    def layer_with(self, parts: Mapping[str, str], thirds: Mapping[str, int]) -> Layer:
        """These tensors as one layer, which is of the kind that held the largest of them."""
        shapes = {word: self.contents.tensors[name].shape for word, name in parts.items()}
        main = parts[max(shapes, key=lambda word: len(shapes[word]))]
        held = self.layer_of.get(main) or self._described(Layer(main, parts, shapes))
        if held.parts == parts and held.thirds == thirds:
            return held
        word = next(word for word, name in held.parts.items() if name == main)
        if word != held.main:  # the file has two layers at one path
            held = self._described(held.narrowed({word: word}))
        words = {word: split_path(self.stored_name(name))[1] for word, name in parts.items()}
        return replace(held, parts=parts, shapes=shapes, thirds=thirds, saved_words=words)

    def in_saved_order(self) -> list[Layer]:
        """The layers in the order in which they were made or run. Empty if the file lost it."""
        if running := [layer for layer in self.layers if layer.rank is not None]:
            return sorted(running, key=lambda layer: layer.rank or 0)
        notes = {layer: self.stored.note(self.stored_name(layer.first)) for layer in self.layers}
        ranks = {layer: self._rank(note) for layer, note in notes.items()}
        if placed := [layer for layer, rank in ranks.items() if rank]:
            return sorted(placed, key=ranks.__getitem__)
        names = self.stored.named("weight")
        is_a_state_dict = any(layer.layout == "torch" for layer in self.layers)
        kernels = [n for n in names if self.stored.tensors[n].dtype.is_float]
        return self.layers if is_a_state_dict and kernels != sorted(kernels) else []

    def _rank(self, note: Note) -> tuple[int, ...]:
        scheme, path = address_of(note)
        if scheme == "store":
            return () if (rank := self._keras.rank(note.label or "")) is None else (rank,)
        steps = path[:1] if scheme == "listed" else (s[1:] for s in path if s.startswith("#"))
        return tuple(int(step) for step in steps if step.isdecimal() and len(step) < 10)

    @cached_property
    def _label_counts(self) -> Counter[str | None]:
        return Counter(self.stored.note(name).label for name in self.stored.named("weight"))

    def _apart(self, scope: Layer) -> list[Layer]:
        """The layers that the graph shows in a scope, where the names alone don't."""
        members: dict[str | None, dict[str, str]] = {}
        for word, name in scope.parts.items():
            info = self._info(self.stored_name(name))
            if info is None or info.kind in RECURRENT or scope.thirds:
                members.setdefault(None, {})[word] = word
            else:
                part = next(p for p, n in info.tensors.items() if n == self.stored_name(name))
                members.setdefault(info.name, {})[part] = word
        shown = [words for name, words in members.items() if name is not None]
        if not shown or (len(shown) == 1 and _USUAL_WORDS.issuperset(shown[0].values())):
            return [scope]
        layers = []
        for owner, words in members.items():
            is_usual = owner is None or _USUAL_WORDS.issuperset(words.values())
            layer = scope.narrowed({word: word for word in words.values()} if is_usual else words)
            own = f"{scope.path}/{next(iter(words.values()))}".lstrip("/")
            keeps_path = owner is None or len(members) == 1
            layers.append(layer if keeps_path else replace(layer, path=own, is_certain=True))
        return layers

    def _info(self, name: str) -> LayerInfo | None:
        """What the graph shows of a tensor's layer, if we could make that out."""
        info = self._shown.get(name)
        is_in_unknown_cell = info and info.kind == "dense" and _CELL.search(f"{name}/{info.name}")
        return None if not info or info.kind == "other" or is_in_unknown_cell else info

    def _described(self, layer: Layer) -> Layer:
        name = self.stored_name(layer.parts[layer.main])
        note = self.stored.note(name)
        title = split_path(note.label, self.may_be_cell(layer.first))[0] if note.label else ""
        kind, settings = self._kind_and_settings(name, note, title or layer.path)
        if info := self._info(name):
            kind, settings = info.kind, settings | dict(info.settings)
            settings |= {"outputs_first": 1} if settings.pop("transpose_b", False) else {}
        if info := self._shown.get(name):
            fed_by = tuple(self._ranks[each] for each in info.inputs)
            layer = replace(layer, rank=self._ranks[info.name], fed_by=fed_by)
        scheme, path = address_of(note)
        is_numbered_layer = "".join(path[-2:-1]).startswith("#")
        stated = self.stored.layout_of(name)
        named = stated or _layout_by_word(layer)
        if not stated and self.stored.is_tf_checkpoint and named != "torch":
            stated = named = "tf"  # who writes TensorFlow's format, and not PyTorch's names
        return replace(
            layer,
            kind=kind,
            settings=settings,
            layout=named,
            is_layout_stated=bool(stated),
            is_certain=layer.is_certain
            or bool(note.kind)
            or scheme in ("listed", "store")
            or is_numbered_layer,
            title=title,
        )

    def _kind_and_settings(
        self, name: str, note: Note, title: str
    ) -> tuple[str | None, dict[str, Any]]:
        spelled = f"{name} {note.label} {note.address}"
        told = {k: v for w, each in _TELLING_NAMES.items() if w in spelled for k, v in each.items()}
        if note.kind:
            return note.kind, {**told, **from_numbers(note.settings or {})}
        kind, settings = self._keras.described(name)
        if kind is None and _CLASS_NAME.fullmatch(stem := counters.stem(last(title))):
            kind, fixed = classes.described([stem], lambda key: None)
            # People call their own RMS norms `LayerNorm`, and a norm without a bias may be either.
            settings |= {key: value for key, value in fixed.items() if key != "rms"}
        return kind, told | settings


def _may_be_cell(stored: Contents, name: str) -> bool:
    kind = stored.note(name).kind
    return stored.layout_of(name) != "torch" and kind in (None, STOCK, *RECURRENT)


def _layout_by_word(layer: Layer) -> Layout | None:
    words: Iterable[str] = (word for word, shape in layer.shapes.items() if len(shape) > 1)
    for word in words:
        if _TORCH_WORD.fullmatch(word) or _TF_WORD.fullmatch(word):
            return "torch" if _TORCH_WORD.fullmatch(word) else "tf"
    return None


def _path(name: str, note: Note) -> str:
    """A path that is the same for the tensors of one layer, and ends in the word for the part."""
    address, label = address_of(note), note.label or strip_suffix(name)
    if address.scheme == "object" and address.number < 0:
        return "/".join(address.path)
    if address.scheme in ("listed", "store"):
        return "/".join([*address.path[:-1], label if address.scheme == "listed" else last(label)])
    return strip_suffix(name) if UNNAMED.search(label) else label

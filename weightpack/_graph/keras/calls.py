"""One call of a layer: what a row of the table reads, and how it writes its ops."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._graph.keras import variables
from weightpack._graph.keras.configs import Layer, Reader, TypedArray, leaves
from weightpack._graph.keras.variables import Saved
from weightpack._graph.ops import Edge, Op, compound

DTYPES = (
    "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16",
)  # fmt: skip
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_WITHOUT_EFFECT = re.compile(
    r"\w+_(initializer|regularizer|constraint)|name|trainable|dtype|autocast|seed|training"
    r"|batch_input_shape|build_input_shape|input_(dtype|dim|length)|lora_(rank|alpha)"
)
"""Settings that don't change what a trained layer computes. Keras adds LoRA in when it saves."""

Sizes = tuple[int | None, ...]


class Unhandled(Exception):
    """A row has met something that it can't express. The text follows the layer's name."""


@dataclass(frozen=True)
class Flow:
    """A tensor between layers."""

    edge: Edge
    rank: int | None = None
    mask: Edge | None = None
    """It has the tensor's axes but the last, and is false where a step is padding."""
    dtype: str = "float32"

    def then(self, edge: Edge) -> Flow:
        """The result of an op that keeps the rank and the mask."""
        return replace(self, edge=edge)

    def grown(self, axes: int) -> int | None:
        return None if self.rank is None else self.rank + axes

    @property
    def known_rank(self) -> int:
        if self.rank is None:
            raise Unhandled("on an input of unknown rank")
        return self.rank


@dataclass
class Lowering:
    """What all the calls in a model have in common."""

    reader: Reader
    contents: Contents
    call_inner: Callable[[Call, Layer, Flow], list[Flow]]
    weights: dict[tuple[str, str], Edge] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set)
    _counts: Counter[str] = field(default_factory=Counter)

    def add(self, op: Op, layer: str) -> Edge:
        limits.check(self.reader.origin, "the number of ops", len(self._names) + 1, limits.OPS)
        wanted, op.layer = op.name, layer
        while op.name in self._names:
            self._counts[wanted] += 1
            op.name = f"{wanted}_{self._counts[wanted]}"
        self._names.add(op.name)
        return op[0]


@dataclass
class Call:
    lowering: Lowering
    class_name: str
    path: str
    given: dict[str, Any]
    """The layer's settings, and the call's arguments that have names."""
    args: list[Any]
    saved: Sequence[Saved]
    is_trainable: bool
    is_training: bool
    """Whether the model passes `training=True`, which then holds in inference too."""
    layers: Sequence[Layer] = ()
    _read: set[str] = field(default_factory=set)
    _used: set[str] = field(default_factory=set)

    @property
    def is_keras3(self) -> bool:
        return self.lowering.reader.major == 3

    def part(self, name: str, saved: Sequence[Saved], layer: Layer | None = None) -> Call:
        """A call of an inner layer that has these of the tensors. Without a name, it has ours."""
        given = dict(layer.config) if layer else {}
        if layer and layer.is_custom:
            raise Unhandled(f"with the custom class {layer.class_name:.60}")
        return replace(
            self,
            class_name=layer.class_name if layer else self.class_name,
            path=f"{self.path}/{name}" if name else self.path,
            given=given,
            args=[],
            saved=saved,
            is_trainable=self.is_trainable and given.get("trainable") is not False,
            _read=set(),
        )

    def inner_layer(self, serialized: Any) -> Layer:
        return self.lowering.reader.layer(serialized, default_name="layer")

    def finish(self) -> None:
        """Refuses each setting, argument and tensor that the row has not asked for."""
        for key, value in self.given.items():
            is_set = value not in (None, False, [], {}) and value != [None] * 2
            if is_set and key not in self._read and not _WITHOUT_EFFECT.fullmatch(key):
                raise self.unhandled(key)
        if any(each is not None and each is not False for each in self.args):
            raise Unhandled("with further arguments")
        if "_from_" in str(self.given.get("dtype")):
            raise Unhandled("with quantized weights")
        for each in self.saved:
            if each.name not in self._used:
                raise Unhandled(f"with the further tensor {each.name!r}")

    # Reading

    def bind(self, *names: str) -> None:
        """Gives the positional arguments these names."""
        self.given.update(zip(names, self.args, strict=False))
        self.args = self.args[len(names) :]

    def unhandled(self, key: str) -> Unhandled:
        value = self.given.get(key)
        shown = "a tensor" if any(leaves(value, Flow)) else f"{value!r:.60}"
        return Unhandled(f"with {key:.60}={shown}")

    def get(self, keys: str, default: Any = None) -> Any:
        """The value of the first of these spellings that has one."""
        self.ignore(keys)
        return next((v for key in keys.split() if (v := self.given.get(key)) is not None), default)

    def ignore(self, keys: str) -> None:
        self._read.update(keys.split())

    def ignore_all(self) -> None:
        self._read.update(self.given)

    def checked(self, keys: str, default: Any, is_valid: Callable[[Any], bool]) -> Any:
        if not is_valid(value := self.get(keys, default)):
            spellings = keys.split()
            raise self.unhandled(next((k for k in spellings if k in self.given), spellings[0]))
        return value

    def flag(self, keys: str, default: bool = False) -> bool:
        return bool(self.checked(keys, default, lambda value: value in (True, False)))

    def choice(self, keys: str, options: Collection[str], default: str | None = None) -> str:
        return str(self.checked(keys, default, lambda v: isinstance(v, str) and v in options))

    def number(self, keys: str, default: float | None = None) -> float:
        if isinstance(array := self.get(keys), TypedArray) and _is_number(array.value):
            return float(array.value)
        return float(self.checked(keys, default, _is_number))

    def size(self, keys: str, default: int | None = None) -> int:
        return int(self.checked(keys, default, lambda value: is_integer(value, 1)))

    def integers(
        self, keys: str, default: Any = None, least: int = -limits.RANK
    ) -> tuple[int, ...]:
        def are_valid(value: Any) -> bool:
            items = listed(value)
            return len(items) <= limits.RANK and all(is_integer(item, least) for item in items)

        return tuple(listed(self.checked(keys, default, are_valid)))

    def sizes(self, keys: str, count: int, default: Any = None, least: int = 1) -> tuple[int, ...]:
        """One for each of `count` axes, where a single one stands for all."""
        found = self.integers(keys, default, least)
        if len(found) not in (1, count):
            raise self.unhandled(keys.split()[0])
        return found * (count // len(found))

    def axis(self, keys: str = "axis", default: int | None = -1) -> int:
        return self.sizes(keys, 1, default, -limits.RANK)[0]

    @property
    def channels_first(self) -> bool:
        options = ("channels_last", "channels_first")
        return self.choice("data_format", options, options[0]) == options[1]

    def tensors(self, key: str = "inputs") -> list[Flow]:
        if key == "inputs" and key not in self.given:
            self.bind(key)
        value = self.checked(key, [], lambda v: all(isinstance(x, Flow) for x in listed(v)))
        return listed(value)

    def tensor(self, key: str = "inputs") -> Flow:
        if len(found := self.tensors(key)) != 1:
            raise Unhandled(f"with {len(found)} tensors as its {key}")
        return found[0]

    def mask(self, of: Flow | None, key: str = "mask") -> Edge | None:
        """The mask that was passed, or else the one that came with the tensor."""
        if self.get(key) is None:
            return of.mask if of else None
        return self.cast(self.tensor(key), "bool").edge

    def floats(self, key: str = "inputs") -> Flow:
        x = self.tensor(key)
        return x if "float" in x.dtype else self.cast(x, "float32")

    def refuse_training(self) -> None:
        if self.is_training:
            raise Unhandled("called with training=True")

    # Writing

    def op(self, type: str, *inputs: Any, **attributes: Any) -> Edge:
        """An op of TensorFlow's. A plain input becomes a constant of float32, int32 or bool."""
        edges = [each if isinstance(each, Edge) else self.constant(each) for each in inputs]
        return self.lowering.add(Op(type, f"{self.path}/{type}", edges, attributes), self.path)

    def compound(self, type: str, inputs: Mapping[str, Edge | None], **attributes: Any) -> Edge:
        made = compound(type, f"{self.path}/{type}", inputs, **attributes)
        return self.lowering.add(made, self.path)

    def constant(self, value: Any, dtype: str | None = None) -> Edge:
        return self.op("Const", value=as_array(value, dtype))

    def cast(self, x: Flow, dtype: str) -> Flow:
        if x.dtype == dtype:
            return x
        return replace(x, edge=self.op("Cast", x.edge, DstT=dtype), dtype=dtype)

    def concat(self, parts: Sequence[Any], axis: int) -> Edge:
        return self.op("ConcatV2", *parts, axis, N=len(parts))

    def sliced(self, x: Edge, *index: Any) -> Edge:
        """`x[index]`, where a bound may be a tensor."""
        masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
        bounds = []
        for at, item in enumerate(index):
            if isinstance(item, slice):
                masks["begin"] |= (item.start is None) << at
                masks["end"] |= (item.stop is None) << at
                bounds.append((item.start or 0, item.stop or 0, item.step or 1))
            elif item is None or item is ...:
                masks["new_axis" if item is None else "ellipsis"] |= 1 << at
                bounds.append((0, 0, 1))
            else:
                masks["shrink_axis"] |= 1 << at
                after = self.op("AddV2", item, 1) if isinstance(item, Edge) else item + 1
                bounds.append((item, after, 1))
        vectors = (self.vector(each) for each in zip(*bounds, strict=True))
        return self.op("StridedSlice", x, *vectors, **{f"{k}_mask": v for k, v in masks.items()})

    def vector(self, items: Sequence[Edge | int]) -> Edge:
        if any(isinstance(item, Edge) for item in items):
            return self.op("Pack", *items, axis=0, N=len(items))
        return self.constant(list(items), "int32")

    def shape(self, x: Edge, index: int | slice) -> Edge:
        return self.sliced(self.op("Shape", x, out_type="int32"), index)

    def weights(self, **shapes: Sizes | None) -> dict[str, Edge]:
        """The layer's variables, given in the order of their creation. None is one that it lacks.

        A shape has None for a size that the configuration leaves open, and is (-1,) if all are.
        """
        wanted = {word: shape for word, shape in shapes.items() if shape is not None}
        found = variables.with_words(self.saved, list(wanted))
        if len(found) < len(wanted):  # what is missing says more than what is left over
            self.ignore_tensors()
        return {word: self.weight(word, found.get(word), shape) for word, shape in wanted.items()}

    def ignore_tensors(self) -> None:
        self._used.update(each.name for each in self.saved)

    def weight(self, word: str, saved: Saved | None, shape: Sizes = (-1,)) -> Edge:
        name, contents = f"{self.path}/{word}", self.lowering.contents
        if saved is None:
            return self._missing(name, "which the file lacks")
        self._used.add(saved.name)
        tensor = contents.tensors[saved.name]
        fits = len(shape) == len(tensor.shape) and all(
            size in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
        )
        if not fits and shape != (-1,):
            problem = f"which should have the shape {shape}, and {saved.name!r} has {tensor.shape}"
            return self._missing(name, problem)
        if (layout := contents.layout_of(saved.name)) not in (None, "tf", "given"):
            return self._missing(name, f"which {saved.name!r} has in the layout {layout!r}")
        if (saved.name, word) not in self.lowering.weights:
            about = {"tensor": saved.name, "shape": tensor.shape, "dtype": tensor.dtype.name}
            trainable = self.is_trainable and word not in _STATISTICS
            serial = len(self.lowering.weights)  # within a layer, Keras's own order
            made = Op("Weight", name, [], {**about, "trainable": trainable, "serial": serial})
            self.lowering.weights[saved.name, word] = self.lowering.add(made, self.path)
        return self.lowering.weights[saved.name, word]

    def _missing(self, name: str, problem: str) -> Edge:
        attributes = {"what": f"the variable {name!r}, {problem}", "is_missing": True}
        return self.lowering.add(Op("Unsupported", name, [], attributes), self.path)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def is_integer(value: Any, least: int = 1 - 2**31) -> bool:
    return type(value) is int and least <= value < 2**31 - 1


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38 and math.isfinite(value)


def as_array(value: Any, dtype: str | None = None) -> Any:
    if isinstance(value, TypedArray):
        value, dtype = value.value, dtype or value.dtype
    try:
        array = np.asarray(value)
        usual = {"b": "bool", "i": "int32", "f": "float32"}[array.dtype.kind]
        with np.errstate(all="ignore"):
            converted = array.astype(dtype if dtype in DTYPES else usual)
        if converted.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    except (ValueError, KeyError):
        pass
    raise Unhandled(f"with the constant {value!r:.60}")

"""Collects what fits and what does not, and then either refuses or hands over the values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from weightpack._core import limits, threads, trees
from weightpack._core.dtypes import Array, DType, Shape
from weightpack._core.errors import some, warn
from weightpack._core.tensor import Computed, InMemory, Tensor
from weightpack._dialects.source import Source
from weightpack._model.values import Value, squeezed
from weightpack._restore.options import Options
from weightpack._restore.report import Report, RestoreError
from weightpack._restore.resizing import Resized, is_resizing, resizable
from weightpack._restore.target import Target
from weightpack._restore.transforms import by_weight

_WIDENINGS = {("float16", "float32"), ("bfloat16", "float32"), ("int32", "int64")}
_IN_BLOCKS = ("lstm", "gru", "attention")
_MOST_HINTED, _MOST_CANDIDATES = 100, 200


class Objection(NamedTuple):
    """A problem that a strict restore refuses, and a lenient one warns of."""

    cause: str
    way_out: str
    lenient_outcome: str


class Planned(Computed):
    """A variable's new value. It is made each time that it is read, so few are in memory."""

    __slots__ = ("tensors", "value")

    def __init__(
        self, value: Value, tensors: dict[str, Tensor], dtype: DType, shape: Shape
    ) -> None:
        super().__init__(dtype, shape)
        self.value, self.tensors = value, tensors

    def announce(self) -> None:
        for name in self.value.sources:
            self.tensors[name].announce()

    def compute(self) -> Array:
        arrays = {name: self.tensors[name].read() for name in self.value.sources}
        array = self.value.compute(arrays.__getitem__)
        return np.asarray(array, self.dtype.numpy, order="C").reshape(self.shape)

    def read(self) -> Array:
        return np.require(self.compute(), requirements="W")


class Plan:
    def __init__(self, source: Source, target: Target, options: Options) -> None:
        self.source, self.target = source, target
        self.options, self.strict = options, options.strict
        self.report = Report()
        self.recipes: dict[str, Value] = {}
        """How each variable that will be loaded is made."""
        self.values: dict[str, Tensor] = {}
        self.used: set[str] = set()
        self.cut_off: set[str] = set()
        """Tensors that the target is known to do without, since its port left them out."""
        self.trained_order: list[str] = []
        """The source's weights in the order of its optimizer's slots, where a port knows that."""
        self.transforms = by_weight(options.transforms or {}, target)
        """The caller's transforms, by the name of each weight."""
        self.transformed: set[str] = set()
        self.implied: set[str] = set()
        """Variables that their layer sets by itself, as it loads the others."""
        self.hyperparameters: dict[str, dict[str, float]] = {}
        """The values to assign, by the name of an optimizer or of its group."""
        self.warnings: list[str] = []
        self.hints: list[str] = []
        """Causes to name, should it come to a refusal."""
        self._objections: list[str] = []
        self.resizable = resizable(target, options.resize)

    def load(self, name: str, value: Value, dtype: DType | None = None, remark: str = "") -> bool:
        """Plans to load a variable, or records why it can't be. Returns whether it will load.

        `dtype` is that of a computed value.
        """
        if not value:
            self.miss(name)
            return False
        tensors, wanted = self.source.contents.tensors, self.target.contents.tensors[name]
        dtype = dtype or tensors[value.sources[0]].dtype
        if name not in self.transformed and any(map(self._has_tflite_axes, value.sources)):
            value = value.refused("it has TFLite's order of axes: give a transform")
        weight = self.target.contents.note(name).variable or name
        if weight in self.resizable and is_resizing(value.shape, wanted.shape):
            return self._load_resized(name, value, dtype, weight)
        if problem := value.problem or self._misfit(name, dtype, value.shape):
            self.mismatch(name, value.sources, problem)
            return False
        shape = value.shape if name in self.target.flexible else wanted.shape
        self.recipes[name] = value
        stored = tensors[value.sources[0]]
        is_as_stored = value.source and (stored.dtype, stored.shape) == (wanted.dtype, shape)
        planned = stored if is_as_stored else Planned(value, tensors, wanted.dtype, shape)
        self.put(name, planned, value.sources, remark)
        return True

    def _has_tflite_axes(self, tensor: str) -> bool:
        """Whether the tensor is in TFLite's order of axes, which varies with the op using it."""
        source = self.source.contents
        long_axes = sum(size > 1 for size in source.tensors[tensor].shape)
        return source.layout_of(tensor) == "tflite" and long_axes > 1

    def _load_resized(self, name: str, value: Value, dtype: DType, weight: str) -> bool:
        live, layer = self.target.contents, self.target.layer_of.get(weight)
        wanted = live.tensors[name]
        problem = value.problem or self._misfit(name, dtype, wanted.shape)
        if layer is not None and any(word in (layer.kind or "") for word in _IN_BLOCKS):
            problem = problem or "it is several matrices side by side, so it can't be resized"
        if problem:
            self.mismatch(name, value.sources, problem)
            return False
        self.recipes[name] = value
        loaded = Planned(value, self.source.contents.tensors, wanted.dtype, value.shape)
        kept = live.tensors[weight] if live.note(name).role == "average" else wanted
        self.put(name, Resized(loaded, kept), value.sources, f"resized from {value.shape}")
        return True

    def put(self, name: str, tensor: Tensor, sources: Sequence[str] = (), remark: str = "") -> None:
        self.values[name] = tensor
        self.used.update(sources)
        origin = self._origin(name, sources, " from ") + (remark and f", {remark}")
        self.record("loaded", name, tensor.describe() + origin)

    def put_number(self, name: str, number: float) -> None:
        wanted = self.target.contents.tensors[name]
        if name in self.target.flexible:  # a plain Python number
            return self.put(name, trees.pack(round(number), name))
        self.put(name, InMemory(wanted.dtype, np.full(wanted.shape, number, wanted.dtype.numpy)))

    def mismatch(self, name: str, sources: Sequence[str], problem: str) -> None:
        self.used.update(sources)
        self.record("mismatched", name, problem + self._origin(name, sources, ", in "))

    def miss(self, name: str) -> None:
        self.record("missing", name, self.target.contents.tensors[name].describe())

    def reset(self, name: str, why: str = "") -> None:
        self.record("reset", name, why)

    def object(self, cause: str, way_out: str, lenient_outcome: str) -> None:
        """Records a problem that a strict restore refuses, and a lenient one warns of."""
        if self.strict:
            self._objections.append(f"{cause}. {way_out}")
        else:
            self.warnings.append(f"{cause}. {lenient_outcome}")
            self.hints.append(f"{cause}. {way_out}")

    def drop(self, tensor: str, beside: str) -> None:
        stored = self.source.stored_name(tensor)
        self.report._dropped.add(stored)
        self.report._details["unused", stored] = f"goes nowhere, though {beside} is loaded"

    def settle(self) -> Report:
        """Raise unless the plan holds and all its data is whole."""
        report, live = self.report, self.target.contents
        weights = set(live.named("weight"))
        self._list_unused()
        for name in report.missing[:_MOST_HINTED]:
            if name in weights and (likely := self._likely(name)):
                report._details["missing", name] += f"; likely match: {some(likely)}"
        if self._objections:
            raise self.refusal("\n".join(self._objections))
        if not any(name in self.values for name in weights or live.tensors):
            found = "fits" if report.mismatched else "matches"
            raise self.refusal(f"Nothing in it {found}. Pass rename=, or check the source.")
        if self.strict and (report.missing or report.mismatched):
            raise self.refusal(self._ways_out())
        tensors = self.source.contents.tensors
        needed = {name: tensors[name] for value in self.recipes.values() for name in value.sources}
        for tensor in needed.values():
            tensor.announce()
        threads.each(lambda _, tensor: tensor.check(), needed, self.source.contents.is_local)
        for message in dict.fromkeys(self.warnings):
            warn(message)
        for tensor in self.values.values():
            tensor.announce()
        return report

    def _list_unused(self) -> None:
        source, details = self.source.contents, self.report._details
        has_slots = bool(self.target.optimizers or self.target.contents.named("slot"))
        is_frozen = self.source.stored.format == "frozen graph"
        for name in source.named("weight", "slot", "average"):
            if name not in self.used:
                stored = self.source.stored_name(name)
                is_setting = is_frozen and _is_op_setting(source.tensors[name])
                if is_setting and stored not in self.report._dropped:
                    continue
                detail = source.tensors[name].describe()
                detail += f", renamed to {name!r}" if stored != name else ""
                self.record("unused", stored, f"{detail} {details.get(('unused', stored), '')}")
                if source.note(name).role == "slot" and not has_slots:
                    self.report._unasked.add(stored)

    def _origin(self, name: str, sources: Sequence[str], preposition: str) -> str:
        stored = [self.source.stored_name(source) for source in sources]
        return "" if stored in ([], [name]) else preposition + some(stored)

    def record(self, status: str, name: str, detail: str) -> None:
        getattr(self.report, status).append(name)
        self.report._details[status, name] = detail

    def _misfit(self, name: str, dtype: DType, shape: Shape) -> str | None:
        """Why a value of this dtype and shape does not fit the variable. None if it fits."""
        wanted = self.target.contents.tensors[name]
        problem = f"expected {wanted.describe()}, found {dtype.name} {shape}"
        if dtype.numpy != wanted.dtype.numpy and (dtype.name, wanted.dtype.name) not in _WIDENINGS:
            return problem
        if shape == wanted.shape or name in self.target.flexible:
            return None
        if math.prod(shape) != math.prod(wanted.shape):
            return problem
        layer = self.target.layer_of.get(self.target.contents.note(name).variable or name)
        has_layout = layer is not None and layer.kind is not None
        found, expected = squeezed(shape), squeezed(wanted.shape)
        is_permuted = found != expected and sorted(found) == sorted(expected)
        if (found == expected and has_layout) or (
            self.options.reshape and not (is_permuted and has_layout)
        ):
            return None
        if is_permuted and has_layout:
            return f"{problem} (transposed? Say whose layout it has with layout=)"
        return f"{problem} ({'transposed?' if is_permuted else 'as many values: reshaped?'})"

    def _likely(self, name: str) -> list[str]:
        """Up to two unused tensors that resemble a missing variable in name and shape."""
        shape, leaf = sorted(self.target.contents.tensors[name].shape), name[-4:]
        stored, scores = self.source.stored, {}
        spare = [n for n in self.report.unused if stored.note(n).role == "weight"]
        spare.sort(key=lambda n: (sorted(stored.tensors[n].shape) != shape, leaf not in n))
        for other in spare[:_MOST_CANDIDATES]:
            likeness = SequenceMatcher(None, name, stored.note(other).label or other).ratio()
            scores[other] = likeness + (sorted(stored.tensors[other].shape) == shape)
        best = sorted(scores, key=lambda other: -scores[other])[:2]
        return [other for other in best if scores[other] >= max(0.8, scores[best[0]] - 0.1)]

    def _ways_out(self) -> str:
        live, report = self.target.contents, self.report
        ways = ["rename= if names differ"] * any(
            live.note(n).role == "weight" for n in report.missing
        )
        if any(live.note(name).role != "weight" for name in (*report.missing, *report.mismatched)):
            ways.append("reset_optimizer=True to start the optimizer afresh")
        return f"Pass {', or '.join([*ways, 'strict=False to load what fits'])}."

    def refusal(self, way_out: str) -> RestoreError:
        table = replace(self.report, loaded=[], reset=[])
        heading = f"{self.source.origin} does not fit the target, so nothing was assigned: {table}"
        error = RestoreError("\n".join([heading, *dict.fromkeys(self.hints), way_out]))
        error.report = self.report
        return error


def _is_op_setting(constant: Tensor) -> bool:
    """Whether a graph's constant is the like of an epsilon, a shape or a padding."""
    is_index = constant.dtype.name in ("int32", "int64")
    return not constant.shape or (is_index and math.prod(constant.shape) <= 2 * limits.RANK)

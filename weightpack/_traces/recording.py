"""Makes a trace from the inputs and outputs that hooks on a framework's layers report."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from weightpack._core.arrays import as_tensor
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING, Array
from weightpack._core.errors import UnsupportedError
from weightpack._core.tensor import Tensor
from weightpack._traces.trace import INDEX, LayerCall, Trace

_BIAS = re.compile(r"(bias|beta)[^./]*$")
_RESOLUTIONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


class Facts(NamedTuple):
    """What only its framework knows about a layer."""

    name: str
    path: str
    epsilon: Any = None
    is_attention: bool = False
    is_opaque: bool = False
    """Whether the layers that it calls go unrecorded, as an RNN's cell does."""


@dataclass
class _Running:
    facts: Facts | None
    has_inner: bool = False
    activation: tuple[str, list[Array], Any] | None = None


class TraceWriter:
    """Collects the steps of a trace, and copies of their values."""

    def __init__(self, model: Contents) -> None:
        self._model, self.trace = model, Trace(model.layout or "tf")
        self._tensors: dict[str, Tensor] = {}
        self._squares: dict[str, float] = {}

    def described(self, facts: Facts, weights: Mapping[str, str]) -> LayerCall:
        """`weights` has, for each tensor, a name that shows whether it is a bias."""
        shapes = {name: list(self._model.tensors[name].shape) for name in weights}
        # Frameworks differ in how many biases a layer has, and in their shapes.
        unbiased = [name for name, word in weights.items() if not _BIAS.search(word)]
        matrices = (shapes[name] for name in unbiased if sum(n > 1 for n in shapes[name]) > 1)
        return LayerCall(
            facts.name,
            facts.path,
            shapes,
            size=sum(map(math.prod, matrices)),
            magnitude=math.sqrt(sum(map(self._sum_of_squares, unbiased))),
            epsilon=facts.epsilon if isinstance(facts.epsilon, float) else None,
        )

    def add(self, step: LayerCall, inputs: Any, outputs: Any) -> None:
        prefix = f"step_{len(self.trace.steps):04}"
        step.inputs = self.keep(f"{prefix}/input", inputs)
        step.outputs = self.keep(f"{prefix}/output", outputs)
        self.trace.steps.append(step)

    def keep(self, prefix: str, values: Any) -> list[str]:
        """Stores the tensors in `values`, and gives their names."""
        arrays = enumerate(self._copies(values))
        named = {f"{prefix}_{n}": as_tensor(array, "A value") for n, array in arrays}
        self._tensors.update(named)
        return list(named)

    def contents(self) -> Contents:
        index = as_tensor(self.trace.index(), "The trace")
        return Contents({INDEX: index, **self._tensors}, origin="the trace")

    def _sum_of_squares(self, name: str) -> float:
        if name not in self._squares:
            values = self._model.tensors[name].read().astype(float).ravel()
            self._squares[name] = float(values @ values)
        return self._squares[name]

    def _copies(self, value: Any) -> Iterator[Array]:
        """Copies of the dense numeric tensors in a value, which a later layer may overwrite."""
        if is_dataclass(value) and not isinstance(value, Mapping | type):
            value = [getattr(value, each.name) for each in fields(value)]
        if isinstance(value, Mapping | list | tuple):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from self._copies(each)
        elif hasattr(value, "shape"):
            with suppress(UnsupportedError):
                tensor = as_tensor(value, "A value")
                resolution = _RESOLUTIONS.get(tensor.dtype.name, 0.0)
                self.trace.resolution = max(self.trace.resolution, resolution)
                if tensor.dtype is not STRING:
                    is_narrow = resolution or tensor.dtype.from_ml_dtypes
                    yield np.array(tensor.read(), np.float32 if is_narrow else None, order="C")


class Recorder(TraceWriter):
    """A `Watcher` that makes a trace.

    `lineages` has, for each weight, the layers from the root down to its own.
    """

    def __init__(
        self,
        model: Contents,
        lineages: Mapping[str, Sequence[Any]],
        facts_of: Callable[[Any], Facts],
    ) -> None:
        super().__init__(model)
        self._facts_of = facts_of
        self._calls: list[_Running] = []
        self._own: dict[int, list[str]] = {}
        self._inside: dict[int, list[str]] = {}
        for name, lineage in lineages.items():
            if model.tensors[name].dtype.is_float and lineage:
                self._own.setdefault(id(lineage[-1]), []).append(name)
                for layer in lineage:
                    self._inside.setdefault(id(layer), []).append(name)

    def __call__(self, layer: Any, arguments: Any) -> Callable[[Any], None]:
        outer = [call for call in self._calls if call.facts]
        is_root = not self._calls
        is_hidden = any(call.facts and call.facts.is_opaque for call in outer)
        call = _Running(
            self._facts_of(layer) if id(layer) in self._inside and not is_hidden else None
        )
        self._calls.append(call)
        if is_root:
            self.trace.example = self.keep("example", arguments)
        given = next(self._copies(arguments), None) if call.facts else None
        for each in outer if call.facts else ():
            each.has_inner = True

        def finish(outputs: Any) -> None:
            while self._calls.pop() is not call:  # the model may have caught an inner error
                pass
            if call.facts and (step := self._step(layer, call, call.facts, is_root)):
                step.is_in_attention = any(c.facts and c.facts.is_attention for c in outer)
                made = outputs
                if call.activation and call.activation[2] is outputs:
                    step.activation, made = call.activation[0], [call.activation[1], outputs]
                self.add(step, given, made)
            if is_root:
                self.trace.outputs = self.keep("output", outputs)

        return finish

    def activated(self, name: str, before: Any, after: Any) -> None:
        """The layer that is running has applied its own activation."""
        self._calls[-1].activation = name, list(self._copies(before)), after

    def _step(self, layer: Any, call: _Running, facts: Facts, is_root: bool) -> LayerCall | None:
        is_whole = facts.is_attention or not call.has_inner
        names = (self._inside if is_whole else self._own).get(id(layer))
        if not names or (is_root and not is_whole):
            return None
        step = self.described(facts, {name: name for name in names})
        if facts.is_attention:
            return replace(step, build="attention")
        return step if is_whole else replace(step, build="enclosing")

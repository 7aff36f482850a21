"""A trace, and how it is kept in tensors alone, since not every container has metadata."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

import numpy as np

from weightpack._core import plain_json
from weightpack._core.contents import Contents
from weightpack._core.errors import NewerFormatError, UsageError
from weightpack._core.tensor import Tensor

INDEX = "weightpack_trace"
"""The name of the tensor that holds the rest of a `Trace`, as JSON."""
_VERSION = 1

Build = Literal["plain", "attention", "enclosing"]
"""An enclosing layer has weights of its own, and also calls layers that have weights."""


@dataclass(eq=False)
class LayerCall:
    """One call of a layer that has weights. Inputs and outputs are names of tensors."""

    name: str
    """The layer's name in its framework."""
    path: str
    weights: dict[str, list[int]]
    """The weights' shapes, by the names that a restore gives them."""
    size: int
    """How many numbers its matrices and kernels hold, which no layout changes."""
    magnitude: float
    """The norm of its weights, biases aside, which no layout changes either."""
    build: Build = "plain"
    is_in_attention: bool = False
    epsilon: float | None = None
    activation: str | None = None
    """The activation that is fused into the layer, if any. The first output is from before it."""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


@dataclass
class Trace:
    layout: str
    resolution: float = 0.0
    """The precision of the coarsest floating-point type that the model computed in."""
    example: list[str] = field(default_factory=list)
    steps: list[LayerCall] = field(default_factory=list)
    """In the order in which they ended."""
    outputs: list[str] = field(default_factory=list)

    def index(self) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
        text = json.dumps({"version": _VERSION, **asdict(self)})
        return np.frombuffer(text.encode(), np.uint8).copy()


def read(contents: Contents) -> Trace:
    if INDEX not in contents.tensors:
        raise UsageError(
            f"{contents.origin}: expected a trace, found no tensor {INDEX!r}. Make one with "
            "weightpack.trace, or with a framework's, such as weightpack.torch.trace."
        )
    text = contents.tensors[INDEX].read().tobytes()
    plain_json.check_size(text, contents.origin)
    try:
        fields = json.loads(text)
        trace = _parsed(fields, contents.tensors) if fields.pop("version") <= _VERSION else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{contents.origin}: the trace is incomplete or was edited ({error!r:.200}). "
            "Save it again as `trace` gives it."
        ) from None
    if trace is None:
        raise NewerFormatError(f"{contents.origin}: this trace needs a later weightpack. Upgrade.")
    return trace


def _parsed(fields: dict[str, object], tensors: dict[str, Tensor]) -> Trace:
    trace = Trace(**fields)  # type: ignore[arg-type]
    trace.resolution = float(trace.resolution)
    trace.steps = [LayerCall(**each) for each in trace.steps]  # type: ignore[arg-type]
    for step in trace.steps:
        step.name, step.path, step.size = str(step.name), str(step.path), int(step.size)
        step.magnitude, step.epsilon = float(step.magnitude), float(step.epsilon or 0) or None
        step.weights = {name: list(map(int, shape)) for name, shape in step.weights.items()}
    inner = (name for step in trace.steps for name in (*step.inputs, *step.outputs))
    for name in (*trace.example, *trace.outputs, *inner):
        if tensors[name].dtype.numpy.kind not in "biufc":
            raise TypeError(f"{name} is of dtype {tensors[name].dtype.name}")
    return trace

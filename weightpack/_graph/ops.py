"""A graph as one list of ops, whether it was a GraphDef or a Keras configuration.

An op of TensorFlow's keeps its type, its inputs and its attributes. Text is `str`, a dtype is its
name, and a shape is a tuple with None for a free size. These further types are ours. Their inputs
have roles, and one in brackets may be absent. Sizes and strides are tuples over the spatial axes,
and a `padding` is "valid", "same", or a (before, after) pair for each of those axes.

Placeholder()                      dtype, shape (None if even the rank is unknown)
Const()                            value
Weight()                           tensor (its name in the source), shape, dtype, [trainable]
Unsupported(...)                   what (for a message). It can't run, but keeps the graph connected
Cond(predicate, if_true, if_false)
While(*initial, condition, *next)  parameters: the `Parameter` ops on which the last two depend
Dense(x, kernel, [bias])           transpose_b. It contracts the last axis of x
EinsumDense(x, kernel, [bias])     equation. The bias broadcasts as it is
Embedding(ids, embeddings)         [partitions, partition_strategy], [mask_zero]
Convolution(x, kernel, [bias])     strides, dilation, padding, channels_first, depthwise
TransposedConvolution(x, kernel, [bias], [output_shape])
                                   strides, dilation, padding, channels_first, [output_padding]
Pool(x)                            reduction ("max" or "average"), size, strides, padding,
                                   channels_first
BatchNorm(x, [gamma], [beta], moving_mean, moving_variance)
                                   axis, epsilon, [momentum]
LayerNorm(x, [gamma], [beta])      axes, epsilon, [rms], [rms_scaling], [parameter_shape]: gamma and
                                   beta broadcast as they are, or in this shape
GroupNorm(x, [gamma], [beta])      groups, axis, epsilon
PRelu(x, alpha)                    alpha broadcasts as it is
Activation(x)                      function (a key of `ACTIVATIONS`), [slope] for "leaky_relu"
Softmax(x), LogSoftmax(x)          [axis], which is -1 if absent
Dropout(x)                         rate (None if unknown), [noise_shape]. It is off when we run
ReshapeEach(x)                     shape of each example, in which one size may be -1
Attention(query, key, value, [mask])
                                   scale, [is_causal], [dropout]. Each is (batch, time, heads, n),
                                   and the mask is (batch, queries, keys). Gives context and scores
Recurrent(x, *parts, [mask], [lengths], [initial_h], [initial_c])
                                   cell ("lstm", "gru" or "rnn"), units, activation, and where they
                                   apply recurrent_activation, forget_bias, reset_after, cell_clip,
                                   go_backwards, zero_output_for_mask, dropout, recurrent_dropout.
                                   x is (batch, time, inputs).
                                   The parts have their words in `_model/kinds/recurrent.py`. Gives
                                   the outputs in the order of the steps, the last h and the last c
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from weightpack._core.errors import WeightpackError, damaged


@dataclass(eq=False, slots=True, repr=False)
class Op:
    type: str
    name: str
    inputs: list[Edge] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    roles: tuple[str, ...] = ()
    """For an op of ours, what each input is."""
    layer: str = ""
    """The path of the Keras layer that it is a part of, such as `encoder/dense_1`."""

    def __getitem__(self, index: int) -> Edge:
        return Edge(self, index)

    def __repr__(self) -> str:
        return f"<{self.type} {self.name!r}>"

    @property
    def named(self) -> dict[str, Edge]:
        """The inputs by their roles."""
        return dict(zip(self.roles, self.inputs, strict=False))

    def changed(self, inputs: Mapping[str, Edge] = {}, **attributes: Any) -> Op:
        """A copy of an op of ours, with these inputs and attributes added or replaced."""
        made = compound(
            self.type, self.name, self.named | dict(inputs), **self.attributes | attributes
        )
        made.layer = self.layer
        return made


class Edge(NamedTuple):
    """One output of an op."""

    op: Op
    port: int = 0

    @property
    def name(self) -> str:
        return f"{self.op.name}:{self.port}"


@dataclass
class Graph:
    origin: str
    """Where it came from, for messages."""
    ops: dict[str, Op]
    """By name. They form no cycle."""
    inputs: dict[str, Edge] = field(default_factory=dict)
    outputs: dict[str, Edge] = field(default_factory=dict)
    """The model's own, in order, where the file says which they are."""
    aliases: dict[str, Edge] = field(default_factory=dict)
    """Further names of tensors, such as those of Keras's layers."""
    why_no_outputs: WeightpackError | None = None
    """What a run that names no outputs raises, where a guess would be wrong."""
    ends: list[Edge] | None = None
    """What `forward.ends_of` has found."""
    has_objects: bool = False
    """Whether it is a TF2 SavedModel's, whose objects have further functions."""


def compound(type: str, name: str, inputs: Mapping[str, Edge | None], **attributes: Any) -> Op:
    """An op of ours. An input that is None is left out."""
    present = {role: edge for role, edge in inputs.items() if edge is not None}
    return Op(type, name, list(present.values()), attributes, tuple(present))


def constant(value: Any, name: str = "constant") -> Edge:
    return Op("Const", name, [], {"value": np.asarray(value)})[0]


def value_of(edge: Edge) -> Any:
    """A constant's array. None for anything else."""
    return edge.op.attributes["value"] if edge.op.type == "Const" else None


def number_of(edge: Edge) -> Any:
    """A constant's only element. None for anything else."""
    value = value_of(edge)
    return value.item() if value is not None and value.size == 1 else None


def in_order(last: Iterable[Op], inputs_of: Callable[[Op], Iterable[Op]] | None = None) -> list[Op]:
    """These ops and all that they depend on, each after its inputs."""
    inputs_of = inputs_of or (lambda op: (edge.op for edge in op.inputs))
    is_done: dict[Op, bool] = {}
    order = []
    stack: list[tuple[Op | None, Iterator[Op]]] = [(None, iter(last))]
    while stack:
        op, waiting = stack[-1]
        for needed in waiting:
            if needed not in is_done:
                is_done[needed] = False
                stack.append((needed, iter(inputs_of(needed))))
                break
            if not is_done[needed]:
                raise damaged("The graph", f"its op {needed.name!r} depends on itself")
        else:
            stack.pop()
            if op is not None:
                is_done[op] = True
                order.append(op)
    return order


def consumers_of(ops: Iterable[Op]) -> dict[Op, list[Op]]:
    found: dict[Op, list[Op]] = {}
    for op in ops:
        for source in dict.fromkeys(edge.op for edge in op.inputs):
            found.setdefault(source, []).append(op)
    return found


Replacement = Op | Edge | Sequence[Edge] | None
"""What takes an op's place: another op, its only output, each of its outputs, or nothing."""


def rewritten(
    outputs: Sequence[Edge],
    rule: Callable[[Op], Replacement],
    source_of: Callable[[Edge], Edge] = lambda edge: edge,
) -> Callable[[Edge], Edge | None]:
    """Copies the ops that `outputs` need, and lets `rule` replace each copy.

    The rule sees an op whose inputs are rewritten already. `source_of` can lead an edge elsewhere
    first. The result gives the new edge for an old one, or None if that was not needed.
    """
    sources: dict[Op, list[Edge]] = {}
    made: dict[Op, Op | Sequence[Edge]] = {}

    def inputs_of(op: Op) -> list[Op]:
        sources[op] = list(map(source_of, op.inputs))
        return [edge.op for edge in sources[op]]

    def new(edge: Edge) -> Edge:
        found = made[edge.op]
        if not isinstance(found, Op) and edge.port >= len(found):
            return Op(
                "Unsupported", edge.name, [], {"what": f"{edge.op.type}'s output {edge.port}"}
            )[0]
        return found[edge.port]

    for op in in_order((source_of(edge).op for edge in outputs), inputs_of):
        inputs = list(map(new, sources[op]))
        copy = Op(op.type, op.name, inputs, op.attributes, op.roles, op.layer) if inputs else op
        replacement = rule(copy)
        made[op] = [replacement] if isinstance(replacement, Edge) else replacement or copy
    return lambda edge: new(found) if (found := source_of(edge)).op in made else None

"""Finds the first fault in two aligned traces, and says what is likely to have caused it."""

import math
from itertools import product, takewhile
from typing import NamedTuple

from weightpack._core.errors import some
from weightpack._traces.alignment import (
    Alignment,
    Pair,
    Side,
    are_alike,
    differ_in_epsilon,
    have_same_weights,
)
from weightpack._traces.trace import LayerCall
from weightpack._traces.values import Recorded

_CANCELLING_RATIO = 1000
"""If a later layer shrinks an error by this factor, the models only divide their work differently.

One model may add a bias in a layer, and the other leave it to the norm that follows.
"""


class Fault(NamedTuple):
    """The step to blame, if there is one, and the likely cause in words."""

    step: LayerCall | None
    cause: str


class Diagnosis:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._ruler = alignment, alignment.ruler
        self._a, self._b, self._pairs = alignment.a, alignment.b, alignment.pairs
        self.output_error = self._largest_error(self._a.trace.outputs, self._b.trace.outputs)
        self._limit = alignment.output_limit()
        self.outputs_agree = self.output_error <= self._limit
        self.differing = [
            pair
            for index, pair in enumerate(self._pairs)
            if pair.a and not pair.agrees and not self._is_cancelled_later(index)
        ]

    def fault(self) -> Fault | None:
        if not self.differing and self.outputs_agree:
            return None
        pair = self.differing[0] if self.differing else None
        has_same_input = pair is not None and pair.input_error <= pair.limit
        if not has_same_input and self._examples_differ():
            return Fault(
                None,
                "The traces are of different examples, so they say nothing about the models. "
                "Trace both on the same values, each in its own order of axes.",
            )
        if pair is None or pair.a is None:
            return self._in_earlier_layers(self._pairs, "the outputs") or self._in_outputs()
        earlier = self._pairs[: self._pairs.index(pair)]
        if cause := self._nan(pair.a, pair.b) or self._swap(pair, pair.a):
            return Fault(pair.b, cause)
        if has_same_input:
            return Fault(pair.b, self._in_layer(pair.a, pair.b))
        if cause := self._reordered(pair, pair.a):
            return Fault(pair.b, cause)
        return self._in_earlier_layers(earlier, repr(pair.b.path)) or Fault(
            pair.b, f"Its input already differs, so the cause is {self._between_layers(earlier)}"
        )

    def _largest_error(self, of_a: list[str], of_b: list[str]) -> float:
        """The largest error when each value is paired with its closest in the other trace."""
        few, many = sorted((self._a.values(of_a), self._b.values(of_b)), key=len)
        if (many and not few) or any(value.has_nan for value in (*few, *many)):
            return math.inf
        worst = 0.0
        for value in few:
            error, index = min((self._ruler.error(value, v), n) for n, v in enumerate(many))
            worst = max(worst, error)
            del many[index]
        return worst

    def _examples_differ(self) -> bool:
        of_a, of_b = self._a.trace.example, self._b.trace.example
        if not of_a or any(v.has_nan for v in (*self._a.values(of_a), *self._b.values(of_b))):
            return False
        # The examples may differ by a scaling that only one model does itself. Then some layer
        # still gets the same nonzero input in both.
        share_a_layer_input = len(of_a) == len(of_b) == 1 and any(
            pair.agrees and value.is_float and value.scale
            for pair in self._pairs
            for value in self._b.values(pair.b.inputs)
        )
        return not share_a_layer_input and self._largest_error(of_a, of_b) > self._alignment.rtol

    def _is_cancelled_later(self, index: int) -> bool:
        """Whether a later layer undoes this difference, as when a bias is folded into a norm."""
        pair = self._pairs[index]
        assert pair.a is not None
        made, later = self._b.values(pair.b.outputs), self._pairs[index + 1 :]
        if not any(x.size == y.size for x, y in product(self._a.values(pair.a.outputs), made)):
            return next((each.agrees for each in later if each.a), self.outputs_agree)
        return any(
            self._ruler.may_agree(x, y, 0) and not self._ruler.error(x, y)
            for each in later
            if each.agrees
            and max(each.limit, _CANCELLING_RATIO * each.output_error) < pair.output_error
            for x, y in product(made, self._b.values(each.b.inputs))
        )

    def _nan(self, a: LayerCall, b: LayerCall) -> str | None:
        for what, of_a, of_b in (("input", a.inputs, b.inputs), ("output", a.outputs, b.outputs)):
            if sides := _with_nan(self._a.values(of_a), self._b.values(of_b)):
                return f"Its {what} has NaN in {sides}. Check the weights and the example."
        return None

    def _swap(self, pair: Pair, partner: LayerCall) -> str | None:
        """The cause, if the layer has one original's input and another original's weights."""
        agreeing = {each.a for each in self._pairs if each.agrees}
        alike = [s for s in self._a.steps if are_alike(s, pair.b) and s not in agreeing]
        owners = [step for step in alike if have_same_weights(step, pair.b)]
        places = [s for s in alike if self._alignment.have_same_input(s, pair.b, pair.limit)]
        if not owners or not places or any(step in places for step in owners):
            return None
        place = partner if partner in places else places[0]
        return (
            f"It runs where {place.path!r} does, but has the weights of {owners[0].path!r}. "
            "The two are probably swapped: check `rename=`, and the order in which they are called."
        )

    def _in_layer(self, a: LayerCall, b: LayerCall) -> str:
        start = "It takes the same input and gives another output, so the cause is the layer itself"
        if differ_in_epsilon(a, b):
            return f"{start}: its epsilon is {b.epsilon:g}, and that of {a.path!r} {a.epsilon:g}."
        for x, y in product(self._a.values(a.outputs[:1]), self._b.values(b.outputs[:1])):
            if x.size != y.size:
                return f"{start}: it gives {y.shape} for {x.shape}. Check its padding and strides."
        if not have_same_weights(a, b):
            return f"{start}: its weights are not those of {a.path!r}."
        if b.build == "plain" and any(len(shape) > 2 for shape in b.weights.values()):
            return (
                f"{start}: check its padding, its dilation, its bias and the order of its kernel's "
                'axes. With a stride, "same" in Keras pads more at the end than at the start.'
            )
        return f"{start}: check its settings, its bias, and whether its weights are transposed."

    def _reordered(self, pair: Pair, partner: LayerCall) -> str | None:
        for x, y in product(self._a.values(partner.inputs), self._b.values(pair.b.inputs)):
            start = "It takes the same values in another order"
            if self._alignment.is_b_the_port:
                sizes, port, sides = (x, y), pair.b, (self._a, self._b)
            else:
                sizes, port, sides = (y, x), partner, (self._b, self._a)
            if self._ruler.sorted_error(x, y) > pair.limit:
                continue
            if self._ruler.error_within_borders(x, y) <= pair.limit:
                return "It takes the same values, but with their padding on other sides."
            if split := self._ruler.flattening(*sizes, pair.limit):
                transforms = _transforms_for(port, *split, *sides)
                return (
                    f"{start}: one model flattens with the channels first, and the other with "
                    f"them last. Restore with:\n  transforms={{{transforms}}}"
                )
            if self._ruler.sorted_error(x, y) <= self._alignment.rtol:
                return f"{start}. Check each reshape, transpose and concatenation before it."
        return None

    def _in_earlier_layers(self, earlier: list[Pair], place: str) -> Fault | None:
        """Blames unpaired or swapped layers just before `place`, where the difference shows."""
        if alone := list(takewhile(lambda pair: pair.a is None, reversed(earlier)))[::-1]:
            return Fault(
                alone[0].b,
                f"The difference shows at {place}, after {some([p.b.path for p in alone])}, which "
                "the other model lacks or splits in another way. Check the weights, padding and "
                "settings there, and what follows.",
            )
        order = {step: index for index, step in enumerate(self._a.steps)}
        parallel = [
            (pair.b, pair.a)
            for pair in takewhile(lambda p: self._is_parallel(p, earlier[-1]), reversed(earlier))
            if pair.a
        ][::-1]
        for index, (step, partner) in enumerate(parallel):
            for other, its_partner in parallel[index + 1 :]:
                if order[its_partner] < order[partner]:
                    return Fault(
                        step,
                        f"The difference shows at {place}. {step.path!r} gives what "
                        f"{partner.path!r} does, and {other.path!r} what {its_partner.path!r} "
                        "does, so the two may be swapped. If not, check how they are combined.",
                    )
        return None

    def _is_parallel(self, pair: Pair, other: Pair) -> bool:
        """Whether the layers are of one size and take one input, as a query and a key do."""
        return are_alike(pair.b, other.b) and bool(
            other.a and self._alignment.have_same_input(other.a, pair.b, other.limit)
        )

    def _between_layers(self, earlier: list[Pair], after: str = "it") -> str:
        before = repr(earlier[-1].b.path) if earlier else "the model's input"
        text = f"between {before} and {after}: an activation, pooling, padding, scaling or a sum."
        for step in (earlier[-1].a, earlier[-1].b) if earlier else ():
            if step and step.activation:
                text += f" The activation of {step.path!r} is {step.activation}."
        paired = {pair.a for pair in earlier}
        start = max((n for n, step in enumerate(self._a.steps) if step in paired), default=-1)
        if lacking := list(
            takewhile(self._alignment.unpaired.__contains__, self._a.steps[start + 1 :])
        ):
            text += f" Only the first model has {some([step.path for step in lacking])} there."
        return text

    def _in_outputs(self) -> Fault:
        of_a, of_b = self._a.values(self._a.trace.outputs), self._b.values(self._b.trace.outputs)
        if sides := _with_nan(of_a, of_b):
            return Fault(None, f"The outputs have NaN in {sides}.")
        start = "The layers agree and the outputs do not"
        if len(of_a) == len(of_b) == 1 and self._ruler.sorted_error(*of_a, *of_b) <= self._limit:
            return Fault(None, f"{start}: they are the same values in another order.")
        last = self._pairs[-1].b if self._pairs else None
        is_fused = last is not None and any(
            last.activation and not self._ruler.error(x, y)
            for x, y in product(self._b.values(last.outputs[1:]), of_b)
        )
        cause = self._between_layers(self._pairs, "the outputs")
        return Fault(last if is_fused else None, f"{start}, so the cause is {cause}")


def _with_nan(of_a: list[Recorded], of_b: list[Recorded]) -> str | None:
    first, second = (any(value.has_nan for value in values) for values in (of_a, of_b))
    if first and second:
        return "both traces"
    return "the first trace" if first else "the second trace" if second else None


def _transforms_for(port: LayerCall, p: int, q: int, source: Side, target: Side) -> str:
    """The `transforms` for a layer whose input was flattened from (p, q), not (q, p)."""
    if not port.size:  # a norm, with a number for each input
        names = [name for name, shape in port.weights.items() if shape == [p * q]]
        if names and all(shape == [p * q] for shape in port.weights.values()) and port.epsilon:
            return ", ".join(f"{name!r}: lambda w: w.reshape({p}, {q}).T.ravel()" for name in names)
    kernel = max(port.weights, key=lambda name: math.prod(port.weights[name]))
    inputs_first = "w.T" if source.trace.layout == "torch" else "w"
    turned = f"{inputs_first}.reshape({p}, {q}, -1).transpose(1, 0, 2).reshape({p * q}, -1)"
    return f"{kernel!r}: lambda w: {turned}{'.T' if target.trace.layout == 'torch' else ''}"

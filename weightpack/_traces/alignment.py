"""Pairs the steps of two traces, and measures each pair.

Steps that give the same values are paired first, whatever their order. Any other step is of a
layer that only one model has, or comes at or after a fault. Those pair by shapes, inputs and order.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

from weightpack._core.contents import Contents
from weightpack._dialects.paths import split_path
from weightpack._traces import trace
from weightpack._traces.trace import LayerCall
from weightpack._traces.values import Recorded, Ruler

_GAIN = 20
"""By how much one layer may magnify the rounding errors that reach it."""
_MOST_DRIFT = 300
"""The most that rounding errors may add up to in a deep model, as a multiple of `rtol`."""


class Side:
    def __init__(self, contents: Contents) -> None:
        self.trace = trace.read(contents)
        self.steps = self.trace.steps
        self._values = {name: Recorded(tensor) for name, tensor in contents.tensors.items()}

    def values(self, names: Iterable[str]) -> list[Recorded]:
        return [self._values[name] for name in names]

    @property
    def has_attention(self) -> bool:
        return any(step.build == "attention" for step in self.trace.steps)

    def choose_attention_steps(self, as_whole: bool) -> None:
        """Treats each attention layer as one step, or else as its projections.

        Keras's attention shows its projections, and PyTorch's does not.
        """
        steps = self.trace.steps
        if as_whole:
            self.steps = [step for step in steps if not step.is_in_attention]
        elif any(step.is_in_attention for step in steps):
            self.steps = [step for step in steps if step.build != "attention"]

    def owners(self, names: Iterable[str]) -> list[str | None]:
        """The path of the traced layer that each name of a layer or a weight belongs to."""
        paths = {
            spelling.replace(".", "/"): step.path
            for step in self.steps
            for weight in step.weights
            for spelling in (split_path(weight, is_cell=True)[0], weight, step.path)
        }

        def owner(name: str) -> str | None:
            while name and name not in paths:
                name = name.rpartition("/")[0]
            return paths.get(name) if name else None

        return [owner(name.replace(".", "/")) for name in names]


@dataclass(eq=False)
class Pair:
    b: LayerCall
    a: LayerCall | None = None
    limit: float = 0.0
    """The largest error that rounding explains at this depth."""
    input_error: float = math.inf
    output_error: float = math.inf
    agrees: bool = False


class Alignment:
    def __init__(self, a: Side, b: Side, mapping: Mapping[str, str], rtol: float, atol: float):
        self.a, self.b, self.ruler = a, b, Ruler(atol)
        self.rtol = max(rtol, 4 * a.trace.resolution, 4 * b.trace.resolution)
        self._most_drift = max(min(_MOST_DRIFT * self.rtol, 0.1), self.rtol)
        self._noise = 0.0
        for side in (a, b):
            side.choose_attention_steps(as_whole=a.has_attention and b.has_attention)
        self._mapped, self.is_b_the_port = _resolved(mapping, a, b)
        self.unpaired = dict.fromkeys(a.steps)
        """The steps of `a` that have no partner."""
        self.pairs = [self._agreeing(step) for step in b.steps]
        self._pair_the_rest()

    def limit(self, gain: float = 1.0) -> float:
        return self.rtol + min(_GAIN * gain * self._noise, self._most_drift)

    def output_limit(self) -> float:
        # A softmax magnifies rounding errors by the size of its logits.
        last = self.b.values(self.pairs[-1].b.outputs[:1] if self.pairs else ())
        return self.limit(gain=max([1.0, *(value.scale for value in last)]))

    def input_error(self, a: LayerCall, b: LayerCall) -> float:
        pairs = product(self.a.values(a.inputs), self.b.values(b.inputs))
        return min((self.ruler.unpadded_error(*pair) for pair in pairs), default=math.inf)

    def have_same_input(self, a: LayerCall, b: LayerCall, limit: float) -> bool:
        return any(
            (_may_be_padded(x, y, limit) or self.ruler.may_agree(x, y, limit))
            and self.ruler.unpadded_error(x, y) <= limit
            for x, y in product(self.a.values(a.inputs), self.b.values(b.inputs))
        )

    def _outputs(self, a: LayerCall, b: LayerCall) -> list[tuple[Recorded, Recorded]]:
        """The pairs of outputs to compare: where both fuse an activation, only those before it."""
        count = 1 if a.activation and b.activation else None
        return list(product(self.a.values(a.outputs[:count]), self.b.values(b.outputs[:count])))

    def _candidates(self, step: LayerCall) -> list[LayerCall]:
        mapped = self._mapped.get(step.path)
        return [each for each in self.unpaired if not mapped or each.path in mapped]

    def _agreeing(self, step: LayerCall) -> Pair:
        limit = self.limit()
        for other in sorted(self._candidates(step), key=lambda each: not are_alike(each, step)):
            near = [p for p in self._outputs(other, step) if self.ruler.may_agree(*p, limit)]
            error = min((self.ruler.error(*pair) for pair in near), default=math.inf)
            if error > limit and have_same_weights(other, step):
                # Accept the same values in another order. If that matters, the next layer differs.
                shuffled = (self.ruler.sorted_error(*pair) for pair in near)
                error = min((e for e in shuffled if e <= self.rtol), default=error)
            if error > limit:
                continue
            pair = Pair(step, other, limit, self.input_error(other, step), error, agrees=True)
            # With different epsilons, even an error within the limit is a fault, if the layer's
            # input does not account for it.
            if differ_in_epsilon(other, step) and error > self.rtol / 10 + 3 * pair.input_error:
                continue
            del self.unpaired[other]
            self._noise = max(self._noise, error)
            return pair
        return Pair(step, limit=limit)

    def _pair_the_rest(self) -> None:
        for pair in (pair for pair in self.pairs if pair.a is None):
            step = pair.b
            alike = [each for each in self._candidates(step) if are_alike(each, step)]
            fed = [each for each in alike if self.have_same_input(each, step, pair.limit)]
            sizes = {value.size for value in self.b.values(step.outputs)}
            fitting = [e for e in alike if any(v.size in sizes for v in self.a.values(e.outputs))]
            choices = fed or fitting or [each for each in alike if have_same_weights(each, step)]
            if choices:
                pair.a = max(choices, key=lambda each: have_same_weights(each, step))
                del self.unpaired[pair.a]
                pair.input_error = self.input_error(pair.a, step)
                errors = (self.ruler.error(*each) for each in self._outputs(pair.a, step))
                pair.output_error = min(errors, default=math.inf)
                pair.agrees = not pair.a.outputs and not step.outputs


def are_alike(a: LayerCall, b: LayerCall) -> bool:
    return a.size == b.size and a.build == b.build


def have_same_weights(a: LayerCall, b: LayerCall) -> bool:
    return a.size == b.size and math.isclose(a.magnitude, b.magnitude, rel_tol=1e-9)


def differ_in_epsilon(a: LayerCall, b: LayerCall) -> bool:
    return bool(a.epsilon and b.epsilon and not math.isclose(a.epsilon, b.epsilon, rel_tol=0.01))


def _may_be_padded(x: Recorded, y: Recorded, limit: float) -> bool:
    """Whether one value could be the other padded with zeros, going by their norms."""
    norms = (value.scale * math.sqrt(value.size) for value in (x, y))
    return x.size != y.size and math.isclose(*norms, rel_tol=limit + 1e-12)


def _resolved(mapping: Mapping[str, str], a: Side, b: Side) -> tuple[dict[str, set[str]], bool]:
    """The layers of `a` for each of `b`, and whether the restore went from `a` to `b`."""
    sources, targets = list(mapping), list(mapping.values())
    forward, backward = (
        [(x, y) for x, y in zip(a.owners(of_a), b.owners(of_b), strict=True) if x and y]
        for of_a, of_b in ((sources, targets), (targets, sources))
    )
    # The restore's source may be a file whose names are in neither trace. Then the port is the
    # side that has more of the targets' names.
    known = [sum(map(bool, side.owners(targets))) for side in (b, a)]
    is_forward = (len(forward), known[0]) >= (len(backward), known[1])
    mapped: dict[str, set[str]] = {}
    for of_a, of_b in forward if is_forward else backward:
        mapped.setdefault(of_b, set()).add(of_a)
    return mapped, is_forward

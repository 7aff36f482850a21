"""Tells a head that a target leaves off, which is ordinary, from a gap in the model."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from weightpack._dialects import outlines
from weightpack._dialects.objects import CONSTANT
from weightpack._dialects.paths import last, scopes_around
from weightpack._dialects.words import Name
from weightpack._model.kinds.conversion import BIAS
from weightpack._model.layers import PROJECTIONS, Layer
from weightpack._restore.inference.pools import grouped
from weightpack._restore.plan import Plan

_IN_STACK = re.compile(r"((^|/)l\d+)?((^|/)(forward|backward))?$")


def find(plan: Plan) -> dict[str, list[Layer]]:
    """The source's unused layers that can't be part of a head, by the reason."""
    layers = (layer for layer in plan.source.layers if not is_constant(plan, layer.first))
    layers = (layer for layer in layers if outlines.is_layer(layer))
    by_use = grouped(layers, lambda layer: not plan.used.isdisjoint(layer.parts.values()))
    return dict(_Gaps(plan, by_use[True], by_use[False]).found()) if len(by_use) == 2 else {}


def is_constant(plan: Plan, name: str) -> bool:
    """A model's code makes its constants, so a target needs no place for them."""
    return plan.source.contents.note(name).quantity == CONSTANT


class _Gaps:
    def __init__(self, plan: Plan, loaded: list[Layer], unused: list[Layer]) -> None:
        self._source, self._target, self._loaded, self._unused = (
            plan.source,
            plan.target,
            loaded,
            unused,
        )
        self._names = {layer: Name(layer.title or layer.path) for layer in (*loaded, *unused)}
        self._paths = {layer.path for layer in loaded}
        self._counts = Counter(scope for layer in loaded for scope in scopes_around(layer.path))
        """How many loaded layers each scope has."""
        self._blocks = Counter(Name(scope).family for scope in self._counts)
        self._families = grouped(loaded, lambda layer: self._names[layer].family)
        self._stacks = grouped(filter(outlines.is_recurrent, loaded), _stack_of)
        self._loaded_widths, self._unused_widths = map(_kernel_sizes, (loaded, unused))
        self._in_order = [layer for layer in plan.source.in_saved_order() if layer in self._names]
        self._in_the_middle = set(self._between_loaded_layers())
        self._is_on_a_path = self._by_wiring()

    def found(self) -> Iterator[tuple[str, list[Layer]]]:
        reasons = {
            "though it loads the rest of that attention, stack or layer": self._is_piece,
            "though it loads others like them: it has a block too few": self._is_repeat,
            "which lie among the layers that it loads": self._is_hole,
            "which `rename` asks for, and it loads their namesakes instead": self._is_passed_over,
        }
        by_reason = grouped(
            self._unused, lambda layer: next((r for r, test in reasons.items() if test(layer)), "")
        )
        return (each for each in by_reason.items() if each[0])

    def _is_piece(self, layer: Layer) -> bool:
        if outlines.is_recurrent(layer) and (stack := self._stacks.get(_stack_of(layer))):
            return not self._was_picked(stack, layer)
        scope = layer.path.rpartition("/")[0]
        if all(f"{scope}/{each}".lstrip("/") in self._paths for each in PROJECTIONS):
            is_attentions = outlines.is_norm(layer) or "gate" in last(layer.path)
            return is_attentions or not self._holds_all(scope)
        return not self._paths.isdisjoint(scopes_around(layer.path)[:-1])

    def _is_repeat(self, layer: Layer) -> bool:
        kin, numbers = self._families.get(self._names[layer].family, []), self._names[layer].numbers
        has_twin = any(k.shapes == layer.shapes and self._names[k].numbers != numbers for k in kin)
        return has_twin and not outlines.is_norm(layer) and not self._was_picked(kin, layer)

    def _by_wiring(self) -> dict[Layer, bool]:
        """For the unused layers that a graph shows, whether they lie between two loaded ones."""
        flow = outlines.flow_of(self._source.layers)
        loaded = {layer.rank: 1 for layer in self._loaded if layer.rank is not None}
        before, behind = flow.upstream(loaded), flow.downstream(loaded)
        return {
            layer: bool(before[layer.rank] and behind[layer.rank])
            for layer in self._unused
            if layer.rank is not None
        }

    def _is_hole(self, layer: Layer) -> bool:
        if self._is_on_a_path.get(layer):
            return True
        if self._in_order[-1:] == self._loaded:  # the target is the last layer alone
            return False
        width = outlines.widths(layer)[0]
        # A head's norm has one of the head's kernels beside it, which is as wide.
        if outlines.is_norm(layer) and width in self._loaded_widths - self._unused_widths:
            return True
        scope = self._scope_of(layer)
        # A side branch, such as an auxiliary head, may run in the middle without being a hole.
        return (layer in self._in_the_middle and layer not in self._is_on_a_path) or (
            self._is_block(scope) and not self._holds_all(scope)
        )

    def _is_passed_over(self, layer: Layer) -> bool:
        """As when a rename is to pick one of two models, and its new name is misspelt."""
        chosen, old = self._source.chosen, self._source.stored_name(layer.first)
        if layer.first not in chosen or old in self._target.contents.tensors:
            return False
        name = self._names[layer].components[-1:]
        others = (each for each in self._loaded if each.first not in chosen)
        return any(
            e.shapes == layer.shapes and self._names[e].components[-1:] == name for e in others
        )

    def _was_picked(self, loaded: list[Layer], unused: Layer) -> bool:
        """Whether a rename took one member out of a series, and left the others."""
        chosen = self._source.chosen
        return unused.first not in chosen and len(loaded) == 1 and loaded[0].first in chosen

    def _between_loaded_layers(self) -> Iterator[Layer]:
        """The unused layers that have loaded ones of their own scope before and after them."""
        families = grouped(self._names, lambda layer: self._names[layer].family).values()
        chains = [sorted(each, key=lambda layer: self._names[layer].numbers) for each in families]
        chains.append(self._in_order)
        unused = set(self._unused)
        for chain in chains:
            runs = [list(run) for _, run in groupby(chain, unused.__contains__)]
            for before, run, after in zip(runs, runs[1:], runs[2:], strict=False):
                around = {*scopes_around(before[-1].path)} & {*scopes_around(after[0].path)}
                inside = [each for each in run if each in unused and self._scope_of(each) in around]
                is_top = all(self._holds_all(self._scope_of(each)) for each in inside)
                yield from () if inside and is_top and _may_be_head(inside) else inside

    def _scope_of(self, layer: Layer) -> str:
        """The nearest scope around the layer that has a loaded one in it."""
        return next(scope for scope in scopes_around(layer.path) if scope in self._counts)

    def _holds_all(self, scope: str) -> bool:
        return self._counts[scope] == len(self._loaded)

    def _is_block(self, scope: str) -> bool:
        """Whether the scope is or lies in one of a numbered series, such as `layers/3`."""
        names = map(Name, (scope, *scopes_around(scope)))
        numbered = (name for name in names if name.last.numbers)
        return any(not name.last.words or self._blocks[name.family] > 1 for name in numbered)


def _stack_of(layer: Layer) -> str:
    return _IN_STACK.sub("", layer.path, count=1)


def _kernel_sizes(layers: list[Layer]) -> set[int]:
    kernels = (layer for layer in layers if not outlines.is_norm(layer))
    return {size for layer in kernels for size in layer.shapes[layer.main]}


def _may_be_head(run: list[Layer]) -> bool:
    """A model can skip only layers that give as many channels as they take. A head need not."""
    widths = Counter(size for layer in run for size in outlines.widths(layer))
    has_bias = any(word in BIAS.split() for word in run[-1].parts)
    return has_bias and any(count % 2 for count in widths.values())

"""Makes submodules of a flat block: of the source's scopes, and of whatever repeats."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from weightpack._port import repeats
from weightpack._port.signatures import Signatures, by_class
from weightpack._port.steps import (
    MODULE_LIST,
    SEQUENTIAL,
    Block,
    Module,
    Path,
    Step,
    placeholders,
    shared_scope,
)

Span = tuple[int, int]

# Keras has no scopes, so people write `block2a_expand` or `block_1_expand`. `conv2d_` is no such.
_PREFIX = re.compile(
    r"(?i)(?!.*(conv|pooling|sampling|padding)[123]d_)(.*[a-z]\d+[a-z]?|[a-z_]+_\d+)_(.*[a-z].*)"
)
_LEAST_STACKED = 3


class _Prefix(str):
    """A scope that only the start of some names suggests."""

    __slots__ = ()


class Style(NamedTuple):
    is_compact: bool
    """Only what repeats is a submodule, and any blocks in a row are stacked."""
    nests: bool
    """What repeats inside of shared classes becomes a class too."""


STYLES = (Style(False, False), Style(True, False), Style(True, True))
"""Each is shorter than the one before, and a little harder to read."""


def grouped(flat: Block, style: Style) -> Block:
    is_compact, nests = style
    for module in flat.modules:
        module.path = _with_prefix(module.path)
    root = Block(
        flat.inputs, [replace(s, path=_with_prefix(s.path)) for s in flat.steps], flat.outputs
    )
    root.path = _scope_of(root.steps)
    _by_scope(root)
    _dissolve_single(root, is_compact)
    classes = by_class(root)
    for most_live in repeats.ROUNDS:
        while found := repeats.best([c for c in classes if nests or not c[1:]], most_live):
            for blocks, spans in found:
                for block in blocks:
                    _fold(block, spans)
            classes = by_class(root)
    _dissolve_single(root, is_compact)
    for block in list(dict.fromkeys(root.walk())):
        _stack(block, is_compact)
    return root


def _with_prefix(path: Path) -> Path:
    is_done = any(isinstance(each, _Prefix) for each in path)
    if not path or is_done or not (match := _PREFIX.fullmatch(path[-1][:200])):
        return path
    return *path[:-1], _Prefix(match[2]), match[3]


def _scope_of(steps: Sequence[Step]) -> Path:
    paths = [step.module.path for step in steps if step.module and step.has_layer]
    return shared_scope(paths) if len(set(paths)) > 1 else ()


def _by_scope(block: Block) -> None:
    steps, depth, spans, end = block.steps, len(block.path), list[Span](), 0
    layers = [(at, step.module) for at, step in enumerate(steps) if step.module and step.has_layer]
    for head, run in groupby(layers, key=lambda each: each[1].path[depth : depth + 1]):
        for call in _calls(list(run)) if head else ():
            start, stop = call[0], call[-1] + 1
            while (
                start > end and not steps[start - 1].has_layer and head[0] in steps[start - 1].path
            ):
                start -= 1
            while stop < len(steps) and not steps[stop].has_layer and head[0] in steps[stop].path:
                stop += 1
            if len(call) > 1 and len(call) < len(layers):
                spans.append((start, stop))
                end = stop
    for inner in _fold(block, spans):
        inner.path = shared_scope([m.path for m in inner.modules if m.is_layer])
        inner.is_named, inner.is_scope = True, not isinstance(inner.path[depth], _Prefix)
        _by_scope(inner)
    for module in block.modules:
        module.path = module.block.path if module.block else module.path


def _calls(run: list[tuple[int, Module]]) -> list[list[int]]:
    """The places of a scope's layers. If its first layer comes again, the scope is called again."""
    calls: list[list[int]] = []
    for at, module in run:
        calls += [[]] * (module is run[0][1])
        calls[-1] = [*calls[-1], at]
    return calls


def _fold(block: Block, spans: Sequence[Span]) -> list[Block]:
    """Puts a call of a new block in the place of each span, unless its modules have other users."""
    last, signatures = block.last_uses(), Signatures()
    twins: dict[object, list[tuple[Span, Block]]] = {}
    for start, stop in spans:
        steps = block.steps[start:stop]
        made = dict.fromkeys(var for step in steps for var in step.results)
        inputs = dict.fromkeys(var for step in steps for var in step.inputs if var not in made)
        inner = Block(list(inputs), steps, [var for var in made if last.get(var, 0) >= stop])
        twins.setdefault((signatures.of_block(inner), *inner.modules), []).append(
            ((start, stop), inner)
        )
    uses, calls, found = Counter(step.module for step in block.steps), dict[Span, Step](), []
    for same in twins.values():
        inner = same[0][1]
        own = Counter(step.module for step in inner.steps)
        if all(own[module] * len(same) == uses[module] for module in inner.modules):
            inner.path = _scope_of(inner.steps)
            module = Module("", "block", inner.path, block=inner)
            calls |= {span: _call(module, each) for span, each in same}
            found.append(inner)
    steps, end = [], 0
    for (start, stop), call in sorted(calls.items(), key=lambda each: each[0]):
        steps += [*block.steps[end:start], call]
        end = stop
    block.steps = steps + block.steps[end:]
    return found


def _call(module: Module, block: Block) -> Step:
    places = placeholders(len(block.inputs))
    return Step(f"$m({places})", list(block.inputs), block.outputs, module, path=block.path)


def _dissolve_single(root: Block, is_compact: bool) -> None:
    """A class with one instance is kept only for a scope of the source."""
    calls = Counter(s.module.block for b in root.walk() for s in b.steps if s.module)
    classes = by_class(root)
    single = {
        only for only, *others in classes
        if not others and calls[only] == 1 and (is_compact or not only.is_scope)
    }  # fmt: skip
    for block in (block for blocks in classes for block in blocks):
        called = ((step, step.module and step.module.block) for step in block.steps)
        parts = (inner.steps if inner and inner in single else [step] for step, inner in called)
        block.steps = [step for part in parts for step in part]


def _stack(block: Block, is_compact: bool) -> None:
    """Blocks that each take what the one before gives become one `Sequential` or `ModuleList`."""
    uses = Counter([*block.outputs, *(each for s in block.steps for each in (*s.inputs, s.module))])
    signatures, runs = Signatures(), list[list[Step]]()

    def is_stackable(step: Step) -> bool:
        inner = step.module.block if step.module else None
        is_free = inner is not None and (is_compact or not inner.is_named)
        return is_free and len(step.results) == 1 == uses[step.module] and bool(step.inputs)

    for step in block.steps:
        before = runs[-1][-1] if runs else step
        is_next = (
            step.inputs == [*before.results, *before.inputs[1:]] and uses[before.results[0]] == 1
        )
        is_alike = is_compact or signatures.of_step(step) == signatures.of_step(before)
        if is_next and is_alike and is_stackable(step) and is_stackable(before):
            runs[-1].append(step)
        else:
            runs.append([step])
    block.steps = [
        s for run in runs for s in (run if len(run) < _LEAST_STACKED else [_stacked(run)])
    ]


def _stacked(run: list[Step]) -> Step:
    constructor = SEQUENTIAL if len(run[0].inputs) == 1 else MODULE_LIST
    module = Module(constructor, "blocks", members=[step.module for step in run if step.module])
    return Step(run[0].template, run[0].operands, run[-1].results, module)

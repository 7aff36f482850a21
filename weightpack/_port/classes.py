"""Gives each class its name and its arguments: the settings in which its instances differ."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from weightpack._port import identifiers, pieces_text
from weightpack._port.signatures import by_class
from weightpack._port.steps import DROPOUT, REQUIRED, Block, Code, Module, Setting

_WIDTH = re.compile(r"(in_|out_)?(channels|features)")
_PARTS_OF_NAMES = {
    "Conv": "conv deconv", "Dense": "fc", "Recurrent": "lstm gru rnn", "Norm": "norm",
}  # fmt: skip

_Vector = tuple[str, ...]
"""A setting's value in each instance, as it is written."""


@dataclass(eq=False)
class Class:
    block: Block
    """The first instance, which stands for all."""
    name: str = ""
    parameters: list[str] = field(default_factory=list)
    values: list[object] = field(default_factory=list)
    """For each of `settings_of` the block, its value or the `Code` for it."""
    stored: list[str] = field(default_factory=list)
    """The parameters that `forward` needs."""
    attributes: list[str] = field(default_factory=list)
    """The name of each of the block's modules."""


class Classes:
    def __init__(self, root: Block) -> None:
        self.of: dict[Block, Class] = {}
        self._arguments: dict[Block, list[Setting]] = {}
        instances = by_class(root)
        self.each = [self._described(blocks) for blocks in instances]
        wanted = [_name(blocks) for blocks in instances[:-1]]
        taken = ["Model", "Path", "F", "True", "False", "None", *pieces_text.names()]
        for each, name in zip(
            self.each, [*identifiers.distinct(wanted, taken), "Model"], strict=True
        ):
            each.name = name
        for each, blocks in zip(self.each, instances, strict=True):
            kinds = [self._kind(module) for module in each.block.modules]
            each.attributes = identifiers.attributes(blocks, kinds, each.stored)

    def _kind(self, module: Module) -> str:
        return (
            identifiers.stem(identifiers.snake(self.of[module.block].name))
            if module.block
            else module.kind
        )

    def settings_of_module(self, module: Module) -> list[Setting]:
        if module.block:
            return self._arguments[module.block]
        return module.settings + [
            s for each in module.members for s in self.settings_of_module(each)
        ]

    def settings_of(self, block: Block) -> Iterator[Setting]:
        """Those of its modules, and then the literals of its steps."""
        for module in block.modules:
            yield from self.settings_of_module(module)
        for step in block.steps:
            yield from (each for each in step.operands if isinstance(each, Setting))

    def _described(self, blocks: Sequence[Block]) -> Class:
        made = Class(blocks[0])
        slots = list(zip(*map(self.settings_of, blocks), strict=True))
        vectors = [tuple(repr(each.value) for each in slot) for slot in slots]
        outs = [
            v for v, slot in zip(vectors, slots, strict=True) if slot[0].name.startswith("out_")
        ]
        chosen: dict[_Vector, tuple[str, Sequence[Setting]]] = {}
        for vector, slot in zip(vectors, slots, strict=True):
            is_fixed = len(set(vector)) == 1 and slot[0].value is not DROPOUT
            if not is_fixed and vector not in chosen and not _multiple(slot, chosen.values()):
                taken = [name for name, _ in chosen.values()]
                chosen[vector] = _parameter(slot[0].name, vector in outs[-1:], taken), slot
            name = chosen[vector][0] if vector in chosen else _multiple(slot, chosen.values())
            made.values.append(slot[0].value if is_fixed else Code(name))
        ordered = sorted(chosen.values(), key=lambda each: not _WIDTH.search(each[0]))
        made.parameters = [name for name, _ in ordered]
        count = sum(len(self.settings_of_module(module)) for module in blocks[0].modules)
        words = {w for v in made.values[count:] if isinstance(v, Code) for w in v.split()}
        made.stored = [name for name in made.parameters if name in words]
        for index, block in enumerate(blocks):
            self.of[block] = made
            self._arguments[block] = [
                Setting(
                    name, slot[index].value, REQUIRED if _WIDTH.search(name) else NotImplemented
                )
                for name, slot in ordered
            ]
        return made


def _parameter(name: str, is_output: bool, taken: Sequence[str]) -> str:
    if width := _WIDTH.search(name):
        is_first = not any(map(_WIDTH.search, taken))
        is_input = is_first and not name.startswith("out_")
        role = {(True, True): "", (True, False): "in_", (False, True): "out_"}
        name = role.get((is_input, is_output), "hidden_") + width[2]
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return next(each for each in (name, *numbered) if each not in taken)


def _multiple(slot: Sequence[Setting], chosen: Iterable[tuple[str, Sequence[Setting]]]) -> str:
    """A width as a multiple of one that is an argument already."""
    for name, other in chosen if _WIDTH.search(slot[0].name) or slot[0].name == "groups" else ():
        pairs = [(ours.value, theirs.value) for ours, theirs in zip(slot, other, strict=True)]
        if _WIDTH.search(name) and all(type(n) is int and n > 0 for pair in pairs for n in pair):
            factor = max(pairs[0]) // min(pairs[0])
            if all(ours == factor * theirs for ours, theirs in pairs):
                return f"{factor} * {name}"
            if all(ours * factor == theirs for ours, theirs in pairs):
                return f"{name} // {factor}"
    return ""


def _name(blocks: Sequence[Block]) -> str:
    """After the source's scopes, or else after what the block does."""
    stems = {identifiers.stem(identifiers.camel("".join(b.path[-1:]))) for b in blocks}
    if blocks[0].is_scope and len(stems) == 1 and min(stems)[:1].isalpha():
        return min(stems)[:40]
    block = blocks[0]
    steps = [step for inner in block.walk() for step in inner.steps]
    sums = [step for step in block.steps if step.template == "$0 + $1" and len(step.inputs) == 2]
    if any("attention" in step.template or " @ " in step.template for step in steps):
        return "TransformerBlock" if sums else "Attention"
    if sums:
        is_direct = any(var in block.inputs for step in sums for var in step.inputs)
        return "ResidualBlock" if is_direct else "ProjectionBlock"
    if any(step.template.startswith("torch.cat") for step in block.steps):
        return "MergeBlock"
    kinds = {step.module.kind for step in steps if step.module}
    return (
        "".join(k for k, words in _PARTS_OF_NAMES.items() if kinds & set(words.split())) + "Block"
    )

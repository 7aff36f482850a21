"""Tells which blocks can share a class: those that differ only in their settings."""

from collections.abc import Hashable

from weightpack._port.steps import Block, Module, Setting, Step


class Signatures:
    """Gives equal numbers to blocks of one class. It holds only until a block is changed."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Block, int] = {}

    def of_block(self, block: Block) -> int:
        if block not in self._known:
            made = (var for step in block.steps for var in step.results)
            places = {var: place for place, var in enumerate((*block.inputs, *made))}
            modules = {module: place for place, module in enumerate(block.modules)}
            steps = tuple(
                (self.of_step(step), modules.get(step.module), *map(places.get, step.inputs))  # type: ignore[arg-type]
                for step in block.steps
            )
            self._known[block] = self._number((steps, *map(places.get, block.outputs)))
        return self._known[block]

    def of_step(self, step: Step) -> int:
        """Whatever its inputs are."""
        literals = tuple(isinstance(each, Setting) for each in step.operands)
        module = step.module and self._of_module(step.module)
        return self._number((step.template, literals, len(step.results), step.targets, module))

    def _of_module(self, module: Module) -> Hashable:
        inner = module.block and self.of_block(module.block)
        names, members = (
            tuple(s.name for s in module.settings),
            map(self._of_module, module.members),
        )
        return module.constructor, names, module.frozen, inner, *members

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def by_class(root: Block) -> list[list[Block]]:
    """The blocks of each class. A class comes after those that it uses, so the root is last."""
    signatures, found = Signatures(), dict[int, list[Block]]()
    for block in dict.fromkeys(root.walk()):
        found.setdefault(signatures.of_block(block) if block is not root else -1, []).append(block)
    return list(found.values())

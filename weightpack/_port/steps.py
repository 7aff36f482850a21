"""A PyTorch program before it is text: steps that each compute one expression."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightpack._core.dtypes import Array
from weightpack._graph.ops import Op

Path = tuple[str, ...]
Recipe = dict[str, Any]
"""How one tensor of the written model comes from the source's. See `recipes`."""

REQUIRED = object()
PARAMETER, BUFFER = "nn.Parameter", "buffer"
SEQUENTIAL, MODULE_LIST = "nn.Sequential", "nn.ModuleList"


class Code(str):
    """A setting's value that is written as it stands. It never comes from a file."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


DROPOUT = Code("dropout")
"""The rate of a dropout that the graph leaves to its caller, as the written model then does."""


class Setting(NamedTuple):
    """A literal. Where it differs between blocks of one class, it becomes the class's argument."""

    name: str
    value: Any
    default: Any = REQUIRED
    """A constructor gets a required setting by position, and any other by keyword."""


@dataclass(eq=False)
class Var:
    hint: str = ""
    """What to call it, if not `x`."""


@dataclass(eq=False)
class Module:
    """An attribute of the written model: a layer, a bare tensor, a block or a stack of blocks."""

    constructor: str
    kind: str
    """What to call it if the source has no name for it."""
    path: Path = ()
    settings: list[Setting] = field(default_factory=list)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    """Its tensors, by their attributes. A bare tensor's is the empty one."""
    frozen: tuple[str, ...] = ()
    """Its parameters that are not trained. The empty name stands for all."""
    block: Block | None = None
    members: list[Module] = field(default_factory=list)

    @property
    def is_layer(self) -> bool:
        is_bare = self.constructor in (PARAMETER, BUFFER)
        return bool(self.block or self.members or (self.recipes and not is_bare))


@dataclass(eq=False)
class Step:
    template: str
    """An expression, in which `$0` is the first operand and `$m` the module."""
    operands: list[Var | Setting]
    results: list[Var]
    module: Module | None = None
    targets: str = ""
    """How to unpack several results, such as `$0, ($1, $2)`. By default they are a flat tuple."""
    follows: bool = False
    """It belongs with what comes before it, as a norm or an activation does."""
    path: Path = ()
    op: Op | None = None
    problem: str = ""
    """Why its op can't be written."""

    @property
    def inputs(self) -> list[Var]:
        return [each for each in self.operands if isinstance(each, Var)]

    @property
    def has_layer(self) -> bool:
        return self.module is not None and self.module.is_layer


@dataclass(eq=False)
class Block:
    """The `forward` of one module."""

    inputs: list[Var]
    steps: list[Step]
    outputs: list[Var]
    path: Path = ()
    is_scope: bool = False
    """The source has it as a scope or a nested model. Any other is worth it only if it repeats."""
    is_named: bool = False

    @property
    def modules(self) -> list[Module]:
        return list(dict.fromkeys(step.module for step in self.steps if step.module))

    def last_uses(self) -> dict[Var, int]:
        found = {var: index for index, step in enumerate(self.steps) for var in step.inputs}
        return found | dict.fromkeys(self.outputs, len(self.steps))

    def walk(self) -> Iterator[Block]:
        """It and the blocks in it, each after those that it calls."""
        for module in self.modules:
            for each in (module, *module.members):
                if each.block:
                    yield from each.block.walk()
        yield self


def path_in(name: str) -> Path:
    return tuple(filter(None, name.split("/")))


def shared_scope(paths: Sequence[Path]) -> Path:
    """The scope that they all have."""
    shortest = min(paths, key=len, default=())
    scopes = (shortest[:depth] for depth in range(len(shortest), -1, -1))
    return next(s for s in scopes if all(path[: len(s)] == s for path in paths))


def placeholders(count: int, first: int = 0) -> str:
    """`$0, $1, ...`, for a template that takes any number of operands."""
    return ", ".join(f"${first + n}" for n in range(count))

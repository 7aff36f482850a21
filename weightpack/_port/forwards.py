"""Writes a `forward`: one layer to a line, with the small steps around it nested in that line."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from weightpack._port import identifiers, pieces_text
from weightpack._port.expressions import INDENT, filled
from weightpack._port.steps import MODULE_LIST, Block, Module, Setting, Step, Var, placeholders

_LONGEST_EXPRESSION = 68
_BRIEF = 3  # lines, as for the input of a residual branch
_USUAL_NAME = "x" * 5
_PLAIN_NAMES = ("x", "y", "z")
_ANY_INPUT = re.compile(
    r"(serving_default_)?(input.*|x|placeholder.*|iterator.*|args.*|keras_tensor.*|)"
)


@dataclass
class _Expression:
    step: Step
    template: str
    """With its module's name."""
    operands: list[Var | str | _Expression]
    layers: list[Module] = field(default_factory=list)
    """Those that it calls, of which there is at most one."""

    def variables(self) -> Iterator[Var]:
        for each in self.operands:
            if isinstance(each, _Expression):
                yield from each.variables()
            elif isinstance(each, Var):
                yield each

    def texts(self, name_of: Callable[[Var], str]) -> list[str]:
        return [
            each.text(name_of)
            if isinstance(each, _Expression)
            else name_of(each)
            if isinstance(each, Var)
            else each
            for each in self.operands
        ]

    def text(self, name_of: Callable[[Var], str]) -> str:
        return filled(self.template, self.texts(name_of))


def written(
    block: Block, attributes: Mapping[Module, str], literals: Iterator[str], is_model: bool
) -> tuple[list[str], list[str]]:
    """The names of its parameters, and its lines. `literals` has its steps' settings as text."""
    statements = _statements(block, attributes, literals)
    last = {var: at for at, each in enumerate(statements) for var in each.variables()}
    parameters = _parameters(block.inputs, is_model)
    names, lines = dict(zip(block.inputs, parameters, strict=True)), list[str]()
    alive = {name: var for var, name in names.items()}
    for at, statement in enumerate(statements):
        step, texts = statement.step, statement.texts(names.__getitem__)
        is_loop = step.module is not None and step.module.constructor == MODULE_LIST
        ended = {var for var in statement.variables() if last[var] == at}
        for var in ended - set(step.inputs[1:] if is_loop else ()):
            del alive[names[var]]
        for var in step.results:
            is_brief = last.get(var, at) <= at + _BRIEF and len(step.results) == 1
            names[var] = _name(var, statement, attributes, is_brief, alive) if var in last else "_"
            alive[names[var]] = var
        made = [names[var] for var in step.results]
        if is_loop and step.module:
            lines += [f"{made[0]} = {texts[0]}"] * (made[0] != texts[0])
            lines.append(f"for block in self.{attributes[step.module]}:")
            lines.append(f"{INDENT}{made[0]} = block({', '.join([*made, *texts[1:]])})")
        elif made:
            targets = filled(step.targets, made) if step.targets else ", ".join(made)
            lines.append(f"{targets.replace('(_, _)', '_')} = {filled(statement.template, texts)}")
        else:
            lines.append(f"return {filled(statement.template, texts)}")
    return parameters, lines


def _statements(
    block: Block, attributes: Mapping[Module, str], literals: Iterator[str]
) -> list[_Expression]:
    ending = Step(placeholders(len(block.outputs)), list(block.outputs), [])
    steps, uses = [*block.steps, ending], Counter[Var]()
    for step in steps:
        uses.update(
            v
            for n in re.findall(r"\$(\d+)", step.template)
            if isinstance(v := step.operands[int(n)], Var)
        )
    pending: dict[Var, _Expression] = {}
    statements: dict[Step, _Expression] = {}
    for step in steps:
        own = f"self.{attributes[step.module]}" if step.module else ""
        operands = [next(literals) if isinstance(each, Setting) else each for each in step.operands]
        layers = (
            [step.module]
            if step.module and step.has_layer and step.inputs and not step.follows
            else []
        )
        made = statements[step] = _Expression(
            step, step.template.replace("$m", own), list(operands), layers
        )
        is_loop = step.module is not None and step.module.constructor == MODULE_LIST
        for at, operand in enumerate(operands):
            if isinstance(operand, Var) and (inner := pending.get(operand)):
                made.operands[at] = inner
                fits = len(made.text(lambda var: var.hint or _USUAL_NAME)) <= _LONGEST_EXPRESSION
                is_bare = not inner.step.inputs
                if is_bare or (
                    fits
                    and len(made.layers + inner.layers) < 2
                    and not is_loop
                    and not (operand.hint and inner.layers)
                ):
                    made.layers += inner.layers
                    statements.pop(inner.step, None)
                else:
                    made.operands[at] = operand
        is_once = (
            len(step.results) == 1
            and not step.targets
            and (uses[step.results[0]] == 1 or not step.inputs)
        )
        if is_once and not is_loop:
            pending[step.results[0]] = made
    return list(statements.values())


def _parameters(inputs: Sequence[Var], is_model: bool) -> list[str]:
    names = [identifiers.variable(var.hint) for var in inputs]
    if not is_model:
        names = [
            name if var.hint in ("mask", "size", "batch", "lengths") else "skip" if n else "x"
            for n, (var, name) in enumerate(zip(inputs, names, strict=True))
        ]
    elif len(names) == 1 and _ANY_INPUT.fullmatch(names[0]):
        return ["x"]
    return identifiers.distinct([name or "x" for name in names], pieces_text.names())


def _name(
    var: Var,
    statement: _Expression,
    attributes: Mapping[Module, str],
    is_brief: bool,
    alive: Mapping[str, Var],
) -> str:
    """The running tensor is `x`. One that is kept for later is called after its layer."""
    own = "".join(identifiers.variable(attributes[layer]) for layer in statement.layers)
    is_sum = len(set(statement.variables())) > 1 and len(statement.step.results) == 1
    plain = (
        _PLAIN_NAMES[: 1 if own and not is_brief else None] if is_brief or is_sum or not own else ()
    )
    is_last = (
        len(statement.step.results) > 1 and var is statement.step.results[-1] and statement.layers
    )
    first = [var.hint] if var.hint else [*(_PLAIN_NAMES[:1] if is_last else plain), own]
    numbered = (f"{var.hint or own or 'x'}_{number}" for number in count(2))
    is_free = lambda name: name and name not in alive and name not in pieces_text.names()  # noqa: E731
    return next(filter(is_free, first), "") or next(filter(is_free, numbered))

"""Lazy steps from one set of tensors to another. Slots and averages follow their weight."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from weightpack._core import layouts
from weightpack._core.contents import Contents
from weightpack._edits import cast, cleaning, graphs, plain_values, renaming, selection
from weightpack._edits.renaming import Rename
from weightpack._edits.rules import Rules, read_rules, with_layout
from weightpack._edits.shaping import Origins, as_given

Patterns = str | Iterable[str] | None


class Edited(NamedTuple):
    contents: Contents
    origins: Origins
    """The names that a tensor's values had in the source, where those differ."""

    def moved(self, contents: Contents, moves: Mapping[str, str]) -> "Edited":
        return self.remade(contents, {new: (old,) for old, new in moves.items()})

    def remade(self, contents: Contents, origins: Origins) -> "Edited":
        traced = {
            new: tuple(dict.fromkeys(n for old in olds for n in self.origins.get(old, (old,))))
            for new, olds in origins.items()
        }
        kept = {name: old for name, old in self.origins.items() if name in contents.tensors}
        return Edited(contents, kept | traced)

    def renamed(self, moves: Mapping[str, str]) -> "Edited":
        return self.moved(renaming.move(self.contents, moves), moves)


def apply(
    contents: Contents,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    no_optimizer: bool = False,
    use_ema: bool = False,
    clean_names: bool = False,
    rename: Rename | None = None,
    rules: Rules | None = None,
    dtype: Any = None,
    no_graph: bool = False,
) -> Edited:
    if no_graph:
        contents = graphs.left_out(contents)
    state = Edited(contents, {})
    if use_ema:
        state = state.moved(*selection.use_averages(contents))
    state = state._replace(contents=selected(state.contents, include, exclude, no_optimizer))
    if clean_names:
        moves = cleaning.clean_names(state.contents)
        state = state.moved(renaming.move(state.contents, moves, keep_addresses=True), moves)
    if rename:
        state = state.renamed(renaming.plan(state.contents, rename))
    steps, layout = read_rules(rules) if rules is not None else ([], None)
    for rule in steps:
        state = state.remade(*rule.apply(state.contents))
    if any(rule.transposes for rule in steps):  # renames may have put a layer together since
        turned = [n for n, note in state.contents.notes.items() if note.layout == "given"]
        state = state._replace(contents=as_given(state.contents, turned))
    if layout is not None:
        state = state._replace(contents=with_layout(state.contents, layout))
    if dtype is not None:
        state = state._replace(contents=cast.cast_weights(state.contents, dtype))
    if any(note.layout for note in state.contents.notes.values()):  # they may share one by now
        result = replace(state.contents, notes=dict(state.contents.notes))
        layouts.assign(result, layouts.known_in([result]))
        state = state._replace(contents=result)
    is_reshaped = any(rule.reshapes for rule in steps) or layout not in (None, contents.layout)
    return state._replace(contents=graphs.followed(contents, *state, is_reshaped))


def selected(
    contents: Contents, include: Patterns, exclude: Patterns, no_optimizer: bool
) -> Contents:
    if not (include or exclude or no_optimizer):
        return contents
    globs = _listed(include), _listed(exclude)
    wanted, unwanted = (plain_values.for_tensors(contents, each) for each in globs)
    chosen = selection.select(contents, wanted or globs[0], unwanted, no_optimizer)
    return plain_values.selected(chosen, *globs, no_optimizer)


def among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The edits in the arguments of a function that spells them out for editors to show."""
    return {name: arguments[name] for name in apply.__kwdefaults__ or ()}


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())

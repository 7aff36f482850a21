"""Chooses which tensors stay."""

import fnmatch
import re
from collections.abc import Collection
from dataclasses import replace

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, some
from weightpack.names import strip_suffix

_KERAS3_TRAINED = "optimizer/_trainable_variables/"


def select(
    contents: Contents, include: list[str], exclude: list[str], no_optimizer: bool
) -> Contents:
    kept = set(contents.tensors)
    if include:
        kept = with_followers(contents, _matching(contents, include))
    if exclude:
        kept -= with_followers(contents, _matching(contents, exclude))
        # Keras 3 has a model's trainable weights under the keys of its optimizer.
        held = [name for name in contents.named("weight") if name.startswith(_KERAS3_TRAINED)]
        if held and kept.isdisjoint(held) and not include:
            raise UsageError(
                f"{contents.origin}: that would leave out {some(held)}, which are the weights of "
                "the model. To leave out just the optimizer, use --no-optimizer. To choose among "
                "the other tensors, use --include."
            )
    if no_optimizer:
        kept.intersection_update(contents.named("weight", "average"))
        contents = replace(contents, hyperparameters={})
    return only(contents, kept)


def only(contents: Contents, kept: Collection[str]) -> Contents:
    if not kept:
        raise UsageError(f"{contents.origin}: these edits would leave no tensor at all.")
    return replace(
        contents,
        tensors={name: tensor for name, tensor in contents.tensors.items() if name in kept},
        notes={name: note for name, note in contents.notes.items() if name in kept},
    )


def with_followers(contents: Contents, names: set[str]) -> set[str]:
    return names | {name for name, note in contents.notes.items() if note.variable in names}


def use_averages(contents: Contents) -> tuple[Contents, dict[str, str]]:
    """Puts each moving average in its weight's place, and gives the weight that each became."""
    averages: dict[str, str] = {}
    for name in contents.named("average"):
        weight = contents.note(name).variable or name
        if averages.setdefault(weight, name) != name:
            raise UsageError(
                f"{contents.origin}: {weight!r} has two averages, {averages[weight]!r} and "
                f"{name!r}. First convert it with --exclude, to leave one."
            )
    if not averages:
        raise UsageError(f"{contents.origin} has no moving averages, so --use-ema can't take any.")
    result = only(contents, contents.tensors.keys() - averages.values() | averages.keys())
    result.tensors |= {weight: contents.tensors[name] for weight, name in averages.items()}
    return result, {name: weight for weight, name in averages.items()}


def _matching(contents: Contents, patterns: list[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        fits = re.compile(fnmatch.translate(pattern)).match
        hits = {n for n in contents.tensors if n == pattern or fits(n) or fits(strip_suffix(n))}
        if not hits:
            raise UsageError(
                f"{contents.origin}: the pattern {pattern!r} matches no tensor. It has to match a "
                f"whole name, as {pattern.rstrip('/*') + '/*'!r} might. The names are "
                f"{some(contents.tensors)}."
            )
        found |= hits
    return found

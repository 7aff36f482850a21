"""What PyTorch's wrappers and checkpoints add to the keys of a module's state_dict."""

import re
from collections.abc import Collection
from dataclasses import replace

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, some
from weightpack._dialects.torch.checkpoints import is_modules

WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel's and torch.compile's

_OLD_WEIGHT_NORM = re.compile(r"(?<![^.])(?P<weight>\w+)_(?P<part>[gv])$")


def unwrapped(key: str) -> str:
    return WRAPPER.sub("", key)


def as_parametrization(key: str) -> str:
    """The key that a tensor of the old `weight_norm` has in the one that replaced it."""
    return _OLD_WEIGHT_NORM.sub(
        lambda m: f"parametrizations.{m['weight']}.original{'gv'.index(m['part'])}", key
    )


def with_inner_names(
    source: Contents, target: Contents, renamed: Collection[str] | None
) -> Contents:
    """Finds the model in a checkpoint such as `{"model": state_dict, "epoch": 3}`.

    The tensors of the state_dict that fits the target get their own keys as labels. `renamed` has
    the old names in the caller's rename, and is None if there is no rename.
    """
    models: dict[str, dict[str, str]] = {}
    for name in source.named("weight"):
        if source.layout_of(name) == "torch" and not source.note(name).label:
            prefix, _, key = name.rpartition("/")
            models.setdefault(prefix, {})[name] = key
    is_chosen = any(f"{old}/".startswith(f"{p}/") for old in renamed or () for p in models if p)
    if is_chosen or not any(models):
        return source
    wanted = {unwrapped(name): tensor.shape for name, tensor in target.tensors.items()}
    scores = {
        prefix: sum(wanted.get(unwrapped(k)) == source.tensors[n].shape for n, k in keys.items())
        for prefix, keys in models.items()
    }
    if most := max(scores.values()):
        best = [prefix for prefix, score in scores.items() if score == most]
    else:
        best = [prefix for prefix, keys in models.items() if any(map(is_modules, keys))]
    if len(best) > 1 and most and renamed is None and "" not in best:
        raise UsageError(
            f"{source.origin} holds several state_dicts that fit: {some(best)}. "
            f"Say which, as with rename={{{best[0]!r}: ''}}."
        )
    if len(best) != 1 or not best[0]:
        return source
    labels = {name: source.note(name)._replace(label=key) for name, key in models[best[0]].items()}
    return replace(source, notes=source.notes | labels)

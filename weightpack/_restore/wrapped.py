"""Finds the model in a checkpoint such as `{"model": state_dict, "epoch": 3}`."""

from collections.abc import Mapping
from dataclasses import replace

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError, some
from weightpack._dialects.torch.checkpoints import is_modules
from weightpack._edits.renaming import Rename
from weightpack._restore.source import WRAPPER
from weightpack._restore.target import Target


def with_inner_names(source: Contents, target: Target, rename: Rename | None) -> Contents:
    """Finds the state_dict that fits the target, and labels its tensors with their own keys."""
    models: dict[str, dict[str, str]] = {}
    for name in source.named("weight"):
        if source.layout_of(name) == "torch" and not source.note(name).label:
            prefix, _, key = name.rpartition("/")
            models.setdefault(prefix, {})[name] = key
    olds = rename if isinstance(rename, Mapping) else ()
    is_chosen = any(f"{old}/".startswith(f"{p}/") for old in olds for p in models if p)
    if is_chosen or not any(models):
        return source
    wanted = {WRAPPER.sub("", name): t.shape for name, t in target.contents.tensors.items()}
    scores = {
        prefix: sum(
            wanted.get(WRAPPER.sub("", key)) == source.tensors[name].shape
            for name, key in keys.items()
        )
        for prefix, keys in models.items()
    }
    if most := max(scores.values()):
        best = [prefix for prefix, score in scores.items() if score == most]
    else:
        best = [prefix for prefix, keys in models.items() if any(map(is_modules, keys))]
    if len(best) > 1 and most and not rename and "" not in best:
        raise UsageError(
            f"{source.origin} holds several state_dicts that fit: {some(best)}. "
            f"Say which, as with rename={{{best[0]!r}: ''}}."
        )
    if len(best) != 1 or not best[0]:
        return source
    labels = {name: source.note(name)._replace(label=key) for name, key in models[best[0]].items()}
    return replace(source, notes=source.notes | labels)

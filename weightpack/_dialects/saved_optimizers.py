"""Describes the optimizers whose state a source holds."""

from typing import Any

from weightpack._core.contents import Contents, Note
from weightpack._dialects.keras.config import dig
from weightpack._dialects.torch import groups as torch_groups
from weightpack._model.optimizers import state
from weightpack._model.optimizers.families import ADAM
from weightpack._model.optimizers.optimizer import Optimizer
from weightpack._model.optimizers.settings import DECOUPLED


def saved_optimizers(contents: Contents) -> list[Optimizer]:
    found = state.by_optimizer(contents)
    # A state_dict has no tensors before the first step, nor ever for plain SGD.
    found |= {n: {} for n in contents.hyperparameters if n not in found and _is_empty(contents, n)}
    return [_described(contents, name, notes) for name, notes in found.items()]


def could_be(saved: Optimizer, live: Optimizer) -> bool:
    """Whether a state_dict, which names no class, could be of the live optimizer's class."""
    if saved.class_name == torch_groups.UNKNOWN:  # a scheduler may have added settings
        return live.groups[0].keys() <= saved.groups[0].keys()
    # Before PyTorch 2.6, AdamW's looked just like Adam's.
    return saved.class_name == "Adam" and DECOUPLED not in saved.groups[0] and live.family is ADAM


def _described(contents: Contents, name: str | None, notes: dict[str, Note]) -> Optimizer:
    kind, stated = state.stated_kind(notes), state.stated_groups(contents, name)
    plain = _plain(contents, name or "", "param_groups")
    groups = [g for g in plain if isinstance(g, dict)] if isinstance(plain, list) else []
    if not notes and groups:
        kind = f"torch.{torch_groups.class_of(groups[0], ())}"
    elif kind is None and name and contents.layout == "torch":  # in format 1.0, its name tells
        kind = f"torch.{name}"
    elif kind is None and name and any(note.slot == name for note in notes.values()):
        kind = f"tf1.{name}"
    if len(groups) == len(stated):  # format 1.1 has this setting only in the metadata
        told = ({DECOUPLED: float(g[DECOUPLED] is True)} if DECOUPLED in g else {} for g in groups)
        stated = [more | settings for more, settings in zip(told, stated, strict=True)]
    sizes = (len(p) if isinstance(p := group.get("params"), list) else 0 for group in groups)
    parameters = [[None] * size for size in sizes]
    return Optimizer(
        name=name, kind=kind, contents=contents, notes=notes, stated=stated, parameters=parameters
    )


def _plain(contents: Contents, optimizer: str, *keys: str) -> Any:
    """One of the plain values in an optimizer's state_dict."""
    value: Any = contents.metadata
    for key in (*optimizer.split("/"), *keys):
        items = {str(i): item for i, item in enumerate(value)} if isinstance(value, list) else value
        value = dig(items, key)
    return value


def _is_empty(contents: Contents, optimizer: str) -> bool:
    states = _plain(contents, optimizer, "state")
    return (
        isinstance(_plain(contents, optimizer, "param_groups", "0"), dict)
        and isinstance(states, dict)
        and all(isinstance(s, dict) and all(v is None for v in s.values()) for s in states.values())
    )

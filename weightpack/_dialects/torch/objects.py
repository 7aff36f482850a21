"""The states of schedulers, scalers and generators in a PyTorch checkpoint.

A reader splits each into tensors and plain values, and makes its keys text. The state of a live
object shows how to put it together again.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightpack._core.arrays import to_torch
from weightpack._core.contents import Contents
from weightpack._core.tensor import Tensor

SCHEDULER, SCALER, GENERATOR = "scheduler", "scaler", "generator"

_SCHEDULER_KEY = re.compile(r"(?i)(lr_?)?sched(uler)?(_state)?(_dict)?")
_GENERATOR_KEY = re.compile(r"(?i)(.*_)?((rng|random)_?states?(_all)?|rng)")
_PICKLED = re.compile(r"<[\w.]+>")
_IN_SOME_VERSIONS = {"verbose", "default_min_lr"}


def tree_of(contents: Contents) -> dict[str, Any]:
    """The checkpoint as nested dicts, with a list's positions as keys, and its tensors unread."""

    def branches(value: Any) -> Any:
        if isinstance(value, list):
            return {str(index): branches(item) for index, item in enumerate(value)}
        return {k: branches(v) for k, v in value.items()} if isinstance(value, dict) else value

    root: dict[str, Any] = branches(contents.metadata)
    for name, tensor in contents.tensors.items():
        node, (*path, last) = root, name.split("/")
        for key in path:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if isinstance(node, dict):
            node.setdefault(last, tensor)
    return root


def at(tree: Any, path: str) -> Any:
    for key in path.split("/"):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def purpose_of(state: Any) -> str | None:
    """Whether a state is a scheduler's or a scaler's, by its keys."""
    keys = state.keys() if isinstance(state, Mapping) else set()
    if "_schedulers" in keys or ("last_epoch" in keys and keys & {"base_lrs", "patience"}):
        return SCHEDULER
    return SCALER if keys >= {"scale", "growth_factor"} else None


def found_in(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The path and the purpose of each state that the next steps depend on."""
    for key, node in tree.items():
        is_branch = isinstance(node, dict)
        is_pickled = isinstance(node, str) and _PICKLED.fullmatch(node)
        if purpose := purpose_of(node):
            yield prefix + key, purpose
        elif _SCHEDULER_KEY.fullmatch(key) and (is_pickled or (is_branch and _counts(node))):
            yield prefix + key, SCHEDULER
        elif _GENERATOR_KEY.fullmatch(key) and (is_branch or isinstance(node, Tensor)) and node:
            is_several = is_branch and not node.keys() & {"0", "bit_generator"}
            paths = [f"{key}/{inner}" for inner in node if node[inner]] if is_several else [key]
            yield from ((prefix + path, GENERATOR) for path in paths)
        elif is_branch:
            yield from found_in(node, f"{prefix}{key}/")


def _counts(state: Mapping[str, Any]) -> bool:
    """Whether it has a counter, which a scheduler's mere configuration lacks."""
    return any(re.fullmatch(r"_?(last_(epoch|iter|step)|num_steps|step_count)", k) for k in state)


def fits(saved: Any, like: Any) -> bool:
    """Whether two states could be of one class. A scheduler would take any other's silently."""
    if not (isinstance(saved, Mapping) and purpose_of(like)):
        return not purpose_of(like)
    differing = set(saved) ^ set(like)
    return all(key.startswith("_") or key in _IN_SOME_VERSIONS for key in differing)


def rebuilt(saved: Any, like: Any) -> Any:
    """A branch of the tree, in the types that the live state `like` has."""
    if isinstance(saved, Tensor):
        is_numpy = isinstance(like, np.ndarray | np.generic) or "torch" not in sys.modules
        return saved.read() if is_numpy else to_torch(saved.read())
    if isinstance(saved, str) and _PICKLED.fullmatch(saved):
        if not callable(like):
            raise ValueError(f"it holds {saved}, which only a pickle could rebuild")
        return like  # code, and no state
    if not isinstance(saved, dict):
        return saved
    is_numbered = saved.keys() == set(map(str, range(len(saved))))
    if is_numbered and not isinstance(like, Mapping):
        likes = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
        items = [rebuilt(saved[str(index)], likes.get(index)) for index in range(len(saved))]
        return tuple(items) if isinstance(like, tuple) else items
    likes = dict(like) if isinstance(like, Mapping) else {}
    counts = isinstance(like, Counter) or any(not isinstance(key, str) for key in likes)
    keys = {text: _number(text) if counts else text for text in saved}
    found = {key: rebuilt(saved[text], likes.get(key)) for text, key in keys.items()}
    return Counter(found) if isinstance(like, Counter) else found


def _number(text: str) -> Any:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d+\.\d+", text) else text

"""Which of a source's plain values go along with its tensors."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from weightpack._core import nesting
from weightpack._core.contents import Contents
from weightpack._core.errors import some, warn

_SECRET_NAME = re.compile(
    r"(?i)(.*[-_./])?(passw(or)?d|passphrase|secrets?|credentials?|authorization"
    r"|(api|access|secret|private|account|wandb)[-_]?key(_id)?|client_?secret"
    r"|(hub|hf|face|access|auth|api|bearer|refresh|session|github|gh|wandb|sas|slack)[-_]?token)"
)
_MAYBE_SECRET_NAME = re.compile(r"(?i).*token")  # as often a word of a vocabulary, such as <pad>
_OPAQUE = re.compile(r"[\w.=+/-]{12,}", re.ASCII)
_SECRET_TEXT = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|sk-(proj-|ant-)?)[A-Za-z0-9_]{30}|\bAKIA[A-Z0-9]{16}\b"
    r"|://[^/\s:@]{0,200}:[^/\s@]{1,500}@|PRIVATE KEY-----"
    r"|--[a-z_-]{0,20}(hub.token|api.key|password)\b"
)
_BUILDS_THE_MODEL = (nesting.LIGHTNING, "hyper_parameters", "hparams_name")


def without_secrets(contents: Contents) -> Contents:
    """A copy with None in the place of each password, key or access token in the metadata."""
    found: list[str] = []

    def cleared(value: Any, place: str, is_secret: bool) -> Any:
        if isinstance(value, dict):
            return {
                key: cleared(
                    item, f"{place}/{key}", is_secret or bool(_SECRET_NAME.fullmatch(str(key)))
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [cleared(item, f"{place}/{i}", is_secret) for i, item in enumerate(value)]
        if not isinstance(value, str) or not value:
            return value
        is_token = _MAYBE_SECRET_NAME.fullmatch(place) and _OPAQUE.fullmatch(value)
        if is_secret or is_token or _SECRET_TEXT.search(value):
            found.append(place[1:])
            return None
        return value

    # A vocabulary may have any word in it, and these two describe the model.
    own = {key: contents.metadata[key] for key in contents.metadata.keys() & {"keras", nesting.KEY}}
    metadata = cleared(contents.metadata | dict.fromkeys(own), "", False) | own
    if not found:
        return contents
    warn(
        f"{contents.origin}: the credentials in its metadata are not copied: {some(found)}. "
        "To store such a value all the same, give it as metadata yourself."
    )
    return replace(contents, metadata=metadata)


def selected(
    contents: Contents, include: list[str], exclude: list[str], no_optimizer: bool
) -> Contents:
    """Applies a selection to a PyTorch checkpoint's plain values, which lie among its tensors."""
    if not _is_nested(contents):
        return contents
    optimizers = {note.optimizer for note in contents.notes.values()}

    def stays(place: str, value: Any) -> bool | None:
        is_scalar_on_top = "/" not in place and not isinstance(value, dict | list)
        if _matches(place, exclude):
            return False
        if place in optimizers or (is_scalar_on_top and contents.has_header):
            return True  # the settings of slots that stay, or a label that the user gave
        if no_optimizer and place.partition("/")[0] not in _BUILDS_THE_MODEL:
            return is_scalar_on_top and not isinstance(value, str) and not include
        if isinstance(value, dict | list) and value:
            return None
        return not include or _matches(place, include)

    values = {key: value for key, value in contents.metadata.items() if key != nesting.KEY}
    metadata = _pruned(values, "", stays)
    places = {*contents.tensors, *_places(metadata, "")}
    places |= {name[: slash.start()] for name in places for slash in re.finditer("/|^", name)}
    forms = {
        place: [form, *(key for key in keys if f"{place}/{key}".removeprefix("/") in places)]
        for place, (form, *keys) in nesting.forms_in(contents.metadata).items()
        if place in places
    }
    return replace(contents, metadata=metadata | ({nesting.KEY: forms} if forms else {}))


def for_tensors(contents: Contents, patterns: list[str]) -> list[str]:
    """The patterns, without those that are there for plain values alone."""
    places = _places(contents.metadata, "") if patterns and _is_nested(contents) else []
    return [
        pattern
        for pattern in patterns
        if not any(_matches(place, [pattern]) for place in places)
        or any(_matches(name, [pattern]) for name in contents.tensors)
    ]


def _is_nested(contents: Contents) -> bool:
    is_from_torch = contents.format == nesting.FORMAT and not contents.has_header
    return is_from_torch or nesting.KEY in contents.metadata


def _matches(place: str, patterns: list[str]) -> bool:
    return any(place == pattern or fnmatchcase(place, pattern) for pattern in patterns)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _places(value: Any, prefix: str) -> list[str]:
    return [
        place
        for key, item in _items(value)
        for place in (f"{prefix}{key}", *_places(item, f"{prefix}{key}/"))
    ]


def _pruned(value: Any, prefix: str, stays: Callable[[str, Any], bool | None]) -> Any:
    """`stays` gives None for a container whose items are to be judged one by one."""
    kept = {}
    for key, item in _items(value):
        verdict = stays(f"{prefix}{key}", item)
        item = _pruned(item, f"{prefix}{key}/", stays) if verdict is None else item
        if verdict or (verdict is None and item):
            kept[str(key)] = item
    return list(kept.values()) if isinstance(value, list) and len(kept) == len(value) else kept

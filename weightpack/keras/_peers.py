"""What the other callbacks of a `fit` have learned, such as a best loss or a patience used up."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from weightpack._core import trees
from weightpack._restore import extras

_AT_FIRST = "_weightpack_at_first"


class Peers:
    """Keeps only attributes that training changed, so settings stay as the script has them."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._by_name: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for callback in callbacks:
            counts[kind := type(callback).__name__] += 1
            self._by_name[f"{kind}/{counts[kind]}"] = callback
            if _AT_FIRST not in vars(callback):  # it may serve several stages of a training
                vars(callback)[_AT_FIRST] = _Digests(extras.state_of(callback))

    def progress(self) -> dict[str, dict[str, Any]]:
        return {
            name: vars(callback)[_AT_FIRST].changed(extras.state_of(callback))
            for name, callback in self._by_name.items()
        }

    def resume(self, progress: Mapping[str, dict[str, Any]]) -> None:
        for name in self._by_name.keys() & progress.keys():
            callback, before = self._by_name[name], dict(vars(self._by_name[name]))
            extras.set_state(callback, progress[name])
            for key, old in before.items():  # the script may hold the same list or dict
                new = vars(callback)[key]
                if new is not old and type(old) in (list, dict) and type(new) is type(old):
                    extras.set_state(old, new)
                    vars(callback)[key] = old


class _Digests:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._digests = {key: _digest(value) for key, value in state.items()}

    def changed(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {k: value for k, value in state.items() if _digest(value) != self._digests.get(k)}


def _digest(value: Any) -> bytes:
    return hashlib.sha256(trees.pack(value, "a callback").payload()).digest()

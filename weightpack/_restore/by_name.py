"""Finds a variable's tensor by name."""

from collections.abc import Mapping

from weightpack._core.errors import UsageError, some
from weightpack._dialects.keras.slots import unique
from weightpack._dialects.paths import endings_of
from weightpack._dialects.source import Source
from weightpack.names import strip_suffix


class _Index:
    """Looks up tensors by their names, with `:0` ignored, and then by their labels."""

    def __init__(self, source: Source) -> None:
        self._origin = source.origin
        self._by_stem: dict[str, list[str]] = {}
        labelled = []
        for name in source.contents.tensors:
            self._by_stem.setdefault(strip_suffix(name), []).append(name)
            if label := source.label(name):
                labelled.append((label, name))
        # Keras 3 starts a label with the name of the model, which users leave out.
        endings = unique((end, name) for label, name in labelled for end in endings_of(label))
        self._by_label = endings | unique(labelled)

    def named(self, name: str) -> str | None:
        found = self._by_stem.get(strip_suffix(name), [])
        if len(found) > 1 and name not in found:
            raise UsageError(
                f"{self._origin}: {name!r} could be any of {some(found)}. "
                "Say which with rename=, or leave the others out with weightpack.edit."
            )
        return name if name in found else next(iter(found), None)

    def labelled(self, label: str) -> str | None:
        return self._by_label.get(label)


def pair(source: Source, spellings: Mapping[str, list[str]]) -> dict[str, str]:
    """From each variable to its tensor. `spellings` has each variable's other names, best first."""
    index = _Index(source)
    owners = unique((other, name) for name, others in spellings.items() for other in others)
    aliases = {
        name: [other for other in others if other in owners and other not in spellings]
        for name, others in spellings.items()
    }
    pairs: dict[str, str] = {}
    for find in (index.named, index.labelled):
        for choices in ({name: [name] for name in spellings}, aliases):
            taken = set(pairs.values())
            claims = {
                name: next((found for s in choices[name] if (found := find(s))), None)
                for name in spellings
                if name not in pairs
            }
            sole = unique((found, name) for name, found in claims.items())
            pairs |= {name: found for found, name in sole.items() if found and found not in taken}
    return pairs

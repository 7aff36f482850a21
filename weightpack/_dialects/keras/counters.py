"""How Keras names layers and groups: for their class, with a counter from the second on."""

import re

LAYER_LISTS = ("layers", "_layers", "_layer_checkpoint_dependencies", "_operations")

_COUNTER = re.compile(r"_(\d{1,9})(?=$|[/\\])")


def snake_case(class_name: str) -> str:
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", class_name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def stem(name: str) -> str:
    """The name without Keras's counters: `dense` for `dense_2`."""
    return _COUNTER.sub("", name)


def numbered(kind: str, rank: int) -> str:
    return f"{kind}_{rank}" if rank else kind


def order(path: str) -> list[tuple[str, int]]:
    """A sort key that puts `dense` before `dense_2`, and that before `dense_10`."""
    parts = re.split(r"[/\\]", path)[:-1]
    return [(stem(part), int(m[1]) if (m := _COUNTER.search(part)) else -1) for part in parts]

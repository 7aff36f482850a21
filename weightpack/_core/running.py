"""What every framework's way of running a model on an example has in common."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from weightpack._core.errors import UsageError, WeightpackError
from weightpack._core.flow import Flow

Watcher = Callable[[Any, Any], Callable[[Any], None]]
"""Called with a layer and its arguments as it starts. Returns a function for its outputs."""


class Run(NamedTuple):
    ranks: dict[str, int]
    """For each weight, when its layer first runs. Weights of layers that never run are absent."""
    flow: Flow | None


class Order:
    """A watcher that notes when each layer first runs."""

    def __init__(self) -> None:
        self._ranks: dict[int, int] = {}

    def __call__(self, layer: Any, arguments: Any) -> Callable[[Any], None]:
        self._ranks.setdefault(id(layer), len(self._ranks))
        return lambda outputs: None

    def of_weights(self, lineages: Mapping[str, Sequence[Any]]) -> dict[str, int]:
        """The rank of each weight, given the layers from the root down to its own.

        A layer that calls none of its inner layers is taken to use their weights itself.
        Where it calls some, the others did not run.
        """
        called = {
            name: [id(layer) for layer in lineage if id(layer) in self._ranks]
            for name, lineage in lineages.items()
        }
        callers = {layer for layers in called.values() for layer in layers[:-1]}
        return {
            name: self._ranks[layers[-1]]
            for name, layers in called.items()
            if layers and (layers[-1] == id(lineages[name][-1]) or layers[-1] not in callers)
        }


@contextmanager
def trying_example() -> Iterator[None]:
    """Puts the global random states back, and blames a failure on the example."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            undo.enter_context(torch.random.fork_rng(devices))
        try:
            yield
        except WeightpackError:
            raise
        except Exception as error:
            raise UsageError(
                f"The model can't be run on the example. {type(error).__name__}: {error}\n"
                "Pass what the model is called with, batch axis included: one array, "
                "a tuple of arguments, or a dict of keywords."
            ) from error

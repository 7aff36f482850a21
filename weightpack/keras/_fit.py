"""The parts of a running `fit` that Keras hands to no callback: its input and its callbacks."""

import traceback
from typing import Any, NamedTuple

import keras

from weightpack._core.errors import UnsupportedError


class Input(NamedTuple):
    epochs: Any
    """Keras's `EpochIterator`."""

    @property
    def is_arrays(self) -> bool:
        return type(self.epochs.data_adapter).__name__ == "ArrayDataAdapter"

    def is_cut_short(self, last_batch: int) -> bool:
        """Whether the epoch still had batches after the one that began at `last_batch`."""
        total, done = self.epochs.num_batches, last_batch + self.epochs.steps_per_execution
        is_open = getattr(self.epochs._epoch_iterator, "gi_frame", None) is not None
        return is_open and (total is None or done < total)

    def skip(self, count: int) -> None:
        """Reads `count` epochs as `fit` would, since a pipeline keeps its place to itself."""
        epochs, backend = self.epochs, keras.backend.backend()
        # On PyTorch the batches come already read, and on JAX those of one execution are stacked.
        reads = {"tensorflow": epochs.steps_per_execution, "jax": 1}.get(backend, 0)
        for _ in range(count):
            if self.is_arrays and not epochs.steps_per_epoch:  # shuffled by the count of passes
                epochs.data_adapter.on_epoch_end()
                continue
            with epochs.catch_stop_iteration():
                for *_, batches in epochs:
                    for _ in range(reads):
                        next(batches)


def running_fit() -> tuple[Input, list[Any]]:
    """The input and the live list of callbacks. Keras keeps both only in `fit`'s local names."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and {"epoch_iterator", "callbacks"} <= {*frame.f_locals}:
            return Input(frame.f_locals["epoch_iterator"]), frame.f_locals["callbacks"].callbacks
    raise UnsupportedError(
        f"The callback can't find the input of a fit of Keras {keras.__version__}, so it could not "
        "resume it. In a loop of your own, use weightpack.keras.capture and restore."
    )

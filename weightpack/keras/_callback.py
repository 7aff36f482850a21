"""Saves `model.fit` after each epoch, and resumes it."""

import random
import sys
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from weightpack._archive import Archive
from weightpack._core import trees
from weightpack._core.contents import Note
from weightpack._core.errors import some
from weightpack._core.public import public
from weightpack._opening import opened
from weightpack._restore import extras, pipeline
from weightpack._restore.options import Extra, Options
from weightpack._runs.manager import CheckpointManager
from weightpack._runs.steps import Checkpoint
from weightpack._storage import PathLike
from weightpack._tracked.describing import describe
from weightpack.keras._fit import Input, running_fit
from weightpack.keras._peers import Peers

_PROCESS = "fit/process"
"""The tensor that holds what belongs to no model: callbacks and global random generators."""

_finished: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""The checkpoint at which each model's last `fit` ended."""
_passed_over: WeakKeyDictionary[Any, list[tuple[Input, int]]] = WeakKeyDictionary()
"""The input and the last epoch of each `fit` that had nothing left to do for a model."""


@public
class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves each epoch of `model.fit` to a run, and continues from the run's newest whole step.

    A step is the number of epochs done, and its metrics are that epoch's logs. The other
    callbacks of the `fit` are resumed too, and its input is read up to where it was. Keras calls
    the methods.

    Args:
        run: A `CheckpointManager`, or the folder of a run that keeps every step.
        extra: Further objects to save and restore, by name, such as a random generator.
        hyperparameters: Whether a resumed optimizer takes its saved learning rate and the like.

    Raises:
        UsageError: `run` is a file, or `extra` is not a mapping of names.
        RestoreError: In `fit`, if the run's checkpoint does not fit the model.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> import keras
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((4, 3)), np.ones((4, 2))
        >>> _ = model.fit(x, y, epochs=2, callbacks=[wp.keras.Callback("run")], verbose=0)
        >>> wp.CheckpointManager("run").steps()
        [1, 2]
    """

    def __init__(
        self,
        run: CheckpointManager | PathLike,
        *,
        extra: Extra | None = None,
        hyperparameters: bool = True,
    ) -> None:
        super().__init__()
        self._hyperparameters = hyperparameters
        self._run = run if isinstance(run, CheckpointManager) else CheckpointManager(run)
        self._extra = dict(extras.checked(extra))

    def __repr__(self) -> str:
        extra = f", with the extras {some(self._extra)}" if self._extra else ""
        return f"<Callback for {self._run!r}{extra}>"

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the run's newest whole step, if it has one.

        Args:
            logs: The metrics so far, by name.
        """
        data, callbacks = running_fit()
        # The other callbacks reset themselves as a fit begins, and change as an epoch ends.
        # So the work is done from the end of the list, wherever we stand in it.
        callbacks[:] = [c for c in callbacks if not (isinstance(c, _Last) and c.owner is self)]
        callbacks.append(_Last(self, data, callbacks))


class _Last(keras.callbacks.Callback):  # type: ignore[misc]
    """Does a `Callback`'s work in one `fit`, after all the other callbacks."""

    def __init__(self, owner: Callback, data: Input, callbacks: list[Any]) -> None:
        super().__init__()
        self.set_model(owner.model)
        self.owner, self._input, self._callbacks = owner, data, callbacks
        self._run, self._extra, self._epochs = owner._run, owner._extra, owner.params["epochs"]
        self._is_at_latest = True
        self._last_batch = 0
        self._passes = 0
        """Over the input, since this fit first began."""

    def on_train_begin(self, logs: Any = None) -> None:
        unsaved = (Callback, _Last, keras.callbacks.History, keras.callbacks.ProgbarLogger)
        others = [each for each in self._callbacks if not isinstance(each, unsaved)]
        self._peers = Peers(c for c in others if all(c is not e for e in self._extra.values()))
        self._first_randomness = _randomness()
        model, latest = self.model, self._run.latest()
        model._initial_epoch = latest and latest.step  # which fit reads, for BackupAndRestore
        ended_at = _finished.pop(model, None)
        if latest is None:
            return
        self._is_at_latest = latest.step <= self._epochs
        randomness = self._first_randomness
        # A script may fit in stages, and change the optimizer between them.
        if ended_at != str(latest.path):
            randomness = self._restore(latest, is_this_stage=self._is_at_latest)
            if any(getattr(each, "stopped_epoch", 0) for each in others):
                model._initial_epoch = self._epochs
        if model._initial_epoch < self._epochs:
            self._catch_up()
        elif ended_at != str(latest.path) and not self._input.is_arrays:
            stage = (self._input, min(latest.step, self._epochs))
            _passed_over.setdefault(model, []).append(stage)
        _set_randomness(randomness)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model._initial_epoch = None  # or it would outlive a fit that fails

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._last_batch = batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model.stop_training and self._input.is_cut_short(self._last_batch):
            self._is_at_latest = False
            return
        snapshot = describe(self.model, self.model.optimizer).snapshot()
        snapshot = extras.captured(snapshot, self._extra)
        self._passes += 1
        process = _randomness() | {
            "build": self.model.get_build_config(),
            "passes": self._passes,
            "at_first": self._first_randomness,
            "callbacks": self._peers.progress(),
        }
        snapshot.tensors[_PROCESS] = trees.pack(process, "the model's build config")
        snapshot.notes[_PROCESS] = Note("state")
        self._run.save(epoch + 1, Archive(snapshot), metrics=logs)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        if self._is_at_latest and (latest := self._run.latest()):
            _finished[self.model] = str(latest.path)

    def _restore(self, checkpoint: Checkpoint, is_this_stage: bool) -> dict[str, Any]:
        """Restores all but the input and the global generators, whose states it returns."""
        model = self.model
        with opened(checkpoint.path, self._run._storage_options) as contents:
            packed = contents.tensors.get(_PROCESS)
            process = trees.unpack(packed.read(), contents.origin) if packed else {}
            if not model.built and process.get("build"):
                model.build_from_config(process["build"])
            options = Options(
                hyperparameters=self.owner._hyperparameters,
                extra=self._extra if is_this_stage else None,
            )
            target = describe(model, model.optimizer if is_this_stage else None)
            pipeline.restore(Archive(contents), target, options)
        if is_this_stage:
            self._peers.resume(process.get("callbacks", {}))
        self._passes = min(process.get("passes", 0), checkpoint.step)
        self._first_randomness = process.get("at_first", self._first_randomness)
        return process

    def _catch_up(self) -> None:
        """Reads the input up to where it was. Earlier stages may have drawn on the same one."""
        done = 0
        for data, end in _passed_over.pop(self.model, ()):
            data.skip(end - done)
            done = max(done, end)
        _set_randomness(self._first_randomness)  # an input may shuffle itself with these
        self._input.skip(self._passes)


def _randomness() -> dict[str, Any]:
    return {name: extras.state_of(each) for name, each in _generators().items()}


def _set_randomness(states: dict[str, Any]) -> None:
    for name, generator in _generators(needs_keras="keras" in states).items():
        if name in states:
            extras.set_state(generator, states[name])


def _generators(needs_keras: bool = False) -> dict[str, Any]:
    """Those that shuffle the data, and that serve layers with no seed of their own."""
    found: dict[str, Any] = {"random": random, "numpy": np.random}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch
        found |= {"torch.cuda": torch.cuda} if torch.cuda.is_initialized() else {}
    internals = keras.src  # Keras makes its own when it is first used, and does not export it
    if needs_keras or internals.backend.common.global_state.get_global_attribute(
        "global_seed_generator"
    ):
        found["keras"] = internals.random.seed_generator.global_seed_generator()
    return found

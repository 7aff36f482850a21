"""Saves `model.fit` after each epoch, and resumes it."""

import random
import sys
import traceback
from collections.abc import Callable
from functools import partial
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

_PROCESS = "fit/process"
"""The tensor that holds what belongs to no model: the global random generators."""

_finished: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""The checkpoint at which each model's last `fit` ended."""


@public
class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves each epoch of `model.fit` to a run, and continues from the run's newest whole step.

    A step is the number of epochs done, and its metrics are that epoch's logs. Keras calls the
    methods.

    Args:
        run: A `CheckpointManager`, or the folder of a run that keeps every step.
        extra: Further objects to save and restore, by name, such as a `ReduceLROnPlateau`.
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
        self._peers = [each for each in self._extra.values() if hasattr(each, "on_epoch_end")]
        self._heard: set[int] = set()
        self._is_past_this_fit = False
        self._passes = 0
        """Over the data, since this fit first began."""
        # The other callbacks reset themselves as a fit begins, and change as an epoch ends.
        # So we act once they all have, wherever we stand in the list.
        for peer in self._peers:
            for hook, action in (("on_train_begin", self._resume), ("on_epoch_end", self._save)):
                setattr(peer, hook, partial(self._follow, peer, getattr(peer, hook), action))

    def __repr__(self) -> str:
        extra = f", with the extras {some(self._extra)}" if self._extra else ""
        return f"<Callback for {self._run!r}{extra}>"

    def set_params(self, params: dict[str, Any]) -> None:
        """Get ready for a new `fit`.

        Args:
            params: The settings of the `fit`, such as its number of epochs.
        """
        super().set_params(params)
        self._heard.clear()
        self._passes = 0

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the run's newest whole step, if it has one.

        Args:
            logs: The metrics so far, by name.
        """
        self._after_all(self, self._resume, logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Make sure that a later `fit` does not start at the epoch that this one resumed at.

        Args:
            epoch: The epoch's index, from 0.
            logs: The metrics so far, by name.
        """
        self.model._initial_epoch = None  # or it would outlive a fit that fails

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Save the epoch as a step of the run.

        Args:
            epoch: The epoch's index, from 0.
            logs: The metrics so far, by name.
        """
        self._after_all(self, self._save, epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        """Note where this `fit` ended, so that a next one goes on without a restore.

        Args:
            logs: The metrics so far, by name.
        """
        self.model._initial_epoch = None
        if not self._is_past_this_fit and (latest := self._run.latest()):
            _finished[self.model] = str(latest.path)

    def _follow(
        self,
        peer: Any,
        hook: Callable[..., None],
        action: Callable[..., None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        hook(*args, **kwargs)
        self._after_all(peer, action, *args, **kwargs)

    def _after_all(
        self, caller: Any, action: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """The callbacks of one fit share their `params`."""
        in_this_fit = {id(each) for each in (self, *self._peers) if each.params is self.params}
        if self.params is not None and id(caller) in in_this_fit:
            self._heard.add(id(caller))
            if self._heard == in_this_fit:
                self._heard.clear()
                action(*args, **kwargs)

    def _save(self, epoch: int, logs: Any = None) -> None:
        snapshot = describe(self.model, self.model.optimizer).snapshot()
        snapshot = extras.captured(snapshot, self._extra)
        process = {name: extras.state_of(each) for name, each in _generators().items()}
        self._passes += 1
        process |= {"build": self.model.get_build_config(), "passes": self._passes}
        snapshot.tensors[_PROCESS] = trees.pack(process, "the model's build config")
        snapshot.notes[_PROCESS] = Note("state")
        self._run.save(epoch + 1, Archive(snapshot), metrics=logs)

    def _resume(self, logs: Any = None) -> None:
        model, latest, epochs = self.model, self._run.latest(), self.params["epochs"]
        model._initial_epoch = latest and latest.step  # which fit reads, for BackupAndRestore
        ended_at = _finished.pop(model, None)
        self._is_past_this_fit = latest is not None and latest.step > epochs
        # A script may fit in stages, and change the optimizer between them.
        if latest is None or ended_at == str(latest.path):
            return
        self._restore(latest, is_this_stage=not self._is_past_this_fit)
        if any(getattr(peer, "stopped_epoch", 0) for peer in self._peers):
            model._initial_epoch = epochs

    def _restore(self, checkpoint: Checkpoint, is_this_stage: bool) -> None:
        model = self.model
        with opened(checkpoint.path, self._run._storage_options) as contents:
            packed = contents.tensors.get(_PROCESS)
            process = trees.unpack(packed.read(), contents.origin) if packed else {}
            if not model.built and process.get("build"):
                model.build_from_config(process["build"])
            options = Options(
                hyperparameters=self._hyperparameters, extra=self._extra if is_this_stage else None
            )
            target = describe(model, model.optimizer if is_this_stage else None)
            pipeline.restore(Archive(contents), target, options)
        if checkpoint.step < self.params["epochs"]:
            self._passes = min(process.get("passes", 0), checkpoint.step)
            _skip_passes(self._passes)
        for name, generator in _generators(needs_keras="keras" in process).items():
            if name in process:
                extras.set_state(generator, process[name])


def _skip_passes(count: int) -> None:
    """Keras shuffles by a count of the passes over the data, which only its `fit` can see."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "fit")
    if iterator := next(filter(None, (f.f_locals.get("epoch_iterator") for f in frames)), None):
        for _ in range(count):
            iterator.data_adapter.on_epoch_end()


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

"""A run's folder, under any order of events, against a model of what it should hold."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, damage, random
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import weightpack as wp
from weightpack._runs.steps import steps_of

ENDINGS = {"npz": ".npz", "h5": ".h5", "directory": ""}
STEPS = st.integers(0, 11)
STRANGERS = ["notes.txt", "step-{}.txt", "step-{}.npz.meta", "step-{}.json", "plots-{}/a.png"]


def at(step):
    return {"w": random(50, seed=step)}


def loss(step):
    return step * 7 % 12


@seed(0)
class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.whole, self.damaged, self.others = set(), set(), set()
        self.quiet = warnings.catch_warnings()
        self.quiet.__enter__()
        warnings.simplefilter("ignore", wp.WeightpackWarning)

    def teardown(self):
        self.quiet.__exit__(None, None, None)
        shutil.rmtree(self.folder)

    def path(self, step):
        return self.folder / f"step-{step}{ENDINGS[self.format]}"

    def retain(self, *spared):
        last, every, best = (self.keep[f"keep_{kind}"] for kind in ("last", "every", "best"))
        kept = {*spared, *sorted(self.whole)[-last:], *sorted(self.whole, key=loss)[:best]}
        self.whole = {step for step in self.whole if step in kept or (every and step % every == 0)}

    @initialize(format=st.sampled_from(list(ENDINGS)), step=STEPS)
    def start(self, format, step):
        self.format = format
        self.restart(3, None, 0)
        self.save(step, background=False)

    @rule(last=st.integers(1, 3), every=st.sampled_from([None, 4]), best=st.integers(0, 1))
    def restart(self, last, every, best):
        self.keep = {"keep_last": last, "keep_every": every, "keep_best": best}
        self.run = wp.CheckpointManager(self.folder, format=self.format, **self.keep)

    @rule(step=STEPS, background=st.booleans())
    def save(self, step, background):
        options = {"background": background, "overwrite": step in self.whole}
        if step < max(self.whole, default=0):
            with pytest.raises(wp.WeightpackError, match="later step"):
                self.run.save(step, at(step), **options)
            return
        with self.run:
            self.run.save(step, at(step), metrics={"loss": loss(step)}, **options)
        self.whole.add(step)
        self.damaged.discard(step)
        self.retain(step)

    @precondition(lambda self: self.whole)
    @rule()
    def prune(self):
        before, foreseen = set(self.whole), self.run.prune(dry_run=True)
        assert self.run.prune() == foreseen
        self.retain()
        assert set(foreseen) - self.damaged == before - self.whole

    @precondition(lambda self: self.whole)
    @rule(data=st.data(), ending=st.sampled_from([".npz", ".h5", "", ".safetensors", ".ckpt"]))
    def export(self, data, ending):
        step = data.draw(st.sampled_from(sorted(self.whole)))
        target = self.folder / f"step-{step}{ending}"
        if target != self.path(step):
            wp.convert(self.path(step), target, dtype="float16", overwrite=True)
            self.others.add(target.with_suffix(".ckpt.index") if ending == ".ckpt" else target)

    @precondition(lambda self: self.whole)
    @rule(data=st.data(), how=st.sampled_from(["flip", "cut", "zero", "lose"]))
    def spoil(self, data, how):
        step = data.draw(st.sampled_from(sorted(self.whole)))
        path = self.path(step)
        file = path / "weightpack.json" if path.is_dir() else path
        if how == "flip":
            damage(path, at(step)["w"])
        elif how == "cut":
            os.truncate(file, 40)
        elif how == "lose" and path.is_dir():
            file.unlink()
        else:
            file.write_bytes(bytes(file.stat().st_size))
        self.whole.remove(step)
        self.damaged.add(step)
        self.restart(*self.keep.values())

    @rule(step=STEPS, name=st.sampled_from(STRANGERS))
    def leave_a_file(self, step, name):
        path = self.folder / name.format(step)
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        self.others.add(path)

    @invariant()
    def holds_what_it_should(self):
        assert all(path.exists() for path in self.others)
        listed = {step: where.address for step, where in steps_of(self.folder, None, None)}
        assert self.whole <= set(self.run.steps()) <= set(listed) <= self.whole | self.damaged
        assert all(path == self.path(step) for step, path in listed.items())

    @invariant()
    def all_agree_on_the_newest(self):
        if not self.whole:
            for read in (self.run.latest, self.run.best, lambda: wp.load(self.folder)):
                with pytest.raises(wp.WeightpackError):
                    read()
            return
        newest, loaded = max(self.whole), wp.load(self.folder)
        assert self.run.latest().path == self.path(newest)
        assert self.run.best().step == min(self.whole, key=loss)
        assert loaded["w"].dtype != np.float16
        assert_same(loaded, at(newest))


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=20, stateful_step_count=20, deadline=None)

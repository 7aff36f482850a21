"""Runs the source's graph and the target on the caller's example, and refuses if they differ."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from weightpack._core.contents import Contents
from weightpack._core.errors import (
    StorageError,
    UnsupportedError,
    WeightpackError,
    printable,
    some,
    warn,
)
from weightpack._graph import reading
from weightpack._restore.checking import original
from weightpack._restore.checking.stretch import Stretch
from weightpack._restore.checking.verdict import Verdict, is_flat
from weightpack._restore.plan import Plan
from weightpack._restore.report import RestoreError
from weightpack._restore.resizing import Resized
from weightpack._restore.target import Changes
from weightpack._traces.alignment import Side


class _UncheckedError(Exception):
    """Why the two can't be compared."""


def check(plan: Plan, source: Contents, changes: Changes) -> None:
    try:
        verdict = _verdict(plan, source, changes)
    except _UncheckedError as reason:
        plan.report._check = " ".join(str(reason).split())
        return
    report, start = plan.report, verdict.original.start
    what = "the outputs" if verdict.outputs else f"{len(verdict.layer_errors):,} layers, no output"
    report.checked = verdict.error
    report._check = f"in {what}" + (start and f", with the example as the source's {start}")
    if verdict.agrees:
        return
    step, cause = verdict.fault()
    difference = (
        f"On the example, the target differs from {source.origin} by {verdict.error:.1e}"
        + (f", first at {step.name!r}." if step else ".")
        + "".join(f"\n{printable(line)}" for line in cause.split("\n"))
    )
    if not plan.strict:
        return warn(difference)
    error = RestoreError(f"{difference}\nNothing was assigned. If this is meant, pass check=False.")
    error.report = report
    raise error


def _verdict(plan: Plan, source: Contents, changes: Changes) -> Verdict:
    with _running_the_graph(source):
        graph = reading.read(source)
    if graph is None:
        raise _UncheckedError("the source has no graph. Name one with graph=")
    try:
        trace = plan.target.traced(plan.options.example, changes)
    except UnsupportedError as error:
        raise _UncheckedError(error) from None
    changed = _changed_weights(plan)
    port = _comparable(trace, changed)
    ran = {name for step in port.steps for name in step.weights} & plan.recipes.keys()
    mapping = {
        plan.source.stored_name(tensor): name
        for name, recipe in plan.recipes.items()
        for tensor in recipe.sources
        if name in ran or not ran
    }
    example = [value.array for value in port.values(port.trace.example)]
    best: Verdict | None = None
    with _running_the_graph(source):
        stretch = Stretch(graph, source, mapping)
        if not stretch.last:
            raise _UncheckedError("no input of the source's graph reaches the loaded weights")
        for run in original.runs(stretch, source, example):
            verdict = Verdict(run, _comparable(trace, changed), mapping)
            if verdict.agrees and (verdict.outputs or verdict.layer_errors):
                best = verdict
                break
            if best is None or len(verdict.layer_errors) > len(best.layer_errors):
                best = verdict
    assert best is not None
    if best.agrees and not best.layer_errors and all(map(is_flat, best.outputs)):
        raise _UncheckedError("no layer can be compared, and no output that varies")
    return best


@contextmanager
def _running_the_graph(source: Contents) -> Iterator[None]:
    try:
        with reading.checking(source):
            yield
    except StorageError:
        raise
    except WeightpackError as error:
        raise _UncheckedError(f"the source's graph can't be run: {error}") from None


def _changed_weights(plan: Plan) -> set[str]:
    """The target's weights that will not have the source's values."""
    resized = (name for name, value in plan.values.items() if isinstance(value, Resized))
    names = (*plan.report.missing, *plan.report.mismatched, *resized)
    return set(plan.target.contents.named("weight")).intersection(names)


def _comparable(trace: Contents, changed: set[str]) -> Side:
    """The port's trace, up to the first layer that the restore does not fill as it was."""
    port = Side(trace)
    if not changed:
        return port
    whole = {name for s in port.steps if s.build != "enclosing" for name in s.weights}
    steps = list(takewhile(lambda step: changed.isdisjoint(step.weights), port.steps))
    if not steps or not changed <= whole:
        raise _UncheckedError(f"they may depend on {some(sorted(changed))}, which are new")
    port.steps, port.trace.steps, port.trace.outputs = steps, steps, []
    return port

"""Which steps stay: a pure function of the steps and their metrics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from weightpack._core.errors import UsageError

Metrics = Mapping[int, Mapping[str, Any]]
"""Each step's metrics."""


@dataclass(frozen=True)
class Retention:
    last: int | None
    every: int | None
    best: int | None
    metric: str
    mode: str

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("every", 1), ("best", 0)):
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= least):
                raise UsageError(f"Expected {least} or more as keep_{name}, found {value!r}.")
        if self.mode not in ("min", "max"):
            raise UsageError(f'Expected "min" or "max" as the mode, found {self.mode!r}.')

    @property
    def keeps_everything(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    def ranked(self, metrics: Metrics) -> list[int]:
        """Best first, and of equals the earliest. A step with no number, or a NaN, has no rank."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * value, step) for step, value in self._values(metrics).items()]
        return [step for _, step in sorted(score for score in scores if not math.isnan(score[0]))]

    def lacks_metric(self, metrics: Metrics) -> bool:
        """Whether no step has the metric, though one should. It is then probably misspelt."""
        is_sole_rule = bool(self.best) and self.last is None and self.every is None
        return (
            bool(metrics) and (any(metrics.values()) or is_sole_rule) and not self._values(metrics)
        )

    def _values(self, metrics: Metrics) -> dict[int, float]:
        values = {step: found.get(self.metric) for step, found in metrics.items()}
        values = {s: v[0] if isinstance(v, list) and len(v) == 1 else v for s, v in values.items()}
        return {step: value for step, value in values.items() if isinstance(value, int | float)}

    def kept(self, metrics: Metrics, is_whole: Callable[[int], bool]) -> set[int]:
        """The steps to keep, from `metrics` with the oldest first.

        A damaged step stays, but does not count toward the number to keep.
        """
        if self.keeps_everything or (self.best and self.lacks_metric(metrics)):
            return set(metrics)
        kept = {step for step in metrics if self.every and step % self.every == 0}
        newest, best = list(metrics)[::-1], self.ranked(metrics)
        for queue, places in ((newest, max(1, self.last or 0)), (best, self.best or 0)):
            if places >= len(queue):  # all stay, so none need be read
                kept.update(queue)
                continue
            for step in queue:
                if not places:
                    break
                kept.add(step)
                places -= is_whole(step)
        return kept

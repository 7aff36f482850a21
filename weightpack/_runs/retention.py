"""Which steps stay: a pure function of the steps and their metrics."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from weightpack._core.errors import UsageError

Metrics = Mapping[int, Mapping[str, Any]]
"""Each step's metrics."""

_WORDS_OF_MODES = {
    "min": r"loss(es)?|err(or)?s?|cost|r?mse|msle|mae|mape|nll|perplexity|ppl|wer|cer|fid"
    r"|crossentropy",
    "max": r"acc|accuracy|auc|auroc|f1|fbeta|precision|recall|m?iou|map|bleu|rouge[12l]?|psnr"
    r"|reward|r2",
}
_INVERTING_WORDS = r"neg|negative|minus|inv|inverse|drop|gap|reduction|improvement"


@dataclass(frozen=True)
class Retention:
    last: int | None
    every: int | None
    best: int | None
    metric: str
    mode: str | None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("every", 1), ("best", 0)):
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= least):
                raise UsageError(f"Expected {least} or more as keep_{name}, found {value!r}.")
        if self.mode not in ("min", "max", None):
            raise UsageError(f'Expected "min" or "max" as the mode, found {self.mode!r}.')
        if self.best:
            self.direction()

    def direction(self) -> str:
        """The mode as given, or else as the metric's name makes clear."""
        if self.mode:
            return self.mode
        words = re.findall(r"[a-z0-9]+", str(self.metric).lower())

        def says(pattern: str) -> bool:
            return any(re.fullmatch(f"({pattern})[0-9]*", word) for word in words)

        modes = [mode for mode, pattern in _WORDS_OF_MODES.items() if says(pattern)]
        if len(modes) != 1 or says(_INVERTING_WORDS):
            raise UsageError(
                f"Can't tell whether a low or a high {self.metric!r} is best. "
                'Pass mode="min" or mode="max" (--mode in the shell).'
            )
        return modes[0]

    @property
    def keeps_everything(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    def ranked(self, metrics: Metrics) -> list[int]:
        """Best first, and of equals the earliest. A step with no number, or a NaN, has no rank."""
        sign = 1 if self.direction() == "min" else -1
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
        newest, best = list(metrics)[::-1], self.ranked(metrics) if self.best else []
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

"""Whether a port's trace agrees with one run of the original."""

import math
from collections.abc import Mapping

import numpy as np

from weightpack._restore.checking.original import Original
from weightpack._traces.alignment import Alignment, Side, have_same_weights
from weightpack._traces.causes import Diagnosis, Fault
from weightpack._traces.values import Recorded

_RTOL = 1e-4
_RTOL_WITHOUT_LAYERS = 1e-3
"""With no layers to follow, nothing shows how rounding errors grew on the way."""
_LEAST_SPREAD = 0.05


class Verdict:
    def __init__(self, original: Original, port: Side, mapping: Mapping[str, str]) -> None:
        self.original, theirs = original, Side(original.trace)
        theirs.trace.example = []  # it is the port's
        rtol = _RTOL if port.steps else _RTOL_WITHOUT_LAYERS
        self._alignment = alignment = Alignment(theirs, port, mapping, rtol, 0.0)
        self.layer_errors = [pair.output_error for pair in alignment.pairs if pair.agrees]
        """Those of the layers that agree."""
        matches = self._matches()
        theirs.trace.outputs = [stop for _, stop in matches.values()]
        port.trace.outputs = list(matches)
        self.outputs = port.values(matches)
        """Those of the port's outputs that the original has too."""
        self._diagnosis = diagnosis = Diagnosis(alignment)
        differing = [p for p in diagnosis.differing if p.a and have_same_weights(p.a, p.b)]
        # Outputs that tell little agree by chance, so then the layers have to agree too.
        is_proof = bool(self.outputs) and all(map(_tells_examples_apart, self.outputs))
        self.agrees = diagnosis.outputs_agree and (is_proof or not differing)
        errors = [error for error, _ in matches.values()] or self.layer_errors
        if diagnosis.outputs_agree and not self.agrees:
            errors = [pair.output_error for pair in differing]
        self.error = max(errors, default=math.inf)

    def fault(self) -> Fault:
        return self._diagnosis.fault() or Fault(None, "")

    def _matches(self) -> dict[str, tuple[float, str]]:
        """For each of the port's outputs, its error from the nearest of the original's, and that.

        A port may return more than the original did, such as its features or a random sample.
        """
        alignment, stops = self._alignment, self.original.stops
        theirs = dict(zip(stops, alignment.a.values(stops), strict=True))
        errors = {
            name: sorted(
                (alignment.ruler.error(other, value), stop)
                for stop, other in theirs.items()
                if (other.size, other.is_float) == (value.size, value.is_float)
            )
            for name in alignment.b.trace.outputs
            for value in alignment.b.values([name])
        }
        limit = alignment.output_limit()
        found = {name: near[0] for name, near in errors.items() if near and near[0][0] <= limit}
        covered = {layer for _, stop in found.values() for layer in stops[stop]}
        for name, near in errors.items():
            if name not in found and (rest := [e for e in near if stops[e[1]] - covered]):
                found[name] = rest[0]
        return found


def _tells_examples_apart(output: Recorded) -> bool:
    """False if it is saturated or nearly constant, or if there are too few examples to say."""
    if not output.is_float or not output.size or not output.shape or output.shape[0] < 3:
        return False
    gaps = np.diff(np.sort(output.array, axis=0), axis=0)
    spread = np.quantile(gaps, 0.5, method="lower") * len(gaps)
    return bool(spread > _LEAST_SPREAD * output.scale)


def is_flat(output: Recorded) -> bool:
    """Whether it has several values, and they lie at one or two levels."""
    levels = np.unique(np.round(output.array / (output.scale or 1), 2))
    return output.is_float and len(levels) <= 2 < output.size

"""Settings in which two layers differ, and that only a change to the model's code can mend."""

import math
from typing import Any, NamedTuple

from weightpack._core.errors import some
from weightpack._model.kinds.padding import UNSEEN, Window, sizes_in
from weightpack._model.layers import RECURRENT, Layer, Pair
from weightpack._restore.plan import Plan

_NUMBERS = ("epsilon", "norm_groups", "groups", "add_zero_attn")
_TOLERANCE = 2e-3  # TensorFlow's fused batch norm raises an epsilon of 1e-5 to 1.001e-5
# The second is how captures of format 1.1 spell it.
_SYNONYMS = {"swish": "silu", "the hard_sigmoid of Keras 2": "hard_sigmoid_keras2"}


class Difference(NamedTuple):
    saved: Any
    live: Any


def object_to(plan: Plan, pairs: list[Pair]) -> None:
    graph, lines = plan.source.stored.graph, dict[str, list[str]]()
    is_spelt_out = graph is not None and graph.form != "keras"
    for theirs, ours, _ in pairs:
        found = _of_numbers(theirs, ours) | of_window(theirs, ours)
        found |= _of_functions(theirs, ours, is_spelt_out)
        clips = Difference(*(layer.settings.get("cell_clip") for layer in (theirs, ours)))
        if clips.saved and ours.kind and clips.saved != clips.live:  # only TF1's cells can clip
            found["cell_clip"] = clips
        if any("var" in word and name in plan.transforms for word, name in ours.parts.items()):
            found.pop("epsilon", None)  # the caller may have put it into the variance
        if found:
            causes = ", ".join(f"{k} was {a} and is now {b}" for k, (a, b) in found.items())
            line = plan.target.line_for(ours, {key: each.saved for key, each in found.items()})
            lines.setdefault(f"{causes}. Write {line}", []).append(ours.path or ours.first)
    if lines:
        listed = "".join(f"\n  {some(paths, len(paths))}: {line}" for line, paths in lines.items())
        plan.object(
            f"{plan.source.origin} has layers with other settings than the target's:{listed}\n"
            "No weights make up for that",
            "Change these, or pass strict=False if you mean them to differ.",
            "So the outputs will differ.",
        )


def _stated(theirs: Layer, ours: Layer, *keys: str) -> dict[str, Difference]:
    both = (key for key in keys if key in theirs.settings and key in ours.settings)
    return {key: Difference(theirs.settings[key], ours.settings[key]) for key in both}


def _of_numbers(theirs: Layer, ours: Layer) -> dict[str, Difference]:
    return {
        key: Difference(*(int(n) if n % 1 == 0 else float(f"{n:g}") for n in both))
        for key, both in _stated(theirs, ours, *_NUMBERS).items()
        if not any(isinstance(n, str | tuple) for n in both)
        and not math.isclose(*both, rel_tol=_TOLERANCE * (key == "epsilon"))
    }


def _of_functions(theirs: Layer, ours: Layer, is_spelt_out: bool) -> dict[str, Difference]:
    stated = _stated(theirs, ours, "activation", "recurrent_activation")
    named = {k: Difference(*(_SYNONYMS.get(f, f) for f in both)) for k, both in stated.items()}
    found = {key: both for key, both in named.items() if both.saved != both.live}
    if theirs.kind in RECURRENT or "activation" not in found:
        return found
    saved, live = found["activation"]
    is_like_ours = theirs.layout == ours.layout and not is_spelt_out
    if saved == "linear":  # the source may have the function further on
        return (
            found
            if is_like_ours and (ours.layout == "torch" or "is_fused" in ours.settings)
            else {}
        )
    is_left_to_loss = live == "linear" and "is_output" in ours.settings and not is_like_ours
    return {} if is_left_to_loss else found


def of_window(theirs: Layer, ours: Layer) -> dict[str, Difference]:
    """How two convolutions differ in their strides, dilation and padding."""
    shape = ours.shapes[ours.main]
    kernel = shape[2:] if ours.layout == "torch" else shape[:-2]
    saved, live, rank = theirs.settings, ours.settings, len(kernel)
    strides, dilation = (sizes_in(saved, key, rank) for key in ("strides", "dilation"))
    if not strides or not dilation:
        return {}
    found = {}
    if (now := sizes_in(live, "strides", rank)) and now != strides:
        found["strides"] = Difference(strides, now)
    if (now := sizes_in(live, "dilation", rank)) and _spans(kernel, now) != _spans(
        kernel, dilation
    ):
        found["dilation"] = Difference(dilation, now)
    if theirs.layout == ours.layout and saved.get(UNSEEN) and live.get(UNSEEN):
        saved, live = {**saved, UNSEEN: 0}, {**live, UNSEEN: 0}  # most likely the same code
    window = Window(_spans(kernel, dilation), strides, theirs.kind == "transposed_convolution")
    if needed := window.needed(saved, live):
        is_word = isinstance(saved["padding"], str) and ours.layout != "torch"
        found["padding"] = Difference(saved["padding"] if is_word else needed, live["padding"])
    return found


def _spans(kernel: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    return tuple((size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True))

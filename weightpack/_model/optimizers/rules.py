"""Where two optimizers of one family take different steps, though their slots fit."""

from collections.abc import Iterator, Mapping

_PYTORCHS_OWN = ("dampening", "lr_decay", "maximize")


def differences(
    saved_framework: str, saved: Mapping[str, float], live_framework: str, live: Mapping[str, float]
) -> Iterator[str]:
    """Settings in use on one side, for which the other has no counterpart."""
    if (saved_framework == "torch") != (live_framework == "torch"):
        for key in _PYTORCHS_OWN:
            if value := saved.get(key) or live.get(key):
                yield f"only PyTorch has {key}={value:g}"
        if saved.get("weight_decay") and live.get("weight_decay"):
            yield "only PyTorch adds weight_decay to the gradient"
    # An optax state does not show what else is in its chain, and a file may state no settings.
    for key in ("weight_decay", "decay"):
        if saved.get(key) and key not in live and live_framework != "optax":
            yield f"only the saved one has {key}={saved[key]:g}"
        is_stated = saved_framework == "tf1" or (saved_framework != "optax" and "momentum" in saved)
        if live.get(key) and key not in saved and (is_stated or "epsilon" in saved):
            yield f"only the live one has {key}={live[key]:g}"

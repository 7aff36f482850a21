"""Differences between two layers that a change to the weights makes up for."""

import math
from functools import partial

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._model.kinds.padding import sizes_in
from weightpack._model.layers import Layer, Settings
from weightpack._model.values import derived
from weightpack._restore.axes import Filling

RESHAPES = {"flatten": "follows a flatten", "unflatten": "feeds a reshape to an image"}
_USUAL_ORDERS = {"tf": "channels_last", "flax": "channels_last", "torch": "channels_first"}


def rearrange(filling: Filling) -> None:
    theirs, ours, _ = filling.pair
    if theirs.layout == "given":  # made by hand for this very model
        return
    _turn_for_product(filling)
    _shift_forget_bias(filling)
    _deal_rows(filling)
    for key in RESHAPES:
        if key in theirs.settings or key in ours.settings:
            _reorder_features(filling, key)


def _turn_for_product(filling: Filling) -> None:
    """A graph's variable lies as its product wants it, which only the graph says."""
    theirs, ours, _ = filling.pair
    if ours.kind is None and theirs.kind == "dense" and "transpose_b" in ours.settings:
        is_turned = theirs.layout != "torch" and bool(theirs.settings.get("outputs_first"))
        if (is_turned != (ours.main in filling.turned)) != bool(ours.settings["transpose_b"]):
            filling.values[ours.main] = filling.values[ours.main].transposed()


def _shift_forget_bias(filling: Filling) -> None:
    """Between two TF1 cells, whose third gate is the forget gate. A conversion does the others."""
    saved, live = (layer.settings.get("forget_bias") for layer in filling.pair[:2])
    if saved is None or live is None or saved == live:
        return
    for word, value in filling.values.items():
        if word in ("bias", "biases") and value.source is not None:
            shift = np.repeat([0, 0, saved - live, 0], math.prod(value.shape) // 4)
            filling.values[word] = value.shifted(shift)


def _deal_rows(filling: Filling) -> None:
    """A table that is partitioned by "mod" has its ids dealt out to the partitions in turn."""
    theirs, ours, _ = filling.pair
    saved, live = _hands(theirs), _hands(ours)
    shape = filling.values[ours.main].shape
    if theirs.kind == "embedding" and saved and live and saved != live and shape:
        ids = (np.argsort(np.arange(shape[0]) % n, kind="stable") for n in (saved, live))
        _move(filling, ours.main, 0, *ids)


def _hands(layer: Layer) -> int | None:
    """To how many partitions the ids are dealt. It is 1 if they lie in order."""
    count, strategy = layer.settings.get("partitions", 1), layer.settings.get("partition_strategy")
    return 1 if count == 1 or strategy == "div" else int(count) if strategy == "mod" else None


def _reorder_features(filling: Filling, key: str) -> None:
    theirs, ours, _ = filling.pair
    axes = _feature_axes(filling, key)
    if not axes:
        return
    size = next(filling.values[word].shape[axis] for word, axis in axes.items())
    channels = _channels(theirs.settings, key) or _channels(ours.settings, key)
    saved, live = (_order(layer.settings, key, size, channels) for layer in (theirs, ours))
    if saved is not None and live is not None:
        for word, axis in axes.items():
            _move(filling, word, axis, saved, live)
    elif why := _doubt(theirs, ours, key, size, saved, live):
        for word in axes:
            filling.values[word] = filling.values[word].refused(f"it {RESHAPES[key]}, and {why}")


def _doubt(
    theirs: Layer, ours: Layer, key: str, size: int, saved: Array | None, live: Array | None
) -> str | None:
    """Why the features can't be left as they are, where a side does not state their order."""
    if theirs.layout == ours.layout or theirs.layout not in _USUAL_ORDERS:
        return None
    silent, told, order = (ours, theirs, saved) if key in theirs.settings else (theirs, ours, live)
    usual = _USUAL_ORDERS.get(silent.layout or "")
    if order is None:
        may_be_one_pixel = told.layout == "torch" and key not in silent.settings
        is_as_usual = may_be_one_pixel or told.settings[key] == usual
    else:
        expected = _order({key: usual}, key, size, _channels(told.settings, key))
        is_as_usual = expected is not None and np.array_equal(order, expected)
    if is_as_usual:
        return None
    if silent is ours and told.settings[key] != "other":
        return (
            "nothing shows whether this model has the channels first or last there: pass example= "
            "so that a PyTorch or Keras model can be run, or order it yourself with transforms="
        )
    return (
        "the source does not say whether it has the channels first or last there: name its graph "
        "with graph=, or order it yourself with transforms="
    )


def _feature_axes(filling: Filling, key: str) -> dict[str, int]:
    """For each part that has an entry for each feature of the image, the axis of those."""
    ours = filling.pair.ours
    shapes = {w: v.shape for w, v in filling.values.items() if v and not v.problem}
    vectors = {word: 0 for word, shape in shapes.items() if len(shape) == 1 and shape[0] > 1}
    if len(ours.shapes[ours.main]) < 2:
        return vectors
    if len(shapes.get(ours.main, ())) != 2:
        return {}
    is_turned = ours.settings.get("outputs_first") or ours.settings.get("transpose_b")
    inputs = int(
        bool(is_turned or (ours.layout == "torch" and "inputs_first" not in ours.settings))
    )
    return {ours.main: inputs} if key == "flatten" else {ours.main: 1 - inputs, **vectors}


def _channels(settings: Settings, key: str) -> int | None:
    shape, end = settings.get(f"{key}_shape"), {"channels_first": 0, "channels_last": -1}
    if not isinstance(shape, tuple) or not shape or settings.get(key) not in end:
        return settings.get(f"{key}_channels")
    return (sizes_in({key: (shape[end[settings[key]]],)}, key, 1) or (None,))[0]


def _order(settings: Settings, key: str, size: int, channels: int | None) -> Array | None:
    """For each feature, its place in the image with the channels last. None if that is unknown."""
    if (places := settings.get(f"{key}_places")) is not None:
        return places if np.shape(places) == (size,) else None
    if not channels or size % channels:
        return None
    image = np.arange(size).reshape(-1, channels)
    orders = {"channels_last": image, "channels_first": image.T}
    return orders[settings[key]].ravel() if settings.get(key) in orders else None


def _move(filling: Filling, word: str, axis: int, saved: Array, live: Array) -> None:
    """`saved` and `live` say what each side keeps at each place along the axis."""
    value = filling.values[word]
    if value.shape[axis] == len(saved) and not np.array_equal(saved, live):
        take = partial(np.take, indices=np.argsort(saved)[live], axis=axis)
        filling.values[word] = derived(take, [value], value.shape)

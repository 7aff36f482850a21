"""What a live Keras model says of each layer's window and neighbors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from weightpack._core.arrays import as_tensor
from weightpack._graph.activations import ACTIVATIONS
from weightpack._model.kinds.padding import UNSEEN, Padding
from weightpack._restore.target import Facts
from weightpack._tracked import running
from weightpack._tracked.variables import inherits

Layers = list[tuple[Any, list[str]]]
"""Each layer with the names of its own variables."""

_CONVOLUTIONS = ("Conv", "BaseConv", "BaseConvTranspose", "BaseDepthwiseConv", "BaseSeparableConv")
_NORMS = ("BatchNormalization", "BatchNormalizationBase", "LayerNormalization", "RMSNormalization")
_BY_FEATURE = ("Dense", "PReLU", *_NORMS)
_FUNCTIONS = {"LeakyReLU": "leaky_relu", "ELU": "elu", "Softmax": "softmax"}
_ELEMENTWISE = (*_FUNCTIONS, *_NORMS, "Activation", "ReLU", "PReLU", "Dropout", "GaussianNoise")
_RESHAPES = ("Flatten", "Reshape")
_PADS, _CROPS = ([f"{stem}{n}D" for n in (1, 2, 3)] for stem in ("ZeroPadding", "Cropping"))
_KEYWORDS = {"dilation": "dilation_rate", "norm_groups": "groups"}


def stated(model: Any, layers: Layers) -> Facts:
    firsts, lasts = (
        {id(_maker(tensor)) for tensor in getattr(model, end, None) or () if _is_symbolic(tensor)}
        if inherits(model, "Model")
        else set()
        for end in ("inputs", "outputs")
    )
    users: dict[int, list[Any]] = {}
    for layer, _ in layers:
        for node in getattr(layer, "_outbound_nodes", ()):
            user = getattr(node, "operation", None) or node.layer
            if _maker(_input(user)) is layer or _input(user) is None:
                users.setdefault(id(layer), []).append(user)
    found: Facts = {}
    for layer, names in layers:
        if names and inherits(layer, *_CONVOLUTIONS, *_BY_FEATURE):
            later = list(_only_users(layer, users))
            found[names[-1]] = _activation(layer, later, is_output=id(layer) in lasts)
            is_window = inherits(layer, *_CONVOLUTIONS)
            facts = (
                _window(layer, later, firsts) if is_window else _flatten(layer) | _unflatten(later)
            )
            found[names[0]] = found.get(names[0], {}) | facts
    return found


def _input(layer: Any) -> Any:
    """The symbolic tensor that a layer was last called on, if that was a single one."""
    nodes = getattr(layer, "_inbound_nodes", None)
    given = nodes[-1].input_tensors if nodes else None
    given = given[0] if isinstance(given, list) and len(given) == 1 else given
    return given if _is_symbolic(given) else None


def _is_symbolic(tensor: Any) -> bool:
    return hasattr(tensor, "_keras_history")


def _maker(tensor: Any) -> Any:
    """The layer that made a symbolic tensor, be it inside a nested model."""
    if tensor is None:
        return None
    layer, _, index = tensor._keras_history
    outputs = getattr(layer, "outputs", None) if inherits(layer, "Model") else None
    return _maker(outputs[index]) if outputs else layer


def _only_users(layer: Any, users: Mapping[int, list[Any]]) -> Iterator[Any]:
    """The layers that follow, as far as the model does not branch."""
    seen = {id(layer)}
    while len(found := {id(each): each for each in users.get(id(layer), ())}) == 1:
        [layer] = found.values()
        if id(layer) in seen:
            return
        seen.add(id(layer))
        yield layer
        if not inherits(layer, *_ELEMENTWISE, *_RESHAPES):
            return


def _function(layer: Any) -> str | None:
    if inherits(layer, "ReLU"):
        is_plain = not layer.negative_slope and not layer.threshold
        limit = None if layer.max_value is None else float(layer.max_value)
        return {None: "relu", 6.0: "relu6"}.get(limit) if is_plain else None
    function = getattr(layer, "activation", None)
    if function is None or "keras" not in getattr(function, "__module__", ""):
        return _FUNCTIONS.get(type(layer).__name__)
    name = getattr(function, "__name__", "").replace("swish", "silu")
    name += "_keras2" * (name == "hard_sigmoid" and not inherits(layer, "Operation"))
    return name if name in (*ACTIVATIONS, *_FUNCTIONS.values()) else None


def _activation(layer: Any, later: list[Any], is_output: bool) -> dict[str, Any]:
    if hasattr(layer, "activation") and _function(layer) != "linear":
        return {"activation": _function(layer), "is_fused": 1}
    if is_output:
        return {} if later else {"activation": "linear", "is_output": 1}
    if later and inherits(later[0], "Dense", *_CONVOLUTIONS, *_NORMS):
        return {"activation": "linear"}
    is_function = later and inherits(later[0], "Activation", "ReLU", *_FUNCTIONS)
    return {"activation": _function(later[0])} if is_function else {}


def _pairs(amounts: Any) -> Padding:
    return tuple(map(tuple, np.reshape(amounts, (-1, 2)).tolist()))


def _window(layer: Any, later: list[Any], firsts: set[int]) -> dict[str, Any]:
    rank, given = len(layer.kernel_size), _input(layer)
    strides, dilation = tuple(layer.strides)[:rank], tuple(layer.dilation_rate)[:rank]
    facts: dict[str, Any] = {"strides": strides, "dilation": dilation, "padding": layer.padding}
    is_transposed, maker = hasattr(layer, "output_padding"), _maker(given)
    if layer.padding == "causal":
        facts["padding"] = (((layer.kernel_size[0] - 1) * dilation[0], 0),)
    if inherits(maker, *_PADS) and not is_transposed:
        is_alone = layer.padding == "valid" and _input(maker) is not None
        facts["padding"], given = _pairs(maker.padding) if is_alone else None, _input(maker)
    if given is not None:
        sizes = given.shape[2:] if layer.data_format == "channels_first" else given.shape[1:-1]
        facts["input_size"] = tuple(sizes)
    if getattr(layer, "output_padding", None) or (later and inherits(later[-1], *_CROPS)):
        facts["padding"] = None
    neighbors = [maker, *later[-1:]]
    is_seen = all(inherits(each, "Layer") and not _is_code(each) for each in neighbors)
    is_nested = inherits(maker, "InputLayer") and id(maker) not in firsts
    return facts | {UNSEEN: None if is_seen and not is_nested else 1}


def _is_code(layer: Any) -> bool:
    """Whether the layer may do anything at all."""
    is_stock = "keras." in type(layer).__module__
    return not is_stock or inherits(layer, "Lambda", "TFOpLambda", "Model")


def _channel_axis(layer: Any) -> int | None:
    """Where the image that a layer takes or makes has its channels, if it says."""
    is_spatial = hasattr(layer, "data_format") and not inherits(layer, "Flatten")
    return (1 if layer.data_format == "channels_first" else -1) if is_spatial else None


def _flatten(layer: Any) -> dict[str, Any]:
    given = _input(layer)
    while inherits(_maker(given), *_ELEMENTWISE):
        given = _input(_maker(given))
    flatten = _maker(given)
    if not inherits(flatten, *_RESHAPES) or len(given.shape) != 2:
        return {}
    if (image := _input(flatten)) is None:
        return {}
    axes, maker = list(range(1, len(image.shape))), _maker(image)
    if getattr(flatten, "data_format", None) == "channels_first":
        axes = [*axes[1:], 1]
    shape = tuple(image.shape[axis] for axis in axes)
    while inherits(maker, *_ELEMENTWISE, "Permute", "Merge", "_Merge"):
        axes = [maker.dims[axis - 1] for axis in axes] if inherits(maker, "Permute") else axes
        first = maker._inbound_nodes[-1].input_tensors
        maker = _maker(first[0] if isinstance(first, list) else first)
    return _order("flatten", axes, shape, _channel_axis(maker))


def _unflatten(later: list[Any]) -> dict[str, Any]:
    reshapes = [each for each in later if inherits(each, *_RESHAPES)]
    if len(reshapes) != 1 or (given := _input(reshapes[0])) is None or len(given.shape) != 2:
        return {}
    shape = tuple(getattr(reshapes[0], "target_shape", ()))
    return _order("unflatten", list(range(1, len(shape) + 1)), shape, _channel_axis(later[-1]))


def _order(
    key: str, axes: list[int], shape: tuple[int, ...], channel: int | None
) -> dict[str, Any]:
    """`axes` are the image's, in the order in which they are flattened."""
    if channel is None or sum(size != 1 for size in shape) < 2:
        return {}
    channel %= len(axes) + 1
    space = sorted(set(axes) - {channel})
    orders = {(channel, *space): "channels_first", (*space, channel): "channels_last"}
    return {key: orders.get(tuple(axes), "other"), f"{key}_shape": shape}


def observed(model: Any, layers: Layers, example: Any) -> Facts:
    """Finds a subclassed model's flattens and reshapes, by the values on either side of them."""
    if inherits(model, "Functional", "Sequential") or not layers:
        return {}
    names = {id(layer): own[0] for layer, own in layers if own}
    found: Facts = {}
    image: list[Any] = []  # the latest, with its channels last
    features: list[Any] = []  # the latest flat values, and the layers that made them
    flat: dict[str, Any] = {}

    def watch(layer: Any, arguments: Any) -> Callable[[Any], None]:
        channel, given = _channel_axis(layer), _array(next(iter(arguments[0]), None))
        if given.ndim == 2 and image:
            flat.update(_order_by_values("flatten", given, image[0]))
        if given.ndim == 2 and id(layer) in names:
            found[names[id(layer)]] = dict(flat)
        if given.ndim > 2 and features and (channel or inherits(layer, *_ELEMENTWISE)):
            order = _order_by_values(
                "unflatten", features[0], np.moveaxis(given, channel or -1, -1)
            )
            for name in features[1:]:
                found[name] = found.get(name, {}) | order

        def finish(outputs: Any) -> None:
            made, own = _array(outputs), [names[id(layer)]] if id(layer) in names else []
            if made.ndim > 2 and (channel or (image and inherits(layer, *_ELEMENTWISE))):
                image[:], features[:] = [np.moveaxis(made, channel or -1, -1)], []
            elif made.ndim == 2 and inherits(layer, "Dense"):
                image[:], features[:] = [], [made, *own]
                flat.clear()
            elif made.ndim == 2 and features and inherits(layer, *_ELEMENTWISE):
                features[:] = [made, *features[1:], *own]

        return finish

    running.run(model, example, watch)
    return found


def _array(value: Any) -> Any:
    is_dense = hasattr(value, "__array__") and not hasattr(value, "row_splits")
    return as_tensor(value, "A layer's value").read() if is_dense else np.zeros(())


def _order_by_values(key: str, flat: Any, image: Any) -> dict[str, Any]:
    orders = {"channels_last": image, "channels_first": np.moveaxis(image, -1, 1)}
    fitting = [name for name, each in orders.items() if np.array_equal(each.ravel(), flat.ravel())]
    if len(fitting) != 1:
        return {}
    return {key: fitting[0], f"{key}_shape": orders[fitting[0]].shape[1:]}


def line_for(layer: Any, settings: Mapping[str, Any]) -> str:
    keywords, front, back = dict(settings), "", ""
    if isinstance(padding := keywords.get("padding"), tuple):
        amounts, keywords["padding"] = padding if len(padding) > 1 else padding[0], "valid"
        if hasattr(layer, "output_padding"):
            back = f", Cropping{len(padding)}D({amounts})"
        elif np.any(padding):
            front = f"ZeroPadding{len(padding)}D({amounts}), "
    named = (f"{_KEYWORDS.get(key, key)}={value!r}" for key, value in keywords.items())
    kind = type(layer).__name__.removesuffix("Cell")
    return f"{front}{kind}({', '.join(['...', *named])}){back}"

"""What a `Sequential` says of each layer's neighbors, and how a layer is written."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from torch import nn

from weightpack._model.kinds.padding import UNSEEN, Padding, added
from weightpack._model.layers import Layer
from weightpack._restore.target import Facts
from weightpack.torch._running import lineage

ByModule = dict[Any, dict[str, Any]]

_ACTIVATIONS = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "leaky_relu": "LeakyReLU",
    "elu": "ELU",
    "selu": "SELU",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "silu": "SiLU",
    "mish": "Mish",
    "gelu": "GELU",
    "softmax": "Softmax",
    "hard_sigmoid": "Hardsigmoid",
    "hard_silu": "Hardswish",
}
_FUNCTIONS = {name: function for function, name in _ACTIVATIONS.items()}
_NORMS = ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
_ELEMENTWISE = (*_FUNCTIONS, *_NORMS, "PReLU")
_SPATIAL = ("MaxPool", "AvgPool", "Adaptive", "Upsampl", "ZeroPad", "Reflection", "LocalResponse")
_KEYWORDS = {"epsilon": "eps", "strides": "stride", "norm_groups": "num_groups"}
_POSITIONAL = ("in_channels", "out_channels", "kernel_size", "num_features", "normalized_shape")


def by_tensor(root: Any, layers: list[Layer], find: Callable[[Any], ByModule]) -> Facts:
    found = find(root)
    modules = {layer.first: lineage(root, layer.first)[-1] for layer in layers if layer.kind}
    return {name: found[module] for name, module in modules.items() if module in found}


def stated(root: Any) -> ByModule:
    found: ByModule = {
        module: {"padding": _own_padding(module), UNSEEN: 1}
        for module in root.modules()
        if isinstance(module, nn.modules.conv._ConvNd)
    }
    chains = [module for module in root.modules() if _is_chain(module)]
    inner = {member for chain in chains for member in chain}
    for chain in (chain for chain in chains if chain not in inner):
        steps = list(_steps(chain))
        for index, module in enumerate(steps):
            before, after = steps[:index][::-1], steps[index + 1 :]
            facts = _activation(after) | _flatten(module, before) | _unflatten(module, after)
            if _name(module).startswith("Conv"):
                facts |= _padding(module, before, after, is_whole=chain is root)
            found[module] = found.get(module, {}) | facts
    return found


def _is_chain(module: Any) -> bool:
    return type(module).forward is nn.Sequential.forward


def _name(module: Any) -> str:
    """The name of a module's class, if it computes what PyTorch's class of that name does."""
    is_stock = getattr(type(module).forward, "__module__", "").startswith("torch.nn.modules.")
    stock = (c for c in type(module).__mro__ if c.__module__.startswith("torch.nn.modules."))
    return next(stock).__name__.removeprefix("Lazy") if is_stock else ""


def _steps(chain: Any) -> Iterator[Any]:
    for module in filter(lambda each: each is not None, chain):
        if _is_chain(module):
            yield from _steps(module)
        elif "Dropout" not in _name(module) and _name(module) != "Identity":
            yield module


def _past(modules: Sequence[Any], names: tuple[str, ...]) -> Sequence[Any]:
    """The modules from the first that is of none of these classes."""
    return modules[sum(1 for _ in takewhile(lambda m: _name(m).startswith(names), modules)) :]


def _activation(after: Sequence[Any]) -> dict[str, Any]:
    name = _name(after[0]) if after else ""
    if name in _FUNCTIONS:
        is_approximate = getattr(after[0], "approximate", "") == "tanh"
        return {"activation": _FUNCTIONS[name] + "_tanh" * is_approximate}
    return {"activation": "linear"} if name.startswith(("Linear", "Conv", *_NORMS)) else {}


def _flatten(module: Any, before: Sequence[Any]) -> dict[str, Any]:
    if not _name(module).startswith(("Linear", "PReLU", *_NORMS)):
        return {}
    flatten, *earlier = _past(before, _ELEMENTWISE) or [module]
    if _name(flatten) != "Flatten" or (flatten.start_dim, flatten.end_dim) != (1, -1):
        return {}
    maker, *_ = _past(earlier, (*_ELEMENTWISE, *_SPATIAL)) or [module]
    if _name(maker).startswith("Conv"):
        return {"flatten": "channels_first", "flatten_shape": (maker.out_channels, None)}
    is_pooled = any(_name(each).startswith(_SPATIAL) for each in _past(earlier, _ELEMENTWISE)[:1])
    return {"flatten": "channels_first"} if is_pooled else {}


def _unflatten(module: Any, after: Sequence[Any]) -> dict[str, Any]:
    if not _name(module).startswith(("Linear", "PReLU", *_NORMS)):
        return {}
    unflatten, *later = _past(after, _ELEMENTWISE) or [module]
    user, *_ = _past(later, _ELEMENTWISE) or [module]
    if _name(unflatten) != "Unflatten" or not _name(user).startswith(("Conv", *_SPATIAL)):
        return {}
    shape = tuple(unflatten.unflattened_size)
    is_image = all(isinstance(size, int) for size in shape) and math.prod(shape) != shape[0]
    return {"unflatten": "channels_first", "unflatten_shape": shape} if is_image else {}


def _own_padding(module: Any) -> Padding:
    """Only zeros count. A mirrored border is part of the input, as it is in other frameworks."""
    if module.padding_mode != "zeros":
        return ((0, 0),) * len(module.kernel_size)
    extra = module.output_padding
    return in_pairs(module.padding, module.kernel_size, module.dilation, extra)


def in_pairs(
    padding: str | Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    extra: Sequence[int],
) -> Padding:
    """A convolution's padding. `extra` is a transposed one's `output_padding`."""
    if not isinstance(padding, str):
        return tuple((each, each - more) for each, more in zip(padding, extra, strict=True))
    totals = ((k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True))
    return tuple((total // 2, total - total // 2) for total in totals)


def by_axis(amounts: Sequence[int], rank: int) -> Padding:
    """From the amounts of `F.pad`, which start at the last axis."""
    padded = [*amounts, *[0] * 2 * rank]
    return tuple((int(padded[2 * i]), int(padded[2 * i + 1])) for i in reversed(range(rank)))


def _zeros_of(modules: Sequence[Any], rank: int) -> Padding:
    is_pad = modules and _name(modules[0]).startswith(("ZeroPad", "ConstantPad"))
    return by_axis(modules[0].padding if is_pad and not modules[0].value else (), rank)


def _padding(
    module: Any, before: Sequence[Any], after: Sequence[Any], is_whole: bool
) -> dict[str, Any]:
    rank, padding = len(module.kernel_size), _own_padding(module)
    later = _past(after, _ELEMENTWISE)
    crops = [(min(a, 0), min(b, 0)) for a, b in _zeros_of(later, rank)]
    if module.transposed:
        padding = added(padding, tuple((-a, -b) for a, b in crops))
    else:
        cropped = tuple((a * s, b * s) for (a, b), s in zip(crops, module.stride, strict=True))
        zeros = tuple((max(a, 0), max(b, 0)) for a, b in _zeros_of(before, rank))
        padding = added(added(padding, zeros), cropped)
    is_seen = all(_name(side[0]) if side else is_whole for side in (before, later))
    return {"padding": padding, UNSEEN: None if is_seen else 1}


def line_for(module: Any, settings: Mapping[str, Any]) -> str:
    keywords, front, back = dict(settings), "", ""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        if getattr(module, "nonlinearity", None) and settings["activation"] in ("relu", "tanh"):
            return f"{type(module).__name__}(..., nonlinearity={settings['activation']!r})"
        return f"a cell of your own, since {type(module).__name__} has no such setting"
    if function := keywords.pop("activation", None):
        other = "GELU('tanh')" if function == "gelu_tanh" else function
        called = f"{_ACTIVATIONS[function]}()" if function in _ACTIVATIONS else other
        back = " with no activation after it" if function == "linear" else f", {called}"
    if padding := keywords.get("padding"):
        amounts = tuple(amount for pair in reversed(padding) for amount in pair)
        keywords["padding"] = tuple(before for before, _ in padding)
        if module.transposed and all(before >= after for before, after in padding):
            keywords["output_padding"] = tuple(before - after for before, after in padding)
        elif module.transposed:
            keywords |= {"padding": 0, "output_padding": 0}
            back = f", ZeroPad{len(padding)}d({tuple(-amount for amount in amounts)}){back}"
        elif any(before != after for before, after in padding):
            front, keywords["padding"] = f"ZeroPad{len(padding)}d({amounts}), ", 0
    if isinstance(module, nn.modules.conv._ConvNd):
        own = {"strides": module.stride, "dilation": module.dilation, "groups": (module.groups,)}
        kept = {k: v[0] if k == "groups" else v for k, v in own.items() if set(v) != {1}}
        keywords = kept | ({"padding": module.padding} if any(module.padding) else {}) | keywords
    sizes = [_short(getattr(module, key)) for key in _POSITIONAL if hasattr(module, key)]
    named = (f"{_KEYWORDS.get(key, key)}={_short(value)}" for key, value in keywords.items())
    return f"{front}{type(module).__name__}({', '.join([*(sizes or ['...']), *named])}){back}"


def _short(value: Any) -> str:
    return repr(value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value)

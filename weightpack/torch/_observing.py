"""Runs a module to see what its `forward` does between the layers: how it flattens and pads.

Each output of a layer gets a twin that holds the place of each element. Whatever rearranges the
output rearranges the twin, so the next layer can read off the order in which things reach it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from weightpack._model.kinds.padding import UNSEEN, Padding, added
from weightpack.torch import _running
from weightpack.torch._wiring import ByModule, by_axis, in_pairs

_REARRANGING = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "flip", "roll"),
    "__get__",  # such as `.mT`
}
_SPATIAL = ("pool", "interpolate", "upsample", "pad", "pixel_shuffle")
_CROPPING = ("__getitem__", "narrow")
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_CONVOLUTION[:5], "output_padding", "groups", "dilation")


class _Twin(NamedTuple):
    places: Any
    makers: tuple[Any, ...]
    """The convolution, or the dense layer and the norms after it, that the values come from."""
    channels: int | None
    """Their number if `places` counts through an image, with its channels last."""


def observed(root: Any, example: Any) -> ByModule:
    observer = _Observer()
    with observer:
        _running.run(root, example, observer.watch)
    return observer.found


class _Observer(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.found: ByModule = {}
        self._running: list[Any] = []
        self._twins: Any = WeakIdKeyDictionary()
        self._pads: Any = WeakIdKeyDictionary()

    def watch(self, module: Any, arguments: Any) -> Callable[[Any], None]:
        self._running.append(module)
        return lambda outputs: self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = result[0] if isinstance(result, tuple) and result else result
        if self._running and args and torch.is_tensor(made) and made.ndim > 1 and made.numel():
            self._follow(func, args, kwargs or {}, made)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, made: Any) -> None:
        name, module = getattr(func, "__name__", ""), self._running[-1]
        inputs = args[0] if isinstance(args[0], list | tuple) else args
        given = next((x for x in inputs if torch.is_tensor(x) and x in self._twins), None)
        twin = None if given is None else self._twins[given]
        if name.startswith("conv") and name.endswith("d"):
            self._note_window(module, name, args, kwargs)
            self._note_image(twin)
            self._twins[made] = _image(made, (module,))
        elif name == "linear":
            self._note_features(module, twin)
            places = torch.arange(made.numel(), dtype=torch.int32).view(made.shape)
            self._twins[made] = _Twin(places, (module,), None)
        elif any(word in name for word in _SPATIAL):
            self._note_image(twin)
            if name == "pad":
                self._note_pad(twin, args, kwargs, made)
            if not twin or not twin.channels or _is_channels_first(twin):
                self._twins[made] = _image(made, twin.makers if twin and twin.channels else ())
        elif twin is None:
            return
        elif name in _REARRANGING and given is args[0]:
            if made.dtype == given.dtype and made.numel() == given.numel():
                places = func(twin.places, *args[1:], **kwargs)
                self._twins[made] = twin._replace(places=places.contiguous())
        elif made.shape == twin.places.shape and name not in ("einsum", "matmul", *_CROPPING):
            if made.ndim == 2 and ("norm" in name or name == "prelu"):
                self._note_features(module, twin)
                twin = twin if twin.channels else twin._replace(makers=(*twin.makers, module))
            self._twins[made] = twin
        elif twin.channels and made.ndim == twin.places.ndim > 2 and _is_channels_first(twin):
            if name in _CROPPING and made.shape[2:] != twin.places.shape[2:]:
                self._forget_padding(twin)
            self._twins[made] = _image(made, twin.makers)
        elif name in _CROPPING and made.shape == twin.places.shape:
            self._twins[made] = twin

    def _note(self, module: Any, facts: dict[str, Any]) -> None:
        self.found[module] = self.found.get(module, {}) | facts

    def _note_features(self, module: Any, twin: _Twin | None) -> None:
        if twin and twin.channels and twin.places.ndim == 2:
            self._note(module, _order("flatten", twin.places[0], twin.channels))

    def _note_image(self, twin: _Twin | None) -> None:
        if twin and not twin.channels and twin.places.ndim > 2:
            places = twin.places[0].movedim(0, -1).flatten().argsort()
            for module in twin.makers:
                if getattr(module, "out_features", len(places)) == len(places):
                    self._note(module, _order("unflatten", places, twin.places.shape[1]))

    def _note_pad(self, twin: _Twin | None, args: Any, kwargs: Any, made: Any) -> None:
        given = dict(zip(("input", "pad", "mode", "value"), args, strict=False)) | kwargs
        if min(given["pad"], default=0) < 0 and twin:
            self._forget_padding(twin)
        elif given.get("mode", "constant") == "constant" and not given.get("value"):
            self._pads[made] = added(self._zeros(args[0]), by_axis(given["pad"], made.ndim - 2))

    def _zeros(self, tensor: Any) -> Padding:
        return self._pads.get(tensor) or by_axis((), tensor.ndim - 2)

    def _forget_padding(self, twin: _Twin) -> None:
        for module in twin.makers:
            self._note(module, {"padding": None})

    def _note_window(self, module: Any, name: str, args: Any, kwargs: Any) -> None:
        is_transposed = "transpose" in name
        given = dict(zip(_TRANSPOSED if is_transposed else _CONVOLUTION, args, strict=False))
        given, image = given | kwargs, args[0]
        kernel = given["weight"].shape[2:]
        if not isinstance(module, nn.modules.conv._ConvNd) or image.ndim != len(kernel) + 2:
            return

        def per_axis(key: str, default: int) -> Any:
            value = given.get(key, default)
            sizes = (value,) if isinstance(value, int) else value
            return value if isinstance(value, str) else tuple(sizes) * (len(kernel) // len(sizes))

        dilation, extra = per_axis("dilation", 1), per_axis("output_padding", 0)
        padding = in_pairs(per_axis("padding", 0), kernel, dilation, extra)
        zeros = by_axis((), len(kernel)) if is_transposed else self._zeros(image)
        sizes = tuple(n - sum(pair) for n, pair in zip(image.shape[2:], zeros, strict=True))
        facts = {"strides": per_axis("stride", 1), "dilation": dilation, "input_size": sizes}
        self._note(module, facts | {"padding": added(padding, zeros), UNSEEN: None})


def _image(tensor: Any, makers: tuple[Any, ...]) -> _Twin:
    """The twin of a tensor that has its channels first."""
    batch, channels, *sizes = tensor.shape
    places = torch.arange(tensor.numel(), dtype=torch.int32).view(batch, *sizes, channels)
    return _Twin(places.movedim(-1, 1).contiguous(), makers, channels)


def _is_channels_first(twin: _Twin) -> bool:
    return bool(torch.equal(twin.places, _image(twin.places, ()).places))


def _order(key: str, places: Any, channels: int) -> dict[str, Any]:
    if not torch.equal(places.sort().values.long(), torch.arange(len(places))):
        return {}  # it holds only a part of an example, or parts of several
    return {key: "other", f"{key}_channels": channels, f"{key}_places": places.cpu().numpy()}

"""What `ls --layers` prints: a table of the layers, in running order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from weightpack._cli import fitting, output
from weightpack._core import plain_json
from weightpack._core.contents import Contents
from weightpack._core.errors import printable, some

if TYPE_CHECKING:
    from weightpack import LayerInfo

_HEADER = ("layer", "kind", "output shape", "parameters", "settings")
_PARAMETERS = 3  # a column
_INDENT = "    "
_LEAST_ROOM = 28
"""For the settings. With less, they go on a line of their own."""
_USUAL = {"groups": 1, "activation": "linear", "statistics": "batch", "partitions": 1}
_SHOWN_OTHERWISE = (
    *("input_size", "output_size", "flatten_shape", "unflatten_shape", "statistics"),
    *("outputs_first", "inputs_first"),
)
_SHORT_KINDS = {"convolution": "conv", "transposed_convolution": "transposed conv"}


def as_json(contents: Contents, layers: "Sequence[LayerInfo]") -> None:
    entries = [
        {field.name: getattr(layer, field.name) for field in fields(layer)}
        | {"parameters": _parameters(contents, layer.tensors.values())}
        for layer in layers
    ]
    about = {"format": contents.format, "step": contents.step}
    output.as_json(about | {"layers": plain_json.pack(entries)})


def as_table(contents: Contents, layers: "Sequence[LayerInfo]") -> None:
    rows: list[Sequence[str]] = [_HEADER]
    for index, layer in enumerate(layers):
        details = [*_kernel_size(contents, layer), *_settings(layer)]
        if list(layer.inputs) != [each.name for each in layers[index - 1 : index]]:
            details += [f"from {' + '.join(layer.inputs)}"] if layer.inputs else []
        shape = "?" if layer.output_shape is None else str(tuple(layer.output_shape))
        count = f"{_parameters(contents, layer.tensors.values()):,}"
        rows.append((layer.name, _kind(layer), shape, count, ", ".join(details)))
    if width := output.terminal_width():
        output.paragraph(*_fitted([list(map(printable, row)) for row in rows], width))
    else:
        output.table(rows, right=(_PARAMETERS,))
    _totals(contents, layers)


def _fitted(rows: list[list[str]], width: int) -> Iterator[str]:
    """The settings are wrapped in their column or, where that would be narrow, go below the row."""
    heads = [row[:-1] for row in rows]
    lines = fitting.aligned(heads, (_PARAMETERS,))
    start = fitting.width_of(lines[0]) + 2
    longest = max(fitting.width_of(row[-1]) for row in rows)
    if width - start >= min(longest, _LEAST_ROOM):
        for line, row in zip(lines, rows, strict=True):
            first, *rest = fitting.wrapped(row[-1], width - start)
            yield f"{line}  {first}"
            yield from (" " * start + part for part in rest)
        return
    lines = fitting.table(heads, (_PARAMETERS,), (), width, shorten=True)
    starts = [n for n, line in enumerate(lines) if not line.startswith(" ")]
    for row, begin, end in zip(rows, starts, [*starts[1:], None], strict=False):
        yield from lines[begin:end]
        if row is not rows[0] and row[-1]:
            yield from fitting.wrapped(_INDENT + row[-1], width, len(_INDENT))


def _kind(layer: "LayerInfo") -> str:
    if layer.kind == "norm" and "statistics" in layer.settings:
        return f"{layer.settings['statistics']} norm"
    return _SHORT_KINDS.get(layer.kind, layer.kind)


def _kernel_size(contents: Contents, layer: "LayerInfo") -> list[str]:
    name = layer.tensors.get("kernel")
    if layer.kind not in _SHORT_KINDS or name is None:
        return []
    shape, layout = contents.tensors[name].shape, contents.layout_of(name) or ""
    size = {"tf": shape[:-2], "flax": shape[:-2], "torch": shape[2:]}.get(layout)
    return ["size=" * (len(size) == 1) + _value(size)] if size else []


def _settings(layer: "LayerInfo") -> Iterator[str]:
    """Those that a reader would not take for granted, with the activation last."""
    for key, value in sorted(layer.settings.items(), key=lambda item: item[0] == "activation"):
        is_off = value in (0, None) and key not in ("reset_after", "forget_bias", "epsilon")
        is_plain = key in ("strides", "dilation") and set(value) == {1}
        if is_off or is_plain or key in _SHOWN_OTHERWISE or _USUAL.get(key) == value:
            continue
        if key == "activation" or (key == "padding" and isinstance(value, str)):
            yield str(value)
        elif shape := layer.settings.get(f"{key}_shape"):
            yield f"{key}={_value(shape)} {value}"
        else:
            yield key if value is True else f"{key}={_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, tuple | list):
        are_sizes = all(isinstance(item, int | None) for item in value)
        return "x".join(map(str, value)) if are_sizes else str(value).replace(" ", "")
    return f"{value:g}" if isinstance(value, float) else str(value)


def _parameters(contents: Contents, names: Iterable[str]) -> int:
    return sum(math.prod(contents.tensors[name].shape) for name in set(names))


def _totals(contents: Contents, layers: "Sequence[LayerInfo]") -> None:
    placed = {name for layer in layers for name in layer.tensors.values()}
    count = output.counted(_parameters(contents, placed), "parameter")
    size = output.size(sum(contents.tensors[name].nbytes for name in placed))
    output.say("")
    output.paragraph(f"{output.counted(len(layers), 'layer')}, {count}, {size}")
    weights = ((name, contents.tensors[name]) for name in contents.named("weight"))
    if rest := [n for n, t in weights if n not in placed and t.dtype.is_float and t.shape]:
        count = output.counted(_parameters(contents, rest), "parameter")
        output.paragraph(f"In no layer: {count}, in {some(rest)}")
    about = contents.metadata.get("keras")
    if contents.graph is None and not (isinstance(about, dict) and about.get("model_config")):
        output.paragraph(
            f"{contents.origin} carries no graph, so it does not tell how its layers are "
            "connected. Name one with --graph."
        )

"""Writes `model.py`, and names the tensors of `weights.safetensors`."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from weightpack._port import forwards, pieces_text
from weightpack._port.classes import Class, Classes
from weightpack._port.expressions import INDENT, WIDTH, literal, wrapped
from weightpack._port.steps import BUFFER, MODULE_LIST, PARAMETER, REQUIRED, Block, Code, Module

WEIGHTS = "weights.safetensors"

_LOAD = '''def load():
    """The model with its weights, in eval mode."""
    model = Model(){cast}
    model.load_state_dict(load_file(Model.weights_file))
    return model.eval()'''


def module_text(classes: Classes, title: str, about: Sequence[str], is_double: bool) -> str:
    """`title` and the lines `about` the model are docstrings, and must be safe as such."""
    parts = [_class_text(classes, each, about) for each in classes.each]
    parts = [
        *pieces_text.used_by("\n".join(parts)),
        *parts,
        _LOAD.format(cast=".double()" * is_double),
    ]
    code = "\n\n\n".join(parts)
    imports = {
        "import torch": re.search(r"(?<![.\w])torch\.", code),
        "import torch.nn.functional as F": re.search(r"(?<![.\w])F\.", code),
        "from safetensors.torch import load_file": True,
        "from torch import nn": True,
    }
    used = "\n".join(line for line, is_used in imports.items() if is_used)
    return f'"""{title}"""\n\nfrom pathlib import Path\n\n{used}\n\n\n{code}\n'


def _class_text(classes: Classes, own: Class, about: Sequence[str]) -> str:
    is_model, values = own is classes.each[-1], iter(own.values)
    attributes = dict(zip(own.block.modules, own.attributes, strict=True))
    lines = [f"class {own.name}(nn.Module):"]
    if is_model:
        lines += [
            *_docstring(about),
            "",
            f'{INDENT}weights_file = Path(__file__).with_name("{WEIGHTS}")',
            "",
        ]
    defaults = [f"{name}=0.0" if is_model else name for name in own.parameters]
    lines += wrapped(f"def __init__({', '.join(['self', *defaults])}):", 1)
    body = ["super().__init__()", *(f"self.{name} = {name}" for name in own.stored)]
    for module, name in attributes.items():
        made = _constructed(classes, module, values)
        body.append(
            f'self.register_buffer("{name}", {made})'
            if module.constructor == BUFFER
            else f"self.{name} = {made}"
        )
        body += [
            f"self.{name}.{part}".rstrip(".") + ".requires_grad_(False)" for part in module.frozen
        ]
    lines += [each for line in body for each in wrapped(line, 2)]
    literals = (_in_forward(value, own.stored) for value in values)
    parameters, body = forwards.written(own.block, attributes, literals, is_model)
    lines += ["", *wrapped(f"def forward({', '.join(['self', *parameters])}):", 1)]
    return "\n".join(lines + [each for line in body for each in wrapped(line, 2)])


def _docstring(lines: Sequence[str]) -> list[str]:
    if len(whole := f'{INDENT}"""{" ".join(lines)}"""') <= WIDTH:
        return [whole]
    import textwrap

    text = '"""' + " ".join(lines)
    # Room for the closing quotes makes two lines of it, since a formatter would close one line.
    return [
        *textwrap.wrap(text, WIDTH - 3, initial_indent=INDENT, subsequent_indent=INDENT),
        f'{INDENT}"""',
    ]


def _in_forward(value: object, stored: Sequence[str]) -> str:
    if not isinstance(value, Code):
        return literal(value)
    return " ".join(f"self.{word}" if word in stored else word for word in value.split())


def _constructed(classes: Classes, module: Module, values: Iterator[object]) -> str:
    if module.members:
        runs = [
            (text, len(list(same)))
            for text, same in groupby(
                _constructed(classes, each, values) for each in module.members
            )
        ]
        items = ", ".join(text if n == 1 else f"*({text} for _ in range({n}))" for text, n in runs)
        if module.constructor == MODULE_LIST:
            items = items[2:-1] if len(runs) == 1 else f"[{items}]"
        return f"{module.constructor}({items})"
    given = [(setting, next(values)) for setting in classes.settings_of_module(module)]
    arguments = ", ".join(
        literal(value) if setting.default is REQUIRED else f"{setting.name}={literal(value)}"
        for setting, value in given
        if repr(value) != repr(setting.default)
    )
    if module.constructor in (PARAMETER, BUFFER):
        zeros = f"torch.zeros({arguments})"
        return f"{PARAMETER}({zeros})" if module.constructor == PARAMETER else zeros
    return f"{classes.of[module.block].name if module.block else module.constructor}({arguments})"


def named_modules(classes: Classes, block: Block, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Each layer and bare tensor, by its name in the state dict."""
    for name, module in zip(classes.of[block].attributes, block.modules, strict=True):
        members = {f"{name}.{index}": each for index, each in enumerate(module.members)}
        for path, each in (members or {name: module}).items():
            if each.block:
                yield from named_modules(classes, each.block, f"{prefix}{path}.")
            else:
                yield prefix + path, each

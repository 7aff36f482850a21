"""Python names for what a source has named. No text from a file reaches the code in another way."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from weightpack._port.steps import Block, Module

# Those of `torch.nn.Module`, which may not be installed.
_MODULE_ATTRIBUTES = """add_module apply bfloat16 buffers call_super_init children compile cpu cuda
double dump_patches eval extra_repr float forward half ipu modules mtia parameters to to_empty train
training type xpu share_memory state_dict load_state_dict zero_grad weights_file"""
_METHOD = re.compile(r"(register|named|get|set)_.*")
_GLOBALS = {"self", "torch", "nn", "load", "load_file", "l", "block", *dir(builtins)}
_NO_NAME = re.compile(r"(variable|const|placeholder|vars|weight)?[_\d]*")
_AROUND_A_CELL = re.compile(r"(\w+_)?(cell|rnn)(_\d+)?|lstm|gru|fw|bw")  # TF1's own scopes
_CLASS_NAME = re.compile(r"(conv[123]d|\w+_normalization|dense|alpha|[a-z])")
"""Says no more than a layer's kind does."""
_LONGEST = 28


def snake(text: str) -> str:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", text[-200:])
    words = re.findall(r"[a-z0-9]+", text.lower())
    while any(word[0].isalpha() for word in words) and words[0][0].isdigit():
        words.append(words.pop(0))  # `1_conv` is `conv_1`
    return "_".join(words)


def camel(text: str) -> str:
    return "".join(word.capitalize() for word in snake(text).split("_"))


def stem(name: str) -> str:
    """Without its counter."""
    return re.sub(r"(_?\d+)+$", "", name)


def variable(name: str) -> str:
    name = snake(name.rpartition("/")[2].removesuffix(":0"))[-_LONGEST:].lstrip("_0123456789")
    return f"{name}_" if keyword.iskeyword(name) or name in _GLOBALS else name


def _own_name(module: Module, block: Block) -> str:
    """What is left of its path inside the block, or nothing if that is no name."""
    is_inside = module.path[: len(block.path)] == block.path
    parts = [snake(part) for part in (module.path[len(block.path) :] if is_inside else module.path)]
    if parts and parts[-1].endswith("_cell"):
        parts = [part for part in parts if not _AROUND_A_CELL.fullmatch(part)]
    parts = [part for part in parts if not _NO_NAME.fullmatch(part) or part[:1].isdigit()]
    parts = [a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(a)]
    while len("_".join(parts)) > _LONGEST and parts[1:]:
        parts.pop(0)
    name = snake("_".join(parts))[-_LONGEST * 2 :].lstrip("_0123456789")
    return "" if module.block and not module.block.is_named else name


def attributes(blocks: Sequence[Block], kinds: Sequence[str], taken: Iterable[str]) -> list[str]:
    """A name for each module of a class: what its instances' names share, or else its kind."""
    wanted = []
    for kind, *modules in zip(kinds, *(block.modules for block in blocks), strict=True):
        names = list(map(_own_name, modules, blocks))
        words = [name.split("_") for name in names]
        shared = "_".join(w for w in words[0] if all(w in other for other in words))
        choices = (set(names), set(map(stem, names)), {shared})
        name = next((min(each) for each in choices if len(each) == 1), "")
        is_automatic = len(blocks) > 1 and _CLASS_NAME.fullmatch(name)
        name = name if name[:1].isalpha() and not is_automatic else kind
        is_reserved = keyword.iskeyword(name) or name in _MODULE_ATTRIBUTES.split()
        wanted.append(f"{name}_layer" if is_reserved or _METHOD.fullmatch(name) else name)
    return distinct(wanted, taken)


def distinct(wanted: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Names that come more than once are numbered."""
    counts, numbers, names = Counter([*wanted, *taken]), Counter[str](), []
    for name in wanted:
        made = name
        while counts[made] > (made == name):
            numbers[name] += 1
            made = f"{name}{'_' * bool(re.search(r'[0-9]d?$', name))}{numbers[name]}"
        counts[made] += made != name
        names.append(made)
    return names

"""Puts tensors and plain values back in the nest of dicts and lists that `torch.save` was given."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from weightpack._core import dtypes, limits, nesting, trees
from weightpack._core.contents import Contents
from weightpack._core.errors import DamagedError, UnsupportedError
from weightpack._core.tensor import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class Named(NamedTuple):
    """The tensor of this name."""

    name: str


class Global(NamedTuple):
    module: str
    name: str


class _Branch(dict[str, Any]):
    is_list = False


def rebuilt(contents: Contents, names: list[str]) -> Any:
    """The nest of these tensors. Those of another framework stay in one flat dict."""
    forms = nesting.forms_in(contents.metadata)
    if contents.layout != "torch" and not forms:
        return {name: Named(name) for name in names}
    # A bare state_dict must stay bare, or `load_state_dict` would refuse it.
    has_plain = "" in forms or all("/" in name for name in names)
    plain = {k: v for k, v in contents.metadata.items() if has_plain and k != nesting.KEY}
    root = _branches(plain)
    slashed = {
        place: [key for key in keys if isinstance(key, str)] for place, (_, *keys) in forms.items()
    }
    for name in names:
        limits.check(contents.origin, "the depth of nesting", name.count("/"), limits.NESTING)
    for name in sorted(names, key=lambda name: name.count("/")):
        branch, rest = root, name
        while "/" in rest:
            known = slashed.get(name[: -len(rest)].removesuffix("/"), ())
            fitting = (key for key in known if f"{rest}/".startswith(f"{key}/"))
            key = max(fitting, key=len, default=rest.partition("/")[0])
            if key == rest or not isinstance(branch.setdefault(key, _Branch()), _Branch):
                break
            branch, rest = branch[key], rest[len(key) + 1 :]
        branch[rest] = _leaf(name, contents.tensors[name], branch.get(rest))
    return _formed(root, "", forms, contents.origin)


def _branches(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    branch = _Branch({str(key): _branches(item) for key, item in items})
    branch.is_list = isinstance(value, list)
    return branch


def _leaf(name: str, tensor: Tensor, plain: Any) -> Any:
    """The tensor, unless it only stands for a plain value."""
    if name.endswith("_extra_state") and tensor.dtype.name == "uint8":
        with suppress(DamagedError):  # it is then the module's own tensor
            return trees.unpack(tensor.read(), name)
    if isinstance(plain, int | float) and not tensor.shape and tensor.read().item() == plain:
        return plain
    return Named(name)


def _formed(value: Any, place: str, forms: nesting.Forms, origin: str) -> Any:
    form, *keys = forms.get(place, [""])
    if isinstance(value, str) and form == "bytes":
        return value.encode("latin1", "replace")
    if isinstance(value, str) and form == "object":
        if (dtype := re.fullmatch(r"<torch\.(\w+)>", value)) and dtype[1] in dtypes.BY_NAME:
            return Global("torch", dtype[1])
        raise UnsupportedError(
            f"{origin}: {place!r} is a pickled object, {value}, which a file for "
            f"torch.load(weights_only=True) can't hold. Leave it out with --exclude {place!r}."
        )
    if not isinstance(value, _Branch):
        return value
    prefix = place and f"{place}/"
    items = {key: _formed(item, prefix + key, forms, origin) for key, item in value.items()}
    form = str(form or ("list" if value.is_list else "dict"))
    if form in _SEQUENCES and items.keys() == set(map(str, range(len(items)))):
        return _SEQUENCES[form](items[str(index)] for index in range(len(items)))
    if isinstance(state := items.get("state"), dict) and "param_groups" in items:
        # An optimizer ignores state that is not under its parameters' numbers.
        items["state"] = {int(k) if str(k).isdecimal() else k: v for k, v in state.items()}
    exact = {str(key): key for key in keys if not isinstance(key, list | dict)}
    keyed = {exact.get(key, key): item for key, item in items.items()}
    return Counter(keyed) if form == "Counter" else keyed

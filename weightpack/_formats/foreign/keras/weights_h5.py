"""The `.weights.h5` layout of Keras 2.13 and 3: `layers/dense_1/vars/0`, `optimizer/vars/2`.

A group is named for an attribute or, in a list, for the layer's class and a counter. Variables
have only numbers, unless their layer chose keys of its own.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weightpack._core.contents import STATE, Contents, Note
from weightpack._core.dtypes import Shape
from weightpack._core.tensor import Tensor
from weightpack._dialects.keras import config, counters
from weightpack._formats.foreign import plain_hdf5
from weightpack._formats.foreign.keras import weights_h5_optimizers
from weightpack._storage import File

FORMAT = "Keras weights"

_VARIABLE = re.compile(r"((?P<owner>.+)[/\\])?vars[/\\](?P<key>(?P<index>\d{1,9})|.+)")
_METRIC = re.compile(r"(^|/)(_?metrics|_compile_metrics|_loss_tracker|compiled_metrics)(/|$)")
_WEIGHT_NAMES = {
    r"batch_normalization": {4: "gamma beta moving_mean moving_variance"},
    r"(layer|group)_normalization": {2: "gamma beta"},
    r"rms_normalization": {1: "scale"},
    r"p_re_lu": {1: "alpha"},
    r"embedding": {1: "embeddings"},
    r"separable_conv\w+": {
        2: "depthwise_kernel pointwise_kernel",
        3: "depthwise_kernel pointwise_kernel bias",
    },
    r"(\w+_)?cell": {2: "kernel recurrent_kernel", 3: "kernel recurrent_kernel bias"},
    r"(\w+_)?(dense|conv\dd)(_transpose)?": {1: "kernel", 2: "kernel bias"},
}


def matches(root: Any, tensors: Mapping[str, Tensor]) -> bool:
    found = [match for name in tensors if (match := _VARIABLE.fullmatch(name))]
    # Where no key is a number, the sign is that Keras gives the model itself a group too.
    return len(found) == len(tensors) and any(
        match["index"] or (match["owner"] and "vars" in root) for match in found
    )


def layer_names(root: Any, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The names that users gave their layers, by group. Only recent versions store them."""
    owners = {name.rpartition("/vars/")[0] for name in tensors}
    paths = {"/".join(o.split("/")[: n + 1]) for o in owners for n in range(o.count("/") + 1)}
    groups = {path: root.get(plain_hdf5.encode(f"{path}/vars")) for path in paths if path}
    return {
        path: plain_hdf5.text(group.attrs["name"])
        for path, group in groups.items()
        if group is not None and "name" in group.attrs
    }


def scan(file: File) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a file that is known to have this layout, and its `layer_names`."""
    with plain_hdf5.opened(file) as root:
        tensors = plain_hdf5.scan(root, file)
        return tensors, layer_names(root, tensors)


def describe(
    tensors: dict[str, Tensor],
    names: dict[str, str],
    model: Any = None,
    assets: Mapping[str, str] | None = None,
) -> Contents:
    """Gives the tensors their roles, labels and addresses.

    Only a `.keras` file has the configuration `model`, and `assets`: texts by their paths.
    """
    groups: weights_h5_optimizers.Groups = {}
    matched = {name: match for name in tensors if (match := _VARIABLE.fullmatch(name))}
    for name, match in sorted(matched.items(), key=lambda item: _place(item[1])):
        groups.setdefault((match["owner"] or "").replace("\\", "/"), []).append(name)
    contents = Contents(tensors, format=FORMAT, layout="tf")
    optimizers = weights_h5_optimizers.find(groups, tensors, names)
    layers = {o: groups[o] for o in groups if o not in optimizers and not _METRIC.search(o)}
    files = {path.rpartition("/")[::2]: text for path, text in (assets or {}).items()}
    stored = sorted(
        {*layers, *(owner for owner, _ in files)}, key=lambda o: counters.order(f"{o}/")
    )
    called, ranked = dict(_configured_names(stored, model)) | names, _ranked(stored)
    if names:
        contents.metadata["keras"] = {"version": "3"}
    if files:
        texts = {f"store:{ranked[owner]}/{name}": text for (owner, name), text in files.items()}
        contents.metadata.setdefault("keras", {})["assets"] = texts
    for owner, members in groups.items():
        contents.notes |= dict.fromkeys(members, STATE)
        if owner in layers:
            prefix = _label_prefix(owner, called)
            numbered = [name for name in members if matched[name]["index"]]
            usual = _weight_names(owner, [tensors[name].shape for name in numbered])
            leaves = dict(zip(numbered, usual, strict=True))
            for name in members:
                key = matched[name]["key"]
                label = "/".join([*prefix, leaves.get(name, key)])
                contents.notes[name] = Note(label=label, address=f"store:{ranked[owner]}/{key}")
    compiled = config.dig(model, "compile_config", "optimizer")
    weights_h5_optimizers.add(contents, optimizers, layers, names, compiled)
    contents.tensors = {name: tensors[name] for name in (*contents.notes, *tensors)}
    return contents


def _place(match: re.Match[str]) -> tuple[object, ...]:
    group = counters.order(match[0][: match.start("key")])
    return group, not match["index"], int(match["index"] or 0), match["key"]


def _configured_names(
    owners: Iterable[str], model: Any, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Names from the configuration, where it has as many layers of a class as the file has."""
    listed = config.dig(model, "config", "layers")
    by_class: dict[str, list[Any]] = {}
    for layer in listed if isinstance(listed, list) else ():
        kind, name = config.dig(layer, "class_name"), config.dig(layer, "config", "name")
        if isinstance(kind, str) and isinstance(name, str):
            by_class.setdefault(counters.snake_case(kind), []).append(layer)
    found: dict[str, dict[str, list[str]]] = {}
    for parts in (owner.split("/") for owner in owners if "/" in owner):
        paths = found.setdefault(counters.stem(parts[1]), {})
        paths.setdefault("/".join(parts[:2]), []).append("/".join(parts[2:]))
    for kind, paths in found.items():
        if len(paths) == len(by_class.get(kind, ())):
            for (path, inside), layer in zip(paths.items(), by_class[kind], strict=True):
                yield prefix + path, layer["config"]["name"]
                yield from _configured_names(inside, layer, f"{prefix}{path}/")


def _ranked(owners: Iterable[str]) -> dict[str, str]:
    """Renumbers each group's path to count only the layers that have variables or assets.

    Versions of Keras differ in what their own counters skip.
    """
    ranks: dict[tuple[str, ...], list[str]] = {}
    paths = {}
    for owner in owners:
        parts = owner.split("/")
        renumbered = list(parts)
        for depth in range(1, len(parts)):
            if parts[depth - 1] in counters.LAYER_LISTS:
                kind = counters.stem(parts[depth])
                siblings = ranks.setdefault((*parts[:depth], kind), [])
                siblings += [] if siblings[-1:] == [parts[depth]] else [parts[depth]]
                renumbered[depth] = counters.numbered(kind, len(siblings) - 1)
        paths[owner] = "/".join(renumbered)
    return paths


def _label_prefix(owner: str, names: dict[str, str]) -> list[str]:
    parts = owner.split("/") if owner else []
    return [
        names.get("/".join(parts[: depth + 1]), part.lstrip("_"))
        for depth, part in enumerate(parts)
        if part not in counters.LAYER_LISTS
    ]


def _weight_names(owner: str, shapes: list[Shape]) -> list[str]:
    kind = counters.stem(owner.rpartition("/")[2])
    for pattern, by_count in _WEIGHT_NAMES.items():
        if re.fullmatch(pattern, kind) and len(shapes) in by_count:
            return by_count[len(shapes)].split()
    if len(shapes) == 2 and len(shapes[0]) > 1 and shapes[1] == shapes[0][-1:]:
        return ["kernel", "bias"]
    return [f"weight_{index}" for index in range(len(shapes))]

"""Keeps the object graph true in a checkpoint that we write.

`tf.train.Checkpoint` finds values only through that graph. Without one it restores nothing, and
raises nothing.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from weightpack._core.contents import STATE, Contents
from weightpack._core.dtypes import STRING
from weightpack._core.errors import UnsupportedError, some
from weightpack._core.tensor import InMemory
from weightpack._formats.foreign.tensorflow import messages
from weightpack._formats.foreign.tensorflow.object_graph import KEY, parsed

_ATTRIBUTES, _SLOT, _VARIABLE = "/.ATTRIBUTES/", "/.OPTIMIZER_SLOT/", "VARIABLE_VALUE"
_LISTED = "_trainable_variables/"


def with_true_graph(contents: Contents, destination: object) -> Contents:
    keys = [n for n in contents.tensors if _ATTRIBUTES in n and not n.endswith("_CONFIG_JSON")]
    if KEY not in contents.tensors:
        return _holding(contents, _built(contents, keys, destination)) if keys else contents
    graph = parsed(contents)
    listed = {messages.text(a.checkpoint_key) for node in graph.nodes for a in node.attributes}
    # One attribute may stand for several tensors: `table` for `table-keys` and `table-values`.
    owners = {
        name: name if name in listed else next((k for k in listed if name.startswith(k)), None)
        for name in keys
    }
    gone = listed - contents.tensors.keys() - set(owners.values())
    plain = contents.tensors.keys() - listed - owners.keys()
    if gone and (renamed := sorted(n for n in plain if _was_in_graph(contents, n))):
        raise UnsupportedError(
            f"{destination}: the object graph can't lead to {some(renamed)} under their new names, "
            "so tf.train.Checkpoint would not restore them. Keep their keys, or write a checkpoint "
            f"that goes by names, with --exclude {KEY}."
        )
    if None in owners.values():
        return _holding(contents, _built(contents, keys, destination))
    return _holding(contents, _pruned(graph, gone)) if gone else contents


def _was_in_graph(contents: Contents, name: str) -> bool:
    note = contents.note(name)
    return note.optimizer is not None or (note.address or "").startswith(("object:", "trained:"))


def _holding(contents: Contents, graph: Any) -> Contents:
    tensor = InMemory(STRING, np.array(graph.SerializeToString(), object))
    return replace(
        contents, tensors=contents.tensors | {KEY: tensor}, notes=contents.notes | {KEY: STATE}
    )


def _pruned(graph: Any, gone: set[str]) -> Any:
    """Cuts off the objects whose values are gone, so that TensorFlow's assertions miss them."""
    emptied = set()
    for number, node in enumerate(graph.nodes):
        kept = [each for each in node.attributes if messages.text(each.checkpoint_key) not in gone]
        if node.attributes and not kept and not node.children:
            emptied.add(number)
        _keep(node.attributes, kept)
    for node in graph.nodes:
        _keep(node.children, [each for each in node.children if each.node_id not in emptied])
        _keep(node.slots, [s for s in node.slots if emptied.isdisjoint((s.variable_id, s.slot_id))])
    return graph


def _keep(field: Any, kept: list[Any]) -> None:
    del field[:]
    field.extend(kept)


def _built(contents: Contents, keys: list[str], destination: object) -> Any:
    """The graph that the keys spell out: each is a path from the root to a variable."""
    if unfit := [key for key in keys if not _tells_its_place(contents, key)]:
        raise UnsupportedError(
            f"{destination}: the object graph is gone or out of date, and the keys {some(unfit)} "
            "don't show where in the model they belong. Convert from the original checkpoint with "
            "no edit but --exclude, or write an .npz for weightpack.tf.restore."
        )
    graph, numbers = messages.new("ObjectGraph", nodes=[{}]), {"": 0}

    def node_at(path: str) -> int:
        parent, so_far = 0, ""
        for step in path.split("/") if path else ():
            if (so_far := f"{so_far}/{step}") not in numbers:
                numbers[so_far] = len(graph.nodes)
                graph.nodes.add()
                graph.nodes[parent].children.add(node_id=numbers[so_far], local_name=_local(step))
            parent = numbers[so_far]
        return parent

    for key in keys:
        path, _, slot = key.rpartition(_ATTRIBUTES)[0].partition(_SLOT)
        number = node_at(path)
        if slot:
            optimizer, _, word = slot.rpartition("/")
            owner, weight, number = node_at(optimizer), number, len(graph.nodes)
            graph.nodes.add()
            graph.nodes[owner].slots.add(variable_id=weight, slot_name=_local(word), slot_id=number)
        graph.nodes[number].attributes.add(
            name=_VARIABLE.encode(),
            full_name=_bytes(contents.note(key).label or ""),
            checkpoint_key=_bytes(key),
        )
    return graph


def _tells_its_place(contents: Contents, key: str) -> bool:
    """Keras 3 keys a weight by its place in the optimizer's list, which a model can't follow."""
    is_detour = _LISTED in key and _LISTED[1:] not in (contents.note(key).address or "")
    return key.endswith(_ATTRIBUTES + _VARIABLE) and not is_detour


def _local(step: str) -> bytes:
    return _bytes(re.sub(r"\.[.S]", lambda match: "." if match[0] == ".." else "/", step))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

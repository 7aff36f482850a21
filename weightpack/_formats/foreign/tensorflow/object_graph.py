"""The graph of Python objects that `tf.train.Checkpoint` stores beside their variables."""

from typing import Any

from weightpack._core.contents import STATE, Contents
from weightpack._core.dtypes import STRING
from weightpack._core.errors import DamagedError, damaged, warn
from weightpack._dialects import objects
from weightpack._formats.foreign.tensorflow import messages

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"

_VARIABLE = b"VARIABLE_VALUE"
_ATTRIBUTES = "/.ATTRIBUTES/"
_BOOKKEEPING = "/OBJECT_CONFIG_JSON"


def annotate(contents: Contents) -> None:
    if KEY not in contents.tensors:
        return
    try:
        nodes = _nodes(contents)
    except DamagedError as error:  # the other tensors may be whole, and `verify` must see them
        warn(f"Roles are guessed from names, since the object graph can't be read. {error}")
        return
    for node in nodes:
        if node.key not in contents.tensors:
            node.key = None
        else:
            node.shape = contents.tensors[node.key].shape
    if nodes:
        found = objects.Graph(nodes[0]).notes()
        contents.notes = found | contents.notes
        for name, note in found.items():
            if contents.notes[name] == objects.VARIANT:
                contents.notes[name] = objects.VARIANT._replace(address=note.address)
    contents.notes[KEY] = STATE
    for name in contents.tensors:
        if name.endswith(_BOOKKEEPING):
            contents.notes[name] = STATE


def parsed(contents: Contents) -> Any:
    tensor, where = contents.tensors[KEY], f"{contents.origin}: tensor {KEY!r}"
    if tensor.dtype is not STRING or tensor.shape:
        raise damaged(where, f"expected one string, found {tensor.describe()}")
    return messages.parse("ObjectGraph", tensor.read().item(), where)


def _nodes(contents: Contents) -> list[objects.Node]:
    graph, where = parsed(contents), f"{contents.origin}: tensor {KEY!r}"
    nodes = [objects.Node() for _ in graph.nodes]

    def node_at(number: int) -> objects.Node:
        if not 0 <= number < len(nodes):
            raise damaged(where, f"it refers to object {number}, and has {len(nodes)}")
        return nodes[number]

    others: dict[str, tuple[objects.Node, str]] = {}
    for node, saved in zip(nodes, graph.nodes, strict=True):
        node.children = {messages.text(c.local_name): node_at(c.node_id) for c in saved.children}
        node.slots = [
            (node_at(slot.variable_id), messages.text(slot.slot_name), node_at(slot.slot_id))
            for slot in saved.slots
        ]
        for attribute in saved.attributes:
            if attribute.name == _VARIABLE:
                node.key = messages.text(attribute.checkpoint_key)
                node.label = messages.text(attribute.full_name).removesuffix(":0") or None
            else:
                others[messages.text(attribute.checkpoint_key)] = (
                    node,
                    messages.text(attribute.name),
                )
    return nodes + _attributes(contents, others) if others else nodes


def _attributes(
    contents: Contents, owners: dict[str, tuple[objects.Node, str]]
) -> list[objects.Node]:
    """Adds a child for each tensor that an object saves itself. `owners` is by checkpoint key.

    One attribute may stand for several tensors: `table` for `table-keys` and `table-values`.
    """
    added = []
    for key in contents.tensors:
        start = key.rfind(_ATTRIBUTES)
        if start < 0 or key.endswith((_BOOKKEEPING, f"/{_VARIABLE.decode()}")):
            continue
        if end := next((end for end in range(len(key), start, -1) if key[:end] in owners), None):
            owner, name = owners[key[:end]]
            added.append(objects.Node(key=key, is_variable=False))
            owner.children.setdefault(name + key[end:], added[-1])
    return added

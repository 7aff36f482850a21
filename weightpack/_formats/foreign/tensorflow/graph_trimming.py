"""Leaves out of a graph what running it doesn't need, above all what tells of its author's machine.

A graph may be large, so this walks its bytes and passes most nodes on as they are.
"""

import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, pairwise

from weightpack._core import limits
from weightpack._core.graphs import GraphForm
from weightpack._core.tensor import Bytes
from weightpack._formats.foreign.tensorflow import messages, wire

_Pieces = Iterable[Bytes]
_Change = Callable[[memoryview], _Pieces] | None
"""Gives a field's new value. None leaves the field out."""

_BATCH_PIECES = 10_000
_ROOT = rb"(?:/[\w.-]{2,}/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|(?:file|gs|s3|hdfs)://)"
_ABSOLUTE = re.compile(rb"(?!/\.ATTRIBUTES/)" + _ROOT + rb"[^\0-\x1f]*")
_RELATIVE = re.compile(rb"(?=.{,1000}$)[\w. -]+[/\\][^\0-\x1f]*(\.[A-Za-z]\w{,9}(-[-\w?]+)?|\*)")
_TABLE_OF_FILE = re.compile(rb"(?s)hash_table_.*[/\\].*")
# Strings that only look like paths: the keys of a checkpoint, and the words of a vocabulary.
_KEYS = re.compile(rb"(^|/)tensor_names(_\d+)?$")
_LOOKUP = rb"(?:LookupTableImport|InitializeTable|Equal)(?:V2)?"
_LOOKUP_INPUTS = re.compile(_LOOKUP + rb"((?:\x1a[\0-\xff]{1,2}?[\w./:^-]+)+)")
_CONSTANT = re.compile(rb"\x0a[\x80-\xff]?[\0-\x7f]([^\x12]*)\x12\x05Const")
# A device, debug info, a string tensor, or an attribute that may be a path.
_MAY_TELL = re.compile(
    rb'(?s)"./|\x32..?\x0a|\x08\x07\x12|\x12..?(?:[/~.\\]|\w:|\w+://|hash_table_)'
)

_QUOTED = rb'"(?:[^"\\\n]|\\.)*"'
_TEXT_LOOKUP_INPUTS = re.compile(_LOOKUP + rb'"((?:\s*input: "[^"]*")+)')
_TEXT_EXTRAS = re.compile(
    rb"\n *device: " + _QUOTED + rb"|\n( *)(?:experimental_)?debug_info \{(?s:.*?)\n\1\}"
)
_TEXT_NODE = re.compile(rb"\n(?= *node(?:_def)? \{)")
_TEXT_NAME = re.compile(rb'name: "([^"]*)"')
_TEXT_STRING = re.compile(rb"( s: )(" + _QUOTED + rb")")
_TEXT_VALUE = re.compile(rb"(string_val: )(" + _QUOTED + rb")")


def trimmed(form: GraphForm, data: bytes, weights: Container[str], where: object) -> _Pieces:
    """The graph in the same form. Constants among the `weights` keep just their dtype and shape."""
    if form == "keras":
        return [data]
    if form == "graph_text":
        limits.check(where, "the size of the graph", len(data), limits.GRAPH_TEXT_BYTES)
        return _trimmed_text(data)
    trimmer, view = _Trimmer(data, weights, where), memoryview(data)
    if form == "saved_model":
        return trimmer.changed({2: trimmer.meta_graph}, view)
    return (
        trimmer.meta_graph(view)
        if form == "meta_graph"
        else chain.from_iterable(trimmer.graph(view))
    )


class _Trimmer:
    """Each method takes one message. The numbers are those of its fields in TensorFlow's protos."""

    def __init__(self, data: bytes, weights: Container[str], where: object) -> None:
        self._weights, self._where = weights, where
        self._looked_up = b"".join(_LOOKUP_INPUTS.findall(data))

    def changed(self, changes: Mapping[int, _Change], message: memoryview) -> Iterator[Bytes]:
        for number, value, whole in wire.whole_fields(message, self._where):
            if number not in changes:
                yield whole
            elif change := changes[number]:
                yield from _field(number, change(value))

    def meta_graph(self, message: memoryview) -> Iterator[Bytes]:
        graph_def, collection_def, object_graph_def = 2, 4, 7
        # Keras's description of a layer has its vocabulary's path, and a variable has its device.
        saved_object = self._within({4: self._within({3: None}), 7: self._within({7: None})})
        for number, value, whole in wire.whole_fields(message, self._where):
            if number == graph_def:  # protobuf joins the parts, so none has to be held whole
                for part in _batches(self.graph(value)):
                    yield from _field(number, part)
            elif number == object_graph_def:
                yield from _field(number, self.changed({1: saved_object}, value))
            elif number != collection_def or not self._holds_paths(value):
                yield whole

    def graph(self, message: memoryview) -> Iterator[list[Bytes]]:
        """Gives each field in pieces, so that a large constant is never copied."""
        node, library, debug_info = 1, 2, 5
        function = self._within({3: lambda n: self._node(n) if _MAY_TELL.search(n) else [n]})
        for number, value, whole in wire.whole_fields(message, self._where):
            if number == node and (
                (is_weight := self._is_weight(value)) or _MAY_TELL.search(value)
            ):
                yield _field(number, self._node(value, is_weight))
            elif number == library:
                yield _field(number, self.changed({1: function}, value))
            elif number != debug_info:
                yield [whole]

    def _is_weight(self, node: memoryview) -> bool:
        match = _CONSTANT.match(node)
        return match is not None and messages.text(match[1]) in self._weights

    def _node(self, node: memoryview, is_weight: bool = False) -> Iterator[Bytes]:
        name_field, device, attribute, debug_info = 1, 4, 5, 6
        name = b""
        for number, value, whole in wire.whole_fields(node, self._where):
            if number == name_field:
                name = bytes(value)
            if number == attribute and (is_weight or _MAY_TELL.search(value)):
                tensor = self._without_values if is_weight else partial(self._tensor, name)
                strings: dict[int, _Change] = {2: lambda text: [_setting(bytes(text))]}
                setting = self._within(strings | {1: self._within(strings), 8: tensor})
                yield from _field(number, self.changed({2: setting}, value))
            elif number not in (device, debug_info):
                yield whole

    def _without_values(self, tensor: memoryview) -> _Pieces:
        fields = wire.whole_fields(tensor, self._where)
        return (whole for number, _, whole in fields if number in (1, 2))

    def _tensor(self, name: bytes, tensor: memoryview) -> _Pieces:
        if _are_paths(name, wire.every(tensor, 8, self._where), self._looked_up):
            return self._without_values(tensor)
        return [tensor]

    def _holds_paths(self, collection: memoryview) -> bool:
        where = self._where
        values = wire.every(wire.one(wire.one(collection, 2, where), 2, where), 1, where)
        return any(map(_ABSOLUTE.fullmatch, values))

    def _within(self, changes: Mapping[int, _Change]) -> Callable[[memoryview], _Pieces]:
        return partial(self.changed, changes)


def _field(number: int, value: _Pieces) -> list[Bytes]:
    pieces = list(value)
    size = wire.encode_varint(sum(map(len, pieces)))
    return [wire.encode_varint(number << 3 | 2) + size, *pieces]


def _batches(fields: Iterable[list[Bytes]]) -> Iterator[list[Bytes]]:
    batch: list[Bytes] = []
    for field in fields:
        batch += field
        if len(batch) >= _BATCH_PIECES:
            yield batch
            batch = []
    yield batch


def _are_paths(name: bytes, strings: Collection[Bytes], looked_up: bytes) -> bool:
    if not strings or _KEYS.search(name):
        return False
    if not all(_ABSOLUTE.fullmatch(text) or _RELATIVE.fullmatch(text) for text in strings):
        return False
    return not re.search(re.escape(name) + rb"(?![\w./-])", looked_up)


def _setting(text: bytes) -> bytes:
    if _TABLE_OF_FILE.fullmatch(text):  # tables with one name are one table, so names must differ
        import hashlib

        return b"hash_table_" + hashlib.sha256(text).hexdigest()[:16].encode()
    return b"" if _ABSOLUTE.fullmatch(text) else text


def _trimmed_text(data: bytes) -> Iterator[bytes]:
    """Goes by the lines that TensorFlow writes, since parsing a graph in text takes seconds."""
    looked_up = b"".join(_TEXT_LOOKUP_INPUTS.findall(data))
    starts = [0, *(match.start() for match in _TEXT_NODE.finditer(data)), len(data)]
    for start, end in pairwise(starts):
        node = _TEXT_EXTRAS.sub(b"", data[start:end])
        values = [quoted[1:-1] for _, quoted in _TEXT_VALUE.findall(node)]
        if values and (name := _TEXT_NAME.search(node)) and _are_paths(name[1], values, looked_up):
            node = _TEXT_VALUE.sub(rb'\1""', node)
        yield _TEXT_STRING.sub(lambda s: b'%s"%s"' % (s[1], _setting(s[2][1:-1])), node)

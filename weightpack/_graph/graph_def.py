"""Reads a GraphDef into ops. Each call of a function is spelt out, so the list is flat."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._core.dtypes import STRING
from weightpack._core.errors import DamagedError, UsageError, damaged, in_lines
from weightpack._core.graphs import CarriedGraph
from weightpack._core.tensor import unpack_strings
from weightpack._formats.foreign.tensorflow import graph_messages, messages, tensor_proto
from weightpack._formats.foreign.tensorflow.messages import text
from weightpack._graph import control_flow, rates, root_call, variables
from weightpack._graph.evaluating import ROWS
from weightpack._graph.ops import Edge, Graph, Op, constant, in_order

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES, _LOOPS = ("If", "StatelessIf"), ("While", "StatelessWhile")
_CASES = ("Case", "StatelessCase")
# In a function, an output goes by its name. Any that is not listed here is an op's first.
_OUTPUT_NAMES = {
    "FusedBatchNorm": "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    "TopK": "values indices",
    "Unique": "y idx count",
    "Switch": "output_false output_true",
    "Merge": "output value_index",
    "TensorArray": "handle flow",
    "TensorArrayConcat": "value lengths",
    "TensorListPopBack": "output_handle tensor",
    "TensorListConcat": "tensor lengths",
    "BlockLSTM": "i cs f o ci co h",
    "LSTMBlockCell": "i cs f o ci co h",
    "GRUBlockCell": "r u c h",
    "CudnnRNN": "output output_h output_c reserve_space host_reserved",
    "MaxPoolWithArgmax": "output argmax",
    "ListDiff": "out idx",
    "SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "SoftmaxCrossEntropyWithLogits": "loss backprop",
}
_ONE_VALUE = ("float_val", "int_val", "int64_val", "bool_val", "double_val")


def read(carried: CarriedGraph, contents: Contents, for_training: bool = False) -> Graph:
    """`for_training` takes a SavedModel's `__call__` with training on, in place of a signature."""
    meta = graph_messages.meta_graph(carried.form, carried.read(), carried.origin)
    tensors = {carried.renamed.get(name, name): name for name in carried.renamed}
    names = {name: name for name in contents.tensors if name not in tensors} | {
        old: new for new, old in tensors.items() if new in contents.tensors
    }
    reader = _Reader(meta.graph_def, carried.origin, names)
    top = reader.instantiate(meta.graph_def.node, "", "", {}, depth=0)
    graph = Graph(carried.origin, reader.ops, has_objects=bool(meta.object_graph_def))
    named = {text(e.key): e.value for e in meta.signature_def if not e.key.startswith(b"__")}
    named = {} if for_training else named
    if not named and meta.object_graph_def:
        call = root_call.find(meta.object_graph_def, top, carried.origin, for_training)
        if isinstance(call, root_call.RootCall):
            graph.inputs, graph.outputs = call.inputs, reader.spell_out(call)
        else:
            graph.why_no_outputs = call
    control_flow.make_functional(reader.ops.values(), reader.controls)
    in_order(reader.ops.values())  # refuses a cycle
    variables.bind(reader.ops, names, contents, _trainable(meta))
    rates.note(reader.ops.values())
    variables.refuse_changed(reader.sequels())

    def tensors_of(entries: Any) -> dict[str, Edge]:
        dense = sorted((text(e.key), text(e.value.name)) for e in entries if e.value.name)
        return {key: reader.edge(name, top) for key, name in dense}

    if serving := _serving_signature(named):
        graph.inputs, graph.outputs = tensors_of(serving.inputs), tensors_of(serving.outputs)
    choices: list[str] = []
    for name, signature in sorted(named.items()) if len(named) > 1 else ():
        with suppress(DamagedError):  # a graph that was cut down may keep its old signatures
            inputs, outputs = tensors_of(signature.inputs), tensors_of(signature.outputs)
            graph.aliases |= {f"{name}:{key}": edge for key, edge in (inputs | outputs).items()}
            choices += (f"{name}:{key}" for key in outputs)
    if choices and not serving:
        graph.why_no_outputs = in_lines(
            UsageError,
            f"{carried.origin} has several signatures, and none is the default. Choose with "
            "outputs= or --output among:",
            *(f"  {choice!r}" for choice in choices),
        )
    return graph


def _serving_signature(named: dict[str, Any]) -> Any:
    usual = (
        named[key] for key in ("serving_default", "serve", "default", "predict") if key in named
    )
    return next(usual, next(iter(named.values())) if len(named) == 1 else None)


def _trainable(meta: Any) -> set[str] | None:
    """The names of the variables that were trained, if the graph lists them."""
    for entry in meta.collection_def:
        if entry.key == b"trainable_variables" and entry.value.bytes_list.value:
            listed = (variables.name_in(each) for each in entry.value.bytes_list.value)
            return {name.removesuffix(":0") for name in listed}
    return None


class _Reader:
    def __init__(self, graph_def: Any, where: str, tensors: Container[str]) -> None:
        self._where, self._tensors = where, tensors
        self._functions = {text(f.signature.name): f for f in graph_def.library.function}
        self._is_early = graph_def.versions.producer < 22
        self.ops: dict[str, Op] = {}
        self.controls: dict[Op, list[Op]] = {}
        """The ops that each must wait for. Only these show which branch a constant is in."""
        self._spans: dict[Op, slice] = {}
        """For each op in a function, where in `ops` its calls, branches or loop are spelt out."""
        self._bodies: list[slice] = []

    def instantiate(
        self, nodes: Sequence[Any], prefix: str, function: str, given: dict[str, Edge], depth: int
    ) -> dict[str, Edge]:
        """Makes an op for each node, and gives the first output of each by its own name."""
        limits.check(self._where, "the depth of its calls", depth, limits.NESTING)
        limits.check(self._where, "the number of its ops", len(self.ops) + len(nodes), limits.OPS)
        made = [self._op(node, prefix, function) for node in nodes]
        scope = given | {text(node.name): op[0] for node, op in zip(nodes, made, strict=True)}
        for node, op in zip(nodes, made, strict=True):
            for name in map(text, node.input):
                if not name.startswith("^"):
                    op.inputs.append(self.edge(name, scope))
                elif name[1:] in scope:
                    self.controls.setdefault(op, []).append(scope[name[1:]].op)
        for op in made:
            first = len(self.ops)
            if op.type in _CALLS or op.type in self._functions:
                called = op.attributes.get("f", op.type)
                self._stand_for(op, self._call(called, op.name, op.inputs, depth))
            elif op.type in _BRANCHES:
                self._branch(op, depth)
            elif op.type in _CASES:
                self._case(op, depth)
            elif op.type in _LOOPS:
                self._loop(op, depth)
                self._bodies.append(slice(first, len(self.ops)))
            if depth:
                self._spans[op] = slice(first, len(self.ops))
        return scope

    def spell_out(self, call: root_call.RootCall) -> dict[str, Edge]:
        """Adds the ops of a call that the graph itself does not make, and gives its outputs."""
        arguments = [*call.inputs.values(), *call.bound]
        for edge in arguments:
            self._add(edge.op)
        results = self._call(call.function, "__call__", arguments, depth=0)
        return dict(zip(call.outputs, results, strict=True))

    def sequels(self) -> Iterator[tuple[list[Op], list[Op]]]:
        """Ops in a function, and others that wait for them. A loop's body follows itself."""
        ops = list(self.ops.values())
        for body in self._bodies:
            yield ops[body], ops[body]
        for op, span in self._spans.items():
            if awaited := self.controls.get(op):
                earlier = (ops[self._spans.get(each, slice(0))] for each in awaited)
                yield [*awaited, *chain.from_iterable(earlier)], [op, *ops[span]]

    def edge(self, reference: str, scope: dict[str, Edge]) -> Edge:
        """The tensor that is written `node`, `node:1`, or in a function `node:output:0`."""
        if reference in scope:
            return scope[reference]
        name, *rest = reference.split(":")
        if name not in scope or not rest or not rest[-1].isdecimal() or len(rest[-1]) > 6:
            raise damaged(self._where, f"it refers to a tensor {reference!r:.200} that it lacks")
        op, port = scope[name].op, int(rest[-1])
        outputs = _OUTPUT_NAMES.get(op.type.rstrip("V123"), "").split() if len(rest) > 1 else []
        return op[port + (outputs.index(rest[0]) if rest[0] in outputs else 0)]

    def _op(self, node: Any, prefix: str, function: str) -> Op:
        op = self._add(Op(text(node.op), prefix + text(node.name)))
        for entry in node.attr:
            key = text(entry.key)
            if key == "value" and op.type == "Const":
                self._constant(op, entry.value.tensor, function + text(node.name))
            elif key[:1] != "_" or (key == "_output_shapes" and op.type not in ROWS):
                op.attributes[key] = self._attribute(entry.value, op.name)
        if op.type == "Const" and "value" not in op.attributes:
            raise damaged(self._where, f"its constant {op.name!r} has no value")
        if op.type == "Placeholder" and self._is_early and not op.attributes.get("shape"):
            op.attributes["shape"] = None  # an unknown shape was once written as a scalar's
        return op

    def _add(self, op: Op) -> Op:
        while self.ops.setdefault(op.name, op) is not op:
            op.name += f"_{len(self.ops)}"
        return op

    def _constant(self, op: Op, tensor: Any, name: str) -> None:
        """A constant that is also one of the source's arrays of floats is a frozen weight."""
        dtype = messages.dtype_of(tensor.dtype, self._where, op.name)
        shape = messages.shape_of(tensor.tensor_shape, self._where, op.name)
        if dtype is None:
            op.type, op.attributes["what"] = "Unsupported", "a constant that is a variant"
        elif dtype.is_float and shape and name in self._tensors:
            op.type = variables.FROZEN
            op.attributes |= {"shape": shape, "dtype": dtype.name, "tensor": name}
        else:
            op.attributes["value"] = self._array(tensor, op.name)

    def _array(self, tensor: Any, name: str) -> Any:
        dtype = messages.dtype_of(tensor.dtype, self._where, name)
        shape, where = messages.shape_of(tensor.tensor_shape, self._where, name), self._where
        if dtype is None:
            return None
        fields = [values for field in _ONE_VALUE if (values := getattr(tensor, field))]
        if len(fields) == 1 == len(fields[0]) and dtype.numpy.kind in "fib":
            return np.broadcast_to(np.array(fields[0][0]).astype(dtype.numpy), shape)
        proto = memoryview(tensor.SerializeToString())
        size = tensor_proto.strings_size(proto, shape, where) if dtype is STRING else dtype.itemsize
        limits.check_expansion(
            where, size * (1 if dtype is STRING else int(np.prod(shape))), len(proto)
        )
        pieces = tensor_proto.chunks(proto, dtype, shape, f"{where}: {name!r}", repeat_last=True)
        payload = b"".join(map(bytes, pieces))
        if dtype is STRING:
            return unpack_strings(payload, shape, where)
        return np.frombuffer(payload, dtype.numpy).reshape(shape)

    def _attribute(self, attribute: Any, name: str) -> Any:
        for field, value in attribute.ListFields():
            if field.name != "list":
                return self._item(field.name, value, name)
            return [
                self._item(f.name, each, name) for f, items in value.ListFields() for each in items
            ]
        return None

    def _item(self, kind: str, value: Any, name: str) -> Any:
        if kind == "type":
            dtype = messages.DTYPES.get(value % 100)
            return dtype.name if dtype else "handle"
        if kind == "shape":
            sizes = (dim.size if dim.size >= 0 else None for dim in value.dim)
            return None if value.unknown_rank else tuple(sizes)
        if kind == "tensor":
            return self._array(value, name)
        return text(value.name if kind == "func" else value) if kind in ("s", "func") else value

    def _call(self, name: Any, prefix: str, arguments: Sequence[Edge], depth: int) -> list[Edge]:
        function = self._functions.get(name) if isinstance(name, str) else None
        if function is None or len(function.signature.input_arg) != len(arguments):
            raise damaged(self._where, f"it lacks the function {name!r:.200} that {prefix!r} calls")
        given = dict(
            zip((text(a.name) for a in function.signature.input_arg), arguments, strict=True)
        )
        scope = self.instantiate(function.node_def, f"{prefix}/", f"{name}/", given, depth + 1)
        results = {entry.key: text(entry.value) for entry in function.ret}
        return [self.edge(results.get(a.name, ""), scope) for a in function.signature.output_arg]

    def _branch(self, op: Op, depth: int) -> None:
        branches = [
            self._call(
                op.attributes.get(f"{side}_branch"), f"{op.name}/{side}", op.inputs[1:], depth
            )
            for side in ("then", "else")
        ]
        choices = (
            Op("Cond", f"{op.name}/output_{port}", [*op.inputs[:1], *pair])
            for port, pair in enumerate(zip(*branches, strict=False))
        )
        self._stand_for(op, (self._add(choice)[0] for choice in choices))

    def _case(self, op: Op, depth: int) -> None:
        """An index that is out of range chooses the last branch."""
        index, *arguments = op.inputs
        *others, outputs = (
            self._call(name, f"{op.name}/branch_{n}", arguments, depth)
            for n, name in enumerate(op.attributes["branches"])
        )
        for n, branch in enumerate(others):
            test = self._add(Op("Equal", f"{op.name}/is_{n}", [index, constant(np.int32(n))]))
            outputs = [
                self._add(Op("Cond", f"{test.name}/output_{port}", [test[0], *pair]))[0]
                for port, pair in enumerate(zip(branch, outputs, strict=True))
            ]
        self._stand_for(op, outputs)

    def _loop(self, op: Op, depth: int) -> None:
        count = len(op.inputs)
        parameters = [self._add(Op("Parameter", f"{op.name}/variable_{n}")) for n in range(count)]
        edges = [parameter[0] for parameter in parameters]
        condition = self._call(op.attributes.get("cond"), f"{op.name}/cond", edges, depth)
        results = self._call(op.attributes.get("body"), f"{op.name}/body", edges, depth)
        if len(condition) != 1 or len(results) != count:
            raise damaged(self._where, f"its loop {op.name!r} does not give what it takes")
        loop = self._add(Op("While", f"{op.name}/loop"))
        self._stand_for(
            op, control_flow.fill_loop(loop, parameters, op.inputs, condition[0], results)
        )

    @staticmethod
    def _stand_for(op: Op, outputs: Iterable[Edge]) -> None:
        op.type, op.inputs, op.attributes = "IdentityN", list(outputs), {}

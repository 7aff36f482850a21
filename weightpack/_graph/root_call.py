"""A SavedModel without a signature is run by its `__call__`, in the trace that is for inference."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightpack._core.errors import UnsupportedError, WeightpackError, damaged, in_lines
from weightpack._formats.foreign.tensorflow import graph_messages, messages
from weightpack._formats.foreign.tensorflow.messages import text
from weightpack._graph.ops import Edge, Op

_MOST_LISTED = 12
_PLAIN = ("float64_value", "int64_value", "string_value", "bool_value")


class RootCall(NamedTuple):
    function: str
    inputs: dict[str, Edge]
    bound: list[Edge]
    """The variables and constants that the function takes after its inputs."""
    outputs: list[str]


class _Trace(NamedTuple):
    """One concrete function. Its arguments are flat, and have their paths as names."""

    function: str
    arguments: list[tuple[str, Any]]
    defaults: dict[str, Any]
    results: list[tuple[str, Any]]
    bound: list[int]

    def is_for_inference(self) -> bool:
        """No switch is on, and none but `training` is off against its default."""
        return not any(
            value is True
            or (value is False and self.defaults.get(name) is True and "train" not in name)
            for name, value in self.arguments
        )

    def is_for_training(self) -> bool:
        return any(value is True and "train" in name for name, value in self.arguments)

    def is_dense(self) -> bool:
        return all(value is not ... for _, value in (*self.arguments, *self.results))

    def shown(self) -> str:
        return ", ".join(f"{name}={_shown(value)}" for name, value in self.arguments)


def find(
    object_graph: bytes, top: Mapping[str, Edge], where: str, for_training: bool = False
) -> RootCall | WeightpackError:
    """The call to make, or why there is none. `top` has the graph's ops outside any function."""
    objects = graph_messages.objects(object_graph, where)
    members = objects.nodes[0].children if objects.nodes else ()
    traces = {text(m.local_name): list(_traces(objects, m.node_id, where)) for m in members}
    # Keras traces a call once for each name that its input has had.
    usable = {
        trace.shown(): trace
        for trace in traces.get("__call__", ())
        if trace.is_dense()
        and (trace.is_for_training() if for_training else trace.is_for_inference())
    }
    if for_training:  # any will do, since they share their rates
        usable = dict(list(usable.items())[:1])
    if len(usable) != 1:
        return _refusal(where, traces, is_ambiguous=bool(usable))
    (trace,) = usable.values()
    inputs = {name: value[0] for name, value in trace.arguments if isinstance(value, Op)}
    paths = _paths(objects.nodes)
    bound = {n: _bound(objects.nodes[n], paths.get(n, f"object {n}"), top) for n in trace.bound}
    results = [path for path, value in trace.results if isinstance(value, Op)]
    outputs = [f"output_{path or 0}" if (path or "0")[0].isdecimal() else path for path in results]
    if len(set(outputs)) != len(outputs):
        outputs = [f"output_{n}" for n in range(len(outputs))]
    return RootCall(trace.function, inputs, [bound[n] for n in trace.bound], outputs)


def _refusal(where: str, traces: dict[str, list[_Trace]], is_ambiguous: bool) -> WeightpackError:
    count = "more than one" if is_ambiguous else "no"
    calls_first = sorted(traces, key=lambda name: name != "__call__")
    calls = dict.fromkeys(f"{name}({t.shown()})" for name in calls_first for t in traces[name])
    lines, more = [f"  {call!r:.300}" for call in calls], len(calls) - _MOST_LISTED
    return in_lines(
        UnsupportedError,
        f"{where} was saved without a signature, and has {count}"
        f" __call__ for inference on dense tensors. It has{':' if lines else ' no functions.'}",
        *lines[:_MOST_LISTED],
        *[f"  and {more:,} more"] * (more > 0),
        "Save it again in TensorFlow, with tf.saved_model.save(model, path, signatures=...).",
    )


def _traces(objects: Any, index: int, where: str) -> Iterator[_Trace]:
    node = objects.nodes[index]
    bare = node.bare_concrete_function.name
    wanted = {bare} if bare else set(node.function.concrete_functions)
    names, defaults = _parameters(node.function.function_spec)
    for entry in objects.concrete_functions if wanted else ():
        if entry.key in wanted:
            parts = [part for _, part in _items(entry.value.input_signature)]
            if len(parts) != 2:
                raise damaged(where, f"its function {text(entry.key)!r:.200} has no arguments")
            positional, keywords = map(_items, parts)
            named = [(names.get(n, f"args_{n}"), value) for n, value in positional] + keywords
            arguments = [leaf for name, value in named for leaf in _leaves(value, name)]
            results = list(_leaves(entry.value.output_signature, ""))
            yield _Trace(text(entry.key), arguments, defaults, results, entry.value.bound_inputs)


def _parameters(function_spec: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """The names of a Python function's parameters by their places, and their defaults."""
    facts = {key: _items(value) for key, value in _items(function_spec.fullargspec)}
    names = [text(name.string_value) for _, name in facts.get("args", ())]
    names = names[function_spec.is_method :]
    last = (value for _, value in reversed(facts.get("defaults", [])))
    defaults = [*zip(reversed(names), last, strict=False), *facts.get("kwonlydefaults", ())]
    return (
        {str(place): name for place, name in enumerate(names)},
        dict(leaf for name, value in defaults for leaf in _leaves(value, name)),
    )


def _items(value: Any) -> list[tuple[str, Any]]:
    """What a list, a tuple or a dict holds, in the order in which TensorFlow flattens it."""
    places = enumerate((*value.list_value.values, *value.tuple_value.values))
    pairs = (*sorted(value.dict_value.pairs, key=lambda p: p.key), *value.named_tuple_value.pairs)
    return [(str(n), item) for n, item in places] + [(text(p.key), p.value) for p in pairs]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A tensor is a `Placeholder`, and anything but a plain value, such as a ragged one, `...`."""
    kind, held = next(((field.name, held) for field, held in value.ListFields()), ("", None))
    if kind in ("list_value", "tuple_value", "dict_value", "named_tuple_value"):
        for key, item in _items(value):
            yield from _leaves(item, f"{path}/{key}" if path else key)
    elif kind == "tensor_spec_value":
        yield path, Op("Placeholder", path, [], _dtype_and_shape(held))
    else:
        yield path, held if kind in _PLAIN else None if kind == "none_value" else ...


def _dtype_and_shape(spec: Any) -> dict[str, Any]:
    dtype = messages.DTYPES.get(spec.dtype)
    sizes = tuple(dim.size if dim.size >= 0 else None for dim in spec.shape.dim)
    shape = None if spec.shape.unknown_rank else sizes
    return {"dtype": dtype.name if dtype else "handle", "shape": shape}


def _shown(value: Any) -> str:
    if isinstance(value, Op):
        shape = value.attributes["shape"]
        return f"{value.attributes['dtype']}{'(...)' if shape is None else shape}"
    return "..." if value is ... else repr(value)


def _paths(nodes: Any) -> dict[int, str]:
    """Each object's path in the checkpoint: the first of the shortest. Names may repeat."""
    paths, queue = {0: ""}, [0]
    for parent in queue:
        for child in nodes[parent].children:
            if child.node_id not in paths:
                step = text(child.local_name).replace(".", "..").replace("/", ".S")
                paths[child.node_id] = f"{paths[parent]}/{step}" if parent else step
                queue.append(child.node_id)
    return paths


def _bound(node: Any, path: str, top: Mapping[str, Edge]) -> Edge:
    if node.HasField("variable"):
        name, tensor = text(node.variable.name), f"{path}/.ATTRIBUTES/VARIABLE_VALUE"
        facts = _dtype_and_shape(node.variable) | {"shared_name": name, "tensor": tensor}
        return Op("VarHandleOp", path, [], facts)[0]
    if node.HasField("constant"):
        return top[text(node.constant.operation)]
    return Op("Unsupported", path, [], {"what": f"the table, file or resource {path!r}"})[0]

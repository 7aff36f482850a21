"""Makes the calls of a model's layers, each after those that feed it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from weightpack._core import limits
from weightpack._core.contents import Contents
from weightpack._graph.keras import table
from weightpack._graph.keras.calls import Call, Flow, Lowering, Unhandled, is_integer
from weightpack._graph.keras.configs import Layer, Node, Reader, Reference, leaves, resolved
from weightpack._graph.keras.variables import Saved
from weightpack._graph.ops import Edge, Graph, Op, in_order

_Key = tuple[str, int]
"""A layer's name, and which of its calls."""


class Wiring:
    def __init__(self, reader: Reader, contents: Contents, saved: dict[Layer, list[Saved]]) -> None:
        self._reader, self._saved = reader, saved
        self._lowering = Lowering(reader, contents, self._wrapped)
        self._aliases: dict[str, Edge] = {}
        self._paths: dict[str, set[str]] = {}
        """The paths of the layers that have each name."""

    def graph(self, model: Layer) -> Graph:
        inputs = dict(self._placeholders(model))
        is_trainable = model.config.get("trainable") is not False
        root = Call(self._lowering, model.class_name, "", {}, [], (), is_trainable, False)
        results = self._model(root, model, list(inputs.values()))
        names = [each.layer for each in leaves(model.outputs, Reference)]
        outputs, counts = {}, Counter[str]()
        for at, result in enumerate(results):
            name = names[at] if names else model.layers[-1].name
            outputs[f"{name}:{counts[name]}" if counts[name] else name] = result.edge
            counts[name] += 1
        fed = {name: each.edge for name, each in inputs.items()}
        bare = {name: self._aliases[min(at)] for name, at in self._paths.items() if len(at) == 1}
        ends = (*fed.values(), *self._aliases.values(), *outputs.values())
        ops = {op.name: op for op in in_order(edge.op for edge in ends)}
        return Graph(self._reader.origin, ops, fed, outputs, bare | self._aliases | outputs | fed)

    def _placeholders(self, model: Layer) -> Iterator[tuple[str, Flow]]:
        by_name = {layer.name: layer for layer in model.layers}
        for name in [each.layer for each in leaves(model.inputs, Reference)] or [*by_name][:1]:
            if (first := by_name.get(name)) is None:
                raise self._reader.damaged(f"the input {name!r} is no layer")
            if first.class_name != "InputLayer":
                name = f"{name}_input"
            while first.is_model:
                first = first.layers[0]
            config = first.config
            shape = config.get("batch_shape") or config.get("batch_input_shape")
            shape = shape or model.config.get("build_input_shape")
            if not isinstance(shape, list):
                shape = None
            elif len(shape) > limits.RANK or not all(n is None or is_integer(n, 0) for n in shape):
                raise self._reader.damaged(f"the input {name!r} has the shape {shape!r:.60}")
            dtype = config.get("input_dtype") or config.get("dtype")
            dtype = dtype if isinstance(dtype, str) and "mixed" not in dtype else "float32"
            op = Op("Placeholder", name, [], {"dtype": dtype, "shape": shape and tuple(shape)})
            if config.get("ragged"):
                op = Op("Unsupported", name, [], {"what": f"the ragged input {name!r}"})
            yield name, Flow(self._lowering.add(op, name), len(shape or ()) or None, None, dtype)

    def _model(self, call: Call, model: Layer, given: Any) -> list[Flow]:
        if model.class_name == "Functional":
            return self._functional(call, model, given)
        flows = list(leaves(given, Flow))
        for layer in model.layers:
            if layer.class_name != "InputLayer":
                flows = self._layer(call, layer, Node([flows], {}))
        return flows

    def _functional(self, call: Call, model: Layer, given: Any) -> list[Flow]:
        names = [each.layer for each in leaves(model.inputs, Reference)]
        if isinstance(given, dict) and not isinstance(model.inputs, dict):
            given = [given.get(name) for name in names]
        elif isinstance(given, dict):
            given = {key: given.get(key) for key in model.inputs}
        flows = list(leaves(given, Flow))
        if len(flows) != len(names):
            raise self._reader.damaged(f"{model.name!r} is called with the wrong number of inputs")
        if not {layer.name for layer in model.layers}.issuperset(names):
            raise self._reader.damaged(f"an input of {model.name!r} is no layer")
        made = {(name, 0): [flow] for name, flow in zip(names, flows, strict=True)}
        layers = {layer.name: layer for layer in model.layers}
        nodes = {(x.name, at): node for x in model.layers for at, node in enumerate(x.nodes)}
        skipped = self._with_own_first_node(model)

        def key_of(reference: Reference) -> _Key:
            is_counted_on = reference.layer in skipped and reference.dtype is None
            key = reference.layer, reference.node - is_counted_on
            if key not in nodes and key not in made:
                raise self._reader.damaged(f"{model.name!r} has no call {key[1]} of {key[0]!r}")
            return key

        feeding = {key: list(map(key_of, leaves(node, Reference))) for key, node in nodes.items()}
        turns = _turns(list(map(key_of, leaves(model.outputs, Reference))), feeding)
        # Keras 3's MultiHeadAttention takes its inputs' masks away, for all that runs after it.
        unmasked = {
            (key_of(each), each.output): turns[key]
            for key in reversed(turns)
            if call.is_keras3 and layers[key[0]].class_name == "MultiHeadAttention"
            for each in leaves(nodes.get(key), Reference)
        }

        def flow_of(reference: Reference, user: _Key = ("", 0)) -> Flow:
            results = made[key_of(reference)]
            if 0 <= reference.output < len(results):
                flow = results[reference.output]
            elif reference.output > 0 and results and results[0].edge.op.type == "Unsupported":
                flow = Flow(results[0].edge.op[reference.output])
            else:
                raise self._reader.damaged(f"{reference.layer!r} has no output {reference.output}")
            if turns.get(user, len(turns)) > unmasked.get(
                (key_of(reference), reference.output), inf
            ):
                flow = replace(flow, mask=None)
            if flow.rank is None and reference.rank is not None:
                flow = replace(flow, rank=reference.rank, dtype=reference.dtype or flow.dtype)
            return flow

        stack, begun = list(reversed(nodes)), set()
        while stack:
            key = stack.pop()
            if key in made:
                continue
            if not (waiting := [each for each in feeding[key] if each not in made]):
                node = Node(*resolved(list(nodes[key]), partial(flow_of, user=key)))
                made[key] = self._layer(call, layers[key[0]], node)
            elif key in begun:
                raise self._reader.damaged(f"the layer {key[0]!r} depends on itself")
            else:
                begun.add(key)
                stack += [key, *reversed(waiting)]
        return list(map(flow_of, leaves(model.outputs, Reference)))

    def _with_own_first_node(self, model: Layer) -> set[str]:
        """The nested models whose calls count from 1, after the node that joins their own ends.

        Keras 3 counts so only for a functional model, and only in the list of outputs.
        """
        is_keras3 = self._reader.major == 3
        everything = [model.outputs, [layer.nodes for layer in model.layers]]
        bare = (each for each in leaves(everything, Reference) if each.dtype is None)
        return {
            layer.name
            for layer in model.layers
            if layer.class_name == "Functional" or not is_keras3
        } - {each.layer for each in bare if each.node == 0}

    def _layer(self, outer: Call, layer: Layer, node: Node) -> list[Flow]:
        path = f"{outer.path}/{layer.name}" if outer.path else layer.name
        limits.check(self._reader.origin, "a layer's path", len(path), limits.NAME_CHARACTERS)
        results = self._called(outer, layer, node, path)
        if not results:
            raise self._reader.damaged(f"the layer {path!r} has no input")
        for at, result in enumerate(results):
            self._aliases.setdefault(f"{path}:{at}" if at else path, result.edge)
        self._paths.setdefault(layer.name, set()).add(path)
        return results

    def _wrapped(self, outer: Call, layer: Layer, x: Flow) -> list[Flow]:
        return self._called(outer, layer, Node([x], {}), outer.path)

    def _called(self, outer: Call, layer: Layer, node: Node, path: str) -> list[Flow]:
        training = node.kwargs.get("training")
        call = Call(
            self._lowering,
            layer.class_name,
            path,
            layer.config | {k: v for k, v in node.kwargs.items() if v is not None},
            list(node.args),
            self._saved.get(layer, ()),
            is_trainable=outer.is_trainable and layer.config.get("trainable") is not False,
            is_training=outer.is_training if training is None else training is not False,
            layers=layer.layers,
        )
        try:
            if layer.is_model:
                return self._model(call, layer, _with_masks(call))
            results = table.row_of(layer).lower(call)
            call.finish()
        except Unhandled as problem:
            inputs = [each.edge for each in leaves(node, Flow)]
            inputs += (call.weight(_word(each), each) for each in call.saved)
            what = f"the {layer.class_name:.60} layer {path!r} {problem}".rstrip()
            return [Flow(call.op("Unsupported", *inputs, what=what))]
        return results if isinstance(results, list) else [results]


def _turns(outputs: list[_Key], feeding: dict[_Key, list[_Key]]) -> dict[_Key, int]:
    """When Keras makes each call: the farthest from the outputs first."""
    finished, seen, stack = [], set(), [(key, False) for key in reversed(outputs)]
    while stack:
        key, is_finished = stack.pop()
        if is_finished:
            finished.append(key)
        elif key not in seen:
            seen.add(key)
            stack += [(key, True), *((each, False) for each in reversed(feeding.get(key, [])))]
    depths: dict[_Key, int] = {}
    for key in reversed(finished):
        depth = depths.setdefault(key, 0)
        for each in feeding.get(key, []):
            depths[each] = max(depths.get(each, 0), depth + 1)
    return {key: at for at, key in enumerate(sorted(depths, key=lambda key: -depths[key]))}


def _with_masks(call: Call) -> Any:
    """A nested model's inputs, with the masks that its call passes beside them."""
    call.bind("inputs")
    given, masks = call.get("inputs"), call.get("mask")
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], dict):
        return given[0]
    if isinstance(given, Flow) and isinstance(masks, Flow):
        return replace(given, mask=call.mask(given))
    if isinstance(given, list) and isinstance(masks, list) and len(given) == len(masks):
        return [
            replace(x, mask=mask.edge) if isinstance(x, Flow) and isinstance(mask, Flow) else x
            for x, mask in zip(given, masks, strict=True)
        ]
    return given


def _word(saved: Saved) -> str:
    """A name for a variable of an unknown layer, which may hold several layers of its own."""
    word = f"weight_{saved.position}" if saved.word == "weight" else saved.word
    return "/".join([*saved.steps, word])

"""Runs a Keras model or a `tf.Module` once while watching its layers, and leaves it as it was."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np

from weightpack._core.arrays import as_tensor
from weightpack._core.errors import UsageError
from weightpack._core.running import Watcher, trying_example
from weightpack._dialects.objects import Graph, Node
from weightpack._tracked.variables import Variable, inherits, is_eager, is_variable, tensorflow
from weightpack._tracked.walk import Walk, is_layer


def is_module(value: Any) -> bool:
    return is_layer(value) or inherits(value, "Module", package="tensorflow")


def descent(
    graph: Graph, objects: Mapping[Node, Any], variable: Node
) -> tuple[tuple[int | str, ...], list[Any]]:
    """The steps from the root down to a variable's layer, and the layers on the way."""
    edges, nodes = graph.paths[variable][:-1], [graph.root]
    for edge in edges:
        nodes.append(graph.edges(nodes[-1])[edge])
    depths = [depth for depth, node in enumerate(nodes) if is_module(objects[node])]
    steps = tuple(int(e[1:]) if e[:1] == "#" and e[1:].isdecimal() else e for e in edges)
    return steps[: max(depths, default=None)], [objects[nodes[depth]] for depth in depths]


def check_runnable(model: Any) -> None:
    if not is_module(model) or not callable(model):
        raise UsageError(
            f"Only a Keras model or a callable tf.Module can be run on an example, found "
            f"{type(model).__name__}. Pass the model itself."
        )


def run(model: Any, example: Any, watcher: Watcher) -> None:
    """Runs the model eagerly in inference mode, calling the watcher for it and for each layer."""
    check_runnable(model)
    walk = Walk({})
    walk.node(model)
    layers = {id(each): each for each in walk.objects.values() if is_module(each)}
    for outer in [model] if is_layer(model) else list(filter(is_layer, layers.values())):
        layers |= {id(each): each for each in outer._flatten_layers()}
    variables = list(filter(is_variable, walk.objects.values()))
    if not all(map(is_eager, variables)):
        raise UsageError("A model in a TF1 graph can't be run on an example. Build it eagerly.")
    with trying_example(), ExitStack() as undo:
        _run_eagerly(undo)
        _preserve_seeds(undo)
        # Keras 2 does not track the states of a recurrent layer.
        states = [s for each in layers.values() for s in _flat(getattr(each, "states", None))]
        for variable in filter(is_variable, (*variables, *states)):
            if not variable.trainable or any(variable is state for state in states):
                _preserve(variable, undo)
        for layer in filter(is_layer, layers.values()):
            undo.callback(_unwatch, layer, vars(layer).get("call"))
            vars(layer)["call"] = _watched(layer, layer.call, watcher)
        plain = {type(each) for each in layers.values() if callable(each) and not is_layer(each)}
        for kind, call in [(kind, inspect.getattr_static(kind, "__call__")) for kind in plain]:
            undo.enter_context(patch.object(kind, "__call__", _watched_class(kind, call, watcher)))
        _call(model, _as_tensors(example, model))


def _call(model: Any, given: Any) -> None:
    """Calls the model on the example.

    A tuple or a dict is one nested input, unless the model has parameters for its members.
    """
    parameters = inspect.signature(model.call if is_layer(model) else model.__call__).parameters
    mode = {"training": False} if is_layer(model) or "training" in parameters else {}
    is_graph = inherits(model, "Functional", "Sequential")
    names = [] if is_graph else [name for name in parameters if name not in ("training", "mask")]
    if isinstance(given, Mapping) and names and names[0] in given:
        rest = {**mode, **given}
        model(rest.pop(names[0]), **rest)
    elif isinstance(given, tuple) and (len(given) == 1 or len(names) > 1):
        model(*given, **mode)
    else:
        model(list(given) if is_graph and isinstance(given, tuple) else given, **mode)


def _as_tensors(value: Any, model: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_tensors(each, model) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_tensors(each, model) for each in value)
    if not hasattr(value, "__array__") or inherits(value, "RaggedTensor", package="tensorflow"):
        return value
    array = np.array(as_tensor(value, "The example").read())
    if array.dtype == np.float64 and getattr(model, "dtype", None) != "float64":
        array = array.astype(np.float32)
    if not inherits(model, "Operation"):
        return tensorflow().convert_to_tensor(array)
    return array if array.dtype == object else sys.modules["keras"].ops.convert_to_tensor(array)


def _flat(value: Any) -> list[Any]:
    is_nested = isinstance(value, list | tuple)
    return [leaf for each in value for leaf in _flat(each)] if is_nested else [value]


def _run_eagerly(undo: ExitStack) -> None:
    if tf := sys.modules.get("tensorflow"):
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
    if jax := sys.modules.get("jax"):
        undo.enter_context(jax.disable_jit())
    if torch := sys.modules.get("torch"):
        undo.enter_context(torch.no_grad())


def _preserve_seeds(undo: ExitStack) -> None:
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        generator = state.get_global_attribute("global_seed_generator")
        undo.callback(state.set_global_attribute, "global_seed_generator", generator)
        if generator is not None:
            _preserve(generator.state, undo)
    if ops := sys.modules.get("tensorflow.python.ops.stateful_random_ops"):
        if ops.global_generator is not None:
            _preserve(ops.global_generator.state, undo)
        # After `tf.random.set_seed`, each random op takes its seed from this.
        context = sys.modules["tensorflow.python.eager.context"].context()
        if seeds := getattr(context, "_rng", None):
            undo.callback(seeds.setstate, seeds.getstate())


def _preserve(variable: Any, undo: ExitStack) -> None:
    held = Variable([variable], None)
    undo.callback(held.assign, held.compute())


def _watched(layer: Any, call: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    @wraps(call)
    def watched(*args: Any, **kwargs: Any) -> Any:
        finish = watcher(layer, (args, kwargs))
        finish(outputs := call(*args, **kwargs))
        return outputs

    return watched


def _unwatch(layer: Any, own_call: Any) -> None:
    del vars(layer)["call"]
    if own_call is not None:
        vars(layer)["call"] = own_call


def _watched_class(kind: type, call: Any, watcher: Watcher) -> property:
    """A watched `__call__` to put on a module's class.

    Python looks for `__call__` on the class, never on the object.
    """

    def bound(module: Any) -> Any:
        method = call.__get__(module, kind)
        return _watched(module, method, watcher) if type(module) is kind else method

    return property(bound)

"""Runs a model once, and notes which Flax layers it calls, on what, and with which weights.

A function shows its layers and weights only as it runs. Arrays never change, so the calls are
kept, and told to a watcher afterwards.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError
from weightpack._core.running import Order, Run, Watcher, trying_example
from weightpack._core.tensor import Tensor
from weightpack._traces.recording import Facts, Recorder
from weightpack.jax._hooks import intercepting
from weightpack.jax._layers import respelled
from weightpack.jax._trees import Leaf, LeafValue, Tree, is_flax

Apply = Callable[..., Any]
"""Takes the parameters, and then the example."""
Path = tuple[str, ...]

_ATTENTIONS = ("MultiHeadDotProductAttention", "MultiHeadAttention")


@dataclass(eq=False)
class _Layer:
    facts: Facts
    callers: list[_Layer]
    """The layers that were running at its first call, the outermost first."""


@dataclass
class _Call:
    path: Path
    layer: _Layer
    arguments: list[Any]
    outputs: list[Any] = field(default_factory=list)
    inner: list[_Call] = field(default_factory=list)

    def replay(self, watcher: Watcher, needs_values: bool) -> None:
        """Inside a transformation such as `vmap` or `remat`, a layer has no values to show."""
        values = (*self.arguments, *self.outputs)
        if not (needs_values and any(isinstance(each, jax.core.Tracer) for each in values)):
            finish = watcher(self.layer, self.arguments)
            for call in self.inner:
                call.replay(watcher, needs_values)
            finish(self.outputs)


class Recording:
    """One run of `apply(model, example)`. `names` has the weights' names by their arrays' ids."""

    def __init__(self, apply: Apply, model: Any, example: Any, names: Mapping[int, str]) -> None:
        self._names = names
        self._layers: dict[Path, _Layer] = {}
        self._weights: dict[str, tuple[Path, Leaf]] = {}
        """Each with the path of its own layer."""
        self._scopes: dict[object, Path] = {}
        """Where the paths of each outermost module start. A function may call several."""
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._nnx_paths: dict[int, Path] = {}
        self._linen_scope: Path = ()
        self._running: list[_Call] = []
        with trying_example(), jax.disable_jit(), intercepting(self._on_call):
            if is_flax(model, "nnx", "Module"):
                model = self._copy_of(model)
            given = jax.tree_util.tree_map(_as_jax, example)
            self._whole = _Call((), _Layer(Facts("", ""), []), _arrays(given))
            if isinstance(given, Mapping):
                outputs = apply(model, **given)
            else:
                outputs = apply(model, *(given if type(given) is tuple else [given]))
            self._whole.outputs = _arrays(outputs)

    def order(self) -> Run:
        self._whole.replay(order := Order(), needs_values=False)
        return Run(order.of_weights(self._lineages()), None)

    def trace(self) -> Contents:
        tensors: dict[str, Tensor] = {
            name: LeafValue(leaf, name) for name, (_, leaf) in self._weights.items()
        }
        model = Contents(tensors, origin="the model", layout="flax")
        recorder = Recorder(model, self._lineages(), lambda layer: layer.facts)
        self._whole.replay(recorder, needs_values=True)
        return recorder.contents()

    def _on_call(
        self, module: Any, proceed: Callable[[Any], Any], arguments: Any, is_call: bool
    ) -> Any:
        outer = self._running[-1] if self._running else None
        if is_flax(module, "nnx", "Module"):
            if not outer and id(module) not in self._nnx_paths:
                module = self._copy_of(module)
            path = self._nnx_paths.get(id(module))  # a transformation makes copies of its own
        elif outer:
            path = (*self._linen_scope, *module.path) if is_call else None
        else:
            tree = Tree(module.variables)
            self._linen_scope = () if module.path else self._scope_of(module, tree)
            path = (*self._linen_scope, *module.path)
            self._add_weights(tree, path, collections=1)
        if path is None or (outer and outer.path == path):
            return proceed(module)
        if path not in self._layers:
            self._layers[path] = _Layer(_facts(module, path), [c.layer for c in self._running])
        call = _Call(path, self._layers[path], _arrays(arguments))
        self._running.append(call)
        try:
            outputs = proceed(module)
        finally:
            self._running.pop()
        call.outputs = _arrays(outputs)
        (outer or self._whole).inner.append(call)
        return outputs

    def _copy_of(self, module: Any) -> Any:
        """An nnx module's stand-in, in inference mode. It shares the arrays and no state."""
        if id(module) not in self._copies:
            copy = Tree(module).rebuilt({})
            copy.eval()
            self._copies[id(module)] = module, copy  # holding the module keeps its id its own
            scope = self._scope_of(module, tree := Tree(copy))
            self._add_weights(tree, scope, collections=0)
            for path, each in tree.modules.items():
                self._nnx_paths[id(each)] = (*scope, *filter(None, path.split("/")))
        return self._copies[id(module)][1]

    def _scope_of(self, module: Any, tree: Tree) -> Path:
        weights = tuple(id(leaf.value) for leaf in tree.leaves)
        count = len(self._scopes)
        return self._scopes.setdefault(weights, (f"{type(module).__name__}_{count}",)[:count])

    def _add_weights(self, tree: Tree, scope: Path, collections: int) -> None:
        """`collections` is how many keys, such as linen's `params`, come before a layer's path."""
        paths = {
            "/".join((*leaf.keys[:collections], *scope, *leaf.keys[collections:])): leaf
            for leaf in tree.leaves
            if not isinstance(leaf.value, jax.core.Tracer) and not leaf.is_random_key
        }
        for path, leaf in paths.items():
            name = self._names.get(id(leaf.value)) or respelled(path, paths)
            self._weights[name] = (*scope, *leaf.keys[collections:-1]), leaf

    def _lineages(self) -> dict[str, list[object]]:
        """For each weight, the layers that called down to its own.

        These need not be its parents: linen's `RNN` calls a cell that was made beside it.
        """
        found: dict[str, list[object]] = {}
        for name, (path, _) in self._weights.items():
            parents = (self._layers.get(path[:end]) for end in range(len(path), -1, -1))
            if nearest := next(filter(None, parents), None):
                uncalled = [] if path in self._layers else [path]
                found[name] = [*nearest.callers, nearest, *uncalled]
        return found


def traced(model: Any, example: Any) -> Contents:
    """A trace of a module, of one of its methods, or of any other function of the example."""
    method = model.__name__ if inspect.ismethod(model) else None
    module = model.__self__ if method else model
    if is_flax(module, "linen", "Module") and module.scope is not None:
        unbound, variables = module.unbind()

        def apply(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
            return unbound.apply(variables, *args, method=method, **kwargs)

        return Recording(apply, variables, example, {}).trace()
    if is_flax(model, "linen", "Module") or not callable(model):
        raise UsageError(
            "Expected an nnx.Module, a bound linen module or a function of the example, found "
            f"{type(model).__name__}. For a linen module, pass model.bind(variables)."
        )
    if method and is_flax(module, "nnx", "Module"):
        return Recording(model.__func__, module, example, {}).trace()
    return Recording(_call, model, example, {}).trace()


def own_apply(model: Any) -> Apply | None:
    """How an nnx module or a `TrainState` is run. No other tree tells."""
    if is_flax(model, "nnx", "Module") and callable(model):
        return _call
    has_function = callable(getattr(model, "apply_fn", None)) and hasattr(model, "params")
    return _apply_train_state if has_function else None


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _apply_train_state(state: Any, /, *args: Any, **kwargs: Any) -> Any:
    variables = dict(state.params) if "params" in state.params else {"params": state.params}
    if statistics := getattr(state, "batch_stats", None):
        variables["batch_stats"] = statistics
    return state.apply_fn(variables, *args, **kwargs)


def _facts(module: Any, path: Path) -> Facts:
    name = "/".join(path) or type(module).__name__
    classes = {base.__name__ for base in type(module).__mro__ if "flax" in base.__module__}
    return Facts(
        name,
        name,
        vars(module).get("epsilon"),
        is_attention=not classes.isdisjoint(_ATTENTIONS),
        is_opaque=not classes.isdisjoint(("RNN", "RNNCellBase")),
    )


def _as_jax(value: Any) -> Any:
    return jax.numpy.asarray(value) if isinstance(value, np.ndarray) else value


def _arrays(value: Any) -> list[Any]:
    """The arrays in a call's arguments or outputs, without random keys or modules' weights."""
    leaves = jax.tree_util.tree_leaves(value, lambda node: is_flax(node, "nnx", "Module", "Rngs"))
    arrays = (each for each in leaves if isinstance(each, jax.Array | np.ndarray))
    return [each for each in arrays if not jax.dtypes.issubdtype(each.dtype, jax.dtypes.prng_key)]

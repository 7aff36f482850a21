"""Takes a pytree apart into named arrays, and puts a new one together."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from weightpack._core import dtypes
from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError, UsageError
from weightpack._core.tensor import Computed

_NUMBERS = (bool, int, float, complex)
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, *_NUMBERS)


def is_flax(value: Any, module: str, *classes: str) -> bool:
    """Whether the value is of one of these Flax classes. It never imports Flax."""
    found = sys.modules.get(f"flax.{module}")
    return any(isinstance(value, vars(found).get(name, ())) for name in classes) if found else False


class Leaf(NamedTuple):
    number: int
    """Its place among all the leaves of its tree."""
    keys: tuple[str, ...]
    holders: tuple[Any, ...]
    """The node that has each key."""
    value: Any

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def is_random_key(self) -> bool:
        dtype = getattr(self.value, "dtype", None)
        return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


class Tree:
    def __init__(self, root: Any) -> None:
        self._graph = None
        self.modules: dict[str, Any] = {}
        """The submodules by path, if the root is an nnx module."""
        if is_flax(root, "nnx", "Module"):
            nnx = sys.modules["flax.nnx"]
            self.modules = {
                "/".join(map(str, path)): node
                for path, node in nnx.iter_graph(root)
                if isinstance(node, nnx.Module)
            }
            self._graph, root = nnx.split(root)
        self._values, self._structure = jax.tree_util.tree_flatten(root)
        leaves = [Leaf(number, *found) for number, found in enumerate(_walk(root, (), ()))]
        for leaf in leaves:
            _refuse_hidden_state(leaf)
        self.leaves = [leaf for leaf in leaves if isinstance(leaf.value, _ARRAYS)]
        """The arrays and numbers. Any other leaf, such as a function, is left as it is."""

    def rebuilt(self, by_number: Mapping[int, Any]) -> Any:
        values = [by_number.get(number, value) for number, value in enumerate(self._values)]
        root = self._structure.unflatten(values)
        return root if self._graph is None else sys.modules["flax.nnx"].merge(self._graph, root)


def _refuse_hidden_state(leaf: Leaf) -> None:
    has_state = hasattr(leaf.value, "shape") or is_flax(leaf.value, "nnx", "Module", "Optimizer")
    if has_state and not isinstance(leaf.value, _ARRAYS):
        raise UsageError(
            f"Expected a JAX or NumPy array at {leaf.path!r}, found a {type(leaf.value).__name__}, "
            "which JAX can't look into. Pass the arrays that it holds."
        )


def _walk(
    node: Any, keys: tuple[str, ...], holders: tuple[Any, ...]
) -> Iterator[tuple[tuple[str, ...], tuple[Any, ...], Any]]:
    is_box = is_flax(node, "core.meta", "AxisMetadata") or is_flax(
        node, "nnx", "Variable", "VariableState"
    )
    children, _ = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    for path, child in children:
        if not path:
            yield keys, holders, child
        elif is_box and len(children) == 1:
            yield from _walk(child, keys, holders)
        else:
            yield from _walk(child, (*keys, _spelled(path[0])), (*holders, node))


def _spelled(entry: Any) -> str:
    fields = (getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field))
    return str(next(fields, entry))


class LeafValue(Computed):
    """A leaf as a tensor. A typed random key is read as its raw bits."""

    __slots__ = ("leaf", "name")

    def __init__(self, leaf: Leaf, name: str) -> None:
        form = np.asarray(leaf.value) if type(leaf.value) in _NUMBERS else leaf.value
        if isinstance(form, jax.core.Tracer):
            raise UsageError(f"{name!r} is being traced. Capture and restore outside jax.jit.")
        if leaf.is_random_key:
            form = jax.eval_shape(jax.random.key_data, form)
        dtype = dtypes.from_numpy(np.dtype(form.dtype))
        if dtype is None or dtype is dtypes.STRING:
            raise UnsupportedError(
                f"{name!r}: expected numbers or booleans, found dtype {form.dtype}. Cast it first."
            )
        super().__init__(dtype, tuple(form.shape))
        self.leaf, self.name = leaf, name

    def compute(self) -> Array:
        value = self.leaf.value
        if isinstance(value, jax.ShapeDtypeStruct):
            raise UsageError(f"{self.name!r} has a shape but no values. Pass real arrays.")
        if isinstance(value, jax.Array) and value.is_deleted():
            raise UsageError(f"{self.name!r} was donated or deleted. Pass the newest tree.")
        if isinstance(value, jax.Array) and not (
            value.is_fully_addressable or value.is_fully_replicated
        ):
            raise UnsupportedError(
                f"{self.name!r} is sharded over processes. Gather the tree first, with "
                "jax.experimental.multihost_utils.process_allgather."
            )
        return np.array(jax.random.key_data(value) if self.leaf.is_random_key else value)


def like(leaf: Leaf, array: Array) -> Any:
    """The array as the same kind of value as the leaf's, and on the same devices."""
    old = leaf.value
    if isinstance(old, np.ndarray | np.generic):
        return array if isinstance(old, np.ndarray) else array[()]
    if isinstance(old, _NUMBERS):
        return array.item()
    new: Any = array
    if leaf.is_random_key:
        new = jax.random.wrap_key_data(array, impl=_algorithm(old))
    # An array that was free to move between devices must stay so.
    return jax.device_put(new, old.sharding if getattr(old, "committed", True) else None)


def _algorithm(key: Any) -> Any:
    """A key's random algorithm. It is asked inside a trace, so that an abstract key works too."""
    found = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return found[0]

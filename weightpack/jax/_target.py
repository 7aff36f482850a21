"""Describes a tree of parameters and its optax state, and makes new ones."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from weightpack._core import state_dicts
from weightpack._core.contents import STATE, Contents, Note
from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError, some
from weightpack._core.running import Run
from weightpack._core.tensor import Tensor
from weightpack._model.optimizers.settings import SCHEDULE
from weightpack._model.optimizers.state import group_name
from weightpack._restore.target import Changes, Target
from weightpack.jax import _layers, _optimizers
from weightpack.jax._running import Apply, Recording
from weightpack.jax._trees import Leaf, LeafValue, Tree, like

_COLLECTIONS = ("params", "batch_stats")
CANNOT_RUN = (
    "A tree of parameters does not say how it is run on `example`. Pass apply=model.apply, or any "
    "function of the parameters and the example. Or leave out `example`."
)


@dataclass(kw_only=True)
class Live(Target):
    trees: list[Tree]
    """The parameters, and perhaps the optimizer's state."""
    leaves: dict[str, tuple[Tree, Leaf]] = field(default_factory=dict)
    trainers: dict[str, _optimizers.Trainer] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)
    """The new trees, once they are assigned."""
    apply: Apply | None = None

    def add(self, name: str, tree: Tree, leaf: Leaf) -> None:
        if name in self.leaves:
            raise UsageError(f"Two leaves both have the path {name!r}. Rename one of them.")
        self.leaves[name] = tree, leaf
        self.contents.tensors[name] = LeafValue(leaf, name)

    def add_parameters(self, tree: Tree) -> None:
        """Adds each leaf under its path, and groups them into layers across Flax's collections."""
        bare = _without_collections(tree.leaves)
        known = set(bare)
        paths: dict[str, str] = {}
        modules = {}
        training = state_dicts.training_state([leaf.path for leaf in tree.leaves])
        for leaf, written in zip(tree.leaves, bare, strict=True):
            path = _layers.respelled(written, known)
            name = leaf.path.removesuffix(written) + path
            self.add(name, tree, leaf)
            spellings = (
                path,
                written,
                *(f"{c}/{p}" for c in _COLLECTIONS for p in (path, written)),
            )
            self.aliases[name] = [each for each in dict.fromkeys(spellings) if each != name]
            is_step = leaf.keys[-1:] == ("step",) and hasattr(leaf.holders[-1], "opt_state")
            if is_step and leaf.path not in training:  # a stateless optimizer needs no step
                self.optional[name] = None
            if is_step or leaf.path in training:
                self.required.add(name)
            if leaf.is_random_key or "rngs" in leaf.keys[:-1] or name in self.required:
                self.contents.notes[name] = STATE
                continue
            paths[name], modules[name] = path, tree.modules.get("/".join(leaf.keys[:-1]))
            # Flax calls no matrix `weight`, so one of that name is in no layout that we know.
            is_foreign = leaf.keys[-1] == "weight" and np.ndim(leaf.value) > 1
            self.contents.notes[name] = Note(
                label=path if path != name else None, layout="given" if is_foreign else None
            )
        self.layers = _layers.layers_of(paths, self.contents.tensors, modules)

    def add_optimizers(self, tree: Tree) -> None:
        shapes = {name: tensor.shape for name, tensor in self.contents.tensors.items()}
        self.trainers = _optimizers.trainers(tree.leaves, self._weights_by_path())
        # A schedule outside every mask is listed with the first optimizer, and serves them all.
        is_constant = not any(trainer.has_schedule for trainer in self.trainers.values())
        for owner, trainer in self.trainers.items():
            self.optimizers[owner] = trainer.described(owner)
            self.given.add(owner)
            self.contents.notes |= trainer.notes(owner, shapes)
            settings = trainer.implied() | _numbers(trainer.injected)
            if is_constant or trainer.has_schedule:
                settings[SCHEDULE] = float(trainer.has_schedule)
            self.contents.hyperparameters[owner] = settings
            for part in trainer.parts:
                self.add(part.name, tree, part.leaf)
                if part.name not in trainer.weights:
                    self.aliases[part.name] = []

    def _weights_by_path(self) -> dict[str, str]:
        """Each weight by every clear ending of its path: an optimizer may see a subtree."""
        keys = {name: self.leaves[name][1].keys for name in self.contents.named("weight")}
        found: dict[str, str] = {}
        for start in reversed(range(max(map(len, keys.values()), default=0))):
            endings = {n: "/".join(k[start:]) for n, k in keys.items() if start < len(k)}
            counts = Counter(endings.values())
            found |= {
                ending: name
                for name, ending in endings.items()
                if counts[ending] == 1 or keys[name][:start] == ("params",)
            }
        return found

    def snapshot(self) -> Contents:
        """A copy of every value, with scheduled rates too, though they can't be assigned."""
        for owner, trainer in self.trainers.items():
            self.contents.hyperparameters[owner] |= _numbers(trainer.scheduled)
        self._join_alike()
        return super().snapshot()

    def _join_alike(self) -> None:
        """Merges optimizers of one class and step into one with several groups."""
        live, alike = self.contents, defaultdict(list)
        for owner, trainer in self.trainers.items():
            counts = {live.tensors[p.name].read().item() for p in trainer.parts if p.is_counter}
            alike[self.optimizers[owner].kind, frozenset(counts)].append(owner)
        for first, *others in alike.values():
            for index, owner in enumerate(others, 1):
                live.hyperparameters[group_name(first, index)] = live.hyperparameters.pop(owner)
                live.notes |= {
                    name: note._replace(optimizer=first, settings={"group": index})
                    for name, note in live.notes.items()
                    if note.optimizer == owner
                }

    def run_order(self, example: Any) -> Run:
        return self._recording(example, {}).order()

    def traced(self, example: Any, changes: Changes) -> Contents:
        return self._recording(example, changes.values).trace()

    def _recording(self, example: Any, values: Mapping[str, Tensor]) -> Recording:
        """Runs a copy of the parameters, with these values. An abstract leaf gets zeros."""
        if self.apply is None:
            raise UsageError(CANNOT_RUN)
        copies, names = {}, {}
        for name, (tree, leaf) in self.leaves.items():
            if tree is self.trees[0]:
                tensor = values.get(name, self.contents.tensors[name])
                is_abstract = name not in values and isinstance(leaf.value, jax.ShapeDtypeStruct)
                array = np.zeros(tensor.shape, tensor.dtype.numpy) if is_abstract else tensor.read()
                copies[leaf.number] = copy = like(leaf, array)
                names[id(copy)] = name
        return Recording(self.apply, self.trees[0].rebuilt(copies), example, names)

    def assign(self, changes: Changes) -> None:
        new: dict[Tree, dict[int, Any]] = {tree: {} for tree in self.trees}

        def put(name: str, array: Array) -> None:
            tree, leaf = self.leaves[name]
            new[tree][leaf.number] = like(leaf, array)

        for name in self._to_zero(set(changes.resets)):
            tensor = self.contents.tensors[name]
            put(name, np.zeros(tensor.shape, tensor.dtype.numpy))
        for name, tensor in changes.values.items():
            put(name, tensor.read())
        for owner, settings in changes.hyperparameters.items():
            for key, number in settings.items():
                leaf = self.trainers[owner].injected[key].leaf
                array = np.asarray(number, np.asarray(leaf.value).dtype)
                new[self.trees[1]][leaf.number] = like(leaf, array)
        self.results = [tree.rebuilt(new[tree]) for tree in self.trees]

    def _to_zero(self, resets: set[str]) -> list[str]:
        """The names among `resets` that must be set to zero.

        A state that no step has touched stays as it is, since only it knows its first values.
        """
        counters = (self.leaves[name][1].value for name in resets & self.required)
        if any(np.ndim(c) == 0 and np.asarray(c).dtype.kind in "iu" and c for c in counters):
            raise UsageError("The opt_state must start afresh. Pass a new TrainState.")
        parts = []
        for trainer in self.trainers.values():
            own = [part for part in trainer.parts if part.name in resets]
            is_new = bool(own) and trainer.is_untouched
            parts += [
                part
                for part in own
                if not is_new or isinstance(part.leaf.value, jax.ShapeDtypeStruct)
            ]
        if unknown := [part.name for part in parts if not part.starts_at_zero]:
            raise UsageError(
                f"{some(unknown)} must start afresh, and only the optimizer knows their first "
                "values. Pass a new state, from tx.init(params)."
            )
        return [part.name for part in parts]


def _numbers(parts: dict[str, _optimizers.Part]) -> dict[str, float]:
    return {key: float(part.leaf.value) for key, part in parts.items()}


def _without_collections(leaves: list[Leaf]) -> list[str]:
    bare = [
        "/".join(leaf.keys[1:]) if leaf.keys[0] in _COLLECTIONS and leaf.keys[1:] else leaf.path
        for leaf in leaves
    ]
    return bare if len(set(bare)) == len(bare) else [leaf.path for leaf in leaves]


def describe(params: Any, opt_state: Any) -> Live:
    trees = [Tree(root) for root in (params, opt_state)]
    if not trees[0].leaves or not trees[0].leaves[0].keys:
        raise UsageError(
            f"Expected a tree of arrays, such as a dict, or an nnx.Module, found "
            f"{type(params).__name__}. For a linen module, pass what its `init` returns."
        )
    if opt_state is not None and hasattr(opt_state, "init"):
        raise UsageError("Expected an optax state, found the optimizer. Pass tx.init(params).")
    live = Live(contents=Contents({}, origin="the tree", layout="flax"), trees=trees)
    live.add_parameters(trees[0])
    if opt_state is not None:
        live.add_optimizers(trees[1])
    return live

"""Names a live object's variables, and says what each is for."""

from collections.abc import Mapping
from typing import Any

from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UsageError, some
from weightpack._dialects import tf1
from weightpack._dialects.objects import VARIANT, Graph, Node
from weightpack._dialects.paths import endings_of
from weightpack._dialects.structure import Structure
from weightpack._model.optimizers.families import ADAM
from weightpack._model.optimizers.state import word_of
from weightpack._restore.target import named_optimizers
from weightpack._tracked import layers, naming, optimizers, running, tracing
from weightpack._tracked.hooks import Hooks
from weightpack._tracked.saveables import Saved, saved_in_graph
from weightpack._tracked.target import Live, Subject
from weightpack._tracked.variables import (
    Variable,
    inherits,
    is_eager,
    is_piece,
    is_tensorflows,
    is_variable,
    own_name,
)
from weightpack._tracked.walk import Walk, is_layer, is_trackable
from weightpack.names import flatten, strip_suffix

_NO_VARIABLES = "The target has no variables yet. If it is a Keras model, build it or call it once."


def describe(target: Any, optimizer: Any, session: Any = None, is_whole: bool = False) -> Live:
    """Describes a live target and its optimizers.

    A list of variables counts as a selection, unless `is_whole` says that it is all there is.
    """
    given = named_optimizers(optimizer)
    if strangers := [each for each in given.values() if not optimizers.is_optimizer(each)]:
        raise UsageError(f"Expected an optimizer, found {type(strangers[0]).__name__}.")
    live = _Description(Subject(target, given, session, is_whole), {}).live
    live.is_selection = live.structure is None and not is_whole
    return live


class _Description:
    def __init__(self, subject: Subject, stand_ins: Mapping[int, Any]) -> None:
        self._subject, self._walk = subject, Walk(stand_ins)
        self.live = live = Live.blank(subject, lambda others: _Description(subject, others).live)
        named = _named_variables(subject.target)
        root = self._root(named)
        given = [self._walk.node(optimizer) for optimizer in subject.optimizers.values()]
        inside = Graph(root).paths if given else {}
        for name, node in zip(subject.optimizers, given, strict=True):
            while node not in inside and root.children.setdefault(name, node) is not node:
                name += "_"
        graph = self._add_walked(root, is_structured=named is None)
        if not live.contents.named("weight", "slot", "average") and not named:
            raise UsageError(_NO_VARIABLES)
        models = self._models(root) if named is None else []
        self._add_optimizers(graph, given, models)
        self._add_layers(graph, models, is_structured=named is None)

    def _root(self, named: list[tuple[str, Any]] | None) -> Node:
        target = self._subject.target
        if named is not None:
            self._add_named(named)
            return self._walk.node([variable.parts[0] for variable in self.live.variables.values()])
        if not (
            is_trackable(target) or is_layer(target) or isinstance(target, list | tuple | Mapping)
        ):
            raise UsageError(
                "Expected a Session, a Keras model, a tf.Module, a tf.train.Checkpoint, or a list "
                f"or dict of variables, found {type(target).__name__}."
            )
        root = self._walk.node(target)
        if not all(map(_lists_its_weights, filter(is_layer, self._walk.objects.values()))):
            raise UsageError(_NO_VARIABLES)
        return root

    def _name_of(self, variable: Any) -> str | None:
        node = self._walk.find(variable)
        return node.key if node and node.key in self.live.contents.tensors else None

    def _add_named(self, named: list[tuple[str, Any]]) -> None:
        live = self.live
        groups: dict[str, dict[int, Any]] = {}
        for name, variable in named:
            groups.setdefault(name, {})[id(variable)] = variable
        if twice := [
            n for n, g in groups.items() if len(g) > 1 and not all(map(is_piece, g.values()))
        ]:
            raise UsageError(
                f"Several variables are named {some(twice)}. Pass the model that holds them, "
                "or a dict that gives each a name of its own."
            )
        for name, parts in groups.items():
            live.add(name, Variable(list(parts.values()), self._subject.session))
            first = live.variables[name].parts[0]
            node = self._walk.node(first)
            node.key = node.key or name
            live.tied |= {name: node.key} if node.key != name else {}
            # Keras 3 starts a path with the model's name.
            is_keras3 = not is_tensorflows(first) and name == own_name(first)
            live.aliases[name] = list(endings_of(name)) if is_keras3 else []
        tf1.infer(live.contents)
        if self._subject.is_graph:
            for name, saved in saved_in_graph(self._subject.session).items():
                live.aliases[live.add(name, saved)] = []

    def _add_walked(self, root: Node, is_structured: bool) -> Graph:
        live, walk = self.live, self._walk
        walk.add_slots()
        unnamed = {node: v for node, v in walk.variables().items() if node.key is None}
        for number, (node, variable) in enumerate(unnamed.items()):
            node.key = f"\0{number}"
            if not isinstance(variable, Saved):
                is_known = not is_tensorflows(variable) or variable.shape.is_fully_defined()
                node.shape = tuple(variable.shape) if is_known else ()
                node.label = naming.meaningful(own_name(variable))
        graph = Graph(root)
        notes, names = graph.notes(), {name: name for name in live.variables}
        model = walk.objects[root]
        first = map(walk.find, model.weights if is_layer(model) else ())
        in_order = [
            n for n in dict.fromkeys((*first, *graph.paths, *unnamed)) if n and n in unnamed
        ]
        # Weights first, since slots are named after them.
        for node in sorted(in_order, key=lambda node: node not in graph.paths):
            key, note, held = node.key or "", notes.get(node.key or ""), unnamed[node]
            if note is None or (node not in graph.paths and not _belongs(note, names)):
                continue
            variable = held if isinstance(held, Saved) else Variable([held], self._subject.session)
            if node in graph.paths:
                called = naming.along_path(graph, walk.objects, node, variable.name)
                node.key = names[key] = name = live.add(called.name, variable)
                live.aliases[name] = called.others
                live.hand_named |= {name} if called.by_hand else set()
                if note.role == "weight":
                    live.places[name], live.lineages[name] = running.descent(
                        graph, walk.objects, node
                    )
                notes[key] = note._replace(label=None) if note.label == name else note
            else:
                word = word_of(note) or (note.address or "").replace(":", "_")
                parts = (note.optimizer, word, names.get(note.variable or ""))
                names[key] = live.add("/".join(filter(None, parts)), variable)
        for key, name in names.items():
            note = notes.get(key, Note())
            if is_structured or note.optimizer is not None:
                live.contents.notes[name] = note._replace(variable=names.get(note.variable or ""))
        return graph

    def _models(self, root: Node) -> list[Any]:
        """The target if it is a model, or else the models among the objects that it holds."""

        def is_model(value: Any) -> bool:
            is_module = inherits(value, "Module", package="tensorflow")
            return is_layer(value) or (is_module and not optimizers.is_optimizer(value))

        objects = self._walk.objects
        held = [objects[node] for node in root.children.values()]
        return [objects[root]] if is_model(objects[root]) else list(filter(is_model, held))

    def _add_optimizers(self, graph: Graph, given: list[Node], models: list[Any]) -> None:
        live = self.live
        by_model = [self._names(model.trainable_variables) for model in models]
        inside = {name for model in models for name in self._names(model.variables)}
        weights = (name for name in live.contents.named("weight") if name in live.variables)
        beside = [
            name
            for name in weights
            if name not in inside and name not in live.tied and live.variables[name].dtype.is_float
            if live.variables[name].parts[0].trainable
        ]
        usual = (
            list(dict.fromkeys(name for names in by_model for name in names)) if models else beside
        )
        live.trainable = list(dict.fromkeys((*usual, *beside)))
        parts = live.parts(live.trainable)
        for node, optimizer in self._walk.optimizers().items():
            if node not in graph.paths:
                continue
            name = "/".join(graph.paths[node])
            live.add_optimizer(name, optimizer)
            live.given |= {name} if node in given else set()
            # Only an eager optimizer is built, since a restore adds no op to a graph.
            if (
                live.outermost(name) == name
                and parts
                and is_eager(parts[0])
                and not optimizers.is_built(optimizer, parts)
            ):
                live.unprepared[name] = [usual, *by_model]
        owners = {live.contents.note(name).optimizer for name in live.contents.named("slot")}
        for name in live.given - owners - live.unprepared.keys():
            if live.optimizers[name].family is ADAM:
                live.objection = (
                    "The optimizer has slots for none of the target's weights. Pass the one that "
                    "trains them, or a new one. In a graph, call minimize or apply_gradients first."
                )

    def _names(self, variables: list[Any]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self._name_of, variables))))

    def _add_layers(self, graph: Graph, models: list[Any], is_structured: bool) -> None:
        live, walk, described = self.live, self._walk, []
        for layer in filter(is_layer, walk.objects.values()):
            hooks = walk.hooks(layer)
            described += layers.described(layer, hooks.variables, self._name_of)
            stored = {key: name for key, v in hooks.stored.items() if (name := self._name_of(v))}
            live.hooked.append((hooks, stored, self._names(hooks.variables)))
            live.unbuilt_layers += [layer.name] * (not layer.built and not layer.weights)
        for name, saved in live.saved.items():
            if isinstance(saved.owner, Hooks):
                live.optional[name] = saved.owner.lack
            else:
                live.optional[name] = f"has nothing for {name!r}."
            if saved.is_variant:
                live.contents.notes[name] = VARIANT._replace(
                    address=live.contents.note(name).address
                )
        live.layers = layers.placed(described, live.contents)
        if is_structured:
            holders = layers.Holders(walk, self._name_of)
            keras_models = list(filter(is_layer, models))
            model = holders.of(keras_models[0]) if len(keras_models) == 1 else None
            is_keras3 = any(hasattr(each, "_trainable_variables") for each in keras_models)
            trainable = self._names([v for each in models for v in each.trainable_variables])
            live.structure = Structure(graph, model, is_keras3, trainable, holders.unsorted_dicts)


def _lists_its_weights(layer: Any) -> bool:
    try:
        return layer.weights is not None
    except ValueError:  # how Keras 2 says that a model is not built
        return False


def _named_variables(target: Any) -> list[tuple[str, Any]] | None:
    """The names and variables of a target that is only variables. None for any other target."""
    if isinstance(target, Mapping):
        named = list(flatten(target).items())
    elif isinstance(target, list | tuple) or is_variable(target):
        named = [("", item) for item in ([target] if is_variable(target) else target)]
    else:
        return None
    pairs = [
        (strip_suffix(key), part)
        for key, value in named
        for part in (value if type(value).__name__ == "PartitionedVariable" else [value])
    ]
    if not all(is_variable(part) for _, part in pairs):
        return None
    return [(key or own_name(part), part) for key, part in pairs]


def _belongs(note: Note, names: dict[str, str]) -> bool:
    """Whether an optimizer's tensor concerns the target: it may train other weights too."""
    if note.role != "state":
        return note.variable in names or (note.variable is None and note.address is not None)
    return note.optimizer is not None and (note.quantity or note.address) is not None


def traced(model: Any, example: Any) -> Contents:
    running.check_runnable(model)
    live = describe(model, None)
    return tracing.recorded(model, live.contents, live.lineages, example)

"""Follows the places that Keras's own files give their tensors."""

from collections.abc import Mapping
from typing import Any

from weightpack._core.errors import UsageError, some
from weightpack._dialects.following.places import Branch, Places
from weightpack._dialects.keras import config, counters
from weightpack._dialects.keras.layers import OWN_STATE
from weightpack._dialects.structure import Holder


def _variables(holder: Holder) -> list[str]:
    return holder.variables


def in_lists(places: Places, model: Holder) -> None:
    """Pairs variables with a legacy HDF5 file, which lists its layers and their weights."""
    root = Branch.of(places.source, "listed")
    theirs, ours = root.numbered(), [layer for layer in model.layers or [model] if layer.listed]
    if own := root.children.get("own"):
        _in_list(
            places, {n: model.listed[n] for n in model.stored.values() if n in model.listed}, own
        )
    while len(ours) == 1 < len(theirs) and ours[0].layers:  # a wrapper around the saved model
        ours = [layer for layer in ours[0].layers if layer.listed]
    if list(theirs) == [0] and len(ours) > 1 and len(theirs[0].children) == len(model.listed):
        ours = [model]  # a wrapper lists all the weights of the model inside it as one layer's
    for layer, branch in places.align(theirs, ours, _variables):
        _in_list(places, layer.listed, branch)


def _in_list(places: Places, weights: Mapping[str, str], branch: Branch) -> None:
    """Pairs one layer's weights with its saved list: by label if possible, or else in order.

    Labels come first because a nested model lists its frozen weights last, so the order depends on
    what was frozen.
    """
    source, target = places.source, places.target
    names = [leaf.tensor for leaf in branch.numbered().values() if leaf.tensor]
    labels = [source.note(name).label or name for name in names]
    theirs, ours = _ranked(labels), _ranked(list(weights.values()))
    by_key = dict(zip(theirs, zip(names, labels, strict=True), strict=True))
    is_distinct = len(by_key) == len(theirs) and len(set(ours)) == len(ours)
    by_label = {w: by_key[key] for w, key in zip(weights, ours, strict=True) if key in by_key}
    is_labelled = is_distinct and by_label.keys() == weights.keys() and len(names) == len(weights)
    if not is_labelled and len(names) == len(weights) and _may_be_in_order(theirs, ours):
        places.pairs += zip(weights, names, strict=True)
        return
    if not is_labelled and names and len({key[:2] for key in ours}) == 1:
        places.beside |= dict.fromkeys(weights, names[0])
    elif is_labelled and [name for name, _ in by_label.values()] != names:
        shapes = [source.tensors[name].shape for name in names]
        same_names = all(
            _ending(label) == _ending(weights[w]) for w, (_, label) in by_label.items()
        )
        if not same_names and shapes == [target.tensors[weight].shape for weight in weights]:
            raise UsageError(
                f"{source.origin}: {some(names)} are in another order than the target's weights, "
                "and both orders fit. Freeze the layers that were frozen when it was saved, then "
                "restore."
            )
    places.pairs += [(weight, name) for weight, (name, _) in by_label.items() if is_distinct]


def _may_be_in_order(theirs: list[tuple[str, int, str]], ours: list[tuple[str, int, str]]) -> bool:
    """Whether no word says that the order is wrong, as `gamma` in the place of `beta` would."""
    known = {"gamma", "beta", "bias", "kernel"}
    return all(a[2] == b[2] or not {a[2], b[2]} <= known for a, b in zip(theirs, ours, strict=True))


def _ending(label: str) -> list[str]:
    return ["", *label.split("/")][-2:]


def _ranked(labels: list[str]) -> list[tuple[str, int, str]]:
    """A key for each label that ignores Keras's counters: (class, rank in the class, part).

    `dense_7/bias` becomes the bias of the second dense layer, if `dense_6` is there too.
    """
    split = list(map(_ending, labels))
    owners = sorted({owner for owner, _ in split}, key=lambda owner: counters.order(f"{owner}/"))
    stems = [counters.stem(owner) if len(owners) > 1 else "" for owner in owners]
    ranks = {owner: (stems[at], at - stems.index(stems[at])) for at, owner in enumerate(owners)}
    return [(*ranks[owner], leaf.removeprefix("depthwise_")) for owner, leaf in split]


def in_store(places: Places, model: Holder) -> None:
    """Pairs variables with a `.weights.h5` file.

    Such a file stores each layer once, under the first attribute that leads to it.
    """
    branch = Branch.of(places.source, "store")
    while True:  # past a model that holds nothing but another, on one side only
        theirs, ours = _wrapped(branch), [layer for layer in model.layers if layer.variables]
        is_wrapper = len(ours) == 1 and bool(ours[0].layers) and not model.stored
        has_layers = any(name in counters.LAYER_LISTS for name in branch.children)
        if theirs and not is_wrapper:
            branch = theirs
        elif is_wrapper and has_layers and not theirs:
            model = ours[0]
        else:
            return _in_layer(places, model, branch, set())


def out_of_order(places: Places, model: Holder) -> list[str]:
    """The variables of layers that a saved `Sequential` had at another place in its chain.

    The weights are stored class by class, so only the configuration has the whole order.
    """
    saved = config.dig(places.source.metadata, "keras", "model_config")
    layers, root = config.dig(saved, "config", "layers"), Branch.of(places.source, "store")
    is_chain = config.dig(saved, "class_name") == "Sequential" and model.classes[0] == "sequential"
    if not is_chain or not isinstance(layers, list):
        return []
    lists = (root.children[name] for name in counters.LAYER_LISTS if name in root.children)
    stored = {counters.stem(group) for each in lists for group in each.children}
    classes = (counters.stem(counters.snake_case(str(config.dig(x, "class_name")))) for x in layers)
    theirs = [kind for kind in classes if kind in stored]
    kinds = ((layer, next((c for c in layer.classes if c in stored), "")) for layer in model.layers)
    ours = {layer: kind for layer, kind in kinds if kind}
    if sorted(theirs) != sorted(ours.values()):
        return []
    moved = (layer for layer, kind in zip(ours, theirs, strict=True) if ours[layer] != kind)
    return [name for layer in moved for name in layer.variables]


def _wrapped(branch: Branch) -> Branch | None:
    """The saved model inside the branch, if the branch holds nothing else."""
    inner = [
        b
        for name, each in branch.children.items()
        if name in counters.LAYER_LISTS
        for b in each.children.values()
    ]
    is_wrapper = len(branch.children) == len(inner) == 1
    return inner[0] if is_wrapper and inner[0].children.keys() & set(counters.LAYER_LISTS) else None


def _in_layer(places: Places, layer: Holder, branch: Branch, seen: set[str]) -> None:
    _own_variables(places, layer, branch.leaves())
    seen.update(layer.stored.values(), layer.implied, filter(None, [layer.own_state]))
    held: dict[str, Any] = {
        group: layer.layers or layer.attributes.get("_layers")
        if group in counters.LAYER_LISTS
        else next(filter(None, map(layer.attributes.get, (group, f"_{group}", group[1:]))), None)
        for group, inner in branch.children.items()
        if inner.children
    }

    def turn(group: str) -> tuple[bool, bool, str]:
        """A sort key that puts the list of all layers last: it lacks those under attributes."""
        return not isinstance(held[group], Holder), group in counters.LAYER_LISTS, group

    for group in sorted(held, key=turn):
        _in_item(places, held[group], branch.children[group], seen)


def _own_variables(places: Places, layer: Holder, saved: dict[str, str]) -> None:
    others = {key: name for key, name in saved.items() if key not in layer.stored}
    if layer.own_state is not None and others:
        places.own_states[layer.own_state] = others
        places.pairs.append((layer.own_state, others.get(OWN_STATE) or min(others.values())))
        saved = {key: name for key, name in saved.items() if key not in others}
    saved.pop(OWN_STATE, None)
    if saved.keys() == layer.stored.keys() and not _lacks_a_part(places, layer, saved):
        places.pairs += [(layer.stored[key], name) for key, name in saved.items()]
        places.implied.update(layer.implied if saved else ())
    elif saved:  # the layers have different variables, so their numbers don't correspond
        places.beside |= dict.fromkeys(layer.stored.values(), min(saved.values()))


def _lacks_a_part(places: Places, layer: Holder, saved: dict[str, str]) -> bool:
    """Whether the live layer has a part that was switched off in the saved one.

    Counting can't tell: one norm may have only gamma, and the other only beta.
    """
    labels = (places.source.note(name).label or "" for name in saved.values())
    lacking = {part for label in labels for part in places.switched_off.get(_ending(label)[0], ())}
    return any(_ending(name)[1] in lacking for name in layer.stored.values())


def _in_item(places: Places, item: Any, branch: Branch, seen: set[str]) -> None:
    """Pairs a layer, or a list or dict of layers, with its branch of the file."""
    if isinstance(item, Holder):
        _in_layer(places, item, branch, seen)
        seen.update(item.variables)
        return
    keyed = item if isinstance(item, dict) else {}
    for key in keyed.keys() & branch.children.keys():
        _in_item(places, keyed[key], branch.children[key], seen)
    saved: dict[str, dict[int, Branch]] = {}
    for group in branch.children.keys() - keyed.keys():
        ((kind, number),) = counters.order(f"{group}/")[:1]
        saved.setdefault(kind, {})[max(number, 0)] = branch.children[group]
    rest = [each for key, each in keyed.items() if key not in branch.children] or item or ()
    live: dict[str, list[Any]] = {}
    for each in rest if not isinstance(rest, dict) else ():
        classes = each.classes if isinstance(each, Holder) else ["container"]
        if _held(each) and (kind := next((c for c in classes if c in saved), "")):
            live.setdefault(kind, []).append(each)
    for kind in saved.keys() - live.keys() if isinstance(item, list) else ():
        tensors = [name for each in saved[kind].values() for name in each.tensors]
        places.other_classes.setdefault(kind, []).extend(tensors)
    for kind, items in live.items():
        # Some versions of Keras count a layer that they have stored elsewhere, and some don't.
        if len(items) != max(saved[kind]) + 1:
            items = [each for each in items if not seen.issuperset(_held(each))]
        for each, inner in places.align(dict(sorted(saved[kind].items())), items, _held):
            _in_item(places, each, inner, seen)


def _held(item: Any) -> list[str]:
    if isinstance(item, Holder):
        return item.variables
    return [
        name for each in (item.values() if isinstance(item, dict) else item) for name in _held(each)
    ]

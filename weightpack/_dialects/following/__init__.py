"""Pairs variables with tensors by structure: by the places that a framework's own files use."""

from weightpack._core.addresses import address_of
from weightpack._core.contents import Contents, Note
from weightpack._core.errors import UsageError, some
from weightpack._dialects.following import attributes, keras_files
from weightpack._dialects.following.places import Branch, Places
from weightpack._dialects.keras import config
from weightpack._dialects.structure import Structure


def follow(source: Contents, target: Contents, structure: Structure) -> Places:
    places = attributes.locate(Places(source, target), structure.graph)
    if structure.model is None:
        return places
    by_attribute = len(places.pairs)
    keras_files.in_lists(places, structure.model)
    keras_files.in_store(places, structure.model)
    places.out_of_order = keras_files.out_of_order(places, structure.model)
    # A Keras 3 checkpoint may reach a list of layers only through its optimizer.
    trained = Branch.of(source, "trained").numbered()
    placed = dict(places.pairs)
    spare = [name for name in structure.trainable if name not in placed]
    if len(spare) == len(trained):
        places.pairs += zip(spare, (leaf.tensors[0] for leaf in trained.values()), strict=True)
    version = str(config.dig(source.metadata, "keras", "version"))
    if structure.is_keras3 != (version.startswith("3") or bool(trained)):
        _refuse_unsorted_dicts(source, structure, {ours for ours, _ in places.pairs[by_attribute:]})
    return places


def is_counted(note: Note) -> bool:
    """Whether a tensor's place is a position in some list, and not a path of attributes alone."""
    scheme, path = address_of(note)
    return scheme != "object" or any(step.startswith("#") or step == "variables" for step in path)


def is_from_store(note: Note) -> bool:
    """Whether a tensor is as a Keras layer's own saving left it, so that layer should load it."""
    return address_of(note).scheme == "store"


def _refuse_unsorted_dicts(source: Contents, structure: Structure, counted: set[str]) -> None:
    """Raises if layers in a dict were paired by an order that may differ between the sides.

    Keras 2 counts the layers in a dict by their keys, and Keras 3 in the order of insertion.
    """
    for layers in structure.unsorted_dicts:
        if any(counted.intersection(layer.variables) for layer in layers.values()):
            raise UsageError(
                f"{source.origin} is from another generation of Keras, which orders the dict of "
                f'layers {some(layers)} differently. Pass match="name" if the layers have names. '
                "Or load it in its own Keras, and restore from a capture of that."
            )

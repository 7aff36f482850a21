"""A SavedModel or a TF-Hub module: a graph, and a checkpoint in `variables/` beside it."""

from weightpack._core.contents import Contents, Note
from weightpack._core.errors import NotFoundError
from weightpack._dialects.objects import CONSTANT
from weightpack._formats import diagnosis
from weightpack._formats.foreign.tensorflow import bundle, graph, prefixes
from weightpack._storage import Location

FILES = ("saved_model.pb", "saved_model.pbtxt", "tfhub_module.pb")
INDEX = "variables/variables.index"


def read(folder: Location) -> Contents | Location:
    """Its variables and its constant weights. Just its checkpoint's prefix, if that is all."""
    prefix, model = folder / "variables" / "variables", folder / "saved_model.pb"
    if prefixes.is_prefix(prefix):
        constants = graph.constant_weights(model) if model.is_file() else {}
        if not constants or not prefix.plus(".index").is_file():
            return prefix
        contents = bundle.read(prefix)
        for name in sorted(constants.keys() - contents.tensors.keys()):
            contents.tensors[name] = constants[name]
            # The label makes it a layer of its own, and no part of one in the same scope.
            contents.notes[name] = Note(quantity=CONSTANT, label=f"{name}/{CONSTANT}")
        return contents
    if model.is_file():
        file = model.open()
        diagnosis.refuse_placeholder(file)
        if frozen := graph.read_saved_model(file):
            return frozen
    raise NotFoundError(
        f"{folder} is a SavedModel with no variables: {prefix}.index is not there. "
        "If the model has weights, copy or download its variables folder too."
    )

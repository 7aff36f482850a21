"""A SavedModel or a TF-Hub module: a graph, and a checkpoint in `variables/` beside it."""

from weightpack._core.contents import Contents
from weightpack._core.errors import NotFoundError
from weightpack._formats import diagnosis
from weightpack._formats.foreign.tensorflow import graph, prefixes
from weightpack._storage import Location

FILES = ("saved_model.pb", "saved_model.pbtxt", "tfhub_module.pb")
INDEX = "variables/variables.index"


def read(folder: Location) -> Contents | Location:
    """The prefix of its checkpoint, or else the constants of its graph."""
    prefix, model = folder / "variables" / "variables", folder / "saved_model.pb"
    if prefixes.is_prefix(prefix):
        if model.is_file():
            graph.warn_of_constants(model)
        return prefix
    if model.is_file():
        file = model.open()
        diagnosis.refuse_placeholder(file)
        if constants := graph.read_saved_model(file):
            return constants
    raise NotFoundError(
        f"{folder} is a SavedModel with no variables: {prefix}.index is not there. "
        "If the model has weights, copy or download its variables folder too."
    )

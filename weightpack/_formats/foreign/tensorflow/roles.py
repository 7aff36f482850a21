"""The roles that TensorFlow's object graph and names imply, in whatever file they are found."""

from weightpack._core.contents import Contents
from weightpack._dialects import tf1
from weightpack._formats.foreign.tensorflow import object_graph


def add_roles(contents: Contents) -> None:
    """Infers the roles of tensors that no header or Keras file has described."""
    if object_graph.KEY not in contents.notes:
        object_graph.annotate(contents)
    tf1.infer(contents)

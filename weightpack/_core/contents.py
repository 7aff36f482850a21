"""What a reader makes, an edit changes and a writer consumes: tensors, and facts about them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from weightpack._core.dtypes import STRING
from weightpack._core.graphs import CarriedGraph
from weightpack._core.readers import EVERYONE, Readers
from weightpack._core.tensor import Tensor

Role = Literal["weight", "slot", "average", "state"]
ROLES: tuple[Role, ...] = ("weight", "slot", "average", "state")
Layout = Literal["tf", "torch", "flax", "tflite", "given"]
"""Whose order of axes. "given" is the user's own, made by hand for the model that will load it."""
LAYOUTS: tuple[Layout, ...] = ("tf", "torch", "flax", "tflite", "given")


class Note(NamedTuple):
    """What a tensor is for. `docs/reference/archive-specification.md` defines the fields."""

    role: Role = "weight"
    variable: str | None = None
    """The weight that a slot or an average belongs to."""
    slot: str | None = None
    optimizer: str | None = None
    """Tells one optimizer's slots and state from another's."""
    quantity: str | None = None
    """What a state tensor holds, such as "step" or "beta2_power"."""
    label: str | None = None
    """The name that the model gave the tensor, where its key says something else."""
    address: str | None = None
    """Its place in the model's structure, as "scheme:path"."""
    kind: str | None = None
    """What held it: a kind of layer, such as "dense", or an optimizer, such as "keras.SGD"."""
    layout: Layout | None = None
    """The tensor's own layout, where a merge has put it among tensors of another."""
    settings: Mapping[str, float] | None = None
    """The settings of its layer, such as a norm's epsilon, or of its group in an optimizer."""


WEIGHT = Note()
STATE = Note("state")
VARIANT_KIND = "variant"


class _FoundWhenNeeded:
    """A field that may be given a search in place of a graph, since listing has no use for one."""

    def __get__(self, contents: "Contents | None", owner: type) -> CarriedGraph | None:
        if contents is None:
            return None  # the field's default
        if callable(vars(contents)["graph"]):
            vars(contents)["graph"] = vars(contents)["graph"]()
        graph: CarriedGraph | None = vars(contents)["graph"]
        return graph

    def __set__(
        self, contents: "Contents", graph: CarriedGraph | Callable[[], CarriedGraph | None] | None
    ) -> None:
        vars(contents)["graph"] = graph


@dataclass
class Contents:
    tensors: dict[str, Tensor]
    notes: dict[str, Note] = field(default_factory=dict)
    """A tensor with no note is a plain weight."""
    origin: str = "the tensors"
    """Where this came from, for messages. It is never stored."""
    format: str = "memory"
    """For display. With `has_header`, it is the name of our container, as `save` takes it."""
    step: int | None = None
    layout: Layout | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each optimizer, the hyperparameters that are not tensors."""
    graph: _FoundWhenNeeded = _FoundWhenNeeded()
    """Without one, `metadata["keras"]` may still hold a model's configuration."""
    has_header: bool = False
    """Whether weightpack wrote it, so that its notes and step are stored and not inferred."""
    is_tf_checkpoint: bool = False
    """Whether it is a TensorFlow checkpoint, which has its step in its name as `model.ckpt-7`."""
    has_record: bool = False
    """Whether it is a TensorFlow checkpoint in which weightpack left a record."""
    has_file_per_tensor: bool = False
    """Whether it is our directory, whose files are opened only as their tensors are read."""
    has_checksums: bool = False
    is_local: bool = False
    """Whether all is in files on this machine, which several threads can read at once."""
    readers: Readers = EVERYONE
    """Who may read the files that this came from. It is never stored."""
    audits: list[Callable[[], None]] = field(default_factory=list)
    """Checks of the container that are too slow for each open. `verify` runs them."""

    def note(self, name: str) -> Note:
        return self.notes.get(name, WEIGHT)

    def layout_of(self, name: str) -> Layout | None:
        return self.note(name).layout or self.layout

    def named(self, *roles: Role) -> list[str]:
        return [name for name in self.tensors if self.note(name).role in roles]

    def variants(self) -> list[str]:
        """The variant tensors, such as an iterator's state, which only TensorFlow can use."""
        noted = (name for name, note in self.notes.items() if note.kind == VARIANT_KIND)
        return [n for n in noted if n in self.tensors and self.tensors[n].dtype is STRING]

    def without_variants(self) -> "Contents":
        """The tensors that a user sees."""
        if not (hidden := set(self.variants())):
            return self
        tensors = {name: tensor for name, tensor in self.tensors.items() if name not in hidden}
        notes = {name: note for name, note in self.notes.items() if name not in hidden}
        return replace(self, tensors=tensors, notes=notes)

    def announce(self) -> None:
        for tensor in self.tensors.values():
            tensor.announce()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

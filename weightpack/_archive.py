"""The public face of a set of tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, starmap
from typing import Any, TypeAlias, TypeVar

import numpy as np

from weightpack._core import dtypes, provenance
from weightpack._core.contents import Contents, Layout, Role
from weightpack._core.dtypes import Array, Shape
from weightpack._core.errors import NoSuchTensorError, printable, some
from weightpack._core.public import abridged, public
from weightpack._core.tensor import Tensor
from weightpack._model.layer_info import LayerInfo
from weightpack._storage import Location, PathLike, Readable

OneSource: TypeAlias = PathLike | Readable | Mapping[str, Any]
Source: TypeAlias = OneSource | Sequence[OneSource]

_Value = TypeVar("_Value")

_COMPARED_NAMES, _COMPARED_CHARACTERS = 500, 100
_LISTED_INFOS = 20


@public
@dataclass(frozen=True)
class TensorInfo:
    """What is known about a tensor without reading it. `Archive.info` has one for each.

    Attributes:
        dtype_name: NumPy's or ml_dtypes' name, "string", or one such as "qint8".
        shape: The length of each axis.
        role: "weight", an optimizer's "slot", a moving "average", or other "state".
        variable: The weight that a slot or an average belongs to.
        slot: The kind of slot, such as "m" or "v" for Adam.
        nbytes: The size of the data in bytes.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> info = wp.open({"w": np.ones((2, 3))}).info["w"]
        >>> info.shape, info.role
        ((2, 3), 'weight')
    """

    dtype_name: str
    shape: Shape
    role: Role
    variable: str | None
    slot: str | None
    nbytes: int = field(repr=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the array that a lookup gives.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.open({"w": np.ones((2, 3))}).info["w"].dtype
            dtype('float64')
        """
        return dtypes.BY_NAME[self.dtype_name].numpy

    @property
    def size(self) -> int:
        """The number of elements.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.open({"w": np.ones((2, 3))}).info["w"].size
            6
        """
        return math.prod(self.shape)


class _ByName(Mapping[str, _Value]):
    def __init__(self, contents: Contents) -> None:
        self._contents, self._shown = contents, contents.without_variants()

    def __contains__(self, name: object) -> bool:
        return name in self._shown.tensors

    def get(self, name: str, default: Any = None) -> Any:
        """Look up a name that may be absent.

        Args:
            name: The tensor's name.
            default: What to give if there is no such tensor.

        Returns:
            The same as `self[name]`, or else `default`.

        Raises:
            DamagedError: The source is cut short or corrupt.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.open({"w": np.ones((2, 3))}).get("b", 0)
            0
        """
        # Unlike a failed lookup, this spends no time on what else might have been meant.
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown.tensors)

    def __len__(self) -> int:
        return len(self._shown.tensors)


@public
class Archive(_ByName[Array]):
    """A lazy, read-only mapping from tensor name to NumPy array.

    Don't construct one: `open`, `edit`, `average` and the `capture` functions do. Each lookup reads
    the tensor anew and verifies its checksum. Close it, or use it in a `with` block.

    Raises:
        KeyError: A lookup names no tensor. The message suggests close names.
        DamagedError: A tensor that is looked up fails its checksum.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> with wp.open("model.npz") as archive:
        ...     list(archive), archive["w"]
        (['w'], array([1., 1.]))
    """

    def __init__(self, contents: Contents, locations: Sequence[Location] = ()) -> None:
        super().__init__(contents)
        self._locations, self._facts = locations, provenance.facts_of(contents)
        self._infos = _Infos(contents)
        self._runner: Any = None  # what `run` keeps between its calls

    @property
    def info(self) -> Mapping[str, TensorInfo]:
        """A mapping from each name to a `TensorInfo`: dtype, shape and role. It reads no tensor.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.open({"w": np.ones((2, 3))}).info["w"].shape
            (2, 3)
        """
        return self._infos

    @property
    def step(self) -> int | None:
        """The training step, or None if the source does not tell.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.save("model.npz", {"w": np.ones(2)}, step=100)
            >>> with wp.open("model.npz") as archive:
            ...     archive.step
            100
        """
        return self._contents.step

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON-like data that was saved with the tensors.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.save("model.npz", {"w": np.ones(2)}, metadata={"seed": 7})
            >>> with wp.open("model.npz") as archive:
            ...     archive.metadata
            {'seed': 7}
        """
        return self._contents.metadata

    @property
    def format(self) -> str:
        """What the source was found to be, such as "npz" or "TensorFlow checkpoint".

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.save("model.npz", {"w": np.ones(2)})
            >>> with wp.open("model.npz") as archive:
            ...     archive.format
            'npz'
        """
        return self._contents.format

    @property
    def layout(self) -> Layout | None:
        """Whose order of axes the weights have: "tf", "torch", "flax" or "tflite".

        None if that is not known, if the weights differ in it, or if they were transposed by hand.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.open({"w": np.ones((2, 3))}).layout is None
            True
        """
        return None if self._contents.layout == "given" else self._contents.layout

    @cached_property
    def layers(self) -> list[LayerInfo]:
        """The layers that have tensors, as `LayerInfo`s, in running order where that is known.

        Returns:
            What the source's graph says, which is read only now, or else what its names do.

        Raises:
            DamagedError: The graph is cut short or corrupt.
            UsageError: The graph is of another model.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> [layer] = wp.open({"fc/kernel": np.ones((2, 3)), "fc/bias": np.ones(3)}).layers
            >>> layer.name, layer.tensors["kernel"]
            ('fc', 'fc/kernel')
        """
        from weightpack._graph import describing

        return describing.layers_of(self._contents)

    def close(self) -> None:
        """Close the source's files. Arrays that were already read stay valid.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.save("model.npz", {"w": np.ones(2)})
            >>> archive = wp.open("model.npz")
            >>> archive.close()
        """
        self._runner = None
        for location in self._locations:
            location.close()

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Array:
        tensor = look_up(self._shown, name)
        tensor.announce()
        array = tensor.read()
        provenance.remember(name, array, self._facts)
        return array

    # Mapping's own would read everything, and then trip over the arrays. See `weightpack.diff`.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Archive of {len(self):,} tensors from {self._contents.origin}>"

    def _repr_html_(self) -> str:
        from weightpack._core import html_tables

        def row(name: str, info: TensorInfo) -> tuple[str, ...]:
            role = " ".join(filter(None, (info.role, info.slot)))
            return name, info.dtype_name, str(info.shape), f"{info.size:,}", role

        step = "" if self.step is None else f", step {self.step}"
        caption = f"{len(self):,} tensors from {self._contents.origin}{step}"
        header = ("name", "dtype", "shape", "parameters", "role")
        return html_tables.table(caption, header, starmap(row, self.info.items()), len(self))


class _Infos(_ByName[TensorInfo]):
    def __getitem__(self, name: str) -> TensorInfo:
        tensor, note = look_up(self._shown, name), self._contents.note(name)
        return TensorInfo(
            tensor.dtype.name, tensor.shape, note.role, note.variable, note.slot, tensor.nbytes
        )

    def __repr__(self) -> str:
        lines = [f"<Info on {len(self):,} tensors from {self._contents.origin}>"]
        for name, info in islice(self.items(), _LISTED_INFOS):
            lines.append(f"  {name}: {info.dtype_name} {info.shape}, {info.role}")
        if len(self) > _LISTED_INFOS:
            lines.append(f"  ... and {len(self) - _LISTED_INFOS:,} more")
        return abridged("\n".join(map(printable, lines)))


def look_up(contents: Contents, name: str) -> Tensor:
    if name not in contents.tensors:
        close = _close_names(str(name), contents.tensors)
        hint = f"Did you mean {some(close)}?" if close else "List them with: weightpack ls"
        raise NoSuchTensorError(f"{contents.origin} has no tensor {name!r}. {hint}")
    return contents.tensors[name]


def _close_names(name: str, names: Iterable[str]) -> list[str]:
    import difflib
    import heapq

    # difflib is slow, so it sees only the names that have the most pieces of this one.
    pieces = {name[start : start + 3] for start in range(min(len(name), _COMPARED_CHARACTERS))}
    likely = heapq.nlargest(
        _COMPARED_NAMES, names, key=lambda other: sum(piece in other for piece in pieces)
    )
    return difflib.get_close_matches(name, likely, cutoff=0.5)

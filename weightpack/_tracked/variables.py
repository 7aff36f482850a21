"""Reads and assigns one variable: eager or in a graph, whole or in parts, on any backend."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from weightpack._core import dtypes
from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError, UsageError
from weightpack._core.tensor import Computed


def tensorflow() -> Any:
    """The TensorFlow module. Call this only with an object of its making at hand."""
    return sys.modules["tensorflow"]


def inherits(value: Any, *class_names: str, package: str = "keras") -> bool:
    """Whether the value is of one of these classes.

    It goes by name, since there are three packages called Keras, and we import none of them.
    """
    return not _bases(type(value), package).isdisjoint(class_names)  # type: ignore[arg-type]


@cache
def _bases(kind: type, package: str) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if package in base.__module__)


def is_tensorflows(value: Any) -> bool:
    return inherits(value, "Variable", package="tensorflow")


def is_sharded(value: Any) -> bool:
    return inherits(value, "ShardedVariableMixin", package="tensorflow")


def is_variable(value: Any) -> bool:
    return (
        is_tensorflows(value) or is_sharded(value) or inherits(value, "Variable", "KerasVariable")
    )


def unwrapped(variable: Any) -> Any:
    """TensorFlow's own variable, if there is one inside Keras 3's or a mixed-precision one."""
    if inherits(variable, "AutoCastVariable"):
        return variable._variable
    inner = None if is_tensorflows(variable) else getattr(variable, "_value", None)
    return inner if is_tensorflows(inner) else variable


def is_eager(variable: Any) -> bool:
    variable = unwrapped(variable)
    return not is_tensorflows(variable) or not getattr(variable, "_in_graph_mode", True)


def own_name(variable: Any) -> str:
    if piece := _piece(variable):
        return str(piece.full_name)
    is_keras3 = not is_tensorflows(variable) and not is_sharded(variable)
    return str(variable.path if is_keras3 else variable.name).removesuffix(":0")


def is_piece(variable: Any) -> bool:
    return _piece(variable) is not None


def _piece(variable: Any) -> Any:
    return getattr(variable, "_save_slice_info", None)


class Variable(Computed):
    __slots__ = ("is_flexible", "name", "offsets", "parts", "session")

    def __init__(self, parts: list[Any], session: Any) -> None:
        self.parts = list(parts[0].variables) if is_sharded(parts[0]) else parts
        self.name, first = own_name(parts[0]), unwrapped(self.parts[0])
        dtype_name = first.dtype.base_dtype.name if is_tensorflows(first) else first.dtype
        dtype = dtypes.BY_NAME.get(dtype_name)
        if dtype is None or inherits(first, "DVariable", package="tensorflow"):
            raise UnsupportedError(
                f"Variable {self.name!r} is a {type(first).__name__} of {dtype_name}, and we need "
                "numbers or strings on one host. Pass a list of the other variables."
            )
        self.session = None
        if session or not is_eager(first):
            self.session = session or tensorflow().compat.v1.get_default_session()
            self._check_session(first)
        self.is_flexible = is_tensorflows(first) and not first.shape.is_fully_defined()
        shape = _piece(first).full_shape if is_piece(first) else parts[0].shape
        self.offsets = parts[0]._var_offsets if is_sharded(parts[0]) else None
        if is_piece(first):
            self.offsets = [_piece(part).var_offset for part in parts]
        super().__init__(
            dtype, tuple(map(int, self._read(first).shape if self.is_flexible else shape))
        )

    def _check_session(self, variable: Any) -> None:
        if (
            self.session is None
            or getattr(variable.initializer, "graph", None) is not self.session.graph
        ):
            raise UsageError(
                f"Variable {self.name!r} needs a session on its own graph, as session=. "
                "An eager variable needs none."
            )

    def _boxes(self) -> Iterator[tuple[Any, Any]]:
        for index, part in enumerate(map(unwrapped, self.parts)):
            spans = zip(self.offsets[index], part.shape, strict=True) if self.offsets else ()
            yield part, (*(slice(start, start + size) for start, size in spans), ...)

    def compute(self) -> Array:
        if self.offsets is None:
            return self._read(unwrapped(self.parts[0]))
        whole, covered = np.empty(self.shape, self.dtype.numpy), 0
        for part, box in self._boxes():
            whole[box] = self._read(part)
            covered += whole[box].size
        if covered != whole.size:
            raise UsageError(
                f"The target has only some partitions of {self.name!r}. Pass them all."
            )
        return whole

    def _read(self, part: Any) -> Array:
        where = f"Variable {self.name!r}"
        if not is_tensorflows(part):  # another backend may share its memory with NumPy
            return as_tensor(part.value, where).array.copy()
        errors = tensorflow().errors
        try:
            return as_tensor(self.session.run(part) if self.session else part.numpy(), where).array
        except (errors.FailedPreconditionError, errors.NotFoundError):
            raise UsageError(
                f"{where} has no value yet. Run its initializer, or restore it."
            ) from None

    def assign(self, array: Array) -> None:
        for part, box in self._boxes():
            if self.session:  # feeding the initializer adds no op to the graph
                self.session.run(part.initializer, {part.initializer.inputs[1]: array[box]})
            else:
                part.assign(array[box])

    def initialize(self) -> None:
        """Runs the variable's initializer in a graph. An eager variable is set to zero."""
        if self.session:
            self.session.run([part.initializer for part, _ in self._boxes()])
        else:
            self.assign(np.zeros(self.shape, self.dtype.numpy))

    def initialize_if_unset(self) -> None:
        """Initializes a graph's variable that has no value, so a partial restore can run."""
        for part, _ in self._boxes() if self.session else ():
            try:
                self._read(part)
            except UsageError:
                with suppress(tensorflow().errors.OpError):  # its initializer may need a feed
                    self.session.run(part.initializer)  # type: ignore[union-attr]

    def initial_value(self) -> float | None:
        """The first value of a scalar in a graph. None for an eager variable."""
        initial = self.session and self.parts[0].initializer.inputs[1]
        return float(self.session.run(initial)) if self.session else None

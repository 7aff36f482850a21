"""Sorts what `torch.save` was given into tensors, plain values, and what we can't read."""

import posixpath
import re
from contextlib import suppress
from typing import Any

import numpy as np

from weightpack._core import dtypes, limits, nesting, trees
from weightpack._core.arrays import as_tensor
from weightpack._core.errors import UnsupportedError
from weightpack._core.tensor import Tensor
from weightpack._formats.foreign import pickles
from weightpack._formats.foreign.pickle_budget import Budget
from weightpack._formats.foreign.torch import sparse, tensors
from weightpack._formats.foreign.unpickler import Call, Odd, as_text
from weightpack._formats.payloads import Refused

_NOTHING = object()
"""Stands for a tensor among the plain values."""

WAY_OUT = "To keep it, save plain tensors, as from to_dense(), dequantize() or state_dict()."

_MAPPINGS = re.compile(
    r"collections\.(Counter|defaultdict|OrderedDict)|.*\.(AttributeDict|EasyDict)"
)
_SEQUENCES = re.compile(r"torch\.Size|(__builtin__|builtins)\.(frozen)?set")
_NAMESPACES = ("Namespace", "SimpleNamespace")
_LONGEST_INTEGER_BITS = 1024


def _needs_recording(key: Any) -> bool:
    """Whether a key can't be told from the names that it is part of."""
    return "/" in key if isinstance(key, str) else isinstance(key, int | float | None)


class Walk:
    def __init__(self, where: str, budget: Budget) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.marks: dict[str, object] = {}
        """A mark for each of PyTorch's own tensors, which is equal for tied names."""
        self.optimizers: dict[str, dict[Any, Any]] = {}
        """The plain values of each optimizer's state_dict, by the prefix of its tensors."""
        self.unreadable: dict[str, str] = {}
        """Why we can't read a tensor, by its name."""
        self.objects: list[str] = []
        """Pickled objects that have tensors in them."""
        self._forms: nesting.Forms = {}
        self.modules: list[str] = []
        """Whole pickled modules that have weights."""
        self._where, self._budget = where, budget
        self._made: dict[Call, Any] = {}
        self._searched: set[int] = set()

    def metadata(self, root: Any, lone_name: str) -> dict[str, Any]:
        """Walk all of `root`, and give its plain values."""
        is_lone = tensors.is_tensor(root) or (isinstance(root, Call) and pickles.is_value(root))
        plain = self._visit(root, lone_name if is_lone else "", 0)
        if isinstance(plain, list):
            plain = {str(index): item for index, item in enumerate(plain)}
        plain = plain if isinstance(plain, dict) else {}
        if isinstance(root, list) or (plain and any("/" not in name for name in self.tensors)):
            self._forms.setdefault("", ["list" if isinstance(root, list) else "dict"])
        return plain | ({nesting.KEY: self._forms} if self._forms else {})

    def _visit(self, value: Any, name: str, depth: int) -> Any:
        self._budget.visit(value, name, depth)
        if isinstance(value, dict | list | tuple):
            return self._container(value, name, depth)
        if tensors.is_tensor(value):
            return self._tensor(value, name, depth)
        if isinstance(value, Call):
            return self._object(value, name, depth)
        if isinstance(value, np.ndarray):
            mark = id(value) if value.dtype.kind in "biufc" else None  # strings are copied
            self._add(name, as_tensor(value, f"{self._where}: {name!r}"), mark)
            return value.item() if not value.ndim and value.dtype.kind in "biuf" else _NOTHING
        if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS:
            return self._visit(hex(value), name, depth)
        if isinstance(value, bytes | bytearray):
            self._forms[name] = ["bytes"]
            return as_text(bytes(value))
        return value

    def _container(self, value: Any, name: str, depth: int) -> Any:
        prefix, is_dict = name and f"{name}/", isinstance(value, dict)
        plain = {}
        for number, (key, child) in enumerate(value.items() if is_dict else enumerate(value)):
            text = f"{key}#{number}" if isinstance(key, Odd) else as_text(key)
            count = len(self.tensors)
            found = self._visit(child, prefix + text, depth + 1)
            if text.endswith("_extra_state") and count == len(self.tensors):
                with suppress(UnsupportedError):  # as a capture has it, so that it is restored
                    self._add(prefix + text, trees.pack(child, self._where))
            if found is not _NOTHING:
                plain[text] = found
        if is_dict and isinstance(value.get("state"), dict) and "param_groups" in plain:
            self.optimizers[prefix] = plain
        if is_dict and (keys := list(filter(_needs_recording, value))):
            self._forms[name] = ["dict", *keys]
        elif isinstance(value, tuple):
            self._forms[name] = ["tuple"]
        elif not is_dict and len(plain) < len(value):
            self._forms[name] = ["list"]
        if value and not plain:
            return _NOTHING
        return plain if is_dict or len(plain) < len(value) else list(plain.values())

    def _tensor(self, value: Any, name: str, depth: int) -> Any:
        if (inner := tensors.unwrapped(value)) is not None:
            return self._visit(inner, name, depth + 1)
        if (layout := tensors.sparse_layout(value)) in sparse.LAYOUTS:
            self._add(name, self._sparse(str(layout), value.arguments[1], name))
            self.marks[name] = name
        elif reason := tensors.why_unreadable(value):
            self._refuse(name, reason)
        else:
            tensor, self.marks[name] = tensors.view(value, name, self._where)
            self._add(name, tensor, self.marks[name])
        return _NOTHING

    def _sparse(self, layout: str, data: Any, name: str) -> Tensor:
        *parts, size = data[: 3 if layout.endswith("coo") else 4]
        shape = limits.checked_shape(self._where, name, size.arguments[0])
        views = [tensors.view(part, name, self._where)[0] for part in parts]
        self._budget.add_tensor(sum(view.nbytes for view in views), object())
        return sparse.Densified(layout, views, shape, f"{self._where}: tensor {name!r}")

    def _refuse(self, name: str, reason: str) -> None:
        self.unreadable[name] = reason
        message = (
            f"{self._where}: we can't read {name!r}, which is {reason}. Leave it out with "
            f"--exclude {name!r}. {WAY_OUT}"
        )
        self._add(name, Refused(dtypes.BY_NAME["uint8"], (), message))

    def _object(self, call: Call, name: str, depth: int) -> Any:
        inner: Any = None
        if pickles.is_value(call):
            try:
                if call not in self._made:
                    self._made[call] = pickles.value_of(call, self._where, self._budget)
                inner = self._made[call]
            except UnsupportedError:
                self._budget.add_text(0)  # raises again, if the budget was the cause
                self._refuse(name, "a NumPy array of records or dates")
                return _NOTHING
        elif call.items or _MAPPINGS.fullmatch(call.function):
            given = (a for a in call.arguments if isinstance(a, dict | tuple))
            inner = call.items or dict(next(given, {}))
        elif call.elements:
            inner = call.elements
        elif _SEQUENCES.fullmatch(call.function) and call.arguments:
            inner = call.arguments[0]
        elif call.name in _NAMESPACES:
            inner = call.state
        elif call.function.startswith("pathlib.") and call.name.endswith("Path"):
            inner = posixpath.join("", *call.arguments)
        elif call.function == "torch.device":
            inner = ":".join(map(as_text, call.arguments))
        elif call.state is None and any(map(tensors.is_tensor, call.arguments)):
            inner = call.arguments if call.name[:1].isupper() else None  # a named tuple
        if inner is not None:
            found = self._visit(inner, name, depth + 1)
            if call.name in ("Counter", "set"):
                self._forms[name] = [call.name, *self._forms.get(name, [])[1:]]
            return found
        self._search(call, name)
        self._forms[name] = ["object"]
        return f"<{call.function}>"

    def _search(self, call: Call, name: str) -> None:
        """Looks inside an object of an unknown class, so that no tensor is lost unnoticed."""
        pending: list[Any] = [call]
        has_tensors = has_module = False
        while pending:
            value = pending.pop()
            if tensors.is_tensor(value) or (isinstance(value, Call) and value.name == "ndarray"):
                has_tensors = True
            elif id(value) not in self._searched:
                self._searched.add(id(value))
                if isinstance(value, Call):
                    pending += [value.arguments, value.state, value.items, value.elements]
                elif isinstance(value, dict):
                    has_module = has_module or ("_parameters" in value and "_modules" in value)
                    pending += value.values()
                elif isinstance(value, list | tuple):
                    pending += value
        if has_tensors:
            self._refuse(name, f"inside a pickled {call.name}")
            (self.modules if has_module else self.objects).append(name)

    def _add(self, name: str, tensor: Tensor, mark: object = None) -> None:
        if name in self.tensors:
            raise UnsupportedError(
                f"{self._where}: two tensors are both named {name!r}, once their keys are joined "
                "by '/'. Rename one of them, and save the file again."
            )
        self.tensors[name] = tensor
        limits.check(self._where, "the number of tensors", len(self.tensors), limits.TENSORS)
        self._budget.add_tensor(tensor.nbytes, mark or name)

"""Follows a pickle without Python's unpickler.

A pickle is a program for a stack machine. This machine builds only plain containers. It imports
and calls nothing that the file names: a call is recorded as a `Call`, for a reader to take as data.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from weightpack._core import limits
from weightpack._core.errors import WeightpackError, damaged
from weightpack._formats.foreign.pickle_budget import Budget

_LITERAL = re.compile(
    r"(BIN)?(INT[12]?|FLOAT)|LONG[14]?|(SHORT_)?(BIN)?(STRING|BYTES|UNICODE)8?|BYTEARRAY8"
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LONGEST_NAME = 200


@dataclass(eq=False, repr=False)
class Call:
    """A class or a function, or what a call to one would have made."""

    function: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]


class Ordered(dict[Any, Any]):
    """An OrderedDict, which may have attributes."""

    state: Any = None


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Reports errors in its block as a damaged pickle, whose values may be of any type."""
    try:
        yield
    except WeightpackError:
        raise
    except KeyError as error:
        problem = f"it refers to {error!s:.100}, which is not defined"
        raise damaged(where, f"its pickle is invalid ({problem})") from None
    except (IndexError, AttributeError):
        problem = "a value is missing, or is of the wrong type"
        raise damaged(where, f"its pickle is invalid ({problem})") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise damaged(where, f"its pickle is invalid ({error!s:.100})") from None


def run(
    stream: IO[bytes],
    budget: Budget,
    admit: Callable[[str], None] = lambda name: None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """The next pickle in `stream`.

    admit: sees the name of each class or function, and may refuse it.
    persistent: gives the value for a reference to data outside the pickle.
    """
    import pickletools

    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(stream):
        budget.steps += 1
        if budget.steps > budget.most_steps:
            raise budget.too_many_steps()
        match opcode.name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else _key(argument)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                if argument not in memo:
                    raise ValueError(f"it refers back to value {argument}, which it never stored")
                stack.append(memo[argument])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "POP" | "POP_MARK":
                is_at_mark = marks[-1:] == [len(stack)]
                pop(1 if opcode.name == "POP" and not is_at_mark else None)
            case "DUP":
                stack.append(stack[-1])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(pop())
            case "EMPTY_DICT" | "DICT":
                stack.append(_items(pop()) if opcode.name == "DICT" else {})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(int(opcode.name[5:]) if opcode.name[5:] else None)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items, top = pop(1 if opcode.name == "APPEND" else None), stack[-1]
                (top.elements if isinstance(top, Call) else top).extend(items)
            case "SETITEM" | "SETITEMS":
                items, top = pop(2 if opcode.name == "SETITEM" else None), stack[-1]
                (top.items if isinstance(top, Call) else top).update(_items(items))
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                parts = str(argument).split(" ") if argument else pop(2)
                admit(function := ".".join(part[:_LONGEST_NAME] for part in parts))
                stack.append(Call(function, tuple(pop()) if opcode.name == "INST" else ()))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*pop(2)))
            case "NEWOBJ_EX":
                callee, *arguments = pop(3)
                stack.append(Call(callee.function, tuple(arguments)))
            case "OBJ":
                callee, *arguments = pop()
                stack.append(Call(callee.function, tuple(arguments)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID" if persistent:
                stack.append(persistent(stack.pop()))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if _LITERAL.fullmatch(name):
                stack.append(argument)
            case name:
                raise ValueError(f"it uses the instruction {name}")
    return stack.pop()


def as_bytes(data: Any) -> bytes:
    """Pickled bytes in any form: as they are, as Python 2's `str`, or as a call to `encode`."""
    if isinstance(data, Call) and data.name in ("encode", "bytes"):
        data = data.arguments[0] if data.arguments else b""
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError(f"expected bytes, found {type(data).__name__}")
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def as_text(key: object) -> str:
    return key.decode("latin1") if isinstance(key, bytes) else str(key)


def _call(callee: Call, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(arguments, tuple):
        raise TypeError("a call has no arguments")
    pairs = arguments[0] if arguments else []  # Python 2 passes them; Python 3 sets them later
    if callee.function == "collections.OrderedDict" and isinstance(pairs, list):
        made = Ordered(_items([part for key, value in pairs for part in (key, value)]))
        pairs.clear()  # so that a few bytes can't have a long list copied again and again
        return made
    return Call(callee.function, arguments)


def _items(flat: list[Any]) -> dict[Any, Any]:
    return dict(zip(map(_key, flat[::2]), flat[1::2], strict=True))


def _key(key: Any, is_part: bool = False) -> Any:
    """A dict key that is quick to hash and to print, as a nest of shared tuples is not."""
    if isinstance(key, int) and key.bit_length() > 64:
        return hex(key) if key.bit_length() <= limits.NAME_CHARACTERS else Odd(key)
    if is_part and isinstance(key, bytes):
        return key[:_LONGEST_NAME]
    if key is None or isinstance(key, str | bytes | int | float):
        return key
    if isinstance(key, tuple) and not is_part and len(key) <= 8:
        return ",".join(as_text(_key(part, True))[:_LONGEST_NAME] for part in key)
    if isinstance(key, Call) and key.function == "_codecs.encode":
        is_short = not key.arguments or len(key.arguments[0]) <= limits.NAME_CHARACTERS
        return as_bytes(key) if is_short else Odd(key)
    return Odd(key)


@dataclass(eq=False, repr=False)
class Odd:
    """A key that is an object."""

    value: Any

    def __str__(self) -> str:
        return self.value.name if isinstance(self.value, Call) else type(self.value).__name__

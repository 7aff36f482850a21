"""Steps in at each call of a Flax module, and puts Flax's own layers in inference mode."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

Interceptor = Callable[[Any, Callable[[Any], Any], Any, bool], Any]
"""Gets a module, a function that makes the call on it, the arguments, and whether the method is
`__call__`. Returns the outputs."""

_INFERENCE_FLAGS = ("deterministic", "use_running_average")
_PATCHING = threading.RLock()


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Sends this thread's calls of linen and nnx modules to the interceptor."""
    with ExitStack() as undo:
        if linen := sys.modules.get("flax.linen"):
            undo.enter_context(linen.intercept_methods(partial(_on_linen, interceptor)))
        if nnx := sys.modules.get("flax.nnx"):
            # nnx has no hooks, and a function does not tell which modules it will call.
            undo.enter_context(_PATCHING)
            for kind in set(_subclasses(nnx.Module)):
                if callable(method := vars(kind).get("__call__")):
                    undo.callback(setattr, kind, "__call__", method)
                    kind.__call__ = _hooked(method, interceptor)
        yield


def _on_linen(interceptor: Interceptor, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name == "setup" or context.module.scope is None:
        return method(*args, **kwargs)
    is_call = context.method_name == "__call__"

    def proceed(module: Any) -> Any:
        if not is_call:
            return method(*args, **kwargs)
        return _in_inference(module, method, args, kwargs)

    return interceptor(context.module, proceed, (args, kwargs), is_call)


def _hooked(method: Any, interceptor: Interceptor) -> Any:
    thread = threading.get_ident()

    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return method(self, *args, **kwargs)

        def proceed(module: Any) -> Any:
            return _in_inference(module, partial(method, module), args, kwargs)

        return interceptor(self, proceed, (args, kwargs), True)

    return call


def _in_inference(module: Any, method: Any, args: Any, kwargs: Any) -> Any:
    """Calls a layer with dropout off and with its moving statistics, whatever it was told."""
    flags = [flag for flag in _INFERENCE_FLAGS if flag in vars(module)]
    if not flags or not type(module).__call__.__module__.startswith("flax."):
        return method(*args, **kwargs)
    given = inspect.signature(type(module).__call__).bind(module, *args, **kwargs)
    with ExitStack() as undo:
        for flag in given.signature.parameters.keys() & flags:
            given.arguments[flag] = True
            # Linen refuses a flag that is both an attribute and an argument.
            undo.callback(object.__setattr__, module, flag, getattr(module, flag))
            object.__setattr__(module, flag, None)
        return method(*given.args[1:], **given.kwargs)


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)

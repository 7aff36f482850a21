"""What a TensorFlow object saves in a way of its own, such as a table's keys and values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from weightpack._core.arrays import as_tensor
from weightpack._core.dtypes import Array
from weightpack._core.errors import UnsupportedError
from weightpack._core.tensor import InMemory, Tensor
from weightpack._tracked.variables import inherits, tensorflow

_Load = Callable[[list[Array]], object]


class Saved(InMemory):
    """State that is no variable. Only its owner can take it back."""

    __slots__ = ("is_variant", "name", "owner")

    def __init__(self, name: str, value: InMemory, owner: Any, is_variant: bool = False) -> None:
        super().__init__(value.dtype, value.array)
        self.name, self.owner, self.is_variant = name, owner, is_variant


class _Owner:
    def __init__(self, values: Mapping[str, Any], load: _Load, variants: list[str]) -> None:
        self.load = load
        self.saved = {
            name: Saved(name, as_tensor(value, repr(name)), self, name in variants)
            for name, value in values.items()
        }


def saved_by(trackable: Any) -> dict[str, Saved]:
    """The object's state that is no variable, under the names that a checkpoint gives it."""
    if inherits(trackable, "PythonState", package="tensorflow"):
        state = {"py_state": tensorflow().constant(trackable.serialize())}
        return _Owner(state, lambda arrays: trackable.deserialize(arrays[0].item()), []).saved
    tf, kind = tensorflow(), type(trackable).__name__
    found: dict[str, Saved] = {}
    factories = tf.__internal__.tracking.saveable_objects_from_trackable(trackable)
    for attribute, factory in factories.items():
        if attribute == "OBJECT_CONFIG_JSON":
            continue
        if not tf.executing_eagerly():
            raise UnsupportedError(
                f"The target holds a {kind}, whose state is in a graph. Pass the session itself "
                "as the target, or a list of variables."
            )
        try:
            name = attribute.removeprefix(".TENSORS")
            found |= _eager(factory(name=name) if callable(factory) else factory)
        except tf.errors.OpError as error:
            raise UnsupportedError(
                f"TensorFlow can't save the target's {kind} ({error.message:.200}). "
                "Leave it out of the target."
            ) from None
    return found


def saved_in_graph(session: Any) -> dict[str, Saved]:
    """What a `Saver` would save beside the variables."""
    saveables = session.graph.get_collection("saveable_objects")
    return {name: saved for each in saveables for name, saved in _in_graph(each, session).items()}


def restore(saved: Mapping[str, Saved], values: Mapping[str, Tensor]) -> None:
    names = {id(each): name for name, each in saved.items()}
    for owner in dict.fromkeys(each.owner for each in saved.values()):
        wanted = [names.get(id(each), "") for each in owner.saved.values()]
        if all(name in values for name in wanted):
            owner.load([values[name].read() for name in wanted])


def _eager(saveable: Any) -> dict[str, Saved]:
    tf, specs = tensorflow(), _specs(saveable)

    def load(arrays: list[Array]) -> None:
        tensors = [
            tf.io.parse_tensor(_serialized(array, spec.dtype), spec.dtype)
            if spec.dtype == tf.variant
            else tf.constant(array, spec.dtype)
            for array, spec in zip(arrays, specs.values(), strict=True)
        ]
        saveable.restore(tensors, None)

    variants = [name for name, spec in specs.items() if spec.dtype == tf.variant]
    values = {
        name: _strings(tf.io.serialize_tensor(s.tensor).numpy()) if name in variants else s.tensor
        for name, s in specs.items()
    }
    return _Owner(values, load, variants).saved


def _in_graph(saveable: Any, session: Any) -> dict[str, Saved]:
    tf, specs = tensorflow(), _specs(saveable)
    variants = [name for name, spec in specs.items() if spec.dtype == tf.variant]
    if not hasattr(saveable, "_weightpack_ops"):  # made once, so that the graph does not grow
        with _extending(session.graph):
            feeds = [tf.compat.v1.placeholder(tf.string, ()) for _ in specs]
            pairs = zip(feeds, specs.values(), strict=True)
            assign = saveable.restore([tf.io.parse_tensor(f, s.dtype) for f, s in pairs], None)
            reads = {name: tf.io.serialize_tensor(specs[name].tensor) for name in variants}
            saveable._weightpack_ops = (
                feeds,
                assign,
                {n: s.tensor for n, s in specs.items()} | reads,
            )
    feeds, assign, reads = saveable._weightpack_ops

    def load(arrays: list[Array]) -> None:
        data = map(_serialized, arrays, (spec.dtype for spec in specs.values()))
        session.run(assign, dict(zip(feeds, data, strict=True)))

    try:
        values = {n: _strings(v) if n in variants else v for n, v in session.run(reads).items()}
    except tf.errors.FailedPreconditionError as error:
        raise UnsupportedError(
            f"TensorFlow can't read the state of {saveable.name!r} ({error.message:.200}). "
            "Run its initializer first, or pass a list of variables as the target."
        ) from None
    return _Owner(values, load, variants).saved


@contextmanager
def _extending(graph: Any) -> Iterator[None]:
    was_final = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default(), graph.name_scope("weightpack"):
            yield
    finally:
        if was_final:
            graph.finalize()


def _specs(saveable: Any) -> dict[str, Any]:
    if any(spec.slice_spec or spec.dtype == tensorflow().resource for spec in saveable.specs):
        raise UnsupportedError(
            f"The target holds a {type(saveable).__name__} that saves itself in slices or as a "
            "handle, which we can't read. Pass a list of variables as the target."
        )
    return {getattr(saveable, "_prefix", "") + spec.name: spec for spec in saveable.specs}


def _strings(serialized: bytes) -> Any:
    """A variant tensor's items. TensorFlow reads them as strings, once they have that dtype."""
    tf = tensorflow()
    proto = tf.make_tensor_proto(0).FromString(serialized)
    proto.dtype = tf.string.as_datatype_enum
    with tf.__internal__.eager_context.eager_mode():
        return tf.io.parse_tensor(proto.SerializeToString(), tf.string).numpy()


def _serialized(array: Array, dtype: Any) -> bytes:
    tf = tensorflow()
    proto = tf.make_tensor_proto(array, tf.string if dtype == tf.variant else dtype)
    if dtype == tf.variant:
        proto.dtype = dtype.as_datatype_enum
        for item in proto.string_val:
            proto.variant_val.add().ParseFromString(item)
        proto.ClearField("string_val")
    return bytes(proto.SerializeToString())

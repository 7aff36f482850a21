"""The few protobuf messages that we need, in a private pool that can't clash with TensorFlow's."""

from functools import cache
from typing import Any

from weightpack._core import dtypes, limits
from weightpack._core.dtypes import DType, Shape
from weightpack._core.errors import NewerFormatError, damaged
from weightpack._core.tensor import Bytes

# "number name type", with * for a repeated field. Text is bytes, since names need not be UTF-8.
_MESSAGES = {
    "Version": "1 producer int32, 2 min_consumer int32",
    "BundleHeader": "1 num_shards int32, 2 endianness int32, 3 version Version, "
    "30576 weightpack bytes",  # ours: see record.py
    "Dim": "1 size int64",
    "Shape": "2 dim Dim*, 3 unknown_rank bool",
    "Extent": "1 start int64, 2 length int64",
    "Slice": "1 extent Extent*",
    "BundleEntry": "1 dtype int32, 2 shape Shape, 3 shard_id int32, 4 offset int64, "
    "5 size int64, 6 crc32c fixed32, 7 slices Slice*",
    "SavedSliceMeta": "1 name bytes, 2 shape Shape, 3 type int32, 4 slice Slice*",
    "SavedMeta": "1 tensor SavedSliceMeta*",
    "SavedSlices": "1 meta SavedMeta",
    "Child": "1 node_id int32, 2 local_name bytes",
    "Attribute": "1 name bytes, 2 full_name bytes, 3 checkpoint_key bytes",
    "SlotReference": "1 variable_id int32, 2 slot_name bytes, 3 slot_id int32",
    "Object": "1 children Child*, 2 attributes Attribute*, 3 slots SlotReference*",
    "ObjectGraph": "1 nodes Object*",
    "CheckpointState": "1 model_checkpoint_path bytes, 2 all_model_checkpoint_paths bytes*, "
    "3 all_model_checkpoint_timestamps double*, 4 last_preserved_timestamp double",
}

_DATA_TYPES = (
    "- float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 "
    "bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 "
    "float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 "
    "float4_e2m1fn"
)
DTYPES = {
    number: dtypes.BY_NAME[name]
    for number, name in enumerate(_DATA_TYPES.split())
    if name in dtypes.BY_NAME
}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
VARIANT = 21
_HANDLES = (20, VARIANT)  # 20 is a resource
_REFERENCE = 100


def new(message: str, **fields: Any) -> Any:
    return _classes()[message](**fields)


def parse(message: str, data: Bytes, where: object) -> Any:
    try:
        return _classes()[message].FromString(bytes(data))
    except Exception:  # protobuf's DecodeError, which is not worth an import on each call
        raise damaged(where, f"expected a {message} message, found other bytes") from None


def dtype_of(number: int, where: object, name: str) -> DType | None:
    """None for variants and resources, which hold no weights."""
    if number > _REFERENCE:
        number -= _REFERENCE
    if number not in DTYPES and number not in _HANDLES:
        raise NewerFormatError(
            f"{where}: tensor {name!r} has TensorFlow's data type {number}, which we don't know. "
            "If it is from a new TensorFlow, upgrade weightpack."
        )
    return DTYPES.get(number)


def shape_of(shape: Any, where: object, name: str) -> Shape:
    return limits.checked_shape(where, name, [dim.size for dim in shape.dim])


def text(name: Bytes) -> str:
    return str(name, "utf-8", "surrogateescape")


@cache
def _classes() -> dict[str, Any]:
    return classes_of(_MESSAGES, {})


def classes_of(messages: dict[str, str], enums: dict[str, dict[str, int]]) -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field_type: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="weightpack.proto", package="weightpack")
    for name, numbers in enums.items():
        values = file.enum_type.add(name=name).value
        for word, value in numbers.items():
            values.add(name=word, number=value)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            label = field_type.LABEL_REPEATED if "*" in kind else field_type.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in messages or kind in enums:
                field.type = field_type.TYPE_ENUM if kind in enums else field_type.TYPE_MESSAGE
                field.type_name = f".weightpack.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"weightpack.{name}"))
        for name in messages
    }

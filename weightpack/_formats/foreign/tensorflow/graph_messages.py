"""The protobuf messages of a graph, as far as we look into them. Other fields pass through."""

from functools import cache
from typing import Any

from weightpack._core import limits
from weightpack._core.errors import damaged
from weightpack._core.graphs import GraphForm
from weightpack._formats.foreign.tensorflow import messages

# As in `messages`. The names are TensorFlow's own, since a graph in text has them.
_MESSAGES = {
    "Dim": "1 size int64",
    "Shape": "2 dim Dim*, 3 unknown_rank bool",
    "Tensor": "1 dtype DataType, 2 tensor_shape Shape, 4 tensor_content bytes, 5 float_val float*, "
    "6 double_val double*, 7 int_val int32*, 8 string_val bytes*, 9 scomplex_val float*, "
    "10 int64_val int64*, 11 bool_val bool*, 12 dcomplex_val double*, 13 half_val int32*, "
    "16 uint32_val uint32*, 17 uint64_val uint64*",
    "Call": "1 name bytes, 2 attr AttrEntry*",
    "AttrList": "2 s bytes*, 3 i int64*, 4 f float*, 5 b bool*, 6 type DataType*, 7 shape Shape*, "
    "8 tensor Tensor*, 9 func Call*",
    "Attr": "1 list AttrList, 2 s bytes, 3 i int64, 4 f float, 5 b bool, 6 type DataType, "
    "7 shape Shape, 8 tensor Tensor, 10 func Call",
    "AttrEntry": "1 key bytes, 2 value Attr",
    "Node": "1 name bytes, 2 op bytes, 3 input bytes*, 4 device bytes, 5 attr AttrEntry*",
    "Argument": "1 name bytes, 3 type DataType",
    "FunctionSignature": "1 name bytes, 2 input_arg Argument*, 3 output_arg Argument*",
    "TextEntry": "1 key bytes, 2 value bytes",
    "Function": "1 signature FunctionSignature, 3 node_def Node*, 4 ret TextEntry*",
    "Library": "1 function Function*",
    "Versions": "1 producer int32, 2 min_consumer int32",
    "Graph": "1 node Node*, 2 library Library, 4 versions Versions",
    "Values": "1 value bytes*",
    "Collection": "1 node_list Values, 2 bytes_list Values",
    "CollectionEntry": "1 key bytes, 2 value Collection",
    "Variable": "1 variable_name bytes",
    "TensorInfo": "1 name bytes, 2 dtype DataType, 3 tensor_shape Shape",
    "TensorEntry": "1 key bytes, 2 value TensorInfo",
    "Signature": "1 inputs TensorEntry*, 2 outputs TensorEntry*",
    "SignatureEntry": "1 key bytes, 2 value Signature",
    "Saver": "1 filename_tensor_name bytes, 2 save_tensor_name bytes, 3 restore_op_name bytes, "
    "7 version int32",
    "MetaInfo": "4 tags bytes*",
    "MetaGraph": "1 meta_info_def MetaInfo, 2 graph_def Graph, 4 collection_def CollectionEntry*, "
    "3 saver_def Saver, 5 signature_def SignatureEntry*, 7 object_graph_def bytes",
    "SavedModel": "2 meta_graphs MetaGraph*",
    # The objects of a TF2 SavedModel. They are never in text, so some names are shorter.
    "TensorSpec": "2 shape Shape, 3 dtype int32",
    "Pair": "1 key bytes, 2 value Structure",
    "Items": "1 values Structure*",
    "Dict": "1 pairs Pair*",
    "NamedTuple": "2 pairs Pair*",
    "Structure": "1 none_value bytes, 11 float64_value double, 12 int64_value sint64, "
    "13 string_value bytes, 14 bool_value bool, 33 tensor_spec_value TensorSpec, "
    "51 list_value Items, 52 tuple_value Items, 53 dict_value Dict, "
    "54 named_tuple_value NamedTuple",
    "Trace": "2 bound_inputs int32*, 3 input_signature Structure, 4 output_signature Structure",
    "TraceEntry": "1 key bytes, 2 value Trace",
    "FunctionSpec": "1 fullargspec Structure, 2 is_method bool",
    "SavedFunction": "1 concrete_functions bytes*, 2 function_spec FunctionSpec",
    "SavedTrace": "1 name bytes",
    "SavedVariable": "1 dtype int32, 2 shape Shape, 6 name bytes",
    "SavedConstant": "1 operation bytes",
    "Child": "1 node_id int32, 2 local_name bytes",
    "SavedObject": "1 children Child*, 6 function SavedFunction, 7 variable SavedVariable, "
    "8 bare_concrete_function SavedTrace, 9 constant SavedConstant",
    "SavedObjects": "1 nodes SavedObject*, 2 concrete_functions TraceEntry*",
}
_TYPES = (
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 "
    "BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"
)
_TOP = {"meta_graph": "MetaGraph", "saved_model": "SavedModel"}


def new(message: str, **fields: Any) -> Any:
    return _classes()[message](**fields)


def meta_graph(form: GraphForm, data: bytes, where: object) -> Any:
    """The MetaGraphDef in any form of TensorFlow's. Of a SavedModel's, the one for serving."""
    from google.protobuf import message, text_format

    is_text = form == "graph_text"
    most = limits.GRAPH_TEXT_BYTES if is_text else limits.MESSAGE_BYTES
    limits.check(where, "the size of the graph", len(data), most)
    found = new(_TOP.get(form, "Graph"))
    try:
        if is_text:
            text_format.Merge(data.decode("utf-8-sig"), found, allow_unknown_field=True)
        else:
            found.ParseFromString(data)
    except (message.DecodeError, text_format.Error, ValueError, RecursionError) as error:
        raise damaged(where, f"expected a TensorFlow graph ({error!s:.100})") from None
    if form == "saved_model":
        in_order = sorted(found.meta_graphs, key=lambda m: b"serve" not in m.meta_info_def.tags)
        return in_order[0] if in_order else new("MetaGraph")
    return found if form == "meta_graph" else new("MetaGraph", graph_def=found)


def objects(object_graph_def: bytes, where: object) -> Any:
    from google.protobuf import message

    try:
        return _classes()["SavedObjects"].FromString(object_graph_def)
    except message.DecodeError as error:
        raise damaged(where, f"expected a SavedModel's objects ({error!s:.100})") from None


@cache
def _classes() -> dict[str, Any]:
    types = {f"DT_{name}": number for number, name in enumerate(_TYPES.split())}
    types |= {f"{name}_REF": number + 100 for name, number in types.items() if number}
    return messages.classes_of(_MESSAGES, {"DataType": types})

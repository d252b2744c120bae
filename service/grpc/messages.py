"""The protobuf messages of `inference.GRPCInferenceService`, with the fields that this server uses.

They are built from a table, in a private pool. Generated code would tie us to one protobuf release, and clash
with `tritonclient` in the same process. A test compares the table with that client's descriptors.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# Each field is "type name number", and * marks a repeated one. On the wire, a map is a repeated entry.
_TARGET = "string name 1, string version 2"
_TENSOR = "string name 1, string datatype 2, *int64 shape 3"
_CHANGE = "string model_name 2, *RepositoryEntry parameters 3"
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live 1",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready 1",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_TARGET}, *string extensions 3",
    "ModelReadyRequest": _TARGET,
    "ModelReadyResponse": "bool ready 1",
    "ModelMetadataRequest": _TARGET,
    "ModelMetadataResponse": (
        "string name 1, *string versions 2, string platform 3, *Tensor inputs 4, *Tensor outputs 5"
    ),
    "Tensor": _TENSOR,
    "ModelInferRequest": (
        "string model_name 1, string model_version 2, string id 3, *Entry parameters 4, "
        "*InputTensor inputs 5, *RequestedTensor outputs 6, *bytes raw_input_contents 7"
    ),
    "InputTensor": f"{_TENSOR}, *Entry parameters 4, Contents contents 5",
    "RequestedTensor": "string name 1, *Entry parameters 2",
    "Contents": (
        "*bool bool_contents 1, *int32 int_contents 2, *int64 int64_contents 3, *uint32 uint_contents 4, "
        "*uint64 uint64_contents 5, *float fp32_contents 6, *double fp64_contents 7, *bytes bytes_contents 8"
    ),
    "Entry": "string key 1, Parameter value 2",
    "Parameter": (
        "bool bool_param 1, int64 int64_param 2, string string_param 3, double double_param 4, "
        "uint64 uint64_param 5"
    ),
    "ModelInferResponse": (
        "string model_name 1, string model_version 2, string id 3, *Entry parameters 4, *Tensor outputs 5, "
        "*bytes raw_output_contents 6"
    ),
    "ModelStreamInferResponse": "string error_message 1, ModelInferResponse infer_response 2",
    "ModelConfigRequest": _TARGET,
    "ModelConfigResponse": "Config config 1",
    "Config": (
        "string name 1, string platform 2, int32 max_batch_size 4, *ConfigInput input 5, "
        "*ConfigOutput output 6, Batching dynamic_batching 11, string backend 17"
    ),
    "ConfigInput": (
        "string name 1, DataType data_type 2, Format format 3, *int64 dims 4, bool is_shape_tensor 6, "
        "bool optional 8"
    ),
    "ConfigOutput": "string name 1, DataType data_type 2, *int64 dims 3, bool is_shape_tensor 6",
    "Batching": "uint64 max_queue_delay_microseconds 2",
    "ModelStatisticsRequest": _TARGET,
    "ModelStatisticsResponse": "*Statistics model_stats 1",
    "Statistics": (
        f"{_TARGET}, uint64 last_inference 3, uint64 inference_count 4, uint64 execution_count 5, "
        "Phases inference_stats 6, *BatchPhases batch_stats 7"
    ),
    "Phases": (
        "Sum success 1, Sum fail 2, Sum queue 3, Sum compute_input 4, Sum compute_infer 5, "
        "Sum compute_output 6, Sum cache_hit 7, Sum cache_miss 8"
    ),
    "BatchPhases": "uint64 batch_size 1, Sum compute_input 2, Sum compute_infer 3, Sum compute_output 4",
    "Sum": "uint64 count 1, uint64 ns 2",
    "RepositoryIndexRequest": "bool ready 2",
    "RepositoryIndexResponse": "*IndexEntry models 1",
    "IndexEntry": f"{_TARGET}, string state 3, string reason 4",
    "RepositoryEntry": "string key 1",
    "RepositoryModelLoadRequest": _CHANGE,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _CHANGE,
    "RepositoryModelUnloadResponse": "",
}
# A prefix, and the values in the order of their numbers.
_ENUMS = {
    "DataType": "TYPE INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING",
    "Format": "FORMAT NONE NHWC NCHW",
}
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.
_MAX_FIELDS = 2048


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


def field_header(number: int, size: int) -> bytes:
    """Return what precedes `size` bytes of a field. With it, a tensor joins a message in a single copy."""
    header = bytearray([number << 3 | _LENGTH_DELIMITED])
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size])


def split_field(data: bytes, number: int) -> tuple[bytes, list[memoryview]]:
    """Return a message without a repeated bytes field, and views of that field's values.

    Parsing would copy each tensor twice, and keep both copies while the request waits.
    """
    view, at = memoryview(data), 0
    rest: list[memoryview] = []
    values: list[memoryview] = []
    for _ in range(_MAX_FIELDS):
        if at == len(data):
            return b"".join(rest), values
        start, (tag, at) = at, _varint(data, at)
        if (kind := tag & 7) in (_VARINT, _LENGTH_DELIMITED):
            value, at = _varint(data, at)
            size = value if kind == _LENGTH_DELIMITED else 0
        else:
            size = _FIXED_SIZES.get(kind, len(data))
        if (at := at + size) > len(data):
            break
        if tag == number << 3 | _LENGTH_DELIMITED:
            values.append(view[at - size : at])
        else:
            rest.append(view[start:at])
    raise DecodeError("it is cut off, or has too many fields")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, octet in enumerate(data[at : at + 10]):
        value |= (octet & 127) << 7 * index
        if octet < 128:
            return value, at + index + 1
    raise DecodeError("a number is cut off")


@cache
def _pool() -> Any:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto3")
    for name, text in _ENUMS.items():
        (prefix, *values), enum = text.split(), file.enum_type.add(name=name)
        for index, value in enumerate(values):
            enum.value.add(name=f"{prefix}_{value}", number=index)
    for name, text in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for kind, field_name, number in (each.split() for each in text.split(",") if each):
            label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.lstrip("*")).islower():
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = kinds.TYPE_ENUM if kind in _ENUMS else kinds.TYPE_MESSAGE, kind
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool

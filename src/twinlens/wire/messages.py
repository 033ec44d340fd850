"""Jina's request and docarray 0.21's document as protocol buffers, declared here so that neither is imported.

Stages work on these directly. Turning them into Documents and back costs more than the rest of a hop,
rewrites fields such as `granularity`, and allocates whatever shape a tensor claims.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf import descriptor_pool, message_factory, struct_pb2, timestamp_pb2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

UNARY_METHOD = "/jina.JinaSingleDataRequestRPC/process_single_data"
STREAM_METHOD = "/jina.JinaRPC/Call"
DRY_RUN_METHOD = "/jina.JinaGatewayDryRunRPC/dry_run"
FINGERPRINT_KEY = "twinlens-fingerprint"
# Our client announces the size of a request with images, so that a full server need not receive it.
IMAGE_BYTES_KEY = "twinlens-image-bytes"

ENCODE = "/encode"
RANK = "/rank"
# The `code` of a status that is not a success.
FAILED = 1

# Each message's fields, numbered from 1, as name:type or name:type:oneof. A type may be [repeated] or a {map}.
_MESSAGES = {
    "Dense": "buffer:bytes shape:[uint32] dtype:string",
    "Sparse": "indices:Dense values:Dense shape:[uint32]",
    "Array": "dense:Dense:content sparse:Sparse:content cls_name:string parameters:Struct",
    "Score": "value:float op_name:string description:string ref_id:string",
    "Doc": """id:string blob:bytes:content tensor:Array:content text:string:content granularity:uint32
        adjacency:uint32 parent_id:string weight:float uri:string modality:string mime_type:string offset:float
        location:[float] chunks:[Doc] matches:[Doc] embedding:Array tags:Struct scores:{Score}
        evaluations:{Score} _metadata:Struct""",
    "Docs": "docs:[Doc]",
    "Data": "docs:Docs:documents docs_bytes:bytes:documents",
    "Cause": "name:string args:[string] stacks:[string] executor:string",
    "Status": "code:int32 description:string exception:Cause",
    "Header": "request_id:string status:Status exec_endpoint:string target_executor:string timeout:uint32",
    "Route": "executor:string start_time:Timestamp end_time:Timestamp status:Status",
    "Request": "header:Header parameters:Struct routes:[Route] data:Data",
}


def _add_fields(message: Any, fields: str) -> None:
    for number, declaration in enumerate(fields.split(), 1):
        name, kind, *oneof = declaration.split(":")
        label = Field.LABEL_REPEATED if kind[0] in "[{" else Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label)
        if kind[0] == "{":
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            _add_fields(entry, f"key:string value:{kind[1:-1]}")
            kind = entry.name
        if (kind := kind.strip("[]")).islower():
            field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = Field.TYPE_MESSAGE
            field.type_name = f".google.protobuf.{kind}" if kind in ("Struct", "Timestamp") else kind
        if oneof:
            field.oneof_index = 0
            message.oneof_decl or message.oneof_decl.add(name=oneof[0])


def _declare() -> Any:
    # Named after this module, so that it clashes neither with Jina's nor with the other distribution's copy.
    file = FileDescriptorProto(name=f"{__name__}.proto", package=__name__, syntax="proto3")
    file.dependency.extend(module.DESCRIPTOR.name for module in (struct_pb2, timestamp_pb2))
    for name, fields in _MESSAGES.items():
        _add_fields(file.message_type.add(name=name), fields)
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).message_types_by_name


if TYPE_CHECKING:
    Request: TypeAlias = Any
    Doc: TypeAlias = Any
    Status: TypeAlias = Any
else:
    _declared = _declare()
    Request, Doc, Status = (
        message_factory.GetMessageClass(_declared[n]) for n in ("Request", "Doc", "Status")
    )

from jina.proto import jina_pb2

from twinlens.wire.messages import Request


def outline(message, depth=6):
    """What decides the bytes on the wire. An enum is written as an int32."""
    return depth and {
        field.number: (
            field.name,
            field.TYPE_INT32 if field.enum_type else field.type,
            field.label,
            (field.containing_oneof and field.containing_oneof.name in ("content", "documents")) or None,
            field.message_type and outline(field.message_type, depth - 1),
        )
        for field in message.fields
    }


def test_every_field_is_jinas_own():
    assert outline(Request.DESCRIPTOR) == outline(jina_pb2.DataRequestProto.DESCRIPTOR)

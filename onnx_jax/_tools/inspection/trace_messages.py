"""Decode the HLO programs in a profiler trace. The format is XLA's own: when it changes, `test_profile.py` fails."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# The fields of XLA's xplane.proto and hlo.proto that the profiler reads. A list marks a repeated field.
# JAX's public reader returns a trace's events, but not the HLO modules that list each kernel's operations.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Space": {"planes": (1, ["Plane"])},
    "Plane": {"entries": (4, ["Entry"])},
    "Entry": {"value": (2, "EventMetadata")},
    "EventMetadata": {"name": (2, bytes), "stats": (5, ["Stat"])},
    "Stat": {"data": (6, bytes)},
    "Program": {"module": (1, "Module")},
    "Module": {"computations": (3, ["Computation"])},
    "Computation": {"instructions": (2, ["Instruction"]), "id": (5, int)},
    "Instruction": {
        "name": (1, str),
        "opcode": (2, str),
        "metadata": (7, "Metadata"),
        "id": (35, int),
        "operands": (36, [int]),
        "calls": (38, [int]),
    },
    "Metadata": {"op_name": (2, str)},
}


def extract_programs(trace: bytes) -> dict[str, bytes]:
    """Return the serialized HLO programs in the profiler `trace`, by name."""
    planes = _build_message_classes()["Space"].FromString(trace).planes
    entries = (entry.value for plane in planes for entry in plane.entries)
    return {event.name.decode(errors="replace"): stat.data for event in entries for stat in event.stats if stat.data}


def parse_computations(program: bytes) -> Any:
    """Return the computations of the serialized HLO `program`."""
    return _build_message_classes()["Program"].FromString(program).module.computations


@functools.cache
def _build_message_classes() -> dict[str, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {int: field.TYPE_INT64, str: field.TYPE_STRING, bytes: field.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        descriptor = file.message_type.add(name=message)
        for name, (number, kind) in fields.items():
            label, kind = (field.LABEL_REPEATED, kind[0]) if isinstance(kind, list) else (field.LABEL_OPTIONAL, kind)
            type_options = (
                {"type": scalars[kind]} if kind in scalars else {"type": field.TYPE_MESSAGE, "type_name": kind}
            )
            descriptor.field.add(name=name, number=number, label=label, **type_options)
    return message_factory.GetMessages([file])

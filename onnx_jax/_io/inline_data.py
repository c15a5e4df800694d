"""Parse a model's file so that its large initializers are read straight into aligned buffers.

Protobuf would copy each of them three times. A serialized message is a sequence of fields, and parsing two parts of it
into one message equals parsing the whole. So only the boundaries of the fields are decoded here.
"""

from collections.abc import Iterator
from io import BufferedReader
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

from onnx_jax._io import buffers

RawData = dict[int, memoryview]
"""By index, the `raw_data` that was left out of initializers of the main graph."""

_MIN_TENSOR_BYTES = 2**16
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
"""The size of a value by its wire type."""
_MAX_VARINT_BYTES = 10


def parse_with_detached_data(file: BufferedReader, size: int) -> tuple[ModelProto, RawData]:
    """Parse the model in the first `size` bytes of `file`."""
    model, raw_data = ModelProto(), {}
    for graph_span in _merge_other_fields(model, file, range(size), ModelProto.GRAPH_FIELD_NUMBER):
        graph = model.graph
        graph.SetInParent()
        for tensor_span in _merge_other_fields(graph, file, graph_span, GraphProto.INITIALIZER_FIELD_NUMBER):
            tensor = graph.initializer.add()
            raw_spans = list(_merge_other_fields(tensor, file, tensor_span, TensorProto.RAW_DATA_FIELD_NUMBER))
            for span in raw_spans[-1:]:  # the last value of a field replaces any others
                if len(span) < _MIN_TENSOR_BYTES or tensor.data_location == TensorProto.EXTERNAL:
                    tensor.raw_data = _read_span(file, span, bytearray(len(span))).tobytes()
                else:
                    raw_data[len(graph.initializer) - 1] = _read_span(file, span, buffers.allocate_aligned(len(span)))
    return model, raw_data


def _merge_other_fields(message: Any, file: BufferedReader, span: range, field_number: int) -> Iterator[range]:
    """Parse `span` of `file` into `message`, but yield the span of each value of `field_number` instead."""

    def merge_span(start: int, stop: int) -> None:
        message.MergeFromString(_read_span(file, range(start, stop), bytearray(stop - start)).tobytes())

    unmerged_start = position = span.start
    while position < span.stop:
        field_start = file.seek(position)
        tag = _read_varint(file)
        if (wire_type := tag & 7) in _FIXED_SIZES:
            position = file.tell() + _FIXED_SIZES[wire_type]
        elif wire_type in (_VARINT, _LENGTH_DELIMITED):
            length = _read_varint(file) * (wire_type == _LENGTH_DELIMITED)
            position = file.tell() + length
        else:  # protobuf parses or rejects the remainder
            break
        if tag == field_number << 3 | _LENGTH_DELIMITED and position <= span.stop:
            merge_span(unmerged_start, field_start)
            unmerged_start = position
            yield range(position - length, position)
    merge_span(unmerged_start, span.stop)


def _read_span(file: BufferedReader, span: range, buffer: Any) -> memoryview:
    file.seek(span.start)
    if file.readinto(buffer) != len(span):
        raise ValueError("the file was truncated while it was read")
    return memoryview(buffer)


def _read_varint(file: BufferedReader) -> int:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value
    raise ValueError(f"an integer has more than {_MAX_VARINT_BYTES} bytes")

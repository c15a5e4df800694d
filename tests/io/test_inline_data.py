"""A large file's initializers are read without protobuf's copies, to the same model."""

import io
import tracemalloc

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from onnx_jax import ModelError, to_jax
from onnx_jax._io import inline_data
from tests.model.networks import build_mlp
from tests.support import assert_close, draw_normal, parse_model


def parse_in_parts(content):
    model, raw_data = inline_data.parse_with_detached_data(io.BufferedReader(io.BytesIO(content)), len(content))
    for index, payload in raw_data.items():
        model.graph.initializer[index].raw_data = bytes(payload)
    return model


def serialize_or_none(parse, content):
    try:
        return parse(content).SerializeToString()
    except (DecodeError, ValueError):
        return None


def test_corrupted_and_concatenated_files_parse_as_in_protobuf(monkeypatch):
    monkeypatch.setattr(inline_data, "_MIN_TENSOR_BYTES", 40)
    rng, content = np.random.default_rng(0), build_mlp().SerializeToString()
    cases = [content, content * 2, *(content[:size] for size in range(len(content)))]
    for index in range(len(content)):
        cases += [content[:index] + rng.bytes(1) + content[index + 1 :] for _ in range(4)]
    for case in cases:
        assert serialize_or_none(parse_in_parts, case) == serialize_or_none(onnx.ModelProto.FromString, case)


def save_large_model(path):
    weights = {"a": draw_normal(1024, 2048), "b": draw_normal(2048, 1024), "unused": draw_normal(256, 256)}
    onnx.save(parse_model("g (float[N, 1024] x) => (y) { h = MatMul(x, a) y = MatMul(h, b) }", **weights), path)
    return weights


def test_large_file_is_in_memory_once_and_saves_unchanged(tmp_path):
    weights = save_large_model(path := tmp_path / "model.onnx")
    content = path.read_bytes()
    to_jax(path)  # for the imports
    tracemalloc.start()
    try:
        fn = to_jax(path)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(content) <= retained_bytes < 1.2 * len(content)
    path.unlink()
    assert_close(fn(x := draw_normal(2, 1024)), x @ weights["a"] @ weights["b"])
    fn.save(path)
    assert path.read_bytes() == content


def test_truncated_large_file_is_named_as_such(tmp_path):
    save_large_model(path := tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[:-100_000])
    with pytest.raises(ModelError, match="cut short"):
        to_jax(path)

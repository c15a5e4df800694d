"""Fine-tune quantized files through their rounding, and with adapters."""

import functools
import pickle
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import optax
import pytest

from onnx_jax import InputError, fit, lora, to_jax
from tests.passes.quantizers import (
    assert_same_structure,
    get_initializers,
    quantize_blocks,
    quantize_dynamic,
    quantize_static,
)
from tests.support import assert_close, draw_normal, parse_model, run_reference

X, TARGET = draw_normal(32, 2, 4, 4), draw_normal(32, 3)
LAYOUTS = ["QDQ", "QDQ by channel", "QOperator", "QOperator by channel", "dynamic", "4 bits", "4 bits, symmetric"]
WEIGHTS = {
    "kernel": draw_normal(4, 2, 3, 3) / 4,
    "bias": draw_normal(4) / 4,
    "w": draw_normal(64, 40) / 8,
    "b": draw_normal(40) / 4,
    "last": draw_normal(40, 3) / 6,
    "shift": draw_normal(3) / 4,
}


def create_network(**overrides):
    text = """g (float[N, 2, 4, 4] x) => (float[N, 3] y) {
        [conv] c = Conv <pads = [1, 1, 1, 1]> (x, kernel, bias) r = Relu(c) f = Flatten(r)
        [hidden] m = MatMul(f, w) a = Add(m, b) t = Relu(a) [out] y = Gemm(t, last, shift)
    }"""
    return parse_model(text, 21, **WEIGHTS | overrides)


@functools.cache
def quantize_network(layout):
    if layout.startswith("4 bits"):
        return quantize_blocks(create_network(), is_symmetric="symmetric" in layout)
    if layout == "dynamic":
        return quantize_dynamic(create_network())
    return quantize_static(create_network(), X, layout.split()[0], per_channel="channel" in layout)


def compute_loss(y):
    return ((y - TARGET / 2) ** 2).mean()


def train_model(fn, learning_rate=3e-3):
    return fit(
        fn, lambda fn, x: compute_loss(fn(x)), [X], steps=30, optimizer=optax.adam(learning_rate), progress=False
    ).model


def count_fused_operators(model, directory):
    """Count the operators that onnxruntime runs after its fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(directory / "optimized.onnx").graph.node)


def assert_same_structure_and_lower_loss(model, result):
    saved = result.to_onnx()
    assert_same_structure(saved, model)
    (before,), (after,) = (run_reference(proto, {"x": X}) for proto in (model, saved))
    assert compute_loss(after) < 0.7 * compute_loss(before)
    assert_close(to_jax(saved)(X), result(X), 1e-5)
    assert_close(result(X), after, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_integer_weights_train_as_floats_and_save_as_integers(layout):
    model = quantize_network(layout)
    fn = to_jax(model, dequantize=True)
    assert sorted(value.size for value in fn.params.values()) == sorted(value.size for value in WEIGHTS.values())
    assert {value.dtype for value in fn.params.values()} == {np.dtype(np.float32)}
    assert_close(fn(X), to_jax(model)(X), 1e-5)
    assert fn.to_onnx() == to_jax(model).to_onnx() == pickle.loads(pickle.dumps(fn)).to_onnx()
    result = train_model(fn)
    assert all((result.params[name] != value).any() for name, value in fn.params.items())
    assert_same_structure_and_lower_loss(model, result)


def test_zero_scales_and_large_biases_round_trip_bit_for_bit():
    text = """g (float[N, 2] x) => (float[N, 2] y) {
        w = DequantizeLinear(codes, scales) b = DequantizeLinear(sums, step) y = Gemm(x, w, b)
    }"""
    stored = {"codes": np.int8([[3, -7], [90, 11]]), "scales": np.float32([0, 0.1]), "step": np.float32(1e-9)}
    model = parse_model(text, sums=np.int32([2**31 - 5, -(2**29) - 3]), **stored)
    fn = to_jax(model, dequantize=True)
    assert set(fn.params) == {"codes", "sums"}
    np.testing.assert_equal(get_initializers(fn.to_onnx()), get_initializers(model))


def test_error_for_nothing_to_train_suggests_dequantize():
    with pytest.raises(InputError, match="dequantize=True"):
        train_model(to_jax(quantize_network("QDQ")))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "dequantize"), [*((layout, False) for layout in LAYOUTS[:4]), ("4 bits", True)])
def test_adapters_merge_into_the_integers(layout, dequantize):
    model = quantize_network(layout)
    fn = lora(to_jax(model, dequantize=dequantize))
    assert fn.to_onnx() == to_jax(model).to_onnx()
    assert_same_structure_and_lower_loss(model, train_model(fn, 1e-2))


@pytest.mark.parametrize("layout", ["dynamic", "4 bits"])
def test_unmerged_adapters_keep_the_integer_kernels(layout, tmp_path):
    model = quantize_network(layout)
    before, after = (
        count_fused_operators(proto, tmp_path) for proto in (model, train_model(lora(to_jax(model))).to_onnx())
    )
    integer = [name for name in before if "Quantize" in name or "Integer" in name or "NBits" in name]
    assert integer and [after[name] for name in integer] == [before[name] for name in integer]

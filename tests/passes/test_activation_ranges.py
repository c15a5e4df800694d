"""Static activation ranges follow the activations in `fit` and in calibration, and keep what they encode."""

import functools

import jax
import numpy as np
import optax
import pytest

from onnx_jax import InputError, fit, lora, to_jax
from onnx_jax._model.quantization import calibrate, has_static_ranges
from tests.passes.quantizers import (
    assert_same_structure,
    compute_relative_error,
    get_initializers,
    quantize_dynamic,
    quantize_static,
)
from tests.support import assert_close, draw_normal, parse_model, run_reference

X = draw_normal(64, 8)
TARGET = 3 * X @ draw_normal(8, 4)
WEIGHTS = {"w": draw_normal(8, 32) / 8, "b": draw_normal(32) / 8, "v": draw_normal(32, 4) / 8, "c": draw_normal(4) / 8}
HIDDEN_NAMES = {"QDQ": "r", "QOperator": "h"}
"""The tensor after which each layout names the range of the folded activation."""


def create_mlp(activation="r = Relu(h)", last="y = Gemm(r, v, c)", **constants):
    text = f"g (float[N, 8] x) => (float[N, 4] y) {{ h = Gemm(x, w, b) {activation} {last} }}"
    return parse_model(text, 17, **WEIGHTS | constants)


@functools.cache
def create_quantized_mlp(layout):
    return quantize_static(create_mlp(), X, layout)


def train(fn, call=lambda fn, x: fn(x), steps=200, x=X, **options):
    def compute_loss(fn, batch):
        return ((call(fn, batch[0]) - batch[1]) ** 2).mean()

    return fit(fn, compute_loss, [(x, TARGET)], steps=steps, optimizer=optax.adam(2e-2), progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_fit_converges_beyond_the_calibrated_ranges(layout, has_adapters):
    model = create_quantized_mlp(layout)
    tuned = train(lora(to_jax(model)) if has_adapters else to_jax(model, dequantize=True)).model
    saved = tuned.to_onnx()
    assert_same_structure(saved, model)
    assert compute_relative_error(run_reference(saved, {"x": X})[0], TARGET) < 0.1
    assert_close(tuned(X), to_jax(saved)(X), 0)
    values = get_initializers(saved)
    assert values[f"{HIDDEN_NAMES[layout]}_zero_point"] == 0  # the folded Relu
    if layout == "QDQ":
        assert_close(values["c_quantized_scale"].reshape(()), values["r_scale"] * values["v_scale"], 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda fn, x: jax.vmap(jax.jit(fn))(x[:, None])[:, 0],
        lambda fn, x: jax.lax.map(jax.checkpoint(fn), x.reshape(2, -1, 8)).reshape(-1, 4),
    ],
    ids=["vmap of jit", "scan of checkpoint"],
)
def test_ranges_follow_calls_inside_transformations(call):
    tuned = train(to_jax(create_quantized_mlp("QDQ"), dequantize=True), call).model
    assert compute_relative_error(tuned(X), TARGET) < 0.1


def test_loss_may_differentiate_the_model():
    def call(fn, x):
        return fn(x) + 1e-3 * jax.grad(jax.jit(lambda x: fn(x).sum()))(x)[:, :4]

    fn = to_jax(create_quantized_mlp("QDQ"), dequantize=True)
    assert train(fn, call, steps=20).model.frozen["y_scale"] > 2 * fn.frozen["y_scale"]


def test_frozen_prefix_keeps_its_ranges():
    model = create_quantized_mlp("QDQ")
    tuned = train(to_jax(model, dequantize=True, trainable=["v_quantized", "c_quantized"]), steps=20, x=3 * X).model
    old, new = get_initializers(model), get_initializers(tuned.to_onnx())
    changed = {name for name in old if not np.array_equal(old[name], new[name])}
    assert "y_scale" in changed
    assert all(name.startswith(("v_", "c_", "y_")) for name in changed)


def test_input_range_follows_the_data_of_a_trainable_layer():
    model = create_quantized_mlp("QDQ")
    tuned = train(to_jax(model, dequantize=True), steps=2, x=3 * X).model
    assert_close(tuned.frozen["x_scale"], 3 * get_initializers(model)["x_scale"], 0.01)


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    fn = to_jax(create_quantized_mlp("QOperator"), dequantize=True)
    train(fn, steps=3, checkpoint_dir=tmp_path)
    assert train(fn, steps=6, checkpoint_dir=tmp_path).model.to_onnx() == train(fn, steps=6).model.to_onnx()


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
@pytest.mark.parametrize("factor", [10, 0.1])
def test_calibration_is_as_accurate_as_quantizing_again(layout, factor):
    x, float_model = factor * X, create_mlp()
    calibrated = calibrate(to_jax(create_quantized_mlp(layout)), [{"x": x[:32]}, {"x": x[32:]}]).to_onnx()
    models = float_model, calibrated, quantize_static(float_model, x, layout)
    expected, actual, requantized = (run_reference(model, {"x": x})[0] for model in models)
    assert compute_relative_error(actual, expected) < 1.5 * compute_relative_error(requantized, expected)


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
def test_folded_clip_and_softmax_keep_their_ranges(layout):
    bounds = {"low": np.float32(0), "high": np.float32(6)}
    float_model = create_mlp("r = Clip(h, low, high)", "z = Gemm(r, v, c) y = Softmax(z)", **bounds)
    model = quantize_static(float_model, 10 * X, layout)
    assert "Clip" not in {node.op_type for node in model.graph.node}
    old, new = get_initializers(model), calibrate(to_jax(model), [{"x": 50 * X}]).frozen
    assert new["x_scale"] > 4 * old["x_scale"]
    assert all(new[name] == old[name] for name in old if name.startswith((f"{HIDDEN_NAMES[layout]}_", "y_")))


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
def test_ranges_are_shared_along_pooling_reshaping_and_concatenation(layout):
    text = """g (float[N, 2, 4, 4] x) => (float[N, 32] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, first, bias) b = Conv(x, second) c = Concat <axis = 1> (a, b)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c) y = Reshape(p, shape) }"""
    weights = {"first": draw_normal(4, 2, 3, 3), "second": draw_normal(4, 2, 1, 1), "bias": draw_normal(4)}
    float_model, x = parse_model(text, 17, shape=np.int64([-1, 32]), **weights), draw_normal(16, 2, 4, 4)
    saved = calibrate(to_jax(quantize_static(float_model, x, layout)), [{"x": 5 * x}]).to_onnx()
    assert (
        compute_relative_error(run_reference(saved, {"x": 5 * x})[0], run_reference(float_model, {"x": 5 * x})[0])
        < 0.03
    )


def test_equal_scales_under_different_names_stay_equal():
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        q = QuantizeLinear(x, s1, z1) d = DequantizeLinear(q, s2, z2) t = Identity(d)
        r = QuantizeLinear(t, s3, z3) y = DequantizeLinear(r, s4, z4) }"""
    scales = {f"s{index}": np.float32(0.001) for index in range(1, 5)}
    zero_points = {f"z{index}": np.uint8(90) for index in range(1, 5)}
    calibrated = calibrate(to_jax(parse_model(text, **scales, **zero_points)), [{"x": X}])
    values = get_initializers(calibrated.to_onnx())
    assert len({(values[f"s{index}"].item(), values[f"z{index}"].item()) for index in range(1, 5)}) == 1
    assert compute_relative_error(calibrated(X), X) < 0.01


def test_range_is_fixed_if_its_integers_or_dependents_leave_the_graph():
    model = create_quantized_mlp("QDQ")
    for output in ("r_QuantizeLinear_Output", "r_DequantizeLinear_Output"):
        values = get_initializers(calibrate(to_jax(model, outputs=output), [{"x": 5 * X}]).to_onnx())
        assert values["r_scale"] == get_initializers(model)["r_scale"]


def test_float_weights_that_the_graph_quantizes_get_new_scales():
    model = quantize_static(create_mlp(), X, per_channel=True, extra_options={"AddQDQPairToWeight": True})
    assert compute_relative_error(train(to_jax(model)).model(X), TARGET) < 0.1


def test_only_static_files_have_ranges_to_calibrate():
    fn = to_jax(create_quantized_mlp("QDQ"))
    assert has_static_ranges(fn)
    assert not has_static_ranges(to_jax(quantize_dynamic(create_mlp())))
    with pytest.raises(InputError, match="at least one batch"):
        calibrate(fn, [])

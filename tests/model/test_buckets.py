"""Calls of many shapes share a few compiled programs."""

import jax
import numpy as np
import pytest

from onnx_jax import inspect, to_jax
from onnx_jax._model.bucket_policy import Bucket, BucketPolicy, Demand
from onnx_jax._model.buckets import plan_bucketed_call
from tests.model.sequence_models import build_sequence_model, draw_inputs
from tests.support import ML, assert_close, draw_normal, parse_model, run_reference

WEIGHTS = {"k": draw_normal(2, 2, 3, 3), "g": draw_normal(2), "b": draw_normal(2, seed=1), "m": draw_normal(2, seed=2)}
WEIGHTS |= {"v": 1 + draw_normal(2) ** 2, "w": draw_normal(2, 3), "zeros": [0], "ratio": np.float32(0.5), "on": True}
WEIGHTS |= {"pads": [0, 0, 1, 1, 0, 0, 1, 1], "scales": np.float32([1, 1, 2, 2]), "sequence": [0, 8, 4]}
WEIGHTS |= {"lstm_w": draw_normal(1, 8, 4), "lstm_r": draw_normal(1, 8, 2), "batch_pads": [1, 0, 0, 0, 0, 0, 0, 0]}
WEIGHTS |= {"back": [-2]}
ROW_MODELS = {
    "convolution": "c = Conv(x, k) n = BatchNormalization(c, g, b, m, v) p = GlobalAveragePool(n) f = Flatten(p) "
    "y = Gemm(f, w)",
    "resampling": 'p = Pad(x, pads) r = Resize(p, "", scales) y = LpNormalization <axis = 1> (r)',
    "dynamic quantization": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "recurrent": "s = Reshape(x, sequence) t = Transpose <perm = [1, 0, 2]> (s) "
    "y = LSTM <hidden_size = 2> (t, lstm_w, lstm_r)",
    "classifier": "f = Flatten(x) s = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (f) "
    "p = ai.onnx.ml.ArrayFeatureExtractor(s, zeros) y, scores = ai.onnx.ml.LinearClassifier "
    "<coefficients = [1.0, -1.0], intercepts = [0.0, 0.5], classlabels_ints = [3, 4]> (p)",
}


def build_image_model(body):
    constants = {name: value for name, value in WEIGHTS.items() if f" {name}," in body or f" {name})" in body}
    return parse_model(f"g (float[N, 2, 4, 4] x) => (y) {{ {body} }}", imports=f', "{ML}": 3', **constants)


@pytest.mark.parametrize("name", ROW_MODELS)
def test_short_batch_compiles_nothing(name, compilations):
    model = build_image_model(ROW_MODELS[name])
    fn = to_jax(model)
    fn(draw_normal(6, 2, 4, 4))
    compilation_count = len(compilations)
    for batch_size in (5, 1, 3):
        x = draw_normal(batch_size, 2, 4, 4)
        y = fn(x)
        assert isinstance(y, np.ndarray if name == "classifier" else jax.Array)
        assert_close(y, run_reference(model, {"x": x})[0])
    assert len(compilations) == compilation_count


@pytest.mark.parametrize(
    "body",
    [
        "a = ReduceMean(x, zeros) y = Sub(x, a)",
        "y = Softmax <axis = 0> (x)",
        "y = Gather(x, back)",
        "y = Shape(x)",
        "y = Pad(x, batch_pads)",
        "y = Concat <axis = 0> (x, x)",
        "y, mean, variance = BatchNormalization <training_mode = 1> (x, g, b, m, v)",
    ],
)
def test_models_that_combine_examples_stay_exact(body):
    model = build_image_model(body)
    fn = to_jax(model)
    for batch_size in (6, 5, 3):
        x = draw_normal(batch_size, 2, 4, 4)
        assert_close(fn(x), run_reference(model, {"x": x})[0])


def test_active_dropout_keeps_its_draws():
    model = build_image_model("t = Transpose(x) y = Dropout(t, ratio, on)")
    fn, fresh = (to_jax(model).replace(rng=jax.random.key(0)) for _ in range(2))
    fn(draw_normal(6, 2, 4, 4))
    assert_close(fn(draw_normal(5, 2, 4, 4)), fresh(draw_normal(5, 2, 4, 4)))
    assert plan_bucketed_call(fn, {"x": draw_normal(5, 2, 4, 4)}) is None


def test_lengths_share_buckets(compilations):
    model, rng = build_sequence_model(["position table", "hard mask"], "tokens"), np.random.default_rng(0)
    fn = to_jax(model)
    for batch_size, length in [(4, 5), (4, 12), *((size % 4 + 1, size) for size in range(1, 17))]:
        inputs = draw_inputs(rng, batch_size, length)
        assert_close(fn(**inputs), run_reference(model, inputs)[0])
    assert len(compilations) == 2


def test_plans_of_a_short_batch_and_a_full_one_have_one_key():
    fn = to_jax(build_image_model(ROW_MODELS["convolution"]))
    full, short = (plan_bucketed_call(fn, {"x": draw_normal(size, 2, 4, 4)}) for size in (6, 2))
    assert full.key == short.key
    assert short.arguments["x"].shape == (6, 2, 4, 4)


def test_repeated_shape_gets_its_own_program():
    fn = to_jax(build_image_model("y = Relu(x)"))
    fn(draw_normal(6, 2, 4, 4))
    for _ in range(400):
        fn(draw_normal(5, 2, 4, 4))
    assert [entry.signature for entry in fn.cache.entries] == [f"('x': float32[{n}, 2, 4, 4])" for n in (6, 5)]


def test_policy_compiles_a_smaller_bucket_once_the_waste_pays_for_it():
    policy = BucketPolicy()

    def select_bucket(batch_size):
        return policy.select_bucket(Demand(batch_size, 1), "original", True, lambda bucket: bucket.batch_size, 100)

    assert [select_bucket(size).batch_size for size in (64, 24, 24, 24, 23, 60)] == [64, 64, 64, 24, 24, 64]


@pytest.mark.parametrize(("call_count", "expected"), [(1000, [64] * 6 + [56] * 14), (20, [64] * 20)])
def test_policy_compiles_a_smaller_bucket_only_if_the_remaining_calls_pay_for_it(call_count, expected):
    policy, options = BucketPolicy(), ("original", True, lambda bucket: bucket.batch_size, 100)
    demands = (Demand(56 if index else 64, 1, remaining_call_count=call_count - index - 1) for index in range(20))
    assert [policy.select_bucket(demand, *options).batch_size for demand in demands] == expected


def test_sequences_are_packed_into_rows_without_overlap():
    counts = np.random.default_rng(0).integers(0, 17, 40).tolist()
    demand = Demand(40, 16, token_counts=counts)
    row_count, starts = demand.assign_rows(16)
    indices = np.concatenate([np.arange(start, start + count) for start, count in zip(starts, counts, strict=True)])
    assert len(set(indices)) == sum(counts)
    assert row_count == sum(count > 8 for count in counts) + (counts.count(8) + 1) // 2  # no packing has fewer
    assert all(start % 16 + count <= 16 for start, count in zip(starts, counts, strict=True))
    assert [demand.fits_into(Bucket("packed", 64, 16, row_count - spare, 16)) for spare in (0, 1)] == [True, False]


@pytest.mark.parametrize(
    ("blocks", "head", "expected"),
    [
        (["hard mask"], "first", ["Shape buckets: by batch size and length", "Token packing: exact"]),
        (["hard mask"], "tokens", ["Token packing: with skip_padding=True"]),
        (["hard mask"], "mean", ["Token packing: stopped by the ReduceMean node"]),
        (["convolution"], "first", ["Shape buckets: by batch size only, since lengths are stopped by the Conv node"]),
    ],
)
def test_inspect_reports_what_is_proved(blocks, head, expected):
    text = str(inspect(build_sequence_model(blocks, head)))
    assert all(line in text for line in expected)

"""Padded and packed calls give the outputs and gradients of the true shapes."""

import jax
import numpy as np
import pytest

from onnx_jax import InputError, NodeError, add_head, lora, to_jax
from onnx_jax._model import bucket_planner
from onnx_jax._model.buckets import plan_bucketed_call
from tests.model.sequence_models import (
    BLOCKS,
    HEADS,
    MASK_KINDS,
    MAX_LENGTH,
    POOLED_HEADS,
    build_sequence_model,
    draw_inputs,
)
from tests.support import assert_close, draw_normal, run_reference

ENCODER = ("position table", "hard mask", "flattened", "norm")
SHIFTING_BLOCKS = {"soft mask", "fused", "fused lengths", "multi-head"}
DECODER = ("position table", "causal", "flattened", "norm")


@pytest.fixture(autouse=True)
def _always_pack(monkeypatch):
    """These models are too small for packing to pay."""
    estimate_seconds = bucket_planner.BucketPlanner._estimate_seconds

    def prefer_packing(self, analysis, demand, bucket):
        return estimate_seconds(self, analysis, demand, bucket) + (bucket.kind != "packed") * 1e-2

    monkeypatch.setattr(bucket_planner, "MIN_PACKING_SAVINGS", 0)
    monkeypatch.setattr(bucket_planner.BucketPlanner, "_estimate_seconds", prefer_packing)


def plan_after_other_shape(fn, inputs, **options):
    """Return the plan for `inputs`, which then is not that of a first shape."""
    plan_bucketed_call(fn, {name: np.ones((1, 1), np.int64) for name in inputs}, **options)
    return plan_bucketed_call(fn, inputs, **options)


def assert_plan_is_exact(fn, plan, inputs):
    """Compare the output of `plan`, and its gradient, with those for the true shapes."""
    (name,) = fn.output_names

    @jax.jit
    def run_unpadded(fn, inputs):
        y, pull_back = jax.vjp(lambda fn: fn(**inputs), fn)
        return y, pull_back(draw_normal(*y.shape))[0].params

    @jax.jit
    def run_padded(fn, arguments, cotangents):
        outputs, pull_back = jax.vjp(lambda fn: plan.apply(fn, arguments), fn)
        return outputs, pull_back(cotangents)[0].params

    expected, expected_gradients = run_unpadded(fn, inputs)
    outputs, gradients = run_padded(fn, plan.arguments, plan.pad_cotangents({name: draw_normal(*expected.shape)}))
    assert_close(plan.restore(outputs)[name], expected, 1e-4)
    flat_gradients, flat_expected = (
        np.concatenate([np.ravel(leaf) for leaf in tree.values()]) for tree in (gradients, expected_gradients)
    )
    assert np.isfinite(flat_expected).all()
    assert_close(flat_gradients, flat_expected, 1e-4)


@pytest.mark.parametrize("seed", range(len(BLOCKS) // 2))
def test_random_graphs_match_onnxruntime_for_all_masks(seed):
    rng = np.random.default_rng(seed)
    blocks = rng.permutation([*[*BLOCKS][2 * seed : 2 * seed + 2], "linear"]).tolist()
    head, skips_padding = [*HEADS][rng.integers(len(HEADS))], bool(rng.integers(2))
    model = build_sequence_model(blocks, head)
    fn = to_jax(model, skip_padding=skips_padding).compile(ids=(1, 2), attention_mask=(1, 2))
    for batch_size, length, mask_kind in zip((7, 3, 6, 5), (15, 9, 12, 14), rng.permutation(MASK_KINDS), strict=True):
        inputs = draw_inputs(rng, batch_size, length, mask_kind)
        (expected,) = run_reference(model, inputs)
        if skips_padding and head == "tokens":
            expected = np.where(inputs["attention_mask"][..., None], expected, np.float32(0))
        # A row whose scores all have -10000 added keeps three decimal places of them.
        has_shifted_row = not inputs["attention_mask"][:, 0].all() and not SHIFTING_BLOCKS.isdisjoint(blocks)
        assert_close(fn(**inputs), expected, 5e-3 if has_shifted_row else 1e-4)
        if "convolution" in blocks:
            break


@pytest.mark.parametrize(
    ("blocks", "head", "mask_kind", "kind"),
    [
        (("position table", "hard mask", "unit length"), "masked product", "empty row", "packed"),
        (("counted positions", "guarded", "flattened"), "first", "left", "packed"),
        (("gathered mask", "length scale"), "last unmasked", "holes", "packed"),
        (("converted softmax", "flattened", "norm"), "final", "right", "packed"),
        (("linear", "cumulative", "linear"), "final", "right", "padded"),
        (("multi-head", "linear"), "masked maximum", "right", "packed"),
        (("position table", "guarded", "unit length"), "tokens", "left", "padded"),
        (("linear", "sequence softmax", "shift", "batch sum"), "mean", "holes", "padded"),
    ],
)
def test_gradients_equal_those_of_the_true_shapes(blocks, head, mask_kind, kind):
    fn, inputs = to_jax(build_sequence_model(blocks, head)), draw_inputs(np.random.default_rng(0), 5, 11, mask_kind)
    plan = plan_after_other_shape(fn, inputs)
    assert plan.bucket.kind == kind
    assert_plan_is_exact(fn, plan, inputs)


@pytest.mark.parametrize("head", POOLED_HEADS)
def test_only_needed_tokens_are_packed(head):
    inputs = draw_inputs(np.random.default_rng(1), 6, 12)
    plan = plan_bucketed_call(to_jax(build_sequence_model(ENCODER, head)), inputs)
    is_needed = inputs["attention_mask"] != 0
    is_needed[:, -1] |= head in ("last", "final")
    assert plan._demand.token_counts == is_needed.sum(1).tolist()


@pytest.mark.parametrize("block", ["weak mask", "no mask"])
def test_tokens_that_attention_does_not_hide_are_packed(block):
    inputs = draw_inputs(np.random.default_rng(1), 3, 12)
    plan = plan_bucketed_call(to_jax(build_sequence_model([block, "linear"], "masked sum")), inputs)
    assert plan._demand.token_counts == [12] * 3


@pytest.mark.parametrize("pool", ["mean", "first"])
def test_head_and_adapters_run_on_packed_tokens(pool):
    inputs = draw_inputs(np.random.default_rng(2), 5, 11)
    fn = add_head(lora(to_jax(build_sequence_model(ENCODER, "tokens")), rank=2), 3, pool=pool, example=inputs)
    fn = fn.replace(params={name: draw_normal(*value.shape) for name, value in fn.params.items()})
    plan = plan_bucketed_call(fn, inputs)
    assert plan.bucket.kind == "packed"
    assert_plan_is_exact(fn, plan, inputs)


def test_last_layers_run_on_the_pooled_token_only():
    plan = plan_bucketed_call(
        to_jax(build_sequence_model(ENCODER, "first")), draw_inputs(np.random.default_rng(0), 5, 9)
    )
    layouts = [
        node.output.rpartition(":")[2] for node in plan.rewrite.graph.nodes if node.op_type in ("Attention", "Gemm")
    ]
    assert layouts == ["packed tokens", "selected tokens"]


def test_skip_padding_zeroes_masked_positions_under_jit_too():
    model, inputs = build_sequence_model(ENCODER, "tokens"), draw_inputs(np.random.default_rng(4), 5, 11, "holes")
    fn = to_jax(model, skip_padding=True)
    expected = np.where(inputs["attention_mask"][..., None], run_reference(model, inputs)[0], np.float32(0))
    assert_close([fn(**inputs), jax.jit(fn)(**inputs)], [expected] * 2)
    plan = plan_bucketed_call(fn, inputs)
    assert plan.bucket.kind == "packed"
    assert_plan_is_exact(fn, plan, inputs)


def test_skip_padding_needs_a_mask_input():
    with pytest.raises(InputError, match="skip_padding=True needs an attention mask"):
        to_jax(build_sequence_model(["linear"], "tokens"), skip_padding=True, inputs="x0")


def test_errors_describe_the_true_inputs():
    fn, rng = to_jax(build_sequence_model(ENCODER, "first")), np.random.default_rng(5)
    fn(**draw_inputs(rng, 3, 9))
    inputs = draw_inputs(rng, 3, 8)
    with pytest.raises(NodeError, match="index 99 is out of range"):
        fn(**{**inputs, "ids": np.full((3, 8), 99)})
    with pytest.raises(NodeError, match=rf"\[3, {MAX_LENGTH + 1}, 4\]"):
        fn(**draw_inputs(rng, 3, MAX_LENGTH + 1))


def test_grouped_query_attention_with_an_omitted_cache_is_packed():
    from tests.generation import decoders

    model, rng = decoders.build_grouped(), np.random.default_rng(6)
    fn = to_jax(model)
    inputs = dict(zip(("input_ids", "attention_mask"), draw_inputs(rng, 5, 11).values(), strict=True))
    plan = plan_bucketed_call(fn, inputs, ["logits"], masked_positions_unused=True)
    assert plan.bucket.kind == "packed"
    expected = np.where(inputs["attention_mask"][..., None], jax.jit(fn)(**inputs)["logits"], np.float32(0))
    assert_close(plan.restore(jax.jit(plan.apply)(fn, plan.arguments))["logits"], expected)
